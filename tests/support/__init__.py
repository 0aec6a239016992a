"""What many test files share: small image folders, and running a command in this process."""

import json
import shlex
from pathlib import Path

import numpy as np
from PIL import Image

from ipumae.__main__ import main
from ipumae.util.io.tensorfile import read_tensors

ROOT = Path(__file__).resolve().parents[2]
#: On the CPU, in float32, with a record of every update.
PLAIN = ("--device", "cpu", "--precision", "fp32", "--print_freq", "1")


def write_images(folder, counts, size=(32, 32), seed=0):
    """A class folder for each name. Each class has its own tint, so it can be learnt."""
    rng = np.random.default_rng(seed)
    for number, (name, count) in enumerate(counts.items()):
        (folder / name).mkdir(parents=True)
        tint = np.random.default_rng(number).integers(0, 128, 3)
        for index in range(count):
            pixels = rng.integers(0, 128, (*size, 3)) + tint
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index:03d}.png")
    return folder


def ipumae(*argv):
    """The exit code of a command."""
    return main([str(word) for word in argv])


def tiny(task, data, output, *flags):
    """The arguments of a tiny run; later flags win."""
    argv = [task, "--config", f"tiny_{task}", "--data_path", data, "--output", output, *PLAIN]
    return [str(word) for word in (*argv, *flags)]


def train(task, data, output, *flags):
    assert ipumae(*tiny(task, data, output, *flags)) == 0
    return output


def events(run, kind="train"):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["event"] == kind]


def losses(run):
    return [record["loss"] for record in events(run)]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def tensors(path):
    """Those of a file, or of a run's latest weights."""
    return read_tensors(path / "model.safetensors" if path.is_dir() else path)[0]


def pasted(text, command):
    """The words of the last such command in some printed text, as `ipumae` takes them."""
    line = [x for x in text.splitlines() if f" {command} --" in x][-1]
    return shlex.split(line[line.index(f" {command} --") :])
