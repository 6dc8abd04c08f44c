"""The backend of `grpo eval` for a model behind an OpenAI-compatible endpoint."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from grpo.config.schema import EvalConfig
from grpo.data.images import build_image_urls, split_content_parts
from grpo.data.splits import DatasetSplits
from grpo.evaluation.grading import Record, grade_completions
from rewards import Rules, convert_to_messages
from rewards.chat_client import build_image_part
from rollouts import SamplingParams


class EndpointBackend:
    """Requests completions over HTTP. Without `rules`, the maths checker is not used."""

    def __init__(
        self, config: EvalConfig, sampling: SamplingParams, rules: Rules | None, seed: int, data: DatasetSplits
    ) -> None:
        assert config.endpoint is not None
        self._config, self._rules, self._seed = config, rules, seed
        self._template, self._endpoint, self.sets = data.template, config.endpoint, data.eval
        self._decoding = {"temperature": sampling.temperature, "max_tokens": sampling.max_tokens} | sampling.filters
        self._stop = {"stop": list(sampling.stop)} if sampling.stop else {}

    def compute_extra_metrics(self) -> dict[str, float]:
        """Return nothing: a chat endpoint gives no loss on text."""
        return {}

    def evaluate_problems(
        self, label: str, indices: Sequence[int], on_problem: Callable[[], None]
    ) -> Iterator[tuple[int, list[Record]]]:
        """Yield problems as they finish. A failure is raised after the requests in flight, which are paid for."""
        pool, failure = ThreadPoolExecutor(self._endpoint.concurrency), None
        try:
            indices_by_future = {pool.submit(self._evaluate_problem, label, index): index for index in indices}
            for future in as_completed(indices_by_future):
                if future.cancelled():
                    continue
                if future.exception() is None:
                    on_problem()
                    yield indices_by_future[future], future.result()
                elif failure is None:
                    failure = future.exception()
                    for pending in indices_by_future:
                        pending.cancel()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise failure

    def _evaluate_problem(self, label: str, index: int) -> list[Record]:
        """Send one request per sample, as many servers do not accept `n`."""
        problem = self.sets[label][index]
        content = self._template.build_content(problem, chat=self._template.data.chat is not False)
        messages = convert_to_messages(content)
        if problem.images:
            messages = split_content_parts(messages, map(build_image_part, build_image_urls(problem)))
        seeds = (zlib.crc32(f"{self._seed} {index} {n}".encode()) >> 1 for n in range(self._config.samples))
        variables = self._template.get_kwargs(problem)
        body = {"tools": variables.pop("tools")} if "tools" in variables else {}
        body |= ({"chat_template_kwargs": variables} if variables else {}) | self._decoding | self._stop
        replies = [self._endpoint.request_completion(messages, seed=seed, **body) for seed in seeds]
        return [
            {"prompt": content} | record
            for record in grade_completions(self._config, self._rules, problem, content, replies)
        ]
