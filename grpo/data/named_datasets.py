"""Registry of named public datasets, with their Hub ids and local directory names."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from grpo.data.values import Row

CALCULATOR_ANNOTATION = re.compile(r"<<[^<>]*>>")


def _split_gsm8k_answer(row: Row) -> Row:
    """Split GSM8K's `answer` into a solution, without its <<2*3=6>> calculator annotations, and a final answer."""
    solution = CALCULATOR_ANNOTATION.sub("", str(row.get("answer", "")))
    return row | {"solution": solution, "answer": solution.rpartition("####")[2].strip().replace(",", "")}


def _select_multiplication_row(row: Row) -> Row | None:
    return _split_gsm8k_answer(row) if re.search(r"<<[^<>]*\*", str(row.get("answer"))) else None


@dataclass(frozen=True)
class NamedDataset:
    """The location and layout of a public dataset. `transform_row` may return None to drop a row."""

    hub_id: str
    directory_name: str  # under data.root
    splits: dict[str, str] = field(default_factory=lambda: {"test": "test"})  # split name -> its name on the Hub
    config: str | None = None
    files: tuple[str, ...] = ()  # repository files to parse with the local readers, instead of the Hub's splits
    split_column: str | None = None  # the column with each row's split, for files that mix splits
    hub_directory: str | None = None
    prefix: str = ""  # of its file names, in a local directory that two datasets share
    transform_row: Callable[[Row], Row | None] | None = None


_TRAIN_AND_TEST = {"train": "train", "test": "test"}
_TRAIN_AS_TEST = {"test": "train"}  # a benchmark whose only split is called train
_WIRELESS_XL_FILES = tuple(f"data/problems_{licence}.jsonl" for licence in ("cc_by", "cc_by_sa", "cc_by_nc_sa"))
NAMED_DATASETS = {
    "gsm8k": NamedDataset("openai/gsm8k", "gsm8k", _TRAIN_AND_TEST, "main", transform_row=_split_gsm8k_answer),
    "gsm8k_multiplication": NamedDataset(
        "openai/gsm8k", "gsm8k", _TRAIN_AND_TEST, "main", transform_row=_select_multiplication_row
    ),
    "math500": NamedDataset("HuggingFaceH4/MATH-500", "math500"),
    "aime24": NamedDataset("HuggingFaceH4/aime_2024", "aime24", _TRAIN_AS_TEST),
    "amc23": NamedDataset("math-ai/amc23", "amc23"),
    "minerva_math": NamedDataset("math-ai/minervamath", "minerva_math"),
    "olympiadbench": NamedDataset("Hothan/OlympiadBench", "olympiadbench", _TRAIN_AS_TEST, "OE_TO_maths_en_COMP"),
    "tal_scq5k_en": NamedDataset(
        "math-eval/TAL-SCQ5K", "tal_scq5k", _TRAIN_AND_TEST, hub_directory="TAL-SCQ5K-EN", prefix="en_"
    ),
    "tal_scq5k_cn": NamedDataset(
        "math-eval/TAL-SCQ5K", "tal_scq5k", _TRAIN_AND_TEST, hub_directory="TAL-SCQ5K-CN", prefix="ch_"
    ),
    "wirelessmathbench": NamedDataset(
        "XINLI1997/WirelessMathBench", "wirelessmathbench", files=("WirelessMathBench.json",)
    ),
    "wirelessmathbench_xl": NamedDataset(
        "XINLI1997/WirelessMATHBench-XL",
        "wirelessmathbench_xl",
        _TRAIN_AND_TEST,
        files=_WIRELESS_XL_FILES,
        split_column="split",
    ),
}


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


_BY_NORMALIZED_NAME = {_normalize_name(name): dataset for name, dataset in NAMED_DATASETS.items()}
_BY_NORMALIZED_NAME |= {"minerva": NAMED_DATASETS["minerva_math"], "talscq5k": NAMED_DATASETS["tal_scq5k_en"]}


def get_named_dataset(name: str) -> NamedDataset | None:
    """Look up a dataset by name, ignoring case, hyphens, underscores and spaces."""
    return _BY_NORMALIZED_NAME.get(_normalize_name(name))
