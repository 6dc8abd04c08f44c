"""Column type inference that matches `datasets.load_dataset`. A type depends on all rows of the source."""

import re
from typing import Any

from grpo.data.values import Row, strip_float_literals

# The strings that pandas parses as a missing value.
_NA_VALUES = {*"nan -nan NaN -NaN NA <NA> N/A n/a #NA #N/A null NULL None 1.#IND -1.#IND 1.#QNAN -1.#QNAN".split()}
_NA_VALUES |= {"#N/A N/A"}
_CELL_PATTERNS = {
    int: re.compile(r" *[-+]?[0-9]{1,4000} *"),
    float: re.compile(r" *[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity) *", re.I),
    bool: re.compile("true|false", re.I),
}
_NONE_TYPE = type(None)


class ColumnTypes:
    """The value types seen in each column of a source.

    Unlike `datasets`, it keeps JSON dates as strings, and keeps an integer that no float can represent exactly.
    """

    def __init__(self, is_table: bool) -> None:
        self._is_table = is_table
        self._types: dict[str, set[type]] = {}  # by column name

    def add_row(self, row: Row) -> None:
        """Record the type of each value in `row`."""
        for name, value in row.items():
            types = self._types.get(name) or self._types.setdefault(name, set())
            if str in types:
                continue
            if self._is_table:
                types.add(_infer_cell_type(value))
            else:
                types.add(float if isinstance(value, float) else type(value))

    def convert_value(self, name: str, value: Any) -> Any:
        """Convert `value` to the inferred type of the column `name`."""
        types = self._types.get(name, set())
        if not self._is_table:
            return _widen_integer(value) if types - {_NONE_TYPE} == {int, float} else strip_float_literals(value)
        if value is None or value in _NA_VALUES:
            return None
        if types - {_NONE_TYPE} == {bool}:
            return value.lower() == "true"
        if not types <= {int, float, _NONE_TYPE}:
            return value
        number = _infer_cell_type(value)(value)
        return number if types == {int} else _widen_integer(number)


def _infer_cell_type(cell: str | None) -> type:
    if cell is None or cell in _NA_VALUES:
        return _NONE_TYPE
    return next((value_type for value_type, pattern in _CELL_PATTERNS.items() if pattern.fullmatch(cell)), str)


def _widen_integer(number: Any) -> Any:
    """Convert `number` to a float, unless it is None or that would round it."""
    return number if number is None or (type(number) is int and abs(number) > 2**53) else float(number)
