"""ONNX models.

The graph is written out here because torch's exporters differ from release to release, and rename
and fold the weights. This one is the same on every stack, and its tensors can be read back.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....util.errors import UserError
from ....util.io.files import write_json
from ....util.io.tensorfile import DamagedFile
from .. import weights_file
from ..weights_file import Weights

OPSET = 17
_IR_VERSION = 8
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
    spec, helper = weights.spec, onnx.helper
    graph = _Graph(weights)
    outputs = graph.network()

    def declared(name: str, *shape: int) -> Any:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])

    body = helper.make_graph(
        [
            helper.make_node(op, inputs, [name], name, **more)
            for op, inputs, name, more in graph.nodes
        ],
        "ipumae",
        [declared("pixel_values", spec.in_chans, *spec.input_size)],
        [declared(name, size) for name, size in outputs.items()],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(
        body, producer_name="ipumae", opset_imports=opsets, ir_version=_IR_VERSION
    )
    for name, array in graph.arrays.items():
        model.graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(array, name))
    helper.set_model_props(model, {"ipumae": json.dumps(weights_file.describe(spec))})
    large = sum(array.nbytes for array in graph.arrays.values()) > _MAX_INLINE_BYTES
    path = str(folder / "model.onnx")
    onnx.save_model(model, path, save_as_external_data=large, location="model.onnx.data")
    write_json(folder / "model.json", weights_file.describe(spec))
    return "onnxruntime.InferenceSession(FOLDER + '/model.onnx')"


def _onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise UserError("ONNX files need the onnx package: pip install onnx") from error
    return onnx


class _Graph:
    """The encoder as a list of nodes. A value is known by its name."""

    def __init__(self, weights: Weights) -> None:
        self.spec = weights.spec
        self.arrays = {name: tensor.numpy() for name, tensor in weights.tensors.items()}
        self.nodes: list[tuple[str, list[str], str, dict[str, Any]]] = []

    def network(self) -> dict[str, int]:
        """Add every node, and return the width of each output."""
        spec = self.spec
        x = self.embed("pixel_values")
        for index in range(spec.depth):
            block = f"blocks.{index}"
            x = self.op("Add", x, self.attention(self.norm(x, f"{block}.norm1"), f"{block}.attn"))
            x = self.op("Add", x, self.mlp(self.norm(x, f"{block}.norm2"), f"{block}.mlp"))
        if spec.global_pool:
            features = self.norm(self.patch_mean(x), "fc_norm")
        else:
            x = self.norm(x, "norm")
            features = self.op("Gather", x, 0, axis=1) if spec.classes else self.patch_mean(x)
        self.op("Identity", features, name="features")
        if spec.classes:
            self.op("Identity", self.linear(features, "head"), name="logits")
            return {"logits": len(spec.classes), "features": spec.embed_dim}
        if spec.global_pool:
            return {"features": spec.embed_dim}
        self.op("Gather", x, 0, axis=1, name="cls_features")
        return {"features": spec.embed_dim, "cls_features": spec.embed_dim}

    def op(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Inputs that are not names become constants."""
        name = name or f"{kind}_{len(self.nodes)}"
        names = list(inputs)
        for index, value in enumerate(inputs):
            if not isinstance(value, str):
                names[index] = f"{name}_input{index}"
                dtype = np.float32 if isinstance(value, float) else np.int64
                self.arrays[names[index]] = np.array(value, dtype)
        self.nodes.append((kind, names, name, attributes))
        return name

    def embed(self, pixels: str) -> str:
        window = [self.spec.patch_size] * 2
        filters = ("patch_embed.proj.weight", "patch_embed.proj.bias")
        x = self.op("Conv", pixels, *filters, kernel_shape=window, strides=window)
        x = self.op("Reshape", x, [0, self.spec.embed_dim, self.spec.patches])
        x = self.op("Transpose", x, perm=[0, 2, 1])
        shape = self.op("Concat", self.op("Shape", pixels, end=1), [1, self.spec.embed_dim], axis=0)
        x = self.op("Concat", self.op("Expand", "cls_token", shape), x, axis=1)
        return self.op("Add", x, "pos_embed")

    def attention(self, x: str, name: str) -> str:
        heads, size = self.spec.num_heads, self.spec.embed_dim // self.spec.num_heads
        qkv = self.op("Reshape", self.linear(x, f"{name}.qkv"), [0, 0, 3, heads, size])
        q, k, v = (
            self.op("Transpose", self.op("Gather", qkv, index, axis=2), perm=order)
            for index, order in enumerate(([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
        )
        scores = self.op("MatMul", self.op("Mul", q, size**-0.5), k)
        x = self.op("MatMul", self.op("Softmax", scores, axis=-1), v)
        x = self.op("Transpose", x, perm=[0, 2, 1, 3])
        return self.linear(self.op("Reshape", x, [0, 0, self.spec.embed_dim]), f"{name}.proj")

    def mlp(self, x: str, name: str) -> str:
        x = self.linear(x, f"{name}.fc1")
        if self.spec.gelu_type == "erf":
            curve = self.op("Erf", self.op("Div", x, math.sqrt(2)))
        else:
            cubic = self.op("Mul", self.op("Mul", self.op("Mul", x, x), x), 0.044715)
            curve = self.op(
                "Tanh", self.op("Mul", self.op("Add", x, cubic), math.sqrt(2 / math.pi))
            )
        x = self.op("Mul", self.op("Mul", x, self.op("Add", curve, 1.0)), 0.5)
        return self.linear(x, f"{name}.fc2")

    def linear(self, x: str, name: str) -> str:
        weight = self.op("Transpose", f"{name}.weight", perm=[1, 0])  # Runtimes fold this.
        return self.op("Add", self.op("MatMul", x, weight), f"{name}.bias")

    def norm(self, x: str, name: str) -> str:
        affine = (f"{name}.weight", f"{name}.bias")
        return self.op("LayerNormalization", x, *affine, epsilon=float(self.spec.norm_eps))

    def patch_mean(self, x: str) -> str:
        patches = self.op("Slice", x, [1], [1 + self.spec.patches], [1])
        return self.op("ReduceMean", patches, axes=[1], keepdims=0)
