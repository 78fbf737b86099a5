-- Budgets. An account holds one period's totals, and what each unsettled attempt has reserved.
--
-- Workers put back the spending that Redis loses, and generations keep that from counting twice. An account
-- begins a new generation whenever it may have lost something: when its key is missing, and when it is found
-- on another server than before. Its spending is the sum of its generations' subtotals. Workers keep the
-- subtotals that they last saw, and send them back. Only a generation's latest subtotal counts, so any number
-- of workers can send the same one. The field `born` names this generation, and `earlier` has the rest.
--
-- A subtotal is { refunds, tokens, nanos }, all in digits. Spending falls only at a refund, so of two
-- subtotals the later has more refunds, or as many and more spending.

local NOTHING = { '0', '0', '0' }
local server

-- The replication id changes at every restart and failover. It is '' for a user who may not run INFO.
local function server_id()
  if not server then
    local info = redis.pcall('INFO', 'replication')
    server = type(info) == 'string' and string.match(info, 'master_replid:(%x+)') or ''
  end
  return server
end

local function is_later(subtotal, other)
  for index = 1, 3 do
    if subtotal[index] ~= other[index] then
      return minus(subtotal[index], other[index]) > 0
    end
  end
  return false
end

-- The present generation's subtotal is derived, because an older release adds only to the totals.
local function generations_of(account)
  local generations, tokens, nanos = {}, account.spent_tokens, account.spent_nanos
  for born, subtotal in pairs(account.earlier) do
    generations[born] = subtotal
    tokens, nanos = swapped(tokens, subtotal[2], '0'), swapped(nanos, subtotal[3], '0')
  end
  if account.born and is_later({ account.refunds, tokens, nanos }, NOTHING) then
    generations[account.born] = { account.refunds, tokens, nanos }
  end
  return generations
end

local function save_generations(account)
  call('HSET', account.key, 'ends', digits(account.ends), 'born', account.born, 'server', account.server,
    'refunds', account.refunds, 'earlier', cjson.encode(account.earlier),
    'spent_tokens', account.spent_tokens, 'spent_nanos', account.spent_nanos)
  call('PEXPIRE', account.key, digits(account.ends - now + DAY))
end

local function begin_generation(account)
  account.earlier = generations_of(account)
  account.born, account.server, account.refunds = batch.id, server_id(), '0'
  save_generations(account)
end

local function restore(account, generations)
  for born, subtotal in pairs(generations) do
    local known = account.earlier[born] or NOTHING
    if born ~= account.born and is_later(subtotal, known) then
      account.earlier[born] = subtotal
      account.spent_tokens = swapped(account.spent_tokens, known[2], subtotal[2])
      account.spent_nanos = swapped(account.spent_nanos, known[3], subtotal[3])
      save_generations(account)
    end
  end
end

local accounts = {}

local function add(account, kind, tokens, nanos)
  local token_field, nano_field = kind .. '_tokens', kind .. '_nanos'
  account[token_field] = plus(account[token_field], tokens)
  account[nano_field] = plus(account[nano_field], nanos)
  call('HSET', account.key, 'ends', digits(account.ends),
    token_field, account[token_field], nano_field, account[nano_field])
  call('PEXPIRE', account.key, digits(account.ends - now + DAY))
end

local function reservation(account, lease)
  local tokens, nanos = string.match(call('HGET', account.key, lease) or '', '(%d+) (%d+)')
  return tonumber(tokens), tonumber(nanos)
end

local function account_of(tenant_budget)
  if accounts[tenant_budget.key] then
    return accounts[tenant_budget.key]
  end
  local key, leases = tenant_budget.key, tenant_budget.key .. ':leases'
  local stored = call('HMGET', key, 'ends', 'spent_tokens', 'spent_nanos', 'reserved_tokens',
    'reserved_nanos', 'born', 'server', 'refunds', 'earlier')
  if (tonumber(stored[1]) or 0) <= now then
    call('DEL', key, leases)
    stored = { period_ends[tenant_budget.per] }
  end
  local account = {
    key = key, per = tenant_budget.per, leases = leases, ends = tonumber(stored[1]),
    spent_tokens = stored[2] or '0', spent_nanos = stored[3] or '0',
    reserved_tokens = stored[4] or '0', reserved_nanos = stored[5] or '0',
    born = stored[6], server = stored[7], refunds = stored[8] or '0',
    earlier = cjson.decode(stored[9] or '{}'),
  }
  if not account.born or (account.server ~= server_id() and server_id() ~= '') then
    begin_generation(account)
  end
  -- Nobody knows what a dead worker's attempt cost, so all that it reserved counts as spent.
  for _, lease in ipairs(call('ZRANGEBYSCORE', leases, '-inf', now)) do
    local tokens, nanos = reservation(account, lease)
    add(account, 'reserved', -(tokens or 0), -(nanos or 0))
    add(account, 'spent', tokens or 0, nanos or 0)
    call('ZREM', leases, lease)
  end
  accounts[key] = account
  return account
end

-- Returns the longest answer that fits. It is negative if the prompt alone does not.
local function room(tenant_budget, quote, tokens_used, nanos_used)
  local longest = quote.most
  if tenant_budget.tokens then
    longest = math.min(longest, minus(tenant_budget.tokens, tokens_used) - quote.tokens)
  end
  if tenant_budget.nanos then
    local left = minus(tenant_budget.nanos, nanos_used) - quote.nanos
    if left < 0 or quote.nanos_per_token > 0 then
      longest = math.min(longest, math.floor(left / math.max(1, quote.nanos_per_token)))
    end
  end
  return longest
end

-- Returns a denial or nil, and the answer's allowance.
local function budget_denial(tenant_budget, quote, waiting)
  local account = account_of(tenant_budget)
  local allowance = room(tenant_budget, quote, account.spent_tokens, account.spent_nanos)
  if allowance < quote.least then
    return { reason = 'budget', wait = account.ends - now }, 0
  end
  local _, tokens_ahead, nanos_ahead = ahead_in(tenant_budget.key .. ':queue', waiting)
  local tokens = plus(account.spent_tokens, tonumber(account.reserved_tokens) + tokens_ahead)
  local nanos = plus(account.spent_nanos, tonumber(account.reserved_nanos) + nanos_ahead)
  return room(tenant_budget, quote, tokens, nanos) < allowance and { reason = 'reserved' } or nil, allowance
end

local function reserve(account, lease, tokens, nanos)
  call('HSET', account.key, lease, digits(tokens) .. ' ' .. digits(nanos))
  add(account, 'reserved', tokens, nanos)
  call('ZADD', account.leases, now + batch.lease, lease)
  call('PEXPIRE', account.leases, digits(account.ends - now + DAY))
end

-- If the lease had run out, its reservation was counted as spent. That is now refunded.
local function unreserve(account, lease)
  local tokens, nanos = reservation(account, lease)
  if tokens then
    if call('ZREM', account.leases, lease) == 1 then
      add(account, 'reserved', -tokens, -nanos)
    else
      add(account, 'spent', -tokens, -nanos)
      account.refunds = digits(call('HINCRBY', account.key, 'refunds', 1))
    end
    call('HDEL', account.key, lease)
  end
end

-- The tokens and the nano-dollars that the account's holds have reserved.
local function held_in(account)
  local all_tokens, all_nanos = '0', '0'
  for _, lease in ipairs(call('ZRANGE', account.leases, 0, -1)) do
    if string.sub(lease, 1, 5) == 'hold:' then
      local tokens, nanos = reservation(account, lease)
      all_tokens, all_nanos = plus(all_tokens, tokens or 0), plus(all_nanos, nanos or 0)
    end
  end
  return all_tokens, all_nanos
end

local function spending_report()
  local report = {}
  for key, account in pairs(accounts) do
    report[key] = { per = account.per, ends = account.ends, generations = generations_of(account) }
  end
  return report
end
