"""The table of commands."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from typing import Sequence

from ipumae.core.backends.native.allocator import keep_freed_memory
from ipumae.util.errors import UserError, did_you_mean
from ipumae.util.process.exits import exit_code_of
from ipumae.util.process.signals import exiting_at_once
from ipumae.util.tracking.log import start_console
from ipumae.util.tracking.sinks import any_is_stuck

COMMANDS = {
    "demo": "fit, pre-train and compare on a bundled sample, in a few minutes",
    "label": "label the images that teach a model most, in the browser",
    "fit": "find the best model for your images and labels in the time given",
    "review": "list the labels that look wrong, and the images to label next",
    "pretrain": "pre-train a masked autoencoder on unlabelled images",
    "finetune": "train or score a classifier or a regression",
    "predict": "write each image's class or value to a CSV file",
    "count": "count each class among many images, with intervals",
    "evaluate": "score weights on labelled images",
    "embed": "write each image's features to an .npz file",
    "reconstruct": "draw masked, rebuilt and original images side by side",
    "export": "write weights for timm, transformers, MAE or ONNX",
    "check": "audit a data set",
    "pack": "pack a data set for fast loading",
    "compare": "measure whether pre-training helped",
    "report": "write the report of one run or several",
    "doctor": "test this machine's devices, launchers and speed, and write a file for a bug report",
}


def _dispatch(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: ipumae COMMAND [--help]\n\ncommands:")
        print("\n".join(f"  {name:<12} {job}" for name, job in COMMANDS.items()))
        return 0 if argv else 2
    name = argv[0]
    if name not in COMMANDS:
        raise UserError(f"unknown command {name!r}.{did_you_mean(name, COMMANDS)} See --help.")
    return int(importlib.import_module(f"ipumae.core.commands.{name}").main(list(argv[1:])))


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    arguments = sys.argv[1:] if argv is None else argv
    start_console()
    keep_freed_memory()
    with exiting_at_once():
        code = exit_code_of(lambda: _dispatch(arguments))
    if any_is_stuck():  # W&B's own exit hook would wait for its server without end.
        atexit.register(os._exit, code)
    return code


if __name__ == "__main__":
    sys.exit(main())
