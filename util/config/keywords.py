"""Settings as Python's keywords, and as a command to paste."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any, Iterable, Mapping

from ..errors import UserError, did_you_mean
from .fields import Field
from .flags import show

#: `run` puts its own path here.
_RUN_VARIABLE = "IPUMAE_RUN"


def read_keywords(fields: Iterable[Field], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords held to the rules of their flags. None leaves a setting at its default."""
    by_name = {name: field for field in fields for name in (field.name, *field.rule.aliases)}
    read = {}
    for name, value in keywords.items():
        if name not in by_name:
            raise UserError(f"unknown setting {name!r}.{did_you_mean(name, by_name)}")
        if value is not None:
            plain = os.fspath(value) if isinstance(value, os.PathLike) else value
            read[by_name[name].name] = by_name[name].read(plain, name)
    for field in by_name.values():
        if field.rule.required and field.name not in read:
            raise UserError(f"{field.name} is required: {field.rule.help}.")
    return read


def command_line(command: str, settings: Mapping[str, Any]) -> str:
    words = [*_program(), command]
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no_{name}")
            continue
        values = [show(x) for x in (value if isinstance(value, (tuple, list)) else [value])]
        is_flag_like = len(values) == 1 and values[0].startswith("-")
        words += [f"--{name}={values[0]}"] if is_flag_like else [f"--{name}", *values]
    return shlex.join(words)


def _program() -> list[str]:
    """Words that start this very copy of ipumae, from any folder."""
    if script := os.environ.get(_RUN_VARIABLE):
        return [script]
    in_checkout = Path(__file__).resolve().parents[2] / "ipumae.py"
    on_path = shutil.which("ipumae")
    if on_path and Path(on_path).resolve().parent == Path(sys.executable).parent.resolve():
        return ["ipumae"]
    if in_checkout.exists() and in_checkout.with_name("pyproject.toml").exists():
        return [sys.executable, str(in_checkout)]
    return [sys.executable, "-m", "ipumae"]
