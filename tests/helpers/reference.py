"""Comparison of the learner with a reference implementation on a padded batch."""

import copy

import pytest
import torch
from peft import get_peft_model

from tests.helpers.models import (
    compute_padded_logprobs,
    compute_relative_error,
    flatten_gradient,
    load_transformers_model,
    make_learner,
    perturb_parameters,
    run_update,
)


def copy_to_transformers_model(path, policy):
    """Return an unmodified transformers or peft model with the weights of `policy`."""
    model = load_transformers_model(path)
    if policy.trained is not policy.model:
        model = get_peft_model(model, copy.deepcopy(policy.trained.peft_config["default"]))
    model.load_state_dict(policy.trained.state_dict())
    return model.eval()


def compute_reference_gradient(path, learner, groups, beta=0.0, temperature=1.0):
    """Return the on-policy loss and gradient of a padded batch."""
    model = copy_to_transformers_model(path, learner.policy)
    logprobs, mask = compute_padded_logprobs(model, groups, temperature)
    ratio = (logprobs - logprobs.detach()).exp()
    losses = -ratio * torch.tensor([[episode.advantage] for group in groups for episode in group.episodes])
    if beta:
        log_ratio = compute_padded_logprobs(load_transformers_model(path), groups, temperature)[0].detach() - logprobs
        losses = losses + beta * (log_ratio.exp() - log_ratio - 1) * ratio
    loss = losses[mask].mean()
    loss.backward()
    return loss.item(), flatten_gradient(model)


def assert_matches_reference(path, groups, beta=0.0, tolerance=1e-4, **overrides):
    """Assert that an update on `groups` has the loss and gradient of the reference implementation."""
    learner = make_learner(path, **{"algorithm.beta": beta, "rollout.temperature": 0.8} | overrides)
    perturb_parameters(learner.policy)
    loss, gradient = compute_reference_gradient(path, learner, groups, beta, 0.8)
    metrics, (actual,) = run_update(learner, groups)
    assert metrics["loss"] == pytest.approx(loss, rel=tolerance)
    assert compute_relative_error(actual, gradient) < tolerance
    assert metrics["grad_norm"] == pytest.approx(gradient.norm().item(), rel=tolerance)
