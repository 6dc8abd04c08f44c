"""The versions of Python and of the packages that a run records."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

PACKAGES = ("grpo-toolkit", "torch", "transformers", "peft", "accelerate", "deepspeed", "vllm", "bitsandbytes")


def get_package_versions() -> dict[str, str]:
    """Return the versions of Python and of each installed package in PACKAGES."""
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
