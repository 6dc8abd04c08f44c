"""Peak memory of an update on a long prompt."""

import subprocess
import sys

import pytest

from tests.helpers.models import save_model
from tests.helpers.processes import ROOT

PEAK_MEMORY_SCRIPT = """
import resource, sys
from grpo.types import EpisodeGroup
from tests.helpers.models import make_episode, make_learner

learner = make_learner(sys.argv[1])
learner.policy.hardware.retain_freed_memory()
for length in (100, 12_000):
    learner.update([EpisodeGroup([5] * length, [make_episode([6, 7]), make_episode([8], -1.0)])])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux only")
def test_long_prompt_takes_far_less_memory_than_its_attention_scores(tmp_path):
    """The causal scores of one layer alone are 4 heads x 12,000 squared / 2 x 4 bytes, or 1.1 GB."""
    model = save_model(tmp_path, max_position_embeddings=16_000)
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, model], cwd=ROOT, text=True)
    short_peak, long_peak = map(int, output.split())
    assert long_peak - short_peak < 400 * 1024
