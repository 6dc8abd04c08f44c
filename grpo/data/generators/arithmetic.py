"""Generator of sums, differences and products of two integers."""

import operator
import random
from collections.abc import Iterator

from pydantic import Field

from grpo.config.fields import PositiveInt
from grpo.data.generators.common import ProblemGenerator, Split, build_pair_key

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class ArithmeticGenerator(ProblemGenerator):
    """Generates problems such as "What is 12 + 34?"."""

    digits: PositiveInt = Field(2, le=100)
    operators: str = Field("+-", pattern=r"^[-+*]+$")

    def generate_rows(self, split: Split) -> Iterator[dict[str, str]]:
        """Yield the rows of `split`."""
        rng = random.Random(self.seed)

        def draw_row() -> tuple[str, dict[str, str]]:
            left, right = (rng.randrange(10 ** (self.digits - 1), 10**self.digits) for _ in range(2))
            symbol = rng.choice(self.operators)
            answer = OPERATIONS[symbol](left, right)
            return build_pair_key(left, right), {"problem": f"What is {left} {symbol} {right}?", "answer": str(answer)}

        return self.draw_distinct_rows(split, draw_row)
