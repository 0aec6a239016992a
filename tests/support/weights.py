"""Small models with no tensor left at a trivial value, and ways to run them."""

from __future__ import annotations

import pytest
import torch

from ipumae.core.models import build
from ipumae.core.weights import Weights
from ipumae.core.weights.remote import hub_files
from ipumae.util.config.spec import ModelSpec

CLASSES = ("cat", "dog", "émeu")
GREY = {"in_chans": 1, "mean": (0.3,), "std": (0.4,)}


def small_spec(kind="classifier", **fields):
    sizes = {"input_size": (16, 16), "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4}
    if kind == "mae":
        sizes.update(decoder_embed_dim=16, decoder_depth=2, decoder_num_heads=2)
    else:
        sizes.update(classes=CLASSES)
    return ModelSpec.of(kind, **{**sizes, **fields})


def shaken(model, seed=0):
    """Zero biases and unit norms would hide a tensor that went to the wrong place."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def small(kind="classifier", **fields):
    spec = small_spec(kind, **fields)
    return Weights(spec, dict(shaken(build(spec, seed=99)).state_dict()))


def images_for(spec, rows=3):
    shape = (rows, *spec.flat.input_size, spec.flat.in_chans)
    generator = torch.Generator().manual_seed(1)
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8)


def pixel_values(images, spec):
    """What other tools take: normalised floats, channels first."""
    return ((images / 255 - torch.tensor(spec.flat.mean)) / torch.tensor(spec.flat.std)).permute(
        0, 3, 1, 2
    )


def noise_for(spec, rows=3):
    """transformers masks by sorting noise, so its argsort is our `order`."""
    return torch.rand(rows, spec.patches, generator=torch.Generator().manual_seed(2))


@torch.no_grad()
def logits(weights, images):
    return build(weights.spec, weights.tensors).eval().logits()({"images": images})


@torch.no_grad()
def features(weights, images, pool):
    return build(weights.spec, weights.tensors).eval().features(pool)({"images": images})


def close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, torch.as_tensor(theirs), atol=tolerance, rtol=0)


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def timm_vit(spec, **more):
    from timm.models.vision_transformer import VisionTransformer

    sizes = ("patch_size", "in_chans", "embed_dim", "depth", "num_heads")
    return VisionTransformer(
        img_size=spec.flat.input_size,
        num_classes=len(spec.classes),
        global_pool="avg" if spec.flat.global_pool else "token",
        act_layer="gelu_tanh" if spec.flat.gelu_type == "tanh" else "gelu",
        **{name: getattr(spec.flat, name) for name in sizes},
        **more,
    ).eval()


def transformers_model(name, **config):
    import transformers

    cls = getattr(transformers, name)
    sizes = {"image_size": 16, "patch_size": 4, "hidden_size": 32, "intermediate_size": 64}
    sizes.update(num_hidden_layers=2, num_attention_heads=4)
    if "MAE" in name:
        sizes.update(decoder_hidden_size=16, decoder_intermediate_size=32)
        sizes.update(decoder_num_hidden_layers=2, decoder_num_attention_heads=2)
    torch.manual_seed(0)
    return shaken(cls(cls.config_class(**{**sizes, **config})))


def hub_folder(name):
    """The downloaded model's folder. Only the hub's own client can make the test skip."""
    import huggingface_hub as hub

    files = ("config.json", "model.safetensors")
    if not all(isinstance(hub.try_to_load_from_cache(name, file), str) for file in files):
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "model.safetensors"))
        except (TypeError, AttributeError):  # The probe itself is at fault.
            raise
        except Exception as error:  # The client's HTTP library changes with its version.
            pytest.skip(f"the hub is out of reach, and {name} is not in its cache: {error}")
    return hub_files(name)("model.safetensors").parent


TIMM_SIZES = {"img_size": [16, 24], "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4}


def save_timm(
    folder, name="vit_tiny_patch16_224", classes=3, config=None, sizes=TIMM_SIZES, **arguments
):
    import timm
    from timm.models._hub import save_for_hf

    arguments = {**sizes, **arguments}
    model = shaken(timm.create_model(name, num_classes=classes, **arguments))
    save_for_hf(model, folder, config, arguments, safe_serialization=True)
    return model


RESNET = {"channels": [4, 8, 8, 16], "stem_width": 4, "drop_rate": 0.3}


def small_resnet(folder, classes=3):
    """With batch norms that have seen data, and dropout."""
    from timm.models._hub import save_for_hf

    torch.manual_seed(0)
    model = save_timm(folder, "resnet10t", classes, sizes=RESNET).train()
    model(torch.randn(8, 3, 32, 32))
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    save_for_hf(model, folder, None, RESNET, safe_serialization=True)
    return model.eval()


def small_dinov2(folder, name="Dinov2Model", **config):
    """Stored at 32 pixels, and fed at 16."""
    import transformers

    model = transformers_model(name, image_size=32, **config)
    model.save_pretrained(folder)
    crop = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    transformers.BitImageProcessor(**crop).save_pretrained(folder)
    return model
