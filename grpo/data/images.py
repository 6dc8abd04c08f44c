"""Image loading and validation. The text of a row gets one <image> marker per image, in order."""

import base64
import binascii
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo.data.columns import IMAGE_COLUMN
from grpo.data.messages import Messages
from grpo.data.problems import TEXT_COLUMNS, Problem
from grpo.data.values import InvalidRowError, Row, map_leaves, normalize_column_name, parse_json_cell
from rollouts.images import FORMATS, encode_normalized_data_url, open_image

IMAGE_MARKER = "<image>"
IMAGE_MARKER_PATTERN = re.compile(r"<image[ _]?(\d{0,3})>")
MAX_IMAGES, MAX_BYTES, MAX_PIXELS, MAX_ASPECT_RATIO = 16, 20 * 2**20, 50_000_000, 200
_CONVERSATION_COLUMNS = ("prompt", "messages", "completion", "chosen", "rejected")
_IMAGE_CARRYING_COLUMNS = {"images", *_CONVERSATION_COLUMNS}


def attach_images(row: Row, directory: Path | None, ignore: bool = False) -> None:
    """Set `row["images"]` to the encoded image files, and insert their markers in its text.

    Paths are relative to `directory`, and are rejected if it is None. With `ignore`, images are removed.
    """
    if _IMAGE_CARRYING_COLUMNS.isdisjoint(row):
        return
    marker = "" if ignore else IMAGE_MARKER
    embedded = [
        list(_flatten_content_parts(row, name, marker)) for name in _CONVERSATION_COLUMNS if type(row.get(name)) is list
    ]
    if ignore or not (images := parse_image_list(row.get("images")) or next(filter(None, embedded), [])):
        if "images" in row:
            row["images"] = None
        return
    if len(images) > MAX_IMAGES:
        raise InvalidRowError(f"it has {len(images)} images, and the limit is {MAX_IMAGES}")
    files = [read_image(image, directory) for image in images]
    prompt_column = next((name for name in (*TEXT_COLUMNS, "messages") if row.get(name) is not None), None)
    column_groups = [[prompt_column, "options"]] if prompt_column else []  # each must mark every image once
    for name in ("messages", "chosen", "rejected"):
        if row.get(name) and name != prompt_column and (not prompt_column or _is_full_conversation(row[name])):
            column_groups.append([name])
    if not column_groups:
        raise InvalidRowError("it has an image, but no prompt or problem to insert it into")
    for columns in column_groups:
        row["images"] = [files[index] for index in _insert_markers(row, columns, len(files))]
    row.update({name: None for name in row if name != "images" and IMAGE_COLUMN.fullmatch(normalize_column_name(name))})


def has_image_marker(content: Any) -> bool:
    """Return whether a string or conversation contains a marker such as <image> or <image1>."""
    return bool(
        IMAGE_MARKER_PATTERN.search(content)
        if type(content) is str
        else any(map(IMAGE_MARKER_PATTERN.search, _list_texts(content)))
    )


def split_content_parts(messages: Messages, image_parts: Iterator[dict[str, Any]]) -> Messages:
    """Convert each content to a list of text and image parts, the form that chat templates and endpoints take."""

    def split_content(content: str) -> Iterator[dict[str, Any]]:
        for number, text in enumerate(content.split(IMAGE_MARKER)):
            if number:
                yield next(image_parts, {"type": "text", "text": IMAGE_MARKER})
            if text or not content:
                yield {"type": "text", "text": text}

    return [message | {"content": list(split_content(message["content"]))} for message in messages]


def read_image(value: Any, directory: Path | None) -> bytes:
    """Return a validated image file from a path, a data: URL, bytes, or a {bytes, path} dict of `datasets`."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    name = f"the image {value.strip():.200}" if isinstance(value, str) and value[:5] != "data:" else "an image"
    file = value if isinstance(value, bytes) else _read_image_bytes(value, directory, name)
    if len(file) > MAX_BYTES:
        raise InvalidRowError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        with warnings.catch_warnings(action="ignore"):  # about the image size, which is checked below
            image = open_image(file)
        is_within_limits = image.width * image.height <= MAX_PIXELS and max(image.size) <= MAX_ASPECT_RATIO * min(
            image.size
        )
        if is_within_limits:
            image.load()
    except Exception as error:  # Pillow raises many exception types
        cause = f"is none of {', '.join(FORMATS)}" if "identify" in str(error) else f"cannot be decoded ({error})"
        raise InvalidRowError(f"{name} {cause}") from None
    if not is_within_limits:
        limits = f"{MAX_PIXELS // 10**6} million pixels, and an aspect ratio of {MAX_ASPECT_RATIO}"
        raise InvalidRowError(f"{name} is {image.width} by {image.height} pixels. The limits are {limits}")
    if image.mode[0] in "IF":
        raise InvalidRowError(f"{name} has over 8 bits a pixel, which would be clipped to white. Convert it to 8 bits")
    return file


def _read_image_bytes(value: Any, directory: Path | None, name: str) -> bytes:
    if not isinstance(value, str):
        raise InvalidRowError(f"an image should be a path, a data: URL, bytes or a PIL image, but is {value!r:.60}")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except (binascii.Error, ValueError):
            raise InvalidRowError("an image's data: URL is not base64") from None
    if directory is None or "://" in value:
        raise InvalidRowError(
            f"{name} is not in the data, and nothing is fetched. Download it, and use its path in a local file"
        )
    path = directory / value.strip().replace("\\", "/")
    try:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidRowError(f"{name} cannot be read ({error.strerror})") from None
    raise InvalidRowError(f"{name} is missing. Its path is relative to {directory}")


def _is_full_conversation(value: Any) -> bool:
    """Return whether `value` is a conversation that includes the prompt."""
    return type(value) is list and isinstance(value[0], dict) and value[0].get("role") != "assistant"


def parse_image_list(value: Any) -> list[Any]:
    """Return the non-empty image references in a column value, as a list."""
    if isinstance(value, str) and value.lstrip().startswith("["):  # a list serialized in a table cell
        value = parse_json_cell(value)
    return [item for item in (value if isinstance(value, list) else [value]) if item not in (None, "")]


def _flatten_content_parts(row: Row, name: str, marker: str) -> Iterator[Any]:
    """Convert each list of content parts in `row[name]` to text, and yield the images embedded in the parts."""
    row[name] = [dict(message) if isinstance(message, dict) else message for message in row[name]]
    for message in row[name]:
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            parts, message["content"] = message["content"], ""
            for part in parts:
                part_type = part.get("type") if isinstance(part, dict) else None
                if part_type == "text" and isinstance(part.get("text"), str):
                    message["content"] += part["text"]
                elif part_type in ("image", "image_url"):
                    message["content"] += marker
                    candidates = (part.get(key) for key in ("image", "image_url", "url", "path"))
                    yield from [image for image in candidates if image][:1]
                else:
                    raise InvalidRowError(
                        f"a part of a message in `{name}` should be text or an image, but is {part!r:.60}"
                    )


def _insert_markers(row: Row, columns: list[str], count: int) -> list[int]:
    """Normalize the markers in `columns`, and return the image indices in marker order. Unmarked images come first."""
    markers = [
        number
        for name in columns
        for text in _list_texts(row.get(name))
        for number in IMAGE_MARKER_PATTERN.findall(text)
    ]
    if "" in markers and markers != [""] * count:
        raise InvalidRowError(f"it has {len(markers)} markers such as {IMAGE_MARKER}, and {count} images")
    if count > 1 and (out_of_range := [number for number in markers if number and not 1 <= int(number) <= count]):
        raise InvalidRowError(f"it mentions image {out_of_range[0]}, but has {count}, counted from 1")
    order: list[int] = []

    def replace_marker(match: re.Match[str]) -> str:
        index = int(match[1]) - 1 if match[1] and count > 1 else len(order) % count
        if index not in order:
            order.append(index)
            return IMAGE_MARKER
        return f"image {match[1]}"  # a repeated reference, or a panel of a single image

    for name in filter(row.get, columns):
        row[name] = map_leaves(row[name], str, lambda text: IMAGE_MARKER_PATTERN.sub(replace_marker, text))
    unmarked = [index for index in range(count) if index not in order]
    content = row[columns[0]]
    if isinstance(content, str):
        row[columns[0]] = IMAGE_MARKER * len(unmarked) + content
    elif unmarked:
        messages = [message for message in content if isinstance(message, dict)] if type(content) is list else []
        user_message = next((message for message in messages if message.get("role") == "user"), {})
        if not isinstance(user_message.get("content"), str):
            raise InvalidRowError("it has an image, but no user message to insert it into")
        user_message["content"] = IMAGE_MARKER * len(unmarked) + user_message["content"]
    return unmarked + order


def _list_texts(value: Any) -> list[str]:
    if isinstance(value, list | dict):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _list_texts(item)]
    return [value] if isinstance(value, str) else []


def build_image_urls(problem: Problem) -> list[str]:
    """Return a data: URL for each image of `problem`, with the pixels that the model receives."""
    return list(map(encode_normalized_data_url, problem.images))
