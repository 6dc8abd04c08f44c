"""Comparison and printing of settings whose credentials are redacted."""

import json
import re
from typing import Any

from grpo.config.loader import parse_override
from rewards.redaction import MARKER, WITHHELD, format_checksum_marker, redact_settings


def align_secrets(stored: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Return `stored`, by dotted key, without its credentials, and equal to `current` wherever only those differ.

    `current` is already redacted. `stored` may be from a release that redacted less, or from another environment.
    """
    aligned = {key: value for key, value in current.items() if value == WITHHELD}  # a credential may be added
    for stored_key, value in stored.items():
        ((key, redacted),) = redact_settings({stored_key: value}).items()
        key = stored_key if stored_key in current else key
        if key in current and (_matches_redacted(value, current[key]) or redacted == current[key]):
            aligned[key] = current[key]
        elif MARKER.search(repr(current.get(key))) and not MARKER.search(repr(redacted)):
            aligned[key] = format_checksum_marker(str(value))  # the current value has a credential, so this one may
        else:
            aligned[key] = redacted
    return aligned


def _matches_redacted(first: Any, second: Any) -> bool:
    """Return whether the values are equal, where WITHHELD on either side matches any credential."""
    if first == second or WITHHELD in (first, second):
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        keys = first.keys() | second.keys()
        return all(key in second and _matches_redacted(first.get(key), second[key]) for key in keys)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_matches_redacted, first, second))
    return (
        isinstance(first, str)
        and isinstance(second, str)
        and any(
            WITHHELD in pattern and re.fullmatch(r"[^\s&;]+".join(map(re.escape, pattern.split(WITHHELD))), text)
            for pattern, text in ((first, second), (second, first))
        )
    )


def redact_argument(argument: str) -> str:
    """Return a `key=value` argument with any credential redacted."""
    key, value = parse_override(argument)
    redacted = redact_settings({key: value})[key]
    if redacted == value:
        return argument
    return f"{key}={redacted if isinstance(redacted, str) else json.dumps(redacted, ensure_ascii=False, default=str)}"
