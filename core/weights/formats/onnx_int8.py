"""An ONNX model with 8-bit weights, which must answer as the original does."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ....util.data.choices import library
from ....util.data.codecs.picture import BadImage
from ....util.data.images.reader import Reader
from ....util.data.samples import Samples
from ....util.data.splitting import take_labels
from ....util.errors import UserError
from ...models import outline
from .. import weights_file
from ..weights_file import Weights
from . import onnx_format

_LEAST_IMAGES, _MOST_IMAGES, _LEAST_VALUES = 20, 300, 1024
#: The most of the labels, and of the statuses, that may change. One always may, as a near tie can.
_CHANGED = {"label": 0.02, "status": 0.05}
#: The most that the probabilities may move, on average; and numbers, beside their own spread.
_MOVED, _ERROR = 0.02, 0.1
log = logging.getLogger("ipumae")


def write(weights: Weights, folder: Path, images: Samples) -> str:
    """Products in 8 bits are faster. Where they go wrong, only the stored weights are rounded."""
    onnx, weights = library("onnx", "--int8"), weights_file.encoder_of(weights)
    pixels = _pixel_values(weights, images)
    call, path = onnx_format.write(weights, folder), folder / "model.onnx"
    if (folder / "model.onnx.data").exists():
        raise UserError("--int8 is refused: it takes models of up to 1.9 GiB.")
    size, wanted = path.stat().st_size, _outputs(path, pixels)
    for products in (True, False)[not weights.spec.is_vit :]:
        model = onnx_format.traced(weights, folder, folded=True)
        model = _with_int8_products(model, path) if products else model
        onnx.save_model(_rounded(model, outline(weights.spec).head_name), str(path))
        found, is_close = _compared(wanted, _outputs(path, pixels))
        if is_close:
            what = "weights and products" if products else "weights"
            log.info(
                f"With {what} in 8 bits it has {path.stat().st_size / 1e6:.1f} MB, from "
                f"{size / 1e6:.1f}. On {len(pixels)} images, {found}."
            )
            return call
    raise UserError(f"--int8 is refused: on {len(pixels)} images, {found}. Export without it.")


def _pixel_values(weights: Weights, images: Samples) -> list[np.ndarray]:
    fed, found = weights.spec.preprocessing, []
    reader = Reader(fed, "float32", own_depth=True)
    for index in take_labels(images, _MOST_IMAGES, 0).tolist():
        try:
            pixels = (reader.evaluation(images.read(index)) - fed.mean) / fed.std
            found.append(pixels.transpose(2, 0, 1)[None].astype(np.float32))
        except (BadImage, OSError) as error:
            log.warning(f"Left out: {images.name(index)}: {error}")
    if len(found) < _LEAST_IMAGES:
        raise UserError(f"--int8 needs {_LEAST_IMAGES} images to check it on, not {len(found)}.")
    return found


def _outputs(path: Path, pixels: list[np.ndarray]) -> dict[str, np.ndarray]:
    session = library("onnxruntime", "--int8").InferenceSession(str(path))
    results = zip(*(session.run(None, {"pixel_values": x}) for x in pixels))
    return {output.name: np.concatenate(x) for output, x in zip(session.get_outputs(), results)}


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


def _compared(old: dict[str, np.ndarray], new: dict[str, np.ndarray]) -> tuple[str, bool]:
    """What has changed, and whether that is little enough."""
    found, is_close = [], True
    for name in (x for x in _CHANGED if x in old):
        changed = (old[name] != new[name]).reshape(len(old[name]), -1).any(1)
        found.append(f"the {name} changes for {changed.sum()}")
        is_close &= changed.sum() <= max(1, _CHANGED[name] * len(changed))
    if "probabilities" in old:
        moved = np.abs(old["probabilities"] - new["probabilities"]).max(1).mean()
        found.append(f"probabilities move by {moved:.3f} on average")
        return ", and ".join(found), bool(is_close and moved <= _MOVED)
    name = "logits" if "logits" in old else "features"
    error = np.linalg.norm(old[name] - new[name]) / np.linalg.norm(old[name] - old[name].mean(0))
    found.append(f"the outputs move by {error:.1%} of their spread")
    return ", and ".join(found), bool(is_close and error <= _ERROR)
