"""What a fit ships, on the sets of `few_labels.py` at 100 labels: status, student, ONNX and int8.

One `fit --student small` for each set gives both models. Finished cells are kept in --output.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
from sklearn.metrics import balanced_accuracy_score

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import few_labels, few_labels_expert
from benchmarks.few_labels_data import DESIGN_SETS, Split, draw, load
from ipumae import api
from ipumae.__main__ import main as ipumae
from ipumae.core.fit import policy
from ipumae.util.io.files import write_json
from ipumae.util.io.run_folder import read_document

_LABELS, _OF_EACH_OTHER_SET, _TO_CHECK_INT8 = 100, 25, 100


def predicted(weights: Path, test: Split, others: list[Path]) -> tuple[dict[str, Any], np.ndarray]:
    found: Any = api.load(weights).predict([*test.files, *others])
    labels = np.array(found.labels)
    own, foreign = np.split(np.array(found.status), [len(test.files)])
    is_right = (labels := labels[: len(own)]) == test.labels
    return {
        "score": 100 * balanced_accuracy_score(test.labels, labels),
        "own unfamiliar": 100 * np.mean(own == "unfamiliar"),
        "others unfamiliar": 100 * np.mean(foreign == "unfamiliar"),
        "ok": 100 * np.mean(own == "ok"),
        "ok and right": 100 * is_right[own == "ok"].mean() if "ok" in own else None,
    }, labels


def exported(weights: Path, test: Split, labels: np.ndarray, *flags: object) -> dict[str, Any]:
    folder = weights.with_name("onnx")
    command = ["export", "--weights", weights, "--format", "onnx", "--output", folder, *flags]
    if ipumae(list(map(str, command))):
        return {}
    example = [sys.executable, str(folder / "example.py"), *map(str, test.files)]
    lines = subprocess.run(
        example, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()
    said = np.array([line.split("\t")[1] for line in lines])
    session, seconds = onnxruntime.InferenceSession(str(folder / "model.onnx")), []
    image = {"pixel_values": np.zeros((1, *session.get_inputs()[0].shape[1:]), np.float32)}
    for _ in range(15):
        began = time.perf_counter()
        session.run(None, image)
        seconds.append(time.perf_counter() - began)
    megabytes = (folder / "model.onnx").stat().st_size / 1e6
    shutil.rmtree(folder)
    return {
        "score": 100 * balanced_accuracy_score(test.labels, said),
        "same label": 100 * np.mean(said == labels),
        "MB": megabytes,
        "ms": 1000 * np.median(seconds),
    }


def cell(args: argparse.Namespace, name: str) -> dict[str, Any]:
    folder = Path(args.output, Path(name).name, f"draw-{args.draw}")
    if found := read_document(folder / "cell.json"):
        return found
    train, test = load(name, args.root)
    labelled, pool = (train[rows] for rows in draw(train.labels, _LABELS, args.draw, False))
    tables = few_labels.write_tables(folder, labelled, pool, test[np.arange(0)])
    keywords = {"best_metric": "balanced_acc", "student": "small"}
    summary = few_labels.fitted(folder / "fit", **tables, **keywords)
    others = [
        x for n in args.sets if n != name for x in load(n, args.root)[1].files[:_OF_EACH_OTHER_SET]
    ]
    found = {"expert": {"score": few_labels_expert.score(labelled, test, Path(args.output))}}
    some = few_labels.write_tables(
        folder / "some", labelled, pool[np.arange(_TO_CHECK_INT8)], labelled
    )
    for model, file in (("teacher", "teacher"), ("student", "model")):
        weights = folder / "fit" / f"{file}.safetensors"
        found[model], labels = predicted(weights, test, others)
        if model in args.export:
            found[f"{model}, ONNX"] = exported(weights, test, labels)
            int8 = ("--int8", "--data_path", some["unlabelled"])
            found[f"{model}, int8"] = exported(weights, test, labels, *int8)
    found["student"].update(claimed=summary["leaderboard"][0]["score"], seconds=summary["seconds"])
    write_json(folder / "cell.json", found)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="holds the sets' repositories")
    parser.add_argument("--sets", nargs="+", default=list(DESIGN_SETS[:5]))
    parser.add_argument("--draw", type=int, default=0)
    parser.add_argument("--export", nargs="+", choices=("student", "teacher"), default=["student"])
    parser.add_argument("--heads_only", action="store_true", help="let the teacher be only a head")
    parser.add_argument("--output", default="runs/deployment")
    args = parser.parse_args()
    if args.heads_only:
        mock.patch.object(policy, "train", lambda *_: None).start()
    cells = [cell(args, name) for name in args.sets]
    print(f"| | {' | '.join(args.sets)} | Mean |\n|---|---|" + "---|" * len(cells))
    for model, key in dict.fromkeys((m, k) for x in cells for m in x for k in x[m]):
        values = np.array([x[model].get(key) for x in cells], float)
        shown = " | ".join(f"{x:.1f}" for x in (*values, np.nanmean(values)))
        print(f"| {model}: {key} | {shown} |")


if __name__ == "__main__":
    main()
