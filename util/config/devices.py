"""How the devices differ, for code that plans work and has no backend yet. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    #: Whether each network, size or loss is a program that takes minutes to compile.
    compiles_programs: bool = False
    #: Whether it runs only our own ViT, which it cuts into stages.
    needs_vit: bool = False
    #: Whether one process drives several replicas, and loads for them all through PopTorch.
    drives_replicas: bool = False


_IPU = Traits(compiles_programs=True, needs_vit=True, drives_replicas=True)


def traits_of(device: str) -> Traits:
    return _IPU if device == "ipu" else Traits()
