"""A run's summary.json, whether it trained, solved a probe or only scored."""

from __future__ import annotations

from typing import Any, Mapping, TypedDict

from ...util.tracking.recorder import Recorder


class _EveryRun(TypedDict):
    task: str
    status: str
    steps: int
    device: str
    precision: str
    bad_files: int


class RunSummary(_EveryRun, total=False):
    """docs/runs.md says what each key means."""

    total_steps: int
    global_batch_size: int
    train_images: int
    loss: float | None
    skipped: int
    parameters: int
    trainable_parameters: int
    flops_per_image: float | None
    images_per_s: float | None
    peak_memory_mb: float | None
    seconds: dict[str, float]
    #: Only a solved probe has this: the start, the model and the data that it is the solution for.
    solved_for: dict[str, Any]
    #: Only an evaluation has this: the weights that it scored.
    weights: str | None


def write_summary(recorder: Recorder, summary: RunSummary, scores: Mapping[str, Any]) -> None:
    recorder.document("summary.json", {**summary, **scores})


def is_solved_probe(stored: Mapping[str, Any]) -> bool:
    return "solved_for" in stored
