-- Picks out run-once records, and changes nothing.
--
-- KEYS: the records' keys.
-- ARGV: a text, and within how many bytes of a record's start it must end.
-- A result is the record, or 0.

local results = {}
for index, key in ipairs(KEYS) do
  local value = redis.call('MGET', key)[1]
  results[index] = value and value:sub(1, tonumber(ARGV[2])):find(ARGV[1], 1, true) and value or 0
end
return results
