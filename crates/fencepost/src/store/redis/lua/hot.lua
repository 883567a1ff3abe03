-- The two steps of a hot name in the plain layout: a waiter joins behind an exclusive holder, and
-- that holder hands the lock to an exclusive waiter. They store what queue.lua would, in far
-- fewer commands. Anything unusual gives nil before the first write, and is left to queue.lua.
--
-- A `leave` comes here only if the mark stands. Tickets that have expired further back stay until
-- queue.lua next sees the queue.

local name, tickets, at, micros, micros_text, last_token = ...
local call, now, id = redis.call, math.floor(micros / 1000), ARGV[at + 1]
local tag = tickets:sub(#'fencepost:tickets:' + 1)
local order, expiry = 'fencepost:order:' .. tag, 'fencepost:expiry:' .. tag
local leaves = ARGV[at] == 'leave'

-- The holder's successor, or the joiner, which may be there already.
local subject, soonest
if leaves then
  local front = call('ZRANGE', order, '0', '1')
  -- The keys' expiries must be refitted when a detached ticket goes.
  subject = front[1] == id and id:sub(17, 17) == '0' and front[2]
else
  soonest = tonumber(call('ZRANGE', expiry, '0', '0', 'WITHSCORES')[2]) or 0
  subject = soonest > now and id
end
local head = subject and redis.pcall('HMGET', tickets, 'format', 'kind', 'summary', subject) or {}
local size, permits, joins, horizon, turn =
  (head[3] or ''):match('^(%d+) 1 (%d+ %d+) (%d+) (%d+) (%d+)$')
if not size or head[1] ~= '1' or (head[2] ~= 'm' and head[2] ~= 'w') then
  return nil
end

if leaves then
  local start, kind, description = (head[4] or ''):match('^(1 %x+ ([mw]) %d+ )0( .*)$')
  local left = start and (tonumber(call('ZSCORE', expiry, subject)) or 0) - now
  if not start or left <= 0 then
    return nil
  end
  local token = math.max(micros, last_token + 1)
  local token_text = token == micros and micros_text or ('%.0f'):format(token)
  call('ZREM', order, id)
  call('ZREM', expiry, id)
  call('HDEL', tickets, id)
  call('HSET', tickets, subject, start .. token_text .. description, 'kind', kind,
    'summary', ('%d'):format(size - 1) .. head[3]:sub(#size + 1))
  call('PEXPIRE', name, ('%d'):format(left))
  redis.pcall('PUBLISH', 'fencepost:client:' .. subject:sub(1, 16),
    'granted ' .. subject .. ' ' .. token_text)
  return -1, token
end

local expires = now + ARGV[at + 3]
if head[4] or expires > horizon + 0 or call('EXISTS', order) == 0
  or call('MGET', name)[1] ~= 'fencepost' then
  return nil
end
call('HSET', tickets,
  id, '1 ' .. id .. ' ' .. ARGV[at + 2] .. ' ' .. micros_text .. ' 0 ' .. ARGV[at + 4],
  'summary', ('%d 1 %s %.0f %s %s'):format(size + 1, permits, joins + 1, horizon, turn))
call('ZADD', order, joins, id)
call('ZADD', expiry, ('%.0f'):format(expires), id)
return { size - 1, soonest - now, '' }
