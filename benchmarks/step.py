"""One training step of ViT-B/16 at 224: ours beside transformers' ViTMAE and timm's ViT.

Every contender gets the same batch size and precision, and does forward, backward and a fused
AdamW update. Ours is the trainer that `pretrain` and `finetune` use. A peer counts at the faster
of eager and compiled, and is handed normalised floats, where we normalise in the step.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import json
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.contest import Contender, compete, machine, peak_memory_mb
from ipumae.core.backends.choice import choose_device, make_backend
from ipumae.core.backends.native.allocator import keep_freed_memory
from ipumae.core.backends.protocol import Backend
from ipumae.core.planning.costs import training_flops
from ipumae.core.planning.plan import make_plan
from ipumae.core.training.assembly import assemble
from ipumae.core.training.splits import generated_splits
from ipumae.util.config.request import read_request
from ipumae.util.process.ranks import Ranks
from ipumae.util.tracking.recorder import Recorder

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PEERS = {"pretrain": "transformers", "finetune": "timm"}


def our_backend(task: str, args: argparse.Namespace, compiled: bool = False) -> Backend:
    flags = f"--config mae_base_{task} --generated_data --gradient_accumulation_count 1"
    flags += f" --device {args.device} --precision {args.precision} --batch_size {args.batch_size}"
    flags += f" --kernels {args.kernels}"
    flags += (
        " --num_workers 0"
        + (" --compile" if compiled else " --no_compile")
        + " --aa none" * (task == "finetune")
    )
    request, _ = choose_device(read_request(task, flags.split()))
    return make_backend(make_plan(request, args.device, 1), Ranks())


def one_round(step: Callable[[], object], args: argparse.Namespace) -> None:
    for _ in range(args.steps):
        step()
    if args.device == "cuda":
        torch.cuda.synchronize()


@contextlib.contextmanager
def ours(task: str, args: argparse.Namespace, compiled: bool) -> Iterator[Any]:
    keep_freed_memory()  # As the commands do.
    backend = our_backend(task, args, compiled)
    splits = generated_splits(backend.plan)
    splits = dataclasses.replace(splits, data=dataclasses.replace(splits.data, val=None))
    with backend.in_use():
        run = assemble(backend, splits, Recorder(), None)
        # Several batches, since the rows that drop path drops differ between them.
        loaded = [run.collater(run.sampler.keys(step)) for step in range(1, 6)]
        batches = itertools.cycle([{k: v.to(args.device) for k, v in b.items()} for b in loaded])
        step = lambda: run.trainer.step(next(batches), 1e-4, 1)  # noqa: E731
        yield partial(one_round, step, args), peak_memory_mb


@contextlib.contextmanager
def peer(task: str, args: argparse.Namespace, compiled: bool) -> Iterator[Any]:
    images = torch.randn(args.batch_size, 3, 224, 224, device=args.device)
    targets = torch.rand(args.batch_size, 1000, device=args.device).softmax(-1)
    if task == "pretrain":
        from transformers import ViTMAEConfig, ViTMAEForPreTraining

        model = ViTMAEForPreTraining(ViTMAEConfig(norm_pix_loss=True))
    else:
        import timm

        model = timm.create_model("vit_base_patch16_224", global_pool="avg", drop_path_rate=0.1)
    model.to(args.device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, weight_decay=0.05, fused=True)
    scaler = torch.amp.GradScaler(args.device, enabled=args.precision == "fp16")  # type: ignore[attr-defined]
    forward = torch.compile(model) if compiled else model

    def step() -> None:
        with torch.autocast(args.device, DTYPES[args.precision], args.precision != "fp32"):
            output = forward(images)
            loss = (
                output.loss
                if task == "pretrain"
                else torch.nn.functional.cross_entropy(output, targets)
            )
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    yield partial(one_round, step, args), peak_memory_mb


def matmul_peak(args: argparse.Namespace) -> float:
    """The best FLOP/s of a few seconds of large square matmuls."""
    side = 8192 if args.device == "cuda" else 2048
    matrix = torch.randn(side, side, device=args.device).to(DTYPES[args.precision])
    best, deadline = 0.0, time.perf_counter() + 3
    while (start := time.perf_counter()) < deadline:
        one_round(lambda: matrix @ matrix, args)
        best = max(best, 2 * side**3 * args.steps / (time.perf_counter() - start))
    return best


def measure(task: str, args: argparse.Namespace) -> dict[str, float]:
    contenders: dict[str, Contender] = {}
    for compiled in (False, True)[: 1 if args.no_compile else 2]:
        suffix = ", compiled" * compiled
        contenders[f"ipumae{suffix}"] = partial(ours, task, args, compiled)
        contenders[f"{PEERS[task]}{suffix}"] = partial(peer, task, args, compiled)
    before = matmul_peak(args)
    results = compete(contenders, args.rounds, warm_up=2)
    peak = max(before, matmul_peak(args))

    images, flops = args.batch_size * args.steps, training_flops(our_backend(task, args).plan.spec)
    assert flops
    best = max((r for n, r in results.items() if "ipumae" not in n), key=lambda r: r.rate(images))
    print(f"\n{task}: {flops / 1e9:.1f} GFLOP an image; matmul peak {peak / 1e9:.0f} GFLOP/s")
    print(f"{'':24}{'images/s, median (range)':28}{'ratio':8}{'of peak':9}peak memory")
    for name, result in results.items():
        rate = result.rate(images)
        print(
            f"{name:24}{result.describe(images):28}{rate / best.rate(images):<8.2f}"
            f"{rate * flops / peak:<9.0%}{result.peak_mb:,.0f} MB "
            f"({result.peak_mb / best.peak_mb:.2f})"
        )
    # A long run on a GPU compiles by default.
    default = results[
        "ipumae, compiled" if args.device == "cuda" and not args.no_compile else "ipumae"
    ]
    return {
        task: default.rate(images) / best.rate(images),
        f"{task}_memory": default.peak_mb / best.peak_mb,
    }


def profile(task: str, args: argparse.Namespace) -> None:
    """Each operator's own share of the time on the device."""
    with ours(task, args, args.device == "cuda" and not args.no_compile) as (work, _):
        work()
        work()
        with torch.profiler.profile() as recording:
            for _ in range(args.rounds):
                work()
    own_time = "self_device_time_total" if args.device == "cuda" else "self_cpu_time_total"
    operators = [x for x in recording.key_averages() if x.device_type.name == "CPU"]
    times = Counter({x.key: getattr(x, own_time) for x in operators})
    print(f"\n{task}")
    for name, spent in times.most_common(12):
        print(f"{spent / sum(times.values()):7.1%}  {name}")


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if has_gpu else "cpu")
    parser.add_argument("--precision", choices=("auto", *DTYPES), default="auto")
    parser.add_argument("--batch_size", type=int, default=128 if has_gpu else 16)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    parser.add_argument("--steps", type=int, default=20 if has_gpu else 1, help="steps in a turn")
    parser.add_argument("--no_compile", action="store_true", help="leave the compiled forms out")
    parser.add_argument("--kernels", choices=("auto", "torch"), default="auto", help="our flag")
    parser.add_argument(
        "--profile", action="store_true", help="only show where our step's time goes"
    )
    parser.add_argument("--json", action="store_true", help="end with our default's ratios as JSON")
    args = parser.parse_args()
    if args.profile and args.json:
        parser.error("--profile runs no peer, so --json has no ratios to give")
    backend = our_backend("pretrain", args)
    args.precision = backend.precision

    print(f"{machine()}; batch {args.batch_size}; ours on {backend.describe()}")
    if args.profile:
        for task in args.tasks:
            profile(task, args)
        return
    ratios = {name: value for task in args.tasks for name, value in measure(task, args).items()}
    if args.json:
        print(json.dumps(ratios))


if __name__ == "__main__":
    main()
