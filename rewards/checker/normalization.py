"""Text normalization: rewrite LaTeX, plain text and Unicode variants to one spelling before tokenization."""

import re
import unicodedata
from fractions import Fraction
from typing import Any

from rewards.checker.notation import BOLD_FONTS, NAMES, NON_BOLD_FONTS, SPACING
from rewards.checker.tree import ComplexityError

MAX_CHARACTERS = 5000
_COMMANDS = {*NAMES, *SPACING, *NON_BOLD_FONTS, *BOLD_FONTS}
_CONDITION = r"[xt] ?(?:[<>≤≥≠]|\\[lgn]eq?(?:slant)?)[^(),]{1,30}"  # a condition on a function's argument
_DOUBLE_ESCAPED = re.compile(r"\\\\([a-zA-Z]{2,})")
# (pattern, replacement) pairs, applied in order.
_REWRITES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\textsuperscript(?=\{)", "^"),
        (r"\\textsubscript(?=\{)", "_"),
        (r"\\textcirc\b", r"\\circ"),
        (r"\\q?quad(?=[a-zA-Z])", r"\g<0> "),
        (r"\\# ?\\#", " or "),
        (r"<su([pb])>([^<>]*)</su\1>", lambda match: f"{'^' if match[1] == 'p' else '_'}{{{match[2]}}}"),
        (r"(?<!\\)\\[()\[\]]|\\?\$|[£€¥₹]|\\(?:left|right)\.|\\textbackslash|\\(?:hspace|phantom)\{[^{}]*\}", " "),
        (r"\^?\{\s*\}", lambda match: "" if match.string[match.start() - 1 : match.start()] != "\\" else match[0]),
        (r"\^\s*(?:\{\s*\\circ\s*\}|\\circ\b)|(?<=\d)\s?\\circ\b(?!\s*[\w\\])|\^?\\(?:text)?degree\b", "°"),
        (r"\^\s*\{((?:\s*\\prime)+)\s*\}|\^\s*(\\prime)", lambda match: "'" * match[0].count("prime")),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|\\ )\s?(?=\d{3}(?!\d))", ""),
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (r"(?<=[\d}])\.(?= ?(?:\\right)?[)\]])", ""),
        (r"(?<![\d.^_])(?<!frac)(?<!frac )\d{1,3}(?: \d{3})+(?![\d/])", lambda match: match[0].replace(" ", "")),
        (r"(?<![\d.^_/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"(?<!\\)\\[,;:! ]|~|\\$|\\(?:displaystyle|q?quad)(?![a-z])", " "),
        (r"\\%", "%"),
        (r"\\(?:text)?color\{\w+\}|\\underline(?=\{[-\d.,]+\})|(?<=\d)\^\{?(?:\\text\{)?(?:st|nd|rd|th)\}*$", ""),
        (r"\(\s*(?:\\text\{\s?mod\s?\}|\\?mod\b)\s*(\w+)\)", r"\\pmod{\1}"),
        (r"&\s*(?==)|(?<=\\\\)\[\d+[a-z]{2}\]", ""),
        (r"\b(?:np|numpy|math|sympy)\.(?=[a-z])", ""),
        (r"\\arg\s*\\(max|min)", r"\\arg\1"),
        (r"(?<=\s)!=", "≠"),
        (r"(?<=[\d)\]])\s+x\s+(?=\d)", "*"),
        (r"(?<=[)\]])\s*[Uu]\s*(?=[(\[][^()\[\]]*,)", "∪"),
        (r"(?<=[-+(,\[ ])inf(?=\s*[,)\]])", "∞"),
        (r"\+/-", "±"),
        (r"^ ?(?:\\text\{ ?)?(?:Rs\.?|USD|EUR|GBP|INR|RMB)[ }]{0,3}(?=\d)", ""),
        (
            r"(?:\\left)?\\\{ ?\\begin\{(?:array|matrix)\}(?:\{[lcr]+\})?(.{0,999})\\end\{\w+\}(?= *$)",
            r"\\begin{cases}\1\\end{cases}",
        ),
        (
            rf"^([^=]+=.*[^A-Z ,]),? *(?:\(({_CONDITION})\)|(?:\\text\{{ ?for ?\}}|\bfor\b) *({_CONDITION})) *$",
            r"\1, \2\3",
        ),
        (r"(\.\d{0,6}?)(\d{1,6}?)\2{2,20} ?(?:\\[lc]?dots|\.\.\.)(?= ?$)", r"\1\\overline{\2}"),
        (r"^(\d+) ?(?:\\text\{ ?)?(?:R|remainder|余|(?:\\cdots ?|\.{3}){2})[ }]{0,3}(\d+)$", r"(\1, \2)"),
        (r"(\\text\{ ?[a-zA-Z]{1,20}) or ?\}", r"\1}\\text{ or }"),
        (r",? ?& ?(?:\\text)?\{ ?(?:if|for|when) ?\}|, ?&", "&"),
        (
            r"(?<![\d.])(\d{1,3}) ?° ?(\d\d?) ?'(?: ?(\d\d?(?:\.\d{1,9})?) ?(?:''|\"))?",
            lambda match: _join_angle(match),
        ),
        (r"^ ?\[([^\[\];]*,[^\[\];]*(?:;[^\[\];]+)+)\]", lambda match: _format_matrix(match[1])),
        (r"^ ?([\[\]])([^\[\],;]+[,;][^\[\],;]+)([\[\]]) ?$", lambda match: _format_interval(*match.groups())),
        (
            r"(?<![a-zA-Z])C(?:_\{?(\d+)\}?\^\{?(\d+)\}?(?![\d}])|\((\d+), ?(\d+)\))",
            lambda match: _format_binomial(match),
        ),
    ]
]
_SPECIAL_UNICODE = re.compile(r"[⁰¹²³⁴-⁹⁺⁻ⁿⁱᵀᴴ]+|[₀-₉₊₋ₐ-ₜᵢⱼ]+|[¼-¾⅐-⅞]|[①-⑳]+|[ℝℤℕℚℂℓϕϑ℃º]")
_UNICODE_SYMBOLS = {"ℓ": r"\ell ", "ϕ": r"\phi ", "ϑ": r"\vartheta ", "℃": "°C", "º": "°"}


def normalize_text(text: str) -> str:
    """Return `text` with canonical spellings, and without math delimiters or trailing punctuation."""
    if len(text) > MAX_CHARACTERS:
        raise ComplexityError(f"it is over {MAX_CHARACTERS:,} characters long")
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _SPECIAL_UNICODE.sub(_convert_unicode, text))
    text = " ".join(text.split())
    text = re.sub(r"(?<=[\w}]) ?\\q?quad (?=\w(?:_\w)? ?=)", ", ", text)
    if r"\equiv" in text or "≡" in text:  # in a congruence, mod gives the modulus and is not the remainder operator
        text = re.sub(r"\\b?mod\b", r"\\pmod", text)
    if r"\begin" not in text:  # undo double escaping, except in an environment, where \\ ends a row
        text = _DOUBLE_ESCAPED.sub(lambda match: match[0][1:] if match[1] in _COMMANDS else match[0], text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(".。,; ").strip()


def _join_angle(match: re.Match[str]) -> str:
    """Convert degrees, minutes and seconds to a fraction of degrees."""
    degrees = sum(Fraction(part or 0) / 60**index for index, part in enumerate(match.groups()))
    return rf"\frac{{{degrees.numerator}}}{{{degrees.denominator}}}°"


def _format_matrix(rows: str) -> str:
    """Convert MATLAB's "1, 2; 3, 4" to LaTeX."""
    return r"\begin{pmatrix}" + rows.replace(",", "&").replace(";", r"\\ ") + r"\end{pmatrix}"


def _format_interval(opener: str, bounds: str, closer: str) -> str:
    """Convert the ISO notation ]0, 1[ to (0, 1)."""
    return opener.replace("]", "(") + bounds + closer.replace("[", ")")


def _format_binomial(match: re.Match[str]) -> str:
    """Convert C_5^2 and C(5, 2) to a binomial coefficient. C_1^2 is a squared symbol, and is left unchanged."""
    total, chosen = filter(None, match.groups())
    is_binomial = (len(chosen), chosen) < (len(total), total) and total not in ("1", "2", "3")
    return rf"\binom{{{total}}}{{{chosen}}}" if is_binomial else match[0]


def _convert_unicode(match: re.Match[str]) -> str:
    """Convert to LaTeX the characters whose meaning NFKC would change, as it turns 2³ into 23."""
    normalized = unicodedata.normalize("NFKC", match[0])
    decomposition_tag = unicodedata.decomposition(match[0][0]).partition(" ")[0]
    if decomposition_tag == "<circle>":
        return ",".join(unicodedata.normalize("NFKC", item) for item in match[0])
    if decomposition_tag == "<fraction>":
        return r"\frac{" + normalized.replace("⁄", "}{") + "}"
    return (
        _UNICODE_SYMBOLS.get(match[0])
        or {"<super>": "^{%s}", "<sub>": "_{%s}"}.get(decomposition_tag, r"\mathbb{%s}") % normalized
    )
