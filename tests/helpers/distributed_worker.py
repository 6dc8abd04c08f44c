"""Run on two ranks by test_distributed.py: compares each case's gradient with that of a single process."""

import json
import math
import sys
from pathlib import Path

import torch

from grpo.distributed import initialize_distributed
from grpo.learner.state import get_optimizers
from grpo.types import EpisodeGroup
from rollouts.model.deferred import assign_data, get_stored_value
from tests.helpers.models import (
    compute_relative_error,
    make_episode,
    make_learner,
    make_random_groups,
    make_rewarded_groups,
    perturb_parameters,
)
from tests.helpers.processes import STRICT_ZERO3

# Stages 2 and 3 reduce these small gradients once per update, but with offloading once per micro-batch.
LAYOUTS = {
    "ddp": {},
    "zero1": {"zero_stage": 1},
    "zero2": {"zero_stage": 2},
    "zero2-offload": {"zero_stage": 2, "offload": "optimizer"},
    "zero3": {"zero_stage": 3, "zero_options": STRICT_ZERO3},
    "zero3-offload": {"zero_stage": 3, "zero_options": STRICT_ZERO3, "offload": "all"},
    "zero3-each-micro-batch": {"zero_stage": 3, "zero_options": STRICT_ZERO3, "reduce_once": False},
}
LONG_AND_SHORT = [
    EpisodeGroup([4] * 30, [make_episode([5] * 90, 2.0)]),
    *(EpisodeGroup([n], [make_episode([6] * 30, n)]) for n in (3, 4, 5)),
]
# name: architecture, groups, overrides
CASES = {
    "full": ("llama", make_random_groups(0, 5), {"lora": None, "algorithm.beta": 0.1, "train.token_budget": 40}),
    "lora": ("qwen2", make_random_groups(1, 5), {"algorithm.beta": 0.1, "train.checkpoint_activations": True}),
    "unequal micro-batch counts": ("qwen3", LONG_AND_SHORT, {"lora": None, "train.token_budget": 31}),
    "one rank idle": ("gpt2", [EpisodeGroup([4], [make_episode([5, 6]), make_episode([7], 0.0)])], {"lora": None}),
    "off-policy": (
        "llama",
        make_random_groups(2, 5),
        {"algorithm.minibatches": 2, "algorithm.passes": 2, "train.lr": 1e-3},
    ),
    "fallback path": ("bloom", make_random_groups(3), {}),
    "fp16, clipped": (
        "llama",
        [*make_random_groups(5), EpisodeGroup([4], [make_episode([9], 300.0)])],
        {"model.dtype": "float16", "train.max_grad_norm": 0.01},
    ),
    "ppo": (
        "llama",
        make_rewarded_groups(6, 4),
        {"algorithm": {"name": "ppo", "beta": 0.1, "passes": 2}, "train.lr": 1e-3},
    ),
    "ppo, full": (
        "qwen2",
        make_rewarded_groups(7),
        {"algorithm": {"name": "ppo", "passes": 2}, "lora": None, "train.lr": 1e-3},
    ),
    "ppo, shared": (
        "llama",
        make_rewarded_groups(8),
        {"algorithm": {"name": "ppo", "critic": "shared", "passes": 2}, "train.lr": 1e-3},
    ),
    "dpo": (
        "llama",
        [EpisodeGroup(g.prompt_ids, g.episodes[:2]) for g in make_rewarded_groups(9)],
        {"algorithm": "dpo", "train.token_budget": 1},
    ),
    "bf16": ("llama", make_random_groups(4), {"model.dtype": "bfloat16"}),
}


def perturb_networks(learner):
    for network in (learner.policy, learner.critic.network if learner.critic else learner.policy):
        for parameter in network.parameters():
            assign_data(parameter, get_stored_value(parameter).to(parameter.dtype, copy=True))  # ZeRO-3 aliases them
    perturb_parameters(learner.policy)
    if learner.critic:
        perturb_parameters(learner.critic.network)


def compute_first_moment(path, groups, overrides, distributed=None):
    """Return an update's metrics and Adam's first moment, which unlike the weights is linear in the gradient.

    A final update with only zero advantages checks that no rank hangs.
    """
    learner = make_learner(path, distributed, perturb_networks, **overrides)
    if "algorithm" in overrides:
        learner.assign_advantages(groups)
    for _ in range(16):  # an update that overflows fp16 is skipped, and lowers the loss scale
        if math.isfinite((metrics := learner.update(groups))["grad_norm"]):
            break
    moments = (item for optimizer in get_optimizers(learner).values() for item in optimizer.iterate_moments())
    moment = torch.cat([value.flatten().cpu() for name, value in moments if name.endswith("/exp_avg")])
    for optimizer in get_optimizers(learner).values():  # a value head's bias is not divisible by the world size
        saved = [(name, value.clone()) for name, value in optimizer.iterate_moments()]
        optimizer.restore_state(((name, 2 * value) for name, value in saved), optimizer.get_counters())
        assert all(
            torch.equal(new, 2 * old) for (_, new), (_, old) in zip(optimizer.iterate_moments(), saved, strict=True)
        )
    learner.update([EpisodeGroup([4], [make_episode([5], 0.0)])] * 2)
    return metrics, moment


def main(models, output, device):
    errors = {}
    expected = {
        name: compute_first_moment(models[model], groups, overrides)
        for name, (model, groups, overrides) in CASES.items()
    }
    with initialize_distributed(torch.device(device), 120, True) as distributed:
        for layout, train in LAYOUTS.items():
            for name, (model, groups, overrides) in CASES.items():
                metrics, moment = compute_first_moment(
                    models[model], groups, overrides | {"train": train, "model.device": device}, distributed
                )
                errors[f"{layout}: {name}"] = {
                    "gradient": compute_relative_error(moment, expected[name][1]),
                    **{key: abs(metrics[key] / expected[name][0][key] - 1) for key in ("loss", "grad_norm")},
                }
        if distributed.is_main_rank:
            Path(output).write_text(json.dumps(errors))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), *sys.argv[2:])
