"""A fit from start to end: the folder, the data, the policy and the outcome."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import tempfile
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from ...util.config import rules
from ...util.config.architecture import DataFacts, choose_spec
from ...util.config.devices import traits_of
from ...util.config.durations import in_words, seconds_in
from ...util.config.fields import fields_of
from ...util.config.fitting import FitSettings
from ...util.config.operating_point import read_catch
from ...util.config.request import Request, request_from
from ...util.config.settings import Settings
from ...util.data.audit.findings import likely_nodata
from ...util.data.codecs.kept_decodes import keeping_decodes
from ...util.data.dataset import DataSet
from ...util.data.samples import Samples
from ...util.data.splitting import label_order, lots_of
from ...util.data.strings import some
from ...util.data.tables.label_history import history_path, labels_lacking
from ...util.errors import UserError
from ...util.io.files import write_json, writing
from ...util.io.run_folder import claimed, read_document
from ...util.process.ranks import joined
from ...util.report.fit_words import conclusion
from ...util.tracking.log import logging_to, quietly
from ..backends.choice import choose_device
from ..evaluation.held_out import metric_for
from ..features.evidence import Evidence, Folds, Images
from ..features.sources import as_source, thumbnail_preprocessing
from ..training.splits import open_splits, open_whole, with_multi_label
from . import policy
from .budget import Budget
from .devices import Devices, Flags
from .folder import SUMMARY, Folder
from .leaderboard import Leaderboard
from .migrations import earlier_candidate
from .normal_only import compile_normal_only, fit_normal_only
from .probing import baselines
from .publishing import Publisher
from .search import Notes, Search
from .starts import Start, starts_for
from .student import Student, student_for
from .warm_up import warm_up

#: Starting up and writing a first model take about this long on two cores.
LEAST_SECONDS = 15
#: The most images that heads learn from. Beyond the pool's, they gain next to nothing.
_MOST_LABELS, _MOST_POOL, _LEAST_POOL, _POOL_A_LABEL = 20_000, 100_000, 10_000, 20
#: Of each split, for each second of the time limit.
_BYTES_A_SECOND, _IMAGES_A_SECOND = 30e6, 500
_LEAST_TO_CATCH = 3

log = logging.getLogger("ipumae")


def fit(own: FitSettings, flags: Flags, began: float) -> None:
    """`flags` are those of every run. `began` is by `time.monotonic`."""
    budget = Budget(seconds_in(own.time_limit), began)
    if budget.limit < LEAST_SECONDS:
        log.info(
            f"The least that a fit can take is about {LEAST_SECONDS} seconds, so this one will "
            f"pass its --time_limit of {own.time_limit}."
        )
    request, launch = choose_device(
        request_from("finetune", flags).changed(compile_only=own.compile_only)
    )
    if own.compile_only and not traits_of(request.settings.device).compiles_programs:
        raise UserError("--compile_only is refused: only on the IPU does a fit compile first.")
    if request.settings.device == "ipu" and not flags.keys() & {"half", "precision"}:
        flags = {**flags, "half": True}
    rules.for_device(request, request.settings.device)  # This refuses another device's flags.
    path = Path(own.output).expanduser()
    with joined(launch, path, request.settings.timeout) as ranks:
        devices = Devices(request, ranks)
        if not ranks.is_first:
            devices.follow()
            return
        with devices.leading(), _each_warning_once():
            if own.compile_only:
                _compile(own, dict(flags), devices, budget.limit)
                return
            with claimed(path):
                folder = Folder(path, own.normal_only)
                with logging_to(path / "log.txt", muted_by_quietly=True), keeping_decodes():
                    job = fit_normal_only if own.normal_only else lead
                    job(own, dict(flags), devices, folder, budget)


def _compile(own: FitSettings, flags: Flags, devices: Devices, limit: float) -> None:
    if own.normal_only:
        compile_normal_only(own, devices)
        return
    request, _, data, facts = _opened(own, flags, devices.request)
    train = _labelled(data.train, data, request.settings.seed, limit)
    images = train, _pool(data, {"train": train}, limit)
    devices.take_pixels_as("float32" if facts.deep else "uint8")
    # Beside the output, since all hosts share that.
    with writing(beside := Path(own.output).expanduser().parent):
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".compiling-", dir=beside) as scratch:
        starts = starts_for(own.weights, facts, request.settings.device)
        student = student_for(own.student, request, facts, starts)
        warm_up(devices, request, flags, facts, starts, student, images, Path(scratch))


def lead(own: FitSettings, flags: Flags, devices: Devices, folder: Folder, budget: Budget) -> None:
    request, whole, data, facts = _opened(own, flags, devices.request)
    s, notes = request.settings, Notes()
    _check_history(own.data_path, whole, s, notes)
    catch = read_catch(own.catch or (), data.classes, bool(s.multi_label))
    starts = starts_for(own.weights, facts, s.device)
    if not starts and not own.weights:
        log.info(f"No published model suits {facts.channels} bands, so none is tried.")
    student = student_for(own.student, request, facts, starts)
    splits = {
        name: _labelled(part, data, s.seed, budget.limit) for name, part in data.splits.items()
    }
    pool = _pool(data, splits, budget.limit)
    identity = _identity(
        own, flags, data, [*splits.values(), pool], [*starts, *([student.start] if student else [])]
    )
    if folder.has_finished(identity, budget.limit):
        log.info(f"The fit in {folder.path} has already finished.")
        log.info(conclusion(folder.summary, folder.path))
        return

    for start in starts if own.weights else ():
        with quietly():
            as_source(start.weights, request, facts)  # This refuses weights that cannot serve.
    looked_at = folder.lengths_for(identity).get("labels")
    splits["train"] = splits["train"][:looked_at]
    fed, seconds = thumbnail_preprocessing(request, facts), budget.for_finding_copies
    evidence = Evidence(
        data, splits, fed, notes.warn, own.best_metric, s.seed, seconds, looked_at or 0, catch
    )
    _check_unreadable(evidence, s, notes)
    folds = Folds(evidence)
    _check_scorable(folds, starts if own.weights else ())
    if student:
        student.check(folds)
    folder.begin(identity)
    folder.lengths["labels"] = evidence.looked_at
    budget.began -= folder.seconds
    log.info(
        f"Expected duration: at most {in_words(max(LEAST_SECONDS, budget.limit - budget.spent))}."
    )
    if traits_of(s.device).compiles_programs:
        log.info("That includes compiling, unless one program takes most of the time left.")
    if evidence.grouping:
        log.info(evidence.grouping)
    devices.take_pixels_as("float32" if facts.deep else "uint8")
    board = Leaderboard(folds.judge)
    search = Search(flags, request, facts, folds, pool, board, devices, budget, folder, notes, own)
    summary = _searched(
        search, starts, student, [part.fingerprint() for part in whole.splits.values()]
    )
    if "majority" in summary["unbeaten"]:
        log.warning("No model is clearly better than always giving the same answer.")
    log.info(conclusion(summary, folder.path))


def _searched(
    search: Search, starts: Sequence[Start], student: Student | None, fingerprints: list[str]
) -> dict:
    folder, publisher = search.folder, Publisher(search)
    search.board.on_new_best = publisher.update
    search.budget.for_student = student.time_share * search.budget.limit if student else 0.0
    try:
        search.board.enter(*baselines(search))
        if earlier := earlier_candidate(search, fingerprints):
            search.board.enter(earlier)
        policy.search_for_a_model(search, starts, student)
        summary = publisher.finish()
    except BaseException as error:
        with contextlib.suppress(Exception):  # The disk may be the cause.
            stopped = read_document(folder.path / SUMMARY)
            if stopped.get("status") == "running":
                stopped["status"] = "failed" if isinstance(error, Exception) else "interrupted"
                write_json(folder.path / SUMMARY, stopped)
        if not isinstance(error, Exception):
            log.info("Stopped. The same command goes on from here.")
        raise
    folder.save(search.budget.spent, finished=True)
    folder.drop_weights(keep="mae")
    return summary


def _opened(
    own: FitSettings, flags: Flags, placed: Request
) -> tuple[Request, DataSet, DataSet, DataFacts]:
    """The data as a whole, and as the flags cut it. What the data shows is added to `flags`."""
    request = placed.changed(unlabelled=own.unlabelled, val_split=0.0, input_size=own.input_size)
    whole = open_whole(request)
    if with_multi_label(placed, whole).settings.multi_label:
        flags["multi_label"], request = True, request.changed(multi_label=True)
    metric_for(np.asarray(whole.train.labels), own.best_metric)
    s, splits = request.settings, open_splits(request, whole)
    assert splits.facts
    if (
        splits.facts.deep
        and s.nodata is None
        and (value := likely_nodata(whole.train, s)) is not None
    ):
        log.info(f"The value {value:g} is taken as no data.")
        flags["nodata"], request = value, request.changed(nodata=value)
        with quietly():
            splits = open_splits(request, whole)
    assert splits.facts
    if len(whole.classes) == 1 and not (s.multi_label or s.regression):
        raise UserError(
            f"every label is {whole.classes[0]!r}, and a classifier needs two classes or more. To "
            "learn from good images alone, pass --normal_only."
        )
    choose_spec(request.changed(model="cnn"), None, splits.facts)  # This checks the bands.
    return request, whole, splits.data, splits.facts


def _affordable(samples: Samples, order: np.ndarray, limit: float, least: int) -> np.ndarray:
    """The first of these images, as many as can be read in a small part of the time."""
    count = int(np.searchsorted(np.cumsum(samples.sizes[order]), _BYTES_A_SECOND * limit))
    return order[: max(least, min(count, int(_IMAGES_A_SECOND * limit)))]


def _labelled(split: Samples, data: DataSet, seed: int, limit: float) -> Images:
    least = len(data.classes) + 1000
    order = label_order(split, seed)[: max(least, _MOST_LABELS)]
    return Images.of(split, _affordable(split, order, limit, least))


def _pool(data: DataSet, splits: dict[str, Images], limit: float) -> Images:
    """Without the labelled images. Its order goes by name, so labelling some keeps the rest."""
    if data.pool is None:
        return splits["train"][:0]
    order = np.argsort(lots_of(data.pool.names), kind="stable")
    most = np.clip(_POOL_A_LABEL * len(data.train), _LEAST_POOL, _MOST_POOL)
    pool = Images.of(data.pool, _affordable(data.pool, order[:most], limit, 1000))
    return pool.new_beside(list(splits.values()))


def _identity(
    own: FitSettings, flags: Flags, data: DataSet, sets: Sequence[Images], starts: Sequence[Start]
) -> str:
    """Of all that the result depends on, by content. A bad local start is refused here."""
    fixed = {name: x for name, x in flags.items() if not fields_of(Settings)[name].rule.movable}
    asked = (own.input_size, own.best_metric, own.epochs, own.target_accuracy, bool(own.student))
    fixed.update({"student": "quick"} if own.student == "quick" else {})
    if (own.catch, own.false_alarms) != (FitSettings.catch, FitSettings.false_alarms):
        fixed.update(catch=own.catch, false_alarms=own.false_alarms)
    parts = [x.fingerprint() for x in (*data.splits.values(), data.pool) if x]
    digest = hashlib.sha256(ascii((sorted(fixed.items()), asked, data.classes, parts)).encode())
    for images in sets:
        digest.update(images.digests.tobytes())
        if images.samples.chosen is not None:
            digest.update(images.samples.chosen.tobytes())
    for start in starts:
        if start.is_remote:
            digest.update(start.reference.encode())
        else:
            for _, tensor in sorted(start.weights.tensors.items()):
                digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:32]


def _check_history(table: str, whole: DataSet, s: Settings, notes: Notes) -> None:
    path = Path(os.path.realpath(os.path.expanduser(table)))
    if not history_path(path).exists() or s.ignore_labels or s.ignore_files:
        return
    parts = whole.splits.values()
    listed = {os.path.realpath(part.name(n)) for part in parts for n in range(len(part))}
    if lacking := labels_lacking(path, listed):
        notes.warn(
            f"{table} lacks {lacking:,} labels that its history has, and so does this fit. "
            "If an old copy was saved over it, start `ipumae label` on it, which puts them back."
        )


def _check_scorable(folds: Folds, named: Sequence[Start]) -> None:
    if named and all(start.learnt(folds).all() for start in named):
        raise UserError(
            f"--weights {named[0].reference} has learnt all of these labels, or may have, so none "
            "could score it. Name the weights that it started from, or leave --weights out."
        )
    judge = folds.judge
    for index in judge.catch:
        count = int((judge.kind.targets(judge.labels, len(judge.classes))[:, index] == 1).sum())
        if count < _LEAST_TO_CATCH:
            raise UserError(
                f"--catch needs {_LEAST_TO_CATCH} images of {judge.classes[index]!r} to score, and "
                f"there are {count}. Label more of that class."
            )


def _check_unreadable(evidence: Evidence, s: Settings, notes: Notes) -> None:
    bad, good = evidence.unreadable, sum(map(len, evidence.splits.values()))
    if len(bad) > s.max_bad_fraction * (len(bad) + good):
        raise UserError(
            f"{len(bad):,} of {len(bad) + good:,} labelled images are unreadable, more than "
            f"--max_bad_fraction {s.max_bad_fraction:g} of them: {some(bad)}. `ipumae check` "
            "says why."
        )
    if bad:
        notes.warn(
            f"Files that cannot be read, and are left out: {len(bad):,}. They are {some(bad)}."
        )


@contextlib.contextmanager
def _each_warning_once() -> Iterator[None]:
    """Every run opens the same data, and would warn of the same things."""
    given: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        text, is_warning = record.getMessage(), record.levelno == logging.WARNING
        is_repeat = is_warning and text in given
        if is_warning:
            given.add(text)
        return not is_repeat

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
