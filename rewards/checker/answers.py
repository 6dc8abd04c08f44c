"""Parse the text of an answer or a gold into its possible mathematical interpretations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from rewards.checker import prose, units
from rewards.checker.normalization import normalize_text
from rewards.checker.notation import MAGNITUDES
from rewards.checker.parser import parse_expression
from rewards.checker.plus_minus import expand_independent_signs
from rewards.checker.qualifiers import split_qualifiers
from rewards.checker.tree import EMPTY, InvalidExpressionError, Node, make_number

_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)")
_INTEGER = re.compile(r"[0-9]{1,100}")
_BASE = re.compile(r"\(?([A-F]*\d[\dA-F]*)\)?_\{?(\d+)\}?")
_WRAPPED_NUMBER = re.compile(r"\\text(?:rm|bf)?\{ ?(-?[\d.,/]*\d) ?([^{}\d]*)\}")
_NUMBERED_STATEMENTS = re.compile(r"(?:\( ?\d ?\) ?){2,}")
_AMOUNT_OF_SUBSTANCE = re.compile(
    r"([\d.]{1,20}) +(mol|moles?|grams?|g(?= +of)) +(?:of +)?[A-Z](?:[a-z]?[A-Z\d_(){} ]){0,30}"
)
_REMARK = re.compile(r"(?<=\S) ?\(([^()]*)\)$")


@dataclass(frozen=True)
class Interpretation:
    """One way to parse an answer: a tree and an optional unit."""

    tree: Node
    unit: str = ""
    is_ambiguous: bool = False  # the unit may be a product of symbols, so it matches only an explicit unit


@dataclass(frozen=True)
class ParsedAnswer:
    """An answer or a gold, with each of its interpretations."""

    text: str  # normalized
    interpretations: tuple[Interpretation, ...]  # the most likely first; empty if `text` is not mathematics
    is_prose: bool
    domains: Mapping[str, str] = field(default_factory=dict)  # declared for its symbols, as by "where k is an integer"

    @property
    def tree(self) -> Node:
        """The tree of the most likely interpretation, or EMPTY if there is none."""
        return self.interpretations[0].tree if self.interpretations else EMPTY


@lru_cache(maxsize=2**16)
def parse_gold(text: str) -> ParsedAnswer:
    """Parse a gold. If it is a sentence or ends in a remark, the values in it are its interpretations."""
    gold = parse_answer(text, is_gold=True)
    if gold.interpretations:
        return gold
    stripped = prose.strip_text_commands(gold.text).strip()
    remark = _REMARK.search(stripped)
    if remark and prose.has_words(remark[1]) and not any(word in remark[1] for word in MAGNITUDES):
        value = stripped[: remark.start()]
    else:
        value = prose.extract_predicate_values(stripped) if gold.is_prose else ""
    interpretations = parse_answer(value, is_gold=True).interpretations if value else ()
    return replace(gold, interpretations=interpretations, is_prose=False) if interpretations else gold


@lru_cache(maxsize=4096)  # the completions of one prompt often have the same answer
def parse_answer(text: str, is_gold: bool = False) -> ParsedAnswer:
    """Parse one answer. `is_gold` is stricter about which trailing letters are a unit."""
    if _INTEGER.fullmatch(text):
        return ParsedAnswer(text, (Interpretation(make_number(text)),), is_prose=False)
    text = normalize_text(text)
    unqualified, domains = split_qualifiers(text)
    expression = prose.parse_number_words(text) or prose.convert_named_set(text) or unqualified
    if wrapped := _WRAPPED_NUMBER.fullmatch(expression):
        expression = wrapped[1] + (rf"\text{{ {wrapped[2]}}}" if wrapped[2] else "")
    # Prefer to interpret 1,000 as a number, but keep the list, as in (1,000), as a second interpretation.
    without_commas = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), expression)
    candidates = [units.Quantity(candidate, "") for candidate in dict.fromkeys([without_commas, expression])]
    if base := _BASE.fullmatch(text):
        candidates = [units.Quantity(base[1], f"base {base[2]}")]
    elif _NUMBERED_STATEMENTS.fullmatch(text):
        candidates.append(units.Quantity(",".join(re.findall(r"\d", text)), ""))
    elif not is_gold and (
        substance := _AMOUNT_OF_SUBSTANCE.fullmatch(prose.strip_text_commands(without_commas).strip())
    ):
        candidates.insert(0, units.Quantity(substance[1], substance[2]))
    elif quantity := units.split_unit(without_commas, allow_italic=not is_gold):
        candidates.insert(len(candidates) if quantity.is_ambiguous else 0, quantity)
    interpretations = []
    for candidate in candidates:
        if tree := _parse_math(candidate.amount):
            interpretation = Interpretation(tree, candidate.unit, candidate.is_ambiguous)
            if not candidate.unit or _is_quantity(interpretation, expression):
                interpretations.append(interpretation)
    if re.search(r"\\pm|±", text):
        interpretations += [
            replace(original, tree=tree)
            for original in interpretations
            if (tree := expand_independent_signs(original.tree))
        ]
    is_prose = not interpretations and prose.has_words(prose.strip_text_commands(text))
    return ParsedAnswer(text, tuple(interpretations), is_prose, domains)


def get_amount(tree: Node) -> Node:
    """Return the last side of a relation, or else `tree`."""
    return tree.args[-1] if tree.kind == "rel" else tree


def _is_quantity(interpretation: Interpretation, text: str) -> bool:
    """Return whether the unit is plausible. After variables, only a unit symbol in a text command is."""
    is_explicit = units.is_physical(interpretation.unit) and len(interpretation.unit) > 1 and text.count("\\text") == 1
    return get_amount(interpretation.tree).is_constant or (is_explicit and not interpretation.is_ambiguous)


def _parse_math(text: str) -> Node | None:
    """Parse `text`, or return None if it is invalid or has words: as products of letters, "east" would equal "seat"."""
    has_math = re.search(r"[_^]|\\(?!text|mbox|mathrm)[a-zA-Z]", text)
    sentence = prose.strip_text_commands(text) if not has_math or re.search(r"\\text\w*\s*\{[^{}]* ", text) else ""
    if (
        prose.has_words(sentence)
        or re.fullmatch(r"\s*[A-Z]{3,}\s*", sentence)
        or re.search("[一-鿿](?<![或者和且与及])", text)
    ):
        return None
    try:
        return parse_expression(text)
    except InvalidExpressionError:
        return None
