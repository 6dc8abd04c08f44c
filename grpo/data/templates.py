"""Prompt templates: formatting a problem as text or chat messages. No tokenizer is needed."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from grpo.config.escapes import decode_escapes, restore_latex
from grpo.config.schema import DataConfig, SourceConfig
from grpo.data.columns import ROLE_ALIASES
from grpo.data.context import contains_text
from grpo.data.dataset import load_problems
from grpo.data.messages import Messages, join_as_paragraphs
from grpo.data.problems import TEXT_COLUMNS, Problem, check_statement, describe_available_columns
from grpo.data.values import normalize_column_name
from grpo.errors import InputError
from rewards import GOLD_COLUMNS, convert_to_messages

log = logging.getLogger(__name__)
MAX_SHOTS = 64
# A {name} field. Group 1 matches a preceding LaTeX command, which makes the braces its argument instead.
_FIELD = re.compile(r"(\\[a-zA-Z]+(?:\{\w*\})*|[_^])?\{(\w+)\}")
# Golds, targets and images, which data.template must not insert into a prompt.
_HIDDEN_COLUMNS = {*GOLD_COLUMNS, *ROLE_ALIASES["answer"], *ROLE_ALIASES["completion"]}
_HIDDEN_COLUMNS |= {"answer_index", "reward_model", "chosen", "rejected", "messages", "images"}
_SOLUTION_COLUMNS = ("completion", "solution", "answer")
_WORD_PROBLEM = re.compile(
    r"\b(?:hours?|earns?|buys?|sells?|costs?|each|miles|dollars|shares?|travels?|has|had)\b", re.I
)


def infer_meta_token(problem: str) -> str:
    """Classify a problem by its text. A single arithmetic operation has no meta token."""
    if "=" in problem and re.search(r"(?<![a-zA-Z\\])x(?![a-zA-Z])", problem):
        return "[quadratic]" if re.search(r"x\s*(?:(?:\^|\*\*)\s*\{?2(?!\d)|²)", problem) else "[equation]"
    if _WORD_PROBLEM.search(problem):
        return "[word_problem]"
    return "[multi_step]" if len(re.findall(r"(?<=[\d)])\s*[-+*/×÷](?=\s*[-(\d])", problem)) > 1 else ""


@lru_cache(maxsize=64)
def repair_setting(key: str, text: str) -> str:
    """Restore the LaTeX backslashes of data.template, data.system or data.target, and decode `\\n` in the first."""
    restored = restore_latex(text)
    return decode_escapes(restored, "n") if key == "template" else restored


def list_template_columns(template: str, problem: Problem) -> list[str]:
    """List the columns that `template` inserts, other than {problem} and {options}. Golds and targets are excluded."""
    names = [name for latex, name in _FIELD.findall(template) if not latex and name not in ("problem", "options")]
    if not names or problem.find_first_column(TEXT_COLUMNS) in ("prompt", None):
        return []
    hidden = {problem.find_source_column(role) for role in _HIDDEN_COLUMNS}
    return [
        name
        for name in names
        if name in problem.columns and name not in hidden and normalize_column_name(name) not in _HIDDEN_COLUMNS
    ]


@dataclass(frozen=True)
class PromptTemplate:
    """Builds prompts from data.template, data.system and few-shot examples."""

    data: DataConfig
    shots: Sequence[Problem] = ()

    @classmethod
    def from_config(cls, data: DataConfig) -> "PromptTemplate":
        """Create the template, and load and validate data.shots."""
        for key in ("template", "system", "target"):
            if (text := getattr(data, key)) and (repaired := repair_setting(key, text)) != text:
                log.warning(
                    "data.%s has a backslash that was altered by quoting, and is read as %.200r.", key, repaired
                )
        if not isinstance(data.shots, SourceConfig):
            rows = [{name: restore_latex(text) for name, text in shot} for shot in data.shots or ()]
            return cls(data, [Problem("data.shots", row) for row in rows])
        shot_config = data.model_copy(update={"by_pass_rate": None, "drop_unanswered": False})
        shots = load_problems(data.shots, "train", shot_config, _check_shot)
        if len(shots) > MAX_SHOTS:
            raise InputError(
                f"data.shots has {len(shots)} examples, over the limit of {MAX_SHOTS}. Set data.shots.limit."
            )
        return cls(data, shots)

    def build_content(self, problem: Problem, chat: bool) -> str | Messages:
        """Return the prompt as text or messages. `chat` is data.chat, or if null, whether a chat template exists."""
        context_messages = problem.context.messages if problem.context else []
        if problem.find_first_column(TEXT_COLUMNS) in ("prompt", None):
            return self.complete_prompt(problem.statement, problem, chat)
        system = [repair_setting("system", self.data.system)] if self.data.system else []
        if context_messages and context_messages[0]["role"] == "system":
            system, context_messages = [*system, context_messages[0]["content"]], context_messages[1:]
        turns = [("system", "\n\n".join(system))] if system else []
        columns = list_template_columns(self.data.template, problem)
        for shot in self.shots:
            turns += [("user", self._format_question(shot, columns)), ("assistant", _get_shot_solution(shot))]
        messages = [{"role": role, "content": text} for role, text in turns]
        messages += [*context_messages, {"role": "user", "content": self._format_question(problem, columns)}]
        return messages if chat else join_as_paragraphs(messages)

    def complete_prompt(self, prompt: str | Messages, problem: Problem, chat: bool) -> str | Messages:
        """Prepend the row's system message and history to `prompt`, in the format that data.chat selects."""
        context_messages = problem.context.messages if problem.context else []
        if isinstance(prompt, str) and not (context_messages or self.data.chat):
            return prompt
        is_plain_text = self.data.chat is False or (isinstance(prompt, str) and not chat)
        messages = convert_to_messages(prompt)
        leading_system = messages[:1] if messages[0]["role"] == "system" else []
        if not all(contains_text(messages, message["content"]) for message in context_messages):
            context_messages = [message for message in context_messages if message not in leading_system]
            messages = [*leading_system, *context_messages, *messages[len(leading_system) :]]
        return join_as_paragraphs(messages) if is_plain_text else messages

    def list_shot_rows(self) -> list[dict[str, Any]]:
        """Return the few-shot examples as minimal rows that reproduce the same prompts when loaded."""
        return [
            {name: shot.columns.get(name) for name in ("options", *list_template_columns(self.data.template, shot))}
            | {"problem": shot.statement, "solution": _get_shot_solution(shot)}
            for shot in self.shots
        ]

    def get_kwargs(self, problem: Problem) -> dict[str, Any]:
        """Return the chat template variables for `problem`, including `tools`."""
        return (self.data.chat_template_kwargs or {}) | (problem.context.template_kwargs if problem.context else {})

    def _format_question(self, problem: Problem, columns: list[str]) -> str:
        """Fill in data.template with the problem and `columns` only, so that \\boxed{answer} never leaks the gold."""
        template, text, options = repair_setting("template", self.data.template), problem.statement, problem.options
        values = {name: "" if (value := problem.columns.get(name)) is None else str(value) for name in columns}
        for value in values.values():
            paragraph = f"{value.strip()}\n\n"
            if value.strip() and f"\n\n{paragraph}" in f"\n\n{text}":  # the template inserts it, so do not repeat it
                text = text.replace(paragraph, "", 1)
        if self.data.meta_tokens:
            text = f"{infer_meta_token(text)} {text}".lstrip()
        if options and "{options}" not in template:
            text = f"{text.rstrip()}\n{options}"
        builtin_values = {"problem": text, "options": options}

        def fill_field(match: re.Match[str]) -> str:
            if match[1]:
                return re.sub(r"\{(problem|options)\}", lambda field: builtin_values[field[1]], match[0])
            return (values | builtin_values).get(match[2], match[0])

        return _FIELD.sub(fill_field, template)


def _get_shot_solution(shot: Problem) -> Any:
    return shot.columns.get(shot.find_first_column(_SOLUTION_COLUMNS) or "")


def _check_shot(shot: Problem) -> None:
    check_statement(shot)
    if shot.images:
        raise InputError(f"{shot.origin}: an example in data.shots cannot have an image.")
    if not (isinstance(shot.statement, str) and isinstance(_get_shot_solution(shot), str)):
        raise InputError(
            f"{shot.origin}: an example needs a problem and a solution, as text. {describe_available_columns(shot)}"
        )
