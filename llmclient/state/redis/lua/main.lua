-- Runs one batch: it restores lost spending, applies the worker's updates in order, and then decides its
-- requests. The functions come first, and the steps are at the end of this file.

local function queues_of(lease)
  local names = {}
  for index, meter in ipairs(lease.meters) do
    names[index] = meter.key .. ':queue'
  end
  names[#names + 1] = lease.tenant_budget and lease.tenant_budget.key .. ':queue' or nil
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

local function take(acquire)
  local lease, quote = acquire.lease, acquire.quote
  local denial, allowance, blocked, tokens, nanos = nil, 0, nil, 0, 0
  if lease.tenant_budget then
    denial, allowance = budget_denial(lease.tenant_budget, quote, acquire.waiting)
    tokens, nanos = quote.tokens + allowance, quote.nanos + allowance * quote.nanos_per_token
    blocked = denial and denial.reason == 'reserved' and #lease.meters + 1 or nil
  end
  for index, meter in ipairs(denial and {} or lease.meters) do
    denial = meter_denial(meter, lease.tokens, acquire.waiting)
    if denial then
      denial.meter, blocked, tokens, nanos = index - 1, index, lease.tokens, 0
      break
    end
  end
  if acquire.waiting then
    line_up(lease, blocked, denial and denial.reason, tokens, nanos)
  end
  if denial then
    return denial
  end
  local permit = { allowance = allowance }
  for _, meter in ipairs(lease.meters) do
    occupy(meter, lease, now)
  end
  if lease.tenant_budget then
    local account = account_of(lease.tenant_budget)
    reserve(account, lease.id, tokens, nanos)
    permit.ends = account.ends
  end
  for _, key in ipairs(lease.health) do
    log_event(key, { type = 'start', id = lease.id, at = now, span = batch.lease })
  end
  return permit
end

local function read(lease)
  local account = account_of(lease.tenant_budget)
  return {
    ends = account.ends,
    totals = { account.spent_tokens, account.spent_nanos, account.reserved_tokens, account.reserved_nanos,
      held_in(account) },
  }
end

-- A hold is a reservation whose lease lasts as long as a batch can. A released one leaves a mark, so that a
-- second release, from any worker, changes nothing.
local function hold(acquire)
  local tenant_budget, wanted, quote = acquire.lease.tenant_budget, acquire.hold, acquire.quote
  local account, name = account_of(tenant_budget), 'hold:' .. wanted.name
  local known = call('HGET', account.key, name)
  if not wanted.charge and not known then
    local denial = budget_denial(tenant_budget, quote, false)
    if denial then
      return denial
    end
    reserve(account, name, quote.tokens, quote.nanos)
    call('ZADD', account.leases, digits(math.min(account.ends, now + wanted.lasts)), name)
  elseif wanted.ends == account.ends and known ~= 'released' then
    unreserve(account, name)
    add(account, 'spent', wanted.charge[1], wanted.charge[2])
    call('HSET', account.key, name, 'released')
    wake(account.key .. ':queue')
  end
  return { ends = account.ends }
end

local apply = {}

-- An attempt is charged to the period in which it began, whether or not its reservation has survived.
function apply.settle(settle)
  local lease = settle.lease
  for _, meter in ipairs(lease.meters) do
    vacate(meter, lease, settle)
  end
  if lease.tenant_budget then
    local account = account_of(lease.tenant_budget)
    unreserve(account, lease.id)
    if lease.ends == account.ends then
      add(account, 'spent', settle.charge[1], settle.charge[2])
    end
    wake(account.key .. ':queue')
  end
  local at = server_time(settle.at)
  for index, outcome in ipairs(settle.outcomes) do
    log_event(lease.health[index], {
      type = 'end', id = lease.id, at = at, delay = now - at, outcome = outcome,
      keep = outcome.kind == 'failure' and settle.keep or nil,
    })
  end
end

-- This also puts back a lease that the server has lost, or never saw.
function apply.renew(renewal)
  local lease = renewal.lease
  for _, meter in ipairs(lease.meters) do
    occupy(meter, lease, server_time(lease.began))
  end
  local account = lease.tenant_budget and account_of(lease.tenant_budget)
  if account and lease.ends == account.ends then
    unreserve(account, lease.id)
    reserve(account, lease.id, lease.reserved[1], lease.reserved[2])
  end
  for _, key in ipairs(lease.health) do
    log_event(key, { type = 'renew', id = lease.id, at = now, span = batch.lease })
  end
end

function apply.pause(pause)
  log_event(pause.key, {
    type = 'pause', id = batch.id, at = server_time(pause.at), span = pause.span, keep = pause.keep,
  })
end

function apply.leave(leaving)
  leave(leaving.queue, false)
end

if call('EXISTS', batch.prefix .. 'superseded') == 1 then
  return redis.error_reply('SUPERSEDED a newer release of llmclient has taken over this prefix')
end

local worker_key = batch.prefix .. 'worker:' .. batch.worker
local stored = call('HMGET', worker_key, 'applied', 'era', 'unconfirmed', 'born')
local applied, epoch = tonumber(stored[1]) or 0, math.max(tonumber(stored[2]) or 0, batch.epoch)
local born = stored[4] or batch.id
-- The first write is the one that a full or read-only server refuses, so it comes before any other.
call('HSET', worker_key, 'era', epoch, 'born', born)
call('PEXPIRE', worker_key, DAY)

-- Spending is restored first, so that nothing is granted from money that this worker knows to be spent.
for key, spending in pairs(batch.spending) do
  local account = spending.ends > now and account_of({ key = key, per = spending.per })
  if account and account.ends == spending.ends then
    restore(account, spending.generations)
  end
end

load_records()

-- Updates are numbered, so one that is sent again is skipped.
local applied_before = applied
for index, update in ipairs(batch.updates) do
  if batch.first + index - 1 > applied then
    apply[update.type](update)
    applied = batch.first + index - 1
  end
end

-- The worker has given up on a batch of an earlier epoch, so nothing may be reserved for it.
local decisions = {}
for _, acquire in ipairs(batch.epoch == epoch and batch.acquires or {}) do
  decisions[acquire.lease.id] = acquire.read_only and read(acquire.lease) or acquire.hold and hold(acquire)
    or take(acquire)
end

save_records()

-- A worker logs the transitions that its own events cause. If a reply is lost, another worker's snapshot may
-- replace those events before the retry. So the records are kept here until their updates are confirmed.
local missed = {}
for number, health in pairs(cjson.decode(stored[3] or '{}')) do
  missed[number] = tonumber(number) >= batch.first and health or nil
end
local reply = cjson.encode({
  now = now, known = stored[2] and true, decisions = decisions, health = records, missed = missed,
  spending = spending_report(),
  store = (batch.wants_store or next(accounts)) and born .. ' ' .. server_id() or nil,
})
if applied > applied_before then
  missed[digits(applied)] = next(records) and records
  call('HSET', worker_key, 'applied', digits(applied), 'unconfirmed', cjson.encode(missed))
end
return reply
