"""Base class of the problem generators, with the hash-based train and evaluation split."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

from pydantic import Field

from grpo.config.fields import ConfigSection, NonNegativeInt, PositiveInt
from grpo.errors import InputError

Split = Literal["train", "eval"]
DEFAULT_SIZE = {"train": 4000, "eval": 200}
MAX_REJECTED_DRAWS = 200_000


class ProblemGenerator(ConfigSection):
    """The options that all generators share."""

    size: PositiveInt | None = Field(None, le=10**7)
    seed: NonNegativeInt = 0
    part: Literal["validation", "test"] | None = None  # selects one half of the held-out problems

    def is_in_split(self, split: Split, key: str) -> bool:
        """Return whether `key` is in `split`. A fixed fifth of all keys is held out, independent of the seed."""
        bucket = zlib.crc32(key.encode()) % 10
        eval_buckets = {None: (0, 5), "validation": (0,), "test": (5,)}
        return bucket in eval_buckets[self.part] if split == "eval" else bucket not in eval_buckets[None]

    def draw_distinct_rows(
        self, split: Split, draw_row: Callable[[], tuple[str, dict[str, Any]]]
    ) -> Iterator[dict[str, Any]]:
        """Yield distinct rows of `split` by rejection sampling. `draw_row` returns a split key and a row.

        Without `size`, yield the default number of rows, or all of them if there are fewer.
        """
        seen: set[str] = set()
        rejected_count = 0
        while len(seen) < (self.size or DEFAULT_SIZE[split]) and rejected_count < MAX_REJECTED_DRAWS:
            key, row = draw_row()
            rejected_count += 1
            if self.is_in_split(split, key) and (identity := f"{row['problem']}{row.get('images', '')}") not in seen:
                seen.add(identity)
                rejected_count = 0
                yield row
        if self.size is not None and len(seen) < self.size:
            raise InputError(
                f"data.{split}.size is {self.size}, but the generator has only about {len(seen)} distinct problems."
            )


def build_pair_key(left: int, right: int) -> str:
    """Return a split key that is symmetric, because training on 12 + 34 would leak 34 + 12."""
    return f"{min(left, right)},{max(left, right)}"
