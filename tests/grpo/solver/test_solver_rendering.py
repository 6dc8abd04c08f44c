"""Markdown and LaTeX rendering of the solver's responses."""

from xml.etree import ElementTree

import pytest

from grpo.solver import rendering
from grpo.solver.rendering import IncrementalRenderer, render_answer, render_markdown, split_thinking
from tests.helpers.solver import build_injection_texts

WORKED_SOLUTION = r"""## Plan
1. Subtract, so that \(3x = 15\).

2. Divide:
   \[
   x = 15
   - 10
   \]
We have
$$\begin{aligned} a &= 1 \\ b &< 2 \end{aligned}$$

| a | b |
|---|--:|
| $1$ | **2** |

```python
print(1)

print(2)
```
So it is \boxed{\frac{10}{2}}.
"""


def parse_html(html):
    return ElementTree.fromstring(f"<div>{html}</div>")


@pytest.mark.parametrize("render", [render_markdown, render_answer])
@pytest.mark.parametrize("text", build_injection_texts("http://127.0.0.1"), ids=lambda text: text[:30])
def test_injected_markup_is_escaped(render, text):
    root = parse_html(render(text))
    html_tags = {"div", "p", "br", "span", "pre", "code", "table", "thead", "tbody", "tr", "th", "td"}
    mathml_tags = {"math", "mrow", "mi", "mo", "mn", "mtext", "mstyle", "mspace", "menclose"}
    assert {element.tag for element in root.iter()} <= html_tags | mathml_tags
    names = {name for element in root.iter() if element.tag not in ("span", "code") for name in element.attrib}
    assert names <= {"display", "notation", "stretchy", "width", "mathvariant"}
    assert "canary" in "".join(root.itertext())


def test_markdown_and_every_formula_delimiter_are_rendered():
    root = parse_html(render_markdown(WORKED_SOLUTION))
    formulas = [(math.get("display"), "".join(math.itertext())) for math in root.iter("math")]
    assert formulas == [
        ("inline", "3x=15"),
        ("block", "x=15−10"),
        ("block", "a=1b<2"),
        ("inline", "1"),
        ("inline", "102"),
    ]
    assert [element.tag for element in root] == ["h2", "ol", "p", "span", "table", "pre", "p"]
    assert root.find(".//menclose//mfrac") is not None


@pytest.mark.parametrize(
    "text", ["It costs $5, and $6 with tax.", "From $5-$6.", "2*3*4 and x**2 + y**2", "So $x = 1", "a &lt; b < c"]
)
def test_prices_and_operators_are_not_parsed_as_markup(text):
    (paragraph,) = parse_html(render_markdown(text))
    assert (paragraph.text, len(paragraph)) == (text, 0)


@pytest.mark.parametrize("text", [r"$\frac{1}{$", r"$\frac{1}$", r"\(x^\)", r"\[\left( x\]", "$a_1_2$"])
def test_invalid_latex_is_shown_verbatim(text):
    assert parse_html(render_markdown(text)).find(".//code").text == text


def test_unescaped_percent_sign_does_not_start_a_comment():
    assert "".join(parse_html(render_markdown(r"$50% + 5\% = x$")).itertext()).strip() == "50%+5%=x"


@pytest.mark.parametrize(
    ("answer", "is_formula"), [(r"\frac{5}{6}", True), ("x^2", True), ("$5$ apples", True), ("no solution", False)]
)
def test_answer_is_rendered_as_a_formula_unless_it_is_prose(answer, is_formula):
    html = render_answer(answer)
    assert ("<math" in html, html == answer) == (is_formula, not is_formula)


@pytest.mark.parametrize(
    ("text", "thinking", "solution"),
    [
        ("7", "", "7"),
        ("<think>hm</think> 7", "hm", "7"),
        ("<think>hm", "hm", ""),
        ("hm</think>7", "hm", "7"),
        ("7<think> or 7", "or 7", "7"),
    ],
)
def test_thinking_is_split_from_the_solution(text, thinking, solution):
    assert split_thinking(text) == {"thinking": thinking, "solution": solution}


def render_incrementally(texts):
    renderer, blocks = IncrementalRenderer(), []
    for text in texts:
        update = renderer.update(text)
        blocks = blocks[: update["keep"]] + update["blocks"]
    return "".join(blocks)


@pytest.mark.parametrize(
    "text", [WORKED_SOLUTION, WORKED_SOLUTION.replace("\n", "\r\n"), "So\n\\[\na\n- b\n\n= c\n\n+ d\n\\]\n\nend"]
)
def test_incremental_rendering_equals_full_rendering(text):
    assert render_incrementally(text[:end] for end in range(len(text) + 1)) == render_markdown(text)
    assert render_incrementally([text, "again"]) == render_markdown("again")


def test_incremental_rendering_parses_at_most_three_paragraphs(monkeypatch):
    parsed, blocks, paragraph = [], rendering.render_blocks, "Then $x = 1$.\n\n"
    monkeypatch.setattr(rendering, "render_blocks", lambda text: parsed.append(text) or blocks(text))
    assert render_incrementally(paragraph * count for count in range(201)).count("<math") == 200
    assert max(map(len, parsed)) <= 3 * len(paragraph)
