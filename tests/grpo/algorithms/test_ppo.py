"""PPO and REINFORCE++ against precomputed values and a reference implementation."""

import copy
import math

import pytest
import torch

from grpo.algorithms import build_algorithm
from grpo.algorithms.advantages import whiten_advantages
from grpo.algorithms.ppo import Ppo
from grpo.config import algorithms, load_recipe
from grpo.types import EpisodeGroup
from tests.helpers.models import (
    compute_padded_logprobs,
    compute_policy_logprobs,
    compute_relative_error,
    flatten_gradient,
    load_transformers_model,
    make_episode,
    make_learner,
    make_rewarded_groups,
    perturb_parameters,
    run_update,
)


def make_ppo(**settings):
    return Ppo(algorithms.PpoConfig(name="ppo", **settings), 8)


def assign_episode_advantages(algorithm, values, reward=1.0, log_ratios=None):
    episode = make_episode([5] * len(values), None, reward=reward, values=torch.tensor(values))
    episode.log_ratios = log_ratios and torch.tensor(log_ratios)
    return episode, algorithm.assign_advantages([EpisodeGroup([4], [episode])])


def test_gae_matches_precomputed_values():
    episode, metrics = assign_episode_advantages(make_ppo(gae_lambda=0.5, whiten=False), [0.2, 0.5, 0.6])
    assert episode.advantage.tolist() == pytest.approx([0.45, 0.3, 0.4])
    assert episode.returns.tolist() == pytest.approx([0.65, 0.8, 1.0])
    assert metrics["critic/explained_variance"] == pytest.approx(1 - (0.035 / 9) / (0.185 / 9))


def test_discounting_and_kl_reward_match_precomputed_values():
    # Rewards are [-0.1, 0.2, 0.7], so the TD errors are [-0.1 + 0.45 - 0.2, 0.2 + 0.54 - 0.5, 0.7 - 0.6].
    episode, _ = assign_episode_advantages(
        make_ppo(gamma=0.9, gae_lambda=0.5, beta=0.1, whiten=False), [0.2, 0.5, 0.6], 1.0, [1.0, -2.0, 3.0]
    )
    assert episode.advantage.tolist() == pytest.approx([0.15 + 0.45 * 0.285, 0.24 + 0.45 * 0.1, 0.1])


def test_whitening_spans_all_tokens_and_maps_constants_to_zero():
    whitened = whiten_advantages([torch.tensor([1.0, 3.0]), torch.tensor([5.0, 7.0])])
    assert torch.cat(whitened).tolist() == pytest.approx([x / math.sqrt(20 / 3) for x in (-3, -1, 1, 3)])
    assert not torch.cat(whiten_advantages([torch.full((3,), 0.7), torch.full((4,), 0.7)])).any()


def test_value_loss_matches_precomputed_values():
    values = torch.tensor([0.9, 0.1, -0.5], requires_grad=True)
    loss, metrics = make_ppo().compute_value_loss(values, torch.zeros(3), torch.ones(3))
    assert loss.tolist() == pytest.approx([0.32, 0.405, 1.125]) and metrics["critic/clip_ratio"].tolist() == [1, 0, 0]
    assert torch.autograd.grad(loss.sum(), values)[0].tolist() == pytest.approx([0, -0.9, -1.5])


def test_episode_without_reward_trains_neither_network():
    episode, metrics = assign_episode_advantages(make_ppo(), [0.2, 0.5], reward=None)
    assert (episode.advantage, episode.returns, metrics) == (None, None, {})


def test_reinforce_plus_plus_matches_precomputed_values():
    algorithm = build_algorithm(
        load_recipe("quickstart", [("algorithm", {"name": "reinforce++", "beta": 0.5})]).algorithm, 512
    )
    episodes = [
        make_episode([5, 6], None, reward=1.0, log_ratios=torch.tensor([0.4, -0.2])),
        make_episode([5], None, reward=0.0, log_ratios=torch.tensor([0.4])),
    ]
    algorithm.assign_advantages([EpisodeGroup([4], [episode]) for episode in episodes])
    returns = torch.tensor([0.9, 1.1, -0.2])
    assert torch.cat([s.advantage for s in episodes]).tolist() == pytest.approx(((returns - 0.6) / 0.7).tolist())


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_gradients_match_reference_ppo(tiny, architecture, critic):
    algorithm = {"name": "ppo", "critic": critic, "beta": 0.1, "gamma": 0.9, "gae_lambda": 0.8, "value_weight": 0.5}
    learner = make_learner(tiny(architecture), lora=None, algorithm=algorithm, **{"train.token_budget": 30})
    perturb_parameters(learner.policy)
    perturb_parameters(learner.critic.network, seed=2)
    groups = make_rewarded_groups(0)

    policy, reference = load_transformers_model(tiny(architecture)), load_transformers_model(tiny(architecture))
    policy.load_state_dict(learner.policy.model.state_dict())
    critic_model = policy if critic == "shared" else load_transformers_model(tiny(architecture))
    critic_model.base_model.load_state_dict(learner.critic.network.model.base_model.state_dict())
    head, hidden_states = copy.deepcopy(learner.critic.network.value_head), []
    head.zero_grad()
    critic_model.base_model.register_forward_hook(lambda _, __, output: hidden_states.append(output.last_hidden_state))
    logprobs, mask = compute_padded_logprobs(policy, groups)
    compute_padded_logprobs(critic_model, groups)
    values = head(hidden_states[-1][:, :-1])[..., 0]
    penalties = -0.1 * (logprobs - compute_padded_logprobs(reference, groups)[0]).detach()
    advantages = torch.zeros_like(penalties)
    for row, episode in enumerate(episode for group in groups for episode in group.episodes):
        next_value, next_advantage, reward = 0.0, 0.0, episode.reward
        for index in reversed(mask[row].nonzero()[:, 0].tolist()):
            value = values[row, index].item()
            next_advantage = reward + penalties[row, index] + 0.9 * next_value - value + 0.72 * next_advantage
            advantages[row, index], next_value, reward = next_advantage, value, 0.0
    advantages, values, logprobs = advantages[mask], values[mask], logprobs[mask]
    value_loss = 0.5 * (values - (advantages + values.detach())).square().mean()
    policy_loss = -((logprobs - logprobs.detach()).exp() * (advantages - advantages.mean()) / advantages.std()).mean()
    (policy_loss + 0.5 * value_loss).backward()

    learner.assign_advantages(groups)
    metrics, (gradient,) = run_update(learner, groups)
    assert compute_relative_error(gradient, flatten_gradient(policy)) < 1e-4
    assert metrics["critic/loss"] == pytest.approx(value_loss.item(), rel=1e-4)
    moments = dict(learner.critic.optimizer.iterate_moments())  # the first moment is 0.1 * the gradient
    for name, parameter in [*critic_model.named_parameters(), *head.named_parameters("value_head")]:
        assert torch.allclose(10 * moments[f"{name}/exp_avg"], parameter.grad, rtol=1e-3, atol=1e-5), name


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_only_the_critic_trains_during_critic_warmup(tiny, lora, critic):
    algorithm = {"name": "ppo", "critic": critic, "critic_warmup": 25, "gae_lambda": 1}
    learner = make_learner(tiny(), lora=lora, algorithm=algorithm, train={"steps": 30, "lr": 5e-3})
    before, history = compute_policy_logprobs(learner.policy, [4], [5, 6]), []
    for position in range(26):
        assert compute_policy_logprobs(learner.policy, [4], [5, 6]) == before
        groups = [
            EpisodeGroup([4 + index], [make_episode([9, 10 + index], None, reward=float(index % 2))])
            for index in range(4)
        ]
        history.append(learner.assign_advantages(groups) | learner.update(groups, position))
    assert history[0]["critic/explained_variance"] == 0 and history[-1]["critic/explained_variance"] > 0.5
    assert compute_policy_logprobs(learner.policy, [4], [5, 6]) != before


def test_separate_critic_shares_only_frozen_parameters(tiny):
    learner = make_learner(tiny(), algorithm="ppo")
    shared = set(learner.policy.parameters()) & set(learner.critic.network.parameters())
    assert shared == {parameter for parameter in learner.policy.parameters() if not parameter.requires_grad}
