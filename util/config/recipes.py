"""Reading recipes: the named ones in configs.yml, and users' YAML files."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError, did_you_mean
from ..files import check_version
from ..text import read_text
from .fields import fields_of
from .settings import Settings

RECIPES_FILE = Path(__file__).resolve().parents[2] / "configs.yml"
CONFIG_VERSION = 1
MAX_YAML_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, for each setting to read by its own type.

    YAML's own guesses read 5e-4 as text, 010 as eight, and a class named `no` as false.
    """

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value} is set twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


@functools.lru_cache(maxsize=None)
def named_recipes() -> dict[str, dict[str, Any]]:
    return _read_yaml(RECIPES_FILE)


def layers_of(reference: str, task: str, seen: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    """The settings of a recipe and of its bases, the furthest base first."""
    named = reference in named_recipes()
    if not named:
        reference = str(_find_file(reference).resolve())
    if reference in seen:
        raise UserError(f"recipe {reference} is its own base.")
    raw = named_recipes()[reference] if named else _read_yaml(Path(reference))
    values = {str(key).strip().lstrip("-").replace("-", "_"): v for key, v in raw.items()}

    version = str(values.pop("format_version", CONFIG_VERSION))
    check_version(int(version) if version.isdigit() else version, CONFIG_VERSION, reference)
    meant_for = values.pop("task", task)
    if meant_for != task:
        raise UserError(
            f"{seen[0] if seen else reference} is a recipe for {meant_for}, not {task}."
        )
    base = values.pop("base", values.pop("config", None))
    if base is not None and not isinstance(base, str):
        raise UserError(f"{reference}: base takes one recipe's name or file.")
    if base and base not in named_recipes() and not named:
        beside = Path(reference).parent / base
        base = str(beside) if beside.exists() else base
    below = layers_of(base, task, (*seen, reference)) if base else []
    return [*below, _checked(values, task, reference)]


def _find_file(reference: str) -> Path:
    path = Path(reference).expanduser()
    if path.is_dir():
        path = path / "config.yml"
    if not path.is_file():
        raise UserError(
            f"--config {reference} is neither a recipe nor a file."
            f"{did_you_mean(reference, named_recipes())} The recipes: {', '.join(named_recipes())}."
        )
    return path


def _read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_YAML_BYTES)
    try:
        documents = [d for d in yaml.load_all(text.expandtabs(2), _Loader) if d is not None]
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or error
        raise UserError(f"{path}{line} is not valid YAML: {problem}.") from None
    if len(documents) > 1 or not all(isinstance(d, dict) for d in documents):
        raise UserError(f"{path} must hold one set of `setting: value` lines.")
    return documents[0] if documents else {}


def _checked(values: dict[str, Any], task: str, origin: str) -> dict[str, Any]:
    fields = dict(fields_of(Settings))
    fields.update({alias: f for f in list(fields.values()) for alias in f.rule.aliases})
    checked = {}
    for key, value in values.items():
        if key not in fields:
            nested = " Settings go at the top level." if isinstance(value, dict) else ""
            raise UserError(f"{origin}: unknown key {key}.{nested or did_you_mean(key, fields)}")
        field = fields[key]
        if field.rule.only not in ("", task):
            raise UserError(f"{origin}: {key} belongs to {field.rule.only}, not {task}.")
        checked[field.name] = field.read(value, f"{origin}: {key}")
    return checked
