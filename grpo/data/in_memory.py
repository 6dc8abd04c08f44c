"""In-memory datasets: the rows of a `datasets.Dataset`, a DataFrame, a list of dicts or a map-style dataset.

Each row is copied to the JSON types that the file readers produce, so that it gets the same validation. A column that
this conversion changes also keeps a snapshot of its original value, which is what reward functions receive.
"""

import datetime
import io
import numbers
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from grpo.config.limits import MAX_DEPTH
from grpo.config.schema import SourceConfig
from grpo.data.columns import IMAGE_COLUMN
from grpo.data.directories import SPLIT_NAMES, DatasetRole
from grpo.data.python_objects import EncodedImage, dump_object, hash_object, is_tensor, load_object
from grpo.data.readers import NumberedRows, build_narrow_float
from grpo.data.values import InMemoryRow, InvalidRowError, PythonObject, map_leaves, normalize_column_name
from grpo.errors import InputError

FETCH_BATCH_SIZE = 32  # rows fetched at once; each may contain decoded images
_JSON_SCALARS = frozenset([str, int, float, bool, bytes, type(None)])
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def is_in_memory(source: SourceConfig) -> bool:
    """Return whether `source` is an in-memory dataset, or was one when its recipe was stored."""
    return source.rows is not None or (source.name.startswith("<") and source.name.endswith(">"))


def read_in_memory_rows(source: SourceConfig, role: DatasetRole, known_columns: Collection[str]) -> NumberedRows:
    """Yield a copy of each row of `source.rows` with its index. `known_columns` are the names that have a role."""
    dataset, arrow_types = _select_dataset(source, role), None
    if _is_instance(dataset, "datasets", "Dataset"):
        arrow_types = {field.name: field.type for field in dataset.features.arrow_schema}
        rows = _iterate_hub_dataset(dataset, source.name)
    elif _is_instance(dataset, "pandas", "DataFrame"):
        columns, arrow_types = _convert_data_frame(dataset, source.name)
        rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    else:
        rows = _iterate_map_style(dataset, source.name)
    converter = _RowConverter(arrow_types, known_columns, source.columns.get("images"))
    for index, row in enumerate(rows):
        try:
            yield index, converter.convert_row(row)
        except InvalidRowError as error:
            raise InputError(f"{source.name} index {index}: {error}.") from None


def _select_dataset(source: SourceConfig, role: DatasetRole) -> Any:
    """Return the non-empty map-style dataset that `source.rows` is, or contains as a split."""
    dataset, name = source.rows, source.name
    if dataset is None:
        raise InputError(
            f"data.{role} is {name}, an in-memory dataset whose rows are not stored with the recipe. Pass it again as "
            f"grpo.Trainer({role}_dataset=...), or save the rows to a file and set data.{role}=FILE."
        )
    if isinstance(dataset, Mapping) and dataset:
        dataset = _select_split(dataset, source, role)
    elif source.split:
        raise InputError(f"{name} is a single dataset, so split={source.split} does not apply. Remove `split`.")
    type_name = type(dataset).__name__
    is_stream = any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)  # of datasets or torch
    if is_stream or isinstance(dataset, Iterator):
        raise InputError(
            f"{name} is a stream (type {type_name}), but shuffling and resuming need random access to a finite "
            "dataset. Pass list(dataset), or list(itertools.islice(dataset, ROW_COUNT)) for its first rows."
        )
    if isinstance(dataset, str | bytes) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"{name} has type {type_name}. Pass a datasets.Dataset, a DataFrame, or a sequence of dicts with __len__ "
            f"and __getitem__. For a path or a dataset name, set data.{role}."
        )
    if len(dataset) == 0:
        raise InputError(f"{name} is empty. Pass a dataset with at least one row; a filter may have removed them all.")
    return dataset


def _select_split(splits: Mapping[Any, Any], source: SourceConfig, role: DatasetRole) -> Any:
    candidates = [source.split] if source.split else SPLIT_NAMES[role]
    for split in candidates:
        if split in splits:
            return splits[split]
    raise InputError(
        f"{source.name} is a {type(splits).__name__} with the keys {', '.join(map(str, splits)):.200}, and has no "
        f"{candidates[0]} split. Pass one split, as in dataset[{next(iter(splits))!r}]. For a dict of columns, pass "
        "datasets.Dataset.from_dict(columns)."
    )


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Test for a class without importing its module, which the caller has imported if `value` is an instance."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _iterate_map_style(dataset: Any, name: str) -> Iterator[Any]:
    """Fetch rows as torch's DataLoader does, so that a transform gets the same kind of batch as in TRL."""
    row_count = len(dataset)
    for start in range(0, row_count, FETCH_BATCH_SIZE):
        indices = list(range(start, min(start + FETCH_BATCH_SIZE, row_count)))
        origin = f"{name} index {start} to {indices[-1]}"
        try:
            if getattr(dataset, "__getitems__", None):
                rows = dataset.__getitems__(indices)
            else:
                rows = (dataset[index] for index in indices)  # lazily, because __getitem__ may reuse one dict
            fetched_count = 0
            for row in rows:
                fetched_count += 1
                yield row
        except Exception as error:  # from the user's transform or __getitem__
            raise InputError(f"{origin}: fetching a row raised {type(error).__name__}: {error}") from error
        if fetched_count != len(indices):
            raise InputError(
                f"{origin}: the dataset returned {fetched_count} rows for {len(indices)} indices. A transform must "
                "return a list with one value per row for each column."
            )


def _iterate_hub_dataset(dataset: Any, name: str) -> Iterator[Any]:
    """Yield formatted rows. Without a format, image columns stay encoded, which avoids compressing them again."""
    from datasets import Image as ImageFeature
    from datasets import List

    row_format, image_columns = dataset.format, []
    if row_format["type"] in (None, "arrow", "pandas", "polars"):  # the table formats do not define a row
        dataset = dataset.with_format(None, row_format["columns"], row_format["output_all_columns"])  # a deep copy
        for column, feature in dataset.features.items():
            is_list = isinstance(feature, List)
            image = feature.feature if is_list else feature
            if isinstance(image, ImageFeature) and image.decode and image.mode is None:
                encoded = replace(image, decode=False)
                dataset.info.features[column] = List(encoded, feature.length) if is_list else encoded
                image_columns.append(column)
    for row in _iterate_map_style(dataset, name):
        yield row | {column: _wrap_encoded_images(row[column]) for column in image_columns if column in row}


def _wrap_encoded_images(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_wrap_encoded_images, value))
    return None if value is None else EncodedImage(value)


def _convert_data_frame(frame: Any, name: str) -> tuple[dict[Any, list[Any]], dict[Any, Any]]:
    """Return the values and Arrow types by column, as `Dataset.from_pandas` converts them.

    A column that Arrow cannot represent keeps its Python objects. In both cases a missing value becomes None.
    """
    import pyarrow

    if levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)
    if frame.columns.has_duplicates:
        raise InputError(f"{name} has two columns called {frame.columns[frame.columns.duplicated()][0]}. Rename one.")
    columns, arrow_types = {}, {}
    for column, series in frame.items():
        try:
            array = pyarrow.array(series, from_pandas=True)
            columns[column], arrow_types[column] = array.to_pylist(), array.type
        except (pyarrow.ArrowException, OverflowError, TypeError):
            columns[column] = [None if is_na else value for value, is_na in zip(series, series.isna(), strict=True)]
    return columns, arrow_types


class _RowConverter:
    """Converts the rows of one dataset. `arrow_types` are its column types, if it stores its rows in Arrow."""

    def __init__(
        self, arrow_types: Mapping[str, Any] | None, known_columns: Collection[str], image_column: str | None
    ) -> None:
        self._is_arrow = arrow_types is not None
        self._image_column = normalize_column_name(image_column or "images")
        self._narrow_types = {
            name: np.float16 if "halffloat" in str(arrow_type) else np.float32
            for name, arrow_type in (arrow_types or {}).items()
            if normalize_column_name(str(name)) in known_columns and "float" in str(arrow_type)  # not "double"
        }
        self._verified_types: set[tuple[str, type]] = set()  # by column, those whose snapshot has been loaded once
        self._is_changed = False  # whether the current column has a value that is not of a JSON type

    def convert_row(self, row: Any) -> InMemoryRow:
        """Return a copy of `row` with JSON types, and with a snapshot of each column that had other types."""
        if not isinstance(row, Mapping):
            hint = "Each row must be a dict of columns, such as {'prompt': ..., 'answer': ...}"
            if isinstance(row, str):
                hint = "Pass [{'prompt': text} for text in texts], or use the key 'problem' to apply the chat template"
            raise InvalidRowError(f"the row has type {type(row).__name__} ({row!r:.60}). {hint}")
        converted = InMemoryRow()
        converted.is_from_arrow, converted.snapshots, converted.object_digest = self._is_arrow, {}, b""
        for name, value in row.items():
            if not isinstance(name, str):
                raise InvalidRowError(f"the column name {name!r:.60} is not a string. Rename that column")
            name, self._is_changed = str.__str__(name), False
            converted[name] = self._convert_value(value, name, depth=1)
            if name in self._narrow_types:
                converted[name] = _restore_narrow_floats(converted[name], self._narrow_types[name])
            if self._is_changed:
                self._add_snapshot(converted, name, value)
        return converted

    def _add_snapshot(self, row: InMemoryRow, name: str, value: Any) -> None:
        try:
            row.snapshots[name] = dump_object(value)
            row.object_digest += hash_object((name, value))
            if (name, type(value)) not in self._verified_types:
                self._verified_types.add((name, type(value)))
                load_object(row.snapshots[name])
        except Exception as error:  # __reduce__ may raise anything
            raise InvalidRowError(
                f"`{name}` cannot be pickled ({type(error).__name__}: {error!s:.200}). Define its class or function "
                "at module level, or store plain data in the row and build the object in the reward function"
            ) from error

    def _convert_value(self, value: Any, name: str, depth: int) -> Any:
        if type(value) in _JSON_SCALARS:
            return value
        if depth > MAX_DEPTH:
            raise InvalidRowError(f"`{name}` is nested over {MAX_DEPTH} levels deep, or contains itself")
        if type(value) is not list and not (type(value) is dict and all(type(key) is str for key in value)):
            self._is_changed = True
        if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
            return {str(key): self._convert_value(item, name, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._convert_value(item, name, depth + 1) for item in value]
        if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
            return self._convert_array(value, name, depth)
        return _convert_leaf(value, name)

    def _convert_array(self, array: Any, name: str, depth: int) -> Any:
        """Convert pixels to encoded images, and scalars and vectors to Python values. Numeric matrices stay opaque."""
        dtype, column = str(array.dtype).removeprefix("torch."), normalize_column_name(name)
        if dtype == "uint8" and array.ndim > 1 and (column == self._image_column or IMAGE_COLUMN.fullmatch(column)):
            return _encode_pixels(array, name)
        if array.ndim > 1 and dtype.startswith(("float", "bfloat", "int", "uint", "bool")):
            return _convert_leaf(array, name)
        items = self._convert_value(array.tolist(), name, depth + 1)
        return _restore_narrow_floats(items, np.dtype(dtype).type) if dtype in ("float16", "float32") else items


def _convert_leaf(value: Any, name: str) -> Any:
    if isinstance(value, EncodedImage):
        return value.value
    if isinstance(value, Image.Image):
        return _encode_image(value, name)
    if isinstance(value, str):
        return str.__str__(value)  # str() of an Enum member is its name
    for base in (int, float, bytes):
        if isinstance(value, base):
            return base(value)  # type: ignore[arg-type]
    if isinstance(value, numbers.Number | datetime.date | datetime.time | datetime.timedelta):
        return value  # as the Parquet reader leaves it; its text is exact
    return PythonObject(type(value).__name__, str(value))


def _restore_narrow_floats(value: Any, numpy_type: Any) -> Any:
    """Give each float that was widened from `numpy_type` its shortest decimal, so that a gold of 0.1 stays 0.1."""

    def restore_float(number: float) -> float:
        with np.errstate(over="ignore"):
            is_widened = float(numpy_type(number)) == number  # otherwise a transform has replaced it
        return build_narrow_float(number, numpy_type) if is_widened else number

    return map_leaves(value, float, restore_float)


def _encode_pixels(array: Any, name: str) -> Any:
    """Encode a [channels, height, width] tensor or a [height, width(, channels)] array, or a stack of either."""
    if array.ndim > 3:
        return [_encode_pixels(image, name) for image in array]
    pixels = array.cpu().numpy() if is_tensor(array) else array
    if is_tensor(array) and array.ndim == 3:
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim == 3 and not 1 <= pixels.shape[-1] <= 4:
        raise InvalidRowError(f"`{name}` has shape {tuple(array.shape)}, which is not an image's. Pass PIL images")
    return _encode_image(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), name)


def _encode_image(image: Image.Image, name: str) -> bytes:
    """Encode losslessly, with the EXIF orientation."""
    buffer = io.BytesIO()
    try:
        copy = image.copy()  # saving sets attributes on the image
        if copy.mode in _PNG_MODES:
            copy.save(buffer, "PNG", compress_level=1, exif=copy.getexif())
        else:
            copy.save(buffer, "TIFF")
    except (OSError, ValueError) as error:
        raise InvalidRowError(f"the PIL image in `{name}` cannot be read ({error})") from None
    return buffer.getvalue()
