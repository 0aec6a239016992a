"""Where a fit spends its time: cheap evidence first, then training where that evidence points."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
import time
from typing import Callable, Sequence

from ....util.errors import UserError
from .search import Candidate, Length, Route, Search
from .stages import Flags, is_remote

#: Tried unless --weights names others. On a processor the larger would crowd out all else.
_PUBLISHED, _FOR_ACCELERATORS = "facebook/dinov2-small", "facebook/dinov2-base"
#: Published weights need only a nudge. A new network keeps gaining, so its first check is short.
_NUDGE = Length(least=30, enough=150, epochs=5, check_share=0.45)
_LEARN = Length(least=100, enough=6000, epochs=30, check_share=0.2, keeps_gaining=True)
#: Up to this size, a small network of one's own can beat published features.
_SMALL_SIDE = 64
_LEAST_MAE_IMAGES, _LEAST_MAE_EPOCHS, _MOST_MAE_EPOCHS = 1000, 30, 400

#: Goes on until the given number of seconds is left.
Line = Callable[[float], None]

log = logging.getLogger("ipumae")


def spend(search: Search, weights: Sequence[str], unlabelled: str | None, pool_images: int) -> None:
    facts, s = search.stages.facts, search.stages.base.settings
    pool = {"unlabelled": unlabelled} if unlabelled and not s.regression else {}
    for start in _starts(search, weights):
        _probe(search, start)
    probed = _ranked(search, [each for each in search.candidates.values() if each.is_probe])
    none_suits = search.journal.remembered(
        "whether none suits", lambda: bool(search.unbeaten(margin=1))
    )
    if none_suits:  # This also makes sure of a usable model, within seconds.
        title = "A probe of random features"
        if not search.probe("random-cnn-probe", title, {"model": "cnn"}):
            search.probe("random-vit-probe", title, _new_vit(search))
    assert search.best
    search.draw_curve(search.best)

    # The promising lines share the time equally, and the others get what those leave.
    promising: list[Line] = [functools.partial(_adapt, search, probed, pool)] if probed else []
    others: list[Line] = []
    is_small = max(facts.size) <= _SMALL_SIDE
    (promising if none_suits or is_small else others).append(
        functools.partial(_learn_anew, search, pool)
    )
    if unlabelled and pool_images >= _LEAST_MAE_IMAGES:
        share = search.left / (len(promising) + 1)
        pays = none_suits and _mae_epochs(search, "a share", unlabelled, share)
        (promising if pays else others).append(
            functools.partial(_pretrain, search, unlabelled, pool)
        )
    for index, line in enumerate(promising, 1):
        later = len(promising) - index
        line(search.left * later / (later + 1))
    for line in others:
        line(0.0)


def _starts(search: Search, asked: Sequence[str]) -> list[str]:
    """Those that can be had."""
    stages = search.stages
    if not asked and stages.facts.channels not in (1, 3):
        log.info(f"No published model suits {stages.facts.channels} bands, so none is tried.")
        return []
    on_cpu = stages.base.settings.device == "cpu"
    usual = [_PUBLISHED] if on_cpu else [_PUBLISHED, _FOR_ACCELERATORS]

    def obstacle(reference: str) -> str | None:
        try:
            stages.start(reference)
        except UserError as error:
            if not is_remote(reference):
                raise
            return str(error)
        return None

    def is_here(reference: str) -> bool:
        problem = search.journal.remembered(
            f"problem with {reference}", lambda: stages.ranks.by_first(lambda: obstacle(reference))
        )
        if problem:
            search.note(f"Going on without {reference}: {problem}")
        return not problem

    return [x for x in dict.fromkeys(asked or usual) if x.lower() != "none" and is_here(x)]


def _probe(search: Search, reference: str) -> None:
    """Published weights climb a ladder of sizes, from the cheapest, while the time allows."""
    source = search.stages.start(reference)
    assert source
    name = _name(search, reference)
    flags: Flags = {"finetune": reference}
    channels, fed = search.stages.facts.channels, source.spec.preprocessing
    if channels != fed.in_chans and not {channels, fed.in_chans} <= {1, 3}:
        flags = {**flags, "in_chans": channels}
    if not source.published:
        search.probe(f"{name}-probe", f"A probe of {reference}", flags, share=0.5)
        return

    def at(scale: float, crop: float, share: float) -> Candidate | None:
        unit = source.spec.flat.patch_size if source.spec.is_vit else 8
        side = max(2, round(scale * min(fed.input_size) / unit)) * unit
        title = f"A probe of {reference} at {side} pixels" + ", centre crop" * (crop < 1)
        sized = {**flags, "input_size": (side,), "crop_pct": crop}
        return search.probe(f"{name}-{side}{'-crop' * (crop < 1)}-probe", title, sized, share)

    small = at(0.5, 1.0, share=0.5)
    whole = at(1.0, 1.0, share=0.7)
    if not (small or whole):
        at(0.25, 1.0, share=0.7)
    cropped = at(1.0, fed.crop_pct, share=0.2) if whole and fed.crop_pct < 1 else None
    best = search.best
    if best and best in (whole, cropped) and min(search.stages.facts.size) > min(fed.input_size):
        at(1.5, best.flags["crop_pct"], share=0.15)


def _adapt(search: Search, probes: Sequence[Candidate], pool: Flags, until: float) -> None:
    """Train the best start, at the best size that the time allows."""
    for probe in probes:
        flags = {name: value for name, value in probe.flags.items() if name != "linear_probe"}
        source = search.stages.start(flags["finetune"])
        assert source
        name, what = probe.name[: -len("-probe")], probe.title[len("A probe of ") :]
        if source.published and source.spec.is_vit:
            route = Route(f"{name}-lora", f"LoRA of {what}", {**flags, "lora_rank": 8}, _NUDGE)
        else:
            length = _NUDGE if source.published else _LEARN
            route = Route(f"{name}-finetune", f"Fine-tuning of {what}", flags, length)
        # From a weak start the unlabelled images help most, so they come first.
        routes = [route, _self_trained(route, pool)] if pool else [route]
        first, *others = routes if source.published else routes[::-1]
        tried = search.train(first, until)
        for other in others if tried or not source.published else ():
            tried = search.train(other, until) or tried
        if tried:
            return


def _learn_anew(search: Search, pool: Flags, until: float) -> None:
    """The likeliest route comes first, and the others get the time that it leaves."""
    route = Route("cnn", "A small CNN", {"model": "cnn"}, _LEARN)
    gentle: Flags = {"tone": 0.0, "cutout": 0.0}
    if not search.is_possible(route.name, route.title, route.flags):
        route = Route("vit", "A small ViT", _new_vit(search), _LEARN)
        gentle = {"aa": "none", "crop_scale": (0.9, 1.0)}
    if pool:
        search.train(_self_trained(route, pool), until)
    alone = dataclasses.replace(route, title=f"{route.title}, on the labels alone")
    search.train(alone if pool else route, until)
    if not search.stages.base.settings.regression:  # A regression's default is gentle already.
        title = f"{route.title}, with gentle augmentation"
        search.train(Route(f"{route.name}-gentle", title, {**route.flags, **gentle}, _LEARN), until)


def _pretrain(search: Search, unlabelled: str, pool: Flags, until: float) -> None:
    """An MAE on the unlabelled images, which is then a start like any other."""
    title, folder = "MAE pre-training on the unlabelled images", search.stages.root / "mae"
    epochs = _mae_epochs(search, "the rest", unlabelled, search.left - until)
    if not epochs:
        search.unaffordable.append(title)
        return

    def pretrained() -> float:
        log.info(f"{title}:")
        flags = {"data_path": unlabelled, "epochs": epochs, "keep_checkpoints": 1}
        return search.stages.run("pretrain", "mae", flags, time.monotonic() + search.left)

    if search.journal.remembered("mae", pretrained):
        flags = {"finetune": str(folder), **_new_vit(search)}
        probe = search.probe("mae-probe", "A probe of that MAE", flags, share=0.5)
        _adapt(search, [probe] if probe else [], pool, until)


def _mae_epochs(search: Search, occasion: str, unlabelled: str, seconds: float) -> int:
    """Those that fit in half of these seconds, if they are enough to learn from; else none."""

    def epochs() -> int:
        if seconds < search.limit / 5:
            return 0
        timing = search.stages.timing("pretrain", {"data_path": unlabelled})
        most = min(_MOST_MAE_EPOCHS, search.most_epochs or _MOST_MAE_EPOCHS)
        count = min(most, int((seconds / 2 - timing["fixed"]) / timing["epoch"]))
        return count if count >= min(most, _LEAST_MAE_EPOCHS) else 0

    return search.journal.remembered(f"epochs of an MAE in {occasion} of the time", epochs)


def _self_trained(route: Route, pool: Flags) -> Route:
    flags = {**route.flags, **pool}
    return Route(f"{route.name}-self", f"{route.title}, self-trained", flags, route.length)


def _new_vit(search: Search) -> Flags:
    """Small images are aligned, so their head is shown where each feature is."""
    return {"pool": "grid"} if max(search.stages.facts.size) <= _SMALL_SIDE else {}


def _ranked(search: Search, probes: Sequence[Candidate]) -> list[Candidate]:
    return sorted(probes, key=lambda probe: (probe is not search.best, probe.verdict.loss))


def _name(search: Search, reference: str) -> str:
    """For folders: the reference's last part, and a number if another start has that too."""
    last = re.sub(r"[^\w-]+", "-", reference.partition("?")[0].rstrip("/").rpartition("/")[2])
    name = last.strip("-")[-40:] or "start"
    taken = name == "mae" or any(other.startswith(f"{name}-") for other in search.candidates)
    return f"{name}-{len(search.candidates)}" if taken else name
