"""Reward functions, their composition, and the maths answer checker. This package imports without torch."""

from rewards.batch import GOLD_COLUMNS, build_group_batch, convert_to_messages, find_gold, get_problem_text
from rewards.builtin import (
    accuracy,
    boxed_format,
    digit_distance,
    format_regex,
    length_penalty,
    numeric_closeness,
    numeric_tolerance,
    overlong_penalty,
    repetition_penalty,
    reward_model,
    symbolic_equivalence,
    think_format,
)
from rewards.chat_client import ChatError, Endpoint, Reply
from rewards.checker.choices import parse_options
from rewards.checker.grading import get_gold_error, grade, split_gold
from rewards.checker.matching import is_provably_different
from rewards.checker.rules import Rules
from rewards.checker.sympy_export import to_sympy
from rewards.function import Reward
from rewards.isolated import IsolatedRunner
from rewards.loading import load_reward
from rewards.outcome import Outcome
from rewards.scorer import RewardTerm, Score, Scorer
from rewards.thinking import find_open_thinking_tag, strip_thinking
from rewards.verdict import RewardError, Status, Verdict
