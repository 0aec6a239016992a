"""Strike jobs with faults, and check that they end exactly as undisturbed ones do.

    python -m benchmarks.soak [--faults 100] [--seed 0] [--tasks pretrain fit] [--ranks 1 2]

The seed fixes each fault's kind, victim and intended moment. Where a fault really lands is up to
the operating system. Linux only.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import resource
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, Callable

import numpy as np
from PIL import Image

from ipumae.__main__ import main as ipumae
from ipumae.util.process.ranks import leave

PATIENCE_S = 300  # A job that runs for longer has hung.
STOPPING_S = 30  # From a stop signal to the exit.
LAUNCHER_S = 5  # Once one rank has failed, a launcher kills the others.
_TRAINING = (
    "--device cpu --precision fp32 --print_freq 1 --batch_size 4 --global_batch_size 8 --depth 2 "
    "--drop_path 0.2 --ema_decay 0.9 --save_steps 5 --epochs 4 --num_workers 2"
)
COMMANDS = {
    "pretrain": f"pretrain --config tiny_pretrain --data_path DATA/labelled {_TRAINING}",
    "finetune": "finetune --config tiny_finetune --data_path DATA/labelled --unlabelled DATA/pool "
    f"--val_split 0.5 --mixup 0.8 --cutmix 1.0 {_TRAINING}",
    "fit": "fit --data_path DATA/labelled --unlabelled DATA/pool --weights none --time_limit 2h "
    "--epochs 2 --device cpu --num_workers 1",
    "predict": "predict --weights WEIGHTS --data_path DATA/many --device cpu --batch_size 4 "
    "--num_workers 2",
}
_FOLDERS = {"labelled": 104, "pool": 64, "many": 2400}


class Broken(Exception):
    """A promise was not kept."""


def make_data(place: Path) -> None:
    rng = np.random.default_rng(0)
    for name, count in _FOLDERS.items():
        for index in range(count):
            pixels = rng.integers(0, 192, (16, 16, 3)) + 16 * (index % 4)
            path = place / name / f"class{index % 4}" / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(path)


def _rank(argv: list[str], variables: dict[str, str], transcript: Path) -> None:
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(os.open(transcript, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    code = ipumae(argv)
    leave()  # A forked process runs no exit hooks.
    sys.exit(code)


class Job:
    """Ranks that each lead a session. They fork from a server that has imported torch."""

    def __init__(self, argv: list[str], size: int, folder: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["torch._dynamo", "timm", "ipumae.core.training.job", "ipumae.util.report"]
        )
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        shared.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        self.folder, self.transcript = folder, folder.with_suffix(".txt")
        self.ranks: list[Any] = []
        for rank in map(str, range(size)):
            variables = {**shared, "RANK": rank, "LOCAL_RANK": rank}
            self.ranks.append(
                context.Process(target=_rank, args=(argv, variables, self.transcript))
            )
            self.ranks[-1].start()
        self.began = time.monotonic()
        #: The exit codes that the faults so far may lead to.
        self.excused = {0}
        self.until(lambda: all(x.pid in self.processes() for x in self.ranks), PATIENCE_S)

    def is_running(self) -> bool:
        return all(rank.is_alive() for rank in self.ranks)

    def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Returns whether the job is still running by then."""
        deadline = time.monotonic() + seconds
        while self.is_running() and not condition() and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.is_running()

    def processes(self) -> list[int]:
        found, sessions = [], {rank.pid for rank in self.ranks}
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if os.getsid(pid) in sessions:
                    state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
                    found += [pid] * (state != "Z")
        return found

    def workers(self) -> list[int]:
        return sorted(set(self.processes()) - {rank.pid for rank in self.ranks})

    def is_writing(self) -> bool:
        with contextlib.suppress(OSError):
            return any(self.folder.rglob(".*.partial"))
        return False

    def end(self, seconds: float = PATIENCE_S) -> bool:
        """Wait, as a launcher would. Returns whether the job has finished its work."""
        try:
            if self.until(lambda: False, seconds):
                raise Broken(f"the job has hung for {seconds} seconds")
            has_failed = any(rank.exitcode for rank in self.ranks)
            for rank in self.ranks:
                rank.join(LAUNCHER_S if has_failed else STOPPING_S)
            codes = {rank.exitcode for rank in self.ranks}
            for rank in self.ranks:
                rank.kill()
            deadline = time.monotonic() + LAUNCHER_S
            while left := self.processes():
                if time.monotonic() > deadline:
                    raise Broken(f"processes {left} are left")
                time.sleep(0.02)
        finally:
            for pid in self.processes():
                _send(pid, signal.SIGKILL)
        # A rank whose peer has gone exits 1, or is still waiting to meet it.
        bereaved = {1, None} if codes & self.excused - {0} else set()
        if not codes <= self.excused | bereaved:
            raise Broken(f"exit codes {codes}, where the faults allow {self.excused}")
        if "Traceback" in self.transcript.read_text(errors="replace"):
            raise Broken("a traceback was printed")
        return codes == {0}


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def strike(job: Job, kind: str, data: Path, rng: random.Random) -> bool:
    """Returns whether the fault found a victim."""
    rank, share = rng.choice(job.ranks), rng.random()
    if kind in ("killed worker", "stalled worker"):
        job.until(job.workers, 10 * share)
        workers = job.workers()
        if workers:
            number = signal.SIGKILL if kind == "killed worker" else signal.SIGSTOP
            _send(workers[int(share * len(workers))], number)
        return bool(workers)
    if kind == "outage":
        job.excused.add(2)  # A job that is only starting says that its data does not exist.
        away = data.rename(data.with_name("away"))
        job.until(lambda: False, 0.2 + share)
        away.rename(data)
    elif kind == "full disk":
        job.excused.add(2)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for room in (int(100_000**share), limits[0]):
            for each in job.ranks:
                with contextlib.suppress(ProcessLookupError):
                    resource.prlimit(each.pid, resource.RLIMIT_FSIZE, (room, limits[1]))
            job.until(lambda: False, 0.5 * (room != limits[0]))
    else:
        number = getattr(signal, kind)
        job.excused |= {-number} if kind == "SIGKILL" else {-number, 143}
        if kind == "SIGKILL":
            _send(rank.pid, number)  # Its workers have to notice.
        else:
            for pid in job.processes():
                _send(pid, number)
    return True


KINDS = ("SIGKILL", "SIGTERM", "SIGHUP", "killed worker", "stalled worker", "outage", "full disk")


def results(task: str, folder: Path) -> dict[str, Any]:
    """All that must not depend on the faults."""
    patterns = {"predict": "*.csv", "fit": "model.safetensors"}
    found: dict[str, Any] = {
        x.name: x.read_bytes() for x in folder.glob(patterns.get(task, "*.safetensors"))
    }
    if not found:
        raise Broken("there is no result")
    if task not in patterns:
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        found["records"] = [(line["event"], line["step"], line.get("loss")) for line in lines]
    found["hidden files"] = sorted(
        x.name for x in [*folder.rglob(".*"), *folder.rglob("*.damaged")]
    )
    return found


class Soak:
    def __init__(self, place: Path, seed: int) -> None:
        self.place, self.data, self.rng = place, place / "data", random.Random(seed)
        self.numbers, self.folder = itertools.count(), place
        self.deck: list[str] = []
        make_data(self.data)

    def start(self, task: str, size: int, *flags: str) -> Job:
        places = {"DATA": str(self.data), "WEIGHTS": str(self.place / "classifier")}
        words = [word.partition("/") for word in COMMANDS[task].split()]
        argv = [places.get(first, first) + slash + rest for first, slash, rest in words]
        output = self.folder / "predictions.csv" if task == "predict" else self.folder
        return Job([*argv, "--output", str(output), *flags], size, self.folder)

    def new_folder(self, name: str = "") -> None:
        self.folder = self.place / (name or f"job{next(self.numbers)}")
        self.folder.mkdir()

    def run(self, task: str, size: int, faults: int) -> Counter[str]:
        """Jobs that finish before the faults are used up are followed by new ones."""
        if task == "predict" and not (self.place / "classifier").exists():
            self.new_folder("classifier")
            self.start("finetune", 1, "--max_steps", "2").end()
        self.new_folder()
        job = self.start(task, size)
        job.end()
        seconds, calm = time.monotonic() - job.began, results(task, self.folder)
        struck: Counter[str] = Counter()
        while sum(struck.values()) < faults:
            self.new_folder()
            has_finished = False
            while not has_finished:
                has_finished = self._one_try(self.start(task, size), seconds, struck, faults)
            rough = results(task, self.folder)
            if unlike := [name for name in {**calm, **rough} if calm.get(name) != rough.get(name)]:
                raise Broken(f"unlike the calm job's: {unlike}; hidden: {rough['hidden files']}")
        return struck

    def _one_try(self, job: Job, seconds: float, struck: Counter[str], faults: int) -> bool:
        while sum(struck.values()) < faults:
            self.deck = self.deck or self.rng.sample(KINDS, len(KINDS))
            kind, delay = self.deck.pop(), 0.5 * seconds * self.rng.random()
            job.until(lambda: False, delay)
            if not job.until(job.is_writing, 0.2 * seconds * (self.rng.random() < 0.3)):
                self.deck.append(kind)
                break
            if strike(job, kind, self.data, self.rng):
                struck[kind] += 1
            if kind.startswith("SIG"):
                return job.end(STOPPING_S)
        return job.end()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100, help="shared among tasks and ranks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks", nargs="+", choices=list(COMMANDS), default=list(COMMANDS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    args = parser.parse_args(argv)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    cases = list(itertools.product(args.tasks, args.ranks))
    failures = 0
    with tempfile.TemporaryDirectory() as place:
        soak = Soak(Path(place), args.seed)
        for number, (task, size) in enumerate(cases):
            try:
                struck = soak.run(task, size, len(range(number, args.faults, len(cases))))
                counts = ", ".join(f"{count} {kind}" for kind, count in sorted(struck.items()))
                print(f"ok: {task} on {size} rank{'s' * (size > 1)}: {counts}", flush=True)
            except Broken as broken:
                said = soak.folder.with_suffix(".txt").read_text(errors="replace").splitlines()
                print(*[x for x in said if not x.startswith("step ")][-60:], sep="\n")
                print(f"FAILED: {task} on {size}: {broken}", flush=True)
                failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
