"""The lock that keeps two jobs from writing the same output."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import logging
import os
import socket
from pathlib import Path
from typing import Iterator

from ..errors import UserError
from .files import writing

_HOLDER_BYTES = 100
_held_here: dict[str, object] = {}
log = logging.getLogger("ipumae")


@contextlib.contextmanager
def locked(output: Path, lock_file: Path | None = None) -> Iterator[None]:
    """Hold the lock on `output`, or raise UserError if another job has it.

    The lock file is hidden beside `output` unless it is given, and is removed afterwards. The
    kernel frees the lock if the process dies, and no child process inherits it.
    """
    path = lock_file or output.with_name(f".{output.name}.lock")
    # The kernel's lock does not keep the threads of one process apart.
    key, token = os.path.realpath(path), object()
    if _held_here.setdefault(key, token) is not token:
        raise UserError(
            f"{output} is in use by another job in this process. Wait, or choose a new output."
        )
    with contextlib.ExitStack() as stack:
        stack.callback(_held_here.pop, key)
        with writing(output):
            path.parent.mkdir(parents=True, exist_ok=True)
            while True:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                _acquire(descriptor, output)
                if _is_at(descriptor, path):  # Else its last holder removed it as we arrived.
                    break
            stack.callback(_remove, path)
            holder = f"process {os.getpid()} on {socket.gethostname()}"
            os.write(descriptor, holder.ljust(_HOLDER_BYTES).encode())
        yield


def _acquire(descriptor: int, output: Path) -> None:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            holder = os.read(descriptor, _HOLDER_BYTES).decode(errors="replace").strip()
            raise UserError(
                f"{output} is in use by another job ({holder}). Stop it, or choose a new --output."
            ) from None
        log.warning(f"{output} is on a file system without locks: start only one job on it.")


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
