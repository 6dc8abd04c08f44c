"""Model FLOPs utilization (MFU): the FLOPs that a step's passes need, over those that the devices could have run."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from time import perf_counter
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from grpo.distributed import DistributedContext
from grpo.learner.packing import DUMMY_BATCH, PackedSequence
from grpo.learner.policy import Policy
from rollouts.model.attention import get_kv_shape, get_language_model
from rollouts.model.device import Hardware
from rollouts.model.packed_layout import find_common_prefix

MFU_METRIC = "system/mfu"
MIN_FLOPS = 1e11  # a smaller update reports nothing, as measuring the matmul rate would take as long as the update
MATMUL_SIZE = {"cpu": 1024, "cuda": 4096}
MATMULS_PER_TIMING = {"cpu": 1, "cuda": 10}


def _synchronize_and_get_time(hardware: Hardware) -> float:
    if hardware.device.type == "cuda":
        torch.cuda.current_stream(hardware.device).synchronize()
    return perf_counter()


@cache
def measure_matmul_rate(hardware: Hardware) -> float:
    """Return the FLOP/s of a large square matrix product in the compute dtype: the best of five timings."""
    size, count = MATMUL_SIZE[hardware.device.type], MATMULS_PER_TIMING[hardware.device.type]
    generator = torch.Generator(hardware.device).manual_seed(0)
    matrix = torch.randn(size, size, generator=generator, device=hardware.device).to(hardware.dtype)
    output, seconds = torch.empty_like(matrix), math.inf
    for _ in range(5):
        start_time = _synchronize_and_get_time(hardware)
        for _ in range(count):
            torch.mm(matrix, matrix.T, out=output)
        seconds = min(seconds, _synchronize_and_get_time(hardware) - start_time)
    return 2 * size**3 * count / seconds


def count_pass_flops(policy: Policy, pack: PackedSequence, has_backward: bool) -> int:
    """Return the FLOPs of the matrix products that a pass over `pack` needs, without padding or recomputation."""

    def count_linear_flops(layer: Any) -> int:
        size = layer.nx * layer.nf if isinstance(layer, Conv1D) else layer.in_features * layer.out_features
        # Under ZeRO-3, reading `layer.weight` during a forward pass would gather it.
        is_trained = any(parameter.requires_grad for parameter in layer.parameters())
        return 2 * size * (2 + is_trained if has_backward else 1)

    prompts = [group.prompt_ids for group in pack.groups]
    has_images = any(group.images for group in pack.groups)
    prefix_length = 0 if has_images else len(find_common_prefix(prompts))
    positions = [range(prefix_length)] + [range(prefix_length, len(prompt)) for prompt in prompts]
    for group in pack.groups:
        positions += [range(len(group.prompt_ids), len(group.prompt_ids) + each.length - 1) for each in group.episodes]

    linears = (layer for layer in get_language_model(policy.model).modules() if isinstance(layer, nn.Linear | Conv1D))
    flops = sum(map(len, positions)) * sum(map(count_linear_flops, linears))
    if policy.head is not None:
        flops += sum(each.length for each in pack.episodes) * count_linear_flops(policy.model.get_output_embeddings())

    config = policy.source.config.get_text_config()
    layer_count, _, head_size = get_kv_shape(config)
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * layer_count
    windowed_count, window = layer_types.count("sliding_attention"), getattr(config, "sliding_window", None)
    pair_count = windowed_count * _count_attended_pairs(positions, window)
    pair_count += (layer_count - windowed_count) * _count_attended_pairs(positions, None)
    return flops + 4 * config.num_attention_heads * head_size * pair_count * (3 if has_backward else 1)


def _count_attended_pairs(positions: list[range], window: int | None) -> int:
    def count_pairs_before(position: int) -> int:
        limit = min(position, window or position)
        return limit * (limit + 1) // 2 + (position - limit) * limit

    return sum(count_pairs_before(part.stop) - count_pairs_before(part.start) for part in positions)


@contextmanager
def measure_utilization(networks: Iterable[Policy], distributed: DistributedContext) -> Iterator[dict[str, float]]:
    """Count the passes of `networks` in this context, on every rank. On exit, the yielded dict has the MFU."""
    metrics: dict[str, float] = {}
    unique_networks, pass_flops = list(dict.fromkeys(networks)), list[int]()
    hardware = unique_networks[0].hardware

    def record_pass(network: Any, arguments: tuple[Any, ...], outputs: object) -> None:
        if network.source.has_fast_path and arguments[0] is not DUMMY_BATCH:
            pass_flops.append(count_pass_flops(network, arguments[0], torch.is_grad_enabled()))

    with ExitStack() as hooks:
        for network in unique_networks:
            hooks.enter_context(network.register_forward_hook(record_pass))
        start_time = _synchronize_and_get_time(hardware)
        yield metrics
    seconds = _synchronize_and_get_time(hardware) - start_time
    flops = sum(distributed.all_gather(sum(pass_flops)))
    if flops >= MIN_FLOPS:
        metrics[MFU_METRIC] = flops / sum(distributed.all_gather(seconds * measure_matmul_rate(hardware)))
