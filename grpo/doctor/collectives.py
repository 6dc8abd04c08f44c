"""Checks of the collective operations and of one ZeRO update, run in one process per rank."""

from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec

import torch
import torch.distributed as dist

from grpo.config import Recipe
from grpo.distributed import DistributedContext, initialize_distributed
from grpo.doctor.results import CheckFailure, CheckResult, CheckSkipped, run_check
from grpo.doctor.tiny_model import perturb_weights
from grpo.training.factory import build_learner, build_policy
from grpo.types import Episode, EpisodeGroup
from rollouts import Completion
from rollouts.model.device import Hardware
from rollouts.model.kernel_dispatch import TOLERANCE
from rollouts.model.loading import ModelSource

TIMEOUT_SECONDS = 60
ELEMENT_COUNT = 2**20  # per rank; NCCL uses different protocols for small messages than for gradients
COLLECTIVES_FIX = (
    "Rerun with NCCL_DEBUG=INFO. NCCL_P2P_DISABLE=1 avoids faulty peer-to-peer links, NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME select the network interface, and a container needs --shm-size=1g or more."
)
ZERO_FIX = "Install the latest deepspeed, or leave train.zero_stage unset."


def check_collectives(recipe: Recipe, source: ModelSource, hardware: Hardware) -> Iterator[CheckResult]:
    """Check the collectives and, if they work, compare a ZeRO update with a single-process update."""
    with ExitStack() as stack:
        distributed = DistributedContext()

        def initialize_and_exchange() -> str:
            nonlocal distributed
            distributed = stack.enter_context(initialize_distributed(hardware.device, TIMEOUT_SECONDS, True))
            return _exchange_tensors(distributed, hardware.device)

        yield (result := run_check("collectives", initialize_and_exchange, COLLECTIVES_FIX))
        if result.status == "ok":
            yield run_check(
                "ZeRO update", lambda: _compare_zero_update(recipe, source, hardware, distributed), ZERO_FIX
            )


def _exchange_tensors(distributed: DistributedContext, device: torch.device) -> str:
    def build_tensor(value: float, count: int = 1) -> torch.Tensor:
        return torch.full((count * ELEMENT_COUNT,), float(value), device=device)

    expected_sum = distributed.world_size * (distributed.world_size + 1) // 2
    summed, received, scattered = (
        build_tensor(distributed.rank + 1),
        build_tensor(distributed.rank + 1),
        build_tensor(0),
    )
    gathered = [build_tensor(0) for _ in range(distributed.world_size)]
    dist.all_reduce(summed)
    dist.broadcast(received, 0)
    dist.all_gather(gathered, build_tensor(distributed.rank))
    dist.reduce_scatter(scattered, [build_tensor(distributed.rank + 1) for _ in range(distributed.world_size)])
    is_correct = {
        "all-reduce": summed.equal(build_tensor(expected_sum)),
        "broadcast": received.equal(build_tensor(1)),
        "all-gather": all(part.equal(build_tensor(rank)) for rank, part in enumerate(gathered)),
        "reduce-scatter": scattered.equal(build_tensor(expected_sum)),
    }
    if failed := [
        name for name in is_correct if not all(results[name] for results in distributed.all_gather(is_correct))
    ]:
        raise CheckFailure(f"wrong values from {', '.join(failed)}")
    return f"{', '.join(is_correct)} over {dist.get_backend()}, world size {distributed.world_size}"


def _compare_zero_update(
    recipe: Recipe, source: ModelSource, hardware: Hardware, distributed: DistributedContext
) -> str:
    if not find_spec("deepspeed"):
        raise CheckSkipped("needs deepspeed")
    stage = recipe.train.zero_stage or (2 if recipe.model.quantize else 3)
    expected = _compute_gradient_norm(recipe, source, hardware, None, DistributedContext())
    error = abs(_compute_gradient_norm(recipe, source, hardware, stage, distributed) / expected - 1)
    detail = f"stage {stage} against one process: gradient norm differs by {error:.1e}"
    if not error <= TOLERANCE[hardware.dtype]:
        raise CheckFailure(detail)
    return detail


def _compute_gradient_norm(
    recipe: Recipe, source: ModelSource, hardware: Hardware, zero_stage: int | None, distributed: DistributedContext
) -> float:
    train = recipe.train.model_copy(update={"zero_stage": zero_stage})
    recipe = recipe.model_copy(update={"train": train})
    torch.manual_seed(0)
    policy = build_policy(recipe, source, hardware, None)
    perturb_weights(policy, seed=0)
    learner = build_learner(recipe, policy, 1, distributed)
    learner.start()
    # Small advantages, so that fp16 does not overflow at its first loss scale.
    episodes = [
        Episode.from_completion(Completion([token] * token, [0.0] * token), advantage=1e-3 * (token - 4.5))
        for token in range(2, 8)
    ]
    return learner.update([EpisodeGroup([prompt, 3], episodes) for prompt in range(1, 9)])["grad_norm"]
