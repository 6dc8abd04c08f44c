"""The language-modelling loss on general text, which measures forgetting."""

from collections.abc import Callable, Sequence

import torch

from grpo.learner.micro_batching import MicroBatchBuilder
from grpo.learner.packing import DUMMY_BATCH, PackedSequence
from grpo.learner.policy import PolicyOutputs
from grpo.types import EpisodeGroup


@torch.no_grad()
def compute_text_loss(
    batch_builder: MicroBatchBuilder, forward: Callable[[PackedSequence], PolicyOutputs], texts: Sequence[EpisodeGroup]
) -> float:
    """Return the loss in nats per token, at temperature 1 whatever rollout.temperature is."""
    total = 0.0
    with batch_builder.policy.use_raw_logits():
        for pack in batch_builder.pack_groups(texts):
            logprobs = forward(pack).logprobs  # under ZeRO, every rank must run the dummy batch too
            if pack is not DUMMY_BATCH:
                total -= logprobs.sum().item()
    return sum(batch_builder.distributed.all_gather(total)) / sum(group.episodes[0].length for group in texts)
