"""Renders untrusted Markdown as HTML. Links, images and HTML tags in the input are escaped."""

import re
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

from grpo.solver.mathml import MAX_FORMULA_LENGTH, convert_to_mathml, has_unclosed_display_math, register_math_rules
from rewards.thinking import normalize_thinking, strip_thinking

_MULTIPLICATION = re.compile(r"(?<=[a-zA-Z\d)])\*\*?(?=[a-zA-Z\d(])")
_DISABLED_RULES = ["autolink", "code", "entity", "html_block", "html_inline", "image", "lheading", "link", "reference"]


def _parse_multiplication(state: StateInline, silent: bool) -> bool:
    """Parse the asterisks of 2*3*4 as text, since emphasis would render it as 234."""
    if match := _MULTIPLICATION.match(state.src, state.pos, state.posMax):
        if not silent:
            state.pending += match[0]
        state.pos = match.end()
    return bool(match)


_markdown = (
    MarkdownIt("commonmark", {"html": False, "breaks": True})
    .enable("table")
    .disable(_DISABLED_RULES)
    .use(register_math_rules)
)
_markdown.inline.ruler.before("emphasis", "multiplication", _parse_multiplication)
_markdown.render("Rules are compiled at *first* use,\nwhich is not thread-safe.")


def render_blocks(text: str) -> list[tuple[int, str]]:
    """Return the index of the first line, and the HTML, of each top-level block."""
    blocks, tokens, start = [], _markdown.parse(text), 0
    for index, token in enumerate(tokens):
        token.attrs.pop("style", None)  # table alignment; the Content-Security-Policy forbids inline styles
        if token.level == 0 and token.nesting <= 0:
            line = (tokens[start].map or [0])[0]
            blocks.append((line, _markdown.renderer.render(tokens[start : index + 1], _markdown.options, {})))
            start = index + 1
    return blocks


def render_markdown(text: str) -> str:
    """Render Markdown with LaTeX formulas as HTML."""
    return "".join(html for _, html in render_blocks(text))


def render_answer(answer: str) -> str:
    """Render a final answer, which is either undelimited LaTeX from a box, or prose with delimited formulas."""
    is_prose = re.search(r"(?<!\\)\$|\\[(\[]", answer) or ("\\" not in answer and re.search(r"[^\W\d]{3}", answer))
    return (None if is_prose else convert_to_mathml(answer)) or _markdown.renderInline(answer)


def split_thinking(text: str) -> dict[str, str]:
    """Split `text` into `thinking` and `solution`, which is the part that the checker reads."""
    text = normalize_thinking(text)
    solution = strip_thinking(text)
    closed = re.match(r"(?s)(?:.*</think>)?", text)
    assert closed is not None
    thinking = closed[0] + text[closed.end() :].removeprefix(solution)
    return {"thinking": re.sub(r"</?think>", "", thinking).strip(), "solution": solution.strip()}


class IncrementalRenderer:
    """Renders a streamed text. Only its last two blocks can still change, so earlier ones are not rendered again."""

    def __init__(self) -> None:
        self._stable_text, self._stable_block_count = "", 0

    def update(self, text: str) -> dict[str, Any]:
        """Return the number of previous blocks to `keep`, and the HTML of the `blocks` that follow them."""
        text = re.sub(r"\r\n?", "\n", text)  # to count lines as the parser does
        if not text.startswith(self._stable_text):  # a late </think> has reclassified the text as thinking
            self._stable_text, self._stable_block_count = "", 0
        suffix = text[len(self._stable_text) :]
        blocks = render_blocks(suffix)
        update = {"keep": self._stable_block_count, "blocks": [html for _, html in blocks]}
        if len(blocks) > 2:
            prefix = "\n".join(suffix.split("\n")[: blocks[-2][0]]) + "\n"
            # The lines of an unclosed display formula parse as blocks, but will be merged when it closes.
            if len(suffix) > 2 * MAX_FORMULA_LENGTH or not has_unclosed_display_math(prefix):
                self._stable_text += prefix
                self._stable_block_count += len(blocks) - 2
        return update
