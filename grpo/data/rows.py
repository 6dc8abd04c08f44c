"""Row parsing: converting a row from a reader to a Problem, and serializing it for the dataset digest."""

import json
import marshal
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpo.config.escapes import restore_latex
from grpo.config.schema import SourceConfig
from grpo.data.columns import ColumnLayout, ColumnResolver
from grpo.data.context import contains_text, read_context
from grpo.data.golds import check_escapes, check_gold_value, format_gold
from grpo.data.images import attach_images
from grpo.data.messages import is_conversation, map_texts, parse_conversation
from grpo.data.problems import TEXT_COLUMNS, VERL_GOLD, Problem, check_text
from grpo.data.values import (
    ArrowRow,
    InMemoryRow,
    LiteralFloat,
    NarrowFloat,
    PythonObject,
    Row,
    TableRow,
    has_null_fields,
    map_leaves,
    parse_literal_cell,
    remove_null_fields,
    strip_float_literals,
)
from rewards import GOLD_COLUMNS, parse_options

REPLY_COLUMNS = ("completion", "chosen", "rejected")
CONVERSATION_COLUMNS = ("prompt", "messages", *REPLY_COLUMNS)
_VERBATIM_COLUMNS = ("prompt", "solution", "text", *REPLY_COLUMNS)  # leading spaces affect tokenization
_PARSED_COLUMNS = {*CONVERSATION_COLUMNS, "problem"}
_MODEL_INPUT_COLUMNS = {*_PARSED_COLUMNS, "solution", "text"}
_ABSENT = object()


class RowParser:
    """Parses the rows of one source.

    A row is standardised and then repaired: conversations are parsed, and lost spaces and backslashes are restored.
    Digests and seeded samples use the unrepaired row, so that they match those that stored runs recorded.
    """

    def __init__(self, source: SourceConfig) -> None:
        self._source, self.columns = source, ColumnResolver(source.columns, source.metadata_columns or ())
        self.repairs: dict[tuple[str, str], str] = {}  # (repair type, column) -> origin of the first repaired row
        self._unrepaired_values: Row = {}  # of the current row, by column

    def parse_row(self, row: Row, origin: str, directory: Path | None) -> tuple[Problem, Row]:
        """Return the problem and its unrepaired columns. Image paths are relative to `directory`."""
        layout, self._unrepaired_values = self.columns.get_layout(row), {}
        columns = layout.standardise_row(row)
        problem = Problem(origin, columns, None, row, layout)
        if isinstance(row, TableRow):
            problem.original = row | row.verbatim
            self._restore_cells(problem, row)
        elif isinstance(row, ArrowRow):
            problem.original = dict(row)
            for name in row.json_columns:
                self.repairs.setdefault(("arrow json", name), origin)
            self._record_narrow_floats(problem, row, layout)
        elif isinstance(row, InMemoryRow):
            problem.original, problem.snapshots = dict(row), row.snapshots
        self._parse_conversations(problem, row, layout)
        attach_images(columns, directory, bool(self._source.ignore_images))
        for name in filter(_MODEL_INPUT_COLUMNS.__contains__, tuple(columns)):
            if (restored := map_texts(columns[name], restore_latex)) is not columns[name]:
                self._apply_repair(problem, "backslashes", name, restored)
        if options := columns.get("options"):
            self._apply_repair(problem, "backslashes", "options", map_leaves(options, str, restore_latex))
        if "reward_model" in columns and problem.gold_column == VERL_GOLD:
            _check_verl_gold(columns["reward_model"]["ground_truth"])
        if self._source.modulus:
            _reduce_answer(problem, self._source.modulus)
        if not is_blank_line(columns):
            check_text(problem)
        if layout.context_columns or layout.joined_columns or (options and columns.get("prompt") is not None):
            self._attach_context(problem, row, layout)
        if not self._unrepaired_values:
            return problem, columns
        return problem, {
            name: value for name, value in (columns | self._unrepaired_values).items() if value is not _ABSENT
        }

    def _apply_repair(self, problem: Problem, repair_type: str | None, name: str, value: Any) -> None:
        """Set the column `name` to `value`. `repair_type` is None if release 0.3 gave the model the same input."""
        previous = problem.columns.get(name, _ABSENT)
        if value is not previous and value != previous:
            self._unrepaired_values.setdefault(name, previous)
            problem.columns[name] = value
            if repair_type:
                self.repairs.setdefault((repair_type, problem.find_source_column(name)), problem.origin)

    def _restore_cells(self, problem: Problem, row: TableRow) -> None:
        if row.verbatim:
            for role in _VERBATIM_COLUMNS:
                source = problem.find_source_column(role)
                if problem.columns.get(role) and source in row.verbatim and row[source]:
                    self._apply_repair(problem, "spaces", role, row.verbatim[source])
        if type(nested := parse_literal_cell(row.get("reward_model"))) is dict:
            self._apply_repair(problem, None, "reward_model", nested)

    def _record_narrow_floats(self, problem: Problem, row: ArrowRow, layout: ColumnLayout) -> None:
        """Record as a repair that the reader has given float32 values their shortest decimals."""
        if names := [name for name in row.float_columns if _has_shorter_decimal(row[name])]:
            widened = layout.standardise_row(row | {name: _widen_floats(row[name]) for name in names})
            self._unrepaired_values |= {name: widened[name] for name in (*GOLD_COLUMNS, "options") if name in widened}
            for name in names:
                self.repairs.setdefault(("float32", name), problem.origin)

    def _parse_conversations(self, problem: Problem, row: Row, layout: ColumnLayout) -> None:
        columns = problem.columns
        for name in layout.conversation_columns:
            if columns.get("messages") is None and is_conversation(messages := parse_conversation(row[name], name)):
                self._apply_repair(problem, None, "messages", messages)
        for name in filter(_PARSED_COLUMNS.__contains__, tuple(columns)):
            if (value := columns[name]) is not None and (type(value) is not str or value.lstrip()[:1] == "["):
                parse_text = name not in REPLY_COLUMNS or isinstance(row, TableRow)  # a reply may itself be JSON
                value = parse_conversation(value, name, parse_text)
                self._apply_repair(problem, "conversation", name, value)
                if has_null_fields(row) and is_conversation(value):
                    self._apply_repair(problem, None, name, list(map(_remove_null_arguments, value)))

    def _attach_context(self, problem: Problem, row: Row, layout: ColumnLayout) -> None:
        column, chosen = problem.find_first_column(TEXT_COLUMNS), problem.columns.get("chosen")
        statement = problem.statement or (chosen if is_conversation(chosen) else None)
        problem_column = problem.find_source_column("problem") if column in ("problem", "question") else None
        sources = {
            role: [name for name in names if name != problem_column] for role, names in layout.context_columns.items()
        }
        context = read_context(row, sources, statement, is_verbatim=problem_column is None)
        if problem_column:  # only text can be concatenated with a problem
            for name in layout.joined_columns:
                if _is_structured(row[name]) and name not in context.added_columns:
                    context.omitted_columns.append(name)
        if column == "prompt" and (texts := list(parse_options(problem.columns.get("options")).values())):
            included_count = sum(contains_text(statement, text, 20) for text in texts)
            if 2 * included_count < len(texts):
                context.omitted_columns += layout.option_columns.values() or [problem.find_source_column("options")]
        problem.context = context if context.added_columns or context.omitted_columns else None


def _is_structured(value: Any) -> bool:
    """Return whether `value` is neither text nor empty. pandas represents missing text as NaN."""
    return not isinstance(value, str) and value not in (None, [], {}) and value == value


def is_blank_line(columns: Row) -> bool:
    """Return whether the row is a blank line of a text corpus."""
    return len(columns) == 1 and not str(columns.get("text", "x") or "").strip()


def serialise_row(row: Row) -> bytes:
    """Serialize `row` for a digest. Version 2 of marshal's format depends only on the content."""
    try:
        return marshal.dumps(row, 2)
    except ValueError:
        row = map_leaves(strip_float_literals(row), PythonObject, repr)
    with suppress(ValueError):
        return marshal.dumps(row, 2)
    return marshal.dumps(json.loads(json.dumps(row, default=str)), 2)  # for a value such as a date


def _widen_floats(value: Any) -> Any:
    """Give each NarrowFloat the literal of its float64 value."""
    return map_leaves(value, NarrowFloat, lambda number: LiteralFloat(str(float(number))))


def _has_shorter_decimal(value: Any) -> bool:
    return repr(map_leaves(value, NarrowFloat, format_gold)) != repr(map_leaves(value, NarrowFloat, repr))


def _remove_null_arguments(message: Row) -> Row:
    """Remove the null arguments that Arrow adds to each tool call for the arguments of the other calls."""
    return message | {"tool_calls": remove_null_fields(message["tool_calls"])} if "tool_calls" in message else message


def _check_verl_gold(gold: Any) -> None:
    if type(gold) is str:
        check_escapes(gold, VERL_GOLD)
    elif isinstance(gold, float):
        check_gold_value(gold, VERL_GOLD, has_semicolons=False)


def _reduce_answer(problem: Problem, modulus: int) -> None:
    """Reduce an integer answer modulo `modulus`, also in the original row that reward functions receive."""
    if re.fullmatch(r"\s*-?\d{1,4000}\s*", str(problem.columns.get("answer"))):
        problem.columns["answer"] = text = str(int(problem.columns["answer"]) % modulus)
        if problem.original and (source := problem.find_source_column("answer")) in problem.original:
            problem.original = problem.original | {source: int(text) if type(problem.original[source]) is int else text}
            if problem.snapshots:
                problem.snapshots.pop(source, None)
