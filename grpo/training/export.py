"""Export a run's weights as a standalone transformers model, with any adapter merged."""

from itertools import chain
from pathlib import Path

import torch

from grpo.config.lora import AdapterConfig
from grpo.errors import InputError
from grpo.learner.adapters import add_adapter
from grpo.run import atomic_io
from grpo.run.directory import RunDirectory, read_state
from grpo.run.input_digests import check_model_unchanged
from grpo.run.model_paths import find_adapter_base, find_saved_model
from grpo.training.evaluation_recipe import write_exported_settings
from rollouts.model.adapter_files import is_adapter
from rollouts.model.device import select_hardware
from rollouts.model.loading import NEEDS_FLOAT32, open_model
from rollouts.model.rounding import round_stochastically
from rollouts.model.weights import ModelWeights


def export_model(path: Path, destination: Path, dtype_name: str = "auto") -> Path:
    """Export the run or checkpoint at `path`, and return the directory that the weights were read from.

    The dtype "auto" is the narrowest that holds the base weights exactly. fp32 would also hold the update exactly, but
    vLLM loads fp32 weights in 16 bits, and that rounding removes most of a small adapter.
    """
    if destination.exists():
        raise InputError(f"{destination} exists. Export to a new directory.")
    found = find_saved_model(path)
    if found is None:
        raise InputError(f"{path} is neither a run directory nor a checkpoint inside one.")
    run, saved = found
    cpu = torch.device("cpu")
    base_name, commit = find_adapter_base(saved) if is_adapter(saved) else (str(saved), None)
    source = open_model(base_name, revision=commit)
    model = source.load_model(cpu, torch.float32)
    base_dtype = _find_exact_dtype(model)
    dtype = base_dtype if dtype_name == "auto" else getattr(torch, dtype_name)
    training_dtype_name = read_state(run / "summary.json")["dtype"]
    if is_adapter(saved):
        check_model_unchanged(RunDirectory(run), source)
        RunDirectory(run).check_base_weights(source.compute_fingerprint())
        trained_base = source.load_model(cpu, torch.float32)
        if read_state(run / "run.json")["identity"]["model.quantize"]:  # the adapter was trained on the 4-bit weights
            hardware = select_hardware(dtype=training_dtype_name)
            trained_base = source.load_model(hardware.device, hardware.dtype, quantize=True)
        weights = ModelWeights(add_adapter(trained_base, AdapterConfig(), str(saved)).get_base_model())
        weights.match_weight_tying(model)
        for name, value in chain(weights.iterate_base_weights(), weights.iterate_trained_weights(dtype)):
            model.get_parameter(name).detach().copy_(value)
        is_lost_by_rounding = base_dtype != torch.float32
    else:  # a run in 16 bits computed with its weights rounded to the nearest, which `model.to` repeats
        is_lost_by_rounding = training_dtype_name == "float32"
        if is_lost_by_rounding:
            for parameter in model.parameters():
                parameter.data = round_stochastically(parameter.data, dtype)
    if is_lost_by_rounding and dtype == torch.float32:
        setattr(model.config, NEEDS_FLOAT32, True)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with atomic_io.write_atomically(destination) as temporary_directory:
        model.to(dtype).save_pretrained(temporary_directory)
        source.save_preprocessing(temporary_directory)
        write_exported_settings(run, temporary_directory)
    return saved


def _find_exact_dtype(model: torch.nn.Module) -> torch.dtype:
    """Return the narrowest dtype that holds every fp32 weight of `model` exactly."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(parameter, parameter.to(dtype).float()) for parameter in model.parameters()):
            return dtype
    return torch.float32
