"""The local engine, which samples from a transformers model in the learner's process, and its weight sync."""

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from itertools import count

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollouts.engine import Engine
from rollouts.local.batching import Batcher, ContinuousBatcher, RequestState
from rollouts.local.fallback import FallbackBatcher
from rollouts.local.fused_decoder import fuse_decoder_layers
from rollouts.local.kv_cache import MAX_PAGE_SIZE, KVCache
from rollouts.local.merged_linear import LinearPart, prepack_linear_layers
from rollouts.local.sampler import Sampler
from rollouts.model.device import Hardware
from rollouts.model.fused_layers import install_fused_layers
from rollouts.model.kernel_dispatch import Trial, verify_kernel
from rollouts.model.loading import ModelSource
from rollouts.model.vision import ENCODER_MODULES, is_in_encoder
from rollouts.model.weights import ModelWeights
from rollouts.types import Completion, Request, RequestResult, SamplingParams


def build_paged_attention_trial(source: ModelSource, model: PreTrainedModel) -> Trial | None:
    """Return the self-test of the Triton kernel for decoding attention, or None if it does not apply."""
    if not source.has_fast_path:
        return None
    return lambda use_triton: _decode_trial_tokens(KVCache(model, use_triton=use_triton))


def build_graph_trial(source: ModelSource, model: PreTrainedModel, use_triton: bool = False) -> Trial | None:
    """Return the self-test of CUDA graphs, or None if they do not apply.

    A graph would miss an update of length-dependent rotary embeddings.
    """
    rope = str(getattr(source.config.get_text_config(), "rope_parameters", ""))
    if not source.has_fast_path or "'dynamic'" in rope or "'longrope'" in rope:
        return None
    return lambda use_graphs: _decode_trial_tokens(KVCache(model, use_graphs, use_triton))


@torch.inference_mode()
def _decode_trial_tokens(cache: KVCache) -> list[Tensor]:
    """Return the hidden states of a few decoding steps, between which sequences begin and end."""
    hidden = cache.prefill_prompts([[1 + index % 7 for index in range(MAX_PAGE_SIZE + 3)], [4], [5, 3]], [1, 5, 2])
    results, row_count = list[Tensor](), len(hidden)
    for _ in range(2):
        decode_tokens = cache.prepare_decoding(2)
        results += [decode_tokens(torch.arange(row_count, device=hidden.device) + step).clone() for step in range(2)]
        cache.retain_rows([row != 1 for row in range(row_count)])
        row_count -= 1
    return results


class LocalEngine(Engine):
    """Decodes on the calling thread, during `poll_results`."""

    def __init__(
        self,
        source: ModelSource,
        hardware: Hardware,
        max_rows: int | None = None,
        shared: PreTrainedModel | None = None,
    ) -> None:
        """`max_rows` limits the batch size. `shared` is a loaded model to sample from, instead of loading a copy."""
        self._hardware, self._is_shared = hardware, shared is not None
        self._model = shared or source.load_model(hardware.device, hardware.dtype).requires_grad_(False)
        self._version: str | None = None
        if source.vision and not self._is_shared:
            for name in ENCODER_MODULES:
                delattr(self._model.base_model, name)  # `source` has a copy of the vision encoder
        self.fused_layer_count = 0
        if source.has_fast_path and not self._is_shared:
            self.fused_layer_count = fuse_decoder_layers(self._model)
            install_fused_layers(self._model, source, hardware)  # for the other layers
            prepack_linear_layers(self._model)
        with self._enter_autocast():
            trial = build_paged_attention_trial(source, self._model)
            self.uses_triton = verify_kernel("paged attention", hardware, trial)
        # 4-bit layers and autocast have internal state, which a CUDA graph would not update.
        trial = None if self._is_shared else build_graph_trial(source, self._model, self.uses_triton)
        self.uses_cuda_graphs = verify_kernel("CUDA graphs", hardware, trial)
        self._batcher: Batcher
        if source.has_fast_path:
            create_cache = partial(KVCache, self._model, self.uses_cuda_graphs, self.uses_triton)
            self._batcher = ContinuousBatcher(self._model, source, hardware, max_rows, create_cache)
        else:
            self._batcher = FallbackBatcher(self._model, max_rows)
        self._get_sampler = lru_cache(partial(Sampler, source))  # sequences that share a sampler are sampled together
        self._request_ids = count()

    @property
    def pending_count(self) -> int:
        return len(self._batcher.waiting) + len(self._batcher.running)

    def submit_request(self, request: Request, sampling: SamplingParams) -> int:
        if min(len(request.prompt_ids), sampling.group_size, sampling.max_tokens) < 1:
            raise ValueError(
                f"The prompt length ({len(request.prompt_ids)}), group_size={sampling.group_size} and "
                f"max_tokens={sampling.max_tokens} must each be at least 1."
            )
        request_id = next(self._request_ids)
        self._batcher.add_request(request_id, RequestState(request, self._get_sampler(sampling)))
        return request_id

    @torch.inference_mode()
    def poll_results(self, block: bool = True) -> list[RequestResult]:
        if not self.pending_count:
            return []
        try:
            with self._enter_autocast():
                while True:
                    self._batcher.run_step(self._version)
                    done_ids = [request_id for request_id, state in self._batcher.running.items() if state.is_done]
                    if done_ids or not block:
                        break
            results = [RequestResult(request_id, self.peek_completions(request_id)) for request_id in done_ids]
            for request_id in done_ids:
                self._batcher.remove_request(request_id)
        except BaseException:
            self._batcher.reset_state()
            raise
        return results

    def _enter_autocast(self) -> AbstractContextManager:
        return self._hardware.autocast() if self._is_shared else nullcontext()

    def peek_completions(self, request_id: int) -> list[Completion]:
        """Return the completions of a running request, which later steps extend in place, or [] for any other id."""
        state = self._batcher.running.get(request_id)
        return [sequence.completion for sequence in state.sequences] if state else []

    @torch.inference_mode()
    def abort_request(self, request_id: int) -> None:
        self._batcher.remove_request(request_id)

    @torch.no_grad()
    def update_weights(self, weights: ModelWeights, version: str) -> None:
        """Run the weight sync: copy the trained weights into the engine's model, unless that is the learner's."""
        if not self._is_shared:
            weights.match_weight_tying(self._model)
            for name, value in weights.iterate_trained_weights(self._hardware.dtype):
                if not is_in_encoder(name):
                    self._set_weight(name, value)
        self._version = version

    def _set_weight(self, name: str, value: Tensor) -> None:
        module_name, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(module_name)
        if isinstance(module, LinearPart) and attribute == "weight":
            module.set_weight(value)
        else:
            getattr(module, attribute).copy_(value)

    def get_weight_versions(self) -> set[str | None]:
        return {self._version}

    def release_memory(self) -> None:
        self._batcher.release_memory()

    def close(self) -> None:
        self._batcher.reset_state()
