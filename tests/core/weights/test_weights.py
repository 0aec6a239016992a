"""Our own files and run folders, and starting one model from another."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import os

import pytest
import torch
from support import ROOT
from support.weights import (
    GREY,
    close,
    features,
    images_for,
    logits,
    same_tensors,
    small,
    small_spec,
)

from ipumae.core.models import build
from ipumae.core.weights import Weights, adapt, load_weights, match_classes, save_weights
from ipumae.core.weights.classes import imagenet_names
from ipumae.core.weights.weights_file import encoder_of, with_plain_head
from ipumae.util.errors import UserError
from ipumae.util.io.tensorfile import read_header


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO, "ipumae")


def adapted(source, **fields):
    spec = source.spec.changed(**fields)
    tensors = adapt(source, spec, seed=5)
    build(spec, tensors)
    return Weights(spec, tensors)


@pytest.mark.parametrize("kind", ["mae", "classifier"])
def test_a_checkpoint_loads_as_its_weights(tmp_path, kind):
    weights = small(kind, **GREY, bands=(2,), file_bands=4, nodata=-9999.0, mlp_ratio=2.5)
    save_weights(tmp_path / "c", weights, {"step": 4}, {"state/moment": torch.ones(2) / 0})
    loaded = load_weights(str(tmp_path / "c"))
    assert loaded.spec == weights.spec
    assert same_tensors(loaded.tensors, weights.tensors)


def test_a_file_of_format_version_1_still_opens():
    weights = load_weights(str(ROOT / "tests" / "fixtures" / "weights-v1.safetensors"))
    assert (weights.spec.classes, weights.spec.flat.gelu_type) == (("cat", "dog", "émeu"), "tanh")
    ramp = torch.arange(8 * 12, dtype=torch.uint8).view(1, 8, 12, 1)
    close(logits(weights, ramp), [[-0.37712, -0.18050, 0.17809]])


@pytest.mark.parametrize("name", ["dinov2", "timm", "cnn"])
def test_a_file_of_format_version_2_still_opens(name):
    folder = ROOT / "tests" / "fixtures" / "weights-v2"
    weights = load_weights(str(folder / f"{name}.safetensors"))
    shape = weights.spec.preprocessing.image_shape
    ramp = (torch.arange(math.prod(shape)) % 251).to(torch.uint8).view(1, *shape)
    close(logits(weights, ramp), json.loads((folder / "logits.json").read_text())[name])


def test_files_with_a_regression_and_with_thresholds_still_open():
    folder = ROOT / "tests" / "fixtures" / "weights-v2"
    number, pair = (
        load_weights(str(folder / f"{x}.safetensors")) for x in ("regression", "thresholds")
    )
    ramp = torch.arange(8 * 8 * 3, dtype=torch.uint8).view(1, 8, 8, 3)
    value = number.spec.in_label_units(logits(number, ramp).numpy())
    assert (number.spec.classes, value.item()) == (
        ("age",),
        pytest.approx(999_999_999.93282, abs=1e-4),
    )
    assert (pair.spec.classes, pair.spec.flat.thresholds) == (("no", "yes"), (0.25,))


@pytest.mark.parametrize("name", ["dinov2", "siglip"])
def test_a_file_of_format_version_3_still_opens(name):
    folder = ROOT / "tests" / "fixtures" / "weights-v3"
    weights = load_weights(folder / f"{name}.safetensors")
    wanted = (folder / "logits.json").read_text()
    ramp = torch.arange(8 * 8 * 3, dtype=torch.uint8).view(1, 8, 8, 3)
    found = torch.cat([logits(x, ramp) for x in (weights, with_plain_head(weights))])
    close(found, json.loads(wanted)[name])
    assert weights.trained_on.tolist() == [5, 2**64 - 1]
    assert with_plain_head(weights).spec.flat.thresholds == (0.3,)
    assert read_header(folder / f"{name}.safetensors")["format_version"] == 3


@pytest.mark.parametrize(
    ("header", "tensors", "message"),
    [
        ({"format_version": 5}, {}, "Upgrade ipumae"),
        ({"model": {"kind": "mae", "novelty": 1}}, {}, "novelty"),
        ({}, {"head.bias": torch.tensor([0, float("nan"), 0])}, "head.bias holds NaN"),
        ({}, {"head.bias": torch.zeros(4)}, r"head.bias has shape \(4,\)"),
        ({}, {"stray": torch.zeros(4)}, "holds stray"),
    ],
)
def test_bad_files_are_refused(tmp_path, header, tensors, message):
    save_weights(tmp_path / "w", small(), header, tensors)
    with pytest.raises(UserError, match=message):
        load_weights(str(tmp_path / "w"))


def test_damage_to_the_signature_does_not_make_our_file_a_foreign_one(tmp_path):
    path = tmp_path / "w.safetensors"
    save_weights(path, small())
    path.write_bytes(path.read_bytes().replace(b"ipumae", b"ipumaf"))
    with pytest.raises(UserError, match="damaged"):
        load_weights(str(path))


@pytest.mark.parametrize("states_its_step", [True, False])
def test_a_run_folder_means_its_best_else_its_latest(tmp_path, caplog, states_its_step):
    def save(name, step):
        header = {"step": step} if states_its_step else {}
        save_weights(tmp_path / name, small(nodata=step), header)
        os.utime(tmp_path / name, (0, 100 - step if states_its_step else step))
        return tmp_path / name

    def chosen():
        return load_weights(str(tmp_path)).spec.flat.nodata

    with pytest.raises(UserError, match="holds no weights"):
        chosen()
    save("checkpoints/step-00000001.safetensors", 1)
    assert chosen() == 1
    save("model.safetensors", 2)
    assert chosen() == 2
    save("checkpoints/step-00000003.safetensors", 3)
    newest = save("checkpoints/step-00000004.safetensors", 4)
    assert chosen() == 4
    os.truncate(newest, 5000)
    assert chosen() == 3
    assert f"Passing over {newest}" in caplog.text
    save("best.safetensors", 0)
    assert chosen() == 0


def test_pretraining_starts_from_a_full_file_or_an_encoder(caplog):
    full = small("mae")
    assert same_tensors(adapt(full, full.spec, 5), full.tensors)
    assert "new:" not in caplog.text
    encoder = encoder_of(full)
    expected = {**build(full.spec, seed=5).state_dict(), **encoder.tensors}
    assert same_tensors(adapt(encoder, full.spec, 5), expected)
    assert "new: mask_token, decoder_pos_embed, decoder_embed, decoder_blocks" in caplog.text


@pytest.mark.parametrize("global_pool", [True, False])
def test_finetuning_keeps_the_encoder_and_starts_a_head(caplog, global_pool):
    source = small("mae")
    tensors = adapt(source, small_spec(global_pool=global_pool), 5)
    kept = {name for name in tensors if name in source.tensors}
    assert all(torch.equal(tensors[name], source.tensors[name]) for name in kept)
    new = {name.partition(".")[0] for name in tensors.keys() - kept}
    assert new == ({"fc_norm", "head"} if global_pool else {"head"})
    assert tensors["head.weight"].std().item() == pytest.approx(2e-5, rel=0.25)
    assert "decoder_blocks" in caplog.text.partition("dropped:")[2]


@pytest.mark.parametrize(
    "field",
    [
        {"embed_dim": 16},
        {"depth": 1},
        {"depth": 3},
        {"num_heads": 2},
        {"patch_size": 8},
        {"mlp_ratio": 2},
        {"decoder_num_heads": 4},
        {"decoder_depth": 1},
    ],
    ids=str,
)
def test_another_architecture_is_an_error(field):
    with pytest.raises(UserError, match=f"{next(iter(field))} is .* in the weights"):
        adapted(small("mae"), **field)


def test_guessed_heads_may_be_corrected():
    source = dataclasses.replace(small(), guessed=frozenset({"num_heads"}))
    assert same_tensors(adapted(source, num_heads=2).tensors, source.tensors)


def test_a_missing_tensor_is_an_error():
    source = small()
    del source.tensors["blocks.1.mlp.fc2.bias"]
    with pytest.raises(UserError, match=r"lacks blocks\.1\.mlp\.fc2\.bias"):
        adapted(source)


@pytest.mark.parametrize("size", [(32, 16), (24, 40), (4, 8)])
def test_positions_are_resized_from_the_stored_grid(size):
    from timm.layers import resample_abs_pos_embed

    source = small("mae", input_size=(16, 32), mask_ratio=0.5)
    result = adapted(source, input_size=size)
    for name in ("pos_embed", "decoder_pos_embed"):
        table = source.tensors[name]
        expected = resample_abs_pos_embed(table, result.spec.grid, (4, 8), antialias=False)
        close(result.tensors[name], expected, 1e-6)


@pytest.mark.parametrize(("old", "new"), [(3, 1), (1, 3), (3, 13), (4, 3)])
def test_a_grey_image_keeps_its_features_across_channel_counts(old, new):
    def fields(count):
        return {"in_chans": count, "mean": (0.3,) * count, "std": (0.4,) * count}

    source, grey = small("mae", **fields(old)), images_for(small_spec(**GREY))
    result = adapted(source, **fields(new))
    close(
        *(features(w, grey.repeat(1, 1, 1, w.spec.flat.in_chans), "mean") for w in (result, source))
    )


def test_the_decoder_predicts_the_new_channels():
    source = small("mae")
    batch = {"images": images_for(small_spec(**GREY)), "order": torch.arange(16).repeat(3, 1)}
    source = adapted(source, mean=(0.3,) * 3, std=(0.4,) * 3)
    grey = adapted(source, **GREY)
    colour = {**batch, "images": batch["images"].repeat(1, 1, 1, 3)}
    expected = build(source.spec, source.tensors).predictions()(colour).unflatten(2, (16, 3))
    close(build(grey.spec, grey.tensors).predictions()(batch), expected.mean(3))


def test_selected_bands_keep_their_own_filters():
    source = small(in_chans=6, mean=(0.5,) * 6, std=(0.5,) * 6)
    result = adapted(source, in_chans=2, mean=(0, 0), std=(1, 1), bands=(5, 2), file_bands=6)
    name = "patch_embed.proj.weight"
    assert torch.equal(result.tensors[name], source.tensors[name][:, [5, 2]])


@pytest.mark.parametrize(
    ("old", "change", "rows"),
    [
        (("a", "b", "c"), {"classes": ("c", "a", "b")}, [2, 0, 1]),
        (("0", "1", "2"), {"classes": ("x", "y", "z")}, [0, 1, 2]),
        (("a", "b", "c"), {"classes": ("x", "y", "z")}, None),
        (("a", "b", "c"), {"classes": ("a", "b")}, None),
        (tuple(map(str, range(1000))), {"classes": tuple("01234")}, None),
        (("a", "b", "c"), {"global_pool": False}, None),
    ],
)
def test_a_head_is_kept_only_where_it_means_the_same(caplog, old, change, rows):
    source = small(classes=old)
    result = adapted(source, **change)
    assert ("Replacing the head" in caplog.text) == (rows is None)
    if rows is None:
        assert torch.equal(result.tensors["head.weight"], build(result.spec, seed=5).head.weight)
    else:
        images = images_for(source.spec)
        close(logits(result, images), logits(source, images)[:, rows], 1e-6)


def test_imagenet_is_matched_by_id_or_word_despite_its_two_cranes():
    from timm.data import ImageNetInfo

    names, ids = imagenet_names(1000), ImageNetInfo().label_names()
    assert len(set(names)) == 1000
    assert match_classes(names, ids, "it") == list(range(1000))
    assert match_classes(ids, ["goldfish"], "it") == [1]
    assert match_classes(names, ["Great_White_Shark", "tench"], "it") == [2, 0]
    with pytest.raises(UserError, match="no one class for 'unicorn'"):
        match_classes(names, ["tench", "unicorn"], "it")
