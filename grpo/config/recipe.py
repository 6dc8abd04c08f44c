"""The whole recipe: one field for each config section."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny

from grpo.config.algorithms import AlgorithmConfig, GrpoConfig, parse_algorithm_config
from grpo.config.fields import ConfigSection, NonEmptyString, define_key, ensure_list, split_at_commas
from grpo.config.lora import AdapterConfig
from grpo.config.schema import (
    DataConfig,
    DeriveConfig,
    EvalConfig,
    LogConfig,
    ModelConfig,
    RewardConfig,
    RolloutConfig,
    TrainConfig,
    _label_duplicate_callables,
)


class Recipe(ConfigSection):
    """The complete configuration of a run."""

    model: ModelConfig
    lora: AdapterConfig | None = AdapterConfig()
    data: DataConfig = DataConfig()
    derive: DeriveConfig | None = None
    rewards: Annotated[
        list[RewardConfig],
        BeforeValidator(ensure_list),
        BeforeValidator(split_at_commas),
        AfterValidator(_label_duplicate_callables),
    ] = Field([RewardConfig.model_validate("accuracy")], min_length=1)
    algorithm: Annotated[SerializeAsAny[AlgorithmConfig], BeforeValidator(parse_algorithm_config)] = GrpoConfig(
        name="grpo"
    )
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    output_dir: (
        Annotated[NonEmptyString, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
        | None
    ) = define_key(
        None,
        "This is the run directory. The same command with the same directory resumes the run. If null, a new "
        "directory is created in `runs/`.",
    )
    dry_run: bool = define_key(
        False, "If true, the command only validates the recipe, the rewards and the data, and prints every key."
    )
    stages: dict[str, "Recipe"] = define_key(
        {}, "Each named stage of a multi-stage run is a layer of overrides on the rest of the recipe."
    )

    @property
    def completions_per_batch(self) -> int:
        """The number of completions in one batch, over all ranks."""
        per_prompt = self.rollout.group_size if self.algorithm.uses_rollouts else self.algorithm.completions_per_row
        return self.train.prompts * per_prompt
