-- The Redisson layout's mark: a hash at the lock's name, in which all our holders are one owner.
-- It always has a mode, since RReadWriteLock takes a hash without one for a free lock.

local call = redis.call
local redisson = {}

-- How many of one reader's nested holds are looked at.
local MOST_HOLDS = 1000

local function braced(name)
  return name:find('{', 1, true) and name or '{' .. name .. '}'
end

-- The length keeps apart the hold keys of "job" and "{job}".
function redisson.owner(name, kind)
  return 'fencepost:' .. #name .. (kind == 'R' and '' or ':write')
end

-- A reader counts as alive for as long as one of these keys does.
local function hold_key(name, owner, count)
  return braced(name) .. ':' .. owner .. ':rwlock_timeout:' .. count
end

-- Gives an owner's holds to another, with the time that they have left.
function redisson.rename(name, old, new)
  local holds = call('HGET', name, old)
  call('HSET', name, new, holds)
  call('HDEL', name, old)
  for count = 1, math.min(tonumber(holds), MOST_HOLDS) do
    local left = call('PTTL', hold_key(name, old, count))
    if left > 0 then
      call('SET', hold_key(name, new, count), '1', 'PX', ('%.0f'):format(left))
      call('DEL', hold_key(name, old, count))
    end
  end
end

function redisson.is_reading(name, owner)
  return call('EXISTS', name, hold_key(name, owner, 1)) == 2
end

local function is_hash(name)
  return call('TYPE', name).ok == 'hash'
end

-- Foreign readers share the hash, and may need it for longer than we do.
local function outlast(name, ttl)
  if call('PTTL', name) < tonumber(ttl) then
    call('PEXPIRE', name, ttl)
  end
end

function redisson.claim(name, kind, ttl)
  local reads = kind == 'R'
  local owner = redisson.owner(name, kind)
  if call('EXISTS', name) == 0 then
    call('HSET', name, 'mode', reads and 'read' or 'write', owner, '1')
    call('PEXPIRE', name, ttl)
  elseif reads and is_hash(name) and call('HGET', name, 'mode') == 'read'
    -- An owner of ours whose queue was lost may still be reading.
    and not redisson.stands(name, kind) then
    call('HSET', name, owner, '1')
    outlast(name, ttl)
  else
    return false
  end
  if reads then
    call('SET', hold_key(name, owner, 1), '1', 'PX', ttl)
  end
  return true
end

function redisson.stands(name, kind)
  local owner = redisson.owner(name, kind)
  return is_hash(name) and call('HEXISTS', name, owner) == 1
    and (kind ~= 'R' or redisson.is_reading(name, owner))
end

function redisson.left(name, kind)
  return call('PTTL', kind == 'R' and hold_key(name, redisson.owner(name, kind), 1) or name)
end

function redisson.expire(name, kind, ttl)
  if kind == 'R' then
    call('PEXPIRE', hold_key(name, redisson.owner(name, kind), 1), ttl)
    outlast(name, ttl)
  else
    call('PEXPIRE', name, ttl)
  end
end

-- How long the last of the hash's readers has left.
local function longest_hold(name)
  local longest = 0
  local fields = call('HGETALL', name)
  for i = 1, #fields, 2 do
    for count = 1, math.min(tonumber(fields[i + 1]) or 0, MOST_HOLDS) do
      longest = math.max(longest, call('PTTL', hold_key(name, fields[i], count)))
    end
  end
  return longest
end

function redisson.clear(name, kind)
  local others_left = 0
  if kind == 'R' then
    local owner = redisson.owner(name, kind)
    call('HDEL', name, owner)
    call('DEL', hold_key(name, owner, 1))
    others_left = longest_hold(name)
  end
  if others_left > 0 then
    call('PEXPIRE', name, ('%.0f'):format(others_left))
  else
    call('DEL', name)
  end
end

-- Tells the waiters of RLock, RReadWriteLock and RFairLock. It may fail: they have timers too.
-- Answers whether anyone was listening.
function redisson.wake(name, on_cluster)
  local tag, listeners = braced(name), 0
  local function publish(channel, message)
    listeners = listeners + (tonumber(redis.pcall('PUBLISH', channel, message)) or 0)
    if on_cluster then
      listeners = listeners + (tonumber(redis.pcall('SPUBLISH', channel, message)) or 0)
    end
  end
  publish('redisson_rwlock:' .. tag, '1')
  -- A 1 wakes only the threads that sleep already. A 0 is kept for one that is about to.
  -- On a cluster, the count misses those who listen on other nodes.
  if on_cluster or listeners > 0 then
    publish('redisson_rwlock:' .. tag, '0')
  end
  publish('redisson_lock__channel:' .. tag, '0')
  local first = redis.pcall('LINDEX', 'redisson_lock_queue:' .. tag, '0')
  if type(first) == 'string' then
    publish('redisson_lock__channel:' .. tag .. ':' .. first, '0')
  end
  return listeners > 0
end

-- Takes RFencedLock's next token, raised to `least`.
function redisson.fence(name, least)
  local key = 'redisson_lock_token:' .. braced(name)
  local token = math.max(least, (tonumber(call('GET', key)) or 0) + 1)
  -- Lua's numbers stop counting at 2^53.
  if token > 9e15 then
    error('the counter at ' .. key .. ' is too large to count on from', 0)
  end
  call('SET', key, ('%.0f'):format(token))
  return token
end

return redisson
