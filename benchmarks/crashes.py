"""Kill and restart a run repeatedly, and check that its result is identical to an uninterrupted run's.

    python -m benchmarks.crashes --kills 20 recipe=NAME_OR_PATH key=value ...

Every second kill is aimed at a checkpoint write. The others are at a random time within a few steps of the restart.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from tests.helpers.processes import (
    assert_same_run,
    build_train_command,
    count_logged_steps,
    run_process,
    start_process,
    wait_until,
)


def run_with_kills(settings, directory, kills, save_every):
    """Train into `directory`/uninterrupted and, with `kills` restarts, into `directory`/killed. Return statistics."""
    rng, run = random.Random(0), directory / "killed"
    settings = [*settings, f"train.save_every={save_every}"]
    run_process(build_train_command(*settings, f"output_dir={directory / 'uninterrupted'}"))
    report = {"kills": 0, "during a save": 0, "max repeated steps": 0}

    def is_saving():
        return any(run.glob("checkpoints/*.partial"))

    for kill_index in range(kills):
        process = start_process(
            build_train_command(*settings, f"output_dir={run}"), directory / "log", PYTHONUNBUFFERED="1"
        )
        wait_until(lambda: "\nstep " in (directory / "log").read_text(), process)
        if kill_index % 2:
            wait_until(is_saving, process)
        time.sleep(rng.uniform(0, 0.005 if kill_index % 2 else 0.1))
        process.kill()
        report["kills"] += process.wait() == -9
        report["during a save"] += is_saving()
        checkpoint_step = max((int(path.name[5:]) for path in run.glob("checkpoints/step-*[0-9]")), default=0)
        report["max repeated steps"] = max(report["max repeated steps"], count_logged_steps(run) - checkpoint_step)
    run_process(build_train_command(*settings, f"output_dir={run}"))
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print(run_with_kills(arguments.settings, directory, arguments.kills, arguments.save_every))
        assert_same_run(directory / "killed", directory / "uninterrupted")
        print("The weights, the metrics and the samples are identical.")


if __name__ == "__main__":
    main()
