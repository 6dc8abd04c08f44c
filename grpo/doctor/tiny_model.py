"""The tiny random model of the checks, and the user's recipe adapted to it."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grpo.config import Recipe
from grpo.config.lora import AdapterConfig
from rollouts import ModelError
from rollouts.model.loading import FAST_ARCHITECTURES, ModelSource, open_model

VOCAB_SIZE, PADDED_VOCAB_SIZE = 250, 256  # real LM heads are padded too
MODEL_SIZES = {
    "hidden_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,  # allows tensor parallelism over up to 8 GPUs
    "num_key_value_heads": 8,
    "head_dim": 64,
    "intermediate_size": 256,
    "max_position_embeddings": 2**14,
}


def open_recipe_model(recipe: Recipe) -> ModelSource | None:
    """Open the recipe's model without reading its weights. Return None if it is neither local nor cached."""
    try:
        return open_model(recipe.model.name, recipe.model.image_size, recipe.model.revision)
    except ModelError:
        return None


def build_tiny_recipe(recipe: Recipe, recipe_source: ModelSource | None, directory: Path) -> Recipe:
    """Save a model in `directory`, of the recipe's architecture if that has a fast path, and return its recipe."""
    model_type = recipe_source.config.get_text_config().model_type if recipe_source else None
    is_same_type = model_type in FAST_ARCHITECTURES
    config = AutoConfig.for_model(
        model_type if is_same_type else "qwen2",
        **MODEL_SIZES,
        vocab_size=PADDED_VOCAB_SIZE,
        initializer_range=0.04,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=None,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    vocabulary = {"</s>": 0} | {str(token): token for token in range(1, VOCAB_SIZE)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, [])), eos_token="</s>")
    tokenizer.save_pretrained(directory)

    model = recipe.model.model_copy(update={"name": str(directory), "revision": None, "adapter": None})
    lora = None
    if recipe.lora:  # without its layer selections, which may not exist in the tiny model
        lora_keys = {"rank", "alpha", "use_rslora", "dropout"} | ({"targets"} if is_same_type else set())
        lora = AdapterConfig(**recipe.lora.model_dump(include=lora_keys))
    temperature = recipe.rollout.temperature or 1.0
    rollout = recipe.rollout.model_copy(update={"temperature": temperature, "tensor_parallel": 1})
    # The ZeRO check's episodes have synthetic sampler log-probabilities, so the mismatch check is disabled.
    train = recipe.train.model_copy(update={"max_logprob_gap": 1e9})
    algorithm = Recipe.model_fields["algorithm"].default
    return recipe.model_copy(
        update={"model": model, "lora": lora, "rollout": rollout, "train": train, "algorithm": algorithm}
    )


@torch.no_grad()
def perturb_weights(module: torch.nn.Module, seed: int) -> None:
    """Add noise to the trainable weights that is much larger than rounding error or a real update."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn(parameter.shape, generator=generator).to(parameter), alpha=0.03)
