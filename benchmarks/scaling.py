"""How start-up, a step and memory grow with the number of files and the length of a run.

The model is the tiny recipe's, so that the host's own costs are not hidden behind it.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.contest import machine
from ipumae.core.training import preflight
from ipumae.util.io.run_folder import read_document

FILES_IN_A_FOLDER = 1000


def make_files(folder: Path, count: int) -> Path:
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    for first in range(0, count, FILES_IN_A_FOLDER):
        original = folder / str(first) / "0.png"
        original.parent.mkdir(parents=True)
        Image.fromarray(pixels).save(original)
        content = original.read_bytes()
        for index in range(1, min(FILES_IN_A_FOLDER, count - first)):
            original.with_name(f"{index}.png").write_bytes(content)
    return folder


def pretrain(data: Path, output: Path, flags: str) -> float:
    """The seconds of a whole call."""
    argv = f"--config tiny_pretrain --device cpu --num_workers 1 {flags}".split()
    start = time.perf_counter()
    if preflight.main("pretrain", [*argv, "--data_path", str(data), "--output", str(output)]):
        raise KeyboardInterrupt
    return time.perf_counter() - start


def records(run: Path, event: str, name: str) -> list[float]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if line["event"] == event]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=20_000, help="this many, then ten times more")
    parser.add_argument("--epochs", type=int, default=40, help="of the long run, on 800 files")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # The long run goes first, while the peak is still its own. It also pays for the imports.
        run = scratch / "long"
        pretrain(make_files(scratch / "few", 800), run, f"--epochs {args.epochs}")
        peaks, steps = records(run, "epoch", "peak_memory_mb"), records(run, "epoch", "step")
        marks = sorted({len(peaks) // 10, len(peaks) // 2, len(peaks) - 1})
        print("Peak memory:", ", ".join(f"{peaks[n]:.0f} MB at step {steps[n]}" for n in marks))

        for count in (args.files, 10 * args.files):
            run = scratch / f"run-{count}"
            total = pretrain(make_files(scratch / str(count), count), run, "--max_steps 200")
            start_up = total - sum(read_document(run / "summary.json")["seconds"].values())
            rate = statistics.median(records(run, "train", "images_per_s"))
            print(f"{count:,} files: start-up {start_up:.2f} s, {rate:.0f} images/s")


if __name__ == "__main__":
    main()
