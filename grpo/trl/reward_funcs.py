"""Converts TRL's `reward_funcs`, which are callables or reward models, to the items of a recipe's `rewards`."""

import functools
import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo.errors import InputError
from rewards import Reward


class RewardModel:
    """Scores each prompt and completion with the first logit of a sequence classifier."""

    def __init__(self, model: Any, tokenizer: Any, args: Any) -> None:
        """`model` is a Hub id, a directory or a loaded model. Without `tokenizer`, the model's own is loaded."""
        if isinstance(model, str):
            options = args.model_init_kwargs or {}
            dtype = options.get("dtype", options.get("torch_dtype", "auto"))
            model = AutoModelForSequenceClassification.from_pretrained(
                model, num_labels=1, dtype=dtype, use_kernels=False
            )
        self._model = model.eval() if getattr(model, "hf_device_map", None) else model.eval().to(args.device)
        self._tokenizer = tokenizer or AutoTokenizer.from_pretrained(model.config.name_or_path)
        self._template_kwargs = args.chat_template_kwargs or {}
        if self._tokenizer.pad_token_id is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        if not isinstance(texts[0], str):
            texts = self._tokenizer.apply_chat_template(texts, tokenize=False, **self._template_kwargs)
        inputs = self._tokenizer(
            texts, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt"
        )
        return self._model(**inputs.to(self._model.device)).logits[:, 0].tolist()


def list_reward_names(reward_funcs: list[Any]) -> list[str]:
    """Return the names under which TRL logs the rewards, with a numeric suffix on a repeated name."""
    names: list[str] = []
    for function in reward_funcs:
        while isinstance(function, functools.partial):
            function = function.func
        if isinstance(function, torch.nn.Module):
            function = getattr(function, "name_or_path", "") or function
        if isinstance(function, str):
            names.append(function.rstrip("/").rpartition("/")[2])
        else:
            names.append(getattr(function, "__name__", type(function).__name__))
    counts = (names[: index + 1].count(name) for index, name in enumerate(names))
    return [name if count == 1 else f"{name}_{count}" for name, count in zip(names, counts, strict=True)]


def convert_reward_funcs(reward_funcs: list[Any], processing_classes: Any, args: Any) -> list[dict[str, Any]]:
    """Return the recipe's `rewards`. As in TRL, a string names a reward model, not a built-in reward."""
    if not reward_funcs:
        raise InputError("reward_funcs is required.")
    if processing_classes is None:
        processing_classes = [None] * len(reward_funcs)
    elif not isinstance(processing_classes, list):
        processing_classes = [processing_classes]
    weights = [1.0] * len(reward_funcs) if args.reward_weights is None else args.reward_weights
    for name, values in (("GRPOConfig.reward_weights", weights), ("reward_processing_classes", processing_classes)):
        if len(values) != len(reward_funcs):
            raise InputError(f"{name} has {len(values)} items, but reward_funcs has {len(reward_funcs)}.")
    rewards = []
    for index, (function, label) in enumerate(zip(reward_funcs, list_reward_names(reward_funcs), strict=True)):
        if isinstance(function, str | torch.nn.Module):
            function = RewardModel(function, processing_classes[index], args)
        elif not isinstance(function, Reward):
            function = _treat_nan_as_none(function)
        rewards.append({"name": function, "label": label, "weight": weights[index]})
    return rewards


def _treat_nan_as_none(function: Callable[..., Any]) -> Callable[..., Any]:
    """In TRL, NaN means that a reward does not apply. Unwrapped, it would count as a failure here."""

    @functools.wraps(function, updated=())
    def call_reward(**arguments: Any) -> Any:
        rewards = function(**arguments)
        return _await_rewards(rewards) if inspect.isawaitable(rewards) else _replace_nan(rewards)

    return call_reward


async def _await_rewards(awaitable: Any) -> Any:
    return _replace_nan(await awaitable)


def _replace_nan(rewards: Any) -> Any:
    if hasattr(rewards, "tolist"):
        rewards = rewards.tolist()
    if not isinstance(rewards, list | tuple):
        return rewards  # the scorer reports it
    return [None if isinstance(reward, Real | torch.Tensor) and math.isnan(reward) else reward for reward in rewards]
