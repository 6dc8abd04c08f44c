"""Grading criteria derived from the problem text: required order, rounding, percentages and variables."""

import re
from dataclasses import dataclass
from functools import lru_cache

from rewards.checker.rules import Rules

MAX_PROBLEM_CHARACTERS = 4000  # a longer problem is truncated from the left
REQUEST_CHARACTERS = 600  # length of the problem's suffix that is searched for a requested order

_SENTENCE_END = re.compile(r"[.?!:]\s|[\n。？]")
_REQUEST = re.compile(
    r"(?<!the )(?<!\ba )\b(?:list|write|give|enter|arrange|rearrange|put|place|express|state|find|what|which"
    r"|answer|output|return|print|compute|calculate|determine|name|rank"
    r"|sort|sorted|reverse|reorder|unscramble|alphabeti[sz]e)\b|^\W*order\b|[一-鿿]"
)
_ORDER = re.compile(
    r"(?<!what )(?<!this )(?<!some )\b(?:sort|reorder|unscramble|alphabeti[sz]e)\b|\bsorted\b"
    r"|^\W*(?:please )?(?:order|rank|reverse|(?:re)?arrange)\b(?! of)"
    r"|\b(?:ascending|descending|(?:non-?)?(?:in|de)creasing|alphabetical|lexicographic(?:al)?|chronological|numerical"
    r"|reverse|that|this|the (?:same|correct|given|right)) order\b|\bin (?:the )?order\b(?! (?:to|for|that)\b)"
    r"|\b(?:least|smallest|lowest|greatest|largest|highest|biggest|shortest|longest|earliest|oldest|youngest|first|left)"
    r"(?: \w+)? to (?:the )?(?:\w+est|least|most|last|right)\b|\b(?:smaller|larger|smallest|largest)(?: \w+)? first\b"
    r"|\brespectively\W*$"
    r"|\b(?:list|find|write(?: down)?|give|are) the (?:first \w+ (?:terms|digits)|(?:next|last) \w+)\b"
    r"|(?<!think)(?<!reason) first,? (?:and )?then\b|\b(?:form|format) \W{0,2}[a-z], ?[a-z]\b|\btraversal\b"
    r"|[从由][小大低高]到[小大低高]|排序|[升降]序|顺序|(?:依次|分别)[是为](?:多少|几|什么|[^一-鿿]*$)"
)
# An order inside a condition describes the given data, as in "find x if 1, x, 9 are, in this order, a progression".
_ORDERED_CONDITION = re.compile(
    r"\b(?:if|when|such that|so that|given|where)\b.{0,200}?\b(?:is|are|form|forms)\b"
    r".{0,60}?\b(?:respectively|in th(?:is|at) order|(?:arranged|listed|written|sorted) in \w+ order)"
    r"|[从由].到.的?(?:顺序)?排[列序]?(?=[后成])"
)
_VARIABLE = r"[$\\(]{0,2}[a-z](?:_\{?\w\}?)?[$\\)]{0,2}"
_NAMED_ITEMS = re.compile(
    r"\b(?:find|what (?:is|are)|determine|compute|calculate|give) "
    rf"(?:the (?:\w+ ){{1,2}}and (?:the )?\w|(?:the values? of )?(?:{_VARIABLE},? ){{1,3}}and {_VARIABLE}(?!\w))"
)
_ALL_SOLUTIONS = re.compile(r"\b(?:all|possible|roots|solutions|zeros|intercepts|asymptotes)\b")
_BLANK = re.compile(r"_{3,}|\\u(?:nder)?line\{(?:[\s~]|\\q?quad)*\}")
_ANY_ORDER = re.compile(
    r"\b(?:any|either|no particular) order\b|\border (?:does not|doesn't|is not|is irr)|任意顺序|顺序不"
)
_PERCENTAGE_REQUEST = re.compile(
    r"\b(?:what|how many|which) (?:is the |was the )?per ?cent|\b(?:as an?|in|to an?|nearest(?: \w+){0,3}) per ?cent"
    r"|\b(?:find|calculate|compute|determine) the (?:\w+ )?percent|百分之[几多]"
)
_PERCENTAGE_CONTEXT = re.compile(
    r"%|per ?cent|百分|率|\b(?:rate|interest|probability|chance|efficiency|yield|return)\b"
)
_ROUNDING_REQUEST = re.compile(
    r"\b(?:to the nearest|to (?:\w+ ){1,2}(?:decimals?\b|significant|d\.?p\b|s\.?f\b))|精确到|四舍五入|保留.位"
)
_ANTIDERIVATIVE = re.compile(r"anti-?derivative|indefinite integral|\\int(?![a-z]|\s*(?:_|\\limits))|不定积分")
# A single letter, unless it is an English word, or a unit: after a numeral or a slash, or in a text command.
_NON_SYMBOL = re.compile(
    r"\\(?:text|mathrm)\s*\{[^{}]*\}|\d[\s$~]*[a-zA-Z]\b|/ ?[a-zA-Z]\b|\bin \W?[a-zA-Z]\b|\b[aAI](?= [a-z]{2})"
)


@dataclass(frozen=True)
class Criteria(Rules):
    """The user's Rules, plus the properties of one problem and its gold that affect a comparison.

    The properties search `problem` lazily, because few comparisons need them.
    """

    problem: str = ""
    is_measurement: bool = False  # the gold has a physical unit, so its digits are significant figures

    @property
    def is_order_required(self) -> bool:
        """Whether the items of a list must be in the gold's order."""
        return self.ordered or is_order_requested(self.problem)

    @property
    def is_percentage_requested(self) -> bool | None:
        """True if the problem requests a percentage, False if it is unrelated to percentages, and None if unknown."""
        text = self.problem.lower()
        if _PERCENTAGE_REQUEST.search(text):
            return True
        return False if len(text.split()) > 3 and not _PERCENTAGE_CONTEXT.search(text) else None

    @property
    def is_antiderivative_requested(self) -> bool:
        """Whether the problem requests an indefinite integral."""
        return _ANTIDERIVATIVE.search(self.problem.lower()) is not None

    @property
    def is_rounding_requested(self) -> bool:
        """Whether the problem requests a number of decimal places or significant digits."""
        return _ROUNDING_REQUEST.search(self.problem.lower()) is not None

    @property
    def problem_letters(self) -> set[str]:
        """The single letters in the problem's formulas, which an answer cannot rename as free parameters.

        Unlike `is_problem_variable`, this omits a letter that a word follows, and includes a letter that is a unit.
        """
        return set(re.findall(r"(?<![a-zA-Z\\'])[a-zA-Z](?![a-zA-Z]| [a-z]{3})", self.problem))

    def is_problem_variable(self, letter: str) -> bool:
        """Return whether the problem uses `letter` as a variable, as in "a mass m", and not only as a unit."""
        return letter in re.findall(r"(?<![a-zA-Z\\'’.])[a-zA-Z](?![a-zA-Z/])", _NON_SYMBOL.sub(" ", self.problem))


@lru_cache(maxsize=1024)
def is_order_requested(problem: str) -> bool:
    """Return whether `problem` requests an order of the answer's items, or names each item that it asks for."""
    text = problem[-MAX_PROBLEM_CHARACTERS:].lower()
    if _ANY_ORDER.search(text):
        return False
    # A request is at the start or end of a problem. An order in the middle of a long problem is context.
    sentences = _SENTENCE_END.split(text)[:1] + _SENTENCE_END.split(text[-REQUEST_CHARACTERS:])
    return len(_BLANK.findall(text)) > 1 or any(
        (_REQUEST.search(sentence) and _ORDER.search(_ORDERED_CONDITION.sub(" ", sentence)))
        or (_NAMED_ITEMS.search(sentence) and not _ALL_SOLUTIONS.search(sentence))
        for sentence in sentences
    )
