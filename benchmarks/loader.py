"""Images a second for each core, from files to batches: our loader beside torchvision and timm.

Both sides have the same number of workers, and the same images, batch size and augmentation.
Ours is the loader and collater that `pretrain` and `finetune` use. The decoded pack is measured
against the pre-training peer, which reads the files. `DataLoader` is our sampler and collater in
torch's loader, in place of our ring of shared memory.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Iterator

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.contest import Contender, compete, machine, peak_memory_mb
from ipumae.core.backends.choice import make_backend
from ipumae.core.models import outline
from ipumae.core.objectives import objective_for
from ipumae.core.planning.plan import make_plan
from ipumae.core.training.splits import open_splits
from ipumae.util.config.request import read_request
from ipumae.util.config.spec import IMAGENET_MEAN, IMAGENET_STD
from ipumae.util.data.batches.collate import TrainingCollater
from ipumae.util.data.batches.sampler import Sampler
from ipumae.util.data.images.reader import Reader
from ipumae.util.data.opening import open_data, open_images
from ipumae.util.data.pack.writer import write_pack
from ipumae.util.process.ranks import Ranks

CLASSES = 10


def one_round(open_batches: Any, args: argparse.Namespace) -> None:
    """A round starts its workers and ends them, so that none can load ahead off the clock."""
    with open_batches() as batches:
        count = sum(len(images) for images in batches)
    assert count == args.batches * args.batch_size


@contextlib.contextmanager
def ours(
    task: str, path: Path, args: argparse.Namespace, ring: bool = True, dali: bool = False
) -> Iterator[Any]:
    device = "cuda" if dali and torch.cuda.is_available() else "cpu"
    flags = f"--config mae_base_{task} --batch_size {args.batch_size} --val_split 0"
    flags += f" --device {device}" + " --dali" * dali
    flags += f" --gradient_accumulation_count 1 --num_workers {args.num_workers}"
    flags += " --no_fast_decode" * args.no_fast_decode
    request = read_request(task, [*flags.split(), "--data_path", str(path)])
    splits = open_splits(request)
    plan = make_plan(request, device, 1, None, splits.facts)
    s, samples, rows = plan.settings, splits.data.train, plan.batch.total
    reader = Reader(plan.spec.preprocessing, s.pixel_type or "uint8", s.max_pixels, s.fast_decode)
    fields = objective_for(request)(outline(plan.spec), plan, splits.data).fields
    collater = TrainingCollater(samples, reader, s, fields, rows)
    sampler = Sampler(s.seed, len(samples), rows, plan.schedule.steps_per_epoch, range(rows))
    sampler = dataclasses.replace(sampler, steps=range(1, args.batches + 1))
    backend = make_backend(plan, Ranks())

    @contextlib.contextmanager
    def open_batches() -> Iterator[Iterator[torch.Tensor]]:
        keys: Any = list(sampler.batches())
        stock: Any = torch.utils.data.DataLoader(
            keys, None, collate_fn=collater, num_workers=args.num_workers
        )
        loader = backend.loader(collater, sampler) if ring else contextlib.nullcontext(stock)
        with loader as batches:
            yield (batch["images"] for batch in batches)

    yield partial(one_round, open_batches, args), peak_memory_mb


@contextlib.contextmanager
def peer(task: str, path: Path, args: argparse.Namespace) -> Iterator[Any]:
    from timm.data import Mixup, create_transform
    from torchvision import datasets, transforms

    if task == "pretrain":
        bicubic = transforms.InterpolationMode.BICUBIC
        steps = [transforms.RandomResizedCrop(224, (0.2, 1.0), interpolation=bicubic)]
        steps += [transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        transform = transforms.Compose([*steps, transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
    else:
        policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
        transform = create_transform(
            224, True, interpolation="bicubic", color_jitter=None, **policy
        )
    mixup = Mixup(0.8, 1.0, num_classes=CLASSES) if task == "finetune" else lambda *pair: pair
    folder = datasets.ImageFolder(str(path), transform)
    order = torch.utils.data.RandomSampler(folder, num_samples=args.batches * args.batch_size)
    loader = torch.utils.data.DataLoader(
        folder, args.batch_size, sampler=order, num_workers=args.num_workers
    )

    def open_batches() -> Any:
        return contextlib.nullcontext(mixup(*batch)[0] for batch in loader)

    yield partial(one_round, open_batches, args), peak_memory_mb


def as_class_folders(data_path: str, folder: Path) -> Path:
    """Links under made-up classes, since ImageFolder and fine-tuning need some."""
    images = open_images(data_path)
    for index in range(len(images)):
        source = Path(images.name(index)).resolve()
        link = folder / str(index % CLASSES) / f"{index}{source.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_path", required=True, help="any folder of JPEG files")
    parser.add_argument("--num_workers", type=int, default=1)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--batches", type=int, default=24, help="batches in a turn")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    parser.add_argument("--no_fast_decode", action="store_true", help="decode JPEGs at full scale")
    parser.add_argument("--dali", action="store_true", help="add --dali, on a GPU if there is one")
    parser.add_argument("--json", action="store_true", help="end with the ratios as JSON")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        files = as_class_folders(args.data_path, Path(scratch, "files"))
        pack = Path(scratch, "pack")
        write_pack(pack, open_data(str(files), labelled=False), size=256, decoded=True)
        contenders: dict[str, Contender] = {
            "torchvision": partial(peer, "pretrain", files, args),
            "pretrain": partial(ours, "pretrain", files, args),
            "packed": partial(ours, "pretrain", pack, args),
            "DataLoader": partial(ours, "pretrain", files, args, False),
            "DataLoader, packed": partial(ours, "pretrain", pack, args, False),
            "timm": partial(peer, "finetune", files, args),
            "finetune": partial(ours, "finetune", files, args),
        }
        if args.dali:
            contenders["DALI"] = partial(ours, "pretrain", files, args, dali=True)
        results = compete(contenders, args.rounds, warm_up=1)

    images = args.batches * args.batch_size / max(1, args.num_workers)
    print(f"{machine()}, {args.num_workers} workers, batch {args.batch_size}")
    print(f"{'':12}{'ours, images/s a core':28}{'peer':40}ratio")
    ratios = {}
    for name, other in (
        ("pretrain", "torchvision"),
        ("finetune", "timm"),
        ("packed", "torchvision"),
    ):
        ratios[name] = results[name].rate(images) / results[other].rate(images)
        rival = f"{other} {results[other].describe(images)}"
        print(f"{name:12}{results[name].describe(images):28}{rival:40}{ratios[name]:.2f}")
    for name, other in (("pretrain", "DataLoader"), ("packed", "DataLoader, packed")):
        ratio = results[name].rate(images) / results[other].rate(images)
        rival = f"DataLoader {results[other].describe(images)}"
        print(f"{name:12}{results[name].describe(images):28}{rival:40}{ratio:.2f}")
    if args.dali:
        print(f"{'--dali':12}{results['DALI'].describe(images)}, with DALI's own threads beside")
    if args.json:
        print(json.dumps(ratios))


if __name__ == "__main__":
    main()
