"""The config sections: each key with its type, default and description. `grpo keys` renders it as docs/keys.md."""

import inspect
import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_serializer,
    model_validator,
)

from grpo.config.escapes import decode_escapes
from grpo.config.fields import (
    ConfigSection,
    LocalPath,
    ModelName,
    NamedSection,
    NonEmptyString,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringList,
    UnitInterval,
    define_key,
    ensure_list,
    reject_boolean,
    resolve_function_path,
    resolve_local_path,
    split_at_commas,
)
from rewards import Endpoint, Reward, Rules
from rewards.timeouts import DEFAULT_ABORT_TIMEOUT

# The standard columns that the toolkit reads. A source's `columns` maps each to a column of the dataset.
ColumnRole = Literal[
    "problem",
    "prompt",
    "answer",
    "answer_index",
    "solution",
    "options",
    "completion",
    "messages",
    "text",
    "chosen",
    "rejected",
    "images",
    "context",
    "system",
    "history",
    "tools",
    "problem_group",
]
COLUMN_ROLES: tuple[str, ...] = get_args(ColumnRole)
# Parameters of transformers' apply_chat_template that are not variables of the template.
_RESERVED_TEMPLATE_KWARGS = """
conversation messages chat_template add_generation_prompt continue_final_message tokenize padding truncation max_length
return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs
""".split()
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class ModelConfig(NamedSection):
    """The `model` section: the policy model and its precision."""

    name: ModelName = define_key(
        ..., "The policy model is this Hub id or local directory. Remote code in its repository is never run."
    )
    revision: NonEmptyString | None = define_key(
        None,
        "A Hub model is loaded at this branch, tag or commit. If null, the run pins the commit of `main` at its start.",
    )
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        BeforeValidator(lambda value: _DTYPE_ALIASES.get(str(value), value)),
    ] = define_key(
        "auto",
        "The compute precision is `bfloat16`, `float16` (with loss scaling) or `float32`. `auto` selects bf16 if the "
        "hardware supports it, else fp16 on a GPU and fp32 on a CPU. For GPT-2, whose logits are too large for 16 "
        "bits, it selects fp32.",
    )
    device: Literal["auto", "cpu", "cuda"] = define_key(
        "auto", "The device is `cpu` or `cuda`. `auto` selects a GPU if there is one."
    )
    quantize: Literal["nf4"] | None = define_key(
        None, "`nf4` enables QLoRA: 4-bit quantization of the base model, with double quantization."
    )
    adapter: ModelName | None = define_key(
        None,
        "Training continues this LoRA adapter, with its saved rank and target modules. It is also the KL reference.",
    )
    image_size: Annotated[PositiveInt, Field(ge=16, le=4096)] | None = define_key(
        None, "Images are resized to this many pixels on the longer side. If null, the processor's size applies."
    )


def _resolve_source_name(name: str) -> str:
    """Make a path absolute. A single word is kept, even if the working directory has an entry of that name."""
    return resolve_local_path(name) if re.search(r"[./~]", name) else name


class SourceConfig(NamedSection):
    """One data source. Extra keys are the options of a generator."""

    model_config = ConfigDict(extra="allow")
    name: Annotated[NonEmptyString, AfterValidator(_resolve_source_name)] = define_key(
        ..., "The dataset is this file, directory, generator, named dataset or Hub id."
    )
    label: NonEmptyString | None = define_key(None, "Results show the source under this label.")
    split: NonEmptyString | None = define_key(
        None,
        "This dataset split is read. If null, training reads `train`, and evaluation reads `test`, else `validation`, "
        "else the only split.",
    )
    config: NonEmptyString | None = define_key(None, "This configuration (subset) of a Hub dataset is read.")
    file: NonEmptyString | None = define_key(None, "Only this file of a Hub dataset is read, like a local file.")
    path: LocalPath | None = define_key(None, "A named dataset is read from this local copy.")
    columns: dict[ColumnRole, NonEmptyString] = define_key(
        {}, "This column mapping, `{role: column}`, assigns a role to a column that has a non-standard name."
    )
    metadata_columns: StringList | None = define_key(
        None,
        "These columns get no role, regardless of their names, and are not reported as unused. Rewards still receive "
        "them.",
    )
    limit: PositiveInt | None = define_key(None, "Only a seeded random sample of this many rows is used.")
    weight: PositiveFloat | None = define_key(
        None, "This is the source's sampling weight in the training mixture. Without weights, sources are concatenated."
    )
    modulus: PositiveInt | None = define_key(None, "Integer answers are reduced modulo this number.")
    ignore_images: Literal[True] | None = define_key(None, "If true, the source's images are not loaded.")
    rows: Any = Field(default=None, exclude=True, repr=False)  # an in-memory dataset, passed to grpo.Trainer

    @model_serializer(mode="wrap")
    def _omit_unset_keys(self, serialize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in serialize(self).items() if value not in (None, {})}


class FewShotConfig(ConfigSection):
    """One few-shot example in `data.shots`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)
    problem: NonEmptyString
    solution: NonEmptyString


_LIST_DISCRIMINATOR = Discriminator(lambda value: "<list>" if isinstance(value, list | tuple) else "<one>")
_SingleSource = Annotated[SourceConfig, Tag("<one>")]
Sources = Annotated[
    _SingleSource | Annotated[list[SourceConfig], Field(min_length=1), Tag("<list>")],
    _LIST_DISCRIMINATOR,
    BeforeValidator(split_at_commas),
]
FewShotExamples = Annotated[_SingleSource | Annotated[list[FewShotConfig], Tag("<list>")], _LIST_DISCRIMINATOR]


def check_template_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `kwargs`, or raise ValueError if one is a parameter of `apply_chat_template`."""
    if reserved := [name for name in _RESERVED_TEMPLATE_KWARGS if name in kwargs]:
        raise ValueError(f"should hold variables of the chat template, and the toolkit sets {reserved[0]} itself")
    return kwargs


class DataConfig(ConfigSection):
    """The `data` section: the datasets and the prompt format."""

    train: Sources | None = define_key(None, "The training dataset is one source or a list of sources.")
    eval: Sources | None = define_key(
        None, "The evaluation dataset is one source or a list of sources. Metrics are also reported for each source."
    )
    holdout: PositiveFloat | None = define_key(
        None,
        "This fraction or number of training problems is held out as a validation split. Duplicates of a problem stay "
        "in the same split, and so do rows with the same `problem_group`.",
    )
    seed: NonNegativeInt = define_key(
        0, "This is the random seed of `holdout` and `limit`, which do not depend on `train.seed` or the row order."
    )
    root: LocalPath | None = define_key(None, "This directory contains local copies of named datasets.")
    by_pass_rate: NonEmptyString | None = define_key(
        None,
        "Curriculum sampling tracks a pass rate for each value of this column, or for each problem if it is "
        "`problem`. Categories whose groups are neither all correct nor all incorrect are sampled more often.",
    )
    template: NonEmptyString = define_key(
        "{problem}",
        "This is the prompt template. Multiple-choice options follow the problem, unless it has `{options}`. `{NAME}` "
        "is replaced by the row's column of that name, unless it is a gold answer, a target or the argument of a LaTeX "
        "command. `\\n` is a newline. Other braces are unchanged.",
    )
    target: NonEmptyString | None = define_key(
        None,
        "This template builds the SFT target from columns, as in `The answer is \\boxed{answer}.` Other algorithms "
        "ignore it.",
    )
    system: NonEmptyString | None = define_key(None, "This is the system prompt.")
    shots: FewShotExamples | None = define_key(
        None,
        "Up to 64 few-shot examples come from a source or a list of `{problem: ..., solution: ...}`. They become chat "
        "turns, or paragraphs. With plain-text prompts, also set `rollout.stop`.",
    )
    meta_tokens: bool = define_key(
        False,
        "If true, each problem is prefixed with a type tag inferred from its text: `[equation]`, `[quadratic]`, "
        "`[word_problem]` or `[multi_step]`. The tags are ordinary text, not special tokens.",
    )
    chat: bool | None = define_key(
        None,
        "If true, the chat template is applied to every prompt. If false, it is never applied, and messages become "
        "paragraphs. If null, it is applied to messages, to a `problem` if the model has a chat template, and not to "
        "a text `prompt`.",
    )
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(check_template_kwargs)] | None = define_key(
        None,
        "These variables are passed to the chat template, as in `{enable_thinking: false}`. A row's column of this "
        "name overrides them.",
    )
    max_prompt_tokens: PositiveInt | None = define_key(
        None,
        "This is the maximum prompt length in tokens. The model's context length minus `max_tokens` is always a limit.",
    )
    max_length: Annotated[PositiveInt, Field(gt=1)] | None = define_key(
        None,
        "This is the maximum sequence length of an SFT, pretraining or DPO example, within the model's context length.",
    )
    drop_long: bool = define_key(
        False,
        "If true, rows over a length limit are filtered out and counted, instead of raising an error. Rows are never "
        "truncated.",
    )
    drop_unanswered: bool = define_key(
        False,
        "If true, rows without a usable gold answer are filtered out and counted, instead of raising an error. That "
        "covers a missing answer, a placeholder such as `proof`, a value that a spreadsheet corrupted, and a row of "
        "totals. The filter applies after `limit` and `holdout`.",
    )

    @property
    def has_eval(self) -> bool:
        """Whether there is an evaluation dataset or a validation split."""
        return bool(self.eval or self.holdout)


def _format_callable_name(function: Callable[..., Any]) -> str:
    """Return FILE:NAME, or NAME for a built-in reward. FILE is informational, and may be a notebook's pseudo-file."""
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, Reward) and function.is_builtin:
        return name
    return f"{function.__code__.co_filename if inspect.isfunction(function) else '?'}:{name}"


class RewardConfig(NamedSection):
    """One item of `rewards`. Extra keys are the options of the reward function."""

    model_config = ConfigDict(extra="allow")
    name: NonEmptyString = define_key(
        ..., "The reward function is a built-in name or `file.py:function`. From Python, it can be any callable."
    )
    weight: Annotated[float, BeforeValidator(reject_boolean)] = define_key(
        1.0, "This is the reward's weight in the total. A reward with weight 0 is only logged."
    )
    label: NonEmptyString | None = define_key(
        None, "Metrics and gates refer to the reward by this label. If null, it is the function's name."
    )
    gate: NonEmptyString | None = define_key(
        None, "The reward is called only if the earlier reward with this label is positive. Otherwise it is 0."
    )
    when: dict[str, Annotated[list[Any], BeforeValidator(ensure_list)]] = define_key(
        {}, "The reward applies only to rows that match this filter, which maps columns to a value or a list of values."
    )
    timeout: PositiveFloat | None = define_key(
        None, "The reward runs in a worker process with this timeout in seconds. A sample that times out ranks last."
    )
    function: Callable[..., Any] | None = Field(default=None, exclude=True)  # passed from Python
    stored_digest: str | None = Field(default=None, exclude=True)  # the digest of `function`, set by run/migrations.py

    @property
    def effective_label(self) -> str:
        """The name by which metrics and gates refer to this reward."""
        return self.label or self.name.rpartition(":")[2]

    @model_validator(mode="before")
    @classmethod
    def _expand_function(cls, value: Any) -> Any:
        settings = {"name": value} if callable(value) or isinstance(value, str) else value
        name = settings.get("name") if isinstance(settings, dict) else None
        if isinstance(name, partial) and isinstance(name.func, Reward) and name.func.is_builtin:
            name = name.func.using(**name.keywords)  # as call arguments, the options would be read as dataset columns
        if callable(name):
            return settings | {"name": _format_callable_name(name), "function": name}
        return settings | {"name": resolve_function_path(name)} if isinstance(name, str) else settings


def _label_duplicate_callables(rewards: list[RewardConfig]) -> list[RewardConfig]:
    """Number the unlabelled custom callables that repeat a label, as lambdas do: `<lambda>`, `<lambda>_2`."""
    labelled: list[RewardConfig] = []
    reserved_labels = {reward.effective_label for reward in rewards}
    for reward in rewards:
        is_custom_callable = reward.function is not None and ":" in reward.name
        is_duplicate = any(earlier.effective_label == reward.effective_label for earlier in labelled)
        if is_custom_callable and is_duplicate and reward.label is None:
            candidates = (f"{reward.effective_label}_{number}" for number in itertools.count(2))
            label = next(label for label in candidates if label not in reserved_labels)
            reserved_labels.add(label)
            reward = reward.model_copy(update={"label": label})
        labelled.append(reward)
    return labelled


def _parse_stop_string(value: Any) -> Any:
    """Decode escapes, and restore the item of `[Question:]`, which YAML parses as a mapping."""
    if isinstance(value, dict) and list(value.values()) == [None]:
        value = f"{next(iter(value))}:"
    return decode_escapes(value) if isinstance(value, str) else value


def _validate_server_address(address: str) -> str:
    if not re.fullmatch(r"https?://[^@\s]+|cpu|cuda:\d+(,\d+)*", address):
        raise ValueError("should be a URL without a password, or devices to start a server on, such as 'cuda:2,3'")
    return address


StopStrings = Annotated[StringList, BeforeValidator(lambda value: list(map(_parse_stop_string, ensure_list(value))))]
ServerAddresses = Annotated[
    list[Annotated[str, AfterValidator(_validate_server_address)]], BeforeValidator(ensure_list)
]


class RolloutConfig(ConfigSection):
    """The `rollout` section: the inference engine and the sampling parameters of training."""

    engine: Literal["auto", "local", "vllm"] = define_key(
        "auto",
        "The inference engine is `local` or `vllm`. `auto` selects vLLM if it is installed, there is a GPU, the "
        "algorithm uses rollouts, the model is not quantized, and vLLM supports the model, its LoRA and the "
        "temperature.",
    )
    group_size: PositiveInt = define_key(
        8, "The group size is the number of completions sampled per prompt (TRL's `num_generations`)."
    )
    initial_group_size: Annotated[PositiveInt, Field(ge=2)] | None = define_key(
        None,
        "Two-stage sampling draws this many completions of a prompt first, and the rest of its group only if their "
        "rewards differ. It lowers the weight of very easy and very hard problems. Null draws the whole group.",
    )
    max_tokens: PositiveInt = define_key(512, "This is the maximum completion length in tokens.")
    temperature: NonNegativeFloat = define_key(
        1.0,
        "This is the sampling temperature, which the learner also applies to its logits. Training has no top-k or "
        "top-p, because they would bias the gradient; evaluation has both.",
    )
    stop: StopStrings = define_key(
        [],
        "These stop strings end a completion, and are included in it. The model's EOS tokens always end it. `\\n`, "
        "`\\r` and `\\t` are control characters in any quoting, unless they start a LaTeX command.",
    )
    max_rows: PositiveInt | None = define_key(
        None,
        "This is the maximum batch size of the local engine, in sequences. If null, it depends on free memory, up to "
        "128 on a CPU and 512 on a GPU.",
    )
    servers: ServerAddresses = define_key(
        [], "Rollouts run on these vLLM servers. Each is a URL, or the devices on which to start a server."
    )
    max_staleness: NonNegativeInt = define_key(
        0,
        "This is the most steps by which a trained token's sampling weights may lag. Above 0, rollouts are "
        "asynchronous: the engine also samples the batches of that many later steps, across weight syncs.",
    )
    sync: Literal["auto", "files", "broadcast"] = define_key(
        "auto", "The weight sync sends full weights to servers by `broadcast` or through `files`."
    )
    fold_adapter: bool | None = define_key(
        None,
        "If true, the weight sync merges the LoRA adapter into the base weights that it sends to vLLM. If null, it "
        "does so except for an fp32 server on a CPU. False sends less data, but in 16 bits vLLM's LoRA layers lose "
        "part of a small adapter's effect.",
    )
    tensor_parallel: PositiveInt = define_key(
        1, "This is the tensor parallel size: the number of ranks that share one colocated vLLM engine."
    )
    vllm: dict[str, Any] = define_key(
        {},
        "These extra engine arguments are passed to vLLM. For a colocated engine, `kv_cache_memory_bytes` or "
        "`gpu_memory_utilization` overrides the planned KV cache size, and `enable_sleep_mode` overrides whether it "
        "sleeps during the update.",
    )


class TrainConfig(ConfigSection):
    """The `train` section: run length, optimizer, checkpoints, sharding and the limits that abort a run."""

    steps: PositiveInt | None = define_key(
        None,
        "The run length is this number of training steps. Set exactly one of `steps`, `epochs` and `completions`; a "
        "later layer that sets one unsets the others.",
    )
    epochs: PositiveFloat | None = define_key(
        None,
        "The run length is this number of epochs over the training data. With dynamic sampling and either `epochs` or "
        "`completions`, keys that are measured in steps count rollout batches.",
    )
    completions: PositiveInt | None = define_key(
        None, "The run length is this total number of completions, including those that dynamic sampling discards."
    )
    prompts: PositiveInt = define_key(8, "This is the global batch size: prompts per step, summed over all ranks.")
    lr: NonNegativeFloat = define_key(1e-5, "This is the peak learning rate of AdamW.")
    schedule: Literal["constant", "linear", "cosine"] = define_key(
        "constant", "The learning rate schedule is `constant`, or `linear` or `cosine` decay to 0."
    )
    warmup_steps: NonNegativeInt = define_key(0, "The learning rate warmup rises from 0 over this many steps.")
    weight_decay: NonNegativeFloat = define_key(0.0, "This is AdamW's weight decay. It applies only to matrices.")
    max_grad_norm: PositiveFloat | None = define_key(
        1.0, "Gradient clipping limits the global gradient norm to this value. Null disables it."
    )
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = define_key(
        0, "This is the random seed of the data order, of sampling and of a new adapter's initialization."
    )
    shuffle: bool = define_key(True, "If true, the training data is shuffled at every epoch.")
    save_every: PositiveInt | None = define_key(
        50, "This is the checkpoint interval in steps. If null, a checkpoint is saved only at the end."
    )
    keep_last: PositiveInt | None = define_key(
        2,
        "Checkpoint retention keeps this many of the latest checkpoints, or all if null. A resume that does not set it "
        "uses the run's stored value.",
    )
    keep_best: NonNegativeInt = define_key(
        1,
        "Checkpoint retention also keeps this many of the best checkpoints by `eval.best`. A resume that does not set "
        "it uses the run's stored value.",
    )
    use_best: bool = define_key(False, "If true, `model/` is the best checkpoint instead of the last.")
    zero_stage: Literal[0, 1, 2, 3] | None = define_key(None, "A ZeRO stage of 1, 2 or 3 enables DeepSpeed sharding.")
    offload: Literal["optimizer", "all"] | None = define_key(
        None, "CPU offload covers the optimizer state with `optimizer`, and under ZeRO-3 also the weights with `all`."
    )
    zero_options: dict[str, Any] = define_key(
        {}, "These extra keys go into DeepSpeed's `zero_optimization` section, if a ZeRO stage is set."
    )
    reduce_once: bool | None = define_key(
        None,
        "If true, ZeRO-2 and 3 reduce the gradient once per update and not per micro-batch, which needs an unsharded "
        "fp32 gradient on each rank. If null, they do so when that takes at most 2 GiB and nothing is offloaded.",
    )
    timeout: PositiveFloat = define_key(
        1800.0, "This is the timeout in seconds for a collective operation or a response from a vLLM server."
    )
    token_budget: PositiveInt | None = define_key(
        None,
        "This is the maximum number of tokens per micro-batch, over which gradients are accumulated. If null, it is "
        "1,280 on a CPU or 8,192 on a GPU (4,096 for a hidden size above 2,048, except under ZeRO-3), plus twice the "
        "longest prompt. It affects speed and memory, never the gradient.",
    )
    checkpoint_activations: bool | None = define_key(
        None, "If true, gradient (activation) checkpointing is on. If null, it is on only when free memory requires it."
    )
    max_logprob_gap: PositiveFloat | None = define_key(
        None,
        "The run aborts if the mean log-probability mismatch between the engine and the learner exceeds this. If null, "
        "the limit depends on the dtype.",
    )
    max_reward_failures: Annotated[PositiveFloat, Field(le=1)] = define_key(
        0.1, "The run aborts if the reward failure rate over the samples of ten steps exceeds this fraction."
    )
    reward_abort_timeout: PositiveFloat | None = define_key(
        DEFAULT_ABORT_TIMEOUT,
        "The run saves a checkpoint and aborts if one call of a custom reward exceeds this timeout in seconds. It does "
        "not apply to a reward that has a `timeout`. Null disables it.",
    )


class EvalConfig(ConfigSection):
    """The `eval` section: sampling parameters, grading and metrics of held-out evaluation."""

    every: PositiveInt | None = define_key(
        None, "This is the evaluation interval in steps. A run always evaluates before and after training."
    )
    samples: PositiveInt = define_key(1, "This many completions are sampled per problem, as for pass@k.")
    temperature: NonNegativeFloat | None = define_key(
        None, "This is the sampling temperature, and 0 is greedy decoding. If null, it is `rollout.temperature`."
    )
    max_tokens: PositiveInt | None = define_key(
        None, "This is the maximum completion length in tokens. If null, it is `rollout.max_tokens`."
    )
    top_k: PositiveInt | None = define_key(
        None, "Top-k sampling keeps this many tokens, as in transformers. A model's generation config is never used."
    )
    top_p: Annotated[UnitInterval, Field(gt=0)] = define_key(
        1.0, "Top-p (nucleus) sampling keeps this probability mass, as in transformers. 1 disables it."
    )
    repetition_penalty: PositiveFloat = define_key(
        1.0, "This is the repetition penalty, as in transformers. 1 disables it."
    )
    rules: Rules | None = define_key(
        None, "The answer checker uses these rules. If null, it uses the `rules` of the first reward that has any."
    )
    by: StringList = define_key([], "Metrics are also grouped by each of these columns.")
    text: SourceConfig | None = define_key(
        None, "The language modelling loss on this source's `text` column measures forgetting."
    )
    endpoint: Endpoint | None = define_key(
        None, "`grpo eval` evaluates this OpenAI-compatible endpoint instead of a local model."
    )
    judge: Endpoint | None = define_key(
        None, "This endpoint is the LLM judge for `judge_answers`, `rubric` and `error_classes`."
    )
    judge_answers: bool = define_key(False, "If true, the judge grades the answers that the checker cannot decide.")
    rubric: dict[NonEmptyString, NonEmptyString] = define_key(
        {},
        "The judge scores each completion from 1 to 5 on each criterion of this rubric, `{name: description}`. In "
        "`grpo eval`, problems then need no gold answer.",
    )
    error_classes: StringList = define_key(
        [],
        "The judge assigns each incorrect completion to one of these error classes, such as "
        "`[partial fill, symbol, derivation, other]`.",
    )
    accuracy: bool | None = define_key(
        None,
        "If true, evaluation computes accuracy with the maths checker. If null, a supervised run does so if the rows "
        "have answers, and any other run if a built-in reward reads the gold answer or the dataset is built in.",
    )
    kl: bool = define_key(
        False,
        "If true, a run's evaluations measure the KL divergence from the initial model on their samples, which needs a "
        "copy of the trainable weights.",
    )
    best: NonEmptyString | None = define_key(
        None,
        "This held-out metric selects the best checkpoint: `accuracy`, `loss`, `reward` (the weighted total) or a "
        "reward's label. If null, it is the validation loss if there is one, else the accuracy, else the reward.",
    )


TEXT_TASKS = ("book", "knowledge", "arithmetic", "general")
DERIVE_TASKS = {
    "pretrain": TEXT_TASKS,
    "sft": ("solve", "controlled", "analogy", "correct"),
    "dpo": ("prefer", "prefer_writing"),
}


class DeriveConfig(ConfigSection):
    """The `derive` section: generates a stage's training rows from the problems of data.train."""

    tasks: StringList | None = define_key(
        None, "Training rows are generated for these tasks. If null, all tasks that suit the algorithm are used."
    )
    books: Sources | None = define_key(None, "These sources provide the `text` corpus of the task `book`.")
    general: Sources | None = define_key(None, "These sources provide the `text` corpus of the task `general`.")
    attempted: PositiveInt = define_key(1000, "The model attempts a seeded random sample of this many problems.")
    attempts_by: ModelName | None = define_key(
        None, "This other model or run generates the attempts whose errors are corrected."
    )
    held_out: NonNegativeInt = define_key(
        0, "This many problem-writing prompts are built from `data.eval`, and evaluated as the held-out set `writing`."
    )


class LogConfig(ConfigSection):
    """The `log` section: sample logging and experiment tracking."""

    groups: PositiveInt = define_key(1, "This many groups of completions per step are logged to `samples.jsonl`.")
    wandb: NonEmptyString | None = define_key(
        None, "Metrics are logged to this wandb PROJECT or ENTITY/PROJECT. If null, no result is sent anywhere."
    )
