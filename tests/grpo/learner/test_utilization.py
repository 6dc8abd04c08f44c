"""The FLOP count behind the model FLOPs utilization, against torch's counter on the passes that really run."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from grpo.learner import utilization
from grpo.learner.packing import PackedSequence
from rollouts.model import tiled_attention
from tests.helpers.models import make_learner, make_random_groups


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "gpt2"])
def test_flop_count_matches_the_operations_that_run(tiny, monkeypatch, architecture):
    monkeypatch.setitem(tiled_attention.TILE_SIZE, "cpu", 1)  # so that no masked score is computed
    monkeypatch.setattr(tiled_attention, "round_up_to_bucket", lambda size, _: size)
    policy = make_learner(tiny(architecture), lora=None).policy
    pack = PackedSequence(make_random_groups(0, 2, 2, 6, common_start=3))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        policy(pack)
    forward_flops = utilization.count_pass_flops(policy, pack, has_backward=False)
    assert utilization.count_pass_flops(policy, pack, has_backward=True) == 3 * forward_flops
    # A tile gathers up to a window from each of its three ranges, and masks the excess.
    is_windowed = architecture in ("mistral", "qwen2")
    assert forward_flops <= counter.get_total_flops() <= forward_flops * (1.07 if is_windowed else 1)


def test_frozen_weights_need_no_gradient(tiny):
    policy, pack = make_learner(tiny(), lora=None).policy, PackedSequence(make_random_groups(0, 1))
    flops = utilization.count_pass_flops(policy, pack, True)
    policy.model.model.layers[0].mlp.up_proj.requires_grad_(False)
    assert flops - utilization.count_pass_flops(policy, pack, True) == 2 * 32 * 48 * pack.groups[0].input_token_count


def test_only_a_large_update_reports_utilization_and_all_its_passes_count(tiny, monkeypatch):
    learner, groups = make_learner(tiny(), **{"algorithm.beta": 0.1}), make_random_groups(0)
    rates = []
    monkeypatch.setattr(utilization, "measure_matmul_rate", lambda _: rates.pop())
    assert utilization.MFU_METRIC not in learner.update(groups)
    rates.append(1e9)
    monkeypatch.setattr(utilization, "MIN_FLOPS", 0)
    monkeypatch.setattr(utilization, "perf_counter", iter([1.0, 3.0]).__next__)
    (pack,) = learner.batch_builder.pack_groups(groups)
    flops = sum(utilization.count_pass_flops(learner.policy, pack, has_backward) for has_backward in (True, False))
    assert learner.update(groups)[utilization.MFU_METRIC] == pytest.approx(flops / 2e9)
    assert not learner.policy._forward_hooks


def test_matmul_rate_is_plausible_and_leaves_the_random_state(tiny, monkeypatch):
    monkeypatch.setitem(utilization.MATMUL_SIZE, "cpu", 128)
    hardware, random_state = make_learner(tiny()).policy.hardware, torch.get_rng_state()
    assert 1e7 < utilization.measure_matmul_rate.__wrapped__(hardware) < 1e14
    assert torch.equal(torch.get_rng_state(), random_state)
