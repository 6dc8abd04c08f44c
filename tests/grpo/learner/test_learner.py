"""The learner: advantages, loss aggregation, the optimizer, the importance correction and the guards."""

import math
import random

import pytest
import torch

from grpo.algorithms import LossInputs
from grpo.algorithms.grpo import Grpo
from grpo.config import algorithms
from grpo.errors import DivergenceError, InputError, TrainingError
from grpo.learner.logprobs import ImportanceCorrection
from grpo.learner.packing import pack_for_ranks
from grpo.types import Episode, EpisodeGroup
from rollouts.model.device import Hardware
from tests.helpers.models import (
    EOS,
    compute_policy_logprobs,
    compute_relative_error,
    generate_completions,
    make_engine,
    make_episode,
    make_fixed_logits_options,
    make_learner,
    make_random_groups,
    perturb_parameters,
    run_update,
    save_model,
)

GRPO = Grpo(algorithms.GrpoConfig(name="grpo", beta=1.0), 8)


def compute_advantages(rewards):
    group = EpisodeGroup([4], [make_episode([5], None, reward=reward) for reward in rewards])
    GRPO.assign_advantages([group])
    return [episode.advantage for episode in group.episodes]


@pytest.mark.parametrize(
    ("rewards", "centered", "std"),
    [
        ([1, 0, 0, 0], [0.75, -0.25, -0.25, -0.25], 0.5),
        ([1, 1, 1, 0], [0.25, 0.25, 0.25, -0.75], 0.5),
        ([1, 0, None, 1], [1 / 3, -2 / 3, 0, 1 / 3], 3**-0.5),
    ],
)
def test_advantages_are_normalized_over_known_rewards(rewards, centered, std):
    assert compute_advantages(rewards) == pytest.approx([value / (std + 1e-4) for value in centered])


@pytest.mark.parametrize("rewards", [[0.7] * 6, [None] * 3, [None, 0.3]])
def test_zero_variance_groups_have_advantage_exactly_zero(rewards):
    assert compute_advantages(rewards) == [0] * len(rewards)


def compute_kl_and_gradient(log_ratio):
    logprobs = torch.tensor([-300.0], dtype=torch.float64, requires_grad=True)
    loss, _ = GRPO.compute_loss(
        LossInputs(logprobs, logprobs.detach(), logprobs.detach() + log_ratio, torch.zeros(1), None, None)
    )
    return loss.item(), torch.autograd.grad(loss.sum(), logprobs)[0].float().item()


def test_kl_penalty_value_gradient_and_clamping():
    assert compute_kl_and_gradient(math.log(2)) == pytest.approx((0.30685, -0.69315), abs=1e-5)
    assert all(math.isfinite(value) for log_ratio in (200, -200) for value in compute_kl_and_gradient(log_ratio))


def test_loss_is_independent_of_token_budget(tiny):
    groups = [EpisodeGroup([4], [make_episode([5], -4.0)]), EpisodeGroup([6], [make_episode([7, 8, 9], -1.0)])]
    (unsplit, (expected,)), (split, (gradient,)) = (
        run_update(make_learner(tiny(), **{"train.token_budget": budget}), groups) for budget in (100, 1)
    )
    assert (unsplit["loss"], split["loss"]) == pytest.approx((1.75, 1.75))
    assert compute_relative_error(gradient, expected) < 1e-5


def test_gradient_accumulates_over_all_micro_batches(tiny):
    def compute_gradient(*advantages):
        groups = [EpisodeGroup([4], [make_episode([5], advantage) for advantage in advantages])]
        return run_update(make_learner(tiny(), **{"train.token_budget": 1}), groups)[1][0]

    assert compute_relative_error(compute_gradient(1, 2, 3, 6), 3 * compute_gradient(1)) < 1e-5


def test_targets_are_completion_tokens_including_eos(tmp_path):
    probabilities = {3: 0.05, 4: 0.15, 5: 0.1, 6: 0.3, EOS: 0.4}
    learner = make_learner(
        save_model(tmp_path, **make_fixed_logits_options({k: math.log(v) for k, v in probabilities.items()})), lora=None
    )
    assert compute_policy_logprobs(learner.policy, [3, 4], [5, 6, EOS]) == pytest.approx(
        [math.log(p) for p in (0.1, 0.3, 0.4)]
    )
    learner.update([EpisodeGroup([3], [make_episode([EOS])])])  # the tokenizer pads with this token too
    assert compute_policy_logprobs(learner.policy, [3], [EOS])[0] > math.log(0.4) + 1e-3


@pytest.mark.parametrize("lora", [None, {}])
def test_small_updates_accumulate_under_bf16(tiny, lora):
    learner = make_learner(tiny(), lora=lora, **{"model.dtype": "bfloat16", "train.lr": 1e-6})
    weight = next(p for p in learner.policy.parameters() if p.requires_grad)
    torch.nn.init.ones_(weight)
    for _ in range(1000):
        learner.optimizer.backward(weight.sum())
        learner.optimizer.step(1e-6)
    assert weight[0, 0].item() == pytest.approx(0.999, abs=1e-4)


def test_learning_rate_schedules(tiny):
    def get_learning_rates(**train):
        learner = make_learner(tiny(), train={"lr": 1e-3, "steps": 10} | train)
        return [learner.update(make_random_groups(0), position)["learning_rate"] for position in range(6)]

    assert get_learning_rates(schedule="linear")[5] == pytest.approx(5e-4)
    assert get_learning_rates(warmup_steps=2) == pytest.approx([0, 5e-4, 1e-3, 1e-3, 1e-3, 1e-3])
    assert get_learning_rates(schedule="cosine")[2] == pytest.approx(5e-4 * (1 + math.cos(math.pi / 5)))


def test_gradient_is_clipped_to_max_grad_norm(tiny):
    learner = make_learner(tiny(), **{"train.max_grad_norm": 1e-12})
    before = torch.cat([p.flatten() for p in learner.policy.parameters()])
    assert learner.update(make_random_groups(0))["grad_norm"] > 0.01
    assert (
        torch.cat([p.flatten() for p in learner.policy.parameters()]) - before
    ).abs().max() < 1e-5  # Adam's epsilon dominates the clipped gradient


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("masked", [False, True])
def test_optimizer_steps_when_all_episodes_are_skipped(tiny, masked, dtype):
    learner = make_learner(tiny(), **{"algorithm.mask_truncated": masked, "model.dtype": dtype})
    zero_gradient_groups = [EpisodeGroup([4], [make_episode([5, 6], float(masked), finished=False)] * 2)]
    assert learner.update(zero_gradient_groups)["loss"] == 0
    for _ in range(8):  # in fp16 the first few may overflow, and are skipped
        learner.update(make_random_groups(0))
    before = compute_policy_logprobs(learner.policy, [4], [5])
    metrics = learner.update(zero_gradient_groups)
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)
    after = compute_policy_logprobs(learner.policy, [4], [5])
    assert after != before and math.isfinite(after[0])  # momentum, as if the group had been computed


def test_later_minibatches_are_off_policy(tiny):
    groups = make_random_groups(3, count=5)[1:]
    learner = make_learner(tiny(), lora=None, algorithm={"minibatches": 2, "passes": 2})
    metrics, gradients = run_update(learner, groups)
    _, (first,) = run_update(separate := make_learner(tiny(), lora=None), groups[:2])
    _, (second_if_on_policy,) = run_update(separate, groups[2:])
    assert len(gradients) == 4 and compute_relative_error(gradients[0], first) < 1e-5
    assert compute_relative_error(gradients[1], second_if_on_policy) > 0.1 and metrics["clip_ratio/region_mean"] > 0


def test_reference_model_includes_initial_adapter(tiny, tmp_path):
    first = make_learner(tiny()).policy
    perturb_parameters(first)
    first.trained.save_pretrained(tmp_path)
    learner = make_learner(tiny(), **{"model.adapter": str(tmp_path), "algorithm.beta": 0.1})
    assert learner.update(make_random_groups(0))["kl"] == pytest.approx(0, abs=1e-9)
    assert learner.update(make_random_groups(0))["kl"] > 1e-4
    assert compute_policy_logprobs(learner.reference, [4], [5, 6]) == pytest.approx(
        compute_policy_logprobs(first, [4], [5, 6])
    )


@pytest.mark.parametrize("advantage", [0.0, 1.0])
def test_logprob_mismatch_raises_before_the_update(tiny, advantage):
    learner = make_learner(tiny(), **{"train.max_logprob_gap": None})
    (completions,) = generate_completions(make_engine(tiny()), [[4, 5]], 4)
    groups = [
        EpisodeGroup([4, 5], [Episode.from_completion(completion, advantage=advantage) for completion in completions])
    ]
    assert learner.update(groups)["sampling/sampling_logp_difference/mean"] < 1e-5
    perturb_parameters(learner.policy)
    before = compute_policy_logprobs(learner.policy, [4], [5])
    with pytest.raises(TrainingError, match="other weights"):
        learner.update(groups)
    assert compute_policy_logprobs(learner.policy, [4], [5]) == before


def test_importance_correction_weights_policy_loss_by_truncated_ratio(tiny):
    def compute_gradient(log_ratio, corrects_importance):
        learner, episode = make_learner(tiny()), make_episode([5, 6])
        episode.sampler_logprobs[:] = [
            value - log_ratio for value in compute_policy_logprobs(learner.policy, [4], [5, 6])
        ]
        return run_update(learner, [EpisodeGroup([4], [episode])], corrects_importance=corrects_importance)[1][0]

    for log_ratio, weight in [(math.log(2), 2), (-math.log(2), 0.5), (5, 3)]:
        assert (
            compute_relative_error(compute_gradient(log_ratio, True), weight * compute_gradient(log_ratio, False))
            < 1e-5
        )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 3, 0.5, 1]),
        ({"min_ratio": 0.8}, [2, 3, 0.8, 1]),
        ({"masks_outliers": True, "min_ratio": 0.8}, [2, 0, 0, 1]),
        ({"per_sequence": True}, [3, 3, 0.5, 0.5]),
        ({"per_sequence": True, "masks_outliers": True}, [0, 0, 0.5, 0.5]),
    ],
)
def test_importance_weights_of_each_mode(settings, expected):
    logprobs, episode_indices = torch.tensor([2, 4, 0.5, 1]).log(), torch.tensor([0, 0, 1, 1])
    tokens = LossInputs(logprobs, logprobs, None, torch.ones(4), episode_indices, episode_indices)
    weights = ImportanceCorrection(**settings).compute_importance_weights(tokens, torch.zeros(4))
    assert weights.tolist() == pytest.approx(expected)


def test_gradient_changes_by_user_code_do_not_affect_updates(tiny):
    expected, actual = make_learner(tiny()), make_learner(tiny())
    sum(parameter.sum() for parameter in actual.policy.get_trainable_parameters().values()).backward()
    for seed in range(3):
        assert actual.update(make_random_groups(seed)) == expected.update(make_random_groups(seed))
        actual.policy.zero_grad()


def test_on_update_receives_each_update_and_can_skip_the_rest(tiny):
    learner = make_learner(tiny(), algorithm={"minibatches": 2, "passes": 2}, train={"schedule": "linear"})
    updates = []
    metrics = learner.update(make_random_groups(0, 4), on_update=updates.append)
    assert [update["learning_rate"] for update in updates] == pytest.approx([1e-2 * (1 - n / 8) for n in range(4)])
    assert metrics["loss"] == pytest.approx(sum(update["loss"] for update in updates) / 4)
    learner.update(make_random_groups(0, 4), 1, on_update=lambda _: learner.skip_remaining_updates())
    assert learner.optimizer.get_counters()["steps"] == 5


def test_non_finite_loss_or_gradient_raises(tiny):
    learner = make_learner(tiny())
    with pytest.raises(TrainingError, match="The loss is -inf"):
        learner.update([EpisodeGroup([4], [make_episode([5], math.inf)])])
    with pytest.raises(TrainingError, match="gradient is not finite"):
        learner.optimizer.step(0.1)


def test_activation_checkpointing_is_enabled_only_on_low_memory(tiny, monkeypatch):
    learner = make_learner(tiny())
    calls = []
    learner.policy.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    groups = [EpisodeGroup([4], [make_episode([5, 6])])]
    learner.update(groups)
    assert len(calls) == 1
    monkeypatch.setattr(Hardware, "get_free_memory", lambda _: 1000)
    learner.update(groups)
    assert len(calls) == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["q_proj", "dense"], ["nothing"]])
def test_unsupported_lora_targets_are_rejected(tiny, targets):
    with pytest.raises(InputError, match=targets[-1]):
        make_learner(tiny(), **{"lora.targets": targets})


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_each_episode_once_with_its_prompt(seed):
    groups, budget = make_random_groups(seed, 6, 5, 30), random.Random(seed).randint(1, 200)
    (packs,) = pack_for_ranks(groups, budget, 1)

    def list_episodes(groups):
        return sorted((id(episode), group.prompt_ids) for group in groups for episode in group.episodes)

    assert list_episodes(group for pack in packs for group in pack.groups) == list_episodes(groups)
    assert all(
        sum(group.input_token_count for group in pack.groups) <= budget or len(pack.episodes) == 1 for pack in packs
    )


def test_mismatch_with_verified_local_engine_is_reported_as_divergence(tiny):
    learner, groups = make_learner(tiny(), **{"train.max_logprob_gap": 0.1}), make_random_groups(0)
    for position, corrects_importance in [(0, False), (1, True), (1, False)]:
        with pytest.raises(TrainingError) as raised:
            learner.update(groups, position, corrects_importance)
        assert isinstance(raised.value, DivergenceError) == (position == 1 and not corrects_importance)
