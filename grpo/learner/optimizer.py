"""The AdamW optimizer with gradient all-reduce, clipping and fp16 loss scaling, and the learning rate schedule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from grpo.config.schema import TrainConfig
from grpo.distributed import DistributedContext
from grpo.errors import DivergenceError
from grpo.learner.policy import PolicyAndReference
from rollouts.model.weights import NamedTensors

MOMENTS = ("exp_avg", "exp_avg_sq")
GROWTH_TRACKER_KEY = "calm"  # in state.json: the number of updates since the last fp16 overflow
STABILITY_HINT = "Lower train.lr, or set model.dtype=float32."
NON_FINITE_GRADIENT_MESSAGE = (
    f"The gradient is not finite, and was not applied. {STABILITY_HINT} Check any custom algorithm.loss."
)


def compute_lr_multiplier(config: TrainConfig, run_length: int, updates_per_step: int, update_index: int) -> float:
    """Return the multiplier of train.lr for an update, counted from 0. As in transformers, the warm-up starts at 0."""
    warmup_updates = config.warmup_steps * updates_per_step
    if update_index < warmup_updates:
        return update_index / warmup_updates
    progress = (update_index - warmup_updates) / max(1, run_length * updates_per_step - warmup_updates)
    return {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.schedule]


def create_adamw(parameters: Iterable[nn.Parameter], config: TrainConfig) -> torch.optim.AdamW:
    """Create a fused AdamW that applies weight decay to matrices only, not to biases and norms."""
    parameters_by_decay: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1  # ds_shape is the shape before ZeRO-3
        parameters_by_decay.setdefault(config.weight_decay if is_matrix else 0.0, []).append(parameter)
    groups = [{"params": group, "weight_decay": decay} for decay, group in parameters_by_decay.items()]
    return torch.optim.AdamW(groups, fused=True)


class Optimizer(ABC):
    """Runs one network's forward and backward passes and its AdamW updates, with or without sharding."""

    forward: Any  # called like PolicyAndReference
    adamw: torch.optim.AdamW

    def __init__(self, models: PolicyAndReference, distributed: DistributedContext) -> None:
        self.distributed = distributed
        self.parameters = models.policy.get_trainable_parameters()

    @abstractmethod
    def gather_parameters(self, parameters: list[nn.Parameter]) -> AbstractContextManager:
        """Return a context in which `parameters` are unsharded."""

    @abstractmethod
    def reset_gradients(self) -> None:
        """Discard whatever user code has done to the gradients since the last update."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add the gradient of `loss` to the accumulated gradient."""

    @abstractmethod
    def step(self, learning_rate: float) -> float:
        """Apply the sum of the accumulated gradients of all ranks, and return its norm before clipping."""

    @abstractmethod
    def iterate_moments(self) -> NamedTensors:
        """Yield AdamW's unsharded moments by name, so that a checkpoint does not depend on the sharding."""

    @abstractmethod
    def get_counters(self) -> dict[str, float]:
        """Return the update count and the state of the loss scaler."""

    @abstractmethod
    def restore_state(self, moments: NamedTensors, counters: dict[str, float]) -> None:
        """Restore what `iterate_moments` and `get_counters` returned."""

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate

    def _get_update_count(self) -> float:
        return next(iter(self.adamw.state.values()))["step"].item()

    def _set_update_count(self, count: float) -> None:
        for state in self.adamw.state.values():
            state["step"].fill_(count)


class ReplicatedOptimizer(Optimizer):
    """Data parallelism with a complete copy of the model and the optimizer state on every rank."""

    def __init__(self, models: PolicyAndReference, config: TrainConfig, distributed: DistributedContext) -> None:
        super().__init__(models, distributed)
        self.forward = models
        hardware = models.policy.hardware
        # One flat buffer needs one all-reduce. It also gives every parameter a gradient: AdamW skips a parameter
        # without one, whereas a zero gradient still applies momentum and weight decay.
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        self._gradient = torch.zeros(sum(sizes), device=hardware.device)
        self._gradient_views = self._gradient.split(sizes)
        self.reset_gradients()
        self.adamw = create_adamw(self.parameters.values(), config)
        for parameter in self.parameters.values():  # allocated now, so that out-of-memory occurs before the first step
            state = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
            self.adamw.state[parameter] = state | {"step": torch.zeros((), device=parameter.device)}
        self._max_grad_norm = config.max_grad_norm or math.inf
        self._scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)
        self._scaler.scale(self._gradient[:1])  # initializes the scaler, in case an update has no backward pass

    def gather_parameters(self, parameters: list[nn.Parameter]) -> AbstractContextManager:
        return nullcontext()

    def reset_gradients(self) -> None:
        self._gradient.zero_()
        for parameter, view in zip(self.parameters.values(), self._gradient_views, strict=True):
            parameter.grad = view.view_as(parameter)  # `zero_grad` sets it to None

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self, learning_rate: float) -> float:
        if self.distributed.world_size > 1:
            dist.all_reduce(self._gradient)
        self._scaler.unscale_(self.adamw)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._max_grad_norm).item()
        if not math.isfinite(norm) and self._scaler.get_scale() <= 1:  # at a higher scale, the scaler skips the update
            raise DivergenceError(NON_FINITE_GRADIENT_MESSAGE)
        self._set_learning_rate(learning_rate)
        self._scaler.step(self.adamw)
        self._scaler.update()
        self._gradient.zero_()
        return norm

    def iterate_moments(self) -> NamedTensors:
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                yield f"{name}/{moment}", self.adamw.state[parameter][moment]

    def get_counters(self) -> dict[str, float]:
        return {
            "steps": self._get_update_count(),
            "loss_scale": self._scaler.get_scale(),
            GROWTH_TRACKER_KEY: self._scaler._get_growth_tracker(),
        }

    def restore_state(self, moments: NamedTensors, counters: dict[str, float]) -> None:
        for key, value in moments:
            name, _, moment = key.rpartition("/")
            self.adamw.state[self.parameters[name]][moment].copy_(value)
        self._set_update_count(counters["steps"])
        if self._scaler.is_enabled():
            scaler_state = {"scale": counters["loss_scale"], "_growth_tracker": int(counters[GROWTH_TRACKER_KEY])}
            self._scaler.load_state_dict(self._scaler.state_dict() | scaler_state)
