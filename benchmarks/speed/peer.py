"""The baseline side of the speed benchmarks: TRL's trainers, and batched `generate` with Math-Verify."""

import gc
import itertools
import os
from functools import partial
from unittest.mock import patch

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList, TrainerCallback
from transformers.generation import ContinuousBatchingManager

from benchmarks.speed.workloads import VLLM_COMPILATION_CONFIG, build_synthetic_completions, compute_random_rewards
from rollouts.vllm.config import get_environment_defaults

SFT_PACKED_LENGTH = 512
# The cache holds all sequences of every CPU workload. Small pages let a group share most of its prompt.
CONTINUOUS_BATCHING_CONFIG = {"page_size": 32, "num_blocks": 1024, "max_batch_tokens": 256}


def build_trainer(workload, rows, directory, callback, reward=compute_random_rewards):
    """Build a TRL trainer with our allocator setting and our dtypes: only trainable weights are kept in fp32."""
    import trl

    hardware, micro_batch = workload.hardware, workload.peer_micro_batch
    hardware.retain_freed_memory()
    sequences_per_step = workload.prompts * (workload.group_size if workload.uses_rollouts else 1)
    if sequences_per_step % micro_batch:
        raise ValueError(f"peer_micro_batch={micro_batch} must divide the {sequences_per_step} sequences of a step.")
    dtype = hardware.dtype if workload.rank else torch.float32
    settings = {
        "output_dir": str(directory),
        "model_init_kwargs": {"dtype": dtype, "attn_implementation": workload.peer_attention},
        "bf16": hardware.dtype == torch.bfloat16,
        "fp16": hardware.dtype == torch.float16,
        "use_cpu": hardware.device.type == "cpu",
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": sequences_per_step // micro_batch,
        "max_steps": workload.total_steps,
        "learning_rate": workload.lr,
        "lr_scheduler_type": "constant",
        "seed": workload.seed,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    arguments = {"train_dataset": Dataset.from_list(rows), "callbacks": [callback]}
    if rank := workload.rank:
        arguments["peft_config"] = LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    if workload.method == "dpo":
        settings |= {"beta": workload.beta, "train_sampling_strategy": "sequential"}
        return trl.DPOTrainer(workload.model, args=trl.DPOConfig(**settings | workload.peer_overrides), **arguments)
    if workload.method == "sft":
        settings |= {"packing": True, "max_length": SFT_PACKED_LENGTH}
        trainer = trl.SFTTrainer(workload.model, args=trl.SFTConfig(**settings | workload.peer_overrides), **arguments)
        # Accumulate enough packed sequences to cover about as many rows as our step.
        micro_batches_per_step = len(trainer.train_dataset) / workload.total_steps / micro_batch
        trainer.args.gradient_accumulation_steps = max(1, round(micro_batches_per_step))
        return trainer
    settings |= {"num_generations": workload.group_size, "max_completion_length": workload.max_tokens}
    settings |= {"beta": workload.beta, "disable_dropout": True, "shuffle_dataset": False}
    if workload.peer_continuous_batching:
        settings["use_transformers_continuous_batching"] = True
        settings["transformers_continuous_batching_config"] = CONTINUOUS_BATCHING_CONFIG
    if workload.vllm:
        settings |= _configure_vllm(workload)
    return trl.GRPOTrainer(workload.model, reward, trl.GRPOConfig(**settings | workload.peer_overrides), **arguments)


def _configure_vllm(workload):
    """Give TRL's vLLM the environment and the compilation settings of ours, and return the fields of its config."""
    os.environ.update(get_environment_defaults(workload.hardware.device.type))
    from trl.generation import vllm_generation

    vllm_generation.LLM = partial(vllm_generation.LLM, compilation_config=VLLM_COMPILATION_CONFIG)
    return {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_importance_sampling_mode": "token_truncate",
        "vllm_max_model_length": workload.max_tokens + (workload.prompt_tokens or 384),
    }


def run_trainer(trainer):
    """Train with existing objects hidden from the garbage collector, which continuous batching runs in every step."""
    gc.freeze()
    try:
        trainer.train()
    finally:
        gc.unfreeze()


def force_lengths(trainer, lengths):
    """Return a context in which the completions of the next batch have these `lengths`. Decoding is unchanged."""
    if trainer.args.use_transformers_continuous_batching:
        add_request, remaining_lengths = ContinuousBatchingManager.add_request, iter(lengths)

        def add_request_with_length(manager, **arguments):
            return add_request(manager, **arguments | {"max_new_tokens": next(remaining_lengths), "eos_token_id": -1})

        return patch.object(ContinuousBatchingManager, "add_request", add_request_with_length)
    token_counts, length_tensor = itertools.count(1), torch.tensor(lengths, device=trainer.model.device)

    def force_eos(_input_ids, logits):
        logits[:, trainer.processing_class.eos_token_id] = torch.where(length_tensor <= next(token_counts), 1e4, -1e4)
        return logits

    generate = partial(trainer.model.generate, logits_processor=LogitsProcessorList([force_eos]))
    return patch.object(trainer.model, "generate", generate)


def run_training(workload, rows, directory, timer):
    """Train on `rows`, and time each step."""
    lengths, generation_seconds, thread_count = [], 0.0, torch.get_num_threads()

    class TimingCallback(TrainerCallback):
        def on_step_begin(self, *_, **__):
            torch.set_num_threads(thread_count)  # vLLM sets it to 1
            lengths.clear()
            timer.start_step()

        def on_step_end(self, *_, **__):
            timer.finish_step(list(lengths), timer.measure_elapsed_seconds() - generation_seconds)

    def score_and_count(completion_ids, **_):
        nonlocal generation_seconds
        generation_seconds = timer.measure_elapsed_seconds()  # rewards follow the weight sync and the generation
        lengths.extend(map(len, completion_ids))
        return compute_random_rewards(completion_ids)

    def train_and_count(model, inputs, *arguments):
        lengths.extend(inputs.get("attention_mask", inputs["input_ids"] >= 0).sum(1).tolist())
        return training_step(model, inputs, *arguments)

    def generate_synthetic(prompt_ids, *_):
        groups = (build_synthetic_completions(workload, ids) for ids in prompt_ids[:: workload.group_size])
        return list(itertools.chain.from_iterable(groups)), None, None

    def generate_forced_lengths(*arguments):
        with force_lengths(trainer, workload.peer_lengths[trainer.state.global_step]):
            return generate(*arguments)

    trainer = build_trainer(workload, rows, directory, TimingCallback(), score_and_count)
    if not workload.uses_rollouts:
        training_step, trainer.training_step = trainer.training_step, train_and_count
    elif workload.method == "learner":
        trainer._generate_single_turn = generate_synthetic
    elif workload.peer_lengths:
        generate, trainer._generate_single_turn = trainer._generate_single_turn, generate_forced_lengths
    run_trainer(trainer)


def train_with_monitor(workload, rows, directory, reward, monitor):
    """Train on `rows`, and call `monitor(step, model)` after each step."""

    class MonitorCallback(TrainerCallback):
        def on_step_end(self, _arguments, state, _control, model, **_):
            monitor(state.global_step, model)

    run_trainer(build_trainer(workload, rows, directory, MonitorCallback(), reward))


def run_evaluation(workload, rows, directory, timer):
    """Load the model, and generate and grade `workload.prompts` rows per step, in batches sorted by prompt length."""
    from math_verify import parse, verify

    hardware, prompts_per_batch = workload.hardware, workload.peer_micro_batch // workload.group_size
    hardware.retain_freed_memory()
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": workload.group_size} | workload.peer_overrides
    for step_rows in itertools.batched(rows, workload.prompts):
        timer.start_step()
        tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(
            workload.model,
            dtype=hardware.dtype,
            device_map=hardware.device,
            attn_implementation=workload.peer_attention,
        )
        lengths = []
        for batch in itertools.batched(sorted(step_rows, key=lambda row: len(str(row["prompt"]))), prompts_per_batch):
            inputs = tokenizer.apply_chat_template(
                [row["prompt"] for row in batch], add_generation_prompt=True, padding=True, return_tensors="pt"
            ).to(hardware.device)
            sequences = model.generate(**inputs, **sampling, max_new_tokens=workload.max_tokens)
            completions = sequences[:, inputs.input_ids.shape[1] :]
            lengths += ((completions != tokenizer.eos_token_id).sum(1) + 1).clamp(max=workload.max_tokens).tolist()
            for row, group in zip(batch, completions.split(workload.group_size), strict=True):
                gold = parse(row["answer"])
                for text in tokenizer.batch_decode(group, skip_special_tokens=True):
                    verify(gold, parse(text))
        timer.finish_step(lengths)
