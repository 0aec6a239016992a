"""A progress bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import logging
import sys
from typing import Any, Mapping

from ..io.bar import Bar

log = logging.getLogger("ipumae")


class Progress:
    def __init__(self, first: int, last: int, epochs: int, shown: bool) -> None:
        self.last, self.epochs = last, epochs
        self.bar = Bar(
            initial=first,
            total=last,
            disable=not (shown and sys.stderr.isatty()),
            leave=False,
            dynamic_ncols=True,
            bar_format="{desc} {bar} {n_fmt}/{total_fmt}{postfix}, {remaining} left",
        )

    def reach(self, step: int, epoch: int) -> None:
        self.bar.set_description_str(f"epoch {epoch}/{self.epochs}", refresh=False)
        self.bar.update(step - self.bar.n)

    def show(self, record: Mapping[str, Any], seconds_per_step: float) -> None:
        speed = record["images_per_s"]
        state = f"{speed:,.{int(speed < 100)}f} images/s, data wait {record['data_wait']:.0%}"
        self.bar.set_postfix_str(f"loss {record['loss']:.3g}, {state}", refresh=False)
        left = Bar.format_interval(max(0, self.last - record["step"]) * seconds_per_step)
        log.info(
            f"step {record['step']}/{self.last}, epoch {record['epoch']}/{self.epochs}: "
            f"lr {record['lr']:.3g}, loss {record['loss']:.4f}, {state}, {left} left",
            extra={"file_only": not self.bar.disable},
        )

    def close(self) -> None:
        self.bar.close()
