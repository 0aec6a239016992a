"""A second command that meets an earlier run's folder."""

import json

from support import ipumae, summary, tiny, train


def test_eval_scores_the_stored_split_whatever_split_is_typed(data, tmp_path):
    run = train("finetune", data / "train", tmp_path / "run", "--val_split", 0.3, "--seed", 4)
    flags = ("--data_path", data / "train", "--val_split", 0.3, "--output", tmp_path / "scored")
    assert ipumae("finetune", "--eval", "--resume", run / "model.safetensors", *flags) == 0
    scores = [summary(folder)["eval"] for folder in (run, tmp_path / "scored")]
    assert abs(scores[0]["loss"] - scores[1]["loss"]) < 1e-5


def test_a_resume_takes_another_spelling_of_its_weights_and_says_what_stands(
    data, tmp_path, capsys
):
    mae = train("pretrain", data, tmp_path / "mae", "--max_steps", 1)
    run = train("finetune", data, tmp_path / "run", "--finetune", mae, "--max_steps", 1)
    train("finetune", data, run, "--finetune", f"{mae}/", "--max_steps", 2, "--accum_iter", 4)
    assert summary(run)["steps"] == 2
    assert "accumulation here is 1, not 4" in capsys.readouterr().out


def test_a_dry_run_leaves_a_runs_plan_alone_and_checks_paths(data, tmp_path, capsys):
    run = train("pretrain", data, tmp_path / "run", "--max_steps", 1)
    assert ipumae(*tiny("pretrain", data, run, "--dry_run", "--lr", 0.5)) == 0
    assert json.loads((run / "plan.json").read_text())["lr"] == 1e-3
    assert ipumae(*tiny("pretrain", data, run, "--dry_run", "--resume", tmp_path / "absent")) == 2
    assert "absent does not exist" in capsys.readouterr().err
