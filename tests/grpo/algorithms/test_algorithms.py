"""Each algorithm in complete training runs, and custom advantage functions and losses."""

import math

import pytest

import grpo
from grpo.config import dump_recipe_yaml, load_recipe, parse_override
from grpo.config.algorithms import ALGORITHMS
from grpo.errors import InputError, TrainingError
from grpo.learner.learner import Learner
from grpo.types import EpisodeGroup
from tests.helpers.models import (
    compute_relative_error,
    make_episode,
    make_learner,
    make_recipe_settings,
    read_jsonl,
    run_update,
    write_sevens_dataset,
)
from tests.helpers.processes import assert_same_run, load_final_weights, write_recipe

TASK_ALGORITHMS = [name for name in ALGORITHMS if name not in ("pretrain", "dpo")]


@pytest.mark.parametrize("algorithm", [*TASK_ALGORITHMS, {"name": "ppo", "critic": "shared"}], ids=str)
def test_algorithm_learns_a_single_token_task(tiny, tmp_path, algorithm):
    settings = {"rollout": {"group_size": 16, "max_tokens": 1}, "train": {"steps": 20, "prompts": 4}}
    settings |= {"algorithm.minibatches": 2, "data": write_sevens_dataset(tmp_path), "output_dir": tmp_path / "run"}
    summary = grpo.train(make_recipe_settings(tiny()), algorithm=algorithm, lora=None, **settings)
    assert summary["eval_before"]["accuracy"] < 0.2 and summary["eval_after"]["accuracy"] > 0.8


@pytest.mark.parametrize(
    "overrides",
    [
        {"algorithm": {"name": "ppo", "beta": 0.1, "critic_warmup": 3}},
        {"algorithm": "ppo", "lora": None},
        {"algorithm": {"name": "ppo", "critic": "shared"}},
        {"algorithm": "dapo", "rewards": [lambda completion: "7" in completion]},
        {"data.by_pass_rate": "problem", "rewards": [lambda completion: "7" in completion]},
        {"algorithm": "sft", "lora.dropout": 0.3, "data.eval": {"name": "arithmetic", "size": 4}, "eval.every": 4},
    ],
    ids=["ppo", "ppo-full", "ppo-shared", "dapo", "by-pass-rate", "sft-dropout"],
)
def test_resumed_run_equals_uninterrupted_run(tiny, tmp_path, overrides):
    recipe = write_recipe(tmp_path, tiny())
    grpo.train(recipe, train={"steps": 6}, output_dir=tmp_path / "uninterrupted", **overrides)
    for steps in (4, 6):
        grpo.train(recipe, train={"steps": steps}, output_dir=tmp_path / "resumed", **overrides)
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_dynamic_sampling_replaces_zero_variance_groups_within_budget(tiny, tmp_path, monkeypatch):
    has_zero_variance, update = [], Learner.update

    def record_update(learner, groups, *arguments, **keywords):
        has_zero_variance.append([len({episode.reward for episode in group.episodes}) == 1 for group in groups])
        return update(learner, groups, *arguments, **keywords)

    monkeypatch.setattr(Learner, "update", record_update)
    settings = {"algorithm": {"name": "dapo", "max_batches": 50}, "train": {"completions": 365, "schedule": "linear"}}
    summary = grpo.train(
        make_recipe_settings(tiny()), rewards=[lambda completion: "7" in completion], output_dir=tmp_path, **settings
    )
    metrics = read_jsonl(tmp_path / "metrics.jsonl")
    assert all(step == [False] * 3 for step in has_zero_variance[:-1]) and metrics[0]["frac_reward_zero_std"] > 0
    assert 360 - 12 < metrics[-1]["num_completions"] <= 360 and summary["steps"] < summary["batches"] == 30
    begun_batch_count = math.ceil(metrics[-2]["num_completions"] / 12)
    assert metrics[-1]["learning_rate"] == pytest.approx(1e-2 * (1 - begun_batch_count / 30))


def test_rejection_sampling_equals_sft_on_top_episodes_above_min_reward(tiny):
    def compute_gradient(algorithm, groups):
        learner = make_learner(tiny(), algorithm=algorithm)
        learner.assign_advantages(groups)
        return run_update(learner, groups)[1][0]

    episodes = [make_episode([5 + n] * (n + 1), None, reward=r) for n, r in enumerate([0.6, 0.1, None, 1.0, 0.9])]
    expected = compute_gradient(
        "sft", [EpisodeGroup([4], [make_episode(episodes[n].token_ids.tolist())]) for n in (3, 4)]
    )
    groups = [EpisodeGroup([4], episodes), EpisodeGroup([6], [make_episode([7], None, reward=0.4)])]
    assert compute_relative_error(compute_gradient({"name": "rft", "keep": 2}, groups), expected) < 1e-5


PLUGIN_SOURCE = """
import torch

def center_rewards(rewards, lengths):
    assert len(lengths) == len(rewards)
    return [reward - sum(rewards) / len(rewards) for reward in rewards]

def compute_reinforce_loss(tokens):
    return -tokens.advantages * tokens.logprobs, {"surprisal": -tokens.logprobs}

def drop_first_reward(rewards):
    return rewards[1:]

def return_scalar_loss(tokens):
    return tokens.logprobs.mean()

def return_constant_loss(tokens):
    return tokens.advantages

def read_missing_attribute(tokens):
    return tokens.logits
"""


def test_custom_advantage_and_loss_match_builtin_ones(tiny, tmp_path):
    (plugin_path := tmp_path / "plugins.py").write_text(PLUGIN_SOURCE)
    recipe, algorithm = (
        write_recipe(tmp_path, tiny()),
        {"advantage": f"{plugin_path}:center_rewards", "loss": f"{plugin_path}:compute_reinforce_loss"},
    )
    grpo.train(recipe, algorithm=algorithm, output_dir=tmp_path / "custom")
    grpo.train(recipe, algorithm={"advantage": "centred"}, output_dir=tmp_path / "builtin")
    assert (
        compute_relative_error(load_final_weights(tmp_path / "custom"), load_final_weights(tmp_path / "builtin")) < 1e-3
    )
    line = read_jsonl(tmp_path / "custom" / "metrics.jsonl")[0]
    assert line["surprisal"] == pytest.approx(line["entropy"], rel=1e-4)
    plugin_path.write_text(PLUGIN_SOURCE + "# edited")
    with pytest.raises(InputError, match=r"algorithm\.loss"):
        grpo.train(recipe, algorithm=algorithm, output_dir=tmp_path / "custom")


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("advantage", "drop_first_reward", "a finite number for each"),
        ("loss", "return_scalar_loss", "one loss for each token"),
        ("loss", "return_constant_loss", "has no gradient"),
        ("loss", "read_missing_attribute", "raised AttributeError"),
    ],
)
def test_invalid_custom_advantage_or_loss_raises(tiny, tmp_path, key, name, message):
    (tmp_path / "plugins.py").write_text(PLUGIN_SOURCE)
    with pytest.raises(TrainingError, match=message):
        grpo.train(
            make_recipe_settings(tiny()), algorithm={key: f"{tmp_path}/plugins.py:{name}"}, output_dir=tmp_path / "run"
        )


def test_switching_algorithm_in_resolved_recipe_restores_its_defaults(tmp_path):
    (tmp_path / "r.yaml").write_text(
        dump_recipe_yaml(load_recipe("quickstart", [("algorithm", {"name": "dapo", "passes": 2})]))
    )

    def load_algorithm_config(*arguments):
        return load_recipe(tmp_path / "r.yaml", map(parse_override, arguments)).algorithm

    for name, config_class in ALGORITHMS.items():
        assert load_algorithm_config(f"algorithm.name={name}") == config_class(
            name=name, passes=2 if config_class.uses_rollouts else 1
        )
    assert load_algorithm_config("algorithm.beta=0.1", "algorithm=ppo").beta == 0.1
    assert load_algorithm_config("algorithm.clip=0.2", "algorithm=gspo").clip == 0.2


def test_masked_episode_does_not_count_toward_rft_keep(tiny):
    learner = make_learner(tiny(), algorithm={"name": "rft", "keep": 1, "mask_truncated": True})
    episodes = [make_episode([5], None, finished=False, reward=1.0), make_episode([6], None, reward=0.9)]
    assert learner.assign_advantages([EpisodeGroup([4], episodes)]) == {"completions/kept_ratio": 0.5}
    assert [episode.advantage for episode in episodes] == [None, 1]
