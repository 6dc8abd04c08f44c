"""In-memory datasets get the same validation as files, and reward functions get their values unchanged."""

import copy
import datetime
import io
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from fractions import Fraction

import datasets
import numpy as np
import pandas
import pytest
import torch
from PIL import Image

from grpo.config.schema import DataConfig, SourceConfig
from grpo.data.dataset import load_problems
from grpo.data.problems import check_gold, check_statement
from grpo.data.reward_inputs import build_reward_inputs
from grpo.data.sources import get_source_label
from grpo.data.templates import PromptTemplate
from grpo.errors import InputError
from rewards.batch import RESOLVED_KEY
from tests.helpers.models import write_jsonl
from tests.helpers.processes import ROOT

ROWS = [
    {"prompt": [{"role": "user", "content": f"q{n}"}], "answer": n, "scores": [n, 1], "meta": {"weight": 0.5}}
    for n in range(70)
]


@dataclass
class Puzzle:
    letters: set[str]
    parent: object = None


class MapStyleDataset(torch.utils.data.Dataset):
    """Reuses one dict, and has no IndexError to end an iteration."""

    def __init__(self, rows):
        self.rows, self.row = rows, {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.row.update(self.rows[index % len(self.rows)])
        return self.row


class SizedStream(torch.utils.data.IterableDataset):
    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        return iter(ROWS)


def load_rows(rows, role="train", check=check_statement, **source):
    return load_problems(SourceConfig(name=f"<{role}_dataset>", rows=rows, **source), role, check=check)


def get_reward_columns(problem):
    return build_reward_inputs(problem, problem.statement)[0]


def assert_rewards_get_rows(problems, expected_rows):
    for problem, expected in zip(problems, expected_rows, strict=True):
        columns = get_reward_columns(problem)
        for name, value in expected.items():
            assert (type(columns[name]), repr(columns[name])) == (type(value), repr(value))


@pytest.mark.parametrize(
    "build_dataset",
    [
        list,
        tuple,
        MapStyleDataset,
        lambda rows: torch.utils.data.Subset(datasets.Dataset.from_list(rows[::-1]), range(69, -1, -1)),
        pandas.DataFrame,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(69, -1, -1)),
        lambda rows: datasets.Dataset.from_list(rows).with_format("pandas"),
        lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows), test=None),
    ],
)
def test_dataset_has_the_rows_and_digest_of_the_equivalent_file(tmp_path, build_dataset):
    problems = load_rows(build_dataset(ROWS))
    expected = load_problems(SourceConfig(name=write_jsonl(tmp_path / "rows.jsonl", ROWS)), "train")
    assert [problem.columns for problem in problems] == [problem.columns for problem in expected]
    assert (problems.digest, problems[3].origin) == (expected.digest, "<train_dataset> index 3")
    assert_rewards_get_rows(problems, ROWS)


@pytest.mark.parametrize("format_type", [None, "numpy", "torch"])
def test_rewards_get_formatted_values(format_type):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.set_format(format_type, columns=["prompt", "answer", "scores"])
    problems = load_rows(dataset)
    assert (problems[5].statement, problems[5].gold) == (ROWS[5]["prompt"], "5")
    assert "meta" not in problems[5].columns
    assert_rewards_get_rows(problems, dataset)


def test_transform_is_applied_once_and_its_objects_reach_rewards():
    seen = []

    def transform(batch):
        seen.extend(batch["answer"])
        return {
            "problem": [f"{n}?" for n in batch["answer"]],
            "answer": [Fraction(n, 7) for n in batch["answer"]],
            "puzzle": [Puzzle({"a"}) for _ in batch["answer"]],
        }

    dataset = datasets.Dataset.from_list(ROWS).with_transform(transform)
    problems = load_rows(dataset)
    assert (problems[3].statement, problems[3].gold, seen) == ("3?", "3/7", list(range(70)))
    assert_rewards_get_rows(problems, dataset)


def test_python_values_keep_their_types_and_are_snapshots():
    values = [(1, 2), {1, 2}, {(0, 1): "x"}, {1: "x"}, b"x", 1, 2.5, np.eye(2), np.int8(3), torch.eye(2), len]
    values += [datetime.date(2020, 1, 2), Puzzle({"a"}), [{"deep": Puzzle({"b"})}], None, "007"]
    rows = [{"problem": "q", "answer": value, "extra": value} for value in values]
    expected = copy.deepcopy(rows)
    problems = load_rows(rows)
    assert repr(rows) == repr(expected)
    values[12].letters.add("z")
    get_reward_columns(problems[1])["extra"].clear()
    assert_rewards_get_rows(problems, expected)
    assert get_reward_columns(problems[12])[RESOLVED_KEY]["gold"] == Puzzle({"a"})


def test_object_is_text_in_a_template_but_not_a_checker_gold():
    rows = [{"problem": "q", "answer": {1, 2}, "letters": {"a"}}]
    template = PromptTemplate(DataConfig(template="{problem} {letters}"))
    assert template.build_content(load_rows(rows)[0], chat=False) == "q {'a'}"
    with pytest.raises(InputError, match=r"index 0: the answer .*'set'"):
        load_rows(rows, check=lambda problem: check_gold(problem, "the test"))


def test_data_frame_is_converted_as_by_from_pandas():
    frame = pandas.DataFrame(
        {"problem": ["a", "b"], "hint": ["h", None], "answer": np.float32([0.1, 0.7]), "items": [np.arange(2), None]},
        index=pandas.Index([7, 3], name="id"),
    )
    original = frame.copy()
    problems = load_rows(frame.assign(puzzle=[Puzzle({"a"}), np.nan]))
    assert_rewards_get_rows(problems, datasets.Dataset.from_pandas(frame))
    assert [get_reward_columns(problem)["puzzle"] for problem in problems] == [Puzzle({"a"}), None]
    assert [problem.gold for problem in load_rows(frame)] == ["0.1", "0.7"]
    pandas.testing.assert_frame_equal(frame, original)


def test_float32_gold_has_its_shortest_decimal():
    dataset = datasets.Dataset.from_dict({"problem": ["q"], "answer": np.float32([0.1])})
    variants = [dataset, dataset.with_format("torch"), dataset.with_transform(lambda batch: batch)]
    for rows in [*variants, [{"problem": "q", "answer": np.float32(0.1)}]]:
        problems = load_rows(rows)
        assert problems[0].gold == "0.1"
        assert_rewards_get_rows(problems, rows)


def test_null_fields_added_by_arrow_are_removed_from_tools():
    rows = [{"problem": "q", "tools": [{"name": "f", "parameters": {name: 1}}]} for name in "xy"]
    problems = load_rows(datasets.Dataset.from_list(rows))
    assert [problem.context.template_kwargs["tools"] for problem in problems] == [row["tools"] for row in rows]


@pytest.mark.parametrize("column", ["image", "images"])
@pytest.mark.parametrize("variant", ["list", "dataset", "transform", "numpy", "torch"])
def test_images_reach_the_model_and_the_rewards(column, variant):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8))
    content = [{"type": "image"}, {"type": "text", "text": "q"}]
    rows = [{"prompt": [{"role": "user", "content": content}], column: image if column == "image" else [image]}]
    if variant != "list":
        rows = datasets.Dataset.from_list(rows)
    if variant == "transform":
        rows.set_transform(lambda batch: batch)
    elif variant in ("numpy", "torch"):
        rows.set_format(variant)
    expected_prompt, expected_type = copy.deepcopy(rows[0]["prompt"]), type(rows[0][column])

    (problem,) = load_rows(rows)
    assert problem.statement == [{"role": "user", "content": "<image>q"}]
    assert [Image.open(io.BytesIO(file)).tobytes() for file in problem.images] == [image.tobytes()]
    value = get_reward_columns(problem)[column]
    assert type(value) is type(rows[0][column]) is expected_type
    assert np.array_equal(np.asarray(value), np.asarray(rows[0][column]))
    assert repr(rows[0]["prompt"]) == repr(expected_prompt)


def test_digest_changes_with_any_value_or_type():
    cyclic = Puzzle({"a"})
    cyclic.parent = cyclic
    values = [[1], (1,), {1}, {2}, Puzzle({"a"}), Puzzle({"b"}), cyclic, torch.eye(2), -torch.eye(2), np.eye(2)]
    values += [Image.new("RGB", (2, 2), color) for color in ("red", "blue")]

    def compute_digests(items):
        return [load_rows([{"problem": "q", "extra": item}]).digest for item in items]

    assert len(set(compute_digests(values))) == len(values)
    assert compute_digests(values) == compute_digests(copy.deepcopy(values))


DIGEST_SCRIPT = """
import sys
from grpo.config.schema import SourceConfig
from grpo.data.dataset import load_problems

class Puzzle:
    def __init__(self):
        self.letters = set("abcdefgh")

rows = [{"problem": "q", "answer": Puzzle(), "extra": [Puzzle(), frozenset("abcdefgh")]}]
print(load_problems(SourceConfig(name="<train_dataset>", rows=rows), "train").digest)
assert "torch" not in sys.modules
"""


def test_digest_is_independent_of_hash_seed_and_addresses():
    digests = {
        subprocess.check_output([sys.executable, "-c", DIGEST_SCRIPT], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": s})
        for s in "12"
    }
    assert len(digests) == 1


def test_snapshot_of_a_tensor_view_excludes_the_other_rows():
    table = torch.rand(20_000, 4)
    (problem,) = load_rows([{"problem": "q", "features": table[5]}])
    assert len(problem.snapshots["features"]) < 1000
    assert torch.equal(get_reward_columns(problem)["features"], table[5])


def test_source_options_apply():
    rows = [{"Task": f"q{n}", "answer": np.int64(1000 + n)} for n in range(9)]
    problems = load_rows({"dev": rows}, "eval", columns={"problem": "Task"}, limit=4, modulus=1000)
    assert len(problems) == 4
    assert all(problem.statement == f"q{get_reward_columns(problem)['answer']}" for problem in problems)
    assert get_source_label(problems.profiles[0].source) == "eval_dataset"


def build_cyclic_row():
    row = {"problem": "q"}
    row["extra"] = [row]
    return row


@pytest.mark.parametrize(
    ("build_dataset", "message"),
    [
        (list, "<train_dataset> is empty"),
        (lambda: datasets.Dataset.from_list(ROWS).select([]), "is empty"),
        (lambda: ["What is 1 + 1?"], "index 0: the row has type str ('What is 1 + 1?'). Pass [{'prompt': text}"),
        (lambda: [ROWS[0], ("q", 1)], "index 1: the row has type tuple"),
        (lambda: (row for row in ROWS), "is a stream (type generator), but"),
        (lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "Pass list(dataset)"),
        (SizedStream, "is a stream (type SizedStream)"),
        (lambda: torch.utils.data.DataLoader(ROWS), "has type DataLoader"),
        (lambda: "rows.jsonl", "For a path or a dataset name, set data.train"),
        (lambda: datasets.DatasetDict(test=None), "no train split. Pass one split, as in dataset['test']"),
        (lambda: {"prompt": ["q"]}, "datasets.Dataset.from_dict(columns)"),
        (lambda: pandas.DataFrame([["q", 1]]), "the column name 0 is not a string"),
        (lambda: pandas.DataFrame([["q", "r"]], columns=["problem"] * 2), "two columns called problem"),
        (lambda: [ROWS[0], {"answer": 1}], "index 1 has no prompt, problem or question"),
        (lambda: [{"problem": Puzzle(set())}], "`problem` should be text, but is <Puzzle object>"),
        (lambda: [{"problem": "q", "check": lambda text: True}], "index 0: `check` cannot be pickled"),
        (lambda: [{"problem": "q", "image": torch.rand(3, 4, 4)}], "or a PIL image, but is <Tensor object>"),
        (lambda: MapStyleDataset([build_cyclic_row()]), "`extra` is nested over 100 levels deep, or contains itself"),
        (lambda: datasets.Dataset.from_list(ROWS).with_transform(lambda batch: batch["x"]), "raised KeyError: 'x'"),
        (lambda: datasets.Dataset.from_list(ROWS).with_transform(lambda _: {"prompt": ["q"]}), "1 rows for 32 indices"),
    ],
)
def test_unsupported_dataset_error_names_the_cause(build_dataset, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_rows(build_dataset())


@pytest.mark.parametrize("role", ["train", "eval"])
def test_stored_in_memory_source_error_names_the_key(role):
    stored = SourceConfig(name=f"<{role}_dataset>", rows=ROWS).model_dump()
    with pytest.raises(InputError, match=rf"in-memory dataset whose rows are not stored .* set data\.{role}=FILE"):
        load_problems(SourceConfig(**stored), role)
