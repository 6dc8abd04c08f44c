"""Digests of a reward that is passed as a Python function. They exclude the rest of its file, which may change."""

import ast
import hashlib
import inspect
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
SOURCE_BASIS = "source"  # the basis of a digest that does not depend on the interpreter's version
SOURCE_ERRORS = (OSError, SyntaxError, ValueError, LookupError)  # what `find_definition` raises without usable source


def compute_function_digest(function: FunctionType) -> str:
    """Return "sha256:BASIS:HASH". BASIS is `source`, or the Python version if only bytecode is available."""
    try:
        trees = [serialize_tree(find_definition(code)) for code in _iterate_wrapped_code(function)]
    except SOURCE_ERRORS:  # defined by exec, or read from standard input
        return f"sha256:{PYTHON_VERSION}:{hash_bytecode(function)}"
    return f"sha256:{SOURCE_BASIS}:{hashlib.sha256(repr(trees).encode()).hexdigest()}"


def hash_bytecode(function: FunctionType) -> str:
    """Return a hash of the function's bytecode. Stored runs contain it, so its formula must not change."""
    code = function.__code__
    constants = [constant for constant in code.co_consts if isinstance(constant, int | float | str)]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()


def _iterate_wrapped_code(function: Any) -> Iterator[CodeType]:
    """Yield the code of a decorator's wrapper, and then that of each wrapped function."""
    while inspect.isfunction(function):
        yield function.__code__
        function = getattr(function, "__wrapped__", None)


def read_source(code: CodeType) -> str:
    """Return the text of the file, notebook cell or REPL input that defines `code`."""
    # IPython registers each cell in linecache. `inspect.findsource` would first scan all imported modules for its file.
    linecache.checkcache(code.co_filename)
    return "".join(linecache.getlines(code.co_filename) or inspect.findsource(code)[0])


@lru_cache(maxsize=64)
def _index_definitions(source: str) -> dict[tuple[str, int], list[ast.AST]]:
    """Return the functions and lambdas of `source` by code name and first line, outermost first."""
    definitions: dict[tuple[str, int], list[ast.AST]] = defaultdict(list)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            definitions[node.name, min(part.lineno for part in [node, *node.decorator_list])].append(node)
        elif isinstance(node, ast.Lambda):
            definitions["<lambda>", node.lineno].append(node)
    return dict(definitions)


def find_definition(code: CodeType) -> ast.AST:
    """Return the syntax tree of the function that `code` was compiled from."""
    positions = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]

    def contains_instructions(body: ast.expr) -> bool:
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return bool(positions) and all(start <= position <= end for position in positions)

    # Several lambdas can start on one line, so a lambda's body must also contain the code's instructions.
    candidates = _index_definitions(read_source(code))[code.co_name, code.co_firstlineno]
    return [node for node in candidates if not isinstance(node, ast.Lambda) or contains_instructions(node.body)][-1]


def serialize_tree(node: Any) -> Any:
    """Return a syntax tree as nested lists, without positions, and without empty fields, which vary by version."""
    if isinstance(node, ast.AST):
        fields = {name: serialize_tree(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return type(node).__name__, sorted(fields.items())
    return list(map(serialize_tree, node)) if isinstance(node, list) else ascii(node)
