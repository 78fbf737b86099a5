-- Limits. A meter has three keys: `busy` holds the attempts in flight by the end of their lease, `window`
-- holds the last minute's attempts by their start, and `tokens` holds their tokens and the total.

local WINDOW = 60000
local pruned = {}

local function has_window(meter)
  return meter.requests or meter.tokens
end

local function set_tokens(meter, lease, tokens)
  local key = meter.key .. ':tokens'
  local change = tokens - (tonumber(call('HGET', key, lease)) or 0)
  if change ~= 0 then
    if tokens == 0 then
      call('HDEL', key, lease)
    else
      call('HSET', key, lease, digits(tokens))
    end
    call('HINCRBY', key, 'total', digits(change))
  end
end

local function prune(meter)
  if pruned[meter.key] then
    return
  end
  pruned[meter.key] = true
  local window = meter.key .. ':window'
  call('ZREMRANGEBYSCORE', meter.key .. ':busy', '-inf', now)
  local old = call('ZRANGEBYSCORE', window, '-inf', now - WINDOW)
  if #old == call('ZCARD', window) then
    call('DEL', window, meter.key .. ':tokens')
  elseif #old > 0 then
    for _, lease in ipairs(old) do
      set_tokens(meter, lease, 0)
    end
    call('ZREMRANGEBYSCORE', window, '-inf', now - WINDOW)
  end
end

-- Returns how long it is until the request of this rank leaves the window.
local function until_gone(meter, rank)
  local at = call('ZRANGE', meter.key .. ':window', rank, rank, 'WITHSCORES')[2]
  return (tonumber(at) or now) + WINDOW - now
end

local function meter_denial(meter, tokens, waiting)
  prune(meter)
  local calls_ahead, tokens_ahead = ahead_in(meter.key .. ':queue', waiting)
  if meter.requests then
    local over = call('ZCARD', meter.key .. ':window') + calls_ahead - meter.requests
    if over >= 0 then
      return { reason = 'requests', wait = until_gone(meter, over) }
    end
  end
  if meter.tokens then
    local used = (tonumber(call('HGET', meter.key .. ':tokens', 'total')) or 0) + tokens_ahead
    -- A request larger than the whole limit goes when the window is empty, rather than never.
    if used > 0 and used + tokens > meter.tokens then
      return { reason = 'tokens', wait = until_gone(meter, 0) }
    end
  end
  if meter.concurrency and call('ZCARD', meter.key .. ':busy') + calls_ahead >= meter.concurrency then
    return { reason = 'concurrency' }
  end
end

-- A request that is counted already keeps its time. One that began in an outage is counted late.
local function count(meter, lease, began, tokens)
  if has_window(meter) and began > now - WINDOW then
    call('ZADD', meter.key .. ':window', 'NX', began, lease)
    set_tokens(meter, lease, tokens)
    call('PEXPIRE', meter.key .. ':window', WINDOW)
    call('PEXPIRE', meter.key .. ':tokens', WINDOW)
  end
end

local function occupy(meter, lease, began)
  call('ZADD', meter.key .. ':busy', now + batch.lease, lease.id)
  keep(meter.key .. ':busy', batch.lease)
  count(meter, lease.id, began, lease.tokens)
end

local function vacate(meter, lease, settle)
  local held = call('ZREM', meter.key .. ':busy', lease.id) == 1
  if settle.unsent then
    call('ZREM', meter.key .. ':window', lease.id)
    set_tokens(meter, lease.id, 0)
  else
    count(meter, lease.id, server_time(lease.began), settle.tokens or lease.tokens)
  end
  if held then
    wake(meter.key .. ':queue', settle.unsent)
  end
end
