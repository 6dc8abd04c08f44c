"""Time a decoding step of the local engine, beside the bound that the memory bandwidth and the matrix rate imply.

python -m benchmarks.speed.decoding [--model 135M] [--rows 1 8 64] [--dtypes float32 bfloat16]

A step reads every weight but the embeddings once, and each distinct token's keys and values once. Its bound is the
longer of the time to read those bytes and the time for its FLOPs.
"""

import argparse
import math
import random
import tempfile
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.speed.hardware import describe_device, measure_bandwidth
from benchmarks.speed.models import MODEL_SHAPES
from benchmarks.speed.processes import print_record, print_table
from benchmarks.speed.timing import read_clock
from benchmarks.speed.workloads import Workload, prepare_model
from grpo.learner.utilization import measure_matmul_rate
from rollouts import Request, SamplingParams
from rollouts.local.engine import LocalEngine
from rollouts.model.device import select_hardware
from rollouts.model.loading import open_model

GROUP_SIZE = 8
WARMUP_TOKENS = 4  # for each row, after the prefill


def list_group_sizes(row_count):
    return [min(GROUP_SIZE, row_count - start) for start in range(0, row_count, GROUP_SIZE)]


def measure_step_seconds(engine, row_count, prompt_tokens, step_count):
    """Return the mean seconds in which an idle `engine` samples one token for each of `row_count` rows."""
    rng, max_tokens = random.Random(0), 2 * (WARMUP_TOKENS + step_count)
    request_ids = [
        engine.submit_request(
            Request(rng.choices(range(1, 1000), k=prompt_tokens), (index,)), SamplingParams(group_size, max_tokens, 1.0)
        )
        for index, group_size in enumerate(list_group_sizes(row_count))
    ]

    def decode_until(length):
        while True:
            engine.poll_results(block=False)
            lengths = [
                len(each.token_ids) for request_id in request_ids for each in engine.peek_completions(request_id)
            ]
            if len(lengths) == row_count and min(lengths) >= length:
                return read_clock(), sum(lengths) / row_count
            if engine.pending_count < len(request_ids):
                raise RuntimeError(f"A request finished before all of row_count={row_count} rows were decoding.")

    start_time, start_length = decode_until(WARMUP_TOKENS)
    end_time, end_length = decode_until(start_length + step_count)
    for request_id in request_ids:
        engine.abort_request(request_id)
    return (end_time - start_time) / (end_length - start_length)


def count_step_work(shape, row_count, prompt_tokens, completion_tokens):
    """Return the number of values that a decoding step must read, and its FLOPs."""
    cached_tokens = len(list_group_sizes(row_count)) * prompt_tokens + row_count * completion_tokens
    weight_count = shape.layer_weight_count + shape.head_weight_count
    value_count = weight_count + cached_tokens * 2 * shape.num_hidden_layers * shape.key_width
    return value_count, row_count * (2 * weight_count + (prompt_tokens + completion_tokens) * shape.attention_flops)


def profile_dtype(source, hardware, bandwidth, options):
    """Yield a table row for each of `options.rows`."""
    dtype_name, matrix_rate = str(hardware.dtype).removeprefix("torch."), measure_matmul_rate(hardware)
    with closing(LocalEngine(source, hardware, max(options.rows))) as engine:
        for row_count in options.rows:
            run_count = 2 if hardware.device.type == "cuda" else 1  # the first captures the CUDA graphs
            seconds = min(
                measure_step_seconds(engine, row_count, options.prompt_tokens, options.steps) for _ in range(run_count)
            )
            value_count, flops = count_step_work(
                MODEL_SHAPES[options.model],
                row_count,
                options.prompt_tokens,
                WARMUP_TOKENS + math.ceil(options.steps / 2),
            )
            limits = {
                "memory_seconds": value_count * hardware.dtype.itemsize / bandwidth,
                "matrix_seconds": flops / matrix_rate,
            }
            print_record(dtype=dtype_name, rows=row_count, seconds=seconds, **limits, flops_per_second=matrix_rate)
            milliseconds = (f"{1000 * value:.1f}" for value in (seconds, *limits.values()))
            yield [
                dtype_name,
                f"{matrix_rate / 1e9:,.0f}",
                row_count,
                *milliseconds,
                f"{max(limits.values()) / seconds:.0%}",
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODEL_SHAPES, default="1.5B" if torch.cuda.is_available() else "135M")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64], help=f"in groups of {GROUP_SIZE}")
    parser.add_argument(
        "--dtypes", nargs="+", choices=["float32", "bfloat16", "float16"], default=["float32", "bfloat16"]
    )
    parser.add_argument("--prompt-tokens", type=int, default=100)
    parser.add_argument("--steps", type=int, default=16, help="timed decoding steps (default: 16)")
    options, device, rows = parser.parse_args(), select_hardware().device, []
    bandwidth = measure_bandwidth(device)
    print_record(device=describe_device(device), bytes_per_second=bandwidth)
    with tempfile.TemporaryDirectory() as directory:
        source = open_model(prepare_model(Workload(model=options.model, mean_length=0), Path(directory)).model)
        for dtype in options.dtypes:
            hardware = select_hardware(dtype=dtype)
            hardware.retain_freed_memory()
            rows += profile_dtype(source, hardware, bandwidth, options)
    print(f"\n{options.model} on {describe_device(device)}, which reads {bandwidth / 1e9:,.1f} GB/s:")
    print_table(["dtype", "GFLOP/s", "rows", "step, ms", "memory bound, ms", "matrix bound, ms", "bound / step"], rows)


if __name__ == "__main__":
    main()
