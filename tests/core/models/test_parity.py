"""Our networks against transformers, timm and plain formulas, in float32."""

from __future__ import annotations

import itertools
import math

import pytest
import torch
from support.agreement import needs_zen
from support.weights import (
    GREY,
    close,
    hub_folder,
    images_for,
    logits,
    noise_for,
    pixel_values,
    small,
    small_spec,
    timm_vit,
    transformers_model,
)

from ipumae.core.backends.native import zen
from ipumae.core.models import build
from ipumae.core.models.kernels import Kernels
from ipumae.core.models.vit.patches import sincos_positions
from ipumae.core.weights import load_weights
from ipumae.core.weights.formats.transformers_names import to_ours

KERNELS = {
    "plain": Kernels(),
    "fused": Kernels(fused_attention=True),
    "composed": Kernels(composed_gelu=True, spread_mask_tokens=True),
    "skipping": Kernels(skip_dropped=True, shared_mask_tokens=True),
}


def with_zen(network):
    KERNELS["skipping"].apply(network)
    zen.install(network)


ZEN = pytest.param(with_zen, id="zen", marks=needs_zen)
every_kernel = pytest.mark.parametrize(
    "kernels", [*(pytest.param(value.apply, id=name) for name, value in KERNELS.items()), ZEN]
)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def close_gradients(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        # Small gradients are held to their own scale, or 1e-4 would pass anything.
        close(ours[name], gradient, min(1e-4, 2e-3 * gradient.abs().max().item()))


def compare_maes(weights, reference, kernels, rows):
    spec = weights.spec
    images, noise = images_for(spec, rows), noise_for(spec, rows)
    theirs = reference(pixel_values(images, spec), noise=noise)
    theirs.loss.backward()

    network = build(spec, weights.tensors)
    kernels(network)
    batch = {"images": images, "order": noise.argsort(1)}
    loss = network.row_losses()(batch).mean()
    loss.backward()
    close(loss, theirs.loss)
    masked = batch["order"][:, spec.visible_patches :, None]
    with torch.no_grad():
        close(network.predictions()(batch), theirs.logits.take_along_dim(masked, 1))
    expected = to_ours({n: g for n, g in gradients(reference).items() if "pos" not in n})
    close_gradients(gradients(network), expected)


@every_kernel
@pytest.mark.parametrize(("gelu", "norm_pix"), [("gelu", True), ("gelu_pytorch_tanh", False)])
def test_a_small_mae_equals_transformers(tmp_path, gelu, norm_pix, kernels):
    config = {"hidden_act": gelu, "norm_pix_loss": norm_pix, "mask_ratio": 0.7}
    reference = transformers_model("ViTMAEForPreTraining", **config)
    reference.save_pretrained(tmp_path)
    compare_maes(load_weights(str(tmp_path)), reference, kernels, rows=3)


@pytest.mark.hub
@pytest.mark.parametrize("kernels", [pytest.param(Kernels().apply, id="plain"), ZEN])
def test_the_published_mae_equals_transformers(kernels):
    from transformers import ViTMAEForPreTraining

    reference = ViTMAEForPreTraining.from_pretrained(hub_folder("facebook/vit-mae-base"))
    compare_maes(load_weights("facebook/vit-mae-base"), reference, kernels, rows=1)


@pytest.mark.hub
def test_the_published_vit_equals_transformers():
    from transformers import ViTForImageClassification

    reference = ViTForImageClassification.from_pretrained(hub_folder("google/vit-base-patch16-224"))
    weights = load_weights("google/vit-base-patch16-224")
    spec, images = weights.spec, images_for(weights.spec, 1)
    assert (spec.flat.mean, spec.flat.crop_pct, spec.flat.interpolation) == (
        (0.5,) * 3,
        1,
        "bilinear",
    )
    assert spec.classes[:500] == tuple(reference.config.id2label[i] for i in range(500))
    with torch.no_grad():
        close(logits(weights, images), reference(pixel_values(images, spec)).logits)


@every_kernel
@pytest.mark.parametrize("global_pool", [True, False])
@pytest.mark.parametrize("fields", [{}, {"gelu_type": "tanh", "input_size": (8, 20), **GREY}])
def test_a_small_classifier_equals_timm(fields, global_pool, kernels):
    weights = small(global_pool=global_pool, **fields)
    spec, images = weights.spec, images_for(weights.spec)
    network, reference = build(spec, weights.tensors), timm_vit(spec)
    kernels(network)
    reference.load_state_dict(weights.tensors)
    ours, theirs = network.logits()({"images": images}), reference(pixel_values(images, spec))
    close(ours, theirs, 1e-5)  # Tight enough to tell the two GELUs apart.
    close(network.logits()({"images": images / 255}), theirs, 1e-5)
    for output in (ours, theirs):
        output.log_softmax(1).diagonal().mean().backward()
    close_gradients(gradients(network), gradients(reference))


@every_kernel
@pytest.mark.parametrize("global_pool", [True, False])
def test_drop_path_scales_each_branch_of_each_row(global_pool, kernels):
    weights = small(global_pool=global_pool)
    spec, images = weights.spec, images_for(weights.spec)
    network, reference = build(spec, weights.tensors), timm_vit(spec)
    kernels(network)
    reference.load_state_dict(weights.tensors)
    # [rows, blocks, branches]. One branch is dropped for every row.
    keep = torch.tensor([[[0, 0], [2, 0]], [[1.25, 0], [0, 2]], [[1.25, 0], [2, 2]]])

    x = reference.patch_embed(pixel_values(images, spec))
    x = torch.cat([reference.cls_token.expand(3, 1, -1), x], 1) + reference.pos_embed
    for index, block in enumerate(reference.blocks):
        x = x + keep[:, index, 0, None, None] * block.attn(block.norm1(x))
        x = x + keep[:, index, 1, None, None] * block.mlp(block.norm2(x))
    theirs = reference.forward_head(reference.norm(x))
    ours = network.logits()({"images": images, "drop_path": keep})
    close(ours, theirs, 1e-5)
    for output in (ours, theirs):
        output.square().mean().backward()
    close_gradients(gradients(network), gradients(reference))


def test_the_position_table_is_the_papers():
    table = sincos_positions((3, 5), 16)[0]
    assert not table[0].any()
    for row, column in itertools.product(range(3), range(5)):
        expected = [
            wave(place / 10000 ** (index / 4))
            for place in (column, row)
            for wave in (math.sin, math.cos)
            for index in range(4)
        ]
        close(table[1 + row * 5 + column], expected, 1e-6)


@pytest.mark.hub
def test_the_position_tables_are_those_of_the_published_mae():
    from safetensors import safe_open

    with safe_open(str(hub_folder("facebook/vit-mae-base") / "model.safetensors"), "pt") as file:
        for name in ("vit.embeddings.position_embeddings", "decoder.decoder_pos_embed"):
            table = file.get_tensor(name)
            close(sincos_positions((14, 14), table.shape[-1]), table, 1e-5)


def test_the_start_is_the_papers():
    spec = small_spec("mae", embed_dim=256, decoder_embed_dim=256, depth=1, decoder_depth=1)
    for name, tensor in build(spec).state_dict().items():
        if name.endswith("_token"):
            assert tensor.std().item() == pytest.approx(0.02, rel=0.2), name
        elif name.endswith("pos_embed"):
            assert torch.equal(tensor, sincos_positions(spec.grid, 256))
        elif tensor.ndim == 1:
            assert tensor.eq(name.endswith(".weight")).all(), name
        else:  # Xavier's uniform, with the patch projection taken as a matrix.
            bound = math.sqrt(6 / (len(tensor) + tensor[0].numel()))
            assert tensor.abs().max().item() == pytest.approx(bound, rel=0.01), name
            assert tensor.std().item() == pytest.approx(bound / math.sqrt(3), rel=0.03), name
