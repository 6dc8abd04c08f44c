"""The grpo-toolkit side of the speed benchmarks, through the public Python API."""

import itertools
import json
from contextlib import nullcontext
from unittest.mock import patch

import grpo.training.evaluation_run  # so that no step includes this import
from benchmarks.speed.workloads import (
    VLLM_COMPILATION_CONFIG,
    build_synthetic_completions,
    compute_random_rewards,
    write_jsonl,
)
from grpo.learner.utilization import MFU_METRIC
from rollouts.local.engine import LocalEngine
from rollouts.types import Completion, RequestResult


class TimingCallback(grpo.Callback):
    """Times each step from the rollout through the weight sync, which excludes checkpoints."""

    def __init__(self, workload, timer):
        self._workload, self._timer, self._lengths = workload, timer, []

    def on_step_begin(self, trainer):
        self._timer.start_step()

    def on_batch(self, trainer, batch):
        self._lengths = [
            episode.length + (0 if self._workload.uses_rollouts else len(group.prompt_ids))
            for group in batch.groups
            for episode in group.episodes
        ]

    def on_step_end(self, trainer, metrics):
        self._timer.finish_step(self._lengths, metrics["time/update"], metrics.get(MFU_METRIC, 0.0))


def build_trainer(workload, rows, directory, callback, reward=compute_random_rewards):
    """Return a trainer that reads `rows` in order."""
    algorithm = {"name": "grpo" if workload.uses_rollouts else workload.method}
    if workload.method != "sft":
        algorithm["beta"] = workload.beta
    train = {"steps": workload.total_steps, "prompts": workload.prompts, "lr": workload.lr, "seed": workload.seed}
    recipe = {
        "model": {"name": workload.model, "dtype": workload.dtype},
        "lora": {"rank": workload.rank} if workload.rank else None,
        "algorithm": algorithm,
        "train": train | {"shuffle": False, "save_every": None},
        "output_dir": str(directory / "run"),
    }
    if workload.uses_rollouts:
        recipe["rewards"] = [reward]
        recipe["rollout"] = {"engine": "local", "group_size": workload.group_size, "max_tokens": workload.max_tokens}
    if workload.max_staleness:
        recipe["rollout"]["max_staleness"] = workload.max_staleness
    if workload.vllm:
        recipe["rollout"] |= {"engine": "vllm", "vllm": {"compilation_config": VLLM_COMPILATION_CONFIG}}
    if workload.method == "learner":
        recipe["train"]["max_logprob_gap"] = 1e9  # synthetic completions have no real log-probabilities
    return grpo.Trainer(recipe, train_dataset=rows, callbacks=[callback], **workload.recipe_overrides)


def stub_generation(workload):
    """Return a context in which the local engine returns synthetic completions at once."""
    results, request_ids = [], itertools.count()

    def submit_request(engine, request, _sampling):
        versions = list(engine.get_weight_versions())
        completions = [
            Completion(token_ids, [0.0] * len(token_ids), True, versions * len(token_ids))
            for token_ids in build_synthetic_completions(workload, request.prompt_ids)
        ]
        results.append(RequestResult(next(request_ids), completions))
        return results[-1].request_id

    return patch.multiple(
        LocalEngine,
        submit_request=submit_request,
        poll_results=lambda _engine, block=True: [results.pop()] if results else [],
        pending_count=property(lambda _engine: len(results)),
    )


def run_training(workload, rows, directory, timer):
    """Train on `rows`, and time each step."""
    with (
        stub_generation(workload) if workload.method == "learner" else nullcontext(),
        build_trainer(workload, rows, directory, TimingCallback(workload, timer)) as trainer,
    ):
        while not trainer.progress.is_finished:
            trainer.step()


def train_with_monitor(workload, rows, directory, reward, monitor):
    """Train on `rows`, and call `monitor(step, model)` after each step."""
    with build_trainer(workload, rows, directory, grpo.Callback(), reward) as trainer:
        while not trainer.progress.is_finished:
            trainer.step()
            monitor(trainer.progress.steps, trainer.model)


def run_evaluation(workload, rows, directory, timer):
    """Evaluate `workload.prompts` rows per step. Each step includes loading the model and writing the results."""
    model = {"name": workload.model, "dtype": workload.dtype}
    settings = {"samples": workload.group_size, "max_tokens": workload.max_tokens, "temperature": 1}
    for step, step_rows in enumerate(itertools.batched(rows, workload.prompts)):
        data, output_directory = {"eval": write_jsonl(directory / "rows.jsonl", step_rows)}, directory / str(step)
        timer.start_step()
        grpo.evaluate(
            model=model,
            data=data,
            eval=settings,
            output_dir=str(output_directory),
            **workload.recipe_overrides,
        )
        with (output_directory / "samples.jsonl").open(encoding="utf-8") as samples:
            timer.finish_step([json.loads(line)["length"] for line in samples])
