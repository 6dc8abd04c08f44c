"""`Trainer.generate`: completions of the user's prompts, through the training run's template and engine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from grpo.config.schema import EvalConfig, SourceConfig
from grpo.data.dataset import load_problems
from grpo.data.problems import Problem
from grpo.data.tokenization import Prompt, PromptDataset, PromptEncoder
from grpo.errors import InputError
from grpo.evaluation.grading import build_eval_sampling_params
from grpo.training.components import TrainerComponents
from rollouts import SamplingParams

SAMPLING_KEYS = ("max_tokens", "temperature", "top_k", "top_p", "repetition_penalty")


def encode_generation_inputs(
    components: TrainerComponents, prompts: Any, overrides: Mapping[str, Any]
) -> tuple[list[Prompt], SamplingParams]:
    """Validate and tokenize the arguments of `generate`. `overrides` replace sampling keys of the `eval` section."""
    sampling = _build_sampling_params(components, overrides)
    prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if not prompts:
        return [], sampling
    if isinstance(prompts[0], Mapping) and "role" in prompts[0]:  # one conversation
        prompts = [prompts]
    rows = [_convert_to_row(prompt, components.train_data.problems[0]) for prompt in prompts]
    # Each prompt gets a completion or an error, so no row may be dropped.
    strict = {"drop_long": False, "drop_unanswered": False, "by_pass_rate": None, "max_prompt_tokens": None}
    template = components.job.data.template
    template = replace(template, data=template.data.model_copy(update=strict))
    problems = load_problems(SourceConfig(name="<prompts>", rows=rows), "eval", template.data)
    encoded = PromptDataset(problems, PromptEncoder(template, components.source), sampling.max_tokens)[:]
    length = max(len(prompt.token_ids) for prompt in encoded) + sampling.max_tokens
    limit = components.recipe.rollout.vllm.get("max_model_len", components.max_length)
    if components.engine_kind not in (None, "local") and length > limit:
        raise InputError(
            f"A prompt and max_tokens={sampling.max_tokens} take {length} tokens, but vLLM was started for {limit}. "
            "Lower max_tokens, or set rollout.vllm.max_model_len."
        )
    return encoded, sampling


def generate_texts(
    components: TrainerComponents, step: int, prompts: list[Prompt], sampling: SamplingParams, seeds: tuple[int, ...]
) -> list[str]:
    """Return one completion for each of `prompts`, from the weights of `step`."""
    runner = components.get_synced_runner(step)
    requests = [prompt.build_request(*seeds, index) for index, prompt in enumerate(prompts)]
    return runner.run_prompts(prompts, requests, sampling, lambda _, group: lambda: group.episodes[0].text)


def _build_sampling_params(components: TrainerComponents, overrides: Mapping[str, Any]) -> SamplingParams:
    if unknown := overrides.keys() - SAMPLING_KEYS:
        raise InputError(f"generate has no argument {min(unknown)}. It takes seed, {', '.join(SAMPLING_KEYS)}.")
    defaults = components.recipe.eval.model_dump(include=set(SAMPLING_KEYS))
    try:
        config = EvalConfig.model_validate(defaults | dict(overrides))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"generate got {first['loc'][0]}={first['input']!r}: {first['msg']}.") from None
    return build_eval_sampling_params(config, components.recipe.rollout)


def _convert_to_row(prompt: Any, training_problem: Problem) -> Any:
    """A text takes the place that a training row's text has, so that both are formatted alike."""
    if isinstance(prompt, Mapping):
        return prompt
    columns = training_problem.columns
    if not isinstance(prompt, str) or isinstance(columns.get("prompt"), str) or not training_problem.statement:
        return {"prompt": prompt}
    if isinstance(training_problem.statement, str):
        return {"problem": prompt}
    return {"prompt": [{"role": "user", "content": prompt}]}
