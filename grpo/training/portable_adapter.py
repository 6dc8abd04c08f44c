"""The final adapter of a multi-stage run, if its base model is the output of an earlier stage.

peft finds an adapter's base model by an absolute path, which breaks when the run directory moves. So this adapter
names the run's original model, and stores the earlier stage's weights as `modules_to_save`.
"""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from rollouts.model.adapter_files import ADAPTER_CONFIG_FILE, read_adapter_config
from rollouts.model.loading import read_model

WEIGHTS_FILE, PEFT_PREFIX = "adapter_model.safetensors", "base_model.model."


def write_portable_adapter(adapter: Path, base: str, original: tuple[str, str | None], destination: Path) -> None:
    """Write `adapter`, which was trained on `base`, as an adapter for `original`, a model's name and commit."""
    tensors = load_file(adapter / WEIGHTS_FILE)
    module_names = set()
    for name, parameter in read_model(base).named_parameters(remove_duplicate=False):
        module_name, _, parameter_name = name.rpartition(".")
        if f"{PEFT_PREFIX}{module_name}.lora_A.weight" in tensors:
            module_name += ".base_layer"
        module_names.add(module_name)
        # The adapter's own modules_to_save take precedence. Tied weights share memory, so each is cloned.
        tensors.setdefault(f"{PEFT_PREFIX}{module_name}.{parameter_name}", parameter.detach().clone())
    shutil.copytree(adapter, destination)
    save_file(tensors, destination / WEIGHTS_FILE, {"format": "pt"})
    config = read_adapter_config(adapter) | {"modules_to_save": sorted(module_names), "ensure_weight_tying": False}
    config["base_model_name_or_path"], config["revision"] = original
    (destination / ADAPTER_CONFIG_FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")
