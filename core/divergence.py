"""Saying what went wrong when a run diverges."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Iterable, Sequence

from ..util.run_folder import checkpoints_in
from .backends.base import Outcome

if TYPE_CHECKING:
    from .run import Run

_MOST_FILES, _MOST_LAYERS = 16, 5


def explain_divergence(run: Run, step: int, outcome: Outcome, norms: Iterable[float]) -> str:
    """Every rank takes part. The batch is loaded again, since it depends only on the step."""
    batch = run.collater(run.sampler.keys(step))
    names = [run.collater.samples.name(index) for index in batch["sample"].tolist()]
    faults = {}
    for what, tensor in (("input", batch["images"]), ("target", batch.get("target"))):
        if tensor is not None:
            finite = tensor.isfinite().flatten(1).all(1).tolist()
            faults[what] = [name for name, good in zip(names, finite) if not good]
    shares = run.ranks.gathered((names, faults))
    files = list(dict.fromkeys(name for share, _ in shares for name in share))

    lines = [f"training diverged: {run.tally.skipped_in_a_row} updates in a row were not finite."]
    lines.append(f"At step {step}:")
    for what in faults:
        bad = [name for _, found in shares for name in found[what]]
        lines.append(
            f"  {what}: " + (f"not finite in {_some(bad, _MOST_FILES)}" if bad else "finite")
        )
    weights = run.trainer.weights()
    bad = [name for name, tensor in weights.items() if not tensor.isfinite().all()]
    largest = max(weights, key=lambda name: float(weights[name].abs().max()))
    state = f"finite, up to {float(weights[largest].abs().max()):.3g} in {largest}"
    lines.append(f"  parameters: {f'not finite in {_some(bad, _MOST_LAYERS)}' if bad else state}")
    loss = outcome.outputs[0]
    lines.append(f"  output: {'finite' if math.isfinite(loss) else 'not finite'} (loss {loss:.4g})")
    lines += _gradient_lines(outcome, list(norms))
    lines.append(f"  files in the batch: {_some(files, _MOST_FILES)}")
    saved = checkpoints_in(run.plan.request.output)
    lines.append(f"Last good checkpoint: {saved[-1] if saved else 'none yet'}")
    lines.append(
        "Resume with --precision fp32, or start from those weights with a lower --lr, a longer "
        "warm-up or --clip_grad. --debug finds the operator."
    )
    return "\n".join(lines)


def _gradient_lines(outcome: Outcome, norms: Sequence[float]) -> list[str]:
    if not outcome.layer_norms:
        return ["  gradient norms: this device does not report them"]
    layers = outcome.layer_norms
    ranked = sorted(layers, key=lambda n: -layers[n] if math.isfinite(layers[n]) else -math.inf)
    bad = sum(not math.isfinite(norm) for norm in layers.values())
    largest = ", ".join(f"{name} {layers[name]:.3g}" for name in ranked[:_MOST_LAYERS])
    return [
        f"  gradients: not finite in {bad} of {len(layers)} parameters",
        f"  recent gradient norms: {' '.join(f'{norm:.3g}' for norm in norms)}",
        f"  layers with the largest: {largest}",
    ]


def _some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
