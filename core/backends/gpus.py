"""Telling a machine without a GPU from one whose GPU this torch cannot use."""

from __future__ import annotations

import os
import re
import subprocess
import warnings

_OTHER_BUILD = (
    "Install a build that suits it: the one for CUDA 12.6 takes older drivers and cards, and "
    "docs/gpu.md says how"
)


def unusable_gpu() -> str | None:
    """The cause and the remedy. None if the GPU works, or there is none, or it is hidden."""
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own, which say less.
        if torch.cuda.is_available():
            if _has_kernels(torch.cuda.get_arch_list(), torch.cuda.get_device_capability()):
                return None
            name = torch.cuda.get_device_name()
            return f"torch {torch.__version__} has no kernels for the {name}. {_OTHER_BUILD}."
    card = _listed_card()
    if card is None:
        return None
    cause = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
    return (
        f"this machine has a GPU ({card}), but torch {torch.__version__} {cause} and cannot use "
        f"it. {_OTHER_BUILD}."
    )


def _has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its generation, and PTX on any later card."""
    found = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    return not found or any(
        (int(major), int(minor)) <= capability and (kind != "sm" or int(major) == capability[0])
        for kind, major, minor in found
    )


def _listed_card() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "none", "NoDevFiles"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return listed.stdout.strip().partition("\n")[0].replace(", ", ", driver ") or None
