-- Copies of run-once records, for a server that may evict them.
--
-- They are all in one hash with no expiry, which the volatile-* policies never evict. A copy is
-- its record's expiry, a space, and the record; of a long record, only the header.

local call = redis.call
local hash, expiries = KEYS[2], KEYS[3]
local copies = {}

-- The first is the store's SMALL_RECORD_BYTES, which no runner's mark exceeds.
local LONGEST_COPY, SWEPT = 1024, '8'

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

function copies.get(key)
  local expires, record = (call('HGET', hash, key) or ''):match('^(%d+) (.*)$')
  return expires and expires + 0 > now and record
end

-- Under an allkeys-* policy the hash can be evicted too, and with it all that it knew.
function copies.may_be_lost()
  return call('EXISTS', hash) == 0 and not call('INFO', 'stats'):find('\nevicted_keys:0\r', 1, true)
end

function copies.remove(key)
  call('HDEL', hash, key)
  call('ZREM', expiries, key)
end

-- The field `format` keeps the hash from vanishing with its last copy.
function copies.put(key, header, body, keep)
  local stale = call('ZRANGEBYSCORE', expiries, '-inf', ('%.0f'):format(now), 'LIMIT', '0', SWEPT)
  for _, old in ipairs(stale) do
    copies.remove(old)
  end
  local expires = ('%.0f'):format(now + keep)
  call('HSET', hash, 'format', '1', key,
    expires .. ' ' .. header .. (#body <= LONGEST_COPY and body or ''))
  call('ZADD', expiries, expires, key)
end

return copies
