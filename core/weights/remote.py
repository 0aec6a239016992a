"""Weights that are not on this machine yet: https addresses and the Hugging Face hub."""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import logging
import os
import queue
import re
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any, Callable, Iterator, Optional

from ...util.errors import UserError
from ...util.io.addresses import concealed
from ...util.io.bar import Bar
from ...util.io.files import atomic, cache_folder

log = logging.getLogger("ipumae")

#: A model's files by name: the local path of one, or None if the model has no such file.
Files = Callable[[str], Optional[Path]]

HUB_PREFIX = "hf-hub:"
HUB_PATIENCE_S = 10.0
_SILENCE_S, _REMEMBERED_S = 60.0, 3600.0
_NO_ANSWER, _NO_CONFIG = "no answer in {:g} s", "no config.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".onnx", ".json", ".yml")
_PUBLISHERS = ("timm", "facebook", "google")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_silent_until: dict[str, float] = {}


class Unanswered(UserError):
    """Neither the hub nor its cache says whether a model has a file."""


def is_address(reference: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", reference) is not None


def is_hub_name(reference: str) -> bool:
    """OWNER/NAME, unless it looks more like a mistyped path, which deserves no network wait."""
    if reference.startswith(HUB_PREFIX):
        return True
    match = _HUB_NAME.fullmatch(reference)
    if not match or reference.lower().endswith(_FILE_SUFFIXES) or os.path.lexists(reference):
        return False
    return match[1] in _PUBLISHERS or not (match[1] == "runs" or os.path.exists(match[1]))


def hub_files(reference: str) -> Files:
    import huggingface_hub as hub

    repository, _, tag = reference.replace(HUB_PREFIX, "", 1).partition("@")
    revision = tag or None
    problem = _hub_problem(repository, revision)

    def fetch(name: str) -> Path | None:
        try:
            offline = problem is not None
            return Path(
                hub.hf_hub_download(repository, name, revision=revision, local_files_only=offline)
            )
        except hub.utils.HFValidationError:
            return None
        except Exception as error:  # The hub's HTTP library changes with its version.
            cached = hub.try_to_load_from_cache(repository, name, revision=revision)
            if _status(error) == 404 or not (cached is None or isinstance(cached, str)):
                return None  # The hub says that there is no such file, or the cache that it did.
            raise Unanswered(
                f"cannot get {name} of {reference}: it is not in the cache, and the hub did not "
                f"provide it ({problem or _brief(error)}). Try again, or give a local copy of the "
                "model's folder."
            ) from error

    config = None
    try:
        config = fetch("config.json")
    except Unanswered:
        if problem is None:
            raise
    if config is None and problem == _NO_CONFIG:
        raise UserError(
            f"{reference} is on the Hugging Face hub, but has no config.json, so it is in neither "
            "timm's nor transformers' format. Look for its copy under timm/, or download its "
            "checkpoint and give that file."
        )
    if config is None:
        raise UserError(
            f"{reference} is not a file or folder here, and the Hugging Face hub did not provide "
            f"a model of that name ({problem or _NO_CONFIG}). Check the spelling, the "
            "network, and HF_TOKEN for a private model."
        )
    return fetch


def _status(error: BaseException | None) -> int:
    """The HTTP status behind an error, or 0."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return 0 if error is None else status or _status(error.__cause__)


def _hub_problem(repository: str, revision: str | None) -> str | None:
    """Why the hub does not answer for a model. The client's own retries can take minutes."""
    import huggingface_hub as hub

    # A fit loads its start for every fold, and would wait out the same silence each time.
    if time.monotonic() < _silent_until.get(repository, 0):
        return _NO_ANSWER.format(HUB_PATIENCE_S)
    answer: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def ask() -> None:
        try:
            address = hub.hf_hub_url(repository, "config.json", revision=revision)
            hub.get_hf_file_metadata(address, timeout=HUB_PATIENCE_S)
            answer.put(None)
        except Exception as error:
            is_passing = _status(error) == 429 or _status(error) >= 500
            if "EntryNotFound" in type(error).__name__:
                answer.put(_NO_CONFIG)
            else:
                answer.put(None if is_passing else _brief(error))  # The client retries those.

    threading.Thread(target=ask, daemon=True).start()
    try:
        return answer.get(timeout=HUB_PATIENCE_S)
    except queue.Empty:
        _silent_until[repository] = time.monotonic() + _REMEMBERED_S
        return _NO_ANSWER.format(HUB_PATIENCE_S)


def download(address: str) -> Path:
    """The cached copy of an address, fetched if there is none."""
    with _fetching(address):
        _require_https(address)
        name = re.sub(r"[^\w.-]", "_", urllib.parse.urlsplit(address).path.rpartition("/")[2])
    cache = cache_folder() / "weights"
    path = cache / f"{hashlib.sha256(address.encode()).hexdigest()[:16]}-{name[-100:]}"
    if path.exists():
        return path
    log.info("Downloading %s to %s.", concealed(address), path)
    with _fetching(address):
        escaped = urllib.parse.quote(address, safe="%/:=&?~#+!$,;'@()*[]")
        response = urllib.request.build_opener(_SafeRedirects).open(escaped, timeout=_SILENCE_S)
    size = response.length
    bar = Bar(total=size, unit="B", unit_scale=True, leave=False, disable=None)
    with response, bar, atomic(path) as scratch, scratch.open("wb") as file:
        while True:
            with _fetching(address):
                chunk = response.read(1 << 20)
                if not chunk and size is not None and file.tell() != size:
                    raise OSError(f"the connection closed at {file.tell():,} of {size:,} bytes")
            if not chunk:
                return path
            bar.update(file.write(chunk))


class _SafeRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *request: Any) -> Any:  # type: ignore[override]
        _require_https(request[-1])
        return super().redirect_request(*request)


def _require_https(address: str) -> None:
    parts = urllib.parse.urlsplit(address)
    if parts.scheme != "https" and not (parts.scheme == "http" and parts.hostname in _LOOPBACK):
        raise UserError(
            f"{concealed(address)} is not an https address. Use one, or download the file yourself."
        )
    if parts.username:
        raise UserError(f"{concealed(address)} needs a password. Download the file yourself.")


@contextlib.contextmanager
def _fetching(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = _brief(error).replace(address.partition("?")[2] or "?", "")
        raise UserError(
            f"cannot download {concealed(address)}: {reason}. Check the address and the "
            "network, or download the file yourself."
        ) from error


def _brief(error: Exception) -> str:
    if type(error).__name__ == "GatedRepoError":
        return (
            "it is gated: accept its terms on its page at huggingface.co, and run `hf auth login`"
        )
    if _status(error) == 429:
        return "it has had too many requests"
    return str(error).strip().partition("\n")[0][:160].rstrip(".") or type(error).__name__
