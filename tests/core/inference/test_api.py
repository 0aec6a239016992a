"""`ipumae.api`."""

import itertools
import multiprocessing
import os

import numpy as np
import pytest
import torch
from PIL import Image
from support.images import opened, picture, pillow, saved, tiff
from support.processes import Job, living
from support.results import embed, predict, weights_file
from support.weights import CLASSES, close, pixel_values, transformers_model

from ipumae.api import UserError, load

RGB = picture()


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return weights_file(tmp_path_factory.mktemp("weights"), crop_pct=0.875)


@pytest.fixture(scope="module")
def model(weights):
    return load(weights, device="cpu", batch_size=4)


def test_the_api_and_the_commands_agree(model, weights, data, tmp_path):
    result, rows = model.predict(data / "val"), predict(weights, data / "val", tmp_path / "p.csv")
    assert model.classes == result.classes == CLASSES and len(result) == 13
    assert [(row["path"], row["label"]) for row in rows] == list(zip(result.paths, result.labels))
    close(torch.tensor([float(row["probability"]) for row in rows]), result.probabilities.max(1))
    assert [len(batch) for batch in model.predict_batches(data / "val")] == [4, 4, 4, 1]
    features = embed(weights, data / "val", tmp_path / "f.npz", "--pool", "cls")[1]
    np.testing.assert_allclose(model.embed(data / "val", "cls").features, features, atol=1e-5)


def test_every_way_to_give_an_image(weights, tmp_path):
    model, file = load(weights, device="cpu", pixel_type="float32"), tmp_path / "a.png"
    file.write_bytes(saved(RGB, "PNG"))
    chw = torch.from_numpy(RGB).permute(2, 0, 1)
    ways = [file, str(file), file.read_bytes(), pillow(RGB), RGB, RGB / 255, chw]
    result = model.embed(ways)
    assert result.paths[1:3] == [str(file), "images[2]"]
    batches = [np.stack([RGB, RGB]), chw[None], [RGB, RGB], tmp_path.glob("*.png")]
    rows = [result.features, *(model.embed(way).features for way in ways + batches)]
    assert np.concatenate(rows).shape == (20, 32)
    assert np.ptp(np.concatenate(rows), axis=0).max() < 1e-5


def test_a_pillow_image_gives_what_its_file_gives(model):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [
        saved(RGB, "PNG", exif=turned),
        saved(picture(bands=4), "PNG"),
        saved(picture(bands=2), "PNG"),
        saved(pillow(RGB).quantize(), "GIF", transparency=3),
        saved(pillow(RGB).convert("1"), "PNG"),
        saved(pillow(RGB).convert("CMYK"), "TIFF"),
        saved(Image.fromarray(RGB[:, :, 0].astype(np.uint16) * 200), "PNG"),
        tiff(RGB[:, :, 0] / np.float32(300)),
    ]
    close(model.preprocess(map(opened, files)), model.preprocess(files), 1e-6)


def test_what_is_left_out_is_named_and_rows_keep_their_places(model, tmp_path):
    closed = opened(saved(RGB, "PNG"))
    closed.close()
    given = [tmp_path / "absent.png", RGB, picture(bands=5), closed, b"text", 255 - RGB]
    result = model.predict(given)
    assert result.indices.tolist() == [1, 5] and result.paths == ["images[1]", "images[5]"]
    reasons = ("absent.png: No such", "[2]: expected 3 bands", "[3]: Pillow", "[4]: it is a file")
    assert [reason in text for reason, text in zip(reasons, result.unreadable)] == [True] * 4
    close(torch.from_numpy(result.probabilities[1:]), model.predict(255 - RGB).probabilities, 1e-6)
    with pytest.raises(UserError, match=r"absent\.png"):
        model.preprocess(given)


def test_mistakes_are_refused(model, weights):
    for call, message in (
        (lambda: load(weights, batchsize=2), "unknown setting 'batchsize'"),
        (lambda: load(weights, batch_size=0), "batch_size must be in"),
        (lambda: model.embed(RGB, pool="max"), "pool must be one of"),
        (lambda: model.predict([]), "no images"),
        (lambda: model.predict(None), "not an image"),
        (lambda: model.predict(RGB.astype(np.int64)), "int64"),
    ):
        with pytest.raises(UserError, match=message):
            call()


def test_the_network_is_the_users_to_train(weights):
    model = load(weights, device="cpu")
    pixels, before = model.preprocess([RGB, 255 - RGB]), model.predict([RGB, 255 - RGB])
    close(model.logits(pixels).softmax(1), before.probabilities, 1e-6)
    close(model.features(pixels, "cls"), model.embed([RGB, 255 - RGB], "cls").features, 1e-5)
    rarest = int(before.probabilities.sum(0).argmin())
    optimizer = torch.optim.SGD(model.network.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (-model.logits(pixels).log_softmax(1)[:, rarest].mean()).backward()
        optimizer.step()
    assert model.predict([RGB, 255 - RGB]).labels == [CLASSES[rarest]] * 2 != before.labels


def test_reconstructions_are_those_of_transformers(tmp_path):
    reference = transformers_model("ViTMAEForPreTraining", mask_ratio=0.5)
    reference.save_pretrained(tmp_path)
    model = load(tmp_path, device="cpu", crop_pct=1, batch_size=2)
    given = [picture(16, 16, seed=seed) for seed in range(5)]
    result = model.reconstruct(given, count=3)
    assert result.indices.tolist() == [0, 2, 4] and result.masked.mean() == 0.5
    close(torch.from_numpy(result.original), np.stack(given[::2]) / np.float32(255), 0)

    values = pixel_values(torch.from_numpy(np.stack(given[::2])), model.network.spec)
    noise = torch.from_numpy(result.masked[:, ::4, ::4]).flatten(1).float()  # The lowest stay.
    with torch.no_grad():
        drawn = reference.unpatchify(reference(values, noise=noise).logits).permute(0, 2, 3, 1)
    theirs = drawn.numpy() * model.spec.std + model.spec.mean
    expected = np.where(result.masked[..., None], theirs, result.original)
    np.testing.assert_allclose(result.rebuilt, expected, atol=1e-4)
    assert model.reconstruct(given, mask_ratio=0.25).masked.mean() == 0.25
    assert model.spec.mask_ratio == model.network.spec.head.mask_ratio == 0.5


def test_an_iterator_is_read_only_as_far_as_is_needed(model, tmp_path):
    given, taken = [picture(seed=seed) for seed in range(11)], []
    given[4:8] = [b"text"] * 4  # A whole batch.
    batches = model.embed_batches(taken.append(x) or x for x in itertools.cycle(given))
    assert [(len(next(batches)), len(taken)) for _ in range(3)] == [(4, 4), (0, 8), (4, 12)]
    batches.close()

    file = tmp_path / "a.png"
    file.write_bytes(saved(RGB, "PNG"))
    given = [file] * 13 + given + [file] * 50
    lazy, whole = model.embed(iter(given)), model.embed(given)
    assert (lazy.paths, lazy.unreadable) == (whole.paths, whole.unreadable)
    assert lazy.indices.tolist() == whole.indices.tolist() and lazy.paths[13] == "images[13]"
    assert np.array_equal(lazy.features, whole.features)
    for nothing, message in (([], "no images"), ([b"text"] * 5, "none of the 5 images")):
        with pytest.raises(UserError, match=message):
            model.predict(iter(nothing))


def labels_by_workers(weights, file):
    return load(weights, device="cpu", num_workers=2).predict([file] * 512).labels


def in_a_pool_and_then_abandoned(weights, file):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        theirs = pool.apply(labels_by_workers, (weights, file))
    multiprocessing.set_start_method(None, force=True)
    for batch in load(weights, device="cpu", num_workers=2).predict_batches([file] * 512):
        assert theirs == batch.labels * 8
        assert os.getpid() in (parent for parent, _ in living().values())
        break
    assert os.getpid() not in (parent for parent, _ in living().values())
    assert multiprocessing.get_start_method(allow_none=True) is None
    return 0


@pytest.mark.slow
def test_workers_run_in_a_pool_and_end_with_the_loop(weights, tmp_path):
    (tmp_path / "a.png").write_bytes(saved(RGB, "PNG"))
    Job(1, in_a_pool_and_then_abandoned, weights, tmp_path / "a.png").succeed()
