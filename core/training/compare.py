"""Did pre-training help? The same fine-tuning from each start, as ordinary resumable runs."""

from __future__ import annotations

import hashlib
import logging
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from ...util.config.architecture import choose_spec
from ...util.config.request import Request, read_request
from ...util.data.tables.class_parents import read_parents
from ...util.errors import Diverged, UserError
from ...util.io.files import write_json
from ...util.io.run_folder import read_document
from ...util.report.formats import PLAIN_SCORES
from ...util.tracking.log import quietly
from ..evaluation.scores import LOWER_IS_BETTER, mean_interval
from ..features.baselines import baseline_scores
from ..label_kinds import kind_of
from ..weights import Weights, load_weights
from . import preflight
from .splits import open_splits

COMPARISON_VERSION = 1
RANDOM = "random start"
_EVALUATIONS_IN_A_RUN = 5
log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class Start:
    name: str
    folder: str
    flags: tuple[str, ...]
    rates: tuple[float, ...]
    #: The random start that it is measured against, if it is not one itself.
    baseline: str | None = None
    digest: str | None = None


def starts_for(
    references: Sequence[str],
    request: Request,
    rates: tuple[float, ...],
    scratch_rates: tuple[float, ...],
    output: Path,
) -> list[Start]:
    """Each of the weights, and a random start for each model that they and `request` give."""
    random: dict[str, Start] = {}
    trained = []
    for reference in dict.fromkeys(references):
        with quietly():
            source = load_weights(reference)
        model = choose_spec(request, source.spec, None)
        spec = model.flat
        shape = repr((model.backbone, model.preprocessing, spec.global_pool, spec.pool))
        if shape not in random:
            name, folder = RANDOM, "random"
            if random:
                name, folder = f"{RANDOM} like {reference}", f"random-{_slug(reference)}"
            if (output / (earlier := f"random-like-{_slug(reference)}")).is_dir():
                folder = earlier  # As a comparison of an earlier release names it.
            flags: tuple[str, ...] = (f"--finetune={reference}", "--reinitialise")
            random[shape] = Start(name, folder, flags, scratch_rates)
        flags, baseline = (f"--finetune={reference}",), random[shape].name
        trained.append(Start(reference, _slug(reference), flags, rates, baseline, _digest(source)))
    folders = [start.folder for start in (*random.values(), *trained)]
    if len(set(folders)) < len(folders):
        raise UserError("two of the --weights have almost the same name. Rename one.")
    return [*random.values(), *trained]


def _start_flags(start: Start, folder: Path) -> tuple[str, ...]:
    """Earlier releases spelt out a random start's sizes. Such a run goes on as it is stored."""
    stored = ["--config", str(folder)]
    is_stored = (folder / "config.yml").is_file()
    if is_stored and not read_request("finetune", stored).settings.finetune:
        return (*stored, "--finetune=none")
    return start.flags


def _digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights.tensors):
        digest.update(weights.tensors[name].contiguous().numpy().tobytes())
    return digest.hexdigest()


def _slug(reference: str) -> str:
    return "from-" + re.sub(r"[^\w.]+", "-", reference).strip("-.")[-80:]


@dataclass(frozen=True)
class Comparison:
    output: Path
    #: The fine-tuning flags that every run shares.
    flags: tuple[str, ...]
    seeds: tuple[int, ...]
    #: Training images that a run sees, by label budget; where absent, the flags set the epochs.
    views: dict[int, int]

    def check_unchanged(self, start: Start) -> None:
        """A finished run never reads its starting weights again, so it would not notice."""
        path = self.output / start.folder / "start.json"
        if read_document(path).get("sha256", start.digest) != start.digest:
            raise UserError(
                f"{start.name} has changed since the runs in {path.parent} began. Remove that "
                "folder, or choose another --output."
            )
        write_json(path, {"format_version": COMPARISON_VERSION, "sha256": start.digest})

    def row(self, start: Start, labels: int | None) -> dict[str, Any]:
        """Sweep the learning rates with the first seed, and run the other seeds at the best."""
        first = {rate: self._run(start, labels, rate, self.seeds[0]) for rate in start.rates}
        finished = {rate: run for rate, run in first.items() if run}
        if not finished:
            raise Diverged(f"{start.name} diverged at every learning rate. Try lower --rates.")
        rate = max(finished, key=lambda rate: _merit(finished[rate]))
        runs = [finished[rate], *(self._run(start, labels, rate, seed) for seed in self.seeds[1:])]
        if not all(runs):
            raise Diverged(f"{start.name} diverged at learning rate {rate:g}. Try lower --rates.")
        split = "test" if "test" in runs[0] else "best"
        metric = runs[0]["metric"]
        values = [run[split][metric] for run in runs]
        if None in values:
            raise UserError(f"{metric} is undefined on this data. Choose another --best_metric.")
        mean, interval = mean_interval(values)
        scored = runs[0][split]
        if interval is None and metric == "acc1" and "acc1_low" in scored:
            interval = (scored["acc1_high"] - scored["acc1_low"]) / 2
        return {
            "start": start.name,
            "baseline": start.baseline,
            "labels": runs[0]["labels"],
            "metric": metric,
            "split": "test" if split == "test" else "validation",
            "lr": rate,
            "lr_at_edge": len(start.rates) > 1 and rate in (min(start.rates), max(start.rates)),
            "sweep": {f"{r:g}": run.get("best", {}).get(metric) for r, run in finished.items()},
            "values": values,
            "mean": mean,
            "interval": interval,
        }

    def baselines(
        self, start: Start, row: dict[str, Any], labels: int | None
    ) -> list[dict[str, Any]]:
        """Scores the baselines on the labels and the images of a start's finished row."""
        found = []
        for seed in self.seeds:
            folder = self._folder(start, labels, row["lr"], seed)
            request = read_request("finetune", ["--config", str(folder)])
            s = request.settings
            with quietly():
                data = open_splits(request).data
                fed = load_weights(str(folder)).spec.preprocessing
            scored = data.test or data.val
            assert scored is not None
            titles = kind_of(np.asarray(scored.labels)).baselines
            parents = read_parents(s.class_parents) if s.class_parents else None
            found.append(
                baseline_scores(data.train, scored, data.classes, fed, seed, parents=parents)
            )
        rows = []
        for name, title in zip(found[0], titles):
            values = [scores[name][row["metric"]] for scores in found]
            mean, interval = mean_interval(values)
            shared = {key: row[key] for key in ("labels", "metric", "split")}
            rows.append(
                {
                    "name": name,
                    "start": title,
                    **shared,
                    "values": values,
                    "mean": mean,
                    "interval": interval,
                }
            )
        return rows

    def _folder(self, start: Start, labels: int | None, rate: float, seed: int) -> Path:
        return self.output / start.folder / f"labels-{labels or 'all'}-lr-{rate:g}-seed-{seed}"

    def _run(self, start: Start, labels: int | None, rate: float, seed: int) -> dict[str, Any]:
        """The finished run's summary; empty if it diverged."""
        folder = self._folder(start, labels, rate, seed)
        argv = ["--saveckp_freq=0", "--keep_checkpoints=1", f"--split_seed={self.seeds[0]}"]
        argv += [
            *self.flags,
            *_start_flags(start, folder),
            f"--lr={rate}",
            f"--seed={seed}",
            f"--output={folder}",
        ]
        if labels:
            argv.append(f"--max_labels={labels}")
        if labels and labels in self.views:
            argv.append(f"--epochs={math.ceil(self.views[labels] / labels)}")
        request = read_request("finetune", argv)
        if request.settings.epochs and "eval_freq" not in request.typed:
            argv.append(f"--eval_freq={math.ceil(request.settings.epochs / _EVALUATIONS_IN_A_RUN)}")

        title = f"{start.name}, {labels or 'all'} labels, learning rate {rate:g}, seed {seed}"
        try:
            if read_document(folder / "summary.json").get("status") != "diverged":
                with quietly():
                    code = preflight.main("finetune", argv)
                if code:
                    log.info("Stopped. The same command continues from here.")
                    raise SystemExit(code)
        except Diverged:
            pass  # Its summary says so.
        summary = read_document(folder / "summary.json")
        if summary["status"] == "diverged":
            log.info(f"{title}: diverged")
            return {}
        if "best" not in summary and ("test" not in summary or len(start.rates) > 1):
            raise UserError("there are no validation images to choose by. Raise --val_split.")
        config = read_request("finetune", ["--config", str(folder)]).settings
        metric = str(config.best_metric)
        parts = (("validation", summary.get("best")), ("test", summary.get("test")))
        shown = [
            f"{name} {_figure(metric, x[metric])}"
            for name, x in parts
            if x and x[metric] is not None
        ]
        log.info(f"{title}: {metric} on {', '.join(shown)}")
        return {**summary, "metric": metric, "labels": labels or summary["train_images"]}


def _figure(metric: str, value: float, sign: str = "") -> str:
    """A regression's errors may be of any size. Most other scores are percentages."""
    return format(value, sign + (".4g" if metric in PLAIN_SCORES else ".2f"))


def _merit(run: dict[str, Any]) -> float:
    value = run.get("best", {}).get(run["metric"])
    return -math.inf if value is None else -value if run["metric"] in LOWER_IS_BETTER else value


def add_gains(rows: list[dict[str, Any]]) -> None:
    """A seed gives every start the same labels, so the differences are paired."""
    by_key = {(row["start"], row["labels"]): row for row in rows}
    for row in rows:
        if row["baseline"]:
            pairs = zip(row["values"], by_key[row["baseline"], row["labels"]]["values"])
            sign = -1 if row["metric"] in LOWER_IS_BETTER else 1
            row["gain"], row["gain_interval"] = mean_interval(sign * (a - b) for a, b in pairs)


def table(rows: Sequence[dict[str, Any]]) -> str:
    def spread(value: float | None, interval: float | None, sign: str = "") -> str:
        text = "" if value is None else _figure(rows[-1]["metric"], value, sign)
        return text if interval is None else f"{text} ± {_figure(rows[-1]['metric'], interval)}"

    first = rows[-1]
    lines = [("labels", "start", "learning rate", f"{first['split']} {first['metric']}", "gain")]
    for row in rows:
        rate = f"{row['lr']:g}" + "*" * row["lr_at_edge"] if "lr" in row else ""
        gain = spread(row.get("gain"), row.get("gain_interval"), "+")
        lines.append(
            (f"{row['labels']:,}", row["start"], rate, spread(row["mean"], row["interval"]), gain)
        )
    widths = [max(map(len, column)) for column in zip(*lines)]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]

    seeds = len(first["values"])
    if seeds > 1:
        text.append(f"± is a 95% interval over {seeds} seeds.")
    elif first["interval"] is not None:
        text.append("± is a 95% interval over the scored images; one seed shows no spread of runs.")
    if any(row.get("lr_at_edge") for row in rows):
        text.append("* The best learning rate was the lowest or highest tried; try more --rates.")
    if first["split"] != "test":
        text.append("With no test split, the images that chose the weights also score them.")
    return "\n".join(text)
