"""Fine-tuning, probing, --eval and watching pre-training, from the command line."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import PLAIN, events, ipumae, losses, summary, tensors, write_images
from support.small_runs import config_of, refusal, small, small_argv, without_reports  # noqa: F401
from torch.nn import functional as F

from ipumae.core.evaluation import classifier_validation
from ipumae.core.evaluation.ridge_probe import ridge_logits
from ipumae.core.evaluation.scorer import Scorer
from ipumae.core.models import build
from ipumae.core.weights import Weights, load_weights, save_weights
from ipumae.util.data.batches.collate import TrainingCollater


@pytest.fixture(scope="module")
def classifier(data, tmp_path_factory):
    return small("finetune", data, tmp_path_factory.mktemp("classifier"), "--lr 1e-2 --epochs 5")


@pytest.fixture(scope="module")
def mae(data, tmp_path_factory):
    return small("pretrain", data, tmp_path_factory.mktemp("mae"))


@pytest.fixture
def batches(monkeypatch):
    """Every training batch of the runs that follow."""
    seen, collate = [], TrainingCollater.__call__
    monkeypatch.setattr(
        TrainingCollater, "__call__", lambda *a: seen.append(collate(*a)) or seen[-1]
    )
    return seen


def scored(weights, data, output, *flags):
    argv = ("--eval", "--resume", weights, "--data_path", data, "--output", output, *flags)
    assert ipumae("finetune", *PLAIN, *argv) == 0
    return summary(output)["eval"]


def same_weights(one, other):
    one, other = tensors(one), tensors(other)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def edited(source, path, change=lambda tensors: None, **fields):
    weights = load_weights(str(source))
    change(weights.tensors)
    spec = weights.spec.changed(**fields)
    kept = {
        name: weights.tensors[name] for name in build(spec).state_dict() if name in weights.tensors
    }
    save_weights(path, Weights(spec, {**build(spec).state_dict(), **kept}))
    return path


def test_both_commands_need_only_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "images", {"a": 10, "b": 10}, size=(16, 16))
    assert ipumae("pretrain", "--data_path", "images", "--max_steps", 1) == 0
    argv = ("--data_path", "images", "--max_steps", 1, "--finetune", "runs/pretrain")
    assert ipumae("finetune", *argv) == 0
    config = config_of(tmp_path / "runs/finetune")
    assert (config["input_size"], config["nb_classes"], config["layer_decay"]) == (
        [16, 16],
        2,
        0.75,
    )
    assert summary(tmp_path / "runs/finetune")["eval"]["n"] == 2


@pytest.mark.parametrize("task", ["pretrain", "finetune"])
def test_a_runs_config_is_a_recipe(task, data, tmp_path):
    straight = small(task, data, tmp_path / "straight", "--drop_path 0.2 --opt sgd")
    assert ipumae(task, "--config", straight / "config.yml", "--output", tmp_path / "copy") == 0
    assert same_weights(straight, tmp_path / "copy")

    stopped = small(task, data, tmp_path / "stopped", "--drop_path 0.2 --opt sgd --max_steps 3")
    assert ipumae(task, "--config", stopped / "config.yml", "--max_steps", "none") == 0
    assert same_weights(straight, stopped)

    other = write_images(tmp_path / "other", {"x": 9, "y": 9})
    flags = (
        "--data_path",
        other,
        "--blr",
        0.32,
        "--batch_size",
        4,
        "--accum_iter",
        2,
        "--opt",
        "adam",
    )
    assert ipumae(task, "--config", straight, "--output", tmp_path / "changed", *flags) == 0
    config = config_of(tmp_path / "changed")
    assert (config["lr"], config["global_batch_size"], config["drop_path"]) == (0.01, 8, 0.2)


# Labels and batches


def test_classes_come_from_the_data(classifier, tmp_path, capsys):
    five = write_images(tmp_path / "five", dict.fromkeys("abcde", 4))
    argv = small_argv("finetune", five, tmp_path / "no", "--nb_classes 3")
    assert "the data has 5 classes" in refusal(capsys, *argv)

    def headless(tensors):
        del tensors["head.weight"], tensors["head.bias"]

    names = [f"class {n}" for n in range(1000)]
    wide = edited(classifier, tmp_path / "wide.safetensors", headless, classes=names)
    run = small("finetune", five, tmp_path / "run", f"--finetune {wide} --lr 0")
    assert "Replacing the head: it has 1000 classes" in capsys.readouterr().out
    assert load_weights(str(run)).spec.classes == tuple("abcde")
    assert tensors(run)["head.weight"].std().item() == pytest.approx(2e-5, rel=0.3)


@pytest.mark.parametrize(("rows", "steps"), [(1, 20), (3, 7), (7, 3), (64, 1)])
def test_any_batch_size_shows_every_image_under_mixup(rows, steps, batches, tmp_path):
    images = write_images(tmp_path / "images", {"a": 10, "b": 10})
    flags = f"--batch_size {rows} --mixup 0.8 --cutmix 1 --epochs 1 --val_split 0 --num_workers 0"
    assert summary(small("finetune", images, tmp_path / "run", flags))["steps"] == steps
    assert set(torch.cat([batch["sample"] for batch in batches]).tolist()) == set(range(20))
    assert all(batch["target"].sum(1).allclose(torch.ones(rows)) for batch in batches)


def test_loader_settings_change_no_number(data, tmp_path):
    flags = "--batch_size 7 --mixup 0.8 --cutmix 1 --mixup_mode elem --max_steps 4 --num_workers"
    loaders = ["0", "2 --async_type normal", "1 --async_type async", "2 --rebatched_worker_size 2"]
    runs = [
        small("finetune", data, tmp_path / str(n), f"{flags} {x}") for n, x in enumerate(loaders)
    ]
    assert all(same_weights(runs[0], run) for run in runs[1:])


def test_a_model_that_always_says_the_majority(classifier, tmp_path):
    def always_ant(tensors):
        tensors["head.weight"].zero_()
        tensors["head.bias"].copy_(torch.tensor([5.0, 0, 0, 0]))

    weights = edited(classifier, tmp_path / "ant.safetensors", always_ant)
    images = write_images(tmp_path / "images", {"ant": 95, "bee": 5}, size=(8, 8))
    scores = scored(weights, images, tmp_path / "both")
    assert (scores["acc1"], scores["balanced_acc"], round(scores["macro_f1"], 1)) == (95, 50, 48.7)
    assert json.loads((tmp_path / "both/scores.json").read_text())["per_class"][1]["recall"] == 0
    shutil.rmtree(images / "bee")
    assert scored(weights, images, tmp_path / "one")["auroc"] is None


def test_a_steps_loss_is_the_weighted_sum_over_all_rows(classifier, batches, tmp_path):
    images = write_images(tmp_path / "d", {"ant": 9, "bee": 3, "cat": 2, "dog": 2, "unsure": 4})
    flags = "--loss_weight linear --mixup 1 --ignore_labels unsure --val_split 0 --max_steps 1"
    flags += f" --finetune {classifier} --batch_size 5 --accum_iter 4 --smoothing 0 --num_workers 0"
    (record,) = events(small("finetune", images, tmp_path / "run", flags))
    start, (batch,) = load_weights(str(classifier)), batches
    logits = build(start.spec, start.tensors).logits()({"images": batch["images"]})
    assert batch["target"].sum().item() == pytest.approx(16)
    expected = F.cross_entropy(logits, batch["target"], 4 / torch.tensor([9.0, 3, 2, 2]))
    assert record["loss"] == record["loss_ce"] == pytest.approx(expected.item(), rel=1e-5)


def test_several_labels_and_a_teacher(data, classifier, tmp_path):
    rows = [f"{path},{path.parent.name}|animal\n" for path in sorted(data.glob("train/*/*"))]
    (tmp_path / "t.csv").write_text("".join(["path,label\n", *rows]))
    run = small("finetune", tmp_path / "t.csv", tmp_path / "run", "--multi_label --pos_weight 2")
    assert events(run)[-1]["loss_bce"] < events(run)[0]["loss_bce"]
    assert scored(run, tmp_path / "t.csv", tmp_path / "eval")["map"] == summary(run)["best"]["map"]

    flags = f"--teacher {classifier} --distill_alpha 0.75 --lr 1e-2"
    first, *_, last = events(small("finetune", data, tmp_path / "student", flags))
    assert first["loss"] == pytest.approx(0.25 * first["loss_ce"] + 0.75 * first["loss_distill"])
    assert last["loss_distill"] < first["loss_distill"]


def test_the_held_out_split_keeps_groups_is_saved_and_is_what_eval_scores(tmp_path):
    images = write_images(tmp_path, {f"patient{n}": 6 for n in range(10)})
    rows = [
        f"{p.relative_to(images)},{int(p.parent.name[-1]) % 2},{p.parent.name}\n"
        for p in sorted(images.glob("*/*.png"))
    ]
    table = tmp_path / "table.csv"
    table.write_text("".join(["path,label,group\n", *rows]))

    def held_out(name, flags):
        run = small("finetune", table, tmp_path / name, f"--val_split 0.2 --epochs 1 {flags}")
        return json.loads((run / "split.json").read_text())["val"]

    names = held_out("run", "--seed 3")
    assert (len(names), len({name.split("/")[-2] for name in names})) == (12, 2)
    assert held_out("same", "--seed 4 --split_seed 3") == names != held_out("other", "--seed 4")
    scores = scored(tmp_path / "run", table, tmp_path / "eval")
    assert (scores["n"], scores["loss"]) == (
        12,
        pytest.approx(summary(tmp_path / "run")["eval"]["loss"]),
    )


# The best weights, the average and the probe


@pytest.mark.parametrize(
    ("flags", "best_step", "steps"),
    [
        ("--epochs 6", 12, 24),
        ("--epochs 6 --best_metric loss", 20, 24),
        ("--epochs 6 --early_stopping 2", 12, 16),
    ],
)
def test_best_weights_early_stopping_and_one_test(
    flags, best_step, steps, data, tmp_path, monkeypatch
):
    shutil.copytree(data, tmp_path / "data")
    write_images(tmp_path / "data/test", dict.fromkeys(("ant", "bee", "cat", "dog"), 2), seed=5)
    script = iter(zip([10, 50, 50, 40, 30, 20], [9, 8, 7, 6, 1, 5]))
    given, score = [], Scorer.__call__

    def scripted(scorer, samples, weights):
        given.append((len(samples), weights["head.weight"].clone()))
        result = score(scorer, samples, weights)
        if len(samples) == 13:
            result.summary["acc1"], result.summary["loss"] = next(script)
        return result

    monkeypatch.setattr(Scorer, "__call__", scripted)
    monkeypatch.setattr(classifier_validation, "LEAST_TO_CHOOSE", 13)
    run = small("finetune", tmp_path / "data", tmp_path / "run", f"{flags} --max_steps 14")
    assert "test" not in summary(run)
    del given[-1]  # The stop was scored too, and must change nothing.
    script = iter(zip([40, 30, 20], [6, 1, 5]))
    for _ in range(2):
        small("finetune", tmp_path / "data", run, flags)

    result = summary(run)
    assert (result["status"], result["steps"], result["best"]["step"]) == (
        "finished",
        steps,
        best_step,
    )
    assert [count for count, _ in given] == [13] * (steps // 4) + [8]
    best = tensors(run / "best.safetensors")["head.weight"]
    assert torch.equal(best, given[best_step // 4 - 1][1])
    assert torch.equal(best, given[-1][1])
    assert [record["weights_step"] for record in events(run, "test")] == [best_step]


def test_the_average_is_its_formula_and_is_scored_and_kept(data, classifier, tmp_path):
    flags = (
        f"--finetune {classifier} --epochs 1 --ema_decay 0.6 --save_steps 1 --keep_checkpoints 9"
    )
    run = small("finetune", data, tmp_path / "run", f"{flags} --freeze_blocks 1")
    start = expected = load_weights(str(classifier)).tensors
    for path in sorted(run.glob("checkpoints/*.safetensors")):
        latest = load_weights(str(path)).tensors
        expected = {name: 0.6 * expected[name] + 0.4 * latest[name] for name in start}
    torch.testing.assert_close(tensors(run / "ema.safetensors"), expected)
    moved = {
        name.rsplit(".", 1)[0][:8] for name in start if not torch.equal(start[name], latest[name])
    }
    assert moved == {"blocks.1", "fc_norm", "head"}
    scores = scored(run / "best_ema.safetensors", data, tmp_path / "eval")
    assert scores["loss"] == pytest.approx(summary(run)["eval_ema"]["loss"], rel=1e-5)
    assert scores["loss"] != pytest.approx(summary(run)["eval"]["loss"], rel=1e-5)


def test_a_probe_is_batch_norm_and_a_linear_layer_and_folds(data, batches, tmp_path):
    flags = "--linear_probe --opt sgd --lr 0.1 --sched constant --weight_decay 0 --mixup 1 --seed 3"
    flags += " --warmup_steps 0 --num_workers 0 --epochs 4"
    run = small("finetune", data, tmp_path / "run", flags)
    trained = load_weights(str(run / "model.safetensors"))
    frozen = build(trained.spec, seed=3)
    for name, tensor in frozen.state_dict().items():
        assert name.startswith("head") or torch.equal(tensor, trained.tensors[name])

    features = frozen.requires_grad_(False).features("mean")
    norm, head = torch.nn.BatchNorm1d(16, 1e-6, affine=False), torch.nn.Linear(16, 4)
    head.weight.data.normal_(std=0.01, generator=torch.Generator().manual_seed(3))
    head.bias.data.zero_()
    optimizer, expected = torch.optim.SGD(head.parameters(), 0.1, 0.9), []
    for step, batch in enumerate(batches, 1):
        norm.momentum = max(0.1, 1 / step)
        logits = head(norm(features({"images": batch["images"]})))
        loss = F.cross_entropy(logits, batch["target"], label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses(run) == pytest.approx(expected, rel=1e-3)
    images = {"images": batches[0]["images"]}
    folded = build(trained.spec, trained.tensors).logits()(images)
    torch.testing.assert_close(folded, head(norm.eval()(features(images))), rtol=1e-3, atol=1e-3)

    for more in ("--max_steps 5", ""):
        small("finetune", data, tmp_path / "resumed", f"{flags} {more}")
    assert same_weights(run, tmp_path / "resumed")


def test_the_default_probe_learns(data, mae, tmp_path):
    argv = ("--linear_probe", "--finetune", mae, "--data_path", data, "--output", tmp_path)
    assert (
        ipumae("finetune", *argv, *PLAIN, "--epochs", 30, "--eval_freq", 30, "--saveckp_freq", 0)
        == 0
    )
    assert config_of(tmp_path)["opt"] == "lars"
    assert summary(tmp_path)["eval"]["acc1"] > 90


# --eval


def test_eval_needs_no_model_flags_and_counts_each_image_once(data, classifier, tmp_path, capsys):
    best = summary(classifier)["best"]
    for rows in (1, 5, 64):
        scores = scored(classifier, data, tmp_path, "--batch_size", rows)
        assert scores == pytest.approx({key: best[key] for key in scores}, rel=1e-4)
    assert scores["n"] == 13
    assert "acc5" not in scores
    assert scored(classifier, data, tmp_path, "--config", "mae_base_finetune", "--lr", 1)["n"] == 13
    assert "set aside: lr" in capsys.readouterr().out
    for flag, value in (("--crop_pct", 0.5), ("--input_size", 32)):
        assert scored(classifier, data, tmp_path, flag, value)["loss"] != scores["loss"]


def test_eval_refuses_what_it_cannot_score(data, classifier, mae, tmp_path, capsys):
    def message(weights, images, *flags):
        argv = ("--resume", weights, "--data_path", images, "--output", tmp_path / "out", *flags)
        return refusal(capsys, "finetune", "--eval", *argv)

    assert "no classifier head" in message(mae, data)
    assert "leave them out" in message(classifier, data, "--model", "vit_base_patch16")
    assert "'emu'" in message(classifier, write_images(tmp_path / "emu", {"emu": 1, "yak": 1}))


def test_eval_matches_classes_by_name(data, classifier, tmp_path):
    def reverse(tensors):
        tensors.update({name: tensors[name].flip(0) for name in ("head.weight", "head.bias")})

    expected = scored(classifier, data, tmp_path)["loss"]
    names = ["Dog, Canis", "cat", "bee", "ant"]
    backwards = edited(classifier, tmp_path / "b.safetensors", reverse, classes=names)
    unnamed = edited(classifier, tmp_path / "u.safetensors", classes=list("0123"))
    for weights in (backwards, unnamed):
        assert scored(weights, data, tmp_path)["loss"] == pytest.approx(expected)
    total = 0
    for name in ("ant", "bee", "cat", "dog"):  # Alone in a folder, each is class 0 of its data.
        shutil.copytree(data / "val" / name, tmp_path / name / name)
        scores = scored(classifier, tmp_path / name, tmp_path)
        total += scores["n"] * scores["loss"]
    assert total / 13 == pytest.approx(expected)


def test_eval_never_overwrites_a_runs_files(data, classifier, tmp_path):
    run = shutil.copytree(classifier, tmp_path / "run")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for flags in ([], ["--output", run], ["--output", run, "--dry_run"]):
        assert ipumae("finetune", "--eval", "--resume", run, "--data_path", data, *flags) == 0
    assert all(path.read_bytes() == content for path, content in before.items())
    assert summary(run / "eval")["eval"]["n"] == 13


# Images


def test_bad_files_are_listed_and_never_scored(data, tmp_path, capsys):
    images = shutil.copytree(data, tmp_path / "images")
    Image.open(images / "val/ant/000.png").save(tmp_path / "whole.jpg")
    for split, end in (("train", 700), ("val", 701)):
        (images / split / "ant/cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:end])
        (images / split / "bee/empty.png").touch()
    run = small("finetune", images, tmp_path / "run")
    warnings = capsys.readouterr().err
    for name in (
        "train/ant/cut.jpg",
        "train/bee/empty.png",
        "val/ant/cut.jpg",
        "val/bee/empty.png",
    ):
        assert warnings.count(name) == 1
    result = summary(run)
    assert (result["bad_files"], result["eval"]["n"], result["eval"]["unreadable"]) == (4, 13, 2)
    dirty, clean = (scored(run, folder, tmp_path / "eval") for folder in (images, data))
    assert dirty == pytest.approx({**clean, "unreadable": 2}, rel=1e-4)

    for path in images.glob("*/*/*"):
        path.write_bytes(b"")
    assert ".png" in refusal(capsys, *small_argv("pretrain", images, tmp_path / "none"))
    refusal(capsys, "finetune", "--eval", "--resume", run, "--data_path", images)


def write_tiffs(folder, pixels):
    for index, image in enumerate(pixels):
        path = folder / "ab"[index % 2] / f"{index}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, image, photometric="minisblack", planarconfig="contig")
    return folder


def test_many_bands_and_a_wide_input_through_all_three(tmp_path, capsys, batches):
    noise = np.random.default_rng(0).integers(0, 1000, (12, 32, 64, 13))
    pixels = (noise + 1000 * np.arange(13)).astype(np.uint16)
    images = write_tiffs(tmp_path / "images", pixels)
    assert "--in_chans 13" in refusal(capsys, *small_argv("pretrain", images, tmp_path / "no"))
    flags = "--bands 3 2 1 --input_size 32 64 --patch_size 8 --epochs 1 --num_workers 0"
    mae = small("pretrain", images, tmp_path / "mae", flags)
    argv = ("--finetune", mae, "--data_path", images, "--max_steps", 2, "--num_workers", 0)
    assert ipumae("finetune", *argv, *PLAIN, "--output", tmp_path / "run") == 0
    assert "colour operations" in capsys.readouterr().out

    chosen = pixels[..., [3, 2, 1]] / 65535
    for run in (mae, tmp_path / "run"):
        spec = load_weights(str(run)).spec
        assert (spec.grid, spec.flat.bands, spec.flat.file_bands) == ((4, 8), (3, 2, 1), 13)
        assert spec.flat.mean == pytest.approx(chosen.mean((0, 1, 2)), rel=1e-2)
        assert spec.flat.std == pytest.approx(chosen.std((0, 1, 2)), rel=5e-2)
    for batch in batches:
        assert batch["images"].shape[1:] == (32, 64, 3)
        assert len(batch["images"][0].unique()) > 256
    expected = summary(tmp_path / "run")["eval"]["loss"]
    assert scored(tmp_path / "run", images, tmp_path / "eval")["loss"] == pytest.approx(expected)

    four = write_tiffs(tmp_path / "four", pixels[:2, ..., :4])
    message = refusal(
        capsys, "finetune", "--eval", "--resume", tmp_path / "run", "--data_path", four
    )
    assert "expected 13 bands, found 4" in message


def test_newly_chosen_bands_get_their_own_statistics(mae, tmp_path):
    pixels = np.random.default_rng(0).random((6, 16, 16, 5), np.float32) + np.float32(range(5))
    pixels[0, :4, :4], pixels[1, :4, :4] = np.nan, -9999
    flags = f"--finetune {mae} --bands 4 2 0 --nodata -9999 --epochs 1"
    run = small("finetune", write_tiffs(tmp_path / "images", pixels), tmp_path / "run", flags)
    assert config_of(run)["mean"] == pytest.approx([4.5, 2.5, 0.5], abs=0.05)
    assert summary(run)["skipped"] == 0


# Pre-training


def test_pretraining_starts_from_an_encoder_or_a_whole_mae(data, mae, tmp_path, capsys):
    encoder = edited(mae, tmp_path / "e.safetensors", kind="classifier", global_pool=False)
    for source, name in ((mae, "whole"), (encoder, "encoder")):
        run = small("pretrain", data, tmp_path / name, f"--finetune {source} --lr 0 --max_steps 1")
        said = capsys.readouterr().out
        assert "loaded" in said
        assert ("new: " in said) == (name == "encoder")
        assert [record["step"] for record in events(run)] == [1]
        assert all(torch.equal(tensors(run)[k], tensor) for k, tensor in tensors(source).items())
    argv = small_argv("pretrain", data, tmp_path / "no", f"--finetune {mae} --embed_dim 32")
    assert "embed_dim is 16 in the weights and 32" in refusal(capsys, *argv)

    argv = ("--finetune", encoder, "--data_path", data, "--output", tmp_path / "run")
    assert ipumae("finetune", *argv, "--max_steps", 1) == 0
    assert config_of(tmp_path / "run")["global_pool"]


def test_watching_changes_no_training_number(data, mae, tmp_path):
    unwatched = small("pretrain", data / "train", tmp_path / "unwatched")
    probed = small("pretrain", data, tmp_path / "probed", f"--probe_data {data}")
    assert losses(unwatched) == losses(mae) == losses(probed)
    assert same_weights(unwatched, probed)
    assert [record["step"] for record in events(probed, "probe")] == [0, 4, 8]
    assert summary(probed)["probe"]["step_0"]["acc1"] > 50
    assert events(probed, "eval")[-1]["loss"] < events(probed, "eval")[0]["loss"]

    first, second = events(small("pretrain", data, tmp_path / "still", "--lr 0"), "eval")
    assert (first["n"], first["loss"]) == (13, second["loss"])


def test_the_quick_probe_is_a_ridge_regression():
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rng = np.random.default_rng(0)
    known = rng.normal(size=(50, 6))
    unseen = rng.normal(size=(9, 6))
    labels = rng.integers(3, size=50)
    ridge = make_pipeline(StandardScaler(), Ridge(0.5)).fit(known, np.eye(3)[labels])
    np.testing.assert_allclose(
        ridge_logits(known, labels, unseen, 3), ridge.predict(unseen), atol=1e-5
    )
