"""What the user asked for: defaults, then the recipe, then flags."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..errors import UserError
from .fields import fields_of
from .flags import show, typed_flags
from .recipes import StoredConfig, layers_of, named_recipes
from .settings import Settings
from .unsupported_flags import FOREIGN

_DESCRIPTIONS = {
    "pretrain": "Pre-train a masked autoencoder. The same command, run again, resumes.",
    "finetune": "Train a classifier, or score one. The same command, run again, resumes.",
}
_SIZES = ("patch_size", "embed_dim", "depth", "num_heads")
_DECODER = ("decoder_embed_dim", "decoder_depth", "decoder_num_heads")
# Two ways to say one thing: a later layer's way replaces an earlier layer's.
_REPLACES = {
    "model": (*_SIZES, *_DECODER, "pipeline"),
    "blr": ("lr",),
    "gradient_accumulation_count": ("global_batch_size",),
    "half": ("precision",),
    "precision": ("half",),
    "warmup_epochs": ("warmup_steps",),
    "warmup_steps": ("warmup_epochs",),
    "global_pool": ("cls_token", "pool"),
    "cls_token": ("global_pool", "pool"),
    "pipeline": ("ipus",),
    "ipus": ("pipeline",),
    "bands": ("in_chans", "mean", "std"),
    "in_chans": ("mean", "std"),
    "data_path": ("generated_data",),
    "multi_label": ("loss", "best_metric"),
    "regression": ("loss", "best_metric"),
}
_DETAILED = ("model", "ipus", "pipeline", "in_chans", "bands", "multi_label", "regression")
# The default probe's rate is LARS's. These suit other optimizers on standardised features.
_PROBE_RATES = {"sgd": 0.05, "adamw": 1e-2}


@dataclass(frozen=True)
class Request:
    task: str
    settings: Settings
    #: The settings that were given as flags.
    typed: frozenset[str] = frozenset()
    #: What was set aside or reduced because it does not apply here.
    set_aside: tuple[str, ...] = ()
    #: The settings that a flag or a recipe gave, or replaced by another way to say them.
    asked: frozenset[str] = frozenset()

    @property
    def output(self) -> Path:
        s = self.settings
        if s.output:
            return Path(s.output).expanduser()
        if s.resume:
            path = Path(s.resume).expanduser()
            for folder in (path, path.parent, path.parent.parent):
                is_solved = self.settings.eval and os.path.isfile(folder / "summary.json")
                if os.path.exists(path) and (is_solved or os.path.isdir(folder / "checkpoints")):
                    return folder
        return Path("runs") / ("eval" if s.eval else Path(s.config or self.task).stem)

    def changed(self, **values: Any) -> Request:
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **values))

    def without(self, names: str, reason: str) -> Request:
        """Return these settings to their defaults; or, where one was typed, refuse it."""
        request = self
        for name in names.split():
            request = request.reduced(name, fields_of(Settings)[name].default, reason)
        return request

    def reduced(self, name: str, value: Any, reason: str) -> Request:
        """Change a recipe's setting to a value that applies; or, where it was typed, refuse it."""
        asked = getattr(self.settings, name)
        if asked == value:
            return self
        if name in self.typed:
            flag = f"--{name} {show(asked)}"
            if isinstance(asked, bool):
                flag = f"--{name}" if asked else f"--no_{name}"
            raise UserError(f"{flag} is refused: {reason}.")
        default = value == fields_of(Settings)[name].default
        note = f"{name} {show(asked)}" + ("" if default else f" (now {show(value)})")
        return dataclasses.replace(self.changed(**{name: value}), set_aside=(*self.set_aside, note))


def read_request(task: str, argv: Sequence[str]) -> Request:
    fields = fields_of(Settings).values()
    elsewhere = {
        name: f"belongs to {field.rule.only}, not {task}."
        for field in fields
        for name in (field.name, f"no_{field.name}")
        if field.rule.only not in ("", task)
    }
    typed = typed_flags(
        [field for field in fields if field.rule.only in ("", task)],
        argv,
        task,
        _DESCRIPTIONS[task],
        shown_defaults=layers_of(f"default_{task}", task)[f"default_{task}"],
        foreign={**FOREIGN, **elsewhere},
    )
    return request_from(task, typed)


def request_from(task: str, typed: Mapping[str, Any]) -> Request:
    """`typed` holds the settings that were given as flags, as their fields read them."""
    defaults = list(layers_of(f"default_{task}", task).values())
    recipes = layers_of(typed["config"], task) if typed.get("config") else {}
    stored = [layer for layer in recipes.values() if isinstance(layer, StoredConfig)]
    for layer in stored:  # It holds the length that was chosen.
        layer.pop("time_limit", None)
    asked = merged([*recipes.values(), typed])
    if asked.get("linear_probe") and not recipes.keys() & named_recipes().keys():
        defaults += layers_of("default_linprobe", task).values()
        opt = asked.get("opt", "lars")
        if "lar" not in opt:
            defaults.append({"lr": _PROBE_RATES.get(opt, _PROBE_RATES["adamw"])})
    # A named recipe is a published whole, and a run's config.yml must repeat that run.
    if recipes.keys() & named_recipes().keys() or stored:
        defaults.append({"auto_defaults": False})
    settings = Settings(**merged([*defaults, *recipes.values(), typed]))
    replaced = (other for name in asked for other in _REPLACES.get(name, ()))
    return Request(task, settings, frozenset(typed), asked=frozenset([*asked, *replaced]))


def merged(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in layers:
        if values.get("data_path") and layer.get("data_path"):
            values.pop("nb_classes", None)  # It counted the other data's classes.
        moves = layer.get("device", values.get("device")) != values.get("device")
        if moves and values.get("half") and values.get("precision") in ("fp16", "bf16"):
            del values["precision"]  # That was how the other device read `half`.
        for name, value in layer.items():
            # Repeating an earlier layer's model or IPU count leaves its details standing.
            if value is not None and (name not in _DETAILED or value != values.get(name)):
                for replaced in _REPLACES.get(name, ()):
                    values.pop(replaced, None)
        values.update(layer)
    return values


def as_plain(settings: Settings, task: str) -> dict[str, Any]:
    """The task's settings, as JSON and YAML can hold them."""
    plain = {}
    for name, field in fields_of(Settings).items():
        if field.rule.only in ("", task):
            value = getattr(settings, name)
            value = str(value) if isinstance(value, str) else value  # An address loses its secrets.
            plain[name] = list(value) if isinstance(value, tuple) else value
    return plain
