"""The tables, charts and report.html of `grpo eval`."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from grpo.report.pages import write_page
from grpo.report.plots import BarChart
from grpo.report.terminal import show_table
from grpo.run.diagnostics import SCORE_FORMATS, get_finite_values
from grpo.run.directory import RunDirectory, read_state
from grpo.run.unseen_metrics import EvalResult, get_reward_label, select_unseen_metrics

MAX_BAR_COUNT, MAX_SAMPLE_COUNT = 40, 20
HIDDEN_FIELDS = """
sets by accuracy_low accuracy_high evaluated_n unseen unseen_n unseen_accuracy unseen_reward problems_digest
""".split()
METRIC_FORMATS = {
    "n": ("Problems", ","),
    "accuracy": ("Accuracy", ".1%"),
    "reward": ("Reward", ".3f"),
    "reward_std": ("Reward std over problems", ".3f"),
    "reward_failures": ("Reward failures", ","),
    "mean_of_sets": ("Macro-average over sets", ".1%"),
    "majority": ("Majority vote", ".1%"),
    "complete": ("Complete problems", ".1%"),
    "unanswered": ("Unanswered", ".1%"),
    "cut_off": ("Truncated", ".1%"),
    "mean_length": ("Mean tokens", ".1f"),
    "levenshtein": ("Levenshtein distance", ".2f"),
    "relative_levenshtein": ("Relative distance", ".2f"),
    "length_error": ("Length error", ".2f"),
    "text_loss": ("Loss on general text", ".4f"),
}
MAIN_TABLE = "Metrics"
Table = tuple[list[str], dict[str, list[str]]]  # the column labels, and the cells by row title


def report_evaluation(directory: Path) -> None:
    """Print the metrics of the evaluation in `directory`, and write report.html and figures/ there."""
    summary = read_state(directory / "summary.json")
    sets = dict(summary["eval"].get("sets", {}))
    total_label = "all"
    while total_label in sets:
        total_label += "*"
    sets[total_label] = summary["eval"]
    tables, notes, charts = _build_tables(summary, sets), _list_notes(summary), dict(_build_charts(sets))
    for name, chart in charts.items():
        (directory / "figures").mkdir(exist_ok=True)
        chart.save(directory / "figures" / f"{name[:100]}.pdf", "pdf")
    first_samples = (record for record in RunDirectory(directory).read_records("samples.jsonl") if not record["sample"])
    has_intervals = "accuracy" in summary["eval"]
    write_page(
        directory / "report.html",
        "eval.html",
        title=directory.resolve().name,
        model=summary["model"],
        has_intervals=has_intervals,
        tables=tables,
        notes=notes,
        charts=charts.values(),
        samples=islice(first_samples, MAX_SAMPLE_COUNT),
    )
    show_table(*tables.pop(MAIN_TABLE))
    for title, (labels, rows) in tables.items():  # a breakdown shows only the problem count and the score
        show_table(labels[:2], {value: cells[:2] for value, cells in islice(rows.items(), MAX_BAR_COUNT)}, title)
    if has_intervals:
        print("In brackets: a 95% confidence interval.")
    print(*notes, f"Wrote {directory / 'report.html'}", sep="\n")


def _build_tables(summary: dict[str, Any], sets: dict[str, EvalResult]) -> dict[str, Table]:
    columns = sets
    if summary["eval"].get("unseen_n"):
        columns = {"held out": select_unseen_metrics([summary["eval"]])[0]}
        for label, result in sets.items():
            columns[f"{label}, with seen" if summary["overlap"].get(label, 1) else label] = result
    tables = {MAIN_TABLE: (list(columns), _format_rows(list(columns.values())))}
    for label, result in sets.items():
        for column, results in result.get("by", {}).items():
            rows = _format_rows(list(results.values()))
            transposed = dict(zip(results, map(list, zip(*rows.values(), strict=True)), strict=True))
            tables[f"By {column}, on {label}" if len(sets) > 1 else f"By {column}"] = list(rows), transposed
    return tables


def _format_rows(results: list[EvalResult]) -> dict[str, list[str]]:
    def format_cell(result: EvalResult, name: str, format_spec: str) -> str:
        if result.get(name) is None:
            return ""
        text = format(result[name], format_spec)
        if name == "accuracy":
            text += f" ({result['accuracy_low']:.1%} to {result['accuracy_high']:.1%})"
        return text

    names = [name for result in results for name in result if name not in HIDDEN_FIELDS]
    scores = [name for name in SCORE_FORMATS if name in names]
    rows = {}
    for name in dict.fromkeys(["n", *scores, *filter(get_reward_label, names), *names]):
        title, format_spec = _get_row_format(name)
        rows[title] = [format_cell(result, name, format_spec) for result in results]
    return rows


def _get_row_format(name: str) -> tuple[str, str]:
    if label := get_reward_label(name):
        return f"Reward: {label}", SCORE_FORMATS["reward"]
    is_rubric_score = name.startswith("rubric") and name.count("/") == 1
    return METRIC_FORMATS.get(name, (name, ".2f" if is_rubric_score else ".1%"))


def _build_charts(sets: dict[str, EvalResult]) -> Iterator[tuple[str, BarChart]]:
    """Yield each bar chart with its file name. The last entry of `sets` is the total."""
    if len(sets) > 1:
        yield from _build_breakdown_charts("", "set", dict(list(sets.items())[:-1]))
    for label, result in sets.items():
        for column, results in result.get("by", {}).items():
            yield from _build_breakdown_charts(label if len(sets) > 1 else "", column, results)


def _build_breakdown_charts(
    set_label: str, column: str, results: dict[str, EvalResult]
) -> Iterator[tuple[str, BarChart]]:
    largest = set(sorted(results, key=lambda value: -results[value]["n"])[:MAX_BAR_COUNT])
    shown = {f"{value} ({result['n']})": result for value, result in results.items() if value in largest}
    file_suffix = re.sub(r"\W+", "_", f"{set_label} by {column}").strip("_")
    for metric in ("accuracy", "reward", "levenshtein"):
        bars = [
            (name, result[metric], *(result.get(f"{metric}_{end}", result[metric]) for end in ("low", "high")))
            for name, result in shown.items()
            if get_finite_values([result], metric)
        ]
        if bars:
            title = METRIC_FORMATS[metric][0] + (f" on {set_label}" if set_label else "")
            yield f"{metric}_{file_suffix}", BarChart(title, column, bars, is_percent=metric == "accuracy")


def _list_notes(summary: dict[str, Any]) -> list[str]:
    notes = [
        f"{count} problems of {label} are also in the training data or the few-shot examples."
        for label, count in summary["overlap"].items()
        if count
    ]
    if "paired" in summary:
        notes.append(_format_paired_test(summary["paired"]))
    if (summary["eval"].get("cut_off") or 0) > 0.2:
        notes.append(f"{summary['eval']['cut_off']:.0%} of completions are truncated. Raise eval.max_tokens.")
    return notes


def _format_paired_test(test: dict[str, Any]) -> str:
    scope = ""
    if test.get("is_seen"):
        scope = " that are in the training data"
    elif test.get("left_out"):
        scope = " that neither trained on"
    significance = "significant" if test["p"] < 0.05 else "not significant"
    text = (
        f"Against {test['against']}, on {test['n']} shared problems{scope}: {100 * test['difference']:+.1f} points "
        f"({100 * test['low']:+.1f} to {100 * test['high']:+.1f}), better on {test['better']} and worse on "
        f"{test['worse']}. The difference is {significance} (p = {test['p']:.2g})."
    )
    if confounders := test.get("also_differ"):
        text += f" The two also differ in {', '.join(confounders)}, so the models alone may not explain the difference."
    return text
