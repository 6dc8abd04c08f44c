"""Chat template rendering, with a warning for each field or variable that the template ignores."""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

from jinja2 import TemplateError

from grpo.data.images import split_content_parts
from grpo.data.messages import REASONING_FIELDS, Message, Messages, list_extra_fields, list_tool_calls
from grpo.data.values import InvalidRowError, parse_json_cell
from grpo.errors import InputError
from rollouts.model.loading import ModelSource

log = logging.getLogger(__name__)
SENTINEL = "\ue000"  # a private-use character, rendered to locate where a template writes a field
# Identifiers, training flags, and reasoning, which templates omit from earlier turns by design.
_UNRENDERED_FIELDS = ("id", "tool_call_id", "weight", *REASONING_FIELDS)
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)


class ChatTemplate:
    """A model's chat template."""

    def __init__(self, model: ModelSource) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self._checked_fields: set[tuple[str | None, str]] = set()  # (role, field name), or (None, variable name)

    def render_messages(self, messages: Messages, kwargs: dict[str, Any], origin: str, is_prompt: bool) -> str:
        """Render `messages` as text. With `is_prompt`, it ends where the assistant's reply starts or continues."""
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{origin} is a chat prompt, but {self._tokenizer.name_or_path} has no chat template. "
                "Use an instruct model, or set data.chat=false to join the messages as plain text."
            )
        ending_flag = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
        ending_kwargs = {ending_flag: is_prompt}
        try:
            text = self._apply_template(messages, kwargs | ending_kwargs)
        except (*_TEMPLATE_ERRORS, InvalidRowError) as error:
            raise InputError(f"{origin}: the model's chat template rejects this prompt: {error}") from None
        for omission in self._find_omissions(messages, kwargs, ending_kwargs, text):
            log.warning("%s: the model's chat template does not use %s.", origin, omission)
        return text

    def _apply_template(self, messages: Messages, kwargs: dict[str, Any]) -> str:
        """Pass tool call `arguments` as dicts, or as JSON text if the template concatenates them."""
        apply_template = partial(self._tokenizer.apply_chat_template, tokenize=False, **kwargs)
        if self._model.vision:  # a vision template takes each content as a list of parts
            messages = split_content_parts(messages, repeat({"type": "image"}))
        try:
            return apply_template([_prepare_message(message, parse_arguments=True) for message in messages])
        except TypeError:
            return apply_template([_prepare_message(message, parse_arguments=False) for message in messages])

    def _find_omissions(
        self, messages: Messages, kwargs: dict[str, Any], ending_kwargs: dict[str, bool], text: str
    ) -> Iterator[str]:
        """Describe each role, field and variable that does not affect the rendered `text`. Each is checked once."""

        def has_effect(other_messages: Messages, other_kwargs: dict[str, Any]) -> bool:
            try:
                return self._apply_template(other_messages, other_kwargs | ending_kwargs) != text
            except _TEMPLATE_ERRORS:
                return True

        for name in kwargs:
            if self._record_first_check(None, name) and name not in str(self._tokenizer.chat_template):
                yield "`tools`, so the model is not shown them" if name == "tools" else f"the variable `{name}`"
        for index, message in enumerate(messages):
            role = message["role"]
            names = list_extra_fields(message)
            if role not in ("user", "assistant"):
                names.insert(0, "content")
            for name in names:
                is_exempt = name in _UNRENDERED_FIELDS or (role, name) == ("tool", "name")
                if is_exempt or not self._record_first_check(role, name):
                    continue
                modified = message | {name: message[name] + SENTINEL if name == "content" else None}
                if not has_effect([*messages[:index], modified, *messages[index + 1 :]], kwargs):
                    yield f"the `{name}` of a message with the role {role}"

    def _record_first_check(self, role: str | None, name: str) -> bool:
        """Record that the field is checked, and return whether this is the first time."""
        is_new = (role, name) not in self._checked_fields
        self._checked_fields.add((role, name))
        return is_new


def _prepare_message(message: Message, parse_arguments: bool) -> Message:
    """Remove empty fields, because templates test for a field with `in`, and normalize tool calls."""
    if len(message) == 2:
        return message
    prepared = {name: value for name, value in message.items() if value not in (None, [])}
    if calls := list_tool_calls(message):
        prepared["tool_calls"] = list(map(_parse_arguments, calls)) if parse_arguments else calls
    return prepared


def _parse_arguments(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _parse_arguments(call["function"])}
    return call | {"arguments": parse_json_cell(call["arguments"])} if "arguments" in call else call
