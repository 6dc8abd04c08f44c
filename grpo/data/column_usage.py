"""Column usage report: each column has a role, is read by a setting or a reward, or is reported as unused."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator

from grpo.data.columns import IMAGE_COLUMN
from grpo.data.consumers import DataConsumers
from grpo.data.context import contains_text
from grpo.data.generators import GENERATORS
from grpo.data.named_datasets import get_named_dataset
from grpo.data.problems import TEXT_COLUMNS, VERL_GOLD, Problem
from grpo.data.profile import SourceProfile
from grpo.data.targets import TargetSpec, find_fields
from grpo.data.templates import list_template_columns
from grpo.data.values import normalize_column_name
from grpo.errors import InputError

log = logging.getLogger(__name__)
_METADATA_NAME = re.compile(
    r"(?:.*_)?(?:u?u?id|qid|idx|index|url|licen[sc]e|source|type|level|difficulty|category|subject|topic|domain|tags"
    r"|language|lang|version|date|year|score|rating|count|length|split)|unnamed:_0|__index_level_0__|task|ability"
    r"|dataset|subset|meta|metadata|extra_info|created_at|timestamp|paper|equation_number|mistakes"
)
_TARGET_ROLES = ("completion", "solution", "answer", "text", "chosen", "rejected")


def list_named_columns(consumers: DataConsumers, reward_parameters: Collection[str] = ()) -> set[str]:
    """Return the column names that rewards and settings other than data.template read."""
    named_columns = {
        *reward_parameters,
        *consumers.eval.by,
        *(name for term in consumers.rewards for name in term.when),
    }
    return named_columns | {consumers.data.by_pass_rate or "", *find_fields(consumers.data.target or "")}


def check_columns(
    profile: SourceProfile, consumers: DataConsumers, named_columns: Collection[str], has_unloaded_rewards: bool
) -> None:
    """Reject a source whose prompts would omit part of the problem, and warn of unused columns.

    With `has_unloaded_rewards`, a reward whose parameters are unknown may read any column.
    """
    template_columns = {
        name for sample in profile.samples for name in list_template_columns(consumers.data.template, sample)
    }
    for name, origin in profile.omitted_columns.items():
        if name not in named_columns and name not in template_columns and not has_unloaded_rewards:
            raise InputError(
                f"{origin}: `{name}` looks like part of the problem, but is not in the prompt. Only text and options "
                f"are added to a `problem`; for another value, put {{{name}}} in data.template. To treat a `prompt` "
                "as a `problem`, set `columns: {problem: prompt}`. If the model should not see it, set the source's "
                f"`metadata_columns: [{', '.join(profile.omitted_columns)}]`."
            )
    for (repair_type, name), origin in profile.repairs.items():
        if repair_type == "backslashes":
            message = "%s: `%s` has control characters instead of LaTeX backslashes, which have been restored. %s"
            log.warning(message, origin, name, "In JSON, write each backslash twice.")
    if len(profile.splits) > 1 and "split" not in (profile.source.metadata_columns or ()):
        values = ", ".join(profile.splits)
        log.warning("%s: the column `split` has the values %s, and all are read.", profile.source.name, values)
    if profile.source.name in GENERATORS or get_named_dataset(profile.source.name):
        return
    roles = _TARGET_ROLES if consumers.algorithm.uses_rollouts else (*_TARGET_ROLES, "messages")
    used = {*named_columns, *_list_prompt_columns(profile, consumers, None), *_list_gold_columns(profile)}
    used |= {sample.find_source_column(role) for sample in profile.samples for role in roles}
    if unused := _classify_remaining_columns(profile, used)[1]:
        log.warning(
            "%s: the model is not shown %s, and no reward names %s. Assign a role in the source's `columns`, as in "
            "`columns: {context: %s}`, or list it in `metadata_columns`.",
            profile.source.name,
            _join_names(unused),
            "it" if len(unused) == 1 else "them",
            unused[0],
        )


def describe_columns(
    profile: SourceProfile, consumers: DataConsumers, named_columns: Collection[str], targets: TargetSpec | None
) -> str:
    """Return one line that states the usage of each non-null column of the source."""
    by_usage = {"prompt": [] if targets and targets.is_text else _list_prompt_columns(profile, consumers, targets)}
    if targets:
        by_usage["target"] = list(
            dict.fromkeys(sample.find_source_column(role) for sample in profile.samples for role in targets.columns)
        )
    by_usage["gold"] = _list_gold_columns(profile)
    used = {name for names in by_usage.values() for name in names}
    source_names = {sample.find_source_column(name) for sample in profile.samples for name in named_columns}
    by_usage["read by rewards or settings"] = [
        name for name in _list_non_null_columns(profile) if name in source_names and name not in used
    ]
    by_usage["metadata"], by_usage["not used"] = _classify_remaining_columns(profile, used | source_names)
    required = ("prompt", "target", "gold")
    return "; ".join(
        f"{usage}: {_join_names(names) or 'none'}" for usage, names in by_usage.items() if names or usage in required
    )


def _list_prompt_columns(profile: SourceProfile, consumers: DataConsumers, targets: TargetSpec | None) -> list[str]:
    names = [name for sample in profile.samples for name in _find_prompt_columns(sample, consumers, targets)]
    return list(dict.fromkeys([*names, *profile.added_columns]))


def _find_prompt_columns(sample: Problem, consumers: DataConsumers, targets: TargetSpec | None) -> Iterator[str]:
    original, layout = sample.original or {}, sample.layout
    assert layout is not None
    column = (
        "messages" if targets == TargetSpec(("messages",)) else sample.find_first_column((*TEXT_COLUMNS, "messages"))
    )
    if targets == TargetSpec(("chosen", "rejected")) and (not column or type(sample.columns.get("chosen")) is list):
        column = "chosen" if not column or sample.columns["chosen"][0]["role"] != "assistant" else column
    if column:
        yield sample.find_source_column(column)
    if column in ("problem", "question"):
        yield from (
            name
            for name in layout.joined_columns
            if original[name] and contains_text(sample.statement, str(original[name]))
        )
        yield from list_template_columns(consumers.data.template, sample)
    if sample.columns.get("options") and column != "messages":  # a `prompt` without them has been rejected
        yield from layout.option_columns.values() or [sample.find_source_column("options")]
    if sample.images:
        for name, value in original.items():
            is_image = IMAGE_COLUMN.fullmatch(normalize_column_name(name)) or name == layout.mapped_columns.get(
                "images"
            )
            if is_image and value:
                yield name


def _list_gold_columns(profile: SourceProfile) -> list[str]:
    names = []
    for sample in profile.samples:
        role = "answer_index" if sample.columns.get("answer_index") is not None else sample.gold_column
        if role:
            names.append(sample.find_source_column(role))
    return list(dict.fromkeys(names))


def _list_non_null_columns(profile: SourceProfile) -> list[str]:
    rows = (sample.original or {} for sample in profile.samples)
    return list(dict.fromkeys(name for row in rows for name, value in row.items() if value is not None))


def _classify_remaining_columns(profile: SourceProfile, used: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the columns outside `used` as two lists: metadata, and unused."""
    metadata, unused = list[str](), list[str]()
    for name in _list_non_null_columns(profile):
        if name not in used and not (name == "reward_model" and VERL_GOLD in used):
            (metadata if _is_metadata(profile, name) else unused).append(name)
    return metadata, unused


def _is_metadata(profile: SourceProfile, name: str) -> bool:
    """Return whether a column is metadata, an ignored image, or a repetition of part of the statement."""
    samples = [sample for sample in profile.samples if (sample.original or {}).get(name) is not None]
    layout, normalised = samples[0].layout, normalize_column_name(name)
    assert layout is not None
    if name in layout.metadata_columns or name == layout.group_column or _METADATA_NAME.fullmatch(normalised):
        return True
    if IMAGE_COLUMN.fullmatch(normalised):
        return True
    is_statement = any(
        name in names for names in [layout.role_columns.get("problem", ()), *layout.context_columns.values()]
    )
    values = [((sample.original or {})[name], sample.statement) for sample in samples]
    is_repeated = all(type(value) is str and contains_text(statement, value) for value, statement in values)
    return is_statement and is_repeated and name not in profile.omitted_columns


def _join_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
