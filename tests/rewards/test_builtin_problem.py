"""Every built-in reward that calls the checker passes it the problem statement."""

import pytest

import rewards


@pytest.mark.parametrize(
    "name", ["accuracy", "symbolic_equivalence", "numeric_tolerance", "numeric_closeness", "digit_distance"]
)
def test_restating_the_problem_scores_zero(name):
    texts = [r"\boxed{1024}", r"\boxed{2^{10}}"]
    batch = rewards.build_group_batch({"answer": "1024"}, "Compute 2^{10}.", texts, [[1], [1]], [True, True])
    assert getattr(rewards, name)(**batch) == [1, 0]
