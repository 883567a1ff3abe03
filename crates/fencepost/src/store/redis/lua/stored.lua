-- The stored form of a queue, and what keeps it alive.
--
-- A ticket that found its name free is alone in a string, whose time to live is its lease. When a
-- second comes, the string gives way to a hash of tickets and two sorted sets: their order, in
-- which the holders come first, and their expiries.

local layout_of = ...
local call = redis.call
local stored = {}

local FORMAT = '1'
-- How far the three keys outlive the last lease, so that few requests have to move that moment.
local SPARE_MS = 250

-- Lua's own conversion keeps only 14 digits.
local function digits(number)
  return ('%.0f'):format(number)
end
stored.digits = digits

local function refuse(format)
  error('FORMAT ' .. tostring(format), 0)
end

local function parse(text)
  local format, id, kind, joined, token, description =
    text:match('^(%d+) (%x+) (%w+) (%d+) (%d+) (.*)$')
  if format ~= FORMAT then
    refuse(text:match('^%d+'))
  end
  return { id = id, kind = kind, joined = joined, token = token, description = description }
end

function stored.text(ticket)
  return FORMAT .. ' ' .. ticket.id .. ' ' .. ticket.kind .. ' ' .. ticket.joined .. ' '
    .. ticket.token .. ' ' .. ticket.description
end

function stored.holds(ticket)
  return ticket.token ~= '0'
end

function stored.is_exclusive(kind)
  return kind:find('^[mwMW]') ~= nil
end

-- Reads a queue's summary, and changes nothing. `lone` is set for the string form. A queue that
-- has lost one of its keys, as eviction can make it, counts as empty.
function stored.open(name, tickets, micros)
  local tag = tickets:sub(#'fencepost:tickets:' + 1)
  local queue = {
    name = name,
    tickets = tickets,
    order = 'fencepost:order:' .. tag,
    expiry = 'fencepost:expiry:' .. tag,
    now = math.floor(micros / 1000),
    -- The kind of the holders, for which the mark was claimed.
    kind = '',
    size = 0,
    held = 0,
    joins = 0,
    -- How many of the tickets are permits, and the newest one's limit. `mixed` is set while
    -- others may have another.
    permits = 0,
    limit = 0,
    -- When the three keys expire.
    horizon = 0,
    -- When the foreign waiters' last turn ends.
    turn = 0,
  }
  local form = call('TYPE', tickets).ok
  if form == 'string' then
    queue.lone = parse(call('GET', tickets))
  elseif form == 'hash' then
    local head = call('HMGET', tickets, 'format', 'kind', 'summary', 'mixed')
    if head[1] ~= FORMAT then
      refuse(head[1])
    end
    if call('EXISTS', queue.order, queue.expiry) == 2 then
      local size, held, permits, limit, joins, horizon, turn =
        (head[3] or ''):match('^(%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+)$')
      if not (size and head[2]) then
        refuse(nil)
      end
      queue.kind, queue.size, queue.held = head[2], size + 0, held + 0
      queue.permits, queue.limit, queue.joins = permits + 0, limit + 0, joins + 0
      queue.horizon, queue.turn, queue.mixed = horizon + 0, turn + 0, head[4]
    end
  elseif form ~= 'none' then
    refuse(nil)
  end
  return queue
end

-- For a script whose KEYS are pairs of a name and its tickets key: a result for each pair.
function stored.for_each_queue(visit)
  local time = call('TIME')
  local function open_and_visit(index)
    local name, tickets = KEYS[2 * index - 1], KEYS[2 * index]
    return visit(stored.open(name, tickets, time[1] * 1000000 + time[2]), index)
  end
  local results = {}
  for index = 1, #KEYS / 2 do
    local done, result = pcall(open_and_visit, index)
    results[index] = not done and type(result) == 'table' and result.err or result
  end
  return results
end

function stored.erase(queue)
  call('DEL', queue.tickets, queue.order, queue.expiry)
end

function stored.save(queue)
  local summary = ('%d %d %d %.0f %.0f %.0f %.0f'):format(
    queue.size, queue.held, queue.permits, queue.limit, queue.joins, queue.horizon, queue.turn)
  call('HSET', queue.tickets, 'format', FORMAT, 'kind', queue.kind, 'summary', summary)
end

function stored.fetch(queue, id)
  local text = queue.size > 0 and call('HGET', queue.tickets, id)
  return text and parse(text)
end

-- The milliseconds that are left of a ticket's lease.
function stored.left(queue, id)
  return (tonumber(call('ZSCORE', queue.expiry, id)) or 0) - queue.now
end

-- Starts a ticket's lease. Answers whether the summary has changed.
function stored.lease(queue, id, lease)
  local expires = queue.now + lease
  call('ZADD', queue.expiry, digits(expires), id)
  if expires <= queue.horizon then
    return false
  end
  queue.horizon = expires + SPARE_MS
  local horizon = digits(queue.horizon)
  call('PEXPIREAT', queue.tickets, horizon)
  call('PEXPIREAT', queue.order, horizon)
  call('PEXPIREAT', queue.expiry, horizon)
  return true
end

-- Makes the mark last for a holder's lease. Where others share it, it is only ever lengthened.
function stored.cover(queue, kind, lease)
  local layout = layout_of(kind)
  local others = queue.held > 1 and layout.left(queue.name, kind) or 0
  layout.expire(queue.name, kind, digits(math.max(lease, others)))
end

-- Makes the keys and the mark last as long as the leases, and no longer. Else a dead client's keys
-- would stay for as long as the detached ticket that it had resumed.
function stored.fit(queue)
  local last = call('ZRANGE', queue.expiry, '-1', '-1')[1]
  if queue.held > 0 then
    local longest = queue.held == 1 and call('ZRANGE', queue.order, '0', '0')[1] or last
    layout_of(queue.kind).expire(queue.name, queue.kind, digits(stored.left(queue, longest)))
  end
  queue.horizon, queue.changed = 0, true
  stored.lease(queue, last, stored.left(queue, last))
end

return stored
