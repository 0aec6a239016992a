"""DALI's input path against our own loader. What needs DALI skips where it is absent."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from support.agreement import assert_identical
from support.small_runs import refusal, small, small_argv, without_reports  # noqa: F401

from ipumae.core.backends.choice import make_backend
from ipumae.core.training.assembly import assemble, planned
from ipumae.util.config.request import read_request
from ipumae.util.data.batches.crops import CROP, CropCollater
from ipumae.util.process.ranks import Ranks
from ipumae.util.tracking.recorder import Recorder

FLAGS = "--input_size 48 64 --patch_size 16 --in_chans 3 --batch_size 8 --val_split 0 --vflip 0.5"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
UNUSUAL = ("cmyk.jpg", "cut.jpg", "other.png", "turned.jpg")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    both = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for n in range(10):
        both[n % 2].crop((20 * n, 10 * n, 301 + 30 * n, 260)).save(folder / f"{n}.jpg", quality=90)
    photo, turned = both[0].resize((200, 150)), Image.Exif()
    turned[274] = 6
    photo.convert("L").save(folder / "grey.jpg")
    photo.save(folder / "progressive.jpg", progressive=True)
    photo.convert("CMYK").save(folder / "cmyk.jpg")
    photo.save(folder / "other.png")
    photo.save(folder / "turned.jpg", exif=turned)
    (folder / "cut.jpg").write_bytes((folder / "0.jpg").read_bytes()[:5000])
    return folder


def run_on(photos, flags):
    argv = small_argv("pretrain", photos, "unused", f"{FLAGS} --no_fast_decode {flags}")
    plan, splits = planned(read_request("pretrain", argv[1:]), Ranks(), None)
    if "--crops_per_image" in flags:  # Some published weights ask for this filter.
        fed = dataclasses.replace(plan.spec.preprocessing, interpolation="bilinear")
        plan = dataclasses.replace(plan, spec=dataclasses.replace(plan.spec, preprocessing=fed))
    return assemble(make_backend(plan, Ranks()), splits, Recorder(), None)


def loaded(run):
    with run.backend.loader(run.collater, dataclasses.replace(run.sampler, steps=range(1, 5))) as x:
        batches = [{name: values.cpu().clone() for name, values in b.items()} for b in x]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def test_the_crops_are_our_own_and_unusual_files_are_decoded_here(photos):
    run = run_on(photos, "--batch_size 16")
    keys, reader, samples = run.sampler.keys(1), run.collater.reader, run.collater.samples
    ours, told = run.collater(keys), CropCollater(run.collater)(keys)
    assert all(torch.equal(told[name], ours[name]) for name in ours.keys() - {"images"})
    for row, key in enumerate(keys):
        top, left, height, width, across, down = told[CROP][row].tolist()
        assert (height == 0) == samples.name(key.sample).endswith(UNUSUAL)
        view = told["images"][row].numpy()
        if height:
            photo = Image.open(samples.name(key.sample)).convert("RGB")
            part = photo.crop((left, top, left + width, top + height))
            view = np.array(part.resize(reader.spec.input_size[::-1], Image.BICUBIC))
            view = view[:: 1 - 2 * down, :: 1 - 2 * across]
        assert np.abs(view - ours["images"][row].numpy().astype(int)).mean() < 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flags", ["--num_workers 0", "--num_workers 1 --crops_per_image 2"])
def test_dali_gives_our_batches(flags, device, photos, caplog):
    pytest.importorskip("nvidia.dali")
    ours, theirs = (
        loaded(run_on(photos, f"{flags} --device {device} {x}")) for x in ("", "--dali")
    )
    assert theirs.keys() == ours.keys()
    assert all(torch.equal(theirs[name], ours[name]) for name in ours.keys() - {"images"})
    errors = (theirs["images"].float() - ours["images"]).abs().mean((1, 2, 3))
    assert 0 < errors.max() < 2
    assert "DALI cannot" not in caplog.text


def test_a_batch_that_dali_fails_on_is_loaded_without_it(photos, monkeypatch):
    dali = pytest.importorskip("nvidia.dali")
    original, calls = dali.Pipeline.run, []

    def run(self, files, crops):
        calls.append(None)
        return original(
            self, files=[x[:50] for x in files] if len(calls) == 2 else files, crops=crops
        )

    monkeypatch.setattr(dali.Pipeline, "run", run)
    ours, theirs = (
        loaded(run_on(photos, f"--num_workers 0 {x}"))["images"] for x in ("", "--dali")
    )
    same = [torch.equal(*pair) for pair in zip(ours.split(8), theirs.split(8))]
    assert same == [False, True, False, False]


def test_a_resume_is_exact(photos, tmp_path):
    pytest.importorskip("nvidia.dali")
    flags = f"{FLAGS} --dali --epochs 3"
    small("pretrain", photos, tmp_path / "whole", f"{flags} --num_workers 1")
    for more in ("--max_steps 3", ""):
        small("pretrain", photos, tmp_path / "cut", f"{flags} --num_workers 0 {more}")
    assert_identical(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rot90 --reprob 0.2", "also has --rot90, --reprob"),
        ("--in_chans 1", "8-bit RGB"),
        ("", "needs NVIDIA DALI"),
    ],
)
def test_what_dali_cannot_do_is_refused(flags, words, data, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert words in refusal(capsys, *small_argv("pretrain", data, tmp_path, f"--dali {flags}"))
