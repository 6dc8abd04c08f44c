"""Prompt and completion templates in English and Chinese, shared by training and `grpo write`."""

import re
from dataclasses import dataclass
from typing import Any

from grpo.systems.problem_writer.parts import HEADINGS

TEMPLATES: dict[str, dict[str, Any]] = {
    "en": {
        "write": "Write a maths problem.",
        "write_on_image": "Write a maths problem about this picture.",
        "analogy": "Write a new maths problem like this one.\n{problem}",
        "parts": "Give these parts: {headings}.",
        "fields": ("Knowledge points: ", "Theme: ", "Type: ", "Difficulty: "),
        "design": "Test {points}.",
        "anything": "general mathematics",
        "types": ("open", "multiple choice"),
        "solved": "{solution}\nAnswer: {answer}",
        "correct": "{problem}\n\nThis solution is wrong:\n{attempt}\n\nCorrect it.",
        "corrected": "The answer is not {wrong}. {solved}",
        "book": "Example. {problem}\nSolution. {solved}",
        "within": "{narrow} is a topic within {broad}.",
        "tests": "This problem tests {points}: {problem}",
        "comma": ", ",
    },
    "zh": {
        "write": "请编写一道数学题。",
        "write_on_image": "请根据这张图编写一道数学题。",
        "analogy": "请仿照下题编写一道新的数学题。\n{problem}",
        "parts": "请给出以下部分：{headings}。",
        "fields": ("知识点：", "主题：", "题型：", "难度："),
        "design": "考查{points}。",
        "anything": "综合数学知识",
        "types": ("解答题", "选择题"),
        "solved": "{solution}\n答案：{answer}",
        "correct": "{problem}\n\n下面的解答有误：\n{attempt}\n\n请改正。",
        "corrected": "答案不是{wrong}。{solved}",
        "book": "例题：{problem}\n解：{solved}",
        "within": "{narrow}属于{broad}。",
        "tests": "这道题考查{points}：{problem}",
        "comma": "、",
    },
}


def detect_language(*texts: str | None) -> str:
    """Return "zh" if any text contains a Chinese character, and otherwise "en"."""
    return "zh" if any(re.search("[\u4e00-\u9fff]", text or "") for text in texts) else "en"


def render_template(language: str, name: str, **fields: str) -> str:
    """Return the template `name` of `language` with `fields` substituted."""
    return TEMPLATES[language][name].format(**fields).strip()


def join_items(language: str, items: tuple[str, ...]) -> str:
    """Join `items` with the list separator of `language`."""
    return TEMPLATES[language]["comma"].join(items)


def get_question_type(language: str, has_options: bool) -> str:
    """Return the name in `language` of the multiple-choice or the open question type."""
    open_type, choice_type = TEMPLATES[language]["types"]
    return choice_type if has_options else open_type


@dataclass(frozen=True)
class ProblemSpecification:
    """The requested attributes of a problem to be written."""

    knowledge_points: tuple[str, ...] = ()
    theme: str | None = None
    question_type: str | None = None
    difficulty: str | None = None

    def format_request(self, language: str, image_markers: str = "") -> str:
        """Return the prompt that requests a problem with these attributes."""
        instruction = render_template(language, "write_on_image" if image_markers else "write")
        values = (join_items(language, self.knowledge_points), self.theme, self.question_type, self.difficulty)
        lines = [label + value for label, value in zip(TEMPLATES[language]["fields"], values, strict=True) if value]
        return "\n".join([image_markers + instruction, *lines, _format_parts_instruction(language)])


def format_analogy_request(language: str, example: str) -> str:
    """Return the prompt that requests a problem similar to `example`."""
    return f"{render_template(language, 'analogy', problem=example)}\n{_format_parts_instruction(language)}"


def _format_parts_instruction(language: str) -> str:
    return render_template(language, "parts", headings=join_items(language, HEADINGS[language]))
