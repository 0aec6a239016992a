"""`ipumae compare`."""

from __future__ import annotations

import itertools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional, Tuple

from ...util.config import rules
from ...util.config.fields import fields_of, setting
from ...util.config.flags import parse
from ...util.config.request import read_request
from ...util.config.settings import NOT_NEGATIVE, POSITIVE, Settings
from ...util.errors import UserError
from ...util.io.files import write_json
from ...util.process.launch import Launch
from ...util.tracking.log import quietly

_DESCRIPTION = (
    "Fine-tune from a random start and from each of the weights, and compare. Flags of `ipumae "
    "finetune`, such as --config or --epochs, go to every run. The same command resumes."
)
_OURS_TO_SET = {
    "finetune": "--weights",
    "lr": "--rates",
    "blr": "--rates",
    "seed": "--seeds",
    "max_labels": "--labels",
}
_NO_RESULT = ("eval", "resume", "max_steps", "dry_run", "compile_only", "generated_data")
# A recipe may be the config.yml of a run that was cut short.
_WHOLE_RUNS = (
    *("--max_steps=none", "--resume=false", "--max_labels=none"),
    *("--no_eval", "--no_dry_run", "--no_compile_only", "--no_generated_data"),
)
log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class CompareSettings:
    """Comparison."""

    weights: Tuple[str, ...] = setting(None, "the pre-trained weights to try", required=True)
    data_path: str = setting(None, "the labelled images", required=True)
    output: str = setting(
        "runs/compare", "the folder for all runs and the results", aliases=("output_dir",)
    )
    labels: Optional[Tuple[int, ...]] = setting(
        None, "numbers of labels to train with; else all", within=POSITIVE
    )
    seeds: Tuple[int, ...] = setting(
        (0, 1, 2), "random seeds; one run for each", within=NOT_NEGATIVE
    )
    rates: Tuple[float, ...] = setting(
        (3e-4, 1e-3, 3e-3), "peak learning rates to try with the first seed", within=POSITIVE
    )
    scratch_rates: Optional[Tuple[float, ...]] = setting(
        None, "other learning rates for the random start", within=POSITIVE
    )
    views: Optional[Tuple[int, ...]] = setting(
        None,
        "training images that a run sees, in place of --epochs: one value, or one for each budget",
        within=POSITIVE,
    )


def main(argv: list[str]) -> int:
    own, shared = _split(argv)
    s = parse(CompareSettings, own, "compare", _DESCRIPTION)
    shared.append(f"--data_path={s.data_path}")
    typed = read_request("finetune", shared).typed
    if name := min(typed & {*_OURS_TO_SET, *_NO_RESULT}, default=None):
        remedy = f"use {_OURS_TO_SET[name]}" if name in _OURS_TO_SET else "it would leave no result"
        raise UserError(f"compare does not take --{name}: {remedy}.")
    shared += _WHOLE_RUNS
    request = rules.consistent(read_request("finetune", shared))
    if s.views and (not s.labels or "epochs" in typed):
        raise UserError("--views sets the epochs of each of --labels: give that, and no --epochs.")
    if s.views and len(s.views) not in (1, len(s.labels or ())):
        raise UserError("--views takes one value, or one for each of --labels.")
    if Launch.detect().size > 1:
        raise UserError("compare is many small runs in one process: start it with no launcher.")

    from ...util.report.comparison import draw_comparison
    from ..training.compare import COMPARISON_VERSION, Comparison, add_gains, starts_for, table
    from ..training.splits import open_splits

    output = Path(s.output).expanduser()
    views = dict(zip(s.labels or (), itertools.cycle(s.views or ())))
    comparison = Comparison(output, tuple(shared), tuple(dict.fromkeys(s.seeds)), views)
    starts = starts_for(
        s.weights, request, s.rates, s.scratch_rates or s.rates, Path(s.output).expanduser()
    )
    with quietly():
        images = len(open_splits(request).data.train)
    if s.labels and max(s.labels) > images:
        raise UserError(f"--labels {max(s.labels)} exceeds the {images} training images.")
    for start in starts:
        comparison.check_unchanged(start)
    budgets: list[Any] = sorted(set(s.labels or ())) or [None]
    rows = [comparison.row(start, labels) for labels in budgets for start in starts]
    add_gains(rows)
    firsts = zip(rows[:: len(starts)], budgets)
    baselines = [x for row, labels in firsts for x in comparison.baselines(starts[0], row, labels)]
    document = {"format_version": COMPARISON_VERSION, "rows": rows, "baselines": baselines}
    write_json(output / "compare.json", document)
    rows = sorted([*baselines, *rows], key=lambda row: row["labels"])
    draw_comparison(rows, rows[0]["metric"], output / "compare.png")
    log.info(f"\n{table(rows)}\nThe figures and the plot are in {output}.")
    return 0


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our flags, and those that only `finetune` knows, each with its values."""
    theirs = {n for f in fields_of(Settings).values() for n in (f.name, *f.rule.aliases)}
    theirs = (theirs | {f"no_{name}" for name in theirs}) - {
        *fields_of(CompareSettings),
        "output_dir",
    }
    own: list[str] = []
    shared: list[str] = []
    target = own
    for word in argv:
        if word.startswith("--") or word == "-h":
            target = shared if word[2:].partition("=")[0].replace("-", "_") in theirs else own
        target.append(word)
    return own, shared
