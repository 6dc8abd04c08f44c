"""Column roles: mapping a source's column names to the standard ones. The original columns are kept too."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from grpo.config.schema import COLUMN_ROLES
from grpo.data.context import CONTEXT_NAMES
from grpo.data.golds import check_escapes, check_gold_value, format_gold
from grpo.data.values import (
    InvalidRowError,
    LiteralFloat,
    Row,
    TableRow,
    map_leaves,
    normalize_column_name,
    parse_json_cell,
)
from rewards import GOLD_COLUMNS

# For each role, the column names that imply it, in order of precedence.
ROLE_ALIASES = {role: [role] for role in COLUMN_ROLES if role not in (*CONTEXT_NAMES, "problem_group")} | {
    "problem": ["problem", "question", "question_text", "query", "instruction", "input"],
    "answer": [
        "answer",
        "ground_truth",
        "gold",
        "final_answer",
        "correct_answer",
        "expected_answer",
        "answer_value",
        "answerkey",
        "target",
    ],
    "completion": ["completion", "response", "output"],
    "options": ["options", "choices", "answer_option_list"],
    "images": ["images", "decoded_image", "image", "image_path", "image_file"],
}
CONVERSATION_NAMES = ("conversations", "conversation")  # aliases of `messages`, if the value is a conversation
KNOWN_COLUMNS = {name for names in ROLE_ALIASES.values() for name in names} | {*CONVERSATION_NAMES, "reward_model"}
IMAGE_COLUMN = re.compile(rf"{'|'.join(ROLE_ALIASES['images'])}|image_?(\d{{1,3}})")
PREAMBLE_COLUMNS = ("background", "context", "body")  # prepended to a `question` column
_OPTION_COLUMN = re.compile("(?:option|choice)?_?([a-j])")


class ColumnResolver:
    """Creates and caches a ColumnLayout for each set of column names in a source."""

    def __init__(self, mapping: Mapping[Any, str], metadata: Collection[str] = ()) -> None:
        self._mapping, self._metadata = mapping, set(map(normalize_column_name, metadata))
        self._layouts: dict[tuple[str, ...], ColumnLayout] = {}

    @property
    def known_names(self) -> set[str]:
        """The normalized column names that have a role."""
        return KNOWN_COLUMNS | set(map(normalize_column_name, self._mapping.values()))

    def get_layout(self, row: Row) -> "ColumnLayout":
        """Return the layout for the column names of `row`."""
        if (names := tuple(row)) not in self._layouts:
            self._layouts[names] = ColumnLayout(names, self._mapping, self._metadata)
        return self._layouts[names]

    def standardise_row(self, row: Row) -> Row:
        """Return a copy of `row` with the standard column names added."""
        return self.get_layout(row).standardise_row(row)


class ColumnLayout:
    """The assignment of columns to roles, shared by all rows that have the columns `names`.

    `mapping` is the source's `columns`, and `metadata` has the normalized names of its `metadata_columns`.
    """

    def __init__(self, names: tuple[str, ...], mapping: Mapping[str, str], metadata: Collection[str] = ()) -> None:
        by_key = {normalize_column_name(name): name for name in reversed(names)}
        for role, name in mapping.items():
            if normalize_column_name(name) not in by_key:
                raise InvalidRowError(f"`columns` maps {role} to {name}, but the row's columns are: {', '.join(names)}")
        self.mapped_columns = {role: by_key[normalize_column_name(name)] for role, name in mapping.items()}
        mapped = set(self.mapped_columns.values())
        self.metadata_columns = [
            name for name in names if normalize_column_name(name) in metadata and name not in mapped
        ]
        by_key = {key: name for key, name in by_key.items() if name not in self.metadata_columns}

        def find_columns(role: str, aliases: Collection[str]) -> list[str]:
            if role in self.mapped_columns:
                return [self.mapped_columns[role]]
            return [by_key[alias] for alias in aliases if alias in by_key and by_key[alias] not in mapped]

        def assign_roles(aliases: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
            return {role: columns for role in aliases if (columns := find_columns(role, aliases[role]))}

        self.role_columns = assign_roles(ROLE_ALIASES)
        self.context_columns = assign_roles(CONTEXT_NAMES)
        self.conversation_columns = (
            [] if "messages" in self.role_columns else find_columns("messages", CONVERSATION_NAMES)
        )
        self.group_column = next(iter(find_columns("problem_group", ["problem_group"])), None)
        self._renamed_roles = {role: columns for role, columns in self.role_columns.items() if columns != [role]}
        self._gold_columns = [name for name in GOLD_COLUMNS if name in names or name in self._renamed_roles]
        self._has_options = bool({"options", "answer_index"} & {*names, *self.role_columns})

        # Columns that are named like a role but must not have it.
        roles = (*ROLE_ALIASES, *GOLD_COLUMNS, "question", "reward_model")
        self._hidden_columns = [
            name for name in self.metadata_columns if name in roles and name not in self.role_columns
        ]
        if "problem" in mapping and "prompt" not in mapping and "prompt" in names:
            self._hidden_columns.append("prompt")

        # Columns that are concatenated with the problem.
        problem_key = "" if "problem" in mapping else normalize_column_name(self.role_columns.get("problem", [""])[0])
        self._prefix_columns = [
            by_key[key] for key in PREAMBLE_COLUMNS if key in by_key and problem_key.startswith("question")
        ]
        suffix_key = {"question_text": "equation", "instruction": "input"}.get(problem_key, "")
        self._suffix_columns = [by_key[suffix_key]] if suffix_key in by_key else []
        self.joined_columns = [*self._prefix_columns, *self._suffix_columns]

        # One column per option. Short names such as `a` and `b` may instead be the operands of a problem.
        by_letter = {match[1]: name for key, name in by_key.items() if (match := _OPTION_COLUMN.fullmatch(key))}
        letters = "".join(sorted(by_letter))
        is_lettered = len(letters) > 1 and "abcdefghij".startswith(letters) and "options" not in self.role_columns
        self.option_columns = {letter.upper(): by_letter[letter] for letter in letters} if is_lettered else {}
        self._may_be_operands = len(letters) < 3 or all(
            len(name) == 1 and name.islower() for name in by_letter.values()
        )

        # One column per image.
        by_number = {
            int(match[1]): name for key, name in by_key.items() if (match := IMAGE_COLUMN.fullmatch(key)) and match[1]
        }
        self._image_columns = [] if "images" in mapping else [by_number[number] for number in sorted(by_number)]

    def find_source_column(self, role: str, row: Row) -> str | None:
        """Return the first non-null column of the original `row` that has `role`."""
        return next((name for name in self.role_columns.get(role, ()) if row[name] is not None), None)

    def standardise_row(self, original: Row) -> Row:
        """Return a copy of `original` with a column for each role, and with golds validated and formatted as text."""
        row = dict(original)
        for role, names in self._renamed_roles.items():
            row[role] = next((original[name] for name in names if original[name] is not None), None)
        for name in self._hidden_columns:
            row[name] = None
        if self._image_columns and not isinstance(row.get("images"), list):
            row["images"] = [row.get("images"), *(row[name] for name in self._image_columns)]
        if self.joined_columns and isinstance(row["problem"], str):
            parts = (
                row[name]
                for name in [*self._prefix_columns, "problem", *self._suffix_columns]
                if name.lower() != "equation" or "MASK" in str(row[name])
            )
            row["problem"] = "\n\n".join(part.strip() for part in parts if isinstance(part, str) and part.strip())
        letter = str(row.get("answer")).strip(" ().").upper() if self.option_columns else ""
        if self.option_columns and (letter in self.option_columns or not self._may_be_operands):
            row["options"] = {key: row[name] for key, name in self.option_columns.items() if row[name] is not None}
            if letter in self.option_columns:
                row["answer"] = letter
        if type(problem := row.get("problem")) is str:
            check_escapes(problem, "problem")
        if type(row.get("solution")) is list and row.get("answer") is not None:
            row["solution"] = next(iter(row["solution"]), None)  # the first of several solutions
        for name in self._gold_columns:
            check_gold_value(row[name], name, isinstance(original, TableRow) and original.delimiter == ";")
            row[name] = format_gold(row[name])
        if self._has_options or (self.option_columns and "options" in row):
            _standardise_options(row, "answer" in self.mapped_columns)
        return row


def _standardise_options(row: Row, answer_is_value: bool) -> None:
    """Convert `options` to a list or a dict by letter, and `answer_index` to a letter, in place."""
    options = None if row.get("options") == "null" else parse_json_cell(row.get("options"))
    if isinstance(options, list) and options and isinstance(options[0], list):  # TAL-SCQ5K
        with suppress(TypeError, KeyError):
            options = {option["aoVal"]: option["content"].strip() for part in options for option in part}
    elif isinstance(options, dict) and options.keys() == {"label", "text"}:
        options = dict(zip(options["label"], options["text"], strict=False))
    items = options.values() if isinstance(options, dict) else options if isinstance(options, list) else [[]]
    if options is not None and any(isinstance(item, list | dict) for item in items):
        raise InvalidRowError(
            f"`options` should be a JSON list of strings, or an object of strings by letter, but is {options!r:.60}"
        )
    options = map_leaves(options, LiteralFloat, lambda number: float(number.text))  # a float32's shortest decimal
    row["options"] = options or None
    indices = [str(index) for index in range(len(options or ()))]
    labels = set(options) if isinstance(options, dict) else set()
    if (index := row.get("answer_index")) is not None:
        if str(index) not in indices[: len(ascii_uppercase)]:
            raise InvalidRowError(f"`answer_index` is {index}, but there are {len(indices)} options, counted from 0")
        row["answer"] = ascii_uppercase[int(index)]
    elif options and not answer_is_value and str(row.get("answer")) in {*indices, str(len(indices))} - labels:
        raise InvalidRowError(
            f"the answer {row['answer']} may be an option's index or its value. If it is a zero-based index, "
            "set `columns: {answer_index: COLUMN}`, and if it is the value, `columns: {answer: COLUMN}`"
        )
