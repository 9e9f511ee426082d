"""A registry in etcd: a key for each worker, under a lease that the worker keeps renewing."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import grpc
import msgspec
from aetcd import rpc

from baton.metadata.etcd_client import EtcdClient, EtcdSession
from baton.metadata.registry import EntryCodec, SpecsCallback, StorageLocations, spec_key
from baton.metadata.settings import MetadataSettings
from baton.protocol.model_spec import ModelSpec
from baton.protocol.workers import WorkerInfo

log = logging.getLogger(__name__)

RELIST_SECONDS = 5.0
"""A watch can hang with no error, so a quiet one is checked against a fresh list this often."""
LEAVE_SECONDS = 1.0
MEET_SECONDS = 0.5


class EtcdRegistry:
    def __init__(self, settings: MetadataSettings) -> None:
        self._client = EtcdClient(settings)
        self._lifetime = settings.etcd_lease
        folder = settings.etcd_prefix.rstrip("/").encode() + b"/workers"
        self._keys = {"key": folder + b"/", "range_end": folder + b"0"}  # "0" is the byte after "/"
        spec = settings.etcd_prefix.rstrip("/").encode() + b"/orders"
        self._order_keys = {"key": spec + b"/", "range_end": spec + b"0"}
        routers = settings.etcd_prefix.rstrip("/").encode() + b"/routers"
        self._router_keys = {"key": routers + b"/", "range_end": routers + b"0"}
        self._entries = EntryCodec()

    async def keep_listed(self, worker: WorkerInfo) -> NoReturn:
        lease = 0

        async def stay(etcd: EtcdSession) -> None:
            nonlocal lease
            if not (lease and await etcd.renew(lease)):
                lease = (await etcd.call(etcd.leases.LeaseGrant, rpc.LeaseGrantRequest(TTL=self._lifetime))).ID
            key = self._keys["key"] + worker.id.encode()
            await etcd.call(etcd.kv.Put, rpc.PutRequest(key=key, value=EntryCodec.encode(worker), lease=lease))
            self._client.succeeded()
            try:
                while await etcd.renew(lease) and (await etcd.call(etcd.kv.Range, rpc.RangeRequest(key=key))).count:
                    await asyncio.sleep(self._lifetime / 4)
                log.warning("etcd no longer lists this worker; registering again")
            except asyncio.CancelledError:
                await _revoke(etcd, lease)
                raise

        await self._client.keep_running(stay)

    async def meet_routers(
        self, own: Callable[[], StorageLocations], met: Callable[[list[StorageLocations]], None]
    ) -> NoReturn:
        key, lease = self._router_keys["key"] + secrets.token_hex(8).encode(), 0

        async def stay(etcd: EtcdSession) -> None:
            nonlocal lease
            try:
                while True:
                    if not (lease and await etcd.renew(lease)):
                        lease = (await etcd.call(etcd.leases.LeaseGrant, rpc.LeaseGrantRequest(TTL=self._lifetime))).ID
                    found = (await etcd.call(etcd.kv.Range, rpc.RangeRequest(**self._router_keys))).kvs
                    entries = {entry.key: entry.value for entry in found}
                    if entries.pop(key, None) != (value := EntryCodec.encode(own())):
                        await etcd.call(etcd.kv.Put, rpc.PutRequest(key=key, value=value, lease=lease))
                    met([_places_in(entry) for entry in entries.values()])
                    await asyncio.sleep(MEET_SECONDS)
            except asyncio.CancelledError:
                await _revoke(etcd, lease)
                raise

        await self._client.keep_running(stay)

    async def propose(self, spec: ModelSpec) -> ModelSpec:
        key = self._order_keys["key"] + spec_key(spec.model).encode()

        async def swap(etcd: EtcdSession) -> ModelSpec:
            while True:
                found = (await etcd.call(etcd.kv.Range, rpc.RangeRequest(key=key))).kvs
                if found and (stored := self._orders_in(found[0])) and stored.number >= spec.number:
                    return stored
                seen = found[0].mod_revision if found else 0
                unchanged = rpc.Compare(key=key, target=rpc.Compare.MOD, result=rpc.Compare.EQUAL, mod_revision=seen)
                put = rpc.RequestOp(request_put=rpc.PutRequest(key=key, value=EntryCodec.encode(spec)))
                if (await etcd.call(etcd.kv.Txn, rpc.TxnRequest(compare=[unchanged], success=[put]))).succeeded:
                    return spec

        return await self._client.run_once(swap)

    def _orders_in(self, entry: Any) -> ModelSpec | None:
        return self._entries.decode_spec(entry.key.decode(errors="replace"), entry.value)

    async def watch(self, listed: Callable[[list[WorkerInfo]], None], ordered: SpecsCallback | None = None) -> NoReturn:
        async def relist(etcd: EtcdSession) -> int:
            reply = await etcd.call(etcd.kv.Range, rpc.RangeRequest(**self._keys))
            if ordered:
                found = (await etcd.call(etcd.kv.Range, rpc.RangeRequest(**self._order_keys))).kvs
                ordered(list(filter(None, map(self._orders_in, found))))
            self._client.succeeded()
            entries = (self._entries.decode(entry.key.decode(errors="replace"), entry.value) for entry in reply.kvs)
            listed([worker for worker in entries if worker])
            return int(reply.header.revision)

        async def follow(etcd: EtcdSession) -> None:
            """The watch only says when to list again, so no lost event or compaction can leave the list wrong."""
            wanted = rpc.WatchCreateRequest(**self._keys, start_revision=await relist(etcd) + 1)
            stream = etcd.watches.Watch(metadata=etcd.metadata)
            reading = asyncio.ensure_future(stream.read())
            try:
                with suppress(asyncio.InvalidStateError):  # the stream has failed already, and reading says why
                    await asyncio.wait_for(stream.write(rpc.WatchRequest(create_request=wanted)), RELIST_SECONDS)
                while True:
                    await asyncio.wait([reading], timeout=RELIST_SECONDS)
                    if reading.done():
                        if (reply := reading.result()) is grpc.aio.EOF or reply.canceled or reply.compact_revision:
                            return
                        reading = asyncio.ensure_future(stream.read())
                    await relist(etcd)
            except TimeoutError:
                return
            finally:
                reading.cancel()
                await asyncio.gather(reading, return_exceptions=True)

        await self._client.keep_running(follow)


async def _revoke(etcd: EtcdSession, lease: int) -> None:
    with suppress(grpc.aio.AioRpcError, TimeoutError):  # the lease will run out by itself
        await asyncio.wait_for(etcd.call(etcd.leases.LeaseRevoke, rpc.LeaseRevokeRequest(ID=lease)), LEAVE_SECONDS)


def _places_in(entry: bytes) -> StorageLocations:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(entry, type=StorageLocations)
    return {}
