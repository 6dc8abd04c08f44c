"""Thinking tags: the delimiters of a reasoning model's chain of thought, in the format of each model family."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ThinkingFormat:
    """How one model family delimits its thinking block."""

    opening_pattern: str
    closing_pattern: str
    closing_tag: str | Callable[[str], str]  # the tag, or a function that derives it from the opening tag
    # For tags of several special tokens: a tokenizer that has all `identifying_tokens` uses this format.
    identifying_tokens: tuple[str, ...] = ()
    other_tokens: tuple[str, ...] = ()


def _insert_slash(opening_tag: str) -> str:
    return f"{opening_tag[0]}/{opening_tag[1:]}"


def _replace_start_with_end(opening_tag: str) -> str:
    return re.sub("BEGIN|START", "END", re.sub("begin|start", "end", opening_tag))


_THINKING_WORD = "(?:think|thinking|thought|reasoning)"
_HARMONY_HEADER_END = r"[^<]{0,80}(?:<\|constrain\|>[^<]{0,20})?<\|message\|>"
THINKING_FORMATS = (
    ThinkingFormat(r"<(?:\w{1,12}:)?think(?:ing)?>", r"</(?:\w{1,12}:)?think(?:ing)?>", _insert_slash),
    ThinkingFormat(r"\[THINK\]", r"\[/THINK\]", "[/THINK]"),
    ThinkingFormat("◁think▷", "◁/think▷", "◁/think▷"),
    ThinkingFormat(
        rf"<\|(?i:(?:begin_of|start)_{_THINKING_WORD}|{_THINKING_WORD}_start)\|>",
        rf"<\|(?i:(?:end_of|end)_{_THINKING_WORD}|{_THINKING_WORD}_end)\|>",
        _replace_start_with_end,
    ),
    ThinkingFormat(r"<\|channel>(?:thought)?", r"<channel\|>", "<channel|>"),
    ThinkingFormat(  # Harmony
        rf"<\|channel\|>(?:analysis|commentary){_HARMONY_HEADER_END}",
        rf"(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>final{_HARMONY_HEADER_END}",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        identifying_tokens=("<|channel|>",),
        other_tokens=("<|constrain|>", "<|message|>", "<|end|>", "<|start|>"),
    ),
    ThinkingFormat(
        r"<\|content_thinking\|>",
        r"(?:<\|end_message\|><\|message_model\|>)?<\|content_text\|>",
        "<|end_message|><|message_model|><|content_text|>",
    ),
    ThinkingFormat(
        r"to=self<\|message\|>",
        r"(?:<\|eom\|><\|start\|>assistant )?to=user<\|message\|>",
        "<|eom|><|start|>assistant to=user<|message|>",
        identifying_tokens=("<|eom|>", "<|message|>"),
        other_tokens=("<|start|>",),
    ),
)
_ANY_OPENING = "|".join(entry.opening_pattern for entry in THINKING_FORMATS)
_ANY_CLOSING = "|".join(entry.closing_pattern for entry in THINKING_FORMATS)
_ANY_TAG = re.compile(f"(?P<opening>{_ANY_OPENING})|{_ANY_CLOSING}")
_TRAILING_OPENING = re.compile(rf"(?:{_ANY_OPENING})\s*\Z")


def normalize_thinking(response: str) -> str:
    """Replace each thinking tag with <think> or </think>."""
    return _ANY_TAG.sub(lambda match: "<think>" if match["opening"] else "</think>", response)


def strip_thinking(response: str) -> str:
    """Return the text after the last closed thinking block, up to any block that is never closed."""
    return normalize_thinking(response).rpartition("</think>")[2].partition("<think>")[0]


def find_open_thinking_tag(prompt: Any) -> str:
    """Return the opening tag that ends a text prompt, with any trailing whitespace, or "" if there is none."""
    match = _TRAILING_OPENING.search(prompt[-200:]) if isinstance(prompt, str) else None
    return match[0] if match else ""


def get_closing_tag(opening_tag: str) -> str:
    """Return the tag that closes `opening_tag`."""
    opening_tag = opening_tag.strip()
    for entry in THINKING_FORMATS:
        if re.fullmatch(entry.opening_pattern, opening_tag):
            return entry.closing_tag if isinstance(entry.closing_tag, str) else entry.closing_tag(opening_tag)
    raise ValueError(f"opening_tag={opening_tag!r} is not an opening thinking tag.")


def select_thinking_tokens(special_tokens: Collection[str]) -> set[str]:
    """Return the special tokens that delimit thinking. If decoding skipped them, the thinking would be graded."""
    tag_parts: set[str] = set()
    for entry in THINKING_FORMATS:
        if all(token in special_tokens for token in entry.identifying_tokens):
            tag_parts.update(entry.identifying_tokens, entry.other_tokens)
    return {token for token in special_tokens if token in tag_parts or _ANY_TAG.fullmatch(token)}
