"""Parse a gold that is a JSON or Python list serialized as text, such as ["343"]."""

import ast
import json
from contextlib import suppress
from typing import Any

from rewards.checker.normalization import MAX_CHARACTERS


def parse_list_literal(text: str) -> list[Any] | None:
    """Return the list that `text` serializes, or None. A list without strings, such as [1, 2], is left as math."""
    text = text.strip()
    if text[:1] not in ("[", "(") or len(text) > MAX_CHARACTERS or not {'"', "'"} & set(text):
        return None
    with suppress(ValueError, RecursionError):
        items = json.loads(text)
        if all(item.isprintable() for item in items if isinstance(item, str)):  # an unescaped \frac decodes as \f
            return items
    source = text if "\\\\" in text else text.replace("\\", "\\\\")
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy prints an array without commas, which Python would parse as one concatenated string.
        items = ast.literal_eval(source.replace("' '", "', '").replace("'\n '", "', '"))
        return list(items) if isinstance(items, list | tuple) else None
    return None
