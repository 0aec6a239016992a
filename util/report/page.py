"""The page: one file with no script, which asks the network for nothing."""

from __future__ import annotations

import functools
import itertools
import time
from pathlib import Path
from typing import Any, Mapping, Sequence

import jinja2

from ..config.fields import fields_of
from ..config.settings import Settings
from ..config.spec import MODELS
from ..io.files import write_text
from . import checkup_words, fit_words, formats, results
from .classes import class_views
from .curves import COLOURS, charts_of
from .gallery import gallery
from .runs import RunRecord, items, number, read_runs

_MOST_PICTURES, _MOST_CLASSES = 6, 100
_IPU_MB = 900


def write_report(runs: Sequence[Path], output: Path) -> None:
    """Write the page of one run's folder, or one that overlays several. Any file may be missing."""
    found = read_runs(runs)
    template, views = (
        ("run.html", _one(found[0])) if len(found) == 1 else ("runs.html", _many(found))
    )
    running = any(run.summary.get("status") in (None, "running") for run in found)
    is_training = any(run.summary.get("status") != "evaluated" for run in found)
    charts = charts_of(found) if is_training else []
    write_page(Path(output), template, charts=charts, running=running, **views)


def write_page(output: Path, template: str, **values: Any) -> None:
    """Render one of this folder's templates, with the time of writing in its footer."""
    page = _templates().get_template(template)
    write_text(output, page.render(written=time.strftime("%Y-%m-%d %H:%M %Z"), **values))


@functools.lru_cache(maxsize=None)
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in ("count", "duration", "figure", "percent", "short"):
        environment.filters[name] = getattr(formats, name)
    environment.filters["number"] = number
    return environment


def _one(run: RunRecord) -> dict[str, Any]:
    return {
        "run": run,
        "model": _model(run.config),
        "state": results.state(run),
        "notices": results.notices(run),
        "tiles": results.tiles(run),
        "scores": results.score_table(run),
        "gallery": gallery(run, _MOST_PICTURES),
        "classes": class_views(run.scores),
        "checkup": _checkup(run.summary) if run.summary.get("status") == "evaluated" else {},
        "pool": results.pool(run),
        "devices": _devices(run.plan),
        "ipu_mb": _IPU_MB,
        **_settings(run.config),
    }


def _checkup(summary: Mapping[str, Any]) -> dict[str, Any]:
    classes = [entry for entry in items(summary.get("classes")) if entry.get("images")]
    return {
        "findings": checkup_words.findings(summary),
        "is_worse": checkup_words.is_worse(summary),
        "classes": classes[:_MOST_CLASSES],
        "claimed": {x["name"]: x for x in summary.get("claimed", {}).get("classes", ())},
        "has_status": "status_counts" in summary,
        "rate": fit_words.rate,
    }


def _many(runs: Sequence[RunRecord]) -> dict[str, Any]:
    differences = []
    for name in dict.fromkeys(name for run in runs for name in run.config):
        values = [formats.setting(run.config[name]) if name in run.config else None for run in runs]
        if len(set(values) - {None}) > 1 and name != "output":
            differences.append((name, [value or formats.MISSING for value in values]))
    entries = [
        {
            "name": run.name,
            "damaged": run.damaged,
            "colour": index % COLOURS,
            "dashed": index // COLOURS % 2 == 1,
            "state": results.state(run),
            "gallery": gallery(run, 1) if index < _MOST_PICTURES else None,
        }
        for index, run in enumerate(runs)
    ]
    return {"runs": entries, "results": results.results_table(runs), "differences": differences}


def _model(config: Mapping[str, Any]) -> Any:
    """Its name, or its sizes where it has none or they are no longer that name's."""
    name = config.get("model")
    sizes = {key: number(config.get(key)) for key in ("embed_dim", "depth", "patch_size")}
    named = MODELS.get(str(name).replace("mae_", "", 1), {})
    if None in sizes.values():
        return name or config.get("finetune")
    if sizes.items() <= named.items():
        return name
    return "width {embed_dim}, {depth} blocks, patch {patch_size}".format(**sizes)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    fields = fields_of(Settings)
    groups: dict[str, list[tuple[str, str]]] = {}
    changed = []
    for name in sorted(config, key=[*fields, *config].index):
        field, text = fields.get(name), formats.setting(config[name])
        groups.setdefault(field.group.partition(".")[0] if field else "Other", []).append(
            (name, text)
        )
        if field is None or text != formats.setting(field.default):
            changed.append((name, text))
    return {"settings": groups, "changed": changed}


def _devices(plan: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each device of one replica, with its stages and, on the IPU, its memory."""
    memory = {formats.count(ipu.get("ipu")): ipu for ipu in items(plan.get("ipus"))}
    stages: dict[str, list[tuple[int, list[str]]]] = {}
    for index, stage in enumerate(items(plan.get("stages"))):
        spans = _spans(items(stage.get("segments"), str))
        stages.setdefault(formats.count(stage.get("device")), []).append((index, spans))
    return [
        {"name": name, "stages": held, "memory": memory.get(name)} for name, held in stages.items()
    ]


def _spans(segments: Sequence[str]) -> list[str]:
    """Segment names, with a run of numbered ones as a range."""
    spans = []
    for stem, group in itertools.groupby(segments, lambda name: name.partition(".")[0]):
        first, *rest = group
        last = rest[-1][len(stem) + 1 :] if rest else ""
        spans.append(f"{first}\N{EN DASH}{last}" if last else first)
    return spans
