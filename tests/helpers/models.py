"""Tiny random models with a real tokenizer, synthetic episodes, and unoptimized reference computations."""

import json
import random
import string

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grpo.config import load_recipe
from grpo.distributed import DistributedContext
from grpo.learner.packing import PackedSequence
from grpo.training.factory import build_learner, build_policy, encode_job
from grpo.training.preflight import prepare_job
from grpo.types import Episode, EpisodeGroup
from rollouts import Completion, Request, SamplingParams
from rollouts.local.engine import LocalEngine
from rollouts.model.device import select_hardware
from rollouts.model.loading import open_model

BOS, EOS = 0, 1
VOCABULARY = ["<s>", "</s>", "<unk>", *string.digits, *string.ascii_lowercase, *" \n+-*?W:<>/", "ab"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 1024}
GROUPED = SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2}
MIXED_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "qwen2": GROUPED | MIXED_WINDOWS | {"use_sliding_window": True},
    "qwen3": GROUPED | {"head_dim": 16},
    "mistral": GROUPED | {"sliding_window": 5},
    "gpt2": SHAPE | {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": GROUPED | MIXED_WINDOWS | {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GROUPED | MIXED_WINDOWS | {"head_dim": 8},
    "granite": GROUPED | {"logits_scaling": 2.0, "attention_multiplier": 0.3, "residual_multiplier": 0.5},
    "cohere": GROUPED | {"logit_scale": 0.5},
    "olmo2": GROUPED,
    "smollm3": GROUPED | {"no_rope_layers": [1, 0]},
    # These two use the fallback path: one has ALiBi, the other convolutions.
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}


def make_tokenizer(adds_bos=True, chat_template=TEMPLATE):
    """Create a tokenizer of single characters and "ab". As in most real models, the pad token is the EOS token."""
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCABULARY)}, [("a", "b")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **special)


def save_model(directory, architecture="llama", edit=None, **settings):
    """Save a tiny random model with its tokenizer, and return its path. `edit` may modify the weights."""
    torch.manual_seed(0)
    ids = {"vocab_size": len(VOCABULARY), "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    settings = ids | {"initializer_range": 0.2} | ARCHITECTURES.get(architecture, GROUPED) | settings
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return str(directory)


def make_fixed_logits_options(logits):
    """Return `save_model` options for a GPT-2 that outputs `logits`, a dict by token id, for every input."""

    def edit(model):
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.zero_()[0] = 1
        model.lm_head.weight.zero_()[:, 0] = -1e4
        for token, logit in logits.items():
            model.lm_head.weight[token, 0] = logit

    return {"architecture": "gpt2", "edit": edit, "tie_word_embeddings": False}


def load_transformers_model(path):
    """Load a model with transformers alone, with eager attention."""
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()


def make_recipe_settings(path):
    """Return the recipe of a two-step run of the model at `path`."""
    return {
        "model": {"name": path, "dtype": "float32", "device": "cpu"},
        "data": {"train": {"name": "arithmetic", "size": 20}},
        "rollout": {"group_size": 4, "max_tokens": 8},
        "train": {"steps": 2, "prompts": 3, "lr": 1e-2},
    }


def make_learner(path, distributed=None, before_start=lambda learner: None, **overrides):
    """Create and start a learner. The mismatch check is off, since synthetic sampler log-probabilities are 0."""
    defaults = {"train.max_logprob_gap": 1e9, "train.max_grad_norm": None}
    recipe = load_recipe(make_recipe_settings(path), (defaults | overrides).items())
    torch.manual_seed(0)
    policy = build_policy(
        recipe, open_model(path), select_hardware(recipe.model.device, recipe.model.dtype), recipe.model.adapter
    )
    learner = build_learner(recipe, policy, recipe.train.steps, distributed or DistributedContext())
    before_start(learner)
    learner.start()
    return learner


def encode_examples(path, rows, directory, **overrides):
    """Return the episode groups that an offline algorithm builds from `rows`."""
    overrides["data.train"] = write_jsonl(directory / "rows.jsonl", rows)
    return list(
        encode_job(prepare_job(load_recipe(make_recipe_settings(path), overrides.items())), open_model(path))[0]
    )


def make_engine(path, dtype="float32", max_rows=None, device="cpu"):
    """Create a local engine for the model at `path`."""
    return LocalEngine(open_model(path), select_hardware(device, dtype), max_rows)


def generate_completions(engine, prompts, group_size=1, max_tokens=8, temperature=1.0, stop=(), seed=0):
    """Return each prompt's completions, in prompt order."""
    requests = [Request(prompt, (seed, 1, index)) for index, prompt in enumerate(prompts)]
    groups = dict(engine.generate(requests, SamplingParams(group_size, max_tokens, temperature, stop)))
    return [groups[index] for index in range(len(prompts))]


def make_random_ids(generator, length):
    """Return `length` token ids that are not special tokens."""
    return [generator.randrange(3, len(VOCABULARY)) for _ in range(length)]


def make_episode(token_ids, advantage=1.0, finished=True, **fields):
    """Create an episode whose sampler log-probabilities are all 0."""
    return Episode.from_completion(
        Completion(token_ids, [0.0] * len(token_ids), finished), advantage=advantage, **fields
    )


def make_random_groups(seed, count=3, size=4, longest=14, common_start=0):
    """Return `count` groups of `size` episodes with random advantages. Those of the first group are all 0."""
    generator = random.Random(seed)
    prefix = make_random_ids(generator, common_start)
    return [
        EpisodeGroup(
            prefix + make_random_ids(generator, generator.randint(1, 12)),
            [
                make_episode(make_random_ids(generator, generator.randint(1, longest)), generator.gauss() * bool(index))
                for _ in range(size)
            ],
        )
        for index in range(count)
    ]


def make_rewarded_groups(seed, count=3):
    """Return random groups with rewards and without advantages."""
    groups = make_random_groups(seed, count)
    for episode in (episode for group in groups for episode in group.episodes):
        episode.reward, episode.advantage = episode.advantage, None
    return groups


def compute_policy_logprobs(policy, prompt_ids, token_ids):
    """Return the log-probability of each of `token_ids` after the prompt."""
    with torch.no_grad():
        return policy(PackedSequence([EpisodeGroup(prompt_ids, [make_episode(token_ids)])])).logprobs.tolist()


def perturb_parameters(module, seed=1, scale=0.05):
    """Add noise to the trainable parameters, so that an adapter has an effect and the KL is not 0."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter += scale * torch.randn(parameter.shape, generator=generator).to(parameter)


def flatten_gradient(module):
    """Concatenate the gradients of the trainable parameters, sorted by name."""
    return torch.cat(
        [
            p.grad.flatten().cpu()
            for _, p in sorted(getattr(module, "trained", module).named_parameters())
            if p.requires_grad
        ]
    )


def run_update(learner, groups, **options):
    """Return the metrics and each update's gradient. The weights after Adam would not reveal a wrong scale."""
    gradients, step = [], learner.optimizer.step

    def record_gradient_and_step(learning_rate):
        gradients.append(flatten_gradient(learner.policy))
        return step(learning_rate)

    learner.optimizer.step = record_gradient_and_step
    metrics = learner.update(groups, **options)
    learner.optimizer.step = step
    return metrics, gradients


def compute_padded_logprobs(model, groups, temperature=1.0):
    """Return the [episodes, length] log-probabilities of one padded batch, and the completion mask."""
    sequences = [(group.prompt_ids, episode.token_ids.tolist()) for group in groups for episode in group.episodes]
    width = max(len(prompt + completion) for prompt, completion in sequences)
    ids = torch.tensor([p + c + [EOS] * (width - len(p + c)) for p, c in sequences])
    attention_mask = torch.tensor([[index < len(p + c) for index in range(width)] for p, c in sequences])
    completion_mask = torch.tensor([[index >= len(p) for index in range(width)] for p, _ in sequences]) & attention_mask
    logits = model(input_ids=ids, attention_mask=attention_mask.long()).logits[:, :-1] / temperature
    return logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0], completion_mask[:, 1:]


def compute_relative_error(value, expected):
    """Return the norm of the error divided by the norm of `expected`."""
    return ((value - expected).norm() / expected.norm()).item()


def write_jsonl(path, rows):
    """Write `rows` as JSON Lines, and return the path as a string."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_sevens_dataset(directory):
    """Write train and eval files whose answer is always 7, which a tiny model learns in a few steps."""
    rows = [{"problem": f"what is {n}?", "answer": "7"} for n in range(40)]
    return {
        "train": write_jsonl(directory / "t.jsonl", rows[:20]),
        "eval": write_jsonl(directory / "e.jsonl", rows[20:]),
    }


def read_jsonl(path):
    """Return the rows of a JSON Lines file."""
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
