"""Files, directories and recipes are read completely, or rejected with the cause."""

import bz2
import gzip
import json
import lzma
import random
import re
from pathlib import Path

import pandas
import pyarrow
import pytest
from pyarrow import parquet

from grpo.cli import main
from grpo.config import load_recipe, parse_override
from grpo.config.escapes import restore_latex
from grpo.config.schema import SourceConfig
from grpo.data.dataset import load_problems
from grpo.data.problems import check_gold
from grpo.data.splits import load_splits
from grpo.errors import InputError
from grpo.training.preflight import build_data_consumers, prepare_job
from tests.helpers.models import write_jsonl


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_text(name, text, **source):
    Path(name).write_text(text, newline="")
    return load_problems(SourceConfig(name=name, **source), "train")


def load_data(**data):
    return load_splits(
        build_data_consumers(load_recipe({"model": "m", "train": {"steps": 1}, "data": data})), lambda problem: None
    )


def prepare_job_on_rows(rows, **overrides):
    settings = {"model": "m", "train": {"steps": 1}, "data": {"train": write_jsonl(Path("rows.jsonl"), rows)}}
    return prepare_job(load_recipe(settings, overrides.items()))


def write_files(*names):
    for name in names:
        (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        compress = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}.get(path.suffix, bytes)
        path.write_bytes(compress(json.dumps({"problem": name, "answer": 1}).encode()))


def list_statements(problems):
    return [problem.statement for problem in problems]


def test_directory_includes_compressed_shards_and_skips_documentation():
    shards = ["train-0.jsonl", "train-1.jsonl.gz", "train-2.jsonl.bz2", "train-3.jsonl.xz"]
    write_files(*shards, "test.jsonl", "LICENSE.txt", "notes.txt", "stats.json", "train-0.jsonl.gz")
    splits = load_data(train="set")
    assert list_statements(splits.train) == shards
    assert [change.partition(" ")[0] for change in splits.reading_changes] == [f"set/{name}" for name in shards[1:]]


def test_file_named_like_a_licence_is_data():
    write_files("algebra.jsonl", "license_plates.jsonl")
    assert list_statements(load_data(train="set").train) == ["algebra.jsonl", "license_plates.jsonl"]


@pytest.mark.parametrize(
    ("names", "role", "message"),
    [
        (["ratios.jsonl", "train_timetables.jsonl"], "train", "includes ratios.jsonl. Set `split: train`"),
        (["ratios.csv", "test_scores.jsonl"], "eval", "includes ratios.csv"),
        (["test/a.jsonl", "test/train_timetables.jsonl"], "eval", "includes test/train_timetables.jsonl"),
        (["train-0.jsonl", "train-1.jsonl.zst"], "train", "train-1.jsonl.zst"),
        (["a.jsonl", "b.xlsx"], "train", "b.xlsx"),
    ],
)
def test_directory_with_an_unassigned_file_is_rejected(names, role, message):
    write_files(*names)
    with pytest.raises(InputError, match=re.escape(message)):
        load_problems(SourceConfig(name="set"), role)


def test_explicit_split_reports_the_skipped_files(caplog):
    write_files("ratios.jsonl", "train.jsonl")
    assert list_statements(load_problems(SourceConfig(name="set", split="train"), "train")) == ["train.jsonl"]
    assert "name no split: ratios.jsonl" in caplog.text


def test_truncated_archive_is_rejected():
    Path("rows.jsonl.gz").write_bytes(gzip.compress(b'{"problem": "a"}\n' * 99)[:-12])
    with pytest.raises(InputError, match="is truncated or corrupt"):
        load_problems(SourceConfig(name="rows.jsonl.gz"), "train")


@pytest.mark.parametrize("name", ["arithmetic", "gsm8k"])
def test_builtin_name_does_not_shadow_a_directory(name):
    Path(name).mkdir()
    write_jsonl(Path(name, "train.jsonl"), [{"problem": "mine", "answer": 1}])
    with pytest.raises(InputError, match=rf"and a local directory with data files. Write \./{name}"):
        load_data(train=name)
    assert list_statements(load_data(train=f"./{name}").train) == ["mine"]


def test_generator_is_selected_if_it_has_options_or_the_directory_is_a_run():
    Path("arithmetic").mkdir()
    write_jsonl(Path("arithmetic/metrics.jsonl"), [{"step": 1}])
    assert len(load_data(train={"name": "arithmetic", "size": 3}).train) == 3
    assert main(["data", "generate", "arithmetic", "--output", "generated.jsonl"]) == 0
    Path("arithmetic/run.json").write_text("{}")
    assert len(load_data(train="arithmetic").train) == 4000


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Two" is a word\t1\nb\t2\n', ['"Two" is a word', "b"]),
        ('"a\t1\nb"\t2\n', ['"a', 'b"']),
        ('"unclosed\t1\n', ['"unclosed']),
        ('"a\nb"\t1\n"say ""c"""\t2\n', ["a\nb", 'say "c"']),
    ],
)
def test_tsv_cell_may_start_with_a_quote(text, expected):
    assert list_statements(load_text("rows.tsv", "problem\tanswer\n" + text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prompt,completion\n a,    return 1\n", (" a", "    return 1")),
        ('prompt,Response\na, "b, c"\n', ("a", "b, c")),
        ("prompt, completion\na, b\n", ("a", "b")),
    ],
)
def test_csv_keeps_leading_spaces_unless_its_header_is_padded(text, expected):
    (problem,) = load_text("rows.csv", text)
    assert (problem.statement, problem.columns["completion"]) == expected


@pytest.mark.parametrize("serialise", [json.dumps, repr])
def test_messages_in_a_csv_cell_are_parsed(serialise):
    messages = [{"role": "user", "content": "it's 2, or 3"}]
    cell = serialise(messages).replace('"', '""')
    assert list_statements(load_text("rows.csv", f'prompt,answer\n"{cell}",1\n')) == [messages]
    with pytest.raises(InputError, match="cannot be parsed"):
        load_text("rows.csv", f'prompt,answer\n"{cell[:-2]}",1\n')
    with pytest.raises(InputError, match=re.escape("columns: {prompt: Question}")):
        load_text("rows.csv", f'Question,answer\n"{cell}",1\n')


def test_json_wrapper_object_is_distinguished_from_a_row():
    row = {"problem": "a", "examples": [{"problem": "b"}]}
    assert list_statements(load_text("rows.json", json.dumps(row))) == ["a"]
    wrapped = {"info": {"note": 'a "quoted" ]'}, "data": [row], "tags": ["x"]}
    assert list_statements(load_text("rows.json", json.dumps(wrapped))) == ["a"]
    with pytest.raises(InputError, match="several lists of rows: data, test"):
        load_text("rows.json", json.dumps({"data": [row], "test": [row]}))


def build_alias_chain(level_count, item_format):
    lines = ["a0: &a0 {k: 1}"]
    lines += [f"a{n + 1}: &a{n + 1} " + item_format % ", ".join([f"*a{n}"] * 9) for n in range(level_count)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("rows.jsonl", '{"problem": "a", "x": ' + "[" * 900 + "]" * 900 + "}", "nested over 100 levels"),
        ("rows.jsonl", '{"problem": "a", "answer": ' + "[" * 10**6 + "]" * 10**6 + "}", "nested over 100 levels"),
        ("rows.json", '[{"problem": "a", "x": ' + '{"y":' * 900 + "1" + "}" * 901 + "]", "nested over 100 levels"),
        ("rows.csv", "problem,options\na," + "[" * 900 + "]" * 900, "nested over 100 levels"),
        ("recipe.yaml", "rollout: &loop {vllm: *loop}", "recursive YAML alias"),
        ("recipe.yaml", "rewards: &loop [*loop]", "recursive YAML alias"),
        ("recipe.yaml", build_alias_chain(8, "[%s]"), "expands to over 100,000 values"),
        ("recipe.yaml", build_alias_chain(8, "{<<: [%s]}"), "expands to over 100,000 values"),
        ("recipe.yaml", "rewards: " + "[" * 200 + "]" * 200, "nested over 100 levels"),
        ("recipe.yaml", "rewards: " + "[" * 900 + "]" * 900, "nested over 100 levels"),
        ("recipe.yaml", "a." * 400 + "b: 1", "nested over 100 levels"),
    ],
    ids=range(11),
)
def test_deep_or_exponential_input_exits_with_its_cause(name, text, message, capsys):
    Path(name).write_text(text)
    settings = [f"recipe={name}"] if name == "recipe.yaml" else ["recipe=math", f"data.train={name}"]
    assert main(["train", *settings, "dry_run=true"]) == 2
    assert message in capsys.readouterr().err


def test_ordinary_yaml_alias_is_expanded():
    Path("recipe.yaml").write_text("extends: math\ndata: {train: &source {name: school, size: 5}, eval: *source}")
    assert load_recipe("recipe.yaml").data.eval == SourceConfig(name="school", size=5)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (r"\n", ["\n"]),
        (r"\n\nQuestion:", ["\n\nQuestion:"]),
        ("Question:", ["Question:"]),
        ("####", ["####"]),
        ("42", ["42"]),
        ("*", ["*"]),
        (r"\newpage", [r"\newpage"]),
        (r'"\n"', ["\n"]),
        (r"['\n', Question:, '####']", ["\n", "Question:", "####"]),
        ("[]", []),
    ],
)
def test_stop_string_overrides_are_parsed_and_unescaped(value, expected):
    assert load_recipe("quickstart", [parse_override(f"rollout.stop={value}")]).rollout.stop == expected


def test_random_latex_is_restored_after_json_parsing():
    commands = r"\frac{a}{b} \times \beta \theta \rho \text{m} \boxed{1} \nu \neq \right) \tan x + 2".split()
    generator = random.Random(0)
    for _ in range(200):
        text = " ".join(["$", *generator.sample([*generator.choices(commands, k=5), r"\frac12"], 6), "$"])
        assert restore_latex(json.loads(f'"{text}"')) == text


@pytest.mark.parametrize("text", ["if a:\n\textern(x)\n\tan = 1\nu = 2", "x\ne. five\nnot\tau", "page\fone\r\nho ho"])
def test_ordinary_control_characters_are_kept(text):
    assert restore_latex(text) == text


def write_parquet(**columns):
    parquet.write_table(pyarrow.table(columns), "rows.parquet")
    return load_problems(SourceConfig(name="rows.parquet"), "train")


def test_float32_values_use_their_shortest_decimal():
    float32 = pyarrow.float32()
    (problem,) = write_parquet(
        problem=["a"], answer=pyarrow.array([0.7], float32), options=pyarrow.array([[0.7, 0.3]], pyarrow.list_(float32))
    )
    assert (problem.gold, problem.options) == ("0.7", "A. 0.7\nB. 0.3")
    nested = pyarrow.array([{"ground_truth": 2.2}], pyarrow.struct({"ground_truth": float32}))
    assert write_parquet(problem=["a"], reward_model=nested)[0].gold == "2.2"
    assert write_parquet(problem=["a"], answer=pyarrow.array([6.02e23], float32))[0].gold == "6.02e+23"


@pytest.mark.parametrize(("number", "arrow_type"), [(123456789.0, "float32"), (12345678901234567891.0, "float64")])
def test_gold_rounded_by_its_float_type_is_rejected(number, arrow_type):
    with pytest.raises(InputError, match="stored as a float, which has rounded it"):
        write_parquet(problem=["a"], answer=pyarrow.array([number], arrow_type))


@pytest.mark.parametrize("gold", ["4-Mar", "04-mar", "Jan-16", "5.Dec", "2024-03-04 00:00:00", '="007"'])
def test_gold_converted_to_a_date_is_rejected(gold):
    with pytest.raises(InputError, match=f"line 3: the answer {gold} looks like the result of a spreadsheet"):
        load_text("rows.csv", f"problem,answer\na,4 March\nb,{gold}\n")
    assert list_statements(load_data(train="rows.csv", drop_unanswered=True).train) == ["a"]


def test_drop_unanswered_rejects_a_source_of_only_corrupted_golds():
    Path("rows.csv").write_text("problem,answer\na,4-Mar\n")
    with pytest.raises(InputError, match="drops every row of a source"):
        load_data(train="rows.csv", drop_unanswered=True)


@pytest.mark.parametrize("summary", [",Total,12,", ",Grand total:,,$3.50", ",AVERAGE,6,1.75"])
def test_trailing_row_of_totals_is_rejected_or_dropped(summary):
    with pytest.raises(InputError, match="line 3: this looks like a spreadsheet's row of totals"):
        load_text("rows.csv", f"id,problem,answer,points\n1,a,5,2\n{summary}\n,,,\n")
    assert list_statements(load_data(train="rows.csv", drop_unanswered=True).train) == ["a"]


@pytest.mark.parametrize("rows", ["Total,5\nb,1", "b,1\nTotal,Gesamt", "b,1\nTotal of 2 and 3,5"])
def test_problem_that_resembles_a_row_of_totals_is_kept(rows):
    assert len(load_text("rows.csv", f"problem,answer\n{rows}\n")) == 2


def test_verl_parquet_file_loads_after_pandas_saves_it_as_csv():
    messages = [{"role": "system", "content": "}\n {"}, {"role": "user", "content": "it's 2?"}]
    write_parquet(prompt=[messages], reward_model=[{"style": "rule", "ground_truth": "5"}], answer=["x"])
    pandas.read_parquet("rows.parquet").to_csv("rows.csv", index=False)
    (problem,) = load_problems(SourceConfig(name="rows.csv"), "train")
    assert (problem.statement, problem.gold) == (messages, "5")


def test_verl_gold_has_precedence_unless_columns_maps_the_answer():
    text = json.dumps({"prompt": "a", "answer": "x", "solution": "y", "reward_model": {"ground_truth": 5}})
    assert load_text("rows.jsonl", text)[0].gold == "5"
    assert load_text("rows.jsonl", text, columns={"answer": "answer"})[0].gold == "x"


UNANSWERED = [{}, {"answer": None}, {"answer": " "}, {"answer": "Proof."}, {"answer": "N/A"}, {"answer": ["略"]}]
UNANSWERED += [{"solution": "Suppose that it is not so. " * 5}]


@pytest.mark.parametrize("columns", UNANSWERED, ids=range(len(UNANSWERED)))
def test_row_without_a_gold_is_rejected_or_dropped_and_counted(columns, caplog):
    rows = [{"problem": "a"} | columns, {"problem": "b", "answer": 0}]
    with pytest.raises(InputError, match=r"line 1: .* set data.drop_unanswered=true"):
        prepare_job_on_rows(rows)
    data = prepare_job_on_rows(rows, **{"data.drop_unanswered": True, "data.eval": "rows.jsonl"}).data
    assert list_statements(data.train) == list_statements(data.eval["rows"]) == ["b"]
    assert "1 of the 2 problems in data.train have no gold" in caplog.text


def test_escaped_placeholder_or_option_text_is_a_valid_gold():
    for columns in ({"answer": r"\text{proof}"}, {"answer": "proof", "options": ["proof", "guess"]}):
        (problem,) = load_text("rows.jsonl", json.dumps({"problem": "a"} | columns))
        check_gold(problem, "the test")
        assert problem.gold == columns["answer"]


def test_drop_unanswered_keeps_rows_that_need_no_gold():
    rows = [{"problem": "a", "kind": "poem", "solution": None}, {"problem": "b", "kind": "sum", "answer": 1}]
    rewards = [{"name": "accuracy", "when": {"kind": "sum"}}, {"name": "boxed_format", "when": {"kind": "poem"}}]
    assert len(prepare_job_on_rows(rows, rewards=rewards, **{"data.drop_unanswered": True}).data.train) == 2
    rows = [{"problem": "a", "solution": "so", "answer": "proof"}, {"problem": "b", "solution": "so", "answer": 1}]
    assert len(prepare_job_on_rows(rows, algorithm="sft", **{"data.drop_unanswered": True}).data.train) == 2
    with pytest.raises(InputError, match="'proof' is a placeholder"):
        prepare_job_on_rows(rows, algorithm="sft", **{"data.target": "{answer}"})
    with pytest.raises(InputError, match="there is no answer"):
        prepare_job_on_rows([{"problem": "a"}], **{"data.drop_unanswered": True})


def test_drop_unanswered_does_not_move_problems_across_the_holdout():
    write_jsonl(Path("rows.jsonl"), [{"problem": f"q{n}", "answer": n if n % 3 else "proof"} for n in range(30)])
    unfiltered, answered = (load_data(train="rows.jsonl", holdout=10, drop_unanswered=drop) for drop in (False, True))
    expected = [problem.statement for problem in unfiltered.eval["holdout"] if problem.gold != "proof"]
    assert (
        list_statements(answered.eval["holdout"]) == expected
        and answered.compute_digests() == unfiltered.compute_digests()
    )


@pytest.mark.parametrize("seed", range(8))
def test_holdout_never_splits_a_group_or_duplicates(seed):
    generator, column = random.Random(seed), ("problem_group", "Problem Group")[seed % 2]
    groups = [0, False, "a", "b", 1.5, *range(2, 30), *[None] * 9]
    rows = [{"problem": f"q{generator.randrange(400)}", column: generator.choice(groups)} for _ in range(90)]
    data = load_data(train=write_jsonl(Path("rows.jsonl"), rows), holdout=0.3, seed=seed)
    for name in ("problem", column):
        train, holdout = ({str(p.columns[name]) for p in side} for side in (data.train, data.eval["holdout"]))
        assert train & holdout <= {"None"} and len(holdout) > 2


def test_same_question_with_different_passages_is_not_a_duplicate():
    rows = [{"problem": "Who?", "passage": f"It was number {n}."} for n in range(20)]
    data = load_data(train=write_jsonl(Path("rows.jsonl"), rows), holdout=5)
    assert (len(data.train), data.overlap) == (15, {"holdout": 0})


def build_messages(n, **fields):
    return [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": "a"} | fields]


# By name: a row factory, the suffix of the digest in release 0.3.0, and a substring of each expected reading change.
STORED_DIGESTS = {
    "typed": (lambda n: {"problem": f"q{n}", "answer": n / 4 if n % 2 else n, "x": {"y": [0.5]}}, "76e3d205b9", []),
    "reasoning": (lambda n: {"messages": build_messages(n, thinking="t")}, "6006986781", []),
    "grouped": (lambda n: {"question": f"q{n}", "context": "c", "problem_group": n // 2 + 1}, "db0483eb65", []),
    "passage": (lambda n: {"problem": f"q{n}", "passage": "p", "system": "s"}, "917f1e9e62", ["`passage`", "`system`"]),
    "serialised": (lambda n: {"prompt": json.dumps(build_messages(n)[:1])}, "e4d6399109", ["read as chat messages"]),
    "backslash": (lambda n: {"prompt": f"{n} \times 2"}, "d7b70965f5", ["LaTeX backslashes restored"]),
    "verl": (
        lambda n: {"prompt": f"q{n}", "answer": 1, "reward_model": {"ground_truth": n}},
        "846d47840e",
        ["the gold"],
    ),
}


@pytest.mark.parametrize("name", STORED_DIGESTS)
def test_digest_and_holdout_match_release_0_3(name):
    build_row, digest, expected_changes = STORED_DIGESTS[name]
    source = {"name": write_jsonl(Path("rows.jsonl"), list(map(build_row, range(30)))), "limit": 20}
    data = load_data(train=source, holdout=6)
    assert data.train.digest.endswith(digest)
    assert all(part in change for part, change in zip(expected_changes, data.reading_changes, strict=True))


def test_float32_gold_keeps_the_digest_of_its_widened_value():
    narrow = pyarrow.array([0.1], pyarrow.float32())
    digests = {write_parquet(problem=["a"], answer=golds).digest for golds in (narrow, narrow.cast("float64"))}
    assert len(digests) == 1
    write_parquet(problem=["a"], answer=narrow)
    assert "shortest digits of its float32" in load_data(train="rows.parquet").reading_changes[0]


def test_reading_changes_name_a_new_target_and_retyped_reward_arguments():
    rows = [{"problem": "q", "solution": "s", "answer": 1, "messages": build_messages(0, thinking="t")}]
    assert prepare_job_on_rows(rows).data.reading_changes == []
    assert prepare_job_on_rows(rows, rewards=[lambda completion, answer: 0]).data.reading_changes == [
        "Custom rewards now get `answer` with its original type and value, as in TRL."
    ]
    assert prepare_job_on_rows(rows, algorithm="sft").data.reading_changes == [
        "rows.jsonl: the `thinking` of a message is now used.",
        "The target is now `messages`, and not `solution`.",
    ]
