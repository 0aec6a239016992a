"""An audit's findings, laid out for a terminal."""

from __future__ import annotations

import sys
from typing import Any, Iterator, Mapping, Sequence

from ..omissions import unsupported_formats
from ..opening import by_ending
from ..strings import some

MOST_LISTED = 10
MOST_CLASSES = 40

Report = Mapping[str, Any]


def render(report: Report) -> str:
    sections = (_counts, _images, _statistics, _problems, _suggestions)
    return "\n\n".join("\n".join(map(_printable, section(report))) for section in sections)


def _printable(line: str) -> str:
    """Names may hold terminal escapes, or bytes that the terminal's encoding lacks."""
    line = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for first, *rest in rows:
        cells = [cell.rjust(width) for cell, width in zip(rest, widths[1:])]
        yield "  ".join(["", first.ljust(widths[0]), *cells]).rstrip()


def _counts(report: Report) -> Iterator[str]:
    yield (
        f"{report['data_path']} ({report['form']}): {report['images']:,} images, "
        f"{report['ignored_files']:,} other files ignored"
    ) + (f": {by_ending(ignored)}" if (ignored := report["ignored_by_ending"]) else "")
    splits, classes = report["splits"], report["classes"]
    names = list(classes)
    if len(names) > MOST_CLASSES:
        names.sort(key=lambda name: -sum(classes[name].values()))
        names = names[: MOST_CLASSES // 2] + names[-MOST_CLASSES // 2 :]
    rows = [[name, *(f"{classes[name].get(split, 0):,}" for split in splits)] for name in names]
    total = ["all images", *(f"{count:,}" for count in splits.values())]
    yield from _table([["class" if classes else "", *splits], *rows, total])
    if len(names) < len(classes):
        yield f"  These are the largest and smallest of {len(classes):,} classes; --json has all."
    if numbers := report["numbers"]:
        keys = [key for key in next(iter(numbers.values())) if key != "count"]
        rows = [[key, *(f"{found[key]:.6g}" for found in numbers.values())] for key in keys]
        counts = ["labelled", *(f"{found['count']:,}" for found in numbers.values())]
        yield from _table([["label", *numbers], counts, *rows])
    if report["label_problem"]:
        first, *options = report["label_problem"].split("\n")
        yield f"  Not ready to fine-tune on: {first}"
        yield from (f"  {option}" for option in options)


def _images(report: Report) -> Iterator[str]:
    yield "Images"
    for name in ("height", "width"):
        yield "  {:<8} {min:,} to {max:,}, median {median:,}".format(name, **report[name])
    for name in ("sizes", "formats", "modes", "bands", "depths"):
        yield f"  {name:<8} " + some(f"{key} ({n:,})" for key, n in report[name].items())
    if report["images_with_nan"]:
        yield f"  {'NaN':<8} in {report['images_with_nan']:,} images, where it marks no data"


def _statistics(report: Report) -> Iterator[str]:
    yield "Band statistics (of a sample; integers are divided by their type's maximum)"
    values = zip(*(report["statistics"][key] for key in ("bands", "mean", "std")))
    rows = [[str(band), f"{mean:.4g}", f"{std:.4g}"] for band, mean, std in values]
    yield from _table([["band", "mean", "std"], *rows])


def _problems(report: Report) -> Iterator[str]:
    duplicates = report["duplicates"]

    def sets(across: bool) -> list[str]:
        return [
            some(f"{path} ({split})" for path, split in zip(found["paths"], found["splits"]))
            + (": their labels differ" if found["labels_differ"] else "")
            for found in duplicates
            if found["across_splits"] == across
        ]

    findings = {
        "Unreadable files": [f"{bad['path']}: {bad['reason']}" for bad in report["unreadable"]],
        "Image formats that cannot be read": [
            f"{report['ignored_by_ending'][suffix]:,} {suffix} files: {remedy}"
            for suffix, remedy in unsupported_formats(report["ignored_by_ending"]).items()
        ],
        "Images listed with labels that conflict, unless you pass --multi_label": [
            f"{found['path']}: {some(found['labels'])}" for found in report["label_conflicts"]
        ],
        "Files with another band count than the rest": report["statistics"]["other_band_counts"],
        "Duplicates across splits, which inflate scores": sets(across=True),
        "Duplicates within a split": sets(across=False),
        "Groups in more than one split, which inflate scores": [
            f"{group}: {', '.join(splits)}"
            for group, splits in report["groups_across_splits"].items()
        ],
        "Classes with no training image": [
            name
            for name, counts in report["classes"].items()
            if "train" in counts and not counts["train"]
        ],
    }
    if not any(findings.values()):
        yield "Every file is readable, and there are no duplicates."
    if report["warnings"]:
        yield f"Warnings, which are above: {len(report['warnings']):,}"
    for title, lines in findings.items():
        if lines:
            yield f"{title}: {len(lines):,}"
            yield from (f"  {line}" for line in lines[:MOST_LISTED])
        if len(lines) > MOST_LISTED:
            yield f"  and {len(lines) - MOST_LISTED:,} more; --json has all"


def _suggestions(report: Report) -> Iterator[str]:
    flags = report["suggested_flags"]
    yield "Suggested flags, for a new model" if flags else "The default flags suit this data"
    width = min(28, max((len(item["flag"]) for item in flags), default=0))
    yield from (f"  {item['flag']:<{width}}  # {item['reason']}" for item in flags)
    yield ""
    yield from (f"  {command}" for command in report["commands"].values())
