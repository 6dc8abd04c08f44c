"""The simulator itself, on a kernel with a loop, a matrix product, a reduction and a nested function."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def subtract_row_maximum(values):
    return values - tl.max(values, axis=1)[:, None]


@triton.jit
def sum_squares_kernel(matrix, output, count, size: tl.constexpr):
    offsets = tl.arange(0, size)[:, None] * size + tl.arange(0, size)
    base = tl.load(matrix + offsets)
    total = tl.zeros((size, size), tl.float32)
    for _ in range(count):
        total += tl.dot(base, base)
    tl.store(output + offsets, subtract_row_maximum(total))


def test_launch_is_interpreted_and_compiled_in_either_order(simulator):
    for dtype in (torch.bfloat16, torch.float16):
        matrix = torch.randint(-9, 9, (16, 16), generator=torch.Generator().manual_seed(0)).to(dtype)
        sum_squares_kernel[(1,)](matrix, output := torch.empty_like(matrix), 3, size=16, num_warps=2)
        total = 3 * matrix.float() @ matrix.float()
        assert torch.equal(output, (total - total.amax(1, keepdim=True)).to(dtype))
    assert sorted(binary.metadata.target.arch for binary in simulator.binaries.values()) == [80, 80, 90, 90]
