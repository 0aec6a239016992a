"""Holding parameters fixed."""

from __future__ import annotations

from fnmatch import fnmatchcase

from ...util.config.settings import Settings
from ...util.errors import UserError, did_you_mean
from .backbone import Backbone
from .program import is_under


def freeze(network: Backbone, s: Settings) -> None:
    parameters = dict(network.named_parameters())
    held = [name for group in network.layer_groups()[: s.freeze_blocks + 1] for name in group]
    frozen = {name for name in parameters if s.freeze_blocks and is_under(name, held)}
    if s.linear_probe:
        frozen = {name for name in parameters if not is_under(name, [network.head_name])}
    for pattern in s.freeze:
        names = [n for n in parameters if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not names:
            raise UserError(
                f"--freeze {pattern} matches no parameter.{did_you_mean(pattern, parameters)}"
            )
        frozen.update(names)
    for name in frozen:
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("--freeze leaves nothing to train.")
