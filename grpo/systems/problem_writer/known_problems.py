"""Loading of the reference problems for the near-duplicate check of `grpo write`."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from grpo.config import Recipe
from grpo.config.fields import ensure_list
from grpo.config.schema import DataConfig, SourceConfig
from grpo.data.dataset import load_problems
from grpo.data.sources import DatasetRole
from grpo.errors import InputError
from grpo.run.model_paths import read_stage_recipes
from grpo.systems.problem_writer.annotated_problem import format_stem
from rewards import get_problem_text

log = logging.getLogger(__name__)
ROLES: tuple[DatasetRole, ...] = ("train", "eval")


def load_known_problems(recipe: Recipe, run_path: Path | None, source_names: Sequence[str]) -> list[str]:
    """Return the stems of the model's train and eval problems in every stage, and of each split of `source_names`."""
    data_configs = [*(DataConfig(**stage["data"]) for stage in read_stage_recipes(run_path)), recipe.data]
    model_sources = {
        (repr(source), role): source
        for data in data_configs
        for role in ROLES
        for source in ensure_list(getattr(data, role) or [])
    }
    stems: list[str] = []
    for (_, role), source in model_sources.items():
        try:
            stems += _iterate_statements(source, role, recipe.data)
        except InputError as error:
            log.warning("A dataset of the model cannot be loaded, so copies of its problems go undetected: %s", error)
    for name in source_names:
        errors = []
        for role in ROLES:
            try:
                stems += _iterate_statements(SourceConfig(name=name), role, recipe.data)
            except InputError as error:
                errors.append(error)  # a dataset may have only one of the splits
        if len(errors) == len(ROLES):
            raise errors[-1]
    return list(dict.fromkeys(stems))


def _iterate_statements(source: SourceConfig, role: DatasetRole, data: DataConfig) -> Iterator[str]:
    for problem in load_problems(source.model_copy(update={"ignore_images": True}), role, data, lambda _: None):
        if statement := problem.statement:
            yield format_stem(problem) if isinstance(statement, str) else get_problem_text(statement)
