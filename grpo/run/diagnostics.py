"""Training diagnostics: warnings derived from a run's metrics, each with the setting to change."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from grpo.config.algorithms import GROUP_RELATIVE_ADVANTAGES
from grpo.config.schema import RewardConfig

WINDOW_STEPS = 10  # the number of steps compared at each end of the run
MIN_STEPS = 5  # training metrics are not diagnosed before this many steps
SCORE_FORMATS = {"accuracy": ".1%", "reward": ".3f"}  # the held-out metrics that score a run, in order of preference
Records = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Diagnostic:
    """A detected condition. An urgent one is also logged during training, and the others only appear in the report."""

    title: str
    text: str
    urgent: bool = True


def get_finite_values(records: Records, name: str) -> list[float]:
    """Return the values of the field `name`, skipping those that are absent, null or not finite."""
    values = (record.get(name) for record in records)
    return [value for value in values if isinstance(value, int | float) and math.isfinite(value)]


def compute_mean(records: Records, name: str) -> float:
    """Return the mean of the field `name`, or NaN, which fails every comparison, if it has no finite value."""
    return statistics.fmean(get_finite_values(records, name) or [math.nan])


def get_score_metric(results: Records) -> str | None:
    """Return "accuracy" if any evaluation has one, otherwise "reward" if any has one, otherwise None."""
    return next((name for name in SCORE_FORMATS if get_finite_values(results, name)), None)


def compute_standard_error(result: dict[str, Any], metric: str) -> float:
    """Return the standard error of an evaluation's accuracy or reward.

    It is at least the effect of one problem, so that identical outcomes on all problems do not imply certainty.
    """
    value, problem_count = result[metric], result["n"]
    scale = 1.0 if metric == "accuracy" else abs(value) or 1.0
    if metric == "reward" and get_finite_values([result], "reward_std"):
        variance = result["reward_std"] ** 2
    else:  # the Bernoulli variance is exact for accuracy, and an upper bound for rewards in [0, 1]
        variance = value * (1 - value) if 0 <= value <= 1 else value**2
    return math.sqrt(max(variance, scale**2 / problem_count) / problem_count)


def compute_difference_error(earlier: dict[str, Any], later: dict[str, Any], metric: str) -> float:
    """Return the standard error of the difference in `metric` between two evaluations."""
    return math.hypot(compute_standard_error(earlier, metric), compute_standard_error(later, metric))


def diagnose_run(recipe: dict[str, Any], first: Records, recent: Records, evals: Records) -> list[Diagnostic]:
    """Return the diagnostics that apply to a run.

    `first` and `recent` are up to WINDOW_STEPS records from each end of metrics.jsonl. `evals` is the output of
    `select_unseen_metrics`.
    """
    diagnostics: list[Diagnostic] = []
    if len(recent) >= MIN_STEPS:
        diagnostics += [*_diagnose_samples(recipe, first, recent), *_diagnose_updates(recipe, recent)]
    if len(evals) >= 2 and recent:
        diagnostics += [*_diagnose_eval_losses(evals), *_diagnose_eval_scores(first, recent, evals)]
    return [*diagnostics, *_diagnose_loss(recipe, recent)]


def _diagnose_samples(recipe: dict[str, Any], first: Records, recent: Records) -> Iterator[Diagnostic]:
    algorithm, max_tokens = recipe["algorithm"], recipe["rollout"]["max_tokens"]
    prefix = f"rewards/{RewardConfig.model_construct(**recipe['rewards'][0]).effective_label}"
    has_unit_scale = compute_mean(recent, f"{prefix}/mean") <= 1
    solved_ratio = compute_mean(recent, f"{prefix}/above_0.9") if has_unit_scale else 0
    zero_variance_ratio = compute_mean(recent, "frac_reward_zero_std")
    if algorithm.get("advantage") in GROUP_RELATIVE_ADVANTAGES and zero_variance_ratio > 0.7:
        hint = (
            "Most samples get the maximum reward, so use harder problems in data.train, or stop training."
            if solved_ratio > 0.7
            else "Inspect the samples: if they are all wrong, use easier problems in data.train, start with an SFT "
            "stage, or raise rollout.group_size."
        )
        yield Diagnostic(
            f"Nothing to learn from for {MIN_STEPS} steps"
            if zero_variance_ratio == 1
            else "Most groups have zero reward variance",
            f"In {zero_variance_ratio:.0%} of recent groups all rewards are equal, so their advantages are 0. {hint}",
        )
    for label in (
        RewardConfig.model_construct(**term).effective_label for term in recipe["rewards"] if not term["when"]
    ):
        if compute_mean(recent, f"rewards/{label}/valid") == 0:
            text = "It has returned only None. Check that the function has a `return` statement."
            yield Diagnostic(f"The reward {label} gives no number", text)
    if compute_mean(recent, "completions/kept_ratio") < 0.01:
        text = "Lower algorithm.min_reward, or use easier problems in data.train."
        yield Diagnostic("Rejection sampling accepts almost no sample", text)
    if (truncated_ratio := compute_mean(recent, "completions/clipped_ratio")) > 0.5:
        handling = "masked out of the loss" if algorithm.get("mask_truncated") else "scored although incomplete"
        yield Diagnostic(
            "Most completions are truncated",
            f"{truncated_ratio:.0%} of recent completions reach rollout.max_tokens={max_tokens}, and are {handling}. "
            "Raise it: a reasoning model needs thousands. If they continue after the answer, set rollout.stop.",
        )
    initial_entropy = compute_mean(first[:MIN_STEPS], "entropy")
    recent_entropy = compute_mean(recent[-MIN_STEPS:], "entropy")
    if recent_entropy < min(0.2 * initial_entropy, 0.15) and not solved_ratio > 0.9:
        yield Diagnostic(
            "Entropy is collapsing",
            f"It fell from {initial_entropy:.2f} to {recent_entropy:.2f} nats per token, so the policy has nearly "
            "stopped exploring. Lower train.lr, or raise algorithm.beta, algorithm.clip_high or rollout.temperature.",
        )


def _diagnose_updates(recipe: dict[str, Any], recent: Records) -> Iterator[Diagnostic]:
    clip_fraction = compute_mean(recent, "clip_ratio/region_mean")
    if clip_fraction > 0.3 and recipe["algorithm"].get("loss") != "mean_ratio":
        text = f"The importance ratio of {clip_fraction:.0%} of tokens is clipped. Lower train.lr or algorithm.passes."
        yield Diagnostic("The clip fraction is high", text, urgent=False)
    if (explained_variance := compute_mean(recent, "critic/explained_variance")) < 0.05:
        yield Diagnostic(
            "The critic's explained variance is low",
            f"It explains {explained_variance:.0%} of the variance of returns, so advantages are about as noisy as "
            "without a critic. Set algorithm.critic_warmup, or try another algorithm.critic_lr.",
            urgent=False,
        )


def _diagnose_eval_losses(evals: Records) -> Iterator[Diagnostic]:
    initial, last = evals[0], evals[-1]
    if last.get("loss") is not None:
        best = min(evals, key=lambda result: math.inf if result.get("loss") is None else result["loss"])
        if last["loss"] > 1.1 * best["loss"]:
            yield Diagnostic(
                "Validation loss is rising",
                f"It was {best['loss']:.3f} at step {best['step']}, and is {last['loss']:.3f}. "
                "Set train.use_best=true, or lower train.epochs or train.lr.",
            )
    if (last.get("text_loss") or 0) > (initial.get("text_loss") or math.inf) + 0.2:
        yield Diagnostic(
            "The model is forgetting",
            f"Its loss on eval.text rose from {initial['text_loss']:.2f} to {last['text_loss']:.2f}. Lower train.lr, "
            "mix general text into data.train, or in RL raise algorithm.beta.",
        )


def _diagnose_eval_scores(first: Records, recent: Records, evals: Records) -> Iterator[Diagnostic]:
    """Diagnose the held-out accuracy, or the held-out reward of a task that has no accuracy."""
    if (metric := get_score_metric(evals[-1:])) is None:
        return
    evals = [result for result in evals if get_finite_values([result], metric)]
    initial, last, format_spec = evals[0], evals[-1], SCORE_FORMATS[metric]
    if "unseen_n" in last:
        evaluated_count = last.get("evaluated_n", last["n"])
        text = f"{evaluated_count - last['unseen_n']} of the {evaluated_count} were trained on, or are in data.shots. "
        if last["unseen_n"]:
            text += f"On the others, {metric} is {last[metric]:{format_spec}}. "
        text += "Remove them from data.train, or use data.holdout."
        yield Diagnostic("Not all evaluation problems are held out", text, urgent=False)
    peak = max(evals, key=lambda result: result[metric])
    if peak[metric] - last[metric] > 3 * compute_difference_error(peak, last, metric):
        yield Diagnostic(
            f"Held-out {metric} has fallen",
            f"It was {peak[metric]:{format_spec}} at step {peak['step']}, and is {last[metric]:{format_spec}}. "
            "Lower train.lr, or set train.use_best=true.",
        )
    early, late = get_finite_values(first[:MIN_STEPS], "reward"), get_finite_values(recent[-MIN_STEPS:], "reward")
    if not len(early) == len(late) == MIN_STEPS or last["step"] < max(2 * MIN_STEPS, recent[-MIN_STEPS]["step"]):
        return
    gain = statistics.fmean(late) - statistics.fmean(early)
    gain_error = math.sqrt((statistics.variance(early) + statistics.variance(late)) / MIN_STEPS)
    if gain > 3 * gain_error and last[metric] - initial[metric] < compute_difference_error(initial, last, metric):
        explanation = (
            "The model may be learning only the format, exploiting a reward, or overfitting the training set. Run "
            "`grpo reward --audit`, and lower the weight of any format reward."
            if metric == "accuracy"
            else "The model may be overfitting. Add problems to data.train, and check that data.eval is the same task."
        )
        yield Diagnostic(
            f"Training reward is rising, but held-out {metric} is not",
            f"Training reward rose by {gain:.2f}, while held-out {metric} went from {initial[metric]:{format_spec}} "
            f"to {last[metric]:{format_spec}} on {last['n']} problems. {explanation}",
        )


def _diagnose_loss(recipe: dict[str, Any], recent: Records) -> Iterator[Diagnostic]:
    algorithm = recipe["algorithm"]
    if "clip" in algorithm and abs(compute_mean(recent, "loss")) < 0.25:
        text = "Advantages are centered, so the loss stays near 0 while its gradient does not. "
        if algorithm["beta"] > 0 and algorithm["kl_in"] == "loss":
            text += "Part of it is algorithm.beta times the KL, which is expected to rise as the model learns. "
        text += "Judge the run by its reward and its held-out metrics."
        yield Diagnostic("A loss near 0 is normal", text, urgent=False)
