-- Holders that are not ours: SET NX clients and Redisson.

local call = redis.call
local foreign = {}

-- A hash with more fields, or a longer string, is taken for an application's data.
local MOST_OWNERS, LONGEST_ID = 10000, 512
-- The handle of a key that keeps us out, but may be no lock. It is never changed.
local DATA = 'data'
-- A revoked holder's value or field starts with this, so that its client no longer finds it.
local BROKEN = 'fencepost:broken:'

local function after_broken(text)
  return text:sub(1, #BROKEN) == BROKEN and text:sub(#BROKEN + 1)
end

-- Redisson's are a UUID and a thread's number. Ours are left when a queue is lost.
local function is_owner(field)
  return field:find('^%x%x%x%x%x%x%x%x%-[%x-]+:%-?%d+') or field:find('^fencepost:')
end

-- Nil unless the hash is a lock of Redisson's kind: it expires, and maps owners to counts.
local function owners_of(name, we_read)
  if call('PTTL', name) < 0 or call('HLEN', name) > MOST_OWNERS then
    return nil
  end
  local redisson = load_redisson()
  local mode, ours = call('HGET', name, 'mode'), redisson.owner(name, 'R')
  -- A reader of ours that died leaves its field for as long as foreign readers keep the hash.
  local skipped = (we_read or not redisson.is_reading(name, ours)) and ours
  local fields, owners = call('HGETALL', name), {}
  for i = 1, #fields, 2 do
    local owner = fields[i]
    if owner ~= 'mode' and owner ~= skipped then
      if not (is_owner(owner) and fields[i + 1]:find('^%d+$')) then
        return nil
      end
      local shares = mode == 'read' or (mode == 'write' and not owner:find(':write$'))
      local was = after_broken(owner)
      owners[#owners + 1] =
        { 'owner ' .. (was or owner), shares and 1 or 0, was and 1 or 0, field = owner }
    end
  end
  return (#owners > 0 or mode == 'read') and owners or nil
end

local function string_holder(name)
  local value = call('PTTL', name) >= 0 and call('GET', name)
  if value and #value <= LONGEST_ID then
    local was = after_broken(value)
    return { { 'string ' .. (was or redis.sha1hex(value)), 0, was and 1 or 0 } }
  end
end

-- For each a handle, whether it shares, and whether it was revoked, which keeps its handle.
-- `kind` is that of our own holders, if there are any.
function foreign.holders(name, kind)
  if kind == 'R' then
    return owners_of(name, true) or {}
  end
  local form = kind == '' and call('TYPE', name).ok or 'none'
  if form == 'none' then
    return {}
  end
  return form == 'string' and string_holder(name) or form == 'hash' and owners_of(name, false)
    or { { DATA, 0, 0 } }
end

-- The holder with this handle, if it is still there, and how many there are.
local function find(name, kind, handle)
  local holders = foreign.holders(name, kind)
  for _, holder in ipairs(holders) do
    if holder[1] == handle and handle == DATA then
      local lasting = call('PTTL', name) < 0 and ' with no expiry' or ''
      error('KEPT ' .. call('TYPE', name).ok .. lasting, 0)
    elseif holder[1] == handle then
      return holder, #holders
    end
  end
end

-- Makes the holder's renewal and release miss, and keeps the name taken until its expiry.
function foreign.revoke(name, kind, handle)
  local holder = find(name, kind, handle)
  if not holder or holder[3] == 1 then
    return holder
  elseif holder.field then
    load_redisson().rename(name, holder.field, BROKEN .. holder.field)
  else
    call('SET', name, BROKEN .. handle:sub(#'string ' + 1), 'KEEPTTL')
  end
  return holder
end

-- Answers whether the holder was still there.
function foreign.evict(name, kind, handle, on_cluster)
  local holder, count = find(name, kind, handle)
  if holder and (count > 1 or kind ~= '') then
    call('HDEL', name, holder.field)
  elseif holder then
    call('DEL', name)
    load_redisson().wake(name, on_cluster)
  end
  return holder
end

return foreign
