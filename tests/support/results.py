"""Running `predict`, `embed` and `reconstruct`, and reading what they write."""

import csv

import numpy as np

from ipumae.core.weights import save_weights
from support import ipumae
from support.weights import small


def weights_file(folder, kind="classifier", **fields):
    path = folder / f"{kind}.safetensors"
    save_weights(path, small(kind, **{"crop_pct": 1.0, **fields}))
    return path


def command(name, weights, data, output, *flags):
    """The exit code, on the CPU unless the flags say otherwise."""
    files = ("--weights", weights, "--data_path", data, "--output", output)
    return ipumae(name, *files, "--device", "cpu", *flags)


def predict(weights, data, output, *flags):
    assert command("predict", weights, data, output, *flags) == 0
    with open(output, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, strict=True))


def embed(weights, data, output, *flags):
    assert command("embed", weights, data, output, *flags) == 0
    with np.load(output, allow_pickle=False) as arrays:
        return arrays["paths"].tolist(), arrays["features"]
