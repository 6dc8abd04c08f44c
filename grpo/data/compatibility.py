"""Compatibility with release 0.3: how the same files and recipe now give different data. A resume logs these."""

import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from grpo.data.consumers import DataConsumers
from grpo.data.dataset import ProblemDataset
from grpo.data.messages import CALL_FIELDS, REASONING_FIELDS
from grpo.data.problems import TEXT_COLUMNS, VERL_GOLD, Problem
from grpo.data.profile import SourceProfile
from grpo.data.reward_inputs import build_typed_columns
from grpo.data.targets import TargetSpec
from grpo.data.templates import list_template_columns, repair_setting
from grpo.data.values import strip_float_literals
from rewards import GOLD_COLUMNS, Scorer

_REPAIR_DESCRIPTIONS = {
    "conversation": "is now read as chat messages with the standard roles",
    "spaces": "now keeps its leading spaces",
    "backslashes": "has its LaTeX backslashes restored, where they had become control characters",
    "float32": "is now read with the shortest digits of its float32 values",
    "arrow json": "is now parsed, as Arrow stores it as JSON",
}
_PREVIOUSLY_SKIPPED = re.compile(r"(?:\.(?:gz|bz2|xz)|/(?:licen[sc]e|readme|dataset_info)[^/]*) (?:line|row)", re.I)
_PREVIOUS_TARGET_ORDER = ("completion", "solution", "messages", "answer", "text")


def list_reading_changes(consumers: DataConsumers, datasets: Sequence[ProblemDataset]) -> list[str]:
    """Describe each difference in how `datasets` and the data settings are read."""
    changes = list(_describe_setting_changes(consumers))
    for problems in datasets:
        for origin in filter(_PREVIOUSLY_SKIPPED.search, problems.origin_prefixes):
            changes.append(f"{origin.rpartition(' ')[0]} is now read with the rest of its directory.")
        for profile in problems.profiles:
            label = Path(profile.source.name).name
            changes += [f"{label}: {change}." for change in _describe_source_changes(consumers, profile)]
        if problems.unfiltered_digest:
            changes.append("data.drop_unanswered drops the rows without a usable gold.")
    return list(dict.fromkeys(changes))


def list_training_changes(train: ProblemDataset, targets: TargetSpec | None, scorer: Scorer) -> list[str]:
    """Describe each difference in a run's supervised target, or in the arguments of its reward functions."""
    if targets is None:
        samples = (sample for profile in train.profiles for sample in profile.samples)
        retyped = dict.fromkeys(name for sample in samples for name in _find_retyped_columns(sample, scorer))
        return [f"Custom rewards now get `{name}` with its original type and value, as in TRL." for name in retyped]
    first_row = train.profiles[0].samples[0]
    previous = first_row.find_first_column(
        name for name in _PREVIOUS_TARGET_ORDER if name != "messages" or first_row.find_source_column(name) == name
    )
    is_column_target = len(targets.columns) == 1 and not (targets.template or targets.is_text)
    if is_column_target and previous and previous not in targets.columns:
        return [f"The target is now `{first_row.find_source_column(targets.columns[0])}`, and not `{previous}`."]
    return []


def _describe_setting_changes(consumers: DataConsumers) -> Iterator[str]:
    for key in ("template", "system", "target"):
        if (text := getattr(consumers.data, key)) and repair_setting(key, text) != text:
            yield f"data.{key} is now read as {repair_setting(key, text)!r:.200}."


def _describe_source_changes(consumers: DataConsumers, profile: SourceProfile) -> Iterator[str]:
    data = consumers.data
    yield from (f"`{name}` {_REPAIR_DESCRIPTIONS[repair_type]}" for repair_type, name in profile.repairs)
    yield from (f"`{name}` is now part of the prompt" for name in profile.added_columns)
    yield from (f"`{name}` is in metadata_columns, so it has no role" for name in profile.suppressed_columns)
    used_fields = CALL_FIELDS if consumers.algorithm.uses_rollouts else (*CALL_FIELDS, *REASONING_FIELDS, "weight")
    yield from (f"the `{name}` of a message is now used" for name in profile.message_fields if name in used_fields)
    if profile.is_regrouped and (data.holdout or profile.source.limit):
        yield "data.holdout and `limit` sample other rows, because they used to split a problem_group or duplicates"
    for sample in profile.samples:
        yield from (f"data.template now fills in {{{name}}}" for name in list_template_columns(data.template, sample))
        if sample.gold_column == VERL_GOLD and (previous_column := sample.find_first_column(GOLD_COLUMNS)):
            yield f"the gold is now {VERL_GOLD}, and not `{sample.find_source_column(previous_column)}`"
        has_messages = any(type(sample.columns.get(name)) is list for name in ("prompt", "messages", "chosen"))
        if data.chat is False and has_messages:
            yield "data.chat=false now applies to rows of messages too"
        if data.chat and sample.find_first_column(TEXT_COLUMNS) == "prompt" and type(sample.statement) is str:
            yield "data.chat=true now applies to a text `prompt` too"


def _find_retyped_columns(sample: Problem, scorer: Scorer) -> Iterator[str]:
    if sample.snapshots is not None:  # release 0.3 had no in-memory datasets
        return
    parameters = [
        parameter
        for term in scorer.terms
        if not term.reward.is_builtin
        for parameter in inspect.signature(term.reward.function).parameters.values()
    ]
    names = {parameter.name for parameter in parameters}
    if "ground_truth" in names:
        names.add("answer")
    has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for name, value in build_typed_columns(sample).items():
        is_passed = (has_var_keyword or name in names) and name not in ("prompt", "completion")
        if is_passed and repr(value) != repr(strip_float_literals(sample.columns[name])):
            yield name
