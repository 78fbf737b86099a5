-- Workers take turns at a full limit or budget. Each that waits has one place, and room is kept for the
-- places ahead: otherwise the worker that frees a slot would always be the first to ask for it.

local PLACE_LASTS = 3000 -- A worker that still waits asks again every second.
local queues = {}

local function save_place(queue, place)
  local fields = {
    place.order, digits(place.expires), place.reason, digits(place.tokens), digits(place.nanos),
  }
  call('HSET', queue, place.worker, table.concat(fields, ' '))
end

local function places_in(queue)
  if not queues[queue] then
    local places, stored = {}, call('HGETALL', queue)
    for i = 1, #stored, 2 do
      local order, expires, reason, tokens, nanos =
        string.match(stored[i + 1], '(%d+) (%d+) (%a+) (%d+) (%d+)')
      if tonumber(expires) <= now then
        call('HDEL', queue, stored[i])
      else
        places[#places + 1] = {
          worker = stored[i], order = tonumber(order), expires = tonumber(expires), reason = reason,
          tokens = tonumber(tokens), nanos = tonumber(nanos),
        }
      end
    end
    table.sort(places, function(one, other) return one.order < other.order end)
    queues[queue] = places
  end
  return queues[queue]
end

local function own_place(queue)
  for index, place in ipairs(places_in(queue)) do
    if place.worker == batch.worker then
      return place, index
    end
  end
end

-- Returns the calls, tokens and money to keep room for.
-- A call that does not wait is behind every other worker.
local function ahead_in(queue, waiting)
  local calls, tokens, nanos = 0, 0, 0
  for _, place in ipairs(places_in(queue)) do
    if place.worker ~= batch.worker then
      calls, tokens, nanos = calls + 1, tokens + place.tokens, nanos + place.nanos
    elseif waiting then
      break
    end
  end
  return calls, tokens, nanos
end

local function stay(queue, place)
  place.expires = now + PLACE_LASTS
  save_place(queue, place)
  call('PEXPIRE', queue, PLACE_LASTS)
end

local function join(queue, reason, tokens, nanos)
  local places, place = places_in(queue), own_place(queue)
  if not place then
    place = { worker = batch.worker, order = #places > 0 and places[#places].order + 1 or 1 }
    places[#places + 1] = place
  end
  place.reason, place.tokens, place.nanos = reason, tokens, nanos
  stay(queue, place)
end

-- A free slot wakes one worker, and freed tokens or money wake all that wait for them. A request stays in the
-- window when it ends, so those who wait for a request are woken only if `frees_request` is set.
local function wake(queue, frees_request)
  local slot = true
  for _, place in ipairs(places_in(queue)) do
    local reason = place.reason
    if reason == 'tokens' or reason == 'reserved' or (reason == 'concurrency' and slot)
      or (reason == 'requests' and frees_request) then
      slot = slot and reason ~= 'concurrency'
      place.reason = 'woken'
      save_place(queue, place)
      -- The sender could not declare this key, so writing it can fail while a cluster slot moves. That is
      -- harmless, because a waiting worker also asks every second.
      local wakeup_key = batch.prefix .. 'bell:' .. place.worker
      redis.pcall('RPUSH', wakeup_key, queue)
      redis.pcall('PEXPIRE', wakeup_key, PLACE_LASTS)
    end
  end
end

local function leave(queue, served)
  local place, index = own_place(queue)
  if place then
    table.remove(queues[queue], index)
    call('HDEL', queue, batch.worker)
    if not served then
      wake(queue, true)
    end
  end
end
