"""Span-based parser of LaTeX formulas, which masks or mutates one factor and leaves the other text unchanged."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from grpo.systems.equations.latex import read_braced_group

MAX_FORMULA_LENGTH = 1000  # characters
_TOKEN = re.compile(
    r"\s*(\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\s*(?:\\[a-zA-Z]+|\\?.)|\\[a-zA-Z]+|\\.|\d+(?:\.\d+)?|.)", re.DOTALL
)
_UNARY_COMMANDS = """mathbf mathrm mathcal mathbb mathsf mathit boldsymbol pmb text operatorname sqrt hat bar tilde
widehat widetilde overline vec dot""".split()
_ARGUMENT_COUNTS = {"frac": 2, "dfrac": 2, "tfrac": 2, "binom": 2} | dict.fromkeys(_UNARY_COMMANDS, 1)
_FUNCTION = re.compile(r"\\(?:log|ln|exp|sin|cos|tan|det|min|max|Re|Im|mathrm|text|operatorname|mathbb)(?![a-zA-Z])")
_OPERATOR = re.compile(
    r"[-+,/<>*]|\\(?:cdot|times|otimes|odot|pm|sum|prod|int|ldots|cdots|dots|mid|middle)(?![a-zA-Z])"
)
_SUPERSCRIPT_OPERATOR = re.compile(r"\^\s*(?:\{\s*(?:-1|2|\*|(?:\\\w+\s*)?\{?[HT]\}?)\s*\}|[HT*2](?!\d))")
_PREFIX_FUNCTION = re.compile(r"\\(?:log|ln|exp|sin|cos|tan|Delta$)")  # takes an argument without brackets
_VERTICAL_BARS = ("|", "\\|")


@dataclass(frozen=True)
class Node:
    """A factor or an operator, as a span of the formula's text."""

    start: int
    end: int
    inner_spans: tuple[tuple[int, int], ...] = ()  # the content of its brackets, or its numerator and denominator
    is_operator: bool = False
    is_function: bool = False


@dataclass(frozen=True)
class Mutation:
    """A replacement of the span from `start` to `end` by `text`."""

    category: str  # stored in a problem's `mistakes` column
    start: int
    end: int
    text: str


def _get_depth_change(token: str) -> int:
    """Return 1 for an opening bracket, -1 for a closing bracket, and otherwise 0."""
    if re.match(r"\\(?:left|right)", token):
        return 1 if token.startswith("\\left") else -1
    return token.endswith(("(", "[", "\\{")) - token.endswith((")", "]", "\\}"))


class Formula:
    """The LaTeX of one side of an equation."""

    def __init__(self, text: str) -> None:
        self.text = text

    def get_text(self, node: Node) -> str:
        """Return the LaTeX of `node`."""
        return self.text[node.start : node.end]

    def list_leaves(self) -> list[Node]:
        """Return the factors that can be masked, in text order."""
        nodes = (node for level in self._iterate_levels(0, len(self.text)) for node in level)
        leaves = (node for node in nodes if not (node.inner_spans or node.is_operator))
        return sorted(leaves, key=lambda leaf: leaf.start)

    def apply_mutations(self, *mutations: Mutation) -> str:
        """Return the text with `mutations` applied. Their spans must not overlap."""
        text = self.text
        for mutation in sorted(mutations, key=lambda mutation: -mutation.start):
            text = f"{text[: mutation.start]} {mutation.text} {text[mutation.end :]}"
        return " ".join(text.split())

    def iterate_mutations(self) -> Iterator[Mutation]:
        """Yield plausible errors, some of which may leave the value unchanged.

        Some lengthen the formula, so that the longest option is not always the correct one.
        """
        for script in _SUPERSCRIPT_OPERATOR.finditer(self.text):
            if script[0].count("{") == script[0].count("}"):
                yield Mutation("dropped operator", *script.span(), "")
                if "H" in script[0]:
                    yield Mutation("changed operator", *script.span(), script[0].replace("H", "T"))
        symbols = [leaf for leaf in self.list_leaves() if not self.get_text(leaf)[0].isdigit()]
        for leaf, other in zip(symbols, symbols[2:] + symbols[:2], strict=True):
            text = self.get_text(leaf)
            if not re.search(r"['^]", text):
                exponent = "H" if re.search("bf|bold", text) else "2"
                yield Mutation("added operator", leaf.start, leaf.end, f"{text}^{exponent}")
            if other != leaf:
                yield Mutation("added factor", leaf.start, leaf.end, f"{text} {self.get_text(other)}")
        for level in self._iterate_levels(0, len(self.text)):
            yield from self._iterate_level_mutations(level)

    def _iterate_level_mutations(self, level: list[Node]) -> Iterator[Mutation]:
        for node in level:
            spans = node.inner_spans
            operands = [self.text[start:end] for start, end in spans]
            if len(operands) == 1 and (node.is_function or self.get_text(node).startswith("\\sqrt")):
                needs_brackets = any(child.is_operator for child in self._parse_nodes(*spans[0]))
                replacement = f"({operands[0]})" if needs_brackets else operands[0]
                yield Mutation("dropped operator", node.start, node.end, replacement)
            if len(operands) == 2:
                yield Mutation("reordered", spans[0][0], spans[1][1], f"{operands[1]}}}{{{operands[0]}")
        for left, right in pairwise(level):
            if not (left.is_operator or right.is_operator):
                yield Mutation("reordered", left.start, right.end, f"{self.get_text(right)} {self.get_text(left)}")
                yield Mutation("dropped factor", left.start, left.end, "")
        signs = [node for node in level[1:] if self.get_text(node) in ("+", "-")]
        for sign, next_sign in pairwise([*signs, None]):
            assert sign is not None
            yield Mutation("dropped term", sign.start, next_sign.start if next_sign else level[-1].end, "")
            yield Mutation("changed sign", sign.start, sign.end, "-" if self.get_text(sign) == "+" else "+")

    def _iterate_levels(self, start: int, end: int) -> Iterator[list[Node]]:
        """Yield the top-level nodes of a span, and then recursively those of each bracket and fraction in it."""
        nodes = self._parse_nodes(start, end)
        yield nodes
        for node in nodes:
            for span in node.inner_spans:
                yield from self._iterate_levels(*span)

    def _parse_nodes(self, start: int, end: int) -> list[Node]:
        """Parse a span. A function, or a symbol followed by brackets, forms one node with its argument."""
        nodes: list[Node] = []
        while self._read_token(start, end)[0]:
            node = self._parse_atom(start, end)
            next_token = self._read_token(node.end, end)[0]
            is_function = bool(_FUNCTION.match(self.text, node.start)) and _get_depth_change(next_token) > 0
            is_symbol = not (node.is_operator or node.inner_spans or self.text[node.start].isdigit())
            is_call = is_symbol and next_token in ("(", "[")
            if is_function or is_call or (next_token and _PREFIX_FUNCTION.match(self.get_text(node))):
                argument = self._parse_atom(node.end, end)
                inner_spans = argument.inner_spans if is_function else ()
                node = Node(node.start, argument.end, inner_spans, is_function=is_function)
            nodes.append(node)
            start = node.end
        return nodes

    def _parse_atom(self, position: int, end: int) -> Node:
        """Parse one token or bracketed group, with its arguments, subscripts and superscripts."""
        token, start, position = self._read_token(position, end)
        inner_spans = []
        if _get_depth_change(token) > 0 or token in _VERTICAL_BARS:
            inner_start, depth = position, 1
            while depth and position < end:
                inner_token, inner_end, position = self._read_token(position, end)
                if token not in _VERTICAL_BARS:
                    depth += _get_depth_change(inner_token)
                elif inner_token == token:
                    depth -= 1
            if not depth:
                inner_spans.append((inner_start, inner_end))
        for _ in range(_ARGUMENT_COUNTS.get(token[1:], 0)):
            argument, argument_start, position = self._read_token(position, end)
            if argument == "{" and token.endswith(("frac", "sqrt")):
                inner_spans.append((argument_start + 1, position - 1))
        while True:
            suffix, _, suffix_end = self._read_token(position, end)
            if suffix in ("_", "^"):
                position = self._find_script_end(suffix_end, end)
            elif suffix in ("'", "\\limits"):
                position = suffix_end
            else:
                return Node(start, position, tuple(inner_spans), is_operator=bool(_OPERATOR.fullmatch(token)))

    def _find_script_end(self, position: int, end: int) -> int:
        """Return the index after the subscript or superscript at `position`. Without braces it takes one digit."""
        token, start, position = self._read_token(position, end)
        for _ in range(_ARGUMENT_COUNTS.get(token[1:], 0)):
            position = self._read_token(position, end)[2]
        return start + 1 if token[:1].isdigit() else position

    def _read_token(self, position: int, end: int) -> tuple[str, int, int]:
        """Return the next token ("" at `end`) and its span. For "{", the span covers the braced group."""
        match = _TOKEN.match(self.text, position, end)
        if not match or not match[1].strip():
            return "", end, end
        token, start = match[1], match.start(1)
        token_end = read_braced_group(self.text, start)[1] if token == "{" else match.end()
        return token, start, min(end, token_end)
