"""Whether the Poplar SDK's packages are here. Imports none of them."""

from __future__ import annotations

import importlib.util
import sys

NO_POPTORCH = (
    "the IPU needs PopTorch, which comes with the Poplar SDK. Enable the SDK and use ./run (see "
    "docs/ipu.md), or pass --device cpu or --device cuda."
)


def is_installed(name: str) -> bool:
    """A plain folder of that name, such as a git clone, imports as an empty package."""
    if name in sys.modules:
        module = sys.modules[name]
        is_folder = hasattr(module, "__path__") and getattr(module, "__file__", "") is None
        return module is not None and not is_folder
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.loader is not None


def has_poptorch() -> bool:
    return is_installed("poptorch")
