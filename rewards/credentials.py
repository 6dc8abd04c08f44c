"""Credential detection, by the name of a setting and by the format of its value."""

import os
import re
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple


class Sensitivity(IntEnum):
    """How likely a name makes it that its value is a credential. `find_secrets` searches the value at every level."""

    PUBLIC = 0  # `revision`, `pattern`: a random-looking string is expected
    UNKNOWN = 1
    SUSPECT = 2  # a header, a query parameter, `key_phrase`: any high-entropy value may be a credential
    AMBIGUOUS = 3  # `key`, `tokens`: any high-entropy value is a credential
    LIKELY = 4  # `github_token`: as AMBIGUOUS, and a low-entropy word may be a credential too
    CERTAIN = 5  # `password`, `api_key`


class Secret(NamedTuple):
    """The span of a credential in a text. Unless `is_certain`, it may be an ordinary value that affects the run."""

    start: int
    end: int
    is_certain: bool


_CERTAIN_WORD = re.compile(
    r"\w*(?:password|passwd|passphrase|passcode|secret|credential)|pwd|pw|cred|mnemonic|authori[sz]ation|bearer|cookie|jwt"
    r"|(?:api|access|auth|secret|private|hf|refresh|session|licen[cs]e|subscription|account|signing)(?:key|token)"
)
_WEAK_WORD = re.compile(
    r"(?!(?:mon|hot|tur|hoc)key)\w*(?:key|token)|pass|o?auth|pat|pin|sig|sas|otp|hmac|login|webhook|authentication|sessionid"
)
# As the last word of a name, these describe or locate a value: `key_env`, `token_file`, `secret_word`.
_DESCRIPTORS = frozenset(
    """env var variable file path dir directory root name label type kind mode method column field pattern regex word
    number count length limit budget rate weight template prompt prefix suffix""".split()
)
_PUBLIC_WORDS = _DESCRIPTORS - {"env"} | frozenset(
    """model adapter tokenizer revision commit branch version sha hash digest checksum id seed split config system
    target problem solution answer stop alphabet char character accept agent encoding language wandb""".split()
)
# With `key` or `token`, these name a column or a string: `answer_key`, `eos_token`, `label_key: score`.
_ORDINARY_WORDS = frozenset(
    """answer solution gold target label score reward metric result output input prompt question problem completion
    response content text message column field row data dict json sort group primary foreign cache index id task test
    required expected allowed banned forbidden eos bos pad unk sep cls mask stop start end begin open close think
    thinking reasoning special image step positive negative good bad yes no true false max min num new first second last
    final meta none basic bearer""".split()
)
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_LOW_ENTROPY_WORD = re.compile(
    r"[A-Z]?[a-z]{0,12}|[A-Z]{1,3}|[a-z]{1,12}(?:_[a-z]{0,12}\d{0,2})+|v?-?\d{1,5}(?:[.-]\d{1,4})*|[^\x00-\x7f]+"
)
_MARKUP = re.compile(r"<.*>|\[/?\w+\]|\{[a-z_]*\}|\$\{\w+\}|\$[A-Z_]+|\\[a-z]+.*|[A-Za-z ]+:|[\W_]*", re.S)
_PATH_PREFIXES = ("/", "./", "../", "~/")

# In each pattern, group 1 is the credential.
_CREDENTIAL_PATTERNS = [
    re.compile(
        r"(?<![A-Za-z0-9_-])((?:sk-|[sr]k_(?:live|test)_|xox[a-z]-|glpat-|github_pat_|wandb_v1_|pypi-A|ya29\.)[\w.-]{11,}\w"
        r"|(?:hf|gh[pousr]|gsk|npm|r8|tgp_v1)_[A-Za-z0-9]{16,}|(?:xai|nvapi|pplx|tvly)-(?=\w*\d)[\w-]{20,}"
        r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{2,}\.[\w-]*)"
    ),
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|\Z))", re.S),
    # A URL's user information, also after it was normalised as a path, or with a slash in its password.
    re.compile(r"""\w:/{1,2}([^\s/"]{1,512}|[^\s/:]{0,128}:(?!\d+/)[^\s"@]{1,512})@"""),
    re.compile(r"""(?<![^\s"'=])[\w.-]{1,64}:([^\s/"']{1,512})@(?:[A-Za-z]|(?:\d+\.){3})"""),  # user:password@host
    re.compile(r"""(?i);\s?(?:password|pwd)=([^;"'\n]+)"""),  # in a connection string, it may contain spaces
    re.compile(r"""(?<!\S)(?:-u|--user)[ =]["']?[^\s:]{1,128}:([^\s"']+)"""),
    re.compile(r"""\bBearer +(?![a-z]{1,12}\b(?![-_.]\w))(\w[^\s"',;}\]]*)"""),
    re.compile(r"""\bCookie: *(\w+=[^\n"']+)"""),
]
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>-{0,2}[A-Za-z_][\w-]{0,63})(?P<separator>\\?["'] ?: *|: *| ?= ?|(?<=\w) +(?!-))"""
)
_VALUE = re.compile(
    r"""\\?"([^"\n]*?)(?:\\?"|$)|'([^'\n]*)"""
    r"""|(\{[^{}\s]*\}|(?:(?:Bearer|Basic|Token) +)?[^\s"'`,;&(\[\\.][^\s"'`,;&}\]]*)""",
    re.M,
)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_LONG_WORD = re.compile(r"[\w+/=.~:-]{16,}", re.A)


@lru_cache(maxsize=4096)
def classify_name(name: str, inherited: Sensitivity = Sensitivity.UNKNOWN) -> Sensitivity:
    """Return the sensitivity of `name`. `inherited` is that of the mapping that contains it."""
    raw_words = [word.lower() for word in _WORDS.findall(name) if not word.isdigit()] or [""]
    words = [word if word.endswith(("ss", "sas")) else word.removesuffix("s") for word in raw_words]
    last_word = words[-1]
    pairs = [first + second for first, second in zip(["", *words], words, strict=False)]
    is_certain = [any(map(_CERTAIN_WORD.fullmatch, forms)) for forms in zip(words, pairs, strict=True)]
    has_weak_word, is_ordinary = any(map(_WEAK_WORD.fullmatch, words)), not _ORDINARY_WORDS.isdisjoint(words)
    is_descriptor = last_word in _DESCRIPTORS or last_word == "error"  # as in `KeyError: 'answer'`
    if is_descriptor and (any(is_certain) or has_weak_word or inherited > Sensitivity.UNKNOWN):
        return Sensitivity.UNKNOWN
    if is_certain[-1]:
        sensitivity = Sensitivity.CERTAIN
    elif any(is_certain):
        sensitivity = Sensitivity.LIKELY
    elif _WEAK_WORD.fullmatch(last_word) and not is_ordinary:
        is_generic = words == ["key"] or raw_words[-1] in ("keys", "tokens")
        sensitivity = Sensitivity.AMBIGUOUS if is_generic else Sensitivity.LIKELY
    elif (
        (has_weak_word and not is_ordinary)
        or last_word == "header"
        or name.lower().startswith("x-")
        or "session" in words
    ):
        sensitivity = Sensitivity.SUSPECT
    elif last_word in _PUBLIC_WORDS and inherited <= Sensitivity.SUSPECT:
        return Sensitivity.PUBLIC if inherited <= Sensitivity.UNKNOWN else Sensitivity.UNKNOWN
    else:
        sensitivity = Sensitivity.UNKNOWN
    return max(sensitivity, inherited)


def is_low_entropy(text: str) -> bool:
    """Return whether `text` has only markup, short words and small numbers, unlike any generated credential."""
    words = (word.strip("\"'.,:;!?()#*") for word in re.split(r"[\s/]+", text))
    return all(_LOW_ENTROPY_WORD.fullmatch(word) or _MARKUP.fullmatch(word) for word in words)


def classify_value(value: str, sensitivity: Sensitivity) -> bool | None:
    """Return True if all of `value` is a credential, False if it may be one, and None otherwise."""
    if sensitivity <= Sensitivity.UNKNOWN or not value or re.fullmatch(r"\$\{\w+\}|\{[a-z_]+\}", value):
        return None
    if value.startswith(_PATH_PREFIXES) and (Path(value).suffix or os.path.exists(value)):
        return None
    if sensitivity == Sensitivity.CERTAIN:
        return True
    is_formula = sensitivity == Sensitivity.SUSPECT and re.search(r"[<>^\\(){}|]", value)
    if len(value) < 4 or is_formula or _MARKUP.fullmatch(value):
        return None
    if not is_low_entropy(value):
        return sensitivity > Sensitivity.SUSPECT
    is_ordinary = " " in value or not _ORDINARY_WORDS.isdisjoint(value.lower().split("_"))
    return False if sensitivity == Sensitivity.LIKELY and not is_ordinary else None


def find_secrets(text: str, sensitivity: Sensitivity = Sensitivity.UNKNOWN) -> Iterator[Secret]:
    """Yield the spans that are credentials or may be. They can overlap."""
    if (is_certain := classify_value(text, sensitivity)) is not None:
        yield Secret(0, len(text), is_certain)
    for pattern in _CREDENTIAL_PATTERNS:
        yield from (Secret(*match.span(1), True) for match in pattern.finditer(text))
    yield from _find_assigned_secrets(text)
    for word in _LONG_WORD.finditer(text):
        is_url = "://" in word[0]
        if is_url or not (sensitivity == Sensitivity.PUBLIC or word[0].startswith((*_PATH_PREFIXES, "sha256:"))):
            yield from _find_random_spans(word, is_url)


def _find_assigned_secrets(text: str) -> Iterator[Secret]:
    """Find `name=value` credentials in a query, connection string, header, command line, JSON or dict repr."""
    covered_end = 0
    for match in _ASSIGNMENT.finditer(text):
        name, separator = match["name"], match["separator"]
        if match.end() < covered_end or (separator.isspace() and not name.startswith("--")):
            continue
        is_query = separator == "=" and text[match.start() - 1 : match.start()] in ("?", "&")
        sensitivity = classify_name(name, Sensitivity.SUSPECT if is_query else Sensitivity.UNKNOWN)
        if separator.strip() == ":" and name.isalpha() and name != "Authorization":  # it may be a sentence
            sensitivity = min(sensitivity, Sensitivity.AMBIGUOUS)
        value = _VALUE.match(text, match.end(), match.end() + 8192) if sensitivity > Sensitivity.UNKNOWN else None
        if (
            value
            and value.lastindex
            and (is_certain := classify_value(value[value.lastindex], sensitivity)) is not None
        ):
            covered_end = value.end()
            yield Secret(*value.span(value.lastindex), is_certain)


def _find_random_spans(word: re.Match[str], is_url: bool) -> Iterator[Secret]:
    """Find random strings. Outside a URL, the span covers the entire word, which may be base64 or have a prefix."""
    pattern = r"[\w-]{16,}" if is_url else r"[\w+/.-]{15,}[\w+/]=*"
    for part in re.finditer(pattern, word[0]):
        substrings = re.findall(r"[A-Za-z0-9]{16,}", part[0])
        if not part[0].startswith(_PATH_PREFIXES) and (
            _UUID.search(part[0]) or any(map(_is_random_string, substrings))
        ):
            yield Secret(word.start() + part.start(), word.start() + part.end(), False)


def _is_random_string(text: str) -> bool:
    """Distinguish random text from an identifier such as Qwen2ForCausalLM, which has few digits and case changes."""
    chunks = _WORDS.findall(text)
    number_count = sum(chunk.isdigit() for chunk in chunks)
    return number_count >= (2 if len(text) >= 24 else 3) or (len(chunks) >= 7 and len(text) < 3 * len(chunks))
