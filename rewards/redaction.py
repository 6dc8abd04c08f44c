"""Redaction: replaces credentials in settings, messages and records with a marker.

Credentials found in settings are registered for the lifetime of the process, so that they are also recognised in
text that does not identify them, such as a reward's exception.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from rewards.credentials import Secret, Sensitivity, classify_name, classify_value, find_secrets, is_low_entropy

WITHHELD = "<withheld>"
# A value that is only possibly a credential gets a 16-bit checksum, so that a resume detects a change.
MARKER = re.compile(r"<withheld(?::[0-9a-f]{4})?>")
MAX_DEPTH = 100
MIN_LENGTH = 4  # of a credential that is searched for in other text
MIN_LOW_ENTROPY_LENGTH = 6  # the same, for a low-entropy credential
PREFIX_LENGTH = 8  # a credential that a message truncates is recognised by this many characters
_USER_KEYED_MAPPINGS = ("stages", "rubric", "when", "columns")  # mappings whose keys are the user's labels
_registered_secrets: set[str] = set()

Visitor = Callable[[str, Sensitivity, str], str]  # takes a string, its sensitivity and its key


class RedactedError(Exception):
    """An exception whose message is redacted on construction, so that it is safe to print anywhere."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redact_message(str(message)))


def register_secrets(settings: Any) -> None:
    """Make `redact_message` and `redact_records` recognise the credentials in `settings`."""
    _registered_secrets.update(_collect_secrets(settings))


def redact_settings(settings: Any) -> Any:
    """Return a redacted copy of `settings`, whose keys may be dotted. Registered credentials do not affect it."""
    literals = _read_environment_secrets().union(_collect_secrets(settings, only_certain=True))

    def redact_value(text: str, sensitivity: Sensitivity, _: str) -> str:
        if text in literals and sensitivity != Sensitivity.PUBLIC:
            return WITHHELD
        return _replace_spans(text, [*find_secrets(text, sensitivity), *_find_literals(text, literals, False)])

    return _map_strings(settings, redact_value)


def redact_message(text: str) -> str:
    """Redact an error or log message: the known credentials, and any text that has the format of one."""
    spans = [span for span in find_secrets(text) if span.is_certain or not _is_digest(text[span.start : span.end])]
    spans += _find_literals(text, _list_known_secrets(), True)
    return _replace_spans(text, [span._replace(is_certain=True) for span in spans])


def redact_records(records: Any) -> Any:
    """Redact data such as samples: only the known credentials are replaced, in strings at any depth."""
    literals = _list_known_secrets()

    def redact_value(value: Any) -> Any:
        if isinstance(value, str):
            return _replace_spans(value, _find_literals(value, literals, False))
        if isinstance(value, dict):
            return {name: redact_value(item) for name, item in value.items()}
        return list(map(redact_value, value)) if isinstance(value, list | tuple) else value

    return redact_value(records) if literals else records


def format_checksum_marker(text: str) -> str:
    """Return the marker with a 16-bit checksum of `text`."""
    return f"<withheld:{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:4]}>"


def _is_digest(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text))


def _map_strings(value: Any, visit: Visitor, path: tuple[str, ...] = ()) -> Any:
    """Apply `visit` to each key and string, and to each number that is long enough to be a credential."""
    if len(path) > MAX_DEPTH:
        raise ValueError(f"is nested over {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        label = value.get("name", value.get("key"))  # as in {name: Authorization, value: ...}
        return {
            visit(key, Sensitivity.PUBLIC, "") if isinstance(key, str) else key: _map_strings(
                item, visit, (*path, *str(label if key == "value" and isinstance(label, str) else key).split("."))
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_strings(item, visit, (*path, _get_item_name(value, index))) for index, item in enumerate(value)]
    sensitivity, name = _classify_path(path), path[-1] if path else ""
    if isinstance(value, str):
        return visit(value, sensitivity, name)
    if type(value) is int and sensitivity >= Sensitivity.LIKELY:
        is_credential_name = classify_name(name) == Sensitivity.CERTAIN or name.lower() == "pin"
        if abs(value) >= (10**3 if is_credential_name else 10**7):
            return visit(str(value), Sensitivity.CERTAIN, name)
    return value


def _get_item_name(items: list[Any] | tuple[Any, ...], index: int) -> str:
    """Return the flag or header that names the item at `index`, as in [--api-key, ...] or [Authorization, ...]."""
    previous = items[index - 1] if index else None
    if not (isinstance(previous, str) and re.fullmatch(r"[\w-]{1,64}", previous)):
        return ""
    is_flag = previous.startswith("--") and not str(items[index]).startswith("--")
    is_pair = len(items) == 2 and (previous == "Authorization" or not previous.isalpha())
    return previous if (is_flag or is_pair) and classify_name(previous) > Sensitivity.UNKNOWN else ""


@lru_cache(maxsize=4096)
def _classify_path(path: tuple[str, ...]) -> Sensitivity:
    sensitivity = Sensitivity.UNKNOWN
    for parent, name in zip(("", *path), path, strict=False):
        is_label = parent in _USER_KEYED_MAPPINGS and (parent == "stages" or classify_name(name) < Sensitivity.CERTAIN)
        if name and not is_label:
            sensitivity = classify_name(name, sensitivity)
    return sensitivity


def _collect_secrets(settings: Any, only_certain: bool = False) -> set[str]:
    secrets: set[str] = set()

    def collect_value(text: str, sensitivity: Sensitivity, name: str) -> str:
        if name.endswith("_env") and classify_name(name.removesuffix("_env")) > Sensitivity.SUSPECT:  # as `key_env`
            secrets.update(
                _split_secret(os.environ[text].strip() if text.isidentifier() and text in os.environ else "")
            )
        for span in find_secrets(text, sensitivity):
            secret = text[span.start : span.end]
            if span.is_certain or not (only_certain or is_low_entropy(secret)):
                secrets.update(_split_secret(secret))
        return text

    _map_strings(settings, collect_value)
    return secrets


def _split_secret(secret: str) -> set[str]:
    """Return `secret` and the parts that may be printed alone, such as a bearer token or the password of user:pw."""
    if MARKER.search(secret):
        return set()
    parts = {secret, unquote(secret), secret.rpartition(":")[2]}
    parts |= {word for word in secret.split() if not is_low_entropy(word)}
    return {part for part in parts if len(part) >= (MIN_LOW_ENTROPY_LENGTH if is_low_entropy(part) else MIN_LENGTH)}


def _list_known_secrets() -> frozenset[str]:
    return _read_environment_secrets().union(_registered_secrets)


def _read_environment_secrets() -> frozenset[str]:
    return frozenset().union(*(_find_variable_secrets(name, value) for name, value in os.environ.items()))


@lru_cache(maxsize=4096)
def _find_variable_secrets(name: str, value: str) -> frozenset[str]:
    """Return an environment variable's value if `name` is sensitive, and embedded credentials such as a password."""
    value = value.strip()
    secrets = [value[span.start : span.end] for span in find_secrets(value, Sensitivity.PUBLIC) if span.is_certain]
    is_certain = None if name in ("PWD", "OLDPWD") else classify_value(value, classify_name(name))
    if is_certain or (is_certain is not None and len(value) >= PREFIX_LENGTH):
        secrets.append(value)
    return frozenset().union(*map(_split_secret, secrets))


def _find_literals(text: str, literals: frozenset[str], is_message: bool) -> Iterator[Secret]:
    """Find `literals` in `text`. `is_message` adds truncated and low-entropy ones, which data may contain by chance."""
    for literal in _expand_literals(literals, is_message):
        needle = literal[:PREFIX_LENGTH] if is_message else literal
        start = text.find(needle)
        while start >= 0:
            end = start + len(needle)
            while end - start < len(literal) and text[end : end + 1] == literal[end - start]:
                end += 1
            is_delimited = not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())
            if is_delimited or (end - start == len(literal) >= PREFIX_LENGTH and not is_low_entropy(literal)):
                yield Secret(start, end, True)
            start = text.find(needle, end)


@lru_cache(maxsize=16)
def _expand_literals(literals: frozenset[str], is_message: bool) -> frozenset[str]:
    """Return `literals` with their URL-encoded, JSON-escaped and repr-escaped forms."""
    encoders: list[Callable[[str], str]] = [
        str,
        partial(quote, safe="", errors="replace"),
        partial(quote_plus, errors="replace"),
        lambda text: json.dumps(text)[1:-1],
        lambda text: repr(text)[1:-1],
    ]
    return frozenset(encode(text) for text in literals if is_message or not is_low_entropy(text) for encode in encoders)


def _replace_spans(text: str, spans: Iterable[Secret]) -> str:
    """Replace `spans` with markers, merging those that overlap. Existing markers are kept."""
    merged: list[Secret] = []
    for span in sorted(span for span in spans if not MARKER.fullmatch(text, span.start, span.end)):
        if merged and span.start < merged[-1].end:
            last = merged.pop()
            span = Secret(last.start, max(last.end, span.end), last.is_certain or span.is_certain)
        merged.append(span)
    pieces, position = [], 0
    for start, end, is_certain in merged:
        pieces += [text[position:start], WITHHELD if is_certain else format_checksum_marker(text[start:end])]
        position = end
    return "".join([*pieces, text[position:]])
