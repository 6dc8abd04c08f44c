"""Builders of test cases for the answer checker."""


def format_boxed(answer):
    """Return a response whose final answer is `answer` in a box."""
    return f"So it is $\\boxed{{{answer}}}$."


def parse_cases(table):
    """Return a tuple for each line of `table`, whose fields are separated by " ~ "."""
    return [tuple(field.strip() for field in line.split(" ~ ")) for line in table.strip().splitlines()]
