"""Kill a run again and again, and check that it ends exactly as an undisturbed one does.

    python -m benchmarks.soak [--kills 50] [--seed 0] [--task finetune]

The seed fixes each try's signal, worker count and intended moment. Where a signal really lands is
up to the operating system.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, Callable

from ipumae.__main__ import main as ipumae

STEPS_PER_EPOCH = 10  # As generated data has.
SPARE_EPOCHS = 3  # So that the run outlasts its last kill.
FLAGS = "--generated_data --device cpu --precision fp32 --print_freq 1 --batch_size 4 "
FLAGS += "--depth 2 --drop_path 0.2 --ema_decay 0.9 --save_steps 4 --eval_freq 2"
TASK_FLAGS = {"pretrain": "", "finetune": "--nb_classes 10 --mixup 0.8 --cutmix 1.0"}
#: In start-up, anywhere in the loop, or while a checkpoint is half written.
MOMENTS = ("starting", "training", "training", "saving", "saving")


def _run(argv: list[str], transcript: Path) -> None:
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    for stream in (1, 2):
        os.dup2(os.open(transcript, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    sys.exit(ipumae(argv))


def start(argv: list[str], folder: Path) -> Any:
    """A new process, forked from a server so that it need not import torch again."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "ipumae.core.workflows.training_job", "ipumae.util.report"]
    )
    arguments = ([*argv, "--output", str(folder)], folder.with_suffix(".txt"))
    process = context.Process(target=_run, args=arguments)
    process.start()
    _until(lambda: os.getpgid(process.pid or 0) == process.pid, process)
    return process


def _until(condition: Callable[[], bool], process: Any) -> None:
    while process.is_alive() and not condition():
        time.sleep(0.002)


def expect(process: Any, codes: tuple[int, ...], folder: Path) -> None:
    process.join()
    if process.exitcode not in codes:
        said = folder.with_suffix(".txt").read_text()[-2000:]
        sys.exit(f"{said}\nFAILED: exit code {process.exitcode}, and not one of {codes}.")


def disturb(argv: list[str], folder: Path, step: int, rng: random.Random) -> str:
    """Start the run, and signal its process group near `step`. Returns what happened."""
    number, moment = rng.choice([signal.SIGKILL, signal.SIGTERM]), rng.choice(MOMENTS)
    delay, metrics = rng.random(), folder / "metrics.jsonl"
    process = start([*argv, "--num_workers", str(rng.randrange(3))], folder)

    def saving() -> bool:
        return any(folder.glob(f"checkpoints/.*.{process.pid}.partial"))

    if moment != "starting":
        mark = f'"train", "step": {step},'
        _until(lambda: metrics.exists() and mark in metrics.read_text(), process)
    if moment == "saving":
        _until(saving, process)
    else:
        time.sleep(delay * (0.3 if moment == "starting" else 0.1))
    if not process.is_alive():
        expect(process, (), folder)
    landed = "during a save" if saving() else "at another moment"
    os.killpg(process.pid, number)
    expect(process, (-number, 128 + number), folder)
    return f"{number.name} {landed}"


def records(folder: Path) -> list[tuple[str, int, float]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["event"], line["step"], line["loss"]) for line in lines]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--task", choices=sorted(TASK_FLAGS), default="finetune")
    args = parser.parse_args(argv)
    epochs = args.kills + SPARE_EPOCHS
    command = [args.task, "--config", f"tiny_{args.task}", "--epochs", str(epochs)]
    command += [*FLAGS.split(), *TASK_FLAGS[args.task].split()]

    with tempfile.TemporaryDirectory() as place:
        calm, rough = Path(place, "calm"), Path(place, "rough")
        expect(start(command, calm), (0,), calm)
        rng = random.Random(args.seed)
        steps = [n * STEPS_PER_EPOCH + rng.randint(1, STEPS_PER_EPOCH) for n in range(args.kills)]
        tally = Counter(disturb(command, rough, step, rng) for step in steps)
        expect(start(command, rough), (0,), rough)

        names = sorted(path.name for path in calm.glob("*.safetensors"))
        trained = [step for event, step, _ in records(rough) if event == "train"]
        total = epochs * STEPS_PER_EPOCH
        checks = {
            f"bit-identical {', '.join(names)}": all(
                (calm / name).read_bytes() == (rough / name).read_bytes() for name in names
            ),
            f"each of the {total} steps once": trained == list(range(1, total + 1)),
            "the same records and losses": records(rough) == records(calm),
            "nothing half written left": not [*rough.rglob(".*"), *rough.rglob("*.damaged")],
        }
    print(f"{args.kills} kills: " + ", ".join(f"{n} {what}" for what, n in sorted(tally.items())))
    for check, passed in checks.items():
        print(f"{'ok' if passed else 'FAILED'}: {check}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
