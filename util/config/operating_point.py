"""`--threshold` and `--catch`: values that are given for a class by its name."""

from __future__ import annotations

from typing import Dict, Sequence, Union

from ..errors import UserError, did_you_mean
from .fields import Field, Rule
from .spec import ModelSpec, Thresholds

#: One number for the second of two classes or for each of several labels, or numbers by class.
Asked = Union[None, float, Dict[str, float]]
THRESHOLD_HELP = (
    "CLASS=T gives that class wherever its probability is at least T; else the weights' own "
    "thresholds. A bare number is for the second of two classes, or for each of several labels"
)
_USUAL_CATCH = 95.0


def read_thresholds(words: Sequence[str] | None) -> Asked:
    """Checks all that can be checked without the weights."""
    if not words:
        return None
    if len(words) == 1 and "=" not in words[0]:
        return _number(words[0], "--threshold", "(0, 1)")
    asked: dict[str, float] = {}
    for word in words:
        name, equals, value = word.rpartition("=")
        if not equals:
            raise UserError(
                f"--threshold takes one number, or CLASS=T for each class: not {word!r}."
            )
        if name in asked:
            raise UserError(f"--threshold names {name!r} twice.")
        asked[name] = _number(value, f"--threshold for {name!r}", "(0, 1)")
    return asked


def with_thresholds(spec: ModelSpec, asked: Asked) -> ModelSpec:
    """A class that is not named keeps the weights' own threshold."""
    if asked is None:
        return spec
    classes, own = spec.classes, spec.classifier
    if spec.regression or not classes:
        what = "predict a number" if spec.regression else "have no classes"
        raise UserError(f"--threshold is refused: these weights {what}.")
    if isinstance(asked, dict):
        by_index = _by_index(asked, classes, spec.multi_label, "--threshold")
    elif spec.multi_label or len(classes) == 2:
        by_index = dict.fromkeys(range(len(classes)) if spec.multi_label else [1], asked)
    else:
        raise UserError(
            f"--threshold {asked:g} is refused: these weights give one label an image, of "
            f"{len(classes)} classes. Name the class, as in {classes[0]}={asked:g}."
        )

    def merged(stored: Thresholds) -> Thresholds:
        return thresholds_with(stored, by_index, len(classes), spec.multi_label)

    plain = merged(own.plain_thresholds) if spec.has_summary else None
    return spec.changed(thresholds=merged(own.thresholds), plain_thresholds=plain)


def thresholds_with(
    stored: Thresholds, by_index: dict[int, float], classes: int, multi_label: bool
) -> Thresholds:
    """A spec's thresholds, with new ones for some classes."""
    if not by_index:
        return stored
    if classes == 2 and not multi_label:
        return (by_index[1] if 1 in by_index else 1 - by_index[0],)
    usual = stored or (0.5 if multi_label else None,) * classes
    return tuple(by_index.get(index, least) for index, least in enumerate(usual))


def read_catch(words: Sequence[str], classes: Sequence[str], multi_label: bool) -> dict[int, float]:
    """The percentage of each named class that must be caught, by the class's index."""
    asked: dict[str, float] = {}
    for word in words:
        name, _, value = word.rpartition("=")
        if word in classes or not name:
            name, value = word, str(_USUAL_CATCH)
        if name in asked:
            raise UserError(f"--catch names {name!r} twice.")
        where = f"--catch for {name!r}, which is a percentage,"
        asked[name] = _number(value.rstrip("%"), where, "(1, 100)")
    return _by_index(asked, classes, multi_label, "--catch")


def _number(text: str, where: str, within: str) -> float:
    return Field("", None, Rule("", within=within), float, False, False, "").read(text, where)


def _by_index(
    asked: dict[str, float], classes: Sequence[str], multi_label: bool, flag: str
) -> dict[int, float]:
    for name in asked:
        if name not in classes:
            hint = did_you_mean(name, classes) or f" Its first is {classes[0]!r}."
            raise UserError(f"{flag}: the model has no class {name!r}.{hint}")
    if len(asked) == len(classes) and not multi_label:
        raise UserError(f"{flag} names every class, and one must take the other images.")
    return {list(classes).index(name): value for name, value in asked.items()}
