"""The arguments of reward functions, gating, thinking tags, and the ranking of timeouts."""

import asyncio
import threading

import pytest

import rewards
from rewards import IsolatedRunner, Reward, RewardTerm, Scorer, build_group_batch, load_reward
from rewards.outcome import Outcome
from rewards.scorer import Score, rank_timeouts_last
from rewards.thinking import find_open_thinking_tag, get_closing_tag, select_thinking_tokens, strip_thinking

THINKING_TAGS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    ("to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
]


def make_batch(*texts, prompt="Add 5 and 7.", **columns):
    return build_group_batch({"answer": "12"} | columns, prompt, texts, [[1]] * len(texts), [True] * len(texts))


def compute_scores(terms, *texts, **columns):
    return Scorer(terms).start_scoring(make_batch(*texts, **columns))()


@pytest.mark.parametrize(("opening", "closing"), THINKING_TAGS)
def test_only_the_text_after_the_thinking_is_graded(opening, closing):
    closed, unclosed = rf"{opening}Is it \boxed{{11}}?{closing}\boxed{{12}}", rf"{opening}It is \boxed{{12}}"
    assert (strip_thinking(closed), strip_thinking(unclosed)) == (r"\boxed{12}", "")
    for reward in (rewards.accuracy, rewards.think_format, rewards.boxed_format):
        assert reward(**make_batch(closed, unclosed)) == [1, 0]
    assert find_open_thinking_tag(f"Question{opening}\n") == f"{opening}\n" and not find_open_thinking_tag(
        f"Q{opening}{closing}"
    )
    assert get_closing_tag(opening) == closing


def test_closing_tag_of_an_unknown_tag_is_an_error():
    with pytest.raises(ValueError, match="'<answer>' is not an opening thinking tag"):
        get_closing_tag("<answer>")


def test_end_token_is_a_thinking_token_only_in_a_channel_format():
    assert select_thinking_tokens({"<|end|>", "<think>", "<s>"}) == {"<think>"}
    assert select_thinking_tokens({"<|end|>", "<|channel|>", "<|return|>"}) == {"<|end|>", "<|channel|>"}
    assert select_thinking_tokens({"<|eom|>", "<|eot|>"}) == set()
    assert select_thinking_tokens({"<|eom|>", "<|eot|>", "<|message|>"}) == {"<|eom|>", "<|message|>"}


def test_each_call_gets_a_deep_copy_of_every_argument():
    observed = []

    def mutate_group(prompts, completions, completion_ids, tests, **_):
        observed.append((len(prompts[1]), completions[0][0]["content"], len(completion_ids[0]), list(map(len, tests))))
        tests[0].pop()
        assert len(tests[1]) == 2
        prompts[1].clear(), completions[0][0].update(content=""), completion_ids[0].clear()
        return [0, 0]

    def mutate_sample(completion, tests):
        return tests.pop()

    terms = [
        RewardTerm(str(index), Reward(function)) for index, function in enumerate([mutate_group, mutate_sample] * 2)
    ]
    scores = compute_scores(terms, "a", "b", prompt=[{"role": "user", "content": "?"}], tests=[3, 4])
    assert observed == [(1, "a", 1, [2, 2])] * 2 and [score.total for score in scores] == [8, 8]


def test_verl_signature_gets_ground_truth_and_an_empty_extra_info():
    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return float((data_source, solution_str, ground_truth, extra_info) == ("sums", "a", 7, {}))

    assert Reward(compute_score)(**make_batch("a", data_source="sums", reward_model={"ground_truth": 7})) == [1]


@pytest.mark.parametrize("signature", ["sample", "async", "group"])
def test_gated_reward_is_called_only_where_its_gate_is_positive(signature):
    calls, extra = [], {}

    def score_sample(completion):
        calls.append(completion)
        return 2

    async def score_async(completion):
        return score_sample(completion)

    def score_group(completions, log_extra, **_):
        log_extra("seen", completions)
        return list(map(score_sample, completions))

    function = {"sample": score_sample, "async": score_async, "group": score_group}[signature]
    terms = [RewardTerm("accuracy", rewards.accuracy), RewardTerm("judge", Reward(function), gate="accuracy")]
    scorer = Scorer([*terms, RewardTerm("last", rewards.length_penalty.using(tokens=2), gate="judge")])
    scores = scorer.start_scoring(make_batch("11", "12", "13") | {"log_extra": extra.__setitem__})()
    assert [score.total for score in scores] == [0, 2.5, 0] and calls == ["12"]
    assert extra == ({"seen": [None, "12", None]} if signature == "group" else {})
    assert [score.total for score in scorer.start_scoring(make_batch("1"))()] == [0] and calls == ["12"]


def test_gated_async_reward_overlaps_across_groups_and_sync_reward_stays_on_the_main_thread():
    barrier = asyncio.Barrier(3)

    async def judge(completion):
        await asyncio.wait_for(barrier.wait(), 20)
        return 1

    def check_thread(completion):
        return threading.current_thread() is threading.main_thread()

    gated = [RewardTerm(function.__name__, Reward(function), gate="accuracy") for function in (judge, check_thread)]
    scorer = Scorer([RewardTerm("accuracy", rewards.accuracy), *gated])
    waiters = [scorer.start_scoring(make_batch("12")) for _ in range(3)]
    assert [wait()[0].total for wait in waiters] == [3, 3, 3]


@pytest.mark.parametrize(("weight", "expected"), [(1, [-1, -3, -3]), (-1, [1, 0, 3])])
def test_timeout_never_outranks_a_finished_sample(tmp_path, weight, expected):
    (tmp_path / "cost.py").write_text(
        "def cost(completion):\n    while completion == 'hang': pass\n    return -len(completion)"
    )
    name = f"{tmp_path}/cost.py:cost"
    scores = compute_scores(
        [RewardTerm("cost", load_reward(name), weight, runner=IsolatedRunner(name, 1.0))], "a", "hang", "abc"
    )
    assert [score.total for score in scores] == expected
    assert [score.timed_out for score in scores] == [False, True, False]


def test_timeouts_rank_last_among_samples_with_a_reward():
    timed_out, finished = {"a": Outcome(0.0, timed_out=True)}, {"a": Outcome(1.0)}
    scores = [Score(5, timed_out), Score(None, finished), Score(2, finished)]
    assert [score.total for score in rank_timeouts_last(scores)] == [2, None, 2]
    assert rank_timeouts_last(scores[:2]) == scores[:2]


@pytest.mark.parametrize("value", [1e308, -1e16, 10**400])
def test_huge_finite_reward_is_a_failure(value):
    (score,) = compute_scores([RewardTerm("huge", Reward(lambda completion: value))], "a")
    assert score.total is None and "it returned" in score.outcomes["huge"].failure


@pytest.mark.parametrize(
    ("gold", "expected"), [("6.626e-34", [1 / 11, 0.5]), ("0.5", [1 / 11, 0.5]), ("-2000", [1 / 11, 0.5])]
)
def test_closeness_is_relative_at_every_scale(gold, expected):
    batch = make_batch(r"\boxed{0}", rf"\boxed{{{float(gold) * 1.1:.6g}}}", answer=gold)
    assert rewards.numeric_closeness(**batch) == pytest.approx(expected, rel=1e-3)


def test_closeness_to_zero_is_absolute():
    assert rewards.numeric_closeness(**make_batch(r"\boxed{0.1}", answer="0")) == pytest.approx([0.5])


@pytest.mark.parametrize(
    ("expected", "cell", "applies"),
    [
        (True, "true", True),
        (True, " TRUE", True),
        (False, "False", True),
        (True, "false", False),
        (2, "2.0", True),
        ("2", 2, True),
        (2, "3", False),
        ("code", "Code", False),
        (False, None, False),
    ],
)
def test_when_compares_booleans_and_numbers_by_value(expected, cell, applies):
    assert RewardTerm("a", rewards.accuracy, when={"hard": [expected]}).applies_to({"hard": cell}) == applies


def test_solved_is_decided_by_the_correctness_reward():
    constant, exact_match = Reward(lambda completion: 1), Reward(lambda completion: completion == "12")
    for terms in (
        [RewardTerm("format", rewards.format_regex.using(pattern="")), RewardTerm("accuracy", rewards.accuracy, 0.5)],
        [RewardTerm("format", rewards.format_regex.using(pattern="")), RewardTerm("exact_match", exact_match)],
        [RewardTerm("constant", constant), RewardTerm("exact_match", exact_match)],
        [RewardTerm("never", Reward(lambda completion: 0), 0.1), RewardTerm("exact_match", exact_match)],
    ):
        assert [score.solved for score in compute_scores(terms, "12", "13")] == [True, False]
