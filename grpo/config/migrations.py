"""Migration of a recipe.yaml that an earlier release stored to the current key names.

An old name is not an alias: in a recipe that a user wrote, or in an override, it is an error that names the new key.
"""

from typing import Any

RENAMED_KEYS = {  # each stays in its section
    "train.reward_patience": "train.reward_abort_timeout",
    "rollout.overlap": "rollout.max_staleness",
}
# A stored recipe lists every key, also those at their defaults. Releases 0.2.0 to 0.4.0 all stored these in `train`.
_STORED_TRAIN_KEYS = frozenset(
    """
steps epochs completions prompts lr schedule warmup_steps weight_decay max_grad_norm seed shuffle save_every keep_last
keep_best use_best zero_stage offload zero_options timeout token_budget checkpoint_activations max_logprob_gap
max_reward_failures
""".split()
)


def migrate_stored_recipe(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with the current key names, in its stages too. The argument is not modified.

    A stored recipe is recognised by its content, so it may have been copied or edited. Any other is returned as it is.
    """
    if isinstance(stages := settings.get("stages"), dict):
        stages = {name: _rename_keys(stage) if isinstance(stage, dict) else stage for name, stage in stages.items()}
        settings = settings | {"stages": stages}
    return _rename_keys(settings)


def _rename_keys(settings: dict[str, Any]) -> dict[str, Any]:
    if not (isinstance(train := settings.get("train"), dict) and _STORED_TRAIN_KEYS.issubset(train)):
        return settings
    for old_key, new_key in RENAMED_KEYS.items():
        section, _, old_name = old_key.partition(".")
        new_name = new_key.partition(".")[2]
        values = settings.get(section)
        # With both names, validation reports the old one.
        if isinstance(values, dict) and old_name in values and new_name not in values:
            renamed = {new_name if name == old_name else name: value for name, value in values.items()}
            if old_key == "rollout.overlap" and isinstance(renamed[new_name], bool):
                renamed[new_name] = int(renamed[new_name])
            settings = settings | {section: renamed}
    return settings
