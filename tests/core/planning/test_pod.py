"""Plans for a Pod with no recipe, beside those of the same command on a CPU."""

import random

import pytest

from ipumae.core.planning import ipu_memory
from ipumae.core.planning.plan import make_plan
from ipumae.core.planning.stages import forward_stages
from ipumae.util.config.architecture import DataFacts
from ipumae.util.config.request import read_request
from ipumae.util.config.spec import ModelSpec

DINOV2 = {"layer_scale": True, "global_pool": False, "patch_size": 14}
STARTS = {
    "none": None,
    "dinov2-small": ModelSpec.of("classifier", **DINOV2, embed_dim=384, num_heads=6),
    "dinov2-base": ModelSpec.of("classifier", **DINOV2),
    "siglip": ModelSpec.of("classifier", attention_pool=True, global_pool=False),
    "mae-base": ModelSpec.of("mae"),
}
OBJECTIVES = {
    "pretrain": ["", "--contrast_weight 0.1", "--adversarial_weight 0.01"],
    "finetune": ["", "--lora_rank 8", "--linear_probe --opt sgd", "--unlabelled pool"],
}


def planned(task, flags, device, images, start=None):
    is_number = "--regression" in flags
    classes = () if task == "pretrain" else ("size",) if is_number else tuple("abcde")
    scale = (0.0, 1.0) if is_number else None
    facts = DataFacts(images, classes, (375, 500), 3, 3, False, None, scale)
    return make_plan(read_request(task, flags.split()), device, 1, STARTS[start or "none"], facts)


def fullest(plan):
    batch = plan.batch
    found = ipu_memory.estimate(plan.spec, plan.stages, plan.settings, batch.micro, batch.replicas)
    return max(ipu.total_mb for ipu in found)


@pytest.mark.parametrize("pod", [4, 16, 64])
@pytest.mark.parametrize(
    ("task", "start", "flags"),
    [("pretrain", None, ""), ("pretrain", None, "--half"), ("finetune", "dinov2-small", "--half")],
)
def test_the_whole_pod_trains_at_the_cpus_batch_and_rate(task, start, flags, pod):
    plan = planned(task, f"{flags} --pod {pod}", "ipu", 50_000, start)
    cpu = planned(task, flags, "cpu", 50_000, start)
    assert (plan.batch.total, plan.settings.lr) == (64, cpu.settings.lr)
    # In float32 a replica takes two IPUs, and 64 images are too few for 32 such pipelines.
    used = pod // 2 if (pod, flags) == (64, "") else pod
    assert plan.devices * plan.batch.replicas == used and fullest(plan) <= 0.75 * ipu_memory.IPU_MB


@pytest.mark.parametrize("seed", range(60))
def test_any_run_gets_a_plan_that_poptorch_takes(seed):
    rng = random.Random(seed)
    task, pod = rng.choice(["pretrain", "finetune", "finetune"]), rng.choice([4, 8, 16, 64])
    flags, start = rng.choice(OBJECTIVES[task]), None
    if task == "finetune":
        start = rng.choice([name for name in STARTS if name != "none" or "lora" not in flags])
        flags += rng.choice(["", " --multi_label", " --regression" * ("pool" not in flags)])
    images, half = rng.choice([20, 100, 600, 5000, 50_000, 1_000_000]), rng.random() < 0.7
    plan = planned(task, f"{flags} --pod {pod}" + " --half" * half, "ipu", images, start)
    cpu, batch = planned(task, flags, "cpu", images, start), plan.batch

    least = 2 * forward_stages(plan.stages) - 1
    most = 1 if pod == 4 and not half else 0.8  # Four IPUs barely hold a ViT-B in float32.
    assert batch.accumulation >= least and fullest(plan) <= most * ipu_memory.IPU_MB
    assert plan.reserved_ipus == plan.devices * batch.replicas
    assert plan.reserved_ipus <= pod or batch.replicas == 1
    if cpu.batch.total >= least * batch.micro:
        assert (batch.total, plan.settings.lr) == (cpu.batch.total, cpu.settings.lr)
    else:
        assert batch.replicas == 1 and batch.total < cpu.batch.total + least * batch.micro
    trains_scales = "dinov2" in (start or "") and "lora" not in flags and "probe" not in flags
    assert plan.settings.float32_accumulators == (half and trains_scales)


@pytest.mark.parametrize(
    ("flags", "replicas", "total"),
    [("--replica 2", 2, 8), ("--batch_size 8", 1, 8), ("--global_batch_size 48", 16, 48)],
)
def test_what_is_asked_for_stands(flags, replicas, total):
    batch = planned("pretrain", f"--half {flags}", "ipu", 5000).batch
    assert (batch.replicas, batch.total) == (replicas, total)
