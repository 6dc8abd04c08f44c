"""Runs `grpo train`, and kills the server whose process id is the first argument during the weight sync of step 2."""

import sys
from contextlib import suppress

import psutil

from grpo.cli import program
from rollouts.vllm.weight_broadcast import WeightBroadcastGroup

send_tensors, sync_count = WeightBroadcastGroup.send_tensors, 0


def kill_server_midway(tensors):
    for index, item in enumerate(tensors):
        if index == 5:
            for process in psutil.Process(int(sys.argv[1])).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        yield item


def send_and_count(group, tensors, dtype):
    global sync_count
    sync_count += 1  # the first is before step 1
    send_tensors(group, kill_server_midway(tensors) if sync_count == 3 else tensors, dtype)


if __name__ == "__main__":
    WeightBroadcastGroup.send_tensors = send_and_count
    sys.exit(program(["train", *sys.argv[2:]]))
