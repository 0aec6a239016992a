"""Images a second from files to an output file: `predict` and `embed` beside plain loops.

A turn is the whole job on both sides: loading the weights, decoding, the network and writing.
What a process does once is off the clock: imports, and building the Zen kernels. Both sides work in
float32 on the CPU, with the same weights and input size. The outputs are compared at the end, so
that neither side can win by doing something else.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import io
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.contest import compete, machine, peak_memory_mb
from ipumae.__main__ import main as ipumae
from ipumae.core.backends.native import zen

#: For each case: the command, the weights, the peer's library, and the images in a turn.
CASES = {
    "predict-vit": ("predict", "google/vit-base-patch16-224", "transformers", 64),
    "embed-dinov2": ("embed", "facebook/dinov2-small", "transformers", 128),
    "predict-resnet": ("predict", "timm/resnet18.a1_in1k", "timm", 192),
}
Forward = Callable[[list], torch.Tensor]


@contextlib.contextmanager
def warmed_up(job: Callable[[list], None], folder: Path) -> Iterator[Any]:
    files = sorted(map(str, folder.iterdir()))
    job(files[:1])
    yield partial(job, files), peak_memory_mb


def ours(case: str, output: Path, kernels: str, files: list) -> None:
    command, weights, _, _ = CASES[case]
    data = files[0] if len(files) == 1 else str(Path(files[0]).parent)
    flags = ["--weights", weights, "--data_path", data, "--output", str(output)]
    flags += ["--device", "cpu", "--input_size", "224", "--kernels", kernels]
    if kernels == "auto" and zen.suits_processor():
        zen.obstacle()
    with contextlib.redirect_stdout(io.StringIO()):
        assert ipumae([command, *flags]) == 0


def by_timm(command: str, weights: str) -> Forward:
    import timm

    model = timm.create_model(f"hf_hub:{weights}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda images: model(torch.stack([transform(image) for image in images]))


def by_transformers(command: str, weights: str) -> Forward:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    processor = transformers.AutoImageProcessor.from_pretrained(weights)
    kind = "AutoModelForImageClassification" if command == "predict" else "AutoModel"
    model = getattr(transformers, kind).from_pretrained(weights).eval()

    def forward(images: list) -> torch.Tensor:
        result = model(**processor(images, return_tensors="pt"))
        return result.logits if command == "predict" else result.last_hidden_state[:, 1:].mean(1)

    return forward


def peer(case: str, output: Path, batch: int, files: list) -> None:
    command, weights, library, _ = CASES[case]
    forward = (by_timm if library == "timm" else by_transformers)(command, weights)
    parts = (files[start : start + batch] for start in range(0, len(files), batch))
    with torch.inference_mode():
        results = torch.cat([forward([Image.open(x).convert("RGB") for x in p]) for p in parts])
    if command == "embed":
        np.savez(output, paths=files, features=results.numpy())
        return
    shares, labels = results.softmax(1).max(1)
    with open(output, "w", newline="") as file:
        rows = zip(files, labels.tolist(), shares.tolist())
        csv.writer(file).writerows([("path", "label", "probability"), *rows])


def difference(mine: Path, theirs: Path) -> float:
    """The median over the images: of the features, relatively, or of the top probability."""
    if mine.suffix == ".npz":
        a, b = (np.load(path)["features"] for path in (mine, theirs))
        return float(np.median(np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1)))
    tables = (csv.DictReader(path.read_text("utf-8").splitlines()) for path in (mine, theirs))
    a, b = (np.array([float(row["probability"]) for row in table]) for table in tables)
    return float(np.median(abs(a - b)))


def measure(case: str, files: list[Path], scratch: Path, args: argparse.Namespace) -> float:
    command, _, library, count = CASES[case]
    count, folder = args.images or count, scratch / case
    folder.mkdir()
    for number in range(count):
        file = files[number % len(files)]
        (folder / f"{number:05d}{file.suffix}").symlink_to(file.resolve())
    suffix = ".csv" if command == "predict" else ".npz"
    mine, theirs = scratch / f"ours{suffix}", scratch / f"theirs{suffix}"
    jobs = {"ours": partial(ours, case, mine, args.kernels)}
    for batch in args.peer_batch_size:
        jobs[f"{library}, batch {batch}"] = partial(peer, case, theirs, batch)
    contenders = {name: partial(warmed_up, job, folder) for name, job in jobs.items()}
    results = compete(contenders, args.rounds, warm_up=0)
    own = results.pop("ours")
    best = max(results, key=lambda name: results[name].rate(count))
    ratio, apart = own.rate(count) / results[best].rate(count), difference(mine, theirs)
    rival = f"{best}: {results[best].describe(count)}"
    print(f"{case:16}{own.describe(count):26}{rival:48}{ratio:<7.2f}{apart:.4f}", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path", type=Path, help="a folder with JPEG photos")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--images", type=int, help="images in a turn; else by the case")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each contender takes")
    parser.add_argument(
        "--peer_batch_size", type=int, nargs="+", default=[8], help="the fastest of them counts"
    )
    parser.add_argument("--kernels", choices=("auto", "torch"), default="auto")
    parser.add_argument("--json", action="store_true", help="end with the ratios as JSON")
    args = parser.parse_args()
    files = sorted(x for x in args.data_path.rglob("*") if x.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        parser.error(f"{args.data_path} holds no JPEG file")

    print(machine())
    print(f"{'':16}{'ours, images/s':26}{'peer':48}ratio  difference")
    with tempfile.TemporaryDirectory() as scratch:
        ratios = {case: measure(case, files, Path(scratch), args) for case in args.cases}
    if args.json:
        print(json.dumps(ratios))


if __name__ == "__main__":
    main()
