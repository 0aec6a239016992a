"""What the SDK's native code does: tracing, the compiler's checks, and the device itself."""

from . import clock
from .errors import Error, RecoverableError, UnrecoverableError
from .graph import Graph
from .session import Session, compiled
from .target import hardware_version

__all__ = [
    "Error",
    "Graph",
    "RecoverableError",
    "Session",
    "UnrecoverableError",
    "clock",
    "compiled",
    "hardware_version",
]
