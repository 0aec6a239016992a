"""The feature pass that `fit` waits on, from JPEG files, beside a plain transformers loop.

Ours is the pass of `fit`, with an empty store: the whole summary, in the device's best precision.
The peer gives only the class token and the mean patch. It counts at the fastest of float32 and 16
bits, eager and compiled. Loading and compiling the networks is off the clock on both sides.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.contest import Contender, compete, machine, peak_memory_mb
from ipumae.core.backends.choice import choose_device
from ipumae.core.backends.native.allocator import keep_freed_memory
from ipumae.core.backends.native.processor import processor
from ipumae.core.fit.devices import Devices
from ipumae.core.weights import Weights, adapt, load_weights
from ipumae.util.config.request import request_from
from ipumae.util.data.opening import open_images
from ipumae.util.process.ranks import Ranks

WEIGHTS, SIDE = "facebook/dinov2-small", 224


@contextlib.contextmanager
def ours(folder: Path, device: str) -> Iterator[Any]:
    keep_freed_memory()  # As the commands do.
    start = load_weights(WEIGHTS)
    spec = start.spec.changed(pool="summary", input_size=(SIDE, SIDE), crop_pct=1.0)
    source = Weights(spec, adapt(start, spec, 0))
    request, _ = choose_device(
        request_from("finetune", {"data_path": str(folder), "device": device})
    )
    devices, samples = Devices(request, Ranks()), open_images(str(folder))
    draws = np.random.default_rng()

    def work() -> None:  # New keys, so that the store has none of them.
        keys = draws.integers(1 << 63, size=len(samples), dtype=np.uint64)
        assert devices.features(source, samples, keys, np.inf, 0).found.all()

    with tempfile.TemporaryDirectory() as store, devices.leading():
        os.environ["XDG_CACHE_HOME"] = store
        yield work, peak_memory_mb


@contextlib.contextmanager
def peer(folder: Path, device: str, dtype: torch.dtype, compiled: bool) -> Iterator[Any]:
    from transformers import AutoModel

    network = AutoModel.from_pretrained(WEIGHTS).eval().to(device, dtype)
    forward = torch.compile(network) if compiled else network
    batch, workers = (64, min(8, os.cpu_count() or 1)) if device == "cuda" else (8, 0)
    files: Any = sorted(folder.iterdir())
    loader = torch.utils.data.DataLoader(files, batch, num_workers=workers, collate_fn=_pixels)

    @torch.no_grad()
    def work() -> None:
        for pixels in loader:
            x = (pixels.to(device).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
            tokens = forward(x.to(dtype)).last_hidden_state.float()
            torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1).cpu()

    yield work, peak_memory_mb


def _pixels(files: list[Path]) -> torch.Tensor:
    pictures = (Image.open(file).convert("RGB").resize((SIDE, SIDE)) for file in files)
    return torch.from_numpy(np.stack(list(map(np.array, pictures))))


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path", type=Path, help="a folder with JPEG photos")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if has_gpu else "cpu")
    parser.add_argument("--images", type=int, default=4096 if has_gpu else 192, help="in a turn")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender takes")
    args = parser.parse_args()
    files = sorted(x for x in args.data_path.rglob("*") if x.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        parser.error(f"{args.data_path} holds no JPEG file")
    has_bf16 = args.device == "cuda" or processor().has_bf16
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, file in zip(range(args.images), itertools.cycle(files)):
            (folder / f"{number:05d}.jpg").symlink_to(file.resolve())
        contenders: dict[str, Contender] = {"ipumae": partial(ours, folder, args.device)}
        forms = [(torch.float32, False), (torch.bfloat16, False)][: 1 + has_bf16]
        for dtype, compiled in (*forms, (forms[-1][0], True)):
            title = f"transformers, {dtype}" + ", compiled" * compiled
            contenders[title] = partial(peer, folder, args.device, dtype, compiled)
        results = compete(contenders, args.rounds, warm_up=1)
    best = max(x.rate(args.images) for name, x in results.items() if name != "ipumae")
    print(f"{machine()}\n{'':42}{'images/s, median (range)':28}ratio")
    for title, result in results.items():
        print(f"{title:42}{result.describe(args.images):28}{result.rate(args.images) / best:.2f}")


if __name__ == "__main__":
    main()
