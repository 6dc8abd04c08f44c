"""One function for each component, which builds it from its sections of a recipe."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from grpo.config import Recipe
from grpo.data.sampler import PromptSampler
from grpo.data.supervised import SupervisedDataset
from grpo.data.tokenization import PromptDataset
from grpo.distributed import DistributedContext
from grpo.learner.learner import Learner
from grpo.learner.policy import Policy
from grpo.orchestration.admission import AdmissionPolicy
from grpo.orchestration.batch_source import BatchSource
from grpo.orchestration.engine_factory import (
    EngineRequirements,
)
from grpo.orchestration.episode_runner import EpisodeRunner
from grpo.orchestration.offline_source import OfflineBatchSource
from grpo.orchestration.reward_monitor import RewardMonitor
from grpo.orchestration.scheduler import RolloutScheduler
from grpo.run.signals import StopRequest
from grpo.training.encoding import EvalData, encode_evaluation, encode_training
from grpo.training.preflight import Job
from rollouts.model.device import Hardware
from rollouts.model.loading import ModelSource


def build_policy(
    recipe: Recipe,
    source: ModelSource,
    hardware: Hardware,
    adapter: str | None = None,
    is_trainable: bool = True,
    loaded_model: Any = None,
) -> Policy:
    """Load the model, with the saved `adapter` or a new one if the recipe has `lora`."""
    return Policy(
        source,
        hardware,
        recipe.lora,
        adapter,
        temperature=recipe.rollout.temperature if recipe.algorithm.uses_rollouts else None,
        quantize=bool(recipe.model.quantize),
        is_sharded=recipe.train.zero_stage == 3,
        is_trainable=is_trainable,
        loaded_model=loaded_model,
    )


def build_learner(recipe: Recipe, policy: Policy, run_length: int, distributed: DistributedContext) -> Learner:
    """Create the learner, without starting its optimizers."""
    evaluates_kl = recipe.eval.kl and (recipe.algorithm.uses_rollouts or recipe.eval.accuracy is not False)
    max_tokens = recipe.rollout.max_tokens
    return Learner(policy, recipe.algorithm, recipe.train, max_tokens, run_length, distributed, evaluates_kl)


def build_engine_requirements(recipe: Recipe) -> EngineRequirements:
    """Collect the settings that decide which rollout engine is used and how it starts."""
    return EngineRequirements(
        recipe.rollout,
        has_lora=bool(recipe.lora),
        is_quantized=bool(recipe.model.quantize),
        eval_temperature=recipe.eval.temperature,
        timeout=recipe.train.timeout,
        unties_head=bool(recipe.lora and recipe.lora.unties_head),
    )


def encode_job(job: Job, source: ModelSource) -> tuple[PromptDataset | SupervisedDataset, EvalData, int]:
    """Tokenize the training and evaluation data. The last item bounds a sampled sequence's length; 0 if none is."""
    train, plan = encode_training(job.recipe, job.data, job.targets, source), job.eval_plan
    targets = job.targets if "loss" in plan.metrics else None
    held_out = encode_evaluation(job.recipe, job.data, targets, plan.needs_samples, source)
    return train, held_out, max(held_out.longest, train.max_sequence_length if isinstance(train, PromptDataset) else 0)


def build_batch_source(
    job: Job,
    data: PromptDataset | SupervisedDataset,
    sampler: PromptSampler,
    tokenizer: PreTrainedTokenizerBase,
    runner: EpisodeRunner | None,
    distributed: DistributedContext,
    stop_request: StopRequest,
) -> BatchSource:
    """Create the rollout scheduler or, for a supervised algorithm, the source of offline episodes."""
    recipe = job.recipe
    if isinstance(data, SupervisedDataset):
        engine_manager = runner.engine_manager if runner else None
        return OfflineBatchSource(
            data, sampler, tokenizer, recipe.log.groups, engine_manager, distributed, stop_request
        )
    assert runner is not None
    return RolloutScheduler(
        recipe.rollout,
        recipe.train,
        data,
        sampler,
        runner,
        job.scorer,
        RewardMonitor(recipe.train.max_reward_failures),
        AdmissionPolicy(recipe.train.prompts, recipe.train.prompts * (recipe.algorithm.get_option("max_batches") or 1)),
        recipe.log.groups,
    )
