-- Putting back the spending that Redis has lost.
--
-- An account begins a new life whenever it may have lost something: when its key is missing, and when it is
-- found on another server than before. Its spending is the sum of what each life spent. Workers keep the
-- figures that they last saw for each life, and send them back. Only a life's latest figure counts, so any
-- number of workers can send the same one, and what another life spent is never touched.
--
-- A figure is { refunds, tokens, nanos }, all in digits. Spending falls only at a refund, so of two figures
-- the later has more refunds, or as many and more spending.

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

local function is_later(figure, other)
  for index = 1, 3 do
    if figure[index] ~= other[index] then
      return minus(figure[index], other[index]) > 0
    end
  end
  return false
end

-- The present life's figure is worked out and not stored, because an older release adds only to the totals.
local function lives_of(account)
  local lives, tokens, nanos = {}, account.spent_tokens, account.spent_nanos
  for born, figure in pairs(account.earlier) do
    lives[born] = figure
    tokens, nanos = swapped(tokens, figure[2], '0'), swapped(nanos, figure[3], '0')
  end
  if account.born and is_later({ account.refunds, tokens, nanos }, NOTHING) then
    lives[account.born] = { account.refunds, tokens, nanos }
  end
  return lives
end

local function save_lives(account)
  call('HSET', account.key, 'ends', digits(account.ends), 'born', account.born, 'server', account.server,
    'refunds', account.refunds, 'earlier', cjson.encode(account.earlier),
    'spent_tokens', account.spent_tokens, 'spent_nanos', account.spent_nanos)
  call('PEXPIRE', account.key, digits(account.ends - now + DAY))
end

local function begin_life(account)
  account.earlier = lives_of(account)
  account.born, account.server, account.refunds = batch.stamp, server_id(), '0'
  save_lives(account)
end

local function restore(account, lives)
  for born, figure in pairs(lives) do
    local known = account.earlier[born] or NOTHING
    if born ~= account.born and is_later(figure, known) then
      account.earlier[born] = figure
      account.spent_tokens = swapped(account.spent_tokens, known[2], figure[2])
      account.spent_nanos = swapped(account.spent_nanos, known[3], figure[3])
      save_lives(account)
    end
  end
end
