"""Finding the checkpoint to go on from, and putting the folder in step with it."""

from __future__ import annotations

import contextlib
import logging
import shutil
from pathlib import Path

from ...util.config.auto_defaults import solves_probe
from ...util.config.request import Request
from ...util.errors import UserError
from ...util.io.files import atomic, writing
from ...util.io.run_folder import checkpoints_in, read_document
from ...util.io.tensorfile import DamagedFile, read_header
from ...util.process.ranks import Ranks
from .checkpoint import Checkpoint

log = logging.getLogger("ipumae")
_BEST = ("best.safetensors", "best_ema.safetensors")


def find_checkpoint(request: Request, ranks: Ranks) -> tuple[Path, Checkpoint] | None:
    """The first rank chooses, and the others read the same file."""
    found = None

    def choose() -> Path | None:
        nonlocal found
        found = _choose(request)
        return found[0] if found else None

    path = ranks.on_rank_0(choose)
    return (path, Checkpoint.load(path)) if path and not found else found


def _choose(request: Request) -> tuple[Path, Checkpoint] | None:
    """The output's newest whole checkpoint, or the one that --resume names for a new folder."""
    folder, asked = request.output, request.settings.resume
    own = _newest_whole(folder)
    if not asked:
        if own is None and not solves_probe(request):
            _refuse_to_overwrite(folder)
        return own
    path = Path(asked).expanduser().resolve()
    if own and (path in (folder.resolve(), own[0].resolve()) or own[1].record.origin == str(path)):
        return own
    if own:
        raise UserError(
            f"{folder} has a run at step {own[1].record.tally.step}, which --resume {asked} would "
            "overwrite. Give a new --output to branch, or leave --resume out to go on."
        )
    if path.is_file() and path.suffix == ".safetensors":
        return path, Checkpoint.load(path)
    found = _newest_whole(path) if path.is_dir() else None
    if found is None and path != folder.resolve():
        raise UserError(
            f"--resume {asked} is neither one of our checkpoints nor a run folder with one. To "
            "start from weights, pass them as --finetune."
        )
    return found


def _refuse_to_overwrite(folder: Path) -> None:
    if (folder / "model.safetensors").exists():
        raise UserError(
            f"{folder} holds weights but no checkpoint, and a new run would overwrite them. "
            "Choose another --output."
        )


def _newest_whole(folder: Path) -> tuple[Path, Checkpoint] | None:
    paths = checkpoints_in(folder)
    for path in reversed(paths):
        try:
            return path, Checkpoint.load(path)
        except DamagedFile as damage:
            log.warning(f"Passing over a checkpoint: {damage}")
    if paths:
        raise UserError(
            f"every checkpoint in {folder} is damaged ({', '.join(p.name for p in paths)}). "
            "Restore one from a copy, or start again in another --output."
        )
    return None


def rewind(request: Request, path: Path, checkpoint: Checkpoint) -> str | None:
    """Ready the output for going on from `path`. Returns what the run branched from, if any."""
    folder, source = request.output, path.parent.parent
    if path.parent.resolve() == (folder / "checkpoints").resolve():
        for later in checkpoints_in(folder):
            if later.name > path.name:  # Damaged, and it would push whole ones out.
                with writing(later):
                    later.replace(later.with_suffix(".damaged"))
        _complete_records(folder / "metrics.jsonl", checkpoint)
        return checkpoint.record.origin
    if path.parent.name == "checkpoints":
        _inherit_history(source, folder, checkpoint.record.tally.step)
    return str(Path(request.settings.resume or "").expanduser().resolve())


def _complete_records(path: Path, checkpoint: Checkpoint) -> None:
    if "unwritten_records" in checkpoint.files:
        rest = checkpoint.files["unwritten_records"].numpy().tobytes()
        with writing(path), path.open("ab") as file:
            file.truncate(min(file.tell(), checkpoint.record.metrics_bytes - len(rest)))
            file.write(rest)


def _inherit_history(source: Path, folder: Path, step: int) -> None:
    """A branch keeps the records, and the best weights so far, of the run that it leaves."""
    names = ["metrics.jsonl"] if (source / "metrics.jsonl").is_file() else []
    for name in _BEST:
        with contextlib.suppress(UserError):
            if read_header(source / name).get("best", {}).get("step", step + 1) <= step:
                names.append(name)
    for name in names:
        with atomic(folder / name) as scratch:
            shutil.copyfile(source / name, scratch)


def clear_false_start(request: Request) -> None:
    """A run that died before its first checkpoint leaves best weights that are not this run's."""
    folder = request.output
    _refuse_to_overwrite(folder)
    status = read_document(folder / "summary.json").get("status")
    started = status in ("running", "diverged", "failed")
    if started or request.settings.resume is not None:
        log.info(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
    for path in (folder / name for name in _BEST):
        if path.exists() and not started:
            raise UserError(f"a new run would overwrite {path}. Choose another --output.")
        with writing(path):
            path.unlink(missing_ok=True)
