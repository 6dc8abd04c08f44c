"""Credential redaction in settings and messages: detection and false positives."""

import random
import string
import time

import pytest

from grpo.config import list_recipe_names, load_recipe
from grpo.config.keys import get_key_types
from grpo.config.secrets import align_secrets, redact_argument
from grpo.run.config_identity import flatten_config
from rewards.redaction import MARKER, WITHHELD, redact_message, redact_records, redact_settings, register_secrets

SECRET = "Zq7x"  # too short to look random, so only its position marks it
RANDOM_TOKEN = "a8Kd93jfLq0Zx7TmB2vR5nWy"


@pytest.fixture(autouse=True)
def clear_registered_secrets(monkeypatch):
    monkeypatch.setattr("rewards.redaction._registered_secrets", set())


@pytest.mark.parametrize(
    "options",
    [
        *({name: SECRET} for name in "token key pw passwd apiKey APIKEY openai_key slackToken x-api-key auth".split()),
        *({name: SECRET} for name in "api_key_2 token_for_judge password_prod clientSecret accesstoken".split()),
        {"judges": [[{"api_key": SECRET}]]},
        {"api_keys": ["first", SECRET]},
        {"auth": ["me", SECRET]},
        {"credentials": {"unforeseen": {"deeper": SECRET}}},
        {"headers": {"Unforeseen": SECRET}},
        {"headers": [f"X-Unforeseen: {SECRET}"]},
        {"extra": [["Authorization", SECRET]]},
        {"extra": [{"name": "X-Api-Key", "value": SECRET}]},
        {"arguments": ["--verbose", "--api-key", SECRET]},
        {"command": f"grade --token {SECRET} --fast"},
        {"command": f"curl -u me:{SECRET} localhost"},
        {"command": f"curl -H 'Authorization: Basic {SECRET}' localhost"},
        {"anything": f"Bearer {SECRET}"},
        {"anything": f"Cookie: theme=dark; sid={SECRET}"},
        {"url": f"https://{SECRET}@example.invalid/v1"},
        {"url": f"https://me:a/b{SECRET}@example.invalid/v1"},
        {"url": f"redis://:p@ss{SECRET}@example.invalid:6379/0"},
        {"url": f"https://example.invalid/v1?format=json&unforeseen={SECRET}"},
        {"url": f"https://example.invalid/#access_token={SECRET}"},
        {"name": f"/work/https:/me:{SECRET}@example.invalid/rows.jsonl"},
        {"proxy": f"me:{SECRET}@192.0.2.1:3128"},
        {"database": f"Server=db;Password=two words {SECRET};"},
        {"database": f"Server=db;Uid=me;Pwd={SECRET};"},
        {"database": f"Server=db;Password={{a;{SECRET}}}"},
        {"database": f"host=db user=me password='a {SECRET}'"},
        {"database": f"me:{SECRET}@tcp(db:3306)/scores"},
        {"body": f'{{"model": "m", "api_key": "{SECRET}"}}'},
        {"template": f"Use sk-proj-{SECRET * 5} for {{problem}}"},
        {"pem": f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----"},
        {f"hf_{SECRET * 8}": "as a key"},
        {"api_key": SECRET, "unforeseen": f"again {SECRET}"},
        {"unforeseen": RANDOM_TOKEN + SECRET},
        {"url": f"https://example.invalid/hooks/{RANDOM_TOKEN}{SECRET}"},
    ],
    ids=str,
)
def test_credential_is_redacted_at_any_position(options):
    redacted = redact_settings({"rewards": [options]})
    assert SECRET not in repr(redacted)
    assert redact_settings(redacted) == redacted
    register_secrets(options)
    assert SECRET not in redact_message(f"refused {options}")


def test_exception_name_does_not_mark_its_message_as_a_credential():
    message = "mine.py raised KeyError: 'SCALE'"
    assert redact_message(message) == message


def test_numeric_and_low_entropy_credentials_are_redacted():
    redacted = redact_settings({"password": 271828, "pin": 3141, "secret": "swordfish", "judge_token": "marlin"})
    assert all(map(MARKER.fullmatch, redacted.values()))


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 100000000, "eos_token": 151643, "token_budget": 4096, "pass_threshold": 0.5, "use_auth": True},
        {"key": "difficulty", "answer_key": "Answer2", "sort_key": "len-desc", "keys": ["name", "age"]},
        {
            "token": "</think>",
            "stop_token": "END1",
            "tokens": ["<a>", "wait"],
            "tokenizer": "gpt2",
            "keywords": ["x1y2"],
        },
        {"key_phrase": "x^2+1", "pass_criteria": "score>=0.5", "system": "Reply with `key: value` lines."},
        {"key_env": "JUDGE_API_KEY", "token_file": "token.txt", "credentials": "/etc/judge/account.json"},
        {"secret_word": "apple", "secret_number": 1234, "author": "R2D2", "monkey": "ID-42", "api_key": None},
        {"pattern": r"^key=(\d+);token=\w+$", "format": r"password: \S+", "alphabet": string.hexdigits},
        {"prompt": "Answer key: {answer}. The secret: think. Key idea: factor. Bearer bonds cost $5 at 3:15."},
        {"revision": "0f3a9c" * 6 + "77ab", "classes": ["Qwen2ForSequenceClassification", "Qwen2VLForCausalLM"]},
        {
            "judge": "Skywork/Skywork-Reward-V2-Llama-3.1-8B",
            "cache": f"/tmp/{RANDOM_TOKEN}/scores",
            "metric": "best:pass@1",
        },
        {"url": "http://localhost:8000/v1/a@b?api-version=2024-02-01&format=json&model=gpt-4o"},
        {"headers": {"Content-Type": "application/x-ndjson", "Accept": "*/*"}, "header": "## Step 1"},
        {"when": {"key": ["A1b2"]}, "stages": {"auth": {"model": {"dtype": "float32"}}}},
    ],
    ids=str,
)
def test_non_secret_options_are_not_redacted(options):
    assert redact_settings(options) == options


def test_no_recipe_key_is_classified_as_a_credential():
    settings = dict.fromkeys(get_key_types(), "Value-1")
    assert redact_settings(settings) == settings
    for name in list_recipe_names():
        assert not MARKER.search(repr(load_recipe(name).model_dump(mode="json")))


def test_random_tokens_are_redacted_under_any_name():
    generator = random.Random(0)
    alphabets = [string.ascii_letters + string.digits, "0123456789abcdef", string.ascii_lowercase + string.digits]
    for _ in range(300):
        token = "".join(generator.choices(generator.choice(alphabets), k=generator.randint(32, 64)))
        name = "".join(generator.choices("bcfgjkmqvwxz", k=6))
        value = generator.choice([token, [1, {name: token}], f"use {token} here", f"https://h.invalid/{token}/v1"])
        assert token not in repr(redact_settings({name: value}))


def test_credentials_in_the_environment_are_redacted(monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", "tk-1234")
    monkeypatch.setenv("DB_PASSWORD", "swordfish")
    monkeypatch.setenv("SOME_PROXY", "http://me:pr0xy@proxy.invalid")
    monkeypatch.setenv("GRADER", "gr-5678")
    settings = {"a": "tk-1234", "b": "swordfish", "c": "use pr0xy", "d": "gr-5678", "key_env": "GRADER"}
    expected = {"a": WITHHELD, "b": WITHHELD, "c": f"use {WITHHELD}", "d": WITHHELD, "key_env": "GRADER"}
    assert redact_settings(settings) == expected


def test_messages_redact_truncated_and_escaped_credentials_and_records_keep_low_entropy_words():
    register_secrets({"api_key": "long/credential+42", "password": "correct"})
    message = redact_message("got 'long/creden' at /v1/long%2Fcredential%2B42 with correct")
    assert message == f"got '{WITHHELD}' at /v1/{WITHHELD} with {WITHHELD}"
    record = {"status": "correct", "extra": ["long/credential+42"], "reward": 1.0}
    assert redact_records(record) == record | {"extra": [WITHHELD]}


@pytest.mark.parametrize(
    ("stored", "current", "is_same"),
    [
        ({"token": "Old-1"}, {"token": "New-2"}, True),
        ({"judges": [{"api_key": "Old-1", "n": 1}]}, {"judges": [{"api_key": "New-2", "n": 1}]}, True),
        ({"judges": [{"api_key": "Old-1", "n": 1}]}, {"judges": [{"api_key": "Old-1", "n": 2}]}, False),
        ({"url": "https://me:Old-1@a.invalid/v1"}, {"url": "https://me:New-2@a.invalid/v1"}, True),
        ({"url": "https://me:Old-1@a.invalid/v1"}, {"url": "https://me:Old-1@a.invalid/v2"}, False),
        ({"url": "https://a.invalid?token=Old-1&mode=a"}, {"url": "https://a.invalid?token=Old-1"}, False),
        ({"unforeseen": RANDOM_TOKEN}, {"unforeseen": RANDOM_TOKEN}, True),
        ({"unforeseen": RANDOM_TOKEN}, {"unforeseen": RANDOM_TOKEN[::-1]}, False),
        ({"token": "Old-1"}, {}, False),
        ({"pattern": "a+"}, {"pattern": "b+"}, False),
    ],
)
@pytest.mark.parametrize("is_stored_unredacted", [False, True])
def test_only_credentials_may_differ_from_stored_settings(stored, current, is_same, is_stored_unredacted):
    current = dict(flatten_config(redact_settings(current)))
    aligned = align_secrets(dict(flatten_config(stored if is_stored_unredacted else redact_settings(stored))), current)
    assert (aligned == current) == is_same
    assert "Old-1" not in repr(aligned) and RANDOM_TOKEN not in repr(aligned)


def test_argument_changes_only_if_it_contains_a_credential():
    assert redact_argument("train.lr=1e-4") == "train.lr=1e-4"
    assert redact_argument(f"rollout.vllm.hf_token={SECRET}") == f"rollout.vllm.hf_token={WITHHELD}"
    assert redact_argument(f"rewards=[{{name: a, key: {SECRET}}}]") == f'rewards=[{{"name": "a", "key": "{WITHHELD}"}}]'


@pytest.mark.parametrize("unit", ["a", "a:", "key=", "x://", "sk-", "eyJ", "<", "a:b@", " ", "A1", "token: '", "-u "])
def test_redaction_time_is_not_quadratic(unit):
    start_time = time.process_time()
    redact_settings({"token_hint": unit * (100_000 // len(unit))})
    assert time.process_time() - start_time < 20  # quadratic time would be minutes
