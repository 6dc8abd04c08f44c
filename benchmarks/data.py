"""Measure a run's startup time and memory with a million problems, and the speed of the multiplication generator.

python -m benchmarks.data GSM8K.jsonl [--rows 1000000]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from grpo.data.generators import MultiplicationGenerator
from tests.helpers.multiplication import check_worked_solution, extract_integers


def measure_multiplication():
    start_time = time.perf_counter()
    rows = list(MultiplicationGenerator(set="3-7", size=100_000).generate_rows("train"))
    seconds = time.perf_counter() - start_time
    for row in rows:
        check_worked_solution(row)
    counts = Counter(len(str(number)) for row in rows for number in extract_integers(row["problem"]))
    fractions = {digits: f"{count / counts.total():.1%}" for digits, count in sorted(counts.items())}
    print(f"100,000 products in {seconds:.1f} s, with every step verified. Digit counts: {fractions}")


def measure_startup(source, count, directory):
    """Print the seconds until the first step, and the peak memory through that step."""
    rows, file = [json.loads(line) for line in source.open(encoding="utf-8")], directory / f"{count}.jsonl"
    with file.open("w", encoding="utf-8") as output:
        for index in range(count):
            row = rows[index % len(rows)]
            output.write(json.dumps(row | {"question": f"{index}. {row['question']}"}) + "\n")
    command = [Path(sys.executable).with_name("grpo"), "train", "recipe=math", f"data.train={file}", "train.steps=1"]
    command += ["train.prompts=2", "rollout.max_tokens=4", f"output_dir={directory / str(count)}"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as process:
        seconds = [time.perf_counter() - start_time for line in process.stdout if line.startswith(b"Writing to")]
    peak = json.loads((directory / str(count) / "metrics.jsonl").read_text())["system/peak_gib"]
    size = file.stat().st_size / 2**20
    print(f"{count:,} rows, {size:,.0f} MiB: training starts at {seconds[0]:.1f} s, peak {peak:.2f} GiB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="JSON Lines with `question` and `answer`, which are repeated")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for size in (100, arguments.rows):
            measure_startup(arguments.file, size, Path(temporary_directory))
    measure_multiplication()
