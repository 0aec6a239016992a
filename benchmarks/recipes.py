"""Time to equal fine-tuned accuracy: a cheap pre-training recipe beside the standard one.

This is not like for like: the cheap recipe changes the maths. Both pre-train the same small
encoder on Fashion-MNIST. The standard one keeps the paper's proportions (a decoder about two
thirds as wide and as deep as the encoder, 75% masked, one crop) and sets the accuracy to reach.
The cheap one is run whole, with its own schedule, at each of the given lengths. Time is the
processor time of one thread, so runs can share a machine. The same command resumes.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.contest import machine
from ipumae.core.evaluation.scores import mean_interval
from ipumae.core.training import preflight
from ipumae.util.io.files import write_json
from ipumae.util.io.run_folder import read_document

RECIPES = {
    "standard": "--decoder_embed_dim 40 --decoder_depth 3 --decoder_num_heads 5",
    "cheap": "--decoder_embed_dim 32 --decoder_depth 1 --decoder_num_heads 2 --mask_ratio 0.8"
    " --crops_per_image 2",
}
CROPS = {"standard": 1, "cheap": 2}


def trial(args: argparse.Namespace, recipe: str, views: float, seed: int) -> dict[str, float]:
    """Pre-train for `views` times the data set's size, then fine-tune."""
    torch.set_num_threads(1)
    folder = args.output / f"{recipe}-{views:g}-seed-{seed}"
    if result := read_document(folder / "result.json"):
        return result
    epochs = -int(-views // CROPS[recipe])
    shared = f"--seed {seed} --device cpu --saveckp_freq 0 --eval_freq 1000 --val_split 0".split()
    shared += ["--data_path", args.data_path]
    flags = f"--config fashion_pretrain {RECIPES[recipe]} --epochs {epochs}"
    flags += f" --epoch_fraction {views / CROPS[recipe] / epochs}"
    # A stopped pre-training starts again, so that all of its time is counted.
    pretrained = folder / f"pretrain-{time.time_ns()}"
    start = time.process_time()
    code = preflight.main("pretrain", [*shared, *flags.split(), "--output", str(pretrained)])
    seconds = time.process_time() - start

    tuned = pretrained.with_name(f"{pretrained.name}-finetune")
    flags = f"--config fashion_finetune --max_labels {args.labels}"
    paths = ["--finetune", str(pretrained), "--output", str(tuned)]
    if code or preflight.main("finetune", [*shared, *flags.split(), *paths]):
        raise RuntimeError("stopped by a signal")
    result = {"seconds": seconds, "acc1": read_document(tuned / "summary.json")["test"]["acc1"]}
    write_json(folder / "result.json", result)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data_path", required=True, help="see scripts/cut_fashion_mnist.py --full"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/recipes"))
    parser.add_argument("--standard", type=float, default=3, help="views of each image")
    parser.add_argument(
        "--cheap", type=float, nargs="+", default=[2, 3, 3.6], help="views of each image"
    )
    parser.add_argument("--labels", type=int, default=500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()

    arms = [("standard", args.standard), *(("cheap", views) for views in sorted(args.cheap))]
    with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
        jobs = [(args, *arm, seed) for seed in args.seeds for arm in arms]
        trials = pool.starmap(trial, jobs, chunksize=1)

    torch.set_num_threads(1)
    print(f"{machine()}; test accuracy after {args.labels} labels, {len(args.seeds)} seeds")
    rows = []
    for index, (recipe, views) in enumerate(arms):
        runs = trials[index :: len(arms)]
        seconds = statistics.mean(run["seconds"] for run in runs)
        accuracy, interval = mean_interval(run["acc1"] for run in runs)
        rows.append((seconds, accuracy))
        spread = "" if interval is None else f" ± {interval:.2f}"
        print(f"{recipe:10}{views:4g} views {seconds:7.0f} s   {accuracy:.2f}{spread}")
    reached = [seconds for seconds, accuracy in rows[1:] if accuracy >= rows[0][1]]
    if reached:
        print(
            f"The cheap recipe reaches the standard's mean {rows[0][0] / reached[0]:.2f}x sooner."
        )
    else:
        print("The cheap recipe did not reach the standard's mean: give it longer --cheap runs.")


if __name__ == "__main__":
    main()
