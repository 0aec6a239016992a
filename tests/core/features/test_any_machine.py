"""The feature pass on large photos, in float16, on an Apple GPU and with no Linux."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT
from support.fits import dinov2, fit, scene, write_faint
from support.labelling import opened, rows_of
from support.weights import small

from ipumae import api
from ipumae.core.backends import protocol
from ipumae.core.backends.native import apple, evaluator, runtime
from ipumae.core.fit import policy
from ipumae.core.weights import save_weights
from ipumae.util.data.codecs.decoding import OpenImage


@pytest.fixture(autouse=True)
def _heads_and_a_new_store(monkeypatch, tmp_path):
    monkeypatch.setattr(policy, "train", lambda *_: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    grain = rng.integers(0, 16, (1824, 2432, 3), np.uint8)
    for n in range(12):
        coarse = Image.fromarray((0.9 * scene(rng)).astype(np.uint8))
        (folder / "ab"[n % 2]).mkdir(exist_ok=True)
        Image.fromarray(coarse.resize((2432, 1824), 0) + grain).save(
            folder / f"{'ab'[n % 2]}/{n}.jpg"
        )
    return folder


@pytest.mark.parametrize("command", ["label", "fit"])
def test_each_photo_is_decoded_once(command, photos, dinov2, tmp_path, monkeypatch):
    decodes, decode, loads = [], OpenImage._decoded, []
    monkeypatch.setattr(OpenImage, "_decoded", lambda *x: decodes.append(x[1]) or decode(*x))
    using = evaluator.NativeEvaluator.using
    monkeypatch.setattr(evaluator.NativeEvaluator, "using", lambda *x: loads.append(1) or using(*x))
    if command == "label":
        monkeypatch.setattr("ipumae.core.labelling.pile._LEAST_PART", 2)
        assert opened(photos, tmp_path / "labels.csv", weights=dinov2).pile.computed == 12
        assert len(loads) == 2  # For the bank, and for all the parts.
    else:
        monkeypatch.setattr("ipumae.core.fit.publishing.details", lambda *_: {})  # Its pictures.
        fit(photos, tmp_path / "fit", "--weights", dinov2)
    assert decodes == [8] * 12


def test_a_few_large_files_are_worth_workers(photos, tmp_path, monkeypatch):
    asked, load = [], protocol.load
    monkeypatch.setattr(
        protocol, "load", lambda *x, **y: asked.append(y["workers"]) or load(*x, **y)
    )
    monkeypatch.setattr(protocol, "_BYTES_WORTH_A_WORKER", 1_000_000)
    save_weights(tmp_path / "w.safetensors", small())
    model = api.load(tmp_path / "w.safetensors", num_workers=2)
    model.predict(photos)
    model.predict(write_faint(tmp_path / "small", {"a": 12}))
    assert asked == [2, 0]


def test_features_that_overflow_float16_are_computed_in_float32(
    dinov2, tmp_path, monkeypatch, capsys
):
    def overflowing(self, inputs, run=evaluator.NativeEvaluator._pass):
        return run(self, inputs) * (torch.inf if self.runtime.precision == "fp16" else 1)

    monkeypatch.setattr(runtime, "_precision", lambda x, _: "fp16" if x.settings.half else "fp32")
    monkeypatch.setattr(runtime, "_DTYPES", {"fp16": torch.bfloat16})
    monkeypatch.setattr(evaluator.NativeEvaluator, "_pass", overflowing)
    data = write_faint(tmp_path / "data", {"a": 20, "b": 20})
    found = fit(data, tmp_path / "fit", "--weights", dinov2, "--precision", "auto")
    assert found["leaderboard"][0]["score"] > 70
    assert "overflow in float16" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "device", "used"),
    [(None, "auto", 3), ("wrong", "auto", 1), ("lacking", "auto", 1), (None, "cpu", 0)],
)
def test_an_apple_gpu_is_taken_only_if_it_agrees(fault, device, used, tmp_path, monkeypatch):
    """The CPU stands in for it."""
    calls, run = [], apple.AppleEvaluator._on_gpu

    def on_gpu(self, inputs):
        calls.append(1)
        if fault == "lacking":
            raise NotImplementedError("aten::topk")
        return run(self, inputs) * (1.01 if fault else 1)

    save_weights(tmp_path / "w.safetensors", small())
    images = write_faint(tmp_path / "images", {"a": 12})
    wanted = api.load(tmp_path / "w.safetensors", device="cpu").predict(images).probabilities
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(apple, "apple_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(apple.AppleEvaluator, "_on_gpu", on_gpu)
    found = api.load(tmp_path / "w.safetensors", device=device, batch_size=4).predict(images)
    assert len(calls) == used and found.probabilities == pytest.approx(wanted, abs=1e-5)


WITH_NO_LINUX = """
import ctypes, os, sys
import scipy.stats, sklearn.metrics, threadpoolctl, timm, torch  # They know the real platform.
threadpoolctl.ThreadpoolController._load_libraries = lambda _: None
sys.platform = "darwin"
for name in ("fork", "sched_getaffinity", "sched_setaffinity", "posix_fadvise", "memfd_create"):
    delattr(os, name)

def hide(event, arguments):
    path = str(arguments[0]) if event in ("open", "os.listdir", "os.scandir") else ""
    if path.startswith(("/proc", "/sys", "/dev/shm")):
        raise FileNotFoundError(2, "No such file or directory", path)
    is_libc = event == "ctypes.dlopen" and "libc.so" in str(arguments[0])
    is_prctl = event == "ctypes.dlsym" and arguments[1] == "prctl"
    assert not (is_libc or is_prctl or event == "fcntl.ioctl"), arguments

sys.addaudithook(hide)
from ipumae.__main__ import main
from ipumae.core.backends import protocol
from support.labelling import opened
protocol._IMAGES_WORTH_A_WORKER = 40
start, data, pool, folder = sys.argv[1:]
assert opened(pool, f"{folder}/labels.csv", weights=start).next_batch().tiles
fit = f"fit --data_path {data} --weights {start} --time_limit 0.01s --output {folder}/fit"
predict = f"predict --weights {folder}/fit --data_path {pool} --output {folder}/p.csv"
sys.exit(main(fit.split()) or main([*predict.split(), "--num_workers", "1"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="there is nothing to hide")
def test_label_fit_and_predict_need_no_linux(dinov2, tmp_path):
    data = write_faint(tmp_path / "data", {"a": 10, "b": 10})
    pool = write_faint(tmp_path / "pool", {"a": 20, "b": 20}, seed=1)
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    command = [sys.executable, "-c", WITH_NO_LINUX, dinov2, data, pool, tmp_path]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(rows_of(tmp_path / "p.csv")) == 40
