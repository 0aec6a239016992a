"""`ipumae demo`: the whole job on a bundled sample of Fashion-MNIST."""

from __future__ import annotations

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from ...util.config.fields import setting
from ...util.config.flags import parse
from ...util.config.keywords import command_line
from ...util.config.request import read_request
from ...util.config.settings import DEVICES, NOT_NEGATIVE, POSITIVE
from ...util.io.files import atomic, write_json, writing
from ...util.io.run_folder import read_document
from . import compare, finetune, fit, pretrain

SAMPLE = Path(__file__).resolve().parents[2] / "assets" / "fashion-mnist.npz"
DEMO_VERSION = 1
LABELS, PHOTOS = 500, 600
# Each start's best rate in the same sweep, on held-out training images: see docs/benchmarks.md.
PRETRAINED_RATE, SCRATCH_RATE = 4e-3, 3e-3
MAE_EPOCHS = 18
FIT_TIME, QUICK_FIT_TIME = "2m", "15s"
_DESCRIPTION = (
    f"Pre-train a small MAE, fine-tune it on {LABELS} labels, and compare it with a random start, "
    "with the pixel baseline and with the best model that fit finds. The same command resumes."
)
log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class DemoSettings:
    """Demo."""

    output: str = setting("runs/demo", "the folder for the runs and the results")
    device: str = setting("auto", "auto is the IPU, else CUDA, else the CPU", choices=DEVICES)
    seed: int = setting(0, "seed of every random choice", within=NOT_NEGATIVE)
    epochs: Optional[int] = setting(
        None, "epochs of every run, for a quick check; else the demo's own", within=POSITIVE
    )


def main(argv: list[str]) -> int:
    s = parse(DemoSettings, argv, "demo", _DESCRIPTION)
    folder = Path(s.output).expanduser()
    data, pretrained, compared = folder / "data", folder / "pretrain", folder / "compare"
    fitted = folder / "fit"
    _unpack_sample(data)
    shared = [f"--data_path={data}", f"--device={s.device}"]
    if s.epochs:
        shared.append(f"--epochs={s.epochs}")

    log.info(f"1. The best model for {LABELS} labels of Zalando's Fashion-MNIST images.")
    limit = QUICK_FIT_TIME if s.epochs else FIT_TIME
    flags = f"--weights=none --time_limit={limit} --max_labels={LABELS} --seed={s.seed}".split()
    fit.main([*shared, *flags, f"--unlabelled={data}", f"--output={fitted}"])

    shared.append("--eval_freq=1000")
    log.info("\n2. Pre-training an MAE on the images, without their labels.")
    flags = f"--config=fashion_pretrain --seed={s.seed} --print_freq=100 --saveckp_freq=5".split()
    flags.append(f"--epochs={s.epochs or _mae_epochs(pretrained)}")
    if code := pretrain.main([*shared, *flags, f"--output={pretrained}", "--eval_freq=5"]):
        return code
    picture = folder / "reconstructions.png"
    with atomic(picture) as scratch:
        shutil.copyfile(max(pretrained.glob("pictures/step-*.png")), scratch)

    log.info(f"\n3. Training on {LABELS} labels, from a random start and from those weights.")
    flags = f"--config=fashion_finetune --seeds={s.seed} --labels={LABELS} --val_split=0".split()
    flags += [f"--rates={PRETRAINED_RATE}", f"--scratch_rates={SCRATCH_RATE}"]
    compare.main([*shared, *flags, f"--weights={pretrained}", f"--output={compared}"])

    comparison = read_document(compared / "compare.json")
    (scratch_row, pretrained_row), baselines = comparison["rows"], comparison["baselines"]
    best = read_document(fitted / "summary.json")
    scores = {
        "pixels_acc1": next(row["mean"] for row in baselines if row["name"] == "pixels"),
        "scratch_acc1": scratch_row["mean"],
        "pretrained_acc1": pretrained_row["mean"],
        "best_acc1": _test_accuracy(best, fitted, shared),
    }
    write_json(folder / "summary.json", {"format_version": DEMO_VERSION, **scores})
    titles = (
        "Ridge regression on the pixels",
        "A ViT from a random start",
        "The same ViT, pre-trained as an MAE",
        f"What fit chose: {best['leaderboard'][0]['title']}",
    )
    log.info(f"\nTest accuracy from {LABELS} labels:")
    for title, value in zip(titles, scores.values()):
        log.info(f"  {value:.1f}%  {title}")
    log.info(f"See {fitted / 'report.html'}, {picture} and {pretrained / 'report.html'}.")
    photos = _write_photos(folder / "photos")
    label = command_line("label", {"data_path": str(photos), "output": str(folder / "labels.csv")})
    log.info(f"To try labelling some of these images yourself, run:\n{label}")
    return 0


def _write_photos(folder: Path) -> Path:
    import numpy as np
    from PIL import Image

    with np.load(SAMPLE) as sample, writing(folder):
        folder.mkdir(exist_ok=True)
        for number, pixels in enumerate(sample["train_images"][:PHOTOS]):
            if not (path := folder / f"{number:03d}.png").exists():
                Image.fromarray(pixels).save(path)
    return folder


def _mae_epochs(folder: Path) -> int:
    """A run that has begun keeps its length, whichever release began it."""
    if not (folder / "config.yml").exists():
        return MAE_EPOCHS
    return read_request("pretrain", [f"--config={folder}"]).settings.epochs or MAE_EPOCHS


def _test_accuracy(summary: dict, fitted: Path, shared: list[str]) -> float:
    """On a slow machine the fit may have had no time to score the test split."""
    if "test" in summary:
        return summary["test"]["acc1"]
    finetune.main([*shared[:2], "--eval", f"--resume={fitted}"])
    return read_document(fitted / "eval" / "summary.json")["eval"]["acc1"]


def _unpack_sample(folder: Path) -> None:
    import numpy as np

    from ...util.data.dataset import dataset_from_arrays
    from ...util.data.pack.writer import write_pack

    if not folder.exists():
        with np.load(SAMPLE) as sample:
            splits = {n: (sample[f"{n}_images"], sample[f"{n}_labels"]) for n in ("train", "test")}
            data = dataset_from_arrays(splits, sample["classes"].tolist())
        write_pack(folder, data, decoded=True)
