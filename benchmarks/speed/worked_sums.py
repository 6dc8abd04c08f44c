"""A task with uneven completion lengths that a model of 0.7M weights learns: the last digit of a sum, term by term.

    prompt:      x1=4 x2=9 x3=5
    completion:  + x3 5 = 5 + x2 9 = 4 + x1 4 = 8 answer 8

The starting model is trained by SFT on solutions that usually get some additions wrong. GRPO has to correct those
from the final answer alone.
"""

import itertools
import random
import statistics
import tempfile
import zlib

import torch

import grpo
from benchmarks.speed.models import ModelShape, build_random_model, build_word_tokenizer
from rollouts import Request, SamplingParams
from rollouts.local.engine import LocalEngine
from rollouts.model.device import select_hardware
from rollouts.model.loading import open_model

MIN_TERMS, MEAN_EXTRA_TERMS, MAX_TERMS = 2, 5, 28  # the number of extra terms is geometric
TOKENS_PER_TERM = 5
MAX_TOKENS = MAX_TERMS * TOKENS_PER_TERM + 3
# The SFT solutions are off by one on these (total, term) pairs, with probability ERROR_RATE.
MISLEARNED_PAIRS = frozenset(random.Random(0).sample(list(itertools.product(range(10), repeat=2)), 25))
ERROR_RATE = 0.7
EVALUATION_PROBLEM_COUNT = 300
SFT_SETTINGS = {"steps": 600, "prompts": 24, "lr": 2e-3, "schedule": "linear", "warmup_steps": 20, "save_every": None}


def generate_problems(split, count, seed=0):
    """Return `count` rows of `train`, `validation` or `test`. A hash of the prompt keeps the splits disjoint."""
    rng, rows = random.Random(f"{split} {seed}"), []
    while len(rows) < count:
        term_count = MIN_TERMS + int(rng.expovariate(1 / (MEAN_EXTRA_TERMS + 0.5)))
        terms = rng.choices(range(10), k=term_count)
        prompt = " ".join(f"x{index}={term}" for index, term in enumerate(terms, 1))
        prompt_split = {0: "validation", 1: "test"}.get(zlib.crc32(prompt.encode()) % 5, "train")
        if term_count <= MAX_TERMS and prompt_split == split:
            rows.append({"prompt": prompt, "last_digit": sum(terms) % 10})
    return rows


def write_solution(prompt, rng):
    """Return an SFT completion for `prompt`, with errors on MISLEARNED_PAIRS."""
    total, text = 0, ""
    for name, digit in (item.split("=") for item in reversed(prompt.split())):
        has_error = (total, int(digit)) in MISLEARNED_PAIRS and rng.random() < ERROR_RATE
        total = (total + int(digit) + has_error) % 10
        text += f" + {name} {digit} = {total}"
    return f"{text} answer {total}"


def score_answers(completions, last_digit, **_):
    """Return 1 for each completion that ends with the correct answer, else 0."""
    return [
        float(text.split()[-2:] == ["answer", str(digit)]) for text, digit in zip(completions, last_digit, strict=True)
    ]


def build_untrained_model():
    """Return a random model and its tokenizer."""
    names = [f"x{index}" for index in range(1, MAX_TERMS + 1)]
    pairs = list(itertools.product(names, "0123456789"))
    tokenizer = build_word_tokenizer([*"0123456789+=", "answer", *names, *map("=".join, pairs)])
    model = build_random_model(ModelShape(128, 384, 3, 4, 4, len(tokenizer)), torch.float32)
    embeddings = model.get_input_embeddings().weight.data
    for pair in pairs:  # the token `x3=5` starts as the sum of `x3` and `5`, so that SFT needs fewer steps
        embeddings[tokenizer.vocab["=".join(pair)]] = embeddings[tokenizer.convert_tokens_to_ids(list(pair))].sum(0)
    return model, tokenizer


def train_starting_model(output_directory):
    """Train a random model by SFT, and save it with its tokenizer."""
    rng = random.Random(0)
    problems = generate_problems("train", SFT_SETTINGS["steps"] * SFT_SETTINGS["prompts"], seed="sft")
    rows = [{"prompt": row["prompt"], "completion": write_solution(row["prompt"], rng)} for row in problems]
    with tempfile.TemporaryDirectory() as directory:
        for part in build_untrained_model():
            part.save_pretrained(directory)
        settings = {"algorithm": {"name": "sft"}, "lora": None, "train": SFT_SETTINGS, "output_dir": f"{directory}/run"}
        with grpo.Trainer(model={"name": directory, "dtype": "float32"}, train_dataset=rows, **settings) as trainer:
            trainer.train()
            trainer.save_model(output_directory)


class Grader:
    """Measures greedy accuracy with the local engine, on its own copy of the model in `model_directory`."""

    def __init__(self, model_directory, split):
        source, hardware = open_model(str(model_directory)), select_hardware(dtype="float32")
        self.model = source.load_model(hardware.device, hardware.dtype).requires_grad_(False)
        self._engine = LocalEngine(source, hardware, EVALUATION_PROBLEM_COUNT, shared=self.model)
        self._tokenizer, self._rows = source.tokenizer, generate_problems(split, EVALUATION_PROBLEM_COUNT)

    def measure_accuracy(self):
        """Return the accuracy of the current weights of `model`."""
        requests = [Request(self._tokenizer.encode(row["prompt"]), (0,)) for row in self._rows]
        results = dict(self._engine.generate(requests, SamplingParams(1, MAX_TOKENS, temperature=0)))
        self._engine.release_memory()
        token_ids = [results[index][0].token_ids for index in range(len(requests))]
        completions = self._tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        return statistics.mean(score_answers(completions, [row["last_digit"] for row in self._rows]))
