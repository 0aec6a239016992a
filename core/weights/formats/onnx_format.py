"""ONNX models, through torch's exporter. Tensors keep their names, so they can be read back."""

from __future__ import annotations

import json
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from ....util.errors import UserError
from ....util.io.files import write_json
from ....util.io.tensorfile import DamagedFile
from ...models import build
from .. import weights_file
from ..decision import decided
from ..units import fits_float32
from ..weights_file import Weights

OPSET = 17
_WRAPPED = "network."
_NOTE = "The decisions are built into model.onnx. To change one, export with --threshold CLASS=T."
_MAX_INLINE_BYTES = 1900 << 20  # A protobuf message ends at 2 GiB.


def read(path: Path) -> Weights:
    onnx = _onnx()
    try:
        model = onnx.load(str(path))
    except Exception as error:  # protobuf's and onnx's errors have no common base.
        raise DamagedFile(path, f"onnx cannot read it ({error})") from error
    header = {entry.key: entry.value for entry in model.metadata_props}.get("ipumae")
    if header is None:
        raise UserError(
            f"{path} is quantised, or was not written by `ipumae export`. Use the weights it came "
            "from."
        )
    wanted = weights_file.shapes(weights_file.described(json.loads(header), path))
    stored = [tensor for tensor in model.graph.initializer if tensor.name in wanted]
    tensors = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in stored}
    return weights_file.from_header(json.loads(header), tensors, path)


def write(weights: Weights, folder: Path) -> str:
    onnx = _onnx()
    weights = weights_file.encoder_of(weights)
    description, path = weights_file.describe(weights.spec), str(folder / "model.onnx")
    model = traced(weights, folder)
    # The exporter drops, merges and folds some tensors, and knows the rest by the wrapper's names.
    graph, held = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    for name, tensor in weights.tensors.items():
        if _WRAPPED + name in held:
            held[_WRAPPED + name].name = name
        else:
            graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
            # Else onnxruntime warns of it at every start.
            graph.node.append(onnx.helper.make_node("Identity", [name], [f"{name}/kept"]))
    for node in graph.node:
        node.input[:] = [held[x].name if x in held else x for x in node.input]
    limits = {"limits": weights.limits.to_dict()} if weights.limits else {}
    onnx.helper.set_model_props(model, {"ipumae": json.dumps({**description, **limits})})
    large = sum(x.numel() * x.element_size() for x in weights.tensors.values()) > _MAX_INLINE_BYTES
    onnx.save_model(model, path, save_as_external_data=large, location="model.onnx.data")
    write_json(folder / "model.json", {"note": _NOTE, **description})
    shutil.copyfile(Path(__file__).with_name("onnx_example.py"), folder / "example.py")
    return "onnxruntime.InferenceSession(FOLDER + '/model.onnx')"


class _Outputs(nn.Module):
    """Takes what other tools' models do: normalised floats, channels first."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        channels = weights.spec.preprocessing.in_chans
        unscaled = weights.spec.changed(mean=(0.0,) * channels, std=(1.0,) * channels)
        self.network, self.limits = build(unscaled, weights.tensors), weights.limits
        if self.limits:
            self.network.describing()

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        outputs, spec = self.network.outputs(pixel_values.permute(0, 2, 3, 1)), self.network.spec
        if spec.regression:
            kind = torch.float32 if fits_float32(spec) else torch.float64
            mean, std = (torch.tensor([x], dtype=kind) for x in spec.classifier.target_scale)
            outputs["logits"] = outputs["logits"].to(kind) * std + mean
        if spec.classes:
            descriptors = self.network.descriptor(outputs["features"]) if self.limits else None
            found = decided(spec, self.limits, outputs["logits"], descriptors)
            # The outputs of earlier releases keep their places.
            outputs.update(sorted(found.items(), key=lambda x: x[0].startswith("value")))
        return outputs


def traced(weights: Weights, folder: Path, folded: bool = False) -> Any:
    """A `folded` graph has its weights ready for each operator, and no longer by their names."""
    module, fed = _Outputs(weights).eval(), weights.spec.preprocessing
    example = torch.zeros(2, fed.in_chans, *fed.input_size)
    with torch.no_grad():
        widths = {name: output.shape[1:] for name, output in module(example).items()}
    # The tracing exporter is the one that both stacks have, and it needs no further package.
    tracing: Any = {"dynamo": False} if TorchVersion(torch.__version__) >= "2.5" else {}
    with tempfile.TemporaryDirectory(dir=folder) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (example,),
            f"{scratch}/model.onnx",
            input_names=["pixel_values"],
            output_names=list(widths),
            dynamic_axes={name: {0: "batch"} for name in ("pixel_values", *widths)},
            opset_version=OPSET,
            do_constant_folding=folded,
            **tracing,
        )
        model = _onnx().load(f"{scratch}/model.onnx")
    for output in model.graph.output:
        for axis, width in zip(output.type.tensor_type.shape.dim[1:], widths[output.name]):
            axis.dim_value = width
    return model


def _onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise UserError("ONNX files need the onnx package: pip install onnx") from error
    return onnx
