"""Every program that goes to the IPU uses operators that PopTorch lowers, and stays in fp16."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

from pathlib import Path

import pytest
import torch
from support import ROOT, ipumae
from support.ipu import poptorch, run
from support.weights import small
from torch.utils._python_dispatch import TorchDispatchMode

from ipumae.core.backends.ipu.backend import _IpuEvaluator
from ipumae.core.backends.ipu.device_sharing import Turns
from ipumae.core.models.vit.layers import Block, Mlp
from ipumae.core.weights import save_weights

_LINES = (ROOT / "tests" / "fixtures" / "poptorch-aten-ops.txt").read_text().splitlines()
LOWERED = {line for line in _LINES if not line.startswith("#")}
#: On the IPU, torch builds these from other operators or from constants.
FALSE_ALARMS = {"_to_copy", "lift_fresh", "scalar_tensor", "empty_like", "new_empty", "rand_like"}
BASE = "--device ipu --ipus 2 --batch_size 2 --gradient_accumulation_count 7 --compile_only"
CASES = [
    ("pretrain", "--drop_path 0.1 --probe_data {data}"),
    ("pretrain", "--no_norm_pix_loss --gelu_type tanh --pixel_type float32"),
    ("finetune", "--drop_path 0.1 --mixup 0.8 --loss_weight log"),
    ("finetune", "--cls_token --loss baikal --gelu_type tanh"),
    ("finetune", "--finetune {dinov2} --lora_rank 2"),
    ("pretrain", "--finetune {dinov2} --lora_rank 2"),
    ("finetune", "--pool grid"),
    ("finetune", "--finetune {siglip} --lora_rank 2"),
    ("finetune", "--eval --resume {summary}"),
    ("pretrain", "--contrast_weight 0.1 --adversarial_weight 0.1 --replica 2 --drop_path 0.1"),
    ("finetune", "--unlabelled {data} --drop_path 0.1"),
    ("pretrain", "--teacher {dinov2} --teacher_size 24 --contrast_weight 0.1 --probe_data {data}"),
    ("finetune", "--loss bce --pos_weight 2"),
    ("finetune", "--linear_probe --opt sgd"),
    ("finetune", "--regression --generated_data --mixup 0.8"),
    ("finetune", "--data_path {table} --val_split 0.25"),
    ("finetune", "--data_path {table} --val_split 0.25 --loss baikal"),
    ("finetune", "--data_path {table} --val_split 0.25 --multi_label"),
]
on_the_sdks_torch = pytest.mark.skipif(
    not torch.__version__.startswith("2.0."), reason="newer torch decomposes differently"
)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.matmul_types = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if str(op).startswith("aten."):
            self.names.add(name)
        if name in ("mm", "addmm", "bmm"):
            self.matmul_types.update(x.dtype for x in args if isinstance(x, torch.Tensor))
        # These two would pass by name: a mask's shape is not static, and that GELU becomes tanh.
        if name == "index" and any(x is not None and x.dtype == torch.bool for x in args[1]):
            self.names.add("index by mask")
        if name == "gelu" and (kwargs or {}).get("approximate") != "tanh":
            self.names.add("exact gelu")
        return op(*args, **(kwargs or {}))


@pytest.fixture
def programs(poptorch, data, tmp_path, monkeypatch):
    """Gives each module that a command would compile, with one micro-batch of its inputs."""
    table = tmp_path / "table.csv"
    rows = [
        f"{path},{path.parent.name},{'dog' * (path.parent.name == 'ant')}"
        for path in sorted(data.glob("train/*/00[0-3].png"))
    ]
    table.write_text("\n".join(["path,label,exclude", *rows]))
    found, dinov2 = [], tmp_path / "dinov2.safetensors"
    fields = {"layer_scale": True, "registers": 2, "gated_mlp": True, "global_pool": False}
    save_weights(dinov2, small(**fields, classes=(), num_heads=2))
    paths = {"data": data, "table": table, "dinov2": dinov2}
    for name, pool in (("siglip", None), ("summary", "summary")):
        paths[name] = tmp_path / f"{name}.safetensors"
        fields = {"attention_pool": True, "global_pool": False, "pool": pool}
        save_weights(paths[name], small(**fields, num_heads=2))

    def note(self, executor, model, batch):
        found.append((executor.model, [tensor[:2] for tensor in model.arguments(batch)]))

    def collect(task, flags):
        monkeypatch.setattr(Turns, "compile", note)
        # A trainer's own tensor classes would get in the way of watching.
        monkeypatch.setattr(poptorch, "trainingModel", lambda m, *_: poptorch.inferenceModel(m))
        run(task, data, tmp_path / "run", f"{BASE} {flags.format(**paths)}")
        assert {model.training for model, _ in found} == {"--eval" not in flags, False}
        return found

    return collect


def unlisted(found):
    with Watch() as watch:
        for model, inputs in found:
            model(*inputs)
    assert {"bmm", "native_layer_norm"} <= watch.names
    names = watch.names - FALSE_ALARMS - LOWERED
    return {name for name in names if not (name.endswith("_") and name[:-1] in LOWERED)}


def types_in_blocks(found):
    """On meta tensors, since torch 2.0.1 has no half matmul on the CPU."""
    types = set()

    def note(_, args, result):
        types.update({args[0].dtype, result.dtype})

    for model, inputs in found:
        for block in (module for module in model.modules() if isinstance(module, Block)):
            block.register_forward_hook(note)
        model.to("meta")
        with Watch() as watch:
            result = model(*(tensor.to("meta") for tensor in inputs))
        assert (result[1] if model.training else result).dtype == torch.float32
        types.update(watch.matmul_types)
    return types


@on_the_sdks_torch
@pytest.mark.parametrize(("task", "flags"), CASES)
def test_every_operator_is_listed(programs, task, flags):
    assert unlisted(programs(task, flags)) == set()


@on_the_sdks_torch
def test_the_inference_commands_use_listed_operators(poptorch, data, tmp_path, monkeypatch):
    weights = run("pretrain", data, tmp_path / "run", "--max_steps 1")
    found, call = {}, _IpuEvaluator.__call__

    def note(self, batch):
        found[self] = (self.model, [tensor[:2] for tensor in self.model.arguments(batch)])
        return call(self, batch)

    monkeypatch.setattr(_IpuEvaluator, "__call__", note)
    flags = ["--weights", weights, "--data_path", data / "val" / "ant", "--device", "ipu"]
    assert ipumae("embed", *flags, "--pool", "cls", "--output", tmp_path / "f.npz") == 0
    assert ipumae("reconstruct", *flags, "--output", tmp_path / "f.png") == 0
    assert len(found) == 2 and unlisted(found.values()) == set()


@on_the_sdks_torch
@pytest.mark.parametrize(
    ("planted", "name"),
    [
        (lambda x: x + x.masked_select(x == x).sum(), "masked_select"),
        (lambda x: x * x.sum().item(), "_local_scalar_dense"),
        (lambda x: x + x[x == x].sum(), "index by mask"),
        (torch.nn.functional.gelu, "exact gelu"),
    ],
)
def test_a_planted_operator_is_found(programs, monkeypatch, planted, name):
    forward, found = Mlp.forward, programs("finetune", "")
    monkeypatch.setattr(Mlp, "forward", lambda *args: planted(forward(*args)))
    assert unlisted(found) == {name}


@on_the_sdks_torch
@pytest.mark.parametrize(("task", "flags"), [x for x in CASES[:13] if "contrast" not in x[1]])
def test_half_does_not_widen(programs, task, flags):
    assert types_in_blocks(programs(task, f"{flags} --precision fp16")) == {torch.float16}


@on_the_sdks_torch
def test_a_planted_float32_constant_is_found(programs, monkeypatch):
    forward = Mlp.forward
    ones = torch.ones(1, device="meta")
    monkeypatch.setattr(Mlp, "forward", lambda *args: forward(*args) * ones)
    assert torch.float32 in types_in_blocks(programs("finetune", "--precision fp16"))
