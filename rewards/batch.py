"""The arguments of a reward function: a batch of TRL's keyword arguments, and the per-sample view of it.

`prompts`, `completions`, `completion_ids`, `finished` and each dataset column are lists with one entry per sample.
`trainer_state`, `log_extra` and `log_metric` are shared by the batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rewards.thinking import find_open_thinking_tag

Batch = Mapping[str, Any]
GOLD_COLUMNS = ("answer", "ground_truth", "gold", "solution")
TEXT_KEYS = ("completion", "solution_str")  # for the per-sample and verl signatures; TRL does not pass them
# Present for a dataset row: `gold`, with its original type, and `columns`, as built-in rewards and `when` read them.
RESOLVED_KEY = "resolved_row"
_GENERATED_KEYS = (*TEXT_KEYS, "completion_ids", "finished")
_SINGULAR_NAMES = {"prompts": "prompt", "completions": "completion"}


def build_group_batch(
    columns: Mapping[str, Any],
    prompt: str | list[dict[str, Any]],
    texts: Sequence[str],
    token_ids: Sequence[Sequence[int]],
    finished: Sequence[bool],
    plain_texts: Sequence[str] | None = None,
    messages: Sequence[dict[str, Any] | None] = (),
) -> dict[str, Any]:
    """Build the batch for the completions of one prompt.

    `texts` include every thinking tag, also one that ends the prompt. `plain_texts` are decoded without special
    tokens, as in TRL and verl, and default to `texts`. `messages` are the completions that the tokenizer has parsed.
    """
    plain_texts = list(texts if plain_texts is None else plain_texts)
    completions: list[Any] = plain_texts
    if not isinstance(prompt, str):
        pairs = zip(plain_texts, messages or [None] * len(texts), strict=True)
        completions = [[message or {"role": "assistant", "content": text}] for text, message in pairs]
    row = {name: value for name, value in columns.items() if name != "prompt"} | {"prompts": prompt}
    return (
        {"finished": list(finished)}
        | {name: [value] * len(texts) for name, value in row.items()}
        | {"completion": list(texts), "solution_str": plain_texts, "completions": completions}
        | {"completion_ids": [list(ids) for ids in token_ids], "trainer_state": None}
        | {"log_extra": lambda column, values: None, "log_metric": lambda name, value: None}
    )


def select_samples(batch: Batch, indices: Sequence[int]) -> dict[str, Any]:
    """Return the sub-batch at `indices`. Its `log_extra` logs None for the samples that are not selected."""

    def log_extra(column: str, values: Sequence[Any]) -> None:
        values_by_index = dict(zip(indices, values, strict=False))
        batch["log_extra"](column, [values_by_index.get(index) for index in range(len(batch["completions"]))])

    selected = {
        name: [value[index] for index in indices] if isinstance(value, list) else value for name, value in batch.items()
    }
    return selected | {"log_extra": log_extra}


def extract_sample(batch: Batch, index: int, use_resolved_columns: bool = False) -> dict[str, Any]:
    """Return the arguments of one sample, with `completion` as text and the gold answer as `answer`.

    With `use_resolved_columns`, columns have their standard names, and the gold answer is the text in the data file.
    """
    sample = {
        _SINGULAR_NAMES.get(name, name): value[index] if isinstance(value, list) else value
        for name, value in batch.items()
    }
    if "completion" in batch:
        sample["completion"] = batch["completion"][index]
    else:  # the batch is from TRL's trainer, which leaves an opening thinking tag in the prompt
        text = sample["completion"] if isinstance(sample["completion"], str) else sample["completion"][-1]["content"]
        sample |= {"completion": find_open_thinking_tag(sample.get("prompt")) + text, "solution_str": text}
    resolved = sample.pop(RESOLVED_KEY, None)
    if resolved and use_resolved_columns:
        return sample | {name: value for name, value in resolved["columns"].items() if name not in _GENERATED_KEYS}
    gold = resolved["gold"] if resolved else find_gold(sample)
    return sample if gold is None else sample | {"answer": gold}


def convert_to_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `prompt` as chat messages. A string becomes one user message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def get_problem_text(prompt: str | Sequence[Mapping[str, Any]]) -> str:
    """Return a text prompt, or the last user message of a chat prompt, which may end with an assistant prefill."""
    if isinstance(prompt, str):
        return prompt
    return next((message for message in reversed(prompt) if message.get("role") == "user"), prompt[-1])["content"]


def find_gold(columns: Mapping[str, Any]) -> Any:
    """Return the gold (reference) answer of a row, or None. verl's `reward_model.ground_truth` takes precedence."""
    verl_column = columns.get("reward_model")
    verl_gold = verl_column.get("ground_truth") if isinstance(verl_column, dict) else None
    return next((gold for gold in (verl_gold, *map(columns.get, GOLD_COLUMNS)) if gold is not None), None)
