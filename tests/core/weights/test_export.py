"""Each export, loaded in its own tool by that tool's ordinary call."""

from __future__ import annotations

import dataclasses
import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.weights import (
    CLASSES,
    GREY,
    close,
    features,
    images_for,
    logits,
    noise_for,
    pixel_values,
    same_tensors,
    small,
    timm_vit,
)

from ipumae.core.commands.export import main
from ipumae.core.models import build
from ipumae.core.weights import load_weights, save_weights
from ipumae.core.weights.formats import onnx_format
from ipumae.core.weights.weights_file import encoder_of
from ipumae.util.data.images.reader import Reader
from ipumae.util.errors import UserError

VARIANTS = {
    "mean": {},
    "cls": {"global_pool": False, "crop_pct": 1.0, "interpolation": "bilinear"},
    "mean-wide-grey-tanh": {"input_size": (8, 32), "gelu_type": "tanh", **GREY},
    "mean-tall-eps": {"input_size": (20, 12), "norm_eps": 1e-2, "multi_label": True},
    "cls-wide-eps": {"global_pool": False, "input_size": (8, 12), "norm_eps": 1e-12},
}
classifiers = pytest.mark.parametrize("fields", VARIANTS.values(), ids=VARIANTS)


def export(tmp_path, weights, format, *flags):
    save_weights(tmp_path / "w.safetensors", weights)
    paths = ["--weights", str(tmp_path / "w.safetensors"), "--output", str(tmp_path / "out")]
    assert main([*paths, "--format", format, *flags]) == 0
    return str(tmp_path / "out")


def strictly(auto_class, folder):
    import transformers

    model, info = getattr(transformers, auto_class).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def run_onnx(folder, values):
    import onnx
    import onnxruntime

    onnx.checker.check_model(f"{folder}/model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    outputs = session.run(None, {"pixel_values": values.numpy()})
    return {declared.name: output for declared, output in zip(session.get_outputs(), outputs)}


@classifiers
@pytest.mark.parametrize("format", ["timm", "transformers", "onnx"])
def test_a_classifier_gives_our_logits_and_comes_back(tmp_path, format, fields):
    weights = small(**fields)
    folder, images = export(tmp_path, weights, format), images_for(weights.spec)
    values = pixel_values(images, weights.spec)
    if format == "timm":
        import timm

        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        theirs, names = model(values), model.pretrained_cfg["label_names"]
    elif format == "transformers":
        model = strictly("AutoModelForImageClassification", folder)
        values = values.expand(-1, 3, -1, -1)  # A grey model takes colour there.
        theirs, names = model(values).logits, [model.config.id2label[i] for i in range(3)]
    else:
        theirs = np.concatenate([run_onnx(folder, rows)["logits"] for rows in values.split(2)])
        names = json.loads((tmp_path / "out" / "model.json").read_text())["model"]["classes"]
    assert tuple(names) == CLASSES
    close(logits(weights, images), theirs)
    back = load_weights(folder)
    assert back.spec == weights.spec
    close(logits(back, images), theirs)


@pytest.mark.parametrize("format", ["timm", "transformers"])
@pytest.mark.parametrize("fields", [{"crop_pct": 0.8}, {"crop_pct": 1.0}, GREY], ids=str)
def test_preprocessing_goes_with_the_weights(tmp_path, format, fields):
    weights = small(**{"crop_pct": 0.8, **fields})
    spec, folder = weights.spec, export(tmp_path, weights, format)
    coarse = np.random.default_rng(0).integers(60, 200, (4, 6, 3), dtype=np.uint8)
    picture = (
        Image.fromarray(coarse).resize((60, 40)).convert("RGB" if spec.flat.in_chans == 3 else "L")
    )
    picture.save(tmp_path / "picture.png")
    ours = torch.tensor(
        Reader(spec.preprocessing).evaluation((tmp_path / "picture.png").read_bytes())
    )
    if format == "timm":
        import timm

        model = timm.create_model(f"local-dir:{folder}", pretrained=True)
        theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture)
    else:
        from transformers import AutoImageProcessor

        theirs = AutoImageProcessor.from_pretrained(folder)(picture).pixel_values[0]
        theirs = theirs[: spec.flat.in_chans]
    close(pixel_values(ours[None], spec)[0], theirs, 2.1 / 255 / min(spec.flat.std))


@pytest.mark.parametrize(
    "fields", [{}, {"input_size": (8, 24), "norm_eps": 1e-12, **GREY}], ids=str
)
def test_an_mae_gives_timm_and_onnx_its_encoder(tmp_path, fields):
    import timm

    weights = small("mae", **fields)
    images = images_for(weights.spec)
    values = pixel_values(images, weights.spec)
    cls, mean = (features(weights, images, pool) for pool in ("cls", "mean"))
    folder = export(tmp_path / "a", weights, "timm")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    close(cls, model(values))
    close(mean, model.forward_features(values)[:, 1:].mean(1))
    close(mean, features(load_weights(folder), images, "mean"))
    outputs = run_onnx(export(tmp_path / "b", weights, "onnx"), values)
    close(mean, outputs["features"])
    close(cls, outputs["cls_features"])


def test_an_mae_gives_transformers_its_loss(tmp_path):
    weights = small("mae", gelu_type="tanh", norm_pix_loss=True, mask_ratio=0.6, **GREY)
    spec, folder = weights.spec, export(tmp_path, weights, "transformers")
    images, noise = images_for(spec), noise_for(spec)
    program = build(spec, weights.tensors).row_losses()
    theirs = strictly("AutoModelForPreTraining", folder)(pixel_values(images, spec), noise=noise)
    close(program({"images": images, "order": noise.argsort(1)}).mean(), theirs.loss)
    back = load_weights(folder)
    assert back.spec == spec
    assert same_tensors(back.tensors, weights.tensors)


def test_a_bare_encoder_loads_in_transformers(tmp_path):
    weights = encoder_of(small("mae"))
    model = strictly("AutoModel", export(tmp_path, weights, "transformers"))
    images = images_for(weights.spec)
    tokens = model(pixel_values(images, weights.spec)).last_hidden_state
    close(features(weights, images, "cls"), tokens[:, 0])


def test_a_wide_mae_is_refused_for_transformers(tmp_path):
    with pytest.raises(UserError, match=r"only square.*--format timm"):
        export(tmp_path, small("mae", input_size=(8, 32)), "transformers")
    assert not list((tmp_path / "out").glob("*"))


@pytest.mark.parametrize("gelu", ["erf", "tanh"])
def test_the_mae_layout_loads_safely_and_says_what_it_cannot_carry(tmp_path, caplog, gelu):
    weights = small(gelu_type=gelu, input_size=(224, 224), patch_size=32)
    folder, images = export(tmp_path, weights, "mae"), images_for(weights.spec)
    assert ("gelu_type tanh" in caplog.text) == (gelu == "tanh")
    model = timm_vit(weights.spec)
    model.load_state_dict(torch.load(f"{folder}/model.pth", weights_only=True)["model"])
    close(logits(weights, images), model(pixel_values(images, weights.spec)))
    assert load_weights(folder).spec == weights.spec


def test_a_large_onnx_model_keeps_its_tensors_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_format, "_MAX_INLINE_BYTES", 0)
    weights = small()
    folder, images = export(tmp_path, weights, "onnx"), images_for(weights.spec)
    assert (tmp_path / "out" / "model.onnx.data").exists()
    close(logits(weights, images), run_onnx(folder, pixel_values(images, weights.spec))["logits"])
    assert same_tensors(load_weights(folder).tensors, weights.tensors)


@pytest.mark.parametrize("format", ["timm", "transformers", "mae", "onnx"])
def test_bands_survive_and_other_files_are_replaced_only_on_request(tmp_path, caplog, format):
    first, second = small(bands=(3, 2, 1), file_bands=13, nodata=0.0), small(depth=1)
    folder = export(tmp_path, first, format)
    assert "neither select bands" in caplog.text
    export(tmp_path, first, format)
    with pytest.raises(UserError, match="--overwrite"):
        export(tmp_path, second, format)
    assert load_weights(folder).spec == first.spec
    assert load_weights(export(tmp_path, second, format, "--overwrite")).spec == second.spec


def test_a_run_folder_or_a_file_is_no_output(tmp_path):
    (tmp_path / "a" / "out" / "checkpoints").mkdir(parents=True)
    with pytest.raises(UserError, match="run's folder"):
        export(tmp_path / "a", small(), "timm", "--overwrite")
    (tmp_path / "out").touch()
    with pytest.raises(UserError, match="cannot write"):
        export(tmp_path, small(), "timm")


def their_outputs(folder, format, weights, images):
    values = pixel_values(images, weights.spec)
    if format == "onnx":
        return run_onnx(folder, values)["logits"]
    if format == "transformers":
        return strictly("AutoModelForImageClassification", folder)(values).logits.detach().numpy()
    if format == "timm":
        import timm

        return timm.create_model(f"local-dir:{folder}", pretrained=True)(values).detach().numpy()
    model = timm_vit(weights.spec)
    model.load_state_dict(torch.load(f"{folder}/model.pth", weights_only=True)["model"])
    return model(values).detach().numpy()


@pytest.mark.parametrize(
    ("format", "mean", "std"),
    [("timm", 40, 12), ("transformers", 0, 1e-6), ("mae", -3e6, 1e5), ("onnx", 1e9, 0.01)],
)
def test_a_regression_gives_values_in_the_labels_units(tmp_path, format, mean, std):
    weights = small(classes=("age",), regression=True, target_scale=(mean, std))
    folder, images = export(tmp_path, weights, format), images_for(weights.spec)
    back = load_weights(folder)
    assert (back.spec.regression, back.spec.classes) == (True, ("age",))
    again = back.spec.in_label_units(logits(back, images).numpy())
    for values in (their_outputs(folder, format, weights, images), again):
        close(logits(weights, images), np.float32((np.float64(values) - mean) / std))


def test_an_export_says_when_float32_cannot_hold_the_values(tmp_path, caplog):
    export(tmp_path, small(classes=("t",), regression=True, target_scale=(1e9, 1.0)), "timm")
    assert "steps of 64" in caplog.text and "--format onnx" in caplog.text
    with pytest.raises(UserError, match="float32 cannot hold"):
        export(tmp_path, small(classes=("t",), regression=True, target_scale=(0, 1e60)), "timm")


@pytest.mark.parametrize("format", ["timm", "transformers", "mae", "onnx"])
def test_an_export_decides_at_its_thresholds(tmp_path, format):
    weights = small(classes=("no", "yes"))
    images = images_for(weights.spec, 40)
    chances = logits(weights, images).detach().softmax(1)[:, 1]
    least = float(chances.sort().values[9:11].mean())
    stored = dataclasses.replace(weights, spec=weights.spec.changed(thresholds=(0.999,)))
    back = load_weights(
        folder := export(tmp_path, stored, format, "--threshold", f"no={1 - least}")
    )
    if format == "onnx":
        assert back.spec.flat.thresholds == pytest.approx((least,))
    else:
        theirs = torch.as_tensor(their_outputs(folder, format, weights, images))
        assert theirs.argmax(1).tolist() == (chances >= least).tolist()
        assert back.spec.flat.thresholds is None


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_grey_model_works_in_a_pipeline(tmp_path, mode):
    from transformers import pipeline

    weights, path = small(crop_pct=1.0, **GREY), tmp_path / "picture.png"
    Image.fromarray(images_for(small().spec)[0].numpy()).convert(mode).save(path)
    pixels = Reader(weights.spec.preprocessing).evaluation(path.read_bytes())
    classify = pipeline(
        "image-classification", export(tmp_path, weights, "transformers"), device=-1
    )
    theirs = {entry["label"]: entry["score"] for entry in classify(str(path))}
    ours = logits(weights, torch.tensor(pixels)[None]).softmax(1)[0]
    close(ours, [theirs[name] for name in CLASSES], 2e-3)
