"""Resolves host names, and tells this host's addresses from those of other hosts."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

import psutil


def look_up(host: str) -> str:
    """Returns the IP address of a host. IPv4 is preferred, so that a worker and its peers choose the same address."""
    return str(min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), key=lambda found: found[0])[4][0])


async def resolve(host: str) -> str:
    """Runs `look_up` on a thread of its own, so recovery never waits for a thread pool or for another name's lookup."""
    with suppress(ValueError):
        return str(ip_address(host))
    found: Future[str] = Future()

    def run() -> None:
        if found.set_running_or_notify_cancel():
            try:
                found.set_result(look_up(host))
            except (OSError, ValueError) as error:
                found.set_exception(error)

    threading.Thread(target=run, name="name lookup", daemon=True).start()
    return await asyncio.wrap_future(found)


def is_on_this_host(address: str) -> bool:
    """Whether an IP address is loopback or belongs to an interface of this network namespace."""
    parsed = _parse(address)
    interfaces = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    own = {_parse(entry.address) for entry in interfaces if entry.family in (socket.AF_INET, socket.AF_INET6)}
    # A host on another network link may have the same link-local address.
    return parsed.is_loopback or (parsed in own and not parsed.is_link_local)


def _parse(address: str) -> IPv4Address | IPv6Address:
    parsed = ip_address(address)
    return getattr(parsed, "ipv4_mapped", None) or parsed
