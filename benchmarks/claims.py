"""Whether what `fit` says is true, through the product's own commands and with nothing patched.

Each draw splits the images anew. Its fit has 100 labels, and the other training images as its pile.
`predict` then answers that pile and the test images. The labels are random, or have a rare class,
or come from `label` with a user who corrects all, half or none of the wrong suggestions. Finished
cells are kept in --output.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import io
import itertools
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.few_labels_data import DESIGN_SETS, Split, draw, load, write_table
from benchmarks.labelling_user import labelled_by
from ipumae.__main__ import main as ipumae
from ipumae.util.io.files import write_json
from ipumae.util.io.run_folder import read_document

_LABELS, _RARE_LABELS, _RARE_SHARE = 100, 6, 0.05
#: A line's first labels: 60 good parts, and the six cracked ones.
_LABELS_OF_CRACKS = 66
_CORRECTED = {"all": 1.0, "half": 0.5, "none": 0.0}
ARMS = ("random", "rare", "catch", *_CORRECTED)

Cell = Any


def run(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(
        io.StringIO()
    ) as said:
        code = ipumae(list(map(str, words)))
    if code:
        raise SystemExit(said.getvalue())


def with_a_rare_class(name: str, train: Split, seed: int) -> tuple[np.ndarray, np.ndarray, str]:
    """The labelled rows, the pile's, and the class."""
    rng = np.random.default_rng(seed)
    classes, counts = np.unique(train.labels, return_counts=True)
    rare = "defect" if "defect" in classes else str(rng.choice(classes[counts >= 30]))
    members = rng.permutation(np.flatnonzero(train.labels == rare))
    others = np.flatnonzero(train.labels != rare)
    count = (_LABELS_OF_CRACKS if name == "cracks" else _LABELS) - _RARE_LABELS
    labelled, pile = (others[rows] for rows in draw(train.labels[others], count, seed, False))
    kept = len(members) if name == "cracks" else round(len(pile) * _RARE_SHARE / (1 - _RARE_SHARE))
    return np.r_[members[:_RARE_LABELS], labelled], np.r_[pile, members[_RARE_LABELS:][:kept]], rare


def cell(args: argparse.Namespace, name: str, arm: str, seed: int) -> Cell:
    path = Path(args.output, name, f"{arm}-{seed}.json")
    if found := read_document(path):
        return found
    (train, test), rare, picked, page = load(name, args.root, seed), None, None, None
    if arm in _CORRECTED:
        user = labelled_by(train, _LABELS, seed, _CORRECTED[arm])
        rows, picked = user.rows, user.picked
        page = {"interval": user.score["interval"], "accuracy": user.accuracy}
        labelled = Split(train[rows].files, user.labels, train[rows].groups)
        pile = np.setdiff1d(np.arange(len(train.files)), rows)
    else:
        rows, pile = draw(train.labels, _LABELS, seed, False)
        if arm != "random":
            rows, pile, rare = with_a_rare_class(name, train, seed)
        labelled = train[rows]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tables = {
            "pile": write_table(folder / "pile.csv", train[pile], labelled=False),
            "new": write_table(folder / "new.csv", test, labelled=False),
        }
        flags = ["--data_path", write_table(folder / "labels.csv", labelled, picked=picked)]
        flags += ["--unlabelled", tables["pile"], "--output", folder / "fit", *args.fit.split()]
        run("fit", *flags, *("--catch", "defect=90") * (arm == "catch"))
        summary = read_document(folder / "fit/summary.json")
        found = {"rare": rare, "claim": summary["leaderboard"][0], "classes": summary["classes"]}
        found["page"] = page
        found["trained_on"] = summary["trained_on"]
        for part, split in (("pile", train[pile]), ("new", test)):
            flags = ["--weights", folder / "fit", "--data_path", tables[part]]
            run("predict", *flags, "--output", folder / f"{part}-said.csv", *args.predict.split())
            with (folder / f"{part}-said.csv").open(newline="") as file:
                said = {Path(row["path"]): row for row in csv.DictReader(file)}
            answers = [(said[x]["label"], said[x]["status"]) for x in split.files]
            found[part] = [[truth, *x] for truth, x in zip(split.labels.tolist(), answers)]
    write_json(path, found)
    return found


def share(rows: Sequence[Sequence[str]], holds: Callable[..., bool]) -> float:
    """In percent, of rows of a true label, an answer and a status."""
    return 100 * float(np.mean([holds(*row) for row in rows])) if rows else np.nan


def is_right(truth: str, said: str, status: str) -> bool:
    return truth == said


def slips(truth: str, said: str, status: str) -> bool:
    return truth != said and status == "ok"


def by_class(rows: Sequence[Sequence[str]], holds: Callable[..., bool]) -> dict[str, float]:
    return {name: share([x for x in rows if x[0] == name], holds) for name in {x[0] for x in rows}}


def balanced(rows: Sequence[Sequence[str]]) -> float:
    return float(np.mean(list(by_class(rows, is_right).values())))


def mean(of_a_cell: Callable[[Cell], float]) -> Callable[[Sequence[Cell]], float]:
    return lambda cells: float(np.mean([of_a_cell(x) for x in cells]))


def ok_and_right(part: str) -> Callable[[Sequence[Cell]], float]:
    return lambda cells: share([y for x in cells for y in x[part] if y[2] == "ok"], is_right)


def claim_error(cells: Sequence[Cell]) -> float:
    errors = [x["claim"]["score"] - share(x["new"], is_right) for x in cells]
    return float(np.sqrt(np.mean(np.square(errors))))


def recalls_held(cells: Sequence[Cell]) -> float:
    held = [
        entry["recall_interval"][0] <= tested <= entry["recall_interval"][1]
        for x in cells
        for entry in x["classes"]
        if entry["recall_interval"]
        and (tested := by_class(x["new"], is_right).get(entry["name"])) is not None
    ]
    return 100 * float(np.mean(held))


def score_held(x: Cell) -> float:
    low, high = x["claim"]["interval"]
    return 100.0 * (low <= share(x["new"], is_right) <= high)


def page_held(x: Cell) -> float:
    low, high = x["page"]["interval"]
    return 100.0 * (low <= x["page"]["accuracy"] <= high)


CALLED_OK = mean(lambda x: share(x["pile"], lambda truth, said, status: status == "ok"))
#: Each row of the table: its title, its arms, and its figure from their cells.
ROWS: list[tuple[str, tuple[str, ...], Callable[[Sequence[Cell]], float]]] = [
    ("Random labels: the pile's answers that are `ok`", ("random",), CALLED_OK),
    ("Of those, right", ("random",), ok_and_right("pile")),
    ("The same for new images", ("random",), ok_and_right("new")),
    (
        "Balanced accuracy on the pile, less that on new images",
        ("random",),
        mean(lambda x: balanced(x["pile"]) - balanced(x["new"])),
    ),
    ("A rare class slips", ("rare",), mean(lambda x: by_class(x["new"], slips)[x["rare"]])),
    ("Its recall", ("rare",), mean(lambda x: by_class(x["new"], is_right)[x["rare"]])),
    (
        "Its recall with `--catch defect=90`",
        ("catch",),
        mean(lambda x: by_class(x["new"], is_right)["defect"]),
    ),
    (
        "False alarms with that",
        ("catch",),
        mean(lambda x: 100 - share([y for y in x["new"] if y[0] != "defect"], is_right)),
    ),
    ("From `label`: the pile's answers that are `ok`", ("all",), CALLED_OK),
    ("Of those, right", ("all",), ok_and_right("pile")),
    ("The same if half the mistakes are corrected", ("half",), ok_and_right("pile")),
    ("The same if none is", ("none",), ok_and_right("pile")),
    ("Error of the claimed accuracy, root mean square", ("all",), claim_error),
    ("The same if half the mistakes are corrected", ("half",), claim_error),
    ("The same if none is", ("none",), claim_error),
    ("The score's intervals that hold", ("random", "all"), mean(score_held)),
    ("The same if half or none are corrected", ("half", "none"), mean(score_held)),
    ("Recalls' intervals that hold", ("random", "rare", "all"), recalls_held),
    *(
        (f"The page's intervals that hold, with {arm} corrected", (arm,), mean(page_held))
        for arm in _CORRECTED
    ),
]


def report(cells: dict[tuple[str, str], list[Cell]], sets: Sequence[str]) -> None:
    print(f"| | {' | '.join(sets)} | Mean |\n|---|" + "---|" * (len(sets) + 1))
    for title, arms, figure in ROWS:
        each = [[x for arm in arms for x in cells.get((name, arm), ())] for name in sets]
        values = np.array([figure(x) if x else np.nan for x in each])
        if np.isfinite(values).any():
            is_error = figure is claim_error
            overall = np.sqrt(np.mean(np.square(values))) if is_error else np.nanmean(values)
            shown = ("" if np.isnan(x) else f"{x:.1f}" for x in (*values, overall))
            print(f"| {title} | {' | '.join(shown)} |")


def store_features(args: argparse.Namespace, name: str) -> None:
    """So that each fit needs only seconds, and its time limit allows nothing but heads."""
    train, test = load(name, args.root)
    folder = Path(args.output, name, "all")
    every = Split([*train.files, *test.files], np.r_[train.labels, test.labels])
    table = write_table(folder / "all.csv", every, labelled=False)
    run("review", "--unlabelled", table, "--count", 1, "--output", folder)
    shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="holds the sets' repositories")
    parser.add_argument("--sets", nargs="+", default=list(DESIGN_SETS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--draws", type=int, nargs="+", default=list(range(5)))
    parser.add_argument("--fit", default="--weights facebook/dinov2-small --time_limit 6s")
    parser.add_argument("--predict", default="", help="more flags for predict")
    parser.add_argument("--output", default="runs/claims")
    args = parser.parse_args()
    cells = {}
    for name, arm in itertools.product(args.sets, args.arms):
        if not Path(args.output, name).exists():
            store_features(args, name)
        if arm != "catch" or name in ("cracks", "elpv"):
            cells[name, arm] = [cell(args, name, arm, seed) for seed in args.draws]
    report(cells, args.sets)


if __name__ == "__main__":
    main()
