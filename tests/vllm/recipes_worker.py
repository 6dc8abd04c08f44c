"""Runs `grpo train` for each recipe in the arguments, so that they share the imports of one launch."""

import sys

from grpo.cli import main

if __name__ == "__main__":
    for recipe in sys.argv[1:]:
        assert main(["train", f"recipe={recipe}"]) == 0
