"""`grpo write`: samples draft problems, removes near-duplicates, and verifies the rest by solving them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from grpo.config import Recipe
from grpo.config.schema import SourceConfig
from grpo.data.columns import ColumnResolver, InvalidRowError
from grpo.data.images import IMAGE_MARKER_PATTERN
from grpo.data.problems import Problem
from grpo.errors import InputError
from grpo.evaluation.grading import Record
from grpo.run import atomic_io
from grpo.run.directory import RunDirectory
from grpo.systems.problem_writer.annotated_problem import format_stem
from grpo.systems.problem_writer.parts import parse_problem_parts
from grpo.systems.problem_writer.tasks import Row
from grpo.training.evaluation_run import run_evaluation

OUTPUT_FILES = ("all.jsonl", "problems.jsonl", "drafts.jsonl", "solving.jsonl")
ModelSpec = tuple[Recipe, Path | None]  # an inference recipe, and the run that trained its model


@dataclass(frozen=True)
class ProblemWriter:
    """The validated arguments of `grpo write`, and its pipeline."""

    writer: ModelSpec
    solver: ModelSpec
    requests: Sequence[Row]
    known_problems: Sequence[str]  # stems that a draft must not copy
    draft_count: int  # per request
    solution_count: int  # per draft
    max_similarity: float
    output_directory: Path

    def write_problems(self) -> dict[str, Any]:
        """Write all.jsonl and problems.jsonl, and return the metrics.

        Drafting and solving each run as an evaluation in a subdirectory, so both resume.
        """
        self._check_unedited()
        requests = [request for request in self.requests for _ in range(self.draft_count)]
        eval_metrics, groups = self._sample_groups(self.writer, "drafts", requests, {"samples": 1})
        drafts = [_parse_draft(request, record) for request, (record,) in zip(requests, groups, strict=True)]
        self._mark_copies(_select_drafts(drafts, "new"))
        if new_drafts := _select_drafts(drafts, "new"):
            self._verify_drafts(new_drafts)
        atomic_io.write_jsonl(self.output_directory / "all.jsonl", drafts)
        atomic_io.write_jsonl(self.output_directory / "problems.jsonl", _select_drafts(drafts, "agreed"))
        rubric_metrics = {name: value for name, value in eval_metrics.items() if name.startswith("rubric/")}
        return _compute_metrics(drafts) | rubric_metrics

    def _check_unedited(self) -> None:
        """Raise `InputError` if problems.jsonl differs from what the previous invocation wrote."""
        path = self.output_directory / "problems.jsonl"
        drafts = RunDirectory(self.output_directory).read_records("all.jsonl")
        expected = "".join(map(atomic_io.to_json, _select_drafts(drafts, "agreed")))
        if path.exists() and path.read_bytes() != expected.encode(errors="backslashreplace"):
            raise InputError(f"{path} was edited, and would be overwritten. Move it, or choose another --output.")

    def _sample_groups(
        self, model: ModelSpec, name: str, rows: list[Row], eval_overrides: dict[str, Any]
    ) -> tuple[dict[str, Any], list[list[Record]]]:
        """Evaluate `model` on `rows` in the subdirectory `name`. Return the metrics, and the records of each row."""
        recipe, run_path = model
        rows_path, eval_directory = self.output_directory / f"{name}.jsonl", self.output_directory / name
        atomic_io.write_jsonl(rows_path, rows)
        temperature = recipe.eval.temperature or recipe.rollout.temperature or 1.0  # greedy samples would be identical
        eval_overrides = {"temperature": temperature, "text": None, "by": [], "error_classes": []} | eval_overrides
        data_overrides = {"train": None, "holdout": None, "eval": SourceConfig(name=str(rows_path))}
        overrides = {
            "data": recipe.data.model_copy(update=data_overrides),
            "eval": recipe.eval.model_copy(update=eval_overrides),
            "output_dir": str(eval_directory),
        }
        summary = run_evaluation(recipe.model_copy(update=overrides), run_path)
        groups = defaultdict(list)
        for record in RunDirectory(eval_directory).read_records("samples.jsonl"):
            groups[record["index"]].append(record)
        return summary["eval"], [groups[index] for index in range(len(rows))]

    def _mark_copies(self, drafts: list[Row]) -> None:
        """Set each draft's novelty against the known problems and earlier kept drafts, and mark near-duplicates."""
        references = list(map(_normalize_text, self.known_problems))
        for draft in drafts:
            text = _normalize_text(format_stem(Problem("a draft", draft)))
            nearest = process.extractOne(text, references, scorer=Levenshtein.normalized_similarity)
            draft["novelty"] = 1 - nearest[1] if nearest else 1.0
            if nearest and nearest[1] > self.max_similarity:
                draft["status"] = "copy"
            else:
                references.append(text)

    def _verify_drafts(self, drafts: list[Row]) -> None:
        """Solve each draft, and mark it `agreed` if a majority of the solutions match its answer, else `disputed`."""
        columns = ("problem", "options", "images", "answer")
        rows: list[Row] = [{name: draft[name] for name in columns if name in draft} for draft in drafts]
        eval_overrides = {"samples": self.solution_count, "rubric": {}, "judge": None, "judge_answers": False}
        _, groups = self._sample_groups(self.solver, "solving", rows, eval_overrides)
        for draft, group in zip(drafts, groups, strict=True):
            has_majority = 2 * sum(record["correct"] for record in group) > len(group)
            draft |= {"status": "agreed" if has_majority else "disputed", "agrees": has_majority}
            draft["solver_answers"] = [record["answer"] for record in group]


def _select_drafts(drafts: Iterable[Row], status: str) -> list[Row]:
    return [draft for draft in drafts if draft["status"] == status]


def _parse_draft(request: Row, record: Record) -> Row:
    """Return the completion as a problem row with status `new`, or as a row with status `incomplete`."""
    parts = parse_problem_parts(IMAGE_MARKER_PATTERN.sub("", record["completion"]), record["finished"])
    if parts is None or not _is_valid_row(parts.stem, parts.answer):
        return {"status": "incomplete", "reply": record["completion"]}
    draft: Row = {"status": "new", "problem": parts.stem, "answer": parts.answer, "solution_idea": parts.solution_idea}
    statement, *segments = re.split(r"\n([A-J])[.．)]\s*", parts.stem)
    letters, options = segments[::2], segments[1::2]
    if parts.answer in letters and "".join(letters) in "ABCDEFGHIJ":
        # With an `options` column, the checker accepts an option's value as well as its letter.
        draft |= {"problem": statement, "options": dict(zip(letters, options, strict=True))}
    if "images" in request:
        draft["images"] = request["images"]
    return draft | {"design_idea": parts.design_idea, "rubric": record.get("rubric")}


def _is_valid_row(stem: str, answer: str) -> bool:
    """Return whether the data loader accepts a row with this stem and answer."""
    try:
        ColumnResolver({}).standardise_row({"problem": stem, "answer": answer})
    except InvalidRowError:
        return False
    return True


def _normalize_text(text: str) -> str:
    return re.sub(r"[\s$]", "", IMAGE_MARKER_PATTERN.sub("", text).casefold())


def _compute_metrics(drafts: list[Row]) -> dict[str, Any]:
    complete = [draft for draft in drafts if draft["status"] != "incomplete"]
    novel = [draft for draft in complete if draft["status"] != "copy"]
    return {
        "drafts": len(drafts),
        "complete": len(complete) / len(drafts),
        "novelty": fmean(draft["novelty"] for draft in complete) if complete else None,
        "copies": 1 - len(novel) / len(complete) if complete else None,
        "agreement": fmean(draft["agrees"] for draft in novel) if novel else None,
        "kept": sum(draft["agrees"] for draft in novel),
    }
