"""The data position at which a run starts. A run that starts from another's weights continues from its position.

A position counts the problems drawn from a data set. run.json has `data_positions`, those at the run's start by a
digest of the data set, and `data_key`, the digest of its own.
"""

import hashlib
from pathlib import Path

from grpo.config.schema import ModelConfig
from grpo.data.dataset import ProblemDataset
from grpo.run.directory import RunDirectory, read_state
from grpo.run.model_paths import find_source_run


def record_start_position(directory: RunDirectory, model: ModelConfig, problems: ProblemDataset) -> int:
    """Store the run's starting position and return it. Call this with the run locked.

    A run that has results keeps its position, which was 0 in earlier releases.
    """
    key = hashlib.sha256(problems.rows["key"].tobytes()).hexdigest()[:32]  # its statements, whatever the other columns
    state = read_state(directory.path / "run.json")
    if directory.has_results():
        key, positions = state.get("data_key", key), state.get("data_positions", {})
    else:
        source_run = find_source_run(model.adapter or model.name)
        positions = _read_end_positions(*source_run) if source_run else {}
        if problems.digest in positions:
            positions[key] = positions.get(key, 0) + positions.pop(problems.digest)
    directory.update_run_state({"data_key": key, "data_positions": positions})
    return positions.get(key, 0)


def _read_end_positions(run: Path, checkpoint: Path | None) -> dict[str, int]:
    """A run of an earlier release has no `data_key`, so the digest in its identity stands for it."""
    state = read_state(run / "run.json")
    summary = read_state(checkpoint / "state.json")["summary"] if checkpoint else read_state(run / "summary.json")
    key, positions = state.get("data_key", state["identity"]["data.train"]), state.get("data_positions", {})
    return positions | {key: positions.get(key, 0) + summary["batches"] * state["identity"]["train.prompts"]}
