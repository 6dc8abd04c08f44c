"""The settings outside the `data` section that decide which columns of a dataset are read."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpo.config.algorithms import AlgorithmConfig
from grpo.config.schema import DataConfig, EvalConfig, RewardConfig


@dataclass(frozen=True)
class DataConsumers:
    """The `data` section, and the sections of the components that consume its rows."""

    data: DataConfig
    algorithm: AlgorithmConfig
    rewards: Sequence[RewardConfig]
    eval: EvalConfig
    is_derived: bool  # whether a stage derives its training rows from these
