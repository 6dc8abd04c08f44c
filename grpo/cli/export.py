"""Export a trained model, with any adapter merged, in a format that transformers and vLLM load.

examples:
  grpo export runs/first merged
  grpo export runs/first/checkpoints/step-000050 merged --dtype bfloat16
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="a checkpoint, or a run (its model/, or else its last checkpoint)")
    parser.add_argument("destination", type=Path, help="a new directory")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="auto: the base model's dtype for an adapter, else float32. Load a float32 export in float32",
    )


def run_command(arguments: Namespace) -> int:
    from grpo.training.export import export_model

    exported = export_model(arguments.source, arguments.destination, arguments.dtype)
    print(f"Exported {exported} to {arguments.destination}")
    return 0
