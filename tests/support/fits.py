"""Small fits, and made-up images for them."""

import csv

import numpy as np
import pytest
from PIL import Image

from ipumae.core.training import timing
from ipumae.core.weights import export_weights
from support import ipumae, summary
from support.weights import small

#: Ample time and one epoch, so that no choice depends on the clock; and no time to train.
BRIEF = ("--time_limit", "9h", "--epochs", "1", "--device", "cpu", "--precision", "fp32")
HEADS_ONLY = ("--time_limit", "0.01s")


@pytest.fixture(scope="module", autouse=True)
def short_trials():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "_MOST_TRIAL_UPDATES", 2)
        yield


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    """A tiny published start."""
    folder = tmp_path_factory.mktemp("start") / "dinov2"
    weights = small(layer_scale=True, global_pool=False, classes=(), depth=4)
    export_weights(weights, "transformers", folder)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"ipumae"', '"unread"'))
    return folder


def fitting(data, output, *flags):
    none = () if "--weights" in flags else ("--weights", "none")
    return [str(x) for x in ("fit", "--data_path", data, "--output", output, *BRIEF, *none, *flags)]


def fit(data, output, *flags):
    assert ipumae(*fitting(data, output, *flags)) == 0
    return summary(output)


def board(found):
    return {entry["name"]: entry for entry in found["leaderboard"]}


def write_rows(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).save(path)
    return path


def scene(rng, side=32):
    """Smooth and unlike any other."""
    coarse = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
    return np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC), float)


def faint(rng, label, side=16):
    """A class that can be learnt, but not perfectly."""
    return rng.normal(128, 40, (side, side, 3)) + rng.normal(14 * np.eye(3)[label % 3], 5)


def write_faint(folder, counts, seed=0):
    rng = np.random.default_rng(seed)
    for label, (name, count) in enumerate(counts.items()):
        for index in range(count):
            save(folder / name / f"{index:03d}.png", faint(rng, label))
    return folder


def arrow(rng, points_right, side=32):
    pixels, (down, across) = rng.normal(60, 20, (side, side, 3)), np.mgrid[:side, :side]
    row, tip = side // 2 + rng.integers(-3, 4), side - 4 - rng.integers(4)
    is_head = (abs(down - row) < tip - across) & (across > tip - side // 3)
    pixels[is_head | ((abs(down - row) < 2) & (across > 3) & (across < tip))] += 140
    return pixels if points_right else pixels[:, ::-1]


def write_arrows(folder, count, seed=0):
    rng = np.random.default_rng(seed)
    for index in range(count):
        save(folder / ("left", "right")[index % 2] / f"{index:03d}.png", arrow(rng, index % 2))
    return folder
