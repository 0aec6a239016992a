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

```bash
ipumae finetune --help
```

This page lists every setting of `pretrain` and `finetune`. You can give each as a flag, or as a key
in a [recipe](training.md#recipes-and-defaults). The other commands list theirs with `--help`.

Each entry shows the default recipe's value, if it has one; otherwise "else" says what applies. A
flag with no value after it is a switch, which is off unless it says so, and has a `--no_` form. A
[resume](runs.md#resuming) may change only the settings marked †.
`python scripts/settings_reference.py` writes this page.
"""
_RANGES = {"(0, inf)": "positive", "[0, inf)": "not negative"}


def page() -> str:
    defaults = {task: read_request(task, []).settings for task in ("pretrain", "finetune")}
    lines = [_INTRODUCTION]
    for title, fields in groupby(fields_of(Settings).values(), lambda field: field.group):
        heading, _, note = title.partition(". ")
        lines += [f"## {heading}\n", *([f"{note}.\n"] if note else [])]
        lines += [*(_entry(field, defaults) for field in fields), ""]
    lines += ["## Optimizer names\n", "| Options | Values of `--opt` |", "|---|---|"]
    for options, names in groupby(OPTIMIZERS, OPTIMIZERS.__getitem__):
        lines.append(f"| {', '.join(f'`{x}`' for x in options)} | {', '.join(names)} |")
    return "\n".join([*lines, ""])


def _entry(field: Field, defaults: dict[str, Settings]) -> str:
    rule = field.rule
    usage = " ".join([f"--{field.name}", *_placeholders(field)])
    notes = [
        *(f"also `--{alias}`" for alias in rule.aliases),
        rule.within and _RANGES.get(rule.within, f"range {rule.within}"),
        _default(field, defaults),
        rule.only and f"`{rule.only}` only",
    ]
    details = "; ".join(filter(None, notes))
    meaning = rule.help.replace("*", r"\*") + (f" ({details})" if details else "")
    return f"- `{usage}`{'†' * rule.movable}: {meaning}"


def _placeholders(field: Field) -> list[str]:
    rule = field.rule
    if field.element is bool:
        return []
    one = "|".join(rule.choices or [{int: "N", float: "X", str: "TEXT"}[field.element]])
    if not field.is_list:
        return [one]
    if not rule.count:
        return [f"{one}..."]
    return [one if n < min(rule.count) else f"[{one}]" for n in range(max(rule.count))]


def _default(field: Field, defaults: dict[str, Settings]) -> str:
    values = {t: getattr(s, field.name) for t, s in defaults.items() if field.rule.only in ("", t)}
    shown = {task: f"`{show(v)}`" for task, v in values.items() if v not in (None, ())}
    if not shown or all(value is False for value in values.values()):
        return ""
    if len(set(values.values())) == 1:
        return f"default {next(iter(shown.values()))}"
    return "default " + ", ".join(f"{value} to {task}" for task, value in shown.items())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
