"""Serializes the learner to a checkpoint: model/, which transformers or peft loads, optimizer/ and any critic/."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from grpo.learner.learner import Learner
from grpo.learner.optimizer import MOMENTS, Optimizer
from grpo.learner.tensor_files import TensorFile, write_tensor_files
from grpo.run.atomic_io import add_path_to_errors
from rollouts.model.deferred import defer_value
from rollouts.model.loading import read_model
from rollouts.model.weights import NamedTensors, read_tensors

CRITIC_WEIGHTS_DIRECTORY = "critic/weights"


def get_optimizers(learner: Learner) -> dict[str, Optimizer]:
    """Return the learner's optimizers by their subdirectory in a checkpoint."""
    optimizers = {"optimizer": learner.optimizer}
    if learner.critic and not learner.critic.is_shared:
        optimizers["critic/optimizer"] = learner.critic.optimizer
    return optimizers


@dataclass(frozen=True)
class LearnerState:
    """Implements `Checkpointable` of run/checkpoint.py for a learner."""

    learner: Learner

    def start(self) -> None:
        """Shard the models and create the optimizers."""
        self.learner.start()

    def save(self, directory: Path) -> dict[Path, int]:
        """Save the weights and optimizer moments, on every rank. Return the checksums computed while writing."""
        checksums = self.save_model(directory / "model")
        streams = {name: optimizer.iterate_moments() for name, optimizer in get_optimizers(self.learner).items()}
        if critic := self.learner.critic:
            streams[CRITIC_WEIGHTS_DIRECTORY] = _gather_parameters(
                critic.optimizer, critic.get_own_parameters().items()
            )
        for subdirectory, tensors in streams.items():
            files = write_tensor_files(tensors, directory / subdirectory, self.learner.optimizer.distributed)
            checksums |= {file.path: file.checksum for file in files}
        return checksums

    def save_model(self, directory: Path) -> dict[Path, int]:
        """Like `save`, for only the adapter or the full model, with its tokenizer."""
        policy = self.learner.policy
        checksums = self._save_adapter(directory) if policy.has_adapter else self._save_full_model(directory)
        self._write_on_main_rank(policy.source.save_preprocessing, directory)
        return checksums

    def get_optimizer_counters(self) -> dict[str, Any]:
        """Return each optimizer's counters, for state.json."""
        return {name: optimizer.get_counters() for name, optimizer in get_optimizers(self.learner).items()}

    @torch.no_grad()
    def restore_weights(self, directory: Path) -> None:
        """Load a checkpoint's weights, before `start`. The reference model keeps the run's initial weights."""
        self.load_model(directory / "model")
        parameters = self.learner.critic.get_own_parameters() if self.learner.critic else {}
        for name, value in _read_expected_tensors(directory, CRITIC_WEIGHTS_DIRECTORY, set(parameters)):
            self._overwrite_tensor(parameters[name], value)

    @torch.no_grad()
    def load_model(self, directory: Path) -> None:
        """Overwrite the policy's weights with those that `save_model` wrote. ZeRO-3 must not have sharded them yet."""
        policy = self.learner.policy
        if policy.has_adapter:
            set_peft_model_state_dict(policy.trained, load_file(directory / "adapter_model.safetensors"))
        else:
            stored = read_model(directory, dtype=torch.float32).state_dict()  # views of the memory-mapped files
            for name, tensor in policy.model.state_dict(keep_vars=True).items():
                self._overwrite_tensor(tensor, stored[name])

    def restore_optimizers(self, directory: Path, counters: dict[str, Any]) -> None:
        """Load a checkpoint's optimizer state, after `start`."""
        for subdirectory, optimizer in get_optimizers(self.learner).items():
            keys = {f"{name}/{moment}" for name in optimizer.parameters for moment in MOMENTS}
            optimizer.restore_state(_read_expected_tensors(directory, subdirectory, keys), counters[subdirectory])

    def _overwrite_tensor(self, tensor: Tensor, value: Tensor) -> None:
        if tensor.shape != value.shape:
            raise RuntimeError(f"a tensor has the shape {list(value.shape)}, but the model's has {list(tensor.shape)}")
        if self.learner.policy.is_sharded and isinstance(tensor, nn.Parameter):  # the reference model may alias it
            defer_value(tensor, value, tensor.dtype)
        else:
            tensor.copy_(value)

    def _write_on_main_rank(self, write_files: Callable[[Path], Any], directory: Path) -> None:
        """Call `write_files` on the main rank. A failed write raises OSError on every rank."""
        write_or_raise = add_path_to_errors(directory)(write_files)
        self.learner.optimizer.distributed.run_on_main_rank(partial(write_or_raise, directory))

    def _save_adapter(self, directory: Path) -> dict[Path, int]:
        policy, optimizer = self.learner.policy, self.learner.optimizer
        parameters = policy.get_trainable_parameters()
        gathered = _gather_parameters(optimizer, parameters.items())
        is_writer = optimizer.distributed.is_main_rank
        weights = {parameters[name]: value.to("cpu", copy=True) for name, value in gathered if is_writer}

        def write_adapter(directory: Path) -> None:
            named_parameters = policy.trained.named_parameters(remove_duplicate=False)
            state_dict = {name: weights[parameter] for name, parameter in named_parameters if parameter in weights}
            config = policy.trained.peft_config["default"]  # a loaded adapter's config still names its previous base
            config.base_model_name_or_path, config.revision = policy.source.name, policy.source.commit
            policy.trained.save_pretrained(directory, state_dict=state_dict, save_embedding_layers=False)

        self._write_on_main_rank(write_adapter, directory)
        return {}

    def _save_full_model(self, directory: Path) -> dict[Path, int]:
        """Write the files of `save_pretrained`, which itself would need all weights in one rank's memory."""
        model, optimizer = self.learner.policy.model, self.learner.optimizer
        distributed = optimizer.distributed
        self._write_on_main_rank(partial(model.save_pretrained, state_dict={}), directory)  # only the configs
        buffers = (item for item in model.state_dict(keep_vars=True).items() if not isinstance(item[1], nn.Parameter))
        tensors = chain(_gather_parameters(optimizer, model.named_parameters()), buffers)  # a tied weight comes once
        files = write_tensor_files(tensors, directory, distributed, partial(revert_weight_conversion, model))
        return distributed.run_on_main_rank(partial(_index_model_files, files))


def _gather_parameters(optimizer: Optimizer, parameters: Iterable[tuple[str, nn.Parameter]]) -> NamedTensors:
    for name, parameter in parameters:
        with optimizer.gather_parameters([parameter]):
            value = parameter.detach()
        yield name, value


def _index_model_files(files: list[TensorFile]) -> dict[Path, int]:
    """Give the files the names and the index that transformers expects, and return their checksums."""
    directory, checksums, weight_map = files[0].path.parent, {}, dict[str, str]()
    for number, file in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else SAFE_WEIGHTS_NAME
        checksums[file.path.rename(directory / name)] = file.checksum
        weight_map |= dict.fromkeys(file.tensor_bytes, name)
    if len(files) > 1:
        metadata = {"total_size": sum(sum(file.tensor_bytes.values()) for file in files)}
        index = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2, sort_keys=True)
        (directory / SAFE_WEIGHTS_INDEX_NAME).write_text(index + "\n", encoding="utf-8")
    return checksums


def _read_expected_tensors(directory: Path, subdirectory: str, expected_keys: set[str]) -> NamedTensors:
    missing_keys = set(expected_keys)
    for key, value in read_tensors(directory / subdirectory):
        missing_keys.discard(key)
        yield key, value
    if missing_keys:
        raise FileNotFoundError(f"{subdirectory}/ has no tensor {min(missing_keys)}")
