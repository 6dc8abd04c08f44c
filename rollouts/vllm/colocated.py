"""A colocated vLLM engine in each learner process, and its weight sync."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

import torch

from rollouts.engine import Engine
from rollouts.errors import EngineError
from rollouts.images import decode_image
from rollouts.model.weights import ModelWeights, drain_on_error
from rollouts.types import Completion, Request, RequestResult, SamplingParams
from rollouts.vllm.config import VllmConfig, get_environment_defaults
from rollouts.vllm.worker import ADAPTER_ID, ADAPTER_NAME, unwrap_results

# Never garbage-collected: vLLM would then destroy the default process group, which the learner also uses.
_closed_engines: list[Any] = []


class _RunningRequest(NamedTuple):
    request: Request
    internal_id: str  # vLLM's id, which covers all samples of the request


@contextmanager
def _translate_vllm_errors(description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # vLLM raises AssertionError and many exception classes of its own
        hint = "`grpo doctor` checks the installation, and rollout.engine=local samples without vLLM."
        if "memory" in str(error).lower():
            hint = "Change rollout.vllm.gpu_memory_utilization, or set train.offload=optimizer or rollout.engine=local."
        cause = str(error) or traceback.extract_tb(error.__traceback__)[-1].line  # a bare assert has no message
        raise EngineError(f"vLLM {description} ({type(error).__name__}: {cause}). {hint}") from error


class ColocatedEngine(Engine):
    """Steps vLLM on the calling thread, during `poll_results`. torch.distributed must be initialized.

    Each step is a collective under tensor parallelism, so those ranks must make the same calls in the same order.
    Requests stay in vLLM's scheduler across a weight sync. They keep their KV cache, unless the engine sleeps.
    """

    def __init__(self, config: VllmConfig, device: torch.device, tensor_parallel: int) -> None:
        os.environ.update(get_environment_defaults(device.type), VLLM_ENABLE_V1_MULTIPROCESSING="0")
        from vllm import LLM

        self._config, self._device = config, device
        arguments = config.build_engine_arguments(device.type, tensor_parallel)
        self._sleeps = bool(arguments.get("enable_sleep_mode"))
        self._is_paused = self._is_asleep = False
        thread_count = torch.get_num_threads()
        with _translate_vllm_errors("did not start"):
            self._llm = LLM(**arguments | {"distributed_executor_backend": "external_launcher"})
        torch.set_num_threads(thread_count)  # vLLM sets it to 1, but an offloaded optimizer needs all threads
        self._adapter: Any = None
        self._sync_count = 0
        self._running: dict[int, _RunningRequest] = {}  # by request id
        self._finished: dict[int, list[Completion]] = {}  # not yet returned by `poll_results`
        self._request_ids = count()
        self._call_workers("grpo_prepare", *config.vocabulary_arguments)

    @property
    def pending_count(self) -> int:
        return len(self._running) + len(self._finished)

    def submit_request(self, request: Request, sampling: SamplingParams) -> int:
        from vllm import sampling_params

        prompt: dict[str, Any] = {"prompt_token_ids": self._config.collapse_image_tokens(request)}
        prompt["cache_salt"] = str(self._sync_count)  # so that it shares no cached prefix with older weights
        if request.images:
            prompt["multi_modal_data"] = {"image": [decode_image(image.file) for image in request.images]}
        params = sampling_params.SamplingParams(
            **self._config.build_sampling_arguments(request, sampling),
            output_kind=sampling_params.RequestOutputKind.FINAL_ONLY,
        )
        params._detokenize_logprobs = False  # stop strings would otherwise make it decode each token twice
        (engine_input,) = self._llm.renderer.render_cmpl([prompt])
        request_id = next(self._request_ids)
        internal_id = self._llm.llm_engine.add_request(
            str(request_id), engine_input, params, lora_request=self._adapter
        )
        self._running[request_id] = _RunningRequest(request, internal_id)
        return request_id

    def poll_results(self, block: bool = True) -> list[RequestResult]:
        try:
            while self._running and not self._finished:
                if self._is_paused:
                    raise EngineError("vLLM is asleep, or its weight sync failed. Call update_weights before polling.")
                self._run_step()
                if not block:
                    break
        except BaseException:
            self._abort_all_requests()
            raise
        finished, self._finished = self._finished, {}
        return [RequestResult(*item) for item in finished.items()]

    def _run_step(self) -> None:
        for output in self._llm.llm_engine.step():
            if output.finished:
                request_id = int(output.request_id)
                self._config.check_prompt(self._running.pop(request_id).request, output.prompt_token_ids)
                samples = sorted(output.outputs, key=lambda sample: sample.index)
                self._finished[request_id] = list(map(self._build_completion, samples))

    def _build_completion(self, sample: Any) -> Completion:
        logprobs = [entry[token].logprob for token, entry in zip(sample.token_ids, sample.logprobs, strict=True)]
        spans = [dict(vars(span)) for span in sample.weight_versions or ()]
        return self._config.build_completion(sample.token_ids, logprobs, sample.finish_reason, spans)

    def abort_request(self, request_id: int) -> None:
        self._finished.pop(request_id, None)
        if running := self._running.pop(request_id, None):
            self._llm.llm_engine.abort_request([running.internal_id], internal=True)

    def _abort_all_requests(self) -> None:
        for request_id in [*self._running, *self._finished]:
            with suppress(Exception):  # vLLM may have crashed, and the caller needs that first error
                self.abort_request(request_id)

    def update_weights(self, weights: ModelWeights, version: str) -> None:
        """Run the weight sync: pause or wake vLLM, load the full weights or the adapter from memory, and resume."""
        from vllm.lora.request import LoRARequest

        sends_adapter = self._config.lora_rank is not None
        is_first_adapter = sends_adapter and self._adapter is None
        if is_first_adapter:  # earlier requests would continue without the adapter
            self.check_idle("The first update_weights")
        sends_base = not sends_adapter or (is_first_adapter and weights.is_quantized)
        base, adapter = weights.select_streams(sends_base, sends_adapter, self._config.dtype)
        with drain_on_error(base, adapter):
            self._pause_generation()
            if self._is_asleep:
                self._wake_engine(["weights"])
            if sends_base:
                self._call_workers("grpo_load", version, base)
            if sends_adapter:
                self._call_workers("grpo_load_adapter", version, adapter)
                self._adapter = LoRARequest(ADAPTER_NAME, ADAPTER_ID, ADAPTER_NAME)
        if self._config.source.vision:  # a reload clears the workers' encoder cache, but not the scheduler's index
            self._llm.reset_prefix_cache(reset_running_requests=True)
            self._llm.llm_engine.reset_encoder_cache()
        self._llm.update_weight_version(version)
        self._sync_count += 1
        self._wake_engine(None if self._is_asleep else ["scheduling"])
        self._is_paused = self._is_asleep = False

    def _pause_generation(self) -> None:
        """Stop scheduling, and collect the steps in flight, which vLLM would label with the next weight version."""
        if not self._is_paused:
            self._llm.sleep(level=0, mode="keep")
            self._is_paused = True
        while self._llm.llm_engine.engine_core.engine_core.batch_queue:
            self._run_step()

    def _wake_engine(self, tags: list[str] | None) -> None:
        with _translate_vllm_errors("did not wake"):
            self._llm.wake_up(tags=tags)  # it first frees the memory that the learner's allocator has cached

    def get_weight_versions(self) -> set[str | None]:
        return set(self._call_workers("grpo_version"))

    def release_memory(self) -> None:
        """Sleep, if the engine was started with `enable_sleep_mode`. Pending requests are recomputed after the wake."""
        if self._sleeps and not self._is_asleep:
            self._pause_generation()
            # Level 2 discards the weights. Without an adapter, the next weight sync sends all of them.
            self._llm.sleep(level=1 if self._config.lora_rank else 2, mode="keep")
            self._is_asleep = True

    def close(self) -> None:
        """Abort all requests and free the GPU memory, so that this process can start another engine."""
        self._abort_all_requests()
        _closed_engines.append(self._llm)
        if self._device.type == "cuda":
            with suppress(Exception):  # vLLM may have crashed
                if self._is_asleep:  # or its global caches would reference tensors whose memory is unmapped
                    self._llm.wake_up()
                self._call_workers("grpo_release")
                self._llm.collective_rpc("shutdown")

    def _call_workers(self, method: str, *arguments: Any) -> list[Any]:
        replies = self._llm.collective_rpc(method, args=arguments)
        return unwrap_results(replies, method, lambda description: EngineError(f"vLLM {description}"))
