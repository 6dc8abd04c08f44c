"""Reward function inputs: each column of a row under its original name, with the type that TRL would pass."""

from typing import Any

from grpo.data.golds import format_gold
from grpo.data.messages import Messages, is_conversation
from grpo.data.problems import VERL_GOLD, Problem
from grpo.data.python_objects import load_object
from grpo.data.values import Row, strip_float_literals
from rewards.batch import RESOLVED_KEY
from rollouts.images import open_image


def build_reward_inputs(problem: Problem, content: str | Messages) -> tuple[Row, str | Messages]:
    """Return the columns and the prompt for `rewards.build_group_batch`. `content` is the prompt given to the model.

    A role without a column of the same name is added. RESOLVED_KEY maps to the typed gold and the standardised row,
    which the checker reads.
    """
    gold = problem.gold
    if (column := problem.gold_column) == VERL_GOLD:
        typed_gold = _convert_verl_gold(problem)
    else:
        typed_gold = _convert_role(problem, column) if column else None
    standardised = problem.columns | {"prompt": content} | ({} if gold is None else {"answer": gold})
    resolved = {"gold": gold if typed_gold is None else typed_gold, "columns": standardised}
    return build_typed_columns(problem) | {RESOLVED_KEY: resolved}, _select_prompt(problem, content)


def build_typed_columns(problem: Problem) -> Row:
    """Return every column of `problem` with the type that TRL would pass."""
    original, layout = problem.original, problem.layout
    if original is None or layout is None or problem.types is None:
        return dict(problem.columns)
    columns = {}
    for name in problem.columns:
        is_source_column = name in original and layout.mapped_columns.get(name, name) == name
        if is_source_column and problem.snapshots is not None:
            columns[name] = _convert_column(problem, name)
        elif name == "images" and problem.images:
            columns[name] = problem.images
        elif is_source_column:
            columns[name] = _decode_image(_convert_column(problem, name))
        else:
            columns[name] = _convert_role(problem, name)
    return columns


def _select_prompt(problem: Problem, content: str | Messages) -> str | Messages:
    """Return the original messages of a `prompt` column if they were not extended, or else `content`."""
    source_value: Any = (problem.original or {}).get(problem.find_source_column("prompt"))
    is_unchanged = problem.columns.get("prompt") == content and not problem.images
    return (
        strip_float_literals(source_value)
        if is_unchanged and is_conversation(source_value) and "role" in source_value[0]
        else content
    )


def _convert_role(problem: Problem, role: str) -> Any:
    """Return the typed value of the column that has `role`, or the role's value if it was derived from that column."""
    value, source = problem.columns[role], problem.find_source_column(role)
    if problem.original and problem.types and source in problem.original:
        source_value = format_gold(problem.original[source])
        if source_value == value or (type(source_value) is str and source_value.lstrip(" ") == value):
            return _convert_column(problem, source)
    return strip_float_literals(value)


def _convert_column(problem: Problem, name: str) -> Any:
    """Return the value of the source's column `name` with the type that TRL would pass."""
    assert problem.original is not None and problem.types is not None
    if problem.snapshots and name in problem.snapshots:
        return load_object(problem.snapshots[name])
    return problem.types.convert_value(name, problem.original[name])


def _convert_verl_gold(problem: Problem) -> Any:
    if problem.snapshots and "reward_model" in problem.snapshots:
        return _convert_column(problem, "reward_model")["ground_truth"]
    return strip_float_literals(problem.columns["reward_model"]["ground_truth"])


def _decode_image(value: Any) -> Any:
    """Decode a {bytes, path} dict as `datasets` decodes its Image feature."""
    if type(value) is dict and value.keys() == {"bytes", "path"} and value["bytes"]:
        try:
            return open_image(value["bytes"]).copy()
        except Exception:  # Pillow raises many exception types, and audio is stored in the same form
            return value
    return value
