"""Process isolation for a reward function that a completion could cause to hang."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from rewards import workers
from rewards.loading import load_reward


@dataclass(frozen=True)
class IsolatedRunner:
    """Calls the reward `name` in a worker process, with a limit of `timeout` seconds."""

    name: str
    timeout: float

    def __call__(self, arguments: dict[str, Any]) -> Any:
        # The logging callbacks cannot be sent to another process, so the worker gets no-ops.
        arguments = arguments | {name: _discard_log for name in ("log_extra", "log_metric") if name in arguments}
        return workers.run_in_worker(partial(_call_function, _FunctionReference(self.name), arguments), self.timeout)


@dataclass(frozen=True)
class _FunctionReference:
    """Unpickles as the reward function, so that its imports do not count towards the timeout."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_cached_function, (self.name,)


@cache
def _load_cached_function(name: str) -> Callable[..., Any]:
    return load_reward(name).function


def _call_function(function: Any, arguments: dict[str, Any]) -> Any:
    result = function(**arguments)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _discard_log(*_: Any) -> None:
    pass
