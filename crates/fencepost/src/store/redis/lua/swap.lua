-- Replaces a run-once record if it has the expected version.
--
-- KEYS: the record's key, and on a server that may evict it, the two keys of copies.lua.
-- ARGV: flags (r: only read, w: WAIT follows, a: any key may be evicted), the expected and the new
--       header ('' for no record), the new body, and how long to keep it.
-- The result is 1 if the new record is in place, and 0 if nobody can tell whether there was one.
-- Otherwise it is the stored value, or nil.

local key, flags, expected, new = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local copies = KEYS[2] and load_copies()
local original = redis.call('GET', key)
local value = original or copies and copies.get(key) or false
local header = value and (value:match('^%d+ %d+ ') or value) or ''

if flags:find('r', 1, true) or (header ~= expected and header ~= new) then
  -- WAIT covers only this connection's writes, so make one that changes nothing.
  local left = original and flags:find('w', 1, true) and redis.call('PTTL', key)
  if left and left > 0 then
    redis.pcall('PEXPIRE', key, ('%.0f'):format(left))
  end
  return value
end
-- A resent swap writes again, for the same reason.
if new == '' then
  redis.call('DEL', key)
  if copies then
    copies.remove(key)
  end
  return 1
end
if copies and flags:find('a', 1, true) and copies.may_be_lost() then
  if not value then
    return 0
  end
  -- A new hash would pass for a complete one.
  copies = nil
end
-- A server that is out of memory lets a script go on once it has set an expiry.
if value then
  redis.call('PEXPIRE', key, ARGV[5])
end
redis.call('SET', key, new .. ARGV[4], 'PX', ARGV[5])
if copies then
  copies.put(key, new, ARGV[4], ARGV[5])
end
return 1
