import grpo


def varied(completion, completion_ids):
    return sum(completion_ids) % 97 / 97


SETTINGS = {
    "model": {"name": "example/tiny", "dtype": "float32", "device": "cpu"},
    "lora": {"rank": 2},
    "data": {"train": {"name": "school", "size": 8}},
    "rewards": [varied, {"name": lambda completion: len(completion) / 10, "label": "length"}],
    "rollout": {"engine": "local", "group_size": 3, "max_tokens": 5},
    "train": {"steps": 2, "prompts": 2, "lr": 0.01},
}
STAGES = {"warm": {"algorithm": "sft", "derive": {"tasks": "solve"}}, "rl": {"algorithm": "grpo"}}


def train_single(steps):
    return grpo.train(SETTINGS, output_dir="single", train={"steps": steps})


def train_staged(steps):
    return grpo.train(SETTINGS | {"stages": STAGES}, output_dir="staged", **{"stages.rl.train.steps": steps})
