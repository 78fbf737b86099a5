-- Storage for the circuit breaker, whose rules are in Python. A circuit's hash holds a snapshot of its fields
-- and a log of later events, one JSON object on each line. protocol.py explains how workers use them.

local LOG = 'events:1'
local records, appended = {}, {}

-- An event with `keep` creates the record if need be, and makes it last for that long. Any other event means
-- nothing to a healthy circuit, so it is logged only if there is a record.
local function log_event(key, event)
  if event.keep and not records[key] then
    records[key] = {}
  end
  if records[key] then
    local pending = appended[key] or { lines = {}, keep = 0 }
    pending.lines[#pending.lines + 1] = cjson.encode(event) .. '\n'
    pending.keep = math.max(pending.keep, event.keep or 0)
    appended[key] = pending
  end
end

-- The snapshot is stored only if the log still starts with the events that it covers.
local function store_snapshot(key, snapshot)
  local log = call('HGET', key, LOG) or ''
  if string.sub(log, 1, #snapshot.events) ~= snapshot.events then
    return
  end
  local later = string.sub(log, #snapshot.events + 1)
  local is_kept = string.find(later, '"keep"', 1, true)
  if snapshot.blank and not is_kept then
    return call('DEL', key)
  end
  call('HSET', key, LOG, later)
  for field, value in pairs(snapshot.fields) do
    call('HSET', key, field, value)
  end
  if not is_kept then
    call('PEXPIRE', key, digits(math.max(1, snapshot.expires - now)))
  end
end

local function load_records()
  for key, snapshot in pairs(batch.snapshots) do
    store_snapshot(key, snapshot)
  end
  for _, key in ipairs(batch.health) do
    local stored = call('HGETALL', key)
    records[key] = #stored > 0 and {} or nil
    for index = 1, #stored, 2 do
      records[key][stored[index]] = stored[index + 1]
    end
  end
end

local function save_records()
  for key, pending in pairs(appended) do
    records[key][LOG] = (records[key][LOG] or '') .. table.concat(pending.lines)
    call('HSET', key, LOG, records[key][LOG])
    if pending.keep > 0 then
      keep(key, pending.keep)
    end
  end
end
