"""Detokenization of completions into the text and messages that reward functions receive."""

from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

from rewards.thinking import select_thinking_tokens


def decode_with_thinking_markers(tokenizer: PreTrainedTokenizerBase, token_ids: list[int]) -> str:
    """Decode `token_ids`, skipping all special tokens except thinking tags."""
    skipped_ids = _find_skipped_ids(tokenizer)
    return tokenizer.decode([token_id for token_id in token_ids if token_id not in skipped_ids])


def parse_message(tokenizer: PreTrainedTokenizerBase, prompt_ids: list[int], token_ids: list[int]) -> Any:
    """Parse a completion into an assistant message with the tokenizer's `response_template`, or return None."""
    if getattr(tokenizer, "response_template", None) is None:
        return None
    try:
        message = tokenizer.parse_response(token_ids, prefix=prompt_ids)
    except (TypeError, ValueError):  # a malformed tool call, or a truncated reply
        return None
    return message and message | {"content": (message.get("content") or "").removesuffix(tokenizer.eos_token or "")}


@lru_cache(maxsize=8)
def _find_skipped_ids(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    special_ids = {
        token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special
    }
    special_ids |= dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
    thinking_tokens = select_thinking_tokens(special_ids)
    return frozenset(token_id for token, token_id in special_ids.items() if token not in thinking_tokens)
