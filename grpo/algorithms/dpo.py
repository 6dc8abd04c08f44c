"""Direct preference optimization (DPO; Rafailov et al., 2023)."""

from collections.abc import Sequence

from torch.nn.functional import logsigmoid

from grpo.algorithms.base import Algorithm, LossInputs, RequiredInput, TokenLoss
from grpo.config.algorithms import DpoConfig
from grpo.types import EpisodeGroup


class Dpo(Algorithm):
    """A group is a chosen and a rejected episode, marked by advantages 1 and -1. Each token has its pair's loss."""

    required_inputs = RequiredInput.REFERENCE_LOGPROBS
    loss_aggregation = "sequence"
    keeps_groups_together = True

    def __init__(self, config: DpoConfig) -> None:
        self.config = config

    def assign_advantages(self, groups: Sequence[EpisodeGroup]) -> dict[str, float]:
        for group in groups:
            chosen, rejected = group.episodes
            chosen.advantage, rejected.advantage = 1.0, -1.0
        return {}

    def compute_loss(self, tokens: LossInputs) -> TokenLoss:
        assert tokens.reference_logprobs is not None
        rewards = self.config.beta * (tokens.logprobs - tokens.reference_logprobs)
        chosen, rejected = (tokens.group_sum(rewards * (tokens.advantages == sign)) for sign in (1, -1))
        margin = chosen - rejected
        metrics = {"chosen": chosen, "rejected": rejected, "margins": margin, "accuracies": (margin > 0).float()}
        return -logsigmoid(margin), {f"rewards/{name}": values for name, values in metrics.items()}
