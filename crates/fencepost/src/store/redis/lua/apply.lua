-- Applies a batch of requests, each with a result of its own.
--
-- KEYS: the token counter, then each request's name and tickets key.
-- ARGV: flags (c: on a cluster, w: WAIT follows), then each request's operation and ticket id,
--       and for `join` and `try` its kind, lease and description. request.lua has the others.
-- A result is a token, 0 (gone), -1 (left), -2 (busy), a waiter's outlook, or an error's text.
-- A sole result that is a number is not put in an array.
--
-- A free lock of the plain layout is taken and released here, without defining a function: that
-- alone would double its cost. A hot one goes to hot.lua, and anything else to request.lua.

local call, keys, args = redis.call, KEYS, ARGV
local micros, micros_text, second, seconds_text, last_token, request, holds, found
local results, index, at = {}, 1, 2

-- Releases come first in a batch, so that those of lone holders share two commands.
local leaves = 0
while args[2 * leaves + 2] == 'leave' do
  leaves = leaves + 1
end
if leaves > 0 then
  local freed, count = {}, 0
  found = call('MGET', unpack(keys, 1, 2 * leaves + 1))
  for place = 2, 2 * leaves, 2 do
    local mark, ticket = found[place], found[place + 1]
    if mark == 'fencepost' and ticket and ticket:find(args[place + 1], 3, true) == 3 then
      freed[count + 1], freed[count + 2], count = keys[place], keys[place + 1], count + 2
      results[place / 2] = -1
    end
  end
  if count > 0 then
    call('DEL', unpack(freed))
  end
end

while args[at] do
  local name, tickets, operation, id = keys[2 * index], keys[2 * index + 1], args[at], args[at + 1]
  local joins = operation == 'join' or operation == 'try'
  local result, width = results[index], joins and 5 or 2

  if not result and not micros then
    local time = call('TIME')
    seconds_text, second = time[1], time[1] * 1000000
    micros = second + time[2]
    micros_text = #time[2] == 6 and seconds_text .. time[2] or ('%.0f'):format(micros)
  end

  local may_be_hot = index <= leaves and found[2 * index] == 'fencepost'
  if joins and args[at + 2]:byte() >= 97 then
    local claimed = redis.pcall('SET', name, 'fencepost', 'NX', 'PX', args[at + 3])
    may_be_hot = not claimed and operation == 'join' and #args[at + 2] == 1
    result = claimed and claimed.err
    if claimed and not result then
      local token, token_text = (last_token or tonumber(call('GET', keys[1])) or 0) + 1
      if token <= micros then
        token, token_text = micros, micros_text
      elseif token - second < 1000000 then
        -- Far cheaper than printing a float.
        token_text = ('%s%06d'):format(seconds_text, token - second)
      end
      local ticket = '1 ' .. id .. ' ' .. args[at + 2] .. ' ' .. micros_text .. ' '
        .. (token_text or ('%.0f'):format(token)) .. ' ' .. args[at + 4]
      if call('SET', tickets, ticket, 'NX', 'PX', args[at + 3]) then
        result, last_token = token, token
      else
        -- Others were here first, and have not yet noticed that the name is free.
        call('DEL', name)
      end
    end
  end

  if may_be_hot and not result then
    local done, outcome, token = pcall(load_hot, name, tickets, at, micros, micros_text,
      last_token or found and tonumber(found[1]) or 0)
    result = not done and type(outcome) == 'table' and outcome.err or outcome
    last_token = token or last_token
  end
  if not result then
    request = request or load_request(micros, micros_text)
    result, last_token, width = request(index, at, last_token)
    holds = holds or (type(result) == 'number' and result > 0)
  end
  results[index] = result
  index, at = index + 1, at + width
end

-- The counter matters only if the clock steps back, or a replica with a slower one takes over.
-- It is also written for a grant that another connection made, as WAIT covers only this one's.
if last_token or (holds and args[1]:find('w', 1, true)) then
  local counter = last_token or tonumber(call('GET', keys[1])) or micros
  local text = counter == micros and micros_text or ('%.0f'):format(counter)
  call('SET', keys[1], text, 'PX', '86400000')
end
return index == 2 and type(results[1]) == 'number' and results[1] or results
