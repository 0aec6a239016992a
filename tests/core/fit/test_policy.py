"""Where a fit spends its time, on devices that give arrays and move a clock of their own."""

import logging
from pathlib import Path

import numpy as np
import pytest
from support import summary
from support.weights import small

from ipumae.core.features.store import Features
from ipumae.core.fit import job
from ipumae.core.fit.budget import Budget
from ipumae.core.fit.folder import Folder
from ipumae.core.weights import export_weights, save_weights
from ipumae.util.config.fitting import checked
from ipumae.util.config.request import request_from
from ipumae.util.data.selection import Selection
from ipumae.util.process.ranks import Ranks

CLASSES = 4


class Fake:
    """A start's depth says which it is. Only an image's first pixel says its class."""

    def __init__(self, flags, signal, pace=0.01, trained=0.0, epoch=1.0):
        self.request, self.ranks = request_from("finetune", flags), Ranks()
        self.signal, self.pace, self.trained, self.epoch = signal, pace, trained, epoch
        self.now, self.stored, self.runs, self.model_at = 0.0, set(), [], None

    def take_pixels_as(self, pixel_type):
        pass

    def classes_of(self, samples):
        return np.array([samples.read(n)[0, 0, 0] % CLASSES for n in range(len(samples))], int)

    def features(self, source, samples, digests, seconds, least):
        spec = source.spec.flat
        kind, size = spec.depth if source.spec.is_vit else "cnn", spec.input_size[0]
        pace, ends = self.pace * (size / 32) ** 2, self.now + seconds
        width = source.spec.pooled_width if source.spec.is_vit else 864
        result = Features.empty(len(digests), width)
        for row, (digest, label) in enumerate(zip(digests.tolist(), self.classes_of(samples))):
            if (kind, size, digest) not in self.stored:
                if self.now >= ends and row >= least:
                    continue
                self.now += pace
                self.stored.add((kind, size, digest))
            noise = np.random.default_rng([digest, width]).normal(size=width)
            signal = self.signal.get(kind, 0) * (np.arange(width) % CLASSES == label)
            result.values[row], result.found[row] = noise + signal * (160 / width) ** 0.5, True
        result.seconds_an_image = pace
        return result

    def bank_tokens(self, weights, samples):
        return np.full((len(samples), 1), np.nan)  # So there is no bank.

    def timing(self, task, flags):
        return {"epoch": self.epoch, "image": 1e-4, "scoring": 1e-4, "fixed": 1.0, "updates": 20}

    def run(self, task, flags, seconds):
        self.runs.append(
            (Path(flags["output"]).name, flags, Selection.load(Path(flags["selection"])))
        )
        self.now += flags["epochs"] * self.epoch
        weights = small(classes=tuple("0123"), in_chans=1, mean=(0.5,), std=(0.2,))
        save_weights(Path(flags["output"], "model.safetensors"), weights)
        return 1.0

    def logits(self, weights, samples):
        noise = np.random.default_rng(len(self.runs)).normal(size=(len(samples), CLASSES))
        return noise + self.trained * np.eye(CLASSES)[self.classes_of(samples)]

    def described(self, weights, samples):
        return self.logits(weights, samples), np.random.default_rng(0).normal(
            size=(len(samples), 8)
        )

    def images_of(self, kind):
        return sum(key[0] == kind for key in self.stored)


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    folders = []
    for depth in (2, 3):
        folders.append(tmp_path_factory.mktemp("starts") / f"s{depth}")
        weights = small(global_pool=False, classes=(), depth=depth, input_size=(32, 32))
        export_weights(weights, "transformers", folders[-1])
        config = folders[-1] / "config.json"
        config.write_text(config.read_text().replace('"ipumae"', '"unread"'))
    return tuple(map(str, folders))


@pytest.fixture
def fit(tmp_path, starts, caplog):
    def run(labels=100, limit=900, weights=starts, **world):
        rng = np.random.default_rng(0)
        pixels = rng.integers(0, 256, (labels + 300, 8, 8), np.uint8)
        classes = np.arange(len(pixels)) % CLASSES
        pixels[:, 0, 0] = pixels[:, 0, 0] // CLASSES * CLASSES + classes
        np.savez(tmp_path / "d.npz", train_images=pixels[:labels], train_labels=classes[:labels])
        np.savez(tmp_path / "p.npz", images=pixels[labels:])
        paths = {"data_path": "d.npz", "unlabelled": "p.npz", "output": "run"}
        given = {name: str(tmp_path / x) for name, x in paths.items()}
        own, flags = checked({**given, "weights": weights, "device": "cpu"})
        fake = Fake(flags, **world)
        with caplog.at_level(logging.INFO, "ipumae"):
            job.lead(
                own, flags, fake, Folder(tmp_path / "run"), Budget(limit, 0.0, lambda: fake.now)
            )
        assert fake.now <= limit
        return summary(tmp_path / "run"), fake

    return run


def written_at(caplog):
    return [float(x.split()[-2]) for x in caplog.messages if x.startswith("Wrote")]


def test_a_usable_model_comes_first_and_the_better_start_wins(fit, caplog):
    found, fake = fit(520, signal={2: 0.25, 3: 0.4}, epoch=1e4)
    assert written_at(caplog)[0] == pytest.approx(200 * fake.pace)
    assert found["chosen"].startswith("s3-") and found["trained_on"]["labelled"] == 520
    assert not fake.runs and found["unaffordable"][0].startswith("LoRA")


def test_it_ends_early_when_nothing_can_win(fit):
    found, fake = fit(signal={2: 3, 3: 3})
    assert (fake.images_of(3), fake.runs, found["unaffordable"]) == (0, [], []) and fake.now < 5


def test_a_start_that_is_clearly_behind_gets_no_pool(fit):
    found, fake = fit(signal={2: 0.5, 3: 0.1}, epoch=1e4)
    assert (fake.images_of(2), fake.images_of(3), found["chosen"][:2]) == (400, 100, "s2")


def test_a_slow_start_is_fed_smaller_images_and_the_limit_holds(fit):
    found, fake = fit(limit=60, signal={2: 0.5}, pace=1.0)
    assert "at 16 pixels" in found["leaderboard"][0]["title"] and not fake.images_of(3)
    assert found["trained_on"]["labelled"] == 100 and found["unaffordable"]


def test_a_route_that_cannot_be_scored_on_enough_images_is_not_run(fit, starts):
    """There is time for one check of 14 images, on which it would look perfect."""
    found, fake = fit(
        70, limit=100, weights=starts[:1], signal={2: 0.4}, trained=9, epoch=10, pace=1e-3
    )
    assert not fake.runs and found["chosen"].startswith("s2-p")


def test_a_route_that_wins_on_every_fold_is_trained_on_all_the_labels(fit, starts):
    found, fake = fit(70, weights=starts[:1], signal={2: 0.4}, trained=9)
    names, flags, selections = zip(*fake.runs)
    assert names == (*(f"s2-lora-fold-{n}" for n in range(1, 6)), "s2-lora")
    assert (found["chosen"], found["leaderboard"][0]["images"]) == ("s2-lora", 70)
    assert [len(x.train) for x in selections] == [56] * 5 + [70] and flags[0]["pseudo_warmup"] == 1
    assert not np.array_equal(selections[0].targets, selections[1].targets)  # Each has its teacher.


def test_a_route_that_is_clearly_behind_stops_at_once(fit, starts):
    found, fake = fit(200, weights=starts[:1], signal={2: 0.5}, trained=0)
    assert [run[0] for run in fake.runs] == ["s2-lora-fold-1"] and found["chosen"].startswith(
        "s2-p"
    )


def test_with_no_start_a_cnn_is_checked_and_goes_on_with_all_the_labels(fit):
    found, fake = fit(500, limit=200, weights=("none",), signal={"cnn": 0.3}, trained=4)
    (first, _, _), (last, flags, selection) = fake.runs
    assert (first, last, found["chosen"], len(selection.train)) == (
        "cnn-self-fold-1",
        *["cnn-self"] * 2,
        500,
    )
    assert flags["finetune"].endswith("cnn-self-fold-1/model.safetensors") and fake.now > 170
