"""Models with random weights and word-level tokenizers, so that a benchmark needs no download."""

import math
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

EOS_TOKEN = "<end>"  # id 0


class ModelShape(NamedTuple):
    """The sizes of a Llama model, by the names of LlamaConfig."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int

    @property
    def key_width(self):
        """The number of values in one token's keys, in one layer."""
        return self.hidden_size // self.num_attention_heads * self.num_key_value_heads

    @property
    def layer_weight_count(self):
        """The number of weights in the matrices of all layers."""
        output_width = 2 * self.hidden_size + 2 * self.key_width + 3 * self.intermediate_size
        return self.num_hidden_layers * self.hidden_size * output_width

    @property
    def head_weight_count(self):
        return self.hidden_size * self.vocab_size

    @property
    def attention_flops(self):
        """The forward FLOPs for one pair of a query token and a key token, in all layers."""
        return 4 * self.num_hidden_layers * self.hidden_size


# The shapes of SmolLM2 and Qwen2.5. `tiny` is for checking a benchmark itself.
MODEL_SHAPES = {
    "tiny": ModelShape(128, 64, 2, 2, 2, 2048),
    "135M": ModelShape(576, 1536, 30, 9, 3, 49152),
    "0.5B": ModelShape(896, 4864, 24, 14, 2, 151936),
    "1.5B": ModelShape(1536, 8960, 28, 12, 2, 151936),
    "7B": ModelShape(3584, 18944, 28, 28, 4, 152064),
}


def build_random_model(shape, dtype):
    """Return a seeded Llama model with an untied LM head, on the GPU if there is one."""
    special_ids = {"eos_token_id": 0, "pad_token_id": 0, "bos_token_id": None}
    config = LlamaConfig(**shape._asdict(), **special_ids, max_position_embeddings=32768, tie_word_embeddings=False)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def build_word_tokenizer(words):
    """Return a tokenizer that splits at whitespace. EOS has id 0, and `words` have the ids from 1."""
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate([EOS_TOKEN, *words])}, EOS_TOKEN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS_TOKEN, pad_token=EOS_TOKEN)


def build_geometric_model(shape_name, mean_length):
    """Return a random model and a tokenizer of integers. Each token is EOS with probability 1 / `mean_length`.

    With mean_length=0, no token is EOS.
    """
    shape = MODEL_SHAPES[shape_name]
    model = build_random_model(shape, torch.bfloat16)
    eos_logit = math.log(shape.vocab_size / (mean_length - 1)) if mean_length else -30.0
    with torch.no_grad():
        # Feature 0 dominates the final norm, which makes it a constant sqrt(hidden_size): a bias for the LM head.
        model.model.embed_tokens.weight[:, 0] = 4096
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[0, 0] = eos_logit / math.sqrt(shape.hidden_size)
    return model, build_word_tokenizer(map(str, range(1, shape.vocab_size)))
