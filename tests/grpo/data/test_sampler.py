"""The holdout, contamination detection and prompt sampling."""

from collections import Counter

from grpo.config import load_recipe
from grpo.config.schema import TrainConfig
from grpo.data.sampler import PromptSampler
from grpo.training.preflight import compute_run_length
from tests.helpers.data_loading import list_statements_and_golds, load_data, write_numbered_rows
from tests.helpers.models import write_jsonl


def test_holdout_is_seeded_and_keeps_duplicates_together(tmp_path):
    rows = [{"problem": f"{word} {n}", "answer": n} for word in ("sum", "SUM ") for n in range(100)]
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", ordered_rows) for n, ordered_rows in enumerate([rows, rows[::-1]])]
    first, reordered, reseeded = (
        load_data(train=p, holdout=0.1, seed=s) for p, s in zip([*paths, paths[0]], [0, 0, 1], strict=True)
    )
    assert (len(first.train), len(first.eval["holdout"]), first.overlap) == (180, 20, {"holdout": 0})
    assert (
        set(list_statements_and_golds(first.eval["holdout"]))
        == set(list_statements_and_golds(reordered.eval["holdout"]))
        != set(list_statements_and_golds(reseeded.eval["holdout"]))
    )


def test_contamination_check_ignores_case_whitespace_and_format(tmp_path, caplog):
    rows = [{"prompt": [{"role": "user", "content": "A  3"}]}, {"question": "a 77"}, {"question": "a\n4"}]
    data = load_data(train=write_numbered_rows(tmp_path, "a", 10), eval=write_jsonl(tmp_path / "e.jsonl", rows))
    assert data.overlap == {"e": 2} and "2 of 3 evaluation problems are also in the training data" in caplog.text


def sample_statements(problems, batches, sampler=None, **train):
    sampler = sampler or PromptSampler(TrainConfig(prompts=4, **train), problems)
    return [problems[index].statement for batch in range(1, batches + 1) for index in sampler.get_batch_indices(batch)]


def test_each_epoch_samples_each_problem_once(tmp_path):
    assert compute_run_length(load_recipe("quickstart", [("train", {"epochs": 3, "prompts": 4})]), 10) == 8
    problems = load_data(
        train=[write_numbered_rows(tmp_path, "a", 7), {"name": write_numbered_rows(tmp_path, "b", 50), "limit": 3}]
    ).train
    statements, shuffled = [problem.statement for problem in problems], sample_statements(problems, 5)
    assert sorted(shuffled[:10]) == sorted(shuffled[10:]) == sorted(statements) and shuffled[:10] != shuffled[10:]
    assert sample_statements(problems, 3, shuffle=False) == statements + statements[:2]


def test_mixture_follows_weights_and_samples_without_replacement(tmp_path):
    sources = [
        {"name": write_numbered_rows(tmp_path, "a", 90), "weight": 1},
        {"name": write_numbered_rows(tmp_path, "b", 10), "weight": 3},
    ]
    drawn = sample_statements(load_data(train=sources).train, 90)
    assert all(sum(text[0] == "a" for text in drawn[start : start + 4]) == 1 for start in range(0, 360, 4))
    assert set(Counter(drawn).values()) == {1, 27}


def test_source_with_under_one_draw_per_epoch_gets_its_share(tmp_path):
    sources = [
        {"name": write_numbered_rows(tmp_path, name, 5), "weight": weight}
        for name, weight in zip("abc", (70, 1, 29), strict=True)
    ]
    assert Counter(text[0] for text in sample_statements(load_data(train=sources).train, 250)) == {
        "a": 700,
        "b": 10,
        "c": 290,
    }


def test_pass_rate_sampling_prefers_categories_with_reward_variance(tmp_path):
    problems = load_data(train=write_numbered_rows(tmp_path, "a", 300), by_pass_rate="kind").train
    sampler = PromptSampler(TrainConfig(prompts=4), problems, by_pass_rate=True)
    for index in range(60):
        sampler.update_sampling_weight(index, [0.0, 0.5, 1.0][index % 3])
    category_counts = Counter(int(text[2:]) % 3 for text in sample_statements(problems, 200, sampler))
    assert category_counts[1] > 700 and min(category_counts[0], category_counts[2]) > 10
