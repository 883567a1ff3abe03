-- Restarts leases. It deletes nothing, so it can run while its slot is being migrated.
--
-- KEYS: each ticket's name and tickets key.
-- ARGV: each ticket's id, its new lease, the token that it must hold (0 for any standing), and its
--       new description ('' to keep it).
-- A result is 1 (renewed), 0 (gone) or an error's text.

local layout_of = load_layout()
local stored = load_stored(layout_of)

return stored.for_each_queue(function(queue, index)
  local id, lease, token, description = unpack(ARGV, 4 * index - 3, 4 * index)
  local ticket = queue.lone or stored.fetch(queue, id)
  if not ticket or ticket.id ~= id or (token ~= '0' and token ~= ticket.token)
    or (not queue.lone and stored.left(queue, id) <= 0) then
    return 0
  end
  if stored.holds(ticket) then
    if not layout_of(ticket.kind).stands(queue.name, ticket.kind) then
      return 0
    end
    stored.cover(queue, ticket.kind, tonumber(lease))
  else
    -- A server that is out of memory lets a script go on once it has set an expiry, as above.
    redis.call('PEXPIREAT', queue.tickets, stored.digits(queue.horizon))
  end
  if queue.lone then
    redis.call('PEXPIRE', queue.tickets, lease)
  elseif stored.lease(queue, id, tonumber(lease)) then
    stored.save(queue)
  end
  if description ~= '' then
    ticket.description = description
    if queue.lone then
      redis.call('SET', queue.tickets, stored.text(ticket), 'PX', lease)
    else
      redis.call('HSET', queue.tickets, id, stored.text(ticket))
    end
  end
  return 1
end)
