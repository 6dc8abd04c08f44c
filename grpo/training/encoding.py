"""Tokenization of a recipe's training and evaluation datasets."""

import logging
from dataclasses import dataclass

from grpo.config import Recipe
from grpo.data.column_usage import describe_columns
from grpo.data.dataset import ProblemDataset
from grpo.data.inspection import format_preview
from grpo.data.splits import DatasetSplits
from grpo.data.supervised import SupervisedDataset
from grpo.data.targets import TargetSpec
from grpo.data.tokenization import PromptDataset, PromptEncoder
from grpo.training.preflight import build_data_consumers
from rollouts.model.loading import ModelSource

log = logging.getLogger(__name__)
MAX_PREVIEW_CHARACTERS = 1200  # per part of the example that is logged at the start of a run
MAX_PREVIEW_PARTS = 16


@dataclass(frozen=True)
class EvalData:
    """The tokenized evaluation datasets."""

    prompts: dict[str, PromptDataset]  # for generation, by label
    examples: list[SupervisedDataset]  # for the validation loss
    text: SupervisedDataset | None  # eval.text, for measuring forgetting
    seen: dict[str, set[int]]  # DatasetSplits.overlapping_records

    @property
    def longest(self) -> int:
        """An upper bound on the tokens of an evaluation prompt with its completion."""
        return max((prompts.max_sequence_length for prompts in self.prompts.values()), default=0)


def encode_training(
    recipe: Recipe, data: DatasetSplits, targets: TargetSpec | None, model: ModelSource
) -> PromptDataset | SupervisedDataset:
    """Return the tokenized training data: prompts, or supervised examples if `targets` is set."""
    assert data.train is not None
    encoder = PromptEncoder(data.template, model)
    _log_columns(recipe, data, data.train, targets)
    items: PromptDataset | SupervisedDataset
    if targets is None:
        items = PromptDataset(data.train, encoder, recipe.rollout.max_tokens)
    else:
        items = SupervisedDataset(data.train, targets, encoder, recipe.algorithm.get_option("mask_prompt") is not False)
    _log_example(items, model)
    return items


def encode_evaluation(
    recipe: Recipe, data: DatasetSplits, targets: TargetSpec | None, sampled: bool, model: ModelSource
) -> EvalData:
    """Return the tokenized evaluation data: supervised examples if `targets` is set, and prompts if `sampled`."""
    encoder, max_tokens = PromptEncoder(data.template, model), recipe.eval.max_tokens or recipe.rollout.max_tokens
    mask_prompt = recipe.algorithm.get_option("mask_prompt") is not False
    for problems in data.eval.values():
        if not data.train or problems.profiles is not data.train.profiles:
            _log_columns(recipe, data, problems, targets)
    prompts, examples = {}, []
    if sampled:
        prompts = {label: PromptDataset(problems, encoder, max_tokens) for label, problems in data.eval.items()}
    if targets:
        examples = [SupervisedDataset(problems, targets, encoder, mask_prompt) for problems in data.eval.values()]
    text = SupervisedDataset(data.text, TargetSpec(("text",)), encoder) if data.text else None
    encoded = EvalData(prompts, examples, text, data.overlapping_records)
    if encoded.prompts and not data.train:
        _log_example(next(iter(encoded.prompts.values())), model)
    return encoded


def _log_columns(recipe: Recipe, data: DatasetSplits, problems: ProblemDataset, targets: TargetSpec | None) -> None:
    for profile in problems.profiles:
        log.info(
            "Columns of %s. %s.",
            profile.source.name,
            describe_columns(profile, build_data_consumers(recipe), data.named_columns, targets),
        )


def _log_example(items: PromptDataset | SupervisedDataset, model: ModelSource) -> None:
    """Log the first example, truncated, with control characters escaped so that a terminal does not interpret them."""
    parts = list(format_preview(items, model.tokenizer, 1, show_ids=False))
    max_items = 1 + 2 * MAX_PREVIEW_PARTS  # the origin, then a heading and a text for each part
    if len(parts) > max_items:
        parts = [*parts[:max_items], "[...]"]
    half = MAX_PREVIEW_CHARACTERS // 2
    text = "\n".join(
        f"{part[:half]}[...]{part[-half:]}" if len(part) > MAX_PREVIEW_CHARACTERS else part for part in parts
    )
    text = "".join(
        char if char.isprintable() or char in "\n\t" else char.encode("unicode_escape").decode() for char in text
    )
    log.info("The first example, decoded from its token ids:\n%s", text)
