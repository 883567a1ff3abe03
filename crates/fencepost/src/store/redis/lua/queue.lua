-- The queue of one name, for both layouts. Each step costs the same however many wait, but for a
-- logarithm and the tickets that it grants or expires.

local layout_of, draw_token, on_cluster = ...
local call = redis.call
local stored = load_stored(layout_of)
local digits, holds = stored.digits, stored.holds

local REVOKED, GONE, LEFT, BUSY = 1, 0, -1, -2
-- Handing the lock from ticket to ticket would starve Redisson's waiters. So, while there are any,
-- a release now and then leaves it free for a moment.
local TURN_MS, BETWEEN_TURNS_MS = 20, 100

-- A message that cannot be sent only costs time, as waiters also poll.
local function tell(id, message)
  redis.pcall('PUBLISH', 'fencepost:client:' .. id:sub(1, 16), message)
end

local function limit_of(kind)
  return tonumber(kind:sub(2))
end

-- As TicketId::DETACHED: the second bit of the id's second half.
local function is_detached(id)
  return tonumber(id:sub(17, 17), 16) % 8 >= 4
end

local function add(queue, ticket, lease)
  if queue.size == 0 then
    stored.erase(queue)
    queue.horizon = 0
  end
  call('HSET', queue.tickets, ticket.id, stored.text(ticket))
  queue.changed = true
  call('ZADD', queue.order, digits(queue.joins), ticket.id)
  stored.lease(queue, ticket.id, lease)
  queue.size, queue.joins = queue.size + 1, queue.joins + 1
  local limit = limit_of(ticket.kind)
  if limit then
    queue.permits, queue.limit = queue.permits + 1, limit
  end
end

local function remove(queue, ticket)
  call('ZREM', queue.order, ticket.id)
  call('ZREM', queue.expiry, ticket.id)
  call('HDEL', queue.tickets, ticket.id)
  queue.size, queue.changed, queue.moved = queue.size - 1, true, true
  if holds(ticket) then
    queue.held = queue.held - 1
  end
  if limit_of(ticket.kind) then
    queue.permits = queue.permits - 1
  end
  queue.refit = queue.refit or is_detached(ticket.id)
end

local function take_away(queue, ticket)
  remove(queue, ticket)
  tell(ticket.id, 'gone ' .. ticket.id)
end

-- Brings a queue into its full form, with only the tickets that still count.
local function refresh(queue)
  local lone = queue.lone
  if lone then
    -- Redis 7.0's clock runs on during a script, and a stall since `now` must not cut the lease.
    local left, time = call('PTTL', queue.tickets), call('TIME')
    local stalled = time[1] * 1000 + math.floor(time[2] / 1000) - queue.now
    add(queue, lone, left + math.max(stalled, 0))
    queue.kind, queue.held, queue.lone = lone.kind, 1, nil
  end
  if queue.size == 0 then
    return
  end
  for _, id in ipairs(call('ZRANGEBYSCORE', queue.expiry, '-inf', digits(queue.now))) do
    remove(queue, stored.fetch(queue, id))
  end
  -- Without the mark, a foreign client may be in: DEL and forceUnlock take the lock away.
  if queue.kind ~= '' and not layout_of(queue.kind).stands(queue.name, queue.kind) then
    if queue.held > 0 then
      for _, id in ipairs(call('ZRANGE', queue.order, '0', digits(queue.held - 1))) do
        take_away(queue, stored.fetch(queue, id))
      end
    end
    queue.kind, queue.changed, queue.lost_mark = '', true, true
  end
end

local function has_room(queue)
  return queue.held == 0
    or (not stored.is_exclusive(queue.kind) and queue.held < (limit_of(queue.kind) or math.huge))
end

local function clear_mark(queue)
  queue.cleared = layout_of(queue.kind)
  queue.cleared.clear(queue.name, queue.kind)
  queue.kind, queue.changed = '', true
end

local function offer_turn(queue)
  local wake = queue.held == 0 and queue.size > 0 and queue.kind ~= ''
    and layout_of(queue.kind).wake
  if wake and math.abs(queue.now - queue.turn) >= BETWEEN_TURNS_MS then
    clear_mark(queue)
    queue.turn = queue.now + (wake(queue.name, on_cluster) and TURN_MS or 0)
    queue.cleared = nil
  end
end

-- A clock that steps back must not lengthen the turn.
local function turn_left(queue)
  local left = queue.turn - queue.now
  return left > 0 and left <= TURN_MS and left
end

-- Grants the first waiter if it fits. `blocked` is set if only foreign clients are in its way.
local function grant_next(queue)
  local place = digits(queue.held)
  local ticket = stored.fetch(queue, call('ZRANGE', queue.order, place, place)[1])
  local kind, left = ticket.kind, stored.left(queue, ticket.id)
  if queue.held > 0 and kind ~= queue.kind then
    return false
  end
  if queue.held == 0
    and (turn_left(queue) or not layout_of(kind).claim(queue.name, kind, digits(left))) then
    queue.blocked = ticket.id
    return false
  end
  queue.kind, queue.changed = kind, true
  ticket.token = digits(draw_token(queue.name, kind))
  call('HSET', queue.tickets, ticket.id, stored.text(ticket))
  queue.held = queue.held + 1
  if queue.held > 1 then
    stored.cover(queue, kind, left)
  end
  -- The mark may have been evicted, which only a poll finds out.
  if ticket.id ~= queue.asker and queue.lost_mark then
    tell(ticket.id, 'check ' .. ticket.id)
  elseif ticket.id ~= queue.asker then
    tell(ticket.id, 'granted ' .. ticket.id .. ' ' .. ticket.token)
  end
  return true
end

local function settle(queue)
  if queue.held == 0 and queue.kind ~= '' then
    clear_mark(queue)
  end
  queue.blocked = nil
  repeat until not (queue.held < queue.size and has_room(queue) and grant_next(queue))
end

-- Tells those whom the changes concern, but did not grant.
local function announce(queue)
  local wake = queue.cleared and queue.cleared.wake
  if wake and (queue.kind == '' or queue.kind == 'R') then
    wake(queue.name, on_cluster)
  end
  -- Only the first waiter watches a foreign holder, and this one may not know that it is first.
  if queue.moved and queue.blocked and queue.blocked ~= queue.asker then
    tell(queue.blocked, 'check ' .. queue.blocked)
  end
end

-- The waiters ahead, the milliseconds until something expires (or -1), and the type of a foreign
-- key that is all that keeps the ticket out.
local function outlook(queue, id)
  if queue.blocked == id then
    return { 0, turn_left(queue) or call('PTTL', queue.name), call('TYPE', queue.name).ok }
  end
  local soonest = call('ZRANGE', queue.expiry, '0', '1', 'WITHSCORES')
  local expires = soonest[1] == id and soonest[4] or soonest[2]
  return { call('ZRANK', queue.order, id) - queue.held, tonumber(expires) - queue.now, '' }
end

local operations = {}

function operations.poll(queue, id)
  settle(queue)
  local ticket = stored.fetch(queue, id)
  if not ticket then
    return GONE
  end
  return holds(ticket) and tonumber(ticket.token) or outlook(queue, id)
end

-- Another limit than this one that a permit in the queue has, if any.
local function other_limit(queue, limit)
  if queue.permits == 0 or not queue.mixed then
    return queue.permits > 0 and queue.limit ~= limit and queue.limit
  end
  for _, id in ipairs(call('ZRANGE', queue.order, '0', '-1')) do
    local theirs = limit_of(stored.fetch(queue, id).kind)
    if theirs and theirs ~= limit then
      return theirs
    end
  end
  call('HDEL', queue.tickets, 'mixed')
end

local function enqueue(queue, id, request)
  local limit = limit_of(request.kind)
  if limit and request.any_limit then
    -- The grant rule stops at the first ticket of another kind, so both limits hold.
    if queue.permits > 0 and queue.limit ~= limit then
      call('HSET', queue.tickets, 'mixed', '1')
    end
  elseif limit then
    local theirs = other_limit(queue, limit)
    if theirs then
      settle(queue)
      error('LIMIT ' .. digits(theirs), 0)
    end
  end
  -- No lock library leaves a list, a set or a hash without an expiry, so none of those would go.
  local form = queue.held == 0 and call('TYPE', queue.name).ok or 'none'
  if form ~= 'none' and form ~= 'string' and (form ~= 'hash' or call('PTTL', queue.name) == -1) then
    settle(queue)
    error('DATA ' .. form, 0)
  end
  request.id, request.token = id, '0'
  add(queue, request, tonumber(request.lease))
end

function operations.join(queue, id, request)
  if not stored.fetch(queue, id) then
    enqueue(queue, id, request)
  end
  return operations.poll(queue, id)
end

function operations.try(queue, id, request)
  if stored.fetch(queue, id) then
    return operations.poll(queue, id)
  end
  enqueue(queue, id, request)
  local standing = operations.poll(queue, id)
  if type(standing) == 'number' then
    return standing
  end
  -- Nobody's place has changed by this, so there is no news in it.
  local moved = queue.moved
  remove(queue, request)
  queue.moved = moved
  return BUSY
end

function operations.leave(queue, id)
  local ticket = stored.fetch(queue, id)
  if ticket then
    remove(queue, ticket)
    offer_turn(queue)
  end
  settle(queue)
  return ticket and LEFT or GONE
end

function operations.downgrade(queue, id)
  local ticket = stored.fetch(queue, id)
  local held = ticket and holds(ticket)
  if held and stored.is_exclusive(ticket.kind) then
    local kind = ticket.kind:find('^%u') and 'R' or 'r'
    clear_mark(queue)
    layout_of(kind).claim(queue.name, kind, digits(stored.left(queue, id)))
    ticket.kind, queue.kind = kind, kind
    call('HSET', queue.tickets, id, stored.text(ticket))
  end
  settle(queue)
  return held and tonumber(ticket.token) or GONE
end

-- As TicketId::revoked: the id with the top bit of its second half set.
local function revoked(id)
  return id:sub(1, 16) .. ('%x'):format(tonumber(id:sub(17, 17), 16) % 8 + 8) .. id:sub(18)
end

-- A handle is a ticket's id, or one that foreign.lua made.
local function is_id(handle)
  return #handle == 32 and handle:find('^%x+$')
end

-- A join that was delayed may have put the old id back, as a waiter.
local function holder_of(queue, id)
  local ticket = stored.fetch(queue, revoked(id)) or stored.fetch(queue, id)
  return ticket and holds(ticket) and ticket
end

local function rename(queue, ticket, id)
  for _, set in ipairs({ queue.order, queue.expiry }) do
    local score = call('ZSCORE', set, ticket.id)
    call('ZADD', set, score, id)
    call('ZREM', set, ticket.id)
  end
  local old = ticket.id
  ticket.id = id
  call('HSET', queue.tickets, id, stored.text(ticket))
  call('HDEL', queue.tickets, old)
end

-- The ticket that a move is about: under its new id if the move is sent again.
local function movable(queue, move)
  local ticket = stored.fetch(queue, move.id) or stored.fetch(queue, move.from)
  return ticket and holds(ticket) and ticket.token == move.token and ticket
end

function operations.move(queue, id, move)
  local all = move.all
  if all.are_there == nil then
    all.are_there = true
    for _, other in ipairs(all) do
      all.are_there = all.are_there and movable(queue, other) and true or false
    end
  end
  local ticket = all.are_there and movable(queue, move)
  -- Tickets may have expired on the way here.
  settle(queue)
  if not ticket then
    return GONE
  elseif ticket.kind == 'R' and is_detached(id) then
    error('READER of Redisson', 0)
  end
  local lease, left = tonumber(move.lease), stored.left(queue, ticket.id)
  -- A server that is out of memory lets a script go on once it has set an expiry.
  call('PEXPIREAT', queue.tickets, digits(queue.horizon))
  if ticket.id == id then
    lease = math.max(lease, left)
  else
    ticket.description = move.description
    rename(queue, ticket, id)
  end
  stored.lease(queue, id, lease)
  queue.refit = true
  -- The first waiter sleeps until the old expiry.
  if lease < left and queue.held < queue.size then
    local first = call('ZRANGE', queue.order, digits(queue.held), digits(queue.held))[1]
    tell(first, 'check ' .. first)
  end
  return tonumber(ticket.token)
end

function operations.revoke(queue, handle)
  local found
  if is_id(handle) then
    found = holder_of(queue, handle)
    if found and found.id ~= revoked(handle) then
      rename(queue, found, revoked(handle))
      tell(handle, 'gone ' .. handle)
    end
  else
    found = load_foreign().revoke(queue.name, queue.kind, handle)
  end
  settle(queue)
  return found and REVOKED or GONE
end

function operations.evict(queue, handle)
  local found
  if is_id(handle) then
    found = holder_of(queue, handle)
    if found then
      take_away(queue, found)
    end
  else
    found = load_foreign().evict(queue.name, queue.kind, handle, on_cluster)
    queue.moved = true
  end
  settle(queue)
  return found and LEFT or GONE
end

local function perform(queue, operation, id, request)
  refresh(queue)
  return operations[operation](queue, id, request)
end

return function(name, tickets, micros, operation, id, request)
  local queue = stored.open(name, tickets, micros)
  queue.asker = id
  -- Scripts do not roll back, so the summary must follow whatever was done before an error.
  local done, result = pcall(perform, queue, operation, id, request)
  if done and queue.refit and queue.size > 0 then
    stored.fit(queue)
  end
  if queue.changed and queue.size == 0 then
    stored.erase(queue)
  elseif queue.changed then
    stored.save(queue)
  end
  announce(queue)
  if not done then
    error(result, 0)
  end
  return result
end
