"""Test accuracy against labels and CPU time: our routes beside the simple things.

A cell is one method on one draw of the labels. It sees those labels and no others, runs in
processes of one thread, and is scored with its last weights. Finished cells are kept in --output,
so the same command goes on where it stopped.
"""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import accuracy_data  # noqa: E402
from benchmarks.accuracy_peers import PEERS  # noqa: E402
from benchmarks.accuracy_routes import PRETRAININGS, ROUTES, SUITE  # noqa: E402
from ipumae.core.evaluation.scores import mean_interval  # noqa: E402
from ipumae.util.data.images import decode  # noqa: E402
from ipumae.util.data.sources import DataSet, Samples, take_labels, write_pack  # noqa: E402
from ipumae.util.io.files import atomic, write_json  # noqa: E402

SCORES = ("acc1", "balanced_acc", "auroc")
_LARGEST_SIDE = 300
_LOCKS: dict[Path, threading.Lock] = defaultdict(threading.Lock)


@dataclass(frozen=True)
class Cell:
    data: str
    labels: int
    method: str
    draw: int


def cpu_seconds(argv: Sequence[object], log: Path) -> float:
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "XDG_CACHE_HOME": str(log.parent / "cache"),
    }
    environment.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    with log.open("a") as file:
        words = [sys.executable, *map(str, argv)]
        process = subprocess.Popen(words, env=environment, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{shlex.join(words)} failed: see {log}")
    return usage.ru_utime + usage.ru_stime


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args

    def folder(self, data: str) -> Path:
        name = data if data.isalpha() else f"own-{hashlib.sha256(data.encode()).hexdigest()[:8]}"
        return Path(self.args.output, name + "-tuning" * self.args.tuning)

    def prepared(self, cell: Cell) -> Path:
        """The pool, and the draw: as a pack for us, and as arrays for the peers."""
        folder = self.folder(cell.data)
        draw = folder / f"labels-{cell.labels}-draw-{cell.draw}"
        with _LOCKS[folder]:
            if not (draw / "images.npz").exists():
                data = accuracy_data.load(cell.data, self.args.tuning)
                unlabelled = data.train.subset(np.arange(len(data.train)))
                unlabelled.labels = None
                chosen = data.train.subset(take_labels(data.train, cell.labels, cell.draw))
                packs = {folder / "pool": DataSet(unlabelled, None, None, ())}
                packs[draw / "labelled"] = dataclasses.replace(data, train=chosen)
                for path, content in packs.items():
                    if not path.exists():
                        write_pack(path, content, decoded=data.train.decoded)
                arrays: Any = {}
                for split, samples in packs[draw / "labelled"].splits.items():
                    arrays.update(
                        {f"{split}_images": _array(samples), f"{split}_labels": samples.labels}
                    )
                with atomic(draw / "images.npz") as scratch, scratch.open("wb") as file:
                    np.savez(file, **arrays)
        return draw

    def command(self, task: str, flags: str, folder: Path, **places: object) -> dict[str, Any]:
        """A run's summary, with its CPU time. One that was cut short starts again, to be timed."""
        with _LOCKS[folder]:
            if not (folder / "cell.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                words = [word.format(side=self.args.side, **places) for word in shlex.split(flags)]
                words += ["--device=cpu", "--saveckp_freq=0", f"--output={folder / 'run'}"]
                seconds = cpu_seconds([ROOT / "ipumae.py", task, *words], folder / "log.txt")
                summary = json.loads((folder / "run" / "summary.json").read_text())
                write_json(folder / "cell.json", {**summary.get("test", {}), "seconds": seconds})
        return json.loads((folder / "cell.json").read_text())

    def result(self, cell: Cell) -> dict[str, Any]:
        draw = self.prepared(cell)
        name, _, more = cell.method.partition(" ")
        if name in PEERS:
            path = draw / f"{name}-{self.args.side}.json"
            if not path.exists():
                script, scratch = (
                    ROOT / "benchmarks" / "accuracy_peers.py",
                    path.with_suffix(".tmp"),
                )
                argv = [script, name, draw / "images.npz", self.args.side, scratch]
                seconds = cpu_seconds(argv, draw / "peers.txt")
                write_json(path, {**json.loads(scratch.read_text()), "seconds": seconds})
            return json.loads(path.read_text())

        (start, flags), pool, spent = ROUTES[name], draw.parent / "pool", 0.0
        flags = f"{flags} {more} --data_path {{labelled}} --val_split 0 --seed {cell.draw}"
        places = {"pool": pool, "labelled": draw / "labelled"}
        if start:  # One pre-training serves every draw, and each is charged for all of it.
            folder = self.named(draw.parent, start, PRETRAININGS[start])
            spent = self.command("pretrain", PRETRAININGS[start], folder, **places)["seconds"]
            flags, places["start"] = f"--finetune {{start}} {flags}", folder / "run"
        folder = self.named(draw, name, flags + PRETRAININGS.get(start, ""))
        found = self.command("finetune", flags, folder, **places)
        return {**found, "seconds": found["seconds"] + spent}

    def named(self, parent: Path, name: str, flags: str) -> Path:
        """Other flags make another cell."""
        return (
            parent
            / f"{name}-{hashlib.sha256(f'{flags} {self.args.side}'.encode()).hexdigest()[:8]}"
        )


def _array(samples: Samples) -> np.ndarray:
    """uint8 images of the first one's size, with one band or three."""
    payloads = (samples.read(index) for index in range(len(samples)))
    pictures = []
    for pixels in (x if isinstance(x, np.ndarray) else decode(x) for x in payloads):
        if pixels.dtype != np.uint8:
            pixels = (255 * (pixels - pixels.min()).astype(float) / (np.ptp(pixels) or 1)).astype(
                np.uint8
            )
        pictures.append(
            Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
        )
        size = (min(_LARGEST_SIDE, *pictures[0].size),) * 2
        pictures[-1] = pictures[-1].convert(pictures[0].mode).resize(size)
    return np.stack([np.atleast_3d(np.asarray(picture)) for picture in pictures])


def row(cell: Cell, results: Sequence[dict[str, Any]]) -> str:
    spreads = [mean_interval(result[score] for result in results) for score in SCORES]
    figures = [f"{mean:.1f}" + ("" if half is None else f" ± {half:.1f}") for mean, half in spreads]
    seconds = np.mean([result["seconds"] for result in results])
    return (
        f"| {cell.data} | {cell.labels} | `{cell.method}` | {' | '.join(figures)} | {seconds:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data_path", help="fashion, uneven, elpv, or a labelled set; else the suite"
    )
    parser.add_argument("--labels", type=int, nargs="+", default=[200], help="with --data_path")
    parser.add_argument(
        "--methods",
        nargs="+",
        help=f"of {', '.join((*PEERS, *ROUTES))}; a route may be followed by flags, in quotes",
    )
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--side", type=int, default=112, help="input size of published weights")
    parser.add_argument("--tuning", action="store_true", help="score on held-out training images")
    parser.add_argument("--jobs", type=int, default=2, help="cells at a time")
    parser.add_argument("--output", default="runs/accuracy")
    args = parser.parse_args()
    for method in args.methods or ():
        if method.split()[0] not in (*PEERS, *ROUTES):
            parser.error(f"unknown method {method}")

    suite = SUITE
    if args.data_path:
        suite = {(args.data_path, count): ("probe", "lora") for count in args.labels}
    rows = [
        [Cell(data, labels, method, draw) for draw in args.draws]
        for (data, labels), routes in suite.items()
        for method in args.methods or (*PEERS, *routes)
    ]
    print(
        "| Data | Labels | Method | Accuracy | Balanced | AUROC | CPU seconds |"
        + "\n|"
        + "---|" * 7
    )
    with ThreadPoolExecutor(args.jobs) as pool:
        results = pool.map(Bench(args).result, [cell for cells in rows for cell in cells])
        for cells in rows:
            print(row(cells[0], [next(results) for _ in cells]), flush=True)


if __name__ == "__main__":
    main()
