"""The pass that `label` and `fit` wait on, from JPEG files, beside transformers and onnxruntime.

Ours has an empty store, and does all that those commands do for an image: its digest, thumbnail,
summary and oddest patches, and for `fit` the digest of its pixels. The peers give only the class
token and the mean patch. The fastest of them counts. Loading and compiling the networks, and making
the bank, are off the clock.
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
from ipumae.core.backends.native.allocator import keep_freed_memory
from ipumae.core.backends.native.evaluator import NativeEvaluator
from ipumae.core.backends.native.processor import processor
from ipumae.core.features.evidence import Images
from ipumae.core.features.thumbnails import thumbnails
from ipumae.core.labelling.source import Source, on_one_device
from ipumae.core.training.splits import facts_of
from ipumae.core.weights import Weights, adapt, export_weights, load_weights
from ipumae.util.config.request import request_from
from ipumae.util.data.codecs.kept_decodes import keeping_decodes
from ipumae.util.data.dataset import DataSet
from ipumae.util.data.opening import open_images

WEIGHTS, SIDE = "facebook/dinov2-small", 224


@contextlib.contextmanager
def ours(folder: Path, device: str, form: str) -> Iterator[Any]:
    keep_freed_memory()  # As the commands do.
    start, samples = load_weights(WEIGHTS), open_images(str(folder))
    flags = {"data_path": str(folder), "device": device}
    request = on_one_device(request_from("finetune", flags), "label")
    facts = facts_of(request.settings, DataSet(samples, None, None, ()), None)
    source = Source(start, request, facts)

    def work() -> None:
        for path in Path(store).rglob("*.features"):
            path.unlink()
        with keeping_decodes():
            images = Images.of(samples, np.arange(len(samples)))
            if form == "fit":
                thumbnails(samples, images.digests, source.reader.spec)
                assert images.pixel_digests.all()
            assert source.look_at(samples, images.digests)[2].all()

    with tempfile.TemporaryDirectory() as store, source.devices.leading():
        os.environ["XDG_CACHE_HOME"] = store
        if form != "no bank":
            source.settle(samples)
        if form == "no network":
            zeros = torch.zeros(1, source.weights.spec.pooled_width)
            NativeEvaluator._pass = lambda _, inputs: zeros.expand(len(inputs["images"]), -1)  # type: ignore[method-assign,assignment]
        yield work, peak_memory_mb


@contextlib.contextmanager
def onnx_peer(folder: Path) -> Iterator[Any]:
    import onnxruntime

    start, files = load_weights(WEIGHTS), sorted(folder.iterdir())
    spec = start.spec.changed(input_size=(SIDE, SIDE))
    with tempfile.TemporaryDirectory() as scratch:
        export_weights(Weights(spec, adapt(start, spec, 0)), "onnx", Path(scratch))
        session = onnxruntime.InferenceSession(f"{scratch}/model.onnx")

    def work() -> None:
        for first in range(0, len(files), 8):
            x = (_pixels(files[first : first + 8]).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
            session.run(None, {"pixel_values": x.contiguous().numpy()})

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


def as_a_phones(file: Path, rng: np.random.Generator) -> Image.Image:
    """Enlarged to 12 megapixels, with a sensor's noise. Its JPEG has about 3 MB."""
    pixels = np.asarray(Image.open(file).convert("RGB").resize((4000, 3000)))
    return Image.fromarray(pixels.clip(0, 239) + rng.integers(0, 16, (3000, 4000, 1), np.uint8))


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path", type=Path, help="a folder with JPEG photos")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if has_gpu else "cpu")
    parser.add_argument("--images", type=int, default=4096 if has_gpu else 192, help="in a turn")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender takes")
    parser.add_argument("--large", action="store_true", help="enlarge the photos to 12 megapixels")
    parser.add_argument("--eager", action="store_true", help="leave the compiled peer out")
    args = parser.parse_args()
    files = sorted(x for x in args.data_path.rglob("*") if x.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        parser.error(f"{args.data_path} holds no JPEG file")
    has_bf16 = args.device == "cuda" or processor().has_bf16
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rng = np.random.default_rng(0)
        for number, file in zip(range(args.images), itertools.cycle(files)):
            path = folder / f"{number:05d}.jpg"
            if args.large:
                as_a_phones(file, rng).save(path, quality=85)
            else:  # Bytes after the end make each file another.
                path.write_bytes(file.read_bytes() + bytes(number))
        contenders: dict[str, Contender] = {
            f"ipumae, {form}": partial(ours, folder, args.device, form)
            for form in ("label", "fit", "no network" if args.large else "no bank")
        }
        if args.device == "cpu":
            contenders["onnxruntime"] = partial(onnx_peer, folder)
        forms = [(torch.float32, False), (torch.bfloat16, False)][: 1 + has_bf16]
        for dtype, compiled in forms + [(forms[-1][0], True)] * (not args.eager):
            title = f"transformers, {dtype}" + ", compiled" * compiled
            contenders[title] = partial(peer, folder, args.device, dtype, compiled)
        results = compete(contenders, args.rounds, warm_up=1)
    best = max(x.rate(args.images) for name, x in results.items() if "ipumae" not in name)
    print(f"{machine()}\n{'':42}{'images/s, median (range)':28}ratio")
    for title, result in results.items():
        print(f"{title:42}{result.describe(args.images):28}{result.rate(args.images) / best:.2f}")


if __name__ == "__main__":
    main()
