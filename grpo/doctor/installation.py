"""Checks of the installed versions and of the GPU driver, which load no model."""

import os
import platform
from collections import Counter
from collections.abc import Collection, Iterator
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from grpo.config.extras import (
    find_vllm_install_error,
    format_extras_command,
    format_install_command,
    read_extra_requirements,
    read_requirements,
)
from grpo.doctor.results import CheckResult

REPORTED_PACKAGES = ("torch", "triton", "transformers", "peft", "accelerate", "datasets", "huggingface-hub", "numpy")
# By extra: its transitive requirements whose versions another installation often changes.
EXTRAS = {"vllm": ("torch", "transformers"), "deepspeed": (), "bitsandbytes": (), "wandb": ()}


def check_versions(required_extras: Collection[str]) -> Iterator[CheckResult]:
    """Check the versions of Python, the dependencies and the extras. Only `required_extras` must be installed."""
    # Reversed, so that the first distribution on sys.path takes precedence.
    installed = {str(canonicalize_name(package.name or "")): package for package in reversed(list(distributions()))}
    version = installed["grpo-toolkit"].version if "grpo-toolkit" in installed else "from a path"
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    yield CheckResult("python", "ok", f"{platform.python_version()} on {system}, grpo-toolkit {version}")

    requirements = [requirement for requirement in read_requirements() if not requirement.marker]
    versions = ", ".join(f"{name} {installed[name].version}" for name in REPORTED_PACKAGES if name in installed)
    yield _check_requirements("libraries", versions, requirements, installed)
    for extra, pinned_names in EXTRAS.items():
        if error := _find_install_error(extra):
            is_optional = extra not in required_extras and not find_spec(extra)
            yield CheckResult(extra, "skip" if is_optional else "FAIL", error)
            continue
        package = installed.get(extra)
        declared = read_extra_requirements([extra])
        transitive = map(Requirement, (package and package.requires) or [])
        pinned = [requirement for requirement in transitive if requirement.name in pinned_names]
        yield _check_requirements(extra, package.version if package else "from a path", declared + pinned, installed)


def _find_install_error(extra: str) -> str | None:
    """Return a message, with the fix, if `extra` is missing or unusable."""
    if extra == "vllm":
        return find_vllm_install_error()
    return None if find_spec(extra) else f"{extra} is not installed. Run: {format_extras_command([extra])}"


def _check_requirements(
    name: str, detail: str, requirements: list[Requirement], installed: dict[str, Distribution]
) -> CheckResult:
    unmet = {}
    for requirement in requirements:
        package = installed.get(canonicalize_name(requirement.name))
        if package is None or not requirement.specifier.contains(package.version, prereleases=True):
            unmet[f"{requirement.name}{requirement.specifier}"] = package.version if package else "none"
    if not unmet:
        return CheckResult(name, "ok", detail)
    conflicts = ", ".join(f"{requirement} (found {version})" for requirement, version in unmet.items())
    return CheckResult(name, "FAIL", f"{detail}; needs {conflicts}", format_install_command(unmet))


def check_devices() -> tuple[CheckResult, int]:
    """Check that torch and the NVIDIA driver agree. Return the result, and the number of usable GPUs."""
    import psutil
    import torch

    from rewards.workers import count_available_cores

    host = f"{count_available_cores()} CPU cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    driver, build = _read_driver_version(), f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
    if torch.cuda.is_available():
        gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        models = Counter(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus)
        gpu_summary = ", ".join(f"{count} x {model}" for model, count in models.items())
        return CheckResult("devices", "ok", f"{gpu_summary}, driver {driver}, torch for {build}; {host}"), len(gpus)
    if driver is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return CheckResult("devices", "ok", f"no GPU; {host}"), 0
    detail = f"the NVIDIA driver {driver} is loaded, but torch, built for {build}, finds no GPU"
    fix = "Install a torch build for a CUDA version that `nvidia-smi` shows as supported; check CUDA_VISIBLE_DEVICES."
    return CheckResult("devices", "FAIL", detail, fix), 0


def _read_driver_version() -> str | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        return None
