"""Fixtures shared by all tests."""

from functools import cache

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function that returns the directory of a tiny random model with the given architecture."""
    from tests.helpers.models import save_model
    from tests.helpers.vision import save_vision_model

    @cache
    def get_model_directory(architecture="llama"):
        directory = tmp_path_factory.mktemp(architecture)
        return save_vision_model(directory) if architecture == "idefics3" else save_model(directory, architecture)

    return get_model_directory


@pytest.fixture(autouse=True)
def skip_reports(request, monkeypatch):
    """Disable HTML reports, which take longer than a tiny run, except in tests marked `reports`."""
    if not request.node.get_closest_marker("reports"):
        monkeypatch.setattr("grpo.report.run_page.write_report", lambda directory: None)


@pytest.fixture(autouse=True)
def disable_hub_access(request, monkeypatch):
    if not any(map(request.node.get_closest_marker, ("browser", "gpu", "vllm"))):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
