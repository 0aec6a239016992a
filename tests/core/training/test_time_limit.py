"""--time_limit and the expected duration. The pace is given, so that no test depends on a clock."""

import json

import pytest
import yaml
from support import events, ipumae, summary, tensors, tiny
from support.small_runs import refusal, without_reports  # noqa: F401

from ipumae.core.training import job, preflight, timing
from ipumae.util.config.durations import in_words, seconds_in
from ipumae.util.config.request import read_request
from ipumae.util.errors import UserError


def at_pace(monkeypatch, update, image=0.0):
    for module in (job, timing):
        monkeypatch.setattr(module, "measure", lambda *_: timing.Pace(update, image, 0.0))


def config(run):
    return yaml.safe_load((run / "config.yml").read_text())


def test_times_are_read_and_said():
    assert [seconds_in(x) for x in ("90s", "15m", "1.5h", "1h30m", " 2 MIN")] == [
        90,
        900,
        5400,
        5400,
        120,
    ]
    assert [in_words(x) for x in (0.2, 60, 130, 79200, 4e5)] == [
        *("1 second", "60 seconds", "2.2 minutes", "22 hours", "4.6 days")
    ]
    for text in ("15", "", "0s", "-5m", "soon", "1:30"):
        with pytest.raises(UserError, match="--time_limit"):
            seconds_in(text)


@pytest.mark.parametrize(("task", "hours"), [("pretrain", 3), ("finetune", 12), ("finetune", 50)])
def test_the_whole_schedule_fills_the_time(task, hours, data, tmp_path, monkeypatch):
    at_pace(monkeypatch, update=3600, image=10)
    assert ipumae(*tiny(task, data, tmp_path, "--time_limit", f"{hours}h")) == 0
    done, rates = summary(tmp_path), [record["lr"] for record in events(tmp_path)]
    assert (done["status"], done["steps"]) == ("finished", done["total_steps"])
    assert 0.6 * hours <= done["steps"] + len(events(tmp_path, "eval")) * 130 / 3600 <= hours
    assert rates[-1] < 0.6 * max(rates)


def test_typed_epochs_are_the_most_and_a_recipes_warm_up_keeps_its_share(
    data, tmp_path, monkeypatch
):
    at_pace(monkeypatch, update=60)
    (recipe := tmp_path / "r.yml").write_text("base: tiny_pretrain\nepochs: 100\nwarmup_epochs: 10")
    flags = ("--time_limit", "14m", "--config", recipe)
    assert ipumae(*tiny("pretrain", data, tmp_path / "a", *flags)) == 0
    found = config(tmp_path / "a")
    assert found["warmup_epochs"] == pytest.approx(found["epochs"] / 10)
    assert ipumae(*tiny("pretrain", data, tmp_path / "b", "--time_limit", "9h", "--epochs", 1)) == 0
    assert summary(tmp_path / "b")["steps"] == 4


def test_a_resume_and_a_stored_config_keep_the_length(data, tmp_path, monkeypatch):
    at_pace(monkeypatch, update=60)
    whole, parts = (tiny("finetune", data, tmp_path / x, "--time_limit", "11m") for x in "ab")
    assert ipumae(*whole) == ipumae(*parts, "--max_steps", 3) == 0
    at_pace(monkeypatch, update=1)
    assert ipumae(*parts) == 0
    assert ipumae("finetune", "--config", tmp_path / "a", "--output", tmp_path / "c") == 0
    wanted = tensors(tmp_path / "a")
    for name in "bc":
        assert all(x.equal(wanted[key]) for key, x in tensors(tmp_path / name).items())


def test_measuring_changes_no_result_and_every_run_states_its_duration(data, tmp_path, capsys):
    flags = ("--epochs", 1, "--unlabelled", data)
    assert ipumae(*tiny("finetune", data, tmp_path / "a", *flags)) == 0
    assert (
        "Expected duration: about" in (said := capsys.readouterr().out) and "--time_limit" in said
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "_MOST_TRIAL_UPDATES", 3)
        assert ipumae(*tiny("finetune", data, tmp_path / "b", *flags, "--time_limit", "9h")) == 0
    assert capsys.readouterr().out.count("Expected duration: about") == 1
    wanted = tensors(tmp_path / "a")
    assert all(x.equal(wanted[key]) for key, x in tensors(tmp_path / "b").items())


def test_a_dry_run_follows_the_data_and_gives_a_duration(data, tmp_path, capsys, monkeypatch):
    at_pace(monkeypatch, update=10)
    assert ipumae("pretrain", "--data_path", data, "--dry_run", "--output", tmp_path) == 0
    said = capsys.readouterr().out
    assert "input 32x32x3" in said and "400 epochs of 8 updates" in said
    assert "Expected duration: about 9.3 hours. --time_limit" in said
    assert json.loads((tmp_path / "plan.json").read_text())["global_batch_size"] == 8
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def test_a_limit_too_short_for_an_update_says_so(data, tmp_path, capsys, monkeypatch):
    at_pace(monkeypatch, update=600)
    assert ipumae(*tiny("pretrain", data, tmp_path, "--time_limit", "5m")) == 0
    assert "too short" in capsys.readouterr().err and summary(tmp_path)["steps"] == 1


def test_a_deadline_saves_and_stops(data, tmp_path):
    assert preflight.run(read_request("pretrain", tiny("pretrain", data, tmp_path)[1:]), 0.0) == 0
    assert (summary(tmp_path)["status"], summary(tmp_path)["steps"]) == ("stopped", 1)


def test_folds_cover_the_labels_once_and_keep_groups_whole(data, tmp_path, capsys):
    files = sorted((data / "train").glob("*/*"))
    rows = [f"{path},{path.parent.name},{n // 4}" for n, path in enumerate(files)]
    (table := tmp_path / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    held = []
    for fold in range(1, 6):
        run = tmp_path / str(fold)
        assert ipumae(*tiny("finetune", table, run, "--fold", fold, "--max_steps", 1)) == 0
        names = json.loads((run / "split.json").read_text())["val"]
        places = [n for n, path in enumerate(files) if any(str(path).endswith(x) for x in names)]
        assert len(places) == 4 * len({n // 4 for n in places})
        held += places
    assert sorted(held) == list(range(64))
    flags = ("--fold", 1, "--val_split", 0.2)
    assert "--fold chooses" in refusal(capsys, *tiny("finetune", table, tmp_path / "x", *flags))
