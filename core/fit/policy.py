"""What a fit tries, in order: heads on stored features first, then training where it can win.

`search_for_a_model` is the whole policy. Every candidate enters the leaderboard, which keeps the
best, and `budget.py` says how much time each step gets.
"""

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
from .probing import Probing, size_in_words
from .routes import FULL, NUDGE, Route, Training, pretraining_flags, run
from .search import Search
from .starts import Start
from .student import Student

#: A model that removes this share of the constant answer's loss leaves nothing to win.
_SOLVED = 0.95
#: A new network can win where the pixels alone explain this share of what the best start does.
_PIXELS_SUFFICE = 0.75
#: The labelled images of the first model, and the images that time a start.
_FIRST_LABELS, _TIMED = 200, 8
#: Seconds that a further start takes before its first image.
_LOADING_S = 15
_LEAST_MAE_EPOCHS, _MOST_MAE_EPOCHS = 30, 400
#: Training on an image takes this many forward passes, and an update has at least so many images.
_PASSES, _LEAST_BATCH = 2.5, 16

log = logging.getLogger("ipumae")


def search_for_a_model(search: Search, starts: Sequence[Start], student: Student | None) -> None:
    probed = probe_starts(search, starts)
    stopgap = random_features(search, probed)
    train(search, probed, stopgap)
    if student:
        student.learn(search, best_head(search, [*probed.values(), stopgap]))


# Heads on frozen features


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
    """At the largest size that the time allows. None if it cannot be had, afforded or scored."""
    if first and not search.length(f"time for {start.name}", lambda: _has_time(search, first)):
        search.notes.unaffordable.append(f"A head on {start.reference}")
        return None
    try:
        probing = _probing(search, start)
    except UserError as error:
        if search.asked.weights:
            raise
        search.notes.unavailable.append(start.name)
        refuse_to_replace(search.folder, search.notes.unavailable, has_a_start=True)
        search.notes.warn(f"Going on without {start.reference}: {error}")
        return None
    if probing.barred.any():
        fate = "So it is left out." if probing.barred.all() else "Only the others score it."
        search.notes.warn(
            f"{start.reference} has learnt from {probing.barred.sum():,} of the "
            f"{len(probing.barred):,} images that score models, or may have. {fate}"
        )
    if probing.barred.all():
        return None
    scale = search.length(f"size of {start.name}", lambda: _affordable_scale(probing, first))
    if scale == 1:
        return probing
    search.notes.unaffordable.append(f"A head on {probing.title}")
    return _probing(search, start, scale) if scale else None


def _has_time(search: Search, first: Probing) -> bool:
    """A further start is of use only with all the labels that the first has."""
    seconds = _LOADING_S + first.labels * first.seconds_an_image
    return search.budget.left - search.budget.for_compiling > seconds


def _affordable_scale(probing: Probing, first: Probing | None) -> float:
    """Of each side of the input. Only the first start may shrink, and a later one gets 0."""
    search, s = probing.search, probing.search.request.settings
    count = first.labels if first else max(search.evidence.least, _FIRST_LABELS)
    images = search.evidence.train[:count]
    for timed in (_TIMED, 2 * _TIMED):  # The first images also start the device.
        probing.features(images[:timed], math.inf)
    missing = (~probing.features(images, 0).found).sum()
    needed, allowed = missing * probing.seconds_an_image, search.budget.for_labelled
    if not missing or needed <= allowed:
        return 1.0
    if first:
        return 0.0
    # On an IPU each size is a program to compile.
    if s.input_size or not probing.source.published or _compiles(search):
        return 1.0
    return 0.5 if needed <= 4 * allowed else 0.25


def _probing(search: Search, start: Start, scale: float = 1, title: str = "") -> Probing:
    with quietly():
        source = as_source(start.weights, search.request, search.facts, scale)
    title = title or f"{start.reference} at {size_in_words(source)}"
    return Probing(search, start.name, title, source, barred=start.learnt(search.folds))


def _probe(search: Search, probing: Probing, first: Probing | None, is_last: bool) -> bool:
    """Solves a head on the labels, and one with the pool. Returns whether it gave a candidate."""
    budget, board, train = search.budget, search.board, search.evidence.train
    needs_a_quick_model = not (board.best or probing.is_stopgap) and len(train) > 2 * _FIRST_LABELS
    if needs_a_quick_model:
        count = max(search.evidence.least, _FIRST_LABELS)
        if not probing.features(train[: 2 * count], 0).found.all():
            probing.read_labelled(budget.for_labelled, count)
    probing.read_labelled(budget.for_labelled)
    if not probing.heads:
        return False
    _keep_time_for_the_test(search)
    # The pool lifts every start about alike, so it cannot save one that is clearly behind.
    is_behind = first and board.lead(probing.heads[0], first.heads[0]) < -CLEARLY
    if len(search.pool) and not is_behind:
        probing.read_pool(budget.for_pool(is_last_step=is_last and not _needs_own_network(search)))
        if len(probing.pool) < 0.9 * len(search.pool) and not budget.is_hardly_touched:
            search.notes.unaffordable.append(f"A head on {probing.title}, with all the images")
    return True


def _keep_time_for_the_test(search: Search) -> None:
    best, splits = search.board.best, search.evidence.splits
    assert best and best.model
    unseen = sum(len(x) for name, x in splits.items() if name not in ("train", search.folds.split))
    search.budget.keep_for_the_test(unseen * best.model.seconds_an_image)


def random_features(search: Search, probed: dict[Start, Probing]) -> Probing | None:
    """A head on random features takes seconds and no download."""
    may_win = not _is_solved(search) and _needs_own_network(search) and search.budget.left > 0
    if probed and not may_win:
        return None
    name, flags = recipes.own_model(search.request.settings)
    with quietly():
        source = as_source(None, search.request.changed(**flags), search.facts)
    probing = Probing(search, f"random-{name}", "random features", source, is_stopgap=True)
    if not _probe(search, probing, None, is_last=False):
        raise UserError("no labelled image could be scored. Label more, or allow more time.")
    return probing


def best_head(search: Search, probings: Iterable[Probing | None]) -> Probing:
    """The one that has the best model; or else the least loss."""

    def rank(probing: Probing) -> tuple[bool, float]:
        is_best = any(x is search.board.best for x in probing.heads)
        return not is_best, probing.heads[-1].verdict.loss

    return min(filter(None, probings), key=rank)


# Whether more work can win


def _is_solved(search: Search) -> bool:
    return search.board.explained(search.board.best) > _SOLVED


def _needs_own_network(search: Search) -> bool:
    """Whether the pixels alone, or random features of them, rival the best start."""
    board, candidates = search.board, search.board.candidates
    if not board.best or all(x.is_stopgap for x in candidates.values() if x.model):
        return True
    if _compiles(search):  # That would be three more programs, for a ViT that seldom wins.
        return False
    if "majority" in board.unbeaten():  # Nothing is known, and only small images are cheap to try.
        return max(search.facts.size) <= recipes.SMALL_SIDE
    enough = _PIXELS_SUFFICE * board.explained(board.best)
    return any(
        board.explained(x) > enough and board.lead(x, candidates["majority"]) > CLEARLY
        for x in candidates.values()
        if x.is_stopgap or x.name == "pixels"
    )


def _compiles(search: Search) -> bool:
    return traits_of(search.request.settings.device).compiles_programs


# Training


def train(search: Search, probed: dict[Start, Probing], stopgap: Probing | None) -> None:
    """Each route learns from the pool through the soft targets of the best head."""
    best = best_head(search, [*probed.values(), stopgap])
    if search.budget.left > 0 or search.evidence.looked_at <= _FIRST_LABELS:
        search.notes.curve = best.curve()
    teacher = best if len(best.pool) and search.folds.judge.kind.has_probabilities else None
    needs_own = _needs_own_network(search)
    if probed and not _is_solved(search):
        probing = best_head(search, probed.values())
        start = next(start for start in probed if probed[start] is probing)
        seconds = search.budget.left / 2 if needs_own else search.budget.left
        Training(search, _adapting(search, start, probing, teacher)).run(seconds)
    if needs_own and not _is_solved(search):
        _train_own_network(search, teacher)
    if _is_solved(search):
        log.info("The best model leaves almost nothing to gain, so the search ends early.")


def _adapting(search: Search, start: Start, probing: Probing, teacher: Probing | None) -> Route:
    source, s = probing.source, search.request.settings
    flags = recipes.adapting(start.reference, source, s, search.facts, bool(teacher))
    name, method = ("lora", "LoRA") if "lora_rank" in flags else ("finetune", "Fine-tuning")
    images_an_update = _LEAST_BATCH * (3 if teacher else 1)
    return Route(
        name=f"{start.name}-{name}",
        title=f"{method} of {probing.title}",
        flags=flags,
        length=NUDGE if source.published else FULL,
        teacher=teacher,
        start=probing,
        seconds_an_update=_PASSES * images_an_update * probing.seconds_an_image,
    )


def _train_own_network(search: Search, teacher: Probing | None) -> None:
    """A CNN beats an MAE on small pools, so the MAE gets what that leaves. An IPU has no CNN."""
    s = search.request.settings
    name, _ = recipes.own_model(s)
    if name == "vit" and _pretrain(search, teacher):
        return
    title = "A small CNN" if name == "cnn" else "A small ViT"
    route = Route(
        name=f"{name}-self" if teacher else name,
        title=f"{title}, self-trained" if teacher else title,
        flags=recipes.from_nothing(s, search.facts, bool(teacher)),
        length=FULL,
        teacher=teacher,
    )
    Training(search, route).run(search.budget.left)
    if name == "cnn" and not _is_solved(search):
        _pretrain(search, teacher)


def _pretrain(search: Search, teacher: Probing | None) -> bool:
    """An MAE of the pool, which is then a start like any other. Returns whether it was trained."""
    if len(search.pool) < recipes.LEAST_MAE_IMAGES:
        return False
    pool, stages = search.request.settings.unlabelled or "", search.folder.stages
    flags = pretraining_flags(search.flags, pool, search.pool, stages / "mae.npz")

    def epochs() -> int:
        if not search.budget.for_pretraining:
            return 0
        pace = search.devices.timing("pretrain", flags)
        most = min(_MOST_MAE_EPOCHS, search.asked.epochs or _MOST_MAE_EPOCHS)
        count = min(most, int((search.budget.for_pretraining - pace["fixed"]) / pace["epoch"]))
        return count if count >= min(most, _LEAST_MAE_EPOCHS) else 0

    flags["epochs"] = search.length("mae", epochs)
    if not flags["epochs"] or not run(search, "pretrain", "mae", flags):
        search.notes.unaffordable.append("MAE pre-training")
        return False
    start = Start("mae", str(stages / "mae"))
    probing = _probing(search, start, title="an MAE of the unlabelled images")
    if _probe(search, probing, None, is_last=False):
        Training(search, _adapting(search, start, probing, teacher)).run(search.budget.left)
    return True
