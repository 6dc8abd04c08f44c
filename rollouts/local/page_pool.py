"""Paged storage of keys and values, and the page tables by which attention reads it.

Shapes are as in model/attention.py, with P pages of S tokens, O texts, N rows and at most G rows that read one text.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollouts.model.device import copy_to_device, round_up_to_bucket

type Integers = NDArray[np.int64]
GROWTH_FACTOR = 1.5


class LayerPages(NamedTuple):
    """One layer of a pool. Keys are transposed, which makes a CPU's product with few queries several times faster."""

    keys: Tensor  # [capacity * K, D, S]
    values: Tensor  # [capacity * K, S, D]


class PageTable(NamedTuple):
    """Which rows of a decoding step read which pages of a pool. Each table is padded with -1."""

    page_spans: Tensor  # [P, 2], the position of a page's first token, and the end of its text
    page_rows: Tensor  # [P, G], the rows that read a page
    row_entries: Tensor  # [N, pages of a text], each row's indices into the flattened `page_rows`, in text order


class PagePool:
    """The pages of a list of texts. Used pages are contiguous from 0, so a batched kernel reads them in place."""

    def __init__(self, kv_shape: tuple[int, int, int], page_size: int, like: Tensor) -> None:
        """`kv_shape` is (layers, K, D). The pool has the dtype and the device of `like`."""
        layer_count, self._head_count, self._head_size = kv_shape
        self.page_size, self.device = page_size, like.device
        # [2, capacity, K, S * D] each. Separate tensors need little extra memory while they are reallocated.
        self._buffers = [like.new_zeros(2, 0, self._head_count, page_size * self._head_size)] * layer_count
        self.layers: list[LayerPages] = []
        self._page_texts = np.zeros(0, np.int64)  # [P], the text that owns each page
        self._page_numbers = np.zeros(0, np.int64)  # [P], each page's index within its text
        self._min_capacity = 0
        self._padded_group_size, self._padded_width = 1, 16  # they never shrink, so that CUDA graphs stay valid

    @property
    def capacity(self) -> int:
        return self._buffers[0].shape[1]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    @property
    def page_count(self) -> int:
        return len(self._page_texts)

    def allocate_pages(self, lengths: Integers) -> None:
        """Give each text the pages for its entry of `lengths` [O]. New texts are at the end."""
        current = np.bincount(self._page_texts, minlength=len(lengths))
        missing = np.maximum(-(-lengths // self.page_size) - current, 0)
        if not missing.any():
            return
        texts = np.repeat(np.arange(len(lengths)), missing)
        numbers = current[texts] + np.arange(len(texts)) - np.searchsorted(texts, texts)
        if (required := _round_page_count(self.page_count + len(texts))) > self.capacity:
            self._resize_layers(max(int(required * GROWTH_FACTOR), self._min_capacity))
        self._page_texts = np.append(self._page_texts, texts)
        self._page_numbers = np.append(self._page_numbers, numbers)

    def retain_texts(self, is_retained: NDArray[np.bool_]) -> None:
        """Free the pages of the texts that are False in `is_retained` [O], and renumber the others."""
        is_used = is_retained[self._page_texts]
        order = np.arange(is_used.sum())
        holes = np.flatnonzero(~is_used[: len(order)])
        if len(holes):  # the last pages move into them
            order[holes] = len(order) + np.flatnonzero(is_used[len(order) :])
            targets, sources = self.create_tensor(holes), self.create_tensor(order[holes])
            for buffer in self._buffers:
                buffer.index_copy_(1, targets, buffer.index_select(1, sources))
        self._page_texts = (is_retained.cumsum() - 1)[self._page_texts[order]]
        self._page_numbers = self._page_numbers[order]

    def release_memory(self) -> None:
        """Free an empty pool's tensors. The next allocation restores its capacity at once."""
        self._min_capacity = max(self._min_capacity, self.capacity)
        self._resize_layers(0)

    def get_text_pages(self, width: int = 0) -> Integers:
        """Return each text's pages in order, [O, at least `width`], padded with -1."""
        pages = np.full((int(self._page_texts.max()) + 1, max(width, int(self._page_numbers.max()) + 1)), -1)
        pages[self._page_texts, self._page_numbers] = np.arange(self.page_count)
        return pages

    def build_table(self, row_texts: Integers, spans: tuple[Integers, Integers], padded_rows: int | None) -> PageTable:
        """Return the table for rows that read `row_texts` [N], which ascend. `spans` [O] bound each text's positions.

        `padded_rows` selects shapes that rarely change, for a CUDA graph. Its padding rows repeat the last row.
        """
        rows = np.arange(len(row_texts))
        slots = rows - np.searchsorted(row_texts, row_texts)
        page_count, group_size, width = _round_page_count(self.page_count), int(slots.max()) + 1, 0
        if padded_rows:
            width = round_up_to_bucket(int(self._page_numbers.max()) + 1, 1, 1)
            width = self._padded_width = max(self._padded_width, width)
            group_size = self._padded_group_size = max(self._padded_group_size, group_size)
            page_count = self.capacity
        text_rows = np.full((len(spans[0]), group_size), -1)
        text_rows[row_texts, slots] = rows
        pages = np.full((page_count, 2 + group_size), -1)
        pages[: self.page_count, 0] = spans[0][self._page_texts] + self._page_numbers * self.page_size
        pages[: self.page_count, 1] = spans[1][self._page_texts]
        pages[: self.page_count, 2:] = text_rows[self._page_texts]
        row_pages = self.get_text_pages(width)[row_texts]
        entries = np.where(row_pages < 0, -1, row_pages * group_size + slots[:, None])
        if padded_rows:
            entries = entries[np.arange(padded_rows).clip(max=rows[-1])]
        return PageTable(*map(self.create_tensor, (pages[:, :2].copy(), pages[:, 2:].copy(), entries)))

    def locate_tokens(self, pages: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Convert the pages [N] of N tokens and their offsets [N] in them to a location for `write_tokens`."""
        return pages[:, None] * self._head_count + torch.arange(self._head_count, device=self.device), offsets[:, None]

    def write_tokens(self, layer_index: int, location: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None:
        """Store key and value [N, K, D]."""
        keys, values = self.layers[layer_index]
        keys.mT.index_put_(location, key)
        values.index_put_(location, value)

    def create_tensor(self, values: Integers) -> Tensor:
        """Copy `values` to the pool's device."""
        return copy_to_device(torch.from_numpy(values), self.device)

    def _resize_layers(self, capacity: int) -> None:
        self.layers = []
        for index, old in enumerate(self._buffers):
            # Zeros, because attention multiplies the unused part of a page by weights of 0.
            new = self._buffers[index] = old.new_zeros(2, capacity, *old.shape[2:])
            new[:, : self.page_count] = old[:, : self.page_count]
            keys, values = new.flatten(1, 2)
            self.layers.append(
                LayerPages(keys.unflatten(1, (-1, self.page_size)), values.unflatten(1, (self.page_size, -1)))
            )


def _round_page_count(page_count: int) -> int:
    """Return the number of pages that a step reads. oneDNN compiles a kernel for each distinct number."""
    return round_up_to_bucket(page_count, 1, 16)
