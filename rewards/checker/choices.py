"""Multiple-choice questions: parse the options, and extract the option letters from a gold or an answer."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from rewards.checker.prose import strip_text_commands

Options = Mapping[str, Any] | Sequence[Any]
_SINGLE_LETTER = r"[(\[]?[A-J][)\]]?"
_LETTER_SEQUENCE = (
    rf"{_SINGLE_LETTER}(?:(?!(?<=\)) [A-J](?!\)))(?:[\s,;、/&]|\band\b|\bor\b|[和或]){{0,6}}{_SINGLE_LETTER}){{0,9}}"
)
_MENTION = re.compile(rf"(?<![A-Za-z\d\\_^']){_LETTER_SEQUENCE}(?![A-Za-z\d_^=('])")
# A capital letter may also be a point, a constant or a word. Its prefix and suffix disambiguate it.
_CHOICE_PREFIX = re.compile(
    r"(?:^|[.。:]|\b(?:options?|choices?|letter|answer|is|be|choose|pick|select|with|so|hence|thus|therefore|or|maybe|also)"
    r"|[选项是为或])(?:\W{0,3}(?<!-)| - )$",
    re.IGNORECASE,
)
_CHOICE_SUFFIX = re.compile(
    r"$|[.:,;!。一-鿿]| (?!- [A-J]\b)[-(\d\\]| (?:because|since|as|for|or|and)\b"
    r"| (?:is|are) (?:the |our )?(?:correct|right|answer|best)"
)
_NEGATION_BEFORE = re.compile(
    r"(?:\bnot|n't|\beliminate|\bexclude|\bexcept|\brule out|不是|不选|排除)\W?(?:be )?(?i:option |choice |选项)?$"
)
_NEGATION_AFTER = re.compile(r" (?:is|are)(?: not| wrong| incorrect| false|n't)|[是项]?[不错]")
OPTION_LABEL = re.compile(r"^(?:\\text\w*\s?\{\s?)?(?:\(([A-J])\)|([A-J])[).])\s?\}?\s*(?=\S)")


def _strip_markup(text: str) -> str:
    return " ".join(re.sub(r"\\math(?:bf|it|sf)|[{}*\"`]", "", strip_text_commands(text)).split())


def parse_gold_letters(gold: str) -> frozenset[str]:
    """Return the option letters of a gold that contains nothing else. Several, as in "ACD", must be alphabetical."""
    text = _strip_markup(gold)
    letters = re.findall("[A-J]", text)
    is_symbol = re.search(r"\\math(?!rm)", gold)
    is_choice = len(text) < 30 and re.fullmatch(_LETTER_SEQUENCE, text) and letters == sorted(set(letters))
    return frozenset(letters if is_choice and not is_symbol else ())


def extract_chosen_letters(answer: str, has_options: bool) -> frozenset[str]:
    """Return the option letters in the last sentence that chooses any.

    If they are alternatives, as in "B or C", the set also contains "or", so that it equals no gold.
    """
    text = re.sub(r"^A: (?=\S)", "", _strip_markup(answer))  # base models often start a response with "A:"
    # Without options, a later letter such as h is more likely a variable.
    if re.fullmatch(r"\(?[a-j]\)?" if has_options else r"\(?[a-e]\)?", text):
        text = text.upper()
    chosen: list[str] = []
    end = 0
    for mention in _MENTION.finditer(text):
        before, after = text[max(0, mention.start() - 30) : mention.start()], text[mention.end() :]
        is_label = mention[0][-1] in ")]" and not re.search(r"\w$", before, re.ASCII)
        is_chosen = (
            is_label
            or (_CHOICE_PREFIX.search(before) and _CHOICE_SUFFIX.match(after))
            or re.match(r"\. .*\b[A-J]\. ", after)
        )
        if not is_chosen or _NEGATION_BEFORE.search(before) or _NEGATION_AFTER.match(after):
            continue
        gap = text[end : mention.start()]
        if re.search(r"\w\w[.。] ?\w|。", gap) and not re.search(r"\b(?:or|also|maybe)\b", gap[-20:], re.IGNORECASE):
            chosen = []
        elif chosen and text[end - 1] == ")" and not re.search(r"\b(?:or|also|maybe|so)\b|或", gap) and not is_label:
            continue  # part of the chosen option's own text
        is_hedge = re.search(r"or|或|/|([A-J])\1", mention[0]) or (bool(chosen) and re.search(r"(?i:\bor\b)|或", gap))
        chosen += re.findall("[A-J]", mention[0])
        if is_hedge:
            chosen.append("or")
        end = mention.end()
    return frozenset(chosen)


def parse_options(options: Options | None) -> dict[str, str]:
    """Return {letter: text} from a mapping, or from a list whose items may start with their letter."""
    if isinstance(options, Mapping):
        return {str(letter).upper(): str(text) for letter, text in options.items() if text is not None}
    if not isinstance(options, list | tuple):
        return {}
    return {
        letter: re.sub(rf"^\(?{letter}[).:]\s+", "", str(text))
        for letter, text in zip(ascii_uppercase, options, strict=False)
    }
