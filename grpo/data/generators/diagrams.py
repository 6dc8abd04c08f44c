"""Generator of counting and geometry problems that can be solved only from their image."""

import math
from collections import defaultdict
from collections.abc import Iterator
from random import Random
from typing import Annotated, Any, Literal, NamedTuple

from PIL import Image, ImageDraw
from pydantic import BeforeValidator, Field

from grpo.config.fields import ensure_list
from grpo.data.generators.common import ProblemGenerator, Split
from rollouts.images import encode_data_url, encode_png

IMAGE_SIZE = 256
COLOURS = ("red", "blue", "green", "orange")
# The shape type; a circle's bounding box, a polygon's corners or a text's centre; and the colour or the text.
Shape = tuple[str, Any, str]


class Diagram(NamedTuple):
    """A generated problem, with the shapes of its image."""

    problem: str
    answer: int
    solution: str
    shapes: list[Shape]
    key: str  # the split key: equal for two diagrams that would leak each other's answer


def _generate_count(rng: Random) -> Diagram:
    (colour, other_colour), count = rng.sample(COLOURS, 2), rng.randint(1, 6)
    cells = rng.sample(range(16), count + rng.randint(0, 3))
    corners = [(12 + 60 * (cell % 4) + rng.randint(0, 8), 12 + 60 * (cell // 4) + rng.randint(0, 8)) for cell in cells]
    shapes: list[Shape] = [("circle", (x, y, x + 42, y + 42), colour) for x, y in corners[:count]]
    shapes += [("polygon", _compute_box_corners(x, y, 42, 42), other_colour) for x, y in corners[count:]]
    solution = f"Counting the {colour} circles, and no squares, gives {count}."
    return Diagram(f"How many {colour} circles are there?", count, solution, shapes, str(sorted(cells[:count])))


def _generate_sides(rng: Random) -> Diagram:
    count, rotation, radius = rng.randint(3, 8), rng.randrange(360), rng.randint(70, 110)
    angles = (math.radians(rotation + 360 * corner / count) for corner in range(count))
    corners = [
        (IMAGE_SIZE / 2 + radius * math.cos(angle), IMAGE_SIZE / 2 + radius * math.sin(angle)) for angle in angles
    ]
    shapes, solution = [("polygon", corners, rng.choice(COLOURS))], f"It has {count} corners, and so {count} sides."
    return Diagram(
        "How many sides does the polygon have?", count, solution, shapes, f"{count},{rotation * count % 360}"
    )


def _generate_area(rng: Random) -> Diagram:
    width, height = rng.randint(2, 12), rng.randint(2, 12)
    scale = rng.randint(120, 170) / max(width, height)
    x, y = rng.randint(45, 70), rng.randint(45, 70)
    shapes: list[Shape] = [("polygon", _compute_box_corners(x, y, width * scale, height * scale), rng.choice(COLOURS))]
    shapes += [
        ("text", (x + width * scale / 2, y - 20), str(width)),
        ("text", (x - 22, y + height * scale / 2), str(height)),
    ]
    solution = f"Its sides are {width} and {height}, and {width} * {height} = {width * height}."
    return Diagram("What is the area of the rectangle?", width * height, solution, shapes, str(sorted([width, height])))


def _generate_angle(rng: Random) -> Diagram:
    left, right = 5 * rng.randint(6, 14), 5 * rng.randint(6, 14)
    cotangents = [1 / math.tan(math.radians(angle)) for angle in (left, right)]
    height, base = min(160, rng.randint(150, 190) / sum(cotangents)), rng.randint(200, 215)
    start = (IMAGE_SIZE - height * sum(cotangents)) / 2
    corners = [(start, base), (IMAGE_SIZE - start, base), (start + height * cotangents[0], base - height)]
    labels = zip(corners, (f"{left}°", f"{right}°", "x"), (20, 20, -20), strict=True)
    shapes: list[Shape] = [("polygon", corners, rng.choice(COLOURS))]
    shapes += [("text", (x, y + offset), text) for (x, y), text, offset in labels]
    solution = f"A triangle's angles add up to 180, and 180 - {left} - {right} = {180 - left - right}."
    return Diagram("How many degrees is the angle x?", 180 - left - right, solution, shapes, str(sorted([left, right])))


def _compute_box_corners(x: float, y: float, width: float, height: float) -> list[tuple[float, float]]:
    return [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]


def _render_shapes(shapes: list[Shape]) -> Image.Image:
    canvas = ImageDraw.Draw(image := Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white"))
    for type_name, coordinates, value in shapes:
        if type_name == "text":
            canvas.text(coordinates, value, "black", anchor="mm", font_size=28)
        else:
            (canvas.ellipse if type_name == "circle" else canvas.polygon)(coordinates, value, "black", 2)
    return image


TYPES = {"count": _generate_count, "sides": _generate_sides, "area": _generate_area, "angle": _generate_angle}
KNOWLEDGE_POINTS = {
    "count": "Counting->Shapes",
    "sides": "Geometry->Polygons",
    "area": "Geometry->Area",
    "angle": "Geometry->Angles",
}
DiagramType = Literal["count", "sides", "area", "angle"]


class DiagramGenerator(ProblemGenerator):
    """Generates problems with one PNG image each."""

    types: Annotated[list[DiagramType], BeforeValidator(ensure_list)] = Field(list(TYPES), min_length=1)  # type: ignore[arg-type]
    shuffled: bool = False  # an ablation: each problem gets the image of the next problem of its type

    def generate_rows(self, split: Split) -> Iterator[dict[str, Any]]:
        """Yield the rows of `split`."""
        rng = Random(self.seed)

        def draw_row() -> tuple[str, dict[str, Any]]:
            type_name = rng.choice(self.types)
            while not self.is_in_split(split, (diagram := TYPES[type_name](rng)).key):
                pass
            row = {
                "problem": diagram.problem,
                "answer": str(diagram.answer),
                "solution_idea": diagram.solution,
                "type": type_name,
            }
            return diagram.key, row | {"knowledge_points": [KNOWLEDGE_POINTS[type_name]], "images": diagram.shapes}

        rows = self.draw_distinct_rows(split, draw_row)
        for row in _rotate_images(list(rows)) if self.shuffled else rows:
            yield row | {"images": [encode_data_url(encode_png(_render_shapes(row["images"])))]}


def _rotate_images(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    by_type = defaultdict(list)
    for row in rows:
        by_type[row["type"]].append(row["images"])
    rotated = {type_name: iter(images[1:] + images[:1]) for type_name, images in by_type.items()}
    return (row | {"images": next(rotated[row["type"]])} for row in rows)
