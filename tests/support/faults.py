"""Things that go wrong in a run. Each takes `setattr`, or a monkeypatch's, to install itself."""

import os
import signal
import threading
import time

from ipumae.core.backends.native.trainer import NativeTrainer
from ipumae.core.models.program import Segment
from ipumae.util.data.batches.collate import TrainingCollater
from ipumae.util.process.launch import Launch


def before_step(patch, action, rank=None):
    """Call `action(trainer, step)` as each update begins."""
    original = NativeTrainer.step

    def step(self, batch, rate, number):
        if rank in (None, Launch.detect().rank):
            action(self, number)
        return original(self, batch, rate, number)

    patch(NativeTrainer, "step", step)


def signalled(patch, at, number, rank=0):
    """The signal goes to the whole process group, which must be a `Job`'s."""
    assert os.getpgid(0) == os.getsid(0) == os.getpid()
    before_step(patch, lambda _, step: step == at and os.killpg(0, number), rank)


def raising(patch, at, error, rank=None):
    def fail(_, step):
        if step == at:
            raise error

    before_step(patch, fail, rank)


def killed(patch, at, rank=0):
    """Once the saves that have begun are on the disk."""

    def die(_, step):
        if step == at:
            for thread in threading.enumerate():
                if thread.name == "writer":
                    thread.join()
            os.kill(os.getpid(), signal.SIGKILL)

    before_step(patch, die, rank)


def silent(patch, at, seconds, rank):
    before_step(patch, lambda _, step: step == at and time.sleep(seconds), rank)


def nan_loss(patch, steps, rank=None):
    now = [0]
    before_step(patch, lambda _, step: now.append(step), rank)
    original = Segment.forward

    def forward(self, *arguments):
        spoilt = now[-1] in steps and self.name == "head"
        return original(self, *arguments) * (float("nan") if spoilt else 1)

    patch(Segment, "forward", forward)


def in_loader(patch, at, action, rank=None):
    """Call `action()` wherever the batch of step `at` is loaded."""
    original = TrainingCollater.fill

    def fill(self, keys, batch):
        if keys[0].step == at and rank in (None, Launch.detect().rank):
            action()
        original(self, keys, batch)

    patch(TrainingCollater, "fill", fill)


def late_outcomes(patch):
    """Not a fault: the CPU reports each update one late, as a GPU does."""
    before_step(patch, lambda trainer, _: setattr(trainer, "lag", 1))
