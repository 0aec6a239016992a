"""By default the network sees the whole image, the right way round, with its contrast."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json

import numpy as np
import pytest
from PIL import Image
from support import ipumae, summary, write_images
from support.fits import dinov2, save, scene, write_arrows
from support.results import weights_file
from support.small_runs import config_of, without_reports

from ipumae import api
from ipumae.util.config.settings import Settings
from ipumae.util.data.augment.augmenter import Augmenter
from ipumae.util.data.codecs.decoding import decode
from ipumae.util.data.images.reader import Reader


def run(output, data, *flags, task="finetune"):
    assert ipumae(task, "--data_path", data, "--output", output, "--device", "cpu", *flags) == 0
    return output


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("strips"), np.random.default_rng(0)
    for n in range(60):
        pixels = rng.normal(80, 10, (32, 128, 3))
        pixels[4:28, 2:14] += 150 * (n % 2)
        save(folder / ("train", "val")[n >= 40] / ("good", "bad")[n % 2] / f"{n}.png", pixels)
    return folder


@pytest.mark.parametrize("flags", ["--model cnn --epochs 8", "--finetune {} --linear_probe"])
def test_a_defect_at_one_end_is_learnt(flags, strips, dinov2, tmp_path):
    assert summary(run(tmp_path, strips, *flags.format(dinov2).split()))["eval"]["acc1"] == 100


@pytest.mark.parametrize("flags", ["", "--input_size 96 --regression", "--linear_probe --lr 1"])
def test_every_view_in_training_and_scoring_has_both_ends(flags, strips, tmp_path):
    files = sorted(strips.glob("train/*/*"))
    (table := tmp_path / "t.csv").write_text("".join(f"{x},{n % 2}\n" for n, x in enumerate(files)))
    start = ["--finetune", weights_file(tmp_path, crop_pct=0.875)] * ("probe" in flags)
    folder = run(tmp_path / "run", table, *flags.split(), *start, "--max_steps", 1)
    names = ("crop_scale", "crop_ratio", "crop_shape")
    reader = Reader(api.load(folder).spec)
    augmenter = Augmenter(reader, Settings(**{x: config_of(folder)[x] for x in names}))
    image, rng = reader.open(files[0].read_bytes()), np.random.default_rng(0)
    assert {augmenter.geometry(image, rng)[0] for _ in range(20)} == {(0, 0, 32, 128)}
    assert reader.spec.crop_pct == 1


def test_a_named_recipe_keeps_its_crops_and_its_flips(tmp_path):
    arrows = write_arrows(tmp_path / "arrows", 40)
    flags = ("--config", "tiny_finetune", "--input_size", 96, "--max_steps", 1)
    found = config_of(run(tmp_path / "run", arrows, *flags))
    assert (found["crop_pct"], found["crop_shape"], found["hflip"]) == (0.875, "input", 0.5)


def test_arrows_are_not_mirrored_even_after_a_resume_and_other_images_are(data, tmp_path):
    write_arrows(tmp_path / "arrows/train", 60)
    write_arrows(tmp_path / "arrows/val", 20, seed=1)
    flags = ("--model", "cnn", "--epochs", 12)
    run(tmp_path / "run", tmp_path / "arrows", *flags, "--max_steps", 1)
    assert summary(run(tmp_path / "run", tmp_path / "arrows", *flags))["eval"]["acc1"] == 100
    assert config_of(run(tmp_path / "other", data, *flags, "--max_steps", 1))["hflip"] == 0.5


def test_no_copy_of_a_held_out_image_is_trained_on(tmp_path):
    rng = np.random.default_rng(0)
    for n in range(20):
        pixels = scene(rng)
        for frame in range(3):
            save(tmp_path / "data" / "ab"[n % 2] / f"{n}-{frame}.png", rng.normal(pixels, 3))
    folder = run(tmp_path / "run", tmp_path / "data", "--model", "cnn", "--max_steps", 1)
    held = json.loads((folder / "split.json").read_text())["val"]
    assert len(held) == 3 * len({name.partition("-")[0] for name in held})
    assert ipumae("finetune", "--eval", "--resume", folder, "--data_path", tmp_path / "data") == 0
    assert summary(folder / "eval")["eval"]["n"] == len(held)


def test_twelve_bits_in_sixteen_keep_their_contrast_under_published_weights(dinov2, tmp_path):
    rng = np.random.default_rng(0)
    for n in range(8):
        (folder := tmp_path / "data" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 4096, (16, 16), np.uint16)).save(folder / f"{n}.png")
    model = api.load(
        run(tmp_path / "run", tmp_path / "data", "--finetune", dinov2, "--linear_probe")
    )
    fed = (model.preprocess(tmp_path / "data").numpy() - model.spec.mean) / model.spec.std
    assert abs(fed.mean()) < 0.1 and 0.9 < fed.std() < 1.1


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_eight_bit_values_in_a_wider_type_are_refused(dtype, tmp_path):
    model, pixels = api.load(weights_file(tmp_path)), scene(np.random.default_rng(0))
    with pytest.raises(api.UserError, match="0 to 255"):
        model.predict([pixels.astype(dtype)])
    assert len(model.predict([(pixels / 255 * np.iinfo(dtype).max * 0.9).astype(dtype)])) == 1


def test_floats_up_to_255_are_refused(tmp_path):
    with pytest.raises(api.UserError, match="another scale"):
        api.load(weights_file(tmp_path)).predict([scene(np.random.default_rng(0))])


def test_white_shapes_on_transparency_are_seen(tmp_path):
    pixels = np.full((8, 8, 4), 255)
    pixels[:4, :, 3] = 0
    found = decode(save(tmp_path / "a.png", pixels).read_bytes())
    assert (found[:4] == 0).all() and (found[4:] == 255).all()
