"""Other tools' files, made by those tools where they are installed."""

from __future__ import annotations

import argparse
import fractions
import json
import logging
import pathlib
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.weights import (
    TIMM_SIZES,
    close,
    features,
    images_for,
    logits,
    noise_for,
    pixel_values,
    same_tensors,
    save_timm,
    shaken,
    small,
    small_spec,
    timm_vit,
    transformers_model,
)

from ipumae.core.weights import export_weights, load, load_weights
from ipumae.core.weights.weights_file import encoder_of
from ipumae.util.errors import UserError


def through_pth(tmp_path, content, **options):
    torch.save(content, tmp_path / "w.pth", **options)
    return load_weights(str(tmp_path / "w.pth"))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pretraining_checkpoint_of_facebook(tmp_path, zipped):
    source = small("mae", embed_dim=192, decoder_embed_dim=128, depth=1, decoder_depth=1)
    args = argparse.Namespace(model="mae_vit_tiny_patch16", input_size=16, norm_pix_loss=True)
    vars(args).update(mask_ratio=np.float64(0.5), lr=np.float32(1), output_dir=pathlib.Path("o"))
    model = {f"module.{name}": tensor for name, tensor in source.tensors.items()}
    extras = {"epoch": np.int64(3), "history": np.arange(3), "device": torch.device("cpu")}
    content = {"model": model, "args": args, "seen": {1}, "type": torch.float16, **extras}
    loaded = through_pth(tmp_path, content, _use_new_zipfile_serialization=zipped)
    changed = {"num_heads": 3, "decoder_num_heads": 4, "mask_ratio": 0.5, "norm_pix_loss": True}
    assert vars(loaded.spec.flat) == {**vars(source.spec.flat), **changed}
    assert same_tensors(loaded.tensors, source.tensors)
    assert "num_heads" not in loaded.guessed


@pytest.mark.parametrize("zipped", [True, False])
def test_an_unknown_class_is_refused_and_never_built(tmp_path, monkeypatch, zipped):
    content = {"model": small().tensors, "extra": fractions.Fraction(1, 3)}
    torch.save(content, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    monkeypatch.setattr(fractions, "Fraction", lambda *_: pytest.fail("it was built"))
    with pytest.raises(UserError, match=r"fractions\.Fraction.*state_dict"):
        load_weights(str(tmp_path / "w.pth"))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused(tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(str(tmp_path / "w.pt"))
    with pytest.raises(UserError, match="TorchScript"):
        load_weights(str(tmp_path / "w.pt"))


def test_a_checkpoint_of_graphcore(tmp_path):
    half = {name: tensor.half() for name, tensor in small("mae").tensors.items()}
    optimizer = {"ipu_state": {"Accl1___w": torch.ones(2)}, "ipu_param": {}, "param_groups": []}
    torch.save({"model": half, "optimizer": optimizer, "epoch": 8}, tmp_path / "checkpoint.pth")
    (tmp_path / "model_4.pth").touch()
    loaded = load_weights(str(tmp_path))
    assert (loaded.spec.flat.gelu_type, loaded.spec.flat.norm_pix_loss) == ("tanh", True)
    assert {tensor.dtype for tensor in loaded.tensors.values()} == {torch.float32}
    assert same_tensors(loaded.tensors, {name: tensor.float() for name, tensor in half.items()})


@pytest.mark.parametrize("probe", [False, True])
def test_finetuned_and_probed_checkpoints_give_their_logits(tmp_path, probe):
    spec = small_spec(global_pool=not probe, embed_dim=128, num_heads=2)
    model = shaken(timm_vit(spec))
    if probe:
        norm = torch.nn.BatchNorm1d(128, affine=False, eps=1e-6).eval()
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.05, 2)
        model.head = torch.nn.Sequential(norm, model.head)
    loaded = through_pth(tmp_path, {"model": model.state_dict()})
    assert loaded.spec.classes == ("0", "1", "2")
    close(logits(loaded, images_for(spec)), model(pixel_values(images_for(spec), spec)))


@pytest.mark.parametrize(("width", "heads"), [(384, 6), (128, 2), (32, 1)])
def test_unstated_heads_are_guessed_aloud(tmp_path, caplog, width, heads):
    caplog.set_level(logging.INFO, "ipumae")
    encoder = encoder_of(small("mae", embed_dim=width, depth=1))
    save_file(encoder.tensors, str(tmp_path / "bare.safetensors"))
    loaded = load_weights(str(tmp_path / "bare.safetensors"))
    assert (loaded.spec.flat.kind, loaded.spec.classes) == ("classifier", ())
    assert loaded.spec.flat.num_heads == heads
    assert "num_heads" in loaded.guessed
    assert f"num_heads {heads}" in caplog.text


def test_a_grid_that_is_not_square_must_be_stated(tmp_path):
    tensors = small(input_size=(8, 12)).tensors
    with pytest.raises(UserError, match="input size"):
        through_pth(tmp_path, tensors)
    loaded = through_pth(tmp_path, {"model": tensors, "args": {"input_size": (8, 12)}})
    assert loaded.spec.grid == (2, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ((1 << 30).to_bytes(8, "little") + b"{", "limit of 16 MiB"),
    ],
)
def test_what_is_not_weights_is_named(tmp_path, content, message):
    (tmp_path / "w.pth").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_weights(str(tmp_path / "w.pth"))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_cut_anywhere_is_a_user_error(tmp_path, zipped):
    through_pth(tmp_path, small().tensors, _use_new_zipfile_serialization=zipped)
    whole = (tmp_path / "w.pth").read_bytes()
    for length in [*range(40), *random.Random(0).sample(range(len(whole)), 20)]:
        (tmp_path / "w.pth").write_bytes(whole[:length])
        with pytest.raises(UserError):
            load_weights(str(tmp_path / "w.pth"))


@pytest.mark.parametrize("form", ["saved", "state_dict", "shards"])
def test_a_transformers_classifier(tmp_path, form):
    import transformers

    labels = {0: "crane", 1: "owl", 2: "crane"}
    config = {"hidden_act": "gelu_new", "layer_norm_eps": 1e-3, "qkv_bias": form != "shards"}
    model = transformers_model("ViTForImageClassification", id2label=labels, **config)
    model.save_pretrained(tmp_path, max_shard_size="30KB" if form == "shards" else "1GB")
    if form == "state_dict":  # Version 5 names its tensors differently in memory.
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    processor = transformers.ViTImageProcessor(size=16, image_mean=[0.1, 0.2, 0.3])
    processor.save_pretrained(tmp_path)
    loaded = load_weights(str(tmp_path))
    spec, images = loaded.spec, images_for(loaded.spec)
    assert spec.classes == ("crane", "owl", "crane (2)")
    assert (spec.flat.crop_pct, spec.flat.interpolation, spec.flat.gelu_type) == (
        1,
        "bilinear",
        "tanh",
    )
    inputs = processor(list(images.numpy()), return_tensors="pt")
    close(logits(loaded, images), model(**inputs).logits)


@pytest.mark.parametrize("name", ["ViTModel", "ViTMAEModel"])
def test_a_transformers_encoder(tmp_path, caplog, name):
    more = {"mask_ratio": 0.0} if "MAE" in name else {"image_size": [8, 20]}
    model = transformers_model(name, num_channels=1, **more)
    model.save_pretrained(tmp_path)
    loaded = load_weights(str(tmp_path / "model.safetensors"))
    assert "no preprocessor_config.json" in caplog.text
    images = images_for(loaded.spec)
    inputs = {"noise": noise_for(loaded.spec)} if "MAE" in name else {}
    tokens = model(pixel_values(images, loaded.spec), **inputs).last_hidden_state
    close(features(loaded, images, "cls"), tokens[:, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "relu"}, "activation relu"),
        ({"model_type": "deit"}, "distillation token"),
        ({"model_type": "bert"}, "model type bert"),
        ({"model_type": "dinov3_vit"}, "timm/vit_base_patch16_dinov3"),
        ({"model_type": "clip"}, "timm/vit_base_patch16_clip"),
        ({"image_size": 32}, "pos_embed has shape"),
        ({"num_attention_heads": "many"}, "inconsistent"),
    ],
)
def test_transformers_variants_are_refused_by_name(tmp_path, change, message):
    model = transformers_model("ViTModel")
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({**model.config.to_dict(), **change}))
    with pytest.raises(UserError, match=message):
        load_weights(str(tmp_path))


@pytest.mark.parametrize(
    "arguments",
    [{}, {"global_pool": "avg", "act_layer": "gelu_tanh"}, {"no_embed_class": True, "in_chans": 1}],
    ids=str,
)
def test_a_timm_folder(tmp_path, arguments):
    model = save_timm(tmp_path, config={"label_names": ["x", "y", "z"]}, **arguments)
    loaded = load_weights(str(tmp_path))
    spec, images = loaded.spec, images_for(loaded.spec)
    assert (spec.classes, spec.flat.crop_pct, set(spec.flat.mean)) == (("x", "y", "z"), 0.9, {0.5})
    close(logits(loaded, images), model(pixel_values(images, spec)))


def test_timm_names_a_head_of_1000_after_imagenet(tmp_path):
    save_timm(tmp_path, classes=1000)
    assert load_weights(f"local-dir:{tmp_path}").spec.classes[1] == "goldfish, Carassius auratus"


@pytest.mark.parametrize(
    ("arguments", "is_ours"),
    [
        ({"init_values": 0.1}, True),
        ({"reg_tokens": 2}, True),
        ({"name": "vit_giant_patch14_reg4_dinov2", "mlp_ratio": 3}, True),
        ({"qk_norm": True}, False),
        ({"pre_norm": True}, False),
        ({"act_layer": "quick_gelu"}, False),
        ({"norm_layer": "rmsnorm"}, False),
        ({"global_pool": "max"}, False),
        ({"global_pool": "avg", "fc_norm": False}, True),
        ({"global_pool": "avg", "class_token": False}, False),
        ({"name": "deit_tiny_distilled_patch16_224"}, False),
    ],
    ids=str,
)
def test_a_timm_variant_runs_in_our_vit_or_else_as_timms_own(tmp_path, arguments, is_ours):
    model = save_timm(tmp_path, **arguments)
    loaded = load_weights(str(tmp_path))
    images = images_for(loaded.spec)
    assert loaded.spec.is_vit == is_ours
    close(logits(loaded, images), model(pixel_values(images, loaded.spec)))


def test_a_variant_with_no_configuration_is_refused_by_name(tmp_path):
    for arguments, words in (({"qk_norm": True}, "qk-norm"), ({"init_values": 1}, "layer scale")):
        with pytest.raises(UserError, match=words):
            through_pth(tmp_path, save_timm(tmp_path / "timm", **arguments).state_dict())


def test_a_quick_gelu_name_loads_as_itself_and_its_projection_is_no_classes(tmp_path, monkeypatch):
    import timm

    save_timm(tmp_path, "vit_base_patch16_clip_224", classes=512)
    monkeypatch.setattr("ipumae.core.weights.load.remote.hub_files", lambda _: files)
    files = load.model_files(str(tmp_path))
    loaded = load_weights("vit_base_patch16_clip_quickgelu_224.openai")
    theirs = timm.create_model("vit_base_patch16_clip_quickgelu_224", num_classes=0, **TIMM_SIZES)
    theirs.load_state_dict(loaded.tensors)
    images = images_for(loaded.spec)
    close(features(loaded, images, "cls"), theirs.eval()(pixel_values(images, loaded.spec)))
    assert not loaded.spec.classes


def test_a_swin_with_an_older_timms_buffers_loads(tmp_path):
    from safetensors.torch import save_file

    sizes = {
        "img_size": 32,
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [2, 2],
        "window_size": 4,
    }
    model = save_timm(tmp_path, "swin_tiny_patch4_window7_224", sizes=sizes)
    stale = {"layers.0.blocks.1.attn_mask": torch.zeros(4, 16, 16)}
    save_file({**model.state_dict(), **stale}, tmp_path / "model.safetensors")
    loaded = load_weights(str(tmp_path))
    images = images_for(loaded.spec)
    close(logits(loaded, images), model(pixel_values(images, loaded.spec)))


def test_a_size_that_is_no_multiple_of_the_patch_is_floored_as_transformers_does(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.SiglipVisionConfig(
        **sizes, num_attention_heads=4, image_size=18, patch_size=4
    )
    model = shaken(transformers.SiglipVisionModel(config))
    model.save_pretrained(tmp_path)
    weights = load_weights(str(tmp_path))
    images = images_for(weights.spec)
    padded = torch.nn.functional.pad(pixel_values(images, weights.spec), (0, 2, 0, 2))
    with torch.no_grad():
        close(features(weights, images, None), model(padded).pooler_output)


def test_a_timm_configuration_of_another_width_is_refused(tmp_path):
    export_weights(small(global_pool=False), "timm", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["model_args"].update(embed_dim=48, num_heads=2)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"has a width of 32.* of width 48.*model_args"):
        load_weights(str(tmp_path))
