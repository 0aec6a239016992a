"""Write docs/settings.md from the settings' dataclasses: `python scripts/settings_reference.py`."""

from __future__ import annotations

import sys
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from ipumae.util.config.fields import Field, fields_of  # noqa: E402
from ipumae.util.config.flags import show  # noqa: E402
from ipumae.util.config.optimizers import OPTIMIZERS  # noqa: E402
from ipumae.util.config.request import read_request  # noqa: E402
from ipumae.util.config.settings import Settings  # noqa: E402

PAGE = ROOT / "docs" / "settings.md"
_INTRODUCTION = """\
# Settings

Every setting of `pretrain` and `finetune`, as a flag or as a key in a YAML recipe.
[Training](training.md) explains how they combine. `python scripts/settings_reference.py` writes
this page.

Defaults are those of the default recipes. Where one is blank, the meaning says what applies after
"else". A [resume](runs.md) may change only the settings marked in the last column.
"""


def page() -> str:
    defaults = {task: read_request(task, []).settings for task in ("pretrain", "finetune")}
    lines = [_INTRODUCTION]
    for title, fields in groupby(fields_of(Settings).values(), lambda field: field.group):
        heading, _, note = title.partition(". ")
        lines += [f"## {heading}\n", *([f"{note}.\n"] if note else [])]
        lines += ["| Setting | Values | Default | Meaning | Resume |", "|---|---|---|---|---|"]
        lines += [*(_row(field, defaults) for field in fields), ""]
    lines += ["## Names for `--opt`\n", "| Options | Optimizers |", "|---|---|"]
    for options, names in groupby(OPTIMIZERS, OPTIMIZERS.__getitem__):
        lines.append(f"| {', '.join(f'`{x}`' for x in options)} | {', '.join(names)} |")
    return "\n".join([*lines, ""])


def _row(field: Field, defaults: dict[str, Settings]) -> str:
    rule = field.rule
    values = {t: getattr(s, field.name) for t, s in defaults.items() if rule.only in ("", t)}
    shown = {task: f"`{show(v)}`" for task, v in values.items() if v not in (None, ())}
    default = ", ".join(f"{value} to {task}" for task, value in shown.items())
    if len(set(values.values())) == 1:
        default = next(iter(shown.values()), "")
    cells = [
        ", ".join(f"`--{name}`" for name in (field.name, *rule.aliases)),
        _values(field),
        default,
        rule.help.replace("*", r"\*") + (f" (`{rule.only}` only)" if rule.only else ""),
        "yes" if rule.movable else "",
    ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _values(field: Field) -> str:
    rule = field.rule
    if rule.choices:
        return ", ".join(f"`{choice}`" for choice in rule.choices)
    kind = {bool: "switch", int: "integer", float: "number", str: "text"}[field.element]
    if field.is_list:
        kind = f"{' or '.join(map(str, rule.count))} {kind}s".strip()
    return f"{kind} in {rule.within}" if rule.within else kind


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
