import os

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import gc
import logging
import signal
import sys

import pytest

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the jobs under test would ignore it.
os.fsync = lambda descriptor: None  # No test cuts the power, and waiting for the disk is slow.


@pytest.fixture(scope="session", autouse=True)
def _cache_of_our_own(tmp_path_factory):
    """The hub's cache follows XDG_CACHE_HOME too, and must stay where its downloads are."""
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(usual, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """64 training and 13 validation images of four classes. Tests must not change it."""
    from support import write_images

    folder = tmp_path_factory.mktemp("data")
    write_images(folder / "train", dict.fromkeys(("ant", "bee", "cat", "dog"), 16))
    write_images(folder / "val", {"ant": 4, "bee": 3, "cat": 3, "dog": 3}, seed=1)
    return folder


@pytest.fixture(autouse=True)
def _seeded():
    """No test's random weights may depend on the tests that ran before it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_console_left_behind():
    yield
    logging.getLogger("ipumae").handlers.clear()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hub") or "browser" in item.fixturenames:
            item.add_marker("slow")
    gc.freeze()  # Else each full collection walks all that torch and transformers have imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
