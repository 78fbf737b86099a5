-- One batch: what the worker owes, in order, and then what it asks for.

local function queues_of(lease)
  local names = {}
  for index, meter in ipairs(lease.meters) do
    names[index] = meter.key .. ':queue'
  end
  names[#names + 1] = lease.purse and lease.purse.key .. ':queue' or nil
  return names
end

-- A call keeps the turn that it has won at its tenant's limits while it waits for the provider's, or it
-- could lose each in turn for ever. The reverse would hold up other tenants.
local function line_up(lease, blocked, reason, tokens, nanos)
  for index, queue in ipairs(queues_of(lease)) do
    if index == blocked then
      join(queue, reason, tokens, nanos)
    elseif not blocked or index < blocked then
      leave(queue, not reason)
    elseif own_place(queue) then
      stay(queue, (own_place(queue)))
    end
  end
end

local function take(ask)
  local lease, quote = ask.lease, ask.quote
  local refusal = health_refusal(lease.health, ask.last_resort)
  local allowance, blocked, tokens, nanos = 0, nil, 0, 0
  if not refusal and lease.purse then
    refusal, allowance = budget_refusal(lease.purse, quote, ask.waiting)
    tokens, nanos = quote.tokens + allowance, quote.nanos + allowance * quote.nanos_per_token
    blocked = refusal and refusal.reason == 'reserved' and #lease.meters + 1 or nil
  end
  for index, meter in ipairs(refusal and {} or lease.meters) do
    refusal = meter_refusal(meter, lease.tokens, ask.waiting)
    if refusal then
      refusal.meter, blocked, tokens, nanos = index - 1, index, lease.tokens, 0
      break
    end
  end
  if ask.waiting then
    line_up(lease, blocked, refusal and refusal.reason, tokens, nanos)
  end
  if refusal then
    return refusal
  end
  local grant = { allowance = allowance }
  for _, meter in ipairs(lease.meters) do
    occupy(meter, lease, now)
  end
  if lease.purse then
    local account = account_of(lease.purse)
    reserve(account, lease.id, tokens, nanos)
    grant.ends = account.ends
  end
  grant.probes_endpoint = start_probe(lease.health[1], lease.id)
  grant.probes_credential = start_probe(lease.health[2], lease.id)
  return grant
end

local apply = {}

-- An attempt is charged to the period in which it began, whether or not its reservation has survived.
function apply.settle(ending)
  local lease = ending.lease
  for _, meter in ipairs(lease.meters) do
    vacate(meter, lease, ending)
  end
  if lease.purse then
    local account = account_of(lease.purse)
    unreserve(account, lease.id)
    if lease.ends == account.ends then
      add(account, 'spent', ending.charge[1], ending.charge[2])
    end
    wake(account.key .. ':queue')
  end
  return judge(lease, ending)
end

-- This also puts back a lease that the server has lost, or never saw.
function apply.renew(renewal)
  local lease = renewal.lease
  for _, meter in ipairs(lease.meters) do
    occupy(meter, lease, moment(lease.began))
  end
  local account = lease.purse and account_of(lease.purse)
  if account and lease.ends == account.ends then
    unreserve(account, lease.id)
    reserve(account, lease.id, lease.reserved[1], lease.reserved[2])
  end
  for _, key in ipairs(lease.health) do
    if health_of(key).probe == lease.id then
      hold_probe(key, lease.id)
    end
  end
end

function apply.pause(pause)
  health_of(pause.key).spent_until = moment(pause.at) + pause.span
  save_health(pause.key)
end

function apply.leave(leaving)
  leave(leaving.queue, false)
end

if call('EXISTS', batch.prefix .. 'superseded') == 1 then
  return redis.error_reply('SUPERSEDED a newer release of llmclient has taken over this prefix')
end

local record = batch.prefix .. 'worker:' .. batch.worker
local stored = call('HMGET', record, 'applied', 'era', 'news', 'born')
local applied, era = tonumber(stored[1]) or 0, math.max(tonumber(stored[2]) or 0, batch.era)
local born = stored[4] or batch.stamp
-- The first write is the one that a full or read-only server refuses, so it comes before any other.
call('HSET', record, 'era', era, 'born', born)
call('PEXPIRE', record, DAY)

-- This comes before any ask, so that none is granted from money that this worker knows to be spent.
for key, seen in pairs(batch.seen) do
  local account = seen.ends > now and account_of({ key = key, per = seen.per })
  if account and account.ends == seen.ends then
    restore(account, seen.lives)
  end
end

-- Updates are numbered, so one that is sent again is skipped. Its news is kept until the worker has heard it.
local news = {}
for number, failures in pairs(stored[3] and cjson.decode(stored[3]) or {}) do
  news[number] = tonumber(number) >= batch.first and failures or nil
end
for index, update in ipairs(batch.updates) do
  local number = batch.first + index - 1
  if number > applied then
    news[digits(number)] = apply[update.type](update)
    applied = number
  end
end
if #batch.updates > 0 then
  call('HSET', record, 'applied', digits(applied), 'news', cjson.encode(news))
end

-- The worker has given up on a batch of an earlier era, so nothing may be taken in its name.
local verdicts = {}
for _, ask in ipairs(batch.era == era and batch.asks or {}) do
  verdicts[ask.lease.id] = take(ask)
end

-- The worker takes a key that is not reported for healthy, so those of skipped messages are read too.
for _, messages in ipairs({ batch.updates, batch.asks }) do
  for _, message in ipairs(messages) do
    for _, key in ipairs(message.lease and message.lease.health or {}) do
      health_of(key)
    end
  end
end
for _, key in ipairs(batch.looks) do
  health_of(key)
end

return cjson.encode({
  known = stored[2] and true, verdicts = verdicts, health = health_report(), news = news,
  now = now, spending = spending_report(),
  store = (batch.remembers or next(accounts)) and born .. ' ' .. server_id() or nil,
})
