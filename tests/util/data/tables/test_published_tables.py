"""Tables as their makers ship them: finding the columns, the files and the labels."""

import gzip
import json
import logging
import re
import sys

import pytest
from support.source_files import contents, make_table, make_tree

from ipumae.util.data.opening import list_source, open_data, open_images
from ipumae.util.data.pack.writer import write_pack
from ipumae.util.errors import UserError

NAMES = [f"im/IMG_{n:04d}.png" for n in range(4)]
LABELS = ["cat", "dog", "cat", "dog"]
EXPECTED = {"train": dict(zip(NAMES, LABELS))}


@pytest.fixture(autouse=True)
def every_message(caplog):
    caplog.set_level(logging.INFO, "ipumae")


def read(folder, text, *files, name="t.csv", **flags):
    make_tree(folder, *files)
    (folder / name).write_text(text, encoding="utf-8")
    return open_data(str(folder / name), labelled=True, **flags)


def rows(form):
    return "".join(
        form.format(n=n, path=path, name=path[3:], id=path[3:-4], label=label) + "\n"
        for n, (path, label) in enumerate(zip(NAMES, LABELS))
    )


FORMS = {
    "ids": "id_code,diagnosis\n" + rows("{id},{label}"),
    "names": "image,labels\n" + rows("{name},{label}"),
    "label first": "Sorte;Bild\n" + rows("{label};{id}"),
    "no header": rows("{path},{label}"),
    "no header, tabs": rows("{label}\t{id}"),
    "spaces": rows("{path}    {label}  "),
    "spaces, a header": "# picture kind\n" + rows("{id} {label}"),
    "titles": "Images,\nExported 3 May, by file\n\nphoto,kind\n" + rows("{id},{label}"),
    "a title, no header": "My list\n" + rows("{name},{label}"),
    "an index": ",photo,kind\n" + rows("{n},{name},{label}"),
    "row names": '"photo" "kind"\n' + rows('"{n}" "{name}" "{label}"'),
    "a fence": "```csv\npath,label\n" + rows("{path},{label}") + "```\n",
    "another machine": "path,label\n" + rows("C:\\Users\\me\\{name},{label}"),
    "addresses": "image,choice,id\n" + rows("/data/local-files/?d=x%20y/{name},{label},1{n}"),
    "uploads": "image,choice\n" + rows("/data/upload/3/a1b2c3d{n}-{name},{label}"),
    "comments": "# Image and kind\n# kind: cat or dog\n" + rows("{id} {label}"),
    "converted": "path,label\n" + rows("{id}.tif,{label}"),
    "a total": "kind,photo\n" + rows("{label},{id}") + "Total,4\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_only_sensible_reading_needs_no_flag(tmp_path, form):
    assert contents(read(tmp_path, FORMS[form], *NAMES)) == EXPECTED


def test_several_possible_labels_are_listed_with_flags(tmp_path):
    files = [f"part_{n % 2}/IMG_{n}.jpg" for n in range(4)]
    text = "lesion_id,image_id,dx,age\n"
    text += "".join(f"L{n // 2},IMG_{n},{LABELS[n]},{40 + n}\n" for n in range(4))
    with pytest.raises(UserError, match=r"(?s)--label_column dx .*--label_column age"):
        read(tmp_path, text, *files)
    data = read(tmp_path, text, label_column="dx")
    assert contents(data) == {"train": dict(zip(files, LABELS))}
    assert data.train.groups.tolist() == [0, 0, 1, 1]
    with pytest.raises(UserError, match=r"no column 'dxx'.*Did you mean dx"):
        read(tmp_path, text, label_column="dxx")


def test_positions_name_the_columns_of_a_table_with_no_header(tmp_path, caplog):
    text = "".join(f"{name}  {n / 3}   {LABELS[n]}\n" for n, name in enumerate(NAMES))
    with pytest.raises(UserError, match=r"(?s)--label_column 2 .*--label_column 3"):
        read(tmp_path, text, *NAMES)
    assert contents(read(tmp_path, text, label_column="3")) == EXPECTED
    assert "measurements" not in caplog.text
    assert len(read(tmp_path, text, label_column="2").classes) == 4
    assert "look like measurements. They are taken as 4 classes" in caplog.text


def test_numbered_files_are_not_confused_with_numbered_labels(tmp_path):
    text = ",id,grade\n" + "".join(f"{n},{5 - n},{n % 2}\n" for n in range(6))
    data = read(tmp_path, text, *(f"im/{n:03d}.png" for n in range(6)))
    assert contents(data) == {"train": {f"im/{5 - n:03d}.png": str(n % 2) for n in range(6)}}


def test_a_missing_first_file_is_no_header(tmp_path, caplog):
    data = read(tmp_path, FORMS["ids"], *NAMES[1:])
    assert len(data.train) == 4 and "1 of the 4 files" in caplog.text


def test_a_first_row_that_names_nothing_is_still_a_row(tmp_path, caplog):
    data = read(tmp_path, FORMS["ids"].replace("IMG_0000", "lost"), *NAMES)
    assert len(data.train) == 4 and "Line 2 has 'lost'" in caplog.text


def test_files_are_found_under_another_root_unless_two_fit(tmp_path):
    root = make_tree(tmp_path / "far", "x/a1b2-cat.jpg", "y/c3d4-dog.jpg")
    text = "image,label\n/data/upload/3/a1b2-cat.jpg,cat\n/data/upload/3/c3d4-dog.jpg,dog\n"
    (here := tmp_path / "here").mkdir()
    with pytest.raises(UserError, match="--image_root"):
        read(here, text)
    assert read(here, text, image_root=root).train.name(1) == f"{root}/y/c3d4-dog.jpg"
    make_tree(tmp_path / "far", "z/a1b2-cat.jpg")
    with pytest.raises(UserError, match=r"x/a1b2-cat.jpg and .*z/a1b2-cat.jpg"):
        read(here, text, image_root=root)
    assert len(read(here, text, image_root=root, ignore_files="z/").train) == 2


def test_folders_in_a_cell_and_the_tables_name_tell_namesakes_apart(tmp_path):
    files = [f"train/p{n}/view.png" for n in range(3)]
    text = "path,label\n" + "".join(f"set/{name},{name[7]}\n" for name in files)
    assert list(read(tmp_path, text + "set/train/p9/view.png,0\n", *files).train.sizes)[3] == -1
    files = ["train_images/a.png", "test_images/a.png", "train_images/b.png"]
    data = read(tmp_path, "id,kind\na,x\nb,y\n", *files, name="train.csv")
    assert list(data.train.names) == files[::2]


def test_two_columns_of_files_are_a_choice(tmp_path):
    text, files = "before,after,label\na,c,x\nb,d,y\n", [f"{x}.png" for x in "abcd"]
    with pytest.raises(UserError, match="--path_column before or --path_column after"):
        read(tmp_path, text, *files)
    assert list(read(tmp_path, text, path_column="after").train.names) == files[2:]


@pytest.mark.parametrize(
    ("heading", "cells", "split"),
    [
        ("subset", ["train", "train", "train", "test"], "test"),
        ("is_valid", ["False", "False", "False", "True"], "val"),
        ("is training", ["1", "1", "1", "0"], "test"),
    ],
)
def test_a_split_column_is_used_unless_the_user_says_otherwise(tmp_path, heading, cells, split):
    text = f"path,label,patient_id,{heading}\n"
    text += "".join(f"{NAMES[n]},{LABELS[n]},{n // 2},{cells[n]}\n" for n in range(4))
    assert len(read(tmp_path, text, *NAMES, split_column="none").train) == 4
    assert contents(read(tmp_path, text))[split] == {NAMES[3]: "dog"}


def test_the_paths_may_give_the_splits(tmp_path):
    table = make_table(tmp_path, "path,label\ntrain/1.png,a\ntest/2.png,a\n")
    assert open_data(table, labelled=True, split_column="none").test is None
    assert len(open_data(table, labelled=True).test) == 1


def test_the_paths_may_give_the_labels(tmp_path):
    with pytest.raises(UserError, match="--label_column 1  # the folder"):
        read(tmp_path, "pie/1\ncake/2\n", "im/pie/1.jpg", "im/cake/2.jpg")
    assert read(tmp_path, "pie/1\ncake/2\n", label_column="1").classes == ("cake", "pie")


def test_a_column_for_each_class(tmp_path):
    text = "image,NV,MEL,UNK\n1,1.0,0.0,0.0\n2,0.0,1.0,0.0\n"
    data = read(tmp_path, text, "1.png", "2.png")
    assert (data.classes, data.train.labels.tolist()) == (("NV", "MEL", "UNK"), [0, 1])


def test_class_columns_with_blanks_and_doubts_are_multi_label_in_a_pack_too(tmp_path):
    text = 'Path,Sex,"a, b",No Finding,c\n1.png,F,1,,1\n2.png,M,-1,1,0\n3.png,F,,,\n'
    data = read(tmp_path, text, "1.png", "2.png", "3.png")
    write_pack(tmp_path / "listed", list_source(str(tmp_path / "t.csv")))
    write_pack(tmp_path / "opened", data)
    packs = [open_data(str(tmp_path / name), labelled=True) for name in ("listed", "opened")]
    for each in (data, *packs):
        assert each.classes == ("a, b", "No Finding", "c")
        assert each.train.labels.tolist() == [[1, 0, 1], [-1, 1, 0], [0, 0, 0]]
    assert data.with_classes(data.classes[::-1]).train.labels[1].tolist() == [0, 1, -1]
    assert read(tmp_path, text, label_column=["c", "no_finding"]).classes == ("c", "No Finding")
    with pytest.raises(UserError, match="line 2: Sex is 'F'"):
        read(tmp_path, text, label_column=["Sex", "c"])


def test_a_class_column_may_be_named_like_a_split_and_a_dirty_one_is_named(tmp_path, caplog):
    text = "path,bus,car,train,van\n1.png,1,0,0,0\n2.png,0,1E+00,0,0\n3.png,0,0,１,O\n"
    data = read(tmp_path, text, "1.png", "2.png", "3.png")
    assert (data.classes, data.train.labels.tolist()) == (("bus", "car", "train"), [0, 1, 2])
    assert "line 4: van is 'O'" in caplog.text


def test_minus_one_means_no_where_nothing_else_does(tmp_path):
    data = read(tmp_path, "2\nBald Young \n1.png -1  1\n2.png  1  1\n", "1.png", "2.png")
    assert (data.classes, data.train.labels.tolist()) == (("Bald", "Young"), [[0, 1], [1, 1]])


@pytest.mark.parametrize(
    ("cell", "flags"),
    [
        ("scab rust", {"multi_label": True}),
        ("scab rust", {"label_separator": "space"}),
        ("scab/rust", {"label_separator": "/"}),
        ('"{""choices"": [""scab"", ""rust""]}"', {}),
        ("\"['scab', 'rust']\"", {}),
        ("['scab' 'rust']", {}),
        ("scab\n3.png,rust", {"multi_label": True}),
    ],
)
def test_an_image_with_two_labels(tmp_path, cell, flags):
    text = f"path,label\n1.png,scab\n2.png,rust\n3.png,{cell}\n"
    data = read(tmp_path, text, "1.png", "2.png", "3.png", **flags)
    assert (data.classes, data.train.labels.tolist()) == (
        ("rust", "scab"),
        [[0, 1], [1, 0], [1, 1]],
    )


def test_a_name_of_two_words_stays_whole(tmp_path):
    table = make_table(tmp_path, "path,label\n1.png,leaf spot\n2.png,rust\n3.png,rust;leaf spot\n")
    assert open_data(table, labelled=True, multi_label=True).classes == ("leaf spot", "rust")


def test_rows_that_disagree_are_left_out_and_rows_that_agree_stay(tmp_path, caplog):
    text = "path,label\n1.png,a\n2.png,b\n1.png,a\n"
    assert len(open_data(make_table(tmp_path, text), labelled=True).train) == 3
    table = make_table(tmp_path, text + "2.png,a\n")
    assert contents(open_data(table, labelled=True)) == {"train": {"1.png": "a"}}
    assert re.search(r"conflict: \S+2.png.*--multi_label", caplog.text)
    assert len(open_images(table)) == 2


@pytest.mark.parametrize(
    "twin", ["red\xa0fox", "red  fox", "red\u200b fox", "r\u0435d fox", "ｒed fox", "red fo\xadx"]
)
def test_labels_that_look_the_same_are_one_class(tmp_path, twin):
    table = make_table(tmp_path, f"path,label\n1.png,{twin}\n2.png,red fox\n3.png,A\n4.png,\u0410")
    data = open_data(table, labelled=True)
    assert (data.classes, data.train.labels.tolist()) == (("A", "red fox", "\u0410"), [1, 1, 0, 2])


RECORDS = [{"data": {"photo": path}, "kind": label} for path, label in zip(NAMES, LABELS)]
COCO = {
    "images": [{"id": n, "file_name": path[3:]} for n, path in enumerate(NAMES)],
    "categories": [{"id": 7, "name": "cat"}, {"id": 8, "name": "dog"}],
    "annotations": [{"image_id": n, "category_id": 7 + n % 2} for n in range(4)],
}
FILES = [
    ("t.csv.gz", gzip.compress(FORMS["ids"].encode())),
    ("t.jsonl", "\n".join(map(json.dumps, RECORDS)).encode()),
    ("t.jsonl.gz", gzip.compress("\n".join(map(json.dumps, RECORDS)).encode())),
    ("list.json", json.dumps(RECORDS, indent=1).encode()),
    ("wrapped.json", json.dumps({"version": 1, "items": RECORDS}).encode()),
    ("pairs.json", json.dumps({"labels": list(zip(NAMES, LABELS))}).encode()),
    ("map.json", json.dumps(EXPECTED["train"]).encode()),
    ("coco.json", json.dumps(COCO).encode()),
]


@pytest.mark.parametrize(("name", "data"), FILES, ids=[name for name, _ in FILES])
def test_other_kinds_of_table(tmp_path, name, data):
    make_tree(tmp_path, *NAMES)
    (tmp_path / name).write_bytes(data)
    assert contents(open_data(str(tmp_path / name), labelled=True)) == EXPECTED
    (tmp_path / name).write_bytes(data[:-9])
    with pytest.raises(UserError, match=r"cannot unpack|not valid JSON"):
        open_images(str(tmp_path / name))


def test_the_sheet_that_names_files_is_read(tmp_path, caplog, monkeypatch):
    import openpyxl

    make_tree(tmp_path, *NAMES)
    book, path = openpyxl.Workbook(), str(tmp_path / "t.xlsx")
    book.active.append(["About this survey"])
    sheet = book.create_sheet("data")
    for row in [["Survey"], [], [None, "photo", "kind"], *zip([None] * 4, NAMES, LABELS)]:
        sheet.append(row)
    book.save(path)
    assert contents(open_data(path, labelled=True)) == EXPECTED
    assert "Only the sheet 'data'" in caplog.text
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(UserError, match="pip install openpyxl"):
        open_images(path)


def test_a_file_of_an_unknown_kind_is_called_that(tmp_path):
    (tmp_path / "x.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(range(256)))
    with pytest.raises(UserError, match="unknown kind"):
        open_images(str(tmp_path / "x.h5"))


def test_a_tables_flag_is_refused_elsewhere(tmp_path):
    root = make_tree(tmp_path / "data", "a/1.png", "b/1.png")
    write_pack(tmp_path / "pack", list_source(root))
    for path in (root, str(tmp_path / "pack")):
        for name in ("label_column", "image_root", "label_separator"):
            with pytest.raises(UserError, match=f"--{name} x is refused"):
                open_data(path, labelled=True, **{name: "x"})


@pytest.mark.parametrize(
    "headings", ["RootFolder,File,RelativePath", "site,filename,Directory", "x,file,camera"]
)
@pytest.mark.parametrize("above", ["", "images/"])
def test_a_column_of_folders_and_one_of_names_make_the_path(tmp_path, headings, above):
    files = [f"{above}{camera}/day/IMG_{n}.png" for camera in "AB" for n in (1, 2)]
    body = "".join(f"x,IMG_{n}.png,{c}\\day,{c}{n}\n" for c in "AB" for n in (1, 2))
    data = read(
        tmp_path, f"{headings},{'label' if 'camera' in headings else 'Species'}\n{body}", *files
    )
    assert contents(data) == {"train": dict(zip(files, ("A1", "A2", "B1", "B2")))}


@pytest.mark.parametrize("names", [("1", "2"), ("1", "1")])
def test_a_label_that_is_also_the_folder_stays_the_label(tmp_path, names):
    files = [f"{label}/{name}.png" for label, name in zip(("cat", "dog"), names)]
    body = "".join("{1},{0}\n".format(*file.split("/")) for file in files)
    data = read(tmp_path, f"file,pathology\n{body}", *files)
    assert contents(data) == {"train": dict(zip(files, ("cat", "dog")))}


@pytest.mark.parametrize("name", ["info.labels", "info.json"])
def test_edge_impulses_category_is_the_split(tmp_path, name):
    splits = ["training", "training", "testing", "testing"]
    files = [
        {"path": path, "name": "x", "category": split, "label": {"type": "label", "label": label}}
        for path, split, label in zip(NAMES, splits, LABELS)
    ]
    data = read(tmp_path, json.dumps({"version": 1, "files": files}), *NAMES, name=name)
    pairs = list(zip(NAMES, LABELS))
    assert contents(data) == {"train": dict(pairs[:2]), "test": dict(pairs[2:])}


def test_a_column_of_only_splits_is_never_the_label(tmp_path):
    body = zip(NAMES, ("train", "train", "test", "test"), LABELS)
    data = read(tmp_path, "path,category,species\n" + "\n".join(map(",".join, body)), *NAMES)
    assert data.classes == ("cat", "dog") and len(data.test) == 2
