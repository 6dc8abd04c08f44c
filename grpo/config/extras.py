"""Optional dependencies (extras): which ones a recipe requires, and the command that installs them."""

import shlex
import sys
from collections.abc import Collection, Iterable
from importlib.metadata import distributions, requires
from importlib.util import find_spec

from packaging.requirements import Requirement

from grpo.config.recipe import Recipe
from grpo.errors import InputError
from rollouts.vllm.server_addresses import is_url

VLLM_REQUIREMENT = Requirement("vllm>=0.36,<0.37")  # as in pyproject.toml, which an uninstalled clone cannot query
VLLM_PYTHON = (3, 14)  # the latest Python version that those releases support


def list_required_extras(recipe: Recipe) -> list[str]:
    """Return the extras that `recipe` requires. Each is also a module name."""
    rollout = recipe.rollout
    starts_vllm = not all(map(is_url, rollout.servers)) if rollout.servers else rollout.engine == "vllm"
    conditions = {
        "wandb": recipe.log.wandb,
        "deepspeed": recipe.train.zero_stage,
        "bitsandbytes": recipe.model.quantize,
        "vllm": starts_vllm or rollout.tensor_parallel > 1,
    }
    return [extra for extra, is_required in conditions.items() if is_required]


def check_extras_installed(recipe: Recipe) -> None:
    """Raise InputError if an extra that `recipe` requires is missing, except in a dry run."""
    if recipe.dry_run:
        return
    extras = list_required_extras(recipe)
    if "vllm" in extras and (reason := find_vllm_install_error()):
        raise InputError(f"This recipe needs vLLM, but {reason}")
    require_modules("This recipe", {extra: [extra] for extra in extras})


def find_vllm_install_error() -> str | None:
    """Return why vLLM cannot be used, with the fix, or None if a supported release is installed."""
    command = format_install_command([str(VLLM_REQUIREMENT)])
    if find_spec("vllm"):
        version = next((package.version for package in distributions(name="vllm")), None)
        if version is None or VLLM_REQUIREMENT.specifier.contains(version, prereleases=True):
            return None
        return f"vLLM {version} is installed, and this release works with {VLLM_REQUIREMENT}. Run: {command}"
    if sys.version_info[:2] <= VLLM_PYTHON:
        return f"vLLM is not installed. Run: {command}"
    required, current = (".".join(map(str, version[:2])) for version in (VLLM_PYTHON, sys.version_info))
    return (
        f"vLLM needs Python {required}, and this is Python {current}. "
        f"Install grpo-toolkit's `vllm` extra in an environment made by `python{required} -m venv`."
    )


def require_modules(feature: str, modules_by_extra: dict[str, list[str]]) -> None:
    """Raise InputError, with the install command, if a module that `feature` requires is missing."""
    missing = {
        extra: missing_name
        for extra, names in modules_by_extra.items()
        if (missing_name := next((name for name in names if not find_spec(name)), None))
    }
    if missing:
        raise InputError(f"{feature} needs {' and '.join(missing.values())}. Run: {format_extras_command(missing)}")


def read_requirements() -> list[Requirement]:
    """Return the toolkit's requirements, including those of extras. An uninstalled clone has none."""
    is_installed = any(distributions(name="grpo-toolkit"))
    return list(map(Requirement, requires("grpo-toolkit") or [])) if is_installed else []


def read_extra_requirements(extras: Collection[str]) -> list[Requirement]:
    """Return the requirements that `extras` add."""
    return [
        requirement
        for requirement in read_requirements()
        if requirement.marker and any(requirement.marker.evaluate({"extra": extra}) for extra in extras)
    ]


def format_extras_command(extras: Collection[str]) -> str:
    """Return the command that installs `extras`. It lists packages, so it works for a wheel, a git URL or a clone."""
    packages = [f"{requirement.name}{requirement.specifier}" for requirement in read_extra_requirements(extras)]
    return format_install_command(packages or [f".[{','.join(extras)}]"])


def format_install_command(packages: Iterable[str]) -> str:
    """Return the pip command that installs `packages` into this interpreter."""
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])
