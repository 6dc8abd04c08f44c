"""The built wheel, used outside a clone."""

import subprocess
import sys
import zipfile

from tests.helpers.models import read_jsonl
from tests.helpers.processes import ENVIRONMENT, ROOT


def test_wheel_trains_a_builtin_recipe_next_to_a_user_rewards_py(tiny, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(tmp_path / "site")
    (tmp_path / "rewards.py").write_text(
        "import grpo, rewards\n"
        "def is_from_wheel(completion):\n"
        "    return all('/site/' in package.__file__ for package in (grpo, rewards))\n"
    )
    settings = [f"model.name={tiny()}", "train.steps=1", "data.eval.size=2", "rewards=rewards.py:is_from_wheel"]
    command = ["accelerate", "launch", "--no_python", "grpo", "train", "recipe=quickstart", "output_dir=run", *settings]
    environment = ENVIRONMENT | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "leaked" not in result.stderr  # Triton prints this at exit if its objects are not collected
    assert read_jsonl(tmp_path / "run" / "metrics.jsonl")[0]["reward"] == 1
    assert "Held-out accuracy" in (tmp_path / "run" / "report.html").read_text()
