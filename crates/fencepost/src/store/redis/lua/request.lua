-- One request of apply.lua that is not for a free lock of the plain layout.
--
-- `join_any_limit` and `try_any_limit` may queue beside permits of another limit. `move` has the
-- new id, and then the old id, the lease, the description, the token, and how many adjacent
-- moves are made all together or not at all.

local micros, micros_text = ...
local call = redis.call
local layout_of = load_layout()
local on_cluster = ARGV[1]:find('c', 1, true)
local last_token, queue, moves

local WIDTHS = { join = 5, try = 5, join_any_limit = 5, try_any_limit = 5, move = 7 }

local function draw_token(name, kind)
  local token = math.max(micros, (last_token or tonumber(call('GET', KEYS[1])) or 0) + 1)
  last_token = kind == 'M' and layout_of(kind).fence(name, token) or token
  return last_token
end

local function take_free(name, tickets, id, join)
  if join.kind:byte() >= 97 or call('EXISTS', name, tickets) > 0 then
    return nil
  end
  local token = draw_token(name, join.kind)
  layout_of(join.kind).claim(name, join.kind, join.lease)
  local ticket = ('1 %s %s %s %.0f '):format(id, join.kind, micros_text, token) .. join.description
  call('SET', tickets, ticket, 'PX', join.lease)
  return token
end

local function release_lone(name, tickets, id)
  local holder, kind = (call('MGET', tickets)[1] or ''):match('^1 (%x+) (%u%d*) ')
  local layout = holder == id and layout_of(kind)
  if layout and layout.stands(name, kind) then
    call('DEL', tickets)
    layout.clear(name, kind)
    layout.wake(name, on_cluster)
    return -1
  end
end

local function read_moves(first)
  local all = { done = 0 }
  for at = first, first + (ARGV[first + 6] - 1) * WIDTHS.move, WIDTHS.move do
    all[#all + 1] = { id = ARGV[at + 1], from = ARGV[at + 2], lease = ARGV[at + 3],
      description = ARGV[at + 4], token = ARGV[at + 5], all = all }
  end
  return all
end

local function perform(index, at)
  local name, tickets, operation, id = KEYS[2 * index], KEYS[2 * index + 1], ARGV[at], ARGV[at + 1]
  local request, result
  if operation == 'move' then
    moves = moves and moves.done < #moves and moves or read_moves(at)
    moves.done = moves.done + 1
    request = moves[moves.done]
  elseif WIDTHS[operation] then
    request = { kind = ARGV[at + 2], lease = ARGV[at + 3], description = ARGV[at + 4],
      joined = micros_text, any_limit = operation:find('_', 1, true) }
    operation, result = operation:match('^%a+'), take_free(name, tickets, id, request)
  elseif operation == 'leave' then
    result = release_lone(name, tickets, id)
  end
  if result then
    return result
  end
  queue = queue or load_queue(layout_of, draw_token, on_cluster)
  return queue(name, tickets, micros, operation, id, request)
end

-- Takes the last token that the script has drawn. Gives it back with the result, and with the
-- number of the request's arguments.
return function(index, at, drawn)
  last_token = drawn
  local done, result = pcall(perform, index, at)
  result = not done and type(result) == 'table' and result.err or result
  return result, last_token, WIDTHS[ARGV[at]] or 2
end
