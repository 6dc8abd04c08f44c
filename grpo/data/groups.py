"""Deduplication keys, and the groups of rows that must stay on the same side of data.holdout.

A `key` is a hash of the statement and its images. A `group` is a hash of `problem_group`, or else the key. A `draw` is
the value by which seeded sampling orders rows; rows with the same key or the same group have the same draw.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from grpo.data.problems import TEXT_COLUMNS, Problem
from grpo.data.values import Row

_LOWERCASE_TABLE = bytes(range(256)).lower()


def compute_key(statement: Any, options: Any, images: Sequence[bytes], serialised_row: bytes) -> int:
    """Hash a statement with its options and images, ignoring case, whitespace and a conversation's earlier messages."""
    if not statement:
        text = serialised_row
    elif type(statement) is str:
        text = (f"{statement}{options}" if options else statement).encode(errors="backslashreplace")
    else:
        last_message = next(
            (message for message in reversed(statement) if message["role"] != "assistant"), statement[-1]
        )
        text = last_message["content"].encode(errors="backslashreplace")
    for image in images:
        text += hashlib.sha256(image).hexdigest().encode()
    return _hash_text(text)


def compute_group(problem: Problem, key: int) -> int:
    """Hash the row's `problem_group`, or return `key` if it has none."""
    if not (problem.layout and problem.layout.group_column and problem.original):
        return key
    value = problem.original[problem.layout.group_column]
    is_missing = value != value or value in (None, [], {}) or not str(value).strip()  # NaN differs from itself
    return key if is_missing else _hash_group(value)


def compute_draw_key(problem: Problem, unrepaired: Row, serialised_row: bytes) -> int:
    """Hash the row without its repairs and context, so that a stored run's seeded sample stays the same."""
    if unrepaired.get("problem_group"):
        return _hash_group(unrepaired["problem_group"])
    raw_problem = Problem(problem.origin, unrepaired)
    value = unrepaired.get(raw_problem.find_first_column((*TEXT_COLUMNS, "messages")) or "")
    is_readable = type(value) is str and raw_problem.find_first_column(TEXT_COLUMNS) is not None
    is_readable |= type(value) is list and all(
        type(message.get(field)) is str for message in value for field in ("role", "content")
    )
    statement = raw_problem.statement if is_readable or (value is None and not problem.statement) else problem.statement
    return compute_key(statement, unrepaired.get("options"), problem.images, serialised_row)


def resolve_draws(keys: Any, groups: Any, draw_keys: Any) -> Any:
    """Return each row's draw: its draw key, unless that would split a group or merge unrelated rows."""
    if np.array_equal(keys, groups) and np.array_equal(keys, draw_keys):
        return draw_keys
    components = _label_components(keys, groups)
    pairs = np.unique(np.stack([components, draw_keys]), axis=1)

    def find_repeated(values: Any) -> Any:
        unique, counts = np.unique(values, return_counts=True)
        return unique[counts > 1]

    is_inconsistent = np.isin(components, find_repeated(pairs[0])) | np.isin(draw_keys, find_repeated(pairs[1]))
    return np.where(np.isin(components, components[is_inconsistent]), components, draw_keys)


def _label_components(keys: Any, groups: Any) -> Any:
    """Label each row with the smallest group in its connected component, where equal keys or groups link rows."""
    values, indices = np.unique(groups, return_inverse=True)
    order = np.argsort(keys, kind="stable")
    links = np.stack([indices[order[:-1]], indices[order[1:]]], axis=1)[keys[order[:-1]] == keys[order[1:]]]
    parents = np.arange(len(values))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = int(parents[index])
        return index

    for left, right in links[links[:, 0] != links[:, 1]].tolist():
        low, high = sorted((find_root(left), find_root(right)))
        parents[high] = low
    while not np.array_equal(parents, parents[parents]):
        parents = parents[parents]
    return values[parents[indices]]


def _hash_group(value: Any) -> int:
    return _hash_text(str(value).encode(errors="backslashreplace"))


def _hash_text(text: bytes) -> int:
    return int.from_bytes(
        hashlib.blake2b(text.translate(_LOWERCASE_TABLE, b" \t\r\n"), digest_size=8).digest(), signed=True
    )
