"""`ipumae demo`: the whole job on a bundled sample of Fashion-MNIST."""

from __future__ import annotations

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from ...util.config.fields import setting
from ...util.config.flags import parse
from ...util.config.settings import DEVICES, NOT_NEGATIVE, POSITIVE
from ...util.io.files import atomic, write_json
from ...util.io.run_folder import read_document
from . import compare, pretrain

SAMPLE = Path(__file__).resolve().parents[2] / "assets" / "fashion-mnist.npz"
DEMO_VERSION = 1
LABELS = 500
# Each start's best rate in the same sweep, on held-out training images: see docs/compare.md.
PRETRAINED_RATE, SCRATCH_RATE = 4e-3, 3e-3
_DESCRIPTION = (
    f"Pre-train a small MAE, fine-tune it on {LABELS} labels, and compare it with a random start. "
    "The same command resumes."
)
log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class DemoSettings:
    """Demo."""

    output: str = setting("runs/demo", "the folder for the runs and the results")
    device: str = setting("auto", "auto is the IPU, else CUDA, else the CPU", choices=DEVICES)
    seed: int = setting(0, "seed of every random choice", within=NOT_NEGATIVE)
    epochs: Optional[int] = setting(
        None, "epochs of every run, for a quick check; else the recipes'", within=POSITIVE
    )


def main(argv: list[str]) -> int:
    s = parse(DemoSettings, argv, "demo", _DESCRIPTION)
    folder = Path(s.output).expanduser()
    data, pretrained, compared = folder / "data", folder / "pretrain", folder / "compare"
    _unpack_sample(data)
    shared = [f"--data_path={data}", f"--device={s.device}", "--eval_freq=1000"]
    if s.epochs:
        shared.append(f"--epochs={s.epochs}")

    log.info("1. Pre-training on Zalando's Fashion-MNIST images, without their labels.")
    flags = f"--config=fashion_pretrain --seed={s.seed} --print_freq=100 --saveckp_freq=5".split()
    if code := pretrain.main([*shared, *flags, f"--output={pretrained}", "--eval_freq=5"]):
        return code
    picture = folder / "reconstructions.png"
    with atomic(picture) as scratch:
        shutil.copyfile(max(pretrained.glob("pictures/step-*.png")), scratch)

    log.info(f"\n2. Training on {LABELS} labels, from a random start and from those weights.")
    flags = f"--config=fashion_finetune --seeds={s.seed} --labels={LABELS} --val_split=0".split()
    flags += [f"--rates={PRETRAINED_RATE}", f"--scratch_rates={SCRATCH_RATE}"]
    compare.main([*shared, *flags, f"--weights={pretrained}", f"--output={compared}"])

    scratch_row, pretrained_row = read_document(compared / "compare.json")["rows"]
    scores = {"pretrained_acc1": pretrained_row["mean"], "scratch_acc1": scratch_row["mean"]}
    write_json(folder / "summary.json", {"format_version": DEMO_VERSION, **scores})
    log.info(
        f"\nTest accuracy: {scores['pretrained_acc1']:.1f}% pre-trained, "
        f"{scores['scratch_acc1']:.1f}% from a random start.\n"
        f"See {picture} and {pretrained / 'report.html'}."
    )
    return 0


def _unpack_sample(folder: Path) -> None:
    import numpy as np

    from ...util.data.sources import dataset_from_arrays, write_pack

    if not folder.exists():
        with np.load(SAMPLE) as sample:
            splits = {n: (sample[f"{n}_images"], sample[f"{n}_labels"]) for n in ("train", "test")}
            data = dataset_from_arrays(splits, sample["classes"].tolist())
        write_pack(folder, data, decoded=True)
