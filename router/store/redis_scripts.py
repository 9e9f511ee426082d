"""The Lua scripts of the Redis store, one for each operation.

A record is a hash, its log is a list beside it, and all leases are in one sorted set. The server drops expired records
silently, so a ledger keeps each record's size, owner and expiry, and the owners' usage is counted from that.
"""

from baton.router.store.interface import FIRST_FENCE
from baton.router.store.quota import ENTRY_OVERHEAD, OPEN_LOG_COPIES, RECORD_OVERHEAD

# Every script begins with this. Its probe never writes anything, but a replica or a full server refuses it as a write.
# So a primary that has been demoted does not even answer a read.
PRELUDE = """
local probe = redis.pcall('SET', 'baton:check', '', 'XX')
local refusal = type(probe) == 'table' and probe.err
if refusal and refusal:find('READONLY') then return redis.error_reply('READONLY This server is a replica.') end
local id, leases = ARGV[1], prefix .. 'leases'
local ledger, expiries, usage = prefix .. 'ledger', prefix .. 'expiries', prefix .. 'usage'
local function key(id) return prefix .. 'response:' .. id end
local function log(id) return prefix .. 'log:' .. id end
local function owned(owner) return prefix .. 'owned:' .. owner end
local function after(seconds)
    local time = redis.call('TIME')
    return time[1] + time[2] / 1e6 + seconds
end
local function renew(fence, lease)
    if redis.call('HGET', key(id), 'fence') ~= fence then return false end
    redis.call('ZREM', leases, id)  -- a script that begins by removing may write on a server that is out of memory
    redis.call('ZADD', leases, after(lease), id)
    return true
end
local function used(owner)
    local bytes = redis.call('HMGET', usage, 'total', 'of:' .. owner)
    return {tonumber(bytes[1] or 0), tonumber(bytes[2] or 0)}
end
local function add(owner, bytes)
    if bytes == 0 then return end
    redis.call('HINCRBY', usage, 'total', bytes)
    if redis.call('HINCRBY', usage, 'of:' .. owner, bytes) == 0 then redis.call('HDEL', usage, 'of:' .. owner) end
end
local function entered(id) return string.match(redis.call('HGET', ledger, id) or '', '^(%d+) (.*)$') end
local function charge(id, bytes)
    local size, owner = entered(id)
    if not size then return end
    redis.call('HSET', ledger, id, string.format('%d ', size + bytes) .. owner)
    add(owner, bytes)
end
local function release(id)
    local size, owner = entered(id)
    redis.call('HDEL', ledger, id)
    redis.call('ZREM', expiries, id)
    if size then add(owner, -size) end
end
local function sweep()
    local expired = redis.call('ZRANGEBYSCORE', expiries, '-inf', after(0), 'LIMIT', 0, 200)
    for _, each in ipairs(expired) do release(each) end
    return #expired
end
"""
PRELUDE += f"""
local function body(id) return redis.call('HSTRLEN', key(id), 'data') + redis.call('HSTRLEN', key(id), 'work') end
local function enter(id)
    local owner, size = redis.call('HGET', key(id), 'owner'), {RECORD_OVERHEAD} + body(id)
    if not owner or entered(id) then return end
    local copies = redis.call('HEXISTS', key(id), 'fence') == 1 and {OPEN_LOG_COPIES} or 1
    for _, entry in ipairs(redis.call('LRANGE', log(id), 0, -1)) do
        size = size + copies * ({ENTRY_OVERHEAD} + #entry)
    end
    redis.call('HSET', ledger, id, '0 ' .. owner)
    redis.call('ZADD', expiries, after(redis.call('PTTL', key(id)) / 1000), id)
    charge(id, size)
end
"""
SCRIPTS = {
    # ARGV: id, milliseconds.
    "expire_within": """
        if redis.call('PTTL', key(id)) <= tonumber(ARGV[2]) then return 0 end
        redis.call('PEXPIRE', key(id), ARGV[2])
        return redis.call('ZADD', expiries, 'XX', after(ARGV[2] / 1000), id)
    """,
    # ARGV: owner. Returns the bytes of all owners and of this one.
    "usage": "sweep(); if refusal then return probe end; return used(id)",
    # ARGV: id, owner, previous, data, lifetime in ms, limit, tenant's limit, and if unfinished: work, entry, lease.
    # Returns the usage if that is over a limit. A call that is repeated after a lost reply does nothing.
    "put": f"""
        if redis.call('EXISTS', key(id)) == 1 then return false end
        sweep()
        if refusal then return probe end
        local bytes = used(ARGV[2])
        if bytes[1] >= tonumber(ARGV[6]) or bytes[2] >= tonumber(ARGV[7]) then return bytes end
        redis.call('HSET', key(id), 'owner', ARGV[2], 'previous', ARGV[3], 'data', ARGV[4])
        redis.call('PEXPIRE', key(id), ARGV[5])
        if listed and ARGV[3] == '' then
            local ids = owned(ARGV[2])
            redis.call('ZADD', ids, 0, id)
            if redis.call('PTTL', ids) < tonumber(ARGV[5]) then redis.call('PEXPIRE', ids, ARGV[5]) end
            for _, oldest in ipairs(redis.call('ZRANGEBYLEX', ids, '[' .. id:sub(1, 1), '+', 'LIMIT', 0, 4)) do
                if redis.call('EXISTS', key(oldest)) == 0 then redis.call('ZREM', ids, oldest) end
            end
        end
        if ARGV[8] then
            redis.call('HSET', key(id), 'work', ARGV[8], 'fence', {FIRST_FENCE})
            redis.call('RPUSH', log(id), ARGV[9])
            redis.call('PEXPIRE', log(id), ARGV[5])
            redis.call('ZADD', leases, after(ARGV[10]), id)
        end
        enter(id)""",
    # ARGV: id, most records.
    "chain": """
        local records = {}
        while #records < tonumber(ARGV[2]) do
            local fields = redis.call('HMGET', key(id), 'owner', 'previous', 'data')
            if not fields[3] then break end
            records[#records + 1] = {id, fields[1], fields[2], fields[3]}
            id = fields[2]
        end
        return records""",
    # ARGV: owner, range command, first bound, last bound, most records.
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
    # ARGV: id, lifetime in ms, limit, tenant's limit, data or nothing, how many to erase, their numbers, new entries.
    # Returns the usage if that is over a limit, and otherwise whether there is such a record.
    "edit": f"""
        local owner, first_added = redis.call('HGET', key(id), 'owner'), 7 + tonumber(ARGV[6])
        if not owner then return 0 end
        if ARGV[first_added] then
            sweep()
            if refusal then return probe end
            local bytes = used(owner)
            if bytes[1] >= tonumber(ARGV[3]) or bytes[2] >= tonumber(ARGV[4]) then return bytes end
        end
        redis.call('ZREM', expiries, id)  -- a script that begins by removing may write on a server that is full
        for index = 7, first_added - 1 do
            charge(id, -#redis.call('LINDEX', log(id), ARGV[index]))
            redis.call('LSET', log(id), ARGV[index], '')
        end
        for index = first_added, #ARGV do
            redis.call('RPUSH', log(id), ARGV[index])
            charge(id, {ENTRY_OVERHEAD} + #ARGV[index])
        end
        if ARGV[5] ~= '' then
            charge(id, #ARGV[5] - body(id))
            redis.call('HSET', key(id), 'data', ARGV[5])
        end
        redis.call('PEXPIRE', key(id), ARGV[2])
        redis.call('PEXPIRE', log(id), ARGV[2])
        redis.call('ZADD', expiries, after(ARGV[2] / 1000), id)
        return 1""",
    "delete": "redis.call('DEL', key(id), log(id)); redis.call('ZREM', leases, id); release(id)",
    # ARGV: id (or empty for any expired lease), lease.
    "claim": """
        local candidates = id == '' and redis.call('ZRANGEBYSCORE', leases, '-inf', after(0), 'LIMIT', 0, 100) or {id}
        for _, each in ipairs(candidates) do
            local work = redis.call('HGET', key(each), 'work')
            redis.call('ZREM', leases, each)  -- a script whose first write frees memory may go on when Redis is full
            if work then
                redis.call('ZADD', leases, after(ARGV[2]), each)
                return {each, redis.call('HINCRBY', key(each), 'fence', 1), work}
            end
        end""",
    # ARGV: id, fence, lease.
    "renew": "return renew(ARGV[2], ARGV[3])",
    # ARGV: id, fence, lease, entry's number, entry, and to finish the record: data.
    # Returns the usage, or nil if the write is refused.
    "append": f"""
        if not renew(ARGV[2], ARGV[3]) then return false end
        local length = redis.call('LLEN', log(id))
        if length < tonumber(ARGV[4]) then return false end  -- a fail-over has lost entries
        if length == tonumber(ARGV[4]) then
            redis.call('RPUSH', log(id), ARGV[5])
            charge(id, {OPEN_LOG_COPIES} * ({ENTRY_OVERHEAD} + #ARGV[5]))
        end
        if ARGV[6] then
            redis.call('HSET', key(id), 'data', ARGV[6])
            redis.call('HDEL', key(id), 'work', 'fence')
            redis.call('ZREM', leases, id)
            release(id)
            enter(id)
        end
        return used(redis.call('HGET', key(id), 'owner'))""",
    # ARGV: id, number of the first entry.
    "log": """
        if redis.call('EXISTS', key(id)) == 0 then return false end
        return {redis.call('LRANGE', log(id), ARGV[2], -1), redis.call('HEXISTS', key(id), 'fence')}""",
    # Returns whether there is more to do. It also scans the store once, to add to the ledger any records that are not
    # in it, as those that release 0.1.0 stored are not.
    "purge": """
        local swept, cursor = sweep(), redis.call('HGET', usage, 'cursor')
        if cursor == '0' or refusal then return swept > 0 end
        local found = redis.call('SCAN', cursor or 0, 'MATCH', key('*'), 'COUNT', 200)
        for _, name in ipairs(found[2]) do enter(name:sub(#key('') + 1)) end
        redis.call('HSET', usage, 'cursor', found[1])
        return true""",
}
