"""Choosing what trains: holding parameters fixed, and adding adapters."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Sequence

from ...util.config.needs import needs_of
from ...util.config.settings import Settings
from ...util.errors import UserError, did_you_mean
from ..planning.plan import check_block_counts
from .backbone import Backbone
from .lora import add_adapters
from .program import is_under


def freeze(network: Backbone, s: Settings) -> None:
    parameters = dict(network.named_parameters())
    groups = network.layer_groups() if s.freeze_blocks or s.lora_full_blocks else [()]
    check_block_counts(s, len(groups) - 1)

    def inside(parts: Sequence[Sequence[str]]) -> set[str]:
        names = {name for part in parts for name in part}
        return {name for name in parameters if is_under(name, names)}

    frozen = inside(groups[: s.freeze_blocks + 1]) if s.freeze_blocks else set()
    for pattern in s.freeze:
        names = [n for n in parameters if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not names:
            raise UserError(
                f"--freeze {pattern} matches no parameter.{did_you_mean(pattern, parameters)}"
            )
        frozen.update(names)
    below = set()
    if s.lora_full_blocks:
        below = inside(groups[: len(groups) - s.lora_full_blocks])
    elif needs_of(s).is_probe or s.lora_rank:
        below = parameters.keys() - inside([network.head_parts()])
    for name in frozen | below:
        parameters[name].requires_grad_(False)
    if s.lora_rank:
        add_adapters(network, s.lora_rank, below - frozen)
    # A head that was solved under the start's statistics is wrong under a batch's.
    network.holds_statistics = bool(s.solve_head)
    network.train()
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UserError("--freeze leaves nothing to train.")
