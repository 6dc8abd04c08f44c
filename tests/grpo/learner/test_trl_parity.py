"""The learner's losses and gradients against those of TRL's training loops, on fixed groups."""

import copy
import random

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer, SFTConfig, SFTTrainer
from trl.rewards import get_soft_overlong_punishment

from grpo.types import EpisodeGroup
from tests.helpers.models import (
    EOS,
    VOCABULARY,
    encode_examples,
    flatten_gradient,
    make_episode,
    make_learner,
    make_random_ids,
    make_tokenizer,
    perturb_parameters,
    run_update,
    save_model,
)

PROMPTS = ["what is 1+1?", "2*3", "a longer question than the others"]
GROUP_SIZE, MAX_TOKENS, TEMPERATURE, LR = 4, 12, 0.7, 3e-3
_generator = random.Random(0)
COMPLETIONS = [[*make_random_ids(_generator, _generator.randrange(MAX_TOKENS)), EOS] for _ in range(12)]
COMPLETIONS[1] = make_random_ids(_generator, MAX_TOKENS)  # truncated
REWARDS = [1.0, 0.0, 0.25, 0.0, 0.5, 0.5, 0.5, 0.5, 0.1, 0.9, 1.0, -2.0]  # the second group has zero variance


def run_trl(trainer_class, config_class, path, output_directory, policy, data, updates=1, arguments=None, **settings):
    """Return each update's gradient and log entry. TRL creates its reference model before `policy` is loaded."""
    gradients = []

    class GradientRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(flatten_gradient(model))

    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_grad_norm": 0, "logging_steps": 1}
    common |= {"learning_rate": LR, "lr_scheduler_type": "constant", "save_strategy": "no", "report_to": "none"}
    config = config_class(output_dir=str(output_directory), max_steps=updates, **common, **settings)
    lora = copy.deepcopy(policy.trained.peft_config["default"]) if policy.has_adapter else None
    dataset = Dataset.from_list(data)
    trainer = trainer_class(
        path, args=config, train_dataset=dataset, callbacks=[GradientRecorder()], peft_config=lora, **arguments or {}
    )
    trainer.model.load_state_dict(policy.trained.state_dict())
    trainer.train()
    return gradients, trainer.state.log_history[:updates]


class FixedCompletionGrpoTrainer(GRPOTrainer):
    def _generate_single_turn(self, *_):
        return COMPLETIONS, None, None


class FixedCompletionRlooTrainer(RLOOTrainer):
    def _generate_single_turn(self, *_):
        return COMPLETIONS


GSPO = {"importance_sampling_level": "sequence", "loss_type": "grpo"}
CASES = {
    "on-policy": ({}, {}),
    "kl": ({"beta": 0.2}, {"beta": 0.2}),
    "off-policy": ({"passes": 3}, {}),
    "off-policy-kl": ({"passes": 3, "beta": 0.2, "clip": 0.1}, {"beta": 0.2, "epsilon": 0.1}),
    "sequence-mean": ({"average": "sequence", "beta": 0.2}, {"loss_type": "grpo", "beta": 0.2}),
    "mask-truncated": ({"mask_truncated": True}, {"mask_truncated_completions": True}),
    "dr_grpo": ({"name": "dr_grpo", "passes": 3}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": ({"name": "dapo", "passes": 3, "overlong_share": 0.5}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": ({"name": "gspo", "passes": 3}, GSPO | {"epsilon": 3e-4, "epsilon_high": 4e-4}),
    "gspo-kl": (
        {"name": "gspo", "passes": 3, "beta": 0.2, "clip": 0.1, "clip_high": 0.15},
        GSPO | {"beta": 0.2, "epsilon": 0.1, "epsilon_high": 0.15},
    ),
    "cispo": ({"name": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "cispo-capped": ({"name": "cispo", "passes": 3, "clip_high": 1.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
    "rloo": ({"name": "rloo", "passes": 2}, {}),
    "rloo-without-kl": ({"name": "rloo", "passes": 3, "beta": 0}, {"beta": 0}),
}


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_match_trl(tiny, tmp_path, lora, case):
    algorithm, trl_settings = CASES[case]
    rollout = {"temperature": TEMPERATURE, "max_tokens": MAX_TOKENS}
    learner = make_learner(tiny(), lora=lora, algorithm=algorithm, rollout=rollout, **{"train.lr": LR})
    perturb_parameters(learner.policy)
    epoch_count = algorithm.get("passes", 1)
    rewards = [lambda **_: REWARDS]
    if case == "dapo":
        rewards.append(get_soft_overlong_punishment(MAX_TOKENS, MAX_TOKENS // 2))
    expected, logs = run_trl(
        *((FixedCompletionRlooTrainer, RLOOConfig) if "rloo" in case else (FixedCompletionGrpoTrainer, GRPOConfig)),
        *(tiny(), tmp_path, learner.policy, [{"prompt": prompt} for prompt in PROMPTS], epoch_count),
        {"reward_funcs": rewards},
        disable_dropout=True,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_TOKENS,
        temperature=TEMPERATURE,
        num_iterations=epoch_count,
        shuffle_dataset=False,
        **trl_settings,
    )

    groups = []
    for index, prompt_ids in enumerate(AutoTokenizer.from_pretrained(tiny())(PROMPTS)["input_ids"]):
        group_slice = slice(index * GROUP_SIZE, (index + 1) * GROUP_SIZE)
        pairs = zip(COMPLETIONS[group_slice], REWARDS[group_slice], strict=True)
        groups.append(EpisodeGroup(prompt_ids, [make_episode(ids, None, ids[-1] == EOS, reward=r) for ids, r in pairs]))
    learner.assign_advantages(groups)
    metrics = assert_matches_trl(learner, groups, expected, logs)
    if epoch_count > 1:
        assert metrics["clip_ratio/region_mean"] > 0.05


def assert_matches_trl(learner, groups, expected, logs):
    metrics, gradients = run_update(learner, groups)
    assert gradients[0].any()
    for gradient, expected_gradient in zip(gradients, expected, strict=True):  # a later one may be clipped to 0
        assert (gradient - expected_gradient).norm() <= 1e-4 * expected_gradient.norm()
    # The loss is a sum of terms of order 1 that nearly cancel, so it carries their fp32 rounding.
    expected_loss = torch.tensor([log["loss"] for log in logs]).mean().item()
    assert metrics["loss"] == pytest.approx(expected_loss, rel=1e-4, abs=torch.finfo(torch.float32).eps)
    return metrics


def make_messages(role, text):
    return [{"role": role, "content": text}]


PAIRS = [("what is 1+1?", " 2", " it is 3"), ("2*3", " it is six", " 5"), ("a longer question", " no", " yes")]
SUPERVISED = {
    "sft": ("sft", [{"prompt": p, "completion": c} for p, c, _ in PAIRS], {}),
    "sft-chat": (
        "sft",
        [{"prompt": make_messages("user", p), "completion": make_messages("assistant", c)} for p, c, _ in PAIRS],
        {},
    ),
    "sft-with-prompt": (
        {"name": "sft", "mask_prompt": False},
        [{"prompt": p, "completion": c} for p, c, _ in PAIRS],
        {"completion_only_loss": False},
    ),
    "sft-turns": (
        "sft",
        [
            {
                "messages": [
                    *make_messages("user", p),
                    *make_messages("assistant", c),
                    *make_messages("user", "so?"),
                    *make_messages("assistant", r),
                ]
            }
            for p, c, r in PAIRS
        ],
        {"assistant_only_loss": True},
    ),
    "pretrain": ("pretrain", [{"text": p + c} for p, c, _ in PAIRS], {}),
    "dpo": ("dpo", [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in PAIRS], {}),
    "dpo-chat": (
        {"name": "dpo", "beta": 0.5},
        [
            {
                "chosen": make_messages("user", p) + make_messages("assistant", c),
                "rejected": make_messages("user", p) + make_messages("assistant", r),
            }
            for p, c, r in PAIRS
        ],
        {"beta": 0.5},
    ),
}
GENERATION_TAG_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}{{ eos_token }}{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("case", SUPERVISED)
def test_supervised_algorithms_match_trl_on_the_same_rows(tmp_path, lora, case):
    algorithm, rows, trl_settings = SUPERVISED[case]
    path = save_model(tmp_path / "model", vocab_size=len(VOCABULARY) + 7)  # padding rows are in the softmax here
    make_tokenizer(chat_template=GENERATION_TAG_TEMPLATE).save_pretrained(path)
    settings = {"lora": lora, "algorithm": algorithm, "rollout.temperature": 0.5, "train.token_budget": 12}
    learner = make_learner(path, **settings)
    perturb_parameters(learner.policy)
    classes = (DPOTrainer, DPOConfig) if "dpo" in case else (SFTTrainer, SFTConfig)
    expected, logs = run_trl(
        *classes, path, tmp_path, learner.policy, rows, per_device_train_batch_size=3, **trl_settings
    )

    groups = encode_examples(path, rows, tmp_path, **settings)
    learner.assign_advantages(groups)
    metrics = assert_matches_trl(learner, groups, expected, logs)
    if "dpo" in case:
        for name in ("chosen", "rejected", "margins", "accuracies"):
            assert metrics[f"rewards/{name}"] == pytest.approx(logs[0][f"rewards/{name}"], abs=1e-4)
