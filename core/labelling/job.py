"""`label` from start to end."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import sys
import threading
import time
import webbrowser
from pathlib import Path
from typing import Any, Mapping, Sequence

from ...util.config.architecture import DataFacts
from ...util.config.labelling import LabelSettings
from ...util.config.request import Request
from ...util.data.choices import TABLE_FLAGS, Choices
from ...util.data.dataset import DataSet
from ...util.data.folders.storage import FileSamples
from ...util.errors import UserError
from ...util.io.result_files import check_writable
from ...util.tracking.log import ALOUD, quietly
from ..fit.next_commands import absolute, stored_flags, wishes
from ..fit.starts import Start
from ..training.splits import facts_of
from .choice import refuse_without_example
from .fit_job import FitJob
from .pile import Pile
from .pool import Pool
from .server import Server
from .session import Session
from .source import Source, classes_of, display_reader, first_start, on_one_device
from .table import LabelTable

log = logging.getLogger("ipumae")


def label(own: LabelSettings, request: Request, flags: Mapping[str, Any], began: float) -> None:
    """Serves until it is stopped. `flags` are those that `fit` takes too."""
    request = on_one_device(request, "label")
    # A mistake in --weights should end the command before anyone starts to label.
    reference = own.weights or "none"
    named = None if reference.lower() == "none" else Start("start", reference).weights
    if named and classes_of(named) and named.spec.multi_label:
        request = request.changed(multi_label=True)
    session, facts = open_session(own, request, began, classes_of(named))
    table, view = session.table, _first_view(own, session, classes_of(named))
    job = FitJob(functools.partial(next_fit, own, flags, table, _fit_folder(own, table.path)))
    server = Server(session, job, own.port, view)
    with server.running(), quietly():
        log.info(f"Open this address to label. Ctrl-C ends it.\n{server.address}", extra=ALOUD)
        if own.browser and _has_screen():
            threading.Thread(
                target=webbrowser.open, args=[server.ticket_address], daemon=True
            ).start()
        try:
            start = named if own.weights else first_start(None, facts)
            session.pile.compute(Source(start, request, facts))
            threading.Event().wait()
        finally:
            table.refresh()
            if table.problem:
                log.warning(
                    f"{table.problem} Your labels are safe in {table.history.path}: mend that, and "
                    "start label again."
                )
            elif count := len(table.state["labels"]):
                text = f"\n{own.output} has {count:,} labels. Next, run:\n{job.command}"
                log.info(text, extra=ALOUD)


def _first_view(own: LabelSettings, session: Session, known: Sequence[str]) -> dict[str, str]:
    if own.find is None:
        return {"kind": "check" if own.check else "next"}
    labelled = {name for names, _ in session.table.state["labels"].values() for name in names}
    refuse_without_example(own.find, {*labelled, *known})
    return {"kind": "find", "name": own.find}


def next_fit(
    own: LabelSettings, flags: Mapping[str, Any], table: LabelTable, output: str
) -> dict[str, Any]:
    """The flags that fit a model to these labels. Those for columns must suit their table."""
    fit = {"data_path": own.output, "unlabelled": own.data_path, **flags}
    for role in ("path", "split", "group"):
        asked = fit.pop(f"{role}_column", None)
        if role in table.sheet.headings and (asked or role == "group"):
            fit[f"{role}_column"] = table.sheet.headings[role]
        elif asked and (asked.lower() == "none" or asked in table.sheet.header):
            fit[f"{role}_column"] = asked
    if table.multi_label:
        fit["multi_label"] = True
    for name in fit.keys() & {"data_path", "unlabelled", "image_root"}:
        fit[name] = os.path.abspath(os.path.expanduser(fit[name]))
    started_from = stored_flags(own.weights) if own.weights else {}
    if own.weights and not started_from:
        fit["weights"] = absolute(own.weights)
    fit.update(wishes(started_from))
    fit["data_path"] = _with_earlier_labels(fit["data_path"], started_from.get("data_path", ""))
    if (earlier := stored_flags(output)).get("data_path") == fit["data_path"]:
        fit = {**wishes(earlier), **fit}
    return {**fit, "output": output}


def _with_earlier_labels(table: str, earlier: str) -> str:
    """A pattern of both, if the fit that the user started from learnt from tables too."""
    tables = list(dict.fromkeys([*earlier.strip("{}").split(","), table]))
    can_join = all(x.endswith((".csv", ".tsv")) and os.path.isfile(x) for x in tables[:-1])
    return "{" + ",".join(tables) + "}" if can_join and tables[1:] and "," not in table else table


def _fit_folder(own: LabelSettings, table: Path) -> str:
    """Beside the table and named after it. It never holds another project's fit."""
    if own.fit:
        return os.path.abspath(os.path.expanduser(own.fit))
    name = "fit" if table.stem == "labels" else f"fit-{table.stem}"
    started_from = os.path.realpath(os.path.expanduser(own.weights or "none"))
    for number in itertools.count(1):
        folder = table.parent / "runs" / (name if number == 1 else f"{name}-{number}")
        data = stored_flags(folder).get("data_path", "").strip("{}").split(",")[-1]
        is_ours = data and Path(os.path.realpath(data)) == table
        if (is_ours or not folder.exists()) and not f"{started_from}/".startswith(f"{folder}/"):
            break
    return str(folder)


def open_session(
    own: LabelSettings, request: Request, began: float | None = None, classes: Sequence[str] = ()
) -> tuple[Session, DataFacts]:
    """`classes` are those of the model to start from."""
    s, output = request.settings, Path(own.output).expanduser()
    check_writable(output, (".csv", ".tsv"))
    choices = Choices.of(s, shared=True)
    is_folder = os.path.isdir(os.path.expanduser(own.data_path))
    of_images = choices.but(**dict.fromkeys(TABLE_FLAGS)) if is_folder else choices
    pool = Pool.open(own.data_path, s.nodata, of_images)
    if not isinstance(pool.samples, FileSamples):
        raise UserError(
            f"a label table names files, and the images of {own.data_path} are not files. Unpack "
            "them, or let `ipumae review` choose some and write them out."
        )
    with quietly():
        table = LabelTable(output, pool, choices, s.multi_label, own.bom)
    images = pool.to_label({row.file for row in table.sheet.rows if row.file})
    facts = facts_of(s, DataSet(images, None, None, ()), None)
    pile = Pile(images, table.state["labels"], display_reader(request, facts))
    session = Session(pile, table, time.monotonic() if began is None else began)
    session.editor.add([*classes, *own.classes], only_new=True)
    return session, facts


def _has_screen() -> bool:
    """Without one, a text browser would take the terminal."""
    return sys.platform != "linux" or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
