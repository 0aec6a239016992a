"""ONNX models, through torch's exporter. Tensors keep their names, so they can be read back."""

from __future__ import annotations

import json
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
from ..units import fits_float32
from ..weights_file import Weights

OPSET = 17
_WRAPPED = "network."
_MAX_INLINE_BYTES = 1900 << 20  # A protobuf message ends at 2 GiB.


def read(path: Path) -> Weights:
    onnx = _onnx()
    try:
        model = onnx.load(str(path))
    except Exception as error:  # protobuf's and onnx's errors have no common base.
        raise DamagedFile(path, f"onnx cannot read it ({error})") from error
    header = {entry.key: entry.value for entry in model.metadata_props}.get("ipumae")
    if header is None:
        raise UserError(f"{path} was not written by `ipumae export`. Use the weights it came from.")
    spec = weights_file.described(json.loads(header), path)
    wanted = weights_file.shapes(spec)
    stored = [tensor for tensor in model.graph.initializer if tensor.name in wanted]
    return Weights(spec, {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in stored})


def write(weights: Weights, folder: Path) -> str:
    onnx = _onnx()
    weights = weights_file.encoder_of(weights)
    description, path = weights_file.describe(weights.spec), str(folder / "model.onnx")
    model = _traced(weights, folder)
    # The exporter drops, merges and folds some tensors, and knows the rest by the wrapper's names.
    graph, held = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    for name, tensor in weights.tensors.items():
        if _WRAPPED + name in held:
            held[_WRAPPED + name].name = name
        else:
            graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    for node in graph.node:
        node.input[:] = [held[x].name if x in held else x for x in node.input]
    onnx.helper.set_model_props(model, {"ipumae": json.dumps(description)})
    large = sum(x.numel() * x.element_size() for x in weights.tensors.values()) > _MAX_INLINE_BYTES
    onnx.save_model(model, path, save_as_external_data=large, location="model.onnx.data")
    write_json(folder / "model.json", description)
    return "onnxruntime.InferenceSession(FOLDER + '/model.onnx')"


class _Outputs(nn.Module):
    """Takes what other tools' models do: normalised floats, channels first."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        channels = weights.spec.preprocessing.in_chans
        unscaled = weights.spec.changed(mean=(0.0,) * channels, std=(1.0,) * channels)
        self.network = build(unscaled, weights.tensors)

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        outputs, spec = self.network.outputs(pixel_values.permute(0, 2, 3, 1)), self.network.spec
        if spec.regression:
            kind = torch.float32 if fits_float32(spec) else torch.float64
            mean, std = (torch.tensor([x], dtype=kind) for x in spec.flat.target_scale)
            outputs["logits"] = outputs["logits"].to(kind) * std + mean
        return outputs


def _traced(weights: Weights, folder: Path) -> Any:
    module, fed = _Outputs(weights).eval(), weights.spec.preprocessing
    example = torch.zeros(2, fed.in_chans, *fed.input_size)
    with torch.no_grad():
        widths = {name: output.shape[1] for name, output in module(example).items()}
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
            do_constant_folding=False,
            **tracing,
        )
        model = _onnx().load(f"{scratch}/model.onnx")
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[1].dim_value = widths[output.name]
    return model


def _onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise UserError("ONNX files need the onnx package: pip install onnx") from error
    return onnx
