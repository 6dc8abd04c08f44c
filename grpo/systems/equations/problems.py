"""Problem generation from one equation: full equation, multiple choice, and fill in the blank."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from random import Random
from typing import Any

from grpo.systems.equations.formulas import MAX_FORMULA_LENGTH, Formula, Mutation, Node
from grpo.systems.equations.papers import Equation
from rewards import grade, is_provably_different

MASK = "[MASK]"
MASK_PERCENTAGES = (25, 50, 75)
MAX_MUTATIONS = 12  # candidates per multiple-choice problem
OPTION_LETTERS = "ABCD"


def get_exclusion_reason(equation: Equation) -> str | None:
    """Return why `equation` is unsuitable for problems, or None if it is suitable."""
    if len(equation.right) > MAX_FORMULA_LENGTH:
        return f"over {MAX_FORMULA_LENGTH} characters"
    if not is_provably_different(equation.right, f"2 \\left({equation.right}\\right)"):
        return "the checker cannot evaluate it"
    if len(Formula(equation.right).list_leaves()) < 2:
        return "fewer than 2 factors"
    if is_answer_leaked(equation.background, equation.right):
        return "answer leaked by its context"
    return None


def is_answer_leaked(background: str, formula: str) -> bool:
    """Return whether `background` contains `formula` verbatim, or an equation with an equivalent side."""
    if "".join(formula.split()) in "".join(background.split()):
        return True
    sides = (side for latex in background.split("$")[1::2] for side in latex.split("="))
    return any(grade(f"\\boxed{{{side}}}", formula).correct for side in sides if len(side) > len(formula) / 3)


def generate_problems(equation: Equation, background: str, seed: int) -> Iterator[dict[str, Any]]:
    """Yield the problem rows of `equation`, deterministically for a given `seed`."""
    rng, formula = Random(f"{seed} {equation.left} {equation.right}"), Formula(equation.right)

    def build_row(problem_type: str, question: str, right_side: str, answer: str, **columns: Any) -> dict[str, Any]:
        masked_equation = f"{equation.left} {right_side}"
        return {
            "id": "q" + _hash_text(repr((equation.left, equation.right, masked_equation, columns))),
            "type": problem_type,
            # Problems from one equation leak each other's answers, so data.holdout keeps a group in one split.
            "problem_group": _hash_text(equation.right),
            "paper": equation.paper,
            "equation_number": equation.number,
            "background": background,
            "question_text": question,
            "equation": f"$${masked_equation}$$",
            "answer": answer,
            **columns,
        }

    question = "Complete the equation. Give its right side in \\boxed{}."
    yield build_row("full_equation", question, MASK, f"\\boxed{{{formula.text}}}")
    if "\\begin" in formula.text:  # a matrix or cases environment is not a sequence of factors
        return

    if distractors := _generate_distractors(formula, rng):
        shuffled = rng.sample([formula.text, *distractors], len(OPTION_LETTERS))
        texts = dict(zip(OPTION_LETTERS, shuffled, strict=True))
        options = {letter: f"${text}$" for letter, text in texts.items()}
        mistakes = {letter: distractors[text] for letter, text in texts.items() if text in distractors}
        question = f"Which expression replaces {MASK}? Give its letter in \\boxed{{}}."
        answer = OPTION_LETTERS[shuffled.index(formula.text)]
        yield build_row("multiple_choice", question, MASK, answer, options=options, mistakes=mistakes)

    leaves, used_mask_counts = formula.list_leaves(), set()
    mask_order = rng.sample(leaves, len(leaves))  # shared, so that a higher percentage masks a superset
    for percentage in MASK_PERCENTAGES:
        mask_count = math.floor(len(leaves) * percentage / 100 + 0.5)
        if 0 < mask_count < len(leaves) and mask_count not in used_mask_counts:
            used_mask_counts.add(mask_count)
            masked_text, golds = _mask_nodes(formula, mask_order[:mask_count])
            answer = ", ".join(f"\\boxed{{{gold}}}" for gold in golds)
            if grade(answer, answer, exact=False).correct:
                question = f"Fill in each {MASK}. Give one \\boxed{{}} for each, in order."
                yield build_row(f"fill_in_{percentage}", question, masked_text, answer)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _mask_nodes(formula: Formula, nodes: list[Node]) -> tuple[str, list[str]]:
    """Return the masked text and each blank's gold. Adjacent factors share a blank, as their boundary is ambiguous."""
    spans: list[list[int]] = []
    for node in sorted(nodes, key=lambda node: node.start):
        if spans and not formula.text[spans[-1][1] : node.start].strip():
            spans[-1][1] = node.end
        else:
            spans.append([node.start, node.end])
    text = formula.text
    for start, end in reversed(spans):
        text = f"{text[:start]}{MASK}{text[end:]}"
    return text, [formula.text[start:end] for start, end in spans]


def _generate_distractors(formula: Formula, rng: Random) -> dict[str, str]:
    """Return 3 wrong options with their error categories, or {} if none are found.

    They are two mutations, each alone and both together, so that no option is closer to the others than the rest are.
    Each is proved different from the formula and from the other two.
    """
    mutations = list(formula.iterate_mutations())
    # Weighted so that longer and shorter options are equally likely, and length does not reveal the answer.
    counts = Counter(map(_get_length_change_sign, mutations))
    mutations.sort(key=lambda mutation: rng.expovariate(1 / counts[_get_length_change_sign(mutation)]))
    candidates = [
        mutation
        for mutation in mutations[:MAX_MUTATIONS]
        if is_provably_different(formula.text, formula.apply_mutations(mutation))
    ]
    for first, second in combinations(candidates, 2):
        if first.end <= second.start or second.end <= first.start:
            distractors = {
                formula.apply_mutations(*subset): " and ".join(mutation.category for mutation in subset)
                for subset in [[first], [second], [first, second]]
            }
            option_pairs = combinations([formula.text, *distractors], 2)
            if len(distractors) == 3 and all(is_provably_different(*pair) for pair in option_pairs):
                return distractors
    return {}


def _get_length_change_sign(mutation: Mutation) -> int:
    """Return 1 or -1 if `mutation` lengthens or shortens the text by more than one character, and otherwise 0."""
    change = len(mutation.text) - (mutation.end - mutation.start)
    return (change > 1) - (change < -1)
