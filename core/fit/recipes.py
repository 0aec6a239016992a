"""The flags of the networks that a fit trains."""

from __future__ import annotations

from ...util.config.architecture import DataFacts
from ...util.config.devices import traits_of
from ...util.config.settings import Settings
from ..weights import Weights
from .devices import Flags

SMALL_SIDE, LEAST_MAE_IMAGES = 64, 1000
STUDENT_ROWS = 32
_WHOLE_IMAGE = {"crop_scale": (1.0, 1.0), "crop_ratio": (1.0, 1.0)}


def adapting(reference: str, source: Weights, s: Settings, facts: DataFacts, taught: bool) -> Flags:
    """A published start needs only a nudge, on fixed soft targets. One's own is trained in full."""
    spec, fed = source.spec, source.spec.preprocessing
    flags: Flags = {"finetune": reference, "input_size": fed.input_size, "crop_pct": 1.0}
    flags.update(in_chans=fed.in_chans, **_WHOLE_IMAGE)
    if taught and (source.published or traits_of(s.device).compiles_programs):
        flags["pseudo_warmup"] = 1.0
    if spec.is_vit and source.published:  # With a head that timm and transformers can express.
        flags["lora_rank"] = 8
        if spec.plain.classifier.pool:
            flags["pool"] = "mean"
        else:
            flags["global_pool"] = spec.classifier.global_pool
    elif spec.is_vit:
        flags.update(_small_vit_head(facts))
    return flags


def student(
    reference: str, source: Weights, s: Settings, facts: DataFacts, labels: int, pool: int
) -> Flags:
    """Each image counts about alike, whether a label or the teacher speaks for it."""
    flags = adapting(reference, source, s, facts, bool(pool))
    ratio = min((1, 3, 7), key=lambda x: abs(x - pool / labels)) if pool else 0
    if pool:
        flags.update(unlabelled_ratio=ratio, unlabelled_weight=float(ratio), pseudo_warmup=1.0)
        flags["strong_augment"] = 0.0  # A cutout may hide what the teacher saw.
    if not traits_of(s.device).drives_replicas:  # Else the Pod's planner sizes the batch.
        flags["batch_size"] = STUDENT_ROWS // (1 + ratio)
    if not s.regression:
        flags["shift"] = 0.08
    if source.published:  # BatchNorm then keeps its statistics, which is worth several points.
        flags.update(solve_head=True, aa="none", drop_path=0.0)
    if source.published and not source.spec.is_vit:
        flags.update(lr=4e-4, layer_decay=0.9)
        if s.device == "cpu" and s.precision == "auto" and not s.half:
            flags["precision"] = "fp32"  # Depthwise convolutions take twice as long in bfloat16.
    return flags


def own_model(s: Settings) -> tuple[str, Flags]:
    """An IPU has no CNN."""
    return ("vit", {}) if traits_of(s.device).needs_vit else ("cnn", {"model": "cnn"})


def from_nothing(s: Settings, facts: DataFacts, taught: bool) -> Flags:
    """Flags for a new network. On an IPU, labelling the pool again would be another program."""
    name, flags = own_model(s)
    flags["crop_pct"] = 1.0
    if taught:
        flags["pseudo_warmup"] = 1.0 if traits_of(s.device).compiles_programs else 0.2
    if s.input_size:
        flags["input_size"] = s.input_size
    return {**flags, **_small_vit_head(facts), **_WHOLE_IMAGE} if name == "vit" else flags


def _small_vit_head(facts: DataFacts) -> Flags:
    """Small images are aligned, so their head is shown where each feature is."""
    return {"pool": "grid"} if max(facts.size) <= SMALL_SIDE else {}
