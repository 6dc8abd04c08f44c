"""Run on two ranks with MODEL RECIPE...: trains each recipe, and checks the contract of a tensor-parallel engine."""

import sys
from contextlib import closing

import grpo
from grpo.distributed import initialize_distributed
from rollouts.vllm.colocated import ColocatedEngine
from tests.vllm.engine_checks import SYNC_CHECKS, build_policy_and_config


def main(model, *recipes):
    for recipe in recipes:
        grpo.train(recipe)
    policy, config = build_policy_and_config(model, lora_rank=4)
    device = policy.hardware.device
    with initialize_distributed(device, 300, True), closing(ColocatedEngine(config, device, 2)) as engine:
        for check in SYNC_CHECKS:
            check(engine, policy)


if __name__ == "__main__":
    main(*sys.argv[1:])
