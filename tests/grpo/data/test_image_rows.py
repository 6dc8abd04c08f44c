"""Image columns, placeholders and validation in data rows, and the diagram generator."""

import io
import json
import re

import numpy as np
import PIL.Image
import pytest
from scipy import ndimage

from grpo.config.schema import SourceConfig
from grpo.data.dataset import load_problems
from grpo.data.generators.diagrams import DiagramGenerator
from grpo.data.images import read_image
from grpo.errors import InputError
from rollouts.images import decode_image, encode_data_url, encode_png
from tests.helpers.models import (
    write_jsonl,
)
from tests.helpers.vision import make_image

RED, BLUE = make_image("red"), make_image("blue")


def load_rows(directory, *rows, **options):
    for name, file in {"red.png": RED, "blue.png": BLUE}.items():
        (directory / "pics").mkdir(exist_ok=True)
        (directory / "pics" / name).write_bytes(file)
    return load_problems(SourceConfig(name=write_jsonl(directory / "rows.jsonl", rows), **options), "train")


IMAGE_PATHS = ["pics/red.png", "pics\\blue.png"]
CONTENT_PARTS = [{"type": "text", "text": "a"}, {"type": "image", "text": None}]


@pytest.mark.parametrize(
    ("row", "statement", "files"),
    [
        ({"problem": "a", "Image": " pics/red.png"}, "<image>a", [RED]),
        ({"problem": "a <image> b <image>", "images": json.dumps(IMAGE_PATHS)}, "a <image> b <image>", [RED, BLUE]),
        ({"problem": "<image2> <image1> <image2>", "images": IMAGE_PATHS}, "<image> <image> image 2", [BLUE, RED]),
        ({"problem": "a <image2>", "images": IMAGE_PATHS}, "<image>a <image>", [RED, BLUE]),
        ({"problem": "<image1> or <image2>", "image": IMAGE_PATHS[0]}, "<image> or image 2", [RED]),
        ({"problem": "a", "options": ["<image2>", "<image1>"], "images": IMAGE_PATHS}, "a", [BLUE, RED]),
        (
            {"problem": "<image 2><image 1>", "image": IMAGE_PATHS[0], "Image 2": IMAGE_PATHS[1], "image3": ""},
            "<image>" * 2,
            [BLUE, RED],
        ),
        ({"problem": "a", "image": ""}, "a", []),
        (
            {"prompt": [{"role": "user", "content": CONTENT_PARTS}], "image": IMAGE_PATHS[0]},
            [{"role": "user", "content": "a<image>"}],
            [RED],
        ),
        (
            {
                "prompt": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": encode_data_url(RED)}}]}
                ]
            },
            [{"role": "user", "content": "<image>"}],
            [RED],
        ),
    ],
)
def test_images_are_inserted_at_their_placeholders(tmp_path, row, statement, files):
    (problem,) = load_rows(tmp_path, row)
    assert (problem.statement, problem.images) == (statement, files)


def test_image_column_loads_from_parquet_and_a_saved_dataset(tmp_path):
    from datasets import Dataset, Image

    rows = {"question": ["a", "a"], "image": ["gone.png"] * 2, "decoded_image": [{"bytes": f} for f in (RED, BLUE)]}
    dataset = Dataset.from_dict(rows).cast_column("decoded_image", Image())
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for name in ("rows.parquet", "saved"):
        problems = load_problems(SourceConfig(name=str(tmp_path / name)), "train")
        assert [problem.images for problem in problems] == [[RED], [BLUE]] and len(set(problems.rows["key"])) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "pics/gone.png"}, "the image pics/gone.png is missing"),
        ({"image": "rows.jsonl"}, "the image rows.jsonl is none of PNG"),
        ({"image": encode_data_url(make_image("red", (300, 300)))[:-400]}, "cannot be decoded"),
        ({"image": encode_data_url(encode_png(PIL.Image.new("1", (9000, 9000))))}, "is 9000 by 9000 pixels"),
        ({"image": encode_data_url(encode_png(PIL.Image.new("I;16", (9, 9))))}, "over 8 bits"),
        ({"image": "http://127.0.0.1:9/a.png"}, "nothing is fetched"),
        ({"images": IMAGE_PATHS * 9}, "it has 18 images"),
        ({"images": IMAGE_PATHS, "problem": "<image>"}, "1 markers such as <image>, and 2 images"),
        ({"images": IMAGE_PATHS, "problem": "<image3>"}, "mentions image 3, but has 2"),
        ({"problem": "see <image1>", "figure": IMAGE_PATHS[0]}, "but no image"),
    ],
    ids=range(10),
)
def test_invalid_image_is_reported_with_its_row(tmp_path, row, message):
    rows = {"problem": "fine", "image": IMAGE_PATHS[0]}, {"problem": "a"} | row
    with pytest.raises(InputError, match=rf"rows\.jsonl line 2.*{re.escape(message)}"):
        load_rows(tmp_path, *rows)
    assert not any(problem.images for problem in load_rows(tmp_path, *rows, ignore_images=True))


def test_decoding_applies_exif_orientation_and_a_white_background():
    image, exif = PIL.Image.new("RGBA", (4, 2)), PIL.Image.Exif()
    exif[0x0112] = 6  # rotated by 90 degrees
    image.save(file := io.BytesIO(), "PNG", exif=exif)
    decoded = decode_image(file.getvalue())
    assert (decoded.size, decoded.getpixel((0, 0))) == ((2, 4), (255, 255, 255))


def test_ignore_images_removes_image_parts_from_messages(tmp_path):
    (problem,) = load_rows(
        tmp_path, {"prompt": [{"role": "user", "content": CONTENT_PARTS}], "image": "x"}, ignore_images=True
    )
    assert (problem.statement, problem.images) == ([{"role": "user", "content": "a"}], [])


def measure_answer(row):
    """Compute a diagram's answer from its pixels."""
    image = np.array(decode_image(read_image(row["images"][0], None))).astype(int)
    patches, count = ndimage.label(np.ptp(image, axis=-1) > 100)  # the filled regions
    if row["type"] == "count":
        color = PIL.Image.new("RGB", (1, 1), row["problem"].split()[2]).getpixel((0, 0))
        return ndimage.label((image == color).all(-1))[1]
    assert count == 1
    ys, xs = np.nonzero(patches)
    if row["type"] == "sides":  # its outline repeats once for each side
        angles = np.arctan2(ys - ys.mean(), xs - xs.mean())
        return max(range(3, 9), key=lambda n: abs(np.exp(1j * n * angles).sum()))
    if row["type"] == "angle":
        rows = [xs[ys == y] for y in (ys.min() + 8, ys.max() - 2)]
        left, right = (abs(end(rows[0]) - end(rows[1])) / (np.ptp(ys) - 10) for end in (np.min, np.max))
        return pytest.approx(np.degrees(np.arctan(left) + np.arctan(right)), abs=2.4)
    width, height = map(int, re.findall(r"\d+", row["solution_idea"])[:2])
    assert (np.ptp(xs) + 4) / (np.ptp(ys) + 4) == pytest.approx(width / height, rel=0.08)
    return width * height


def test_diagram_matches_its_answer_and_shuffling_changes_the_image():
    rows, shuffled = (list(DiagramGenerator(size=60, shuffled=each).generate_rows("eval")) for each in (False, True))
    assert len({row["type"] for row in rows}) == 4 and all(int(row["answer"]) == measure_answer(row) for row in rows)
    assert sorted(row["images"] for row in rows) == sorted(row["images"] for row in shuffled)
    assert all(a["answer"] == b["answer"] and a["images"] != b["images"] for a, b in zip(rows, shuffled, strict=True))
    trained = list(DiagramGenerator(size=200, types=["area", "angle"]).generate_rows("train"))
    labelled = {row["solution_idea"] for row in rows if row["type"] in ("area", "angle")}
    assert labelled.isdisjoint(row["solution_idea"] for row in trained)
