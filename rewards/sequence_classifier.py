"""Reward model inference, for a sequence classifier with one output. No other module in `rewards` uses torch."""

import threading
from functools import cache
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rewards.batch import convert_to_messages
from rewards.verdict import RewardError

_lock = threading.Lock()


@cache
def _load_classifier(name: str, device: str) -> tuple[Any, Any]:
    dtype = "auto" if device != "cpu" else torch.float32
    model, loading_info = AutoModelForSequenceClassification.from_pretrained(
        name,
        use_kernels=False,
        attn_implementation=None,
        dtype=dtype,
        device_map=device,
        output_loading_info=True,
        trust_remote_code=False,
    )
    if loading_info["missing_keys"] or model.config.num_labels != 1:
        raise RewardError(f"{name} is not a reward model: it has no trained head with one output")
    return model.eval(), AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def score_conversation(name: str, device: str | None, prompt: Any, completion: str) -> float:
    """Return the logit of the reward model `name`. The batch size is 1, as models handle padding differently.

    The text is never truncated: one that exceeds the context length raises RewardError.
    """
    with _lock, torch.inference_mode():
        model, tokenizer = _load_classifier(name, device or ("cuda" if torch.cuda.is_available() else "cpu"))
        messages = convert_to_messages(prompt)
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(
                [*messages, {"role": "assistant", "content": completion}], tokenize=False
            )
            inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt")
        else:
            inputs = tokenizer(messages[-1]["content"], completion, return_tensors="pt")
        token_count = inputs["input_ids"].shape[1]
        context_length = getattr(model.config, "max_position_embeddings", None)
        if context_length and token_count > context_length:
            raise RewardError(f"the sample has {token_count} tokens, and {name} takes at most {context_length}")
        return model(**inputs.to(model.device)).logits.item()
