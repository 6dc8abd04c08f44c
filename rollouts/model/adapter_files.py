"""Read and validate a saved adapter's configuration before peft loads it."""

import json
from pathlib import Path
from typing import Any

from rollouts.errors import ModelError
from rollouts.model.hub import is_on_hub, resolve_model_path

ADAPTER_CONFIG_FILE = "adapter_config.json"


def is_adapter(directory: str | Path) -> bool:
    """Return whether `directory` holds a saved peft adapter."""
    return (Path(directory) / ADAPTER_CONFIG_FILE).is_file()


def read_adapter_config(name: str | Path) -> dict[str, Any]:
    """Return the configuration of the adapter in a directory or on the Hub.

    Only LoRA is accepted, because other adapter types make peft load the models and modules that they name.
    """
    try:
        location = resolve_model_path(name, ADAPTER_CONFIG_FILE)
        path = Path(location) / ADAPTER_CONFIG_FILE
        if is_on_hub(location):
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(str(name), ADAPTER_CONFIG_FILE))
        config = dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"Cannot apply the adapter {name}: {error}") from None
    if config.get("peft_type") != "LORA" or config.get("megatron_config"):
        setting = "megatron_config" if config.get("megatron_config") else f"peft_type={config.get('peft_type')}"
        raise ModelError(f"Only plain LoRA is supported, but the adapter {name} has {setting}.")
    return config
