"""Translates a GRPOConfig and the datasets to recipe overrides that reproduce TRL's behaviour."""

import math
from collections.abc import Mapping
from typing import Any

from datasets import Dataset

from grpo.errors import InputError
from grpo.learner.logprobs import ImportanceCorrection
from grpo.trl.batching import BatchPlan
from rewards import GOLD_COLUMNS
from rollouts.model.loading import read_config

_LOSS_AGGREGATIONS = {"dapo": "token", "cispo": "token", "grpo": "sequence", "dr_grpo": "constant"}  # by loss_type
# Keys of model_init_kwargs that are honoured, followed by those that change only speed or memory use.
_MODEL_INIT_KEYS = ("revision", "dtype", "torch_dtype", "attn_implementation", "device_map", "use_cache", "use_kernels")
_REQUIRED_QUANTIZATION = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
# TRL builds its input from these columns alone. Built-in rewards also need the gold answer.
_COLUMNS_WITH_ROLES = ("prompt", "image", "images", "reward_model", *GOLD_COLUMNS)


def build_overrides(args: Any, plan: BatchPlan) -> dict[str, Any]:
    """Return the overrides for the algorithm, sampling, the optimizer and evaluation."""
    return {
        "algorithm": _build_algorithm_section(args, plan),
        "rollout": _build_rollout_section(args),
        "train": {
            "prompts": plan.prompts_per_batch,
            "lr": args.learning_rate,
            "schedule": "constant",  # TrainingLoop applies transformers' scheduler instead
            "weight_decay": args.weight_decay,
            "max_grad_norm": args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
            "seed": args.seed,
            "shuffle": args.shuffle_dataset,
            "timeout": args.ddp_timeout,
            "save_every": None,
            "keep_last": 1,
            "keep_best": 0,
            "max_reward_failures": 1e-12,  # the first exception in a reward function ends the run
            "reward_abort_timeout": None,
        },
        "data.chat_template_kwargs": args.chat_template_kwargs or None,
        "eval": {"samples": args.num_generations_eval or args.num_generations, "accuracy": False},
        "log.groups": plan.prompts_per_batch if args.log_completions else 1,
    }


def _build_algorithm_section(args: Any, plan: BatchPlan) -> dict[str, Any]:
    is_sequence_level = args.importance_sampling_level == "sequence"
    loss = "mean_ratio" if is_sequence_level else "token_ratio"
    if args.loss_type == "cispo":
        if is_sequence_level:
            raise InputError("GRPOConfig.importance_sampling_level='sequence' is not supported with loss_type='cispo'.")
        loss = "capped_weight"
    return {
        "name": "grpo",
        "advantage": "normalised" if args.scale_rewards == "group" else "centred",
        "loss": loss,
        "average": _LOSS_AGGREGATIONS[args.loss_type],
        "clip": args.epsilon,
        "clip_high": args.epsilon_high,
        "beta": args.beta,
        "mask_truncated": args.mask_truncated_completions,
        "passes": args.num_iterations,
        "minibatches": min(plan.minibatch_count, plan.prompts_per_batch),  # ShuffledBatchBuilder has no such limit
    }


def _build_rollout_section(args: Any) -> dict[str, Any]:
    if args.max_completion_length is None:
        raise InputError("GRPOConfig.max_completion_length=None is not supported. Set it to a number of tokens.")
    section = {
        "engine": "vllm" if args.use_vllm else "local",
        "group_size": args.num_generations,
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
    }
    if args.use_vllm and args.vllm_mode == "server":
        section["servers"] = [args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"]
    elif args.use_vllm:
        section["vllm"] = {"gpu_memory_utilization": args.vllm_gpu_memory_utilization}
        if args.vllm_max_model_length:
            section["vllm"]["max_model_len"] = args.vllm_max_model_length
        section["tensor_parallel"] = args.vllm_tensor_parallel_size
    return section


def build_importance_correction(args: Any) -> ImportanceCorrection | None:
    """Return the correction for vLLM's log-probabilities that `args` selects."""
    if not args.vllm_importance_sampling_correction:
        return None
    level, _, action = args.vllm_importance_sampling_mode.partition("_")
    min_ratio, max_ratio = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
    return ImportanceCorrection(
        level == "sequence", action == "mask", min_ratio or 0.0, math.inf if max_ratio is None else max_ratio
    )


def build_model_overrides(args: Any, model: Any, quantization_config: Any) -> dict[str, Any]:
    """Return the overrides for the device, the dtype, the revision and quantization."""
    options = dict(args.model_init_kwargs or {})
    quantization_config = options.pop("quantization_config", None) or quantization_config
    for key, value in options.items():
        if key not in _MODEL_INIT_KEYS and (key, value) != ("trust_remote_code", False):
            raise InputError(f"GRPOConfig.model_init_kwargs[{key!r}] is not supported.")
    overrides = {"model.device": "cpu" if args.use_cpu else "auto", "model.dtype": _select_dtype(args, model, options)}
    if isinstance(model, str) and options.get("revision"):
        overrides["model.revision"] = options["revision"]
    if quantization_config is not None:
        if not isinstance(model, str):
            raise InputError("quantization_config applies only when model is a Hub id or a directory.")
        for name, expected in _REQUIRED_QUANTIZATION.items():
            if (value := getattr(quantization_config, name, None)) != expected:
                raise InputError(f"quantization_config.{name}={value!r} is not supported. Set it to {expected!r}.")
        overrides["model.quantize"] = "nf4"
    return overrides


def _select_dtype(args: Any, model: Any, options: Mapping[str, Any]) -> str:
    """Return the compute dtype: that of mixed precision if it is on, and otherwise that of the weights."""
    if args.mixed_precision in ("bf16", "fp16"):
        return args.mixed_precision
    dtype = options.get("dtype", options.get("torch_dtype", "float32")) if isinstance(model, str) else model.dtype
    if dtype in ("auto", None):
        dtype = read_config(model, options.get("revision")).dtype or "float32"
    return str(dtype).removeprefix("torch.")


def build_data_overrides(train_dataset: Any, eval_dataset: Any) -> dict[str, Any]:
    """Return the in-memory sources, in which no column but `prompt` and the images contributes to the model's input."""
    overrides: dict[str, Any] = {"data.train": _build_source("train_dataset", "train", train_dataset)}
    if eval_dataset is not None:
        datasets = eval_dataset if isinstance(eval_dataset, Mapping) else {"eval": eval_dataset}
        overrides["data.eval"] = [_build_source("eval_dataset", label, dataset) for label, dataset in datasets.items()]
    return overrides


def _build_source(argument: str, label: str, dataset: Any) -> dict[str, Any]:
    if not isinstance(dataset, Dataset):
        raise InputError(f"{argument} must be a datasets.Dataset, but is a {type(dataset).__name__}.")
    columns = list(dataset[0]) if len(dataset) else []  # unlike column_names, this applies the dataset's transform
    if "prompt" not in columns:
        raise InputError(f"{argument} needs rows with a `prompt` column, but its columns are {columns}.")
    metadata_columns = [name for name in columns if name not in _COLUMNS_WITH_ROLES]
    return {"name": f"<{argument}>", "label": label, "rows": dataset, "metadata_columns": metadata_columns or None}
