"""`fit` beside an expert's script, on five data sets with 40, 100 and 200 labels.

Each set has 800 training images, of which a draw is labelled and the rest are the pool, and 400
test images. `fit` runs through the Python API, and is scored on a test split that chooses nothing.
Finished cells are kept in --output, so the same command goes on where it stopped.
"""

from __future__ import annotations

import argparse
import csv
import itertools
import shutil
import sys
from pathlib import Path
from typing import Any, Sequence
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import few_labels_expert
from benchmarks.few_labels_data import (
    DESIGN_SETS,
    REGRESSIONS,
    SETS,
    Split,
    draw,
    load,
    write_table,
)
from ipumae import api
from ipumae.core.evaluation import scorer
from ipumae.core.features.evidence import Evidence
from ipumae.core.features.sources import part_weights
from ipumae.core.fit import policy, probing
from ipumae.util.io.files import write_json
from ipumae.util.io.run_folder import read_document
from ipumae.util.tracking.log import quietly

#: The keywords of each way to run `fit`.
METHODS: dict[str, dict[str, Any]] = {
    "dinov2": {"weights": "facebook/dinov2-small"},
    "defaults": {},
}
#: The backbones that each gets, which the expert beside it gets too.
BACKBONES = {
    "dinov2": (few_labels_expert.DINOV2,),
    "defaults": (few_labels_expert.DINOV2, few_labels_expert.SIGLIP),
}
_TUNING_IMAGES = 200


def write_tables(
    folder: Path, labelled: Split, pool: Split, test: Split, picked: Sequence[str] | None = None
) -> dict[str, Path]:
    """The keywords that give `fit` these images."""
    table = write_table(
        folder / "data_path.csv", Split(labelled.files, labelled.labels), True, picked
    )
    with table.open("a", newline="") as file:
        csv.writer(file).writerows((x, "test", y) for x, y in zip(test.files, test.labels))
    return {
        "data_path": table,
        "unlabelled": write_table(folder / "pool.csv", pool, labelled=False),
    }


def fitted(output: Path, **keywords: Any) -> dict[str, Any]:
    """Its summary. Heat maps change no score. Every test image is scored, as the expert's are."""
    no_maps = mock.patch.object(scorer, "_MOST_HEATMAPS", 0)
    with quietly(), no_maps, mock.patch.object(Evidence, "_leave_out_leaks"):
        api.fit(**keywords, output=output)
    return read_document(output / "summary.json")


def cell(args: argparse.Namespace, name: str, count: int, seed: int) -> dict[str, Any]:
    """Each method's test score, and what `fit` claimed."""
    kind = "-uneven" * args.uneven + "-tuning" * args.tuning + "-unasked" * args.unasked
    kind += "-no-oddest" * args.no_oddest
    folder = Path(args.output, f"{Path(name).name}{kind}", f"labels-{count}-draw-{seed}")
    found, is_number = read_document(folder / "cell.json"), name in REGRESSIONS
    if found.keys() >= set(args.methods):
        return found
    train, test = load(name, args.root)
    if args.tuning:
        order = np.random.default_rng([seed, 1]).permutation(len(train.files))
        test, train = (train[rows] for rows in np.split(order, [_TUNING_IMAGES]))
    labelled, pool = (train[rows] for rows in draw(train.labels, count, seed, args.uneven))
    metric = "rmse" if is_number else "balanced_acc"
    keywords: dict[str, Any] = {**write_tables(folder, labelled, pool, test)}
    keywords.update(regression=is_number or None, best_metric=None if args.unasked else metric)
    for method in (x for x in args.methods if x not in found):
        summary = fitted(folder / method, **keywords, **METHODS[method])
        found[method] = {**summary["leaderboard"][0], "tested": summary["test"][metric]}
        found[method].update(
            test=summary["test"]["score"], plain=(summary.get("plain_head") or {}).get("score")
        )
        peer = (labelled, test, Path(args.output), BACKBONES[method])
        found[method].update(
            expert=few_labels_expert.score(*peer), self_trained=few_labels_expert.score(*peer, pool)
        )
        shutil.move(str(folder / method / "summary.json"), folder / f"{method}.json")
        shutil.rmtree(folder / method)
        write_json(folder / "cell.json", found)
    print(name, count, seed, {x: round(y["tested"], 3) for x, y in found.items()}, flush=True)
    return found


def report(cells: dict[tuple[str, int], list[dict]], methods: Sequence[str]) -> None:
    columns = "".join(f" Expert | Self-trained | {method} |" for method in methods)
    print(f"| Data | Labels |{columns}\n|---|---|" + "---|" * 3 * len(methods))
    gains: dict[tuple[int, str], list[float]] = {}
    for (name, count), draws in cells.items():
        digits, shown = 3 if name in REGRESSIONS else 1, []
        for method in methods:
            expert, self_trained, ours = (
                np.mean([x[method][key] for x in draws])
                for key in ("expert", "self_trained", "tested")
            )
            shown += [f"{expert:.{digits}f}", f"{self_trained:.{digits}f}"]
            shown.append(f"{ours:.{digits}f} ({ours - expert:+.{digits}f})")
            gains.setdefault((count, method), []).append(ours - expert)
            gains.setdefault((count, f"{method} beside self-training"), []).append(
                ours - self_trained
            )
        print(f"| {name} | {count} | {' | '.join(shown)} |")
    for (count, method), each in gains.items():
        print(f"{method}, {count} labels: mean gain {np.mean(each):+.2f}, least {min(each):+.2f}")
    for method in methods:
        fits = [x[method] for draws in cells.values() for x in draws]
        excess = np.mean([x["score"] - x["test"] for x in fits])
        held = sum(x["interval"][0] <= x["test"] <= x["interval"][1] for x in fits)
        print(
            f"{method}: claimed less tested {excess:+.3g}; {held} of {len(fits)} intervals hold it"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="holds the sets' repositories")
    parser.add_argument(
        "--sets",
        nargs="+",
        default=list(DESIGN_SETS[:5]),
        help=f"of {', '.join(SETS)}; or your own folders of class folders",
    )
    parser.add_argument("--labels", type=int, nargs="+", default=[40, 100, 200])
    parser.add_argument("--draws", type=int, nargs="+", default=list(range(5)))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--uneven", action="store_true", help="even labels, and a pool of 10 to 1")
    parser.add_argument("--unasked", action="store_true", help="leave --best_metric out")
    parser.add_argument("--tuning", action="store_true", help="score on held-out training images")
    parser.add_argument("--heads_only", action="store_true", help="let fit train no network")
    parser.add_argument("--no_oddest", action="store_true", help="hide that view from the heads")
    parser.add_argument("--output", default="runs/few_labels")
    args = parser.parse_args()
    if args.heads_only:
        mock.patch.object(policy, "train", lambda *_: None).start()
    if args.no_oddest:
        mock.patch.object(probing, "part_weights", lambda spec: part_weights(spec)[:2]).start()
    cells = {
        (name, count): [cell(args, name, count, seed) for seed in args.draws]
        for name, count in itertools.product(args.sets, args.labels)
    }
    report(cells, args.methods)


if __name__ == "__main__":
    main()
