"""The sampler, the collater and mixup."""

from collections import Counter

import numpy as np
import pytest
import torch

from ipumae.util.config.settings import Settings
from ipumae.util.config.spec import Preprocessing
from ipumae.util.data.batches.batch_fields import Allowed, DropPath, Permutation, Target
from ipumae.util.data.batches.collate import EvaluationCollater, TrainingCollater
from ipumae.util.data.batches.loader import load
from ipumae.util.data.batches.sampler import Sampler
from ipumae.util.data.dataset import dataset_from_arrays
from ipumae.util.data.images.reader import Reader

IMAGES, SIZE = 12, (16, 24)
SPEC, PATCHES = Preprocessing(SIZE), 24
LEVELS = 20 * np.arange(IMAGES)
#: Each image is its own class, and one flat level, so a row's pixels tell what it is a mix of.
FLAT = np.broadcast_to(LEVELS[:, None, None, None], (IMAGES, *SIZE, 3)).astype(np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (IMAGES, 32, 32, 3), np.uint8)
MODES = ("batch", "pair", "elem")


def samples_of(pixels):
    return dataset_from_arrays({"train": (pixels, np.arange(IMAGES))}, tuple("abcdefghijkl")).train


def collater(samples, total, share=None, masked=False, **options):
    s = Settings(global_batch_size=total, **options)
    fields = {"order": Permutation(PATCHES)} if masked else {"target": Target(samples, IMAGES)}
    if s.drop_path:
        fields["drop_path"] = DropPath(3, s.drop_path, s.seed)
    if samples.excluded is not None:
        fields["allowed"] = Allowed(samples, IMAGES)
    return TrainingCollater(
        samples, Reader(SPEC, s.pixel_type or "uint8"), s, fields, share or total
    )


def sampler(total, rows=None, seed=0, crops=1, steps=()):
    per_epoch = -(-IMAGES * crops // total)
    return Sampler(seed, IMAGES, total, per_epoch, rows or range(total), steps, crops)


def joined(parts):
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def assert_same(one, other):
    assert one.keys() == other.keys()
    assert all(torch.equal(one[name], other[name]) for name in one)


def test_an_epoch_shows_every_image_and_fills_up_from_its_own_start():
    order = [key.sample for key in sampler(5, steps=range(1, 7))]
    for epoch in (order[:15], order[15:]):
        assert sorted(epoch[:IMAGES]) == list(range(IMAGES))
        assert epoch[IMAGES:] == epoch[:3]
    assert order[:15] != order[15:]
    assert order != [key.sample for key in sampler(5, seed=1, steps=range(1, 7))]
    assert order[20:] == [key.sample for key in sampler(5, steps=range(5, 7))]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rows", [1, 3, 7, 8])
@pytest.mark.parametrize("pixel_type", ["uint8", "float32"])
def test_mixing_loses_no_row_and_targets_describe_the_pixels(mode, rows, pixel_type):
    collate = collater(
        samples_of(FLAT), rows, mixup=0.8, cutmix=1.0, mixup_mode=mode, pixel_type=pixel_type
    )
    mixed = 0
    for keys in sampler(rows, steps=range(1, 9)).batches():
        batch = collate(keys)
        target, own = batch["target"].numpy(), [key.sample for key in keys]
        assert batch["sample"].tolist() == own
        assert batch["images"].dtype == getattr(torch, pixel_type)
        np.testing.assert_allclose(target.sum(1), 1, atol=1e-6)
        levels = batch["images"].double().mean((1, 2, 3)) * (1 if pixel_type == "uint8" else 255)
        np.testing.assert_allclose(levels, target @ LEVELS, atol=0.51)
        for row in range(rows):
            assert set(np.flatnonzero(target[row])) <= {own[row], own[min(row ^ 1, rows - 1)]}
        mixed += np.count_nonzero(target.max(1) < 1)
    assert bool(mixed) == (rows > 1)


def shares(step, **options):
    """What each row of one update keeps of its own image."""
    batch = collater(samples_of(FLAT), IMAGES, **options)(sampler(IMAGES).keys(step))
    return batch["target"][range(IMAGES), batch["sample"].long()].numpy(), batch["images"]


@pytest.mark.parametrize(("mode", "draws"), [("batch", 1), ("pair", 6), ("elem", 12)])
def test_each_mode_draws_as_often_as_it_says(mode, draws):
    first, second = (shares(step, mixup=1.0, mixup_mode=mode)[0] for step in (1, 2))
    assert len(set(first)) == draws
    assert not set(first) & set(second)


def test_mixing_probabilities_and_box_limits():
    options = {"mixup": 5.0, "cutmix_minmax": (0.5, 0.75), "mixup_mode": "elem"}
    kinds = Counter()
    for step in range(1, 41):
        for own, image in zip(*shares(step, mixup_prob=0.6, mixup_switch_prob=0.25, **options)):
            kind = "plain" if own == 1 else "blend" if image.min() == image.max() else "cut"
            kinds[kind] += 1 / (40 * IMAGES)
            assert kind != "cut" or 0.5**2 <= 1 - own <= 0.75**2
    assert kinds == pytest.approx({"plain": 0.4, "blend": 0.45, "cut": 0.15}, abs=0.06)


BUSY = {"mixup": 0.8, "cutmix": 1.0, "drop_path": 0.5, "reprob": 0.5, "aa": "rand-m9-mstd0.5-inc1"}


@pytest.mark.parametrize(("total", "mode"), [(8, "batch"), (7, "elem"), (3, "pair"), (1, "batch")])
def test_workers_modes_and_chunks_give_the_same_batches(total, mode):
    collate = collater(samples_of(NOISE), total, mixup_mode=mode, **BUSY)
    keys = list(sampler(total, steps=range(1, 6)).batches())
    expected = joined([collate(update) for update in keys])
    for workers, chunk, ahead in [(2, None, False), (1, None, True), (2, 2, True), (3, 4, True)]:
        with load(collate, keys, total, workers=workers, chunk=chunk, ahead=ahead) as batches:
            got = [{name: value.clone() for name, value in batch.items()} for batch in batches]
        assert_same(joined(got), expected)


@pytest.mark.parametrize("mode", MODES)
def test_even_shares_make_up_the_one_process_batch(mode):
    options = {"mixup_mode": mode, "resplit": True, **BUSY}
    whole = collater(samples_of(NOISE), 8, **options)(sampler(8).keys(3))
    half = collater(samples_of(NOISE), 8, 4, **options)
    assert_same(joined([half(sampler(8, range(n, n + 4)).keys(3)) for n in (0, 4)]), whole)


def test_drop_path_rises_with_depth_and_keeps_the_mean():
    collate = collater(samples_of(FLAT), 600, drop_path=0.4)
    keep = collate(sampler(600).keys(1))["drop_path"]
    assert (keep == 0).float().mean((0, 2)).tolist() == pytest.approx([0, 0.2, 0.4], abs=0.04)
    assert keep.mean((0, 2)).tolist() == pytest.approx([1, 1, 1], abs=0.07)


def test_several_crops_come_from_one_read_and_do_not_depend_on_chunks(monkeypatch):
    samples, reads = samples_of(NOISE), []
    monkeypatch.setattr(type(samples), "read", lambda _, i: reads.append(i) or NOISE[i])
    collate = collater(samples, 36, masked=True, crops_per_image=3)
    keys = sampler(36, crops=3).keys(1)
    batch = collate(keys)
    assert sorted(reads) == list(range(IMAGES))
    assert batch["sample"].tolist() == np.repeat(reads, 3).tolist()
    for name in ("images", "order"):
        assert len(batch[name].flatten(1).unique(dim=0)) == 36
    assert (batch["order"].sort().values == torch.arange(PATCHES)).all()
    assert_same(joined([collate(keys[n : n + 2]) for n in range(0, 36, 2)]), batch)


def test_ignored_labels_and_exclusions_reach_the_target():
    samples = samples_of(FLAT)
    samples.labels[3] = -1
    samples.excluded = np.zeros((IMAGES, IMAGES), bool)
    samples.excluded[5, :2] = True
    batch = collater(samples, IMAGES)(sampler(IMAGES).keys(1))
    order = batch["sample"].argsort()
    assert batch["target"][order].sum(1).tolist() == [n != 3 for n in range(IMAGES)]
    assert batch["allowed"][order].sum(1).tolist() == [{3: 0, 5: 10}.get(n, 12) for n in range(12)]


def test_only_training_puts_another_image_in_a_bad_files_place(monkeypatch):
    samples = samples_of(FLAT)
    monkeypatch.setattr(type(samples), "read", lambda _, i: b"" if i == 4 else FLAT[i])
    collate, keys = collater(samples, IMAGES), sampler(IMAGES).keys(1)
    batch, row = collate(keys), [key.sample for key in keys].index(4)
    stand_in = batch["sample"][row].item()
    assert stand_in != 4
    assert batch["unread"].tolist() == [4 if n == row else -1 for n in range(IMAGES)]
    assert batch["target"][row].argmax() == stand_in
    assert (batch["images"][row] == LEVELS[stand_in]).all()
    assert collate([keys[row]])["sample"].item() == stand_in

    scored = EvaluationCollater(samples, Reader(SPEC), {})([5, 4, -1])
    assert (scored["sample"].tolist(), scored["unread"].tolist()) == ([5, -1, -1], [-1, 4, -1])
    assert not scored["images"][1:].any()
