"""Class names: making them up, keeping them distinct, and finding one set in another."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Iterable, Sequence

from ...util.data.strings import some
from ...util.errors import UserError

_SYNSET = re.compile(r"n\d{8}")

#: The classes of a model of normal images alone, and the labels that stand for the first.
ANOMALY_CLASSES = ("normal", "anomaly")
_NORMAL_NAMES = ("normal", "good", "ok")


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def are_named(classes: Sequence[str]) -> bool:
    return tuple(classes) != numbered(len(classes))


def distinct(names: Iterable[object]) -> tuple[str, ...]:
    """A repeated name gets its index: ImageNet has two classes called crane."""
    result: dict[str, None] = {}
    for index, name in enumerate(map(str, names)):
        while name in result:
            name = f"{name} ({index})"
        result[name] = None
    return tuple(result)


def match_classes(known: Sequence[str], wanted: Sequence[str], model: str) -> list[int]:
    """A model's output for each wanted class: by name, or by count if the model has no names."""
    places = find(known, wanted)
    found = [place for place in places if place is not None]
    if not are_named(known):
        if len(known) != len(wanted):
            raise UserError(
                f"{model} has {len(known)} classes with no names, and the data has {len(wanted)}. "
                "Use a model that was trained on these classes."
            )
        return found if len(set(found)) == len(wanted) else list(range(len(wanted)))
    if len(set(found)) != len(wanted):
        lacking = [n for n, place in zip(wanted, places) if place is None or found.count(place) > 1]
        raise UserError(
            f"{model} has no one class for {some(map(repr, lacking))}. Its classes are "
            f"{some(map(repr, known))}. Rename the data's classes, or use a model that knows them."
        )
    return found


def find(known: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """Where each wanted class is among the known ones, or None.

    The same name wins. Failing that, case and underscores do not count, and any one of the
    synonyms in "tench, Tinca tinca" will do, provided that only one class answers to it.
    """
    exact = {name: index for index, name in enumerate(known)}
    if all(name in exact for name in wanted):
        return [exact[name] for name in wanted]
    whole, parts = defaultdict(set), defaultdict(set)
    for index, name in enumerate(_in_words(known)):
        bare = name.replace(f" ({index})", "")
        for form in (name, bare):
            whole[_plain(form)].add(index)
        for synonym in bare.split(","):
            parts[_plain(synonym)].add(index)
    synsets = _imagenet_places(known, wanted)

    def place(name: str, words: str) -> int | None:
        if name in exact:
            return exact[name]
        candidates = whole[_plain(words)] or parts[_plain(words)]
        if synsets.get(name) in candidates:
            return synsets[name]
        return min(candidates) if len(candidates) == 1 else None

    return [place(name, words) for name, words in zip(wanted, _in_words(wanted))]


def imagenet_names(count: int) -> tuple[str, ...] | None:
    """The names that timm gives a head of this size, if it is the size of an ImageNet."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": count})
    return distinct(ImageNetInfo(subset).label_descriptions()) if subset else None


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _in_words(names: Sequence[str]) -> Sequence[str]:
    """ImageNet's folders are named by WordNet id, and its published models in words."""
    if not all(map(_SYNSET.fullmatch, names)):
        return names
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    try:
        return [info.label_name_to_description(name) for name in names]
    except KeyError:
        return names


def _imagenet_places(known: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """The usual index of each WordNet id, which tells apart two classes of one name."""
    if len(known) != 1000 or not any(map(_SYNSET.fullmatch, wanted)):
        return {}
    from timm.data import ImageNetInfo

    return {name: index for index, name in enumerate(ImageNetInfo().label_names())}


def means_normal(name: str) -> bool:
    return name.strip().casefold() in _NORMAL_NAMES


def as_anomaly_classes(wanted: Sequence[str], also_normal: Sequence[str]) -> tuple[str, ...]:
    """For a model of normal images alone, every other label is an anomaly."""
    normal, anomaly = ANOMALY_CLASSES
    names = tuple(normal if means_normal(x) or x in also_normal else anomaly for x in wanted)
    if normal not in names and tuple(wanted) != (anomaly,):
        raise UserError(
            f"none of the labels {some(map(repr, wanted))} says that an image is good. Name that "
            "class normal. If they are all defects, name them anomaly."
        )
    return names
