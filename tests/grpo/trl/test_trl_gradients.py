"""grpo.trl against TRL. Each test trains with grpo.trl, and replays its completions through TRL's trainer."""

import copy
import re
import runpy
import sys
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl.trainer import grpo_trainer

import grpo.trl
from grpo.learner.learner import Learner
from grpo.trl.batching import draw_permutation
from tests.helpers.models import compute_relative_error, flatten_gradient

DOCS_PAGE = Path(__file__).parents[3] / "docs" / "trl.md"
EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_") and name != "on_prediction_step"]
# Columns with these names change the prompt in a recipe, but not in TRL.
EXTRA_COLUMNS = {"system": "be brief", "context": "a text", "problem": "why?", "options": ["a", "b"]}


class Recorder(TrainerCallback):
    """Records the events, the initial weights and each update's gradient."""

    def __init__(self, initial_weights=None):
        self.initial_weights, self.events, self.gradients = initial_weights, [], []
        for event in EVENTS:
            setattr(
                self, event, lambda args, state, control, event=event, **kwargs: self.record(event, state, **kwargs)
            )

    def record(self, event, state, model, **_):
        if event != "on_init_end":
            self.events.append((event, state.global_step, round(state.epoch, 6)))
        if event == "on_pre_optimizer_step":
            self.gradients.append(flatten_gradient(model))
        elif event == "on_train_begin" and self.initial_weights:
            model.load_state_dict(self.initial_weights, strict=False)
        elif event == "on_train_begin":
            self.initial_weights = copy.deepcopy(model.state_dict())


@pytest.fixture
def trainer_classes(monkeypatch):
    """Return a recording subclass of our trainer, a replaying subclass of TRL's, and the list of their instances."""
    batches, trainers, assign_advantages = [], [], Learner.assign_advantages

    def record_batch(learner, groups):
        batches.append([(group.prompt_ids, e.token_ids.tolist()) for group in groups for e in group.episodes])
        return assign_advantages(learner, groups)

    def shuffle_like_grpo(batch):
        order = draw_permutation(len(batch["advantages"]), trainers[1].args.seed, trainers[1].state.global_step)
        return grpo_trainer.permute_sequence_dict(batch, order)

    class RecordingTrainer(grpo.trl.GRPOTrainer):
        def __init__(self, *arguments, **keywords):
            self.recorder = Recorder()
            super().__init__(*arguments, callbacks=[self.recorder], **keywords)
            trainers.append(self)

    class ReplayingTrainer(trl.GRPOTrainer):
        def __init__(self, *arguments, **keywords):
            self.recorder = Recorder(trainers[0].recorder.initial_weights)
            super().__init__(*arguments, callbacks=[self.recorder], **keywords)
            trainers.append(self)

        def _generate_single_turn(self, prompt_ids, *_):
            expected_prompt_ids, completion_ids = map(list, zip(*batches.pop(0), strict=True))
            assert prompt_ids == expected_prompt_ids
            return completion_ids, None, None

    monkeypatch.setattr(Learner, "assign_advantages", record_batch)
    monkeypatch.setattr(grpo_trainer, "shuffle_sequence_dict", shuffle_like_grpo)
    return RecordingTrainer, ReplayingTrainer, trainers


def assert_same_training(actual, expected):
    assert actual.recorder.events == expected.recorder.events
    assert actual.recorder.gradients[0].any()
    for gradient, expected_gradient in zip(actual.recorder.gradients, expected.recorder.gradients, strict=True):
        assert (gradient - expected_gradient).norm() <= 1e-4 * expected_gradient.norm()
    for name in ("global_step", "max_steps", "num_train_epochs", "num_input_tokens_seen", "logging_steps"):
        assert getattr(actual.state, name) == getattr(expected.state, name)
    for entry, expected_entry in zip(actual.state.log_history, expected.state.log_history, strict=True):
        for name, value in expected_entry.items():
            if re.search("time|second|entropy|clip_ratio", name):  # not comparable, or not logged
                continue
            assert entry[name] == (None if value is None else pytest.approx(value, rel=1e-3, abs=1e-5)), name


def test_documented_script_matches_trl_with_only_its_import_changed(tiny, tmp_path, monkeypatch, trainer_classes):
    scripts = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", DOCS_PAGE.read_text(encoding="utf-8"), re.DOTALL))
    scripts["with_grpo.py"] = scripts["with_trl.py"].replace("from trl import", "from grpo.trl import")
    assert scripts["with_grpo.py"] != scripts["with_trl.py"]
    for name, source in scripts.items():
        (tmp_path / name).write_text(source, encoding="utf-8")
    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct").symlink_to(tiny())
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "task", None)  # restored after the test
    del sys.modules["task"]
    recording_class, replaying_class, trainers = trainer_classes
    with monkeypatch.context() as patch:
        patch.setattr(grpo.trl, "GRPOTrainer", recording_class)
        runpy.run_path("with_grpo.py", run_name="__main__")
    assert (tmp_path / "runs" / "trl" / "checkpoint-3" / "adapter_model.safetensors").is_file()
    monkeypatch.setattr(trl, "GRPOTrainer", replaying_class)
    runpy.run_path("with_trl.py", run_name="__main__")
    assert_same_training(*trainers)


def count_digits(completions, **_):
    return [sum(map(str.isdigit, text)) / 4 if "z" not in text else float("nan") for text in completions]


async def penalize_length(completion_ids, trainer_state, **_):
    return [-len(ids) / (20 + trainer_state.global_step) for ids in completion_ids]


SMALL = {"num_generations": 4, "max_completion_length": 24, "learning_rate": 1e-3, "max_steps": 3, "logging_steps": 1}
CASES = {
    "defaults": {},
    "epochs": SMALL | {"max_steps": -1, "num_train_epochs": 2.5, "logging_strategy": "epoch", "save_strategy": "epoch"},
    "num_iterations": SMALL | {"num_iterations": 3, "max_steps": 5, "epsilon": 0.02, "beta": 0.1, "logging_steps": 2},
    "steps_per_generation": SMALL
    | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "steps_per_generation": 4, "max_steps": 4},
    "more minibatches than prompts": SMALL
    | {"per_device_train_batch_size": 2, "generation_batch_size": 8, "num_iterations": 2, "max_steps": 8}
    | {"loss_type": "grpo"},
    "dr_grpo": SMALL | {"loss_type": "dr_grpo", "scale_rewards": False, "mask_truncated_completions": True},
    "gspo": SMALL | {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2},
    "cispo": SMALL | {"loss_type": "cispo", "epsilon_high": 1.02, "num_iterations": 3, "temperature": 0.7},
    "optimizer": SMALL
    | {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.2}, "warmup_steps": 0.3}
    | {"adam_beta1": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 5.0, "max_grad_norm": 0.05}
    | {"max_steps": 5, "shuffle_dataset": False, "reward_weights": [2.0, 0.5], "save_steps": 2},
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_events_and_logs_match_trl(tiny, tmp_path, trainer_classes, case):
    recording_class, replaying_class, trainers = trainer_classes
    row_count = 2 if case == "defaults" else 5  # 5 rows leave a partial batch of 2 prompts
    dataset = Dataset.from_list([{"prompt": f"what is {n}+1?"} | EXTRA_COLUMNS for n in range(row_count)])
    for trainer_class in (recording_class, replaying_class):
        args = trl.GRPOConfig(str(tmp_path / trainer_class.__name__), bf16=False, use_cpu=True, **CASES[case])
        peft_config = None if case in ("defaults", "optimizer") else LoraConfig(r=4, task_type="CAUSAL_LM")
        trainer_class(tiny(), [count_digits, penalize_length], args, dataset, peft_config=peft_config).train()
    assert_same_training(*trainers)
    checkpoint_names = [sorted(path.name for path in Path(t.args.output_dir).glob("checkpoint-*")) for t in trainers]
    assert checkpoint_names[0] == checkpoint_names[1]
    actual_weights, expected_weights = ([p for p in t.model.parameters() if p.requires_grad] for t in trainers)
    assert compute_relative_error(actual_weights[-1], expected_weights[-1]) < 1e-3
