"""Detection of volatile values, such as timestamps and PIDs, which differ between two processes of the same run."""

import ast
import re
import time
from collections.abc import Iterator
from datetime import date, datetime
from functools import cache, lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

import psutil

_VOLATILE_NAME = re.compile(r"(?:\w*_)?(?:host|hostname|addr|port|pid|job_?id)", re.I)
_VOLATILE_FUNCTION = re.compile(
    r"(?:time|perf_counter|monotonic|process_time)(?:_ns)?|now|utcnow|today|localtime|gmtime|ctime|asctime"
    r"|getpid|gethostname|uuid[147]|token_hex|urandom|mkdtemp|mkstemp|NamedTemporaryFile|TemporaryDirectory"
)


class _Assignment(NamedTuple):
    target: str
    is_volatile: bool  # its expression itself reads the clock, the process or a random identifier
    read_names: frozenset[str]


def is_volatile_name(name: str) -> bool:
    """Return whether a variable's name denotes a host, a port, a PID or a job ID."""
    return bool(_VOLATILE_NAME.fullmatch(name))


@cache
def _get_process_start() -> float:
    return psutil.Process().create_time()


def is_clock_reading(value: Any) -> bool:
    """Return whether `time.time`, `datetime.now` or `time.perf_counter` may have returned `value` in this process."""
    if isinstance(value, datetime) and value.year > 1970:
        value = value.timestamp()
    if not isinstance(value, int | float):
        return False
    process_age = time.time() - _get_process_start() + 1
    clocks = [time.time()]
    # The monotonic clock starts at boot, so a round number in its range is more likely a setting.
    if isinstance(value, float) and round(value, 4) != value:
        clocks.append(time.perf_counter())
    return any(now - process_age <= value <= now for now in clocks)


def list_volatile_globals(source: str, namespace: dict[str, Any]) -> frozenset[str]:
    """Return the scalar globals that are computed from the clock, the process or a random identifier.

    `source` is the module's text, and `namespace` its globals. In IPython, all executed cells count as the module.
    """
    cells = namespace.get("_ih")  # IPython's input history
    sources = [*cells, source] if isinstance(cells, list) else [source]
    names: set[str] = set()
    for assignment in (assignment for text in sources for assignment in _list_assignments(text)):
        is_scalar = isinstance(namespace.get(assignment.target), str | PurePath | int | float | date)
        if is_scalar and (assignment.is_volatile or assignment.read_names & names):
            names.add(assignment.target)
    return frozenset(names)


@lru_cache(maxsize=4096)
def _list_assignments(source: str) -> tuple[_Assignment, ...]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the input history includes cells that failed
        return ()
    assignments = []
    for target, expression in _iterate_assignments(tree):
        nodes = list(ast.walk(expression))
        read_names = frozenset(node.id for node in nodes if isinstance(node, ast.Name))
        assignments.append(_Assignment(target, any(map(_is_volatile_node, nodes)), read_names))
    return tuple(assignments)


def _is_volatile_node(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(ast.Name("time"), "strftime"), args=[_]):
            return True
        case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function)):
            return bool(_VOLATILE_FUNCTION.fullmatch(function))
        case ast.Constant(str(text)):  # an environment variable, such as SLURM_JOB_ID
            return text.isupper() and is_volatile_name(text)
    return False


def _iterate_assignments(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yield the assignments outside functions and classes, in source order."""
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.AnnAssign(ast.Name(id=name), _, value):
                if value:
                    yield name, value
            case ast.If() | ast.Try() | ast.With():
                yield from _iterate_assignments(child)
