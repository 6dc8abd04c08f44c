"""Measure how much of a LoRA adapter's effect each 16-bit sampling variant preserves, and its speed.

python -m benchmarks.adapter_rounding RUN [--scale 0.25]

RUN is a finished LoRA run. `effect` is the regression slope of a variant's change in log-probabilities against the
change in fp32, on the same tokens, so 1 is the full effect. `error` is the mean absolute difference of the two changes.
"""

import argparse
import statistics
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch

from grpo.config import load_recipe
from grpo.learner.packing import PackedSequence
from grpo.training.factory import build_policy, encode_job
from grpo.training.preflight import prepare_job
from grpo.types import Episode, EpisodeGroup
from rollouts import SamplingParams
from rollouts.local.engine import LocalEngine
from rollouts.model.device import select_hardware
from rollouts.model.loading import open_model
from rollouts.model.weights import ModelWeights

# By name: the dtype, and whether the adapter is merged.
VARIANTS = {
    "nearest": ("bfloat16", True),
    "stochastic": ("bfloat16", True),
    "unmerged": ("bfloat16", False),
    "added after rounding": ("bfloat16", False),  # the arithmetic of vLLM's and peft's LoRA layers
    "fp32": ("float32", True),
}
REPEATS = 3


def load_policy(recipe, source, dtype, run, scale):
    policy = build_policy(recipe, source, select_hardware(dtype=dtype), str(run / "model"))
    for layer in ModelWeights(policy.model).lora_layers.values():
        layer.lora_B["default"].weight.mul_(scale)
    return policy


def compute_logprobs(policy, groups):
    return torch.cat([policy(PackedSequence([group])).logprobs for group in groups]).float().cpu()


def add_after_rounding(inputs, weight, bias, lora_a, lora_b, scale):
    return torch.nn.functional.linear(inputs, weight, bias) + inputs @ lora_a.to(weight).T @ lora_b.to(weight).T * scale


PATCHES = {
    "nearest": patch("rollouts.model.weights.round_stochastically", lambda values, dtype: values.to(dtype)),
    "added after rounding": patch("grpo.learner.lora._LoraMatmul.apply", add_after_rounding),
}


def measure_seconds(function):
    """Return the median duration of `function`, after one warm-up call."""

    def time_once():
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start_time

    function()
    return statistics.median(time_once() for _ in range(REPEATS))


def measure_variant(variant, recipe, source, requests, groups, arguments):
    """Return the change in log-probabilities [tokens], the seconds per weight sync, and the tokens per second."""
    dtype, is_merged = VARIANTS[variant]
    policy = load_policy(recipe, source, dtype, arguments.run, arguments.scale)
    base = load_policy(recipe, source, dtype, arguments.run, 0)
    base_logprobs, weights = compute_logprobs(base, groups), ModelWeights(policy.model)
    engine = LocalEngine(source, policy.hardware, shared=None if is_merged else policy.model)
    sync_seconds = measure_seconds(lambda: engine.update_weights(weights, "1"))
    if is_merged:
        for name, value in weights.iterate_trained_weights(policy.hardware.dtype):
            base.model.get_submodule(name.removesuffix(".weight")).base_layer.weight.copy_(value)

    def count_tokens():
        results = engine.generate(requests, SamplingParams(8, recipe.rollout.max_tokens, 1.0))
        return sum(len(completion.token_ids) for _, group in results for completion in group)

    tokens_per_second = count_tokens() / measure_seconds(count_tokens)
    return compute_logprobs(base if is_merged else policy, groups) - base_logprobs, sync_seconds, tokens_per_second


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--scale", type=float, default=0.25, help="the adapter's scale, to mimic a lower learning rate")
    arguments = parser.parse_args()
    recipe = load_recipe(arguments.run / "recipe.yaml")
    source = open_model(recipe.model.name)
    prompts = encode_job(prepare_job(recipe), source)[0][list(range(4))]
    requests = [prompt.build_request(index) for index, prompt in enumerate(prompts)]
    engine = LocalEngine(source, select_hardware(dtype="float32"))
    sampled = engine.generate(requests, SamplingParams(8, recipe.rollout.max_tokens, 1.0))
    groups = [
        EpisodeGroup(requests[index].prompt_ids, list(map(Episode.from_completion, completions)))
        for index, completions in sampled
    ]
    results = {}
    for variant in VARIANTS:
        with PATCHES.get(variant, nullcontext()):
            results[variant] = measure_variant(variant, recipe, source, requests, groups, arguments)
    expected = results["fp32"][0]
    print(f"{len(expected)} tokens, whose log-probabilities the adapter changes by {expected.abs().mean():.3f}")
    for variant, (change, sync_seconds, tokens_per_second) in results.items():
        effect, error = change @ expected / (expected @ expected), (change - expected).abs().mean()
        print(
            f"{variant:<21} effect {effect:.2f}  error {error:.3f}  "
            f"sync {sync_seconds:.3f} s  {tokens_per_second:.0f} tokens/s"
        )


if __name__ == "__main__":
    main()
