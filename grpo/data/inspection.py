"""Dataset inspection: decoded previews of examples, and token length statistics."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from grpo.data.supervised import SupervisedDataset
from grpo.data.tokenization import PromptDataset
from grpo.types import EpisodeGroup
from rewards import get_gold_error, split_gold

MAX_MEASURED_ROWS = 20_000  # a larger dataset is measured on a seeded sample
LENGTH_COLUMNS = ["rows", "mean", "min", "median", "95%", "99%", "max"]


def format_preview(
    items: PromptDataset | SupervisedDataset, tokenizer: Any, count: int, show_ids: bool
) -> Iterator[str]:
    """Yield headings and texts for the first `count` items, decoded from their token ids with special tokens."""
    for index in range(min(count, len(items))):
        item = items[index]
        prompt_ids = item.prompt_ids if isinstance(item, EpisodeGroup) else item.token_ids
        parts = [("prompt", prompt_ids)]
        if isinstance(item, EpisodeGroup):
            names = ["chosen", "rejected"] if item.episodes[1:] else ["trained"]
            for name, episode in zip(names, item.episodes, strict=True):
                ids = episode.token_ids.tolist()
                boundaries = [0, *(np.flatnonzero(np.diff(episode.loss_mask)) + 1), len(ids)]
                for span_index, (start, end) in enumerate(pairwise(boundaries)):
                    parts.append((name if span_index % 2 == 0 else "not trained", ids[start:end]))
        problem = items.problems[index]
        yield f"=== {problem.origin}"
        for name, ids in parts:
            heading = f"--- {name}, {len(ids)} tokens"
            yield f"{heading}: {ids}" if show_ids else heading
            yield tokenizer.decode(ids)
        if not isinstance(item, EpisodeGroup) and problem.gold is not None:
            # A gold that the checker cannot read, such as a mapping, is valid for a custom reward.
            answer = problem.gold if get_gold_error(problem.gold) else ", ".join(split_gold(problem.gold))
            yield f"--- answer\n{answer}"


def build_length_table(label: str, items: PromptDataset | SupervisedDataset) -> dict[str, list[str]]:
    """Return rows of token length statistics, each with a cell for each of LENGTH_COLUMNS."""
    indices = np.sort(np.random.default_rng(0).permutation(len(items))[:MAX_MEASURED_ROWS])
    if isinstance(items, PromptDataset):
        lengths = {"prompt": [len(prompt.token_ids) for prompt in items[indices]]}
    else:
        examples = [items[index] for index in indices]
        lengths = {
            "prompt": [len(example.prompt_ids) for example in examples],
            "total": [example.max_sequence_length for example in examples],
        }
        lengths["target"] = [episode.length for example in examples for episode in example.episodes]
    return {
        f"{label}: {name}": [
            f"{number:,.0f}" for number in (len(items), np.mean(values), *np.percentile(values, [0, 50, 95, 99, 100]))
        ]
        for name, values in lengths.items()
    }
