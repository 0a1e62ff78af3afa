"""The `autobatch` command."""

from __future__ import annotations

import argparse
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from autobatch.errors import AutobatchError


class _Parser(argparse.ArgumentParser):
    """Answers a mistake with one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _parser() -> _Parser:
    parser = _Parser(prog="autobatch", description="Find the batch size that fits.")
    summary = "Estimate the batch size at which a Hugging Face model can be trained, with no GPU and no weights."
    add = (
        parser.add_subparsers(required=True, metavar="estimate")
        .add_parser("estimate", help=summary, description=summary)
        .add_argument
    )
    add("model", help="a name on the Hugging Face Hub, a folder or a config.json")
    add("--memory", default="80GiB", help="of each GPU (default: %(default)s)")
    add("--gpus", type=_count, default=1, help="several use FSDP, unless --ddp is given (default: %(default)s)")
    add("--ddp", action="store_true", help="keep the whole model on each GPU")
    add("--sequence-length", type=_count, help="tokens in a sample (default: 2048, or the most that the model takes)")
    dtypes = ["bfloat16", "float16", "float32", "mixed"]
    add("--dtype", choices=dtypes, default="bfloat16", help="mixed is float32 under autocast (default: %(default)s)")
    add("--optimizer", choices=["adamw", "adamw-fused", "sgd"], default="adamw", help="(default: %(default)s)")
    add(
        "--lora",
        type=_count,
        nargs="?",
        const=16,
        metavar="RANK",
        help="train adapters on all linear layers (rank: 16)",
    )
    add("--checkpointing", action="store_true", help="recompute activations")
    add("--json", action="store_true", help="print only the report, as JSON")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 0 if a batch fits, 1 if none does, and 2 for a mistake or an error."""
    options = _parser().parse_args(arguments)
    from autobatch.integrations.transformers.command import run_estimate

    try:
        return run_estimate(options)
    except AutobatchError as error:
        print(f"autobatch: {error}", file=sys.stderr)
        return 2
    except Exception:  # Python's own status would be 1, which a script would take for "nothing fits"
        traceback.print_exc()
        return 2


if __name__ == "__main__":
    sys.exit(main())
