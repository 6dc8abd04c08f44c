"""grpo.trl: its classification of TRL's settings, callbacks, checkpoints and the methods that scripts call."""

import dataclasses
import inspect
import json
import math
import runpy
import signal
import sys

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig, EarlyStoppingCallback, TrainerCallback
from trl.trainer.async_grpo_config import AsyncGRPOConfig

import grpo.trl
from grpo.config import load_recipe
from grpo.errors import InputError, StopRequested, TrainingError
from grpo.learner.logprobs import ImportanceCorrection
from grpo.trl import GRPOConfig, GRPOTrainer, fields, overrides
from grpo.trl.batching import BatchPlan
from grpo.trl.reward_funcs import convert_reward_funcs
from tests.helpers.models import compute_relative_error, load_transformers_model, make_tokenizer
from tests.helpers.processes import ROOT, build_train_command, run_process

DATASET = Dataset.from_list([{"prompt": f"what is {n}+1?"} for n in range(7)])
SETTINGS = {"bf16": False, "use_cpu": True, "num_generations": 4, "max_completion_length": 8, "learning_rate": 1e-2}


def count_digits(completions, **_):
    return [float(sum(map(str.isdigit, text))) for text in completions]


@pytest.fixture
def make_trainer(tiny, tmp_path):
    """Return a function that sends each keyword argument to GRPOTrainer if it is a parameter, else to GRPOConfig."""

    def create_trainer(trainer_class=GRPOTrainer, **settings):
        arguments = {name: settings.pop(name) for name in inspect.signature(GRPOTrainer).parameters if name in settings}
        args = GRPOConfig(**SETTINGS | {"output_dir": str(tmp_path / "out"), "max_steps": 4} | settings)
        defaults = {"model": tiny(), "reward_funcs": count_digits, "args": args, "train_dataset": DATASET}
        return trainer_class(**defaults | {"peft_config": LoraConfig(r=4)} | arguments)

    return create_trainer


def flatten_weights(model):
    return torch.cat([parameter.detach().flatten() for name, parameter in model.named_parameters() if "lora_" in name])


def test_every_config_field_is_classified_exactly_once():
    classes = [fields.HONOURED_FIELDS, fields.SUPPORTED_VALUES, fields.NO_EFFECT_FIELDS, fields.UNSUPPORTED_FIELDS]
    classified = sorted(name for names in classes for name in names)
    assert classified == sorted(field.name for field in dataclasses.fields(GRPOConfig))


def test_constructor_has_trls_parameters_and_defaults():
    def list_parameters(trainer_class):
        return [(name, parameter.default) for name, parameter in inspect.signature(trainer_class).parameters.items()]

    assert list_parameters(GRPOTrainer) == list_parameters(trl.GRPOTrainer)
    assert GRPOConfig is trl.GRPOConfig


@pytest.mark.parametrize("name", [*fields.UNSUPPORTED_FIELDS, *fields.SUPPORTED_VALUES])
def test_unsupported_field_value_is_rejected_by_name(name):
    args = GRPOConfig(**SETTINGS)
    fields.check_config_fields(args)
    setattr(args, name, "other")
    with pytest.raises(InputError, match=rf"^GRPOConfig\.{name}='other' is not supported"):
        fields.check_config_fields(args)


def test_asynchronous_config_is_rejected_with_its_equivalent():
    with pytest.raises(InputError, match="'max_staleness': 2"):
        fields.check_config_fields(AsyncGRPOConfig("unused", use_cpu=True, bf16=False, max_staleness=2))


def test_unknown_field_is_accepted_only_at_its_default():
    config_class = dataclasses.make_dataclass("NewerConfig", [("new_option", int, 1)], bases=(GRPOConfig,))
    fields.check_config_fields(config_class(**SETTINGS))
    with pytest.raises(InputError, match="new_option=2"):
        fields.check_config_fields(config_class(**SETTINGS, new_option=2))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"tools": [count_digits]}, "tools"),
        ({"rollout_func": count_digits}, "rollout_func"),
        ({"environment_factory": dict}, "environment_factory"),
        ({"optimizers": (object(), None)}, "optimizers"),
        ({"peft_config": LoraConfig(use_dora=True)}, "use_dora"),
        ({"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}, "load_in_4bit"),
        ({"train_dataset": DATASET.to_iterable_dataset()}, "train_dataset"),
        ({"train_dataset": DATASET.rename_column("prompt", "problem")}, "`prompt` column"),
        ({"per_device_train_batch_size": 32}, "needs 8 prompts"),
        ({"reward_funcs": None}, "reward_funcs"),
        ({"reward_weights": [1.0, 2.0]}, "reward_weights"),
        ({"model_init_kwargs": {"rope_theta": 5}}, "rope_theta"),
        ({"gradient_accumulation_steps": 2, "steps_per_generation": 1}, "steps_per_generation"),
        ({"num_iterations": 2, "save_steps": 3}, "save_steps=3"),
        ({"num_iterations": 2, "eval_strategy": "steps", "eval_steps": 1, "eval_dataset": DATASET}, "eval_steps=1"),
        ({"eval_strategy": "steps"}, "eval_dataset"),
        ({"eval_strategy": "steps", "load_best_model_at_end": True, "eval_dataset": DATASET}, "metric_for_best_model"),
        ({"max_completion_length": None}, "max_completion_length"),
        ({"loss_type": "cispo", "importance_sampling_level": "sequence"}, "importance_sampling_level"),
        ({"trainer_class": type("Custom", (GRPOTrainer,), {"compute_loss": None})}, "compute_loss"),
    ],
)
def test_unsupported_argument_is_rejected_by_name(make_trainer, tmp_path, settings, name):
    with pytest.raises(InputError, match=name):
        make_trainer(**settings)
    assert not (tmp_path / "out").exists()


def test_router_loss_is_rejected_without_leaving_a_run_directory(make_trainer, tmp_path):
    with pytest.raises(InputError, match=r"router_aux_loss_coef=0\.1"):
        make_trainer(router_aux_loss_coef=0.1).train()
    assert not list((tmp_path / "out").iterdir())


def test_missing_trl_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(InputError, match=r"needs trl.*pip install .*trl"):
        runpy.run_path(grpo.trl.__file__)


def test_vllm_settings_are_translated(tiny):
    def translate(**settings):
        args = GRPOConfig(**SETTINGS, use_vllm=True, **settings)
        items = overrides.build_overrides(args, BatchPlan.from_config(args, len(DATASET))).items()
        return load_recipe("quickstart", items).rollout, overrides.build_importance_correction(args)

    rollout, correction = translate()
    assert (rollout.engine, rollout.vllm) == ("vllm", {"gpu_memory_utilization": 0.3})
    assert correction == ImportanceCorrection(per_sequence=True, masks_outliers=True, max_ratio=3.0)
    rollout, correction = translate(vllm_mode="server", vllm_server_host="a", vllm_importance_sampling_correction=False)
    assert (rollout.servers, correction) == (["http://a:8000"], None)
    bounds = {"vllm_importance_sampling_clip_min": 0.5, "vllm_importance_sampling_clip_max": None}
    _, correction = translate(vllm_importance_sampling_mode="token_truncate", **bounds)
    assert correction == ImportanceCorrection(min_ratio=0.5, max_ratio=math.inf)


def test_methods_of_a_typical_script(make_trainer, tiny, tmp_path, capsys):
    evaluation_sets = {"easy": DATASET.select([0, 1]), "hard": DATASET.select([2])}
    settings = {"eval_dataset": evaluation_sets, "save_steps": 1, "save_total_limit": 2}
    trainer = make_trainer(model=load_transformers_model(tiny()), processing_class=make_tokenizer(), **settings)
    result = trainer.train()
    trainer.log_metrics("train", result.metrics)
    trainer.save_metrics("train", result.metrics)
    trainer.save_metrics("eval", metrics := trainer.evaluate())
    trainer.save_state()
    trainer.save_model()

    output_dir = tmp_path / "out"
    assert "train_loss = " in capsys.readouterr().out
    assert metrics["eval_easy_reward"] == pytest.approx(metrics["eval_easy_rewards/count_digits/mean"])
    assert "eval_hard_completions/mean_length" in metrics
    assert json.loads((output_dir / "all_results.json").read_text()) == result.metrics | metrics
    assert json.loads((output_dir / "trainer_state.json").read_text())["global_step"] == result.global_step == 4
    assert sorted(path.name for path in output_dir.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]
    for directory in (output_dir, output_dir / "checkpoint-4"):
        saved = PeftModel.from_pretrained(load_transformers_model(tiny()), directory)
        assert torch.equal(flatten_weights(saved), flatten_weights(trainer.model))
    with pytest.raises(InputError, match="already run"):
        trainer.train()


@pytest.mark.parametrize("is_loaded", [False, True], ids=["name", "loaded"])
def test_resumed_run_equals_uninterrupted_run(make_trainer, tiny, tmp_path, is_loaded):
    def create_trainer(**overridden):
        settings = {"max_steps": 8, "steps_per_generation": 2, "per_device_train_batch_size": 4, "save_steps": 4}
        settings |= {"warmup_steps": 2, "logging_steps": 2, "peft_config": LoraConfig(r=4, lora_dropout=0.1)}
        return make_trainer(model=load_transformers_model(tiny()) if is_loaded else tiny(), **settings | overridden)

    expected = create_trainer()
    expected.train()
    resumed = create_trainer(output_dir=str(tmp_path / "resumed"))
    assert not torch.equal(flatten_weights(resumed.model), flatten_weights(expected.model))
    resumed.train(resume_from_checkpoint=tmp_path / "out" / "checkpoint-4")
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(expected.model))
    for name in ("step", "epoch", "loss", "learning_rate", "num_tokens"):
        assert [e[name] for e in resumed.state.log_history[:4]] == [e[name] for e in expected.state.log_history[:4]]
    assert create_trainer(max_steps=10).train(resume_from_checkpoint=True).global_step == 10
    assert create_trainer(max_steps=10).train(resume_from_checkpoint=True).metrics["train_steps_per_second"] == 0


def test_second_run_in_the_same_output_dir_starts_from_step_zero(make_trainer, tmp_path):
    make_trainer(max_steps=2).train()
    second = make_trainer(max_steps=2, logging_steps=1, learning_rate=0.5, save_only_model=True)
    second.train()
    assert [entry["learning_rate"] for entry in second.state.log_history[:2]] == [0.5, 0.25]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["checkpoint-2", "grpo-1", "grpo-2"]
    with pytest.raises(InputError, match="save_only_model"):
        make_trainer().train(resume_from_checkpoint=True)


def test_early_stopping_restores_the_best_checkpoint(make_trainer, tiny):
    def peak_at_step_two(completions, trainer_state, **_):
        return [value / 1000 - abs(trainer_state.global_step - 2) for value in count_digits(completions)]

    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1, "max_steps": 9}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "reward", "eval_on_start": True}
    callbacks = [EarlyStoppingCallback(early_stopping_patience=2)]
    trainer = make_trainer(reward_funcs=[peak_at_step_two], eval_dataset=DATASET, callbacks=callbacks, **settings)
    trainer.train()
    assert [entry["step"] for entry in trainer.state.log_history if "eval_reward" in entry] == [0, 1, 2, 3, 4]
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    best = PeftModel.from_pretrained(load_transformers_model(tiny()), trainer.state.best_model_checkpoint)
    assert torch.equal(flatten_weights(best), flatten_weights(trainer.model))


def test_control_flags_between_updates_of_one_batch(make_trainer, tmp_path):
    class RequestActions(TrainerCallback):
        def on_init_end(self, args, state, control, model, **_):
            assert isinstance(model, PeftModel)

        def on_step_end(self, args, state, control, **_):
            control.should_log = control.should_save = control.should_evaluate = state.global_step == 1
            control.should_training_stop = state.global_step == 4

    trainer = make_trainer(num_iterations=3, max_steps=9, eval_dataset=DATASET, callbacks=[RequestActions])
    assert trainer.train().global_step == 4
    log, evaluation, _ = trainer.state.log_history
    assert (log["step"], evaluation["step"]) == (1, 3) and "loss" in log and "eval_reward" in evaluation
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-3"]


def test_sigterm_writes_a_checkpoint_that_resumes(make_trainer):
    class SendSignal(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(StopRequested, match="checkpoint-2"):
        make_trainer(callbacks=[SendSignal]).train()
    resumed, expected = make_trainer(), make_trainer()
    resumed.train(resume_from_checkpoint=True)
    expected.train()
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(expected.model))


def test_dropout_applies_unless_disabled(make_trainer, caplog):
    def train_weights(dropout, **settings):
        trainer = make_trainer(peft_config=LoraConfig(r=4, lora_dropout=dropout), max_steps=2, **settings)
        trainer.train()
        return flatten_weights(trainer.model)

    expected = train_weights(0.0)
    assert torch.allclose(train_weights(0.5, disable_dropout=True), expected, atol=1e-5)
    assert not torch.allclose(train_weights(0.5), expected, atol=1e-3)
    assert "lora.dropout" not in caplog.text


def test_exception_in_a_reward_function_ends_the_run(make_trainer):
    def fail_on_one_prompt(prompts, **_):
        return [1 / ("0+1" not in prompt) for prompt in prompts]

    with pytest.raises(TrainingError, match="ZeroDivisionError"):
        make_trainer(reward_funcs=fail_on_one_prompt, shuffle_dataset=False).train()


@pytest.mark.parametrize("is_chat", [False, True], ids=["text", "chat"])
def test_reward_model_by_name_scores_like_trl(make_trainer, tiny, tmp_path, is_chat):
    path = str(tmp_path / "scorer")
    AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1).save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    prompts, completions = ["1+1?", "what is 2+2?"], ["2", "it is 4"]
    if is_chat:
        prompts = [[{"role": "user", "content": text}] for text in prompts]
        completions = [[{"role": "assistant", "content": text}] for text in completions]
    reference = make_trainer(trl.GRPOTrainer, reward_funcs=path)
    expected = reference._calculate_rewards([{}, {}], prompts, completions, [[], []])[:, 0].tolist()
    (reward,) = convert_reward_funcs([path], None, reference.args)
    assert reward["name"](prompts, completions) == pytest.approx(expected, abs=1e-5)

    trainer = make_trainer(reward_funcs=path, train_dataset=Dataset.from_dict({"prompt": prompts}), logging_steps=1)
    trainer.train()
    assert trainer.state.log_history[0]["rewards/scorer/std"] > 0


DISTRIBUTED_SCRIPT = """
import sys
from datasets import Dataset
from peft import LoraConfig
from grpo.trl import GRPOConfig, GRPOTrainer

def count_digits(completions, **_):
    return [float(sum(map(str.isdigit, text))) for text in completions]

dataset = Dataset.from_list({rows})
for checkpoint in (None, sys.argv[2] + "/checkpoint-2"):
    args = GRPOConfig(sys.argv[2], **{settings}, per_device_train_batch_size=2, max_steps=4, save_steps=2)
    trainer = GRPOTrainer(sys.argv[1], count_digits, args, dataset, peft_config=LoraConfig(r=4))
    trainer.train(checkpoint)
    trainer.save_model()
    trainer.close()
"""


@pytest.mark.parametrize(
    "launcher", [["--multi_gpu"], ["--config_file", ROOT / "launch" / "zero3.yaml"]], ids=["ddp", "zero3"]
)
def test_two_processes_train_and_resume_like_one(make_trainer, tiny, tmp_path, launcher):
    settings = SETTINGS | {"steps_per_generation": 2}
    script, output_dir = tmp_path / "script.py", tmp_path / "two_ranks"
    script.write_text(DISTRIBUTED_SCRIPT.format(rows=DATASET.to_list(), settings=settings))
    run_process(build_train_command(tiny(), output_dir, ranks=2, launcher=launcher, script=script))
    expected = make_trainer(per_device_train_batch_size=4, **settings)
    expected.train()
    actual = PeftModel.from_pretrained(load_transformers_model(tiny()), output_dir)
    assert compute_relative_error(flatten_weights(actual), flatten_weights(expected.model)) < 1e-3


def test_attribute_changes_apply_before_loading_and_are_rejected_after(make_trainer):
    def count_characters(completions, **_):
        return [float(len(text)) for text in completions]

    trainer = make_trainer(logging_steps=1)
    trainer.args.max_steps, trainer.reward_funcs[0] = 1, count_characters
    assert trainer.train().global_step == 1 and "rewards/count_characters/mean" in trainer.state.log_history[0]
    assert trainer.accelerator.is_main_process and isinstance(trainer.optimizer, torch.optim.AdamW)
    loaded = make_trainer()
    assert loaded.model is not None
    loaded.args.max_steps, loaded.train_dataset = 1, DATASET.select(range(4))
    with pytest.raises(InputError, match=r"args\.max_steps, train_dataset changed"):
        loaded.train()


def test_overridden_log_gets_every_entry_and_overridden_save_model_is_rejected(make_trainer):
    class LoggingTrainer(GRPOTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"extra": 1})

    class SavingTrainer(GRPOTrainer):
        def save_model(self, output_dir=None):
            pass

    trainer = make_trainer(LoggingTrainer, max_steps=2, logging_steps=1)
    trainer.train()
    assert [entry["extra"] for entry in trainer.state.log_history] == [1, 1, 1]
    with pytest.raises(InputError, match="overrides save_model"):
        make_trainer(SavingTrainer)


def test_evaluate_uses_weights_that_the_script_has_edited(make_trainer):
    trainer = make_trainer(eval_dataset=DATASET, peft_config=None)
    before = trainer.evaluate()["eval_reward"]
    trainer.model.model.norm.weight.data *= -10
    assert trainer.evaluate()["eval_reward"] != before
