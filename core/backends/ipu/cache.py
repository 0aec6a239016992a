"""Notes beside the executable cache, which say why a program is not in it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
from typing import Any, Iterator, Sequence

from torch import Tensor

from ....util.config.settings import tagged
from ....util.io.files import write_json
from ....util.io.run_folder import read_document
from ....util.tracking.log import ALOUD
from ...planning.plan import Plan
from .sdk import poptorch_module
from .staged import Staged

NOTES_VERSION = 1
_SHAPING_MODEL = "embed_dim depth num_heads patch_size input_size pool global_pool layer_scale"
_MOST_NAMED = 4
log = logging.getLogger("ipumae")


@contextlib.contextmanager
def cache_note(model: Staged, plan: Plan, inputs: Sequence[Tensor]) -> Iterator[None]:
    """Wraps a compilation, and logs why the cache lacks its program if it does."""
    if plan.settings.ipu_model:
        yield
        return
    facts = _facts(model, plan, inputs)
    name = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:20]
    path = plan.cache_dir / "notes" / f"{name}.json"
    if not path.exists():
        others = [read_document(x) for x in path.parent.glob("*.json")]
        reason = _reason(facts, [x for x in others if x.get("program") == facts["program"]])
        log.info(
            f"Compiling for {facts['program']}, which takes minutes. {plan.cache_dir} {reason}",
            extra=ALOUD,
        )
    yield
    if not path.exists():
        write_json(path, facts)


def _reason(facts: dict[str, Any], others: Sequence[dict[str, Any]]) -> str:
    if not others:
        return "has no such program. To use one that another host compiled, share a --cache_dir."
    changes = (
        [f"{name} {other.get(name)} (now {x})" for name, x in facts.items() if other.get(name) != x]
        for other in others
    )
    return f"has one for {', '.join(min(changes, key=len)[:_MOST_NAMED])}."


def _facts(model: Staged, plan: Plan, inputs: Sequence[Tensor]) -> dict[str, Any]:
    """What shapes a program, the most telling first, and as JSON reads it back."""
    names, spec = tagged("graph", *(["training_graph"] if model.training else [])), plan.spec.flat
    facts = {
        "format_version": NOTES_VERSION,
        "program": "training" if model.training else "inference",
        "PopTorch": poptorch_module().__version__,
        "POPLAR_ENGINE_OPTIONS": os.environ.get("POPLAR_ENGINE_OPTIONS"),
        "instances": plan.batch.loaders,
        "classes": len(spec.classes),
        **{name: getattr(spec, name) for name in _SHAPING_MODEL.split()},
        **{name: getattr(plan.settings, name) for name in names},
        "inputs": {name: x.shape[1:] for (name, _), x in zip(model.feeds, inputs)},
        "constants such as --smoothing": model.constants,
    }
    return json.loads(json.dumps(facts))
