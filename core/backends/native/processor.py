"""What the processor is, as Linux tells it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Processor:
    vendor: str = ""
    family: int = 0
    flags: frozenset[str] = frozenset()

    @property
    def has_bf16(self) -> bool:
        """Whether it has bfloat16 instructions. Emulation is slower than float32."""
        return bool(self.flags & {"avx512_bf16", "amx_bf16"})


@functools.lru_cache(maxsize=None)
def processor() -> Processor:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
        return Processor(
            facts["vendor_id"], int(facts["cpu family"]), frozenset(facts["flags"].split())
        )
    except (OSError, KeyError, ValueError):  # Not Linux, or not x86.
        return Processor()
