"""Chat messages: converting ShareGPT, serialized and other conversation formats to `role` and `content`."""

import re
from collections.abc import Callable
from typing import Any

from grpo.data.values import InvalidRowError, parse_json_cell, parse_literal_cell

Message = dict[str, Any]
Messages = list[Message]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
CALL_FIELDS = ("tool_calls", "function_call")
_ROLE_ALIASES = {"human": "user", "observation": "tool", "function_response": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"
)
_ROLES = ("system", "user", "assistant", "tool")
_SERIALISED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["']\w+["']\s*:""")
_SPEAKER_KEY = re.compile(r"""["'](?:role|from)["']\s*:""")


def parse_conversation(value: Any, column: str, parse_text: bool = True) -> Any:
    """Convert a conversation to messages with `role` and `content`. Return `value` itself if nothing changes.

    With `parse_text`, a list of messages that is serialized as JSON or as a Python literal is parsed too.
    """
    messages = value
    if type(value) is str:
        if not (parse_text and _SERIALISED_MESSAGES.match(value) and _SPEAKER_KEY.search(value)):
            return value
        messages = parse_list_cell(value, column)
    elif type(value) is dict:
        messages = [value]
    if not is_conversation(messages):
        return value
    converted = [_convert_message(message, column) for message in messages]
    return value if converted == value else converted


def parse_list_cell(text: str, column: str) -> Any:
    """Parse a list from JSON, or from the Python literal that pandas writes."""
    if type(parsed := parse_literal_cell(text)) is list:
        return parsed
    raise InvalidRowError(
        f"`{column}` looks like a list of messages, but cannot be parsed: {text!r:.60}. Save it as JSON"
    )


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a non-empty list of messages, in the standard or the ShareGPT format."""
    return (
        type(value) is list
        and bool(value)
        and all(type(message) is dict and _get_speaker(message) for message in value)
    )


def _get_speaker(message: Message) -> str | None:
    speaker = message.get("role") or ("value" in message and message.get("from"))
    return speaker if isinstance(speaker, str) else None


def _convert_message(message: Message, column: str) -> Message:
    speaker = _get_speaker(message) or ""
    role = speaker.lower() if speaker.lower() in _ROLES else _ROLE_ALIASES.get(speaker.lower(), speaker)
    if message.get("role"):
        message = message | {"role": role}
    elif role in _ROLES:  # ShareGPT
        other_fields = {field: item for field, item in message.items() if field not in ("from", "value")}
        message = other_fields | {"role": role, "content": message["value"]}
    else:
        raise InvalidRowError(
            f"`{column}` has a message from {speaker!r}. Rename that speaker to one of {', '.join(_ROLES)}"
        )
    if speaker == "function_call":
        calls = parse_json_cell(message.get("content"))
        calls = calls if type(calls) is list else [calls]
        if not all(type(call) is dict and "name" in call for call in calls):
            raise InvalidRowError(f"a function_call in `{column}` should be a JSON object with `name` and `arguments`")
        return message | {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    if message.get("content") is None and any(map(message.get, (*CALL_FIELDS, *REASONING_FIELDS))):
        return message | {"content": ""}
    return message


def list_extra_fields(message: Message) -> list[str]:
    """List the non-empty fields other than `role` and `content`."""
    return [name for name, value in message.items() if name not in ("role", "content") and value not in (None, "", [])]


def list_tool_calls(message: Message) -> list[Any]:
    """List a message's tool calls, including OpenAI's legacy `function_call`."""
    calls = parse_json_cell(message.get("tool_calls")) or []
    legacy = [{"type": "function", "function": message["function_call"]}] if message.get("function_call") else []
    return (calls if type(calls) is list else [calls]) or legacy


def list_call_names(message: Message) -> list[str]:
    """List the function name of each tool call in `message`."""
    functions = (call.get("function") or call if isinstance(call, dict) else call for call in list_tool_calls(message))
    return [str(function.get("name", "") if isinstance(function, dict) else function) for function in functions]


def get_reasoning(message: Message) -> str:
    """Return the first non-empty reasoning field of `message`, or an empty string."""
    return next((text for name in REASONING_FIELDS if isinstance(text := message.get(name), str) and text.strip()), "")


def map_texts(content: Any, transform: Callable[[str], str]) -> Any:
    """Apply `transform` to a string, or to the content and reasoning of each message."""
    if type(content) is str:
        return transform(content)
    if not is_conversation(content):
        return content
    fields = ("content", *REASONING_FIELDS)
    return [
        message | {name: transform(message[name]) for name in fields if type(message.get(name)) is str}
        for message in content
    ]


def join_as_paragraphs(messages: Messages) -> str:
    """Format messages without a chat template. A reply follows its question in the same paragraph."""
    text = ""
    for message in messages:
        if text and message["role"] != "assistant":
            text += "\n\n"
        elif text and not text[-1].isspace():
            text += " "
        text += message["content"]
    return text
