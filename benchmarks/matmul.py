"""The Zen kernels' matrix product beside torch's: its speed, and its error against float64.

The products are the three of a ViT-B MLP's second layer in training, for 16 images.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Callable

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.contest import machine
from ipumae.core.backends.native.allocator import keep_freed_memory
from ipumae.core.backends.native.zen import library

CONTENDERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "torch": lambda a, b: a @ b.T,
    "zen": library.matmul,
}


def compare(name: str, a: Tensor, b: Tensor, rounds: int) -> None:
    seconds: dict[str, list[float]] = {contender: [] for contender in CONTENDERS}
    for _ in range(rounds):
        for contender, multiply in CONTENDERS.items():
            start = time.perf_counter()
            multiply(a, b)
            seconds[contender].append(time.perf_counter() - start)
    exact = a.double() @ b.double().T
    for contender, multiply in CONTENDERS.items():
        error = (multiply(a, b) - exact).norm() / exact.norm()
        median = statistics.median(seconds[contender])
        rate = 2e-9 * a.numel() * len(b) / median
        ratio = statistics.median(seconds["torch"]) / median
        print(f"{name:20}{contender:8}{rate:<10.0f}{ratio:<8.2f}{error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50, help="turns that each contender takes")
    args = parser.parse_args()
    if library.obstacle():
        parser.error(f"the Zen kernels cannot run here: {library.obstacle()}")
    keep_freed_memory()
    torch.manual_seed(0)
    x = torch.nn.functional.gelu(torch.randn(16 * 197, 3072))
    weight, gradient = 0.02 * torch.randn(768, 3072), 1e-5 * torch.randn(len(x), 768)
    print(f"{machine()}\n{'':28}GFLOP/s   ratio   relative error")
    compare("forward", x, weight, args.rounds)
    compare("input's gradient", gradient, weight.T, args.rounds)
    compare("weight's gradient", gradient.T, x.T, args.rounds)


if __name__ == "__main__":
    main()
