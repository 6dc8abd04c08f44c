"""`derive`: builds the training rows of a stage from its problems, text corpora and samples of its initial model."""

import gc
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.config import Recipe
from grpo.config.fields import ensure_list
from grpo.config.schema import DERIVE_TASKS, DeriveConfig, SourceConfig
from grpo.data.dataset import ProblemDataset, load_problems
from grpo.data.problems import Problem
from grpo.data.splits import DatasetSplits, load_splits
from grpo.data.targets import TargetSpec
from grpo.errors import InputError
from grpo.evaluation.grading import Record
from grpo.run import atomic_io
from grpo.run.config_identity import compute_run_identity, hash_json
from grpo.run.directory import RunDirectory
from grpo.run.display import Display
from grpo.run.model_paths import find_saved_model
from grpo.systems.problem_writer import tasks
from grpo.systems.problem_writer.annotated_problem import annotate_problem, validate_problem
from grpo.systems.problem_writer.tasks import Row
from grpo.training.evaluation_recipe import convert_to_inference_recipe
from grpo.training.preflight import build_data_consumers

if TYPE_CHECKING:
    from grpo.distributed import DistributedContext

log = logging.getLogger(__name__)
SAMPLED_TASKS = ("correct", "prefer", "prefer_writing")
SampleGroups = dict[int, list[Record]]  # by request index; a request over the length limit may be missing


@dataclass(frozen=True)
class Derivation:
    """The validated inputs of one stage's derived rows."""

    recipe: Recipe
    settings: DeriveConfig
    data: DatasetSplits
    problems: ProblemDataset
    corpora: dict[str, ProblemDataset]  # derive.books and derive.general, by task

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> "Derivation":
        """Load and validate every input, without loading a model."""
        settings = recipe.derive or DeriveConfig()
        data = load_splits(build_data_consumers(recipe), validate_problem)
        if data.train is None:
            raise InputError("derive builds its rows from the problems of data.train, which is not set.")
        if settings.held_out:
            for problems in data.eval.values():
                for problem in problems:
                    validate_problem(problem)
        corpus_config = recipe.data.model_copy(update={"by_pass_rate": None})
        corpora = {
            task: load_problems(source, "train", corpus_config, TargetSpec(("text",)).check_row)
            for task, source in {"book": settings.books, "general": settings.general}.items()
            if source
        }
        return cls(recipe, settings, data, data.train, corpora)

    @property
    def tasks(self) -> list[str]:
        """`derive.tasks`, or by default the algorithm's tasks, with `general` only if it has a corpus."""
        supported = DERIVE_TASKS[self.recipe.algorithm.name]
        return self.settings.tasks or [task for task in supported if task != "general" or task in self.corpora]

    def compute_digest(self, follows: str | None) -> str:
        """Return a digest of everything that the rows depend on. `follows` is the digest of the earlier stages."""
        keys = {"book": "derive.books", "general": "derive.general"}
        corpus_digests = {keys[task]: corpus.digest for task, corpus in self.corpora.items()}
        return hash_json(compute_run_identity(self.recipe, self.data.compute_digests() | corpus_digests, follows))

    def build_training_recipe(self, directory: Path) -> Recipe:
        """Return a recipe without `derive` that trains on the files that `build_rows` wrote to `directory`."""
        eval_sources = list(ensure_list(self.recipe.data.eval or []))
        if self.settings.held_out:
            eval_sources.append(SourceConfig(name=str(directory / "writing.jsonl"), label="writing"))
        sources = {"train": SourceConfig(name=str(directory / "rows.jsonl")), "eval": eval_sources or None}
        return self.recipe.model_copy(update={"derive": None, "data": self.recipe.data.model_copy(update=sources)})

    def build_rows(self, directory: Path, distributed: "DistributedContext") -> None:
        """Write rows.jsonl and writing.jsonl, resuming from any samples in `directory`. Every rank must call this."""
        distributed.run_on_main_rank(partial(directory.mkdir, parents=True, exist_ok=True))
        groups_by_task = {
            task: self._sample_groups(task, directory / task, distributed)
            for task in self.tasks
            if task in SAMPLED_TASKS
        }
        distributed.run_on_main_rank(partial(self._write_rows, directory, groups_by_task))

    def check_sampling_model(self) -> None:
        """Raise an error if the model `derive.attempts_by` does not exist, or cannot take the problems' images."""
        from grpo.data.tokenization import PromptEncoder
        from rollouts.model.loading import open_model

        if self.settings.attempts_by and "correct" in self.tasks:
            model = self._build_sampling_recipe("correct").model
            source = open_model(model.name, model.image_size, model.revision)
            PromptEncoder(self.data.template, source).bound_image_tokens(self.problems)

    def _write_rows(self, directory: Path, groups_by_task: dict[str, SampleGroups]) -> None:
        row_counts = Counter(dict.fromkeys(self.tasks, 0))

        def iterate_rows() -> Iterator[Row]:
            for task in row_counts:
                for row in self._iterate_task_rows(task, groups_by_task.get(task, {})):
                    row_counts[task] += 1
                    yield self._format_prompt(row) | {"task": task}
            if not row_counts.total():
                raise InputError(
                    f"derive produced no rows for {', '.join(row_counts)}. docs/writing.md lists what each requires."
                )

        atomic_io.write_jsonl(directory / "writing.jsonl", map(self._format_prompt, self._iterate_eval_requests()))
        atomic_io.write_jsonl(directory / "rows.jsonl", iterate_rows())
        log.info("Derived %s.", ", ".join(f"{count:,} rows of {task}" for task, count in row_counts.items()))
        if unsolved_count := sum(not item.solution for item in map(annotate_problem, self.problems)):
            log.warning("%d of the %d problems have no worked solution.", unsolved_count, len(self.problems))
        for task, count in row_counts.items():
            if not count:
                log.warning("The task %s has no rows. docs/writing.md lists what it requires.", task)

    def _iterate_task_rows(self, task: str, groups: SampleGroups) -> Iterator[Row]:
        yield from ({"text": problem.columns["text"]} for problem in self.corpora.get(task, ()))
        if task in tasks.ROW_BUILDERS:
            yield from tasks.ROW_BUILDERS[task](self.problems)
        elif task == "correct":
            problems = enumerate(self._select_problems())
            yield from tasks.build_correction_rows((problem, groups.get(index, [])) for index, problem in problems)
        elif task in SAMPLED_TASKS:
            for index, request in enumerate(self._iterate_requests(task)):
                yield from tasks.build_preference_pair(request, groups.get(index, []))

    def _format_prompt(self, row: Row) -> Row:
        return tasks.format_prompt(row, self.recipe.data.chat)

    def _iterate_eval_requests(self) -> Iterator[Row]:
        """Yield up to `derive.held_out` distinct writing requests, round-robin over the eval datasets.

        If a problem's specification is a duplicate, it becomes the example of an analogy request instead.
        """
        seen_digests = set[str]()
        for problem in chain.from_iterable(zip(*self.data.eval.values(), strict=False)):
            if len(seen_digests) >= self.settings.held_out:
                return
            item = annotate_problem(problem)
            candidates = [tasks.build_writing_request(item)]
            if not problem.images:
                candidates.append(tasks.build_analogy_request(item.language, item.stem))
            for row in candidates:
                if (digest := hash_json(row)) not in seen_digests:
                    seen_digests.add(digest)
                    yield row
                    break

    def _select_problems(self) -> Iterable[Problem]:
        """Return the seeded subset of at most `derive.attempted` problems for which completions are sampled."""
        selected = self.problems[self.problems.sample_mask(self.settings.attempted, self.recipe.data.seed)]
        return islice(selected, self.settings.attempted)

    def _iterate_requests(self, task: str) -> Iterator[Row]:
        for item in map(annotate_problem, self._select_problems()):
            if task == "prefer_writing":
                yield self._format_prompt(tasks.build_writing_request(item))
            else:
                yield tasks.build_solving_request(item) | {"answer": item.problem.gold}

    def _sample_groups(self, task: str, directory: Path, distributed: "DistributedContext") -> SampleGroups:
        """Return a group for each request, sampled with the `rollout` settings and graded as in an evaluation."""
        from grpo.training.local_backend import LocalBackend

        recipe, group_size = self._build_sampling_recipe(task), self.recipe.rollout.group_size
        groups = distributed.run_on_main_rank(partial(self._prepare_sample_directory, task, directory))
        # An explicit `answer` column is never interpreted as the index of an option.
        columns: Any = {} if task == "prefer_writing" else {"answer": "answer"}
        requests = load_problems(SourceConfig(name=str(directory / "requests.jsonl"), columns=columns), "eval")
        splits = DatasetSplits(None, {task: requests}, None, self.data.template, {})
        with ExitStack() as stack:
            backend = LocalBackend(recipe, splits, directory, stack)
            request_indices = backend.sets[task].rows["record"].tolist()
            remaining = range(len(groups), len(request_indices))
            display = Display(0, quiet=not distributed.is_main_rank)
            display.start(f"Sampling {group_size} completions for each of {len(remaining):,} requests of {task}")
            stack.callback(display.stop)
            with display.track_task(task, len(remaining)) as advance:
                if remaining:
                    for _, records in backend.evaluate_problems(task, remaining, advance):
                        groups.append(records)
                        if distributed.is_main_rank:
                            RunDirectory(directory).append_records("samples.jsonl", records)
        del backend
        gc.collect()
        return dict(zip(request_indices, groups, strict=True))

    def _prepare_sample_directory(self, task: str, directory: Path) -> list[list[Record]]:
        """Write the requests, and return the groups already sampled. A partial group, left by a kill, is deleted."""
        directory.mkdir(exist_ok=True)
        atomic_io.write_jsonl(directory / "requests.jsonl", self._iterate_requests(task))
        group_size = self.recipe.rollout.group_size
        records = list(RunDirectory(directory).read_records("samples.jsonl"))
        records = records[: len(records) - len(records) % group_size]
        atomic_io.write_jsonl(directory / "samples.jsonl", records)
        return [records[start : start + group_size] for start in range(0, len(records), group_size)]

    def _build_sampling_recipe(self, task: str) -> Recipe:
        recipe, model, saved_model = self.recipe, self.recipe.model, None
        eval_overrides: dict[str, Any] = {
            "samples": recipe.rollout.group_size,
            "temperature": None,
            "max_tokens": None,
            "error_classes": [],
        }
        if task == "correct":
            eval_overrides["rubric"] = {}
            if model_name := self.settings.attempts_by:
                model = model.model_copy(update={"name": model_name, "revision": None, "adapter": None})
                saved_model = find_saved_model(Path(model_name))
        recipe = recipe.model_copy(update={"model": model, "eval": recipe.eval.model_copy(update=eval_overrides)})
        return convert_to_inference_recipe(recipe, saved_model[1] if saved_model else None)
