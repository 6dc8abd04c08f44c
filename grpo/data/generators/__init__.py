"""Synthetic problem generators. A generator's evaluation and training problems are disjoint."""

from grpo.data.generators.arithmetic import ArithmeticGenerator
from grpo.data.generators.diagrams import DiagramGenerator
from grpo.data.generators.multiplication import MultiplicationGenerator
from grpo.data.generators.school import SchoolGenerator

GENERATORS: dict[str, type[ArithmeticGenerator | DiagramGenerator | MultiplicationGenerator | SchoolGenerator]] = {
    "arithmetic": ArithmeticGenerator,
    "diagrams": DiagramGenerator,
    "multiplication": MultiplicationGenerator,
    "school": SchoolGenerator,
}
