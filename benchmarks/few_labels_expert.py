"""What an expert would do instead of `fit`, with none of our code.

Logistic regression, or ridge for a number, on the standardised class token and mean patch of
DINOv2-small, of the whole image at 224 pixels. As a script it only makes the pass over the images
that a table lists.
"""

from __future__ import annotations

import csv
import functools
import hashlib
import sys
import time
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import torch
from PIL import Image

_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_BATCH = 8


@functools.lru_cache(maxsize=None)
def _network() -> Any:
    from transformers import AutoModel

    has_bf16 = "_bf16" in Path("/proc/cpuinfo").read_text()
    network = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    return network.to(torch.bfloat16 if has_bf16 else torch.float32)


@torch.no_grad()
def features(files: Sequence[Path]) -> np.ndarray:
    found = []
    for start in range(0, len(files), _BATCH):
        pictures = (Image.open(file).convert("RGB") for file in files[start : start + _BATCH])
        pixels = np.stack(
            [np.array(x.resize((224, 224), Image.Resampling.BICUBIC)) for x in pictures]
        )
        x = torch.from_numpy((pixels / np.float32(255) - _MEAN) / _STD).permute(0, 3, 1, 2)
        tokens = _network()(x.to(_network().dtype)).last_hidden_state.float()
        found.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1).numpy())
    return np.concatenate(found)


def _kept(files: Sequence[Path], folder: Path) -> np.ndarray:
    """The draws share images, so each one's features are computed once."""
    (folder := folder / "expert").mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{hashlib.sha256(bytes(x)).hexdigest()[:24]}.npy" for x in files]
    if missing := [n for n, path in enumerate(paths) if not path.exists()]:
        for n, row in zip(missing, features([files[n] for n in missing])):
            np.save(paths[n], row)
    return np.stack([np.load(path) for path in paths])


def score(labelled: Any, test: Any, folder: Path) -> float:
    """Balanced accuracy in percent, or the RMSE."""
    from sklearn import linear_model, metrics, pipeline, preprocessing

    is_number = labelled.labels.dtype.kind == "f"
    head = linear_model.LogisticRegression(C=0.1, class_weight="balanced", max_iter=300)
    head = linear_model.RidgeCV(np.logspace(-1, 6, 29)) if is_number else head
    model = pipeline.make_pipeline(preprocessing.StandardScaler(), head)
    said = model.fit(_kept(labelled.files, folder), labelled.labels).predict(
        _kept(test.files, folder)
    )
    if is_number:
        return float(np.sqrt(metrics.mean_squared_error(test.labels, said)))
    return 100 * float(metrics.balanced_accuracy_score(test.labels, said))


if __name__ == "__main__":
    listed = [Path(x["path"]) for x in csv.DictReader(Path(sys.argv[1]).read_text().splitlines())]
    _network()
    began = time.monotonic()
    features(listed)
    print(f"transformers' pass over {len(listed)} images: {time.monotonic() - began:.1f} s")
