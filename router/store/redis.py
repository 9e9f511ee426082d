"""A store in Redis or Valkey. Each operation is one script, and leases go by the server's clock."""

from typing import Any

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from protocol.startup import StartupError
from router.store.interface import FIRST_FENCE, Claim, Log, Record, StoreDown

CALL_SECONDS = 2.0

# A record is a hash, its log a list beside it, and all leases are one sorted set.
_PRELUDE = """
local id, leases = ARGV[1], prefix .. 'leases'
local function key(id) return prefix .. 'response:' .. id end
local function log(id) return prefix .. 'log:' .. id end
local function owned(owner) return prefix .. 'owned:' .. owner end
local function after(seconds)
    local time = redis.call('TIME')
    return time[1] + time[2] / 1e6 + seconds
end
local function renew(fence, lease)
    if redis.call('HGET', key(id), 'fence') ~= fence then return false end
    redis.call('ZADD', leases, after(lease), id)
    return true
end
"""
_SCRIPTS = {
    "check": "return redis.call('DEL', 'baton:check')",  # a replica would answer a PING
    "put": f"""
        redis.call('HSET', key(id), 'owner', ARGV[2], 'previous', ARGV[3], 'data', ARGV[4])
        redis.call('PEXPIRE', key(id), ARGV[5])
        if listed then
            local ids = owned(ARGV[2])
            redis.call('ZADD', ids, 0, id)
            if redis.call('PTTL', ids) < tonumber(ARGV[5]) then redis.call('PEXPIRE', ids, ARGV[5]) end
            for _, oldest in ipairs(redis.call('ZRANGE', ids, 0, 3)) do
                if redis.call('EXISTS', key(oldest)) == 0 then redis.call('ZREM', ids, oldest) end
            end
        end
        if ARGV[6] and redis.call('EXISTS', log(id)) == 0 then
            redis.call('HSET', key(id), 'work', ARGV[6], 'fence', {FIRST_FENCE})
            redis.call('RPUSH', log(id), ARGV[7])
            redis.call('PEXPIRE', log(id), ARGV[5])
            redis.call('ZADD', leases, after(ARGV[8]), id)
        end""",
    "chain": """
        local records = {}
        while #records < tonumber(ARGV[2]) do
            local fields = redis.call('HMGET', key(id), 'owner', 'previous', 'data')
            if not fields[3] then break end
            records[#records + 1] = {id, fields[1], fields[2], fields[3]}
            id = fields[2]
        end
        return records""",
    "owned": """
        local records, most, from = {}, tonumber(ARGV[5]), ARGV[3]
        while #records < most do
            local each = redis.call(ARGV[2], owned(id), from, ARGV[4], 'LIMIT', 0, 1)[1]
            if not each then break end
            local fields = redis.call('HMGET', key(each), 'owner', 'previous', 'data')
            if fields[3] then records[#records + 1] = {each, fields[1], fields[2], fields[3]}
            else redis.call('ZREM', owned(id), each) end
            from = '(' .. each
        end
        return records""",
    "delete": "redis.call('DEL', key(id), log(id)); redis.call('ZREM', leases, id)",
    "claim": """
        local candidates = id == '' and redis.call('ZRANGEBYSCORE', leases, '-inf', after(0), 'LIMIT', 0, 100) or {id}
        for _, each in ipairs(candidates) do
            local work = redis.call('HGET', key(each), 'work')
            if work then
                redis.call('ZADD', leases, after(ARGV[2]), each)
                return {each, redis.call('HINCRBY', key(each), 'fence', 1), work}
            end
            redis.call('ZREM', leases, each)
        end""",
    "renew": "return renew(ARGV[2], ARGV[3])",
    "append": """
        if not renew(ARGV[2], ARGV[3]) then return false end
        local length = redis.call('LLEN', log(id))
        if length < tonumber(ARGV[4]) then return false end  -- a fail-over has lost entries
        if length == tonumber(ARGV[4]) then redis.call('RPUSH', log(id), ARGV[5]) end
        if ARGV[6] then
            redis.call('HSET', key(id), 'data', ARGV[6])
            redis.call('HDEL', key(id), 'work', 'fence')
            redis.call('ZREM', leases, id)
        end
        return true""",
    "log": """
        if redis.call('EXISTS', key(id)) == 0 then return false end
        return {redis.call('LRANGE', log(id), ARGV[2], -1), redis.call('HEXISTS', key(id), 'fence')}""",
}


def _records(rows: list[list[bytes]]) -> list[Record]:
    return [Record(name.decode(), owner.decode(), previous.decode(), data) for name, owner, previous, data in rows]


class RedisStore:
    def __init__(self, url: str, lifetime: float, password: str | None = None, listed: bool = False) -> None:
        """A listed store has keys of its own."""
        options = {"timeout": CALL_SECONDS, "socket_timeout": CALL_SECONDS, "socket_connect_timeout": CALL_SECONDS}
        try:  # one retry, because a connection that the server has closed fails only when it is next used
            pool = BlockingConnectionPool.from_url(url, retry=Retry(NoBackoff(), 1), password=password, **options)
            pool.connection_class(**pool.connection_kwargs)  # it checks the URL's options
        except (ValueError, TypeError):  # the URL is not repeated, in case it holds a password
            raise StartupError("--store is not like redis://user:password@host:6379/0; correct it") from None
        self._redis = Redis.from_pool(pool)
        own = "local prefix, listed = " + ("'baton:videos:', true" if listed else "'baton:', false")
        self._scripts = {name: self._redis.register_script(own + _PRELUDE + body) for name, body in _SCRIPTS.items()}
        self._lifetime_ms = round(1000 * lifetime)

    async def _run(self, script: str, *arguments: str | bytes | float) -> Any:
        try:
            return await self._scripts[script](args=arguments)
        except (RedisError, OSError) as error:
            raise StoreDown(type(error).__name__) from None  # its text would tell a client where the server is

    async def check(self) -> None:
        await self._run("check", "")

    async def put(self, record: Record, work: bytes | None = None, entry: bytes = b"", lease: float = 0) -> None:
        await self._run("put", *record, self._lifetime_ms, *(() if work is None else (work, entry, lease)))

    async def chain(self, id_: str, most: int) -> list[Record]:
        return _records(await self._run("chain", id_, most))

    async def owned(self, owner: str, after: str | None, most: int, descending: bool) -> list[Record]:
        command, first, last = ("ZREVRANGEBYLEX", "+", "-") if descending else ("ZRANGEBYLEX", "-", "+")
        return _records(await self._run("owned", owner, command, f"({after}" if after else first, last, most))

    async def delete(self, id_: str) -> None:
        await self._run("delete", id_)

    async def claim(self, id_: str | None, lease: float) -> Claim | None:
        found = await self._run("claim", id_ or "", lease)
        return Claim(found[0].decode(), found[1], found[2]) if found else None

    async def renew(self, id_: str, fence: int, lease: float) -> bool:
        return bool(await self._run("renew", id_, fence, lease))

    async def append(self, id_: str, fence: int, number: int, entry: bytes, lease: float, data: bytes | None) -> bool:
        return bool(await self._run("append", id_, fence, lease, number, entry, *(() if data is None else (data,))))

    async def log(self, id_: str, start: int) -> Log | None:
        found = await self._run("log", id_, start)
        return Log(found[0], bool(found[1])) if found else None

    async def purge(self) -> None:
        """The server does that."""

    async def close(self) -> None:
        await self._redis.aclose()
