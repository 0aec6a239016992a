"""Small defects: `fit --normal_only` beside a plain nearest-patch search, and painted defects.

The peer keeps every last-block patch of the good images, at the size that `fit` took, and scores
an image by its farthest hundredth of patches, as AnomalyDINO does.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import torch
from huggingface_hub.constants import HF_HOME
from PIL import Image, ImageDraw, ImageFilter
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import few_labels_expert
from benchmarks.few_labels_data import Split, load, write_table
from ipumae import api
from ipumae.util.io.files import write_json
from ipumae.util.io.run_folder import read_document
from ipumae.util.tracking.log import quietly

#: Each set's class with no defect.
GOOD = {"cracks": "good", "elpv": "clear", "coffee": "stress 0", "tiles": "Free"}
_LEARNT, _FALSE_ALARMS, _RARE_LABELS, _PAINTED = 60, 5, 6, 24


def drawn(name: str, root: Path, seed: int, tested: int) -> tuple[Split, Split, Split]:
    """Good images to learn from; other good ones; and defects."""
    train, test = load(name, root)
    whole = Split(train.files + test.files, np.r_[train.labels, test.labels])
    order = np.random.default_rng(seed).permutation(len(whole.files))
    is_good = whole.labels[order] == GOOD[name]
    good, bad = order[is_good], order[~is_good]
    return whole[good[:_LEARNT]], whole[good[_LEARNT:][:tested]], whole[bad[:tested]]


class NearestPatch:
    def __init__(self) -> None:
        self.tokens: dict[tuple[Path, tuple[int, int]], torch.Tensor] = {}

    def scores(self, good: Sequence[Path], new: Sequence[Path], size: tuple[int, int]) -> list:
        kept = torch.cat([self._patches(file, size) for file in good])
        less_one = -torch.ones(len(kept), dtype=kept.dtype)
        found = []
        for file in new:
            distances = -F.linear(self._patches(file, size), kept, less_one).amax(1).float()
            found.append(float(distances.topk(max(1, round(len(distances) / 100)))[0].mean()))
        return found

    def _patches(self, file: Path, size: tuple[int, int]) -> torch.Tensor:
        if (file, size) not in self.tokens:
            tokens = few_labels_expert.outputs([file], few_labels_expert.DINOV2, size)
            self.tokens[file, size] = F.normalize(tokens.last_hidden_state[0, 1:])
        return self.tokens[file, size]


def painted(file: Path, kind: int, rng: np.random.Generator) -> Image.Image:
    """With a pit, a stain or a scratch, of about a tenth of the shorter side."""
    image = Image.open(file).convert("RGB")
    mask, unit = Image.new("L", image.size), min(image.size) / 100
    x, y = rng.uniform(0.3, 0.7, 2) * image.size
    if kind == 2:
        along = 20 * unit * np.exp(1j * rng.uniform(0, np.pi))
        ends = (x - along.real, y - along.imag, x + along.real, y + along.imag)
        ImageDraw.Draw(mask).line(ends, 255, round(1.5 * unit))
    else:
        radius, opacity = ((4 * unit, 255), (10 * unit, 150))[kind]
        ImageDraw.Draw(mask).ellipse((x - radius, y - radius, x + radius, y + radius), opacity)
    mask = mask.filter(ImageFilter.GaussianBlur(unit * (2 if kind == 1 else 0.3)))
    colour = ("#101010", "#5a3c14", "#ffffff")[kind]
    return Image.composite(Image.new("RGB", image.size, colour), image, mask)


def from_good_images(
    args: argparse.Namespace, name: str, seed: int, folder: Path, peer: NearestPatch
) -> dict[str, float]:
    learnt, good, bad = drawn(name, args.root, seed, args.tested)
    table, asked = write_table(folder / "good.csv", learnt, False), {}
    if args.input_size:
        asked["input_size"] = args.input_size
    api.fit(
        data_path=table,
        normal_only=True,
        false_alarms=_FALSE_ALARMS,
        output=folder / "fit",
        **asked,
    )
    model = api.load(folder / "fit", precision=args.precision)
    said: Any = model.predict(good.files + bad.files)
    is_bad, is_flagged = np.arange(len(said)) >= len(good.files), said.label_indices == 1
    theirs = peer.scores(learnt.files, good.files + bad.files, model.spec.input_size)
    return {
        "AUROC": 100 * roc_auc_score(is_bad, said.anomaly_score),
        "The peer's": 100 * roc_auc_score(is_bad, theirs),
        "Good flagged": 100 * is_flagged[~is_bad].mean(),
        "Defects caught": 100 * is_flagged[is_bad].mean(),
    }


def of_unseen_kinds(
    args: argparse.Namespace, name: str, seed: int, folder: Path, _: Any
) -> dict[str, float]:
    """An ordinary fit of good images and a few real defects, shown painted ones."""
    learnt, good, bad = drawn(name, args.root, seed, 2 * _PAINTED)
    labels = np.array(["good"] * len(learnt.files) + ["defect"] * _RARE_LABELS)
    table = write_table(folder / "few.csv", Split(learnt.files + bad.files[:_RARE_LABELS], labels))
    api.fit(
        data_path=table, weights=few_labels_expert.DINOV2, time_limit="1m", output=folder / "fit"
    )
    model, rng = api.load(folder / "fit", precision=args.precision), np.random.default_rng(seed)
    said: Any = model.predict([painted(x, n % 3, rng) for n, x in enumerate(good.files[:_PAINTED])])
    is_ok, plain = np.array(said.status) == "ok", np.array(model.predict(good.files).status)
    return {
        "Painted, not ok": 100 * np.mean(~is_ok),
        "Painted, not good and ok": 100 * np.mean(~is_ok | (np.array(said.labels) != "good")),
        "Plain, ok": 100 * np.mean(plain == "ok"),
        "Plain, unfamiliar": 100 * np.mean(plain == "unfamiliar"),
    }


def main() -> None:
    parts = {"normal_only": from_good_images, "painted": of_unseen_kinds}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="holds the sets' repositories")
    parser.add_argument("--sets", nargs="+", choices=GOOD, default=list(GOOD))
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--draws", type=int, nargs="+", default=list(range(5)))
    parser.add_argument("--tested", type=int, default=100, help="good images, and as many defects")
    parser.add_argument("--input_size", type=int, nargs="+")
    parser.add_argument("--precision", default="auto", help="of predict")
    parser.add_argument("--output", type=Path, default=Path("runs/defects"))
    args = parser.parse_args()
    # A bank of nearly all good images would be kept, and flatter the other benchmarks.
    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(args.output.resolve() / "cache"))
    for part in args.only:
        for name in args.sets:
            cells, peer = [], NearestPatch()
            for seed in args.draws:
                folder = args.output / part / f"{name}-{seed}"
                if not (folder / "cell.json").exists():
                    with quietly():
                        found = parts[part](args, name, seed, folder, peer)
                    write_json(folder / "cell.json", found)
                cells.append(read_document(folder / "cell.json"))
            means = (f"{key} {np.mean([x[key] for x in cells]):.1f}" for key in cells[0])
            print(f"{name}: {'; '.join(means)}", flush=True)


if __name__ == "__main__":
    main()
