"""An ONNX model with 8-bit weights, which must answer as the original does."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator

import numpy as np
import torch

from ....util.data.choices import library
from ....util.data.codecs.picture import BadImage
from ....util.data.images.reader import Reader
from ....util.data.samples import Samples
from ....util.data.splitting import take_labels
from ....util.data.strings import some
from ....util.errors import UserError
from ...label_kinds import class_kind_for
from ...models import outline
from .. import weights_file
from ..decision import confidence
from ..limits import STATUSES
from ..weights_file import Weights
from . import onnx_format

_LEAST_IMAGES, _MOST_IMAGES, _MOST_SEARCHED, _LEAST_VALUES = 20, 300, 2000, 1024
#: The most of the labels, and of the statuses, that may change. One always may, as a near tie can.
_CHANGED = {"label": 0.02, "status": 0.05}
#: The most of one class's answers that may go to others, none of them as ok.
_LOST = 0.1
#: The most that the probabilities may move, on average; and numbers, beside their own spread.
_MOVED, _ERROR = 0.02, 0.1
_OK = STATUSES.index("ok")

Outputs = Dict[str, np.ndarray]
log = logging.getLogger("ipumae")


def write(weights: Weights, folder: Path, images: Samples) -> str:
    """Products in 8 bits are faster. Where they go wrong, only the stored weights are rounded."""
    onnx, weights = library("onnx", "--int8"), weights_file.encoder_of(weights)
    call, path = onnx_format.write(weights, folder), folder / "model.onnx"
    if (folder / "model.onnx.data").exists():
        raise UserError("--int8 is refused: it takes models of up to 1.9 GiB.")
    read: list[int] = []
    searched = take_labels(images, _MOST_SEARCHED, 0)
    size, wanted = path.stat().st_size, _outputs(path, _pixels(weights, images, searched, read))
    if len(read) < _LEAST_IMAGES:
        raise UserError(f"--int8 needs {_LEAST_IMAGES} images to check it on, not {len(read)}.")
    _refuse_unchecked_classes(weights, wanted)
    nearness = _nearness(weights, wanted)
    rows = _telling(wanted, nearness)
    pixels = list(_pixels(weights, images, np.array(read)[rows], []))
    wanted = {name: x[rows] for name, x in wanted.items()}
    for products in (True, False)[not weights.spec.is_vit :]:
        model = onnx_format.traced(weights, folder, folded=True)
        model = _with_int8_products(model, path) if products else model
        onnx.save_model(_rounded(model, outline(weights.spec).head_name), str(path))
        found, is_close = _compared(wanted, _outputs(path, pixels), len(read))
        if is_close:
            what = "weights and products" if products else "weights"
            log.info(
                f"With {what} in 8 bits it has {path.stat().st_size / 1e6:.1f} MB, from "
                f"{size / 1e6:.1f}. On {len(pixels)} images of {len(read):,}, {found}."
            )
            return call
    raise UserError(f"--int8 is refused: on {len(pixels)} images, {found}. Export without it.")


def _pixels(
    weights: Weights, images: Samples, indices: np.ndarray, read: list[int]
) -> Iterator[np.ndarray]:
    """The model's inputs, one image at a time. It lists in `read` those that it gives."""
    fed = weights.spec.preprocessing
    reader = Reader(fed, "float32", own_depth=True)
    for index in indices.tolist():
        try:
            pixels = (reader.evaluation(images.read(index)) - fed.mean) / fed.std
        except (BadImage, OSError) as error:
            log.warning(f"Left out: {images.name(index)}: {error}")
        else:
            read.append(index)
            yield pixels.transpose(2, 0, 1)[None].astype(np.float32)


def _outputs(path: Path, pixels: Iterable[np.ndarray]) -> Outputs:
    session = library("onnxruntime", "--int8").InferenceSession(str(path))
    results = zip(*(session.run(None, {"pixel_values": x}) for x in pixels))
    return {output.name: np.concatenate(x) for output, x in zip(session.get_outputs(), results)}


def _given(outputs: Outputs) -> np.ndarray:
    """bool [images, classes]: the classes of each answer."""
    labels, classes = outputs["label"], outputs["probabilities"].shape[1]
    return labels > 0 if labels.ndim == 2 else labels[:, None] == np.arange(classes)


def _refuse_unchecked_classes(weights: Weights, outputs: Outputs) -> None:
    """A fit's user has images of every class. One of published weights may want only a few."""
    if weights.published or "label" not in outputs or len(weights.spec.classes) > _MOST_IMAGES:
        return
    if lacking := [weights.spec.classes[n] for n in np.flatnonzero(~_given(outputs).any(0))]:
        raise UserError(
            f"--int8 is refused: the model answers {some(map(repr, lacking))} for none of these "
            "images, so that cannot be checked. Add images of each class to --data_path."
        )


def _nearness(weights: Weights, outputs: Outputs) -> np.ndarray:
    """How far each image's logits are from changing its label or its status."""
    if "label" not in outputs:
        return np.zeros(len(outputs["features"]))
    spec, limits, kind = weights.spec, weights.limits, class_kind_for(weights.spec)
    logits, labels = torch.from_numpy(outputs["logits"]), torch.from_numpy(outputs["label"])
    each, chances = kind.leads(logits), torch.from_numpy(outputs["probabilities"])
    gaps = [each]
    thresholds = spec.classifier.thresholds or ()
    for index, least in enumerate(thresholds, len(spec.classes) - len(thresholds)):
        if least is not None:
            gaps.append(_log_odds(chances[:, [index]]) - _log_odds(torch.tensor(least)))
    if limits:
        sure = confidence(logits, labels, kind, limits.offsets)[:, None]
        gaps.append(_log_odds(sure) - _log_odds(torch.tensor(limits.least_probability)))
        gaps += [each - torch.tensor(limits.least_margins)] if limits.least_margins else []
    return torch.cat(gaps, 1).abs().min(1).values.numpy()


def _log_odds(chances: torch.Tensor) -> torch.Tensor:
    return torch.logit(chances, 1e-7)


def _telling(outputs: Outputs, nearness: np.ndarray) -> np.ndarray:
    """The rows to check: by turns from each class's answers, those nearest to a limit first."""
    turns = np.arange(len(nearness))
    for members in map(np.flatnonzero, _given(outputs).T if "label" in outputs else ()):
        ranked = members[np.argsort(nearness[members], kind="stable")]
        turns[ranked] = np.arange(len(ranked))
    return np.argsort(turns, kind="stable")[:_MOST_IMAGES]


def _with_int8_products(model: Any, scratch: Path) -> Any:
    """Seven bits of each weight, since the sums overflow on processors without VNNI."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    blocks = [x.name for x in model.graph.node if x.op_type == "MatMul" and "/" in x.name[1:]]
    logging.disable(logging.WARNING)  # It advises a preparation that this graph does not need.
    try:
        quantize_dynamic(
            model,
            scratch,
            ["MatMul"],
            per_channel=True,
            reduce_range=True,
            nodes_to_quantize=blocks,
        )
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(str(scratch))


def _rounded(model: Any, head: str) -> Any:
    """Each output channel's weights as int8 and a scale. The runtime widens them as it loads."""
    from onnx import TensorProto, helper, numpy_helper

    graph = model.graph
    held = {x.name: x for x in graph.initializer if x.data_type == TensorProto.FLOAT}
    layers = [x for x in graph.node if x.op_type in ("Conv", "Gemm", "MatMul")]
    for node in (x for x in layers if x.input[1] in held):
        tensor = held.pop(name := node.input[1])
        values = numpy_helper.to_array(tensor)
        # Small layers and the head weigh little, and lose the most.
        if values.size < _LEAST_VALUES or 1 in values.shape[1:2] or f".{head}.weight" in name:
            continue
        inputs = (0,) if node.op_type == "MatMul" else tuple(range(1, values.ndim))
        scale = np.abs(values).max(inputs, keepdims=True).clip(1e-20) / np.float32(127)
        tensor.CopyFrom(
            numpy_helper.from_array(np.rint(values / scale).astype(np.int8), f"{name}/8")
        )
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}/scale"))
        graph.node.insert(0, helper.make_node("Mul", [f"{name}/32", f"{name}/scale"], [name]))
        graph.node.insert(
            0, helper.make_node("Cast", [f"{name}/8"], [f"{name}/32"], to=TensorProto.FLOAT)
        )
    return model


def _compared(old: Outputs, new: Outputs, searched: int) -> tuple[str, bool]:
    """What has changed, and whether that is little enough.

    These are the likeliest to change of the `searched` images, so a share is one of those.
    """
    found, is_close, changed = [], True, {}
    for name in (x for x in _CHANGED if x in old):
        changed[name] = (old[name] != new[name]).reshape(len(old[name]), -1).any(1)
        found.append(f"the {name} changes for {changed[name].sum()}")
        is_close &= changed[name].sum() <= max(1, _CHANGED[name] * searched)
    if "label" not in old:
        name = "logits" if "logits" in old else "features"
        spread = np.linalg.norm(old[name] - old[name].mean(0))
        error = np.linalg.norm(old[name] - new[name]) / spread
        found.append(f"the outputs move by {error:.1%} of their spread")
        return ", and ".join(found), bool(is_close and error <= _ERROR)
    if "status" in old and (slips := (changed["label"] & (new["status"] == _OK)).sum()):
        found.append(f"{slips} get another label and the status ok")
        is_close = False
    given = _given(old)
    lost, sizes = (given & ~_given(new)).sum(0), given.sum(0)
    if (lost > np.maximum(1, _LOST * sizes * searched / len(given))).any():
        worst = (lost / sizes.clip(1)).argmax()
        found.append(f"one class loses {lost[worst]} of its {sizes[worst]} answers")
        is_close = False
    moved = np.abs(old["probabilities"] - new["probabilities"]).max(1).mean()
    found.append(f"probabilities move by {moved:.3f} on average")
    return ", and ".join(found), bool(is_close and moved <= _MOVED)
