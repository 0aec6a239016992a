"""The commands that a fit's report offers. They run from any folder, and keep what was asked."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping

from ...util.config.fields import fields_of
from ...util.config.fitting import DATA_FLAGS, FitSettings
from ...util.config.keywords import command_line
from ...util.config.labelling import NOT_FOR_LABELLING
from ...util.config.settings import tagged
from ...util.io.run_folder import read_document
from ..weights.remote import is_address, is_hub_name
from .folder import SUMMARY

_PATHS = ("data_path", "unlabelled", "output", "image_root")
#: What holds for the next fit too, whichever table that reads.
_WISHES = (
    *("weights", "input_size", "best_metric", "epochs", "student", "time_limit"),
    *("target_accuracy", "catch", "false_alarms"),
    *(name for name in tagged("fit") if name != "max_labels"),
)


def absolute(reference: str) -> str:
    """A model's name on the hub, and a word such as none, stay. An address loses its secrets."""
    is_name = (
        is_hub_name(reference) or is_address(reference) or reference in ("none", "small", "quick")
    )
    return str(reference) if is_name else os.path.abspath(os.path.expanduser(reference))


def flags_of(own: FitSettings, shared: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that run this fit again."""
    usual = {name: field.default for name, field in fields_of(FitSettings).items()}
    flags = {name: x for name, x in vars(own).items() if x != usual[name] or name == "output"}
    flags.update((name, x) for name, x in shared.items() if x is not None)
    for name in flags.keys() & _PATHS:
        flags[name] = os.path.abspath(os.path.expanduser(flags[name]))
    if own.weights:
        flags["weights"] = [absolute(x) for x in own.weights]
    if own.student:
        flags["student"] = absolute(own.student)
    return flags


def stored_flags(reference: str | Path) -> dict[str, Any]:
    """Those of the fit in this folder, or of this model's. Empty for anything else."""
    path = Path(reference).expanduser()
    summary = read_document((path.parent if path.is_file() else path) / SUMMARY)
    return summary.get("flags", {}) if summary.get("task") == "fit" else {}


def wishes(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in _WISHES if name in flags}


def commands(flags: Mapping[str, Any], is_from_label: bool) -> dict[str, str]:
    """`is_from_label` says that the data is a table which `label` can go on with."""
    output, pool = flags["output"], flags.get("unlabelled")
    reading = {name: flags[name] for name in DATA_FLAGS if name in flags}
    data = {name: flags[name] for name in ("data_path", "unlabelled") if name in flags}
    review = {"weights": output, **data, **reading, "output": os.path.join(output, "review")}
    table = os.path.join(output, "predictions.csv")
    found = {"fit": command_line("fit", flags), "review": command_line("review", review)}
    if not pool:
        return found
    found["predict"] = command_line(
        "predict", {"weights": output, "data_path": pool, "output": table}
    )
    if is_from_label and os.path.isdir(pool):
        label = {"data_path": pool, "output": flags["data_path"], "fit": output}
        label.update((name, x) for name, x in reading.items() if name not in NOT_FOR_LABELLING)
        if flags.get("weights"):
            label["weights"] = flags["weights"][0]
        found["label"] = command_line("label", label)
    return found
