"""The local engine's paged KV cache: one copy of each prompt, and the completion tokens of each row.

Shapes are as in page_pool.py.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollouts.local.cuda_graphs import CudaGraphRunner
from rollouts.local.page_pool import PagePool, PageTable
from rollouts.local.paged_attention import PagedAttention
from rollouts.model.attention import AttentionLayer, compute_hidden_states, concatenate_ranges, get_kv_shape
from rollouts.model.device import copy_to_device, round_up_to_bucket
from rollouts.model.packed_layout import PackedLayout
from rollouts.model.vision import ImageEmbeddings

PAGE_SIZE = {"cpu": 32, "cuda": 64}  # in tokens
MAX_PAGE_SIZE = max(PAGE_SIZE.values())


class KVCache:
    """Runs prefill and decoding steps, and stores their keys and values. It grows with the tokens that it holds."""

    def __init__(self, model: PreTrainedModel, use_graphs: bool = False, use_triton: bool = False) -> None:
        self._model, self._use_triton = model, use_triton
        self._graph_runner = CudaGraphRunner() if use_graphs else None
        weight = model.get_input_embeddings().weight
        self._pools = [PagePool(get_kv_shape(model.config), PAGE_SIZE[weight.device.type], weight) for _ in range(2)]
        self._prompts, self._completions = self._pools
        self._prompt_lengths = np.zeros(0, np.int64)  # [prompts]
        self._row_prompts = np.zeros(0, np.int64)  # [N], ascending
        self._row_lengths = np.zeros(0, np.int64)  # [N], of the cached completion tokens

    @property
    def nbytes(self) -> int:
        return self._prompts.nbytes + self._completions.nbytes

    def prefill_prompts(
        self,
        prompts: Sequence[list[int]],
        group_sizes: Sequence[int],
        use_fused_attention: bool = False,
        images: Sequence[ImageEmbeddings | None] = (),
    ) -> Tensor:
        """Run each prompt once, and append a row for each sample. Returns their hidden states [new rows, hidden]."""
        first_prompt, new_rows = len(self._prompt_lengths), np.repeat(np.arange(len(prompts)), group_sizes)
        self._prompt_lengths = np.append(self._prompt_lengths, [len(prompt) for prompt in prompts])
        self._row_prompts = np.append(self._row_prompts, first_prompt + new_rows)
        self._row_lengths = np.append(self._row_lengths, np.zeros_like(new_rows))
        self._prompts.allocate_pages(self._prompt_lengths)
        layout = _PrefillLayout(self._prompts, first_prompt, prompts, use_fused_attention, images)
        last_indices = self._prompts.create_tensor(np.array([span.queries[-1] for span in layout.prompts])[new_rows])
        return compute_hidden_states(self._model, layout)[last_indices]

    def prepare_decoding(self, step_count: int) -> Callable[[Tensor], Tensor]:
        """Return a function to call `step_count` times, which never waits for the device.

        It runs one token [N] for each row, and returns hidden states [N, hidden] that its next call may overwrite.
        """
        row_count, starts = len(self._row_lengths), self._prompt_lengths[self._row_prompts]
        first_positions = starts + self._row_lengths
        self._row_lengths = self._row_lengths + step_count
        self._completions.allocate_pages(self._row_lengths)
        runner = self._graph_runner
        padded_rows = round_up_to_bucket(row_count, 16, 2) if runner else None
        prompt_spans = (np.zeros_like(self._prompt_lengths), self._prompt_lengths)
        tables = [
            *self._prompts.build_table(self._row_prompts, prompt_spans, padded_rows),
            *self._completions.build_table(np.arange(row_count), (starts, starts + self._row_lengths), padded_rows),
        ]
        # A padding row repeats the last row, and so writes the same keys and values to the same address.
        rows = np.arange(padded_rows or row_count).clip(max=row_count - 1)
        row_indices, positions = map(self._prompts.create_tensor, (rows, first_positions[rows] - 1))

        def decode_tokens(token_ids: Tensor) -> Tensor:
            positions.add_(1)
            if runner is None:
                return self._run_decode_step(token_ids, positions, *tables)
            return runner.run_step(self._run_decode_step, token_ids[row_indices], positions, *tables)[:row_count]

        return decode_tokens

    def retain_rows(self, is_retained: Sequence[bool]) -> None:
        """Free the rows that are False in `is_retained` [N], and the prompts that only they read."""
        row_mask = np.array(is_retained, bool)
        prompt_mask = np.bincount(self._row_prompts[row_mask], minlength=len(self._prompt_lengths)) > 0
        self._completions.retain_texts(row_mask)
        self._prompts.retain_texts(prompt_mask)
        self._prompt_lengths, self._row_lengths = self._prompt_lengths[prompt_mask], self._row_lengths[row_mask]
        self._row_prompts = (prompt_mask.cumsum() - 1)[self._row_prompts[row_mask]]

    def release_memory(self) -> None:
        """Free the pages of a cache without rows, and the CUDA graphs that refer to them."""
        self._graph_runner = self._graph_runner and CudaGraphRunner()
        for pool in self._pools:
            pool.release_memory()

    def _run_decode_step(self, token_ids: Tensor, positions: Tensor, *tables: Tensor) -> Tensor:
        """The arguments hold everything that differs between two steps of one shape, as a CUDA graph requires."""
        page_tables = [PageTable(*tables[:3]), PageTable(*tables[3:])]
        layout = _DecodeLayout(token_ids, positions, self._pools, page_tables, self._use_triton)
        return compute_hidden_states(self._model, layout)


class _PrefillLayout(PackedLayout):
    """Packed prompts, whose keys and values are also written to their pages."""

    def __init__(
        self,
        pool: PagePool,
        first_prompt: int,
        prompts: Sequence[list[int]],
        use_fused_attention: bool,
        images: Sequence[ImageEmbeddings | None],
    ) -> None:
        super().__init__([(prompt, []) for prompt in prompts], pool.device, use_fused_attention, images)
        self._pool = pool
        # A shared prefix has one index in the packed sequence, and is stored for each prompt.
        packed_indices = concatenate_ranges(part for prompt in self.prompts for part in prompt)
        self._packed_indices = copy_to_device(packed_indices, pool.device)
        lengths = [len(prompt) for prompt in prompts]
        numbers, offsets = np.divmod(np.concatenate([np.arange(length) for length in lengths]), pool.page_size)
        pages = pool.get_text_pages()[first_prompt + np.repeat(np.arange(len(prompts)), lengths), numbers]
        self._location = pool.locate_tokens(pool.create_tensor(pages), pool.create_tensor(offsets))

    def compute_attention(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._pool.write_tokens(layer.index, self._location, key[self._packed_indices], value[self._packed_indices])
        return super().compute_attention(layer, query, key, value)


class _DecodeLayout:
    """One new token for each of N rows, which attends to its prompt's pages and to its own."""

    images: tuple[Tensor, Tensor] | None = None

    def __init__(
        self, token_ids: Tensor, positions: Tensor, pools: list[PagePool], tables: list[PageTable], use_triton: bool
    ) -> None:
        self.token_ids, self.positions = token_ids, positions
        self._pools, self._tables, self._use_triton = pools, tables, use_triton
        self._reference: PagedAttention | None = None
        page_spans, _, row_pages = tables[1]
        lengths, page_size = positions - page_spans[row_pages[:, 0], 0], pools[1].page_size
        pages = row_pages.gather(1, lengths[:, None] // page_size)[:, 0]
        self._location = pools[1].locate_tokens(pages, lengths % page_size)

    def compute_attention(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._pools[1].write_tokens(layer.index, self._location, key, value)
        pools = [pool.layers[layer.index] for pool in self._pools]
        if not self._use_triton:
            if self._reference is None:
                like = query.float() if layer.has_fp32_scores else query
                self._reference = PagedAttention(self._tables, self.positions, like, self._pools[1].page_size)
            return self._reference.compute_attention(layer, query, pools)
        from rollouts.kernels.paged_attention import attend_pages

        tables = [(table.page_spans, table.page_rows) for table in self._tables]
        settings = layer.scale, layer.window, layer.softcap
        return attend_pages(query, self.positions, pools, tables, self._row_entries, *settings)

    @cached_property
    def _row_entries(self) -> Tensor:
        """Each row's indices into the concatenated `page_rows` of both pools."""
        prompts, completions = self._tables
        shifted = torch.where(completions.row_entries < 0, -1, completions.row_entries + prompts.page_rows.numel())
        return torch.cat([prompts.row_entries, shifted], dim=1)
