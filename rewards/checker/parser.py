"""A recursive-descent parser from tokens to a parse tree. It never backtracks, so it runs in linear time.

The maintained LaTeX parsers are unsuitable: they take milliseconds per answer, and drop the bold fonts that determine
which symbols commute.
"""

from collections.abc import Callable, Collection

from rewards.checker.notation import ACCENTS, BIG_OPERATORS, FUNCTIONS, PRODUCTS, RELATIONS
from rewards.checker.tokens import OPENERS, Token, is_number, is_symbol, tokenize
from rewards.checker.tree import (
    COMPOUND_NUMERAL,
    EMPTY,
    ComplexityError,
    InvalidExpressionError,
    Node,
    make_call,
    make_negation,
    make_number,
    make_symbol,
    split_differential,
)

MAX_DEPTH = 30
_FENCES = {"<|": ("|>", "abs"), "<‖": ("‖>", "norm"), "⌊": ("⌋", "floor"), "⌈": ("⌉", "ceil")}
_SEPARATORS = (",", ";", "and", "or")
_FACTOR_STARTS = {*OPENERS, *_FENCES, *ACCENTS, *FUNCTIONS, *BIG_OPERATORS, "frac", "binom"}
_FUNCTION_LETTERS = ("f", "Q", "delta", "Gamma")
_END = Token("")


def parse_expression(text: str) -> Node:
    """Parse normalized `text`. Raises InvalidExpressionError, or ComplexityError if it nests deeper than MAX_DEPTH."""
    return _Parser(tokenize(text)).parse_all()


class _Parser:
    def __init__(self, tokens: list[Token], depth: int = 0) -> None:
        self._tokens = tokens[::-1]
        self._depth = depth

    @property
    def _lookahead(self) -> str:
        return self._tokens[-1].text if self._tokens else ""

    def _consume_token(self) -> Token:
        return self._tokens.pop() if self._tokens else _END

    def _accept_token(self, *texts: str) -> str:
        """Consume and return the next token's text if it is in `texts`. Otherwise return ""."""
        return self._consume_token().text if self._lookahead in texts else ""

    def _expect_token(self, *texts: str) -> str:
        if self._lookahead not in texts:
            raise InvalidExpressionError(f"expected {texts[0]} but found {self._lookahead or 'the end'}")
        return self._consume_token().text

    def _parse_chain(
        self, parse_operand: Callable[[], Node], operators: Collection[str]
    ) -> tuple[tuple[Node, ...], list[str]]:
        """Parse operands separated by `operators`. Return the operands and the operators between them."""
        operands, operator_texts = [parse_operand()], []
        while self._lookahead in operators:
            operator_texts.append(self._consume_token().text)
            operands.append(parse_operand())
        return tuple(operands), operator_texts

    def _parse_binary(self, parse_operand: Callable[[], Node], operators: Collection[str]) -> Node:
        """Parse left-associative `operators` into nested call nodes."""
        operands, operator_texts = self._parse_chain(parse_operand, operators)
        self._check_depth(len(operator_texts))
        result = operands[0]
        for operator, right in zip(operator_texts, operands[1:], strict=True):
            result = make_call(operator, result, right)
        return result

    def _check_depth(self, extra_depth: int = 0) -> None:
        if self._depth + extra_depth > MAX_DEPTH:
            raise ComplexityError(f"it nests more than {MAX_DEPTH} deep")

    # Grammar rules, from the lowest precedence to the highest.

    def parse_all(self) -> Node:
        """Parse all remaining tokens as one expression."""
        node = self._parse_infix()
        if self._tokens:
            raise InvalidExpressionError(f"unexpected {self._lookahead}")
        return node

    def _parse_infix(self) -> Node:
        node = self._parse_list()
        if infix := self._accept_token("mid", "over", "choose"):
            right = self._parse_list()
            return (
                Node("div", (node, right))
                if infix == "over"
                else make_call(infix.replace("choose", "binom"), node, right)
            )
        return node

    def _parse_list(self) -> Node:
        items, separators = [self._parse_relation()], []
        while self._lookahead in _SEPARATORS:
            separators.append(self._consume_token().text)
            separators[-1] = self._accept_token("and", "or") or separators[-1]
            items.append(self._parse_relation())
        return Node("list", tuple(items), max(separators, key=_SEPARATORS.index)) if separators else items[0]

    def _parse_relation(self) -> Node:
        sides, operators = self._parse_chain(
            lambda: EMPTY if self._lookahead in RELATIONS else self._parse_ratio(), RELATIONS
        )
        return Node("rel", sides, " ".join(operators)) if operators else sides[0]

    def _parse_ratio(self) -> Node:
        parts, operator_texts = self._parse_chain(self._parse_union, (":",))
        return Node("ratio", parts) if operator_texts else parts[0]

    def _parse_union(self) -> Node:
        parts, operator_texts = self._parse_chain(lambda: self._parse_binary(self._parse_sum, ("∩", "∖")), ("∪",))
        return Node("union", parts) if operator_texts else parts[0]

    def _parse_sum(self) -> Node:
        terms = [self._parse_binary(self._parse_product, PRODUCTS)]
        while self._lookahead in ("+", "-", "±", "∓"):
            terms.append(self._parse_binary(self._parse_product, PRODUCTS))
        return Node("add", tuple(terms)) if len(terms) > 1 else terms[0]

    def _parse_product(self) -> Node:
        signs = self._parse_signs()
        factors = [self._parse_power()]
        while True:
            if operator := self._accept_token("*", "×", "/", "÷"):
                factor = _apply_signs(self._parse_signs(), self._parse_power())
                if operator == "×" and factor.kind == factors[-1].kind == "sym":
                    factors[-1] = make_call("×", factors[-1], factor)  # the cross product, if both are vectors
                elif operator in "*×":
                    factors.append(factor)
                else:
                    self._check_depth(sum(node.kind == "div" for node in factors[0].walk()) // 4)
                    factors = [Node("div", (_join_factors(factors), factor), operator.strip("/"))]
            elif self._is_factor_start():
                if is_number(self._lookahead) and factors[-1].kind == "num":
                    raise InvalidExpressionError("two numerals have no operator between them")
                factors.append(self._parse_power())
            else:
                return _apply_signs(signs, _join_factors(factors))

    def _parse_signs(self) -> list[str]:
        signs = []
        while sign := self._accept_token("+", "-", "±", "∓"):
            signs.append(sign)
            self._check_depth(len(signs))
        return signs

    def _is_factor_start(self, offset: int = 0) -> bool:
        text = self._tokens[-1 - offset].text if len(self._tokens) > offset else ""
        return text in _FACTOR_STARTS or is_number(text) or is_symbol(text) or text.startswith("\\begin")

    def _parse_power(self) -> Node:
        """Parse an atom with its subscript and superscript in either order, its arguments and its postfix operators."""
        self._depth += 1
        self._check_depth()
        node, exponent = self._parse_atom(), None
        for _ in range(MAX_DEPTH):
            if self._lookahead == "_":
                node = _apply_subscript(node, self._parse_subscript())
            elif self._accept_token("'"):
                node = node._replace(text=node.text + "'") if node.kind == "sym" else make_call("prime", node)
            elif exponent is None and self._accept_token("^"):
                exponent = self._parse_exponent(node)
            elif node.kind in ("sym", "apply") and self._lookahead in ("(", "[", r"\{") and self._has_arguments(node):
                group = self._parse_brackets()
                node = Node("apply", (node, *(group.args if group.kind in ("tuple", "set") else (group,))))
            elif postfix := self._accept_token("!", "%", "°"):
                node, exponent = (
                    _apply_postfix(node if exponent is None else Node("pow", (node, exponent)), postfix),
                    None,
                )
            else:
                break
        self._depth -= 1
        return node if exponent is None else Node("pow", (node, exponent))

    def _has_arguments(self, head: Node) -> bool:
        """Return whether the next brackets are arguments, as in x(t) or g(a, b), and not a factor: n(n + 1)."""
        argument_tokens, depth = [], 0
        for text, _ in reversed(self._tokens[-200:]):
            depth += (text in OPENERS) - (text in (")", "]", "}", r"\}", "⌋", "⌉", "⟩"))
            if depth == 0:
                break
            if depth == 1:
                argument_tokens.append(text)
        if head.text in ("pi", "e", "i") and not head.args:
            return False
        is_function = head.text.rstrip("'") in _FUNCTION_LETTERS or head.text.startswith(("mathbb", "mathcal"))
        is_shifted = argument_tokens[1:3] in (["t", "-"], ["t", "+"]) or (
            argument_tokens[:1] == ["["] and len(argument_tokens) == 4
        )
        is_likely_function = (is_function and not head.bold) or is_shifted or (head.text == "J" and head.args)
        if (is_likely_function and head.text not in argument_tokens) or {",", ";", "mid"} & set(argument_tokens):
            return True
        starts_with_symbol = (
            len(argument_tokens) > 1 and is_symbol(argument_tokens[1]) and argument_tokens[2:3] in ([], ["_"], ["'"])
        )
        return (len(argument_tokens) == 2 and is_number(argument_tokens[1])) or (
            starts_with_symbol and len(argument_tokens) <= 4
        )

    def _parse_exponent(self, base: Node) -> Node:
        if self._accept_token("*"):
            return make_symbol("*")
        if self._lookahead in ("+", "-") and not self._is_factor_start(offset=1):
            return make_call("name", make_symbol(self._consume_token().text))  # as in the one-sided limit 0^+
        next_texts = [token.text for token in self._tokens[:-6:-1]]
        if base.kind == "sym" and base.text != "e" and next_texts[:2] + next_texts[3:] == ["{", "(", ")", "}"]:
            return make_call("label", self._parse_argument())  # x^{(t)} is not a power
        if self._lookahead == "{":
            return self._parse_script_group()
        self._depth += 1
        self._check_depth()
        signs, exponent = self._parse_signs(), self._parse_argument()
        if self._accept_token("^"):
            exponent = Node("pow", (exponent, self._parse_exponent(exponent)))
        self._depth -= 1
        return _apply_signs(signs, exponent)

    def _parse_subscript(self) -> Node:
        self._expect_token("_")
        if self._lookahead == "{":
            return self._parse_script_group()
        return (
            make_symbol(self._consume_token().text)
            if self._lookahead in BIG_OPERATORS or not self._is_factor_start()
            else self._parse_argument()
        )

    def _parse_script_group(self) -> Node:
        """Parse a braced subscript or superscript. One that is not an expression, as in x_{+}, is part of a name."""
        group_tokens: list[Token] = []
        depth = 0
        while depth or not group_tokens:
            group_tokens.append(self._consume_token())
            depth += (group_tokens[-1].text == "{") - (group_tokens[-1].text == "}")
            if group_tokens[-1] is _END:
                raise InvalidExpressionError("a brace is not closed")
        tokens = [Token(",") if token.text == r"\\" else token for token in group_tokens[1:-1]]
        try:
            return _Parser(tokens, self._depth).parse_all()
        except InvalidExpressionError:
            return make_call("name", *(make_symbol(token.text) for token in tokens))

    def _parse_argument(self, one_digit: bool = False) -> Node:
        r"""Parse a command's argument: a group or one token. `one_digit` consumes a single digit, as in \frac12."""
        if is_number(self._lookahead):
            digits = self._consume_token().text
            if one_digit and len(digits) > 1 and digits.isdigit():
                self._tokens.append(Token(digits[1:]))
                digits = digits[0]
            return make_number(digits)
        self._depth += 1
        self._check_depth()
        node = self._parse_atom()
        self._depth -= 1
        return node

    def _parse_atom(self) -> Node:
        if self._lookahead in ("(", "[", r"\{", "⟨", "{"):
            return self._parse_brackets()
        text, bold = self._consume_token()
        if is_number(text):
            return Node("sym", text=text, bold=True) if bold and self._lookahead == "_" else self._parse_number(text)
        if text in ("angle", "triangle"):
            return self._parse_figure(text)
        if is_symbol(text):
            return Node("sym", text=text, bold=bold)
        if text in _FENCES:
            closer, name = _FENCES[text]
            operand = self._parse_list()
            self._expect_token(closer)
            return make_call(name, operand)
        if text == "frac":
            return _make_fraction(self._parse_argument(one_digit=True), self._parse_argument(one_digit=True))
        if text == "binom":
            first = self._parse_argument(one_digit=True)
            return make_call(
                text, *(first.args if first.kind == "tuple" else (first, self._parse_argument(one_digit=True)))
            )
        if text in ACCENTS:
            node = self._parse_argument()
            letters = "".join(arg.text if arg.kind == "sym" and not arg.args else "?" for arg in node.args)
            is_sequence = (text == "vec" and letters.isupper()) or (text == "bar" and set(letters) <= set("abcd"))
            if node.kind == "mul" and letters.isalpha() and is_sequence:  # the vector AB, or the digits abc
                return make_symbol(f"{text} {letters}")
            return (
                node._replace(text=f"{text} {node.text}", bold=bold or node.bold)
                if node.kind == "sym"
                else make_call(text, node)
            )
        if text in FUNCTIONS:
            return self._parse_function(text)
        if text in BIG_OPERATORS:
            return self._parse_big_operator(text)
        if text.startswith("\\begin"):
            return self._parse_environment(text)
        raise InvalidExpressionError(f"unexpected {text or 'end'}")

    def _parse_figure(self, name: str) -> Node:
        """Parse the vertices of an angle or a triangle, which are a sequence and not a product."""
        vertices = ""
        while len(self._lookahead) == 1 and self._lookahead.isupper() and self._tokens[-2:-1] != [Token("_")]:
            vertices += self._consume_token().text
        return make_symbol(f"{name} {min(vertices, vertices[::-1]) if name == 'angle' else vertices}".strip())

    def _parse_number(self, digits: str) -> Node:
        """Parse the numeral `digits`, which may start a repeating decimal or a mixed number."""
        next_texts = [token.text for token in self._tokens[:-8:-1]]
        if "." in digits and next_texts[:1] in (["bar"], ["dot"]):
            is_dotted = self._consume_token().text == "dot"
            period = self._parse_argument().text
            if is_dotted and Token("dot") in self._tokens[-2:]:  # dots mark the first and last digits of the period
                period += self._consume_token().text if is_number(self._lookahead) else ""
                self._expect_token("dot")
                period += self._parse_argument().text
            if not period.isdigit():
                raise InvalidExpressionError("a repeating decimal has no digits")
            shift = "0" * len(digits.partition(".")[2])
            return Node(
                "add",
                (make_number(digits), Node("div", (make_number(period), make_number("9" * len(period) + shift)))),
                COMPOUND_NUMERAL,
            )
        parts = [text for text in next_texts[1:] if text not in ("{", "}")]
        if digits.isdigit() and next_texts[:1] == ["frac"] and parts[:1] and parts[0].isdigit():
            fraction = self._parse_atom()
            numerator, denominator = (part.text if part.kind == "num" else "" for part in fraction.args)
            is_mixed_number = (
                numerator.isdigit()
                and denominator.isdigit()
                and (len(numerator), numerator) < (len(denominator), denominator)
            )
            return (
                Node("add", (make_number(digits), fraction), COMPOUND_NUMERAL)
                if is_mixed_number
                else Node("mul", (make_number(digits), fraction))
            )
        return make_number(digits)

    def _parse_brackets(self) -> Node:
        opener = self._consume_token().text
        if opener == r"\{" and self._accept_token(r"\}"):
            return Node("set")
        content = self._parse_infix()
        if opener == r"\{" and content.kind == "rel" and (ratio := content.args[0]).kind == "ratio":  # {x : x > 0}
            content = make_call("mid", ratio.args[0], content._replace(args=(ratio.args[-1], *content.args[1:])))
        closer = self._expect_token(*{"{": ["}"], r"\{": [r"\}"], "⟨": ["⟩"]}.get(opener, [")", "]"]))
        items = content.args if content.kind == "list" and content.text in ",;" else (content,)
        if opener == r"\{" or (opener == "{" and (content.text == "mid" or len(items) > 1)):
            return Node("set", items)
        if len(items) > 1 or opener == "⟨":
            return Node("tuple", items, opener + closer)
        if opener + closer in ("(]", "[)"):
            raise InvalidExpressionError("brackets do not match")
        return content

    def _parse_scripts(self) -> tuple[Node, Node]:
        lower = upper = EMPTY
        for _ in range(2):
            if self._lookahead == "_":
                lower = self._parse_subscript()
            elif self._accept_token("^"):
                upper = self._parse_exponent(EMPTY)
        return lower, upper

    def _parse_function(self, name: str) -> Node:
        if name in ("sqrt", "cbrt"):
            degree = self._parse_brackets() if self._lookahead == "[" else make_number(2 if name == "sqrt" else 3)
            return make_call("root", self._parse_argument(), degree)
        base, exponent = self._parse_scripts()
        if name == "log" and base is EMPTY and self._lookahead in ("2", "10") and self._tokens[-2:-1] == [Token("(")]:
            base = make_number(self._consume_token().text)
        if self._lookahead in ("(", "[", r"\{"):
            content = self._parse_brackets()
            arguments = content.args if content.kind in ("tuple", "set") else (content,)
        elif self._is_factor_start() or self._lookahead == "-":
            signs, factors = self._parse_signs(), [self._parse_power()]
            while (is_symbol(self._lookahead) and self._lookahead != "d") or self._lookahead == "frac":
                factors.append(self._parse_power())
            arguments = (_apply_signs(signs, _join_factors(factors)),)
        else:
            arguments = (EMPTY,)
        if exponent == make_negation(make_number(1)) and name in ("sin", "cos", "tan", "cot"):
            return make_call("a" + name, *arguments)
        node = make_call(name, *arguments, *([] if base is EMPTY else [base]))
        return node if exponent is EMPTY else Node("pow", (node, exponent))

    def _parse_big_operator(self, name: str) -> Node:
        lower, upper = self._parse_scripts()
        if name in ("max", "min") and lower is EMPTY and self._lookahead in ("(", "[", r"\{"):
            content = self._parse_brackets()
            return make_call(name, *(content.args if content.kind in ("tuple", "set") else (content,)))
        body = self._parse_product() if self._is_factor_start() or self._lookahead == "-" else EMPTY
        return Node("big", (lower, upper, self._extend_integrand(body) if name == "int" else body), name)

    def _extend_integrand(self, first_term: Node) -> Node:
        """Parse the remaining terms of an integrand without brackets, as in \\int x + 1 dx."""
        terms = [first_term]
        while (
            split_differential(terms[-1])[0] == EMPTY and self._lookahead in ("+", "-") and Token("d") in self._tokens
        ):
            terms.append(self._parse_product())
        if len(terms) == 1:
            return first_term
        variable, last_term = split_differential(terms[-1])
        integrand = Node("add", (*terms[:-1], last_term))
        return integrand if variable == EMPTY else Node("mul", (integrand, make_symbol("d"), variable))

    def _parse_environment(self, begin: str) -> Node:
        name = begin.partition("{")[2].rstrip("*}")
        if name == "array":
            self._parse_argument()  # skip the column specification
        rows = []
        while not self._lookahead.startswith("\\end"):
            self._accept_token("&")
            rows.append(Node("tuple", self._parse_chain(self._parse_list, ("&",))[0], "()"))
            if not self._accept_token(r"\\"):
                break
        if not self._consume_token().text.startswith("\\end") or not rows:
            raise InvalidExpressionError(f"{name} is empty or not closed")
        if name.endswith(("matrix", "array")):
            matrix = Node("matrix", tuple(rows))
            return make_call("det", matrix) if name == "vmatrix" else matrix
        cells = tuple(row.args[0] if len(row.args) == 1 else row for row in rows)
        return Node("list", cells, ",") if len(cells) > 1 else cells[0]


def _join_factors(factors: list[Node]) -> Node:
    return Node("mul", tuple(factors)) if len(factors) > 1 else factors[0]


def _make_fraction(numerator: Node, denominator: Node) -> Node:
    """Return a division node, or a derivative for dy/dx, in which d does not cancel."""
    first_factors = [
        next(node for node in side.walk() if node.kind not in ("mul", "pow")) for side in (numerator, denominator)
    ]
    is_derivative = (
        denominator.kind == "mul"
        and first_factors[0] == first_factors[1]
        and first_factors[0] in (make_symbol("d"), make_symbol("partial"))
    )
    return make_call("derivative", numerator, denominator) if is_derivative else Node("div", (numerator, denominator))


def _apply_signs(signs: list[str], node: Node) -> Node:
    for sign in reversed(signs):
        if sign != "+":
            node = make_negation(node) if sign == "-" else Node("pm", (node,), sign)
    return node


def _apply_subscript(node: Node, subscript: Node) -> Node:
    if node.kind == "sym" and not node.args:
        return node._replace(args=(subscript,))
    if node.kind == "pow" and node.args[0].kind == "sym":
        return node._replace(args=(_apply_subscript(node.args[0], subscript), node.args[1]))
    if node.kind == "call" and node.text == "norm":
        return node if subscript == make_number(2) else make_call("norm", *node.args, subscript)
    return make_call("entry", node, subscript)


def _apply_postfix(node: Node, operator: str) -> Node:
    if operator == "!":
        return make_call("factorial2", *node.args) if node.text == "factorial" else make_call("factorial", node)
    return make_call(operator, node)
