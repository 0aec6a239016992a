"""The simple things that a user could do instead, with none of our code.

`accuracy.py` runs it as `accuracy_peers.py METHOD IMAGES.npz SIDE RESULT.json`.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any, Callable

import numpy as np
from PIL import Image
from sklearn import dummy, linear_model, metrics, pipeline, preprocessing

PEERS = ("majority", "pixels", "resnet18", "dinov2")
_PIXEL_SIDE = 32
_CROPS = {"resnet18": 0.95, "dinov2": 0.875}  # As their makers' preprocessing has them.
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def resized(images: np.ndarray, side: int, mode: str | None = None) -> np.ndarray:
    pictures = (Image.fromarray(x[..., 0] if x.shape[-1] == 1 else x).convert(mode) for x in images)
    return np.stack(
        [np.asarray(x.resize((side, side), Image.Resampling.BICUBIC)) for x in pictures]
    ) / np.float32(255)


def extractor(method: str, side: int) -> Callable[[np.ndarray], np.ndarray]:
    if method in ("majority", "pixels"):
        return lambda images: resized(images, min(_PIXEL_SIDE, images.shape[1])).reshape(
            len(images), -1
        )
    import torch

    if method == "resnet18":
        import timm

        network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    else:
        import transformers

        model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()

        def network(x: Any) -> Any:
            tokens = model(x).last_hidden_state
            return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)

    def features(images: np.ndarray) -> np.ndarray:
        margin = round((int(side / _CROPS[method]) - side) / 2)
        centre = slice(margin, margin + side)
        cropped = resized(images, int(side / _CROPS[method]), "RGB")[:, centre, centre]
        pixels = torch.from_numpy((cropped - _MEAN) / _STD).permute(0, 3, 1, 2)
        with torch.no_grad():
            return torch.cat([network(part) for part in pixels.split(64)]).numpy()

    return features


def main(method: str, images: str, side: str, result: str) -> None:
    data, features = np.load(images), extractor(method, int(side))
    if data["train_labels"].dtype.kind == "f":
        ridge = linear_model.RidgeCV(np.logspace(-1, 6, 29))
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), ridge)
        model = dummy.DummyRegressor() if method == "majority" else model
        model.fit(features(data["train_images"]), data["train_labels"])
        errors = model.predict(features(data["test_images"])) - data["test_labels"]
        Path(result).write_text(json.dumps({"rmse": float(np.sqrt(np.square(errors).mean()))}))
        return
    logistic = linear_model.LogisticRegressionCV(
        Cs=np.logspace(-3, 1, 9), scoring="neg_log_loss", max_iter=1000
    )
    # Pixels share one scale already, and standardising would magnify the empty corners.
    scaler = preprocessing.StandardScaler(with_std=method != "pixels")
    model = (
        dummy.DummyClassifier()
        if method == "majority"
        else pipeline.make_pipeline(scaler, logistic)
    )
    model.fit(features(data["train_images"]), data["train_labels"])
    truth, shares = data["test_labels"], model.predict_proba(features(data["test_images"]))
    predicted = model.classes_[shares.argmax(1)]
    areas = [
        metrics.roc_auc_score(truth == c, p) for c, p in zip(model.classes_, shares.T) if c in truth
    ]
    scores = {
        "acc1": metrics.accuracy_score(truth, predicted),
        "balanced_acc": metrics.balanced_accuracy_score(truth, predicted),
        "auroc": np.mean(areas),
    }
    Path(result).write_text(json.dumps({name: 100 * float(x) for name, x in scores.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
