"""A label table and its history: no accepted label is lost, and no edit is reverted."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import shutil

import pytest
from support import ROOT
from support.fits import HEADS_ONLY, fit, write_rows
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
)

from ipumae.core.labelling.sheet import Sheet
from ipumae.util.errors import UserError


def save(table, rows):
    write_rows(table, [rows[0], *(row.values() for row in rows)])


def name_of(row):
    return row["path"].rpartition("/")[2]


@pytest.mark.parametrize("between", ["nothing", "a restart", "an undo", "another server"])
def test_a_stale_sheet_keeps_its_edits_and_loses_nothing(between, session, pool, table):
    answer(session)
    sheet = rows_of(table)
    writer = opened(pool, table) if between == "another server" else session
    answer(writer, 2)
    if between == "an undo":
        session.editor.undo(session.table.history.number)
        answer(session)
    for row, label in ((sheet[0], "both"), (sheet[1], "page")):
        writer.editor.add([label]), relabel(writer, name_of(row), label)
    wanted = {**labels_in(table), name_of(sheet[2]): "sheet"}
    del wanted[name_of(sheet.pop(3))]
    sheet[0]["label"], sheet[2]["label"] = "both", "sheet"
    for _ in range(2):
        save(table, sheet)
        session = opened(pool, table) if between == "a restart" else session
        session.table.refresh()
        assert labels_in(table) == wanted and len(wanted) == session.state()["labels"] == 59
    relabel(session, name_of(sheet[2]), "page")
    save(table, sheet)  # The sheet is still open, and its edit is no news.
    session.table.refresh()
    assert labels_in(table)[name_of(sheet[2])] == "page"


def test_a_label_that_is_changed_back_stands_and_a_doubtful_deletion_is_asked(session, table):
    first = answer(session)[0]
    relabel(session, first.name, other := "red" if first.label != ("red",) else "blue")
    for label in (first.label[0], other, first.label[0]):
        save(
            table,
            [{**x, "label": label} if name_of(x) == first.name else x for x in rows_of(table)],
        )
        session.table.refresh()
        assert labels_in(table)[first.name] == label and not session.state()["put_back"]
    relabel(session, session.next_batch().tiles[-1].name, "red")
    save(table, rows_of(table)[:-1])
    session.table.refresh()
    assert session.state()["put_back"] == [1, 1] and len(rows_of(table)) == 21
    session.editor.take_out()
    assert len(rows_of(table)) == 20 == opened(table.with_name("photos"), table).state()["labels"]


def test_the_last_edit_of_a_sheet_that_stays_open_stands(session, table):
    name, sheet = answer(session)[0].name, rows_of(table)
    for label in ("dog", "fox", "dog"):
        save(table, [{**x, "label": label} if name_of(x) == name else x for x in sheet])
        session.table.refresh()
        assert labels_in(table)[name] == label and not session.state()["put_back"]


@pytest.mark.parametrize("synced", ["the new table", "its folder"])
def test_a_sheet_that_is_saved_while_the_table_is_written_stands(
    synced, session, table, monkeypatch
):
    answer(session)
    sheet = rows_of(table)
    sheet[0]["label"] = "sheet"

    def save_meanwhile(path):
        if path.is_dir() == (synced == "its folder"):
            save(table, sheet)

    with monkeypatch.context() as patch:
        patch.setattr("ipumae.util.io.files.sync", save_meanwhile)
        answer(session)
    session.table.refresh()
    assert labels_in(table)[name_of(sheet[0])] == "sheet"
    assert len(labels_in(table)) == session.state()["labels"] == 40


@pytest.mark.parametrize("torn", ["between rows", "in a quote"])
def test_a_table_that_is_half_saved_when_it_is_read_is_read_again(
    torn, session, table, monkeypatch
):
    answer(session)
    whole, number, read = table.read_text(), session.table.history.number, Sheet.read
    half = "".join(whole.splitlines(keepends=True)[:10]) + '"' * (torn == "in a quote")

    def read_half(sheet, moved):
        monkeypatch.setattr(Sheet, "read", read)
        table.write_text(half)
        try:
            return read(sheet, moved)
        finally:
            table.write_text(whole)

    monkeypatch.setattr(Sheet, "read", read_half)
    table.write_text(whole + "\n")
    session.table.refresh()
    assert session.table.history.number == number and session.state()["labels"] == 20
    assert not session.state()["table_problem"] and not session.state()["put_back"]


def test_classes_may_be_called_as_splits_are(pool, table):
    session = opened(pool, table, ("training", "test"))
    first, second = session.next_batch().tiles[:2]
    session.accept([first._replace(label=("training",)), second._replace(label=("test",))])
    assert opened(pool, table).state()["labels"] == 2


def test_a_column_of_folders_follows_its_images(pool, table):
    for n, file in enumerate(sorted(pool.iterdir())[:8]):
        (pool / f"cam{n // 4}").mkdir(exist_ok=True)
        file.rename(pool / f"cam{n // 4}/{n % 4}.png")
    rows = [f"{n % 4}.png,photos/cam{n // 4},{('red', 'blue')[n // 4]}" for n in range(8)]
    table.write_text("\n".join(["File,RelativePath,label", *rows, ""]))
    session = opened(pool, table)
    tile = next(x for x in session.next_batch().tiles if x.before is None)
    session.accept([tile._replace(label=("red",))])
    (pool / "2020").mkdir()
    (pool / "cam0").rename(pool / "2020/cam0")
    assert opened(pool, table).state()["labels"] == 9
    found = [table.parent / x["RelativePath"] / x["File"] for x in rows_of(table)]
    assert all(x.is_file() for x in found) and found[0] == pool / "2020/cam0/0.png"


def test_a_sheet_that_saw_a_removal_does_not_remove_the_later_label(session, table):
    name = answer(session)[0].name
    relabel(session, name)
    sheet = table.read_bytes()
    relabel(session, name, "blue")
    table.write_bytes(sheet)
    session.table.refresh()
    assert labels_in(table)[name] == "blue"


def test_a_sheets_edit_follows_a_renaming(session, table):
    answer(session)
    sheet = rows_of(table)
    session.editor.rename("green", "lime")
    row = next(x for x in sheet if x["label"] == "red")
    row["label"] = "green"
    save(table, sheet)
    session.table.refresh()
    assert labels_in(table)[name_of(row)] == "lime" and "green" not in session.editor.classes


def test_a_stale_tab_changes_no_label_and_a_repeated_request_counts_once(session, pool, table):
    other, stale = opened(pool, table), session.next_batch().tiles
    tiles = [x._replace(label=(truth(x.name),)) for x in stale]
    assert session.accept(tiles, "once") == session.accept(tiles, "once")
    wrong = sum(truth(x.name) != "red" for x in stale)
    assert other.accept([x._replace(label=("red",)) for x in stale]).refused == wrong
    assert all(label == truth(name) for name, label in labels_in(table).items())


def test_what_the_user_wrote_stays_as_written(pool, table):
    cells = ("+44 20", "- dent", "=LEN(A5)", '"a;b"', " 007")
    lines = [
        f"photos/{x.name};{truth(x.name)};{y};B{n}"
        for n, (x, y) in enumerate(zip(pool.iterdir(), cells))
    ]
    text = "\r\n".join(["Survey of 2026", "", "Path;Label;Note;Batch", *lines, "Total;;5;", ""])
    table.write_bytes(text.encode("utf-8-sig"))
    table.chmod(0o600)
    session = opened(pool, table)
    assert table.read_bytes() == text.encode("utf-8-sig")
    answer(session)
    after = table.read_bytes().decode().split("\r\n")
    assert after[:3] == ["\ufeffSurvey of 2026", "", "Path;Label;Note;Batch;picked;label_batch"]
    assert [x[: len(y)] for x, y in zip(after[3:], lines)] == lines and after[-2] == "Total;;5;"
    assert {x.stat().st_mode & 0o777 for x in table.parent.glob("labels.csv*")} == {0o600}
    assert opened(pool, table).state()["labels"] == 25


@pytest.mark.parametrize("has_history", [True, False])
def test_rows_follow_their_images_to_a_subfolder(has_history, session, pool, table, tmp_path):
    answer(session)
    stale, wanted = table.read_bytes(), labels_in(table)
    (pool / "june").mkdir()
    for file in list(pool.glob("*.png")):
        file.rename(pool / "june" / file.name)
    if not has_history:
        session.table.history.path.unlink()
    answer(session := opened(pool, table))
    table.write_bytes(stale)
    session.table.refresh()
    assert all((tmp_path / x["path"]).exists() for x in rows_of(table))
    assert len(labels_in(table)) == 40 and wanted.items() <= labels_in(table).items()


def test_renamed_images_are_found_by_their_content(session, pool, table):
    answer(session)
    for file in list(pool.iterdir()):
        file.rename(pool / f"{truth(file.name)}_{file.name[::-1]}.png")
    assert opened(pool, table).state()["labels"] == 20
    assert all((pool / name).exists() and truth(name) == x for name, x in labels_in(table).items())


def test_a_class_keeps_its_key_colour_and_name(session, pool, table):
    answer(session)
    before = {x["name"]: (x["key"], x["colour"]) for x in session.state()["classes"]}
    merge = session.editor.rename("red", "blue").step
    session.editor.rename("green", "lime")
    again = opened(pool, table, CLASSES[::-1])
    after = {x["name"]: (x["key"], x["colour"]) for x in again.state()["classes"]}
    assert after == {"lime": before["green"], "blue": before["blue"]}
    with pytest.raises(UserError, match="has labels"):
        again.editor.delete("lime")
    unmerge = again.editor.undo(merge).step
    assert set(labels_in(table).values()) == {"red", "lime", "blue"}
    again.editor.undo(unmerge)
    assert again.editor.renames() == {"red": "blue", "green": "lime"}


def test_several_labels_are_remembered(pool, table):
    answer(opened(pool, table, multi_label=True))
    assert opened(pool, table).table.multi_label


def test_a_kill_or_a_full_disk_loses_nothing(session, pool, table, monkeypatch):
    answer(session)
    with monkeypatch.context() as patch:
        patch.setattr("os.replace", lambda *_: open("/no/such/folder"))  # noqa: SIM115
        answer(session)
        assert "cannot write" in session.state()["table_problem"] and len(rows_of(table)) == 20
    with session.table.history.path.open("a") as file:
        file.write('{"number": 99, "what": "cut sh')
    answer(opened(pool, table))
    session.table.refresh()
    assert len(rows_of(table)) == 60 == opened(pool, table).state()["labels"]
    assert not session.state()["table_problem"]
    table.unlink()
    session.table.refresh()
    assert len(rows_of(table)) == 60


def test_a_table_that_cannot_be_read_is_left_alone(session, table):
    answer(session)
    tiles = session.next_batch().tiles
    table.write_text(broken := table.read_text() + '"open')
    with pytest.raises(UserError, match="quote"):
        session.accept(tiles)
    assert table.read_text() == broken


def test_fit_says_when_a_table_lacks_labels_that_its_history_has(session, table, tmp_path):
    answer(session)
    stale = table.read_bytes()
    answer(session)
    assert not any("history" in x for x in fit(table, tmp_path / "a", *HEADS_ONLY)["notes"])
    table.write_bytes(stale)
    assert "lacks 20 labels" in fit(table, tmp_path / "b", *HEADS_ONLY)["notes"][0]


@pytest.mark.parametrize("name", ["label-table-v1", "label-history-v1"])
def test_stored_tables_and_histories_are_continued(name, pool, table):
    shutil.copytree(ROOT / "tests/fixtures" / name, table.parent, dirs_exist_ok=True)
    stale, session = table.read_bytes(), opened(pool, table, ())
    assert session.state()["labels"] == 20
    answer(session)
    table.write_bytes(stale)
    session.table.refresh()
    assert [x == truth(name) for name, x in labels_in(table).items()] == [True] * 40
    if name == "label-history-v1":
        assert session.editor.classes == list(CLASSES) and session.state()["skipped_checks"] == 1
