"""Image inputs: expand placeholders to image tokens, and compute and cache their embeddings.

The vision encoder is frozen, so each process has one. The engine, the learner, the reference model and the critic
all read an image's embeddings from its cache.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import PIL.Image
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollouts.images import decode_image
from rollouts.model.device import Hardware, copy_to_device
from rollouts.types import Image

# In these, the language model takes an image as embeddings at 1-D positions, with causal attention.
VISION_ARCHITECTURES = frozenset({"idefics3"})
ENCODER_MODULES = ("vision_model", "connector")  # the modules that compute the embeddings
CACHE_BYTES = 2**31


class ImageEmbeddings(NamedTuple):
    """The embeddings that replace a prompt's image tokens."""

    positions: list[int]
    values: Tensor  # [positions, hidden]


def is_in_encoder(name: str) -> bool:
    """Return whether the module or parameter `name` belongs to the vision encoder."""
    return not set(ENCODER_MODULES).isdisjoint(name.split("."))


class VisionEncoder:
    """A model's image processor, its lazily loaded encoder, and an LRU cache of embeddings."""

    def __init__(self, processor: Any, image_size: int | None, load_encoder: Callable[[Hardware], Any]) -> None:
        """An image's longer side is resized to `image_size` pixels, or with None to the processor's default."""
        self.processor, self.placeholder_id = processor, processor.image_token_id
        self.options = {"size": {"longest_edge": image_size}} if image_size else {}
        self._get_encoder: Callable[[Hardware], PreTrainedModel] = cache(load_encoder)
        self._get_image_token_ids = lru_cache(2**16)(self._compute_image_token_ids)
        # Every image is resized, and a square one has the most tiles.
        self.max_image_tokens = len(self._get_image_token_ids((64, 64)))
        self._cache: OrderedDict[tuple[bytes, Hardware], Tensor] = OrderedDict()
        self._cached_bytes = 0

    def expand_placeholders(self, token_ids: list[int], files: Sequence[bytes]) -> tuple[list[int], tuple[Image, ...]]:
        """Replace one placeholder for each of `files` by its image tokens, and return the ids and the images."""
        result: list[int] = []
        images: list[Image] = []
        for token in token_ids:
            if token != self.placeholder_id or len(images) == len(files):
                result.append(token)
                continue
            file, start = files[len(images)], len(result)
            result += self._get_image_token_ids(decode_image(file).size)
            images.append(Image(file, range(start, len(result))))
        return result, tuple(images)

    def embed_images(self, prompt_ids: list[int], images: Sequence[Image], hardware: Hardware) -> ImageEmbeddings:
        """Return the embeddings of `images` on the device, with the positions of their placeholder tokens."""
        positions = [
            index for image in images for index in image.token_range if prompt_ids[index] == self.placeholder_id
        ]
        values = torch.cat([self._get_features(image.file, hardware) for image in images])
        return ImageEmbeddings(positions, copy_to_device(values, hardware.device))

    def _process_image(self, image: PIL.Image.Image) -> Any:
        text = [self.processor.image_token]
        return self.processor(
            text=text, images=[[image]], add_special_tokens=False, return_tensors="pt", **self.options
        )

    def _compute_image_token_ids(self, size: tuple[int, int]) -> list[int]:
        return self._process_image(PIL.Image.new("RGB", size))["input_ids"][0].tolist()

    def _get_features(self, file: bytes, hardware: Hardware) -> Tensor:
        if (key := (hashlib.sha256(file).digest(), hardware)) not in self._cache:
            while self._cached_bytes > CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
            self._cache[key] = self._encode_image(file, hardware)
            self._cached_bytes += self._cache[key].nbytes
        self._cache.move_to_end(key)
        return self._cache[key]

    def _encode_image(self, file: bytes, hardware: Hardware) -> Tensor:
        """Return the embeddings [placeholders, hidden] on the CPU, independently of the caller's autocast mode."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(hardware.device.type, enabled=False):
            inputs = self._process_image(decode_image(file)).to(hardware.device)
            outputs = self._get_encoder(hardware).get_image_features(
                inputs["pixel_values"], inputs["pixel_attention_mask"]
            )
            return torch.cat(list(outputs.pooler_output)).cpu()
