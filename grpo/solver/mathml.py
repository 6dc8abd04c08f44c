"""Converts LaTeX to sanitized MathML, and defines the Markdown rules that parse formulas."""

import html
import re
from functools import lru_cache
from xml.etree.ElementTree import tostring

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from rewards.checker.extraction import find_boxes

MAX_FORMULA_LENGTH = 2000  # characters. It also bounds the search for a closing delimiter
_ALLOWED_ATTRIBUTES = frozenset(
    "accent accentunder columnalign depth display displaystyle fence form height largeop linebreak linethickness "
    "lspace mathvariant maxsize minsize movablelimits notation rspace scriptlevel separator stretchy width".split()
)
_CHILD_COUNTS = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "msubsup": 3}
_MACRO = re.compile(r"\\(?:def|(?:re)?new(?:command|environment)|DeclareMathOperator)")  # can expand infinitely
_DISPLAY = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|(\\begin\{([a-zA-Z]+\*?)\}.+?\\end\{\4\})", re.DOTALL)
# Pandoc's rules, so that "$5 and $6" is not a formula. "$ x $", with a space on both sides, is also a formula.
_INLINE = re.compile(r"\\\((.+?)\\\)|\$(?!\s)((?:\\.|[^$\\])+)(?<!\s)\$(?!\d)|\$ ([^$\n]+) \$(?!\d)", re.DOTALL)


@lru_cache(maxsize=4096)
def convert_to_mathml(latex: str, display: bool = False) -> str | None:
    """Return sanitized MathML, or None for invalid LaTeX. latex2mathml leaves \\text unescaped and applies \\href."""
    if len(latex) > MAX_FORMULA_LENGTH or _MACRO.search(latex) or not _is_balanced(latex):
        return None
    latex = re.sub(r"\\(begin|end)\{aligned\}", r"\\\1{align*}", latex)
    latex = re.sub(r"\\(?:begin|end)\{equation\*?\}", "", latex)
    latex = re.sub(r"(?<!\\)%", r"\\%", latex)  # in model output, % is a percent sign and not a comment
    try:
        root = convert_to_element(latex, display="block" if display else "inline")
        for element in root.iter():
            if len(element) != _CHILD_COUNTS.get(element.tag, len(element)):
                return None
            element.attrib = {name: value for name, value in element.items() if name in _ALLOWED_ATTRIBUTES}
            element.text = html.unescape(element.text or "")  # symbols are entities; tostring escapes the text again
            if element.text in ("±", "∓"):  # as identifiers, they would get no operator spacing
                element.tag = "mo"
        return tostring(root, encoding="unicode", short_empty_elements=False)
    except Exception:  # latex2mathml's exceptions have no common base class
        return None


def _is_balanced(latex: str) -> bool:
    unescaped = re.sub(r"\\.", "", latex)
    return unescaped.count("{") == unescaped.count("}")


def has_unclosed_display_math(text: str) -> bool:
    """Return whether `text` opens a display formula that it does not close."""
    return bool(re.search(r"\$\$|\\\[|\\begin\{", _DISPLAY.sub("", text)))


def register_math_rules(markdown: MarkdownIt) -> None:
    """Add the formula rules. They accept display formulas inside paragraphs and lists, and an undelimited \\boxed."""
    markdown.block.ruler.before("table", "math", _parse_math_block, {"alt": ["paragraph", "list", "blockquote"]})
    markdown.inline.ruler.before("escape", "math", _parse_inline_math)
    markdown.add_render_rule("math", lambda _, tokens, index, *__: tokens[index].content)


def _render_formula(source: str, latex: str, display: bool) -> str:
    content = convert_to_mathml(latex, display) or f"<code>{html.escape(source)}</code>"
    return f'<span class="display">{content}</span>' if display else content


def _get_latex(match: re.Match[str]) -> str:
    return next(filter(None, match.groups()))


def _parse_math_block(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """Parse a display formula that spans entire lines, which must not be parsed as a list or a table."""
    start = state.bMarks[line] + state.tShift[line]
    match = _DISPLAY.match(state.src, start, min(start + MAX_FORMULA_LENGTH, state.eMarks[end_line - 1]))
    if not match:
        return False
    last_line = line + match[0].count("\n")
    if state.src[match.end() : state.eMarks[last_line]].strip():
        return False
    if not silent:
        token = state.push("math", "", 0)
        token.content, token.map = _render_formula(match[0], _get_latex(match), True), [line, last_line + 1]
        state.line = last_line + 1
    return True


def _parse_inline_math(state: StateInline, silent: bool) -> bool:
    if state.src[state.pos] not in "$\\":
        return False
    lookahead = state.src[state.pos : min(state.posMax, state.pos + MAX_FORMULA_LENGTH)]
    if match := _DISPLAY.match(lookahead) or _INLINE.match(lookahead):
        source, latex = match[0], _get_latex(match)
    elif lookahead.startswith("\\boxed{") and (boxes := find_boxes("\\boxed" + lookahead[6:].partition("\\boxed")[0])):
        source = latex = lookahead[: boxes[0][2]]
    else:
        return False
    if not silent:
        state.push("math", "", 0).content = _render_formula(source, latex, bool(match and match.re is _DISPLAY))
    state.pos += len(source)
    return True
