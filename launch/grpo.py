"""Training entry point for accelerate: accelerate launch launch/grpo.py recipe=NAME_OR_PATH key=value ..."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # A script's directory is first on sys.path, where this file would shadow the `grpo` package.
    sys.path = [directory for directory in sys.path if Path(directory).resolve() != Path(__file__).resolve().parent]
    from grpo.cli import program

    sys.exit(program(["train", *sys.argv[1:]]))
