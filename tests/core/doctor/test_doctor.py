"""`ipumae doctor` passes sound machines, fails unsound ones, and keeps secrets."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import ROOT, ipumae
from support.ipu import DOUBLES, HAS_SDK, compiled, poptorch

from ipumae.core.backends.native.passes import Passes
from ipumae.core.backends.native.trainer import NativeTrainer
from ipumae.core.commands import doctor
from ipumae.core.doctor import checks, speed
from ipumae.util.data.batches.collate import TrainingCollater

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


@pytest.fixture(autouse=True)
def _in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(speed, "SECONDS", 0.2)


@pytest.fixture
def no_sdk(monkeypatch):
    monkeypatch.setattr(doctor, "has_poptorch", lambda: False)
    monkeypatch.setattr(doctor, "unusable_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("POPLAR_SDK_ENABLED", raising=False)


def written():
    return Path("runs/doctor.txt").read_text()


def verdicts(device):
    found = re.findall(rf"^{device} +(.+?) +(ok|FAILED) ", written(), re.MULTILINE)
    return {title: word == "ok" for title, word in found}


def test_with_only_a_cpu_it_reports_and_checks(no_sdk, capsys):
    assert ipumae("doctor", "--checks", "agreement", "resume") == 0
    said = capsys.readouterr().out
    assert f"torch {torch.__version__.split('+')[0]}" in said and "not installed" in said
    assert said.count(" ok ") == len(verdicts("cpu")) >= 5
    assert os.listdir("runs") == ["doctor.txt"] and "\nsafetensors==" in written()


def test_a_fault_in_accumulation_fails(no_sdk, monkeypatch):
    call = Passes.__call__

    def first_rows_only(self, batch, *rest):
        again = torch.arange(len(batch["images"])) % self.rows
        return call(self, {name: rows[again] for name, rows in batch.items()}, *rest)

    monkeypatch.setattr(Passes, "__call__", first_rows_only)
    assert ipumae("doctor", "--device", "cpu", "--checks", "agreement") == 1
    assert verdicts("cpu")["pretrain, a textbook loop"] and not verdicts("cpu")["pretrain, fp32"]


def test_a_resume_that_loses_the_moments_fails(no_sdk, monkeypatch):
    monkeypatch.setattr(NativeTrainer, "load_state_dict", lambda *_: True)
    assert ipumae("doctor", "--checks", "resume") == 1
    assert verdicts("cpu") == {"stop and resume": False}


@pytest.mark.parametrize(
    ("owner", "method", "limit"),
    [(TrainingCollater, "fill", "loader"), (NativeTrainer, "step", "step")],
)
def test_it_names_the_slower_of_the_step_and_the_loader(no_sdk, monkeypatch, owner, method, limit):
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: time.sleep(0.4) or real(*args))
    small = "--config tiny_pretrain --batch_size 2 --depth 1 --num_workers 0 --patch_size 56"
    monkeypatch.setitem(checks._TIMED, "cpu", small)
    assert ipumae("doctor", "--checks", "speed") == 0
    assert f"The {limit} is the limit" in written()
    assert 0 < float(re.search(rf"{limit} ([\d.]+) images/s", written())[1]) <= 2 / 0.4


def test_the_file_has_the_traceback_and_no_secret(no_sdk, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    monkeypatch.setenv("MY_DATABASE", "unlisted-value")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "node17.lab")
    secrets = ["0123456789abcdef", "hf_" + "x" * 30, "10.1.2.3", "/home/ada", "node17.lab"]

    def fail(*_):
        raise OSError(f"{' '.join(secrets)} https://ada:hunter2@example.com/a?sig=signed")

    monkeypatch.setattr(checks, "measure_speed", fail)
    assert ipumae("doctor", "--checks", "speed") == 1
    assert all(x in written() for x in ("Traceback", "example.com/a", "NCCL_DEBUG=INFO"))
    assert [x for x in (*secrets, "hunter2", "signed", "unlisted-value") if x in written()] == []


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--device {device}" for device in ("ipu", "ipu_model", "cuda")),
        "--recipe vit_base_pod17",
        "--data_path absent",
        "--data_path . --checks resume",
        "--output .",
    ],
)
def test_what_is_named_must_be_there(no_sdk, flags):
    assert ipumae("doctor", *flags.split()) == 2


@pytest.mark.parametrize(("device", "code"), [("auto", 1), ("cuda", 1), ("cpu", 0)])
def test_a_gpu_that_torch_cannot_use_is_explained(no_sdk, monkeypatch, device, code):
    monkeypatch.setattr(doctor, "unusable_gpu", lambda: "its driver is too old.")
    assert ipumae("doctor", "--device", device, "--checks", "variants") == code
    assert "its driver is too old" in written() and "no GPU found" not in written()


def test_an_enabled_sdk_that_does_not_import_fails(no_sdk, monkeypatch):
    monkeypatch.setattr(doctor, "has_poptorch", lambda: True)
    monkeypatch.setitem(sys.modules, "poptorch", None)
    assert ipumae("doctor", "--checks", "variants") == 1
    assert re.search("PopTorch +FAILED", written())


@pytest.mark.slow
def test_the_ipu_passes_what_popart_compiles_otherwise(compiled):
    assert ipumae("doctor", "--device", "ipu", "--checks", "variants") == 0
    assert list(verdicts("ipu").values()) == [True] * 8


@pytest.mark.slow
def test_the_ipu_passes_and_compiles_a_recipe(compiled):
    checks = ["--checks", "agreement", "resume", "cache", "speed"]
    assert ipumae("doctor", "--device", "ipu", "--recipe", "tiny_finetune", *checks) == 0
    assert list(verdicts("ipu").values()) == [True] * 8
    assert {record.ipus for record in compiled} == {1, 4}


@pytest.mark.slow
def test_a_cache_that_the_real_run_misses_fails(poptorch, compiled, monkeypatch):
    offline = poptorch.Options.useOfflineIpuTarget
    monkeypatch.setattr(poptorch.Options, "useOfflineIpuTarget", lambda self: offline(self, 21))
    assert ipumae("doctor", "--device", "ipu", "--checks", "cache") == 1
    assert "compiled again" in written()


@pytest.mark.slow
def test_a_simulator_that_never_gets_the_new_rate_fails(poptorch, monkeypatch):
    monkeypatch.setattr(poptorch.PoplarExecutor, "setOptimizer", lambda *_: None)
    assert ipumae("doctor", "--device", "ipu_model", "--checks", "agreement") == 1
    assert list(verdicts("ipu_model").values()) == [False, False]


@pytest.mark.slow
def test_it_tries_each_launcher_and_quotes_one_that_fails(no_sdk, monkeypatch, tmp_path):
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho 'error: no slots'; exit 1\n")
    (tmp_path / "mpirun").chmod(0o755)
    for name, value in {**AS_ROOT, "PATH": f"{tmp_path}:{os.environ['PATH']}"}.items():
        monkeypatch.setenv(name, value)
    assert ipumae("doctor", "--device", "cpu", "--checks", "launcher") == 1
    assert verdicts("cpu") == {"two ranks under torchrun": True, "two ranks under mpirun": False}
    assert "no slots" in written()


@pytest.mark.slow
@pytest.mark.skipif(HAS_SDK or not shutil.which("mpirun"), reason="needs the double and mpirun")
def test_it_runs_under_poprun_in_that_layout():
    env = {**os.environ, **AS_ROOT, "PYTHONPATH": f"{ROOT}:{DOUBLES}"}
    env.update(POPDIST_NUM_TOTAL_REPLICAS="2", POPDIST_NUM_IPUS_PER_REPLICA="4")
    command = ["mpirun", "--oversubscribe", "-n", "2", sys.executable, "-m", "ipumae", "doctor"]
    done = subprocess.run([*command, "--checks", "resume"], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("All checks passed") == 1, done.stderr
    assert verdicts("ipu") == {"stop and resume": True} and not verdicts("cpu")


@pytest.mark.cuda
def test_cuda_passes():
    assert ipumae("doctor", "--device", "cuda") == 0
