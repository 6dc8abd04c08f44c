"""Entry point of a run that `grpo compare` starts. The argument is its PID: if it exits, this run saves and stops."""

import json
import os
import sys

from grpo.cli import program, stop_when_parent_exits
from grpo.compare import ARGUMENTS_VARIABLE

if __name__ == "__main__":
    stop_when_parent_exits(int(sys.argv[1]))
    sys.exit(program(["train", *json.loads(os.environ.pop(ARGUMENTS_VARIABLE))]))
