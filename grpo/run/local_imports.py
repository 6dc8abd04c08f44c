"""Digests of the user's local modules that a file imports, directly or transitively. No module is executed."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

TOOLKIT_PACKAGES = ("grpo", "rewards", "rollouts")
IMPORT_FUNCTIONS = ("import_module", "__import__")


def is_local_module(module_name: str, file: str | None) -> bool:
    """Return whether a module is outside the standard library, this toolkit and the installed packages."""
    if module_name.partition(".")[0] in (*sys.stdlib_module_names, *TOOLKIT_PACKAGES):
        return False
    return not {"site-packages", "dist-packages"} & set(Path(file or "").parts)


def compute_module_digests(module_names: Iterable[str]) -> dict[str, str]:
    """Hash the local modules among `module_names` and their imports. Keys are module names, so files may move."""
    digests: dict[str, str] = {}
    pending, visited = list(module_names), {"__main__"}
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        pending += filter(None, [name.rpartition(".")[0]])  # importing a module executes its packages
        spec = _find_local_spec(name)
        if spec and spec.origin and Path(spec.origin).is_file():
            source = Path(spec.origin).read_bytes()
            digests[name] = hashlib.sha256(source).hexdigest()
            pending += list_file_imports(source, spec.parent)
    return digests


def list_file_imports(source: bytes, package: str | None = None) -> list[str]:
    """Return the absolute module names that the file with the content `source` may import."""
    try:
        return list(iterate_imports(ast.parse(source), package))
    except (SyntaxError, ValueError):  # an extension module, or a file that fails when it is imported
        return []


def iterate_imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    """Yield each absolute name that `tree` may import as a module, including inside functions."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):  # a relative import outside a package
                    parent = resolve_name("." * level + (module or ""), package)
                    yield from (f"{parent}.{alias.name}" for alias in aliases)
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function), args=[ast.Constant(str(name)), *_]
            ):
                if function in IMPORT_FUNCTIONS:
                    yield name


def _find_local_spec(name: str) -> ModuleSpec | None:
    """Find a local module. importlib's `find_spec` would import its parent packages, so they are searched by path."""
    package, _, last_part = name.rpartition(".")
    if package:
        parent = _find_local_spec(package)
        locations = list(parent.submodule_search_locations or ()) if parent else []
        spec = PathFinder.find_spec(last_part, locations)
        if spec:
            spec.name = name
            spec.submodule_search_locations = _list_package_directories(last_part, locations)
        return spec
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):  # a module that was created without a spec
        return None
    file = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return spec if file and is_local_module(name, file) else None


def _list_package_directories(name: str, locations: list[str]) -> list[str] | None:
    """Return a package's search path, which for a namespace package would otherwise require importing its parent."""
    return [str(Path(location, name)) for location in locations if Path(location, name).is_dir()] or None
