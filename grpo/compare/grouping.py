"""Grouping of runs that differ only in their seed, with labels that distinguish the groups."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from grpo.report.history import RunHistory
from grpo.run.config_identity import flatten_config, hash_json, is_resume_ignored

# The file name of a notebook cell or a REPL input, which differs between two processes that define the same function.
_INTERACTIVE_FILE = re.compile(r"\A(?:.*/ipykernel_\d+/\d+\.py|<[^>]*>):")


def get_seed(run: RunHistory) -> int:
    """Return train.seed of the run, or of its first stage."""
    return run.stage_recipes[0]["train"]["seed"]


def get_settings(run: RunHistory) -> dict[str, Any]:
    """Return the run's recipe by dotted key, without the seeds."""
    settings = {key: value for key, value in flatten_config(run.recipe) if not key.endswith("train.seed")}
    for key, terms in settings.items():
        if re.fullmatch(r"(stages\.[^.]+\.)?rewards", key):
            settings[key] = [term | {"name": _INTERACTIVE_FILE.sub("<interactive>:", term["name"])} for term in terms]
    return settings


def _align_settings(runs: Sequence[RunHistory]) -> dict[Path, dict[str, Any]]:
    """Return each run's settings by its path. A key that an earlier release did not store equals an empty default."""
    aligned = {}
    for peers in _group_by(runs, lambda run: (run.algorithm, *run.recipe.get("stages", ()))):
        settings = {run.path: get_settings(run) for run in peers}
        common_keys = set.intersection(*map(set, settings.values()))
        for path, each in settings.items():
            aligned[path] = {key: value for key, value in each.items() if value or key in common_keys}
    return aligned


def list_differing_keys(runs: Sequence[RunHistory]) -> list[str]:
    """Return the recipe keys whose value is not the same in all `runs`."""
    settings = _align_settings(runs).values()
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({repr(each.get(key)) for each in settings}) > 1]


def partition_by_rewards(runs: Sequence[RunHistory]) -> list[list[RunHistory]]:
    """Split `runs` into lists whose members all have the same reward configuration."""
    partitions: list[list[RunHistory]] = []
    for run in runs:
        partition = next((each for each in partitions if all(map(run.has_same_rewards, each))), None)
        if partition is None:
            partitions.append([run])
        else:
            partition.append(run)
    return partitions


def group_runs(runs: Sequence[RunHistory], split_by_rewards: bool) -> dict[str, list[RunHistory]]:
    """Return the groups by label, each sorted by seed.

    A setting that does not affect the result splits a group only if the group would otherwise repeat a seed.
    `split_by_rewards` also separates equal recipes whose rewards read different variables or modules.
    """
    settings = _align_settings(runs)

    def hash_result_settings(run: RunHistory) -> str:
        relevant = {key: value for key, value in settings[run.path].items() if _affects_result(key)}
        return hash_json([_list_file_digests(run), relevant])

    groups = _group_by(runs, hash_result_settings)
    if split_by_rewards:
        groups = [partition for group in groups for partition in partition_by_rewards(group)]
    groups = _split_repeated_seeds(groups, lambda run: hash_json(settings[run.path]))
    groups = _split_repeated_seeds(groups, lambda run: run.path)
    representatives = [group[0] for group in groups]
    labels = [_build_label(run, representatives) for run in representatives]
    return {
        f"{label} ({group[0].path})" if labels.count(label) > 1 else label: sorted(group, key=get_seed)
        for label, group in zip(labels, groups, strict=True)
    }


def _affects_result(key: str) -> bool:
    stage_key = key.split(".", 2)[-1] if key.startswith("stages.") else key
    return not is_resume_ignored(stage_key, ignore_length=False)


def _list_file_digests(run: RunHistory) -> list[str]:
    """Return the digests of the data and reward files, which may have been edited between seeds."""
    entries = (entry for stage in run.stage_runs for entry in stage.identity.items())
    return [value for key, value in entries if str(value).startswith("sha256:") and "." in key]


def _group_by(runs: Sequence[RunHistory], get_key: Callable[[RunHistory], Hashable]) -> list[list[RunHistory]]:
    groups = defaultdict(list)
    for run in runs:
        groups[get_key(run)].append(run)
    return list(groups.values())


def _split_repeated_seeds(
    groups: list[list[RunHistory]], get_key: Callable[[RunHistory], Hashable]
) -> list[list[RunHistory]]:
    result = []
    for group in groups:
        has_repeated_seed = len(set(map(get_seed, group))) < len(group)
        result += _group_by(group, get_key) if has_repeated_seed else [group]
    return result


def _get_model_name(run: RunHistory) -> str:
    return run.stage_recipes[0]["model"]["name"]


def _build_label(run: RunHistory, representatives: Sequence[RunHistory]) -> str:
    """Return the algorithm, the model if models differ, and the settings that differ among runs with those two."""
    model_name, settings = _get_model_name(run), get_settings(run)
    peers = [each for each in representatives if (each.algorithm, _get_model_name(each)) == (run.algorithm, model_name)]
    keys = list_differing_keys(peers)
    keys = list(filter(_affects_result, keys)) or keys
    parts = [run.algorithm]
    if len(set(map(_get_model_name, representatives))) > 1:
        parts.append(Path(model_name).name)
    for key in keys:
        short_key = key.rpartition(".")[2]
        is_unambiguous = short_key != "name" and sum(other.endswith(f".{short_key}") for other in keys) == 1
        if key in settings:
            parts.append(f"{short_key if is_unambiguous else key}={format_setting(settings[key], 40)}")
    return " ".join(parts)


def format_setting(value: Any, width: int) -> str:
    """Return `value` as text, truncated at the start to at most `width` characters."""
    text = format(value, "g") if isinstance(value, float) else "null" if value is None else str(value)
    return text if len(text) <= width else "…" + text[1 - width :]
