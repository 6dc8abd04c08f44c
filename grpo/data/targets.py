"""Supervised targets: which columns SFT, DPO and pretraining train on. No tokenizer is needed."""

import re
from dataclasses import dataclass

from rapidfuzz.distance import Prefix

from grpo.data.golds import is_placeholder_gold
from grpo.data.messages import Message, Messages
from grpo.data.problems import Problem, check_content, check_gold, check_statement, describe_available_columns
from grpo.data.templates import repair_setting
from grpo.errors import InputError

TARGET_COLUMNS = ("completion", "messages", "solution", "answer", "text")
_FIELD = re.compile(r"\{(\w+)\}")


def find_fields(template: str) -> list[str]:
    """Return the name of each {name} field in `template`."""
    return _FIELD.findall(template)


def choose_target_column(problem: Problem) -> str | None:
    """Return the SFT target: a column mapped in the source's `columns`, or else the first of TARGET_COLUMNS.

    `messages` is chosen over another column only if it ends with an assistant reply.
    """
    present = [column for column in TARGET_COLUMNS if problem.columns.get(column) is not None]
    mapped = problem.layout.mapped_columns if problem.layout else {}
    if explicit := [column for column in present if column in mapped and column in TARGET_COLUMNS[:3]]:
        present = explicit
    if "messages" in present and len(present) > 1:
        last_message = problem.columns["messages"][-1]
        if last_message["role"] != "assistant":
            present.remove("messages")
        elif present[0] == "completion":
            completion = problem.columns["completion"]
            text = completion[-1].get("content") if type(completion) is list and completion else completion
            if str(text).strip() != last_message["content"].strip():
                target_column, conversation = (
                    problem.find_source_column("completion"),
                    problem.find_source_column("messages"),
                )
                raise InputError(
                    f"{problem.origin} has two different targets, in `{target_column}` and `{conversation}`. Set "
                    f"the source's `columns: {{completion: {target_column}}}` or "
                    f"`columns: {{messages: {conversation}}}`."
                )
            return "messages"
    return next(iter(present), None)


@dataclass(frozen=True)
class TargetSpec:
    """The target columns of a run, and the optional data.target template that combines them."""

    columns: tuple[str, ...]
    template: str | None = None

    @classmethod
    def infer_from_row(cls, algorithm_name: str, template: str | None, first_row: Problem) -> "TargetSpec":
        """Choose the targets from the algorithm, data.target and the first training row."""
        if algorithm_name != "sft":
            return cls(("chosen", "rejected") if algorithm_name == "dpo" else ("text",))
        if template:
            fields = tuple(field for field in find_fields(template) if field in first_row.columns)
            if not fields:
                raise InputError(
                    f"data.target names no column as {{column}}. {first_row.origin}: "
                    f"{describe_available_columns(first_row)}"
                )
            return cls(fields, repair_setting("target", template))
        if column := choose_target_column(first_row):
            return cls((column,))
        raise InputError(
            f"{first_row.origin} has none of {', '.join(TARGET_COLUMNS)} to train on. "
            f"{describe_available_columns(first_row)}"
        )

    @property
    def is_text(self) -> bool:
        """Whether the target is raw text, without a prompt."""
        return self.columns == ("text",) and not self.template

    def has_targets(self, problem: Problem) -> bool:
        """Return whether `problem` has a value in every target column."""
        return all(problem.columns.get(column) is not None for column in self.columns)

    def check_target_choice(self, problem: Problem) -> None:
        """Reject a training row whose conversation would be ignored under the first row's target."""
        is_conversation = self.columns != ("messages",) and problem.columns.get("messages") is not None
        if is_conversation and not self.template and choose_target_column(problem) == "messages":
            target_column = problem.find_source_column(self.columns[0])
            conversation = problem.find_source_column("messages")
            raise InputError(
                f"{problem.origin} has a conversation to train on, but the first row has none, so the target is "
                f"`{target_column}`. To keep that target, set the source's `metadata_columns: [{conversation}]`. "
                "Otherwise give every row a conversation."
            )

    def check_row(self, problem: Problem) -> None:
        """Raise InputError unless `problem` has a valid target, and a prompt if one is required."""
        for column in self.columns:
            if problem.columns.get(column) is None:
                raise InputError(
                    f"{problem.origin} has no `{column}` to train on. {describe_available_columns(problem)}"
                )
            if not self.template:
                check_content(problem, column, allow_messages=column not in ("text", "answer", "solution"))
        if "answer" in self.columns and is_placeholder_gold(problem.columns["answer"]):
            check_gold(problem, "the target")
        if problem.images and self.is_text:
            raise InputError(
                f"{problem.origin} has an image, which a `text` target cannot include. Use algorithm=sft with a prompt."
            )
        if len(self.columns) == 2 and not self.template:
            self.split_preference_pair(problem)
        elif not self.is_text and self.columns != ("messages",):
            check_statement(problem)

    def build_target(self, problem: Problem) -> str | Messages:
        """Return the SFT target of `problem` as text or messages."""
        if self.template:  # str.format would misread the braces of LaTeX
            values = {column: str(problem.columns[column]) for column in self.columns}
            # Double the braces of a LaTeX argument, so that \boxed{answer} keeps one pair.
            template = re.sub(
                r"(\\[a-zA-Z]+)(\{\w+\})",
                lambda match: f"{match[1]}{{{match[2]}}}" if match[2][1:-1] in values else match[0],
                self.template,
            )
            return _FIELD.sub(lambda match: values.get(match[1], match[0]), template)
        return problem.columns[self.columns[0]]

    @staticmethod
    def split_preference_pair(problem: Problem) -> tuple[str | Messages, list[Message]]:
        """Return the common prefix of `chosen` and `rejected` that belongs to the prompt, and the two replies."""
        chosen, rejected = problem.columns["chosen"], problem.columns["rejected"]
        if isinstance(chosen, str) and isinstance(rejected, str):
            common_prefix = (
                "" if problem.statement else chosen[: Prefix.similarity(chosen, rejected)].rpartition(" ")[0]
            )
            prefix, replies = common_prefix, [{"content": text[len(common_prefix) :]} for text in (chosen, rejected)]
        elif type(chosen) is type(rejected) and chosen[:-1] == rejected[:-1]:
            prefix, replies = chosen[:-1], [chosen[-1], rejected[-1]]
        else:
            raise InputError(f"{problem.origin}: `chosen` and `rejected` should differ only in their last message.")
        if not prefix:
            check_statement(problem)
        return prefix, replies
