"""A run's state and its scores, as headline figures and as tables."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from . import formats
from .caveats import doubts
from .runs import RunRecord, items, mapping, number

_LOWER_IS_BETTER = ("loss", "ece", "rmse", "mae")
_SPLIT_TITLES = {"test": "Test", "all": "Whole-set"}
_MOST_CLASSES = 30
#: The sets of scores that may head the page, in order of preference.
_HEADLINES = ("test", "best", "eval", "cross_validation")
_RECORD_TITLES = {
    "eval": "Latest validation",
    "best": "Best validation",
    "eval_ema": "Latest, EMA",
    "best_ema": "Best, EMA",
    "cross_validation": "Cross-validation",
    "test": "Test",
    "probe_0": "Probe at the start",
    "probe": "Latest probe",
}


class Tile(NamedTuple):
    title: str
    value: str
    note: str = ""


def state(run: RunRecord) -> dict[str, Any]:
    """The summary, brought up to date from the log, which is written more often."""
    summary, train = run.summary, run.latest("train")
    steps = max(number(summary.get("steps")) or 0, train.get("step", 0))
    total = number(summary.get("total_steps"))
    known = {key: value for key, value in summary.items() if value is not None}
    found = {"device": run.plan.get("device"), **train, **known, "steps": steps}
    if train and steps > (number(summary.get("steps")) or 0):
        found["loss"] = train.get("loss")
    # Updates are logged only now and then, and their last record may be epochs old.
    epochs = [number(run.latest(event).get("epoch")) or 0 for event in ("train", "epoch", "eval")]
    ended = run.latest("epoch")
    found["epoch"] = max(*epochs, epochs[1] + (steps > ended["step"]) if ended else 0)
    seconds = mapping(summary.get("seconds"))
    found["seconds"] = {key: value for key, value in seconds.items() if (number(value) or 0) > 0}
    found["progress"] = min(100, 100 * steps / total) if total else None
    return found


def records(run: RunRecord) -> dict[str, dict[str, Any]]:
    """Each set of scores that the run has, by the keys of `_RECORD_TITLES`."""
    probe = mapping(run.summary.get("probe"))
    stored = {**run.summary, "probe_0": probe.get("step_0"), "probe": probe.get("latest")}
    found = {}
    for name in _RECORD_TITLES:
        logged, summarised = run.latest(name), mapping(stored.get(name))
        newer = logged.get("step", 0) > (number(run.summary.get("steps")) or 0)
        record = logged if newer else {**logged, **summarised}
        if record:
            found[name] = {"step": 0, **record} if name == "probe_0" else record
    return found


def notices(run: RunRecord) -> list[tuple[str, str]]:
    """The CSS class and the text of each warning that goes above the headline scores."""
    scores, found = records(run), []
    if name := next((x for x in _HEADLINES if x in scores), None):
        has_not_learnt = scores[name].get("beats_majority") in (False,)
        for index, doubt in enumerate(doubts(scores[name])):
            tone = "bad" if has_not_learnt and index == 0 else ""
            found.append((tone, f"{_titles(run)[name]}: {doubt}"))
    if isinstance(reason := scores.get("best", {}).get("not_chosen"), str):
        found.append(
            ("", f"The validation set did not choose the weights: {reason}. The latest are kept.")
        )
    for entry in items(run.summary.get("missing")):
        steps = [formats.count(step) for step in items(entry.get("steps"), int)]
        when = f"steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {''.join(steps)}"
        text = (
            f"At {when}, {formats.count(entry.get('unreadable'))} {entry.get('split')} images were "
            f"missing or unreadable, and {formats.count(entry.get('n'))} were scored. "
            + "".join(f"One is {file}." for file in items(entry.get("files"), str)[:1])
        )
        if set(items(entry.get("steps"), int)) & set(items(run.summary.get("not_compared"), int)):
            text += " Scores on other images than the best weights' were not compared with theirs."
        found.append(("", text))
    return found


def _titles(run: RunRecord) -> dict[str, str]:
    """--eval scores whichever split there is, and keeps its scores under "eval"."""
    titles = dict(_RECORD_TITLES)
    if run.summary.get("status") == "evaluated":
        titles["eval"] = _SPLIT_TITLES.get(str(run.summary.get("scored_split")), "Validation")
    if "not_chosen" in mapping(run.summary.get("best")):
        titles["best"] = "Validation"
    return titles


def tiles(run: RunRecord) -> list[Tile]:
    now, scores = state(run), records(run)
    metric = _metric(run, scores)
    label = formats.score_title(metric) or metric
    found = []
    titles = {**_titles(run), "cross_validation": "Cross-validated"}
    for name in _HEADLINES:
        if name in scores and not (name == "eval" and "best" in scores):
            record = scores[name]
            note = _range(record, metric) and f"{_range(record, metric)} (95% interval)"
            if not note and "step" in record:
                note = f"at step {formats.count(record['step'])}"
            words = label if label.isupper() else label[0].lower() + label[1:]
            if number(record.get("n")):
                note = f"{note}, on {formats.count(record['n'])} images".lstrip(", ")
            title = f"{titles[name].replace('Latest v', 'V')} {words}"
            found.append(Tile(title, formats.score(metric, record.get(metric)), note))
    if "probe" in scores:
        start = number(scores.get("probe_0", {}).get("acc1"))
        note = "" if start is None else f"{formats.percent(start)} at step 0"
        found.append(Tile("Probe accuracy", formats.percent(scores["probe"].get("acc1")), note))

    batch = number(now.get("global_batch_size"))
    trained = number(now.get("trainable_parameters"))
    learning = "all" if trained == now.get("parameters") else formats.short(trained)
    found += [
        Tile(
            "Training loss",
            formats.figure(now.get("loss")),
            f"at step {formats.count(now['steps'])}",
        ),
        Tile(
            "Mean images a second",
            formats.figure(now.get("images_per_s")),
            f"global batch {formats.count(batch)}" if batch else "",
        ),
        Tile(
            "Parameters",
            formats.short(now.get("parameters")),
            f"{learning} trained" if trained else "",
        ),
    ]
    return [tile for tile in found if tile.value != formats.MISSING]


def pool(run: RunRecord) -> dict[str, Any]:
    """Self-training's latest round, with the commonest pseudo-labels first."""
    record = mapping(run.summary.get("pool"))
    counts = [(name, number(n) or 0) for name, n in mapping(record.get("class_counts")).items()]
    counts.sort(key=lambda pair: -pair[1])
    shares = {key: 100 * (number(record.get(key)) or 0) for key in ("used", "unfamiliar")}
    return record and {**record, **shares, "counts": counts[:_MOST_CLASSES], "classes": len(counts)}


def score_table(run: RunRecord) -> dict[str, Any]:
    """A row for each score, and a column for each set of them."""
    scores = records(run)
    if "not_chosen" in scores.get("best", {}):  # They are the latest.
        scores.pop("eval", None)
    rows = [
        (formats.score_title(key), [formats.score(key, each.get(key)) for each in scores.values()])
        for key in _score_keys(scores.values())
    ]
    intervals = [_range(x, "acc1") or _range(x, "rmse") or formats.MISSING for x in scores.values()]
    if set(intervals) - {formats.MISSING}:
        rows.insert(1, ("Its 95% interval", intervals))
    majorities = [formats.percent(each.get("majority_acc1")) for each in scores.values()]
    if set(majorities) - {formats.MISSING}:
        rows.append(("Accuracy of the majority class", majorities))
    for key, title in (("n", "Images"), ("step", "Step")):
        rows.append((title, [formats.count(each.get(key)) for each in scores.values()]))
    return {"columns": [_titles(run)[name] for name in scores], "rows": rows}


def results_table(runs: Sequence[RunRecord]) -> dict[str, Any]:
    """A row for each run, of cells that are a text and whether it is the column's best."""
    scores = [records(run) for run in runs]
    chosen = [each.get("best") or each.get("eval") or {} for each in scores]
    columns = [(formats.score_title(key), key, chosen) for key in _score_keys(chosen)]
    tests = [each.get("test", {}) for each in scores]
    metrics = {_metric(run, each) for run, each in zip(runs, scores) if "test" in each}
    columns += [
        (f"Test: {formats.score_title(key)}", key, tests)
        for key in _score_keys(tests)
        if key in metrics
    ]
    probes = [each.get("probe", {}) for each in scores]
    if any(probes):
        columns.append(("Probe accuracy", "acc1", probes))

    # Pre-training and classifying have different losses, so those are not ranked together.
    one_task = len({str(run.summary.get("task")) for run in runs}) == 1
    cells = []
    for _, key, sources in columns:
        values = [number(source.get(key)) for source in sources]
        known = [value for value in values if value is not None]
        images = {number(source.get("measured_on")) for source in sources} - {None}
        ranked = len(set(known)) > 1 and len(images) < 2 and (one_task or key != "loss")
        best = (min if key in _LOWER_IS_BETTER else max)(known) if ranked else None
        cells.append([(formats.score(key, value), ranked and value == best) for value in values])
    rows = [[column[index] for column in cells] for index in range(len(runs))]
    return {"columns": [title for title, _, _ in columns], "rows": rows}


def _metric(run: RunRecord, scores: Mapping[str, Mapping[str, Any]]) -> str:
    """The score that a run is judged by."""
    named = scores.get("best", {}).get("metric") or run.config.get("best_metric")
    if isinstance(named, str) and formats.score_title(named):
        return named
    record = scores.get("eval") or scores.get("test") or scores.get("cross_validation") or {}
    return next((key for key in ("map", "acc1", "rmse") if key in record), "loss")


def _score_keys(sets: Iterable[Mapping[str, Any]]) -> list[str]:
    keys = [key for each in sets for key, value in each.items() if number(value) is not None]
    scores = [key for key in dict.fromkeys(keys) if formats.score_title(key)]
    return sorted(scores, key=lambda key: (key in ("loss", "ece"), key[:3] != "acc", key != "acc1"))


def _range(record: Mapping[str, Any], metric: str) -> str:
    ends = [number(record.get(f"{metric}_{end}")) for end in ("low", "high")]
    low, high = (formats.score(metric, end) for end in ends)
    return "" if None in ends else f"{low.rstrip('%')}\N{EN DASH}{high}"
