"""A few updates of a small model on one device, compared with the same updates on the CPU."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import numpy as np
import torch

from ...util.config.request import read_request
from ...util.config.spec import BANK_SHELVES, ModelSpec
from ...util.data.batches.collate import TrainingCollater
from ...util.data.batches.sampler import Sampler
from ...util.data.generated import generated_data
from ...util.data.images.reader import Reader
from ...util.errors import Failure
from ...util.process.ranks import Ranks
from ...util.tracking.log import quietly
from ..backends.choice import choose_device
from ..backends.optimizers import optimizer_options
from ..backends.protocol import Tensors
from ..features.banks import bank_of, with_bank
from ..features.frozen_model import FrozenModel
from ..models import build
from ..planning.plan import GENERATED_BATCHES, Plan, make_plan
from ..training import preflight
from ..training.assembly import seeded_objective
from ..training.splits import generated_splits
from ..weights import Weights, load_weights, save_weights

STEPS = 4
# The learning rate falls at every update, and the epsilon keeps Adam from magnifying rounding.
_RECIPE = (
    f"--generated_data --epochs 1 --epoch_fraction {STEPS / GENERATED_BATCHES} --lr 3e-3 "
    "--sched linear --warmup_steps 0 --opt_eps 1e-6 --layer_decay 0.75 --clip_grad 1 "
    "--drop_path 0.1 --print_freq 1"
)
_TASKS = {"pretrain": "", "finetune": "--nb_classes 4 --mixup 0.8"}
ONE_MICRO_BATCH = "no accumulation"
#: What PopART compiles otherwise than the two tasks: the task and its flags. START stands for a
#: classifier with LayerScale.
VARIANTS = {
    "no clipping": ("pretrain", "--clip_grad none"),
    "LayerScale": ("finetune", "--finetune START"),
    ONE_MICRO_BATCH: ("finetune", "--finetune START"),
    "LoRA": ("finetune", "--finetune START --lora_rank 2"),
    "a teacher": ("finetune", "--teacher START"),
    "a gather": ("pretrain", "--contrast_weight 0.1"),
}


@dataclass(frozen=True)
class Trace:
    losses: list[float]
    weights: Tensors
    validation_loss: float | None = None
    #: Each update's. They tell a record that was kept from one that was made again.
    speeds: Sequence[float] = ()


@dataclass(frozen=True)
class Gap:
    #: The largest relative difference of a training loss or the validation loss.
    loss: float
    #: The distance between the final weights, over the distance that training moved them.
    weights: float

    def is_within(self, limit: Gap) -> bool:
        return self.loss <= limit.loss and self.weights <= limit.weights


#: By the bits of the precision.
TOLERANCES = {32: Gap(loss=1e-3, weights=0.02), 16: Gap(loss=3e-2, weights=0.3)}


class Reference:
    """A task trained on the CPU in float32, with a whole batch in each pass."""

    def __init__(
        self, task: str, folder: Path, ranks: Ranks, replicas: int, ipus: int, more: str = ""
    ) -> None:
        """The model and the batch are the least that `replicas` pipelines of `ipus` can run."""
        self.task, self.folder, self.ranks, self.runs = task, folder, ranks, 0
        # Each replica's share divides into micro-batches of 7 or of 2. A pipeline of n stages
        # needs 2n - 1 of the latter.
        rows = 14 * max(2, replicas) * math.ceil((2 * ipus - 1) / 7)
        sizes = f"--depth {max(2, ipus)} --global_batch_size {rows}"
        self.argv = f"--config tiny_{task} {_RECIPE} {_TASKS[task]} {sizes}".split()
        flags = f"--device cpu --precision fp32 --batch_size {rows} --num_workers 0".split()
        spec = make_plan(read_request(task, [*self.argv, *flags]), "cpu", 1).spec
        path = folder / "start.safetensors"
        scaled = spec.changed(layer_scale=True)
        start = Weights(scaled, build(scaled, seed=0).state_dict())
        if "START" in more:
            start.tensors["head.weight"].normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
            ranks.on_rank_0(lambda: save_weights(path, start))
        self.argv += [str(path) if word == "START" else word for word in more.split()]
        if "--contrast_weight" in more:  # One micro-batch of two from each replica.
            self.argv += ["--contrast_pool", str(2 * replicas)]
            flags += ["--batch_size", str(2 * replicas)]
        source = scaled if "--finetune" in more else None
        self.plan = make_plan(read_request(task, [*self.argv, *flags]), "cpu", 1, source)
        self.start = (
            start.tensors if source else build(spec, seed=self.plan.settings.seed).state_dict()
        )
        # Under a launcher, the command would use every rank.
        self.trace = self.train(flags) if ranks.size == 1 else plain_trace(self.plan, self.start)

    def new_output(self) -> Path:
        self.runs += 1
        return self.folder / f"{self.task}-{self.runs}"

    def arguments(self, flags: Sequence[str], output: Path) -> list[str]:
        return [*self.argv, *flags, "--output", str(output)]

    def train(self, flags: Sequence[str], output: Path | None = None) -> Trace:
        """The whole command, so that the loader, the validation and the saving are checked too."""
        output = output or self.new_output()
        run_quietly(self.task, self.arguments(flags, output))
        return self.ranks.on_rank_0(lambda: read_trace(output))

    def gap(self, other: Trace) -> Gap:
        ours = self.trace
        if len(other.losses) != STEPS:
            raise Failure(f"the run recorded {len(other.losses)} updates, not {STEPS}.")
        pairs = list(zip(ours.losses, other.losses))
        if ours.validation_loss is not None and other.validation_loss is not None:
            pairs.append((ours.validation_loss, other.validation_loss))
        wanted, found = torch.tensor(pairs, dtype=torch.float64).unbind(1)
        moved = _distance(self.start, ours.weights)
        return Gap(
            loss=float((found / wanted - 1).abs().max()),
            weights=_distance(other.weights, ours.weights) / moved if moved else math.inf,
        )


def feature_gap(flags: Sequence[str], ranks: Ranks, attention_pool: bool) -> float:
    """How far a device's summary is from the CPU's, as a share of its size."""
    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 8, "input_size": (32, 32)}
    spec = ModelSpec.of(
        "classifier", **sizes, attention_pool=attention_pool, global_pool=False, pool="summary"
    )
    source, images = Weights(spec, build(spec).state_dict()), generated_data(spec, 16, 1).train

    def model(weights: Weights, argv: Sequence[str]) -> FrozenModel:
        request, _ = choose_device(read_request("finetune", argv))
        return FrozenModel(request, ranks, weights)

    with quietly():
        tokens = model(source, ["--device", "cpu"]).bank_tokens(images)
        shelves = np.arange(len(tokens)) % BANK_SHELVES
        source = with_bank(source, bank_of(tokens, shelves, spec.vit.bank_blocks, 4))
        # The place of the oddest patch is left out, since rounding may move it.
        wanted, found = (
            model(source, argv).features(images)[:, :-2] for argv in (["--device", "cpu"], flags)
        )
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def run_quietly(task: str, argv: Sequence[str]) -> None:
    with quietly():
        code = preflight.main(task, argv)
    if code:  # A stop signal.
        raise SystemExit(code)


def read_trace(output: Path) -> Trace:
    records = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))
    updates, scores = ([r for r in records if r["event"] == kind] for kind in ("train", "eval"))
    *losses, validation = (
        math.nan if r["loss"] is None else r["loss"] for r in (*updates, scores[-1])
    )
    weights = load_weights(str(output / "model.safetensors")).tensors
    return Trace(losses, weights, validation, [r["images_per_s"] for r in updates])


def plain_trace(plan: Plan, start: Tensors) -> Trace:
    """A textbook loop: no backend, no tuned kernel, and torch's own clipping and AdamW."""
    s, spec, rows = plan.settings, plan.spec, plan.batch.total
    data = generated_splits(plan).data
    objective = seeded_objective(plan, data, {name: x.clone() for name, x in start.items()})
    collater = TrainingCollater(data.train, Reader(spec.preprocessing), s, objective.fields, rows)
    sampler = Sampler(s.seed, len(data.train), rows, plan.schedule.steps_per_epoch, range(rows))
    (declared,), trainable = objective.optimizers(), objective.trainable()
    optimizer = torch.optim.AdamW(declared.groups(trainable), **optimizer_options(s))
    losses = []
    for step in range(1, STEPS + 1):
        batch = collater(sampler.keys(step))
        parts = zip(*(values.split(plan.batch.micro) for values in batch.values()))
        loss = torch.stack([objective(dict(zip(batch, part)))[0] for part in parts]).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable.values(), s.clip_grad or math.inf)
        declared.set_rate(optimizer.param_groups, plan.schedule.rate(step), step)
        optimizer.step()
        losses.append(loss.item())
    return Trace(losses, objective.published(objective.network.state_dict()))


def _distance(first: Tensors, second: Tensors) -> float:
    return math.sqrt(sum(float((first[name] - second[name]).square().sum()) for name in second))
