"""Choosing the network interface for gloo."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import sys
from pathlib import Path

from .launch import Launch

_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR.
_ROUTES = Path("/proc/net/route")


def gloo_interface(launch: Launch) -> str | None:
    """A value for GLOO_SOCKET_IFNAME, if gloo would offer other hosts a loopback address."""
    master = os.environ.get("MASTER_ADDR", "")
    on_one_host = launch.local_size == launch.size or _is_loopback(master)
    if on_one_host or sys.platform != "linux" or "GLOO_SOCKET_IFNAME" in os.environ:
        return None
    if not _is_loopback(_own_address()):
        return None
    address = _address(master)
    return _default_interface() if _is_loopback(address) else interface_towards(address)


def interface_towards(address: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # This sends nothing: the kernel only picks a route.
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(probe, _GET_ADDRESS, name.encode().ljust(256, b"\0"))[20:24] == own:
                    return name
    return None


def _default_interface() -> str | None:
    with contextlib.suppress(OSError):
        routes = map(str.split, _ROUTES.read_text().splitlines())
        return next((words[0] for words in routes if words[1:2] == ["00000000"]), None)
    return None


def _own_address() -> str:
    """The address that gloo would use: the host name's, or loopback if that cannot be bound."""
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind((_address(socket.gethostname()), 0))
        return str(probe.getsockname()[0])
    return "127.0.0.1"


def _address(name: str) -> str:
    with contextlib.suppress(OSError, UnicodeError):
        if name:
            return socket.gethostbyname(name)
    return "127.0.0.1"


def _is_loopback(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")
