"""Time grpo-toolkit and TRL on the CPU workloads. It prints JSON Lines as it goes, and then a Markdown table.

python -m benchmarks.speed uneven --set steps=1 --stale-steps 8
python -m benchmarks.speed --file GSM8K.jsonl question examples eval
python -m benchmarks.speed uneven --runs peer --set peer_continuous_batching=false --peer cache_implementation=static
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.speed.options import add_staleness_options, apply_overrides, build_parser, build_stale_workload
from benchmarks.speed.runs import Benchmark
from benchmarks.speed.workloads import Workload, build_synthetic_completions

WORKLOADS = {
    "uneven": Workload(model="135M", prompt_tokens=100, mean_length=128, max_tokens=512, peer_continuous_batching=True),
    "question": Workload(),
    "examples": Workload(shots=2, peer_micro_batch=1),
    "full": Workload(prompts=2, max_tokens=512, mean_length=0, rank=0, beta=0.04),
    "sft": Workload("sft", prompts=24, peer_micro_batch=1, peer_attention="eager"),
    "dpo": Workload("dpo", prompts=8, beta=0.1, peer_micro_batch=1, peer_attention="eager"),
    "eval": Workload("eval", prompts=8, peer_micro_batch=32),
}
RUN_NAMES = ["ours", "peer", "stale", "equal"]


def select_peer_lengths(workload, our_measurement):
    """Return the lengths that our run sampled in each step. Without that run, return seeded geometric ones."""
    if our_measurement:
        return our_measurement.lengths
    return [
        [len(ids) for index in range(workload.prompts) for ids in build_synthetic_completions(workload, [step, index])]
        for step in range(workload.total_steps)
    ]


def build_equal_workload(workload):
    """Return `workload` with every completion as long as the mean of its truncated geometric distribution."""
    mean_length = workload.mean_length * (1 - (1 - 1 / workload.mean_length) ** workload.max_tokens)
    return replace(workload, mean_length=0, max_tokens=round(mean_length))


def run_workload(benchmark, name, workload, options):
    """Run the selected runs of one workload, and return the label of each one's baseline."""
    ours, peer = f"{name}: ours", f"{name}: peer"
    stale, equal = f"{ours}, staleness {options.staleness}", f"{ours}, equal lengths"
    if "ours" in options.runs:
        benchmark.run(ours, "ours", workload)
    if "peer" in options.runs:
        lengths = select_peer_lengths(workload, benchmark.measurements.get(ours)) if workload.mean_length else None
        benchmark.run(peer, "peer", replace(workload, peer_lengths=lengths))
    if workload.mean_length and "stale" in options.runs:
        benchmark.run(stale, "ours", build_stale_workload(workload, options))
    if workload.mean_length and "equal" in options.runs:
        benchmark.run(equal, "ours", build_equal_workload(workload))
    if ratio := benchmark.format_ratio(stale, equal):
        print(f"With staleness, our rate is {ratio} of that on equal lengths.")
    return {ours: peer, stale: peer}


def main():
    parser = build_parser(__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--file", type=Path, help="JSON Lines with `question` and `answer`: GSM8K's train.jsonl")
    parser.add_argument("--runs", nargs="+", choices=RUN_NAMES, default=RUN_NAMES, help="the last two are for `uneven`")
    add_staleness_options(parser, default_steps=10)
    options, workloads, baseline_labels = parser.parse_args(), {}, {}
    for name in options.workloads or WORKLOADS:
        if name not in WORKLOADS:
            parser.error(f"{name} is not one of the workloads {', '.join(WORKLOADS)}")
        workloads[name] = apply_overrides(WORKLOADS[name], options)
        if not (workloads[name].prompt_tokens or (options.file and options.file.is_file())):
            parser.error(f"the workload {name} needs GSM8K, but --file {options.file} is not a file")
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(directory, options.file)
        for name, workload in workloads.items():
            baseline_labels |= run_workload(benchmark, name, workload, options)
    benchmark.print_results(baseline_labels)
    sys.exit(benchmark.format_errors())


if __name__ == "__main__":
    main()
