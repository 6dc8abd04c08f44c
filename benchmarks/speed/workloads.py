"""The settings of a speed benchmark, and the data and the model that they imply."""

import json
import random
import re
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.models import MODEL_SHAPES, build_geometric_model
from rollouts.model.device import select_hardware

# On both sides vLLM keeps its CUDA graphs and skips torch.compile, which would take minutes to start.
VLLM_COMPILATION_CONFIG = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}


@dataclass(frozen=True)
class Workload:
    """The settings of one benchmark. Both sides use all but the last block."""

    method: str = "grpo"  # or sft, dpo, eval, or learner (GRPO updates on synthetic completions)
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # or a key of MODEL_SHAPES, for random weights
    dtype: str = "auto"
    steps: int = 2
    warmup_steps: int = 0  # untimed, before `steps`
    seed: int = 0
    prompts: int = 4
    shots: int = 0  # few-shot examples before the question
    prompt_tokens: int = 0  # if set, prompts are random tokens and not GSM8K
    group_size: int = 8
    max_tokens: int = 128
    mean_length: int | None = None  # of a random model's geometric lengths. With 0, any model samples max_tokens
    rank: int = 16  # LoRA rank; 0 trains all weights
    beta: float = 0.0
    lr: float = 1e-7  # low, so that lengths keep their distribution
    vllm: bool = False

    max_staleness: int = 0
    recipe_overrides: dict = field(default_factory=dict)  # dotted keys of our recipe
    peer_micro_batch: int = 2
    peer_attention: str = "sdpa"
    peer_continuous_batching: bool = False  # transformers' `generate_batch` in place of `generate`
    peer_overrides: dict = field(default_factory=dict)  # fields of TRL's config
    peer_lengths: list[list[int]] | None = None  # if set, TRL's completions in each step have these lengths

    @property
    def uses_rollouts(self):
        return self.method in ("grpo", "learner")

    @property
    def total_steps(self):
        return self.warmup_steps + self.steps

    @property
    def hardware(self):
        return select_hardware(dtype=self.dtype)


def compute_random_rewards(completion_ids, **_):
    """Return a reward that differs between any two completions, so that no group has zero variance."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def build_messages(role, text):
    return [{"role": role, "content": text}]


def build_rows(workload, gsm8k_path=None):
    """Return `workload.prompts` rows for each step."""
    row_count = workload.prompts * workload.total_steps
    if workload.prompt_tokens:
        rng = random.Random(0)
        prompts = (rng.choices(range(1, 1000), k=workload.prompt_tokens) for _ in range(row_count))
        return [{"prompt": " ".join(map(str, token_ids))} for token_ids in prompts]
    problems = [json.loads(line) for line in gsm8k_path.read_text(encoding="utf-8").split("\n") if line]
    shots = problems[len(problems) - workload.shots :]
    few_shot_prefix = "".join(f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n" for shot in shots)
    rows = []
    for problem in problems[:row_count]:
        prompt = f"{few_shot_prefix}Question: {problem['question']}\nAnswer:"
        if workload.mean_length != 0:  # otherwise the model has no chat template
            prompt = build_messages("user", prompt if shots else problem["question"])
        rows.append({"prompt": prompt} | _build_target_columns(workload.method, problem["answer"]))
    return rows


def _build_target_columns(method, solution):
    match method:
        case "sft":
            return {"completion": build_messages("assistant", solution)}
        case "dpo":
            corrupted = re.sub(r"\d+", lambda number: str(int(number[0]) + 1), solution)
            return {"chosen": build_messages("assistant", solution), "rejected": build_messages("assistant", corrupted)}
        case "eval":
            return {"answer": solution.rpartition("#### ")[2]}
    return {}


def prepare_model(workload, directory: Path):
    """Return `workload` with a loadable model. A random model, or a copy without EOS, is saved in `directory`."""
    if workload.model not in MODEL_SHAPES and workload.mean_length != 0:
        return workload
    directory = directory / f"{workload.model.replace('/', '-')}-{workload.mean_length}"
    if not directory.exists():
        is_random = workload.model in MODEL_SHAPES
        parts = (
            build_geometric_model(workload.model, workload.mean_length)
            if is_random
            else _load_without_eos(workload.model)
        )
        for part in parts:
            part.save_pretrained(directory)
        del parts
        torch.cuda.empty_cache()
    return replace(workload, model=str(directory))


def _load_without_eos(name):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    tokenizer.eos_token = tokenizer.pad_token = "<issue_closed>"  # a SmolLM2 special token that is never sampled
    tokenizer.chat_template = None  # TRL would also stop at the end-of-turn token
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model, tokenizer


def build_synthetic_completions(workload, prompt_ids):
    """Return a group of random completions with geometric lengths, which depend only on `prompt_ids`."""
    rng = random.Random(str(list(prompt_ids)))
    lengths = [1 + int(rng.expovariate(1 / workload.mean_length)) for _ in range(workload.group_size)]
    return [rng.choices(range(1, 1000), k=min(length, workload.max_tokens)) for length in lengths]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)
