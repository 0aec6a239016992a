"""timm's networks and the small CNN, as the network that is trained."""

import numpy as np
import pytest
import timm
import timm.optim
import torch
from support import PLAIN, events, faults, ipumae, losses, summary, tensors
from support.agreement import assert_identical, needs_fsdp
from support.processes import Job, commands
from support.small_runs import config_of, refusal, without_reports  # noqa: F401
from support.weights import (
    close,
    hub_folder,
    images_for,
    logits,
    pixel_values,
    save_timm,
    small_resnet,
)

from ipumae.api import load
from ipumae.core.backends.native.passes import synchronise_batch_norms
from ipumae.core.backends.optimizers import OptimizerSpec
from ipumae.core.models import build
from ipumae.core.weights import export_weights, load_weights
from ipumae.util.config.settings import Settings
from ipumae.util.config.spec import ModelSpec

FAMILIES = {
    "convnext_atto": {"depths": [1, 1, 1, 1], "dims": [8, 8, 16, 16]},
    "test_efficientnet": {},
    "swin_tiny_patch4_window7_224": {
        **{"img_size": 32, "window_size": 4, "embed_dim": 8},
        **{"depths": [2, 1], "num_heads": [1, 2]},
    },
}


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    small_resnet(folder := tmp_path_factory.mktemp("resnet"))
    return folder


def argv(data, output, *flags):
    shared = ("--data_path", data, "--output", output, "--epochs", 2, "--batch_size", 16, *PLAIN)
    return [str(word) for word in ("finetune", *shared, "--num_workers", 0, "--lr", 3e-3, *flags)]


def assert_exports_agree(run, folder, formats=("timm", "onnx")):
    import onnxruntime

    weights = load_weights(str(run))
    values = pixel_values(images := images_for(weights.spec), weights.spec)
    for format in formats:
        export_weights(weights, format, folder / format)
        if format == "timm":
            theirs = timm.create_model(f"local-dir:{folder / format}", pretrained=True).eval()(
                values
            )
        else:
            session = onnxruntime.InferenceSession(str(folder / "onnx" / "model.onnx"))
            theirs = session.run(["logits"], {"pixel_values": values.numpy()})[0]
        tolerance = max(1e-4, 1e-5 * abs(theirs).max().item())  # A solved head's logits are large.
        close(logits(weights, images), theirs, tolerance)
        close(logits(load_weights(str(folder / format)), images), theirs, tolerance)


@pytest.mark.hub
def test_the_published_resnet_equals_timm():
    hub_folder("timm/resnet18.a1_in1k")
    model = load("timm/resnet18.a1_in1k")
    reference = timm.create_model("resnet18.a1_in1k", True).eval()
    images = images_for(model.network.spec, 2)
    assert (model.spec.crop_pct, model.classes[0]) == (0.95, "tench, Tinca tinca")
    assert model.network.state_dict().keys() == reference.state_dict().keys()
    close(model.logits(images), reference(pixel_values(images, model.network.spec)))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_loads_trains_at_another_size_in_grey_and_exports(name, data, tmp_path):
    reference = save_timm(tmp_path / "start", name, sizes=FAMILIES[name])
    weights = load_weights(str(tmp_path / "start"))
    images = images_for(weights.spec, 1)
    close(logits(weights, images), reference(pixel_values(images, weights.spec)))
    flags = (
        "--finetune",
        tmp_path / "start",
        "--input_size",
        64,
        "--in_chans",
        1,
        "--max_steps",
        2,
    )
    assert ipumae(*argv(data, tmp_path / "run", *flags, "--drop_path", 0.1)) == 0
    assert_exports_agree(tmp_path / "run", tmp_path, ["timm"])


@pytest.mark.parametrize("start", ["resnet", "cnn"])
def test_batch_norm_and_dropout_resume_to_the_bit_and_export(start, resnet, data, tmp_path):
    flags = ("--finetune", resnet, "--no_solve_head") if start == "resnet" else ("--model", "cnn")
    flags += ("--ema_decay", 0.5, "--batch_size", 8, "--accum_iter", 2)
    whole, cut = (argv(data, tmp_path / name, *flags) for name in ("whole", "cut"))
    assert commands(whole, [*cut, "--max_steps", "3"]) == 0
    torch.manual_seed(5)
    assert commands(cut) == 0
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    last, mean = tensors(tmp_path / "whole"), tensors(tmp_path / "whole" / "ema.safetensors")
    norm = "bn1" if start == "resnet" else "blocks.0.norm"
    assert last[f"{norm}.num_batches_tracked"] == 16 + (start == "resnet")
    assert not torch.equal(last[f"{norm}.running_mean"], mean[f"{norm}.running_mean"])
    assert_exports_agree(tmp_path / "whole", tmp_path, ("timm", "onnx")[start == "cnn" :])


@pytest.mark.parametrize(
    "flags", [(), pytest.param(("--fsdp",), marks=[needs_fsdp, pytest.mark.slow])]
)
def test_two_ranks_equal_two_micro_batches_and_resume_to_the_bit(flags, resnet, data, tmp_path):
    shared = ("--finetune", resnet, "--batch_size", 8, "--global_batch_size", 16, "--no_solve_head")
    whole, cut = (argv(data, tmp_path / name, *shared, *flags) for name in ("whole", "cut"))
    job = Job(2, commands, whole, [*cut, "--max_steps", "3"], cut).succeed()
    assert "Warning" not in job.text
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    assert ipumae(*argv(data, tmp_path / "one", *shared)) == 0
    assert losses(tmp_path / "whole") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)


def test_frozen_layers_keep_their_statistics_and_a_skipped_update_keeps_all(
    resnet, data, tmp_path, monkeypatch
):
    faults.nan_loss(monkeypatch.setattr, {2})
    flags = ("--finetune", resnet, "--freeze_blocks", 2, "--no_solve_head")
    assert ipumae(*argv(data, tmp_path, *flags)) == 0
    before, after = load_weights(str(resnet)).tensors, tensors(tmp_path)
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"layer3", "layer4", "fc"}
    assert after["layer4.0.bn1.num_batches_tracked"] == 1 + 7


def test_a_solved_head_trains_under_the_statistics_that_it_was_solved_with(resnet, data, tmp_path):
    assert ipumae(*argv(data, tmp_path, "--finetune", resnet, "--solve_head")) == 0
    before, after = load_weights(str(resnet)).tensors, tensors(tmp_path)
    assert all(before[name].equal(after[name]) for name in before if "running_" in name)
    assert not before["bn1.weight"].equal(after["bn1.weight"])


@pytest.mark.parametrize("name", ["resnet10t", "test_convnext", "test_vit"])
def test_layer_decay_and_weight_decay_are_timms(name):
    network = build(
        ModelSpec.of("classifier", timm_model=name, input_size=(160, 160), classes=("a", "b"))
    )
    held = dict(network.named_parameters())
    declared = OptimizerSpec(
        Settings(layer_decay=0.5), list(held), network.layer_groups(), network.undecayed()
    )
    theirs = timm.optim.param_groups_layer_decay(
        network.model, 0.05, network.undecayed(), layer_decay=0.5
    )
    ours, theirs = (
        {
            id(p): (group["lr_scale"], group["weight_decay"])
            for group in groups
            for p in group["params"]
        }
        for groups in (declared.groups(held), theirs)
    )
    assert ours == theirs


def test_norms_are_synchronised_under_the_same_names(resnet):
    network = build(load_weights(str(resnet)).spec)
    names = list(network.state_dict())
    network.bn1.requires_grad_(False)
    synchronise_batch_norms(network, None)
    assert list(network.state_dict()) == names
    assert isinstance(network.model.bn1, torch.nn.SyncBatchNorm)
    assert (network.bn1.training, network.layer1[0].bn1.training) == (False, True)


def with_experts(*argvs):
    """Every ResNet gets a loss term of its own, and a layer that no image uses."""
    cls = timm.models.ResNet
    start = cls.__init__

    def with_idle_layer(self, *arguments, **options):
        start(self, *arguments, **options)
        self.idle = torch.nn.Linear(2, 2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cls, "__init__", with_idle_layer)
        patch.setattr(cls, "get_internal_loss", lambda x: x.fc.bias.square().sum(), raising=False)
        return commands(*argvs)


def test_a_models_own_loss_is_added_and_unused_layers_do_not_stall_ranks(data, tmp_path):
    flags = (
        "--model",
        "timm:test_resnet",
        "--batch_size",
        8,
        "--global_batch_size",
        16,
        "--epochs",
        1,
    )
    assert with_experts(argv(data, tmp_path / "one", *flags)) == 0
    for record in events(tmp_path / "one"):
        assert record["loss_internal"] > 0
        assert record["loss"] == pytest.approx(record["loss_ce"] + record["loss_internal"])
    Job(2, with_experts, argv(data, tmp_path / "two", *flags)).succeed()
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)


def test_the_cnn_learns_with_no_other_flag_and_embeds(data, tmp_path):
    assert (
        ipumae(
            "finetune", "--model", "cnn", "--data_path", data, "--output", tmp_path, "--epochs", 4
        )
        == 0
    )
    assert summary(tmp_path)["eval"]["acc1"] == 100
    found = load(tmp_path, input_size=20).embed(data / "val").features
    assert found.shape == (13, 96) and np.isfinite(found).all()


@pytest.mark.parametrize(("flags", "opt"), [((), "muon"), (("--rts",), "adamw")])
def test_the_cnn_takes_muon_unless_the_state_is_split(flags, opt, data, tmp_path):
    words = ("--model", "cnn", "--data_path", data, "--output", tmp_path, "--max_steps", 1)
    assert ipumae("finetune", *words, *flags) == 0
    assert config_of(tmp_path)["opt"] == opt


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("pretrain --model timm:resnet18", "--model mae_vit_small_patch16"),
        ("pretrain --finetune {resnet}", "pre-train it with --teacher"),
        ("finetune --model cnn --device ipu --dry_run", "--finetune facebook/dinov2-small"),
        ("finetune --model timm:resnet19", "Did you mean timm:resnet"),
        ("finetune --model timm:test_resnet --depth 3", "applies to our own ViT"),
        ("finetune --model timm:test_resnet --finetune {resnet}", "of another network"),
        ("finetune --model timm:test_convnext --input_size 8", "cannot take --input_size 8"),
        ("finetune --finetune {resnet} --freeze_blocks 9", "exceeds the 4 blocks"),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(command, words, resnet, data, tmp_path, capsys):
    flags = ("--data_path", data, "--output", tmp_path)
    assert words in refusal(capsys, *command.format(resnet=resnet).split(), *flags)
