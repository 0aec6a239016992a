"""Text files and tables, as people and spreadsheets save them."""

import csv
import io
import logging
import random

import pytest
from support.source_files import contents, make_table, make_tree, png_of

from ipumae.util.data.opening import open_data, open_images
from ipumae.util.data.tables.class_parents import read_parents
from ipumae.util.data.tables.headers import read_columns
from ipumae.util.errors import UserError

CLEAN = "path,label,split\nim/é.png,café,train\nim/b.png,dog,train\nim/c.png,dog,val\n"
EXPECTED = {"train": {"im/é.png": "café", "im/b.png": "dog"}, "val": {"im/c.png": "dog"}}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]
FORMS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "headings": CLEAN.replace("path,label,split", " File Name ,LABEL, Split"),
    "title": "Image,,\nExported 3 May, by file,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", "\xa0 , "),
    "quoted": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "backslashes": CLEAN.replace("im/", ".\\im\\"),
    "decomposed": CLEAN.replace("é", "e\u0301"),
    "split names": CLEAN.replace("val\n", "Validation").replace("train", "TRAIN"),
    "total row": CLEAN + "Total,3,\n",
    "joined files": CLEAN.replace("im/c", "path,label,split\nim/c"),
}


@pytest.mark.parametrize(
    "data",
    [text.encode() for text in FORMS.values()] + [CLEAN.encode(name) for name in ENCODINGS],
    ids=[*FORMS, *ENCODINGS],
)
def test_every_ordinary_form_gives_the_clean_result(tmp_path, data):
    table = make_table(tmp_path, CLEAN)
    (tmp_path / "table.csv").write_bytes(data)
    dataset = open_data(table, labelled=True)
    assert contents(dataset) == EXPECTED
    assert dataset.train.read(0) == png_of("im/é.png")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        ("b.png,cat\nc.png,dog\n", "no path column.*--image_root"),
        ("path,width\na.png,8\n", "no label column, only 'path', 'width'"),
        ("path,label,Label\na.png,cat,dog\n", "several columns that could be the label"),
        ("path,label\na.png,cat,dog\n", "line 2: there are 3 cells"),
        ("path,label\n\n,cat\n", "line 3: the path is empty"),
        ("path,label,split\na.png,cat,dev\n", "line 2: the split is 'dev'"),
        ("path,label,split\na.png,cat,val\na.png,cat,\n", "line 3: the split is empty"),
        ('path,label\na.png,"cat\na.png,dog\n', "line 2: .*quote"),
        ('path,label,note\na.png,cat,"5\na.png,dog,\n', "line 2: a quote is never closed"),
        ("path,label\na.png,\n", "no image .* has a label"),
        ("path,label\nx/c.png,cat\nx/b.png,cat\na.png,cat\n", "2 of the 3 .* at /.*/x/c.png"),
        ("path,label,exclude\na.png,cat,cat\n", "a.png excludes its own label"),
    ],
)
def test_a_faulty_table_is_refused_with_the_cause(tmp_path, text, message):
    make_tree(tmp_path, "a.png")
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        open_data(str(tmp_path / "t.csv"), labelled=True)


def test_a_few_missing_files_are_bad_files(tmp_path, caplog):
    table = make_table(tmp_path, CLEAN)
    (tmp_path / "im/b.png").unlink()
    samples = open_images(table)
    assert len(samples) == 3 and "1 of the 3 files" in caplog.text
    with pytest.raises(OSError):
        samples.read(1)


def test_absolute_paths_and_a_lone_column(tmp_path):
    make_tree(tmp_path, "far/a,1.png", "far/b.png")
    (tmp_path / "t.csv").write_text(f"path\n{tmp_path}/far/a,1.png\n{tmp_path}/far/b.png\n")
    samples = open_images(str(tmp_path / "t.csv"))
    assert list(samples.names) == ["a,1.png", "b.png"]
    assert samples.name(1) == f"{tmp_path}/far/b.png"


def test_empty_and_ignored_labels(tmp_path, caplog):
    table = make_table(tmp_path, "path,label\n1.png,a\n2.png,\n3.png,unsure\n4.png,b\n5.png,#N/A\n")
    data = open_data(table, labelled=True, ignore_labels=["unsure", "unsur"])
    assert data.classes == ("a", "b")
    assert contents(data) == {"train": {"1.png": "a", "3.png": None, "4.png": "b"}}
    assert "2.png and 1 more" in caplog.text and "no image is labelled 'unsur'" in caplog.text
    assert len(open_data(table, labelled=False).train) == 5


def test_several_labels_in_a_cell(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ipumae")
    cells = ["a; b", "b|c", '"c,a"', "\"['a', 'c']\"", "", "odd", "odd;a"]
    rows = "".join(f"{n}.png,{cell},train\n" for n, cell in enumerate(cells))
    table = make_table(tmp_path, f"path,label,split\n{rows}t.png,,test\n")
    data = open_data(table, labelled=True, multi_label=True, ignore_labels=["odd"])
    expected = [{"a", "b"}, {"b", "c"}, {"a", "c"}, {"a", "c"}, set(), None, {"a"}]
    assert list(contents(data)["train"].values()) == expected
    assert data.test is None and data.train.labels.dtype == "int8"
    assert "no class applies" in caplog.text and "--multi_label" not in caplog.text
    assert "a; b" in open_data(table, labelled=True, multi_label=False).classes
    assert "--multi_label" in caplog.text


def test_a_comma_in_a_name_is_one_label(tmp_path, caplog):
    table = make_table(tmp_path, 'path,label\n1.png,"tench, Tinca"\n2.png,Cat\n3.png,cat\n')
    assert open_data(table, labelled=True).classes == ("Cat", "cat", "tench, Tinca")
    assert "--multi_label" not in caplog.text and "'Cat' and 'cat' are two" in caplog.text


def test_a_row_with_no_group_stands_alone(tmp_path):
    table = make_table(tmp_path, "path,group\n1.png,7\n2.png,\n3.png,７\n4.png,\n")
    groups = open_data(table, labelled=False).train.groups
    assert groups[0] == groups[2] and len(set(groups)) == 3


def test_parents(tmp_path):
    path = tmp_path / "p.csv"
    path.write_text("Class;Parent\ncat;animal\noak;plant\ncat;animal\n", encoding="utf-16")
    assert read_parents(str(path)) == {"cat": "animal", "oak": "plant"}
    for text, message in [("class,parent\na,x\na,y", "line 3"), ("class,x\na,b", "no parent")]:
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            read_parents(str(path))


WANTED = {"path": ["path"], "label": ["label"]}


def test_what_the_csv_module_writes_is_read_back(tmp_path):
    rng = random.Random(0)
    for _ in range(150):
        header = rng.sample(["path", "label", "note"], 3)
        rows = [
            ["".join(rng.choices("ab é€,;|\t\"'#", k=rng.randrange(6))).join("<>") for _ in header]
            for _ in range(rng.randrange(1, 6))
        ]
        text = io.StringIO()
        csv.writer(
            text,
            delimiter=rng.choice(",;\t|"),
            lineterminator=rng.choice(["\n", "\r\n", "\r"]),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        ).writerows([["A title"]] * rng.randrange(2) + [header, *rows])
        (tmp_path / "t.csv").write_bytes(text.getvalue().encode(rng.choice(ENCODINGS)))
        expected = {name: [row[header.index(name)] for row in rows] for name in WANTED}
        assert read_columns(str(tmp_path / "t.csv"), WANTED).columns == expected
