"""Test accuracy against labels and CPU time: our routes beside the simple things.

A cell is one method on one draw of the labels. It sees those labels and no others, runs in
processes of one thread, and is scored with its last weights. Finished cells are kept in --output,
so the same command goes on where it stopped. `fit` is the exception: it has a time limit, so it
runs alone on every core, and is timed by the clock.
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
import time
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
from ipumae.util.config.batch import usable_cores  # noqa: E402
from ipumae.util.data.codecs.decoding import decode  # noqa: E402
from ipumae.util.data.dataset import DataSet  # noqa: E402
from ipumae.util.data.opening import open_data  # noqa: E402
from ipumae.util.data.pack.writer import write_pack  # noqa: E402
from ipumae.util.data.samples import Samples  # noqa: E402
from ipumae.util.data.splitting import take_labels  # noqa: E402
from ipumae.util.io.files import atomic, write_json  # noqa: E402
from ipumae.util.io.run_folder import read_document  # noqa: E402

SCORES = {"acc1": "Accuracy", "balanced_acc": "Balanced", "auroc": "AUROC", "rmse": "RMSE"}
_LARGEST_SIDE = 300
_LOCKS: dict[Path, threading.Lock] = defaultdict(threading.Lock)


@dataclass(frozen=True)
class Cell:
    data: str
    labels: int
    method: str
    draw: int


def cpu_seconds(argv: Sequence[object], log: Path, threads: int = 1) -> float:
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": str(threads),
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
        if name == "fit":
            return self.fitted(cell, draw, more)
        if name in PEERS:
            path = draw / f"{name}-{self.args.side}.json"
            if not path.exists():
                script = ROOT / "benchmarks" / "accuracy_peers.py"
                scratch = path.with_suffix(".tmp")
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

    def fitted(self, cell: Cell, draw: Path, flags: str) -> dict[str, Any]:
        """`fit` is given the labels, the pool and no test image. It also says what it claimed."""
        folder, command = self.named(draw, "fit", flags), ROOT / "ipumae.py"
        if not (folder / "cell.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            is_number, run = cell.data in accuracy_data.REGRESSIONS, folder / "run"
            data = open_data(str(draw / "labelled"), labelled=True, regression=is_number)
            train = dataclasses.replace(data, test=None)
            write_pack(folder / "train", train, decoded=data.train.decoded)
            words = [f"--data_path={folder / 'train'}", f"--unlabelled={draw.parent / 'pool'}"]
            words += [*shlex.split(flags), *["--regression"] * is_number, f"--output={run}"]
            began = time.monotonic()
            cpu_seconds([command, "fit", *words], folder / "log.txt", usable_cores())
            seconds = time.monotonic() - began
            words = ["--eval", f"--resume={run}", f"--data_path={draw / 'labelled'}"]
            cpu_seconds([command, "finetune", *words], folder / "log.txt", usable_cores())
            summary = read_document(run / "summary.json")
            claim = {"metric": summary["metric"], **summary["leaderboard"][0]}
            scores = read_document(run / "eval" / "summary.json")["eval"]
            write_json(folder / "cell.json", {**scores, "seconds": seconds, "claim": claim})
        return read_document(folder / "cell.json")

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
    figures = []
    for score in SCORES:
        digits, values = 3 if score == "rmse" else 1, [result.get(score) for result in results]
        mean, half = (None, None) if None in values else mean_interval(map(float, values))  # type: ignore[arg-type]
        figures.append(" ± ".join(f"{x:.{digits}f}" for x in (mean, half) if x is not None))
    seconds = np.mean([result["seconds"] for result in results])
    return (
        f"| {cell.data} | {cell.labels} | `{cell.method}` | {' | '.join(figures)} | {seconds:.0f} |"
    )


def claim_line(cell: Cell, result: dict[str, Any]) -> str:
    claim = result["claim"]
    (low, high), metric = claim["interval"], claim["metric"]
    return (
        f"{cell.data}, draw {cell.draw}: {claim['name']} in {result['seconds']:.0f} s. Claimed "
        f"{metric} {claim['score']:.3g} ({low:.3g} to {high:.3g}) from {claim['basis']}; test "
        f"{result[metric]:.3g}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data_path", help="fashion, uneven, elpv, severity, or a labelled set; else the suite"
    )
    parser.add_argument("--labels", type=int, nargs="+", default=[200], help="with --data_path")
    parser.add_argument(
        "--methods",
        nargs="+",
        help=f"of {', '.join((*PEERS, *ROUTES))}, fit; a route may be followed by flags, in quotes",
    )
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--side", type=int, default=112, help="input size of published weights")
    parser.add_argument("--tuning", action="store_true", help="score on held-out training images")
    parser.add_argument("--jobs", type=int, default=2, help="cells at a time")
    parser.add_argument("--output", default="runs/accuracy")
    args = parser.parse_args()
    for method in args.methods or ():
        if method.split()[0] not in (*PEERS, *ROUTES, "fit"):
            parser.error(f"unknown method {method}")

    suite = SUITE
    if args.data_path:
        suite = {(args.data_path, count): ("probe", "lora") for count in args.labels}
    rows = [
        [Cell(data, labels, method, draw) for draw in args.draws]
        for (data, labels), routes in suite.items()
        for method in args.methods or (*PEERS, *routes)
    ]
    bench, cells = Bench(args), [cell for cells in rows for cell in cells]
    fits = [cell for cell in cells if cell.method.split()[0] == "fit"]
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(bench.result, [cell for cell in cells if cell not in fits]))
    for cell in fits:
        print(claim_line(cell, bench.result(cell)), flush=True)
    print(f"| Data | Labels | Method | {' | '.join(SCORES.values())} | Seconds |\n|" + "---|" * 8)
    for cells in rows:
        print(row(cells[0], [bench.result(cell) for cell in cells]))


if __name__ == "__main__":
    main()
