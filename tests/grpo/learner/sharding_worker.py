"""Run on two ranks by test_sharding.py: measures ZeRO's host memory and traffic, and checks the collective writes."""

import ctypes
import json
import random
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import deepspeed
import psutil
import pytest
import torch
import torch.distributed as dist

from grpo.distributed import initialize_distributed
from grpo.learner import tensor_files
from grpo.learner.packing import DUMMY_BATCH
from grpo.learner.policy import Policy
from grpo.learner.state import LearnerState
from grpo.run.atomic_io import compute_checksum
from grpo.types import EpisodeGroup
from tests.helpers.models import load_transformers_model, make_episode, make_learner
from tests.helpers.processes import STRICT_ZERO3

M_MMAP_THRESHOLD = -3  # from malloc.h
PPO = {"algorithm": {"name": "ppo", "beta": 0.1}, "lora": None, "model.dtype": "bfloat16", "train.zero_stage": 3}
GROUPS = [EpisodeGroup([4, token], [make_episode([token] * 6, token - 9.5)]) for token in range(5, 13)]
# By function of deepspeed.comm: the kind of collective, and the index of the argument that has the unsharded size.
COLLECTIVES = {
    "allgather_fn": ("gather", 0),
    "all_gather_into_tensor": ("gather", 0),
    "reduce_scatter_fn": ("reduce", 1),
    "all_reduce": ("reduce", 0),
}


def read_private_bytes():
    """Return the resident memory without mapped files, which all ranks share and the kernel can reclaim."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@contextmanager
def track_peak_memory():
    """Yield a function that returns the peak growth of private memory so far."""
    samples, is_done = [read_private_bytes()], threading.Event()

    def sample_memory():
        while not is_done.wait(0.002):
            samples.append(read_private_bytes())

    threading.Thread(target=sample_memory).start()
    try:
        yield lambda: max(*samples, read_private_bytes()) - samples[0]
    finally:
        is_done.set()


def measure_loading(path, distributed, checkpoint=None):
    """Start PPO with a reference and a critic. Return the learner, and the peaks before and after sharding."""
    peaks, initialize = {}, deepspeed.initialize

    def restore_weights(learner):
        if checkpoint:
            LearnerState(learner).restore_weights(checkpoint)
        peaks["unsharded"] = get_peak()

    def record_and_initialize(**options):
        peaks.setdefault("sharded", get_peak())
        return initialize(**options)

    with track_peak_memory() as get_peak, mock.patch.object(deepspeed, "initialize", record_and_initialize):
        return make_learner(path, distributed, restore_weights, **PPO), peaks


def measure_memory(path, directory, distributed):
    learner, fresh = measure_loading(path, distributed)
    assert learner.optimizer.forward.optimizer.aliased_fp32_sub_groups, "the estimate assumes no master copy"
    with track_peak_memory() as get_peak, mock.patch.object(tensor_files, "FILE_BYTES", 2**22):
        LearnerState(learner).save(directory)
        save_peak = get_peak()
    return {"fresh": fresh, "save": save_peak, "resumed": measure_loading(path, distributed, directory)[1]}


def gather_weights(learner):
    return {name: value.clone() for name, value in learner.weights.iterate_base_weights()}


def count_traffic(path, distributed, **train):
    """Return the weights after an update of 4 micro-batches on each rank, and the bytes of its collectives."""
    train |= {"zero_options": STRICT_ZERO3, "token_budget": 8}
    learner = make_learner(path, distributed, lora=None, train=train, **{"model.dtype": "bfloat16"})
    traffic = Counter()

    def add_counter(function, kind, index):
        def count_and_call(*arguments, **options):
            traffic[kind] += arguments[index].nbytes
            return function(*arguments, **options)

        return count_and_call

    with ExitStack() as stack:
        for name, (kind, index) in COLLECTIVES.items():
            counted = add_counter(getattr(deepspeed.comm, name), kind, index)
            stack.enter_context(mock.patch.object(deepspeed.comm, name, counted))
        learner.update(GROUPS)
    return gather_weights(learner), traffic


def measure_traffic(path, distributed):
    with mock.patch.object(Policy, "find_autocast_layers", return_value=[]):
        expected, fp32_traffic = count_traffic(path, distributed, zero_stage=3, reduce_once=False)
    weights, traffic = count_traffic(path, distributed, zero_stage=3, reduce_once=False)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    return {
        "zero3, fp32 gathers": fp32_traffic,
        "zero3": traffic,
        "zero3, reduce_once": count_traffic(path, distributed, zero_stage=3)[1],
        "zero2": count_traffic(path, distributed, zero_stage=2, reduce_once=False)[1],
        "zero2, reduce_once": count_traffic(path, distributed, zero_stage=2)[1],
    }


def check_saved_model(path, directory, distributed):
    """A forward pass leaves rounded weights gathered, which must not reach the files."""
    learner = make_learner(path, distributed, lora=None, **{"model.dtype": "bfloat16", "train.zero_stage": 3})
    learner.update(GROUPS)
    expected = gather_weights(learner)
    with torch.no_grad():
        learner.optimizer.forward(DUMMY_BATCH)
    with mock.patch.object(tensor_files, "FILE_BYTES", 5000):
        checksums = LearnerState(learner).save_model(directory)
    assert len(checksums) > 4 and all(compute_checksum(file) == checksum for file, checksum in checksums.items())
    torch.testing.assert_close(dict(load_transformers_model(directory).state_dict()), expected, rtol=0, atol=0)


def check_write_failure(directory, distributed):
    (directory / "00001.safetensors").mkdir(parents=True, exist_ok=True)  # the file of rank 1
    tensors = ((str(index), torch.ones(4)) for index in range(5))
    with mock.patch.object(tensor_files, "FILE_BYTES", 1), pytest.raises(IsADirectoryError):
        tensor_files.write_tensor_files(tensors, directory, distributed)


def check_all_gather(distributed):
    generator = random.Random(0)
    for size in [0, *range(980, 1030), 10**6]:
        values = generator.sample([generator.randbytes(size), generator.choice([None, "x" * 3000])], 2)
        with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
            assert distributed.all_gather(values[distributed.rank]) == values
        assert sum(call.args[0].nbytes for call in broadcast.call_args_list) <= size + 3000


def main(tiny_path, large_path, directory):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # so that a freed tensor is not resident
    with initialize_distributed(torch.device("cpu"), 300, True) as distributed:
        check_all_gather(distributed)
        check_write_failure(directory / "failure", distributed)
        check_saved_model(tiny_path, directory / "model", distributed)
        measure_memory(tiny_path, directory / "warm-up", distributed)
        results = {
            "traffic": measure_traffic(tiny_path, distributed),
            "memory": measure_memory(large_path, directory / "checkpoint", distributed),
        }
        (directory / f"{distributed.rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:3], Path(sys.argv[3]))
