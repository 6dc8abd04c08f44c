"""Loading datasets in tests, without a model."""

from grpo.config import load_recipe
from grpo.data.problems import check_gold, check_statement
from grpo.data.splits import load_splits
from grpo.training.preflight import build_data_consumers
from tests.helpers.models import write_jsonl


def check_row(problem):
    """Require a statement and a usable gold."""
    check_statement(problem)
    check_gold(problem, "the test")


def load_data(**data):
    """Load the splits of a recipe with the given `data` section."""
    return load_splits(
        build_data_consumers(load_recipe({"model": "m", "train": {"steps": 1}, "data": data})), check_row
    )


def list_statements_and_golds(problems):
    """Return (statement, gold) for each problem."""
    return [(problem.statement, problem.gold) for problem in problems]


def write_numbered_rows(tmp_path, name, count):
    """Write `count` problems in three categories, and return the path."""
    return write_jsonl(
        tmp_path / f"{name}.jsonl", [{"problem": f"{name} {n}", "answer": n, "kind": n % 3} for n in range(count)]
    )
