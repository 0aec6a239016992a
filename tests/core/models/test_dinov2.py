"""DINOv2 in our ViT, against transformers and timm."""

import numpy as np
import pytest
import torch
import transformers
from support import PLAIN, ipumae, losses, summary, tensors
from support.weights import (
    close,
    features,
    hub_folder,
    images_for,
    logits,
    pixel_values,
    small,
    small_dinov2,
)
from torch.nn import functional as F

from ipumae.api import load
from ipumae.core.weights import export_weights, load_weights
from ipumae.util.errors import UserError

needs_registers = pytest.mark.skipif(
    not hasattr(transformers, "Dinov2WithRegistersModel"), reason="this transformers has none"
)
FAMILIES = [
    pytest.param("Dinov2", {}, id="plain"),
    pytest.param("Dinov2", {"use_swiglu_ffn": True}, id="gated"),
    pytest.param(
        "Dinov2WithRegisters", {"num_register_tokens": 3}, id="registers", marks=needs_registers
    ),
]


def assert_same_features(model, reference):
    images = images_for(model.network.spec, 2)
    with torch.no_grad():
        tokens = reference(pixel_values(images, model.network.spec)).last_hidden_state
        close(model.features(images, "cls"), tokens[:, 0])
        close(model.features(images, "mean"), tokens[:, -model.network.spec.patches :].mean(1))


@pytest.mark.hub
@pytest.mark.parametrize("size", [None, (112, 140)])
def test_the_published_model_equals_transformers(size):
    reference = transformers.AutoModel.from_pretrained(hub_folder("facebook/dinov2-small"))
    model = load("facebook/dinov2-small", device="cpu", input_size=size)
    assert (model.spec.input_size, model.spec.crop_pct) == (size or (224, 224), 0.875)
    assert_same_features(model, reference)


@pytest.mark.parametrize(("family", "config"), FAMILIES)
def test_each_variant_equals_transformers_at_any_size(tmp_path, family, config):
    reference = small_dinov2(tmp_path, f"{family}Model", **config)
    for size in (None, 32, (24, 40)):
        assert_same_features(load(tmp_path, device="cpu", input_size=size), reference)


@pytest.mark.parametrize(("family", "config"), FAMILIES)
def test_a_classifier_comes_from_transformers_and_goes_back(tmp_path, family, config):
    reference = small_dinov2(tmp_path / "in", f"{family}ForImageClassification", **config)
    weights = load_weights(str(tmp_path / "in"))
    values = pixel_values(images := images_for(weights.spec), weights.spec)
    close(logits(weights, images), reference(values).logits)
    export_weights(weights, "transformers", tmp_path / "out")
    back, info = type(reference).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    close(logits(weights, images), back(values).logits)


@pytest.mark.parametrize("format", ["timm", "transformers", "onnx"])
@pytest.mark.parametrize(
    "fields", [{}, {"registers": 2, "gated_mlp": True, "mlp_ratio": 5.5}], ids=str
)
def test_a_class_token_head_goes_to_every_tool(tmp_path, format, fields):
    import onnxruntime
    import timm

    if fields and format == "transformers" and needs_registers.args[0]:
        pytest.skip("this transformers has no registers")
    weights = small(layer_scale=True, global_pool=False, **fields)
    values = pixel_values(images := images_for(weights.spec), weights.spec)
    export_weights(weights, format, tmp_path)
    if format == "timm":
        theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(values)
    elif format == "transformers":
        theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)(
            values
        ).logits
    else:
        session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
        theirs = session.run(["logits"], {"pixel_values": values.numpy()})[0]
    close(logits(weights, images), theirs)
    close(logits(load_weights(str(tmp_path)), images), theirs)


@pytest.mark.parametrize(("format", "words"), [("timm", "--cls_token"), ("mae", "layer scale")])
def test_what_a_tool_cannot_express_is_refused(tmp_path, format, words):
    with pytest.raises(UserError, match=words):
        export_weights(small(layer_scale=True, global_pool=False, pool="both"), format, tmp_path)


@pytest.mark.parametrize("nesting", ["", "teacher", "backbone", "flat"])
def test_metas_files(tmp_path, nesting):
    fields = {"registers": 2, "gated_mlp": True} if nesting else {}
    source = small(
        layer_scale=True, global_pool=False, classes=(), embed_dim=128, num_heads=2, **fields
    )
    names = {"reg_token": "register_tokens", "fc1": "w12", "fc2": "w3"} if nesting else {}
    state = {".".join(names.get(x, x) for x in n.split(".")): t for n, t in source.tensors.items()}
    state["mask_token"] = torch.ones(1, 128)
    trained = {f"backbone.{n.replace('blocks.', 'blocks.0.')}": t for n, t in state.items()}
    trained["dino_head.mlp.0.weight"] = torch.ones(2, 2)
    flat = {
        f"{who}.{n}": t * k
        for who, k in (("student", 2), ("teacher", 1))
        for n, t in trained.items()
    }
    content = {"": state, "teacher": {"teacher": trained}, "backbone": {"backbone": state}}
    torch.save(content.get(nesting, {"model": flat}), tmp_path / "w.pth")
    images = images_for(source.spec)
    close(
        features(load_weights(str(tmp_path / "w.pth")), images, "mean"),
        features(source, images, "mean"),
    )

    grid = source.tensors["pos_embed"][:, 1:].reshape(1, 4, 4, -1).permute(0, 3, 1, 2)
    way = {"size": 6, "antialias": True} if nesting else {"scale_factor": 6.1 / 4}
    expected = F.interpolate(grid, mode="bicubic", **way).flatten(2).mT
    close(load(tmp_path / "w.pth", device="cpu", input_size=24).network.pos_embed[:, 1:], expected)


def test_mae_goes_on_from_it_with_registers_and_other_bands(data, tmp_path):
    start = small(layer_scale=True, registers=2, gated_mlp=True, global_pool=False, classes=())
    export_weights(start, "timm", tmp_path / "start")
    shared = ("--data_path", data, "--epochs", 3, "--lr", 3e-3, *PLAIN)
    flags = (
        "--finetune",
        tmp_path / "start",
        "--in_chans",
        1,
        "--input_size",
        24,
        "--decoder_depth",
        1,
    )
    assert ipumae("pretrain", *shared, *flags, "--output", tmp_path / "mae") == 0
    assert np.mean(losses(tmp_path / "mae")[-4:]) < np.mean(losses(tmp_path / "mae")[:4])
    assert "decoder_blocks.0.ls1.gamma" not in tensors(tmp_path / "mae")
    assert (
        ipumae("finetune", *shared, "--finetune", tmp_path / "mae", "--output", tmp_path / "f") == 0
    )
    assert tensors(tmp_path / "f")["head.weight"].shape == (4, 64)
    assert summary(tmp_path / "f")["eval"]["n"] == 13
