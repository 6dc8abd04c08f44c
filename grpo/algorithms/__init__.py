"""Training algorithms. Each is an advantage function over a step's episodes and a loss over tokens."""

from grpo.algorithms.base import Algorithm, LossInputs, RequiredInput, TokenLoss
from grpo.algorithms.dpo import Dpo
from grpo.algorithms.grpo import Grpo, ReinforcePlusPlus
from grpo.algorithms.ppo import Ppo
from grpo.algorithms.sft import Rft, Sft
from grpo.config import algorithms

__all__ = ["Algorithm", "LossInputs", "RequiredInput", "TokenLoss", "build_algorithm"]


def build_algorithm(config: algorithms.AlgorithmConfig, max_tokens: int) -> Algorithm:
    """Create the algorithm that `config` selects. `max_tokens` is the maximum completion length."""
    match config:
        case algorithms.GrpoConfig(advantage="returns"):
            return ReinforcePlusPlus(config, max_tokens)
        case algorithms.GrpoConfig():
            return Grpo(config, max_tokens)
        case algorithms.PpoConfig():
            return Ppo(config, max_tokens)
        case algorithms.RftConfig():
            return Rft(config)
        case algorithms.DpoConfig():
            return Dpo(config)
    return Sft()
