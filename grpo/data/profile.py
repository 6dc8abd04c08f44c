"""Source profile: a summary of the columns and message fields of a source, collected while it is read."""

from dataclasses import dataclass, field
from typing import Any

from grpo.config.schema import SourceConfig
from grpo.data.columns import KNOWN_COLUMNS
from grpo.data.context import CONTEXT_NAMES
from grpo.data.messages import list_extra_fields
from grpo.data.problems import Problem
from grpo.data.rows import CONVERSATION_COLUMNS
from grpo.data.values import normalize_column_name

MAX_SAMPLES = 200  # beyond this, a row is sampled only if it has the first non-null value of a column
_ROLE_NAMES = KNOWN_COLUMNS.union(*CONTEXT_NAMES.values())


@dataclass
class SourceProfile:
    """Representative rows of a source, and the first occurrence of each feature that is reported."""

    source: SourceConfig
    repairs: dict[tuple[str, str], str]  # as in RowParser
    samples: list[Problem] = field(default_factory=list)  # the first row with each combination of types
    # The next three map each column or field name to the origin of the first row that has it.
    added_columns: dict[str, str] = field(default_factory=dict)  # as in PromptContext
    omitted_columns: dict[str, str] = field(default_factory=dict)  # as in PromptContext
    message_fields: dict[str, str] = field(default_factory=dict)
    splits: dict[str, None] = field(default_factory=dict)  # the first distinct values of a `split` column
    is_regrouped: bool = False  # whether resolve_draws replaced a draw key
    _signatures: set[Any] = field(default_factory=set)
    _non_null_columns: set[str] = field(default_factory=set)

    @property
    def suppressed_columns(self) -> list[str]:
        """The `metadata_columns` that would otherwise have a role."""
        return sorted(_ROLE_NAMES.intersection(map(normalize_column_name, self.source.metadata_columns or ())))

    def add_problem(self, problem: Problem) -> None:
        """Update the profile with one row."""
        row, origin = problem.original or {}, problem.origin
        signature = (problem.layout, *map(type, row.values()))
        if signature not in self._signatures:
            non_null = {name for name, value in row.items() if value is not None}
            if len(self.samples) < MAX_SAMPLES or not non_null <= self._non_null_columns:
                self._signatures.add(signature)
                self._non_null_columns |= non_null
                self.samples.append(problem)
        if problem.context:
            self.added_columns = dict.fromkeys(problem.context.added_columns, origin) | self.added_columns
            self.omitted_columns = dict.fromkeys(problem.context.omitted_columns, origin) | self.omitted_columns
        if type(split := row.get("split")) is str and len(self.splits) < 5:
            self.splits[split] = None
        for name in filter(problem.columns.__contains__, CONVERSATION_COLUMNS):
            if type(messages := problem.columns[name]) is list:
                for message in messages:
                    if type(message) is dict and len(message) > 2:
                        self.message_fields = dict.fromkeys(list_extra_fields(message), origin) | self.message_fields
