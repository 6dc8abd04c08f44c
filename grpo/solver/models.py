"""The solver's models: loading with shared base weights, request encoding and episode grading."""

import copy
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from grpo.config.extras import check_extras_installed
from grpo.config.lora import AdapterConfig
from grpo.data.columns import InvalidRowError
from grpo.data.images import attach_images
from grpo.data.problems import Problem
from grpo.data.templates import PromptTemplate
from grpo.data.tokenization import Prompt, PromptEncoder
from grpo.errors import InputError
from grpo.evaluation.grading import build_eval_sampling_params
from grpo.learner.adapters import add_adapter
from grpo.orchestration.episode_runner import build_episode_group
from grpo.run.directory import RunDirectory
from grpo.run.input_digests import check_model_unchanged
from grpo.solver.model_specs import ModelSpec
from grpo.solver.request_body import MAX_TOKENS, SolveRequest
from grpo.solver.request_queue import MAX_RUNNING
from grpo.types import Episode
from rollouts import Completion, ModelError, Request, SamplingParams
from rollouts.local.engine import LocalEngine
from rollouts.model.device import Hardware, select_hardware
from rollouts.model.loading import ModelSource, open_model

log = logging.getLogger(__name__)
PROBLEM_ORIGIN = "The problem"  # the prefix of error messages about it


@dataclass(frozen=True)
class PreparedRequest:
    """An HTTP request, tokenized and validated for one model."""

    body: SolveRequest
    prompt: Prompt
    sampling: SamplingParams
    seed: int

    @property
    def engine_request(self) -> Request:
        return self.prompt.build_request(self.seed)


class Solver:
    """One served model, with its prompt template, engine and grader."""

    def __init__(self, spec: ModelSpec, source: ModelSource, hardware: Hardware, model: PreTrainedModel) -> None:
        self.name, self.model, self._grader = spec.name, model, spec.grader
        self.takes_images = source.vision is not None
        self.sampling = build_eval_sampling_params(spec.recipe.eval, spec.recipe.rollout)
        self.engine = LocalEngine(source, hardware, max_rows=MAX_RUNNING, shared=model)
        self._encoder = PromptEncoder(PromptTemplate.from_config(spec.recipe.data), source)
        self.tokenizer, self._context_length = source.tokenizer, source.context_length

    def prepare_request(self, body: SolveRequest) -> PreparedRequest:
        """Encode the prompt and resolve the defaults. Raises `InputError` if the request does not fit the model."""
        row: dict[str, Any] = {"problem": body.problem, "images": body.image}
        try:
            attach_images(row, None)
        except InvalidRowError as error:
            raise InputError(f"The problem: {error}.") from None
        (prompt,) = self._encoder.encode_prompts([Problem(PROBLEM_ORIGIN, row)])
        token_limit, prompt_length = max(MAX_TOKENS, self.sampling.max_tokens), len(prompt.token_ids)
        if self._context_length:
            token_limit = min(token_limit, self._context_length - prompt_length)
        if token_limit < 1:
            raise InputError(
                f"The prompt has {prompt_length:,} tokens, but the context length of {self.name} is "
                f"{self._context_length:,}. Shorten the problem."
            )
        if (body.max_tokens or 0) > token_limit:
            raise InputError(
                f"max_tokens can be at most {token_limit:,} for this problem and {self.name}, but is {body.max_tokens}."
            )
        sampling = replace(
            self.sampling,
            max_tokens=body.max_tokens or min(token_limit, self.sampling.max_tokens),
            temperature=self.sampling.temperature if body.temperature is None else body.temperature,
        )
        return PreparedRequest(body, prompt, sampling, secrets.randbits(32) if body.seed is None else body.seed)

    def grade_completion(self, request: PreparedRequest, completion: Completion) -> tuple[Episode, dict[str, Any]]:
        """Convert `completion` to an episode and score it, as training does. Also returns the API's grading fields."""
        group = build_episode_group(request.prompt, [Episode.from_completion(completion)], self.tokenizer)
        problem = Problem(PROBLEM_ORIGIN, {"problem": request.body.problem, "answer": request.body.expected})
        return group.episodes[0], self._grader.grade_response(group, problem, request.prompt.content, self.tokenizer)


def load_solvers(specs: Sequence[ModelSpec]) -> dict[str, Solver]:
    """Load each model, and return the solvers by name. Models with the same base share one copy of its weights."""
    disable_progress_bar()
    open_source = cache(open_model)

    @cache
    def load_base(name: str, commit: str | None, hardware: Hardware, quantize: bool) -> PreTrainedModel:
        model = open_model(name, revision=commit).load_model(hardware.device, hardware.dtype, quantize)
        return model.requires_grad_(False)

    def load_solver(spec: ModelSpec) -> Solver:
        check_extras_installed(spec.recipe)
        config = spec.recipe.model
        source = open_source(config.name, config.image_size, config.revision)
        if spec.base_run:
            check_model_unchanged(RunDirectory(spec.base_run), source)
            RunDirectory(spec.base_run).check_base_weights(source.compute_fingerprint())
        hardware = select_hardware(config.device, source.resolve_dtype(config.dtype))
        model = load_base(config.name, source.commit, hardware, bool(config.quantize))
        solver = Solver(spec, source, hardware, _attach_adapter(model, config.adapter) if config.adapter else model)
        # A warm-up request reports errors at start-up, and pages in the weights before the first user's request.
        warm_up = solver.prepare_request(SolveRequest(problem="1 + 1", max_tokens=2))
        list(solver.engine.generate([warm_up.engine_request], warm_up.sampling))
        return solver

    solvers = {}
    for spec in specs:
        log.info("Loading %s.", spec.name)
        try:
            solvers[spec.name] = load_solver(spec)
        except (InputError, ModelError) as error:
            if not spec.is_start:
                raise
            log.warning("%s is not served. %s", spec.name, error)  # a fully fine-tuned model does not need its base
    return solvers


def _attach_adapter(base: PreTrainedModel, adapter: str) -> PreTrainedModel:
    """Copy the modules but share the weights, so that no adapter is enabled or disabled during a request."""
    clone = copy.deepcopy(base, {id(weight): weight for weight in base.parameters()})
    return add_adapter(clone, AdapterConfig(), adapter).get_base_model().requires_grad_(False).eval()
