"""Times the steps of one run, and sums them."""

import resource
from dataclasses import dataclass, field
from time import perf_counter

import torch

from benchmarks.speed.processes import print_record


def read_clock():
    """Return the time in seconds, once all queued GPU work has finished."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter()


@dataclass
class Measurement:
    """The totals of a run's timed steps."""

    seconds: float = 0.0
    learner_seconds: float = 0.0  # the remainder is generation, rewards and the weight sync
    token_count: int = 0  # trained completion tokens; for SFT and DPO, all tokens
    step_count: int = 0
    matmul_seconds: float = 0.0  # the learner's model FLOPs at the measured matrix rate; 0 where it logs no MFU
    lengths: list[list[int]] = field(default_factory=list)  # of each step's sequences, including warm-up steps

    @property
    def tokens_per_second(self):
        return self.token_count / self.seconds


class StepTimer:
    """Prints a record for each step, and adds the steps after the first `warmup_steps` to `measurement`."""

    def __init__(self, label, warmup_steps):
        self.measurement = Measurement()
        self._label, self._warmup_steps, self._start_time = label, warmup_steps, 0.0

    def start_step(self):
        self._start_time = read_clock()

    def measure_elapsed_seconds(self):
        """Return the seconds since `start_step`."""
        return read_clock() - self._start_time

    def finish_step(self, lengths, learner_seconds=0.0, mfu=0.0):
        """End the step, whose sequences had these `lengths` in tokens. `mfu` is that of the learner."""
        seconds, totals = self.measure_elapsed_seconds(), self.measurement
        totals.lengths.append(lengths)
        is_warmup = len(totals.lengths) <= self._warmup_steps
        if not is_warmup:
            totals.seconds += seconds
            totals.learner_seconds += learner_seconds
            totals.matmul_seconds += mfu * learner_seconds
            totals.token_count += sum(lengths)
            totals.step_count += 1
        peak_bytes = torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print_record(
            run=self._label,
            step=len(totals.lengths),
            is_warmup=is_warmup,
            seconds=seconds,
            learner_seconds=learner_seconds,
            token_count=sum(lengths),
            max_length=max(lengths),
            peak_gib=peak_bytes / 2**30,
        )
