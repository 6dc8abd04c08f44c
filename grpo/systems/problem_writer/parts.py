"""The four-part format of a written problem (design idea, stem, solution idea, answer), and its `complete` metric."""

import re
from typing import NamedTuple

from grpo.data.problems import Problem
from rewards import get_gold_error, get_problem_text, strip_thinking

WRITING_TASKS = ("controlled", "analogy")
HEADINGS = {"en": ("Design idea", "Stem", "Solution idea", "Answer"), "zh": ("设计思路", "题干", "解题思路", "答案")}
_HEADING_INDICES = {heading.lower(): index for headings in HEADINGS.values() for index, heading in enumerate(headings)}
_HEADING = re.compile(rf"^[ \t#*]{{0,9}}({'|'.join(_HEADING_INDICES)})[ *]{{0,4}}[:：](?:\*\*)?", re.I | re.M)
_WRITING_REQUEST = re.compile(
    r"\b(?:write|compose|create|generate|devise|invent|make up|pose) (?:me )?"
    r"(?:one\b|(?:an?|another|some|two|three|\d+)(?: [\w-]+){0,5} (?:problem|question|exercise)s?\b)"
    r"|(?:编写|设计|生成|出)[一几两]道",
    re.I,
)


class ProblemParts(NamedTuple):
    """A written problem, with one field for each heading."""

    design_idea: str
    stem: str
    solution_idea: str
    answer: str

    def format_text(self, language: str) -> str:
        """Return the parts, each after its heading in `language`."""
        colon = "：" if language == "zh" else ": "
        return "\n".join(heading + colon + part for heading, part in zip(HEADINGS[language], self, strict=True))


def parse_problem_parts(completion: str, finished: bool) -> ProblemParts | None:
    """Parse a completion. Return None unless it is finished, has each part once in order, and has a valid gold."""
    _, *segments = _HEADING.split(strip_thinking(completion))
    headings, texts = segments[::2], segments[1::2]
    if not finished or [_HEADING_INDICES.get(heading.lower()) for heading in headings] != [0, 1, 2, 3]:
        return None
    parts = ProblemParts(*(text.strip() for text in texts))
    return parts if all(parts) and not get_gold_error(parts.answer) else None


def is_writing_request(problem: Problem) -> bool:
    """Return whether `problem` is evaluated by the `complete` metric instead of accuracy.

    A dataset may use these `task` values for unrelated categories, so the text must also request a problem: it contains
    the four headings, as every derived request does, or it asks for a new problem and the row has no gold.
    """
    if problem.columns.get("task") not in WRITING_TASKS:
        return False
    text = get_problem_text(problem.statement or "")
    has_headings = any(all(heading in text for heading in headings) for headings in HEADINGS.values())
    return has_headings or (problem.gold is None and bool(_WRITING_REQUEST.search(text)))


class ProblemWritingTask:
    """The `OpenEndedTask` that supplies the `complete` metric of written problems."""

    def matches_problem(self, problem: Problem) -> bool:
        """Return whether `problem` is a request to write a problem."""
        return is_writing_request(problem)

    def is_complete(self, completion: str, finished: bool) -> bool:
        """Return whether `completion` has all four parts."""
        return parse_problem_parts(completion, finished) is not None


TASK = ProblemWritingTask()
