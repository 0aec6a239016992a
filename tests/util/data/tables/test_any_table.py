"""Any table gives a data set or a UserError, in bounded time; and a sound one gives its rows."""

import csv
import gzip
import io
import json
import random
import time

import pytest
from support.source_files import contents, make_tree

from ipumae.util.data.opening import open_data
from ipumae.util.data.tables.class_parents import read_parents
from ipumae.util.errors import UserError
from ipumae.util.io.text import spreadsheet_safe

ROUNDS = 500
NAMES = [f"im/{n}.png" for n in range(4)]
HEADINGS = ["path", "image", "label", "class", "split", "group", "exclude", "parent", "is_valid"]
HEADINGS += ["patient_id", "a", "b", "", "1", "#", "label#2"]
WORDS = ["cat", "dog", "0", "1", "-1", "0.5", "1,250", "train", "val", "test", "", "", "NA"]
ODD = [
    *"\"',;|\t\n\r\0\\/.~[]{}#=\ufeff\xa0\xb2\u0663\u2028\x1a",
    "..",
    "~nobody/a",
    "Total",
    "---",
]
ODD += ["[]", "['a', 1]", "[0, 1]", '{"choices": []}', "[[", '["\\ud800"]', '["a\\nb"]', "[NaN]"]
ODD += ["9" * 5000, "[" * 5000, "1" * 20_000 + "x", " " * 20_000, "a/" * 3000, "['a' " * 3000]
VALUES = [None, True, 1, 0.5, float("inf"), 10**400, [], {}, [[]], [None], "\ud800", {"a": {}}]
VALUES += [{"choices": 1}, [{"id": 1}], [{"id": []}], [[1, 2], 3], [{}, 1]]
KEYS = ["train", "val", "images", "annotations", "categories", "id", *NAMES, *HEADINGS[:4]]
FLAGS = [
    *({name: True} for name in ("multi_label", "regression", "has_pool")),
    *({"label_column": x} for x in ("2", "path", "a,b", ["a", "b"], "\xb2", "9" * 5000)),
    *({name: x} for name in ("path_column", "split_column", "group_column") for x in "13"),
    *({"label_separator": x} for x in ("space", "[")),
    {"ignore_labels": ["cat", "0"]},
    {"ignore_files": ["[", "0.png"]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    make_tree(folder := tmp_path_factory.mktemp("tables"), *NAMES)
    return folder


def any_rows(rng):
    width = rng.randrange(4)
    pools = [rng.sample(WORDS, rng.randint(1, 3)) for _ in range(width)]
    rows = [["path", *rng.choices(HEADINGS, k=width)]]
    rows += [[name, *map(rng.choice, pools)] for name in rng.choices(NAMES, k=rng.randrange(6))]
    for row in rng.choices(rows, k=rng.randrange(4)):
        place, odd = rng.randrange(len(row)), rng.choice([*ODD, *HEADINGS])
        row[place] = rng.choice([odd, odd + row[place], row[place] + odd])
    return rows[rng.random() < 0.2 :]


def any_file(rng):
    rows, kind = any_rows(rng), rng.choice(["csv", "csv", "txt", "json", "jsonl"])
    if kind.startswith("json"):
        records = [dict(zip(rows[0], row)) for row in rows[1:]]
        for record in rng.sample(records, min(len(records), rng.randrange(3))):
            record[rng.choice([*record, "x"])] = rng.choice(VALUES)
        keyed = {key: rng.choice([records, *VALUES]) for key in rng.sample(KEYS, rng.randrange(4))}
        whole = rng.choice([records, records, rows, keyed, [*records, rng.choice(VALUES)]])
        text = json.dumps(whole) if kind == "json" else "\n".join(map(json.dumps, whole))
    else:
        text = "\n".join(map(rng.choice(",,;\t| ").join, rows))
    data = bytearray(text.encode(rng.choice(["utf-8"] * 5 + ["utf-16", "cp1252"]), "replace"))
    if rng.random() < 0.1:
        kind, data = f"{kind}.gz", bytearray(gzip.compress(data, mtime=0))
    if data and rng.random() < 0.15:
        place = rng.randrange(len(data))
        data[place : place + rng.choice([1, 99])] = [rng.randrange(256)]
    return kind, bytes(data)


def attempt(folder, seed):
    """Whether that seed's table was read."""
    rng = random.Random(seed)
    kind, data = any_file(rng)
    flags = {k: v for flag in rng.sample(FLAGS, rng.randrange(3)) for k, v in flag.items()}
    (path := folder / f"t.{kind}").write_bytes(data)
    try:
        if rng.random() < 0.05:
            return bool(read_parents(str(path)))
        dataset = open_data(str(rng.choice([path] * 4 + [folder])), labelled=True, **flags)
    except UserError:
        return False
    finally:
        path.unlink()
    assert dataset.classes and dataset.splits
    assert all(len(part.labels) == len(part) for part in dataset.splits.values())
    return True


def test_any_table_is_read_or_refused_in_bounded_time(folder):
    read = 0
    for seed in range(ROUNDS):
        start = time.process_time()
        read += attempt(folder, seed)
        assert time.process_time() - start < 2, seed
    assert ROUNDS / 20 < read < ROUNDS * 0.9


def test_what_a_csv_writer_wrote_is_read_back(folder):
    for seed in range(100):
        rng, text = random.Random(seed), io.StringIO()
        labels = ["".join(rng.choices("ab=@-;,|\"' é猫", k=5)) + "z" for _ in NAMES]
        labels = [" ".join(label.lstrip("' ").split()) for label in labels]
        rows = [("path", "label"), *zip(NAMES, map(spreadsheet_safe, labels))]
        order, quoting = rng.choice([1, -1]), rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        writer = csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=quoting)
        writer.writerows(row[::order] for row in rows)
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        (folder / "sound.csv").write_bytes(text.getvalue().encode(encoding))
        found = contents(open_data(str(folder / "sound.csv"), labelled=True))
        assert found == {"train": dict(zip(NAMES, labels))}, seed
    (folder / "sound.csv").unlink()
