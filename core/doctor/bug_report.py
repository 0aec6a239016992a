"""What `doctor` prints, kept as one file that is safe to attach to a bug report."""

from __future__ import annotations

import os
import re
import socket
from importlib import metadata
from pathlib import Path

from ...util.io.files import write_text

# Only these are read into the file. None holds an address or a credential.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES PYTORCH_CUDA_ALLOC_CONF NCCL_DEBUG NCCL_SOCKET_IFNAME NCCL_P2P_DISABLE "
    "NCCL_IB_DISABLE GLOO_SOCKET_IFNAME OMP_NUM_THREADS WORLD_SIZE OMPI_COMM_WORLD_SIZE PMI_SIZE "
    "SLURM_NTASKS SLURM_CPUS_PER_TASK POPLAR_ENGINE_OPTIONS POPTORCH_IPU_MODEL "
    "POPTORCH_WAIT_FOR_IPU POPDIST_NUM_TOTAL_REPLICAS POPDIST_NUM_IPUS_PER_REPLICA"
)
_PRIVATE_NAME = re.compile("TOKEN|SECRET|KEY|PASS|CREDENTIAL|AUTH|COOKIE|PROXY|_HOST$|_ADDR$", re.I)
_PRIVATE_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # A URL's user and password.
    r"|(?<=[?&])[\w-]+=[^&\s]+"  # Its query, which may be a signature.
    r"|\bhf_[A-Za-z0-9]{20,}"
    r"|(?<![\w.+-])(?<!==)(?!127\.)\d{1,3}(?:\.\d{1,3}){3}(?![\w+-]|\.\d)"  # An IP address.
)
_SHORTEST_SECRET = 6  # A shorter value, such as "false", would also match ordinary words.


class BugReport:
    """The file is rewritten after each line, so a crash or a hang leaves all that came before."""

    def __init__(self, path: Path | None) -> None:
        """With no path it is silent, as on every rank but the first."""
        self.path, self.failures = path, 0
        self.lines: list[str] = []
        names = [name for name in _VARIABLES.split() if name in os.environ]
        packages = {f"{x.metadata['Name']}=={x.version}" for x in metadata.distributions()}
        self.details = {
            "Environment": "\n".join(f"{name}={os.environ[name]}" for name in names),
            "Packages": "\n".join(sorted(packages, key=str.lower)),
        }
        self._write()

    def say(self, text: str) -> None:
        if self.path:
            print(text, flush=True)
            self.lines.append(text)
            self._write()

    def fact(self, label: str, text: str) -> None:
        self.say(f"{label:<12}{text}")

    def fault(self, label: str, text: str) -> None:
        self.failures += 1
        self.fact(label, f"FAILED: {text}")

    def verdict(self, label: str, title: str, passed: bool, text: str, detail: str = "") -> None:
        """`detail`, such as a traceback, goes only to the file."""
        self.failures += not passed
        if detail:
            self.details[f"{label}: {title}"] = detail
        self.fact(label, f"{title:<43} {'ok' if passed else 'FAILED':<8}{text}")

    def _write(self) -> None:
        if self.path:
            sections = [f"\n## {title}\n{text}" for title, text in self.details.items()]
            text = "\n".join(["# ipumae doctor", *self.lines, *sections, ""])
            write_text(self.path, redacted(text))


def redacted(text: str) -> str:
    """An error's text may quote anything, so secrets, addresses and the home folder are removed."""
    private = [value for name, value in os.environ.items() if _PRIVATE_NAME.search(name)]
    for value in sorted(private, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    text = _PRIVATE_TEXT.sub("***", text)
    for name, stand_in in ((os.path.expanduser("~"), "~"), (socket.gethostname(), "HOST")):
        if len(name) > 3:
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", stand_in, text)
    return text.encode(errors="backslashreplace").decode()
