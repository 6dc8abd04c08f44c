"""Local copies of the public datasets. Tests that need them are skipped if they are absent."""

from pathlib import Path

import pytest

PUBLIC_DATA_ROOT = Path(__file__).parents[3] / "shared" / "data" / "problems"


needs_public_data = pytest.mark.skipif(
    not PUBLIC_DATA_ROOT.is_dir(), reason="there are no local copies of the public datasets"
)


# By name: the file, its row count, and the first gold.
PUBLIC_DATASETS = {
    "gsm8k": ("gsm8k/test.jsonl", 1319, "18"),
    "math500": ("math500/test.jsonl", 500, r"\left( 3, \frac{\pi}{2} \right)"),
    "aime24": ("aime24/test.jsonl", 30, "204"),
    "amc23": ("amc23/test.jsonl", 40, "27.0"),
    "minerva": ("minerva_math/test.jsonl", 272, "1.6"),
    "olympiadbench": ("olympiadbench/test.jsonl", 675, "2"),
    "tal_scq5k_en": ("tal_scq5k/en_single_choice_test_2K.jsonl", 2000, "C"),
    "tal_scq5k_cn": ("tal_scq5k/ch_single_choice_test_2K.jsonl", 2000, "A"),
    "wirelessmathbench": ("wirelessmathbench/wirelessmathbench_sample.jsonl", 30, "D"),
    "wirelessmathbench_xl": ("wirelessmathbench_xl/test_cc_by.jsonl", 273, r"\mathbf{h}_{\mathrm{R}k}"),
}
