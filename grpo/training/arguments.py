"""Converts the arguments of `grpo.Trainer` to a recipe."""

import hashlib
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.config import Recipe, load_recipe
from grpo.config.loader import RUN_LENGTH_KEYS
from grpo.config.lora import convert_peft_config
from grpo.errors import InputError
from grpo.training.loaded_model import ModelFiles, resolve_model_files


@dataclass(frozen=True)
class LoadedModel:
    """A model or a tokenizer that was given as an object, and the files that hold the same content."""

    model: Any  # None if only the tokenizer is an object
    files: ModelFiles


def resolve_loaded_model(
    model: Any, tokenizer: Any, overrides: Mapping[str, Any], resources: ExitStack
) -> LoadedModel | None:
    """Find or write the files of `model` and `tokenizer`. Return None if neither is an in-memory object."""
    is_object = not isinstance(model, str | Path | Mapping | None)
    if not is_object and tokenizer is None:
        return None
    if isinstance(model, Mapping | None):
        raise InputError("tokenizer= needs model= as a name or a loaded model.")
    output_dir = overrides.get("output_dir")
    # On the run's file system, so that the run can hard-link the snapshot.
    parent = Path(output_dir).expanduser().absolute().parent if output_dir else Path("runs").absolute()
    parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix=".grpo-", dir=parent)))
    files = resolve_model_files(model if is_object else str(model), tokenizer, scratch, overrides.get("model.revision"))
    return LoadedModel(model if is_object else None, files)


def build_recipe(
    base: str | Path | Mapping[str, Any] | None,
    model: LoadedModel | str | Path | Mapping[str, Any] | None,
    datasets: Mapping[str, Any],
    rewards: Any,
    peft_config: Any,
    overrides: Mapping[str, Any],
) -> Recipe:
    """Apply the arguments to `base` as overrides. `datasets` has the keys `train` and `eval`."""
    settings: list[tuple[str, Any]] = []
    if isinstance(model, LoadedModel):
        settings += _list_model_settings(model.files)
    elif model is not None:
        settings.append(("model", str(model) if isinstance(model, Path) else model))
    for split, dataset in datasets.items():
        if dataset is not None:
            settings.append((f"data.{split}", _convert_dataset(split, dataset)))
    if rewards is not None:
        settings.append(("rewards", rewards))
    if peft_config is not None:
        if isinstance(model, LoadedModel) and model.files.adapter:
            raise InputError("model is a PeftModel, whose adapter is trained as it is. Remove peft_config.")
        if key := next((key for key in overrides if key.partition(".")[0] == "lora"), None):
            raise InputError(f"peft_config and {key} both configure the adapter. Give only one of them.")
        settings += [("lora", None), ("lora", convert_peft_config(peft_config))]  # no key of `base` is inherited
    if base is None:
        base = {"train": dict.fromkeys(RUN_LENGTH_KEYS) | {"epochs": 1}}
    recipe = load_recipe(base, [*settings, *overrides.items()])
    if recipe.stages or recipe.dry_run:
        key = "stages" if recipe.stages else "dry_run"
        raise InputError(f"The recipe sets {key}, which Trainer does not take. Run it with grpo.train.")
    return recipe


def _convert_dataset(split: str, dataset: Any) -> Any:
    """Return the value of data.train or data.eval. A name, a path or a mapping with `name` is a source."""
    if isinstance(dataset, str | Path):
        return str(dataset)
    name = f"<{split}_dataset>"
    if isinstance(dataset, Mapping) and isinstance(dataset.get("name"), str):
        return dataset
    if split == "eval" and isinstance(dataset, Mapping):
        return [_build_source(name, str(label), rows) for label, rows in dataset.items()]
    return _build_source(name, split, dataset)


def _build_source(name: str, label: str, dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, str | Path):
        return {"name": str(dataset), "label": label}
    return {"name": name, "label": label, "rows": dataset}


def _list_model_settings(files: ModelFiles) -> list[tuple[str, Any]]:
    """In-memory weights enter the run's identity by content, as the path of their copy differs in each process."""
    settings = {"model.name": _hash_weights(Path(files.name)) if files.is_snapshot else files.name}
    if files.adapter_digest:
        settings["model.adapter"] = files.adapter_digest
    return [*settings.items(), ("model.revision", files.revision), *files.overrides.items()]


def _hash_weights(directory: Path) -> str:
    """Hash every byte. The sampled fingerprint of a model's files could miss an edit to one small tensor."""
    digest = hashlib.sha256()
    for path in sorted(directory.glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()}"
