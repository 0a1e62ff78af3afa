"""Where the other ranks can reach this one."""

from __future__ import annotations

import ipaddress
import os
import socket
from contextlib import suppress
from typing import Any

import psutil

_INTERFACE = "GLOO_SOCKET_IFNAME"


def store_host(store: Any) -> str:
    """The host that every rank has reached already, by the name that this one knows it under."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname())


def listen(meeting_host: str) -> tuple[socket.socket, str | None]:
    """A listening socket, and the address to give out. None stands for the meeting host, under any rank's name."""
    if interface := os.environ.get(_INTERFACE, "").partition(",")[0]:
        family, address = _address_of(interface)
        return socket.create_server((address, 0), family=family), address
    family, address = _address_towards(meeting_host)
    if not _is_loopback(address) or _is_loopback(meeting_host):
        return socket.create_server((address, 0), family=family), address
    # This is the meeting host, and its own name leads to loopback, as on Debian. Other hosts know it better.
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True), None
    return socket.create_server(("", 0)), None


def _address_of(interface: str) -> tuple[socket.AddressFamily, str]:
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in psutil.net_if_addrs().get(interface, ()):
            if entry.family == family and "%" not in entry.address:  # a link-local one means nothing to other hosts
                return family, entry.address
    raise OSError(f"{_INTERFACE} names {interface!r}, which has no address on this host")


def _address_towards(host: str) -> tuple[socket.AddressFamily, str]:
    """Connecting a datagram socket sends nothing. It only looks the route up."""
    with suppress(socket.gaierror):
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                if family == socket.AF_INET or not probe.getsockname()[3]:
                    return family, probe.getsockname()[0]
    raise OSError(f"there is no route to {host!r}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
