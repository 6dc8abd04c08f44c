"""Behavior changes of release 0.4.0 that affect a run stored by an earlier release when it is resumed."""

import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from grpo.config import Recipe
from grpo.run.directory import RunDirectory, read_state
from rewards.builtin import BUILTIN_REWARDS
from rewards.thinking import normalize_thinking, select_thinking_tokens

if TYPE_CHECKING:
    from rollouts.model.loading import ModelSource

log = logging.getLogger(__name__)


def list_behavior_changes(
    directory: RunDirectory, recipe: Recipe, reading_changes: Sequence[str], source: "ModelSource"
) -> list[str]:
    """Return a sentence for each fix that applies to the run in `directory`."""
    changes, template = list(reading_changes), str(source.tokenizer.chat_template)
    if normalize_thinking(template) != template:
        changes.append("The chat template's thinking delimiters are now treated like <think> and </think>.")
    if recipe.algorithm.uses_rollouts or recipe.data.has_eval:
        changes += _list_sampling_changes(source)
        summary_path = directory.path / "summary.json"  # an interrupted evaluation may have none
        is_float32 = summary_path.exists() and read_state(summary_path).get("dtype") == "float32"
        if (recipe.lora or recipe.model.adapter) and not is_float32:
            changes.append("Sampling uses the adapter's full update, part of which was lost to 16-bit rounding.")
    if recipe.algorithm.uses_rollouts:
        changes += _list_reward_changes(recipe)
    if recipe.data.has_eval:
        changes.append("Held-out accuracy is graded by the answer checker's new rules.")
    return changes


def warn_of_changes(changes: Sequence[str]) -> None:
    """Log one warning that lists `changes`, if there are any."""
    if changes:
        log.warning(
            "This run was stored by a release before 0.4.0. The resumed run differs as follows:%s",
            "".join(f"\n  - {change}" for change in changes),
        )


def _list_sampling_changes(source: "ModelSource") -> Iterator[str]:
    tokenizer = source.tokenizer
    for stop_string in (*tokenizer.convert_ids_to_tokens(sorted(source.stop_ids - source.eos_ids)), *source.stop_texts):
        yield f"Sampling also stops at {stop_string!r}, with which the chat template ends a turn."
    special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if thinking_tokens := select_thinking_tokens(special_tokens):
        yield f"The special tokens {', '.join(sorted(thinking_tokens))} now delimit thinking, which is not graded."


def _list_reward_changes(recipe: Recipe) -> Iterator[str]:
    for term in recipe.rewards:
        label, builtin = term.effective_label, BUILTIN_REWARDS.get(term.name)
        if builtin is None:
            yield (
                f"The reward {label}, in TRL's or verl's form, gets no opening <think> from the prompt. If it "
                "calls the answer checker, that has new rules."
            )
        elif builtin.reads_gold:
            yield f"The reward {label} has the answer checker's new rules, which reject a restated problem."
        if term.name == "numeric_closeness":
            yield f"The reward {label} takes the relative error for a gold answer below 1 too."
        if term.gate:
            yield f"The reward {label} is not called where its gate is 0."
        if term.timeout:
            yield f"A sample on which the reward {label} times out ranks last."
        if term.when:
            yield f"The `when` of the reward {label} matches booleans and numbers that a file stores as text."
    if recipe.data.by_pass_rate and len(recipe.rewards) > 1:
        yield "data.by_pass_rate follows the reward that judges correctness, instead of the first."
