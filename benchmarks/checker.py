"""Compare rewards.grade with Math-Verify on labelled answers: error counts, and checks per CPU second.

    python -m benchmarks.checker LABELLED.jsonl [--errors]

Each checker runs in a new process. Its time runs from the first check to the last, including lazy imports
and worker processes. The row "+ problem" also passes each problem's text, as the built-in rewards do.
"""

import argparse
import json
import re
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path


def format_response(row):
    """Return the text that every checker gets. A bare answer is boxed, unless it is a sentence."""
    text = row["response"]
    words = re.findall(r"(?<![\\\w])[A-Za-z]{2,}", re.sub(r"\\text\w*\{[^{}]*\}", "", text))
    is_sentence = len(words) >= 4 and text.count(" ") >= 4 and "\\" not in text
    return text if row["response_kind"] == "full" or is_sentence or "\\boxed" in text else f"\\boxed{{{text}}}"


def get_cpu_seconds():
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def run_our_checker(rows, pass_problem=False):
    from rewards import grade, workers

    start_time = get_cpu_seconds()
    problems = [(pass_problem and row.get("question")) or "" for row in rows]
    verdicts = [
        grade(format_response(row), row["gold"], problem=problem).correct
        for row, problem in zip(rows, problems, strict=True)
    ]
    workers.stop_idle_workers()  # a child's time is counted only after it exits
    return verdicts, get_cpu_seconds() - start_time


def run_math_verify(rows):
    import logging

    from math_verify import parse, verify

    logging.disable(logging.ERROR)
    start_time = get_cpu_seconds()
    golds = (row["gold"] if "$" in row["gold"] else f"${row['gold']}$" for row in rows)
    verdicts = [verify(parse(gold), parse(format_response(row))) for gold, row in zip(golds, rows, strict=True)]
    return verdicts, get_cpu_seconds() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--errors", action="store_true", help="list our errors on core rows, and skip Math-Verify")
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.file.read_text(encoding="utf-8").split("\n") if line]
    print(f"{len(rows)} rows, {sum(row['core'] for row in rows)} of them core")
    print("checker      core errors  false accepts  false rejects   core acc.   all acc.  checks per CPU sec.")
    checkers = {
        "ours": run_our_checker,
        "+ problem": partial(run_our_checker, pass_problem=True),
        "math_verify": run_math_verify,
    }
    if arguments.errors:
        checkers = {"ours": run_our_checker}
    for name, checker in checkers.items():
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
            verdicts, seconds = process.submit(checker, rows).result()
        errors = [row for row, verdict in zip(rows, verdicts, strict=True) if verdict != row["correct"]]
        core_errors = [row for row in errors if row["core"]]
        false_accept_count = sum(not row["correct"] for row in core_errors)
        print(
            f"{name:12} {len(core_errors):11} {false_accept_count:14} {len(core_errors) - false_accept_count:14} "
            f"{1 - len(core_errors) / sum(row['core'] for row in rows):11.1%} {1 - len(errors) / len(rows):10.1%} "
            f"{len(rows) / seconds:20.0f}"
        )
    if not arguments.errors:
        return
    for row in core_errors:
        outcome = "rejected" if row["correct"] else "ACCEPTED"
        print(f"{outcome} {row['source']}: {row['gold'][:150]!r} <- {row['response'][-150:]!r}")


if __name__ == "__main__":
    main()
