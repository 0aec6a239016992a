"""`ipumae pretrain`."""

from __future__ import annotations

from . import training


def main(argv: list[str]) -> int:
    return training.main("pretrain", argv)
