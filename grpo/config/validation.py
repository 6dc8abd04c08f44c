"""Cross-key validation: finds settings that are valid individually but conflict with each other."""

import re
from collections.abc import Iterator
from itertools import pairwise

from grpo.config.algorithms import GROUP_RELATIVE_ADVANTAGES, PpoConfig
from grpo.config.fields import ensure_list
from grpo.config.recipe import Recipe
from grpo.config.schema import DERIVE_TASKS


def find_stage_conflicts(stages: dict[str, Recipe]) -> Iterator[str]:
    """Yield an error message for each invalid stage name and each conflict between stages."""
    for name, stage in stages.items():
        if not re.fullmatch(r"[\w+-]{1,60}", name):
            yield f"The stage name {name!r} is also a directory name, so use only letters, digits, - and _."
        if stage.stages:
            yield f"The stage {name} has its own `stages`, which cannot be nested."
    for earlier, later in pairwise(stages.values()):
        if (earlier.model.name, earlier.model.adapter) != (later.model.name, later.model.adapter):
            yield "A stage loads the previous stage's weights, so set model.name and model.adapter outside `stages`."
        if (earlier.output_dir, earlier.dry_run) != (later.output_dir, later.dry_run):
            yield "Set output_dir and dry_run outside `stages`."


def find_conflicts(recipe: Recipe) -> Iterator[str]:
    """Yield an error message for each conflict between the keys of `recipe`."""
    yield from _find_algorithm_conflicts(recipe)
    yield from _find_derive_conflicts(recipe)
    yield from _find_train_conflicts(recipe)
    yield from _find_eval_conflicts(recipe)
    yield from _find_data_conflicts(recipe)
    yield from _find_model_conflicts(recipe)
    yield from _find_rollout_conflicts(recipe)


def _find_algorithm_conflicts(recipe: Recipe) -> Iterator[str]:
    algorithm, rollout = recipe.algorithm, recipe.rollout
    if algorithm.minibatches > recipe.train.prompts:
        yield (
            f"algorithm.minibatches={algorithm.minibatches} cannot exceed train.prompts={recipe.train.prompts}, "
            "because a minibatch consists of complete groups."
        )
    if not algorithm.uses_rollouts:
        return
    is_group_relative = algorithm.get_option("advantage") in GROUP_RELATIVE_ADVANTAGES
    uses_dynamic_sampling = (algorithm.get_option("max_batches") or 1) > 1
    if rollout.group_size < 2 and (is_group_relative or uses_dynamic_sampling):
        yield f"{algorithm.name} compares the completions of a prompt, so rollout.group_size must be at least 2."
    if rollout.initial_group_size and algorithm.get_option("advantage") in (None, "returns"):
        yield (
            f"rollout.initial_group_size needs a group-relative advantage, but {algorithm.name} also learns from "
            "groups with equal rewards."
        )
    if rollout.temperature == 0:
        yield "rollout.temperature=0 makes all completions identical. For greedy evaluation set eval.temperature=0."
    if recipe.eval.best == "loss":
        yield f"{algorithm.name} has no validation loss, so eval.best must be accuracy, reward or a reward's label."
    clip_high = algorithm.get_option("clip_high")
    if algorithm.get_option("loss") == "capped_weight" and (clip_high or 0) <= 1:
        yield (
            f"With CISPO's capped_weight loss, algorithm.clip_high={clip_high or 'null'} is the upper bound of the "
            "importance ratio, and must exceed 1."
        )
    if isinstance(algorithm, PpoConfig) and algorithm.critic == "shared" and algorithm.critic_lr:
        yield "A shared value head learns at train.lr. Use algorithm.value_weight instead of algorithm.critic_lr."


def _find_derive_conflicts(recipe: Recipe) -> Iterator[str]:
    derive, name = recipe.derive, recipe.algorithm.name
    if derive is None:
        return
    if name not in DERIVE_TASKS:
        yield f"derive generates rows for {', '.join(DERIVE_TASKS)}, and not for {name}."
    elif unknown_tasks := [task for task in derive.tasks or () if task not in DERIVE_TASKS[name]]:
        yield f"derive.tasks has {unknown_tasks[0]}, but the tasks for {name} are {', '.join(DERIVE_TASKS[name])}."
    if "general" in (derive.tasks or ()) and not derive.general:
        yield "The task general needs a text corpus. Set derive.general."
    if derive.held_out and not recipe.data.eval:
        yield f"derive.held_out={derive.held_out} builds its prompts from the problems of data.eval, which is null."
    if any(source.weight for source in ensure_list(recipe.data.train or [])):
        yield "derive generates rows from every problem, so a source's `weight` would have no effect. Use its `limit`."
    if recipe.data.holdout or recipe.data.target:
        yield "derive cannot be combined with data.holdout or data.target. Put held-out problems in data.eval."


def _find_train_conflicts(recipe: Recipe) -> Iterator[str]:
    train = recipe.train
    if sum(length is not None for length in (train.steps, train.epochs, train.completions)) != 1:
        yield "Set one of train.steps, train.epochs and train.completions."
    if train.completions and train.completions < recipe.completions_per_batch:
        yield f"train.completions={train.completions} is less than one step's {recipe.completions_per_batch}."
    if train.use_best and not (train.keep_best and recipe.data.has_eval):
        yield "train.use_best needs data.eval, and a train.keep_best of at least 1."
    if train.steps is not None and train.warmup_steps > train.steps:
        yield (
            f"train.warmup_steps={train.warmup_steps} exceeds train.steps={train.steps}, so the peak learning rate "
            "would never be reached."
        )
    if not any(reward.weight for reward in recipe.rewards):
        yield "Every reward has weight 0, so there is no training signal. Give one a non-zero weight."
    if train.offload and (train.zero_stage or 0) < (3 if train.offload == "all" else 1):
        yield "train.offload=optimizer needs a train.zero_stage of 1 or more, and train.offload=all needs 3."


def _find_eval_conflicts(recipe: Recipe) -> Iterator[str]:
    config = recipe.eval
    if config.every is not None and not (recipe.data.has_eval or config.text):
        yield f"eval.every={config.every} is set, but data.eval is null."
    if config.temperature == 0 and config.samples > 1:
        yield f"eval.temperature=0 makes all completions identical, so eval.samples must be 1, not {config.samples}."
    if bool(config.judge) != bool(config.rubric or config.error_classes or config.judge_answers):
        yield "Set eval.judge together with at least one of eval.rubric, eval.error_classes and eval.judge_answers."


def _find_data_conflicts(recipe: Recipe) -> Iterator[str]:
    data = recipe.data
    if data.holdout and data.holdout > 1 and not data.holdout.is_integer():
        yield f"data.holdout={data.holdout:g} should be a fraction below 1, or an integer number of problems."
    if isinstance(data.train, list) and len({source.weight is None for source in data.train}) > 1:
        yield "Give a weight to every source in data.train, or to none."
    if data.by_pass_rate and not recipe.algorithm.uses_rollouts:
        yield f"data.by_pass_rate needs rollouts to measure a pass rate, and {recipe.algorithm.name} has none."
    if "{problem}" not in data.template:
        yield "data.template must contain {problem}."


def _find_model_conflicts(recipe: Recipe) -> Iterator[str]:
    model = recipe.model
    if model.adapter is not None and recipe.lora is None:
        yield "model.adapter continues training a LoRA adapter, but lora is null."
    if model.quantize and recipe.lora is None:
        yield "4-bit weights cannot be trained, so model.quantize needs lora."
    if model.quantize and recipe.train.zero_stage == 3:
        yield "ZeRO-3 cannot shard 4-bit weights. Use train.zero_stage=2 or lower with model.quantize."


def _find_rollout_conflicts(recipe: Recipe) -> Iterator[str]:
    rollout = recipe.rollout
    if rollout.max_rows is not None and rollout.max_rows < max(rollout.group_size, recipe.eval.samples):
        yield (
            f"rollout.max_rows={rollout.max_rows} must be at least rollout.group_size={rollout.group_size} and "
            f"eval.samples={recipe.eval.samples}, because a group is generated in one batch."
        )
    if rollout.engine == "local" and (rollout.servers or rollout.vllm or rollout.tensor_parallel > 1):
        yield "rollout.servers, rollout.vllm and rollout.tensor_parallel are for vLLM, but rollout.engine is local."
    if rollout.initial_group_size and rollout.initial_group_size >= rollout.group_size:
        yield (
            f"rollout.initial_group_size={rollout.initial_group_size} must be less than "
            f"rollout.group_size={rollout.group_size}, or null."
        )
    if rollout.servers and rollout.tensor_parallel > 1:
        yield (
            f"rollout.tensor_parallel={rollout.tensor_parallel} does not apply to rollout.servers, as each server "
            "shards the model over its own devices. Set it to 1."
        )
