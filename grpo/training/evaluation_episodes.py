"""Generates, scores and grades the episodes of held-out problems, for a run's evaluations and for `grpo eval`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from grpo.config import Recipe
from grpo.data.tokenization import Prompt, PromptDataset
from grpo.evaluation.grading import (
    Record,
    build_eval_sampling_params,
    get_checker_rules,
    grade_completions,
    list_reward_fields,
)
from grpo.orchestration.episode_runner import EpisodeRunner
from grpo.orchestration.scoring import start_scoring
from grpo.types import EpisodeGroup
from rewards import Reply, Scorer

# Samples generated at once, by device type: enough to keep an engine busy. A crash loses at most one chunk.
CHUNK_SAMPLES = {"cpu": 256, "cuda": 4096}


@dataclass(frozen=True)
class HeldOutSampler:
    """Samples by the `eval` section. `grades_answers` is false for a task that the maths checker does not apply to."""

    recipe: Recipe
    runner: EpisodeRunner
    device_type: str
    grades_answers: bool = True
    trainer_state: Any = None  # what the rewards receive under that name

    def evaluate_problems(
        self, prompts: PromptDataset, indices: Sequence[int], scorer: Scorer | None, on_problem: Callable[[], None]
    ) -> Iterator[tuple[int, list[Record], EpisodeGroup]]:
        """Yield each of `indices` in order, with its records and its episodes. `scorer` adds the rewards.

        A problem's sampling seed depends only on its index, so a change in a metric comes from the model.
        """
        config, tokenizer = self.recipe.eval, self.runner.tokenizer
        sampling = build_eval_sampling_params(config, self.recipe.rollout)
        rules = get_checker_rules(config, self.recipe.rewards) if self.grades_answers else None

        def start_grading(prompt: Prompt, group: EpisodeGroup) -> Callable[[], tuple[list[Record], EpisodeGroup]]:
            on_problem()
            problem, content = prompt.problem, prompt.content
            replies = [Reply(episode.text, not episode.is_truncated, episode.length) for episode in group.episodes]
            grades = pool.submit(grade_completions, config, rules, problem, content, replies)
            wait_for_scores = scorer and start_scoring(scorer, group, problem, content, tokenizer, self.trainer_state)

            def wait_for_records() -> tuple[list[Record], EpisodeGroup]:
                records = [{"prompt": prompt.text} | record for record in grades.result()]
                if wait_for_scores:
                    for record, fields in zip(records, list_reward_fields(wait_for_scores()), strict=True):
                        record |= fields
                return records, group

            return wait_for_records

        chunk_size = max(1, CHUNK_SAMPLES[self.device_type] // config.samples)
        with ThreadPoolExecutor(config.judge.concurrency if config.judge else 1) as pool:
            for start in range(0, len(indices), chunk_size):
                chunk = list(indices[start : start + chunk_size])
                encoded, seed = prompts[chunk], self.recipe.train.seed
                requests = [prompt.build_request(seed, 0, i) for prompt, i in zip(encoded, chunk, strict=True)]
                results = self.runner.run_prompts(encoded, requests, sampling, start_grading)
                for index, (records, group) in zip(chunk, results, strict=True):
                    yield index, records, group
