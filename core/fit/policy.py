"""Where a fit spends its time: heads on stored features first, then training where it can win."""

from __future__ import annotations

import logging
import math
from typing import Iterable, Sequence

from ...util.config.devices import traits_of
from ...util.errors import UserError
from ...util.tracking.log import quietly
from ..features.sources import as_source
from . import recipes
from .earlier_model import refuse_to_replace
from .leaderboard import CLEARLY
from .probing import Probing
from .routes import Route, Training, pretraining_flags, run
from .search import Search
from .starts import Start

#: A model that removes this share of the constant answer's loss leaves nothing to win.
_SOLVED = 0.95
#: A new network can win where the pixels alone explain this share of what the best start does.
_PIXELS_SUFFICE = 0.75
#: The labelled images of the first model, and the images that time a start.
_FIRST_LABELS, _TIMED = 200, 8
#: Of the time left: for a start's labelled images; and for its pool, if other work may follow.
_LABELLED_SHARE, _POOL_SHARE, _LAST_POOL_SHARE = 0.6, 0.4, 0.8
#: The most of the time limit that is kept for the test split.
_TEST_SHARE = 0.15
#: Seconds that a further start takes before its first image.
_LOADING_S = 15
_LEAST_MAE_EPOCHS, _MOST_MAE_EPOCHS = 30, 400
#: Training on an image takes this many forward passes, and an update has at least so many images.
_PASSES, _LEAST_BATCH = 2.5, 16

log = logging.getLogger("ipumae")


def probe_starts(search: Search, starts: Sequence[Start]) -> dict[Start, Probing]:
    """The cheapest comes first, and gives the first usable model."""
    probed: dict[Start, Probing] = {}
    for start in starts:
        if _is_solved(search):
            break
        first = next(iter(probed.values()), None)
        probing = _opened(search, start, first)
        if probing and _probe(search, probing, first, is_last=start is starts[-1]):
            probed[start] = probing
    refuse_to_replace(search.folder, search.notes.unavailable, bool(probed))
    return probed


def _opened(search: Search, start: Start, first: Probing | None) -> Probing | None:
    """At the largest size that the time allows."""
    clock, evidence = search.clock, search.evidence
    # A further start is of use only with all the labels that the first has.
    needed = first.table.space.count if first and first.table else 0
    if first and not search.length(
        f"time for {start.name}",
        lambda: clock.left - clock.for_compiling > _LOADING_S + needed * first.seconds_an_image,
    ):
        search.notes.unaffordable.append(f"A head on {start.reference}")
        return None
    try:
        probing = _probing(search, start, 1.0)
    except UserError as error:
        if search.asked.weights:
            raise
        search.notes.unavailable.append(start.name)
        refuse_to_replace(search.folder, search.notes.unavailable, has_a_start=True)
        search.notes.warn(f"Going on without {start.reference}: {error}")
        return None
    if probing.barred.any():
        search.notes.warn(
            f"{start.reference} has learnt from {probing.barred.sum():,} of the "
            f"{len(probing.barred):,} images that score models, or may have. "
            + ("So it is left out." if probing.barred.all() else "Only the others score it.")
        )
    if probing.barred.all():
        return None

    def scale() -> float:
        s = search.request.settings
        images = evidence.train[: needed or max(evidence.least, _FIRST_LABELS)]
        for count in (_TIMED, 2 * _TIMED):  # The first images also start the device.
            probing.features(images[:count], math.inf)
        missing = (~probing.features(images, 0).found).sum()
        share = _LABELLED_SHARE * clock.left / max(missing * probing.seconds_an_image, 1e-9)
        if not missing or share >= 1:
            return 1.0
        if first:
            return 0.0
        # On an IPU each size is a program to compile.
        is_free = (
            start.weights.published
            and not s.input_size
            and not traits_of(s.device).compiles_programs
        )
        return 1.0 if not is_free else 0.5 if share >= 1 / 4 else 0.25

    factor = search.length(f"size of {start.name}", scale)
    if factor < 1:
        search.notes.unaffordable.append(f"A head on {probing.title}")
    return probing if factor == 1 else _probing(search, start, factor) if factor else None


def _probing(search: Search, start: Start, scale: float) -> Probing:
    with quietly():
        source = as_source(start.weights, search.request, search.facts, scale)
    size = " x ".join(map(str, dict.fromkeys(source.spec.preprocessing.input_size)))
    title = f"{start.reference} at {size} pixels"
    probing = Probing(search, start.name, title, search.with_bank(source))
    probing.barred = start.learnt(search.folds)
    return probing


def _probe(search: Search, probing: Probing, first: Probing | None, is_last: bool) -> bool:
    """Whether it gave a candidate."""
    clock, board, labels = search.clock, search.board, len(search.evidence.train)
    if not board.best and labels > 2 * _FIRST_LABELS and not probing.is_stopgap:
        count = max(search.evidence.least, _FIRST_LABELS)
        if not probing.features(search.evidence.train[: 2 * count], 0).found.all():
            probing.read_labelled(_LABELLED_SHARE * clock.left, count)
    probing.read_labelled(_LABELLED_SHARE * clock.left)
    if not probing.heads:
        return False
    _keep_time_for_the_test(search)
    # The pool lifts every start about alike, so it cannot save one that is clearly behind.
    is_behind = first and board.lead(probing.heads[0], first.heads[0]) < -CLEARLY
    if len(search.pool) and not is_behind:
        is_end = is_last and not _needs_own_network(search)
        probing.read_pool((_LAST_POOL_SHARE if is_end else _POOL_SHARE) * clock.left)
        if (
            len(probing.pool) < 0.9 * len(search.pool)
            and clock.left < clock.limit * _LAST_POOL_SHARE
        ):
            search.notes.unaffordable.append(f"All the unlabelled images, with {probing.title}")
    return True


def _keep_time_for_the_test(search: Search) -> None:
    best, clock = search.board.best, search.clock
    assert best and best.model
    unseen = (
        x for name, x in search.evidence.splits.items() if name not in ("train", search.folds.split)
    )
    seconds = 1.2 * sum(map(len, unseen)) * best.model.seconds_an_image
    clock.reserved = min(_TEST_SHARE * clock.limit, seconds)


def _is_solved(search: Search) -> bool:
    return search.board.explained(search.board.best) > _SOLVED


def _needs_own_network(search: Search) -> bool:
    """Whether the pixels alone, or random features of them, rival the best start."""
    board = search.board
    if not board.best or all(x.is_stopgap for x in board.candidates.values() if x.model):
        return True
    # That would be three more programs, for a ViT that seldom wins.
    if traits_of(search.request.settings.device).compiles_programs:
        return False
    if "majority" in board.unbeaten():  # Nothing is known, and only small images are cheap to try.
        return max(search.facts.size) <= recipes.SMALL_SIDE
    return any(
        board.explained(x) > _PIXELS_SUFFICE * board.explained(board.best)
        and board.lead(x, board.candidates["majority"]) > CLEARLY
        for x in board.candidates.values()
        if x.is_stopgap or x.name == "pixels"
    )


def random_features(search: Search, probed: dict[Start, Probing]) -> Probing | None:
    """A head on random features takes seconds and no download."""
    if probed and (_is_solved(search) or not _needs_own_network(search) or search.clock.left <= 0):
        return None
    name, flags = recipes.own_model(search.request.settings)
    with quietly():
        source = as_source(None, search.request.changed(**flags), search.facts)
    probing = Probing(search, f"random-{name}", "random features", search.with_bank(source))
    probing.is_stopgap = True
    if not _probe(search, probing, None, is_last=False):
        raise UserError("no labelled image could be scored. Label more, or allow more time.")
    return probing


def best_head(search: Search, probings: Iterable[Probing | None]) -> Probing:
    def rank(probing: Probing) -> tuple[bool, float]:
        is_best = any(x is search.board.best for x in probing.heads)
        return not is_best, probing.heads[-1].verdict.loss

    return min(filter(None, probings), key=rank)


def train(search: Search, probed: dict[Start, Probing], stopgap: Probing | None) -> None:
    """Each route learns from the pool through the soft targets of the best head."""
    best = best_head(search, [*probed.values(), stopgap])
    if search.clock.left > 0 or search.evidence.looked_at <= _FIRST_LABELS:
        search.notes.curve = best.curve()
    teacher = best if len(best.pool) and not search.request.settings.regression else None
    start = next((x for x in probed if probed[x] is best_head(search, probed.values())), None)
    own = _needs_own_network(search)
    if start and not _is_solved(search):
        route = _adapting(search, start, probed[start], teacher)
        Training(search, route).run(search.clock.left / (1 + own))
    if own and not _is_solved(search):
        _train_own_network(search, teacher)
    if _is_solved(search):
        log.info("The best model leaves almost nothing to gain, so the search ends early.")


def _adapting(search: Search, start: Start, probing: Probing, teacher: Probing | None) -> Route:
    source, s = probing.source, search.request.settings
    flags = recipes.adapting(start.reference, source, s, search.facts, bool(teacher))
    pace = _PASSES * _LEAST_BATCH * (1 + 2 * bool(teacher)) * probing.seconds_an_image
    name, what = ("lora", "LoRA") if "lora_rank" in flags else ("finetune", "Fine-tuning")
    lengths = (60, 300, 5, False) if source.published else (100, 6000, 30, True)
    title = f"{what} of {probing.title}"
    return Route(f"{start.name}-{name}", title, flags, *lengths, teacher, probing, pace)


def _train_own_network(search: Search, teacher: Probing | None) -> None:
    """A CNN beats an MAE on small pools, so the MAE gets what that leaves."""
    s = search.request.settings
    name, flags = recipes.own_model(s)[0], recipes.from_nothing(s, search.facts, bool(teacher))
    if name == "vit" and _pretrain(search, teacher):
        return
    title = f"A small {'CNN' if name == 'cnn' else 'ViT'}" + (", self-trained" if teacher else "")
    route = Route(name + ("-self" if teacher else ""), title, flags, 100, 6000, 30, True, teacher)
    Training(search, route).run(search.clock.left)
    if name == "cnn" and not _is_solved(search):
        _pretrain(search, teacher)


def _pretrain(search: Search, teacher: Probing | None) -> bool:
    """An MAE of the pool, in half of the time left. It is then a start like any other."""
    if len(search.pool) < recipes.LEAST_MAE_IMAGES:
        return False
    title, clock, pool = "MAE pre-training", search.clock, search.request.settings.unlabelled or ""
    flags = pretraining_flags(search.flags, pool, search.pool, search.folder.stages / "mae.npz")

    def epochs() -> int:
        if clock.left < max(clock.limit / 5, 3 * clock.for_compiling):  # It leads to two more.
            return 0
        pace = search.devices.timing("pretrain", flags)
        most = min(_MOST_MAE_EPOCHS, search.asked.epochs or _MOST_MAE_EPOCHS)
        count = min(most, int((clock.left / 2 - pace["fixed"]) / pace["epoch"]))
        return count if count >= min(most, _LEAST_MAE_EPOCHS) else 0

    flags["epochs"] = search.length("mae", epochs)
    if not flags["epochs"] or not run(search, "pretrain", "mae", flags):
        search.notes.unaffordable.append(title)
        return False
    start = Start("mae", str(search.folder.stages / "mae"))
    probing = _probing(search, start, 1.0)
    probing.title = "an MAE of the unlabelled images"
    if _probe(search, probing, None, is_last=False):
        Training(search, _adapting(search, start, probing, teacher)).run(clock.left)
    return True
