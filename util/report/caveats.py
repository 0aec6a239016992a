"""Warnings that go with a set of scores. The log and the page show the same ones."""

from __future__ import annotations

from typing import Any, Mapping

from . import formats
from .runs import number


def majority_name(scores: Mapping[str, Any]) -> str:
    """The best answer that ignores the image."""
    if "rmse" in scores:
        return "the labels' mean"
    return "the majority answer for each class" if "map" in scores else "the majority class"


def doubts(scores: Mapping[str, Any]) -> list[str]:
    """Reasons not to trust these scores. Failing to beat the majority comes first."""
    found, count = [], formats.count(scores.get("n"))
    if scores.get("beats_majority") in (False,):
        majority = scores.get("majority_acc1")
        figures = (
            f": its accuracy is {formats.percent(scores.get('acc1'))}, and always naming that "
            f"class gives {formats.percent(majority)}"
        )
        found.append(
            f"the model does no better than {majority_name(scores)}{figures if majority else ''}. "
            "Train for longer, start from published weights, or let the fit command choose."
        )
    if scores.get("labels_vary") in (False,):
        alike = "are of one class" if "ece" in scores else "have the same label"
        found.append(
            f"all {count} images {alike}, so a model that ignores the image can score perfectly."
        )
    if missing := number(scores.get("unreadable")):
        found.append(
            f"these scores are of {count} images; {formats.count(missing)} more could not be read."
        )
    return found
