"""The solution, topics and other annotations of a problem, read from the columns that public datasets use."""

import re
from dataclasses import dataclass
from typing import Any

from grpo.data.images import IMAGE_MARKER, parse_image_list
from grpo.data.named_datasets import CALCULATOR_ANNOTATION
from grpo.data.problems import Problem, check_gold, check_statement
from grpo.data.readers import normalize_column_name
from grpo.errors import InputError
from grpo.systems.problem_writer.parts import ProblemParts
from grpo.systems.problem_writer.templates import (
    ProblemSpecification,
    detect_language,
    get_question_type,
    join_items,
    render_template,
)
from rewards import split_gold
from rollouts.images import encode_data_url

TOPIC_COLUMNS = ("knowledge_points", "knowledge_point_routes", "subject", "topic")
SOLUTION_COLUMNS = ("solution_idea", "solution", "answer_analysis", "completion")
_PLACEHOLDER_SOLUTION = re.compile(r"[\W_]*(n\W?a|none|null|nan|略|暂?无)?[\W_]*", re.I)


@dataclass(frozen=True)
class AnnotatedProblem:
    """A problem with the annotations that derived rows are built from."""

    problem: Problem
    language: str
    stem: str  # includes the options and image markers
    solution: str  # "" if the problem has none
    answer: str
    topic_paths: list[list[str]]  # each from a broad topic to a knowledge point
    specification: ProblemSpecification

    @property
    def solution_text(self) -> str:
        """The target completion of a solving request."""
        return render_template(self.language, "solved", solution=self.solution, answer=self.answer)

    @property
    def four_part_text(self) -> str:
        """The target completion of a writing request. It has no image markers, as the images are in the request."""
        language = self.language
        points = join_items(language, self.specification.knowledge_points) or render_template(language, "anything")
        idea = _read_first_value(self.problem, "design_idea") or render_template(language, "design", points=points)
        stem = self.stem.replace(IMAGE_MARKER, "").strip()
        return ProblemParts(idea, stem, self.solution, self.answer).format_text(language)

    @property
    def writing_request(self) -> str:
        """The prompt that requests a problem with this problem's specification and images."""
        return self.specification.format_request(self.language, IMAGE_MARKER * len(self.problem.images))

    @property
    def image_columns(self) -> dict[str, Any]:
        """The `images` column as data URLs, or no column if the problem has no image."""
        return {"images": list(map(encode_data_url, self.problem.images))} if self.problem.images else {}


def validate_problem(problem: Problem) -> None:
    """Raise `InputError` unless `problem` has a text statement and a gold answer."""
    check_statement(problem)
    if problem.columns.get("prompt") is not None or not isinstance(problem.statement, str):
        raise InputError(
            f"{problem.origin}: derive requires text in a `problem` or `question` column, not a formatted `prompt`."
        )
    check_gold(problem, "derive")


def format_stem(problem: Problem) -> str:
    """Return the problem's statement followed by its options, if any."""
    return "\n".join(filter(None, [problem.statement.strip(), problem.options]))


def annotate_problem(problem: Problem) -> AnnotatedProblem:
    """Read the annotations of `problem` from its columns."""
    stem = format_stem(problem)
    language = detect_language(stem)
    topic_paths = [
        [topic.strip() for topic in path.split("->") if topic.strip()] for path in _read_values(problem, *TOPIC_COLUMNS)
    ]
    default_type = get_question_type(language, has_options=bool(problem.columns.get("options")))
    specification = ProblemSpecification(
        knowledge_points=tuple(dict.fromkeys(path[-1] for path in topic_paths if path)),
        theme=_read_first_value(problem, "theme"),
        question_type=_read_first_value(problem, "question_type") or default_type,
        difficulty=_read_first_value(problem, "difficulty", "level"),
    )
    answer = ", ".join(split_gold(problem.gold))
    return AnnotatedProblem(problem, language, stem, _read_solution(problem), answer, topic_paths, specification)


def _read_solution(problem: Problem) -> str:
    """Return the worked solution, or "" if it is missing or a placeholder.

    GSM8K stores it in `answer`, with calculator annotations and a `####` line, which are removed.
    """
    gsm8k_solutions = (text for text in _read_values(problem, "answer") if "####" in text)
    text = _read_first_value(problem, *SOLUTION_COLUMNS) or next(gsm8k_solutions, "")
    text = re.sub(r"\s*####[^\n]*\Z", "", CALCULATOR_ANNOTATION.sub("", text))
    return "" if _PLACEHOLDER_SOLUTION.fullmatch(text) else text


def _read_values(problem: Problem, *columns: str) -> list[str]:
    """Return the non-empty strings in the first of `columns` that the problem has."""
    row = {normalize_column_name(name): value for name, value in problem.columns.items() if value is not None}
    value = next((row[column] for column in columns if column in row), None)
    return [text for item in parse_image_list(value) if not isinstance(item, dict) and (text := str(item).strip())]


def _read_first_value(problem: Problem, *columns: str) -> str | None:
    return next(iter(_read_values(problem, *columns)), None)
