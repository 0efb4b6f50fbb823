"""The Redis store's writes, as Lua scripts.

Redis does not roll back a script that fails midway, so each one makes its checks before its first write.
A `#!lua` script is refused whole when memory is full; `allow-oom` marks those that must run to free some.
"""

CHANNEL = "orthostream:changes"
GONE, FENCED, INCOMPLETE, SUPERSEDED = -1, -2, -3, -4
KEY_USED, APPENDED = range(2)  # how an answer to a commit starts

# The order in which a stream's keys are passed. `extra` is the writer's key or an upload.
# A large entry's data is in a hash of chunks, named by the log and its position. `chunked` lists those.
KEY_NAMES = ("head", "log", "checkpoint", "receipts", "old_receipts", "chunked")
_PRELUDE = f"""
local {", ".join(KEY_NAMES)}, extra = unpack(KEYS)
local incarnation, holder = ARGV[1], ARGV[2]
local function whole(number) return string.format('%.0f', number) end
"""
_GUARD = f"""
local found = redis.call('HMGET', head, 'incarnation', 'holder')
if found[1] ~= incarnation then return {GONE} end
if holder ~= '' and found[2] ~= holder then return {FENCED} end
"""
_DROP_CHUNKS = """
local function drop_chunks(limit)
    for _, key in ipairs(redis.call('ZRANGEBYSCORE', chunked, 0, limit)) do redis.call('UNLINK', key) end
    redis.call('ZREMRANGEBYSCORE', chunked, 0, limit)
end
"""


def _script(body: str, *, when_full: bool = False, guard: str = _GUARD) -> str:
    return ("#!lua flags=allow-oom" if when_full else "#!lua") + _PRELUDE + guard + body


ENROL = """#!lua
local member, limit = ARGV[1], tonumber(ARGV[2])
if not redis.call('ZSCORE', KEYS[1], member) and redis.call('ZCARD', KEYS[1]) >= limit then return 0 end
redis.call('ZADD', KEYS[1], ARGV[3], member)
return 1
"""

MARK = """#!lua flags=allow-oom
return redis.call('SET', KEYS[1], '', 'EX', 1)
"""

UPLOAD = """#!lua flags=allow-oom
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
return redis.call('EXPIRE', KEYS[1], ARGV[3])
"""

CREATE = _script(
    f"""
local name, created, position, chunks, receipts_ms = unpack(ARGV, 3)
local current = redis.call('HGET', head, 'incarnation')
if current then return current == incarnation and 1 or 0 end
if redis.call('HLEN', extra) ~= tonumber(chunks) then return {INCOMPLETE} end
redis.call('UNLINK', log, checkpoint, receipts, old_receipts)
redis.call('RENAME', extra, checkpoint)
redis.call('PERSIST', checkpoint)
if redis.call('EXISTS', KEYS[8]) == 1 then
    redis.call('RENAME', KEYS[8], old_receipts)
    redis.call('PEXPIRE', old_receipts, receipts_ms)
end
redis.call('HSET', head, 'incarnation', incarnation, 'created', created, 'trimmed', 0, 'chunks', chunks,
    'position', position, 'token', incarnation, 'saved', position, 'saved_token', incarnation)
redis.pcall('PUBLISH', '{CHANNEL}', name)
return 1
""",
    guard="",
)

DELETE = _script(
    _DROP_CHUNKS + "drop_chunks('inf') return redis.call('UNLINK', unpack(KEYS))", when_full=True
)

# Receipts fill one hash for a retention period, then a second, so that none needs an expiry of its own.
APPEND = _script(f"""
local name, sequence, token, size, receipts_ms, data = unpack(ARGV, 3, 8)
local upload = KEYS[8]  -- if there is one, `data` is the number of its chunks
local last = redis.call('HMGET', extra, 'sequence', 'position', 'previous')
if last[1] == sequence then return {{{APPENDED}, last[2], last[3]}} end
if last[1] and tonumber(last[1]) > tonumber(sequence) then return {SUPERSEDED} end

local used = {{{KEY_USED}}}
for i = 9, #ARGV, 2 do
    local digest = redis.call('HGET', receipts, ARGV[i]) or redis.call('HGET', old_receipts, ARGV[i])
    if digest then used[#used + 1] = ARGV[i]; used[#used + 1] = digest end
end
if #used > 1 then return used end
if upload and redis.call('HLEN', upload) ~= tonumber(data) then return {INCOMPLETE} end

local before = redis.call('HMGET', head, 'position', 'token')
local position = whole(before[1] + size)
redis.call('XADD', log, position .. '-0', 'previous', before[2], 'token', token, upload and 'chunks' or 'data', data)
if upload then
    local key = log .. ':' .. position
    redis.call('RENAME', upload, key)
    redis.call('PERSIST', key)
    redis.call('ZADD', chunked, position, key)
end
redis.call('HSET', head, 'position', position, 'token', token)
redis.call('HSET', extra, 'sequence', sequence, 'position', position, 'previous', before[2])
redis.call('EXPIRE', extra, 600)
if #ARGV > 8 then
    local left = redis.call('PTTL', receipts)
    if left >= 0 and left < receipts_ms * 1.1 then
        redis.call('UNLINK', old_receipts)
        redis.call('RENAME', receipts, old_receipts)
    end
    for i = 9, #ARGV, 2 do redis.call('HSET', receipts, ARGV[i], ARGV[i + 1]) end
    redis.call('PEXPIRE', receipts, whole(receipts_ms * 2.1), 'NX')
end
redis.pcall('PUBLISH', '{CHANNEL}', name)
return {{{APPENDED}, position, before[2]}}
""")

LEASE = _script(
    """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local left = (redis.call('HGET', head, 'expires') or 0) - now
if found[2] ~= ARGV[3] and left > 0 then return left end
redis.call('HSET', head, 'holder', ARGV[3], 'expires', whole(now + ARGV[4]))
return 0
""",
    when_full=True,
)

SET_NOTE = _script("return redis.call('HSET', head, 'note:' .. ARGV[3], ARGV[4])", when_full=True)

SAVE = _script(
    f"""
local position, token, chunks = unpack(ARGV, 3)
if tonumber(position) <= tonumber(redis.call('HGET', head, 'saved')) then return 0 end
local entry = redis.call('XRANGE', log, position, position)[1]
if not entry or entry[2][4] ~= token then return 0 end
if redis.call('HLEN', extra) ~= tonumber(chunks) then return {INCOMPLETE} end
redis.call('UNLINK', checkpoint)
redis.call('RENAME', extra, checkpoint)
redis.call('PERSIST', checkpoint)
return redis.call('HSET', head, 'saved', position, 'saved_token', token, 'chunks', chunks)
""",
    when_full=True,
)

TRIM = _script(
    _DROP_CHUNKS
    + """
local marks = redis.call('HMGET', head, 'saved', 'trimmed', 'position')
local limit = math.min(ARGV[3], marks[1])
drop_chunks(whole(limit))
if limit == tonumber(marks[3]) then
    redis.call('UNLINK', log)
else
    redis.call('XTRIM', log, 'MINID', whole(limit + 1))
end
return redis.call('HSET', head, 'trimmed', whole(math.max(limit, marks[2])))
""",
    when_full=True,
)
