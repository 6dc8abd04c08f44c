"""Sequence packing: concatenates groups without padding, with each prompt once, and balances them across ranks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from grpo.types import Episode, EpisodeGroup
from rollouts import Completion


@dataclass
class PackedSequence:
    """The groups of one forward pass."""

    groups: list[EpisodeGroup] = field(default_factory=list)
    size: int = 0  # input tokens

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes]


# For a rank that must take part in a collective forward pass but has no episodes left.
DUMMY_BATCH = PackedSequence(
    [EpisodeGroup([0], [Episode.from_completion(Completion([0, 0], [0.0, 0.0]), advantage=0.0)])], 2
)


def pack_for_ranks(
    groups: Sequence[EpisodeGroup], token_budget: int, world_size: int, keep_groups_together: bool = False
) -> list[list[PackedSequence]]:
    """Return each rank's packed sequences, with about the same number of tokens on every rank."""
    tokens_per_rank = math.ceil(sum(group.input_token_count for group in groups if group.episodes) / world_size)
    subgroups: list[EpisodeGroup] = []
    for group in groups:
        max_tokens = group.input_token_count if keep_groups_together else min(token_budget, tokens_per_rank)
        subgroups += _split_group(group, max_tokens)
    groups_by_rank: list[list[EpisodeGroup]] = [[] for _ in range(world_size)]
    token_counts = [0] * world_size
    for subgroup in sorted(subgroups, key=lambda subgroup: -subgroup.input_token_count):
        rank = token_counts.index(min(token_counts))
        groups_by_rank[rank].append(subgroup)
        token_counts[rank] += subgroup.input_token_count
    return [_pack_first_fit(rank_groups, token_budget) for rank_groups in groups_by_rank]


def _split_group(group: EpisodeGroup, max_tokens: int) -> Iterator[EpisodeGroup]:
    """Yield subgroups of at most `max_tokens` input tokens, or of one episode. Each repeats the prompt."""
    episodes: list[Episode] = []
    token_count = len(group.prompt_ids)
    for episode in group.episodes:
        input_length = episode.length - 1
        if episodes and token_count + input_length > max_tokens:
            yield replace(group, episodes=episodes)
            episodes, token_count = [], len(group.prompt_ids)
        episodes.append(episode)
        token_count += input_length
    if episodes:
        yield replace(group, episodes=episodes)


def _pack_first_fit(groups: Iterable[EpisodeGroup], token_budget: int) -> list[PackedSequence]:
    """Pack `groups`, sorted by decreasing size. A pack exceeds `token_budget` only if its single group does."""
    packs: list[PackedSequence] = []
    for group in groups:
        token_count = group.input_token_count
        pack = next((pack for pack in packs if pack.size + token_count <= token_budget), None)
        if pack is None:
            packs.append(pack := PackedSequence())
        pack.groups.append(group)
        pack.size += token_count
    return packs
