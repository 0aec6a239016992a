from __future__ import annotations

import pytest
import torch
from support.weights import GREY, close, hub_folder, images_for, logits, small, small_spec
from torch.nn import functional as F

from ipumae.core.weights import export_weights, load_teacher, save_weights
from ipumae.util.errors import UserError


def teacher_of(tmp_path, weights, student):
    save_weights(tmp_path / "t.safetensors", weights)
    return load_teacher(str(tmp_path / "t.safetensors"), student)


def resized(images, size, mode):
    return F.interpolate((images / 255).permute(0, 3, 1, 2), size, mode=mode, antialias=True)


def timm_logits(model, images):
    config = model.pretrained_cfg
    mean, std = (torch.tensor(config[name])[:, None, None] for name in ("mean", "std"))
    pixels = resized(images, config["input_size"][1:], config["interpolation"])
    return model.eval()((pixels - mean) / std)


@pytest.mark.parametrize("format", [None, "timm", "transformers"])
@pytest.mark.parametrize("size", [(16, 16), (8, 40)])
def test_our_teacher_resizes_and_picks_classes_by_name(tmp_path, size, format):
    weights = small(mean=(0.1, 0.5, 0.9), interpolation="bilinear")
    student = small_spec(input_size=size, classes=("émeu", "Cat"))
    if format:
        export_weights(weights, format, tmp_path)
        teacher = load_teacher(str(tmp_path), student)
    else:
        teacher = teacher_of(tmp_path, weights, student)
    images = images_for(student)
    expected = logits(weights, resized(images, (16, 16), "bilinear").permute(0, 2, 3, 1))
    close(teacher(images), expected[:, [2, 0]])
    close(teacher(images / 255), expected[:, [2, 0]])


@pytest.mark.parametrize(
    ("theirs", "ours", "convert"),
    [
        ({}, GREY, lambda x: x.repeat(1, 1, 1, 3)),
        (GREY, {}, lambda x: 0.299 * x[..., :1] + 0.587 * x[..., 1:2] + 0.114 * x[..., 2:]),
        (
            {**GREY, "bands": (2,), "file_bands": 9},
            {"bands": (7, 2, 1), "file_bands": 9},
            lambda x: x[..., 1:2],
        ),
    ],
)
def test_channels_are_converted(tmp_path, theirs, ours, convert):
    weights, student = small(**theirs), small_spec(**ours)
    images = images_for(student) / 255
    close(teacher_of(tmp_path, weights, student)(images), logits(weights, convert(images)))


def test_a_timm_convnet_stays_frozen_and_is_matched_by_count(tmp_path):
    import timm
    from timm.models._hub import save_for_hf

    model = timm.create_model("test_resnet", num_classes=3)
    save_for_hf(model, tmp_path, safe_serialization=True)
    student, before = small_spec(), torch.get_rng_state()
    teacher, images = load_teacher(str(tmp_path), student), images_for(student)
    assert torch.equal(torch.get_rng_state(), before)
    torch.nn.Sequential(teacher).train()
    assert not any(module.training for module in teacher.modules())
    assert not any(parameter.requires_grad for parameter in teacher.parameters())
    output = teacher((images / 255).requires_grad_())
    assert not output.requires_grad
    close(output, timm_logits(model, images))
    with torch.autocast("cpu", torch.bfloat16):
        assert teacher(images).dtype == torch.float32


def test_a_teacher_never_reads_a_value_on_the_host(tmp_path):
    student = small_spec(input_size=(8, 8), **GREY)
    teacher = teacher_of(tmp_path, small(), student).to("meta")  # Such tensors have no values.
    assert teacher(images_for(student).to("meta")).shape == (3, 3)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({"kind": "mae"}, {}, "has no classes"),
        ({}, {"classes": ("cat", "dog", "yak")}, "no one class for 'yak'"),
        ({"classes": ("0", "1", "2", "3")}, {"classes": ("0", "1")}, "4 classes with no names"),
        ({}, {"in_chans": 2, "mean": (0, 0), "std": (1, 1)}, "takes 3 channels"),
        ({"bands": (0, 1, 2), "file_bands": 9}, {"bands": (1, 2, 3)}, "reads bands"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(tmp_path, theirs, ours, message):
    with pytest.raises(UserError, match=message):
        teacher_of(tmp_path, small(**theirs), small_spec(**ours))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "resnet18.a1_in1k"])
def test_a_teacher_from_the_hub(name):
    import timm

    folder = hub_folder("timm/resnet18.a1_in1k")
    student = small_spec(classes=("goldfish", "tench", "zebra"))
    images, model = images_for(student, 1), timm.create_model(f"local-dir:{folder}", True)
    close(load_teacher(name, student)(images), timm_logits(model, images)[:, [1, 0, 340]])
