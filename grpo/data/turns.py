"""Rendering of supervised turns: the text of each prompt, and of the replies that are trained after it."""

import re
from functools import partial
from typing import Any

from grpo.data.chat_template import SENTINEL
from grpo.data.messages import REASONING_FIELDS, Message, Messages, get_reasoning, join_as_paragraphs, list_call_names
from grpo.data.problems import Problem
from grpo.data.targets import TargetSpec
from grpo.data.tokenization import PromptEncoder
from grpo.errors import InputError
from rewards import convert_to_messages, find_open_thinking_tag
from rewards.thinking import get_closing_tag, normalize_thinking

Turn = tuple[str, list[str]]  # a prompt, and one reply or a chosen and a rejected one


def render_turns(problem: Problem, targets: TargetSpec, encoder: PromptEncoder) -> list[Turn]:
    """Return one turn for each trained assistant reply, or one turn for a preference pair."""
    if targets == TargetSpec(("chosen", "rejected")):
        prefix, replies = targets.split_preference_pair(problem)
        return [_render_turn(_build_pair_prompt(prefix, problem, encoder), replies, problem, encoder)]
    target = targets.build_target(problem)
    if isinstance(target, str):
        return [_render_turn(encoder.build_content(problem), [{"content": target}], problem, encoder)]
    is_conversation = targets.columns == ("messages",)
    prompt_messages = [] if is_conversation else convert_to_messages(encoder.build_content(problem))
    messages, turns = prompt_messages + target, []
    for index in range(max(1, len(prompt_messages)), len(messages)):
        if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0:
            context: str | Messages = messages[:index]
            if is_conversation:
                context = encoder.template.complete_prompt(context, problem, encoder.chat)
            turns.append(_render_turn(context, [messages[index]], problem, encoder))
    if not turns:
        raise InputError(f"{problem.origin} has no assistant reply to train on.")
    return turns


def _build_pair_prompt(prefix: str | Messages, problem: Problem, encoder: PromptEncoder) -> str | Messages:
    """Return the prompt of a preference pair. `prefix` is the common prefix of `chosen` and `rejected`."""
    if isinstance(prefix, str):
        if prefix and encoder.data.chat:
            raise InputError(
                f"{problem.origin}: data.chat=true needs a prompt to put in the chat template, but the row has only "
                "`chosen` and `rejected` as text. Give it a `prompt`, or leave data.chat unset."
            )
        return prefix or encoder.build_content(problem)
    if prefix and prefix[0]["role"] != "assistant":
        return encoder.template.complete_prompt(prefix, problem, encoder.chat)
    return convert_to_messages(encoder.build_content(problem)) + prefix


def _render_turn(context: str | Messages, replies: Messages, problem: Problem, encoder: PromptEncoder) -> Turn:
    if isinstance(context, list) and encoder.data.chat is False:
        context = join_as_paragraphs(context)
    prompt = encoder.render_content(context, problem)
    if isinstance(context, list):
        texts = [_render_chat_reply(context, prompt, reply, problem, encoder) for reply in replies]
    else:
        texts = list(map(_inline_reasoning, replies))
        is_verbatim = isinstance(problem.columns.get("prompt"), str)
        if not is_verbatim and not prompt[-1].isspace():
            texts = [text if text[:1].isspace() else f" {text}" for text in texts]
    for reply, text in zip(replies, texts, strict=True):
        if not all(name in text for name in list_call_names(reply)):
            cause = "the model's chat template omits them" if isinstance(context, list) else "data.chat is false"
            raise InputError(
                f"{problem.origin} has `tool_calls` to train on, but {cause}. Use a chat template that supports tools, "
                "or write the calls in the message's `content`."
            )
    return prompt, texts


def _render_chat_reply(context: Messages, prompt: str, reply: Message, problem: Problem, encoder: PromptEncoder) -> str:
    """Return `reply` in the chat template's format, or with inline reasoning if the template would drop part of it."""
    if context[-1]["role"] == "assistant":  # a prefill, which the reply continues
        return _render_inline_reply(context, prompt, reply, problem, encoder)
    if (text := _render_native_reply(context, prompt, reply, problem, encoder)) is not None:
        return text
    opening_tag = find_open_thinking_tag(prompt)
    if get_reasoning(reply):
        if len(context) > 1:  # some templates drop reasoning after a tool call, so render the reply as a first turn
            first_context = convert_to_messages("?")
            first_prompt = encoder.render_content(first_context, problem)
            if find_open_thinking_tag(first_prompt) == opening_tag:
                text = _render_native_reply(first_context, first_prompt, reply, problem, encoder)
    elif not opening_tag and (split_reply := _split_inline_reasoning(reply)):
        text = _render_native_reply(context, prompt, split_reply, problem, encoder)
    return text or _render_inline_reply(context, prompt, reply, problem, encoder)


def _render_inline_reply(
    context: Messages, prompt: str, reply: Message, problem: Problem, encoder: PromptEncoder
) -> str:
    """Return the reasoning and content of `reply`, followed by what the template writes after a content."""
    is_prefilled = context[-1]["role"] == "assistant"
    render_reply = partial(_render_conversation, context[:-1] if is_prefilled else context, reply, problem, encoder)
    header = render_reply(content=SENTINEL, tool_calls=None, function_call=None).rpartition(SENTINEL)[0]
    content = _inline_reasoning(reply)
    if opening_tag := find_open_thinking_tag(prompt).strip():
        content = _close_thinking_block(content, opening_tag)
    elif (
        get_reasoning(reply)
        and not is_prefilled
        and (_ends_with_closed_thinking(prompt) or _has_text_after_header(prompt, header))
    ):
        raise InputError(
            f"{problem.origin} has reasoning to train on, but its prompt closes the thinking block. Enable thinking in "
            "data.chat_template_kwargs or in the row's chat_template_kwargs, or remove the reasoning."
        )
    _, sentinel, suffix = render_reply(content=SENTINEL).rpartition(SENTINEL)
    if not (sentinel and all(name in suffix for name in list_call_names(reply))):
        # Some templates write a message's tool calls before its content, or instead of it.
        conversation = render_reply(content="")
        prefix = next((prefix for prefix in (prompt, header) if prefix and conversation.startswith(prefix)), None)
        suffix = conversation.removeprefix(prefix) if prefix else ""
    return content + suffix


def _close_thinking_block(content: str, opening_tag: str) -> str:
    """Rewrite `content` to follow a prompt that ends with `opening_tag`, so that it has the matching closing tag."""
    closing_tag = get_closing_tag(opening_tag)
    if closing_tag not in content and _count_closing_tags(content):
        content = normalize_thinking(content)
    content = re.sub(rf"\A\s*(?:<think>|{re.escape(opening_tag)})\s*", "", content).replace("</think>", closing_tag)
    return content if closing_tag in content else f"{closing_tag}\n\n{content}"


def _render_native_reply(
    context: Messages, prompt: str, reply: Message, problem: Problem, encoder: PromptEncoder
) -> str | None:
    """Return the text that the chat template writes for `reply` after `prompt`, or None if it alters either."""
    reasoning, content = get_reasoning(reply), reply["content"]
    # Datasets and templates disagree on the name of the reasoning field, so each name is tried.
    candidates = [{name: reasoning} for name in REASONING_FIELDS] if reasoning else [{}]
    for fields in candidates:
        conversation = _render_conversation(context, reply, problem, encoder, **fields)
        text = conversation[len(prompt) :]
        if not (conversation.startswith(prompt) and reasoning.strip() in text and content.strip() in text):
            continue
        if _count_closing_tags(text) > max(1, _count_closing_tags(content)):
            continue  # the template has put an empty thinking block before the one in the content
        if not reasoning or conversation != _render_conversation(context, reply, problem, encoder):
            return text
    return None


def _render_conversation(
    context: Messages, reply: Message, problem: Problem, encoder: PromptEncoder, **fields: Any
) -> str:
    """Render `context` followed by `reply`, without its reasoning fields and with `fields` set."""
    message = {name: value for name, value in reply.items() if name not in REASONING_FIELDS}
    return encoder.render_content([*context, message | {"role": "assistant"} | fields], problem, is_prompt=False)


def _count_closing_tags(text: str) -> int:
    """Count the closing thinking tags of any model family."""
    return normalize_thinking(text).count("</think>")


def _split_inline_reasoning(reply: Message) -> Message | None:
    """Return `reply` with the thinking block that starts its content moved to a field, or None if there is none."""
    match = re.fullmatch(r"\s*<think>(.*?)</think>\s*(.*)", normalize_thinking(reply["content"]), re.S)
    return reply | {REASONING_FIELDS[0]: match[1].strip(), "content": match[2]} if match else None


def _ends_with_closed_thinking(prompt: str) -> bool:
    return normalize_thinking(prompt[-200:]).rstrip().endswith("</think>")


def _has_text_after_header(prompt: str, header: str) -> bool:
    """Return whether the generation prompt extends the reply `header`, for example with an empty thinking block."""
    return bool(header and prompt.startswith(header) and prompt[len(header) :].strip())


def _inline_reasoning(reply: Message) -> str:
    """Return the reply's content, preceded by its reasoning in <think> tags unless the content includes it."""
    reasoning, content = get_reasoning(reply).strip(), reply["content"]
    if not reasoning or (_count_closing_tags(content) and reasoning in content):
        return content
    return f"<think>\n{reasoning}\n</think>\n\n{content}"
