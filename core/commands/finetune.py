"""`ipumae finetune`."""

from __future__ import annotations

from . import training


def main(argv: list[str]) -> int:
    return training.main("finetune", argv)
