"""The checks that `doctor` makes of each device."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import socket
import subprocess
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from typing import Callable, Sequence, Tuple

from ...util.config import rules
from ...util.config.devices import traits_of
from ...util.config.recipes import named_recipes
from ...util.config.request import read_request
from ...util.errors import Failure
from ...util.io.run_folder import read_document
from ...util.process.ranks import Ranks
from ...util.tracking.log import quietly
from .agreement import (
    ONE_MICRO_BATCH,
    STEPS,
    TOLERANCES,
    VARIANTS,
    Reference,
    Trace,
    feature_gap,
    plain_trace,
    read_trace,
    run_quietly,
)
from .bug_report import BugReport
from .speed import measure_speed, write_photos

#: Whether it passed, and what was found.
Verdict = Tuple[bool, str]
_CHILD_SECONDS = 1800
_COMPILED = (".popef", ".cubin", ".so")
#: Graphcore's ViT-B takes long to compile, so the IPU times it only with --recipe.
_TIMED = {
    "cpu": "--model mae_vit_tiny_patch16 --decoder_embed_dim 128 --decoder_depth 1 --batch_size 8",
    "cuda": "--model mae_vit_base_patch16 --batch_size 32 --global_batch_size {rows}",
    "ipu": "--model mae_vit_tiny_patch16 --half --batch_size 4 --global_batch_size {rows}",
}


@dataclasses.dataclass(frozen=True)
class Target:
    """A device, and the ways to train on it."""

    device: str
    #: What puts the small model on it, in float32.
    flags: str
    #: The flags of its 16-bit type, if it has a fast one.
    half: str = ""
    #: How many chips there are.
    count: int = 1
    #: The layout that a launcher dictates.
    replicas: int = 1
    ipus: int = 1
    is_launched: bool = False

    @property
    def compiles_programs(self) -> bool:
        return traits_of(self.device).compiles_programs


class Acceptance:
    """Each public method is one of `doctor --checks`. Every rank makes every call."""

    def __init__(self, report: BugReport, folder: Path, ranks: Ranks) -> None:
        self.report, self.folder, self.ranks = report, folder, ranks
        self.references: dict[tuple[str, int, int, str], Reference] = {}

    def agreement(self, target: Target) -> None:
        def compare(task: str, flags: str | None, bits: int) -> Verdict:
            reference = self._reference(task, target)
            if flags is None:
                return _agrees(reference, plain_trace(reference.plan, reference.start))
            return _agrees(reference, reference.train([*self._flags(target), *flags.split()]), bits)

        ways: list[tuple[str, str | None, int]] = [("fp32", "", 32)]
        if target.half:
            ways.append(("16 bits", target.half, 16))
        if target.device == "cpu" and self.ranks.size == 1:
            ways.append(("a textbook loop", None, 32))
        for task in ("pretrain", "finetune"):
            for name, flags, bits in ways:
                self._check(target, f"{task}, {name}", partial(compare, task, flags, bits))

    def variants(self, target: Target) -> None:
        def compare(name: str, task: str, more: str) -> Verdict:
            replicas = target.replicas if target.is_launched else 2 if target.count >= 2 else 1
            reference = self._reference(task, dataclasses.replace(target, replicas=replicas), more)
            flags = target.half
            if not target.is_launched:  # Replicas of one IPU each have a schedule of their own.
                is_pipelined = target.count >= 4 and "clip" not in more and name != ONE_MICRO_BATCH
                flags += f" --replica {replicas} --ipus {1 + is_pipelined}"
            if name == ONE_MICRO_BATCH:
                flags += f" --batch_size {reference.plan.batch.total // replicas}"
            return _agrees(reference, reference.train([*self._flags(target), *flags.split()]), 16)

        def summarise(attention_pool: bool) -> Verdict:
            flags = [*self._flags(target), *target.half.split()]
            gap = feature_gap(flags, self.ranks, attention_pool)
            return gap <= TOLERANCES[16].loss, f"features {gap:.1e}"

        for name, (task, more) in VARIANTS.items():
            # A launcher's pipeline must accumulate.
            if not (name == ONE_MICRO_BATCH and target.is_launched and target.ipus > 1):
                self._check(target, f"{name}, 16 bits", partial(compare, name, task, more))
        for name, pools in (("a summary", False), ("an attention pool", True)):
            if not target.is_launched:
                self._check(target, f"{name}, 16 bits", partial(summarise, pools))

    def resume(self, target: Target) -> None:
        def stop_and_go_on() -> Verdict:
            reference, flags = self._reference("pretrain", target), self._flags(target)
            output, half = reference.new_output(), STEPS // 2
            before = reference.train([*flags, "--max_steps", str(half)], output)
            after = reference.train(flags, output)
            if after.speeds[:half] != before.speeds:
                return False, "the run started again from its first update"
            return _agrees(reference, after)

        self._check(target, "stop and resume", stop_and_go_on)

    def cache(self, target: Target) -> None:
        def compile_twice() -> Verdict:
            reference, cache = self._reference("pretrain", target), self.folder / target.device
            flags = [*target.flags.split(), "--cache_dir", str(cache)]
            first, second = reference.new_output(), reference.new_output()
            began = time.monotonic()
            if target.compiles_programs:  # Offline, as on a host that has no IPU.
                run_quietly("pretrain", reference.arguments([*flags, "--compile_only"], first))
            else:  # In new processes, since torch also keeps compiled code in memory.
                _pretrain([sys.executable], reference.arguments([*flags, "--compile"], first))
            stored, cold = _compiled_files(cache), time.monotonic() - began
            if target.compiles_programs:
                run_quietly("pretrain", reference.arguments(flags, second))
            else:
                _pretrain([sys.executable], reference.arguments([*flags, "--compile"], second))
            warm = time.monotonic() - began - cold
            if not stored or _compiled_files(cache) != stored:
                return False, "the second run compiled again" if stored else "nothing was cached"
            passed, gap = _agrees(reference, read_trace(second))
            return passed, f"{gap}; {cold:.0f} s cold, {warm:.0f} s warm"

        self._check(target, "the compile cache", compile_twice)

    def launcher(self, target: Target) -> None:
        def two_ranks(launcher: Sequence[str]) -> Verdict:
            reference = self._reference("pretrain", target)
            output = reference.new_output()
            _pretrain(launcher, reference.arguments(self._flags(target), output))
            if read_document(output / "plan.json").get("replicas") != 2:
                return False, "the two processes did not join one job"
            return _agrees(reference, read_trace(output))

        for name, launcher in _launchers(target).items():
            if isinstance(launcher, str):
                self.report.fact(target.device, f"{name} is not tried: {launcher}")
            else:
                self._check(target, f"two ranks under {name}", partial(two_ranks, launcher))

    def recipe(self, target: Target, name: str) -> None:
        def compile_it() -> Verdict:
            began, output = time.monotonic(), self.folder / f"{target.device}-recipe"
            flags = ["--config", name, "--device", target.device, "--compile_only"]
            run_quietly(recipe_task(name), [*flags, "--output", str(output)])
            return True, f"{time.monotonic() - began:.0f} s"

        self._check(target, f"compiling {name}", compile_it)

    def speed(self, target: Target, recipe: str | None, data_path: str | None) -> None:
        def measure() -> Verdict:
            task, photos = recipe_task(recipe) if recipe else "pretrain", self.folder / "photos"
            timed = _TIMED[target.device].format(rows=128 * target.replicas)
            flags = ["--config", recipe] if recipe else [*timed.split(), "--input_size", "224"]
            if not data_path:
                self.ranks.on_rank_0(lambda: write_photos(photos))
            flags += ["--device", target.device, "--data_path", data_path or str(photos)]
            with quietly():
                request = read_request(task, [*flags, "--output", str(self.folder / "speed")])
                speed = measure_speed(rules.consistent(request), self.ranks)
            images = "your images" if data_path else "generated JPEG files"
            return True, f"{speed}\n{'':<12}({speed.setting}, on {images})"

        self._check(target, "speed", measure)

    def _flags(self, target: Target) -> list[str]:
        cache = ["--cache_dir", str(self.folder / "cache")] if target.compiles_programs else []
        return [*target.flags.split(), *cache]

    def _reference(self, task: str, target: Target, more: str = "") -> Reference:
        key = (task, target.replicas, target.ipus, more)
        if key not in self.references:
            folder = self.folder / f"runs-{len(self.references)}"
            self.references[key] = Reference(task, folder, self.ranks, *key[1:])
        return self.references[key]

    def _check(self, target: Target, title: str, check: Callable[[], Verdict]) -> None:
        """One fault must not hide the other results."""
        try:
            self.report.verdict(target.device, title, *check())
        except Exception as error:
            text = str(error) if isinstance(error, Failure) else repr(error)
            self.report.verdict(target.device, title, False, text, traceback.format_exc())
            if self.ranks.size > 1 and not getattr(error, "on_all_ranks", False):
                raise  # The other ranks are still inside this check.


def recipe_task(name: str) -> str:
    recipe = named_recipes()[name]
    return str(recipe.get("task") or recipe_task(recipe["base"]))


def _agrees(reference: Reference, trace: Trace, bits: int = 32) -> Verdict:
    gap = reference.gap(trace)
    return gap.is_within(TOLERANCES[bits]), f"losses {gap.loss:.1e}, weights {gap.weights:.1e}"


def _compiled_files(cache: Path) -> dict[Path, int]:
    return {x: x.stat().st_mtime_ns for x in cache.rglob("*") if x.suffix in _COMPILED}


def _launchers(target: Target) -> dict[str, list[str] | str]:
    """What starts two Pythons on this host; or why a launcher is not tried."""
    if target.device == "ipu":
        if target.count < 4 or not shutil.which("poprun"):
            return {"poprun": "it needs 4 IPUs" if target.count < 4 else "it is not on the PATH"}
        layout = "--num-instances=2 --num-replicas=2 --ipus-per-replica=2"
        untouched = "--update-partition=no --remove-partition=no"
        return {"poprun": [*f"poprun {layout} {untouched}".split(), sys.executable]}
    if target.device == "cuda" and target.count < 2:
        return {"a launcher": "it needs 2 GPUs"}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"--master_addr 127.0.0.1 --master_port {probe.getsockname()[1]}"
    torchrun = f"-m torch.distributed.run --nproc_per_node 2 {address}"
    found: dict[str, list[str] | str] = {"torchrun": [sys.executable, *torchrun.split()]}
    if shutil.which("mpirun"):
        found["mpirun"] = ["mpirun", "-n", "2", "-host", "localhost:2", sys.executable]
        if os.geteuid() == 0 and not os.environ.get("OMPI_ALLOW_RUN_AS_ROOT"):
            found["mpirun"] = "Open MPI refuses to run as root"
    return found


def _pretrain(launcher: Sequence[str], argv: Sequence[str]) -> None:
    """In other processes, which find this copy of ipumae whether or not it is installed."""
    home = Path(sys.modules["ipumae"].__file__ or "").parent
    home = home if (home / "ipumae.py").exists() else home.parent
    search_path = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [*launcher, "-m", "ipumae", "pretrain", *argv],
        env={**os.environ, "PYTHONPATH": search_path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as child:
        said = f"error: it had not ended after {_CHILD_SECONDS} seconds."
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                said = child.communicate(timeout=_CHILD_SECONDS)[0]
        finally:
            child.terminate()  # A launcher passes this on to its ranks, as it could not a kill.
    if child.returncode:
        lines = said.strip().splitlines()
        cause = next((x for x in lines if "error: " in x.lower()), lines[-1] if lines else "")
        raise Failure(f"exit code {child.returncode}. {cause}") from RuntimeError(said)
