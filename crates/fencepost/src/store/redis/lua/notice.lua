-- Dates an event for which the server gives no date: its start, or its latest eviction.
--
-- The first client to notice the event leaves a note. One that saw it happen confirms the note,
-- which tells the others that it was recent. The key has no expiry, so few policies evict it.
--
-- KEYS: the note.
-- ARGV: the event's name; 1 if it is news whatever the note says; and from a witness, the date of
--       the last note that it knew (or 0), else ''.
-- The result is the note's date, its age in milliseconds, and 1 if it is confirmed.

-- Clients that notice one event together must not undo each other's notes.
local TOGETHER_MS = 1000

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local note = redis.call('GET', KEYS[1]) or ''
local event, date, confirmed = note:match('^1 (%S+) (%d+) ([01])$')
local is_news = ARGV[2] == '1'

if event ~= ARGV[1] or now < date + 0 or (is_news and now - date >= TOGETHER_MS) then
  date, confirmed = ('%.0f'):format(now), '0'
end
if ARGV[3] ~= '' and (is_news or ARGV[3] ~= date) then
  confirmed = '1'
end
local new = '1 ' .. ARGV[1] .. ' ' .. date .. ' ' .. confirmed
if new ~= note then
  redis.call('SET', KEYS[1], new)
end
return { date + 0, now - date, confirmed + 0 }
