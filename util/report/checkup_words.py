"""What `evaluate` found, in plain words, for its page and the console."""

from __future__ import annotations

from . import formats
from .fit_words import LOWER_IS_BETTER, Summary


def findings(summary: Summary) -> list[str]:
    if "false_alarms" in summary:
        return _of_anomalies(summary)
    found = (_beside_claim(summary), _worth_of_ok(summary), _unknown(summary), _range(summary))
    return [text for text in found if text]


def is_worse(summary: Summary) -> bool:
    """Whether the score and the claim each lie outside the other's interval, on the bad side."""
    now, claimed = summary.get("now"), summary.get("claimed")
    if not (now and claimed and now["interval"] and claimed["interval"]):
        return False
    if claimed["metric"] in LOWER_IS_BETTER:
        return now["interval"][0] > claimed["score"] and now["score"] > claimed["interval"][1]
    return now["interval"][1] < claimed["score"] and now["score"] < claimed["interval"][0]


def _of_anomalies(summary: Summary) -> list[str]:
    normal, anomaly = summary["classes"]
    caught = "There are no defects among these images, so the share that it catches is unknown."
    if count := anomaly["images"]:
        share = formats.score_within("acc1", anomaly["recall"], anomaly["recall_interval"])
        caught = f"It catches {share} of the {count:,} defects."
    if not (count := normal["images"]):
        return [caught]
    low, high = normal["recall_interval"]
    share = formats.score_within("acc1", 100 - normal["recall"], (100 - high, 100 - low))
    aim = f"The fit aimed for {summary['false_alarms']:g}%."
    return [caught, f"It calls {share} of the {count:,} good images an anomaly. {aim}"]


def _beside_claim(summary: Summary) -> str:
    now, claimed = summary.get("now"), summary.get("claimed")
    if not (now and claimed):
        return ""
    metric = claimed["metric"]
    ours, theirs = (formats.score_within(metric, x["score"], x["interval"]) for x in (now, claimed))
    finding = "clearly worse than" if is_worse(summary) else "not clearly worse than"
    return (
        f"{formats.score_title(metric)} is {ours}, which is {finding} its fit's claim of {theirs}."
        + (" Add these labels to the data, and fit again." if is_worse(summary) else "")
    )


def _worth_of_ok(summary: Summary) -> str:
    counts = summary.get("status_counts")
    if not counts:
        return ""
    text = "Of {:,} answers, {ok:,} are `ok`, {unsure:,} `unsure` and {unfamiliar:,} `unfamiliar`."
    text = text.format(sum(counts.values()), **counts)
    if summary.get("ok_accuracy") is None:
        return text
    interval = summary["ok_accuracy_interval"]
    right = formats.score_within("acc1", summary["ok_accuracy"], interval)
    text += f" Of the `ok` ones, {right} are right"
    if not (aimed := summary.get("claimed", {}).get("taken_alone")):
        return f"{text}."
    short = ", so `ok` cannot be trusted on such images" if interval[1] < aimed["target"] else ""
    return f"{text}. The fit aimed for {aimed['target']:g}%{short}."


def _unknown(summary: Summary) -> str:
    classes = summary.get("unknown_classes")
    if not classes:
        return ""
    named = ", ".join(f"{name} ({count:,})" for name, count in classes.items())
    text = f"The model lacks these classes, so their images count as mistakes: {named}."
    if counts := summary.get("unknown_status_counts"):
        caught = " It caught {unfamiliar:,} as `unfamiliar`, was `unsure` of {unsure:,}"
        text += f"{caught}, and called {{ok:,}} `ok`.".format(**counts)
    return text


def _range(summary: Summary) -> str:
    if summary.get("in_range") is None:
        return ""
    shown = formats.score_within("acc1", summary["in_range"], summary["in_range_interval"])
    return f"{shown} of the true values lie within their ranges. The fit aimed for 95%."
