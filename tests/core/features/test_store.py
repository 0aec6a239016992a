"""The feature store: its keys, its size limit, and passes that are cut short."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from support.weights import images_for, small

from ipumae.core.features.frozen_model import FrozenModel
from ipumae.core.features.store import LIMIT_VARIABLE, Store
from ipumae.core.models import build
from ipumae.core.weights import Weights
from ipumae.util.config.request import request_from
from ipumae.util.data.digests import digests
from ipumae.util.data.samples import ArraySamples
from ipumae.util.errors import UserError
from ipumae.util.process.ranks import Ranks


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def keys(*numbers):
    return np.array(numbers, np.uint64)


def test_the_least_recently_used_go_first_across_sources(tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "7e-5")
    first, second, row = Store("a", 10_000), Store("b", 10_000), np.ones((1, 10_000), np.float16)
    for n, store in enumerate((first, second, first), 1):
        store.write(keys(n), n * row, 0.5)
    for path in tmp_path.rglob("*.features"):
        os.utime(path, (1, 1 + int(np.fromfile(path, first.record)["digest"][0])))
    assert first.read(keys(1, 2)).found.tolist() == [True, False]
    first.write(keys(4), 4 * row, 0.5)
    assert first.read(keys(4, 1, 3, 1)).values[:, 0].tolist() == [4, 1, 3, 1]
    assert not second.read(keys(2)).found.any()
    monkeypatch.setenv(LIMIT_VARIABLE, "lots")
    with pytest.raises(UserError, match="number of gigabytes"):
        Store("a", 1)


def test_a_file_with_any_flipped_bit_is_dropped_and_the_others_stay(tmp_path):
    rows = np.arange(6, dtype=np.float16).reshape(3, 2)
    Store("a", 2).write(keys(3), rows[2:], 0.5)
    other = set(tmp_path.rglob("*.features"))
    for byte in range(2 * Store("a", 2).record.itemsize):
        Store("a", 2).write(keys(1, 2), rows[:2], 0.5)
        (path,) = set(tmp_path.rglob("*.features")) - other
        content = bytearray(path.read_bytes())
        content[byte] ^= 4
        path.write_bytes(content)
        read = Store("a", 2).read(keys(1, 2, 3))
        assert read.found[2] and not read.found.all()
        assert (read.values[read.found] == rows[read.found]).all()


def test_a_read_opens_only_the_files_that_it_needs(monkeypatch):
    for n in range(1, 41):
        Store("a", 2).write(keys(n), np.full((1, 2), n, np.float16), 0.5)
    assert len(Store("a", 2)) == 40
    opened, open_file = [], Path.open
    monkeypatch.setattr(Path, "open", lambda x, *y, **z: opened.append(x) or open_file(x, *y, **z))
    monkeypatch.setattr(np, "memmap", None)
    assert Store("a", 2).read(keys(7, 99)).values[:, 0].tolist() == [7, 0]
    assert [x.suffix for x in opened if x.name != "index"] == [".features"]


def test_an_image_that_changes_meanwhile_is_not_stored_under_its_old_digest():
    weights = small(classes=())
    samples = ArraySamples(images_for(weights.spec, 4).numpy())
    before, source = digests(samples), extractor(weights)
    samples.images[1] = 0
    assert source(samples, before).found.tolist() == [True, False, True, True]
    assert source.store.has(before).tolist() == [True, False, True, True]


def extractor(weights, **flags):
    request = request_from("finetune", {"device": "cpu", "batch_size": 4, **flags})
    return FrozenModel(request, Ranks(), weights).extractor


def test_all_that_features_depend_on_is_in_the_key():
    weights = small(pool="summary", global_pool=False, classes=())
    changes = [{}, {"pool": None}, {"pool": "mean"}, {"crop_pct": 1.0}, {"mean": (0.1, 0.2, 0.3)}]
    sources = [extractor(Weights(weights.spec.changed(**x), weights.tensors)) for x in changes]
    other = {**weights.tensors, "norm.bias": weights.tensors["norm.bias"] + 1}
    sources += [extractor(Weights(weights.spec, other)), extractor(weights, precision="bf16")]
    assert len({x.store.folder for x in sources}) == len(sources)


def test_a_pass_that_is_cut_short_keeps_its_work_and_a_store_of_nothing_still_serves(monkeypatch):
    weights = small(pool="summary", global_pool=False, classes=(), crop_pct=1.0)
    images = images_for(weights.spec, 14)
    samples = ArraySamples(images.numpy())
    assert extractor(weights)(samples, digests(samples), 0, least=6).found.sum() == 8
    assert extractor(weights)(samples, digests(samples), 0).found.sum() == 8
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    with torch.no_grad():
        wanted = build(weights.spec, weights.tensors).features()({"images": images}).numpy()
    assert extractor(weights)(samples, digests(samples)).values == pytest.approx(wanted, abs=4e-3)
