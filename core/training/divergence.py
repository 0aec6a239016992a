"""Saying what went wrong when a run diverges."""

from __future__ import annotations

import contextlib
import math
from typing import Sequence, Tuple

from ...util.data.strings import some
from ...util.errors import Diverged, Failure
from ...util.io.run_folder import checkpoints_in
from ..backends.protocol import Outcome, Tensors
from .state import Run

History = Sequence[Tuple[int, Outcome]]
_MOST_FILES, _MOST_LAYERS = 16, 5


def explain_divergence(run: Run, step: int, outcome: Outcome, applied: History) -> str:
    """Every rank takes part. The batch is loaded again, since it depends only on the step."""
    batch = run.collater(run.sampler.keys(step))
    names = [run.collater.samples.name(index) for index in batch["sample"].tolist()]
    faults = {}
    for what, tensor in {"input": batch["images"], **batch}.items():
        if what == "input" or (what != "images" and tensor.is_floating_point()):
            finite = tensor.isfinite().reshape(len(names), -1).all(1).tolist()
            faults[what] = [name for name, good in zip(names, finite) if not good]
    shares = run.ranks.gathered((names, faults))
    files = list(dict.fromkeys(name for share, _ in shares for name in share))

    lines = [f"training diverged: {run.tally.skipped_in_a_row} updates in a row were not finite."]
    lines.append(f"At step {step}:")
    for what in faults:
        bad = [name for _, found in shares for name in found[what]]
        lines.append(
            f"  {what}: " + (f"not finite in {some(bad, _MOST_FILES)}" if bad else "finite")
        )
    weights = run.trainer.weights()
    bad = [name for name, tensor in weights.items() if not tensor.isfinite().all()]
    largest = max(run.objective.trainable(), key=lambda name: float(weights[name].abs().max()))
    state = f"finite, up to {float(weights[largest].abs().max()):.3g} in {largest}"
    lines.append(f"  parameters: {f'not finite in {some(bad, _MOST_LAYERS)}' if bad else state}")
    loss = outcome.outputs[0]
    lines.append(f"  output: {'finite' if math.isfinite(loss) else 'not finite'} (loss {loss:.4g})")
    lines += _gradient_lines(step, outcome, applied)
    lines.append(f"  files in the batch: {some(files, _MOST_FILES)}")
    return "\n".join([*lines, _way_on(run)])


def refuse_non_finite(run: Run, tensors: Tensors) -> None:
    """A finite gradient can still take a weight, or the optimizer's state, out of range."""
    # The sum is much quicker, but may itself overflow.
    bad = [n for n, x in tensors.items() if not (x.sum().isfinite() or x.isfinite().all())]
    if bad:
        raise Diverged(
            f"training diverged, and step {run.tally.step} was not saved.\n  parameters: not "
            f"finite in {some(bad, _MOST_LAYERS)}\n{_way_on(run)}"
        ).shared()


def _way_on(run: Run) -> str:
    with contextlib.suppress(Failure):
        run.recorder.writer.wait()
    saved = checkpoints_in(run.plan.request.output)
    wider = "" if run.backend.precision == "fp32" else " Or resume with --precision fp32."
    return (
        f"Last good checkpoint: {saved[-1] if saved else 'none yet'}\nStart a new run with a lower "
        f"--lr, a longer warm-up or --clip_grad.{wider} --debug finds the operator."
    )


def _gradient_lines(step: int, outcome: Outcome, applied: History) -> list[str]:
    """NaN spreads to every layer below it, so the last finite update often tells more."""
    if not outcome.layer_norms:
        return ["  gradient norms: this device does not report them"]
    bad = [name for name, norm in outcome.layer_norms.items() if not math.isfinite(norm)]
    recent = ", ".join(f"{x.grad_norm:.3g} at {n}" for n, x in [*applied, (step, outcome)])
    if bad and applied:
        step, outcome = applied[-1]
    layers = outcome.layer_norms
    ranked = sorted(layers, key=lambda n: -layers[n] if math.isfinite(layers[n]) else -math.inf)
    largest = ", ".join(f"{name} {layers[name]:.3g}" for name in ranked[:_MOST_LAYERS])
    return [
        f"  gradients: {f'not finite in {some(bad[::-1], _MOST_LAYERS)}' if bad else 'finite'}",
        f"  recent gradient norms, by step: {recent}",
        f"  layers with the largest, at step {step}: {largest}",
    ]
