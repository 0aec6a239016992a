"""Which torch ./run installs. Python, pip and nvidia-smi are stand-ins."""

import os
import shutil
import subprocess

import pytest
from support import ROOT

PYTHON = """#!/bin/sh
case "$1 $2" in
  "-m venv") mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
  "-m pip")
    echo "$*" >>"$LOG"
    case "$*" in
      *unreachable*) exit 1 ;;
      *--format=freeze*) echo "torch==2.0.1+cpu" ;;
      *freeze*) echo "torch @ file:///torch.whl" ;;
    esac ;;
esac
"""
# Drivers before 510 do not know the compute capability.
NVIDIA_SMI = """#!/bin/sh
case "$*:$GPUS" in *: | *compute_cap:470*) echo "Failed: 2"; exit 2 ;; esac
echo "$GPUS"
"""


@pytest.fixture
def set_up(tmp_path):
    """Gives the last word of each index that torch was installed from."""
    for path in (ROOT / "run", *ROOT.glob("requirements*.txt")):
        shutil.copy(path, tmp_path)
    for name, text in (("python", PYTHON), ("nvidia-smi", NVIDIA_SMI)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def go(code=0, **variables):
        log = tmp_path / "pip.log"
        log.write_text("")
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "python", "LOG": str(log)}
        done = subprocess.run(
            [tmp_path / "run", "setup"], env={**env, **variables}, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        calls = [call.split() for call in log.read_text().splitlines()]
        return [call[-3].rpartition("/")[2] for call in calls if call[-1] == "torchvision"]

    return go


@pytest.mark.parametrize(
    ("gpus", "builds"),
    [
        ("", []),
        ("580.65.06, 9.0", []),
        ("590.44.01, 7.5", []),
        ("535.104.05, 9.0", ["cu126"]),
        ("470.82.01", ["cu126"]),
        ("580.65.06, 7.0", ["cu126"]),
        ("580.65.06, 8.0\n580.65.06, 7.0", ["cu126"]),
        ("570.86.10, 10.0", ["cu128"]),
    ],
)
def test_the_build_follows_the_driver_and_the_card(set_up, gpus, builds):
    assert set_up(GPUS=gpus) == builds


def test_a_shared_checkout_changes_its_build_once(set_up):
    hosts = ["", "535.104.05, 8.0", "", "580.65.06, 9.0", "535.104.05, 8.0"]
    assert [set_up(GPUS=gpus) for gpus in hosts] == [[], ["cu126"], [], [], []]


def test_a_named_index_wins_and_is_remembered(set_up):
    old = {"GPUS": "535.104.05, 8.0"}
    assert set_up(IPUMAE_TORCH_INDEX="cpu", **old) == ["cpu"]
    set_up(2, IPUMAE_TORCH_INDEX="https://example.com/unreachable")
    assert set_up(**old) == []
    assert set_up(IPUMAE_TORCH_INDEX="https://example.com/mirror") == ["mirror"]
    assert set_up(IPUMAE_TORCH_INDEX="default") == ["--force-reinstall"]  # No index is named.


def test_the_sdks_torch_is_pinned_though_its_wheel_names_a_url(set_up, tmp_path):
    (tmp_path / "poptorch-3.4.0.whl").touch()
    assert set_up(POPLAR_SDK_ENABLED=str(tmp_path / "poplar"), GPUS="535.104.05, 8.0") == []
    assert (tmp_path / ".venv-ipu" / "pinned.txt").read_text() == "torch==2.0.1+cpu\n"
