"""Time grpo-toolkit and TRL on one GPU, without a network. It prints JSON Lines as it goes, and then a Markdown table.

python -m benchmarks.speed.gpu
python -m benchmarks.speed.gpu --only "7B learner" --set peer_micro_batch=2
python -m benchmarks.speed.gpu --set model=tiny prompts=2 mean_length=8 max_tokens=32    # a check of itself on a CPU
"""

import os
import re
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec

import torch

from benchmarks.speed.hardware import describe_device
from benchmarks.speed.options import add_staleness_options, apply_overrides, build_parser, build_stale_workload
from benchmarks.speed.processes import Worker, print_record
from benchmarks.speed.runs import Benchmark
from benchmarks.speed.workloads import Workload
from grpo.learner.utilization import measure_matmul_rate

# Without activation checkpointing, TRL's micro-batch of the longest completions must fit in memory. These sizes are for
# 80 GB, and are doubled on a larger GPU.
LARGE_GPU_BYTES = 128 * 2**30
STEP_WORKLOAD = Workload(
    model="1.5B", warmup_steps=1, prompts=32, prompt_tokens=150, mean_length=512, max_tokens=2048, peer_micro_batch=4
)
LEARNER_WORKLOADS = {
    "1.5B": replace(STEP_WORKLOAD, method="learner", prompts=16),
    "7B": replace(STEP_WORKLOAD, method="learner", model="7B", prompts=8, steps=1, peer_micro_batch=2),
}


def plan_runs(options, has_vllm, has_liger):
    """Return {label: (side, workload, baseline's label)}, with the runs that the table needs most coming first."""
    runs, kernels = {}, "with" if has_liger else "without"
    is_large_gpu = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory > LARGE_GPU_BYTES

    def configure_workload(defaults):
        micro_batch = defaults.peer_micro_batch * (2 if is_large_gpu else 1)
        defaults = replace(defaults, peer_micro_batch=micro_batch, peer_overrides={"use_liger_kernel": has_liger})
        return apply_overrides(defaults, options)

    for size, defaults in LEARNER_WORKLOADS.items():
        workload = configure_workload(defaults)
        peer_label = f"{size} learner: TRL {kernels} Liger"
        runs |= {f"{size} learner: ours": ("ours", workload, peer_label), peer_label: ("peer", workload, None)}
    workload = configure_workload(STEP_WORKLOAD)
    peer_label = f"1.5B step: TRL {'with colocated' if has_vllm else 'without'} vLLM"
    if has_vllm:
        runs[peer_label] = ("peer", replace(workload, vllm=True), None)
    for engine in ["vLLM", "local engine"] if has_vllm else ["local engine"]:
        label, engine_workload = f"1.5B step: ours, {engine}, staleness", replace(workload, vllm=engine == "vLLM")
        runs[f"{label} 0"] = ("ours", engine_workload, peer_label)
        runs[f"{label} {options.staleness}"] = ("ours", build_stale_workload(engine_workload, options), peer_label)
    if not has_vllm:  # `generate` takes over a minute a step, against which the warm-up is negligible
        runs[peer_label] = ("peer", replace(workload, steps=1, warmup_steps=0), None)
    return {label: run for label, run in runs.items() if re.search(options.only, label)}


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="selects runs by their labels")
    parser.add_argument(
        "--timeout", type=float, default=440, help="seconds after which runs are cancelled (default: 440)"
    )
    add_staleness_options(parser, default_steps=8)
    options = parser.parse_args()
    deadline = time.monotonic() + options.timeout
    if dict(options.set).get("model") != "tiny" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. To check this benchmark on a CPU, add --set model=tiny")
    has_vllm, has_liger = bool(find_spec("vllm")), bool(find_spec("liger_kernel")) and torch.cuda.is_available()
    if not (runs := plan_runs(options, has_vllm, has_liger)):
        parser.error(f"--only {options.only!r} matches the label of no run")
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}  # transformers would download kernels
    with ExitStack() as stack:
        # The workers import their libraries together, while this process builds the first model.
        workers = {
            label: stack.enter_context(closing(Worker([f"benchmarks.speed.{side}"])))
            for label, (side, *_) in runs.items()
        }
        hardware = apply_overrides(STEP_WORKLOAD, options).hardware
        device_name, matrix_rate = describe_device(hardware.device), measure_matmul_rate(hardware)
        print_record(device=device_name, flops_per_second=matrix_rate, has_vllm=has_vllm, has_liger=has_liger)
        benchmark = Benchmark(stack.enter_context(tempfile.TemporaryDirectory()))
        for label, (side, workload, _) in runs.items():
            benchmark.run(label, side, workload, workers[label], deadline - time.monotonic())
    print(f"\nOn {device_name}, whose matrix rate in {hardware.dtype} is {matrix_rate / 1e12:.3g} TFLOP/s:")
    benchmark.print_results({label: baseline_label for label, (*_, baseline_label) in runs.items()})
    if not has_vllm:
        print(
            "\nvLLM is not installed, so neither side ran it. TRL used transformers' `generate`, which is far slower."
        )
    if not has_liger:
        print("\nliger-kernel is not installed, or there is no GPU, so TRL ran without it.")
    sys.exit(benchmark.format_errors())


if __name__ == "__main__":
    main()
