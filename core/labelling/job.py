"""`label` from start to end."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import webbrowser
from pathlib import Path
from typing import Any, Mapping

from ...util.config.architecture import DataFacts
from ...util.config.keywords import command_line
from ...util.config.labelling import LabelSettings
from ...util.config.request import Request
from ...util.data.choices import TABLE_FLAGS, Choices
from ...util.data.dataset import DataSet
from ...util.data.folders.storage import FileSamples
from ...util.errors import UserError
from ...util.io.result_files import check_writable
from ...util.tracking.log import ALOUD, quietly
from ..fit.next_commands import absolute, stored_flags, wishes
from ..training.splits import facts_of
from .pool import Pool
from .server import Server
from .session import Session
from .source import Source, display_reader, first_start, on_one_device
from .table import LabelTable

log = logging.getLogger("ipumae")


def label(own: LabelSettings, request: Request, flags: Mapping[str, Any], began: float) -> None:
    """Serves until it is stopped. `flags` are those that `fit` takes too."""
    request = on_one_device(request, "label")
    session, facts = open_session(own, request, began)
    command = next_fit(own, flags, session.table)
    # A mistake in --weights should end the command before anyone starts to label.
    named = first_start(own.weights, facts) if own.weights else None
    server = Server(session, display_reader(request, facts), command, own.port)
    with server.running(), quietly():
        log.info(f"Open this address to label. Ctrl-C ends it.\n{server.address}", extra=ALOUD)
        if own.browser and _has_screen():
            threading.Thread(
                target=webbrowser.open, args=[server.ticket_address], daemon=True
            ).start()
        try:
            session.compute(Source(named or first_start(own.weights, facts), request, facts))
            threading.Event().wait()
        finally:
            if count := len(session.table.labelled()):
                log.info(f"\n{own.output} has {count:,} labels. Next, run:\n{command}", extra=ALOUD)


def next_fit(own: LabelSettings, flags: Mapping[str, Any], table: LabelTable) -> str:
    """The command that fits a model to these labels. Its column flags must suit their table."""
    fit = {"data_path": own.output, "unlabelled": own.data_path, **flags}
    for role in ("path", "split", "group"):
        asked = fit.pop(f"{role}_column", None)
        if role in table.headings and (asked or role == "group"):
            fit[f"{role}_column"] = table.headings[role]
        elif asked and (asked.lower() == "none" or asked in table.header):
            fit[f"{role}_column"] = asked
    if table.multi_label:
        fit["multi_label"] = True
    if own.weights:
        fit["weights"] = absolute(own.weights)
    for name in fit.keys() & {"data_path", "unlabelled", "image_root"}:
        fit[name] = os.path.abspath(os.path.expanduser(fit[name]))
    output = os.path.abspath(own.fit)
    earlier = stored_flags(output)
    if earlier.get("data_path") == fit["data_path"]:
        fit.update(wishes(earlier))
    return command_line("fit", {**fit, "output": output})


def open_session(
    own: LabelSettings, request: Request, began: float | None = None
) -> tuple[Session, DataFacts]:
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
    images = pool.to_label({row.file for row in table.rows})
    session = Session(images, table, own.classes, time.monotonic() if began is None else began)
    return session, facts_of(s, DataSet(images, None, None, ()), None)


def _has_screen() -> bool:
    """Without one, a text browser would take the terminal."""
    return sys.platform != "linux" or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
