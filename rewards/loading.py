"""Loads a reward by name: a built-in reward, or a custom function as `file.py:function`."""

import difflib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rewards.builtin import BUILTIN_REWARDS
from rewards.function import Reward
from rewards.verdict import RewardError

LOADING_FILES: list[Path] = []  # the user files that are being executed
# By module name, the path and source of each sibling module that a user file has imported.
_imported_sources: dict[str, tuple[Path, bytes]] = {}


def load_reward(name: str, modules: dict[Path, ModuleType] | None = None) -> Reward:
    """Return the reward `name`. `modules` caches imported files, so that rewards from one file share its state."""
    if name in BUILTIN_REWARDS:
        return BUILTIN_REWARDS[name]
    file, _, function_name = name.rpartition(":")
    if file == "?" or file.startswith("<") or function_name == "<lambda>":  # as a run stores a callable's name
        raise RewardError(
            f"The reward {function_name} was passed as a Python callable, which a stored recipe cannot restore. Pass "
            "it in `rewards` again, or move it to a file and name it as file.py:function."
        )
    if not file.endswith(".py"):
        close_matches = difflib.get_close_matches(name, BUILTIN_REWARDS, n=1)
        hint = f"The built-in rewards are {', '.join(BUILTIN_REWARDS)}."
        if close_matches:
            hint = f"Did you mean {close_matches[0]}?"
        raise RewardError(f"There is no reward {name}. {hint} Name a custom reward as file.py:function.")
    function = load_function(name, modules)
    return function if isinstance(function, Reward) else Reward(function)


def load_function(name: str, modules: dict[Path, ModuleType] | None = None) -> Callable[..., Any]:
    """Import the callable that `name` gives as file.py:function. `modules` is as in `load_reward`."""
    file, _, function_name = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    modules = {} if modules is None else modules
    if path not in modules:
        modules[path] = _import_file(path)
    function = getattr(modules[path], function_name, None)
    if not callable(function):
        raise RewardError(f"{file} has no function {function_name}.")
    return function


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise RewardError(f"There is no file {path}.")
    # The module name has a prefix, so that a user's rewards.py can still import this package.
    spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that sibling modules are importable but shadow nothing
    _unload_edited_modules()
    already_imported = set(sys.modules)
    LOADING_FILES.append(path)
    try:
        # Bypass the bytecode cache, which misses an edit that keeps the file size and is made within a second.
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except Exception as error:
        raise RewardError(f"{path} raised {type(error).__name__}: {error}") from error
    finally:
        LOADING_FILES.pop()
    for name in sys.modules.keys() - already_imported:
        file = Path(inspect.getattr_static(sys.modules[name], "__file__", None) or "")
        top_level = path.parent / name.partition(".")[0]
        if file.is_file() and (file == top_level.with_suffix(".py") or file.is_relative_to(top_level)):
            _imported_sources[name] = file, file.read_bytes()
    return module


def _unload_edited_modules() -> None:
    """Unload edited sibling modules, or a second run would execute old code and record the new code's digest."""
    if any(not file.is_file() or file.read_bytes() != source for file, source in _imported_sources.values()):
        for name in _imported_sources:  # all of them, as they may import each other
            sys.modules.pop(name, None)
        _imported_sources.clear()
        importlib.invalidate_caches()
