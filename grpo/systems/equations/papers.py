"""Extraction of the displayed equations of a LaTeX paper, each with the text that explains it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from grpo.errors import InputError
from grpo.systems.equations.latex import read_latex, split_top_level

MAX_CONTEXT_BEFORE, MAX_CONTEXT_AFTER = 1200, 800  # characters
_ENVIRONMENTS = "equation|align|gather|multline|eqnarray|IEEEeqnarray|flalign|displaymath"
_DISPLAY = re.compile(
    rf"\\begin\{{(?P<name>(?:{_ENVIRONMENTS})\*?)\}}(?P<environment>.*?)\\end\{{(?P=name)\}}"
    r"|(?<!\\)\\\[(?P<brackets>.*?)\\\]|\$\$(?P<dollars>.*?)\$\$",
    re.DOTALL,
)
_LAYOUT = (
    r"\\(?:label|tag\*?|[hv]space\*?)\{[^{}]*\}|\\(?:nonumber|notag|displaystyle)\b|\\[,;!:]"
    r"|\\(?:begin|end)\{(?:split|aligned)\}"
)
_EQUALS = r":?=|\\triangleq\b"
_OTHER_RELATION = r"[<>]|\\(?:[lg]eq?(?:slant)?|approx|sim(?:eq)?|neq?|propto|to|in|ll|gg|[RL]\w*arrow|implies|iff)\b"
_RELATION = f"{_EQUALS}|{_OTHER_RELATION}"
_CONDITION_WORDS = r"\\(?:text\w*|mbox|mathrm)\s*\{\W*(?:and|for|if|where|with|when|or|subject|s\.t)\b"
_INDENT = r"\\q?quad\b(?=\s*(?:[-+=(]|\\(?:q?quad|times|cdot|left)\b))"
_END_OF_EQUALITY = rf",|\\forall\b|(?!{_INDENT})\\q?quad\b|{_OTHER_RELATION}|{_CONDITION_WORDS}"


@dataclass(frozen=True)
class Equation:
    """An equality from a paper, with self-contained background text."""

    paper: str
    number: int
    left: str  # includes the equals sign
    right: str
    background: str


def find_papers(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the .tex files under it that begin a document (all, if none does)."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Pass a .tex file, or a directory of them.")
    files = sorted(path.rglob("*.tex")) if path.is_dir() else [path]
    return [file for file in files if b"\\begin{document}" in file.read_bytes()] or files


def read_paper(path: Path) -> Iterator[Equation]:
    """Yield the displayed equalities of the paper at `path`, numbered from 1."""
    text = _extract_document_body(read_latex(path))
    displays = list(_DISPLAY.finditer(text))
    lines = [_split_lines(_get_display_body(display)) for display in displays]
    lines_by_label = {
        label: line
        for display_lines in lines
        for line in display_lines
        for label in re.findall(r"\\label\{([^{}]*)\}", line)
    }
    number = 0
    for index, display_lines in enumerate(lines):
        before, after = _get_text_before(text, displays, index), _get_text_after(text, displays, index)
        for line in display_lines:
            if sides := _split_sides(_strip_layout(line)):
                number += 1
                others = {label: _strip_layout(other) for label, other in lines_by_label.items() if other != line}
                background = _clean_prose(f"{before} [the equation below] {after}", others)
                yield Equation(str(path), number, *sides, background)


def _extract_document_body(text: str) -> str:
    """Remove the preamble, floats, the bibliography and disabled text."""
    text = text.partition("\\begin{document}")[2] or text
    text = re.sub(
        r"\\begin\{(figure|table|algorithm|thebibliography|comment)(\*?)\}.*?\\end\{\1\2\}", " ", text, flags=re.DOTALL
    )
    return re.sub(r"\\(?:begin|end)\{subequations\}|\\iffalse\b.*?\\(?:else|fi)\b", "", text, flags=re.DOTALL)


def _get_display_body(display: re.Match[str]) -> str:
    body = display["environment"] or display["brackets"] or display["dollars"] or ""
    return re.sub(r"^\{[rcl]+\}", "", body, flags=re.I)  # IEEEeqnarray's column specification


def _get_text_before(text: str, displays: list[re.Match[str]], index: int) -> str:
    """Return the text before `displays[index]`, back to the previous display or section heading."""
    preceding = text[displays[index - 1].end() if index else 0 : displays[index].start()]
    before = re.split(r"\\(?:sub)*section\*?\{[^\n]*\}", preceding)[-1]
    if index and before == preceding and len(before) < MAX_CONTEXT_BEFORE:  # it continues from the previous display
        before = f"${_strip_layout(_get_display_body(displays[index - 1]))}$ {before}"
    if len(before) <= MAX_CONTEXT_BEFORE:
        return before
    return re.split(r"(?<=\.)\s+(?=[A-Z])", before[-MAX_CONTEXT_BEFORE:], maxsplit=1)[-1]  # from a sentence boundary


def _get_text_after(text: str, displays: list[re.Match[str]], index: int) -> str:
    """Return the "where ..." clause that defines the symbols of `displays[index]`, or "" if there is none."""
    end = displays[index + 1].start() if index + 1 < len(displays) else len(text)
    after = re.split(r"\n\s*\n|\\(?:sub)*section|\\end\{document\}", text[displays[index].end() : end].lstrip())[0]
    if not re.match(r"where|with|in which|here", after, re.I):
        return ""
    # Text after the last complete sentence introduces the next equation.
    sentence_ends = [period.end() for period in re.finditer(r"\.(?=\s+[A-Z]|\s*\Z)", after)]
    return after[: max((end for end in sentence_ends if end <= MAX_CONTEXT_AFTER), default=MAX_CONTEXT_AFTER)]


def _split_lines(body: str) -> list[str]:
    """Split a display into logical lines, with one for each pair of alignment columns.

    A line that starts with a relation, or has none, is appended to the previous line.
    """
    lines: list[str] = []
    for row in split_top_level(re.sub(r"\\(?:begin|end)\{(?:split|aligned)\}", "", body), r"\\\\(?:\[[^\]]*\])?")[::2]:
        cells = split_top_level(re.sub(rf"&\s*({_RELATION}|[-+]|)\s*&", r"& \1 ", row), "&")[::2]
        for start in range(0, len(cells), 2):
            line = " ".join(cells[start : start + 2])
            sides = split_top_level(re.sub(r"\\q?quad\b", "", _strip_layout(line)), _RELATION, brackets=True)
            if lines and (len(sides) == 1 or not sides[0].strip()):
                lines[-1] += " " + line
            else:
                lines.append(line)
    return lines


def _strip_layout(latex: str) -> str:
    """Remove labels, spacing and alignment, and rewrite old-style font switches as commands."""
    latex = "".join(split_top_level(re.sub(_LAYOUT, " ", latex), r"&|\\\\")[::2])
    latex = re.sub(r"\{\s*\\(bf|rm|cal)\b\s*([^{}]*)\}", r"{\\math\1{\2}}", latex)
    return " ".join(latex.split()).strip(" ,.;")


def _split_sides(line: str) -> tuple[str, str] | None:
    """Return the first and last side of a chain of equalities, which ends at a condition or any other relation."""
    chain = split_top_level(line, _END_OF_EQUALITY, brackets=True)[0]
    chain = re.sub(r"\\right\.\s*(?:\\q?quad\s*)*\\left\.|\\q?quad\b", " ", chain)
    parts = split_top_level(" ".join(chain.split()), _EQUALS, brackets=True)
    if len(parts) < 3 or not parts[0].strip():
        return None
    return f"{parts[0].strip()} {parts[1]}", parts[-1].strip().rstrip(" ,.;\\")


def _clean_prose(text: str, equations: dict[str, str]) -> str:
    """Make `text` self-contained: inline referenced `equations` (by label), and remove citations and markup."""
    text = re.sub(r"\s*~?\\(?:cite\w*|label|footnote)\*?(?:\[[^\]]*\])?\{[^{}]*\}", "", text)
    text = re.sub(
        r"\(?\\(?:eq|c|auto)?ref\{([^{}]*)\}\)?",
        lambda reference: f"${equations[reference[1]]}$" if reference[1] in equations else "[omitted]",
        text,
    )
    text = re.sub(r"\\(?:emph|textit|textbf)\{([^{}]*)\}", r"\1", text)
    return " ".join(re.sub(r"~|\\(?:noindent|maketitle|par|item)\b|\\(?:begin|end)\{[^{}]*\}", " ", text).split())
