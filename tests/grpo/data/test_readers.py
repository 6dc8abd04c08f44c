"""File formats, column mappings and named datasets."""

import csv
import io
import json
import re

import pyarrow
import pytest
from pyarrow import parquet

from grpo.config.schema import DataConfig, SourceConfig
from grpo.data.dataset import load_problems
from grpo.data.templates import PromptTemplate
from grpo.errors import InputError
from rewards import split_gold
from tests.helpers.data_loading import check_row, list_statements_and_golds, load_data
from tests.helpers.models import write_jsonl
from tests.helpers.public_data import PUBLIC_DATA_ROOT, PUBLIC_DATASETS, needs_public_data


def load_text(tmp_path, text, name="d.jsonl", encoding="utf-8", **source):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return load_problems(SourceConfig(name=str(tmp_path / name), **source), "train", check=check_row)


ROWS = [("What is 1, 2?", "007"), ('Say "é";\nthen stop', "12345678901234567890"), ("c", "0.10"), ("d", "NA")]


def format_table(delimiter=",", header=("problem", "answer"), newline="\n"):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows([header, *ROWS])
    return text.getvalue().replace("\n", newline)


JSON_OBJECTS = [
    json.dumps({"problem": p, "answer": a}, indent=1).replace('"0.10"', "0.10").replace(f'"{ROWS[1][1]}"', ROWS[1][1])
    for p, a in ROWS
]
JSON_LINES = [" ".join(text.split("\n")) for text in JSON_OBJECTS]
FILE_VARIANTS = {
    "plain.csv": format_table(),
    "bom-crlf.CSV": "\ufeff" + format_table(newline="\r\n"),
    "semicolons.csv": "sep=;\n" + format_table(";"),
    "padded.csv": format_table().replace("c,", " c , "),
    "tabs.tsv": format_table("\t"),
    "case.csv": format_table(header=(" Question ", "Final Answer")),
    "title.csv": "Problem\nexported, 3 May\n,\n" + format_table() + ",\n\n",
    "spare-columns.csv": format_table().replace("answer\n", "answer,,\n"),
    "windows.jsonl": "\ufeff" + "\r\n\r\n".join(JSON_LINES),
    "case.jsonl": "\n".join(JSON_LINES).replace("problem", "Problem").replace("answer", "ANSWER"),
    "list.json": "[\n" + ",\n".join(JSON_OBJECTS) + "\n]",
    "wrapped.json": '{"version": 1, "data": [' + ",".join(JSON_OBJECTS) + "]}",
    "lines.json": "\n".join(JSON_LINES),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_preserve_answer_literals(tmp_path, name):
    assert list_statements_and_golds(load_text(tmp_path, FILE_VARIANTS[name], name)) == ROWS


def test_parquet_file_in_verl_format_loads(tmp_path):
    prompt = [{"role": "user", "content": "q"}]
    rows = [{"prompt": prompt, "reward_model": {"ground_truth": "007"}, "data_source": "x", "extra_info": {"index": 3}}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "d.parquet")
    (problem,) = load_problems(SourceConfig(name=str(tmp_path / "d.parquet")), "train")
    assert (problem.statement, problem.gold, problem.columns["extra_info"]) == (prompt, "007", {"index": 3})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.jsonl", '\n\n{"problem": "b", "answer": " "}', "line 3: the answer ' ' is empty"),
        ("d.jsonl", '{"problem": "b"}', "line 1: there is no answer"),
        ("d.jsonl", '{"problem": "b", "answer": NaN}', "line 1: the answer nan is empty"),
        ("d.jsonl", '{"task": "b", "answer": 1}', "line 1 has no prompt, problem or question"),
        ("d.jsonl", '{"prompt": [{"role": "user"}]}', "line 1: each message"),
        ("d.jsonl", '{"problem": "b",', "line 1 is not valid JSON"),
        ("d.jsonl", '{"problem": "b", "answer": "\\frac{1}{2}"}', "line 1: `answer` contains the control character"),
        ("d.jsonl", "[1]", "line 1 should be a JSON object"),
        ("d.jsonl", '{"problem": "b", "choices": ["x", "y"], "answer": 1}', "answer_index"),
        ("d.jsonl", '{"problem": "b", "choices": ["1", "2", "3"], "answer": 2}', "option's index or its value"),
        ("d.jsonl", '{"problem": "2 \\times 3", "answer": 6}', "`problem` contains the control character"),
        ("d.csv", "problem,answer,\nWhat is 1,000?,2", "line 2 has 3 cells"),
        ("d.csv", "problem,answer\na,1.23457E+11", "type conversion"),
        ("d.jsonl", "", "holds no problems"),
        ("d.json", '[\n{"problem": "a", "answer": 1},\n{"problem": "b"}]', "row 2: there is no answer"),
        ("d.json", '[{"problem": "a", "answer": 1},', "is truncated"),
        ("d.csv", 'problem,answer\n"a\nb",1\nWhat is 1,000?,2', "line 4 has 3 cells"),
        ("d.csv", 'problem,answer\n"a,1\nb,2\n', "line 2 has a double quote"),
        ("d.csv", "problem;answer\na;0,5", "line 2: in a file with semicolons"),
        ("d.csv", "problem,Answer,answer\na,1,2", "two columns called answer"),
        ("d.csv", "task,result\na,1", "no header"),
        ("d.parquet", "text", "cannot be read as Parquet"),
        ("d.xlsx", "", "Save a spreadsheet as CSV"),
    ],
)
def test_invalid_file_error_names_line_and_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_text(tmp_path, text, name)


def test_non_utf8_file_is_rejected(tmp_path):
    for encoding in ("utf-16", "cp1252"):
        with pytest.raises(InputError, match="not UTF-8"):
            load_text(tmp_path, format_table(), "d.csv", encoding)


def test_column_mapping_and_option_formats_are_standardised(tmp_path):
    mapped = load_text(tmp_path, "Task,Result,answer\na,1,2", "d.csv", columns={"problem": "task", "answer": "Result"})
    assert list_statements_and_golds(mapped) == [("a", "1")] and mapped[0].columns["Task"] == "a"
    assert list_statements_and_golds(load_text(tmp_path, "id,problem,answer\n1,q,12007", "d.csv", modulus=1000)) == [
        ("q", "7")
    ]
    assert list_statements_and_golds(
        load_text(tmp_path, '{"question_text": "q", "equation": "3+4=7", "answer": 7}')
    ) == [("q", "7")]
    forms = [
        load_text(tmp_path, "question,A,B,C,answer\nq,x,y,z,(b)", "d.csv"),
        load_text(tmp_path, "question,Option A,Option B,Option C,answer\nq,x,y,z,B", "d.csv"),
        load_text(tmp_path, '{"question": "q", "choices": ["x", "y", "z"], "n": 1}', columns={"answer_index": "n"}),
        load_text(tmp_path, '{"question": "q", "options": ["A: x", "B: y", "C: z"], "answer": "B"}'),
    ]
    for (problem,) in forms:
        assert (PromptTemplate(DataConfig()).build_content(problem, chat=False), problem.gold) == (
            "q\nA. x\nB. y\nC. z",
            "B",
        )


def test_default_splits_of_hub_saved_and_directory_sources(tmp_path, monkeypatch):
    import datasets

    (directory := tmp_path / "copy").mkdir()
    for split in ("train", "test"):
        write_jsonl(directory / f"{split}.jsonl", [{"question": split, "answer": "So <<2*3=6>>6\n#### 1,006"}])
    load_dataset = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, **__: load_dataset(str(directory), cache_dir=str(tmp_path / "cache"))
    )
    datasets.load_dataset().save_to_disk(tmp_path / "saved")
    for name in ("some/set", "GSM8K", str(directory), str(tmp_path / "saved")):
        data = load_data(train=name, eval=name)
        assert [problems[0].statement for problems in (data.train, *data.eval.values())] == ["train", "test"]
    (problem,) = load_data(train={"name": "gsm8k", "path": directory}).train
    assert (problem.gold, problem.columns["solution"]) == ("1006", "So 6\n#### 1,006")
    with pytest.raises(InputError, match="only a test split"):
        load_data(train="aime24")


@needs_public_data
@pytest.mark.parametrize("name", PUBLIC_DATASETS)
def test_public_dataset_loads_by_path_and_by_name(name):
    file, count, gold = PUBLIC_DATASETS[name]
    for source in (str(PUBLIC_DATA_ROOT / file), name):
        problems = load_problems(SourceConfig(name=source), "eval", DataConfig(root=PUBLIC_DATA_ROOT), check_row)
        assert (len(problems), split_gold(problems[0].gold)[0]) == (count, gold)


@pytest.mark.parametrize("layout", ["hub", "repository", "data directory", "one file"])
def test_wirelessmathbench_xl_is_split_by_its_column(tmp_path, monkeypatch, layout):
    (directory := tmp_path / "data").mkdir()
    for licence in ("cc_by", "cc_by_sa", "cc_by_nc_sa"):
        rows = [{"problem": f"{licence} {split}", "answer": "1", "split": split} for split in ("train", "test")]
        write_jsonl(directory / f"problems_{licence}.jsonl", rows)
    write_jsonl(directory / "S0_test_public.jsonl", rows[1:])  # a subset, which must not be read again
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file, repo_type: tmp_path / file)
    paths = {"repository": tmp_path, "data directory": directory, "one file": directory / "problems_cc_by.jsonl"}
    licences = ["cc_by"] if layout == "one file" else ["cc_by", "cc_by_sa", "cc_by_nc_sa"]
    for role, split in (("train", "train"), ("eval", "test")):
        problems = load_problems(
            SourceConfig(name="wirelessmathbench_xl", path=paths.get(layout)), role, DataConfig(), check_row
        )
        assert [problem.statement for problem in problems] == [f"{licence} {split}" for licence in licences]


@pytest.mark.parametrize("splits", [("train", "train."), ("train", None), (None, "test")])
def test_unknown_or_missing_split_value_is_rejected(tmp_path, splits):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "a", "answer": "1", "split": split} for split in splits])
    with pytest.raises(InputError, match=r"line 2: split is .* must be train or test in every row"):
        load_problems(SourceConfig(name="wirelessmathbench_xl", path=path), "train", DataConfig(), check_row)
