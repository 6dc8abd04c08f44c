"""Decoding attention over pages, in PyTorch and in Triton, against dense attention over each row's own tokens."""

import numpy as np
import pytest
import torch

from rollouts.local.kv_cache import PAGE_SIZE, _DecodeLayout
from rollouts.local.page_pool import PagePool
from rollouts.model.attention import AttentionLayer, apply_softcap

pytest.importorskip("triton")


def store_texts(pool, texts):
    """Store each text [2, length, K, D] after a text that is then freed, so that pages move."""
    pool.allocate_pages(np.array([pool.page_size + 1, *(text.shape[1] for text in texts)]))
    for pages, text in zip(pool.get_text_pages()[1:], texts, strict=True):
        numbers, offsets = np.divmod(np.arange(text.shape[1]), pool.page_size)
        pool.write_tokens(0, pool.locate_tokens(*map(pool.create_tensor, (pages[numbers], offsets))), *text)
    pool.retain_texts(np.arange(len(texts) + 1) > 0)


def compare_with_dense_attention(
    seed, use_triton, device, dtype, shape, group_sizes, window=None, softcap=None, page_size=16, padded_rows=None
):
    rng, (head_count, repeat_count, head_size) = np.random.default_rng(seed), shape

    def create_random(*sizes):
        return torch.tensor(rng.normal(size=sizes)).to(device, dtype)

    row_prompts = np.repeat(np.arange(len(group_sizes)), group_sizes)
    prompt_lengths, lengths = (rng.integers(1, 40, len(each)) for each in (group_sizes, row_prompts))
    prompts, rows = ([create_random(2, n, head_count, head_size) for n in each] for each in (prompt_lengths, lengths))
    pools = [PagePool((1, head_count, head_size), page_size, prompts[0]) for _ in range(2)]
    for pool, texts in zip(pools, (prompts, rows), strict=True):
        store_texts(pool, texts)
    starts, indices = prompt_lengths[row_prompts], np.arange(padded_rows or len(rows)).clip(max=len(rows) - 1)
    tables = [
        pools[0].build_table(row_prompts, (0 * prompt_lengths, prompt_lengths), padded_rows),
        pools[1].build_table(np.arange(len(rows)), (starts, starts + lengths), padded_rows),
    ]
    positions = pools[0].create_tensor((starts + lengths - 1)[indices])
    query = create_random(len(rows), head_count + 1, repeat_count, head_size)[indices][:, 1:]  # with a row stride
    key, value = torch.stack([rows[index][:, -1] for index in indices], dim=1)
    layer = AttentionLayer(0, 2 * head_size**-0.5, window, softcap, 0.0, has_fp32_scores=True)
    output = _DecodeLayout(positions, positions, pools, tables, use_triton).compute_attention(layer, query, key, value)
    for index, actual in zip(indices, output, strict=True):
        keys, values = torch.cat([prompts[row_prompts[index]], rows[index]], dim=1)[:, -(window or 0) :].double()
        scores = apply_softcap(torch.einsum("krd,tkd->krt", query[index].double(), keys) * layer.scale, softcap)
        expected = torch.einsum("krt,tkd->krd", scores.softmax(-1), values)
        assert torch.dist(actual.double(), expected) < (1e-5 if dtype == torch.float32 else 0.01) * expected.norm()


@pytest.mark.parametrize("seed", range(12))
def test_reference_equals_dense_attention(seed):
    rng = np.random.default_rng(seed)
    shape, group_sizes = rng.integers(1, 5, 3).tolist(), rng.integers(1, 6, 4)
    options = {"window": [None, 1, 20][seed % 3], "softcap": [None, 3.0][seed % 2], "page_size": 1 + seed}
    compare_with_dense_attention(seed, False, "cpu", torch.float32, shape, group_sizes, **options)


@pytest.mark.parametrize(
    ("dtype", "shape", "group_sizes", "options"),
    [
        (torch.float32, (2, 1, 8), [1, 3], {"padded_rows": 5}),
        (torch.float32, (1, 3, 24), [2], {"window": 5, "softcap": 3.0}),
        (torch.bfloat16, (1, 7, 16), [5, 1], {}),
    ],
)
def test_kernel_equals_dense_attention(device, monkeypatch, dtype, shape, group_sizes, options):
    monkeypatch.setattr("rollouts.kernels.paged_attention.MERGE_BLOCK", 4)
    compare_with_dense_attention(0, True, device, dtype, shape, group_sizes, **options)


def test_kernel_compiles_once_for_any_lengths(simulator):
    for seed, group_sizes in enumerate([[1], [2, 1]]):
        arguments = torch.bfloat16, (1, 2, 128), group_sizes
        compare_with_dense_attention(seed, True, "cpu", *arguments, page_size=PAGE_SIZE["cuda"])
    assert len(simulator.binaries) == 4  # two kernels for two architectures
