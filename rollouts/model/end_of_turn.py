"""Detect a chat template's end-of-turn marker, which a base model often does not declare as its EOS token."""

from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

REASONING, REPLY, NEXT_QUESTION = "Probe reasoning", "Probe reply", "Probe question"
MIN_TEXT_LENGTH = 4  # without surrounding whitespace. A shorter text could be part of a reply


@dataclass(frozen=True)
class EndOfTurn:
    """The stop tokens or stop strings that end an assistant turn."""

    token_ids: frozenset[int] = frozenset()
    texts: tuple[str, ...] = ()  # if the template has no token for it


def find_end_of_turn(tokenizer: PreTrainedTokenizerBase, takes_parts: bool) -> EndOfTurn:
    """Return the first added token after a reply, or else the text there.

    With `takes_parts`, the content of a message is a list of parts, as for vision models.
    The end of a final reply takes precedence: some templates end an earlier reply with a token that also separates
    the channels within one. If nothing follows a final reply, the next role's header ends it. The separator between
    the reasoning and the reply never ends a turn.
    """
    turns = [("user", "Hello"), ("assistant", REPLY), ("user", NEXT_QUESTION)]
    messages: list[dict[str, Any]] = [
        {"role": role, "content": [{"type": "text", "text": text}] if takes_parts else text} for role, text in turns
    ]
    messages[1] |= {"reasoning_content": REASONING, "thinking": REASONING}
    added_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    added_ids.discard(tokenizer.unk_token_id)
    for message_count in (2, 3):
        try:
            text = tokenizer.apply_chat_template(messages[:message_count], tokenize=False)
        except (TemplateError, TypeError, ValueError):  # it has no template, or one that rejects these messages
            break
        ending = text.partition(REPLY)[2].partition(NEXT_QUESTION)[0].rstrip()
        separator = text.partition(REPLY)[0].partition(REASONING)[2]
        added_ids -= set(tokenizer.encode(separator, add_special_tokens=False))
        for token_id in tokenizer.encode(ending, add_special_tokens=False):
            if token_id in added_ids:
                return EndOfTurn(token_ids=frozenset([token_id]))
        if len(ending.strip()) >= MIN_TEXT_LENGTH and ending not in separator:
            return EndOfTurn(texts=(ending,))
    return EndOfTurn()
