"""Training and evaluation splits of a recipe, with the holdout and contamination detection."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from grpo.config.fields import ensure_list
from grpo.config.schema import DataConfig
from grpo.data.column_usage import check_columns, list_named_columns
from grpo.data.compatibility import list_reading_changes
from grpo.data.consumers import DataConsumers
from grpo.data.dataset import ProblemDataset, RowPredicate, RowValidator, is_graded, load_problems, read_problems
from grpo.data.problems import TEXT_COLUMNS
from grpo.data.profile import SourceProfile
from grpo.data.sources import get_source_label
from grpo.data.targets import TargetSpec
from grpo.data.templates import PromptTemplate
from grpo.errors import InputError
from grpo.open_ended import is_open_ended

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetSplits:
    """All datasets of a recipe, and its prompt template."""

    train: ProblemDataset | None
    eval: dict[str, ProblemDataset]  # by label
    text: ProblemDataset | None  # general text, on which forgetting is measured
    template: PromptTemplate
    # By label, the spool records of the evaluation problems that are also training problems or few-shot examples.
    overlapping_records: dict[str, set[int]]
    reading_changes: list[str] = field(default_factory=list)  # sentences from compatibility.py
    named_columns: Collection[str] = ()  # the columns that rewards and settings read

    @property
    def overlap(self) -> dict[str, int]:
        """The number of contaminated problems in each evaluation set."""
        return {label: len(records) for label, records in self.overlapping_records.items()}

    def compute_digests(self) -> dict[str, str | None]:
        """Return the content digest of each dataset, by recipe key."""
        eval_digest = " ".join(problems.digest for problems in self.eval.values())
        digests = {"data.train": None, "data.eval": eval_digest or None}
        for key, problems in {
            "data.train": self.train,
            "eval.text": self.text,
            "data.shots": self.template.shots,
        }.items():
            if isinstance(problems, ProblemDataset):
                digests[key] = problems.digest
        if kwargs := self.template.data.chat_template_kwargs:  # one string, so that a false value is not read as unset
            digests["data.chat_template_kwargs"] = json.dumps(kwargs, sort_keys=True, default=str)
        return digests


def load_training_split(
    data: DataConfig, check: RowValidator, needs_gold: RowPredicate = is_graded
) -> tuple[ProblemDataset | None, ProblemDataset | None]:
    """Load data.train, and return the training problems and those that data.holdout holds out."""
    train = read_problems(data.train, "train", data, check, needs_gold) if data.train else None
    if not data.holdout:
        return train and train.drop_unanswered("data.train"), None
    if train is None:
        raise InputError(f"data.holdout={data.holdout:g} holds out part of data.train, which is not set.")
    count = int(data.holdout) if data.holdout >= 1 else max(1, round(data.holdout * len(train)))
    is_held_out = train.sample_mask(count, data.seed)
    if is_held_out.all():
        raise InputError(f"data.holdout={data.holdout:g} leaves none of the {len(train)} problems to train on.")
    return train[~is_held_out].drop_unanswered("data.train"), train[is_held_out].drop_unanswered("data.holdout")


def load_splits(
    consumers: DataConsumers,
    check_training_row: RowValidator,
    earlier: Sequence[ProblemDataset] = (),
    reward_parameters: Collection[str] | None = None,
    needs_gold: RowPredicate = is_graded,
) -> DatasetSplits:
    """Load and validate every dataset of a recipe, and warn of contamination and unused columns.

    `earlier` has the training data of earlier stages. `reward_parameters` is None if no reward is loaded.
    `needs_gold` selects the training rows that data.drop_unanswered applies to.
    """
    data, eval_sets = consumers.data, {}
    template = PromptTemplate.from_config(data)
    for source in ensure_list(data.eval or []):
        if (label := get_source_label(source)) in eval_sets:
            raise InputError(f"Two sources in data.eval have the label {label}. Set another `label` for one of them.")
        eval_sets[label] = load_problems(source, "eval", data, lambda problem: None)
    train, holdout = load_training_split(data, check_training_row, needs_gold)
    if holdout:
        eval_sets = {"holdout": holdout} | eval_sets
    text = None
    if consumers.eval.text:
        text_config = data.model_copy(update={"drop_unanswered": False})
        text = load_problems(consumers.eval.text, "eval", text_config, TargetSpec(("text",)).check_row)
    shots = template.shots if isinstance(template.shots, ProblemDataset) else None

    overlapping_records = _find_contamination(eval_sets, train, shots, earlier)
    eval_columns = {name: None for problems in eval_sets.values() for name in problems.null_row}
    if eval_sets and (missing := [column for column in consumers.eval.by if column not in eval_columns]):
        message = "eval.by names %s, which no evaluation set has. Their columns are: %s."
        log.warning(message, missing[0], ", ".join(eval_columns))
    named_columns = list_named_columns(consumers, reward_parameters or ())
    has_unloaded_rewards = reward_parameters is None and any(":" in term.name for term in consumers.rewards)
    datasets = list(filter(None, [train, *eval_sets.values()]))
    profiles = {
        id(profile): profile for problems in datasets for profile in problems.profiles
    }  # the holdout shares them
    for profile in profiles.values():
        if not consumers.is_derived:  # a derived stage reads other columns
            check_columns(profile, consumers, named_columns, has_unloaded_rewards)
        _warn_of_unused_settings(profile, data)
    changes = list_reading_changes(consumers, [*datasets, *filter(None, [text, shots])])
    return DatasetSplits(train, eval_sets, text, template, overlapping_records, changes, named_columns)


def _find_contamination(
    eval_sets: dict[str, ProblemDataset],
    train: ProblemDataset | None,
    shots: ProblemDataset | None,
    earlier: Sequence[ProblemDataset],
) -> dict[str, set[int]]:
    """Return the records of each evaluation set that occur in the other datasets. Warn of those and of duplicates."""
    records: dict[str, set[int]] = {label: set() for label in eval_sets} if train or earlier else {}
    others = [("training data", train), ("few-shot examples", shots)]
    others += [("data of an earlier stage", problems) for problems in earlier]
    for label, problems in eval_sets.items():
        if all(map(is_open_ended, problems)):  # an open-ended prompt has many answers, so it may repeat
            continue
        for description, other in others:
            if other is not None and (indices := problems.find_overlap(other)):
                records.setdefault(label, set()).update(problems.rows["record"][indices].tolist())
                message = "%d of %d evaluation problems are also in the %s, such as %s."
                log.warning(message, len(indices), len(problems), description, problems[indices[0]].origin)
        if duplicate_count := len(problems) - len(set(problems.rows["key"].tolist())):
            message = "%d of the %d problems in %s are duplicates. Each copy counts in the metrics."
            log.warning(message, duplicate_count, len(problems), label)
    return records


def _warn_of_unused_settings(profile: SourceProfile, data: DataConfig) -> None:
    if not (data.system or data.shots or data.template != "{problem}"):
        return
    for sample in profile.samples:
        is_verbatim = sample.statement and sample.find_first_column(TEXT_COLUMNS) in ("prompt", None)
        if is_verbatim and not is_open_ended(sample):
            column = sample.find_source_column(sample.find_first_column(["prompt"]) or "messages")
            log.warning("A `%s` column is used verbatim, without data.system, data.shots and data.template.", column)
            return
