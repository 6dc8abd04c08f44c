"""The decoding, grading and prompt settings of an evaluation, read from a stored recipe."""

from typing import Any

from rewards import Rules


def get_eval_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the decoding and grading settings: what accuracy depends on besides the model, problems and prompt."""
    config, rollout = recipe["eval"], recipe["rollout"]
    settings = {key: config[key] for key in ("top_k", "top_p", "repetition_penalty", "judge_answers")}
    settings |= {key: rollout[key] if config[key] is None else config[key] for key in ("temperature", "max_tokens")}
    return settings | {"stop": rollout["stop"], "rules": resolve_eval_rules(config["rules"], recipe["rewards"])}


def get_prompt_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of `data` that determine a problem's prompt."""
    keys = ("template", "system", "shots", "meta_tokens", "chat", "chat_template_kwargs")
    return {key: recipe["data"].get(key) for key in keys}


def resolve_eval_rules(eval_rules: Any, rewards: list[dict[str, Any]]) -> Rules:
    """Return `eval_rules` if set, and otherwise the `rules` of the first unconditional built-in reward that has any."""
    reward_rules = (term.get("rules") for term in rewards if ":" not in term["name"] and not term["when"])
    rules = eval_rules or next(filter(None, reward_rules), Rules())
    return rules if isinstance(rules, Rules) else Rules(**rules)
