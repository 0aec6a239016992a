"""`ipumae doctor`: the acceptance test of a machine."""

import contextlib
import os
import platform
import shutil
import tempfile
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, List, Optional, Sequence, Tuple

from ...util.config.batch import usable_cores
from ...util.config.fields import setting
from ...util.config.flags import parse
from ...util.config.recipes import named_recipes
from ...util.config.request import Request
from ...util.config.settings import Settings
from ...util.errors import UserError, did_you_mean
from ...util.process.launch import Launch
from ..backends.choice import choose_device
from ..backends.gpus import unusable_gpu
from ..backends.installed import NO_POPTORCH, has_poptorch, is_installed
from ..doctor.bug_report import BugReport

if TYPE_CHECKING:
    from ...util.process.ranks import Ranks
    from ..doctor.checks import Target

_PACKAGES = ("torch", "torchvision", "timm", "numpy", "pillow", "safetensors")
_CHECKS = ("agreement", "variants", "resume", "cache", "launcher", "speed")
_DEFAULT_OUTPUT = Path("runs", "doctor.txt")


@dataclass(frozen=True)
class DoctorSettings:
    """Doctor."""

    device: str = setting(
        "auto",
        "check only this device; auto is every one that is found",
        choices=("auto", "ipu", "ipu_model", "cuda", "cpu"),
    )
    checks: Tuple[str, ...] = setting(
        (), "make only these checks; else all, but the cache only on IPUs and GPUs", choices=_CHECKS
    )
    recipe: Optional[str] = setting(
        None, "also compile this named recipe, such as vit_base_pod16, and time it; slow"
    )
    data_path: Optional[str] = setting(None, "time the loader on these images; else generated ones")
    output: Optional[str] = setting(None, f"the file for a bug report; else {_DEFAULT_OUTPUT}")


def main(argv: List[str]) -> int:
    job = "Test this machine: train, resume, compile and time a small model on each device."
    s = parse(DoctorSettings, argv, "doctor", job)
    if s.recipe and s.recipe not in named_recipes():
        raise UserError(f"there is no recipe {s.recipe}.{did_you_mean(s.recipe, named_recipes())}")
    if s.recipe and s.device == "ipu_model":
        raise UserError("--recipe is refused: the simulator is too slow. Use --device ipu.")
    if s.data_path and "speed" not in (s.checks or _CHECKS):
        raise UserError("--data_path is refused: only the speed check reads it.")
    if s.data_path and not (
        set(s.data_path) & set("*?{[") or Path(s.data_path).expanduser().exists()
    ):
        raise UserError(f"--data_path {s.data_path} does not exist.")
    if s.output and Path(s.output).expanduser().is_dir():
        raise UserError(f"--output {s.output} is a folder. Name a file, such as doctor.txt.")

    from ...util.process.ranks import joined

    launch = Launch.detect()
    path = Path(s.output or _DEFAULT_OUTPUT).expanduser()
    if not (s.output or launch.size > 1 or os.access(".", os.W_OK)):
        path = Path(tempfile.mkdtemp(prefix="ipumae-")) / path.name
    report = BugReport(None if launch.rank else path)
    _describe_host(report)
    targets = [_cpu(report), *_gpus(report, s.device), *_ipus(report, s.device)]
    targets = [target for target in targets if s.device in ("auto", target.device)]
    if not targets and not report.failures:
        lacking = s.device != "cuda" and not has_poptorch()
        raise UserError(NO_POPTORCH if lacking else f"--device {s.device}: none was found.")
    launched = launch.size > 1 or any(name.startswith("POPDIST_") for name in os.environ)
    if launched and targets:
        launch, targets = _as_launched(s.device, targets)
    with joined(launch, path.parent, Settings().timeout) as ranks, contextlib.ExitStack() as stack:
        # Beside the report, since that is the folder that all hosts share.
        scratch = tempfile.TemporaryDirectory
        folder = ranks.on_rank_0(lambda: stack.enter_context(scratch("", ".doctor-", path.parent)))
        _run(s, targets, report, Path(folder).resolve(), ranks, launched)
        failures = int(ranks.largest([report.failures])[0])
        report.say(f"\n{failures} of the checks FAILED." if failures else "\nAll checks passed.")
        report.say(f"To report a problem, attach {path}.")
    return 1 if failures else 0


def _run(
    s: DoctorSettings,
    targets: Sequence["Target"],
    report: BugReport,
    folder: Path,
    ranks: "Ranks",
    launched: bool,
) -> None:
    from ..doctor.agreement import STEPS, TOLERANCES
    from ..doctor.checks import Acceptance

    report.say(f"\nA small model trains for {STEPS} updates, and is compared with the CPU in fp32.")
    for bits, limit in TOLERANCES.items():
        report.say(
            f"In {bits} bits, losses may differ by {limit.loss:.1%}, and weights by "
            f"{limit.weights:.0%} of the distance that training moved them."
        )
    if any(target.device != "cpu" for target in targets):
        report.say("Some checks compile, which may take minutes.")
    checks = Acceptance(report, folder, ranks)
    for target in targets:
        usual = [name for name in _CHECKS if (name, target.device) != ("cache", "cpu")]
        is_fastest = target is targets[-1] and target.device != "ipu_model"
        if s.recipe and is_fastest:
            checks.recipe(target, s.recipe)
        for name in dict.fromkeys(s.checks or usual):
            obstacle = ""
            if target.device == "ipu_model" and name not in ("agreement", "resume"):
                obstacle = "it does not apply to the simulator"
            elif name == "variants" and not target.compiles_programs:
                obstacle = "it is for the IPU's compiler"
            elif launched and name in ("cache", "launcher"):
                obstacle = "it needs doctor to be started without a launcher"
            if obstacle:
                if s.checks:
                    report.fact(target.device, f"{name} is not tried: {obstacle}")
            elif name == "speed":
                checks.speed(target, s.recipe if is_fastest else None, s.data_path)
            else:
                getattr(checks, name)(target)


def _describe_host(report: BugReport) -> None:
    def version(name: str) -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return "missing"

    report.fact("Python", f"{platform.python_version()} on {platform.platform()}")
    report.fact("Packages", ", ".join(f"{name} {version(name)}" for name in _PACKAGES))
    launchers = [name for name in ("poprun", "mpirun", "srun") if shutil.which(name)]
    report.fact("Launchers", ", ".join(["torchrun", *launchers]))
    if os.path.isdir("/dev/shm"):
        report.fact("/dev/shm", f"{shutil.disk_usage('/dev/shm').free / 1e9:.1f} GB free")


def _cpu(report: BugReport) -> "Target":
    from ..backends.native.runtime import Runtime
    from ..doctor.checks import Target

    best = Runtime.of(Request("pretrain", Settings(device="cpu")), 0).precision
    report.fact("CPU", f"{usable_cores()} cores; computes in {best} by default")
    flags = "--device cpu --batch_size 7 --num_workers 1 --precision fp32"
    return Target("cpu", flags, f"--precision {best}" if best != "fp32" else "")


def _gpus(report: BugReport, asked: str) -> List["Target"]:
    import torch

    from ..doctor.checks import Target

    if problem := unusable_gpu():
        (report.fault if asked in ("auto", "cuda") else report.fact)("CUDA", problem)
        return []
    if not torch.cuda.is_available():
        report.fact("CUDA", "no GPU found" if torch.version.cuda else "torch is built without it")
        return []
    cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    names = [f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards]
    report.fact("CUDA", f"{torch.version.cuda}: {', '.join(names)}")
    flags = "--device cuda --batch_size 7 --num_workers 1 --no_half"
    return [Target("cuda", flags, "--half", len(cards))]


def _ipus(report: BugReport, asked: str) -> List["Target"]:
    from ..backends.ipu import sdk
    from ..doctor.checks import Target

    enabled = os.environ.get("POPLAR_SDK_ENABLED")
    complain = report.fault if asked == "auto" else report.fact
    report.fact("Poplar SDK", enabled or "not enabled in this shell")
    if not has_poptorch():
        if enabled:
            complain("PopTorch", "the SDK is enabled, but its wheel is not installed. Use ./run.")
        else:
            report.fact("PopTorch", "not installed, so no IPU can be used")
        return []
    try:
        version = sdk.poptorch_module().__version__
    except UserError as error:
        complain("PopTorch", str(error))
        return []
    report.fact(
        "PopTorch", f"{version}, {'with' if is_installed('popdist') else 'without'} popdist"
    )
    present = sdk.ipus_present()
    report.fact(
        "IPU", f"{present} for one process; other jobs may hold them" if present else "none"
    )

    flags = "--device ipu --batch_size 2 --num_workers 1"
    simulator = Target("ipu_model", f"{flags} --ipu_model --ipus 2")
    if not (present or sdk.popdist_module()):
        return [simulator]
    flags += " --ipus 2 --replica 2 --rts" if present >= 4 else f" --ipus {present or 1}"
    return [simulator, Target("ipu", flags, "--half", present)]


def _as_launched(asked: str, targets: Sequence["Target"]) -> Tuple[Launch, List["Target"]]:
    """The one device that a training command would take, in the launcher's layout."""
    simulated = asked == "ipu_model"
    settings = Settings(device="ipu" if simulated else asked, ipu_model=simulated)
    request, launch = choose_device(Request("pretrain", settings))
    s = request.settings
    (target,) = (target for target in targets if target.device == s.device)
    flags = f"{target.flags} --ipus {s.ipus} --replica {s.replica}" if s.ipus else target.flags
    replicas = s.replica or launch.size
    return launch, [
        replace(target, flags=flags, replicas=replicas, ipus=s.ipus or 1, is_launched=True)
    ]
