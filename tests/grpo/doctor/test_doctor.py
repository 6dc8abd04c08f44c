"""`grpo doctor` without vLLM. tests/vllm covers the vLLM checks."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from types import SimpleNamespace

import psutil
import pytest
import torch
from packaging.requirements import Requirement

from grpo.cli import main
from grpo.config import load_recipe
from grpo.doctor import installation, kernels, runner
from grpo.doctor.results import CheckResult
from grpo.doctor.tiny_model import build_tiny_recipe
from rollouts.model import lm_head
from rollouts.model.device import select_hardware
from rollouts.model.loading import FAST_ARCHITECTURES, open_model
from tests.helpers.models import compute_policy_logprobs, make_learner
from tests.helpers.processes import read_doctor_statuses


def test_checks_use_the_recipe_and_fail_on_its_missing_extra(tiny, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)
    settings = [f"model.name={tiny('gemma2')}", "model.device=cpu", "rollout.engine=vllm", "train.zero_stage=2"]
    assert main(["doctor", "recipe=quickstart", *settings, "rollout.vllm.hf_token=hf_secret"]) == 1
    output = capsys.readouterr().out
    statuses = read_doctor_statuses(output)
    assert [name for name, status in statuses.items() if status == "FAIL"] == ["vllm"]
    assert (statuses["collectives"], statuses["ZeRO update"], statuses["compiled head"]) == ("ok", "ok", "skip")
    assert "tiny random gemma2" in output and "world size 2" in output and "stage 2" in output
    assert "hf_secret" not in output and re.search(r"FAIL vllm .*(pip install|Python 3\.14)", output)


@pytest.mark.gpu
def test_every_kernel_passes_on_a_gpu(capsys):
    main(["doctor", "rollout.engine=local"])
    statuses = read_doctor_statuses(capsys.readouterr().out)
    names = [*runner.GROUPS["kernels"][0], *runner.GROUPS["collectives"][0]]
    assert {name: statuses[name] for name in names} == dict.fromkeys(names, "ok")


@pytest.mark.parametrize("architecture", sorted(FAST_ARCHITECTURES))
def test_tiny_model_has_the_architecture_of_the_recipe(tiny, tmp_path, architecture):
    recipe = build_tiny_recipe(load_recipe("quickstart"), open_model(tiny(architecture)), tmp_path)
    policy = make_learner(recipe.model.name).policy
    assert policy.source.config.model_type == architecture and compute_policy_logprobs(policy, [1, 2], [3])[0] < 0


def test_wrong_and_failing_kernels_each_get_a_fix(tiny, monkeypatch):
    monkeypatch.setattr(kernels, "KERNEL_DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(
        lm_head, "_run_compiled_kernel", lambda *arguments: 2 * lm_head._compute_logprobs_and_gradients(*arguments)
    )
    monkeypatch.setattr("rollouts.local.cuda_graphs.CudaGraphRunner._capture_graph", lambda *_: 1 / 0)
    checks = kernels.check_kernels(
        load_recipe("quickstart"), open_model(tiny()), None, select_hardware("cpu", "float32")
    )
    results = list(checks)
    assert ("test model", *(result.name for result in results)) == runner.GROUPS["kernels"][0]
    attention, compiled_head, *triton_kernels, graphs, nf4 = results
    assert [result.status for result in triton_kernels] == ["FAIL"] * 3 + ["skip", "FAIL"]  # they cannot run on a CPU
    assert (attention.status, nf4.status) == ("skip", "ok")
    assert re.fullmatch(
        r"FAIL compiled head +relative error 1\.0e\+00, limit 0\.001\. Fix: .+", compiled_head.format_line()
    )
    assert graphs.status == "FAIL" and "ZeroDivisionError" in graphs.detail and graphs.fix


def test_outdated_library_gets_its_install_command(monkeypatch):
    monkeypatch.setattr(installation, "read_requirements", lambda: [Requirement("torch>=99"), Requirement("peft>=0.1")])
    (result,) = [result for result in installation.check_versions(set()) if result.status == "FAIL"]
    assert "needs torch>=99 (found 2." in result.detail and result.fix.endswith("-m pip install 'torch>=99'")


def test_driver_without_a_usable_gpu_fails(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(installation, "_read_driver_version", lambda: "470.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result, gpu_count = installation.check_devices()
    assert (result.status, gpu_count) == ("FAIL", 0) and "driver 470.1" in result.detail and "nvidia-smi" in result.fix


@pytest.mark.parametrize(
    ("script", "timeout", "expected"),
    [
        ("sleep 600", 0.5, "no result within the time limit"),
        ('[ $RANK = 0 ] && sleep 600; echo "OSError: no driver"; exit 3', 60, "status 3: OSError: no driver"),
    ],
)
def test_hung_or_crashed_worker_fails_its_check_and_is_killed(tmp_path, monkeypatch, script, timeout, expected):
    (executable := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    executable.chmod(0o700)
    monkeypatch.setattr(runner, "sys", SimpleNamespace(executable=executable))
    children = set(psutil.Process().children())
    with ExitStack() as stack:
        group = runner.WorkerGroup("collectives", 2, load_recipe("quickstart"), tmp_path, stack)
        (result,) = group.collect_results(monotonic() + timeout)
    assert (result.name, result.status) == ("collectives", "FAIL") and expected in result.detail and result.fix
    assert set(psutil.Process().children()) <= children


def test_line_is_single_and_hides_the_home_directory():
    line = CheckResult("devices", "FAIL", f"cannot open\n{Path.home()}/lib.so", "Reinstall.").format_line()
    assert line == "FAIL devices              cannot open ~/lib.so. Fix: Reinstall."
