"""Labelling without the page: the table is the truth, and `fit` scores it honestly."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ipumae, pasted, summary
from support.fits import HEADS_ONLY, fit, save, write_rows
from support.labelling import CLASSES, answer, opened, rows_of, truth, write_pool
from support.small_runs import refusal

from ipumae.core.fit import starts
from ipumae.core.labelling import table as tables
from ipumae.core.labelling.job import next_fit, open_session
from ipumae.util.config.labelling import LabelSettings
from ipumae.util.config.request import request_from
from ipumae.util.data.opening import open_data
from ipumae.util.errors import UserError


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(tables, "_SETTLING_S", 0.01)


@pytest.fixture
def pool(tmp_path):
    return write_pool(tmp_path / "photos")


@pytest.fixture
def table(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def session(pool, table):
    return opened(pool, table)[0]


def as_fit_reads(table, **flags):
    data = open_data(str(table), labelled=True, **flags)
    marks = data.train.labels if data.train.labels.ndim == 2 else np.eye(9)[data.train.labels]
    return {
        os.path.basename(name): tuple(sorted(data.classes[n] for n in np.flatnonzero(row)))
        for name, row in zip(data.train.names, marks)
    }


def test_suggestions_are_no_labels_and_a_second_start_goes_on(session, pool, table):
    assert {x.label for x in session.next_batch()[0]} == {None} and not table.exists()
    answer(session)
    tiles = session.next_batch()[0]
    assert [x.label for x in tiles if x.is_random] == [None] * 6
    assert sum(x.label == (truth(x.name),) for x in tiles) >= 13
    rows = rows_of(table)
    assert len(rows) == 20 and all(x["label"] == truth(x["path"]) for x in rows)
    assert [x["picked"] for x in rows].count("random") == 6 and rows[0]["path"][:7] == "photos/"

    (link := pool.with_name("link")).symlink_to(pool)
    again = opened(link, table, ())[0]
    answer(again, 5)
    assert again.next_batch() == ([], "done") and rows_of(table)[:20] == rows
    assert len(as_fit_reads(table)) == 120


def test_a_stale_tab_changes_no_label_and_two_servers_add_up(session, pool, table):
    other, stale = opened(pool, table)[0], session.next_batch()[0]
    answer(session)
    wrong = sum(truth(x.name) != "red" for x in stale)
    assert other.accept([x._replace(label=("red",)) for x in stale]) == wrong
    answer(other), answer(session)
    assert [x["label"] == truth(x["path"]) for x in rows_of(table)] == [True] * 60


def test_skip_undo_rename_and_merge(session, table):
    answer(session)
    before, tiles = table.read_bytes(), session.next_batch()[0]
    tiles = [x._replace(label=(truth(x.name),)) for x in tiles]
    session.accept([tiles[0]._replace(label=None), *tiles[1:]])
    assert len(rows_of(table)) == 39 and tiles[0].id not in [x.id for x in session.next_batch()[0]]
    session.rename("red", "blue")
    assert session.classes == ["blue", "green"]
    assert {x["label"] for x in rows_of(table)} == {"blue", "green"}
    assert session.undo() == [] and session.classes == list(CLASSES)
    assert [x.id for x in session.undo()] == [x.id for x in tiles]
    assert table.read_bytes() == before
    assert [x.id for x in session.next_batch()[0]] == [x.id for x in tiles]
    session.undo()
    assert opened(table.with_name("photos"), table)[0].state()["labels"] == 0


def test_a_spreadsheets_edits_stand_and_its_stale_copy_loses_nothing(session, table):
    answer(session)
    rows = rows_of(table)
    later = answer(session)
    rows[0]["label"], rows[1]["label"] = "grün", ""
    lines = ["Path;Label;Picked;Note", *(";".join([*x.values(), "a, b"]) for x in rows[:-1]), ";;;"]
    table.write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert session.state()["restored"] == 20 and "grün" in session.classes
    found = as_fit_reads(table)
    assert len(found) == 38 and all(found[x.name] == x.label for x in later)
    answer(session)
    after = rows_of(table)
    assert list(after[0].values()) == [*rows[0].values(), "a, b"]
    assert table.read_bytes().startswith(b"\xef\xbb\xbfPath,Label,Picked,Note")
    table.unlink()
    assert session.state()["labels"] == 58 and rows_of(table) == after


def test_a_table_that_cannot_be_read_is_left_alone(session, table):
    answer(session)
    tiles = session.next_batch()[0]
    table.write_text(broken := table.read_text() + '"open')
    with pytest.raises(UserError, match="quote"):
        session.accept(tiles)
    assert table.read_text() == broken


def test_a_users_own_table_keeps_its_columns_and_its_test_rows(pool, table):
    files = sorted(pool.iterdir())[::10]
    rows = [(x, truth(x.name), "Training" if n % 2 else "test", n) for n, x in enumerate(files)]
    write_rows(table, [("image", "diagnosis", "split", "ward"), *rows])
    before, session = rows_of(table), opened(pool, table, (), label_column=["diagnosis"])[0]
    assert session.classes == sorted(CLASSES) and session.next_batch()[0][-1].label
    answer(session)
    after = rows_of(table)
    assert after[:12] == [{**x, "picked": ""} for x in before]
    assert {x["split"] for x in after[12:]} == {"Training"} and len(
        as_fit_reads(table, label_column="diagnosis")
    ) == 26


@pytest.mark.parametrize("several", [False, True])
def test_any_name_is_read_back_as_itself(several, pool, table):
    names = ["=1+1", "NA", 'a, "b"', "[x]", "<i>ü"]
    for n, name in enumerate(["=cmd.png", "a;b,c.png", " x\n.png", "'q.png"]):
        sorted(pool.iterdir())[-1 - n].rename(pool / name)
    session, given = opened(pool, pool / "labels.csv", names, multi_label=several or None)[0], {}
    while tiles := session.next_batch()[0]:
        labels = [sorted(names[: x.id % 4]) if several else [names[x.id % 5]] for x in tiles]
        session.accept([x._replace(label=tuple(y)) for x, y in zip(tiles, labels)])
        given.update({x.name: tuple(y) for x, y in zip(tiles, labels)})
    assert as_fit_reads(pool / "labels.csv") == given and len(given) == 120
    assert not any(x.startswith("=") for row in rows_of(pool / "labels.csv") for x in row.values())
    again = opened(pool, pool / "labels.csv", ())[0].table
    assert {os.path.basename(f): x.label for f, x in again.labelled().items()} == given


def test_a_wrong_label_is_doubted_and_a_class_can_be_gone_over(session):
    answer(session, 4)
    first = session.of_class("red", 0)
    assert len(first) == 20 and {truth(x.name) for x in first} == {"red"}
    rest = session.of_class("red", first[-1].id + 1)
    assert len(first + rest) == session.state()["classes"][0]["count"]
    session.accept([first[0]._replace(label=("blue",))])
    tile, other = session.doubted()[0]
    assert (tile.id, tile.label, other) == (first[0].id, ("blue",), ("red",))


def test_labelling_starts_before_any_features(pool, table):
    request = request_from("finetune", {"data_path": str(pool)})
    session = open_session(LabelSettings(str(pool), str(table), CLASSES), request)[0]
    assert session.next_batch() == ([], "waiting")
    session.began -= 15
    assert len(answer(session)) == 20 and {x["picked"] for x in rows_of(table)} == {"random"}


def test_copies_and_unreadable_files_are_not_asked_for(tmp_path, table):
    pool = write_pool(tmp_path / "photos", 12)
    for file in list(pool.iterdir()):
        shutil.copy(file, file.with_name(f"{file.stem}_copy.png"))
    (pool / "red_bad.png").write_bytes(b"no image")
    session = opened(pool, table)[0]
    assert len(answer(session)) == 12 and session.next_batch() == ([], "copies")


def test_fit_scores_only_the_labels_that_were_picked_at_random(pool, table, tmp_path):
    files = sorted(pool.iterdir())
    kinds = [("", "Random", "model")[n % 3] for n in range(len(files))]
    wrong = {x for x, kind in list(zip(files, kinds))[::4] if kind == "model"}
    labels = [CLASSES[CLASSES.index(truth(x.name)) - (x in wrong)] for x in files]
    write_rows(table, [("path", "label", "picked"), *zip(files, labels, kinds)])
    found = fit(table, tmp_path / "fit", *HEADS_ONLY[:1], "20s", "--epochs", 1)
    best = found["leaderboard"][0]
    assert best["score"] > 100 * (1 - len(wrong) / 120) + 2 and "random picks" in best["basis"]
    assert best["images"] <= 80 and found["trained_on"]["labelled"] > 80


def test_review_needs_no_labels_and_its_table_goes_round(pool, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(starts, "load_weights", lambda name: pytest.fail(f"it fetches {name}"))
    first, second = tmp_path / "first", tmp_path / "second"
    flags = ["--unlabelled", pool, "--weights", "none", "--count", 20]
    assert ipumae("review", *flags, "--output", first) == 0
    assert "--weights none" in capsys.readouterr().out
    rows = rows_of(first / "label_next.csv")
    assert list(rows[0]) == ["path", "label", "picked", "suggested"]
    assert [x["picked"] for x in rows] == ["random"] * 6 + ["model"] * 14
    filled = [{**x, "label": truth(x["path"])} for x in rows_of(first / "label_next_all.csv")]
    table = write_rows(first / "label_next_all.csv", [filled[0], *(x.values() for x in filled)])
    assert ipumae("review", *flags, "--data_path", table, "--output", second) == 0
    both = rows_of(second / "label_next_all.csv")
    assert both[:20] == filled and {x["label"] for x in both[20:]} == {""}
    assert sum(x["suggested"] == truth(x["path"]) for x in both[20:]) >= 13
    assert [x["suggested"] for x in both[20:] if x["picked"] == "random"] == [""] * 6
    assert "give --unlabelled" in refusal(capsys, "review")


def test_what_cannot_be_labelled_is_refused(pool, tmp_path, capsys):
    np.savez(tmp_path / "pool.npz", images=np.zeros((3, 8, 8, 3), np.uint8))
    (notes := tmp_path / "notes.csv").write_text("my,own\nshopping,list\n")
    for data, output, words in (
        (tmp_path / "pool.npz", tmp_path / "a.csv", "are not files"),
        (pool, tmp_path / "a.xlsx", "must name a .csv"),
        (pool, notes, "no path column"),
    ):
        assert words in refusal(capsys, "label", "--data_path", data, "--output", output)


def test_a_stale_copy_loses_no_correction_renaming_or_filled_row(pool, table):
    write_rows(table, [("path", "label"), *((x, "") for x in sorted(pool.iterdir()))])
    session = opened(pool, table)[0]
    answer(session)
    stale = table.read_bytes()
    answer(session, 2), session.undo()
    session.accept([session.of_class("red", 0)[0]._replace(label=("blue",))])
    session.rename("green", "lime")
    wanted = {x["path"]: (x["label"], x["picked"]) for x in rows_of(table) if x["label"]}
    for _ in range(2):
        table.write_bytes(stale)
        assert session.state()["labels"] == 40
        assert {
            x["path"]: (x["label"], x["picked"]) for x in rows_of(table) if x["label"]
        } == wanted


def test_skipping_a_labelled_image_keeps_its_label(session, table):
    answer(session)
    before = table.read_bytes()
    assert session.accept([x._replace(label=None) for x in session.of_class("red", 0)]) == 0
    assert table.read_bytes() == before


@pytest.mark.parametrize(("several", "joined"), [(True, "a b"), (None, "a;b")])
def test_a_name_that_holds_two_others_stays_one(several, joined, pool, table):
    names = ["a", "b", joined]
    session = opened(pool, table, names, multi_label=several)[0]
    tiles = [x._replace(label=(names[n % 3],)) for n, x in enumerate(session.next_batch()[0])]
    session.accept(tiles)
    assert as_fit_reads(table, multi_label=several) == {x.name: x.label for x in tiles}
    assert opened(pool, table, (), multi_label=several)[0].table.multi_label == bool(several)


def test_a_stray_word_in_picked_counts_as_random(pool, table):
    kinds = ["model", "random", "by me", ""] * 30
    write_rows(
        table,
        [
            ("path", "label", "picked"),
            *((x, truth(x.name), kind) for x, kind in zip(sorted(pool.iterdir()), kinds)),
        ],
    )
    assert open_data(str(table), labelled=True).train.chosen.sum() == 30


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """A table that only its flags can read, with 12 patients and a test split."""
    monkeypatch.chdir(tmp_path)
    names = sorted(x.name for x in write_pool(tmp_path / "photos").iterdir())
    rows = [(x, f"p{n % 12}", "test" if n % 12 > 8 else "train") for n, x in enumerate(names)]
    (tmp_path / "lists").mkdir()
    write_rows(tmp_path / "lists/all.csv", [("file", "who", "part"), *rows])
    flags = {"path_column": "file", "group_column": "who", "split_column": "part"}
    return {x[0]: x[1:] for x in rows}, {**flags, "image_root": "photos"}


def assert_groups_reach_the_fit(command, table, heading, source):
    rows = rows_of(table)
    assert [(x["who"], "train") for x in rows] == [source[Path(x[heading]).name] for x in rows]
    words = pasted(command, "fit")
    assert ipumae(*words, *HEADS_ONLY) == 0
    found = summary(Path(words[words.index("--output") + 1]))
    assert f"form {len({x['who'] for x in rows})} groups" in found["grouping"]


def test_labels_from_a_table_keep_its_groups_and_leave_its_test_split(listed):
    source, flags = listed
    for _ in range(2):  # A second start goes on with the table.
        session, _ = opened("lists/all.csv", "labels.csv", **flags)
        answer(session)
    assert session.state()["images"] == 90 and len(rows_of("labels.csv")) == 40
    command = next_fit(LabelSettings("lists/all.csv", weights="none"), flags, session.table)
    assert_groups_reach_the_fit(command, "labels.csv", "file", source)


def test_reviews_rows_keep_the_pools_groups_and_leave_its_test_split(listed, capsys):
    source, flags = listed
    words = [f"--{name}={x}" for name, x in flags.items()]
    words += ["--unlabelled", "lists/all.csv", "--weights", "none", "--count", 30]
    assert ipumae("review", *words) == 0
    command = capsys.readouterr().out.partition("and run: ")[2].splitlines()[0]
    table = "runs/review/label_next_all.csv"
    filled = [{**x, "label": truth(x["path"])} for x in rows_of(table)]
    write_rows(table, [filled[0], *(x.values() for x in filled)])
    assert_groups_reach_the_fit(command, table, "path", source)


def test_the_pages_score_keeps_each_group_in_one_fold(tmp_path):
    """Each patient has a colour of its own, and a label that no other patient's predicts."""
    rng, rows = np.random.default_rng(0), []
    for patient, corner in enumerate(itertools.product((0, 1), repeat=3)):
        for n in range(10):
            pixels = rng.normal(80 + 100 * np.array(corner), 40, (16, 16, 3))
            file = save(tmp_path / f"photos/{patient}_{n}.png", pixels)
            rows.append((file, CLASSES[sum(corner) % 2], patient))
    table = write_rows(tmp_path / "labels.csv", [("path", "label", "patient_id"), *rows])

    def score(**flags):
        return opened(tmp_path / "photos", table, **flags)[0].progress()["curve"][-1]["score"]

    assert score() < 70 and score(group_column="none") > 90
