"""Generates the episodes of a list of prompts and scores them. Training and evaluation share this path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from transformers import PreTrainedTokenizerBase

from grpo.data.decoding import parse_message
from grpo.data.tokenization import Prompt
from grpo.orchestration.engine_manager import EngineManager, RolloutTask
from grpo.types import Episode, EpisodeGroup
from rollouts import Request, SamplingParams

# Starts work on a group as soon as it is generated, and returns a function that waits for the result.
type GroupProcessor[Result] = Callable[[Prompt, EpisodeGroup], Callable[[], Result]]


def build_episode_group(prompt: Prompt, episodes: list[Episode], tokenizer: PreTrainedTokenizerBase) -> EpisodeGroup:
    """Decode the `episodes` of `prompt` in place, and return them as a group."""
    for episode in episodes:
        token_ids = episode.token_ids.tolist()
        episode.text = prompt.decode_completion(tokenizer, token_ids)
        episode.message = parse_message(tokenizer, prompt.token_ids, token_ids)
    problem = prompt.problem
    return EpisodeGroup(prompt.token_ids, episodes, prompt.images, problem.origin, prompt.text, problem.gold)


@dataclass(frozen=True)
class EpisodeRunner:
    """Runs prompts through the engine. Every rank calls it with the same prompts, and gets all results."""

    engine_manager: EngineManager
    tokenizer: PreTrainedTokenizerBase

    def build_task[Result](
        self, prompt: Prompt, request: Request, sampling: SamplingParams, process_group: GroupProcessor[Result]
    ) -> RolloutTask[Result]:
        """Return a task whose `process_group` runs on the generating rank, while other groups are being generated."""
        return RolloutTask(
            request,
            sampling,
            lambda episodes: process_group(prompt, build_episode_group(prompt, episodes, self.tokenizer)),
        )

    def run_prompts[Result](
        self,
        prompts: Sequence[Prompt],
        requests: Sequence[Request],
        sampling: SamplingParams,
        process_group: GroupProcessor[Result],
    ) -> list[Result]:
        """Sample from the current weights, and return the result of `process_group` for each prompt, in order."""
        tasks = [self.build_task(*pair, sampling, process_group) for pair in zip(prompts, requests, strict=True)]
        self.engine_manager.submit_tasks(tasks)
        self.engine_manager.wait_for_tasks(tasks)
        self.engine_manager.check_version()
        return [cast(Result, task.result) for task in tasks]
