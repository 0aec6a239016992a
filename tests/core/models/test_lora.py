"""LoRA: its formula, what it trains and stores, and the IPU."""

# ruff: noqa: F811  (fixtures are imported by name)

import pytest
import torch
from support import PLAIN, events, ipumae, losses, tensors
from support.agreement import assert_identical
from support.ipu import compiled, poptorch  # noqa: F401
from support.processes import Job, commands
from support.small_runs import refusal, without_reports  # noqa: F401
from support.weights import close, images_for, logits, save_timm, small, small_resnet

from ipumae.core.models import build
from ipumae.core.models.freezing import freeze
from ipumae.core.models.lora import merged
from ipumae.core.weights import Weights, export_weights, load_weights
from ipumae.util.config.settings import Settings
from ipumae.util.io.run_folder import checkpoints_in


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starts")
    fields = {"layer_scale": True, "registers": 2, "gated_mlp": True, "global_pool": False}
    export_weights(small(**fields, classes=()), "timm", folder / "dinov2")
    small_resnet(folder / "resnet")
    save_timm(folder / "beit", "beit_base_patch16_224", img_size=16)
    return folder


def argv(task, start, data, output, flags=""):
    words = f"{task} --finetune {start} --data_path {data} --output {output} --lora_rank 2"
    words += " --epochs 2 --global_batch_size 16 --lr 3e-3 --opt_eps 1e-6 --num_workers 0"
    return [*words.split(), *PLAIN, *flags.split()] + ["--decoder_depth", "1"] * (
        task == "pretrain"
    )


@pytest.mark.parametrize("name", ["resnet", "beit", "vit"])
def test_the_merged_network_computes_what_the_adapted_one_does(name, starts):
    weights = small(global_pool=False) if name == "vit" else load_weights(str(starts / name))
    network, images = build(weights.spec, weights.tensors), images_for(weights.spec)
    freeze(network, Settings(lora_rank=2))
    before = logits(weights, images)
    close(network.eval().logits()({"images": images}), before, 1e-6)
    for _, b in (x for x in network.named_parameters() if x[0].endswith("lora_b")):
        b.data.normal_(std=0.2)
    after = network.logits()({"images": images})
    assert (after - before).abs().max() > 1e-2
    close(after, logits(Weights(weights.spec, merged(network.state_dict())), images))


@pytest.mark.parametrize(
    ("task", "name", "flags", "whole"),
    [
        ("finetune", "dinov2", "", {"head"}),
        ("finetune", "dinov2", "--lora_full_blocks 1", {"blocks.1", "norm", "head"}),
        ("finetune", "resnet", "--ema_decay 0.9", {"fc"}),
        ("pretrain", "dinov2", "", {"decoder", "mask"}),
    ],
)
def test_only_adapters_train_and_a_resume_is_bit_identical(
    task, name, flags, whole, starts, data, tmp_path
):
    straight, cut = (argv(task, starts / name, data, tmp_path / x, flags) for x in ("whole", "cut"))
    assert commands(straight, [*cut, "--max_steps", "3"], cut) == 0
    assert_identical(tmp_path / "cut", tmp_path / "whole")

    def part(name):
        return name[:8] if name.startswith("blocks") else name.replace("_", ".").split(".")[0]

    stored = tensors(checkpoints_in(tmp_path / "whole")[-1])
    trained = {key.split("/")[3] for key in stored if key.endswith("/exp_avg")}
    assert {part(x) for x in trained if "lora" not in x} == whole
    adapted = {x.replace("lora_a", "weight") for x in trained if x.endswith("lora_a")}
    before, after = load_weights(str(starts / name)).tensors, tensors(tmp_path / "whole")
    assert adapted and not any("lora" in x for x in after)
    for key in (key for key in before if part(key) not in whole):
        change = (after[key] - before[key]).double()
        rank = torch.linalg.matrix_rank(change.flatten(1), atol=1e-6) if key in adapted else 0
        assert 0 < rank <= 2 if key in adapted else not change.any(), key


def test_two_ranks_agree_with_one(starts, data, tmp_path):
    one, two = (
        argv("finetune", starts / "dinov2", data, tmp_path / x, "--solve_head") for x in "12"
    )
    assert commands(one) == 0
    Job(2, commands, [*two, "--rts"]).succeed()
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), abs=1e-4)


@pytest.mark.parametrize("task", ["finetune", "pretrain"])
def test_dinov2_with_adapters_matches_the_cpu_on_the_ipu(task, compiled, starts, data, tmp_path):
    cpu, ipu = (argv(task, starts / "dinov2", data, tmp_path / x) for x in ("cpu", "ipu"))
    ipu += ["--device", "ipu", "--ipus", "2", "--batch_size", "2"]
    assert commands(cpu, [*ipu, "--max_steps", "4"], ipu) == 0
    assert losses(tmp_path / "ipu") == pytest.approx(losses(tmp_path / "cpu"), abs=1e-4)
    found, wanted = (events(tmp_path / x, "eval")[-1]["loss"] for x in ("ipu", "cpu"))
    assert found == pytest.approx(wanted, abs=1e-4)
    assert compiled[-1].training and compiled[-1].travelling == set()


def test_adapters_need_something_to_adapt(starts, data, tmp_path, capsys):
    flags = ("--data_path", data, "--output", tmp_path, "--lora_rank", 2)
    assert "random backbone" in refusal(capsys, "finetune", *flags)
    start = ("--finetune", starts / "dinov2", "--lora_full_blocks", 2)
    assert "no layer to adapt" in refusal(capsys, "finetune", *flags, *start)
    assert ipumae("finetune", *flags, *start[:2], "--linear_probe") == 2


@pytest.mark.skipif(torch.__version__ < "2.5", reason="--compile needs a newer torch")
@pytest.mark.slow
def test_compiled_adapters_train_behind_a_frozen_block(starts, data, tmp_path, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **more: compile(f, backend="aot_eager", **more))
    for name in ("compile", "no_compile"):
        words = argv("finetune", starts / "dinov2", data, tmp_path / name)
        assert ipumae(*words, "--freeze_blocks", 1, "--lora_full_blocks", 0, f"--{name}") == 0
    ours, eager = (
        tensors(tmp_path / x)["blocks.1.attn.qkv.weight"] for x in ("compile", "no_compile")
    )
    before = load_weights(str(starts / "dinov2")).tensors["blocks.1.attn.qkv.weight"]
    assert (ours - eager).norm() < 0.01 * (eager - before).norm()


def test_an_adapter_that_gets_no_gradient_is_an_error(starts, data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.Linear, "register_forward_hook", lambda *_: None)
    assert ipumae(*argv("finetune", starts / "dinov2", data, tmp_path)) == 1
    assert "lora_a is to be trained, and it got no gradient" in (tmp_path / "log.txt").read_text()
