"""Problem datasets. Rows are validated in one pass and stored on disk, with about 100 bytes per row in memory."""

import hashlib
import logging
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grpo.config.fields import ensure_list
from grpo.config.schema import DataConfig, SourceConfig
from grpo.data.column_types import ColumnTypes
from grpo.data.columns import ColumnLayout
from grpo.data.context import CONTEXT_NAMES
from grpo.data.golds import describe_damaged_gold
from grpo.data.groups import compute_draw_key, compute_group, compute_key, resolve_draws
from grpo.data.images import IMAGE_MARKER, has_image_marker
from grpo.data.messages import list_extra_fields
from grpo.data.problems import Problem, check_statement, describe_missing_gold
from grpo.data.profile import SourceProfile
from grpo.data.rows import RowParser, is_blank_line, serialise_row
from grpo.data.sources import DatasetRole, read_shards
from grpo.data.spool import Spool
from grpo.data.values import InMemoryRow, InvalidRowError, Row, TableRow
from grpo.errors import InputError
from grpo.open_ended import is_open_ended
from rewards import GOLD_COLUMNS, convert_to_messages

log = logging.getLogger(__name__)
MAX_PROBLEMS = 50_000_000
# The int64 fields of a problem's entry in the in-memory index.
INDEX_FIELDS = (
    "record",  # its index in the spool
    "shard",  # an index into origin_prefixes
    "number",  # its line or row number in the shard
    "source",
    "key",  # groups.py defines this and the next two
    "group",
    "draw",
    "statement_size",  # an upper bound on the bytes, and therefore the tokens, of the statement and options
    "row_size",  # the same bound for all columns
    "category",  # equal for equal values of the column data.by_pass_rate
    "image_count",
    "unanswered",  # 0, _MISSING_GOLD or _CORRUPTED_GOLD
)
_INDEX_ENTRY = struct.Struct(f"={len(INDEX_FIELDS)}q")
UNBOUNDED_SIZE = 2**40  # the size of a row whose length is known only after tokenization
_MESSAGE_OVERHEAD_BYTES = 100  # an upper bound on what a chat template adds to each message
_MISSING_GOLD, _CORRUPTED_GOLD = 1, 2  # why data.drop_unanswered drops a row
RowValidator = Callable[[Problem], None]
RowPredicate = Callable[[Problem], bool]


@dataclass(frozen=True)
class ProblemDataset(Sequence[Problem]):
    """A sequence of validated problems. Indexing with a slice, mask or index array returns a subset."""

    rows: Any  # a structured array with INDEX_FIELDS, one entry per problem
    spool: Spool
    origin_prefixes: list[str]
    null_row: dict[str, None]  # every column name, because a reward may read any column of any row
    weights: list[float | None]  # by source
    content_digest: str  # of all rows that were read
    layouts: list[tuple[ColumnLayout | None, ColumnTypes]]  # indexed by the last item of each spool record
    profiles: list[SourceProfile]  # by source
    unfiltered_digest: str | None = None  # the digest before drop_unanswered

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | np.integer):
            return replace(self, rows=self.rows[index], unfiltered_digest=None)
        record, shard, number, *_ = self.rows[index].item()
        columns, context, original, snapshots, layout_index = self.spool[record]
        origin = f"{self.origin_prefixes[shard]} {number}"
        layout, types = self.layouts[layout_index]
        return Problem(origin, self.null_row | columns, context, original, layout, types, snapshots)

    def __iter__(self) -> Iterator[Problem]:
        return map(self.__getitem__, range(len(self)))

    @property
    def digest(self) -> str:
        """The content digest that resuming compares.

        It includes dropped unanswered rows: which rows need a gold depends on the rewards, which `grpo eval` does not
        load.
        """
        records = np.ascontiguousarray(self.rows["record"]).tobytes()
        digest = "sha256:" + hashlib.sha256(f"{self.content_digest}{self.weights}".encode() + records).hexdigest()
        return self.unfiltered_digest or digest

    def drop_unanswered(self, label: str) -> "ProblemDataset":
        """Return the dataset without its unanswered rows. `label` names it in messages."""
        is_dropped = self.rows["unanswered"] != 0
        if not is_dropped.any():
            return self
        message = f"{is_dropped.sum()} of the {len(self)} problems in {label} have no gold"
        if is_dropped.all() or len(np.unique(self.rows["source"][~is_dropped])) < len(np.unique(self.rows["source"])):
            raise InputError(
                f"{message}, so data.drop_unanswered drops every row of a source. Use more rows of that source."
            )
        log.warning("%s, such as %s. They are dropped.", message, self[is_dropped.argmax()].origin)
        return replace(self[~is_dropped], unfiltered_digest=self.digest)

    def sample_mask(self, count: int, seed: int) -> Any:
        """Return a boolean mask of about `count` problems. It keeps groups intact, and is independent of row order."""
        salt = np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]
        hashes = (self.rows["draw"].view(np.uint64) ^ salt) * np.uint64(0x9E3779B97F4A7C15)
        return hashes <= np.sort(hashes)[min(count, len(self)) - 1]

    def find_overlap(self, other: "ProblemDataset") -> list[int]:
        """Return the indices of the problems that share a key or group with a problem of `other`."""
        return np.flatnonzero(
            np.isin(self.rows["key"], other.rows["key"]) | np.isin(self.rows["group"], other.rows["group"])
        ).tolist()


def is_graded(problem: Problem) -> bool:
    """Return whether the problem is evaluated against a gold answer."""
    return bool(problem.statement) and not is_open_ended(problem)


def load_problems(
    sources: SourceConfig | list[SourceConfig],
    role: DatasetRole,
    data: DataConfig | None = None,
    check: RowValidator = check_statement,
) -> ProblemDataset:
    """Read `sources`, validate each row with `check`, and apply data.drop_unanswered."""
    return read_problems(sources, role, data or DataConfig(), check).drop_unanswered(ensure_list(sources)[0].name)


def read_problems(
    sources: SourceConfig | list[SourceConfig],
    role: DatasetRole,
    data: DataConfig,
    check: RowValidator,
    needs_gold: RowPredicate = is_graded,
) -> ProblemDataset:
    """Read `sources`, validate each row with `check`, and apply each source's `limit`.

    With data.drop_unanswered, a row that `needs_gold` and has none is marked `unanswered` instead of validated.
    """
    builder = _DatasetBuilder(role, data, check, needs_gold)
    for source in ensure_list(sources):
        builder.add_source(source)
    problems = builder.build_problems()
    is_kept = np.ones(len(problems), bool)
    for index, source in enumerate(ensure_list(sources)):
        in_source = problems.rows["source"] == index
        if problems.rows["unanswered"][in_source].all():  # a source with no golds at all, which `check` may accept
            is_missing = in_source & (problems.rows["unanswered"] == _MISSING_GOLD)
            for problem in problems[is_missing]:
                check(problem)
            problems.rows["unanswered"][is_missing] = 0
        if source.limit:
            # The seed is offset so that this sample is independent of the one for data.holdout.
            is_sampled = problems[in_source].sample_mask(source.limit, data.seed + 2**32)
            is_kept[in_source] = is_sampled & (is_sampled.cumsum() <= source.limit)
    return problems if is_kept.all() else problems[is_kept]


class _DatasetBuilder:
    def __init__(self, role: DatasetRole, data: DataConfig, check: RowValidator, needs_gold: RowPredicate) -> None:
        self._role, self._data, self._check, self._needs_gold = role, data, check, needs_gold
        self._spool, self._index, self._digest = Spool(), bytearray(), hashlib.sha256()
        self._origin_prefixes: list[str] = []
        self._column_names: dict[str, Any] = {}
        self._categories: dict[str, int] = {}
        self._role_sequences: set[tuple[str, ...]] = set()
        self._layouts: dict[tuple[ColumnLayout | None, ColumnTypes], int] = {}
        self._profiles: list[SourceProfile] = []
        self._category_column = data.by_pass_rate if role == "train" else None

    def add_source(self, source: SourceConfig) -> None:
        parser, start = RowParser(source), len(self._spool)
        self._profiles.append(profile := SourceProfile(source, parser.repairs))
        types = {is_table: ColumnTypes(is_table) for is_table in (False, True)}
        for origin_prefix, rows, directory in read_shards(
            source, self._role, self._data.root, parser.columns.known_names
        ):
            self._origin_prefixes.append(origin_prefix)
            for number, row in rows:
                try:
                    problem, unrepaired = parser.parse_row(row, f"{origin_prefix} {number}", directory)
                except InvalidRowError as error:
                    raise InputError(f"{origin_prefix} {number}: {error}.") from None
                if not is_blank_line(problem.columns):
                    problem.types = row_types = types[type(row) is TableRow]
                    if isinstance(row, InMemoryRow):  # its values keep their types
                        self._digest.update(row.object_digest)
                    else:
                        row_types.add_row(row)
                    unanswered = self._check_problem(problem, row)
                    self._add_problem(problem, unrepaired, number, row_types, unanswered)
                    profile.add_problem(problem)
        if len(self._spool) == start:
            raise InputError(f"{source.name} holds no problems. Add rows to it, or use another source.")
        # These settings change the prompts without changing the rows, so they are digested separately.
        context_mapping = sorted((role, name) for role, name in source.columns.items() if role in CONTEXT_NAMES)
        if settings := [*context_mapping, *profile.suppressed_columns]:
            self._digest.update(repr(settings).encode())

    def _check_problem(self, problem: Problem, row: Row) -> int:
        """Validate the problem, and return the `unanswered` field of its index entry."""
        gold = problem.columns.get(problem.find_first_column(GOLD_COLUMNS) or "")
        error = describe_damaged_gold(gold, type(row) is TableRow)
        if type(row) is TableRow and row.is_summary:
            error = "this looks like a spreadsheet's row of totals. If it is a problem, move it above another row"
        if self._data.drop_unanswered and (error or (describe_missing_gold(problem) and self._needs_gold(problem))):
            return _CORRUPTED_GOLD if error else _MISSING_GOLD
        if error:
            raise InputError(f"{problem.origin}: {error}. To drop such rows, set data.drop_unanswered=true.")
        self._check(problem)
        return 0

    def _add_problem(self, problem: Problem, unrepaired: Row, number: int, types: ColumnTypes, unanswered: int) -> None:
        """Write the problem to the spool, the digest and the index."""
        columns, statement, images = problem.columns, problem.statement, problem.images
        if not (images or self._profiles[-1].source.ignore_images) and has_image_marker(statement):
            raise InputError(
                f"{problem.origin} has a marker such as {IMAGE_MARKER}, but no image. Name the image column, as in "
                "`columns: {images: Figure}`, or set the source's `ignore_images: true`."
            )
        record = len(self._spool)
        if record == MAX_PROBLEMS:
            raise InputError(f"data.{self._role} has over {MAX_PROBLEMS:,} rows.")
        layout_index = self._layouts.setdefault((problem.layout, types), len(self._layouts))
        self._spool.append((columns, problem.context, problem.original, problem.snapshots, layout_index))
        self._digest.update(serialised := serialise_row(unrepaired))
        self._column_names.update(columns)

        key = compute_key(statement, columns.get("options"), images, serialised)
        group = compute_group(problem, key)
        is_changed = unrepaired is not columns or problem.context is not None
        draw = compute_draw_key(problem, unrepaired, serialised) if is_changed or group != key else key
        statement_size, row_size = self._measure_statement(problem, statement), UNBOUNDED_SIZE
        # `serialised` excludes repairs, context, a completion's chat markup, and the text of a PythonObject.
        is_underestimated = is_changed or type(columns.get("completion")) is list or problem.snapshots
        if statement_size < UNBOUNDED_SIZE and not is_underestimated:
            row_size = len(serialised) - sum(map(len, images))
        category = record
        if self._category_column and self._category_column != "problem":
            category = self._categories.setdefault(str(columns.get(self._category_column)), len(self._categories))
        position = (record, len(self._origin_prefixes) - 1, number, len(self._profiles) - 1)
        sizes = (statement_size, row_size)
        self._index += _INDEX_ENTRY.pack(*position, key, group, draw, *sizes, category, len(images), unanswered)

    def _measure_statement(self, problem: Problem, statement: Any) -> int:
        """Return an upper bound on the bytes of the rendered statement, or UNBOUNDED_SIZE."""
        if not statement:
            return 0
        context, options = problem.context, problem.columns.get("options")
        size = len(f"{options}".encode(errors="backslashreplace")) + 8 * len(options) if options else 0
        if type(statement) is str and context is None:
            return size + len(statement.encode(errors="backslashreplace"))
        messages = (context.messages if context else []) + convert_to_messages(statement)
        roles = tuple(message["role"] for message in messages)
        if (
            roles not in self._role_sequences  # the chat template may reject this sequence of roles
            or (context and context.template_kwargs)
            or any(len(message) > 2 and list_extra_fields(message) for message in messages)
        ):
            self._role_sequences.add(roles)
            return UNBOUNDED_SIZE
        return size + sum(
            len(message["content"].encode(errors="replace")) + _MESSAGE_OVERHEAD_BYTES for message in messages
        )

    def build_problems(self) -> ProblemDataset:
        if self._category_column and self._category_column not in (*self._column_names, "problem"):
            raise InputError(
                f"data.by_pass_rate is {self._category_column}, but the columns are: {', '.join(self._column_names)}."
            )
        rows = np.frombuffer(self._index, [(name, np.int64) for name in INDEX_FIELDS])
        draws = resolve_draws(rows["key"], rows["group"], rows["draw"])
        for index in np.unique(rows["source"][draws != rows["draw"]]):
            self._profiles[index].is_regrouped = True
        rows["draw"] = draws
        null_row, weights = dict.fromkeys(self._column_names), [profile.source.weight for profile in self._profiles]
        content_digest, layouts = self._digest.hexdigest(), list(self._layouts)
        return ProblemDataset(
            rows, self._spool, self._origin_prefixes, null_row, weights, content_digest, layouts, self._profiles
        )
