"""A fit from start to end: the folder, the data, the audit, the policy and the outcome."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from pathlib import Path
from typing import Any, Iterator

from ....util.config.architecture import choose_spec
from ....util.config.durations import in_words, seconds_in
from ....util.config.fields import fields_of
from ....util.config.fitting import FitSettings
from ....util.config.request import Request, request_from
from ....util.config.settings import Settings
from ....util.data.audit import audit
from ....util.data.images import BadImage, decode
from ....util.data.sources import Choices, DataSet, take_labels
from ....util.io.run_folder import claimed, read_document
from ....util.process.ranks import joined
from ....util.tracking.log import logging_to, quietly
from ...backends.choice import choose_device
from ...training.splits import Splits, as_labelled, open_splits, open_whole
from ...weights import load_weights
from . import policy
from .evidence import Evidence, Pixels, most_labels, validation_flags
from .journal import Journal
from .outcome import Outcome, conclusion, mark
from .search import Search
from .stages import Flags, Stages, is_remote

#: The most of the time limit that reading every image may take.
_AUDIT_SHARE, _IMAGES_TO_TIME = 0.08, 8

log = logging.getLogger("ipumae")


def fit(own: FitSettings, shared: Flags, began: float) -> None:
    """`shared` are the flags of every stage. `began` is by `time.monotonic`."""
    request, launch = choose_device(request_from("finetune", shared))
    folder = Path(own.output).expanduser()
    with joined(launch, folder, request.settings.timeout) as ranks, contextlib.ExitStack() as stack:
        ranks.by_first(lambda: stack.enter_context(claimed(folder)))
        journal = Journal(folder, ranks, began)
        stack.enter_context(_each_warning_once())
        if ranks.is_first:
            stack.enter_context(logging_to(folder / "log.txt", muted_by_quietly=True))
        search, outcome, pool_images = _prepare(own, dict(shared), request, journal)
        summary = ranks.by_first(lambda: read_document(folder / "summary.json"))
        if summary.get("status") == "finished":
            log.info(f"The fit in {folder} has already finished.{conclusion(summary, folder)}")
            return
        try:
            search.on_change = outcome.write
            outcome.write()
            _look_at_pixels(search)
            policy.spend(search, own.weights, own.unlabelled, pool_images)
            outcome.score_unseen()
            summary = outcome.write("finished")
        except BaseException as error:
            with contextlib.suppress(Exception):  # The disk may be the cause.
                if ranks.is_first:
                    mark(folder, "failed" if isinstance(error, Exception) else "interrupted")
            if not isinstance(error, Exception):
                log.info("Stopped. The same command goes on from here.")
            raise
        if "majority" in summary["unbeaten"]:
            log.warning("No model is clearly better than always giving the same answer.")
        log.info(conclusion(summary, folder))


def _prepare(
    own: FitSettings, shared: Flags, placed: Request, journal: Journal
) -> tuple[Search, Outcome, int]:
    """Also the number of unlabelled images."""
    ranks, s = journal.ranks, placed.settings
    whole = ranks.by_first(lambda: open_whole(_with_pool(placed, own)))
    fixed = {n: x for n, x in shared.items() if not fields_of(Settings)[n].rule.movable}
    identity = {
        "set of labelled images": [part.fingerprint() for part in whole.splits.values()],
        "--unlabelled": bool(own.unlabelled),
        **{f"--{name}": getattr(own, name) for name in ("weights", "best_metric", "epochs")},
        **{f"--{name}": value for name, value in fixed.items()},
    }
    is_new = not journal.answers
    limit = journal.answers.get("time limit", seconds_in(own.time_limit))
    if limit != seconds_in(own.time_limit):
        log.info(f"A resumed fit keeps its time limit of {in_words(limit)}.")
    log.info(
        f"Expected duration: at most {in_words(max(0, limit - journal.spent * (not is_new)))}."
    )

    if as_labelled(placed, whole).settings.multi_label:
        shared["multi_label"] = True
    scoring = validation_flags(whole, s.max_labels or len(whole.train), limit)
    unseen = DataSet(whole.train, None if scoring else whole.val, whole.test, whole.classes)

    def opened() -> tuple[Request, Splits]:
        request = request_from("finetune", {**shared, **(scoring or {"val_split": 0.0})})
        request = _with_pool(request.changed(device=s.device, replica=s.replica), own)
        return request, ranks.by_first(lambda: open_splits(request, whole))

    request, splits = opened()
    data = splits.data
    evidence = Evidence.of(data, not scoring, own.best_metric, s.seed)
    assert splits.facts
    choose_spec(request, None, splits.facts)  # This refuses data of one class.
    for reference in own.weights:  # A mistyped path is refused before anything is written.
        if reference.lower() != "none" and not is_remote(reference):
            with quietly():
                load_weights(reference)
    journal.check_same(identity, whole)
    journal.remembered("time limit", lambda: limit)

    findings = journal.remembered("audit", lambda: ranks.by_first(lambda: _audit(s, whole, limit)))
    if findings.get("nodata") is not None and s.nodata is None:
        log.info(f"The value {findings['nodata']:g} is taken as no data.")
        shared["nodata"] = findings["nodata"]
        with quietly():
            request, splits = opened()
    if scoring and len(data.train) > most_labels(limit):
        few = data.train.subset(take_labels(data.train, most_labels(limit), s.seed))
        evidence = dataclasses.replace(evidence, train=few)

    assert splits.facts
    stages = Stages(journal.folder, shared, request, splits.facts, ranks)
    last_images = len(unseen.test or ()) + len(unseen.val or ())
    search = Search(journal, stages, evidence, limit, own.epochs, scoring, last_images)
    for text in findings["notes"]:
        search.note(text)
    unseen = dataclasses.replace(unseen, train=data.train)
    return (
        search,
        Outcome(search, journal.folder, unseen, bool(own.unlabelled)),
        len(data.pool or ()),
    )


def _with_pool(request: Request, own: FitSettings) -> Request:
    return request.changed(unlabelled=own.unlabelled)


def _audit(s: Settings, data: DataSet, limit: float) -> dict[str, Any]:
    """What `check` finds that matters here, if there is time to read every image."""
    assert s.data_path
    began, count = time.monotonic(), min(_IMAGES_TO_TIME, len(data.train))
    for index in range(count):
        with contextlib.suppress(BadImage, OSError):
            decode(data.train.read(index), s.max_pixels)
    images = sum(map(len, data.splits.values()))
    if (time.monotonic() - began) / count * images > max(2, _AUDIT_SHARE * limit):
        log.info("There is no time to read every image now. `ipumae check` does.")
        return {"notes": []}
    with quietly():
        report = audit(
            s.data_path,
            choices=Choices.of(s, shared=True, regression=bool(s.regression)),
            pages_as_bands=s.pages_as_bands,
            multi_label=s.multi_label,
            ignore_labels=s.ignore_labels,
            bands=s.bands,
            nodata=s.nodata,
            max_pixels=s.max_pixels,
        )
    problems = {
        "unreadable": "Files that cannot be read, and are left out",
        "groups_across_splits": "Groups that have images in several splits",
        "label_conflicts": "Images that are listed with different labels, and are left out",
    }
    notes = [
        f"{text}: {len(report[key]):,}. `ipumae check` lists them."
        for key, text in problems.items()
        if report[key]
    ]
    log.info(f"Audit: {report['images']:,} images read{'' if notes else ', and no fault found'}.")
    return {"nodata": report["nodata"], "notes": notes}


def _look_at_pixels(search: Search) -> None:
    """The baselines, the copies that would flatter every score, and whether to mirror."""
    stages, evidence, journal = search.stages, search.evidence, search.journal
    request = request_from("finetune", {**stages.shared, "model": "cnn"})
    fed = journal.ranks.by_first(lambda: choose_spec(request, None, stages.facts).preprocessing)
    pixels = Pixels(evidence, fed)
    leaking = journal.remembered("near-duplicates", pixels.leaking)
    if leaking:
        enough_others = 2 * len(leaking) <= search.judge.fair.sum()
        search.judge.fair[leaking] &= not enough_others
        effect = "They are not scored" if enough_others else "So every score may be too high"
        search.note(
            f"Near-duplicates of images that train for them: {len(leaking):,} of the "
            f"{len(search.judge.samples):,} held-out images. {effect}. Give copies one group."
        )
    if "hflip" not in stages.shared and journal.remembered("mirroring", pixels.mirroring_misleads):
        log.info("Left and right seem to matter to the labels, so images are not mirrored.")
        stages.shared["hflip"] = 0.0
    is_number = stages.base.settings.regression
    search.baseline(
        "majority", "The mean" if is_number else "The majority class", evidence.constant
    )
    search.baseline("pixels", "A linear model of the pixels", pixels.baseline)


@contextlib.contextmanager
def _each_warning_once() -> Iterator[None]:
    """Every stage opens the same data, and would warn of the same things.

    A stage's doubts about its own score stay in its log: the leaderboard speaks of those.
    """
    given: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        text, is_warning = record.getMessage(), record.levelno == logging.WARNING
        is_repeat = is_warning and text in given
        given.update([text] * is_warning)
        if record.module in ("classifier_validation", "scorer", "solved_probe"):
            record.file_only = True
        return not is_repeat

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
