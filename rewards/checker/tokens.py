"""The tokenizer for normalized text, and functions that split text into list items or numbered parts."""

import re
from typing import NamedTuple

from rewards.checker.notation import BARE_NAMES, BOLD_FONTS, GREEK, NAMES, NON_BOLD_FONTS, SPACING

OPENERS = frozenset({"(", "[", "{", r"\{", "⌊", "⌈", "⟨"})
CLOSERS = frozenset({")", "]", "}", r"\}", "⌋", "⌉", "⟩"})

_TOKEN = re.compile(
    r"\\(?:begin|end)\s*\{\w+\*?\}|\\[a-zA-Z]+|\\.|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[a-zA-Z]+|\*\*|[<>=:]=|或者|\S"
)
_PART_LABEL = re.compile(
    r"(?:^|(?<=[\s,;，；$])|\\q?quad )(?:\\text\{ ?)?[(（]([1-9a-f]|i{1,3}|I{1,3}|[ⅠⅡⅢ])[)）](?: ?\})?"
)
_PART_SEQUENCES = ("1 2 3 4 5 6 7 8 9", "a b c d e f", "i ii iii", "ⅰ ⅱ ⅲ")
_NAMES_BY_LENGTH = sorted((name for name in BARE_NAMES if name.isascii() and len(name) > 2), key=len, reverse=True)
_CONCATENATED_NAME = re.compile(
    "|".join([*(name for name in _NAMES_BY_LENGTH if name not in ("and", "eta")), "^ln", "."])
)


class Token(NamedTuple):
    """A canonical name or a numeral, and whether it is in a bold font."""

    text: str
    bold: bool = False


def tokenize(text: str) -> list[Token]:
    """Split normalized `text` into tokens. Font and spacing commands are dropped, but bold is recorded."""
    if "||" in text and "|" not in text.replace("||", ""):
        text = text.replace("||", "‖")
    tokens: list[Token] = []
    groups: list[tuple[int, bool]] = []  # for each open brace: its index, and the bold state outside it
    is_bold = is_next_bold = is_upright = False
    for lexeme in _TOKEN.findall(text.replace("...", r"\dots ")):
        name = lexeme[1:] if lexeme[0] == "\\" and lexeme[1:].isalpha() else lexeme
        if name != lexeme and (name in SPACING or name in NON_BOLD_FONTS or name in BOLD_FONTS):
            is_bold, is_next_bold = is_bold or name == "bf", is_next_bold or name in BOLD_FONTS
            is_upright = name in NON_BOLD_FONTS
            continue
        if lexeme == "{":
            groups.append((len(tokens), is_bold))
            is_bold = is_bold or is_next_bold
            tokens.append(Token("{"))
        elif lexeme == "}" and groups:
            start, is_bold = groups.pop()
            # Drop the braces around a single name, so that \mathrm{diag}(x) is parsed as diag(x).
            if len(tokens) == start + 2 and not is_number(tokens[-1].text):
                del tokens[start]
            else:
                tokens.append(Token("}"))
        elif lexeme.isascii() and lexeme.isalpha():
            is_name = lexeme in BARE_NAMES or (
                is_upright and lexeme in ("Re", "Im", "Pr", "rank", "sign", "trace", "argmax")
            )
            names = [lexeme] if is_name else _CONCATENATED_NAME.findall(lexeme)
            tokens += [Token(NAMES.get(part, part), is_bold or is_next_bold) for part in names]
        else:
            tokens.append(Token(NAMES.get(name, lexeme), is_bold or is_next_bold))
        is_next_bold, is_upright = False, is_upright and lexeme == "{"
    return _pair_bars(tokens)


def split_items(text: str) -> list[str]:
    """Split `text` at top-level semicolons, or at top-level commas if it has no semicolon, and at "and"."""
    items, depth, start = [], 0, 0
    has_semicolon = re.search(r"(?<!\\);", text)
    for delimiter in re.finditer(r"\\?[{}]|[()\[\]]|(?<!\\)[,;](?:\s*and\b)?|\\text\{ ?and ?\}|\band\b", text):
        if delimiter[0] in OPENERS:
            depth += 1
        elif delimiter[0] in CLOSERS:
            depth -= 1
        if depth == 0 and delimiter[0] not in CLOSERS and not (delimiter[0] == "," and has_semicolon):
            items.append(text[start : delimiter.start()])
            start = delimiter.end()
    return [item.strip() for item in [*items, text[start:]] if item.strip()]


def split_parts(text: str) -> list[str]:
    """Return the parts of "(1) x = 2; (2) 5" or "(a) 2 (b) 5", or [] unless the labels are consecutive from 1 or a."""
    prefix, *segments = _PART_LABEL.split(text)
    labels, parts = " ".join(segments[::2]).lower(), [part.strip().rstrip(",;，；. ") for part in segments[1::2]]
    is_sequence = len(parts) > 1 and any(f"{sequence} ".startswith(f"{labels} ") for sequence in _PART_SEQUENCES)
    is_complete = all(re.search(r"\w", part) and not re.search(r"^[*/^=]|[-+*/^=]$|^and$|^or$", part) for part in parts)
    return parts if is_sequence and is_complete and not prefix.strip("$ ") else []


def is_number(text: str) -> bool:
    """Return whether the token `text` is a numeral."""
    return text.isascii() and (text[:1].isdigit() or (text[:1] == "." and len(text) > 1))


def is_symbol(text: str) -> bool:
    """Return whether the token `text` is a letter or a named symbol such as infty."""
    return text in GREEK or (len(text) == 1 and text.isalpha())


def _pair_bars(tokens: list[Token]) -> list[Token]:
    """Mark each | and ‖ as opening or closing. A bar with no partner in its brackets becomes "mid", as in P(A|B)."""
    open_bars: list[list[int]] = [[]]  # for each open bracket, the indices of its unclosed bars
    unpaired = []
    for index, (text, _) in enumerate(tokens):
        if text in OPENERS:
            open_bars.append([])
        elif text in CLOSERS and len(open_bars) > 1:
            unpaired += open_bars.pop()
        elif text in ("|", "‖"):
            previous = tokens[index - 1].text
            follows_operand = (
                previous in CLOSERS or previous[-1] in ">'!*" or is_number(previous) or is_symbol(previous)
            )
            if open_bars[-1] and follows_operand and tokens[open_bars[-1][-1]].text == "<" + text:
                open_bars[-1].pop()
                tokens[index] = Token(text + ">")
            else:
                open_bars[-1].append(index)
                tokens[index] = Token("<" + text)
    for index in unpaired + [index for bars in open_bars for index in bars]:
        tokens[index] = Token("mid")
    return tokens
