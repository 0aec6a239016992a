"""`ipumae finetune`."""

from __future__ import annotations

from ..workflows import preflight


def main(argv: list[str]) -> int:
    return preflight.main("finetune", argv)
