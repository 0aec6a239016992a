"""`ipumae compare`."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import yaml
from PIL import Image
from scipy import stats
from support import PLAIN, ipumae, summary, train, write_images
from support.weights import small

from ipumae.core.backends.native.trainer import NativeTrainer
from ipumae.core.training.checkpoint import Checkpoint
from ipumae.core.training.compare import add_gains
from ipumae.core.weights import load_weights, save_weights

SMALL = ("--embed_dim", 16, "--depth", 1, "--num_heads", 2, "--patch_size", 16)
SHARED = (*PLAIN, "--epochs", 2, "--batch_size", 8, "--aa", "none", "--num_workers", 0)


@pytest.fixture(scope="module")
def weights(data, tmp_path_factory):
    return train("pretrain", data, tmp_path_factory.mktemp("mae"), *SMALL, "--max_steps", 2)


def compare(weights, data, output, *flags):
    return ipumae(
        "compare", "--weights", weights, "--data_path", data, "--output", output, *SHARED, *flags
    )


def rows(output):
    return json.loads((output / "compare.json").read_text())["rows"]


def test_every_start_gets_the_same_model_split_and_sweep(weights, data, tmp_path, capsys):
    images = shutil.copytree(data / "train", tmp_path / "images" / "train").parent
    write_images(images / "test", dict.fromkeys(("ant", "bee", "cat", "dog"), 5), seed=2)
    out = tmp_path / "out"
    flags = ("--labels", 24, "--seeds", 3, 4, "--rates", 1e-6, 2e-2, "--val_split", 0.25)
    assert compare(weights, images, out, *flags) == 0

    runs = sorted(path.parent for path in out.glob("*/*/summary.json"))
    assert len(runs) == 2 * 3
    configs = [yaml.safe_load((run / "config.yml").read_text()) for run in runs]
    differing = {key for key in configs[0] if len({str(config[key]) for config in configs}) > 1}
    assert differing == {"reinitialise", "layer_decay", "lr", "seed", "output"}
    assert len({(run / "split.json").read_text() for run in runs}) == 1

    scratch, trained = rows(out)
    for row, folder in ((scratch, out / "random"), (trained, next(out.glob("from-*")))):
        assert row["sweep"][f"{row['lr']:g}"] == max(row["sweep"].values())
        names = [f"labels-24-lr-{row['lr']:g}-seed-{seed}" for seed in (3, 4)]
        values = [summary(folder / name)["test"]["acc1"] for name in names]
        assert row["mean"] == pytest.approx(np.mean(values))
        assert row["interval"] == pytest.approx(stats.t.ppf(0.975, 1) * stats.sem(values), abs=1e-2)
    assert trained["gain"] == pytest.approx(trained["mean"] - scratch["mean"])
    assert f"{trained['mean']:.2f} ± " in capsys.readouterr().out
    assert Image.open(out / "compare.png").width > 400


def test_a_stopped_comparison_resumes_to_the_same_result(weights, data, tmp_path, monkeypatch):
    flags = ("--seeds", 0, "--rates", 1e-2)
    assert compare(weights, data, tmp_path / "straight", *flags) == 0
    step, steps = NativeTrainer.step, []

    def stopping(self, *arguments):
        steps.append(arguments[-1])
        if len(steps) == 19:
            signal.raise_signal(signal.SIGTERM)
        return step(self, *arguments)

    monkeypatch.setattr(NativeTrainer, "step", stopping)
    with pytest.raises(SystemExit, match="143"):
        compare(weights, data, tmp_path / "stopped", *flags)
    assert compare(weights, data, tmp_path / "stopped", *flags) == 0
    assert steps == [*range(1, 17)] * 2
    assert rows(tmp_path / "stopped") == rows(tmp_path / "straight")
    assert rows(tmp_path / "stopped")[0]["labels"] == 64


def test_a_random_start_that_an_earlier_release_spelt_out_goes_on(weights, data, tmp_path, capsys):
    folder = tmp_path / "random/labels-all-lr-0.001-seed-0"
    flags = [*SHARED, *SMALL, "--lr", 1e-3, "--seed", 0, "--split_seed", 0, "--finetune=none"]
    flags += ["--data_path", data, "--output", folder]
    assert ipumae("finetune", *flags, "--max_steps", 3) == 0
    assert compare(weights, data, tmp_path, "--rates", 1e-3, "--seeds", 0) == 0
    assert summary(folder)["status"] == "finished"
    assert yaml.safe_load((folder / "config.yml").read_text())["finetune"] is None


def test_a_rate_that_diverges_loses_the_sweep(weights, data, tmp_path):
    flags = ("--seeds", 0, "--rates", 1e-3, 1e30, "--labels", 16, "--max_skips", 1)
    assert compare(weights, data, tmp_path, *flags) == 0
    assert [list(row["sweep"]) for row in rows(tmp_path)] == [["0.001"]] * 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--lr", 1), "use --rates"),
        (("--max_steps", 1), "no result"),
        (("--views", 100), "--labels"),
        (("--label", 5), "Did you mean --labels?"),
    ],
)
def test_flags_that_would_spoil_the_comparison_are_refused(tmp_path, capsys, flags, words):
    assert compare("weights", "data", tmp_path, *flags) == 2
    assert words in capsys.readouterr().err


def test_a_runs_config_cannot_pretrain_the_random_start_or_cut_it_short(data, tmp_path):
    grey = train("pretrain", data, tmp_path / "grey", *SMALL, "--in_chans", 1, "--max_steps", 1)
    earlier = train("finetune", data, tmp_path / "ft", *SMALL, "--finetune", grey, "--max_steps", 1)
    out = tmp_path / "out"
    assert compare(grey, data, out, "--config", earlier, "--seeds", 0, "--rates", 1e-3) == 0
    trained, scratch = sorted(out.glob("*/labels-*"))
    configs = [yaml.safe_load((run / "config.yml").read_text()) for run in (scratch, trained)]
    assert [(c["reinitialise"], c["in_chans"]) for c in configs] == [(True, 3), (False, 3)]
    assert {summary(run)["status"] for run in (scratch, trained)} == {"finished"}


def test_changed_weights_and_too_many_labels_are_refused_before_any_run(data, tmp_path, capsys):
    mae, out = train("pretrain", data, tmp_path / "mae", *SMALL, "--max_steps", 1), tmp_path / "out"
    flags = ("--seeds", 0, "--rates", 1e-3, "--labels", 8)
    assert compare(mae, data, out, *flags, 65) == 2
    assert "--labels 65 exceeds the 64" in capsys.readouterr().err
    assert not out.exists()
    assert compare(mae, data, out, *flags) == 0
    train("pretrain", data, mae, *SMALL, "--max_steps", 3)
    assert compare(mae, data, out, *flags) == 2
    assert "has changed" in capsys.readouterr().err


def test_the_baselines_and_a_random_start_of_the_very_same_network(tmp_path, capsys):
    images = tmp_path / "images"
    write_images(images / "train", {"ant": 15, "bee": 5})
    write_images(images / "val", {"ant": 3, "bee": 1}, seed=1)
    start = small(mlp_ratio=2.0, norm_eps=1e-3, interpolation="bilinear", global_pool=False)
    save_weights(tmp_path / "w.safetensors", start)
    assert (
        compare(tmp_path / "w.safetensors", images, tmp_path / "out", "--seeds", 0, "--rates", 1e-9)
        == 0
    )
    baselines = json.loads((tmp_path / "out" / "compare.json").read_text())["baselines"]
    assert [(row["name"], row["mean"]) for row in baselines] == [("majority", 75), ("pixels", 100)]
    assert "majority class" in capsys.readouterr().out
    trained, random = (load_weights(str(run)) for run in sorted(tmp_path.glob("out/*/labels*")))
    assert random.spec == trained.spec and random.spec.backbone == start.spec.backbone
    moved = [
        (x.tensors["cls_token"] - start.tensors["cls_token"]).abs().max() for x in (trained, random)
    ]
    assert moved[0] < 1e-6 < 1e-2 < moved[1]


def test_a_signal_during_a_runs_last_save_stops_the_comparison(
    weights, data, tmp_path, monkeypatch
):
    save = Checkpoint.save

    def signalled(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        return save(*arguments)

    monkeypatch.setattr(Checkpoint, "save", signalled)
    with pytest.raises(SystemExit, match="143"):
        compare(weights, data, tmp_path, "--seeds", 0, "--rates", 1e-3, "--labels", 8)
    assert len(list(tmp_path.glob("*/*/summary.json"))) == 1


@pytest.mark.parametrize(("metric", "gain"), [("acc1", 2), ("rmse", -2)])
def test_a_gain_is_positive_where_the_start_did_better(metric, gain):
    shared = {"labels": 10, "metric": metric}
    rows = [{**shared, "start": "random", "baseline": None, "values": [5, 6]}]
    rows += [{**shared, "start": "mae", "baseline": "random", "values": [6, 9]}]
    add_gains(rows)
    assert rows[1]["gain"] == gain
