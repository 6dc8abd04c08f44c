"""Generator of long multiplications, with solutions in single-digit products, a running sum and varied wording."""

from collections.abc import Iterator
from functools import cache
from random import Random
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from grpo.config.fields import PositiveInt, ensure_list
from grpo.data.generators.common import DEFAULT_SIZE, ProblemGenerator, Split, build_pair_key

# By set: the minimum and maximum digit count of an operand, and the minimum for the longer operand.
DIGIT_RANGES = {"4-6": (4, 6, 0), "3-7": (3, 7, 0), "out_of_task": (3, 9, 8), "large": (3, 15, 0)}
MAX_WORKED_DIGITS = 9
QUESTIONS = ("What is {} * {}?", "Multiply {} by {}.", "Find the product of {} and {}.", "Work out {} times {}.")
PARTIAL_PRODUCT_OPENINGS = ("Take {} * {}.", "Next is {} * {}.", "Now for {} * {}.", "We need {} * {}.")
PRODUCTS = ("{}*{}={}", "{}*{} is {}", "{}*{} makes {}", "{}*{} gives {}")
CARRIES = (", +{}={}.", ", plus {} is {}.", ", carry {} for {}.", ", and {} makes {}.")
RESULTS = ("That gives {}.", "The row is {}.", "This row makes {}.", "So we get {}.")
SUMS = ("Sum: {}+{}={}.", "Add it on: {}+{}={}.", "So far, {}+{}={}.", "The total is {}+{}={}.")
ENDINGS = (
    "The answer is \\boxed{{{}}}.",
    "So the product is \\boxed{{{}}}.",
    "We end with \\boxed{{{}}}.",
    "It is \\boxed{{{}}}.",
)
Digits = Annotated[PositiveInt, Field(le=100)]


@cache
def _format_digit_product(digit: int, factor: int, carry: int) -> tuple[tuple[str, ...], int]:
    """Return every phrasing of one single-digit product, and the next carry."""
    total = digit * factor + carry
    endings = [ending.format(carry, total) for ending in CARRIES] if carry else ["."] * len(CARRIES)
    phrasings = tuple(start.format(digit, factor, digit * factor) + end for start in PRODUCTS for end in endings)
    return phrasings, total // 10


def write_worked_solution(left: int, right: int, rng: Random) -> str:
    """Return the long multiplication of `left` by `right`, with one line per partial product."""
    lines, total, draw_bits = [], 0, rng.getrandbits
    digits = [int(digit) for digit in reversed(str(left))]
    for power, factor in enumerate(map(int, reversed(str(right)))):
        if not factor:
            continue
        sentences, carry = [PARTIAL_PRODUCT_OPENINGS[draw_bits(2)].format(left, factor * 10**power)], 0
        for digit in digits:
            phrasings, carry = _format_digit_product(digit, factor, carry)
            sentences.append(phrasings[draw_bits(4)])
        partial_product = left * factor * 10**power
        sentences.append(RESULTS[draw_bits(2)].format(partial_product))
        if total:
            sentences.append(SUMS[draw_bits(2)].format(total, partial_product, total + partial_product))
        total += partial_product
        lines.append(" ".join(sentences))
    return "\n".join([*lines, ENDINGS[draw_bits(2)].format(total)])


def write_estimate(left: int, right: int) -> str:
    """Return a solution that estimates the product from operands rounded to two significant digits."""
    left_rounded, left_power = _round_to_two_digits(left)
    right_rounded, right_power = _round_to_two_digits(right)
    product = left_rounded * right_rounded
    return (
        f"These are too long to work out, so we estimate. {left} is about {left_rounded} * 10^{left_power}, and "
        f"{right} is about {right_rounded} * 10^{right_power}. Since {left_rounded}*{right_rounded}={product}, the "
        f"product is about \\boxed{{{product} \\times 10^{{{left_power + right_power}}}}}."
    )


def _round_to_two_digits(number: int) -> tuple[int, int]:
    power = max(0, len(str(number)) - 2)
    return (2 * number + 10**power) // (2 * 10**power), power


class MultiplicationGenerator(ProblemGenerator):
    """Generates products of two integers, each with a solution."""

    set: Literal["4-6", "3-7", "out_of_task", "large"] = "4-6"
    # A custom range of digit counts, which overrides `set`.
    digits: Annotated[list[Digits], BeforeValidator(ensure_list), Field(min_length=1, max_length=2)] | None = None

    def generate_rows(self, split: Split) -> Iterator[dict[str, Any]]:
        """Yield the rows of `split`. Digit counts are uniformly distributed, so short problems may repeat."""
        rng = Random(self.seed)
        min_digits, max_digits, required_digits = (
            (min(self.digits), max(self.digits), 0) if self.digits else DIGIT_RANGES[self.set]
        )
        for _ in range(self.size or DEFAULT_SIZE[split]):
            while True:
                digit_counts = [rng.randint(min_digits, max_digits) for _ in range(2)]
                if max(digit_counts) >= required_digits:
                    break
            while True:
                left, right = (rng.randrange(10 ** (count - 1), 10**count) for count in digit_counts)
                if self.is_in_split(split, build_pair_key(left, right)):
                    break
            is_estimate = max(digit_counts) > MAX_WORKED_DIGITS
            yield {
                "problem": rng.choice(QUESTIONS).format(left, right),
                "solution": write_estimate(left, right) if is_estimate else write_worked_solution(left, right, rng),
                "answer": str(left * right),
                "digits": f"{digit_counts[0]}x{digit_counts[1]}",
                "result_digits": len(str(left * right)),
                "estimated": is_estimate,
            }
