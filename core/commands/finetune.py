"""`ipumae finetune`."""

from __future__ import annotations

from ..training import preflight


def main(argv: list[str]) -> int:
    return preflight.main("finetune", argv)
