"""Training from Python."""

import logging
import multiprocessing
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
from support import summary, tensors, train

from ipumae import api
from ipumae.core.training.timing import Watch

PLAIN = {"device": "cpu", "precision": "fp32", "print_freq": 1}


def process_state():
    log, root = logging.getLogger("ipumae"), logging.getLogger()
    return {
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "logging": (
            log.level,
            list(log.handlers),
            list(log.filters),
            root.level,
            list(root.handlers),
        ),
        "random": (random.getstate(), np.random.get_state()[1].tobytes()),
        "torch": (torch.get_rng_state().numpy().tobytes(), torch.get_num_threads()),
        "gradients": torch.is_grad_enabled(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "children": multiprocessing.active_children(),
        "threads": set(threading.enumerate()),
        "environment": (dict(os.environ), os.getcwd()),
    }


def test_keywords_train_as_flags_do_and_the_process_is_left_as_found(data, tmp_path):
    wanted = tensors(train("finetune", data, tmp_path / "a", "--crop_scale", 0.5, 1, "--no_test"))
    logging.getLogger("ipumae").handlers.clear()
    with torch.no_grad():
        before = process_state()
        mae = api.pretrain(
            data, config="tiny_pretrain", output=tmp_path / "mae", num_workers=1, **PLAIN
        )
        model = api.finetune(
            data,
            config="tiny_finetune",
            output=tmp_path / "b",
            crop_scale=[0.5, 1],
            test=False,
            **PLAIN,
        )
        assert process_state() == before
    assert (mae.classes, model.classes) == ((), ("ant", "bee", "cat", "dog"))
    assert all(x.equal(wanted[name]) for name, x in tensors(tmp_path / "b").items())


def test_ctrl_c_saves_and_then_interrupts(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Watch, "__call__", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        api.pretrain(data, config="tiny_pretrain", output=tmp_path, **PLAIN)
    assert (
        summary(tmp_path)["status"] == "interrupted" and (tmp_path / "model.safetensors").exists()
    )


def test_bad_keywords_raise(data):
    with pytest.raises(api.UserError, match="Did you mean epochs"):
        api.finetune(data, epoch=3)
    with pytest.raises(api.UserError, match="unknown setting 'mixup'"):
        api.pretrain(data, mixup=1)
    with pytest.raises(api.UserError, match="with its unit"):
        api.fit(data, time_limit=60)
