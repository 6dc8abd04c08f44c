"""Runs a recipe for the CLI and `grpo.train`. Importing torch takes seconds, so it follows the preflight checks."""

import os
from typing import Any

from grpo.config import Recipe, dump_recipe_yaml
from grpo.data.sources import HubError
from grpo.run.garbage_collection import disable_gc
from grpo.run.migrations import restore_function_digests
from grpo.stages import prepare_stages, run_stages
from grpo.training.preflight import Job, check_not_loading_reward
from grpo.training.resuming import prepare_resumable_job, read_code_inputs


def prepare_jobs(recipe: Recipe) -> list[Job]:
    """Run the preflight checks of the recipe, or of each of its stages."""
    if recipe.stages:
        return [stage.job for stage in prepare_stages(recipe)]
    read_code_inputs(job := prepare_resumable_job(recipe))
    return [job]


def run_recipe(recipe: Recipe) -> dict[str, Any]:
    """Train by `recipe`, with one `Trainer` for each stage, and return the content of summary.json."""
    check_not_loading_reward()
    recipe = restore_function_digests(recipe)
    if recipe.dry_run:
        if os.environ.get("RANK", "0") == "0":
            _print_dry_run(recipe)
        return {"status": "dry run"}
    stages, job = prepare_stages(recipe), None if recipe.stages else prepare_resumable_job(recipe)
    code = job and read_code_inputs(job)

    with disable_gc():
        from transformers.utils.logging import disable_progress_bar

        from grpo.training.trainer import Trainer

    disable_progress_bar()
    if not (job and code):
        return run_stages(recipe, stages)
    with Trainer.from_job(job, code) as trainer:
        return trainer.train()


def _print_dry_run(recipe: Recipe) -> None:
    try:
        notes = [
            f"{job.problem_count} training and {sum(map(len, job.data.eval.values()))} evaluation problems"
            for job in prepare_jobs(recipe)
        ]
    except HubError as error:  # a login node often has no network
        notes = [f"The data was NOT checked. {' '.join(str(error).split())}"]
    print(dump_recipe_yaml(recipe) + "\n".join(f"# {note}" for note in notes), flush=True)
    for stage in recipe.stages.values() or [recipe]:
        print(_format_memory_estimate(stage))


def _format_memory_estimate(recipe: Recipe) -> str:
    from grpo.orchestration.engine_factory import choose_engine
    from grpo.training.factory import build_engine_requirements
    from grpo.training.memory_estimate import MemoryEstimate
    from rollouts.model.loading import read_config

    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    try:
        config = read_config(recipe.model.name, recipe.model.revision)
        engine = choose_engine(build_engine_requirements(recipe), "cuda", recipe.algorithm.uses_rollouts)
        estimate = MemoryEstimate(recipe, config, world_size, engine)
        device_sizes, host_sizes = estimate.estimate_device_bytes(), estimate.estimate_host_bytes()
    except (OSError, ValueError, AttributeError) as error:
        return f"# No memory estimate, as the model's configuration cannot be used: {str(error).splitlines()[0]}"
    return (
        f"# Each of {world_size} GPUs needs {_format_sizes(estimate.estimate_peak_bytes(), device_sizes)}\n"
        f"# In host memory, each rank needs {_format_sizes(sum(host_sizes.values()), host_sizes)}"
    )


def _format_sizes(total_bytes: float, sizes: dict[str, float]) -> str:
    detail = ", ".join(f"{name} {size / 2**30:.1f}" for name, size in sizes.items())
    return f"at least about {total_bytes / 2**30:.1f} GiB: {detail}"
