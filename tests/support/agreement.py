"""What it means for two runs to agree."""

import shutil

import pytest
import torch

from ipumae.core.backends.native.processor import processor
from ipumae.core.models import build
from ipumae.core.training.checkpoint import Checkpoint
from ipumae.core.weights import load_weights
from ipumae.util.io.run_folder import checkpoints_in
from support import events, losses, tensors, tiny

TASKS = ("pretrain", "finetune")
MIXED = ("--mixup", 0.8, "--cutmix", 1.0)
needs_pipelining = pytest.mark.skipif(
    torch.__version__ < "2.8", reason="this torch has no pipelining"
)
needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch has no fully_shard")
# Not `zen.obstacle()`: a fault in the C code must fail the tests, not skip them.
CAN_RUN_ZEN = {"avx2", "fma"} <= processor().flags and bool(shutil.which("gcc"))
needs_zen = pytest.mark.skipif(not CAN_RUN_ZEN, reason="the Zen kernels need AVX2, FMA and gcc")


def twenty(task, data, output, *flags):
    """Twenty updates at a global batch of 16, with mixup where the task has it."""
    sparing = ("--eval_freq", 5, "--saveckp_freq", 0, "--num_workers", 0)
    own = MIXED if task == "finetune" else ()
    sizes = ("--depth", 2, "--epochs", 5, "--global_batch_size", 16)
    return tiny(task, data, output, *sizes, *sparing, *own, *flags)


def outputs(path):
    weights = load_weights(str(path))
    network, generator = build(weights.spec, weights.tensors), torch.Generator().manual_seed(0)
    batch = {"images": torch.randint(256, (8, 32, 32, 3), generator=generator).to(torch.uint8)}
    with torch.no_grad():
        if weights.spec.flat.kind != "mae":
            return network.logits()(batch)
        batch["order"] = torch.rand(8, 16, generator=generator).argsort()
        return network.predictions()(batch)


def assert_close(run, reference, tolerance=1e-4):
    assert len(losses(reference)) >= 8
    assert losses(run) == pytest.approx(losses(reference), abs=tolerance)
    norms = [[record["grad_norm"] or 0 for record in events(x)] for x in (run, reference)]
    assert norms[0] == pytest.approx(norms[1], rel=10 * tolerance)  # Adam hides a wrong factor.
    for name in ("model.safetensors", "ema.safetensors"):
        if (reference / name).exists():
            assert (outputs(run / name) - outputs(reference / name)).abs().max() < tolerance


def assert_identical(run, reference):
    """Weights, optimizer state, scores and every record, to the bit."""
    paths = [checkpoints_in(folder)[-1] for folder in (run, reference)]
    new, old = map(tensors, paths)
    assert new.keys() == old.keys()
    assert [name for name in old if not torch.equal(new[name], old[name])] == []
    new, old = map(Checkpoint.load, paths)
    assert new.trainer_state.facts == old.trainer_state.facts
    for path in reference.glob("*.safetensors"):
        assert (run / path.name).read_bytes() == path.read_bytes(), path.name
    for kind in ("train", "epoch", "eval", "eval_ema"):
        assert _untimed(events(run, kind)) == _untimed(events(reference, kind))


def _untimed(records):
    measured = ("images_per_s", "data_wait", "peak_memory_mb")
    return [{k: v for k, v in record.items() if k not in measured} for record in records]
