"""Digests of the variables that a reward reads: closures, globals, defaults, arguments, attributes and helpers.

Each has a path, such as `rewards.0.scorer.threshold`, so that a variable that the reward mutates can be excluded
individually. A path contains only identifiers: a dictionary's key is hashed, like every value.
"""

import ast
import dataclasses
import dis
import hashlib
import inspect
import json
import re
import sys
import tempfile
from argparse import Namespace
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel

from grpo.run.function_digests import PYTHON_VERSION, SOURCE_ERRORS, find_definition, read_source, serialize_tree
from grpo.run.local_imports import is_local_module, iterate_imports
from grpo.run.volatile_values import is_clock_reading, is_volatile_name, list_volatile_globals
from rewards import Reward
from rewards.redaction import redact_settings

MAX_DEPTH = 40  # in references from the reward. Beyond it or MAX_VALUE_COUNT, only a value's type is hashed
MAX_VALUE_COUNT = 200_000
MAX_ITEM_COUNT, MAX_ITEM_DEPTH = 64, 2  # a larger or more deeply nested container has one digest for all its items
MAX_SAMPLE_COUNT = 2**20  # the evenly spaced elements that are hashed of an array, a tensor or a large network
LARGE_NETWORK_SIZE = 2**22  # in parameters
SCALAR_TYPES = (bool, Number, str, bytes, bytearray, PurePath, Enum, re.Pattern, range, date, timedelta, type(None))
MAPPING_TYPES = (dict, MappingProxyType, UserDict)
CONTAINER_TYPES = (*MAPPING_TYPES, list, tuple, deque, set, frozenset)
Members = dict[str, Any]  # the values that a value refers to, by the suffix of their path


@dataclasses.dataclass(frozen=True)
class Definition:
    """The result of statically analyzing a function's code."""

    code: CodeType  # referenced, so that its id is not reused
    digest: str
    tree: ast.AST | None
    global_names: frozenset[str]
    assigned_names: frozenset[str]  # assigned under `global` or `nonlocal`
    volatile_names: frozenset[str]  # among its module's globals


class VariableDigests:
    """Digests one reward's variables. Source is read once, so that editing a running script is not a mutation."""

    def __init__(self, reward: Callable[..., Any], path: str, directory: str | None, is_isolated: bool = False) -> None:
        """`path` is the prefix of all paths. `directory` contains the reward's file, and may move.

        An isolated reward mutates a worker's copy, so a cache is indistinguishable from a setting. Its mutable
        containers are therefore excluded.
        """
        self._reward, self._path, self._directory, self._is_isolated = reward, path, directory, is_isolated
        self._definitions: dict[int, Definition] = {}
        self.module_names: set[str] = set()  # those that the visited code refers to or imports

    def compute_digests(self) -> dict[str, str]:
        """Return the digests of the current values, by path."""
        self._expanded: set[int] = set()
        self._value_count = 0
        return dict(self._visit(self._reward, self._path, (), 0))

    def _visit(self, value: Any, path: str, ancestors: tuple[int, ...], item_depth: int) -> Iterator[tuple[str, str]]:
        self._value_count += 1
        if id(value) in ancestors or len(ancestors) > MAX_DEPTH or self._value_count > MAX_VALUE_COUNT:
            yield path, _hash_text(type(value).__name__)
            return
        try:
            yield from self._visit_value(value, path, (*ancestors, id(value)), item_depth)
        except Exception:  # inspection runs the value's own code, which may raise, as a proxy or a sharded tensor does
            yield path, _hash_text(type(value).__name__)

    def _visit_value(
        self, value: Any, path: str, ancestors: tuple[int, ...], item_depth: int
    ) -> Iterator[tuple[str, str]]:
        if _is_trainer(value):
            return
        if isinstance(value, CONTAINER_TYPES):
            if not self._is_isolated or isinstance(value, tuple | frozenset):
                yield from self._visit_container(value, path, ancestors, item_depth)
            return
        digest, members = self._describe_value(value)
        yield path, digest
        if isinstance(value, FunctionType | type):
            members = {} if id(value) in self._expanded else members
            self._expanded.add(id(value))
        for suffix, member in members.items():
            yield from self._visit(
                _redact_value(suffix.rpartition(".")[2], member), path + suffix, ancestors, item_depth
            )

    def _visit_container(
        self, value: Any, path: str, ancestors: tuple[int, ...], item_depth: int
    ) -> Iterator[tuple[str, str]]:
        is_set = isinstance(value, set | frozenset)
        if len(value) > MAX_ITEM_COUNT:
            with suppress(TypeError, ValueError, RuntimeError):  # a fast path for JSON-serializable values
                yield path, _hash_text(json.dumps(sorted(value) if is_set else value, sort_keys=True))
                return

        def hash_item(item: Any) -> str:
            return _hash_text(json.dumps(sorted(self._visit(item, "", ancestors, MAX_ITEM_DEPTH))))

        if isinstance(value, MAPPING_TYPES):
            items = {f"[{hash_item(key)[:12]}]": _redact_value(key, item) for key, item in list(value.items())}
        else:
            items = {f"[{i}]": item for i, item in enumerate(sorted(map(hash_item, value)) if is_set else list(value))}
        if is_set or len(items) > MAX_ITEM_COUNT or item_depth >= MAX_ITEM_DEPTH:
            yield (
                path,
                _hash_text(json.dumps({suffix: hash_item(item) for suffix, item in items.items()}, sort_keys=True)),
            )
            return
        yield path, _hash_text(json.dumps(sorted(items)))
        for suffix, item in items.items():
            yield from self._visit(item, path + suffix, ancestors, item_depth + 1)

    def _describe_value(self, value: Any) -> tuple[str, Members]:
        """Return a digest of `value` itself, and the values that it refers to."""
        torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
        if isinstance(value, SCALAR_TYPES):
            return _hash_text(self._format_scalar(value)), {}
        if isinstance(value, np.ndarray | np.generic):
            samples = np.asarray(value).flat[:: value.size // MAX_SAMPLE_COUNT + 1]
            content = _format_objects(samples.tolist()).encode() if value.dtype.hasobject else samples.tobytes()
            return _hash_text(f"{value.shape}{hashlib.sha256(content).hexdigest()}"), {}
        if torch and isinstance(value, torch.Tensor) and not (value.is_meta or value.is_sparse):
            samples = value.detach().flatten()[:: value.numel() // MAX_SAMPLE_COUNT + 1]
            content = samples.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
            return _hash_text(f"{tuple(value.shape)}{hashlib.sha256(content).hexdigest()}"), {}
        if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
            return _hash_text("pandas"), {
                ".values": value.to_numpy(),
                ".axes": [axis.to_numpy() for axis in value.axes],
            }
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, ModuleType):
            self.module_names.add(value.__name__)
            return _hash_text(value.__name__), {}
        if isinstance(value, type):
            return _hash_text(value.__name__), _list_class_members(value)
        if isinstance(value, Reward):
            options = {f".{name}": option for name, option in value.options.items()}
            return _hash_text(str(sorted(options))), {".function": value.function} | options
        if isinstance(value, partial):
            arguments = {f".{name}": argument for name, argument in [*enumerate(value.args), *value.keywords.items()]}
            return _hash_text(str(sorted(arguments))), {".func": value.func} | arguments
        if isinstance(value, MethodType):
            return _hash_text("method"), {".__func__": value.__func__, ".__self__": value.__self__}
        if inspect.isbuiltin(value):  # such as `PATTERN.search`
            return _hash_text(value.__name__), {".__self__": value.__self__}
        members = _list_attributes(value)
        if torch and isinstance(value, torch.nn.Module):
            members |= _list_parameters(value)
        return _hash_text(type(value).__name__), members

    def _format_scalar(self, value: Any) -> str:
        """Return `value` as text, without the parts that differ between two processes of the same run."""
        if isinstance(value, Enum | re.Pattern):
            return ascii(value.name if isinstance(value, Enum) else (value.pattern, value.flags))
        if isinstance(value, str | PurePath):
            text = re.sub(r"\A(https?://)[^/\s]+", r"\1", str(value))  # a server's address may change
            text = re.sub(rf"\A{re.escape(tempfile.gettempdir())}/tmp\w{{8}}\b", "<temporary>", text)
            return ascii(text.removeprefix(self._directory or ""))
        if is_clock_reading(value):
            return "<timestamp>"
        return hex(value) if type(value) is int else str(value)

    def _describe_function(self, function: FunctionType) -> tuple[str, Members]:
        """A library's function is described by its name and its closure, which contains the user's arguments."""
        code, namespace = function.__code__, function.__globals__
        variables = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                variables[name] = cell.cell_contents
        if not is_local_module(namespace.get("__name__", ""), code.co_filename):
            return _hash_text(function.__name__), {f".{name}": value for name, value in variables.items()}
        if id(code) not in self._definitions:
            self._definitions[id(code)] = _read_definition(code, namespace)
        definition = self._definitions[id(code)]
        if definition.tree:
            self.module_names.update(iterate_imports(definition.tree, namespace.get("__package__")))
        variables |= {name: namespace[name] for name in definition.global_names if name in namespace}
        members: Members = {f".{name}": value for name, value in vars(function).items() if name[:2] != "__"}
        excluded = definition.assigned_names | (definition.volatile_names & definition.global_names)
        for name in sorted(variables.keys() - excluded - {"__file__", "__name__"}):
            members |= _select_accessed(name, variables[name], definition.tree)
        positional_names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional_names, reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        return definition.digest, members | {f".{name}": value for name, value in defaults.items()}


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _redact_value(name: Any, value: Any) -> Any:
    """Remove a credential, which may be rotated and must not even be hashed, or a server address, which may change."""
    if isinstance(name, str) and isinstance(value, str | int) and is_volatile_name(name):
        return None
    if not (isinstance(name, str) and isinstance(value, str)):
        return value
    (redacted,) = redact_settings({name: value}).values()
    return redacted


def _format_objects(values: list[Any]) -> str:
    """Return `repr(values)` without memory addresses."""
    return re.sub(r" at 0x[0-9a-fA-F]+(?=>)", "", repr(values))


def _is_trainer(value: Any) -> bool:
    """A trainer's state is not a setting. In a notebook, the variable may also still refer to the previous trainer."""
    return any(base.__name__.endswith("Trainer") and not _is_local_class(base) for base in type(value).__mro__)


def _list_parameters(network: Any) -> Members:
    """Return the parameters of a torch module. A large one gives a single sample, since each checkpoint hashes it."""
    parameters = dict(network.named_parameters())
    if sum(parameter.numel() for parameter in parameters.values()) < LARGE_NETWORK_SIZE:
        return {".parameters": parameters}
    samples_per_tensor, digest = MAX_SAMPLE_COUNT // len(parameters) + 1, hashlib.sha256()
    for name, parameter in parameters.items():
        samples = parameter.detach().flatten()[:: parameter.numel() // samples_per_tensor + 1]
        digest.update(name.encode() + samples.cpu().double().numpy().tobytes())
    return {".parameter_sample": digest.hexdigest()}


def _read_definition(code: CodeType, namespace: dict[str, Any]) -> Definition:
    """Analyze `code`. Without source, the digest is prefixed with the Python version, which alone can compare it."""
    blocks = [code]
    for block in blocks:
        blocks += [constant for constant in block.co_consts if isinstance(constant, CodeType)]
    instructions = [(each.opname, each.argval) for block in blocks for each in dis.get_instructions(block)]
    global_names = frozenset(name for opname, name in instructions if opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    assigned_names = frozenset(
        name
        for opname, name in instructions
        if opname == "STORE_GLOBAL" or (opname == "STORE_DEREF" and name in code.co_freevars)
    )
    try:
        tree, source = find_definition(code), read_source(code)
    except SOURCE_ERRORS:
        operands = [
            (opname, sorted(map(ascii, operand)) if isinstance(operand, frozenset) else operand)
            for opname, operand in instructions
            if not isinstance(operand, CodeType)
        ]
        digest = f"{PYTHON_VERSION}:{_hash_text(ascii(operands))}"
        return Definition(code, digest, None, global_names, assigned_names, frozenset())
    volatile_names = list_volatile_globals(source, namespace)
    return Definition(code, _hash_text(repr(serialize_tree(tree))), tree, global_names, assigned_names, volatile_names)


def _select_accessed(name: str, value: Any, tree: ast.AST | None) -> Members:
    """Return only the accessed fields of `value` if the code uses it only as `args.scale` or `CONFIG["scale"]`."""
    if _is_trainer(value):
        return {}
    members: Members = {}
    use_count = 0
    is_module = isinstance(value, ModuleType)
    if is_module and not is_local_module(value.__name__, vars(value).get("__file__")):
        return {f".{name}": value}
    attributes = _get_instance_dict(value)
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Name(id=used_name) if used_name == name:
                use_count += 1
            case ast.Attribute(value=ast.Name(id=used_name), attr=attribute) if (
                used_name == name and attribute in attributes
            ):
                members[f".{name}.{attribute}"] = attributes[attribute]
                use_count -= 1
            case (
                ast.Subscript(value=ast.Name(id=used_name), slice=ast.Constant(str(key)))
                | ast.Call(
                    func=ast.Attribute(value=ast.Name(id=used_name), attr="get"), args=[ast.Constant(str(key)), *_]
                )
                | ast.Attribute(value=ast.Name(id=used_name), attr=key)  # as a configuration library's mapping allows
            ) if used_name == name and isinstance(value, Mapping):
                if not (isinstance(node, ast.Attribute) and hasattr(type(value), key)):
                    members[f".{name}[{_hash_text(key)[:12]}]"] = _redact_value(key, _convert_mapping(value.get(key)))
                    use_count -= 1
    if is_module:
        return members | {f".{name}": value}
    return members if members and not use_count else {f".{name}": value}


def _convert_mapping(value: Any) -> Any:
    """Convert a configuration library's mapping to a dict, since otherwise only its type would be hashed."""
    if isinstance(value, Mapping) and not isinstance(value, MAPPING_TYPES):
        return {key: _convert_mapping(item) for key, item in value.items()}
    return value


def _get_instance_dict(value: Any) -> dict[str, Any]:
    """Return the instance's `__dict__` without calling `__getattr__`, which a proxy or a mock would intercept."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _is_local_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return is_local_module(cls.__module__, vars(module).get("__file__") if module else None)


def _list_class_members(cls: type) -> Members:
    members = {}
    for base in filter(_is_local_class, reversed(cls.__mro__)):
        for name, member in vars(base).items():
            member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            member = member.func if isinstance(member, cached_property) else member
            member = member.fget if isinstance(member, property) else member
            if name[:2] != "__" or (isinstance(member, FunctionType) and not name.startswith("__annotat")):
                members[f".{base.__name__}.{name}"] = member
    return members


def _list_attributes(value: Any) -> Members:
    """Return all attributes of a local class or a record type, the public scalars of a library's callable, or none."""
    cls, attributes = type(value), _get_instance_dict(value)
    if (
        _is_local_class(cls)
        or dataclasses.is_dataclass(cls)
        or issubclass(cls, BaseModel | Namespace | SimpleNamespace)
    ):
        for name, slot in inspect.getmembers_static(cls, inspect.ismemberdescriptor):
            with suppress(AttributeError):  # an empty slot
                attributes[name] = slot.__get__(value)
        attributes = {name: member for name, member in attributes.items() if str(name)[:2] != "__"}
        attributes["__class__"] = cls
    elif "__wrapped__" in attributes:  # as functools.cache returns
        attributes = {"__wrapped__": attributes["__wrapped__"]}
    elif callable(value):
        attributes = {k: v for k, v in attributes.items() if isinstance(v, SCALAR_TYPES) and not str(k).startswith("_")}
    else:
        attributes = {}
    return {f".{name}": member for name, member in attributes.items()}
