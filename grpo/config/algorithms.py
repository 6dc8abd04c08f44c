"""The `algorithm` section: one config class per algorithm, with its keys and defaults. See docs/algorithms.md."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator

from grpo.config.fields import (
    ConfigSection,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    UnitInterval,
    define_key,
    reject_boolean,
    resolve_function_path,
)

GROUP_RELATIVE_ADVANTAGES = ("normalised", "centred", "leave_one_out")


def _build_function_name_validator(*builtin_names: str) -> AfterValidator:
    def validate_name(name: str) -> str:
        if name not in builtin_names and ".py:" not in name:
            raise ValueError(f"should be {', '.join(builtin_names)}, or a custom function as file.py:function")
        return resolve_function_path(name)

    return AfterValidator(validate_name)


AdvantageName = Annotated[str, _build_function_name_validator(*GROUP_RELATIVE_ADVANTAGES, "returns")]
LossName = Annotated[
    str, _build_function_name_validator("token_ratio", "mean_ratio", "sequence_ratio", "capped_weight")
]
LossAggregation = Literal["token", "sequence", "constant"]
KlPlacement = Literal["loss", "reward"]


class AlgorithmConfig(ConfigSection):
    """The keys that every algorithm has."""

    uses_rollouts: ClassVar[bool] = False  # whether it trains on the policy's samples instead of the dataset's
    completions_per_row: ClassVar[int] = 1  # in an offline dataset
    name: str = define_key(..., "This selects the algorithm, by default `grpo`. Each has its own keys and defaults.")
    passes: PositiveInt = define_key(
        1, "This is the number of PPO epochs over each rollout batch (TRL's `num_iterations`)."
    )
    minibatches: PositiveInt = define_key(
        1,
        "Each PPO epoch is split into this many minibatches of complete groups, with one optimizer update each. Ratio "
        "clipping has an effect only if a step has more than one update.",
    )

    def get_option(self, name: str) -> Any:
        """Return the value of the key `name`, or None if this algorithm does not have it."""
        return getattr(self, name, None)


class SftConfig(AlgorithmConfig):
    """Supervised fine-tuning."""

    mask_prompt: bool = define_key(
        True, "If true, the loss mask excludes prompt tokens. If false, they are trained on."
    )


class PretrainConfig(AlgorithmConfig):
    """Continued pretraining on unstructured text."""


class DpoConfig(AlgorithmConfig):
    """Direct preference optimization."""

    completions_per_row = 2
    beta: PositiveFloat = 0.1


class OnlineAlgorithmConfig(AlgorithmConfig):
    """The keys of the algorithms that train on rollouts."""

    uses_rollouts = True
    mask_truncated: bool = define_key(
        False, "If true, truncated completions are masked out of the loss (DAPO's overlong filtering)."
    )


class RftConfig(OnlineAlgorithmConfig):
    """Rejection sampling fine-tuning."""

    min_reward: Annotated[float, BeforeValidator(reject_boolean)] = define_key(
        0.5, "Rejection sampling trains only on completions with at least this reward."
    )
    keep: PositiveInt | None = define_key(
        None, "Rejection sampling keeps at most this many of each group's best completions. Null sets no limit."
    )


class PolicyGradientConfig(OnlineAlgorithmConfig):
    """The keys that PPO, GRPO and its variants share."""

    loss: LossName = define_key(
        "token_ratio",
        "The policy loss is `token_ratio` (PPO's clipped surrogate), `mean_ratio` (GSPO), `sequence_ratio` (a "
        "sequence-level importance ratio), `capped_weight` (CISPO) or `file.py:function`.",
    )
    clip: PositiveFloat = define_key(
        0.2,
        "This is the clip range (epsilon): the importance ratio is clipped below at 1 - `clip`. `capped_weight` has no "
        "lower bound.",
    )
    clip_high: PositiveFloat | None = define_key(
        None,
        "This is the upper clip range (DAPO's clip-higher): the importance ratio is clipped above at 1 + `clip_high`, "
        "or at `clip_high` itself for `capped_weight`. If null, it equals `clip`.",
    )
    average: LossAggregation = define_key(
        "token",
        "The loss aggregation is a mean over tokens (`token`), a mean of per-sequence means (`sequence`), or a sum "
        "divided by a constant length (`constant`).",
    )
    beta: NonNegativeFloat = define_key(
        0.0,
        "This is the coefficient of the KL penalty against the reference model, which is the initial policy. In DPO, "
        "it scales the preference margin.",
    )
    kl_in: KlPlacement = define_key("loss", "The KL penalty is applied in the `loss` or in the per-token `reward`.")
    max_batches: PositiveInt = define_key(
        1,
        "Dynamic sampling consumes up to this many times `train.prompts` groups per step, until `train.prompts` of "
        "them have non-zero reward variance.",
    )
    overlong_share: UnitInterval = define_key(
        0.0, "DAPO's soft overlong penalty grows from 0 to 1 over this final fraction of `rollout.max_tokens`."
    )


class PpoConfig(PolicyGradientConfig):
    """Proximal policy optimization, with a critic and generalized advantage estimation."""

    kl_in: KlPlacement = "reward"
    gamma: UnitInterval = define_key(1.0, "This is the discount factor per token.")
    gae_lambda: UnitInterval = define_key(0.95, "This is λ in generalized advantage estimation (GAE).")
    whiten: bool = define_key(
        True, "If true, advantages are whitened to mean 0 and standard deviation 1 over a step's tokens on all ranks."
    )
    critic: Literal["separate", "shared"] = define_key(
        "separate", "The critic is a `separate` value model, or a value head on the policy if `shared`."
    )
    critic_lr: PositiveFloat | None = define_key(
        None,
        "This is the peak learning rate of a separate critic, on the policy's schedule. If null, it is `train.lr`.",
    )
    critic_warmup: NonNegativeInt = define_key(
        0, "The critic warmup lasts this many steps, in which only the critic, or a shared value head, is trained."
    )
    value_clip: PositiveFloat | None = define_key(
        0.2, "Value clipping limits the change of a value within a step to this range. Null disables it."
    )
    value_weight: PositiveFloat = define_key(
        1.0, "This is the value loss coefficient. It matters with a shared value head."
    )


class GrpoConfig(PolicyGradientConfig):
    """Group relative policy optimization. Its subclasses change only defaults."""

    advantage: AdvantageName = define_key(
        "normalised",
        "The advantage estimator is `normalised` (GRPO), `centred` (Dr. GRPO), `leave_one_out` (RLOO), `returns` "
        "(REINFORCE++) or `file.py:function`.",
    )


class DrGrpoConfig(GrpoConfig):
    """Dr. GRPO: no normalization by the reward's standard deviation or by the completion length."""

    advantage: AdvantageName = "centred"
    average: LossAggregation = "constant"


class DapoConfig(GrpoConfig):
    """DAPO: clip-higher, dynamic sampling and a soft overlong penalty."""

    clip_high: PositiveFloat | None = 0.28
    max_batches: PositiveInt = 4
    overlong_share: UnitInterval = 0.2


class GspoConfig(GrpoConfig):
    """GSPO: a length-normalized, sequence-level importance ratio."""

    loss: LossName = "mean_ratio"
    average: LossAggregation = "sequence"
    clip: PositiveFloat = 3e-4
    clip_high: PositiveFloat | None = 4e-4


class CispoConfig(GrpoConfig):
    """CISPO: a clipped importance weight with a stop-gradient."""

    loss: LossName = "capped_weight"
    clip_high: PositiveFloat | None = 5.0


class RlooConfig(GrpoConfig):
    """RLOO: REINFORCE with a leave-one-out baseline."""

    advantage: AdvantageName = "leave_one_out"
    loss: LossName = "sequence_ratio"
    average: LossAggregation = "sequence"
    beta: NonNegativeFloat = 0.05
    kl_in: KlPlacement = "reward"


class ReinforcePlusPlusConfig(GrpoConfig):
    """REINFORCE++: per-token returns, whitened over the batch."""

    advantage: AdvantageName = "returns"
    beta: NonNegativeFloat = 0.01
    kl_in: KlPlacement = "reward"


ALGORITHMS: dict[str, type[AlgorithmConfig]] = {
    "grpo": GrpoConfig,
    "dr_grpo": DrGrpoConfig,
    "dapo": DapoConfig,
    "gspo": GspoConfig,
    "cispo": CispoConfig,
    "rloo": RlooConfig,
    "reinforce++": ReinforcePlusPlusConfig,
    "ppo": PpoConfig,
    "rft": RftConfig,
    "sft": SftConfig,
    "pretrain": PretrainConfig,
    "dpo": DpoConfig,
}


def parse_algorithm_config(value: Any) -> Any:
    """Validate a name or a mapping with the config class of the algorithm that it names."""
    if not isinstance(value, str | Mapping):
        return value
    settings = {"name": "grpo"} | ({"name": value} if isinstance(value, str) else dict(value))
    name = str(settings["name"])
    if name not in ALGORITHMS:
        close_matches = difflib.get_close_matches(name.lower(), ALGORITHMS, n=1)
        hint = f"did you mean {close_matches[0]}? " if close_matches else ""
        raise ValueError(f"{hint}The algorithms are {', '.join(ALGORITHMS)}")
    return ALGORITHMS[name].model_validate(settings)


def list_algorithms_with_key(key: str) -> list[str]:
    """Return the names of the algorithms that have `key`."""
    return [name for name, config_class in ALGORITHMS.items() if key in config_class.model_fields]


def select_compatible_settings(settings: dict[str, Any], new_name: Any) -> dict[str, Any]:
    """Return the part of `settings` that is kept when a later layer selects the algorithm `new_name`.

    A key is kept if both algorithms have it with the same default, and both or neither use rollouts. Unknown keys are
    kept too, so that validation reports them.
    """
    old_class, new_class = ALGORITHMS.get(str(settings.get("name"))), ALGORITHMS.get(str(new_name))
    if old_class is None or new_class is None or old_class is new_class:
        return settings
    old_fields, new_fields = old_class.model_fields, new_class.model_fields
    compatible_keys = {
        key
        for key in old_fields.keys() & new_fields.keys()
        if old_fields[key].default == new_fields[key].default and old_class.uses_rollouts == new_class.uses_rollouts
    }
    return {key: value for key, value in settings.items() if key in compatible_keys or key not in old_fields}
