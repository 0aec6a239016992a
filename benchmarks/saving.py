"""The share of a default ViT-B fine-tuning run on 2,000 images that is spent waiting for saves.

    python -m benchmarks.saving [--folder DISK]

The loop, the weights, the optimizer's state and the files are real. The loader and the device are
not: an update or an evaluation sleeps for as long as an H100 is estimated to work. Every evaluation
is a new best, which is the most writing that a run can do. The share is of the device's time plus
the waiting.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, ContextManager
from unittest import mock

import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.contest import machine
from ipumae.core.backends.native.backend import NativeBackend
from ipumae.core.backends.native.passes import Passes
from ipumae.core.backends.native.trainer import NativeTrainer
from ipumae.core.backends.protocol import Evaluator, Outcome, Tensors
from ipumae.core.models.program import Batch
from ipumae.core.training import preflight
from ipumae.util.data.batches.collate import blank_batch
from ipumae.util.io.run_folder import checkpoints_in, read_document
from ipumae.util.io.tensorfile import read_tensors

IMAGES, CLASSES = 2000, 4


class Device(Evaluator):
    """Stands in for the updates and the evaluations."""

    rows = 64

    def __init__(self, images_per_s: float) -> None:
        self.images_per_s, self.busy, self.evaluations = images_per_s, 0.0, 0
        self.real_step = NativeTrainer.step
        self.outcomes: list[Outcome] = []

    def work(self, images: float) -> None:
        self.busy += images / self.images_per_s
        time.sleep(images / self.images_per_s)

    def step(self, trainer: NativeTrainer, batch: Batch, rate: float, step: int) -> list[Outcome]:
        if not self.outcomes:  # One real update, with no gradient, makes the optimizer's state.
            with mock.patch.object(Passes, "__call__", lambda *_: torch.ones(2)):
                self.outcomes = self.real_step(trainer, batch, rate, step)
        self.work(len(batch["sample"]))
        return list(self.outcomes)

    def compile(self, batch: Batch) -> None:
        pass

    def using(self, weights: Tensors) -> ContextManager[None]:
        self.evaluations += 1
        return contextlib.nullcontext()

    def __call__(self, batch: Batch) -> torch.Tensor:
        """The same answer for every image, with a loss that falls each time."""
        self.work(int((batch["sample"] >= 0).sum()) / 3)
        return torch.eye(CLASSES)[[0] * self.rows] * (1 + 10 / self.evaluations)


def make_images(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for index in range(IMAGES):
        path = folder / f"class{index % CLASSES}" / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(path)


def blank_loader(_: Any, collater: Any, sampler: Any) -> ContextManager[Any]:
    batch = blank_batch(collater.layout, len(sampler.rows))
    batch["unread"][:] = -1
    return contextlib.nullcontext(itertools.repeat(batch))


def blank_evaluation_loader(_: Any, collater: Any, batches: Any, rows: int) -> ContextManager[Any]:
    batch = blank_batch(collater.layout, rows)
    batch["unread"][:] = -1
    return contextlib.nullcontext({**batch, "sample": torch.tensor(keys)} for keys in batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images_per_s", type=float, default=2000, help="in training")
    parser.add_argument("--folder", help="on the disk to measure; else the temporary one")
    args = parser.parse_args()
    print(machine())
    device = Device(args.images_per_s)
    with tempfile.TemporaryDirectory(dir=args.folder) as name, contextlib.ExitStack() as stack:
        data, run = Path(name, "data"), Path(name, "run")
        make_images(data)
        stack.enter_context(mock.patch.object(NativeTrainer, "step", lambda *x: device.step(*x)))
        stack.enter_context(mock.patch.object(NativeBackend, "evaluator", lambda *_: device))
        stack.enter_context(mock.patch.object(NativeBackend, "loader", blank_loader))
        stack.enter_context(
            mock.patch.object(NativeBackend, "evaluation_loader", blank_evaluation_loader)
        )
        stack.enter_context(
            mock.patch("ipumae.core.training.job.is_slow_to_start", lambda *_: False)
        )
        argv = "--model vit_base_patch16 --input_size 224 --patch_size 16 --device cpu".split()  # noqa: SIM905
        if preflight.main("finetune", [*argv, "--data_path", str(data), "--output", str(run)]):
            raise KeyboardInterrupt
        summary, checkpoints = read_document(run / "summary.json"), checkpoints_in(run)
        tensors, began = read_tensors(checkpoints[-1])[0], time.perf_counter()
        torch.save(tensors, Path(name, "plain.pt"))
        plain = device.evaluations * (time.perf_counter() - began)
        print(
            f"{summary['steps']:,} updates in {device.evaluations} epochs; {device.busy:.1f} s of "
            f"device time; checkpoints of {checkpoints[-1].stat().st_size / 1e9:.2f} GB kept at "
            f"steps {[int(path.stem[5:]) for path in checkpoints]}"
        )
    contenders = {"ipumae": summary["seconds"]["saving"], "torch.save each epoch, unsynced": plain}
    for who, waited in contenders.items():
        print(f"{who}: {waited:.1f} s of waiting, {waited / (waited + device.busy):.1%}")


if __name__ == "__main__":
    main()
