"""Run directories with synthetic metrics, for tests of the code that reads them."""

from grpo.config import load_recipe
from grpo.run.config_identity import compute_run_identity
from grpo.run.directory import RunDirectory, write_recipe


def write_fake_run(path, scores, settings=None, status="finished", score_metric="accuracy", **columns):
    """Write a run with an evaluation of 200 problems for each of `scores`, and return `path`.

    Evaluations are 10 steps apart. A step takes 2 seconds and 48 completions, and has its metrics from `columns`.
    """
    path.mkdir()
    directory, recipe = RunDirectory(path), load_recipe("quickstart", (settings or {}).items())
    write_recipe(directory, recipe)
    directory.write_state("run.json", {"identity": compute_run_identity(recipe, {"data.eval": str(recipe.data.eval)})})
    evals = [{"step": 10 * index, score_metric: score, "n": 200} for index, score in enumerate(scores)]
    directory.write_state("summary.json", {"status": status, "evals": evals})
    for step in range(1, evals[-1]["step"] + 1):
        record = {"step": step, "step_time": 2, "num_completions": 48 * step, "num_tokens": 1000 * step}
        record |= {"system/peak_gib": 1} | {name: values[step - 1] for name, values in columns.items()}
        directory.append_records("metrics.jsonl", [record])
    return path
