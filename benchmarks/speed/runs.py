"""Measures one side on one workload, and formats the totals."""

import importlib
import tempfile
from pathlib import Path

from benchmarks.speed.processes import Worker, print_record, print_table
from benchmarks.speed.timing import StepTimer
from benchmarks.speed.workloads import build_rows, prepare_model


def measure_run(label, side, workload, gsm8k_path=None):
    """Run `workload` in this process on the side `ours` or `peer`, and return its `Measurement`."""
    module, timer = importlib.import_module(f"benchmarks.speed.{side}"), StepTimer(label, workload.warmup_steps)
    run_workload = module.run_evaluation if workload.method == "eval" else module.run_training
    with tempfile.TemporaryDirectory() as directory:
        run_workload(workload, build_rows(workload, gsm8k_path), Path(directory), timer)
    if workload.method == "learner":  # exclude the rewards and the weight sync
        timer.measurement.seconds = timer.measurement.learner_seconds
    return timer.measurement


class Benchmark:
    """A sequence of runs, each in its own process. A run that fails does not stop the others."""

    def __init__(self, model_directory, gsm8k_path=None):
        self.measurements, self.errors = {}, {}  # by label
        self._model_directory, self._gsm8k_path = Path(model_directory), gsm8k_path

    def run(self, label, side, workload, worker=None, timeout=None):
        """Measure a run in `worker` or a new one, and print its totals or its error."""
        try:
            if timeout is not None and timeout <= 0:
                raise ChildProcessError("skipped, as the time limit has passed")
            workload = prepare_model(workload, self._model_directory)
            arguments = (label, side, workload, self._gsm8k_path)
            totals = (worker or Worker()).call_function(measure_run, *arguments, timeout=timeout)
        except ChildProcessError as error:
            self.errors[label] = str(error)
            print_record(run=label, error=str(error))
            return
        self.measurements[label] = totals
        fields = {name: value for name, value in vars(totals).items() if name != "lengths"}
        print_record(run=label, **fields, tokens_per_second=totals.tokens_per_second)

    def format_ratio(self, label, baseline_label):
        """Return the ratio of two runs' tokens per second, or an empty string if either is missing."""
        if not {label, baseline_label} <= self.measurements.keys():
            return ""
        ratio = self.measurements[label].tokens_per_second / self.measurements[baseline_label].tokens_per_second
        return f"{ratio:.2f}x"

    def print_results(self, baseline_labels):
        """Print a Markdown row for each run. `baseline_labels` maps a run's label to that of its baseline."""
        rows = []
        for label, totals in self.measurements.items():
            seconds = (totals.seconds - totals.learner_seconds, totals.learner_seconds)
            rows.append(
                [
                    label,
                    totals.step_count,
                    f"{totals.token_count / totals.step_count:,.0f}",
                    *(f"{value / totals.step_count:.1f}" for value in seconds),
                    f"{totals.matmul_seconds / totals.learner_seconds:.0%}" if totals.matmul_seconds else "",
                    f"{totals.tokens_per_second:,.1f}",
                    self.format_ratio(label, baseline_labels.get(label)),
                ]
            )
        header = ["run", "steps", "tokens a step", "generation, s", "learner, s", "MFU", "tokens/s", "against the peer"]
        print_table(header, rows)

    def format_errors(self):
        """Return a line for each run that failed, or None, as the argument of `sys.exit`."""
        return "".join(f"\n{label}: {error}" for label, error in self.errors.items()) or None
