"""Row builders for each `derive` task, from problems and from the completions that a model sampled for them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from grpo.data.generators.arithmetic import ArithmeticGenerator
from grpo.data.images import IMAGE_MARKER_PATTERN
from grpo.data.problems import Problem
from grpo.evaluation.grading import Record
from grpo.systems.problem_writer.annotated_problem import AnnotatedProblem, annotate_problem
from grpo.systems.problem_writer.templates import format_analogy_request, join_items, render_template

Row = dict[str, Any]
EQUALITIES_PER_ROW, MAX_EQUALITIES = 8, 40_000


def build_book_rows(problems: Sequence[Problem]) -> Iterator[Row]:
    """Yield each problem that has a solution and no image as a textbook example."""
    for item in map(annotate_problem, problems):
        if item.solution and not item.problem.images:
            yield {"text": render_template(item.language, "book", problem=item.stem, solved=item.solution_text)}


def build_knowledge_rows(problems: Sequence[Problem]) -> Iterator[Row]:
    """Yield a text for each distinct topic path, and one for each problem with its knowledge points."""
    seen_paths = set()
    for item in map(annotate_problem, problems):
        for path in map(tuple, item.topic_paths):
            sentences = [
                render_template(item.language, "within", narrow=child, broad=parent)
                for parent, child in pairwise(path)
                if parent != child
            ]
            if sentences and path not in seen_paths:
                seen_paths.add(path)
                yield {"text": " ".join(sentences)}
        if item.specification.knowledge_points and not item.problem.images:
            points = join_items(item.language, item.specification.knowledge_points)
            yield {"text": render_template(item.language, "tests", points=points, problem=item.stem)}


def build_arithmetic_rows(problems: Sequence[Problem]) -> Iterator[Row]:
    """Yield one row of true equalities per four problems, from the arithmetic generator's train split."""
    size = min(MAX_EQUALITIES, EQUALITIES_PER_ROW * math.ceil(len(problems) / 4))
    rows = ArithmeticGenerator(size=size, operators="+-*", digits=2 if size < 4000 else 3).generate_rows("train")
    equalities = [f"{row['problem'].removeprefix('What is ').removesuffix('?')} = {row['answer']}" for row in rows]
    for start in range(0, size, EQUALITIES_PER_ROW):
        yield {"text": "\n".join(equalities[start : start + EQUALITIES_PER_ROW])}


def build_solving_rows(problems: Sequence[Problem]) -> Iterator[Row]:
    """Yield an SFT row that solves each problem."""
    for item in map(annotate_problem, problems):
        yield build_solving_request(item) | {"completion": item.solution_text}


def build_controlled_rows(problems: Sequence[Problem]) -> Iterator[Row]:
    """Yield an SFT row that writes each problem from its specification, if the problem has a solution."""
    for item in map(annotate_problem, problems):
        if item.solution:
            yield build_writing_request(item) | {"completion": item.four_part_text}


def build_analogy_rows(problems: Sequence[Problem]) -> Iterator[Row]:
    """Yield SFT rows that write a problem from the previous one with the same knowledge points and question type."""
    previous_stems: dict[tuple[Any, ...], str] = {}
    for item in map(annotate_problem, problems):
        if item.specification.knowledge_points and not item.problem.images:
            key = item.language, item.specification.knowledge_points, item.specification.question_type
            example = previous_stems.get(key)
            if item.solution and example and example != item.stem:
                yield build_analogy_request(item.language, example) | {"completion": item.four_part_text}
            previous_stems[key] = item.stem


# By task name: the tasks that need no sampling.
ROW_BUILDERS: dict[str, Callable[[Sequence[Problem]], Iterator[Row]]] = {
    "book": build_book_rows,
    "knowledge": build_knowledge_rows,
    "arithmetic": build_arithmetic_rows,
    "solve": build_solving_rows,
    "controlled": build_controlled_rows,
    "analogy": build_analogy_rows,
}


def build_correction_rows(groups: Iterable[tuple[Problem, list[Record]]]) -> Iterator[Row]:
    """Yield an SFT row that corrects the first finished, wrong completion of each problem that has one."""
    for problem, records in groups:
        record = next((record for record in records if record["status"] == "wrong" and record["finished"]), None)
        if record is None:
            continue
        item = annotate_problem(problem)
        request = render_template(item.language, "correct", problem=item.stem, attempt=_get_completion_text(record))
        completion = render_template(item.language, "corrected", wrong=record["answer"], solved=item.solution_text)
        yield build_chat_prompt(request) | {"completion": completion} | item.image_columns


def build_preference_pair(request: Row, records: list[Record]) -> Iterator[Row]:
    """Yield a DPO row of the best and worst completion, if the best is valid and ranks strictly above the worst."""
    usable = (
        record for record in records if _get_completion_text(record) and None not in record.get("rubric", {}).values()
    )
    if not (ranked := sorted(usable, key=_get_ranking_key)):
        return
    worst, best = ranked[0], ranked[-1]
    if _is_valid_completion(best) and _get_ranking_key(worst) < _get_ranking_key(best):
        columns = {name: value for name, value in request.items() if name not in ("task", "answer")}
        yield columns | {"chosen": _get_completion_text(best), "rejected": _get_completion_text(worst)}


def build_solving_request(item: AnnotatedProblem) -> Row:
    """Return a row with a `problem` column, so that `data.template` formats it like the held-out problems."""
    row = {"problem": item.problem.statement}
    if options := item.problem.columns.get("options"):
        row["options"] = options
    return row | item.image_columns


def build_writing_request(item: AnnotatedProblem) -> Row:
    """Return a row that requests a problem with the specification of `item`."""
    return build_chat_prompt(item.writing_request) | {"task": "controlled"} | item.image_columns


def build_analogy_request(language: str, example: str) -> Row:
    """Return a row that requests a problem similar to `example`."""
    return build_chat_prompt(format_analogy_request(language, example)) | {"task": "analogy"}


def build_chat_prompt(request: str) -> Row:
    """Return a row whose prompt is one user message."""
    return {"prompt": [{"role": "user", "content": request}]}


def format_prompt(row: Row, chat: bool | None) -> Row:
    """Return `row` with its chat prompt converted to a string if `chat` (the value of `data.chat`) is False."""
    if chat is False and type(row.get("prompt")) is list:
        return row | {"prompt": row["prompt"][0]["content"]}
    return row


def _is_valid_completion(record: Record) -> bool:
    """Return whether the completion is finished, and is a correct solution or a complete written problem."""
    return bool(record["finished"] and record.get("correct", record.get("complete")))


def _get_ranking_key(record: Record) -> tuple[bool, float]:
    """Rank by validity, and then by the judge's mean rubric score."""
    return _is_valid_completion(record), fmean(record["rubric"].values()) if record.get("rubric") else 0


def _get_completion_text(record: Record) -> str:
    return IMAGE_MARKER_PATTERN.sub("", record["completion"]).strip()
