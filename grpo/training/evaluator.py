"""A run's held-out evaluation: rewards, accuracy, the validation loss and the KL divergence to the reference model."""

from dataclasses import dataclass, replace
from typing import Any

from grpo.errors import GradingError
from grpo.evaluation.grading import Record
from grpo.evaluation.metrics import find_seen_indices, summarize_sets, summarize_unseen, warn_of_reward_failures
from grpo.learner.learner import Learner
from grpo.orchestration.episode_runner import EpisodeRunner
from grpo.orchestration.scoring import build_trainer_state
from grpo.run.display import Display
from grpo.run.random_state import preserve_random_state
from grpo.training.encoding import EvalData
from grpo.training.evaluation_episodes import HeldOutSampler
from grpo.training.preflight import Job
from grpo.training.text_loss import compute_text_loss
from grpo.types import EpisodeGroup, TrainerProgress

KL_SAMPLE_COUNT = 64


@dataclass(frozen=True)
class Evaluator:
    """Evaluates the learner's current weights. `runner` is None if no metric needs samples."""

    job: Job
    data: EvalData
    learner: Learner
    runner: EpisodeRunner | None

    def evaluate(
        self, progress: TrainerProgress, display: Display, trainer_state: Any = None
    ) -> tuple[dict[str, Any], list[Record]]:
        """Return the metrics, and the lines of eval_samples.jsonl. `trainer_state` overrides what rewards receive."""
        metrics = self._compute_losses()
        if not (self.data.prompts and self.runner):
            return metrics, []
        self.runner.engine_manager.update_weights(self.learner.weights, progress.steps)
        recipe, plan = self.job.recipe, self.job.eval_plan
        state = trainer_state or build_trainer_state(progress, recipe.train.prompts / self.job.problem_count)
        sampler = HeldOutSampler(
            recipe, self.runner, self.learner.policy.hardware.device.type, plan.has_accuracy, state
        )
        sets, lines, kl_groups = {}, [], list[EpisodeGroup]()
        # Rewards may draw from the global generators, and training must not depend on when it is evaluated.
        with (
            preserve_random_state(),
            display.track_task("evaluating", sum(map(len, self.data.prompts.values()))) as advance,
        ):
            for label, prompts in self.data.prompts.items():
                scorer, graded = self.job.scorer if label in plan.rewarded_sets else None, []
                for index, records, group in sampler.evaluate_problems(prompts, range(len(prompts)), scorer, advance):
                    graded.append(records)
                    lines += [{"step": progress.steps, "set": label, "index": index} | record for record in records]
                    if recipe.eval.kl and len(kl_groups) < KL_SAMPLE_COUNT:
                        kl_groups.append(replace(group, episodes=group.episodes[:1]))
                sets[label] = prompts.problems, graded
        warn_of_reward_failures(lines)
        metrics |= summarize_sets(sets, recipe.eval.by) | summarize_unseen(sets, self.data.seen)
        if plan.metrics[0].startswith("reward") and all("failures" in line for line in lines):
            raise GradingError(
                f"A reward failed on every evaluation sample: {lines[0]['failures']}. Rewards get groups of "
                f"eval.samples={recipe.eval.samples} there, so raise that if a reward compares a group's completions."
            )
        if kl_groups:
            metrics |= {"kl": self.learner.measure_kl(kl_groups) if progress.steps else 0.0}
        return metrics, lines

    def _compute_losses(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if groups := [example for examples in self.data.examples for example in examples]:
            metrics = self.learner.evaluate_loss(groups) | {"n": len(groups)} | self._compute_unseen_loss()
        if self.data.text:
            learner = self.learner
            metrics["text_loss"] = compute_text_loss(learner.batch_builder, learner.optimizer.forward, self.data.text)
        return metrics

    def _compute_unseen_loss(self) -> dict[str, float]:
        """If some of the examples are in the training data, return the validation loss on the others."""
        if not any(self.data.seen.values()):
            return {}
        groups = []
        for seen_records, examples in zip(self.data.seen.values(), self.data.examples, strict=True):
            excluded = set(find_seen_indices(examples.problems, seen_records))
            groups += [examples[index] for index in range(len(examples)) if index not in excluded]
        return {"unseen_loss": self.learner.evaluate_loss(groups)["loss"]} if groups else {}
