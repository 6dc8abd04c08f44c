"""Prompt context: the passages, system message, earlier turns and tools that a row adds to its statement."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpo.config.escapes import restore_latex
from grpo.config.schema import check_template_kwargs
from grpo.data.messages import Messages, is_conversation, map_texts, parse_conversation, parse_list_cell
from grpo.data.values import (
    InvalidRowError,
    Row,
    has_null_fields,
    parse_json_cell,
    remove_null_fields,
    strip_float_literals,
)

# A column with one of these names may contain a title or a file name, so only a longer text is a passage.
_AMBIGUOUS_PASSAGE_NAMES = ("article", "document", "documents", "paragraph", "paragraphs", "story", "scenario", "table")
CONTEXT_NAMES = {
    "context": (
        "instruction",
        "background",
        "context",
        "contexts",
        "body",
        "passage",
        "passages",
        *_AMBIGUOUS_PASSAGE_NAMES,
    ),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history", "chat_history", "conversation_history", "dialogue_history"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}


@dataclass(slots=True)
class PromptContext:
    """The parts of a row's prompt other than its statement."""

    passages: list[str] = field(default_factory=list)  # prepended to a `problem`
    messages: Messages = field(default_factory=list)  # prepended to the prompt
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # chat template variables, including `tools`
    added_columns: list[str] = field(default_factory=list)  # the columns that the three fields above come from
    omitted_columns: list[str] = field(default_factory=list)  # part of the problem, but not included in the prompt


def contains_text(content: Any, text: str, length: int | None = None) -> bool:
    """Return whether a string or conversation contains the first `length` characters of `text`, ignoring whitespace."""
    texts = [str(message.get("content")) for message in content] if type(content) is list else [str(content or "")]
    prefix = "".join(text.split())[:length]
    return any(prefix in "".join(candidate.split()) for candidate in texts)


def read_context(row: Row, columns: Mapping[str, Sequence[str]], statement: Any, is_verbatim: bool) -> PromptContext:
    """Collect the context of `row`. `columns` has the row's column names for each role in CONTEXT_NAMES.

    With `is_verbatim`, `statement` is a complete prompt, to which no passage can be added.
    """
    context = PromptContext()
    for role, names in columns.items():
        for name in names:
            value = row[name]
            if value in (None, [], {}) or (type(value) is str and value.strip() in ("", "[]", "{}")):
                continue
            if role in ("tools", "chat_template_kwargs"):
                value = parse_json_cell(value)
                value = remove_null_fields(value) if has_null_fields(row) else value
                _add_template_kwargs(context, name, strip_float_literals(value), role)
            elif role == "system":
                _add_system_message(context, name, value, statement)
            elif role == "history" and (turns := _read_history(value, name)):
                if not all(contains_text(statement, turn["content"]) for turn in turns):
                    context.messages += map_texts(turns, restore_latex)
                    context.added_columns.append(name)
            elif statement:
                _add_passage(context, name, value, statement, is_verbatim)
    return context


def _add_template_kwargs(context: PromptContext, name: str, value: Any, role: str) -> None:
    if role == "tools":
        schemas = [value] if type(value) is dict else value
        if type(schemas) is not list or not all(
            type(schema) is dict and schema.keys() & {"name", "function"} for schema in schemas
        ):
            return  # not tool schemas: for example, a list of names that a reward reads
        value = {"tools": schemas}
    elif type(value) is not dict:
        raise InvalidRowError(f"`{name}` should be a JSON object, but is {value!r:.60}")
    try:
        context.template_kwargs |= check_template_kwargs(value)
    except ValueError as error:
        raise InvalidRowError(f"`{name}` {error}") from None
    context.added_columns.append(name)


def _add_system_message(context: PromptContext, name: str, value: Any, statement: Any) -> None:
    if type(value) is not str:
        if isinstance(value, list | dict):
            context.omitted_columns.append(name)
    elif not contains_text(statement, value := restore_latex(value)):
        if context.messages or (type(statement) is list and statement[0].get("role") == "system"):
            context.omitted_columns.append(name)
        else:
            context.messages.append({"role": "system", "content": value})
            context.added_columns.append(name)


def _read_history(value: Any, name: str) -> Messages | None:
    """Parse messages or (question, reply) pairs. Return None for any other value."""
    if type(value) is str and re.match(r"\s*\[\s*[\[({]", value):
        value = parse_list_cell(value, name)
    if type(value) is list and all(type(pair) is list and list(map(type, pair)) == [str, str] for pair in value):
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for pair in value for role, text in zip(roles, pair, strict=True)]
    value = parse_conversation(value, name)
    return value if is_conversation(value) and all(type(message.get("content")) is str for message in value) else None


def _add_passage(context: PromptContext, name: str, value: Any, statement: Any, is_verbatim: bool) -> None:
    parts = parsed if type(parsed := parse_json_cell(value)) is list else [value]
    if not all(type(part) is str for part in parts):
        if type(value) is not str:
            if isinstance(value, list | dict):
                context.omitted_columns.append(name)
            return
        parts = [value]
    text = restore_latex("\n\n".join(part.strip() for part in parts))
    is_title = name.strip().lower() in _AMBIGUOUS_PASSAGE_NAMES and len(text) < 40 and len(text.split()) < 4
    length = 60 if is_verbatim else None  # a `prompt` may contain a truncated passage
    if is_title or all(contains_text(statement, restore_latex(part), length) for part in parts):
        return
    if is_verbatim:
        context.omitted_columns.append(name)
    else:
        context.passages.append(text)
        context.added_columns.append(name)
