"""A vLLM plug-in with PyTorch versions of the compiled CPU operators that the CUDA wheel omits.

The scheduler, model runner, sampler, LoRA manager, weight loading and HTTP server remain vLLM's own.
Each cache is [blocks, key-value heads, block size, head size].
"""

import os
from dataclasses import replace
from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention


def register_operators():
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return
    from vllm import _cpu_ops
    from vllm.model_executor.custom_op import CustomOp

    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = compute_paged_attention
    _cpu_ops.cpu_attn_get_scheduler_metadata = do_nothing
    _cpu_ops.cpu_topk_topp_exact = mask_top_k_top_p
    torch.ops._C.init_cpu_memory_env = do_nothing
    torch.ops._C.gelu_new = None  # GPT-2's activation looks this up, and then runs its reference
    CustomOp.dispatch_forward = select_native_forward
    restore_gpu_defaults()
    accelerate_interpreter()


def restore_gpu_defaults():
    """Undo the CPU platform's overrides, so that tests use the scheduler and the processes that a GPU would.

    A server then has one process less, and forks its engine instead of importing vLLM again.
    """
    from vllm.platforms.cpu import CpuPlatform

    update_config = CpuPlatform.check_and_update_config

    def update_config_as_on_gpu(config):
        scheduler, parallel = config.scheduler_config, config.parallel_config
        defaults = scheduler.async_scheduling, parallel.distributed_executor_backend
        update_config(config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = defaults
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(update_config_as_on_gpu)


def accelerate_interpreter():
    """Remove the work of Triton's interpreter that affects no result, and takes over half of its time."""
    from triton import language
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # its assertions are ignored anyway
    patch_language, patched_names = interpreter._patch_lang, set()

    def patch_language_once(function):
        """Triton patches its language modules in every call of a kernel or of a device function."""
        modules = (language, language.core)
        names = {each.__name__ for each in modules if any(value is each for value in function.__globals__.values())}
        if not names <= patched_names:
            patch_language(function)
            patched_names.update(names)
        return interpreter._LangPatchScope()  # with nothing to restore

    interpreter._patch_lang = patch_language_once


def do_nothing(*_, **__):
    pass


def select_native_forward(layer, *_, **__):
    """Norms, activations and rotary embeddings each have a PyTorch reference in vLLM."""
    return layer.forward_native


def mask_top_k_top_p(logits, k, p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """key and value are [tokens, heads, head size]. A slot of -1 marks padding."""
    (token_indices,) = torch.where(slot_mapping >= 0)
    slots, block_size = slot_mapping[token_indices], key_cache.shape[2]
    for states, cache in ((key, key_cache), (value, value_cache)):
        cache.transpose(1, 2).index_put_((slots // block_size, slots % block_size), states[token_indices])


def compute_paged_attention(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, sliding_window, **options
):
    """query and output are [tokens, query heads, head size]. Each request's queries are its last positions."""
    if options["softcap"] or options["alibi_slopes"] is not None or options["s_aux"] is not None:
        raise NotImplementedError("The CPU test backend has no soft cap, ALiBi or attention sinks.")
    block_size = key_cache.shape[2]
    for (start, stop), length, blocks in zip(
        pairwise(query_start_loc.tolist()), seq_lens.tolist(), block_table, strict=False
    ):
        positions = torch.arange(length)
        keys, values = (
            cache[blocks[positions // block_size], :, positions % block_size] for cache in (key_cache, value_cache)
        )
        mask = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
        if sliding_window > 0:
            mask = mask.triu(length - (stop - start) - sliding_window + 1)
        inputs = (states.transpose(0, 1).float() for states in (query[start:stop], keys, values))
        output[start:stop] = scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True).transpose(0, 1)
