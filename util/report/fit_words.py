"""A fit's summary.json in plain words, for its page and the console.

Every sentence follows from figures that the page shows too. Code is set in backticks.
"""

from __future__ import annotations

import math
import shlex
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from ..config.durations import in_words
from . import formats
from .formats import score_within

Summary = Mapping[str, Any]

BASELINES = ("majority", "pixels")
MEANINGS = {
    "acc1": "the share of its answers that are right",
    "balanced_acc": "the share of a class's images that it gets right, averaged over the classes",
    "macro_f1": "a mix of misses and false alarms, averaged over the classes; 100 is perfect",
    "auroc": "how often it ranks an image of a class above one of another; 50 is guessing",
    "map": "how well it ranks each label's images above the others; 100 is perfect",
    "rmse": "the typical error of a value",
    "mae": "the average error of a value",
    "r2": "the share of the labels' variance that it explains; 1 is perfect",
    "spearman": "how well it puts the images in order; 1 is perfect",
}
LOWER_IS_BETTER = ("rmse", "mae")
#: With fewer scored images, a score's or a class's interval is too wide to rely on.
_FEW_SCORED, _FEW_OF_A_CLASS = 100, 10
#: Standard errors by which more labels have clearly helped.
_CLEARLY = 2.0
#: A class is worth labelling first if it alone keeps this percentage of the answers from being ok.
_HOLDING_BACK = 10
_MOST_WEAK, _MOST_NAMED = 3, 50


class Step(NamedTuple):
    text: str
    command: str | None = None


def how_good(summary: Summary) -> list[str]:
    """What stands under the headline score."""
    metric, chosen, found = summary["metric"], summary["leaderboard"][0], []
    if chosen["interval"]:
        low, high = (formats.score(metric, end) for end in chosen["interval"])
        found.append(
            f"On new images, expect {low} to {high}. That is a 95% interval, from "
            f"{chosen['images']:,} labelled images that it had not learnt from."
        )
    scored = [x for x in summary["classes"] if "images" in x]
    if unscored := [x["name"] for x in scored if not x["images"]]:
        found.append(
            f"No image scores these classes, so they may do far worse: {_listed(unscored)}."
        )
    few = [f"{x['name']} ({x['images']})" for x in scored if 0 < x["images"] < _FEW_OF_A_CLASS]
    if few and metric in ("balanced_acc", "macro_f1"):
        found.append(f"The interval is wide because few images score {_listed(few)}.")
    if groups := summary.get("groups"):
        found.append(
            f"With one answer for each group, as `predict --per` gives, the accuracy on "
            f"{groups['groups']:,} groups is {rate(groups, 'accuracy')}."
        )
    found += filter(None, [cascade(summary)])
    for split in ("validation", "test"):
        if test := summary.get(split):
            shown = score_within(metric, test["score"], test["interval"])
            found.append(
                f"On the {split} split, which chose nothing: {shown}, from {test['n']:,} images."
            )
    return [*found, *filter(None, (taken_alone(summary), earlier_model(summary)))]


def taken_alone(summary: Summary) -> str:
    """What share of the answers need no checking."""
    found = summary.get("taken_alone")
    if not found:
        return ""
    target = f"{found['target']:g}%"
    if found["share"] < 0.5:
        return (
            f"Check every answer. The labels cannot yet show that some are {target} right, with no "
            "class left behind, so `predict` calls next to none `ok`."
        )
    text = (
        f"`predict` will call about {found['share']:.0f}% of such images `ok`, and leave the rest "
        f"for you to check. It aims for {target} of those to be right"
    )
    if found["accuracy"] is None:
        return f"{text}, which no scored image has tested."
    return f"{text}, and {score_within('acc1', found['accuracy'], found['interval'])} were."


def earlier_model(summary: Summary) -> str:
    found = summary.get("earlier")
    if not found:
        return ""
    if not found["finding"]:
        return "Too few labelled images are new to the earlier model to compare it with this one."
    now, before = (formats.score(summary["metric"], found[x]) for x in ("score", "before"))
    words = {"no different": "not clearly different from", "better": "better than"}
    return (
        f"It is {words.get(found['finding'], 'worse than')} the earlier model: {now} against "
        f"{before}, on {found['images']:,} images that neither had learnt."
        + (" That one is kept as `replaced.safetensors`." if found["finding"] == "worse" else "")
    )


def mistakes(summary: Summary) -> list[str]:
    if (error := summary.get("error")) is not None:
        return [f"Expect 95 of 100 true values to lie within {formats.figure(error)} of its own."]
    classes = [x for x in summary["classes"] if "missed" in x]
    if not classes:
        return []
    found, trade_off = [], summary.get("trade_off")
    told = list(summary["catch"]) or ([trade_off["class"]] if trade_off else [])
    for entry in (x for x in classes if x["name"] in told):
        asked = summary["catch"].get(entry["name"])
        found.append(_caught(entry) + (f" You asked for {asked:g}%." if asked else ""))
    if trade_off and trade_off["false_alarms"] is not None:
        shown = rate(trade_off, "false_alarms")
        found.append(
            f"False alarms: it takes {shown} of the other images for {trade_off['class']}."
        )
        return found
    weak = [x for x in classes if x["missed"] and x["name"] not in told]
    weak.sort(key=lambda x: -x["missed"] / (x["held_out"] + 2))
    for entry in weak[:_MOST_WEAK]:
        instead = f", most often as {entry['taken_for']}" if entry["taken_for"] else ""
        found.append(
            f"{entry['name']}: it missed {entry['missed']:,} of {entry['held_out']:,}{instead}."
        )
    if len(weak) > _MOST_WEAK:
        found.append(f"Other classes with a miss: {len(weak) - _MOST_WEAK:,}.")
    return found or ["It missed none of the labelled images that it had not learnt from."]


def _caught(entry: Summary) -> str:
    name, caught = entry["name"], entry["held_out"] - entry["missed"]
    counted = f"Of the {entry['held_out']:,} labelled as {name}, it caught {caught:,}."
    if entry["recall"] is None:
        return f"{counted} Too few were picked at random to say how many new ones it would."
    basis = "" if entry["images"] == entry["held_out"] else ", going by the random picks"
    return (
        f"{counted} Expect it to catch {rate(entry, 'recall')} of new ones{basis}, and to pass "
        f"{rate(entry, 'slips')} as something else and `ok`."
    )


def rate(entry: Summary, name: str) -> str:
    if entry.get(name) is None:
        return "too few to say"
    low, high = entry[f"{name}_interval"]
    return f"{entry[name]:.0f}% ({low:.0f} to {high:.0f})"


def next_step(summary: Summary) -> Step:
    """The one thing that is most worth doing."""
    commands, chosen = summary.get("commands", {}), summary["leaderboard"][0]
    if "majority" in summary["unbeaten"] and summary["chosen"] != "student":
        text = "So far nothing shows that the images predict the labels. Check those, and add more."
        return Step(text, commands.get("review"))
    wanted, sought = _labels_wanted(summary)
    if wanted and not summary["has_unlabelled"]:
        return Step(f"{wanted} Add them to the data, and fit again:", commands.get("fit"))
    if wanted:
        command = commands.get("label") or commands.get("review")
        if command and sought is not None:
            command += f" {shlex.quote(f'--find={sought}')}"
        return Step(f"{wanted} This command offers images to label:", command)
    if summary["has_unlabelled"]:
        return Step("Use it on your unlabelled images:", commands.get("predict"))
    if chosen["score"] is not None and mistakes(summary):
        return Step("Look for wrong labels among its mistakes:", commands.get("review"))
    return Step("Pass this folder to `predict` as `--weights`.")


def _labels_wanted(summary: Summary) -> tuple[str, str | None]:
    """In words, and the class if they should be of one."""
    classes, chosen = [x for x in summary["classes"] if "held_out" in x], summary["leaderboard"][0]
    enough = math.ceil(100 / (100 - summary["taken_alone"]["target"]) - 1e-6) if classes else 0
    blocking = max(classes, key=lambda x: x["holds_back"], default=None)
    if blocking and blocking["holds_back"] >= _HOLDING_BACK and blocking["labels"] < enough:
        return (
            f"Label about {enough - blocking['labels']:,} more of {blocking['name']}, which has "
            f"{blocking['labels']:,}. The chance of missing it keeps {blocking['holds_back']:.0f}% "
            "of the answers from being `ok`."
        ), blocking["name"]
    few = sorted((x for x in classes if x["labels"] < _FEW_OF_A_CLASS), key=lambda x: x["labels"])
    if few:
        name, count = few[0]["name"], few[0]["labels"]
        text = f"Label about {max(enough, _FEW_OF_A_CLASS) - count:,} more of {name}, which has "
        others = f" In all, {len(few):,} classes have under {_FEW_OF_A_CLASS}." if few[1:] else ""
        return f"{text}only {count:,}.{others}", name
    more = f"Label about {summary['labels']:,} more images."
    if gain := _gain_from_labels(summary):
        return f"{more} {gain}", None
    if chosen["images"] < _FEW_SCORED and chosen["images"] <= summary["labels"] < 4 * _FEW_SCORED:
        return f"{more} Only {chosen['images']:,} score the model, so its interval is wide.", None
    return "", None


def _gain_from_labels(summary: Summary) -> str:
    """Empty unless the curve rises by more than chance."""
    curve, metric = summary["curve"], summary["metric"]
    points = [x for x in curve.get("points", []) if x["score"] is not None][-3:]
    if len(points) < 2 or curve.get("lead", 0) < _CLEARLY:
        return ""
    first, last = points[0], points[-1]
    if (last["score"] - first["score"]) * (-1 if metric in LOWER_IS_BETTER else 1) <= 0:
        return ""
    return (
        f"Going from {first['labels']:,} to {last['labels']:,} labels took a simpler model from "
        f"{formats.score(metric, first['score'])} to {formats.score(metric, last['score'])}."
    )


def advice(summary: Summary) -> list[str]:
    """What else would help."""
    found, chosen = [], summary["chosen"] and summary["leaderboard"][0]
    if summary.get("small_classes"):
        found.append(
            f"Too small to judge, with one image or group: {summary['small_classes']}. The score "
            "leaves each such class out, so label more of it."
        )
    if "majority" in summary["unbeaten"] and summary["chosen"] == "student":
        found.append("Give the student more unlabelled images, or use teacher.safetensors.")
    if summary["unaffordable"]:
        first = summary["unaffordable"][0]
        found.append(
            f"There was no time within {in_words(summary['time_limit'])} to try "
            f"{first[0].lower() + first[1:] if first[1] == ' ' else first}."
        )
    elif chosen and " folds" in chosen["basis"] and chosen["images"] < _FEW_SCORED:
        found.append("Allow more time, so that more folds narrow the interval.")
    if not summary["has_unlabelled"]:
        found.append("If you have images with no labels, pass them as --unlabelled.")
    return found


def comparison(summary: Summary) -> str:
    metric, score = summary["metric"], summary["leaderboard"][0]["score"]
    baselines = {x["name"]: x for x in summary["leaderboard"] if x["name"] in BASELINES}

    def named(names: Sequence[str]) -> str:
        each = (baselines[name] for name in names)
        return " or ".join(
            f"{x['title'].lower()} ({formats.score(metric, x['score'])})" for x in each
        )

    def is_matched(name: str) -> bool:
        theirs = baselines[name]["score"]
        if score is None or theirs is None:
            return True
        return theirs <= score if metric in LOWER_IS_BETTER else theirs >= score

    subject = "The student" if summary["chosen"] == "student" else "It"
    if unbeaten := summary["unbeaten"]:
        if any(map(is_matched, unbeaten)):
            return f"{subject} does no better than {named(list(filter(is_matched, unbeaten)))}."
        return f"{subject} is ahead of {named(unbeaten)}, but so few images may do that by chance."
    if matched := list(filter(is_matched, baselines)):
        return (
            f"Its loss is clearly lower than either baseline's, but it scores no better than "
            f"{named(matched)}."
        )
    return f"It is clearly better than {named(list(baselines))}."


def method(summary: Summary) -> str:
    """What the model is, what it learnt from, and what its score rests on."""
    chosen, counts, total = summary["leaderboard"][0], summary.get("trained_on"), summary["labels"]
    text = f"Chosen: {chosen['title']}. Its score rests on {chosen['basis']}."
    if counts:
        labelled = counts["labelled"]
        share = f"all the {total:,}" if labelled == total else f"{labelled:,} of the {total:,}"
        pool = f", and from {counts['unlabelled']:,} unlabelled ones" * bool(counts["unlabelled"])
        text += f" The model in this folder learnt from {share} labelled images{pool}."
    return text


def cascade(summary: Summary) -> str:
    found = summary.get("cascade")
    if not found:
        return ""
    text = (
        f"With `predict --cascade`, the {found['to_the_teacher']:g}% of images that the student is "
        f"least sure of go to its teacher. That takes about {found['milliseconds']:.3g} ms an "
        f"image, which is {found['speed_up']:.1f} times the teacher's speed."
    )
    if found["score"] is None:
        return text
    score = formats.score_within(summary["metric"], found["score"], found["interval"])
    return f"{text} It scores {score}, on {found['images']:,} held-out images."


def why_it_differs(summary: Summary) -> str:
    """Why the confusion matrix does not give the headline score, if it does not."""
    metric, chosen = summary["metric"], summary["leaderboard"][0]
    counted = formats.score(metric, summary.get("held_out", {}).get(metric))
    reasons = []
    if "random picks" in chosen["basis"]:
        reasons.append(
            "The matrix also counts the images that a model picked for being hard, so it looks "
            f"worse than the model is. The {chosen['images']:,} random picks alone give {counted}."
        )
    if counted != (claimed := formats.score(metric, chosen["score"])):
        causes = ["the luck of choosing the best of several models"]
        if reasons and metric == "acc1" and summary["has_unlabelled"]:
            causes.insert(0, "how sure the model is of the unlabelled images")
        count = "" if reasons else f"These images give {counted}. "
        reasons.append(
            f"{count}The headline, {claimed}, also allows for {' and for '.join(causes)}."
        )
    return " ".join(reasons)


def conclusion(summary: Summary, folder: Path) -> str:
    """The page's main points, for the console. What to act on comes last."""
    metric, title = summary["metric"], formats.score_title(summary["metric"])
    rows = [("", f"{title} (95% interval)", "Loss", "Images", "Time")]
    for entry in summary["leaderboard"]:
        rows.append(
            (
                ("* " if entry["name"] == summary["chosen"] else "  ") + entry["name"],
                score_within(metric, entry["score"], entry["interval"]),
                f"{entry['loss']:.3g}",
                formats.count(entry["images"]),
                formats.duration(entry["seconds"]),
            )
        )
    score, step = formats.score(metric, summary["leaderboard"][0]["score"]), next_step(summary)
    paragraphs = [
        [formats.aligned(rows)],
        [method(summary), comparison(summary), *advice(summary)],
        [f"{title}: {score}, {MEANINGS[metric]}.", *how_good(summary)],
        mistakes(summary),
        [f"Next: {step.text}", *filter(None, [step.command])],
        [
            f"Finished in {in_words(summary['seconds'])}. Open {folder / 'report.html'}, and pass "
            f"{folder} as --weights."
        ],
    ]
    return "\n" + "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
