"""Weight sync from the learner to the local engine."""

import pytest
import torch

from grpo.types import EpisodeGroup
from rollouts.model.weights import ModelWeights
from tests.helpers.models import (
    compute_policy_logprobs,
    generate_completions,
    make_engine,
    make_episode,
    make_learner,
    perturb_parameters,
    save_model,
)

MODEL_CASES = [
    ("llama", None),
    ("llama", {}),
    ("qwen2", None),
    ("qwen2", {}),
    ("gpt2", None),
    ("gpt2", {}),
    ("bloom", {}),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("architecture", "lora"), MODEL_CASES)
def test_engine_matches_the_learner_after_each_weight_sync(tiny, architecture, lora, dtype):
    learner = make_learner(tiny(architecture), lora=lora, **{"model.dtype": dtype, "train.lr": 0.02})
    engine = make_engine(tiny(architecture), dtype)
    prompt = [4, 5, 6]
    for rewarded_token_id in (10, 20):
        generate_completions(engine, [prompt])  # fills any cache that the sync must invalidate
        for _ in range(25):
            learner.update([EpisodeGroup(prompt, [make_episode([rewarded_token_id])])])
        engine.update_weights(ModelWeights(learner.policy.model), "new")
        ((completion,),) = generate_completions(engine, [prompt], max_tokens=4, temperature=0)
        assert completion.token_ids[0] == rewarded_token_id
        expected = compute_policy_logprobs(learner.policy, prompt, completion.token_ids)
        assert completion.logprobs == pytest.approx(expected, abs=1e-4 if dtype == "float32" else 0.2)


def test_weight_sync_leaves_frozen_weights_unchanged(tiny):
    policy = make_learner(tiny(), **{"model.dtype": "bfloat16"}).policy
    engine = make_engine(tiny(), "bfloat16")
    frozen = {name: p.clone() for name, p in policy.named_parameters() if not p.requires_grad}
    for seed in range(200):
        perturb_parameters(policy, seed, 0.01)
        engine.update_weights(ModelWeights(policy.model), "new")
    assert all(torch.equal(policy.get_parameter(name), value) for name, value in frozen.items())


@pytest.mark.parametrize(
    "dropout",
    [
        {"architecture": "gpt2", "resid_pdrop": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5},
        {"architecture": "llama", "attention_dropout": 0.5},
        {"architecture": "bloom", "attention_dropout": 0.5, "hidden_dropout": 0.5},
    ],
)
def test_dropout_is_disabled_in_learner_and_engine(tmp_path, dropout):
    path = save_model(tmp_path, **dropout)
    policy = make_learner(path, **{"lora.dropout": 0.5}).policy
    perturb_parameters(policy)
    engine = make_engine(path)
    engine.update_weights(ModelWeights(policy.model), "new")
    ((completion,),) = generate_completions(engine, [[4, 5]])
    first, second = (compute_policy_logprobs(policy, [4, 5], completion.token_ids) for _ in range(2))
    assert first == second == pytest.approx(completion.logprobs, abs=1e-4)
