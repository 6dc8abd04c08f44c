"""Natural-language answers: find the mathematical values in a sentence, and normalize answers that are words."""

import re
from itertools import pairwise
from typing import NamedTuple

from rewards.checker.notation import BARE_NAMES, MAGNITUDES, NUMBER_WORDS
from rewards.checker.units import UNIT_WORDS

_TEXT_COMMAND = re.compile(r"\\(?:text(?:rm|normal|bf|it)?|mathrm|mbox)\s*\{([^{}]*)\}")
_DELIMITED = (
    r"\$\$[^$]+\$\$|(?<!\\)\$(?!\d[\d,.]*[,.]?\s+[a-zA-Z]{2})[^$\n]+\$(?!\d)|\\\(.{1,999}?\\\)|\\\[.{1,999}?\\\]"
)
_SEGMENT = re.compile(
    rf"(?P<math>{_DELIMITED})|(?P<command>\\(?:begin|end)\{{\w+\}}|\\[a-zA-Z]+|_\{{\w+\}})"
    r"|(?P<speed>(?<=\d )(?:(?:kilo)?met(?:er|re)s|km|miles|feet) per (?:second|minute|hour)\b)"
    r"|(?P<word>[a-zA-Z]{2,}(?:['’][a-z]+)?|\b[aAI](?= [a-z]{2})|\bA:|[一-鿿]+)"
    r"|(?P<stop>[\n。？?]| — |[.!:](?=\s|$)(?<! :)|：|\*\*(?![\d(-])|(?<![\w)])\*\*)",
    re.DOTALL,
)
_UNIT_WORD = re.compile(f"{UNIT_WORDS}|percent|(?i:{'|'.join(MAGNITUDES)})")
_CONJUNCTION = re.compile(r"\W*(?:[a-z]+\W+)?(?:and|和|与|且|及)?\W*")
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively)\b|或", re.IGNORECASE)
_MODIFIED_BEFORE = re.compile(
    r"(?:\bnot|n['’]t|\bcannot|\bnever|\bthan|\bat (?:least|most)|\bup to|\bexcept|\bover|\bunder|\babove|\bbelow"
    r"|\b(?:root|square|cube|half|third|quarter|multiple|factor|power|log|reciprocal|out)s? of|\bremainder|\bplus"
    r"|\bor|\bbut|\btwice|\bsqrt of|\d to|或|不超过"
    r"|不是|不为|不等于|[大小]于|至[少多]|根号|分之)(?:\s+(?:be|equal|to|or|for|exactly))*\W*$",
    re.IGNORECASE,
)
_MODIFIED_AFTER = re.compile(
    r"\W*(?:or\b|或|以[上下]|分之|is (?:wrong|incorrect|not)|squared|cubed|factorial|and an? (?:half|quarter|third)"
    r"|and up\b|below zero|at (?:most|least)|(?:less|more) than|if\b|(?!months)\w+ths|tens\b|\w+illions|halves|thirds"
    r"|(?:to|out of|remainder|over|plus|minus|times|divided by) \W?\d)",
    re.IGNORECASE,
)
_NEGATION = re.compile(r"\b(?:not|never|cannot|neither)\b|n['’ ]t\b|不")
_CLAUSE_END = re.compile(r"\s*(?:[a-z]+\s*)?(?:$|[.,;。，]|and\b)")
_NAMED_SETS = dict.fromkeys(["all real numbers", "all reals", "any real number", "全体实数"], r"\mathbb{R}")
_DENOMINATORS = {"third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "eighth": 8, "tenth": 10}
_SPELLED_FRACTION = re.compile(rf"({'|'.join(NUMBER_WORDS)})[ -]({'|'.join(_DENOMINATORS)})s?")
_SYNONYMS = {"true": "yes", "false": "no", "是": "yes", "否": "no", "对": "yes", "错": "no", "dne": "does not exist"}
_NO_SOLUTION = re.compile(
    r"emptyset|varnothing|none|empty set|无解|(?:there (?:is|are|exists?) )?no (?:real |such )?solutions?(?: exists?)?"
)


class MathSpan(NamedTuple):
    """A mathematical expression in a text, with its start and end indices."""

    text: str
    start: int
    end: int


def strip_text_commands(text: str) -> str:
    r"""Replace each \text{...} or similar command by its content."""
    return _TEXT_COMMAND.sub(r" \1 ", text)


def has_words(text: str) -> bool:
    """Return whether `text` contains a word that is not a function name or a product of a few symbols."""
    words = re.findall(
        r"(?<![\\a-zA-Z])[a-zA-Z]{2,}|[一-鿿]+", re.sub(r"[_^]\s*\{[^{}]*\}|\\(?:begin|end)\{\w+\}", "", text)
    )
    return any(_is_word(word) for word in words if word not in BARE_NAMES and word not in ("或", "和", "且"))


def _is_word(word: str) -> bool:
    if not word.isascii() or word.lower() in ("is", "no", "of", "to", "it", "be", "so", "we", "if", "by"):
        return True
    is_symbol_product = list(word) == sorted(set(word)) and len(word) < 5 and word[:2] in ("ab", "ac")
    return (
        len(word) > 2 and word[1:].islower() and bool(re.search("[aeiou]|.y$", word.lower())) and not is_symbol_product
    )


def find_math_spans(text: str) -> list[MathSpan]:
    """Return the mathematical expressions between the words of `text`, in order."""
    spans, start = [], 0
    for segment in _SEGMENT.finditer(text + "\n"):
        word, prefix = segment["word"], text[start : segment.start()]
        if segment["speed"] or (word and _is_math_word(word, prefix)):
            continue
        if word or segment["stop"] or segment["math"]:
            if re.search(r"\d|\\[a-zA-Z]|[π∞∅½¼¾①-⑳]", prefix):
                spans.append(MathSpan(_strip_punctuation(prefix), start, segment.start()))
            if segment["math"]:
                spans.append(MathSpan(segment[0], *segment.span()))
            start = segment.end()
    return spans


def _is_math_word(word: str, prefix: str) -> bool:
    """Return whether `word` is a function name, or a unit or two symbols after a number at the end of `prefix`."""
    if word in BARE_NAMES and word not in ("or", "and", "max", "min", "floor"):
        return True
    is_unit = prefix.rstrip()[-1:].isdigit() and _UNIT_WORD.fullmatch(word)
    return bool(is_unit) or (prefix[-1:].isdigit() and len(word) == 2 and word.isascii())


def normalize_signs(text: str) -> str:
    """Rewrite "negative 5" as "-5", and remove a trailing remark in parentheses."""
    text = re.sub(r"(?<!\d )(?:\b(?:negative|minus)\s+|负)(?=\$?\d)", "-", text, flags=re.IGNORECASE)
    return re.sub(r"(?<=[\d$)}]) \((?![^()]*\b(?:or|maybe)\b)[^()]*(?:[a-z]{3}|%)[^()]*\)\.?$", "", text)


def extract_yes_no(text: str) -> str | None:
    """Return "yes" or "no" if `text` asserts exactly one of them. The "no" of "no remainder" is ignored."""
    mentions = re.findall(
        r"\b(not )?(true|false|(?:yes|no)(?!\s+(?!and\b|or\b)\w))\b", strip_text_commands(text).lower()
    )
    truth_values = {(word in ("yes", "true")) != bool(negation) for negation, word in mentions}
    if len(truth_values) != 1 or re.search(r"\bor (?:maybe )?not\b", text):
        return None
    return "yes" if truth_values.pop() else "no"


def _strip_punctuation(text: str) -> str:
    """Remove the enclosing sentence's punctuation and unmatched brackets from the ends of `text`."""
    text = text.strip(' \t,，;；"“”`*#').removeprefix("=").strip()
    if text.count("(") + text.count("[") != text.count(")") + text.count("]"):
        text = text.lstrip(")] ,").rstrip("([ ,")
        unclosed_count = text.count("(") + text.count("[") - text.count(")") - text.count("]")
        if unclosed_count > 0:
            text = text.removeprefix("(")
        elif unclosed_count < 0:
            text = text.removesuffix(")")
    return text


def extract_conclusion(text: str, use_first: bool = False) -> str | None:
    """Return the last value in `text`, or the first if `use_first`, with the values listed with it or as alternatives.

    Return None if there is no value, or if a phrase such as "at least" or "not" modifies it.
    """
    spans = find_math_spans(text)
    if not spans:
        return None
    groups = [[spans[0]]]
    separators = [", "]
    for previous, span in pairwise(spans):
        gap = text[previous.end : span.start]
        if _ALTERNATIVE.search(gap) and len(gap) < 60:
            separators[-1] = " or "
            groups[-1].append(span)
        elif (
            _CONJUNCTION.fullmatch(gap)
            and re.search(r"and|[,，、和与且及]", gap)
            and not re.search(r"[.。\n]|\b(?:so|is)\b", gap)
        ):
            groups[-1].append(span)
        else:
            groups.append([span])
            separators.append(", ")
    index = 0 if use_first else -1
    group = groups[index]
    if _MODIFIED_BEFORE.search(text[: group[0].start][-40:]) or _MODIFIED_AFTER.match(text, group[-1].end):
        return None
    return separators[index].join(span.text for span in group)


def normalize_words(text: str) -> str:
    """Lowercase `text`, remove punctuation and a leading article, and map synonyms such as "true" to "yes"."""
    words = " ".join(re.findall(r"[^\W_]+|[-+<>=≤≥%/^√]|(?<=\d)\.(?=\d)", strip_text_commands(text).casefold()))
    words = re.sub(r"^(?:the|an?) (?=\w\w)|(?<=[^\x00-\x7f]) | (?=[^\x00-\x7f])", "", words)
    return "no solution" if _NO_SOLUTION.fullmatch(words) else _SYNONYMS.get(words, words)


def parse_number_words(text: str) -> str | None:
    """Convert "two hundred and forty-one" to "241". Return None if `text` is not a number in words."""
    if re.fullmatch(r"\s*(?:one|a)[ -]half\s*", strip_text_commands(text).lower()):
        return "1/2"
    if fraction := _SPELLED_FRACTION.fullmatch(strip_text_commands(text).lower().strip()):
        return f"{NUMBER_WORDS[fraction[1]]}/{_DENOMINATORS[fraction[2]]}"
    words = [word for word in re.split(r"[\s-]+", strip_text_commands(text).lower().strip()) if word != "and"]
    sign = "-" if words[:1] in (["minus"], ["negative"]) else ""
    total = group_value = 0
    if sign:
        words = words[1:]
    for word in words:
        if word in NUMBER_WORDS and (
            group_value % 100 == 0 or (group_value % 10 == 0 and group_value % 100 >= 20 and NUMBER_WORDS[word] < 10)
        ):
            group_value += NUMBER_WORDS[word]
        elif word == "hundred" and 0 < group_value < 100:
            group_value *= 100
        elif word in MAGNITUDES and group_value:
            total, group_value = total + group_value * 10 ** MAGNITUDES[word], 0
        else:
            return None
    return sign + str(total + group_value) if words and not text.lstrip().startswith("-") else None


def extract_final_number_words(sentence: str) -> str | None:
    """Return "0" for "The limit is zero". Only a final predicate counts, because "one" may also be a pronoun."""
    words = normalize_words(sentence)
    if _NEGATION.search(words):
        return None
    copula = r"\b(?:is|are|equals|be|approach(?:es)?|(?:equal|converges?|tends?|evaluates?) to) "
    return parse_number_words(re.split(copula, words)[-1])


def extract_predicate_values(sentence: str) -> str:
    """Return the values of a gold such as "The width is 3 and the area is 12", separated by semicolons.

    Return "" unless every value directly follows a copula and ends its clause.
    """
    spans = [span for span in find_math_spans(sentence) if not re.fullmatch("[A-Za-z]", span.text.strip())]
    if _NEGATION.search(sentence.lower()) or _ALTERNATIVE.search(sentence):
        return ""
    for span in spans:
        is_predicate = re.search(r"(?:\b(?:is|are|equals|be)|[:是为])\s*$", sentence[: span.start])
        suffix = sentence[span.end :]
        ends_clause = span.text != sentence[span.start : span.end].strip() or _CLAUSE_END.match(suffix)
        if not (is_predicate and ends_clause) or _MODIFIED_AFTER.match(suffix):
            return ""
    return "; ".join(span.text for span in spans)


def extract_short_answer(sentence: str) -> str | None:
    """Return the leading yes or no, or the short predicate, of a gold sentence without numbers. Otherwise None."""
    text = strip_text_commands(sentence).strip()
    if re.search(r"[\d=<>]|\b(?:and|or|but|if|only|except|unless)\b", text):
        return None
    if opening := re.match(r"(yes|no)[,.;:!] ", text, re.IGNORECASE):
        return opening[1].lower()
    predicate = re.fullmatch(r"(?:the|it|this) (?:\w+ ){0,4}?(?:is|are) (?:the |an? )?(\w+(?: \w+)?)", text.lower())
    return normalize_words(predicate[1]) if predicate and not _NEGATION.search(text.lower()) else None


def convert_named_set(text: str) -> str | None:
    """Return the notation for a phrase such as "all real numbers", or None if `text` is not such a phrase."""
    return _NAMED_SETS.get(" ".join(strip_text_commands(text).lower().split())) if len(text) < 50 else None
