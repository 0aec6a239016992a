"""The IPU backend in real processes: two instances under a launcher, and signals."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, events, summary
from support.fits import board, dinov2, fit, fitting, write_faint
from support.ipu import DOUBLES, HAS_SDK, TWENTY, assert_same_run, poison, poptorch, run, small
from support.processes import living, wait_until

pytestmark = pytest.mark.slow
MATHS = {
    "pretrain": "--batch_size 2 --global_batch_size 12",
    "finetune": "--batch_size 1 --global_batch_size 12 --mixup 0.8 --cutmix 1 --layer_decay 0.7",
}
SHARED = f"{TWENTY} --clip_grad 0.5 --drop_path 0.2 --opt_eps 1e-6 --optimizer_step 2"
INSTANCE = """
import json, sys, pytest
from support import ipu as ipu_support, ipumae
for fault, argv in json.loads(sys.argv[1]):
    with pytest.MonkeyPatch.context() as patch:
        if fault:
            ipu_support.poison(patch, *fault)
        assert ipumae(*argv) == 0
"""


def environment(tmp_path):
    paths = [ROOT, ROOT / "tests", os.environ.get("PYTHONPATH") if HAS_SDK else DOUBLES]
    search_path = os.pathsep.join(str(path) for path in paths if path)
    return {**os.environ, "PYTHONPATH": search_path, "POPTORCH_CACHE_DIR": str(tmp_path / "cache")}


def two_instances(tmp_path, replicas, jobs):
    """Each replica has two IPUs. `jobs` are pairs of a fault, or None, and a command."""
    env = environment(tmp_path)
    env.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    if HAS_SDK and shutil.which("poprun"):
        launcher = f"poprun --num-instances=2 --num-replicas={replicas} --ipus-per-replica=2"
    elif shutil.which("mpirun"):
        launcher = "mpirun --oversubscribe -n 2"
        env.update(POPDIST_NUM_TOTAL_REPLICAS=str(replicas), POPDIST_NUM_IPUS_PER_REPLICA="2")
        env.update(POPTORCH_DOUBLE_IPUS=str(replicas))  # Just enough for an instance.
    else:
        pytest.skip("needs mpirun")
    command = [*launcher.split(), sys.executable, "-c", INSTANCE, json.dumps(jobs)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_two_instances_match_the_cpu_and_their_checkpoints_move(
    data, tmp_path, poptorch, monkeypatch, capsys
):
    def job(task, name, flags, fault=None):
        flags = f"{SHARED} {MATHS[task]} --device ipu {flags}"
        return fault, small(task, data, tmp_path / name, flags)

    run(
        "finetune",
        data,
        tmp_path / "moving",
        f"{SHARED} {MATHS['finetune']} --device ipu --max_steps 2",
    )
    said = two_instances(
        tmp_path,
        2,
        [
            job("pretrain", "pretrain", "--device_iterations 2"),
            job("finetune", "finetune", "--batch_size 2 --rts"),
            job("finetune", "moving", "--batch_size 2 --max_steps 4"),
            # Only the second instance is given the spoilt row.
            job(
                "finetune",
                "bad",
                "--batch_size 2 --max_steps 5 --mixup 0 --cutmix 0 --async_type normal",
                ("gradient", [3]),
            ),
        ],
    )
    assert said.count("Device: ipu") == 4  # Only the first instance speaks.
    for task, maths in MATHS.items():
        cpu = run(task, data, tmp_path / f"cpu-{task}", f"{SHARED} {maths} --batch_size 12")
        assert_same_run(tmp_path / task, cpu)
        assert summary(tmp_path / task)["global_batch_size"] == 12

    flags = f"{SHARED} {MATHS['finetune']} --batch_size 12"
    run("finetune", data, tmp_path / "moving", f"{flags} --device ipu")
    assert "start again" not in said + capsys.readouterr().err
    assert_same_run(tmp_path / "moving", cpu)

    poison(monkeypatch, "gradient", [3])
    cpu = run("finetune", data, tmp_path / "cpu-bad", f"{flags} --max_steps 5 --mixup 0 --cutmix 0")
    assert summary(tmp_path / "bad")["skipped"] == 1
    assert_same_run(tmp_path / "bad", cpu, steps=5)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_to_the_group_saves_and_leaves_no_process(data, tmp_path, poptorch, number, code):
    folder = tmp_path / "run"
    argv = small(
        "pretrain", data, folder, "--device ipu --num_workers 2 --epochs 10000 --eval_freq 10000"
    )
    command = [sys.executable, "-m", "ipumae", *argv]
    process = subprocess.Popen(command, env=environment(tmp_path), start_new_session=True)

    def members():
        return [pid for pid, (_, group) in living().items() if group == process.pid]

    try:
        metrics = folder / "metrics.jsonl"
        wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text()))
        assert len(members()) >= 3
        os.killpg(process.pid, number)
        assert process.wait(60) == code
        wait_until(lambda: not members(), seconds=10)
    finally:
        for pid in members():
            os.kill(pid, signal.SIGKILL)
    step = events(folder)[-1]["step"]
    assert (folder / "checkpoints" / f"step-{step:08d}.safetensors").exists()


def test_fit_under_poprun_keeps_the_layout_and_gives_the_cpus_head(dinov2, tmp_path, poptorch):
    data = write_faint(tmp_path / "data", {"a": 16, "b": 16})
    pool = write_faint(tmp_path / "pool", {"a": 6, "b": 6}, seed=2)
    flags = ["--weights", dinov2, "--unlabelled", pool, "--num_workers", 0]
    command = fitting(data, tmp_path / "ipu", *flags, "--device", "ipu")
    said = two_instances(tmp_path, 2, [(None, command)])
    assert "Features: 4 IPUs, 2 in each" in said and "Training: 4 IPUs, 2 in each" in said
    ipu, cpu = board(summary(tmp_path / "ipu")), board(fit(data, tmp_path / "cpu", *flags))
    assert "dinov2-lora" in ipu
    assert ipu["dinov2-pool"]["loss"] == pytest.approx(cpu["dinov2-pool"]["loss"], abs=0.01)
