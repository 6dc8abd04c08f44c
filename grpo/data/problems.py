"""The Problem type, which is one standardised row, and validation of its statement and gold answer."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from grpo.data.column_types import ColumnTypes
from grpo.data.columns import ColumnLayout
from grpo.data.context import PromptContext
from grpo.data.golds import format_gold, is_placeholder_gold
from grpo.data.messages import Messages as Messages
from grpo.data.messages import is_conversation
from grpo.data.values import Row
from grpo.errors import InputError
from rewards import GOLD_COLUMNS, get_gold_error, parse_options

TEXT_COLUMNS = ("prompt", "problem", "question")
VERL_GOLD = "reward_model.ground_truth"
MAX_ANSWER_WORDS = 20  # of a `solution` without a marked answer that is still accepted as the gold
_WORD = re.compile(r"(?<![\\\w])[^\W\d]{2,}")


@dataclass(slots=True)
class Problem:
    """One row of a dataset, with its columns mapped to roles."""

    origin: str  # for error messages, such as "train.jsonl line 3"
    columns: dict[str, Any]  # the original columns and one for each role, with golds as text
    context: PromptContext | None = None
    original: Row | None = None  # the row as it was read, if it comes from a source
    layout: ColumnLayout | None = None  # of `original`
    types: ColumnTypes | None = None  # of the columns of `original`
    snapshots: dict[str, bytes] | None = None  # as in InMemoryRow; None unless the source is in memory

    @property
    def statement(self) -> Any:
        """The question as text or messages, without a conversation's final reply. None for a pretraining row."""
        if column := self.find_first_column(TEXT_COLUMNS):
            text = self.columns[column]
            return "\n\n".join([*self.context.passages, text]) if self.context and self.context.passages else text
        messages = self.columns.get("messages")
        return messages and (messages[:-1] if messages[-1]["role"] == "assistant" else messages)

    @property
    def images(self) -> list[bytes]:
        """The encoded image files, in the order of their markers."""
        return self.columns.get("images") or []

    @property
    def options(self) -> str:
        """The multiple-choice options as they appear in the prompt, one per line."""
        return "\n".join(f"{letter}. {text}" for letter, text in parse_options(self.columns.get("options")).items())

    def find_first_column(self, names: Iterable[str]) -> str | None:
        """Return the first of `names` whose value is not None."""
        for name in names:
            if self.columns.get(name) is not None:
                return name
        return None

    @property
    def gold_column(self) -> str | None:
        """VERL_GOLD or one of GOLD_COLUMNS. VERL_GOLD has precedence, unless the source's `columns` maps the answer."""
        nested = self.columns.get("reward_model")
        if type(nested) is dict and nested.get("ground_truth") is not None:
            mapped = self.layout.mapped_columns if self.layout else {}
            if not mapped.keys() & {"answer", "answer_index"}:
                return VERL_GOLD
        return self.find_first_column(GOLD_COLUMNS)

    @property
    def gold(self) -> Any:
        """The gold answer for the checker. A number is the text of its literal in the source."""
        if (column := self.gold_column) == VERL_GOLD:
            return format_gold(self.columns["reward_model"]["ground_truth"])
        return self.columns[column] if column else None

    def find_source_column(self, role: str) -> str:
        """Return the original name of the column that has `role`."""
        if not (self.layout and self.original):
            return role
        if role == "messages" and self.layout.conversation_columns and self.columns.get(role):
            return next(name for name in self.layout.conversation_columns if self.original[name])
        return self.layout.find_source_column(role, self.original) or role


def check_statement(problem: Problem) -> None:
    """Raise InputError if the row has no prompt."""
    if not problem.statement:
        raise InputError(f"{problem.origin} has no prompt, problem or question. {describe_available_columns(problem)}")


def describe_available_columns(problem: Problem) -> str:
    """Return a hint for error messages that lists the row's non-null columns."""
    names = ", ".join(name for name, value in problem.columns.items() if value is not None) or "none"
    return f"Its columns are: {names}. Set the source's `columns` to map them to roles."


def describe_missing_gold(problem: Problem) -> str | None:
    """Return an error message if the gold is missing, or None if there is one, even one that is unreadable."""
    error, is_missing = _find_gold_error(problem)
    return error if is_missing else None


def check_gold(problem: Problem, consumer: str) -> None:
    """Raise InputError unless the checker can use the gold. `consumer` names what requires it."""
    error, is_missing = _find_gold_error(problem)
    if error:
        hint = " To drop such rows, set data.drop_unanswered=true." if is_missing else ""
        columns = describe_available_columns(problem)
        raise InputError(f"{problem.origin}: {error}, and {consumer} needs a usable gold.{hint} {columns}")


def _find_gold_error(problem: Problem) -> tuple[str | None, bool]:
    """Return an error message or None, and whether the error is that the gold is missing."""
    gold = problem.gold
    if is_placeholder_gold(gold) and gold not in parse_options(problem.columns.get("options")).values():
        return f"the answer {gold!r} is a placeholder (if it is the real answer, write it in \\text{{}})", True
    is_unmarked = type(gold) is str and not ("####" in gold or "boxed" in gold or "fbox" in gold)
    if is_unmarked and problem.gold_column == "solution" and len(_WORD.findall(gold)) > MAX_ANSWER_WORDS:
        return "there is no answer, because `solution` does not mark one with \\boxed{} or ####", True
    error = get_gold_error(gold)
    return error, bool(error and (gold is None or error.endswith("is empty")))


def check_text(problem: Problem) -> None:
    """Validate the types of the prompt and `messages` columns."""
    if column := problem.find_first_column(TEXT_COLUMNS):
        check_content(problem, column, allow_messages=column == "prompt")
    if problem.columns.get("messages") is not None:
        check_content(problem, "messages", allow_text=False)


def check_content(problem: Problem, column: str, allow_messages: bool = True, allow_text: bool = True) -> None:
    """Raise InputError unless `column` is non-blank text or a list of messages, as the flags allow."""
    value = problem.columns[column]
    if allow_messages and (isinstance(value, list) or not allow_text):
        if not (value and isinstance(value, list) and all(map(_is_message, value))):
            raise InputError(f"{problem.origin}: each message of `{column}` needs a `role` and a text `content`.")
    elif not isinstance(value, str) or not value.strip():
        message = f"{problem.origin}: `{column}` should be text, but is {value!r:.60}."
        if is_conversation(value):
            role = "prompt" if column in TEXT_COLUMNS else "completion"
            message += f" For messages, set `columns: {{{role}: {problem.find_source_column(column)}}}`."
        raise InputError(message)


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
