"""Renders the recipe schema as the Markdown reference docs/keys.md."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from grpo.config import schema
from grpo.config.algorithms import ALGORITHMS, AlgorithmConfig
from grpo.config.lora import AdapterConfig
from grpo.config.recipe import Recipe

HEADER = "# Keys\n\n`grpo keys` prints this page from the schema, and `grpo keys train` prints one section."
SECTIONS: dict[str, tuple[type[BaseModel], str]] = {
    "model": (schema.ModelConfig, "`model=NAME` is short for `model.name=NAME`."),
    "lora": (AdapterConfig, "`lora=null` selects full fine-tuning."),
    "data": (schema.DataConfig, "[Data](data.md) describes the formats, the columns and the generators."),
    "source": (schema.SourceConfig, "Each data source has these keys. Any other key is an option of its generator."),
    "rewards": (
        schema.RewardConfig,
        "Each item of `rewards` has these keys. The default list is `[accuracy]`. See [Rewards](rewards.md).",
    ),
    "algorithm": (AlgorithmConfig, "[Algorithms](algorithms.md) gives the formulas."),
    "rollout": (schema.RolloutConfig, "See [vLLM](scaling.md#vllm) for engines and servers."),
    "train": (
        schema.TrainConfig,
        "See [Runs](runs.md) for checkpoints and guards, and [Scaling](scaling.md) for ZeRO.",
    ),
    "eval": (
        schema.EvalConfig,
        "See [Evaluation](evaluation.md). An endpoint has [the keys of a judge](rewards.md#the-judge).",
    ),
    "derive": (schema.DeriveConfig, "These keys apply in a stage. See [the problem writer](writing.md)."),
    "log": (schema.LogConfig, "See [Metrics](metrics.md)."),
    "others": (Recipe, "[Recipes](recipes.md) explains stages and `extends`."),
}


def render_keys_page() -> str:
    """Return the content of docs/keys.md."""
    return "\n\n".join([HEADER, *map(render_section, SECTIONS)])


def render_section(name: str) -> str:
    """Return the heading and the table of the section `name`, which is a key of SECTIONS."""
    config_class, introduction = SECTIONS[name]
    prefix = "" if name in ("source", "rewards", "others") else f"{name}."
    rows = [f"| `{prefix}{key}` | {default} | {text} |" for key, default, text in _iterate_key_rows(config_class)]
    return "\n".join([f"## {name}\n\n{introduction}\n", "| key | default | description |", "|---|---|---|", *rows])


def _iterate_key_rows(config_class: type[BaseModel]) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the default and the description of each key."""
    for key, field in config_class.model_fields.items():
        if field.description:
            yield key, _format_default(field), field.description
    if config_class is AlgorithmConfig:
        yield from _iterate_algorithm_key_rows()


def _iterate_algorithm_key_rows() -> Iterator[tuple[str, str, str]]:
    """Yield the rows of the keys that only some algorithms have, with the default in each algorithm."""
    fields_by_key: dict[str, dict[str, FieldInfo]] = defaultdict(dict)
    for name, config_class in ALGORITHMS.items():
        for key, field in config_class.model_fields.items():
            if key not in AlgorithmConfig.model_fields:
                fields_by_key[key][name] = field
    for key, fields in fields_by_key.items():
        names_by_default = defaultdict(list)
        for name, field in fields.items():
            names_by_default[_format_default(field)].append(name)
        defaults = "; ".join(f"{default} in {', '.join(names)}" for default, names in names_by_default.items())
        yield key, defaults, next(field.description for field in fields.values() if field.description)


def _format_default(field: FieldInfo) -> str:
    value: Any = field.default
    if field.is_required():
        return ""
    text = "null" if value is None else format(value, "g") if type(value) is float else str(value).lower()
    return f"`{text}`".replace("'", "")
