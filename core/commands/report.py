"""`ipumae report`: write a run's page again, or one page over several runs."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple

from ...util.config.fields import setting
from ...util.config.flags import parse
from ...util.errors import UserError
from ...util.io.provenance import refuse_to_replace, remember
from ...util.io.run_folder import read_document
from ...util.report import RUN_FILES, write_report
from ...util.report.fit_page import write_fit_report

PAGE = "report.html"


@dataclass(frozen=True)
class ReportSettings:
    """Report."""

    run: Tuple[str, ...] = setting(None, "a run's folder; several overlay", positional=True)
    output: Optional[str] = setting(
        None, f"an .html file, or a folder; else RUN/{PAGE}, or ./{PAGE} for several runs"
    )
    overwrite: bool = setting(False, "replace it even if you have edited it, or it is not ours")


def main(argv: list[str]) -> int:
    settings = parse(ReportSettings, argv, "report", "Write one offline page about runs.")
    runs = [_run_folder(name) for name in settings.run]
    output = Path(os.path.expanduser(settings.output or "") or (runs[0] if len(runs) == 1 else "."))
    if os.path.isdir(output) or (settings.output or "").endswith(("/", os.sep)):
        output /= PAGE
    elif output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {output} is not a folder, so its name must end in .html.")
    fits = [run for run in runs if read_document(run / "summary.json").get("task") == "fit"]
    if fits and len(runs) > 1:
        raise UserError(
            f"{fits[0]} is the folder of a fit, which has no curves to overlay. Name the runs in "
            f"{fits[0] / 'stages'} instead."
        )
    if not (settings.overwrite or (output.name == PAGE and _is_run(output.parent))):
        refuse_to_replace(output)
    if fits:
        write_fit_report(fits[0], output)
    else:
        write_report(runs, output)
    remember(output)
    print(f"Wrote {output}")
    return 0


def _is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in RUN_FILES)


def _run_folder(name: str) -> Path:
    folder = Path(name)
    if _is_run(folder):
        return folder
    if not os.path.isdir(folder):
        cause = "is a file" if os.path.exists(folder) else "does not exist"
        raise UserError(f"{name} {cause}. Give the folder that was a run's --output.")
    inner = next(filter(_is_run, sorted(folder.glob("*"))), None)
    remedy = f"Name the runs inside it, such as {inner}." if inner else "Give a run's --output."
    raise UserError(f"{name} is not a run: it has none of {', '.join(RUN_FILES)}. {remedy}")
