"""What the IPU backend's tests share. They use the SDK where it imports, and else the double."""

import importlib.util
import math
import sys
import time

import pytest
import torch

from ipumae.core.models import build
from ipumae.core.models.losses import Criterion
from ipumae.core.weights import load_weights
from ipumae.util.data.batches.collate import TrainingCollater
from support import ROOT, events, ipumae, losses, tensors, tiny

DOUBLES = ROOT / "tests" / "doubles"
HAS_SDK = bool(getattr(importlib.util.find_spec("poptorch"), "origin", None))
#: The double replays every micro-batch in Python, so the model is smaller than the tiny one.
SMALL = "--depth 2 --embed_dim 32 --num_heads 2 --input_size 16 --patch_size 4 --num_workers 0"
#: Twenty updates, with little else to do.
TWENTY = "--max_steps 20 --epochs 20 --eval_freq 20 --saveckp_freq 0 --lr 2e-3 --warmup_steps 4"


def _unload():
    names = [name for name in sys.modules if name.split(".")[0] in ("poptorch", "popdist")]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def poptorch(monkeypatch, tmp_path):
    """Other tests must not find the double by accident: `--device auto` would choose it."""
    monkeypatch.setenv("POPTORCH_CACHE_DIR", str(tmp_path / "cache"))
    if HAS_SDK:
        module = importlib.import_module("poptorch")
        if not module.ipuHardwareIsAvailable(4):
            monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
        yield module
        return
    monkeypatch.syspath_prepend(DOUBLES)
    _unload()
    yield importlib.import_module("poptorch")
    _unload()


@pytest.fixture
def compiled(poptorch):
    """The double's record of each compilation."""
    if HAS_SDK:
        pytest.skip("only the double shows what its devices are given")
    poptorch.device.compiled.clear()
    return poptorch.device.compiled


@pytest.fixture
def pod_clock(poptorch, compiled, monkeypatch):
    """Compiling takes minutes, and loading a program seconds."""
    clock, real = poptorch.device.clock, time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + clock.passed)
    return clock


def cold(compiled):
    """The programs that the cache did not have."""
    return [record for record in compiled if not record.cache_hit]


def small(task, data, output, flags):
    return tiny(task, data, output, *SMALL.split(), *flags.split())


def run(task, data, output, flags, code=0):
    assert ipumae(*small(task, data, output, flags)) == code
    return output


def outputs(folder):
    """What a run's final weights give for fixed images."""
    weights = load_weights(str(folder / "model.safetensors"))
    spec, seeded = weights.spec, torch.Generator().manual_seed(0)
    network = build(spec, weights.tensors)
    batch = {"images": torch.randint(256, (4, *spec.flat.input_size, 3), generator=seeded).byte()}
    if spec.flat.kind == "mae":
        batch["order"] = torch.rand(4, spec.patches, generator=seeded).argsort(1)
    with torch.no_grad():
        return (network.predictions() if spec.flat.kind == "mae" else network.logits())(batch)


def assert_same_run(found, wanted, steps=20):
    assert [record["step"] for record in events(found)] == list(range(1, steps + 1))
    assert losses(found) == pytest.approx(losses(wanted), abs=1e-4)
    assert [r["lr"] for r in events(found)] == [r["lr"] for r in events(wanted)]
    torch.testing.assert_close(outputs(found), outputs(wanted), atol=1e-4, rtol=0)
    ours, theirs = events(found, "eval")[-1], events(wanted, "eval")[-1]
    assert (ours["n"], ours.get("acc1")) == (theirs["n"], theirs.get("acc1"))
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)


def assert_identical(found, wanted):
    assert losses(found) == losses(wanted)
    torch.testing.assert_close(tensors(found), tensors(wanted), atol=0, rtol=0)


def poison(patch, fault, steps):
    """Spoil the last row of these updates, through the data, so that any device meets it.

    The "loss" fault makes the loss NaN. The "gradient" fault leaves it finite.
    """
    fill, forward = TrainingCollater.fill, Criterion.forward

    def spoilt(self, keys, batch):
        fill(self, keys, batch)
        for row, key in enumerate(keys):
            if key.step in steps and key.row == self.settings.global_batch_size - 1:
                batch["target"][row] = math.nan if fault == "loss" else 2

    def steep(self, logits, batch):
        sound = (batch["target"].amax() < 1.5).float()  # The root of 0 has no finite slope.
        return forward(self, logits, batch) + (logits.sum() * 0 + sound).sqrt() - sound

    patch.setattr(TrainingCollater, "fill", spoilt)
    patch.setattr(Criterion, "forward", steep)
