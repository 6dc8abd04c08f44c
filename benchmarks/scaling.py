"""Measure the time and memory of each command at two job sizes, with a tiny model so that toolkit overhead dominates.

    python -m benchmarks.scaling [CASE...]

Each case runs in a fork of a process that has imported everything, so startup is timed separately.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path

import psutil

import grpo
import grpo.report.run_page
import grpo.training.trainer
from benchmarks.speed.workloads import Workload, compute_random_rewards, prepare_model, write_jsonl
from grpo.cli import main as run_cli
from grpo.run.directory import RunDirectory
from rewards import grade


def write_rows(directory, count):
    return write_jsonl(
        directory / "rows.jsonl", ({"problem": f"{n % 999} {n // 999} 7 " * 8, "answer": "7"} for n in range(count))
    )


def run_training(model, directory, count=400, **settings):
    sizes = {"train": {"steps": 2, "prompts": 4}, "rollout": {"group_size": 4, "max_tokens": 32}}
    recipe = {
        "model": model,
        "data": {"train": write_rows(directory, count)},
        "rewards": [compute_random_rewards],
    } | sizes
    grpo.report.run_page.write_report = lambda directory: None  # measured by a separate case
    grpo.train(recipe, output_dir=directory / "run", **settings)


def run_steps(model, directory, count):
    resident_mib = []

    def record_memory(completion_ids, **_):
        resident_mib.append(psutil.Process().memory_info().rss / 2**20)
        return compute_random_rewards(completion_ids)

    run_training(
        model, directory, rewards=[record_memory], **{"train.steps": count, "train.prompts": 1, "rollout.max_tokens": 8}
    )
    (directory / "run").rename(directory.parent / f"run-{count}")
    readings = ", ".join(f"{resident_mib[count * fifth // 5 - 1]:.0f}" for fifth in range(1, 6))
    print(f"resident MiB after each fifth of {count} updates: {readings}", file=sys.__stdout__, flush=True)


def run_evaluation(model, directory, count):
    settings = [
        f"model.name={model}",
        f"data.eval={write_rows(directory, count)}",
        "eval.max_tokens=8",
        "eval.samples=2",
    ]
    assert run_cli(["eval", *settings, f"output_dir={directory / 'eval'}"]) == 0


def build_run_case(name, *output_names):
    return lambda _, directory, count: run_cli(
        [name, str(directory.parent / f"run-{count}"), *(str(directory / output) for output in output_names)]
    )


def build_rows_case(*argv):
    def run_case(model, directory, count):
        assert run_cli([*argv, "recipe=math", f"model.name={model}", f"data.train={write_rows(directory, count)}"]) == 0

    return run_case


def build_setting_case(key):
    def run_case(model, directory, value):
        run_training(model, directory, **{key: value})
        records = list(RunDirectory(directory / "run").read_records("metrics.jsonl"))
        return sum(record["step_time"] for record in records)

    return run_case


CASES = {  # by name: the function and the smaller size
    "prompts per step": (build_setting_case("train.prompts"), 8),
    "group size": (build_setting_case("rollout.group_size"), 8),
    "completion length": (build_setting_case("rollout.max_tokens"), 50),
    "training rows": (run_training, 10_000),
    "steps": (run_steps, 50),
    "grpo report, steps": (build_run_case("report"), 50),
    "grpo export, steps": (build_run_case("export", "merged"), 50),
    "grpo eval, problems": (run_evaluation, 100),
    "grpo data stats, rows": (build_rows_case("data", "stats"), 1000),
    "dry run, rows": (build_rows_case("train", "dry_run=true"), 10_000),
    "grpo data generate, diagrams": (lambda _, __, n: run_cli(["data", "generate", "diagrams", f"size={n}"]), 100),
    "rewards.grade, answers": (
        lambda _, __, n: [grade(rf"\boxed{{\frac{{{i}}}{{2}}x}}", f"0.5x*{i}") for i in range(n)],
        300,
    ),
}


def measure_case(name, model, temporary_directory, size):
    """Return the seconds, and the growth of peak memory in MiB. A case may return its own duration."""
    initial_rss, start_time = psutil.Process().memory_info().rss, time.perf_counter()
    with Path(os.devnull).open("w") as devnull, redirect_stdout(devnull):
        seconds = CASES[name][0](model, Path(tempfile.mkdtemp(dir=temporary_directory)), size)
    seconds = seconds if isinstance(seconds, float) else time.perf_counter() - start_time
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - initial_rss) / 2**20


def run_in_fork(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def main():
    for label, argv in {
        "grpo --help": ["--help"],
        "a recipe error": ["train", "recipe=math", "train.stpes=1"],
    }.items():
        start_time = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("grpo"), *argv], capture_output=True)
        print(f"{label}: {time.perf_counter() - start_time:.2f} s", flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model = run_in_fork(prepare_model, Workload(model="tiny", mean_length=0), Path(temporary_directory)).model
        for name in sys.argv[1:] or CASES:
            sizes = CASES[name][1], 10 * CASES[name][1]
            results = [run_in_fork(measure_case, name, model, temporary_directory, size) for size in sizes]
            cells = (
                f"{size:,}: {seconds:.2f} s, +{mib:.0f} MiB"
                for size, (seconds, mib) in zip(sizes, results, strict=True)
            )
            print(f"{name:32}", *(f"{cell:32}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
