"""`Reward`: adapts a reward function with a per-sample, TRL or verl signature to TRL's calling convention."""

import asyncio
import copy
import inspect
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from rewards.batch import RESOLVED_KEY, TEXT_KEYS, Batch, extract_sample
from rewards.outcome import Outcome, collect_outcomes
from rewards.timeouts import enforce_timeout
from rewards.verdict import RewardError

THREAD_COUNT = 64  # the threads are mostly blocked on a worker process or a judge


class Reward:
    """Wraps a function of `completion` (per sample), of `completions` (TRL) or of `solution_str` (verl).

    A built-in function has its options validated by type, and runs in a thread, concurrently with generation. A custom
    function runs on the calling thread, because many use signals.
    """

    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any] | None = None, *, is_builtin: bool = False
    ) -> None:
        self.__name__: str = getattr(function, "__name__", type(function).__name__)
        self.__doc__ = function.__doc__
        self.function, self.is_builtin = function, is_builtin
        parameters = inspect.signature(function).parameters.values()
        self.parameters = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._has_var_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._is_batched = not {"completion", "solution_str"} & self.parameters.keys()
        if self._is_batched and not (self._has_var_keyword or {"completions", "completion_ids"} & set(self.parameters)):
            raise RewardError(
                f"The reward {self.__name__} needs a parameter named completion (per sample), "
                "completions (TRL's signature) or solution_str (verl's signature)."
            )
        self.options = {name: self._validate_option(name, value) for name, value in (options or {}).items()}

    @property
    def is_concurrent(self) -> bool:
        """Whether `start_scoring` returns without running the function on the calling thread."""
        return self.is_builtin or inspect.iscoroutinefunction(self.function)

    @property
    def reads_gold(self) -> bool:
        """Whether this is a built-in reward that compares the completion with the gold answer."""
        return self.is_builtin and "answer" in self.parameters

    def using(self, **options: Any) -> "Reward":
        """Return a copy with `options` bound as keyword arguments."""
        return Reward(self.function, self.options | options, is_builtin=self.is_builtin)

    def __call__(self, **batch: Any) -> list[float | None]:
        """Score a batch for TRL. A failure raises RewardError, as TRL cannot mark a sample as failed."""
        outcomes = self.start_scoring(batch)()
        for index, outcome in enumerate(outcomes):
            if outcome.failure:
                raise RewardError(f"The reward {self.__name__} failed on sample {index}: {outcome.failure}")
        return [outcome.value for outcome in outcomes]

    def check_arguments(self, batch: Batch) -> None:
        """Raise RewardError if `batch` does not provide a required parameter. The function is not called."""
        arguments = self._build_call_arguments(batch)[0]
        for name, parameter in self.parameters.items():
            if name not in arguments and parameter.default is parameter.empty:
                available = self._list_available_arguments(batch)[0]
                raise RewardError(
                    f"The reward {self.__name__} needs `{name}`. Provide it as a dataset column, or as an option "
                    f"of the reward. The available arguments are: {', '.join(sorted(available))}."
                )

    def start_scoring(
        self, batch: Batch, runner: Callable[[dict[str, Any]], Any] | None = None, abort_timeout: float | None = None
    ) -> Callable[[], list[Outcome]]:
        """Start scoring `batch`, and return a function that waits for the outcomes.

        If `runner` is given, it executes each call, for example in a worker process. Otherwise a call of a custom
        function that exceeds `abort_timeout` seconds raises RewardTimeoutError.
        """
        batch_size = len(batch["completions"]) if self._is_batched else None
        timeout = None if runner or self.is_builtin else abort_timeout
        futures = []
        for arguments in self._build_call_arguments(batch):
            with enforce_timeout(self.__name__, timeout):
                futures.append(_get_thread_pool().submit(runner, arguments) if runner else self._submit_call(arguments))

        def wait_for_outcomes() -> list[Outcome]:
            for future in futures:
                with enforce_timeout(self.__name__, timeout):
                    future.exception()  # blocks while an async function is running
            return [outcome for future in futures for outcome in collect_outcomes(future, batch_size)]

        return wait_for_outcomes

    def _build_call_arguments(self, batch: Batch) -> list[dict[str, Any]]:
        """Return the keyword arguments of each call. A custom function gets copies, which it may mutate."""
        calls = []
        for available in self._list_available_arguments(batch):
            arguments = {name: value for name, value in available.items() if self._accepts_argument(name)}
            if not self.is_builtin:
                arguments = {name: _copy_argument(value) for name, value in arguments.items()}
            calls.append(arguments | self.options)
        return calls

    def _list_available_arguments(self, batch: Batch) -> list[dict[str, Any]]:
        """Return, for each call, every argument that a function with this signature can request."""
        if self._is_batched:
            return [{name: value for name, value in batch.items() if name not in (*TEXT_KEYS, RESOLVED_KEY)}]
        samples = [extract_sample(batch, index, self.is_builtin) for index in range(len(batch["completions"]))]
        if "solution_str" not in self.parameters:
            return [{name: value for name, value in sample.items() if name != "solution_str"} for sample in samples]
        return [
            {"solution_str": sample["solution_str"], "ground_truth": sample.get("answer")}
            | {"data_source": sample.get("data_source"), "extra_info": sample.get("extra_info") or {}}
            for sample in samples
        ]

    def _accepts_argument(self, name: str) -> bool:
        if name not in self.parameters:
            return self._has_var_keyword
        # A dataset column must not override a built-in reward's option of the same name.
        return not (self.is_builtin and self.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY)

    def _submit_call(self, arguments: dict[str, Any]) -> Future:
        if self.is_builtin:
            return _get_thread_pool().submit(self.function, **arguments)
        future: Future = Future()
        try:
            result = self.function(**arguments)
        except (Exception, SystemExit) as error:  # a reward may execute generated code that calls exit()
            future.set_exception(error)
            return future
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _get_event_loop())
        future.set_result(result)
        return future

    def _validate_option(self, name: str, value: Any) -> Any:
        option_names = [p.name for p in self.parameters.values() if p.kind is p.KEYWORD_ONLY or not self.is_builtin]
        if name not in option_names and not self._has_var_keyword:
            raise RewardError(
                f"The reward {self.__name__} has no option `{name}`. "
                f"Its options are: {', '.join(option_names) or 'none'}."
            )
        if not self.is_builtin:
            return value
        from pydantic import TypeAdapter, ValidationError

        try:
            return TypeAdapter(self.parameters[name].annotation).validate_python(value)
        except ValidationError as error:
            detail = error.errors()[0]
            key = ".".join(map(str, (name, *detail["loc"])))
            raise RewardError(f"The option {key} of the reward {self.__name__}: {detail['msg']}.") from None


def _copy_argument(value: Any) -> Any:
    """Deep-copy `value`. List items are copied separately, because the samples of a group reference the same row."""
    if isinstance(value, list):
        return list(map(copy.deepcopy, value))
    return value if callable(value) else copy.deepcopy(value)


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREAD_COUNT, thread_name_prefix="reward")


@cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    """Return the process's single loop for async rewards, as async clients bind to the first loop that uses them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop


# A forked child does not inherit threads.
os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)
os.register_at_fork(after_in_child=_get_event_loop.cache_clear)
