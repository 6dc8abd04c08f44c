"""Three-way merge of a user's edits to the output and review files into the next build.

Edits are found by comparing both files with a baseline, which stores each problem as it was generated and as it was
written. Without a baseline, whatever differs from the newly generated problem counts as an edit, so nothing is lost.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.data.readers import read_rows
from grpo.data.values import Row, strip_float_literals
from grpo.errors import InputError
from grpo.run import atomic_io

_EDITABLE_CELLS = ("type", "equation", "answer", "background", "paper")


@dataclass
class UserEdits:
    """The differences between the files of the previous build and its baseline."""

    output_path: Path
    review_path: Path
    rows: dict[str, Row]  # the output file's rows, by id
    added_rows: list[Row]  # the output file's rows with a missing or duplicate id
    baselines: dict[str, Row]  # the previous build's, by id
    next_baselines: dict[str, Row]  # this build's, by id

    @classmethod
    def read_files(cls, output_path: Path, review_path: Path) -> "UserEdits":
        """Read the output file and the baseline of the previous build, where they exist."""
        edits = cls(output_path, review_path, {}, [], {}, {})
        if output_path.exists():
            for _, row in read_rows(output_path, ()):
                if type(row.get("id")) is str and row["id"] not in edits.rows:
                    edits.rows[row["id"]] = strip_float_literals(row)
                else:
                    edits.added_rows.append(strip_float_literals(row))
        if edits.baseline_path.exists():
            edits.baselines = {row["id"]: strip_float_literals(row) for _, row in read_rows(edits.baseline_path, ())}
        return edits

    @property
    def baseline_path(self) -> Path:
        """The file that stores the baseline of each problem."""
        return self.output_path.with_suffix(".baseline.jsonl")

    def is_deleted(self, problem_id: str) -> bool:
        """Return whether the previous build wrote the problem to the output file, and the user removed it."""
        was_written = self.baselines.get(problem_id, {}).get("in_output")
        return bool(was_written) and self.output_path.exists() and problem_id not in self.rows

    def apply_edits(self, generated: Row, cells: Row) -> Row:
        """Return `generated` with the current and earlier edits of both files. `cells` is its review row."""
        problem_id = generated["id"]
        baseline = self.baselines.get(problem_id) or {"generated": generated, "written": generated}
        written: Row = baseline["written"]
        output_changes = _find_changes(written, self.rows.get(problem_id, written))
        review_changes = self._find_cell_changes(written, cells)
        for name in output_changes.keys() & review_changes.keys():
            if review_changes[name] is not None and str(output_changes[name]).strip() != review_changes[name]:
                raise InputError(
                    f"The {name} of {problem_id} was edited differently in {self.output_path} and in "
                    f"{self.review_path}. Make the two values equal, or clear the cell."
                )
        changes = _find_changes(baseline["generated"], written)
        changes = {name: value for name, value in changes.items() if review_changes.get(name, True) is not None}
        changes |= {name: value for name, value in review_changes.items() if value is not None} | output_changes
        row = {name: value for name, value in (generated | changes).items() if value is not None}
        self.next_baselines[problem_id] = {"id": problem_id, "generated": generated, "written": row}
        return row

    def _find_cell_changes(self, written: Row, cells: Row) -> Row:
        """Return the edited cells by column. An empty cell maps to None, which restores the generated value."""
        cell, versions = _read_cell(cells.get("options")), (written, self.rows.get(written["id"], written))
        if cell and not any(_is_same_cell(cell, format_options(row.get("options"))) for row in versions):
            raise InputError(
                f"{self.review_path}: the options of {written['id']} were edited, and that cell cannot be parsed. "
                f"Make the edit in {self.output_path}, and clear the cell."
            )
        values = {name: _read_cell(cells[name]) for name in _EDITABLE_CELLS if name in cells}
        return {name: value for name, value in values.items() if not _is_same_cell(value, written.get(name))}

    def list_other_rows(self) -> list[Row]:
        """Return the added or edited rows of the output file that this build did not generate."""
        others = [
            row
            for problem_id, row in self.rows.items()
            if problem_id not in self.next_baselines and row != self.baselines.get(problem_id, {}).get("generated")
        ]
        return [*others, *self.added_rows]

    def has_edited_cells(self, cells: Row) -> bool:
        """Return whether a review row, whose problem this build did not generate, differs from its baseline."""
        generated = self.baselines.get(cells["id"], {}).get("generated")
        if generated is None:
            return True
        return not all(_is_same_cell(_read_cell(cells.get(name)), generated.get(name)) for name in _EDITABLE_CELLS)

    def write_baselines(self, output_rows: list[Row]) -> None:
        """Write the baseline file. An edited problem keeps its entry, in case a later build generates it again."""
        written_ids = {row.get("id") for row in output_rows if type(row.get("id")) is str}
        retained = {problem_id: row for problem_id, row in self.baselines.items() if problem_id in written_ids}
        baselines = (retained | self.next_baselines).items()
        records = (row | {"in_output": problem_id in written_ids} for problem_id, row in baselines)
        atomic_io.write_jsonl(self.baseline_path, records)


def format_options(options: Any) -> Any:
    """Format a mapping of options as one review cell. Any other value is returned unchanged."""
    return " | ".join(f"{letter}: {text}" for letter, text in options.items()) if type(options) is dict else options


def _find_changes(before: Row, after: Row) -> Row:
    """Return the fields of `after` that differ from `before`. A removed field maps to None."""
    return {name: after.get(name) for name in before | after if before.get(name) != after.get(name)}


def _read_cell(cell: str | None) -> str | None:
    """Return the cell's text without the leading apostrophe that prevents formula injection in a spreadsheet."""
    if cell is None:
        return None
    return (cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell).strip()


def _is_same_cell(cell: str | None, value: Any) -> bool:
    """Compare despite a spreadsheet's changes to line breaks and to numbers, such as the paper id 2401.01230."""
    if (cell or "").split() == str(value or "").split():
        return True
    try:
        return float(cell or "") == float(value)
    except (TypeError, ValueError):
        return False
