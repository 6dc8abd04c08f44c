"""The identity of a run: the settings and file digests that a resume must match."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from grpo.config import Recipe
from grpo.config.loader import RUN_LENGTH_KEYS
from grpo.config.schema import RewardConfig
from grpo.config.secrets import align_secrets
from grpo.run.function_digests import compute_function_digest

# These keys do not affect the result, apart from rounding, so a resume may change them.
RESUME_IGNORED_KEYS = """
output_dir dry_run stages log eval.every eval.kl eval.best train.use_best eval.by data.root
model.device rollout.max_rows rollout.servers rollout.vllm rollout.sync rollout.fold_adapter
rollout.tensor_parallel train.token_budget train.checkpoint_activations train.save_every train.keep_last train.keep_best
train.zero_stage train.zero_options train.offload train.timeout train.max_logprob_gap train.max_reward_failures
train.reward_abort_timeout train.reduce_once
""".split()
# Any other key is omitted from an identity while it has a default that is null, false, zero or empty. Stored runs are
# named by hashes of identities that contain these keys and no later ones, so never add to this list.
ALWAYS_STORED_KEYS = frozenset(
    """
model.quantize model.adapter model.image_size lora lora.alpha lora.dropout data.train data.eval data.holdout data.seed
data.by_pass_rate data.target data.system data.shots data.meta_tokens data.chat data.max_prompt_tokens data.max_length
data.drop_long derive derive.tasks derive.books derive.general derive.attempts_by derive.held_out rewards.label
rewards.gate rewards.timeout algorithm.mask_truncated algorithm.keep algorithm.clip_high algorithm.beta
algorithm.overlong_share algorithm.critic_lr algorithm.critic_warmup rollout.stop train.steps
train.epochs train.completions train.warmup_steps train.weight_decay train.seed eval.temperature eval.max_tokens
eval.top_k eval.rules eval.rules.rel_tol eval.rules.abs_tol eval.rules.modulus eval.rules.ordered eval.text
eval.endpoint eval.judge eval.judge_answers eval.error_classes eval.accuracy
""".split()
)


def compute_run_identity(
    recipe: Recipe, digests: dict[str, str | None], previous_stage_digest: str | None = None
) -> dict[str, Any]:
    """Return the identity by dotted key. Data and reward files are included by digest, so they may be moved."""
    settings = _dump_settings(recipe)
    settings["model"].pop("revision", None)  # input_digests.py compares the commit that it resolves to
    # Stored identities have `overlap`, which was a max_staleness of 1.
    settings["rollout"]["overlap"] = recipe.rollout.max_staleness == 1
    if settings["rollout"]["overlap"]:
        del settings["rollout"]["max_staleness"]
    for key, content in digests.items():
        settings[key.partition(".")[0]][key.partition(".")[2]] = content
    for key in ("judge", "endpoint"):
        settings["eval"][key] = settings["eval"][key] and settings["eval"][key]["model"]  # its address may change
    settings["rewards"] = {str(index): _dump_reward_settings(term) for index, term in enumerate(recipe.rewards)}
    settings["algorithm"] |= {key: _hash_function_file(name) for key, name in get_custom_functions(recipe).items()}
    if previous_stage_digest:  # the weights are inside the run directory, which may move. These strings are stored
        settings["model"] |= {"name": "the stage before", "adapter": None}
        settings["an earlier stage"] = previous_stage_digest
    return {
        key: value
        for key, value in flatten_config(settings)
        if not is_resume_ignored(key, recipe.train.schedule == "constant")
    }


def _dump_settings(section: BaseModel, prefix: str = "") -> dict[str, Any]:
    def drop_empty_defaults(settings: dict[str, Any], changed: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {
            key: drop_empty_defaults(value, changed.get(key, {}), f"{prefix}{key}.")
            if isinstance(value, dict)
            else value
            for key, value in settings.items()
            if value or key in changed or f"{prefix}{key}" in ALWAYS_STORED_KEYS
        }

    return drop_empty_defaults(
        section.model_dump(mode="json"), section.model_dump(mode="json", exclude_defaults=True), prefix
    )


def is_resume_ignored(key: str, ignore_length: bool) -> bool:
    """Return whether a resume may change `key`. With `ignore_length`, that includes the run's length."""
    length_keys = [f"train.{name}" for name in RUN_LENGTH_KEYS] if ignore_length else []
    return any(f"{key}.".startswith(f"{name}.") for name in RESUME_IGNORED_KEYS + length_keys)


def get_custom_functions(recipe: Recipe) -> dict[str, str]:
    """Return the keys of `algorithm` that name a function in a file, with their values."""
    return {key: name for key in ("advantage", "loss") if ".py:" in (name := recipe.algorithm.get_option(key) or "")}


def hash_json(value: Any) -> str:
    """Return the SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _hash_function_file(name: str) -> str:
    file, _, function = name.rpartition(":")
    return "sha256:" + hashlib.sha256(Path(file).read_bytes() + function.encode()).hexdigest()


def list_differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return a message for each key that differs between two identities. A missing key equals null."""
    stored, current = _restore_staleness(align_secrets(stored, current)), _restore_staleness(current)

    def is_allowed_change(key: str) -> bool:
        is_new_timeout = re.fullmatch(r"rewards\.\d+\.timeout", key) and stored.get(key) is None  # the fix for a hang
        # A relative path is made absolute only while it exists, and the initial checkpoint may have been deleted.
        is_same_path = key in ("model.name", "model.adapter") and stored.get(key) == os.path.realpath(
            current.get(key) or ""
        )
        return bool(is_new_timeout) or is_same_path

    changed = [key for key in stored | current if stored.get(key) != current.get(key) and not is_allowed_change(key)]
    return [
        f"{key} has other content"
        if str(current.get(key)).startswith("sha256:")
        else f"{key} was {stored.get(key)}, and is {current.get(key)}"
        for key in changed
    ]


def _restore_staleness(identity: dict[str, Any]) -> dict[str, Any]:
    """Return `identity` with rollout.max_staleness in place of rollout.overlap."""
    identity = dict(identity)
    if (overlap := identity.pop("rollout.overlap", None)) is not None:
        identity.setdefault("rollout.max_staleness", int(overlap))
    return identity


def flatten_config(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of the nested `settings` with its dotted key."""
    for key, value in settings.items():
        yield from flatten_config(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _dump_reward_settings(term: RewardConfig) -> dict[str, Any]:
    settings = _dump_settings(term, "rewards.")
    file, _, settings["name"] = term.name.rpartition(":")
    if isinstance(settings.get("judge"), dict):
        settings["judge"] = settings["judge"].get("model")  # its address may change
    if term.function is None and file:
        settings["file"] = "sha256:" + hashlib.sha256(Path(file).read_bytes()).hexdigest()
    elif inspect.isfunction(term.function):
        settings["file"] = term.stored_digest or compute_function_digest(term.function)
    return settings
