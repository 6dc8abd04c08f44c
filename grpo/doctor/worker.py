"""Worker process for one group of checks, which isolates a driver's crash or hang.

Usage: python -m grpo.doctor.worker GROUP DIRECTORY. It reads DIRECTORY/recipe.json, and appends each result to
DIRECTORY/results.jsonl immediately.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from grpo.config import Recipe
from grpo.doctor.collectives import check_collectives
from grpo.doctor.kernels import check_kernels
from grpo.doctor.results import CheckResult
from grpo.doctor.tiny_model import build_tiny_recipe, open_recipe_model
from grpo.doctor.vllm_engine import VllmCheck
from rollouts.model.device import select_hardware
from rollouts.model.loading import open_model
from rollouts.vllm.support import find_device_incompatibility


def run_group(group: str, directory: Path) -> Iterator[CheckResult]:
    """Build the tiny model in `directory`, and yield the results of the checks in `group`."""
    user_recipe = Recipe.model_validate_json((directory / "recipe.json").read_bytes())
    recipe_source = open_recipe_model(user_recipe)
    recipe = build_tiny_recipe(user_recipe, recipe_source, directory / "model")
    source = open_model(recipe.model.name)
    hardware = select_hardware(recipe.model.device, source.resolve_dtype(recipe.model.dtype))
    if group == "kernels":
        weights = ("NF4 with " if recipe.model.quantize else "") + ("LoRA" if recipe.lora else "full weights")
        detail = f"tiny random {source.config.model_type}, {weights}, {hardware.dtype} on {hardware.device.type}"
        if recipe_source:
            detail += "; attention and the head at the shapes of the recipe's model"
        yield CheckResult("test model", "ok", detail)
        yield from check_kernels(recipe, source, recipe_source, hardware)
    elif group == "collectives":
        yield from check_collectives(recipe, source, hardware)
    else:
        if not recipe.rollout.servers and not find_device_incompatibility(hardware.device.type):
            import_module("vllm.entrypoints.llm")  # overlaps with the other groups
        sys.stdin.read()  # blocks until they exit: vLLM fails if another process changes the free GPU memory
        yield from VllmCheck(recipe, source, hardware, directory).run_checks()


def write_results(results: Iterable[CheckResult], path: Path) -> None:
    """Write each result to `path` as a JSON line, as soon as it is available."""
    with path.open("w") as file:
        for result in results:
            print(json.dumps(asdict(result)), file=file, flush=True)


if __name__ == "__main__":
    write_results(run_group(sys.argv[1], Path(sys.argv[2])), Path(sys.argv[2]) / "results.jsonl")
