"""Classifies every field of TRL's GRPOConfig as honoured, without effect on the result, or unsupported."""

import dataclasses
from collections.abc import Iterator
from enum import Enum
from typing import Any

from transformers.trainer_pt_utils import AcceleratorConfig

from grpo.errors import InputError

HONOURED_FIELDS = frozenset(
    """
    output_dir seed use_cpu bf16 fp16 tf32 model_init_kwargs disable_dropout router_aux_loss_coef ddp_timeout
    per_device_train_batch_size gradient_accumulation_steps steps_per_generation generation_batch_size num_iterations
    max_steps num_train_epochs shuffle_dataset
    learning_rate lr_scheduler_kwargs warmup_steps weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm
    num_generations num_generations_eval max_completion_length temperature chat_template_kwargs
    beta epsilon epsilon_high mask_truncated_completions reward_weights
    use_vllm vllm_server_base_url vllm_server_host vllm_server_port vllm_gpu_memory_utilization
    vllm_max_model_length
    vllm_tensor_parallel_size vllm_importance_sampling_correction vllm_importance_sampling_clip_min
    vllm_importance_sampling_clip_max vllm_importance_sampling_cap
    logging_strategy logging_steps logging_first_step log_completions report_to run_name project
    trackio_space_id trackio_bucket_id trackio_static_space_id
    eval_strategy eval_steps eval_delay eval_on_start metric_for_best_model greater_is_better load_best_model_at_end
    save_strategy save_steps save_total_limit save_only_model
    """.split()
)

# Fields that are honoured only with one of these values.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "loss_type": ("dapo", "grpo", "dr_grpo", "cispo"),
    "scale_rewards": ("group", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "optim": ("adamw_torch", "adamw_torch_fused"),
    "lr_scheduler_type": (
        *("linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"),
        *("inverse_sqrt", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay"),
    ),
    "vllm_mode": ("colocate", "server"),
    "vllm_importance_sampling_mode": ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
}

_NO_EFFECT_FIELDS_BY_REASON = {
    "It changes only speed or memory use": """
        gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs
        torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps use_liger_kernel
        liger_kernel_config use_cache cache_implementation pad_to_multiple_of ds3_gather_for_generation
        use_transformers_continuous_batching transformers_continuous_batching_config use_transformers_paged
        vllm_enable_sleep_mode vllm_model_impl vllm_server_timeout vllm_group_port
        dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
        ddp_static_graph ddp_backend local_rank per_device_eval_batch_size eval_accumulation_steps
        """,
    "It changes only what is displayed": """
        disable_tqdm log_level log_level_replica log_on_each_node logging_nan_inf_filter log_multimodal
        log_unique_prompts num_completions_to_print
        """,
    "TRL's GRPOTrainer does not use it either": """
        do_train do_eval do_predict resume_from_checkpoint data_seed train_sampling_strategy length_column_name
        label_names label_smoothing_factor average_tokens_across_devices prediction_loss_only eval_do_concat_batches
        eval_use_gather_object include_for_metrics batch_eval_metrics
        """,
    "It only applies together with an unsupported setting": """
        sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
        ref_model_mixup_alpha ref_model_sync_steps entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
        max_tool_calling_iterations fsdp_config hub_token hub_private_repo hub_model_id hub_strategy hub_always_push
        hub_revision
        """,
}
NO_EFFECT_FIELDS = frozenset(name for names in _NO_EFFECT_FIELDS_BY_REASON.values() for name in names.split())

_UNSUPPORTED_FIELDS_BY_HINT = {
    "Training samples from the full distribution at `temperature`, as any other sampling biases the gradient.": """
        top_p top_k min_p repetition_penalty generation_kwargs vllm_structured_outputs_regex
        """,
    "With grpo.Trainer, algorithm.loss and algorithm.advantage accept custom functions.": """
        delta top_entropy_quantile entropy_coef use_adaptive_entropy off_policy_mask_threshold use_bias_correction_kl
        multi_objective_aggregation
        """,
    "For ZeRO, start the script with `accelerate launch` and a DeepSpeed configuration.": """
        deepspeed fsdp parallelism_config accelerator_config
        """,
    "Nothing is uploaded. Upload the directory of save_model with huggingface_hub.": """
        push_to_hub log_completions_hub_repo
        """,
    "Code in a model's repository is never run.": "trust_remote_code",
    "": """
        sync_ref_model cast_lm_head_to_fp32 neftune_noise_alpha optim_args optim_target_modules bf16_full_eval
        fp16_full_eval full_determinism auto_find_batch_size remove_unused_columns dataloader_drop_last
        dataloader_in_order ignore_data_skip restore_callback_states_from_checkpoint save_on_each_node
        enable_jit_checkpoint include_num_input_tokens_seen skip_memory_metrics debug
        """,
}
UNSUPPORTED_FIELDS = {name: hint for hint, names in _UNSUPPORTED_FIELDS_BY_HINT.items() for name in names.split()}

# Values that mean the same as the declared default, mostly because GRPOConfig normalizes the default to them.
_EQUIVALENT_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "top_k": (None,),
    "min_p": (0.0,),
    "generation_kwargs": ({},),
    "debug": ([],),
    "fsdp": ("", [], False),
    "accelerator_config": (AcceleratorConfig(),),
}


def check_config_fields(config: Any) -> None:
    """Raise InputError naming every field of `config` whose value cannot be honoured.

    A field that is not classified, from a subclass or a newer TRL, is accepted only at its default.
    """
    if type(config).__name__ == "AsyncGRPOConfig":
        raise InputError(
            "GRPOTrainer takes a GRPOConfig, not an AsyncGRPOConfig. For asynchronous training, use grpo.Trainer with "
            f"rollout={{'max_staleness': {config.max_staleness}}}."
        )
    if errors := list(_iterate_field_errors(config)):
        raise InputError("\n".join(errors))


def _iterate_field_errors(config: Any) -> Iterator[str]:
    for field in dataclasses.fields(config):
        name = field.name
        if name in HONOURED_FIELDS or name in NO_EFFECT_FIELDS:
            continue
        value = getattr(config, name)
        if isinstance(value, Enum):
            value = value.value
        if name in SUPPORTED_VALUES:
            if value not in SUPPORTED_VALUES[name]:
                choices = ", ".join(SUPPORTED_VALUES[name])
                yield f"GRPOConfig.{name}={value!r} is not supported. The supported values are: {choices}."
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if value != default and value not in _EQUIVALENT_DEFAULTS.get(name, ()):
            hint = UNSUPPORTED_FIELDS.get(name, "grpo.trl does not know this field.")
            yield f"GRPOConfig.{name}={value!r} is not supported. Leave it at its default, {default!r}. {hint}".rstrip()
