"""Gold answers: formatting them as text for the checker, and detecting placeholders and corrupted values."""

import math
import re
from typing import Any

from grpo.data.values import InvalidRowError, LiteralFloat, NarrowFloat, PythonObject

# In JSON, \frac with one backslash is a form feed and "rac".
_UNESCAPED_LATEX = re.compile(
    "(?:\f(?:rac|orall)|\b[a-z]+|\t(?:ext[a-z]*|imes|heta|frac|an|au|ilde)|\r(?:ight|ho)|\\A\n(?:u|abla))(?![a-z])"
)
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_CORRUPTED_GOLD = re.compile(
    r"-?\d[.,]\d{4,5}E\+\d\d+|#(?:N/A|VALUE!|REF!|DIV/0!|NAME\?|NUM!)|\['.*'\]"
    rf"|(?i:\d\d?[-.]{_MONTH}|{_MONTH}-\d\d)"
)
_CORRUPTED_CELL = re.compile(r'\d{4}-\d\d-\d\d 00:00:00|="[^"]*"')  # outside a table, these may be intentional
_PLACEHOLDER = re.compile(
    r"[\s(\[<$]*(?:proof|prove[dn]?|q\.?e\.?d|n/a|<na>|tb[ad]|todo|not ?found|not (?:provided|available)|omitted"
    r"|(?:see|refer to) (?:the )?(?:solution|proof|explanation|analysis|above|below)"
    r"|(?:证明|答案)?(?:略|见解析|见详解)|证明)"
    r"[\s)\]>$.。]*",
    re.I,
)


def format_gold(gold: Any) -> Any:
    """Convert numbers in `gold` to text, keeping the literal from the source file."""
    if type(gold) is str or gold is None or isinstance(gold, bool | dict):
        return gold
    if isinstance(gold, list):
        return list(map(format_gold, gold))
    if isinstance(gold, PythonObject):
        return {"python_type": gold.type_name}  # the checker rejects a mapping, and logs can store one
    if isinstance(gold, LiteralFloat):
        return gold.text
    return gold if isinstance(gold, float) and math.isnan(gold) else str(gold)


def is_placeholder_gold(gold: Any) -> bool:
    """Return whether `gold` is a placeholder such as "proof" or "N/A"."""
    gold = gold[0] if type(gold) is list and len(gold) == 1 else gold
    return type(gold) is str and len(gold) < 40 and bool(_PLACEHOLDER.fullmatch(gold))


def describe_damaged_gold(gold: Any, is_table: bool) -> str | None:
    """Return an error message if a spreadsheet or pandas appears to have converted `gold`, or else None."""
    for text in gold if type(gold) is list else [gold]:
        may_match = type(text) is str and (len(text) < 40 or "['" in text)  # skips most worked solutions
        if may_match and (_CORRUPTED_GOLD.fullmatch(text.strip()) or (is_table and _CORRUPTED_CELL.fullmatch(text))):
            return (
                f"the answer {text:.60} looks like the result of a spreadsheet's or pandas' type conversion. Save the "
                "column as text, or write the answer in LaTeX if it is correct"
            )
    return None


def check_escapes(text: str, name: str) -> None:
    """Raise InvalidRowError if JSON parsing has turned a LaTeX command in `text` into a control character."""
    may_match = "\f" in text or "\b" in text or "\t" in text or "\r" in text or text.startswith("\n")
    if may_match and (match := _UNESCAPED_LATEX.search(text)):
        raise InvalidRowError(
            f"`{name}` contains the control character {match[0][0]!r} before {match[0][1:]!r}. "
            "In JSON, write each LaTeX backslash twice"
        )


def check_gold_value(gold: Any, name: str, has_semicolons: bool) -> None:
    """Validate `gold` as the reader produced it. `has_semicolons` is true for a semicolon-delimited table."""
    if type(gold) is str:
        if not gold.isdigit():
            _check_gold_text(gold, name, has_semicolons)
    elif type(gold) is list:
        for item in gold:
            check_gold_value(item, name, False)
    elif type(gold) is float or type(gold) is NarrowFloat:
        _check_precision(gold, name)


def _check_precision(gold: float, name: str) -> None:
    """Reject a float above 2**bits that uses all of its digits, because it is probably a rounded integer."""
    bits = gold.bits if isinstance(gold, NarrowFloat) else 53
    digits = format_gold(gold).partition("e")[0].replace(".", "").strip("-0") if math.isfinite(gold) else ""
    if abs(gold) > 2**bits and len(digits) > (bits - 1) * math.log10(2):
        raise InvalidRowError(
            f"`{name}` is stored as a float, which has rounded it to {gold:.0f}. Save the column as text"
        )


def _check_gold_text(gold: str, name: str, has_semicolons: bool) -> None:
    check_escapes(gold, name)
    if has_semicolons and re.fullmatch(r"\s*[-−]?[\d.\s]*\d,\d+\s*%?", gold):
        raise InvalidRowError(
            f"in a file with semicolons, the comma of the answer {gold} may be a decimal point. "
            "Write a decimal with a point, thousands with no comma, and a list with a space after each comma"
        )
