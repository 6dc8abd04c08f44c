"""Equivalence of structured answers: lists, tuples, sets, intervals, matrices, equations and inequalities."""

from collections.abc import Callable, Sequence
from itertools import pairwise, product

from rewards.checker import arithmetic
from rewards.checker.expression_equivalence import ExpressionComparator
from rewards.checker.forms import is_unsolved
from rewards.checker.intervals import Interval, is_range, list_intervals
from rewards.checker.labels import (
    group_solutions,
    is_labelled,
    is_name,
    is_same_name,
    remove_point_name,
    sort_by_label,
    unpack_equation,
)
from rewards.checker.plus_minus import expand_plus_minus
from rewards.checker.regions import is_same_region
from rewards.checker.tree import (
    EMPTY,
    REVERSED_OPERATORS,
    STRUCTURE_KINDS,
    Node,
    collect_symbols,
    is_equation,
    make_difference,
    make_number,
    make_scaled,
    make_symbol,
    split_relation,
)

_DEPENDENT_VARIABLES = [{make_symbol(name)} for name in ("y", "r", "rho")]
_BASIS = {
    Node("sym", text=accent + name, bold=bold): make_symbol(f"basis {name}")
    for name, accent, bold in product("ijk", ("", "hat ", "vec "), (False, True))
}


class StructureComparator:
    """Compares structures recursively, and delegates their elements to `comparator`."""

    def __init__(self, comparator: ExpressionComparator) -> None:
        self._comparator = comparator

    def is_equivalent(self, gold: Node, answer: Node) -> bool:
        """Return whether `answer` is equivalent to `gold`."""
        self._comparator.budget.spend_steps()
        gold, answer = self._normalize_node(gold), self._normalize_node(answer)
        if gold == answer:
            return True
        if self._comparator.criteria.worked_out and is_unsolved(answer, gold):
            return False
        if gold.kind == "list" and answer.kind == "rel" and answer.is_constant and self._is_sorted_chain(answer):
            return self._match_ordered(gold.args, answer.args)
        if _has_exclusions(answer) and gold.kind not in STRUCTURE_KINDS and not gold.is_constant:
            return self.is_equivalent(gold, answer.args[0])
        kinds = {gold.kind, answer.kind}
        if kinds != {"tuple"} and any(is_range(node) for node in (gold, answer)):
            gold_intervals, answer_intervals = list_intervals(gold), list_intervals(answer)
            if (is_same := is_same_region(gold, answer, self._comparator.budget)) is not None:
                return is_same
            if gold_intervals and answer_intervals:
                return self._match_unordered(gold_intervals, answer_intervals, self._match_intervals)
        if kinds == {"rel"}:
            return self._match_relations(gold, answer)
        if is_equation(answer) and not (gold.kind == "list" and answer.args[-1].kind not in STRUCTURE_KINDS):
            return self._is_solved_equation(answer) and self.is_equivalent(gold, answer.args[-1])
        if is_equation(gold) and is_name(gold.args[0]):
            is_unpacked = gold.args[0].kind == "tuple" and answer.kind == "list" and all(map(is_equation, answer.args))
            return self.is_equivalent(unpack_equation(gold) if is_unpacked else gold.args[-1], answer)
        if is_equation(gold) and len(gold.args) == 2 and answer.kind not in STRUCTURE_KINDS:
            omitted = collect_symbols(gold) - collect_symbols(answer)  # the answer is the right side of y = ...
            return omitted in _DEPENDENT_VARIABLES and self._is_solution(Node("rel", (*omitted, answer), "="), gold)
        if kinds == {"tuple", "apply"}:
            return self._match_collections(*map(remove_point_name, (gold, answer)))
        if "ratio" in kinds:
            return self._match_ratios(gold, answer)
        if kinds & {"list", "set", "tuple", "matrix"} and kinds <= {"list", "set", "tuple", "matrix"}:
            return self._match_collections(gold, answer)
        if kinds & {"list", "set"}:
            return self._match_members(gold, answer)
        if "tuple" in kinds or "matrix" in kinds:
            return self._match_vector(*((gold, answer) if gold.kind in STRUCTURE_KINDS else (answer, gold)))
        if {"%", "°"} & {gold.unsigned.text, answer.unsigned.text} and self._match_without_suffix(gold, answer):
            return True
        return self._comparator.is_equivalent(gold, answer)

    def _normalize_node(self, node: Node) -> Node:
        """Drop an approximation after an exact value, expand ±, and merge equivalent alternatives."""
        if node.kind == "rel" and "≈" in node.text and set(node.text.split()) <= {"=", "≈"}:
            exact_side_count = max(node.text.split().index("≈") + 1, 2 if is_name(node.args[0]) else 1)
            node = (
                Node("rel", node.args[:exact_side_count], " ".join("=" * (exact_side_count - 1)))
                if exact_side_count > 1
                else node.args[0]
            )
        if node == make_symbol("emptyset"):
            return Node("set")
        if node.text == "∈" and node.args[0].kind in ("sym", "tuple") and node.args[1].kind == "set":
            return node.args[1]
        if (
            node.kind == "pow"
            and node.args[0].kind == "tuple"
            and node.args[1] in (make_symbol("T"), make_symbol("top"))
        ):
            return node.args[0]
        if (
            node.kind == "mul"
            and node.args[-1].kind == "matrix"
            and all(arg.kind != "matrix" for arg in node.args[:-1])
        ):
            *scale, matrix = node.args
            rows = (row._replace(args=tuple(make_scaled(cell, *scale) for cell in row.args)) for row in matrix.args)
            return matrix._replace(args=tuple(rows))
        if node.kind == "list" and (solutions := group_solutions(node.args)):
            node = Node("list", solutions, ",")
        if node.kind in ("list", "set"):
            node = node._replace(args=tuple(item for arg in node.args for item in expand_plus_minus(arg)))
        elif len(signed := expand_plus_minus(node)) > 1:
            node = Node("list", signed, ",")
        if (
            node.kind == "list"
            and node.text == "or"
            and all(self.is_equivalent(node.args[0], arg) for arg in node.args[1:])
        ):
            return node.args[0]
        return node

    def _is_sorted_chain(self, chain: Node) -> bool:
        """Return whether `chain` is a true statement such as 2 < 5 < 9 or 9 > 5 > 2."""
        is_monotonic = set(chain.text.split()) in ({"<"}, {">"})
        return is_monotonic and all(self._comparator.is_less(*relation.args) for relation in split_relation(chain))

    def _match_vector(self, vector: Node, combination: Node) -> bool:
        """Return whether `combination`, such as 2i - j + 3k, has the three constant components of `vector`."""
        entries, combination = _list_entries(vector), combination.substitute(_BASIS)
        if len(entries) != 3 or not vector.is_constant or any(entry.kind in STRUCTURE_KINDS for entry in entries):
            return False
        terms = (make_scaled(entry, _BASIS[make_symbol(name)]) for entry, name in zip(entries, "ijk", strict=True))
        return not combination.is_constant and self._comparator.is_equivalent(Node("add", tuple(terms)), combination)

    def _is_solved_equation(self, equation: Node) -> bool:
        """Return whether `equation` gives a value, as x = 6 and a + b = 6 do. 2x = 6 and 5 = 6 do not."""
        left, right = equation.args[0], equation.args[-1]
        numerals = [side for side in equation.args if side.unsigned.kind == "num"]
        if not all(self._comparator.is_equivalent(numerals[0], side) for side in numerals[1:]):
            return False
        unknowns = {node for node in left.walk() if node.kind == "sym" and not node.is_constant}
        needs_solving = len(unknowns) == 1 or (left.kind == "add" and right == make_number(0))
        if is_name(left) or left.is_constant or left.kind not in ("add", "mul") or not needs_solving:
            return True
        # Accept an identity, such as a factorization.
        return not right.is_constant and self._comparator.is_equivalent(left, right)

    def _match_without_suffix(self, gold: Node, answer: Node) -> bool:
        """Match 90° with 90 and 25% with 25, because the problem often implies the suffix."""
        suffixes = {gold.unsigned.text, answer.unsigned.text} & {"%", "°"}
        if len(suffixes) > 1 or make_symbol("pi") in gold.walk():
            return False
        has_one_suffix, gold_lacks_suffix = (
            gold.unsigned.text != answer.unsigned.text,
            gold.unsigned.text not in suffixes,
        )
        gold, answer = (
            node.substitute({node.unsigned: node.unsigned.args[0]}) if node.unsigned.text in suffixes else node
            for node in (gold, answer)
        )
        if suffixes == {"%"} and has_one_suffix and not self._is_percent_sign_optional(gold, gold_lacks_suffix):
            return False
        return self._comparator.is_equivalent(gold, answer)

    def _is_percent_sign_optional(self, amount: Node, gold_lacks_suffix: bool) -> bool:
        """Return whether `amount`% matches `amount`. By default, a value of at most 1 is a proportion."""
        criteria = self._comparator.criteria
        if criteria.percent == "fraction" or (gold_lacks_suffix and criteria.is_percentage_requested is False):
            return False
        return criteria.is_percentage_requested or not self._comparator.is_proportion(amount)

    def _match_ordered(self, golds: Sequence[Node], answers: Sequence[Node]) -> bool:
        return len(golds) == len(answers) and all(map(self.is_equivalent, golds, answers))

    def _match_unordered(self, golds: Sequence, answers: Sequence, is_match: Callable[..., bool]) -> bool:
        """Return whether greedy matching pairs each item of `golds` with a different item of `answers`."""
        if len(golds) != len(answers):
            return False
        unmatched = list(answers)
        for gold in golds:
            match = gold if gold in unmatched else next((item for item in unmatched if is_match(gold, item)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _match_members(self, gold: Node, answer: Node) -> bool:
        """Compare the items of lists or sets. Any other node counts as a single item."""
        golds, answers = (node.args if node.kind in ("list", "set") else (node,) for node in (gold, answer))
        is_ordered = self._comparator.criteria.is_order_required and not (is_labelled(golds) and is_labelled(answers))
        if "set" in (gold.kind, answer.kind) and not (is_ordered and gold.kind == "list"):
            golds, answers = tuple(dict.fromkeys(golds)), tuple(dict.fromkeys(answers))
            return self._match_unordered(golds, answers, self.is_equivalent)
        is_positional = gold.text == ";" and not is_equation(golds[0])
        is_one_labelled = is_labelled(golds) != is_labelled(answers)  # a = 1, b = 2 against 1, 2
        if is_one_labelled:
            return self._match_ordered(sort_by_label(golds), sort_by_label(answers))
        if is_ordered or is_positional:
            return self._match_ordered(golds, answers)
        return self._match_unordered(golds, answers, self.is_equivalent)

    def _match_collections(self, gold: Node, answer: Node) -> bool:
        kinds = {gold.kind, answer.kind}
        if kinds <= {"list", "set"}:
            return self._match_members(gold, answer)
        if "set" in kinds:
            return self._match_members(gold, answer) and all(
                len(node.args) == 1 for node in (gold, answer) if node.kind == "set"
            )
        if kinds == {"tuple"} and len(gold.args) == 2 and {gold.text, answer.text} != {"()", "⟨⟩"}:
            return gold.text == answer.text and self._match_ordered(gold.args, answer.args)  # they may be intervals
        if kinds == {"matrix"}:
            return self._match_ordered(gold.args, answer.args)
        if "list" in kinds and any(node.text in ("or", "(]", "[)") for node in (gold, answer)):
            return False
        # The list 1, 2 is not a closed interval.
        if "list" in kinds and len(gold.args) == 2 and "[]" in (gold.text, answer.text):
            return False
        return self._match_ordered(_list_entries(gold), _list_entries(answer))

    def _match_intervals(self, gold: Interval, answer: Interval) -> bool:
        if EMPTY not in (gold.variable, answer.variable) and gold.variable != answer.variable:
            return False
        return gold.brackets == answer.brackets and self._match_ordered(gold[:2], answer[:2])

    def _match_ratios(self, gold: Node, answer: Node) -> bool:
        if gold.kind != answer.kind:
            gold, answer = (
                Node("div", node.args) if node.kind == "ratio" and len(node.args) == 2 else node
                for node in (gold, answer)
            )
            return not {gold.kind, answer.kind} & set(STRUCTURE_KINDS) and self._comparator.is_equivalent(gold, answer)
        if len(gold.args) != len(answer.args) or any(map(_is_time_like, (gold, answer))):
            return self._match_ordered(gold.args, answer.args)
        return self._match_ordered(*([Node("div", pair) for pair in pairwise(node.args)] for node in (gold, answer)))

    def _match_relations(self, gold: Node, answer: Node) -> bool:
        if is_equation(gold) and is_equation(answer):
            return self._match_equations(gold, answer)
        return self._match_unordered(split_relation(gold), split_relation(answer), self._match_binary_relations)

    def _match_equations(self, gold: Node, answer: Node) -> bool:
        if sum(not side.is_constant for side in gold.args[:-1]) > 1 and len(answer.args) > 2:  # x = y = 1
            return self._match_unordered(gold.args, answer.args, self.is_equivalent)
        (name, value), (answer_name, answer_value) = ((node.args[0], node.args[-1]) for node in (gold, answer))
        if name.kind == answer_name.kind == "apply" and len(name.args) == len(answer_name.args):
            renaming = dict(zip(answer_name.args[1:], name.args[1:], strict=True))
            has_capture = any(node in renaming.values() and node not in renaming for node in answer_value.walk())
            if not has_capture and all(
                node.kind == "sym" for pair in renaming.items() for node in pair
            ):  # f(m) for f(n)
                answer_name, answer_value = answer_name.substitute(renaming), answer_value.substitute(renaming)
        if is_same_name(name, answer_name):
            answer_name = name
        if len(gold.args) > 2 and len(answer.args) == 2 and answer_name in gold.args:
            return sum(not side.is_constant for side in gold.args[1:-1]) == 0 and self.is_equivalent(
                value, answer_value
            )
        return self._match_binary_relations(
            Node("rel", (name, value), "="), Node("rel", (answer_name, answer_value), "=")
        )

    def _match_binary_relations(self, gold: Node, answer: Node) -> bool:
        """Compare two relations with two sides each, allowing terms to be moved and both sides to be scaled."""
        if gold.text != answer.text:
            return False
        is_symmetric = gold.text in ("=", "≠")
        if self._match_ordered(gold.args, answer.args) or (
            is_symmetric and self._match_ordered(gold.args, answer.args[::-1])
        ):
            return True
        sides = gold.args + answer.args
        if (
            not (is_symmetric or gold.text in REVERSED_OPERATORS)
            or gold.is_constant
            or any(side.kind in STRUCTURE_KINDS for side in sides)
        ):
            return False
        factor = self._comparator.find_constant_ratio(make_difference(*gold.args), make_difference(*answer.args))
        if is_symmetric:
            return factor is not None or self._is_solution(gold, answer) or self._is_solution(answer, gold)
        return factor is not None and (factor := arithmetic.to_real(factor)) is not None and factor > 0

    def _is_solution(self, solved: Node, equation: Node) -> bool:
        """Return whether `solved`, such as y = 1/x, is the only solution of `equation`, which must be linear in y."""
        unknown, solution = solved.args
        if unknown.kind != "sym" or unknown in solution.walk() or solution.is_constant:
            return False
        zero, offset = make_number(0), make_symbol("?")
        residual, slope, offset_residual = (
            make_difference(*equation.args).substitute({unknown: Node("add", (solution, step))})
            for step in (zero, make_number(1), offset)
        )
        is_equivalent = self._comparator.is_equivalent
        is_linear = is_equivalent(offset_residual, Node("mul", (offset, slope)))
        return is_linear and is_equivalent(residual, zero) and not is_equivalent(slope, zero)


def _has_exclusions(node: Node) -> bool:
    """Return whether `node` is an expression followed by the values that its variable cannot take: x - 3, x ≠ -3."""
    return node.kind == "list" and node.text != "or" and all(item.text == "≠" for item in node.args[1:])


def _list_entries(node: Node) -> Sequence[Node]:
    """Return the entries of a vector, tuple or list, or the rows of a matrix with several rows and columns."""
    if node.kind == "matrix" and (len(node.args) == 1 or all(len(row.args) == 1 for row in node.args)):
        return [entry for row in node.args for entry in row.args]
    if is_labelled(node.args):
        return sort_by_label(node.args)
    return [arg._replace(text="()") if arg.kind == "tuple" and node.text == "[]" else arg for arg in node.args]


def _is_time_like(ratio: Node) -> bool:
    """Return whether `ratio` may be a time of day, such as 6:30, which must not be reduced."""
    return all(part.kind == "num" for part in ratio.args) and len(ratio.args[0].text) <= len(ratio.args[1].text) == 2
