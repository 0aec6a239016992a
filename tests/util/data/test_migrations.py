"""Each edition reads data as the release that had it did, so that its runs still resume."""

import pytest
from support.source_files import contents, make_table, make_tree

from ipumae.util.data.choices import Choices
from ipumae.util.data.migrations import EDITION
from ipumae.util.data.opening import open_data


def folder(*names):
    return lambda root: make_tree(root, *names)


def table(text):
    return lambda root: make_table(root, text)


def folder_with_a_table(root):
    make_table(root, "path,label\nim/1.png,a\nim/2.png,b")
    return str(root)


def table_with_a_path_in_another_case(root):
    path = make_table(root, "path,label\na.png,a\nb.png,b\nC.png,b")
    (root / "C.png").rename(root / "c.png")
    return path


def classes(data):
    return data.classes


def names(data):
    return list(data.train.names)


#: The edition that brought each change, some data, what to look at, and that before and after.
CHANGES = {
    "bins": (4, folder("a/1.png", "#recycle/2.png"), classes, ("#recycle", "a"), ("a",)),
    "unsorted": (4, folder("a/1.png", "_unsure/2.png"), classes, ("_unsure", "a"), ("a",)),
    "splits as labels": (
        4,
        table("path,category,species\n1.png,train,a\n2.png,test,a"),
        classes,
        ("test", "train"),
        ("a",),
    ),
    "more formats": (2, folder("a/1.png", "a/2.ppm"), names, ["a/1.png"], ["a/1.png", "a/2.ppm"]),
    "numeric order": (2, folder("2/1.png", "10/1.png"), classes, ("10", "2"), ("2", "10")),
    "a folder's table": (2, folder_with_a_table, classes, ("im",), ("a", "b")),
    "lookalikes": (
        2,
        table("path,label\n1.png,a b\n2.png,a\xa0b"),
        classes,
        ("a b", "a\xa0b"),
        ("a b",),
    ),
    "lists": (2, table("path,label\n1.png,['a']"), classes, ("['a']",), ("a",)),
    "conflicts": (
        2,
        table("path,label\n1.png,a\n1.png,b\n2.png,a"),
        names,
        ["1.png", "1.png", "2.png"],
        ["2.png"],
    ),
    "masks": (
        3,
        folder("a/1.png", "a/1_mask.png"),
        names,
        ["a/1.png", "a/1_mask.png"],
        ["a/1.png"],
    ),
    "no_label": (3, folder("a/1.png", "no_label/1.png"), classes, ("a", "no_label"), ("a",)),
    "combined labels": (
        3,
        table("path,label\n1.png,a\n2.png,b\n3.png,a;b"),
        classes,
        ("a", "a;b", "b"),
        ("a", "b"),
    ),
    "a split column": (
        3,
        table("path,label,is_valid\n1.png,a,0\n2.png,a,0\n3.png,a,1"),
        lambda data: list(contents(data)),
        ["train"],
        ["train", "val"],
    ),
    "a group column": (
        3,
        table("path,label,patient_id\n1.png,a,p\n2.png,b,p\n3.png,a,q"),
        lambda data: data.train.groups is not None,
        False,
        True,
    ),
    "a stray path": (
        3,
        table_with_a_path_in_another_case,
        lambda data: data.train.names[2],
        "C.png",
        "c.png",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_rule_applies_from_its_edition_on(tmp_path, change):
    since, make, look, before, after = CHANGES[change]
    path = make(tmp_path)
    for edition in range(1, EDITION + 1):
        data = open_data(path, labelled=True, choices=Choices(edition=edition))
        assert look(data) == (before if edition < since else after), edition
