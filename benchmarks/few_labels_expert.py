"""What an expert would do instead of `fit`, with none of our code.

Logistic regression, or ridge for a number, on a backbone's standardised pooled token and mean
patch, of the whole image at 224 pixels. Given several backbones, cross-validation picks one. As a
script it only makes the pass over the images that a table lists.
"""

from __future__ import annotations

import csv
import functools
import hashlib
import sys
import time
import warnings
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import torch
from PIL import Image

DINOV2, SIGLIP = "facebook/dinov2-small", "google/siglip-base-patch16-224"
_MEAN_AND_STD = {
    DINOV2: np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32),
    SIGLIP: np.full((2, 3), 0.5, np.float32),
}
_BATCH, _FOLDS = 8, 5


@functools.lru_cache(maxsize=None)
def _network(backbone: str) -> Any:
    from transformers import AutoModel

    has_bf16 = "_bf16" in Path("/proc/cpuinfo").read_text()
    network = AutoModel.from_pretrained(backbone).eval()
    return getattr(network, "vision_model", network).to(
        torch.bfloat16 if has_bf16 else torch.float32
    )


@torch.no_grad()
def outputs(files: Sequence[Path], backbone: str, size: tuple[int, int] = (224, 224)) -> Any:
    network, (mean, std) = _network(backbone), _MEAN_AND_STD[backbone]
    pictures = (Image.open(file).convert("RGB") for file in files)
    pixels = np.stack([np.array(x.resize(size[::-1], Image.Resampling.BICUBIC)) for x in pictures])
    x = torch.from_numpy((pixels / np.float32(255) - mean) / std).permute(0, 3, 1, 2)
    return network(x.to(next(network.parameters()).dtype))


def features(files: Sequence[Path], backbone: str = DINOV2) -> np.ndarray:
    found = []
    for start in range(0, len(files), _BATCH):
        batch = outputs(files[start : start + _BATCH], backbone)
        patches = batch.last_hidden_state[:, int(backbone == DINOV2) :].float()
        found.append(torch.cat([batch.pooler_output.float(), patches.mean(1)], dim=1).numpy())
    return np.concatenate(found)


def kept(files: Sequence[Path], folder: Path, backbone: str = DINOV2) -> np.ndarray:
    """The draws share images, so each one's features are computed once."""
    (folder := folder / "expert" / Path(backbone).name).mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{hashlib.sha256(bytes(x)).hexdigest()[:24]}.npy" for x in files]
    if missing := [n for n, path in enumerate(paths) if not path.exists()]:
        for n, row in zip(missing, features([files[n] for n in missing], backbone)):
            np.save(paths[n], row)
    return np.stack([np.load(path) for path in paths])


def _model(is_number: bool) -> Any:
    from sklearn import linear_model, pipeline, preprocessing

    head = linear_model.LogisticRegression(C=0.1, class_weight="balanced", max_iter=300)
    head = linear_model.RidgeCV(np.logspace(-1, 6, 29)) if is_number else head
    return pipeline.make_pipeline(preprocessing.StandardScaler(), head)


def _best_backbone(labelled: Any, folder: Path, backbones: Sequence[str]) -> str:
    from sklearn.model_selection import cross_val_score

    is_number = labelled.labels.dtype.kind == "f"
    scoring = "neg_mean_squared_error" if is_number else "balanced_accuracy"

    def cross_validated(backbone: str) -> float:
        x, model = kept(labelled.files, folder, backbone), _model(is_number)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of a class with fewer labels than there are folds.
            return cross_val_score(model, x, labelled.labels, cv=_FOLDS, scoring=scoring).mean()

    return max(backbones, key=cross_validated) if len(backbones) > 1 else backbones[0]


def score(
    labelled: Any, test: Any, folder: Path, backbones: Sequence[str] = (DINOV2,), pool: Any = None
) -> float:
    """Balanced accuracy in percent, or the RMSE. With a `pool` it is self-trained on that."""
    from sklearn import metrics, semi_supervised

    is_number = labelled.labels.dtype.kind == "f"
    backbone, model = _best_backbone(labelled, folder, backbones), _model(is_number)
    x, new = (kept(split.files, folder, backbone) for split in (labelled, test))
    if is_number:
        said = model.fit(x, labelled.labels).predict(new)
        return float(np.sqrt(metrics.mean_squared_error(test.labels, said)))
    classes, y = np.unique(labelled.labels, return_inverse=True)
    if pool:
        x = np.concatenate([x, kept(pool.files, folder, backbone)])
        y = np.r_[y, np.full(len(pool.files), -1)]
        model = semi_supervised.SelfTrainingClassifier(model)
    said = classes[model.fit(x, y).predict(new)]
    return 100 * float(metrics.balanced_accuracy_score(test.labels, said))


if __name__ == "__main__":
    listed = [Path(x["path"]) for x in csv.DictReader(Path(sys.argv[1]).read_text().splitlines())]
    _network(DINOV2)
    began = time.monotonic()
    features(listed)
    print(f"transformers' pass over {len(listed)} images: {time.monotonic() - began:.1f} s")
