"""Reading recipes: the named ones in configs.yml, and users' YAML files."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import Any, Dict

import yaml

from ..errors import UserError, did_you_mean
from ..io.files import check_version
from ..io.run_folder import CONFIG_VERSION
from ..io.text import read_text
from .fields import fields_of
from .settings import Settings
from .unsupported_flags import FOREIGN

RECIPES_FILE = Path(__file__).resolve().parents[2] / "configs.yml"
MAX_YAML_BYTES = 1 << 20
_MOST_KEYS, _MOST_BRACKETS = 10_000, 20


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, for each setting to read by its own type.

    YAML's own guesses read 5e-4 as text, 010 as eight, and a class named `no` as false.
    """

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value} is set twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def fetch_flow_collection_start(self, kind: Any) -> None:
        if self.flow_level > _MOST_BRACKETS:  # Scanning takes the square of their depth.
            raise yaml.MarkedYAMLError(problem="too many brackets", problem_mark=self.get_mark())
        super().fetch_flow_collection_start(kind)

    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MOST_KEYS:  # Merges of merges grow exponentially.
            problem = f"it expands to more than {_MOST_KEYS:,} keys"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


for _tag in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


@functools.lru_cache(maxsize=None)
def named_recipes() -> dict[str, dict[str, Any]]:
    return _read_yaml(RECIPES_FILE)


class StoredConfig(Dict[str, Any]):
    """The settings of a run's config.yml, which alone has a version."""


def layers_of(reference: str, task: str, seen: tuple[str, ...] = ()) -> dict[str, dict[str, Any]]:
    """The settings of a recipe and of its bases, by name or file, the furthest base first."""
    named = reference in named_recipes()
    if not named:
        reference = str(_find_file(reference).resolve())
    if reference in seen:
        raise UserError(f"recipe {reference} is its own base.")
    values = dict(named_recipes()[reference] if named else _read_yaml(Path(reference)))
    own = {key: values.pop(key, None) for key in ("format_version", "task", "base", "config")}
    for key, value in own.items():
        if not isinstance(value, (str, type(None))):
            raise UserError(f"{reference}: {key} takes one value.")

    version = own["format_version"] or str(CONFIG_VERSION)
    is_number = version.isdecimal() and len(version) < 10
    check_version(int(version) if is_number else version, CONFIG_VERSION, reference)
    if own["task"] not in (None, task):
        raise UserError(
            f"{seen[0] if seen else reference} is a recipe for {own['task']}, not {task}."
        )
    base = own["base"] or own["config"]
    if base and base not in named_recipes() and not named:
        beside = Path(reference).parent / base
        base = str(beside) if os.path.exists(beside) else base
    below = layers_of(base, task, (*seen, reference)) if base else {}
    layer = _checked(values, task, reference)
    return {**below, reference: StoredConfig(layer) if own["format_version"] else layer}


def _find_file(reference: str) -> Path:
    path = Path(os.path.expanduser(reference))
    if os.path.isdir(path):
        path = path / "config.yml"
    if not os.path.exists(path):
        raise UserError(
            f"{reference} is neither a recipe nor a file."
            f"{did_you_mean(reference, named_recipes())} The recipes: {', '.join(named_recipes())}."
        )
    return path


def _read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_YAML_BYTES).expandtabs(2)
    # Text pasted from a web page has no-break spaces, which YAML would take for part of a value.
    text = re.sub(r"(?m)(^|[:,-])[ \xa0]+", lambda run: run[0].replace("\xa0", " "), text)
    try:
        documents = [d for d in yaml.load_all(text, _Loader) if d is not None]
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or error
        raise UserError(f"{path}{line} is not valid YAML: {problem}.") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        empty = "" if documents else ", and it is empty"
        raise UserError(f"{path} must hold one set of `setting: value` lines{empty}.")
    return documents[0]


def _checked(values: dict[str, Any], task: str, origin: str) -> dict[str, Any]:
    fields = dict(fields_of(Settings))
    fields.update({alias: f for f in list(fields.values()) for alias in f.rule.aliases})
    checked: dict[str, Any] = {}
    for spelt, value in values.items():
        key = str(spelt).strip().lstrip("-").replace("-", "_")
        negated = key.startswith("no_") and key[3:] in fields and fields[key[3:]].element is bool
        field = fields.get(key[3:] if negated else key)
        if field is None:
            if key in FOREIGN:
                raise UserError(f"{origin}: {key} {FOREIGN[key]}")
            hint = did_you_mean(key.lower(), [*fields, "base", "task"])
            if isinstance(value, dict):
                hint = " A file holds one recipe, with its settings at the top level."
            raise UserError(f"{origin}: unknown key {key}.{hint}")
        if field.rule.only not in ("", task):
            raise UserError(f"{origin}: {key} belongs to {field.rule.only}, not {task}.")
        if field.name in checked:
            raise UserError(f"{origin}: {field.name} is set twice.")
        value = field.read(value, f"{origin}: {key}")
        checked[field.name] = not value if negated and value is not None else value
    return checked
