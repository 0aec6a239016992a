"""Labelling without the page: the table is the truth, and `fit` scores it honestly."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ipumae, pasted, summary
from support.fits import HEADS_ONLY, faint, fit, save, write_rows
from support.labelling import (
    CLASSES,
    answer,
    labels_in,
    opened,
    pool,
    quick_saves,
    relabel,
    rows_of,
    session,
    table,
    truth,
    write_pool,
)
from support.small_runs import refusal

from ipumae.core.fit import starts
from ipumae.core.labelling.browsing import Filters, Overview
from ipumae.core.labelling.choice import are_kept
from ipumae.core.labelling.job import _fit_folder, next_fit, open_session
from ipumae.util.config.keywords import command_line
from ipumae.util.config.labelling import LabelSettings
from ipumae.util.config.request import request_from
from ipumae.util.data.opening import open_data
from ipumae.util.errors import UserError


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
    again = opened(link, table, ())
    answer(again, 5)
    assert again.next_batch() == ([], "done") and rows_of(table)[:20] == rows
    assert len(as_fit_reads(table)) == 120


def test_a_users_own_table_keeps_its_columns_and_its_test_rows(pool, table):
    files = sorted(pool.iterdir())[::10]
    rows = [(x, truth(x.name), "Training" if n % 2 else "test", n) for n, x in enumerate(files)]
    write_rows(table, [("image", "diagnosis", "split", "ward"), *rows])
    before, session = rows_of(table), opened(pool, table, (), label_column=["diagnosis"])
    assert session.editor.classes == sorted(CLASSES) and session.next_batch()[0][-1].label
    answer(session)
    after = rows_of(table)
    assert after[:12] == [{**x, "picked": "", "batch": "1"} for x in before]
    assert {x["split"] for x in after[12:]} == {"Training"} and len(
        as_fit_reads(table, label_column="diagnosis")
    ) == 26


@pytest.mark.parametrize("several", [False, True])
def test_any_name_is_read_back_as_itself(several, pool, table):
    names = ["=1+1", "NA", 'a, "b"', "[x]", "<i>ü"]
    for n, name in enumerate(["=cmd.png", "a;b,c.png", " x\n.png", "'q.png"]):
        sorted(pool.iterdir())[-1 - n].rename(pool / name)
    session, given = opened(pool, pool / "labels.csv", names, multi_label=several or None), {}
    while tiles := session.next_batch()[0]:
        labels = [
            sorted(names[: int(x.id, 16) % 4]) if several else [names[int(x.id, 16) % 5]]
            for x in tiles
        ]
        session.accept([x._replace(label=tuple(y)) for x, y in zip(tiles, labels)])
        given.update({x.name: tuple(y) for x, y in zip(tiles, labels)})
    assert as_fit_reads(pool / "labels.csv") == given and len(given) == 120
    assert not any(x.startswith("=") for row in rows_of(pool / "labels.csv") for x in row.values())
    again = opened(pool, pool / "labels.csv", ()).table
    assert {os.path.basename(f): tuple(x[0]) for f, x in again.state["labels"].items()} == given


def browsed(session, **filters):
    session.thinker.think()
    return Overview(session).page(Filters(**filters), 0)[0]


def test_doubted_labels_can_be_worked_through(session, table):
    answer(session, 4)
    wrong = [name for name, label in labels_in(table).items() if label == "red"][:2]
    for name in wrong:
        session.editor.undo(relabel(session, name).step)  # Neither is confirmed by that.
        relabel(session, name), relabel(session, name, "blue")
    doubted = browsed(session, status="doubted")
    assert {(x["name"], x["other"]) for x in doubted[:2]} == {(name, ("red",)) for name in wrong}
    relabel(session, wrong[0], "blue")
    names = [x["name"] for x in browsed(opened(table.with_name("photos"), table), status="doubted")]
    assert wrong[1] in names and wrong[0] not in names


def test_browsing_filters_the_pile_and_hides_the_next_checks(session, table, tmp_path):
    answer(session, 2)
    yours, models = (browsed(session, name="red", source=x) for x in ("you", "model"))
    assert {x["name"] for x in yours} == {x for x, y in labels_in(table).items() if y == "red"}
    assert len(models) > 15 and np.mean([truth(x["name"]) == "red" for x in models]) > 0.9
    statuses = [x["status"] for x in browsed(session, source="model")]
    assert statuses[-1] == "ok" and len(browsed(session)) == 120
    checks = {x.id for x in session.next_batch().tiles if x.is_random}
    assert [x["label"] for x in browsed(session) if x["id"] in checks] == [None] * 6
    Overview(session, hides_checks=False).write(tmp_path / "all.csv")
    rows = rows_of(tmp_path / "all.csv")
    assert [x["source"] for x in rows].count("given") == 40 and all(x["label"] for x in rows)
    assert {x["status"] for x in rows if x["source"] == "model"} <= {"ok", "unsure"}


def test_checks_go_on_to_the_end_and_ask_again_for_what_was_not_blind(session, table):
    answer(session, 6)
    assert 25 < [x["picked"] for x in rows_of(table)].count("random") < 50
    again = session.checks().tiles
    assert len(again) == 20 and all(x.before and x.is_random and not x.label for x in again)
    session.accept([x._replace(label=x.before) for x in again[2:]] + again[:2])
    session.thinker.think()
    state, count = session.state(), [x["picked"] for x in rows_of(table)].count("random")
    assert (state["score"]["images"], state["skipped_checks"], state["labels"]) == (count, 2, 118)
    assert not {x.id for x in session.checks().tiles} & {x.id for x in again}
    relabel(session, again[5].name, "red" if again[5].before != ("red",) else "blue")
    assert session.checks().tiles[0].id == again[5].id


@pytest.mark.parametrize("is_careless", [False, True])
def test_a_user_who_only_accepts_is_told_so(is_careless, tmp_path, table):
    rng = np.random.default_rng(0)
    for n in range(900):
        save(tmp_path / f"hard/{CLASSES[n % 3]}_{n}.png", faint(rng, n) + rng.normal(0, 9, 3))
    session = opened(tmp_path / "hard", table)
    for _ in range(7):
        tiles = session.next_batch().tiles
        labels = [(is_careless and x.label) or (truth(x.name),) for x in tiles]
        session.accept([x._replace(label=y) for x, y in zip(tiles, labels)])
    opinions, pile = session.thinker.think(), session.pile
    # The model has taken the hard ones out of the other images, so only these are a fair sample.
    fair = np.setdiff1d(np.flatnonzero(are_kept(pile.lots)), opinions.learner.rows)
    answers = np.array(opinions.learner.classes)[opinions.assessment.said]
    said = [answers[row] == truth(Path(pile.files[row]).name) for row in fair]
    score = session.state()["score"]
    assert bool(score["lax"]) == is_careless
    assert score["interval"][0] < 100 * np.mean(said) < score["interval"][1]


def test_a_rare_class_is_found_from_one_example_until_the_search_runs_dry(pool, table, capsys):
    for file in sorted(pool.glob("red*"))[8:]:
        file.unlink()
    session = opened(pool, table)
    assert session.likeliest("red") == ([], "example")
    relabel(session, "red_000.png", "red")
    alike = session.like(session.pile.ids[session.pile.rows[str(pool / "red_003.png")]]).tiles
    assert [truth(x.name) for x in alike[:5]] == ["red"] * 5
    flags = ("--data_path", table, "--unlabelled", pool, "--weights", "none", "--count", 7)
    for reason in ("", "", ""):
        batch = session.likeliest("red")
        assert batch.reason == reason and not any(x.is_random for x in batch.tiles)
        session.accept([x._replace(label=(truth(x.name),)) for x in batch.tiles], sought="red")
    assert list(labels_in(table).values()).count("red") == 8
    assert session.likeliest("red").reason == "dry"
    for way, wanted in (("--find=blue", ("model", "blue")), ("--check", ("random", ""))):
        assert ipumae("review", *flags, way, "--output", folder := table.parent / way) == 0
        assert {(x["picked"], x["suggested"]) for x in rows_of(folder / "label_next.csv")} == {
            wanted
        }
    assert "Did you mean" in refusal(capsys, "review", *flags, "--find", "redd")
    assert "--find or --check" in refusal(
        capsys, "label", "--data_path", pool, "--check", "--find=x"
    )


def test_next_months_images_start_from_a_fit(session, pool, table, tmp_path):
    answer(session, 3)
    fit(table, tmp_path / "runs/fit", *HEADS_ONLY, "--best_metric", "macro_f1")
    later, second = shutil.copytree(pool, tmp_path / "later"), tmp_path / "later.csv"
    session = opened(later, second, (), tmp_path / "runs/fit")
    assert session.editor.classes == sorted(CLASSES)
    assert sum(x.label == (truth(x.name),) for x in session.next_batch().tiles) >= 13
    answer(session, 2)
    assert session.thinker.think().start_score[0] >= 11
    own = LabelSettings(str(later), str(second), weights=str(tmp_path / "runs/fit"))
    flags = next_fit(own, {}, session.table, _fit_folder(own, second))
    assert ipumae(*pasted(command_line("fit", flags), "fit")) == 0
    found = summary(tmp_path / "runs/fit-later")
    assert (found["labels"], found["metric"]) == (100, "macro_f1")
    assert _fit_folder(LabelSettings(str(pool)), table) == str(tmp_path / "runs/fit")
    assert _fit_folder(LabelSettings(str(pool)), table.with_suffix(".tsv")).endswith("runs/fit-2")


def test_labelling_starts_before_any_features(pool, table):
    request = request_from("finetune", {"data_path": str(pool)})
    for file in list(pool.iterdir())[::3]:
        file.write_bytes(b"")
    session = open_session(LabelSettings(str(pool), str(table), CLASSES), request)[0]
    assert session.next_batch() == ([], "waiting")
    session.began -= 15
    assert len(answer(session)) == 20 and {x["picked"] for x in rows_of(table)} == {"random"}
    assert all((table.parent / x["path"]).stat().st_size for x in rows_of(table))


def test_copies_and_unreadable_files_are_not_asked_for(tmp_path, table):
    pool = write_pool(tmp_path / "photos", 12)
    for file in list(pool.iterdir()):
        shutil.copy(file, file.with_name(f"{file.stem}_copy.png"))
    (pool / "red_bad.png").write_bytes(b"no image")
    session = opened(pool, table)
    assert len(answer(session)) == 12 and session.next_batch() == ([], "copies")
    assert [os.path.basename(x["name"]) for x in session.state()["problems"]] == ["red_bad.png"]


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


@pytest.mark.parametrize(("several", "joined"), [(True, "a b"), (None, "a;b")])
def test_a_name_that_holds_two_others_stays_one(several, joined, pool, table):
    names = ["a", "b", joined]
    session = opened(pool, table, names, multi_label=several)
    tiles = [x._replace(label=(names[n % 3],)) for n, x in enumerate(session.next_batch()[0])]
    session.accept(tiles)
    assert as_fit_reads(table, multi_label=several) == {x.name: x.label for x in tiles}
    assert opened(pool, table, (), multi_label=several).table.multi_label == bool(several)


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
        session = opened("lists/all.csv", "labels.csv", **flags)
        answer(session)
    assert session.state()["images"] == 90 and len(rows_of("labels.csv")) == 40
    command = next_fit(LabelSettings("lists/all.csv", weights="none"), flags, session.table, "f")
    command = command_line("fit", command)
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
        return opened(tmp_path / "photos", table, **flags).thinker.think().assessment.score["score"]

    assert score() < 70 and score(group_column="none") > 90
