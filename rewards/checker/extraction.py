"""Answer extraction: find the boxes, tags or sentences of a response that contain its final answer.

Every search in this module runs in time linear in the length of the response.
"""

import re
from dataclasses import dataclass
from itertools import islice, pairwise

from rewards.checker.prose import has_words, strip_text_commands
from rewards.checker.tree import ComplexityError
from rewards.checker.units import UNIT_WORDS
from rewards.thinking import strip_thinking

MAX_BOXES = 200
TAIL_CHARACTERS = 1500  # length of the suffix that is searched for an answer without a box or marker

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s{0,9}")
_UNBRACED_CONTENT = re.compile(r"(?:-?\d+(?:\.\d+)?|[A-Z]\b)?")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ESCAPED_CLOSER = re.compile(r"\{([^{}\n]{1,200})\\\}")  # a trailing backslash has escaped the closing brace
_MARKER = re.compile(
    r"####(?=[ \t]{0,9}[-$\\(\d][^a-zA-Z\n]{0,40}(?:\n|\Z)|[^\n]{0,80}\s{0,9}\Z)"
    r"|【答案】|答案(?:应该?)?[是为]|答案?(?=[:：])"
    r"|故选|(?<!this )\b(?:answer|correct (?:option|choice))\b[*\"]{0,2}(?: to (?:this|the|your) \w{1,12})?"
    r"(?: (?:is|are|would be|should be)\b|\s?[:：=])|\bfinal answer\*{0,2}\n",
    re.IGNORECASE,
)
_TAG = re.compile(r"<(/?)(?:answer|final_answer|solution)>", re.IGNORECASE)
_MARKUP = re.compile(
    r"<<[^<>]{0,200}>>|</?(?:answer|eo[ae]|s)>|<[|｜][^<>]{1,40}[|｜]>|(?m:^[ \t]*[-•] (?=\S))|(?<!\w)__|__(?!\w)"
)
_WRAPPED_MARKER = re.compile(r"\\(?:text(?:bf|rm|it)?|mathrm|mathbf)\{([^{}]{0,40}(?:[Aa]nswer|答案)[^{}]{0,40})\}")
_ANSWER_LABEL = re.compile(
    r"^(?:\\text\w{0,2}\{ ?(?:final )?answer ?:? ?\} ?:?|(?:final )?answer ?:)(?=.*\w)", re.IGNORECASE
)
_HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possibl[ey]|alternatively|either|also|another|other|otherwise|might|could|too)\b|或|也可|另",
    re.IGNORECASE,
)
_INFERENCE = re.compile(
    r"\b(?:so|therefore|thus|hence|then|finally|final|total|gives?|yields?|get|obtain|substituting)\b|所以|因此|故|则|得",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"[\W_]*|\W*(?:your |the |final |my )*(?:answer|result|答案)(?: here)?\W*", re.IGNORECASE)
_FILLER = re.compile(r"\\(?:phantom\{[^{}]*\}|[lc]?dots|q?quad|square)")
_OR = r"(?:\\text\{ ?)?(?:\bor\b|或者?)[ }]{0,3}(?:maybe |possibly |perhaps )?(?:it is |option )?"
_PUNCTUATION = r"(?:[\s$,.(*]|\\[()\[\]]){0,9}"
_ALTERNATIVE_AFTER = re.compile(_PUNCTUATION + _OR, re.IGNORECASE)
_ALTERNATIVE_BEFORE = re.compile(
    rf"(-?[\d./]{{1,30}}|\\d?frac\{{\d+\}}\{{\d+\}}|\b[A-J]\b)[)$]?,? {_OR}{_PUNCTUATION}$"
)
_NEGATION_BEFORE = re.compile(rf"(?:\bis not|\bisn't|\bcannot be|不是){_PUNCTUATION}$")
_UNIT_AFTER = re.compile(
    rf"[ $]{{0,2}}(?:\\?%|(?i:[ap]\.m)\b|[AP]M\b|(?:{UNIT_WORDS})\b"
    rf"|\\(?:text|mathrm)\{{[ ~]?(?:{UNIT_WORDS}|[mgs])\}}(?![/^]))"
)


@dataclass(frozen=True)
class Extraction:
    """The candidate answers of a response, and where they were found."""

    answers: list[str]  # all must be correct; empty if the response has no answer
    source: str  # "box", "marker" or "end"
    gaps: tuple[str, ...] = ()  # the text after each answer, up to the next one. Empty if the answers are not boxes


def extract_answers(response: str) -> Extraction:
    """Extract the answers after any thinking block: from boxes and tags, else after a marker, else from the end."""
    text = strip_thinking(response)
    spans = [span for span in find_boxes(text) if not is_placeholder(span[0])]
    tags = pairwise(islice(_TAG.finditer(text), 2 * MAX_BOXES))
    tagged = [
        (text[opening.end() : closing.start()].strip(), opening.start(), closing.end())
        for opening, closing in tags
        if closing[1] and not opening[1]
    ]
    tagged = [span for span in tagged if not _BOX.search(span[0]) and not is_placeholder(span[0])]
    if spans or tagged:
        sorted_spans = sorted(spans + tagged, key=lambda span: span[2])
        _, start, end = sorted_spans[-1]
        if _NEGATION_BEFORE.search(text[max(0, start - 30) : start]):
            return Extraction([], "box")
        answers = [
            _append_trailing_unit(_ANSWER_LABEL.sub("", content), text, stop) for content, _, stop in sorted_spans
        ]
        gaps = [text[left[2] : right[1]][-TAIL_CHARACTERS:] for left, right in pairwise(sorted_spans)]
        if alternative := _find_alternative(text, start, end):
            answers.append(alternative[0])
            gaps.append(alternative[1])
        return Extraction(answers, "box" if spans else "marker", tuple(gaps))
    text = _remove_markup(text[-20 * TAIL_CHARACTERS :]).strip()
    if span := _find_marked_answer(text):
        return Extraction([] if _BOX.search(span) else [span], "marker")
    if len(text) > TAIL_CHARACTERS:  # truncate at whitespace, so that part of a number is not taken as the answer
        text = re.sub(r"^[^\s。，]*", "", text[-TAIL_CHARACTERS:]).strip()
    if text.endswith(("?", "？")):  # a final question is not an answer, and may be copied from the problem
        text = text[: max((stop.end() for stop in re.finditer(r"[.!]\s|[。\n]", text)), default=0)].strip()
    return Extraction([text] if text and not _BOX.search(text) else [], "end")


def _remove_markup(text: str) -> str:
    """Remove special tokens, and unwrap a text command that contains an answer marker."""
    return _WRAPPED_MARKER.sub(r"\1", _MARKUP.sub("", text))


def is_intermediate_step(gap: str, has_gold_type: bool) -> bool:
    """Return whether `gap`, the text between a box and the next answer, shows the box to be an intermediate result.

    If the box `has_gold_type`, it could be an alternative answer, so `gap` must also contain a word such as "so".
    """
    words = re.findall(r"(?<![\\a-z])[a-z]{2,}|[一-鿿]", strip_text_commands(gap).lower())
    if not words or _HEDGE.search(gap[-150:]):
        return False
    return not has_gold_type or (len(words) > 2 and _INFERENCE.search(gap) is not None)


def _find_marked_answer(text: str) -> str | None:
    """Return the sentence after the last marker, or None if there is none or it starts a step-by-step solution."""
    for marker in reversed(list(_MARKER.finditer(text))[-3:]):
        suffix = text[marker.end() :].lstrip(" \t\r\n:：*")[:TAIL_CHARACTERS]
        if span := _get_first_sentence(suffix):
            starts_with_words = has_words(" ".join(span.split()[:2])) and re.match("[a-zA-Z]{2}", span)
            is_solution_start = (
                marker[0][-1] in ":：" and starts_with_words and re.search(r"\d", suffix[len(span) + 2 :])
            )
            return None if is_solution_start else span
    return None


def _append_trailing_unit(content: str, text: str, end: int) -> str:
    """Return a box's numeric `content` with the unit that follows the box at index `end` of `text`, if any."""
    unit = _UNIT_AFTER.match(text, end) if re.fullmatch(r"-?[\d.,:]+", content) else None
    return f"{content} {unit[0].strip(' $')}" if unit else content


def find_boxes(text: str) -> list[tuple[str, int, int]]:
    """Return (content, start, end) for each closed box. A nested box is part of the outer box's content."""
    boxes: list[tuple[str, int, int]] = []
    position = 0
    while opening := _BOX.search(text, position):
        if len(boxes) == MAX_BOXES:
            raise ComplexityError(f"it has over {MAX_BOXES} boxes")
        if text[opening.end() : opening.end() + 1] != "{":  # \boxed 7
            content = _UNBRACED_CONTENT.match(text, opening.end())
            assert content is not None
            position = content.end()
            boxes.append((content[0], opening.start(), position))
            continue
        depth = 0
        for brace in _BRACE.finditer(text, opening.end()):
            if brace[0] == "{":
                depth += 1
            elif brace[0] == "}":
                depth -= 1
            if depth == 0:
                position = brace.end()
                boxes.append((text[opening.end() + 1 : brace.start()].strip(), opening.start(), position))
                break
        else:
            if unclosed := _ESCAPED_CLOSER.match(text, opening.end()):
                boxes.append((unclosed[1], opening.start(), unclosed.end()))
            break
    return boxes


def is_placeholder(content: str) -> bool:
    """Return whether a box's `content` is empty or a placeholder such as "your answer"."""
    if len(content) > 60:
        return content.isspace()
    stripped = _FILLER.sub("", strip_text_commands(content)).strip()
    return bool(_PLACEHOLDER.fullmatch(stripped)) and not re.search(r"[-+*/=|∞∅≤≥×÷±]|^[<>()\[\]]$|\\[{}]", stripped)


def _find_alternative(text: str, start: int, end: int) -> tuple[str, str] | None:
    """Return an alternative value next to the last box or marked as the answer after it, and the text before it."""
    if before := _ALTERNATIVE_BEFORE.search(text[max(0, start - 60) : start]):
        return before[1], "or"
    suffix = text[end : end + TAIL_CHARACTERS]
    after = _ALTERNATIVE_AFTER.match(suffix)
    candidate = (
        _get_first_sentence(suffix[after.end() :]) if after else _find_marked_answer(_remove_markup(suffix)) or ""
    )
    is_value = re.match(r"[-$\\( ]{0,4}(?:\d|d?frac|sqrt)|\(?[A-J]\b", candidate) and not _BOX.search(candidate)
    if not is_value or (has_words(candidate) and not after):
        return None
    return candidate, "or" if after else suffix.rpartition(candidate)[0]


def _get_first_sentence(text: str) -> str:
    """Return the first sentence or display formula of `text`. A following "or ..." is part of the sentence."""
    if display := re.match(r"\\\[.*?\\\]|\$\$.*?\$\$", text, re.DOTALL):
        return display[0]
    sentence = re.split(r"(?:\n|。|(?<!\b[A-J])\.\s+(?=[A-Z]))(?!\s*[Oo]r\b)", text, maxsplit=1)[0]
    if "\\[" not in sentence:
        sentence = re.sub(r"\\\]\s*$", "", sentence)
    if sentence.count("}") > sentence.count("{"):  # the end of a JSON object
        sentence = re.sub(r"\"?\s*\}\s*$", "", sentence)
    return sentence.strip(' \t\r*`"')
