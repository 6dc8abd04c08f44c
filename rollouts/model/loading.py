"""Load transformers models and tokenizers, and reject those that would be trained incorrectly."""

import hashlib
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, resolve_revision

from rollouts.errors import ModelError
from rollouts.model.adapter_files import is_adapter
from rollouts.model.attention import ATTENTION_NAME
from rollouts.model.device import Hardware
from rollouts.model.digests import compute_configuration_digests, compute_fingerprint
from rollouts.model.end_of_turn import find_end_of_turn
from rollouts.model.hub import find_cached_snapshot, is_on_hub, resolve_model_path
from rollouts.model.lm_head import LogitsProcessor
from rollouts.model.vision import ENCODER_MODULES, VISION_ARCHITECTURES, ImageEmbeddings, VisionEncoder, is_in_encoder
from rollouts.types import Image

log = logging.getLogger(__name__)
# A test compares each of these with the model's own forward pass. Any other architecture may mix tokens outside its
# attention function (convolutions, state spaces, sinks), which packing would silently corrupt, so it runs unpacked.
FAST_ARCHITECTURES = frozenset(
    {"cohere", "gemma2", "gemma3_text", "gpt2", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3"}
)
NEEDS_FLOAT32 = "grpo_needs_float32"  # in the config of an fp32 export whose update 16 bits would round away


@dataclass(frozen=True)
class ModelSource:
    """Everything about a model that is known without loading its weights."""

    name: str
    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    vocab_size: int  # later rows of the head are padding: never sampled, and excluded from every softmax
    stop_ids: frozenset[int]  # `eos_ids`, and the token with which the chat template ends a reply
    eos_ids: frozenset[int]  # those that the model declares, where transformers and vLLM stop by default
    stop_texts: tuple[str, ...] = ()  # the end-of-turn strings of a chat template that has no such token
    commit: str | None = None  # of a Hub model
    vision: VisionEncoder | None = None

    @property
    def path(self) -> str:
        """The path for vLLM: the learner's cached snapshot once it is downloaded, so that no network is needed."""
        return find_cached_snapshot(self.name, revision=self.commit) or self.name

    @property
    def has_fast_path(self) -> bool:
        """Whether packing, the chunked head and cached decoding support this architecture."""
        return self.config.model_type in FAST_ARCHITECTURES | VISION_ARCHITECTURES

    def embed_images(
        self, prompt_ids: list[int], images: Sequence[Image], hardware: Hardware
    ) -> ImageEmbeddings | None:
        """Return the embeddings of a prompt's images, or None if it has none."""
        return self.vision.embed_images(prompt_ids, images, hardware) if images and self.vision else None

    def save_preprocessing(self, directory: Path) -> None:
        """Save the tokenizer, or a vision model's processor."""
        (self.vision.processor if self.vision else self.tokenizer).save_pretrained(directory)

    def build_logits_processor(self, temperature: float | None) -> LogitsProcessor:
        """Return the logit transform for sampling at `temperature`, or with None the model's own."""
        config = self.config.get_text_config()
        vocab_size = config.vocab_size if temperature is None else self.vocab_size
        if not self.has_fast_path:  # its own forward pass gives the logits
            return LogitsProcessor(vocab_size, temperature or 1.0)
        scale = config.logit_scale if config.model_type == "cohere" else 1.0
        scale /= config.logits_scaling if config.model_type == "granite" else 1.0
        softcap = getattr(config, "final_logit_softcapping", None)
        banned_token_id = self.vision.placeholder_id if self.vision and temperature is not None else None
        return LogitsProcessor(vocab_size, temperature or 1.0, scale, softcap, banned_token_id)

    def resolve_dtype(self, dtype: str) -> str:
        """Resolve "auto" to fp32 where 16 bits are too coarse: for GPT-2's logits near -100, or a merged update."""
        needs_float32 = self.config.model_type == "gpt2" or getattr(self.config, NEEDS_FLOAT32, False)
        return "float32" if dtype == "auto" and needs_float32 else dtype

    @property
    def context_length(self) -> int | None:
        """The maximum sequence length, if the configuration declares one."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def count_parameters(self) -> int:
        """Return the number of parameters, without loading the weights."""
        return build_meta_model(self.config).num_parameters()

    @property
    def has_unembedded_tokens(self) -> bool:
        """Whether the tokenizer has tokens that the embedding has no row for, as Gemma 3 1B has its image token."""
        return len(self.tokenizer) > self.vocab_size

    def check_token_ids(self, token_ids: Iterable[int], text: str) -> None:
        """Raise ModelError if `token_ids`, the encoding of `text`, includes a token without an embedding."""
        if (token_id := max(token_ids, default=0)) >= self.vocab_size:
            raise ModelError(
                f"The token {self.tokenizer.convert_ids_to_tokens(token_id)!r} has the id {token_id}, which is past "
                f"the {self.vocab_size} rows of the embedding of {self.name}. Remove it from {text[:200]!r}, or call "
                "resize_token_embeddings on the model and save it."
            )

    def find_directory(self) -> Path:
        """Return the model's own directory, or its snapshot in the Hub's cache."""
        with _convert_load_errors(self.name):
            return Path(cached_file(self.name, "config.json", revision=self.commit, local_files_only=True)).parent

    def compute_fingerprint(self) -> str:
        """Return a digest of the weight files, which must have been downloaded."""
        return compute_fingerprint(self.find_directory())

    def compute_digests(self) -> dict[str, str | None]:
        """Return digests of the model's other inputs, such as its chat template, by their names in error messages."""
        with _convert_load_errors(self.name):
            files = compute_configuration_digests(self.find_directory())
        template = json.dumps(self.tokenizer.chat_template, sort_keys=True)
        return {
            "commit": self.commit,
            "chat template": hashlib.sha256(template.encode()).hexdigest(),
            "EOS token ids": " ".join(map(str, sorted(self.eos_ids))),
        } | {name: digest for name, digest in files.items() if digest or not self.commit}  # a cache may lack a file

    def load_model(
        self, device: torch.device, dtype: torch.dtype, quantize: bool = False, layout_only: bool = True
    ) -> PreTrainedModel:
        """Load a new copy of the model, in eval mode.

        With `layout_only`, a fast-path model runs only through `compute_hidden_states`, which then never changes its
        attention function, so threads can share it.
        """
        _import_bitsandbytes()
        options: dict[str, Any] = {"dtype": dtype, "device_map": device}
        if layout_only and self.has_fast_path:
            options["attn_implementation"] = {"text_config": ATTENTION_NAME} if self.vision else ATTENTION_NAME
        if quantize:
            unquantized = ["lm_head", *(f"model.{name}" for name in ENCODER_MODULES)] if self.vision else None
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
                llm_int8_skip_modules=unquantized,
            )
        with _convert_load_errors(self.name):
            model, report = read_model(
                self.name, self.commit, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{self.name} lacks {len(missing)} weights of a language model, such as {missing[0]}.")
        if mismatched := sorted(report["mismatched_keys"]):
            name, stored_shape, expected_shape = mismatched[0]
            raise ModelError(
                f"{name} in {self.name} has the shape {list(stored_shape)}, but its config.json gives "
                f"{list(expected_shape)}."
            )
        return self._configure_model(model)

    def adopt_model(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        """Prepare a model that the user loaded, in place, as `load_model` prepares its own.

        No weight loses precision: if any has neither `dtype` nor fp32, it becomes fp32, and autocast applies `dtype`.
        """
        model.use_kernels = False  # or each change of mode would replace our fused layers by Hub kernels
        model.zero_grad()
        for parameter in model.parameters():
            if not hasattr(parameter, "quant_state") and parameter.is_floating_point() and parameter.dtype != dtype:
                parameter.data = parameter.data.float()
        for module in model.modules():
            if hasattr(module, "compute_dtype"):  # a 4-bit layer
                module.compute_dtype = dtype
            # model.to(dtype) also rounds the rotary frequencies, which an engine computes in fp32.
            if hasattr(module, "config") and any(_is_rounded_frequency(*item) for item in module._buffers.items()):
                for name, buffer in type(module)(module.config).named_buffers():
                    setattr(module, name, buffer)
        self._configure_model(model.to(device))

    def _configure_model(self, model: PreTrainedModel) -> PreTrainedModel:
        model.name_or_path = model.config.name_or_path = self.name  # a saved adapter names its base model by this
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # With it, the first no-grad forward pass repacks a 4-bit layer, and later gradients are wrong.
                module.support_avx512bf16_for_cpu = False
        if self.stop_ids != self.eos_ids:  # so that a saved or exported model stops where it was trained to
            model.generation_config.eos_token_id = sorted(self.stop_ids)
        for name, parameter in model.named_parameters():
            if self.vision and is_in_encoder(name):
                parameter.requires_grad_(False)
        return model.eval()


def _is_rounded_frequency(name: str, buffer: torch.Tensor | None) -> bool:
    return name.endswith("inv_freq") and buffer is not None and buffer.dtype != torch.float32


def _import_bitsandbytes() -> None:
    """Import bitsandbytes with `kernels` hidden. Otherwise it asks the Hub for a CPU kernel that we disable."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        sys.modules.pop("kernels")
        if kernels:
            sys.modules["kernels"] = kernels


def read_config(name: str | Path, revision: str | None = None) -> PretrainedConfig:
    """Read a model's config without its kernel selection, which transformers would download from the Hub and run."""
    path = resolve_model_path(name, revision=revision)
    config = AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=False)
    for part in [config, *(getattr(config, key, None) for key in config.sub_configs)]:
        if part is not None:
            part._attn_implementation = part._experts_implementation = None
    return config


def read_model(name: str | Path, revision: str | None = None, **options: Any) -> Any:
    """Call `from_pretrained` with `options`, without running code from the model's repository or Hub kernels."""
    config, path = read_config(name, revision), resolve_model_path(name, revision=revision)
    return _get_model_class(config).from_pretrained(
        path, config=config, revision=revision, trust_remote_code=False, use_kernels=False, **options
    )


def build_meta_model(config: PretrainedConfig) -> PreTrainedModel:
    """Build the model on the meta device, where parameters have shapes and no data."""
    with torch.device("meta"):
        return _get_model_class(config).from_config(config, trust_remote_code=False)


def _get_model_class(config: PretrainedConfig) -> Any:
    return AutoModelForImageTextToText if config.model_type in VISION_ARCHITECTURES else AutoModelForCausalLM


def open_model(name: str, image_size: int | None = None, revision: str | None = None) -> ModelSource:
    """Read and validate a model's config and tokenizer, without loading its weights.

    `revision` is a branch, tag or commit of a Hub model. It is resolved once, so every file comes from one commit.
    """
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise ModelError(f"There is no model directory at {name}. Set model.name to a directory or a Hub id.")
    if is_adapter(name):
        raise ModelError(f"{name} is a LoRA adapter. Set model.adapter to it, and model.name to its base model.")
    if revision and not is_on_hub(name):
        log.warning("model.revision=%s does not apply, as %s is a local directory.", revision, name)
    with _convert_load_errors(name):
        path = resolve_model_path(name, revision=revision)
        commit = _resolve_commit(path, revision) if is_on_hub(name) else None
        config = read_config(name, commit)
        vision = _load_vision(path, commit, config, image_size) if config.model_type in VISION_ARCHITECTURES else None
        tokenizer = (
            vision.processor.tokenizer
            if vision
            else AutoTokenizer.from_pretrained(path, revision=commit, trust_remote_code=False)
        )
    if getattr(config, "quantization_config", None):
        raise ModelError(f"{name} is stored quantised, which is not supported. Use its unquantised original.")
    if not tokenizer.encode("1", add_special_tokens=False):
        raise ModelError(f"{name} has no tokenizer files.")
    row_count = config.get_text_config().vocab_size
    _check_special_ids(name, config, tokenizer, row_count)
    vocab_size = min(max(tokenizer.get_vocab().values()) + 1, row_count)
    eos_ids = _read_eos_ids(path, commit, config, tokenizer)
    end_of_turn = find_end_of_turn(tokenizer, takes_parts=vision is not None)
    stop_ids = eos_ids | {token_id for token_id in end_of_turn.token_ids if token_id < vocab_size}
    return ModelSource(name, config, tokenizer, vocab_size, stop_ids, eos_ids, end_of_turn.texts, commit, vision)


def _resolve_commit(path: str, revision: str | None) -> str:
    """`resolve_revision` raises nothing, so fetching a file is what reports a gated model or an unknown revision."""
    return Path(cached_file(path, "config.json", revision=resolve_revision(path, revision))).parent.name


def _check_special_ids(name: str, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, row_count: int) -> None:
    token_ids = {
        "The tokenizer's first token": tokenizer.encode("1")[0],
        "The tokenizer's eos_token": tokenizer.eos_token_id,
        "pad_token_id in config.json": getattr(config.get_text_config(), "pad_token_id", None),
    }
    for setting, token_id in token_ids.items():
        if (token_id or 0) >= row_count:
            raise ModelError(
                f"{setting} has the id {token_id}, which is past the {row_count} rows of the embedding of {name}. "
                "Correct it, or call resize_token_embeddings on the model and save it."
            )


def _load_vision(name: str, commit: str | None, config: PretrainedConfig, image_size: int | None) -> VisionEncoder:
    def load_encoder(hardware: Hardware) -> PreTrainedModel:
        encoder = read_model(name, commit, dtype=hardware.dtype).base_model
        del encoder.text_model
        return encoder.to(hardware.device).eval()

    processor = AutoProcessor.from_pretrained(name, revision=commit, trust_remote_code=False)
    processor.tokenizer.chat_template = processor.chat_template
    return VisionEncoder(processor, image_size, load_encoder)


def _read_eos_ids(
    name: str, commit: str | None, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    """Return the EOS ids. The rest of the generation config is unused, as its penalties and top-p bias training."""
    try:
        declared = GenerationConfig.from_pretrained(name, revision=commit).eos_token_id
    except OSError:  # the file is optional
        declared = GenerationConfig.from_model_config(config).eos_token_id
    ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return frozenset(token for token in ids if token is not None and token < config.get_text_config().vocab_size)


@contextmanager
def _convert_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError, SafetensorError, UnpicklingError, ValueError) as error:
        message = f"Cannot load the model {name}: {error}"
        if isinstance(error.__cause__, GatedRepoError):
            message = (
                f"{name} is a gated model. Request access on its Hub page, and then run `hf auth login` or set "
                "HF_TOKEN to a token of that account."
            )
        raise ModelError(message) from error
