"""The optimizer for DeepSpeed ZeRO stages 1 to 3, which shard optimizer state, gradients and parameters.

DeepSpeed runs in its fp32 mode, with autocast inside the policy, so the numerics are those of a single process.
"""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.torch_autocast import PARAM_COMM_DTYPE_ATTR_NAME, has_comm_dtype
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state, safe_set_local_optimizer_state
from torch import Tensor, nn

from grpo.config.schema import TrainConfig
from grpo.distributed import DistributedContext
from grpo.errors import DivergenceError
from grpo.learner.memory import should_reduce_once
from grpo.learner.optimizer import GROWTH_TRACKER_KEY, MOMENTS, NON_FINITE_GRADIENT_MESSAGE, Optimizer, create_adamw
from grpo.learner.packing import DUMMY_BATCH
from grpo.learner.policy import PolicyAndReference
from rollouts.model.deferred import assign_data, get_stored_value
from rollouts.model.weights import NamedTensors

INITIAL_LOSS_SCALE, LOSS_SCALE_GROWTH_INTERVAL = 2.0**16, 2000  # the defaults of torch's GradScaler
MAX_BUCKET_ELEMENTS = 5 * 10**7  # DeepSpeed's default takes 2 GB per bucket in fp32
OFFLOADED_STATES = {None: [], "optimizer": ["optimizer"], "all": ["optimizer", "param"]}  # by train.offload


def _build_deepspeed_config(config: TrainConfig, parameter_count: int, device: torch.device) -> dict[str, Any]:
    bucket_size = min(MAX_BUCKET_ELEMENTS, 2 * parameter_count)
    zero_config: dict[str, Any] = {
        "reduce_bucket_size": bucket_size,
        "allgather_bucket_size": bucket_size,
        "overlap_comm": config.zero_stage == 3,  # DeepSpeed's default: it prefetches and reduces on side streams
    }
    for state in OFFLOADED_STATES[config.offload]:
        zero_config[f"offload_{state}"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    return {
        "zero_optimization": zero_config | config.zero_options | {"stage": config.zero_stage},
        "train_micro_batch_size_per_gpu": 1,
        # The number of micro-batches varies, so an update ends at `step`, or with `coalesce_grad_reduction`.
        "managed_gradient_accumulation": should_reduce_once(config, parameter_count),
        "gradient_clipping": config.max_grad_norm or 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _shard_parameters(models: PolicyAndReference, deepspeed_config: dict[str, Any], rank: int) -> None:
    """Read, cast and shard one parameter at a time, so that neither host nor device ever holds a whole model."""
    hardware, first_parameter = models.policy.hardware, next(models.parameters())
    for parameter in models.parameters():
        data = torch.empty(parameter.shape, dtype=parameter.dtype, device=hardware.device)
        if rank == 0:  # DeepSpeed broadcasts this rank's value
            data.copy_(get_stored_value(parameter))
        assign_data(parameter, data)
        if parameter is first_parameter:
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=deepspeed_config)
        else:
            first_parameter.convert_to_zero_parameters([parameter])  # type: ignore[attr-defined]
    for buffer in models.buffers():
        buffer.data = buffer.data.to(hardware.device)
    # The passes gather these matrices in the compute dtype. Their shards and gradients stay fp32.
    for layer in models.policy.find_autocast_layers():
        setattr(layer.weight, PARAM_COMM_DTYPE_ATTR_NAME, hardware.dtype)


def _holds_rounded_value(parameter: Any) -> bool:
    """Return whether a pass left `parameter` gathered in the compute dtype, which `GatheredParameters` would reuse."""
    return has_comm_dtype(parameter) and parameter.ds_status != ZeroParamStatus.NOT_AVAILABLE


class ShardedOptimizer(Optimizer):
    """Runs the network and AdamW through a DeepSpeed engine."""

    def __init__(self, models: PolicyAndReference, config: TrainConfig, distributed: DistributedContext) -> None:
        logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", r"`torch\.distributed\..* is deprecated")  # raised by DeepSpeed at each step
        super().__init__(models, distributed)
        hardware = models.policy.hardware
        parameter_count = sum(parameter.numel() for parameter in self.parameters.values())
        deepspeed_config = _build_deepspeed_config(config, parameter_count, hardware.device)
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # compiles for a minute; only used in inference
        deepspeed.init_distributed(verbose=False)
        if config.zero_stage == 3:
            _shard_parameters(models, deepspeed_config, distributed.rank)
        self._reduces_once = should_reduce_once(config, parameter_count)
        self._accumulation: ExitStack | None = None  # open from an update's first backward pass to its step
        self.adamw = create_adamw(self.parameters.values(), config)
        self.forward, *_ = deepspeed.initialize(model=models, optimizer=self.adamw, config=deepspeed_config)
        models.eval()
        # This class manages the loss scale, because DeepSpeed's fp16 autocast clips the gradient before unscaling it.
        self._zero_optimizer, self._growth_tracker = self.forward.optimizer, 0
        self._scales_loss = hardware.dtype == torch.float16
        self._zero_optimizer.loss_scale = INITIAL_LOSS_SCALE if self._scales_loss else 1.0
        self._initialize_state()

    def _initialize_state(self) -> None:
        """Apply a no-op update. DeepSpeed allocates its state in the first update, and a save or restore needs it."""
        self.backward(self.forward(DUMMY_BATCH).compute_zero_loss())
        self.step(0.0)
        self._set_update_count(0)

    def gather_parameters(self, parameters: list[nn.Parameter]) -> AbstractContextManager:
        if any(map(_holds_rounded_value, parameters)):
            self._zero_optimizer.empty_partition_cache()
        return deepspeed.zero.GatheredParameters(parameters)

    def reset_gradients(self) -> None:
        """Do nothing, as DeepSpeed owns the gradients."""

    def backward(self, loss: Tensor) -> None:
        if self._reduces_once and self._accumulation is None:
            self._accumulation = ExitStack()
            self._accumulation.enter_context(self._defer_reduction())
        self.forward.backward(loss * self.distributed.world_size)  # turns DeepSpeed's mean over ranks into a sum

    @contextmanager
    def _defer_reduction(self) -> Iterator[None]:
        with ExitStack() as on_abandon, self.forward.coalesce_grad_reduction():
            try:
                yield
            except GeneratorExit:  # an error abandoned the update, so the other ranks would not join a reduction
                self.forward.zero_grad()
                on_abandon.enter_context(suppress(Exception))  # DeepSpeed's cleanup fails while Python exits
                raise

    def step(self, learning_rate: float) -> float:
        if self._accumulation:
            self._accumulation.close()
            self._accumulation = None
        self._set_learning_rate(learning_rate)
        self.forward.step()
        norm = self.forward.get_global_grad_norm()
        if self.forward.was_step_applied() and 0 <= norm < math.inf:
            self._growth_tracker += 1
            if self._scales_loss and self._growth_tracker % LOSS_SCALE_GROWTH_INTERVAL == 0:
                self._zero_optimizer.loss_scale *= 2
            return float(norm)
        if self.forward.was_step_applied() or self._zero_optimizer.loss_scale <= 1:
            raise DivergenceError(NON_FINITE_GRADIENT_MESSAGE)
        self._zero_optimizer.loss_scale /= 2
        self._growth_tracker = 0
        return math.inf

    def iterate_moments(self) -> NamedTensors:
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                yield f"{name}/{moment}", safe_get_full_optimizer_state(parameter, moment)

    def get_counters(self) -> dict[str, float]:
        return {
            "steps": self._get_update_count(),
            "loss_scale": self._zero_optimizer.loss_scale,
            GROWTH_TRACKER_KEY: self._growth_tracker,
        }

    def restore_state(self, moments: NamedTensors, counters: dict[str, float]) -> None:
        rank, world_size = self.distributed.rank, self.distributed.world_size
        for key, value in moments:
            name, _, moment = key.rpartition("/")
            parameter = self.parameters[name]
            if hasattr(parameter, "ds_id"):  # under ZeRO-3, the full setter fails unless world_size divides the size
                shard_size = -(-value.numel() // world_size)
                shard = value.flatten()[rank * shard_size :][:shard_size]  # only this part of the file is read
                padded = nn.functional.pad(shard, (0, shard_size - len(shard)))
                safe_set_local_optimizer_state(parameter, padded, moment)
            else:
                safe_set_full_optimizer_state(parameter, value.to(self.forward.device), moment)
        self._set_update_count(counters["steps"])
        if self._scales_loss:
            self._zero_optimizer.loss_scale = counters["loss_scale"]
            self._growth_tracker = int(counters[GROWTH_TRACKER_KEY])
