"""grpo.Trainer, driven from Python as in a notebook."""

import copy
import json
import random
import signal
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.errors import InputError, StopRequested, TrainingError
from tests.helpers.models import read_jsonl, write_jsonl

ROWS = [{"prompt": f"what is {number}?", "target": 7} for number in range(12)]
EVAL_ROWS = [{"prompt": f"what is {number}?", "target": 7} for number in range(20, 24)]
INPUT_IDS = torch.tensor([[5, 6, 7, 8]])


def mean_token_id(completion_ids, target, **kwargs):
    return [sum(ids) / len(ids) / 100 for ids in completion_ids]


def noisy_reward(completions, **kwargs):
    return [random.random() for _ in completions]


@pytest.fixture
def create_trainer(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainers = []

    def create(output_dir="run", **arguments):
        defaults = {
            "model": tiny(),
            "train_dataset": ROWS,
            "rewards": [mean_token_id],
            "model.dtype": "float32",
            "rollout": {"group_size": 4, "max_tokens": 6},
            "train": {"steps": 4, "prompts": 3, "lr": 1e-2},
        }
        trainers.append(grpo.Trainer(output_dir=output_dir, **defaults | arguments))
        return trainers[-1]

    yield create
    for trainer in trainers:
        trainer.close()


class EventRecorder(grpo.Callback):
    def __init__(self):
        self.events = []

    def on_train_begin(self, trainer):
        self.events.append("begin")

    def on_batch(self, trainer, batch):
        episodes = [episode for group in batch.groups for episode in group.episodes]
        assert all(episode.loss_mask.all() and episode.reward is not None for episode in episodes)
        assert {version for episode in episodes for version in episode.weight_versions} == {trainer.progress.steps}

    def on_update(self, trainer, metrics):
        self.events.append("update")

    def on_step_end(self, trainer, metrics):
        self.events.append(f"step {metrics['step']}")

    def on_evaluate(self, trainer, metrics):
        self.events.append(f"evaluate {metrics['step']}")

    def on_save(self, trainer, path):
        self.events.append(path.name)

    def on_train_end(self, trainer):
        self.events.append("end")


@torch.no_grad()
def compute_logits(model):
    return model(INPUT_IDS).logits


def read_losses(path):
    return [(line["reward"], line["loss"], line["grad_norm"]) for line in read_jsonl(Path(path) / "metrics.jsonl")]


def read_summary(path="run"):
    return json.loads((Path(path) / "summary.json").read_text())


def test_step_loop_with_callback_evaluates_generates_and_saves_for_peft(create_trainer, tiny):
    recorder, config = EventRecorder(), LoraConfig(r=4, target_modules=r".*\.(q|v)_proj", use_rslora=True)
    arguments = {"train_dataset": Dataset.from_list(ROWS), "eval_dataset": EVAL_ROWS, "peft_config": config}
    with create_trainer(callbacks=[recorder], **arguments) as trainer:
        returned = [trainer.step() for _ in range(2)]
        metrics = trainer.evaluate()
        texts = trainer.generate(["what is 1?", "what is 2?"], temperature=0)
        trainer.save_model("saved")
        expected_logits = compute_logits(trainer.model)
        inputs = trainer.tokenizer("what is 2?", return_tensors="pt")["input_ids"]
    assert recorder.events == [
        *("begin", "evaluate 0", "update", "step 1", "update", "step 2", "evaluate 2", "step-000002", "end")
    ]
    assert [(line["reward"], line["loss"], line["grad_norm"]) for line in returned] == read_losses("run")
    assert metrics["reward"] == metrics["rewards/mean_token_id/mean"] > 0 and "accuracy" not in metrics
    assert read_summary()["status"] == "stopped: closed after step 2"
    for directory in ("saved", "run/model"):
        loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny()), directory)
        torch.testing.assert_close(compute_logits(loaded), expected_logits)
    assert not torch.allclose(expected_logits, compute_logits(AutoModelForCausalLM.from_pretrained(tiny())))
    greedy_ids = loaded.generate(inputs, max_new_tokens=6, do_sample=False)[0, inputs.shape[1] :]
    assert texts[1] == trainer.tokenizer.decode(greedy_ids, skip_special_tokens=True)


def test_evaluating_generating_and_resuming_leave_training_unchanged(create_trainer):
    arguments = {"rewards": [noisy_reward], "eval_dataset": EVAL_ROWS}
    create_trainer("whole", **arguments).train()
    trainer = create_trainer(**arguments)
    for _ in range(2):
        trainer.step()
        trainer.evaluate()
        trainer.generate("what is 3?")
    resumed = create_trainer(**arguments)  # closes the first, which saves
    assert resumed.progress.steps == 2
    assert resumed.train()["status"] == "finished"
    assert read_losses("run") == read_losses("whole")
    with pytest.raises(InputError, match="This trainer is closed"):
        trainer.step()


def test_gold_of_any_type_is_evaluated_and_logged(create_trainer):
    rows = [row | {"answer": {"path": Path("a"), "numbers": {1, 2}}} for row in ROWS]
    summary = create_trainer(train_dataset=rows[:8], eval_dataset=rows[8:]).train()
    assert summary["eval_after"]["reward"] > 0 and "numbers" in str(read_jsonl(Path("run/samples.jsonl"))[0]["gold"])


def test_finished_run_stays_finished_when_it_is_opened_to_generate(create_trainer):
    create_trainer().train()
    trainer = create_trainer()
    assert trainer.generate("what is 3?", seed=1) == trainer.generate("what is 3?", seed=1)
    assert len({trainer.generate("what is 3?")[0] for _ in range(4)}) > 1
    with pytest.raises(InputError, match="generate got top_p=2"):
        trainer.generate("what is 3?", top_p=2)
    assert read_summary()["status"] == "finished"


def test_request_stop_ends_training_with_the_best_model(create_trainer):
    def stop_early(trainer, metrics):
        if metrics["step"] == 2:
            trainer.request_stop()

    settings = {"eval.every": 1, "eval.best": "mean_token_id", "train.use_best": True}
    summary = create_trainer(eval_dataset=EVAL_ROWS, callbacks=[stop_early], **settings).train()
    best = max(summary["evals"][1:], key=lambda result: result["reward"])
    assert (summary["status"], summary["steps"], summary["eval_after"]["step"]) == ("finished", 2, 2)
    assert summary["model_from"] == f"step-{best['step']:06}"
    create_trainer(eval_dataset=EVAL_ROWS, **settings).close()
    assert (read_summary()["status"], read_summary()["eval_after"]["step"]) == ("finished", 2)


def test_steps_past_the_length_need_a_constant_schedule(create_trainer):
    trainer = create_trainer(**{"train.steps": 1})
    assert [trainer.step()["step"] for _ in range(3)] == [1, 2, 3]
    assert create_trainer(**{"train.steps": 1}).progress.steps == 3
    decaying = create_trainer("decaying", **{"train.steps": 1, "train.schedule": "linear"})
    decaying.step()
    with pytest.raises(InputError, match=r"train\.schedule=linear"):
        decaying.step()


def test_trainer_continues_after_ctrl_c(create_trainer):
    def interrupt(trainer, metrics):
        if metrics["step"] == 1:
            signal.raise_signal(signal.SIGINT)

    create_trainer("whole").train()
    trainer = create_trainer(callbacks=[interrupt])
    with pytest.raises(StopRequested):
        trainer.train()
    assert Path("run/checkpoints/step-000001").is_dir()
    assert trainer.train()["status"] == "finished" and read_losses("run") == read_losses("whole")


def test_edited_weights_reach_generation_and_evaluation_after_a_sync(create_trainer):
    trainer = create_trainer(eval_dataset=EVAL_ROWS, lora=None)
    texts, reward = trainer.generate("what is 3?", temperature=0), trainer.evaluate()["reward"]
    trainer.model.model.norm.weight.data *= -10
    trainer.sync_weights()
    assert trainer.generate("what is 3?", temperature=0) != texts and trainer.evaluate()["reward"] != reward
    trainer.step()
    trainer.sync_weights()
    with pytest.raises(InputError, match="use save_model"):
        trainer.save_checkpoint()


def test_interrupted_update_is_never_saved(create_trainer):
    class FailingCallback(grpo.Callback):
        def on_update(self, trainer, metrics):
            if trainer.progress.steps == 1:
                trainer.save_checkpoint()

    trainer = create_trainer(callbacks=[FailingCallback()])
    with pytest.raises(InputError, match="call this from on_step_end"):
        trainer.train()
    with pytest.raises(TrainingError, match="The update of step 2 was interrupted"):
        trainer.step()
    trainer.close()
    assert not Path("run/checkpoints").exists()


@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_exception_in_the_users_loop_saves_the_steps(create_trainer, error_type):
    with pytest.raises(error_type), create_trainer() as trainer:
        trainer.step()
        raise error_type
    assert create_trainer().progress.steps == 1


def test_exception_in_on_batch_saves_the_earlier_steps(create_trainer):
    class FailingCallback(grpo.Callback):
        def on_batch(self, trainer, batch):
            if trainer.progress.steps == 2:
                raise KeyError("typo")

    settings = {"data.by_pass_rate": "problem"}
    create_trainer("whole", **settings).train()
    with pytest.raises(KeyError), create_trainer(callbacks=[FailingCallback()], **settings) as trainer:
        trainer.train()
    resumed = create_trainer(**settings)
    assert resumed.progress.steps == 2
    resumed.train()
    assert read_losses("run") == read_losses("whole")


def test_signal_during_a_step_saves_before_step_returns(create_trainer):
    trainer = create_trainer(callbacks=[lambda trainer, metrics: signal.raise_signal(signal.SIGTERM)])
    with pytest.raises(StopRequested):
        trainer.step()
    assert Path("run/checkpoints/step-000001").is_dir()


def test_evaluation_after_a_checkpoint_survives_a_resume(create_trainer):
    settings = {"eval_dataset": EVAL_ROWS, "train.save_every": 1}
    trainer = create_trainer(**settings)
    trainer.step()
    expected = trainer.evaluate()["reward"]
    resumed = create_trainer(**settings)
    assert [result["step"] for result in resumed.summary["evals"]] == [0, 1]
    assert resumed.summary["evals"][1]["reward"] == expected and len(read_jsonl(Path("run/eval_samples.jsonl"))) == 8


def test_reward_that_fails_on_every_evaluation_sample_stops_the_run(create_trainer):
    def compare_first_two(completions):
        return [float(len(completions[0]) > len(completions[1]))] * len(completions)

    with pytest.raises(TrainingError, match=r"eval\.samples=1"):
        create_trainer(eval_dataset=EVAL_ROWS, rewards=[compare_first_two]).train()


def test_eval_dataset_maps_labels_to_rows_and_files(create_trainer):
    datasets = {"file": write_jsonl(Path("rows.jsonl"), EVAL_ROWS[:1]), "rows": EVAL_ROWS[1:]}
    sets = create_trainer(eval_dataset=datasets).evaluate()["sets"]
    assert {label: result["n"] for label, result in sets.items()} == {"file": 1, "rows": 3}


@pytest.mark.parametrize("has_adapter", [False, True])
def test_loaded_model_is_trained_in_place_and_its_run_resumes(create_trainer, tiny, has_adapter):
    edited = AutoModelForCausalLM.from_pretrained(tiny())
    edited.model.norm.weight.data *= 1.5

    def create(step_count, base=edited):
        model, settings = copy.deepcopy(base), {"train.steps": step_count}
        if has_adapter:
            model = get_peft_model(model, LoraConfig(r=2))
        else:
            settings["lora"] = None
        return model, create_trainer(model=model, tokenizer=AutoTokenizer.from_pretrained(tiny()), **settings)

    model, trainer = create(1)
    trainer.train()
    assert not torch.allclose(compute_logits(model), compute_logits(edited))
    model, trainer = create(2)
    assert trainer.progress.steps == 1
    trainer.train()
    trainer.close()
    if has_adapter:
        loaded = PeftModel.from_pretrained(copy.deepcopy(edited), "run/model")
    else:
        loaded = AutoModelForCausalLM.from_pretrained("run/model")
    torch.testing.assert_close(compute_logits(loaded), compute_logits(model))
    assert grpo.evaluate(model="run", data={"eval": {"name": "arithmetic", "size": 2}})["status"] == "finished"
    assert not list(Path().glob(".grpo-*"))
    edited.model.norm.weight.data *= 2
    with pytest.raises(InputError, match=r"model\.name has other content"):
        create(3)


def test_supervised_trainer_starts_an_engine_to_generate(create_trainer):
    rows = [{"prompt": row["prompt"], "completion": "7"} for row in ROWS]
    trainer = create_trainer(train_dataset=rows, algorithm="sft", rewards=None, lora=None, **{"train.steps": 15})
    assert trainer.generate("what is 1?", temperature=0) != ["7"]
    trainer.train()
    assert trainer.generate(["what is 1?", {"prompt": "what is 2?"}], temperature=0) == ["7", "7"]


class MisspelledCallback(grpo.Callback):
    def on_step_ended(self, trainer, metrics):
        pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"callbacks": [MisspelledCallback()]}, "on_step_ended would never be called"),
        ({"callbacks": [EventRecorder]}, "must be an instance of grpo.Callback"),
        ({"peft_config": LoraConfig(use_dora=True)}, "use_dora"),
        ({"peft_config": LoraConfig(), "lora.rank": 2}, "peft_config and lora.rank"),
        ({"eval_dataset": EVAL_ROWS, "eval.best": "typo"}, "It can be: reward, mean_token_id"),
        ({"eval_dataset": [{"prompt": "what is 99?"}]}, "cannot score the evaluation set eval.*needs `target`"),
        ({"dry_run": True}, "grpo.train"),
    ],
)
def test_invalid_argument_is_refused_by_name(create_trainer, arguments, message):
    with pytest.raises(InputError, match=message):
        create_trainer(**arguments)
    assert not Path("run").exists()
