"""`ipumae doctor` passes sound devices, and fails unsound ones."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import sys

import pytest
import torch
from support import ipumae
from support.ipu import compiled, poptorch

from ipumae.core.backends.ipu import trainer
from ipumae.core.backends.native.passes import Passes
from ipumae.core.commands import doctor


@pytest.fixture
def no_sdk(monkeypatch):
    monkeypatch.setattr(doctor, "has_poptorch", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("POPLAR_SDK_ENABLED", raising=False)


def verdicts(capsys, device):
    lines = capsys.readouterr().out.splitlines()
    return ["FAILED" not in line for line in lines if line.startswith(f"{device} ")]


def test_with_only_a_cpu_it_reports_and_checks(no_sdk, capsys):
    assert ipumae("doctor") == 0
    said = capsys.readouterr().out
    assert f"torch {torch.__version__.split('+')[0]}" in said and "not installed" in said
    assert said.count(" ok ") >= 4


def test_a_fault_in_accumulation_fails(no_sdk, monkeypatch, capsys):
    call = Passes.__call__

    def first_rows_only(self, batch, *rest):
        again = torch.arange(len(batch["images"])) % self.rows
        return call(self, {name: rows[again] for name, rows in batch.items()}, *rest)

    monkeypatch.setattr(Passes, "__call__", first_rows_only)
    assert ipumae("doctor", "--device", "cpu") == 1
    assert verdicts(capsys, "cpu")[:2] == [True, False]


@pytest.mark.parametrize("device", ["ipu", "ipu_model", "cuda"])
def test_a_named_device_must_be_there(no_sdk, device):
    assert ipumae("doctor", "--device", device) == 2


def test_an_enabled_sdk_that_does_not_import_fails(no_sdk, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "has_poptorch", lambda: True)
    monkeypatch.setitem(sys.modules, "poptorch", None)
    monkeypatch.setattr(doctor, "_run", lambda trials: 0)
    assert ipumae("doctor") == 1
    assert verdicts(capsys, "PopTorch") == [False]


@pytest.mark.slow
def test_the_ipu_passes_in_both_precisions(compiled, capsys):
    assert ipumae("doctor", "--device", "ipu") == 0
    assert verdicts(capsys, "ipu") == [True] * 4
    assert {record.ipus for record in compiled} == {4}


@pytest.mark.slow
def test_a_simulator_that_never_gets_the_new_rate_fails(poptorch, monkeypatch, capsys):
    monkeypatch.setattr(poptorch.PoplarExecutor, "setOptimizer", lambda *_: None)
    assert ipumae("doctor", "--device", "ipu_model") == 1
    assert verdicts(capsys, "ipu_model") == [False, False]


@pytest.mark.cuda
def test_cuda_passes():
    assert ipumae("doctor", "--device", "cuda") == 0
