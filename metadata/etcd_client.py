"""An etcd client with TLS, login, and failover to the next endpoint.

aetcd's own client has no TLS, no failover and no second login, so this uses its gRPC stubs directly.
"""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import grpc
from aetcd import rpc

from baton.metadata.registry import RegistryDown
from baton.metadata.settings import MetadataSettings
from baton.runtime.certificates import RotatingCredentials
from baton.runtime.startup import StartupError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

CALL_SECONDS = 3.0
RETRY_SECONDS = 0.3
# Channels that shared their connections would also share gRPC's back-off, which grows to two minutes.
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED)


class EtcdSession:
    """One connection to one member of an etcd cluster."""

    def __init__(self, channel: Any) -> None:
        self.kv = rpc.KVStub(channel)
        self.leases = rpc.LeaseStub(channel)
        self.watches = rpc.WatchStub(channel)
        self._auth = rpc.AuthStub(channel)
        # With this, a member that is cut off from its leader fails calls instead of answering with stale data.
        self.metadata = [("hasleader", "true")]

    async def log_in(self, user: str, password: str | None) -> None:
        try:
            reply = await self._auth.Authenticate(
                rpc.AuthenticateRequest(name=user, password=password), timeout=CALL_SECONDS
            )
            self.metadata.append(("token", reply.token))
        except grpc.aio.AioRpcError as error:
            if "authentication is not enabled" not in (error.details() or ""):
                raise

    async def call(self, method: Any, request: Any) -> Any:
        return await method(request, timeout=CALL_SECONDS, metadata=self.metadata)

    async def grant(self, seconds: int) -> int:
        """Returns the id of a new lease."""
        return int((await self.call(self.leases.LeaseGrant, rpc.LeaseGrantRequest(TTL=seconds))).ID)

    async def renew(self, lease: int) -> bool:
        """Renews a lease. Returns False if it has expired, which etcd reports as a TTL of 0."""
        request = rpc.LeaseKeepAliveRequest(ID=lease)
        stream = self.leases.LeaseKeepAlive(iter([request]), timeout=CALL_SECONDS, metadata=self.metadata)
        return any([reply.TTL > 0 async for reply in stream])


class EtcdClient:
    """Runs work on sessions with etcd, and logs each kind of failure once for each outage."""

    def __init__(self, settings: MetadataSettings) -> None:
        self._settings = settings
        files = settings.etcd_ca_file, settings.etcd_key_file, settings.etcd_cert_file
        self._credentials = RotatingCredentials(files, partial(_load_credentials, *files))
        self._credentials.current()  # files that cannot be used end the process at its start
        self._problems: set[tuple[str, object]] = set()
        self._has_worked = False

    async def keep_running(self, work: Callable[[EtcdSession], Awaitable[None]]) -> NoReturn:
        """Runs `work` again on a new session, with a new login, whenever it ends or etcd fails."""
        for secure, target in cycle(self._settings.etcd_endpoints()):
            try:
                await self._run(secure, target, work)
            except grpc.aio.AioRpcError as error:
                self._failed(target, error)
            await asyncio.sleep(RETRY_SECONDS)
        raise AssertionError("there are no endpoints")

    async def run_once(self, work: Callable[[EtcdSession], Awaitable[T]]) -> T:
        """Runs `work` on the first member that answers, or raises `RegistryDown`."""
        for secure, target in self._settings.etcd_endpoints():
            try:
                return await self._run(secure, target, work)
            except grpc.aio.AioRpcError as error:
                problem = f"etcd at {target} failed: {_detail(error)}"
        raise RegistryDown(problem)

    async def _run(self, secure: bool, target: str, work: Callable[[EtcdSession], Awaitable[T]]) -> T:
        async with self._channel(secure, target) as channel:
            session = EtcdSession(channel)
            if self._settings.etcd_user:
                await session.log_in(self._settings.etcd_user, self._settings.etcd_password)
            return await work(session)

    def _channel(self, secure: bool, target: str) -> Any:
        if secure:
            return grpc.aio.secure_channel(target, self._credentials.current(), _OPTIONS)
        return grpc.aio.insecure_channel(target, _OPTIONS)

    def _failed(self, target: str, error: grpc.aio.AioRpcError) -> None:
        detail = _detail(error)
        if error.code() in _REFUSALS and not self._has_worked:
            raise StartupError(
                f"etcd at {target} refused Baton ({detail}); check --etcd-user, --etcd-password and --etcd-prefix"
            )
        if (target, error.code()) not in self._problems:
            self._problems.add((target, error.code()))
            log.warning("etcd at %s failed (%s); trying again, and serving on meanwhile", target, detail)

    def succeeded(self) -> None:
        """Notes a successful call. Before the first, a refusal is a wrong setting and fatal; after it, an outage."""
        if self._problems:
            log.info("etcd answers again")
        self._problems.clear()
        self._has_worked = True


def _detail(error: grpc.aio.AioRpcError) -> str:
    return " ".join((error.details() or "no reason given").split())[:300]


def _load_credentials(authority: str | None, key: str | None, certificate: str | None) -> Any:
    """Loads the TLS files. gRPC would report a bad one only as a failed connection, so they are checked first."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    flags = "--etcd-ca-file"
    try:
        if authority:
            context.load_verify_locations(authority)
        if certificate:
            flags = "--etcd-cert-file and --etcd-key-file"
            context.load_cert_chain(certificate, key, password="")
        contents = [Path(name).read_bytes() if name else None for name in (authority, key, certificate)]
    except OSError as error:
        raise StartupError(f"cannot use {flags} ({first_line(error)}); give readable, unencrypted PEM files") from None
    return grpc.ssl_channel_credentials(*contents)
