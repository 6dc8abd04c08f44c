"""Seconds until GRPO reaches a held-out accuracy on worked sums, for grpo-toolkit and for TRL.

python -m benchmarks.speed.accuracy
python -m benchmarks.speed.accuracy --sides ours --lr 2e-4 --set max_staleness=0 --ours rollout.initial_group_size=null

Each side first searches --lr on the validation split with its own seed, and then trains with each of --seeds and is
evaluated on the test split. The clock starts before the trainer is built, after the imports, and stops for evaluations.
"""

import importlib
import math
import statistics
import sys
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.speed import worked_sums
from benchmarks.speed.options import apply_overrides, build_parser
from benchmarks.speed.processes import Worker, print_record, print_table
from benchmarks.speed.timing import read_clock
from benchmarks.speed.workloads import Workload

SEARCH_SEED = 100
MAX_BATCHES = 4  # of prompts that dynamic sampling may consume in a step
WORKLOAD = Workload(
    steps=50,
    prompts=8,
    max_tokens=worked_sums.MAX_TOKENS,
    rank=0,
    peer_micro_batch=16,
    peer_continuous_batching=True,
    max_staleness=4,
    recipe_overrides={"algorithm.max_batches": MAX_BATCHES, "rollout.initial_group_size": 4},
)


@dataclass
class RunResult:
    """When one run first reached the target accuracy, which is infinite if it never did, and its last accuracy."""

    lr: float
    seconds: float = math.inf
    step: float = math.inf
    accuracy: float = 0.0


class SearchFinished(BaseException):
    """Ends a run of the learning rate search. The trainers do not handle it."""


class AccuracyMonitor:
    """Evaluates a run's weights, and times the run without those evaluations.

    With a `search_timeout`, it evaluates on the validation split, and ends the run at the target or at that timeout.
    """

    def __init__(self, side, workload, options, search_timeout=None):
        self.result = RunResult(workload.lr)
        self._side, self._workload, self._options, self._search_timeout = side, workload, options, search_timeout
        self._split = "test" if search_timeout is None else "validation"
        self._grader = worked_sums.Grader(workload.model, self._split)
        self._start_time = read_clock()

    def evaluate_step(self, step, model):
        """Evaluate `model` if that is due: at each interval until the target is reached, and at the last step."""
        seconds, result, workload = read_clock() - self._start_time, self.result, self._workload
        if step != workload.steps and (step % self._options.every or result.step < step):
            return
        self._grader.model.load_state_dict(model.state_dict())
        result.accuracy = self._grader.measure_accuracy()
        run = {"side": self._side, "split": self._split, "lr": workload.lr, "seed": workload.seed}
        print_record(**run, step=step, seconds=seconds, accuracy=result.accuracy)
        if result.accuracy >= self._options.target and step < result.step:
            result.seconds, result.step = seconds, step
        if self._search_timeout is not None and (result.step == step or seconds > self._search_timeout):
            raise SearchFinished
        self._start_time = read_clock() - seconds


def train_to_accuracy(side, workload, options, search_timeout=None):
    """Run GRPO on one side, and return the `RunResult`."""
    module = importlib.import_module(f"benchmarks.speed.{side}")
    rows = worked_sums.generate_problems("train", MAX_BATCHES * workload.steps * workload.prompts, workload.seed)
    monitor = AccuracyMonitor(side, workload, options, search_timeout)
    with tempfile.TemporaryDirectory() as directory, suppress(SearchFinished):
        module.train_with_monitor(workload, rows, Path(directory), worked_sums.score_answers, monitor.evaluate_step)
    return monitor.result


def measure_side(side, workload, options):
    """Select the learning rate that reaches the target first, or else ends highest. Return a result for each seed."""
    train_to_accuracy(side, replace(workload, steps=1, seed=SEARCH_SEED), options)  # the trainers' lazy imports
    lr, candidates = options.lr[0], []
    if len(options.lr) > 1:
        for candidate_lr in options.lr:
            timeout = min((candidate.seconds for candidate in candidates), default=math.inf)
            candidate_workload = replace(workload, lr=candidate_lr, seed=SEARCH_SEED)
            candidates.append(train_to_accuracy(side, candidate_workload, options, timeout))
        lr = min(candidates, key=lambda candidate: (candidate.seconds, -candidate.accuracy)).lr
    return [train_to_accuracy(side, replace(workload, lr=lr, seed=seed), options) for seed in options.seeds]


def prepare_starting_model(cache_directory):
    """Return the directory of the SFT model and its test accuracy. It is trained once for each version of the task."""
    directory = cache_directory / f"worked-sums-{zlib.crc32(Path(worked_sums.__file__).read_bytes()):08x}"
    if not directory.exists():
        worked_sums.train_starting_model(directory.with_suffix(".partial"))
        directory.with_suffix(".partial").rename(directory)
    return str(directory), worked_sums.Grader(directory, "test").measure_accuracy()


def format_results(side, results):
    """Return a side's row of the table. A run that missed the target has `inf` steps and seconds."""
    return [
        {"ours": "ours", "peer": "TRL"}[side],
        f"{results[0].lr:g}",
        ", ".join(f"{result.step}" for result in results),
        ", ".join(f"{result.seconds:.1f}" for result in results),
        ", ".join(f"{result.accuracy:.1%}" for result in results),
    ]


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--target", type=float, default=0.8, help="the accuracy to reach (default: 0.8)")
    parser.add_argument("--every", type=int, default=2, help="steps between evaluations (default: 2)")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument(
        "--lr", type=float, nargs="+", default=[2e-4, 4e-4, 1e-4, 8e-4], help="learning rates to search"
    )
    parser.add_argument("--sides", nargs="+", choices=["ours", "peer"], default=["ours", "peer"])
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmarks"), help="directory for the SFT model")
    options = parser.parse_args()
    workload = apply_overrides(WORKLOAD, options)
    model_directory, start_accuracy = Worker().call_function(prepare_starting_model, options.cache)
    print_record(model=model_directory, accuracy=start_accuracy)
    workload = replace(workload, model=model_directory)
    results = {side: Worker().call_function(measure_side, side, workload, options) for side in options.sides}
    if not options.seeds:
        return
    target = f"{options.target:.0%}"
    header = [
        "side",
        "learning rate",
        f"steps to {target}",
        f"seconds to {target}",
        f"accuracy at step {workload.steps}",
    ]
    print_table(header, [format_results(side, side_results) for side, side_results in results.items()])
    medians = {side: statistics.median(result.seconds for result in results[side]) for side in results}
    if math.inf in medians.values():
        sys.exit(f"\nA side missed --target {options.target} with most seeds. Lower it, or raise --set steps.")
    if len(medians) == 2:
        print(
            f"\nFrom {start_accuracy:.1%}, the ratio of the median seconds is {medians['peer'] / medians['ours']:.1f}."
        )


if __name__ == "__main__":
    main()
