"""Self-training: its pool, its pseudo-labels and its loss."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import PLAIN, events, ipumae, summary, write_images
from support.small_runs import refusal, small, small_argv
from support.weights import close, small_resnet
from torch.nn import functional as F

from ipumae.core.label_kinds import OneClass, SeveralLabels
from ipumae.core.models import build
from ipumae.core.models.kernels import Kernels
from ipumae.core.objectives import objective_for
from ipumae.core.planning.plan import make_plan
from ipumae.core.training.splits import generated_splits, open_splits
from ipumae.util.config.request import read_request
from ipumae.util.data.batches.collate import TrainingCollater
from ipumae.util.data.batches.sampler import Sampler
from ipumae.util.data.opening import open_data
from ipumae.util.data.pack.writer import write_pack

QUICK = "--solve_head --pseudo_warmup 0 --pseudo_round 4 --num_workers 0"


def data_of(*flags):
    return open_splits(read_request("finetune", list(map(str, flags)))).data


@pytest.mark.parametrize("skipping", [False, True])
def test_the_loss_adds_the_pools_cross_entropy_over_all_its_rows(skipping):
    flags = "--config tiny_finetune --generated_data --nb_classes 3 --batch_size 4 --unlabelled x"
    plan = make_plan(read_request("finetune", f"{flags} --unlabelled_weight 0.5".split()), "cpu", 1)
    data, network = generated_splits(plan).data, build(plan.spec)
    network.head.weight.data.normal_()
    objective = objective_for(plan.request)(network, plan, data)
    Kernels(skip_dropped=skipping).apply(objective)
    collater = TrainingCollater(data.train, objective.reader, plan.settings, objective.fields, 4)
    batch = collater(Sampler(0, 40, 4, 10, range(4)).keys(1))
    given = torch.tensor([-1, 2, 0, -1, -1, 1, 1, 2])
    batch["more_target"] = (given[:, None] == torch.arange(3)).float().view(4, 2, 3)
    own, pool = (
        network.logits()({"images": x})
        for x in (batch["images"], batch["more_images"].flatten(0, 1))
    )
    own = F.cross_entropy(own, batch["target"], label_smoothing=0.1)
    pool = F.cross_entropy(pool, given, ignore_index=-1, reduction="sum", label_smoothing=0.1) / 8
    close(objective(batch), torch.stack([own + 0.5 * pool, own, pool]), 1e-5)


def test_pseudo_labels_keep_an_uneven_pools_own_shares():
    p = np.array([[0.85, 0.1, 0.05]] * 9 + [[0.1, 0.85, 0.05], [0.6, 0.3, 0.1]])
    assert OneClass().pseudo_labels(np.log(p), None).tolist() == [0] * 9 + [1, -1]
    several = SeveralLabels().pseudo_labels(np.array([[5.0, -5], [0, 5], [-5, 0]]), None)
    assert several.tolist() == [[1, 0], [-1, 1], [0, -1]]


def test_a_teacher_that_says_only_the_majority_is_not_followed(data, tmp_path):
    labels = np.array([0] * 9 + [1])
    assert OneClass().recall_over_chance(np.tile([9.0, 0], (10, 1)), labels) == 0
    assert OneClass().recall_over_chance(np.eye(2)[labels], labels) == 1
    run = small(
        "finetune", data, tmp_path, f"--unlabeled {data} --lr 0 --pseudo_threshold 0.01 --seed 2"
    )
    assert [record["used"] for record in events(run, "pool")] == [0]
    assert {record["loss_pseudo"] for record in events(run)} == {0}


def test_images_of_no_known_class_are_left_out_and_the_report_says_so(data, tmp_path, capsys):
    pool = write_images(tmp_path / "pool", {"a": 16, "b": 8}, seed=7)
    for index in range(8):
        stripes = np.zeros((32, 32, 3), np.uint8)
        stripes[:, : 8 + index] = (255, 0, 255)
        Image.fromarray(stripes).save(pool / f"odd{index}.png")
    (pool / "broken.png").touch()
    run = small("finetune", data, tmp_path / "run", f"--unlabelled {pool} {QUICK} --max_steps 1")
    record = summary(run)["pool"]
    assert (
        record["class_counts"]["cat"]
        == record["class_counts"]["dog"]
        == 0
        < record["class_counts"]["ant"]
    )
    assert 8 <= record["unfamiliar"] * 33 <= 10 and record["images"] == 33
    assert f"pool: {record['used']:.0%} in use" in capsys.readouterr().out
    assert f"{100 * record['used']:.1f}% were in use" in (run / "report.html").read_text()


def test_several_labels_and_a_timm_backbone_with_lora(data, tmp_path):
    rows = [
        f"{path},{f'{path.parent.name};animal' if path.stem < '008' else ''}"
        for path in sorted(data.glob("train/*/*"))
    ]
    (table := tmp_path / "t.csv").write_text("\n".join(["path,label", *rows]))
    small_resnet(tmp_path / "resnet")
    flags = (
        "--finetune",
        tmp_path / "resnet",
        "--lora_rank",
        2,
        "--multi_label",
        "--epochs",
        1,
        *QUICK.split(),
    )
    assert (
        ipumae(
            "finetune",
            "--data_path",
            table,
            "--unlabelled",
            table,
            *flags,
            *PLAIN,
            "--output",
            tmp_path / "run",
        )
        == 0
    )
    result = summary(tmp_path / "run")
    assert (result["train_images"], result["pool"]["images"]) == (32, 32)
    assert result["pool"]["class_counts"]["animal"] > result["pool"]["class_counts"]["ant"]
    assert events(tmp_path / "run")[0]["loss_pseudo"] > 0


def test_a_tables_blank_rows_are_the_pool_but_for_scored_groups(tmp_path):
    images = write_images(tmp_path, {f"p{n}": 4 for n in range(6)})
    splits = {"p0": "val", "p1": "test"}
    rows = [
        f"{path},{['a', 'b', '', ''][int(path.stem)]},{path.parent.name},"
        + (splits.get(path.parent.name, "train") if path.stem != "003" else "train")
        for path in sorted(images.glob("*/*.png"))
    ]
    (table := tmp_path / "t.csv").write_text("\n".join(["path,label,group,split", *rows]))
    pool = data_of("--data_path", table, "--unlabelled", table).pool
    assert [pool.names[n] for n in range(len(pool))] == [
        f"p{n}/00{k}.png" for n in range(2, 6) for k in (2, 3)
    ]


@pytest.mark.parametrize("form", ["folder", "pack"])
def test_copies_of_scored_images_never_reach_the_pool(form, data, tmp_path, caplog):
    caplog.set_level("INFO", "ipumae")
    (pool := tmp_path / "folder").mkdir()
    for index, path in enumerate(sorted(data.glob("train/*/*"))):
        shutil.copy(path, pool / f"{index}.png")
    write_pack(tmp_path / "pack", open_data(str(pool), labelled=False), decoded=True)
    found = data_of(
        "--data_path", data / "train", "--unlabelled", tmp_path / form, "--val_split", 0.25
    )
    trained = sorted(data.glob("train/*/*"))
    kept = {str(trained[int(found.pool.names[n].split(".")[0])]) for n in range(len(found.pool))}
    assert kept == {found.train.name(n) for n in range(48)}
    assert "Left out 16 that belong to the validation or test split" in caplog.text


def test_labels_beyond_a_budget_join_the_pool_and_the_pool_may_not_change(data, tmp_path, capsys):
    assert len(data_of("--data_path", data, "--unlabelled", data, "--max_labels", 20).pool) == 44
    pool = shutil.copytree(data / "train", tmp_path / "pool")
    small("finetune", data, tmp_path / "run", f"--unlabelled {pool} --max_steps 1")
    assert "--unlabelled" in refusal(capsys, *small_argv("finetune", data, tmp_path / "run"))
    (pool / "ant" / "000.png").unlink()
    again = small_argv("finetune", data, tmp_path / "run", f"--unlabelled {pool}")
    assert "the unlabelled file list changed" in refusal(capsys, *again)
    alone = small_argv("finetune", data, tmp_path / "no", f"--unlabelled {data / 'val'}")
    assert "only validation and test images" in refusal(capsys, *alone)
