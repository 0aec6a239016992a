"""SigLIP's vision tower in our ViT, and the summary of a ViT's blocks, against transformers."""

import pytest
import timm
import torch
import transformers
from support.weights import (
    TIMM_SIZES,
    close,
    features,
    hub_folder,
    images_for,
    logits,
    pixel_values,
    save_timm,
    small,
    small_dinov2,
    transformers_model,
)
from torch.nn import functional as F

from ipumae.core.models import build
from ipumae.core.planning.costs import segment_costs
from ipumae.core.weights import Weights, export_weights, load_weights
from ipumae.util.errors import UserError

SIGLIP = {"attention_pool": True, "global_pool": False, "gelu_type": "tanh"}


@torch.no_grad()
def assert_same_tower(weights, reference):
    images = images_for(weights.spec, 2)
    wanted = reference(pixel_values(images, weights.spec))
    close(features(weights, images, "cls"), wanted.pooler_output)
    close(features(weights, images, "mean"), wanted.last_hidden_state.mean(1))


@pytest.mark.hub
def test_the_published_model_equals_transformers():
    name = "google/siglip-base-patch16-224"
    reference = transformers.SiglipVisionModel.from_pretrained(hub_folder(name))
    weights = load_weights(name)
    assert (weights.spec.flat.mean, weights.spec.flat.crop_pct) == ((0.5,) * 3, 1)
    assert_same_tower(weights, reference)


def test_transformers_tower_comes_in_and_goes_out(tmp_path):
    reference = transformers_model("SiglipVisionModel")
    reference.save_pretrained(tmp_path / "in")
    weights = load_weights(tmp_path / "in")
    assert_same_tower(weights, reference)
    export_weights(weights, "transformers", tmp_path / "out")
    assert_same_tower(weights, transformers.AutoModel.from_pretrained(tmp_path / "out"))
    with pytest.raises(UserError, match="SigLIP has none"):
        weights.spec.changed(kind="mae")


@torch.no_grad()
def test_timms_layout_is_our_vit_too(tmp_path):
    reference = save_timm(tmp_path, "vit_base_patch16_siglip_224", sizes=TIMM_SIZES)
    weights = load_weights(tmp_path)
    images = images_for(weights.spec)
    assert weights.spec.is_vit and weights.spec.flat.attention_pool
    close(logits(weights, images), reference(pixel_values(images, weights.spec)))


@torch.no_grad()
@pytest.mark.parametrize(
    ("format", "fields"),
    [
        ("timm", SIGLIP),
        ("timm", {**SIGLIP, "pool": "mean"}),
        ("transformers", {**SIGLIP, "pool": "mean"}),
        ("timm", {"global_pool": False, "pool": "mean"}),
        ("transformers", {"global_pool": False, "pool": "mean"}),
    ],
)
def test_a_classifier_is_exported_and_read_back(format, fields, tmp_path):
    weights = small(**fields)
    export_weights(weights, format, tmp_path)
    images = images_for(weights.spec)
    values = pixel_values(images, weights.spec)
    if format == "timm":
        theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(values)
    else:
        theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)(
            values
        ).logits
    close(logits(weights, images), theirs)
    close(logits(load_weights(tmp_path), images), theirs)


@torch.no_grad()
@pytest.mark.parametrize("family", ["dinov2", "siglip"])
def test_a_summary_holds_the_statistics_of_transformers_hidden_states(family, tmp_path):
    if family == "dinov2":
        reference = small_dinov2(tmp_path, num_hidden_layers=6)
    else:
        (reference := transformers_model("SiglipVisionModel", num_hidden_layers=6)).save_pretrained(
            tmp_path
        )
    weights = load_weights(tmp_path)
    spec, images = weights.spec.changed(pool="summary"), images_for(weights.spec)
    theirs, wanted = reference(pixel_values(images, spec), output_hidden_states=True), []
    for block in (2, 3, 5, 6):
        tokens = F.layer_norm(theirs.hidden_states[block], (32,), eps=1e-6)
        tokens = theirs.last_hidden_state if block == 6 else tokens
        patches = tokens[:, -16:]
        wanted += [tokens[:, 0]] if family == "dinov2" else [theirs.pooler_output] * (block == 6)
        wanted += [patches.mean(1), patches.std(1, False), patches.amax(1), patches.amin(1)]
    close(features(Weights(spec, weights.tensors), images, None), torch.cat(wanted, dim=1))


def test_the_planner_counts_its_parameters():
    spec = small(**SIGLIP).spec
    counted = sum(cost.parameters for cost in segment_costs(spec))
    assert counted == sum(x.numel() for x in build(spec).parameters())
