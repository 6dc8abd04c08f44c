"""Tokenized datasets for SFT, DPO and pretraining. A prompt has the same token ids here as in sampling."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grpo.data.dataset import UNBOUNDED_SIZE, ProblemDataset
from grpo.data.problems import Problem
from grpo.data.spool import Spool
from grpo.data.targets import TargetSpec
from grpo.data.tokenization import PromptEncoder, apply_length_limits, split_into_batches
from grpo.data.turns import render_turns
from grpo.types import Episode, EpisodeGroup
from rollouts import Image
from rollouts.model.loading import ModelSource

TEXT_WINDOW = 2048


class SupervisedDataset(Sequence[EpisodeGroup]):
    """Offline episode groups. An overlong one is rejected or dropped, never truncated; raw text is split into windows.

    A row that is certain to give one example within the limit is tokenized on access, and any other at construction.
    """

    def __init__(
        self, problems: ProblemDataset, targets: TargetSpec, encoder: PromptEncoder, mask_prompt: bool = True
    ) -> None:
        self._targets, self._encoder, self._mask_prompt, self._spool = targets, encoder, mask_prompt, Spool()
        data, context_length = encoder.data, encoder.model.context_length
        self._window_length = min(data.max_length or TEXT_WINDOW, context_length or UNBOUNDED_SIZE)
        limits = {"data.max_length": data.max_length, "the model's context": context_length}
        limit = self._window_length if targets.is_text else min(filter(None, [*limits.values(), UNBOUNDED_SIZE]))
        bounds = problems.rows["row_size"] + (2 if targets.is_text else 2 * encoder.bound_template_overhead())
        bounds += encoder.bound_image_tokens(problems) + encoder.bound_template_columns(problems)
        is_eager = bounds > limit
        is_eager[0] = True
        is_single_column = len(targets.columns) == 1 and targets.columns != ("messages",) and not targets.template
        if not is_single_column or encoder.model.has_unembedded_tokens:
            is_eager[:] = True

        # Each entry is (row index, spool record or -1 if tokenized on access, token count or its bound).
        eager_entries = []
        for batch in split_into_batches(np.flatnonzero(is_eager)):
            for row, examples in zip(batch, self._encode_rows(list(problems[batch])), strict=True):
                for example in examples:
                    eager_entries.append((row, len(self._spool), example.max_sequence_length))
                    image_spans = [(image.token_range.start, image.token_range.stop) for image in example.images]
                    episodes = [
                        (episode.token_ids.tolist(), episode.loss_mask.tolist()) for episode in example.episodes
                    ]
                    self._spool.append([example.prompt_ids, episodes, image_spans])
        lazy_rows = np.flatnonzero(~is_eager)
        lazy_entries = np.stack([lazy_rows, np.full_like(lazy_rows, -1), bounds[lazy_rows]], axis=1)
        entries = np.concatenate([np.array(eager_entries).reshape(-1, 3), lazy_entries])
        rows, records, lengths = entries[entries[:, 0].argsort(kind="stable")].astype(int).T
        is_kept = apply_length_limits(lengths, lambda index: problems[rows[index]].origin, limits, data, "examples")
        self.problems: ProblemDataset = problems[rows[is_kept]]  # the row of each example
        self._records = records[is_kept]

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        record, problem = self._records[index], self.problems[index]
        if record < 0:
            return self._encode_rows([problem])[0][0]
        prompt_ids, episodes, image_spans = self._spool[record]
        images = tuple(Image(file, range(*span)) for file, span in zip(problem.images, image_spans, strict=False))
        return EpisodeGroup(prompt_ids, [Episode.from_tokens(*fields) for fields in episodes], images, problem.origin)

    def _encode_rows(self, problems: list[Problem]) -> list[list[EpisodeGroup]]:
        """Return the examples of each row."""
        if self._targets.is_text:
            return list(_encode_text_windows(problems, self._encoder, self._window_length))
        by_row = _encode_replies(problems, self._targets, self._encoder)
        if self._mask_prompt:
            return by_row
        return [list(map(_unmask_prompt, row)) for row in by_row]


def _unmask_prompt(example: EpisodeGroup) -> EpisodeGroup:
    """Include the prompt tokens after its last image in the loss."""
    start = example.images[-1].token_range.stop if example.images else 1
    target = example.prompt_ids[start:] + example.episodes[0].token_ids.tolist()
    return replace(example, prompt_ids=example.prompt_ids[:start], episodes=[Episode.from_tokens(target)])


def _encode_text_windows(
    problems: Sequence[Problem], encoder: PromptEncoder, window_length: int
) -> Iterator[list[EpisodeGroup]]:
    """Split each text into windows that overlap by one token, so that every token but the first is predicted."""
    for problem, ids in zip(
        problems, encoder.encode_texts([problem.columns["text"] for problem in problems]), strict=True
    ):
        ids = _append_eos(ids, encoder.model)
        starts = range(0, len(ids) - 1, window_length - 1)
        yield [
            EpisodeGroup(
                [ids[start]], [Episode.from_tokens(ids[start + 1 : start + window_length])], origin=problem.origin
            )
            for start in starts
        ]


def _encode_replies(
    problems: Sequence[Problem], targets: TargetSpec, encoder: PromptEncoder
) -> list[list[EpisodeGroup]]:
    """Return the examples of each row: one per turn, with consecutive turns merged where possible."""
    turns = [(row, *turn) for row, problem in enumerate(problems) for turn in render_turns(problem, targets, encoder)]
    prompts = encoder.encode_texts([prompt for _, prompt, _ in turns])
    sequences = iter(encoder.encode_texts([prompt + reply for _, prompt, replies in turns for reply in replies]))
    by_row: list[list[EpisodeGroup]] = [[] for _ in problems]
    last_turns = {row: turn_index for turn_index, (row, *_) in enumerate(turns)}
    for turn_index, ((row, _, replies), prompt_ids) in enumerate(zip(turns, prompts, strict=True)):
        episodes = []
        for reply in replies:
            ids = next(sequences)
            if ids[: len(prompt_ids)] == prompt_ids:
                ids = ids[len(prompt_ids) :]
            else:  # a token spans the prompt boundary, which cannot happen in sampling
                ids = encoder.encode_texts([reply], add_bos=False)[0]
            episodes.append(Episode.from_tokens(_append_eos(ids, encoder.model)))
        prompt_ids, images = encoder.expand_image_tokens(
            prompt_ids, problems[row], is_last_turn=turn_index == last_turns[row]
        )
        examples, example = by_row[row], EpisodeGroup(prompt_ids, episodes, images, problems[row].origin)
        if examples and (merged := _merge_turns(examples[-1], example)):
            examples[-1] = merged
        else:
            examples.append(example)
    return by_row


def _merge_turns(earlier: EpisodeGroup, later: EpisodeGroup) -> EpisodeGroup | None:
    """Merge two turns into one sequence. Return None if `later` adds an image or renders earlier turns differently."""
    start, earlier_ids = len(earlier.prompt_ids), earlier.prompt_ids + earlier.episodes[0].token_ids.tolist()
    if later.prompt_ids[: len(earlier_ids)] != earlier_ids or later.images != earlier.images:
        return None
    reply = later.episodes[0].token_ids.tolist()
    mask = (
        earlier.episodes[0].loss_mask.tolist()
        + [False] * (len(later.prompt_ids) - len(earlier_ids))
        + [True] * len(reply)
    )
    return replace(earlier, episodes=[Episode.from_tokens(later.prompt_ids[start:] + reply, mask)])


def _append_eos(ids: list[int], model: ModelSource) -> list[int]:
    """Append an EOS token unless one is among the last two; a template may write a line break after it."""
    if not model.eos_ids or model.eos_ids.intersection(ids[-2:]):
        return ids
    eos_id = model.tokenizer.eos_token_id
    return [*ids, min(model.eos_ids) if eos_id is None else eos_id]
