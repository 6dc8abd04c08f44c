"""CSV and TSV reader. Cells stay text."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice, pairwise, tee
from pathlib import Path
from typing import Any, TextIO

from grpo.data.values import TableRow, normalize_column_name
from grpo.errors import InputError

MAX_HEADER_LINES = 30  # searched for the header
_SUMMARY_LABEL = re.compile(r"\s*(?:(?:grand |sub)?totals?|sum|average|合计|总计)\s*:?\s*", re.I)
_NUMBER_CELL = re.compile(r"\W*\d[\d\W]*(?:E[-+]\d+)?")  # with any sign, currency or percent


def read_table(file: TextIO, path: Path, known_columns: Collection[str]) -> Iterator[tuple[int, TableRow]]:
    """Yield each row with its line number. The last row is flagged if it is a row of totals."""
    for current, following in pairwise(chain(_read_rows(file, path, known_columns), [None])):
        assert current is not None
        if following is None:
            current[1].is_summary = _is_summary(current[1])
        yield current


def _is_summary(row: TableRow) -> bool:
    """Return whether one cell is a label such as "Total", and all others are numbers or blank."""
    texts = [cell for cell in row.values() if cell and not _NUMBER_CELL.fullmatch(cell)]
    return len(row) > 1 and len(texts) == 1 and bool(_SUMMARY_LABEL.fullmatch(texts[0]))


def _read_rows(file: TextIO, path: Path, known_columns: Collection[str]) -> Iterator[tuple[int, TableRow]]:
    csv.field_size_limit(2**31 - 1)
    header_index, delimiter = _find_header(file, path, known_columns)
    is_quoted = delimiter != "\t" or _has_quoting(file, header_index)
    file.seek(0)
    records = _read_records(islice(file, header_index, None), delimiter, is_quoted)
    line = header_index + 1
    try:
        header, verbatim_header, line_count = next(records)
        # In a file with a space after each delimiter, leading spaces are padding.
        is_padded = header[1:] != verbatim_header[1:]
        header = [cell.strip() for cell in header]
        while not header[-1]:
            header.pop()
        names = [normalize_column_name(cell) for cell in header if cell]
        if duplicates := {name for name in names if names.count(name) > 1}:
            raise InputError(f"{path} line {line} has two columns called {duplicates.pop()}.")
        # A `prompt` is not stripped, because its spaces affect tokenization.
        stripped_columns = [name for name in header if normalize_column_name(name) in ("problem", "question")]
        line += line_count
        for cells, verbatim_cells, line_count in records:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{path} line {line} has {len(cells)} cells under a header of {len(header)}. "
                    f"Put double quotes around a cell that contains {delimiter!r}."
                )
            if "".join(cells).strip() and cells[: len(header)] != header:
                row = TableRow(
                    (name, cell if cell.strip() else None) for name, cell in zip(header, cells, strict=False) if name
                )
                row |= {name: text.strip() for name in stripped_columns if (text := row.get(name))}
                pairs = zip(header, cells if is_padded else verbatim_cells, strict=False)
                row.verbatim = {name: cell for name, cell in pairs if name and cell and cell != row[name]}
                row.delimiter = delimiter
                yield line, row
            line += line_count
    except csv.Error as error:
        raise InputError(f"{path} line {line} has a double quote that is not closed or doubled ({error}).") from None


def _find_header(file: TextIO, path: Path, known_columns: Collection[str]) -> tuple[int, str]:
    """Return the index and delimiter of the first line with two known column names, or else with one."""

    def score_line(index: int, delimiter: str) -> tuple[int, int, int]:
        cells = next(csv.reader([first_lines[index]], delimiter=delimiter, skipinitialspace=True), [])
        known_count = sum(normalize_column_name(cell) in known_columns for cell in cells)
        non_empty_count = sum(map(bool, cells)) if known_count else 0
        return min(known_count, 2), min(non_empty_count, 2), -index

    first_lines = list(islice(file, MAX_HEADER_LINES))
    choices = [(index, delimiter) for index in range(len(first_lines)) for delimiter in ",;\t"]
    if ".tsv" in map(str.lower, path.suffixes):
        choices.sort(key=lambda choice: choice[1] != "\t")
    index, delimiter = max(choices, key=lambda choice: score_line(*choice), default=(0, ""))
    if not first_lines or not score_line(index, delimiter)[0]:
        raise InputError(
            f"{path} has no header with a column such as problem or question in its first {MAX_HEADER_LINES} lines. "
            "Name its columns, as in `columns: {problem: Task, answer: Result}`."
        )
    return index, delimiter


def _has_quoting(file: TextIO, header_index: int) -> bool:
    """Return whether a TSV file quotes cells as CSV does. Spreadsheets do, and other programs write quotes literally.

    It does not if every line has the same number of tabs, and parsing with quoting fails or merges lines.
    """
    file.seek(0)
    if len({line.count("\t") for line in islice(file, header_index, None) if not line.isspace()}) > 1:
        return True
    file.seek(0)
    records = csv.reader(islice(file, header_index, None), delimiter="\t", skipinitialspace=True, strict=True)
    try:
        return not any("\t" in cell for cells in records for cell in cells)
    except csv.Error:
        return False


def _read_records(lines: Iterator[str], delimiter: str, is_quoted: bool) -> Iterator[tuple[list[str], list[str], int]]:
    """Yield each record's cells without leading spaces, its cells with them, and its line count."""
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    lines, copies = tee(lines)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    previous_end = 0
    for cells in reader:
        record_lines, previous_end = list(islice(copies, reader.line_num - previous_end)), reader.line_num
        unstripped_cells = next(csv.reader(record_lines, delimiter=delimiter, quoting=quoting), cells)
        # They differ by more than spaces where a space precedes an opening quote.
        pairs = zip(cells, unstripped_cells if len(unstripped_cells) == len(cells) else cells, strict=True)
        yield (
            cells,
            [unstripped if unstripped.lstrip(" ") == cell else cell for cell, unstripped in pairs],
            len(record_lines),
        )
