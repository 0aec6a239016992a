"""`ipumae doctor`: what this machine can run, and whether each device agrees with the CPU."""

from __future__ import annotations

import os
import platform
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ...util.config.batch import usable_cores
from ...util.config.fields import setting
from ...util.config.flags import parse
from ...util.errors import Failure, UserError
from ...util.process.launch import Launch
from ..backends.installed import NO_POPTORCH, has_poptorch, is_installed

if TYPE_CHECKING:
    from ..workflows.selfcheck import Reference

_PACKAGES = ("torch", "torchvision", "timm", "numpy", "pillow", "safetensors")


@dataclass(frozen=True)
class DoctorSettings:
    """Doctor."""

    device: str = setting(
        "auto",
        "check only this device; auto is every one that is found",
        choices=("auto", "ipu", "ipu_model", "cuda", "cpu"),
    )


@dataclass(frozen=True)
class Trial:
    device: str
    name: str
    bits: int
    #: None is the textbook loop.
    flags: str | None


def main(argv: list[str]) -> int:
    job = "Report the software and the devices, and train a small model on each, beside the CPU."
    asked = parse(DoctorSettings, argv, "doctor", job).device
    if Launch.detect().size > 1:
        raise UserError("doctor checks one process's devices. Start it without a launcher.")
    _report_host()
    trials = [*_cpu_trials(), *_cuda_trials()]
    ipu_trials, sdk_is_sound = _ipu_trials()
    trials = [trial for trial in trials + ipu_trials if asked in ("auto", trial.device)]
    if not trials:
        lacking = asked != "cuda" and not has_poptorch()
        raise UserError(NO_POPTORCH if lacking else f"--device {asked}: none was found; see above.")
    failures = _run(trials) + (asked == "auto" and not sdk_is_sound)
    print(f"\n{failures} of the checks FAILED." if failures else "\nAll checks passed.")
    return 1 if failures else 0


def _line(label: str, text: str) -> None:
    print(f"{label:<12}{text}", flush=True)


def _report_host() -> None:
    from importlib import metadata

    def version(name: str) -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return "missing"

    _line("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _line("Packages", ", ".join(f"{name} {version(name)}" for name in _PACKAGES))
    launchers = [name for name in ("poprun", "mpirun", "srun") if shutil.which(name)]
    _line("Launchers", ", ".join(launchers) or "none of poprun, mpirun and srun is on the PATH")
    if os.path.isdir("/dev/shm"):
        _line("/dev/shm", f"{shutil.disk_usage('/dev/shm').free / 1e9:.1f} GB free")


def _cpu_trials() -> list[Trial]:
    from ...util.config.request import Request
    from ...util.config.settings import Settings
    from ..backends.native.runtime import Runtime

    best = Runtime.of(Request("pretrain", Settings(device="cpu")), 0).precision
    _line("CPU", f"{usable_cores()} cores; computes in {best} by default")
    split = "--device cpu --batch_size 7 --num_workers 1 --precision"
    trials = [
        Trial("cpu", "a textbook loop, fp32", 32, None),
        Trial("cpu", "accumulation and a worker, fp32", 32, f"{split} fp32"),
    ]
    return trials + [Trial("cpu", best, 16, f"{split} {best}")] * (best != "fp32")


def _cuda_trials() -> list[Trial]:
    import torch

    if not torch.cuda.is_available():
        _line("CUDA", "no GPU found" if torch.version.cuda else "this torch is built without it")
        return []
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    _line("CUDA", f"{torch.version.cuda}: {', '.join(names)}")
    flags = "--device cuda --batch_size 7 --num_workers 1"
    return [
        Trial("cuda", "fp32", 32, f"{flags} --precision fp32"),
        Trial("cuda", "half", 16, f"{flags} --half"),
    ]


def _ipu_trials() -> tuple[list[Trial], bool]:
    """Also whether all is well with the SDK, which it is when there is none."""
    from ..backends.ipu import sdk

    enabled = os.environ.get("POPLAR_SDK_ENABLED")
    _line("Poplar SDK", enabled or "not enabled in this shell")
    if not has_poptorch():
        missing = "FAILED: the SDK is enabled, but its wheel is not installed. Use ./run."
        _line("PopTorch", missing if enabled else "not installed, so no IPU can be used")
        return [], not enabled
    try:
        version = sdk.poptorch_module().__version__
    except UserError as error:
        _line("PopTorch", f"FAILED: {error}")
        return [], False
    _line("PopTorch", f"{version}, {'with' if is_installed('popdist') else 'without'} popdist")
    present = sdk.ipus_present()
    _line(
        "IPU", f"{present} for one process; other jobs may hold them" if present else "none found"
    )

    flags = "--device ipu --batch_size 2 --num_workers 1"
    simulated = f"{flags} --ipu_model --ipus 2"
    trials = [Trial("ipu_model", "2 IPUs, fp32", 32, simulated)]
    if present:
        ipus, replicas = min(present, 2), 2 if present >= 4 else 1
        flags += f" --ipus {ipus} --replica {replicas}" + " --rts" * (replicas > 1)
        name = f"{replicas} x {ipus} IPUs"
        trials.append(Trial("ipu", f"{name}, fp32", 32, flags))
        trials.append(Trial("ipu", f"{name}, half", 16, f"{flags} --half"))
    return trials, True


def _run(trials: list[Trial]) -> int:
    """Returns the number of failures."""
    from ..workflows.selfcheck import STEPS, TOLERANCES, Reference

    print(f"\nEach check trains for {STEPS} updates, and is compared with the CPU in float32.")
    for bits, limit in TOLERANCES.items():
        print(
            f"In {bits} bits, losses may differ by {limit.loss:.1%}, and weights by "
            f"{limit.weights:.0%} of the distance that training moved them."
        )
    if any(trial.device.startswith("ipu") for trial in trials):
        print("Each IPU check compiles two programs, which may take minutes.")
    failures = 0
    with tempfile.TemporaryDirectory(prefix="ipumae-doctor-") as folder:
        for task in ("pretrain", "finetune"):
            reference = Reference(task, Path(folder))
            for trial in trials:
                passed, text = _verdict(trial, reference, Path(folder))
                failures += not passed
                title = f"{task}, {trial.name}"
                _line(trial.device, f"{title:<44}{'ok' if passed else 'FAILED':<8}{text}")
    return failures


def _verdict(trial: Trial, reference: Reference, folder: Path) -> tuple[bool, str]:
    from ..workflows.selfcheck import TOLERANCES, plain_trace

    cache = ["--cache_dir", str(folder / "cache")] if trial.device == "ipu" else []
    try:
        if trial.flags is None:
            trace = plain_trace(reference.plan)
        else:
            trace = reference.train([*trial.flags.split(), *cache])
    except Exception as error:  # One device's fault must not hide the others' results.
        return False, str(error) if isinstance(error, Failure) else repr(error)
    gap = reference.gap(trace)
    return gap.is_within(
        TOLERANCES[trial.bits]
    ), f"losses {gap.loss:.1e}, weights {gap.weights:.1e}"
