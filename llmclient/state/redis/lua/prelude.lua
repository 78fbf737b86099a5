-- The input, the clock and exact sums. The files of this folder are joined into one script, with this one
-- first and main.lua last. protocol.py describes the input and the output. Times are in milliseconds.

local call = redis.call
local batch = cjson.decode(ARGV[1])
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local DAY = 86400000

-- The worker sends the boundaries of the days and months around its own date, and the server's clock picks
-- the period. If the two clocks are too far apart for that, the worker is told the time and tries again.
local period_ends = {}
for per, boundaries in pairs(cjson.decode(ARGV[2])) do
  for index = 2, #boundaries do
    if boundaries[index - 1] <= now and now < boundaries[index] then
      period_ends[per] = boundaries[index]
    end
  end
end
if not (period_ends.day and period_ends.month) then
  return string.format('%.0f', now)
end

-- Lua's own conversion keeps only 14 digits.
local function digits(number)
  return string.format('%.0f', number)
end

-- A worker's clock says only how long ago something happened.
local function server_time(stamp)
  return now - math.max(0, batch.sent - stamp)
end

-- Makes a key last for at least this long. It never shortens an expiry, since workers' leases may differ.
local function keep(key, span)
  if call('PTTL', key) < span then
    call('PEXPIRE', key, digits(span))
  end
end

-- A double holds nano-dollars exactly only up to nine million dollars. So a total is a string of digits,
-- worked on in two halves.
local BILLION = 1e9

local function halves(total)
  return tonumber(string.sub(total, 1, -10)) or 0, tonumber(string.sub(total, -9))
end

-- A negative total becomes zero.
local function joined(high, low)
  high, low = high + math.floor(low / BILLION), low % BILLION
  if high < 0 then
    return '0'
  end
  return high == 0 and digits(low) or string.format('%.0f%09.0f', high, low)
end

local function plus(total, amount)
  local high, low = halves(total)
  local rest = math.fmod(amount, BILLION)
  return joined(high + (amount - rest) / BILLION, low + rest)
end

-- Returns the total, with one total that is part of it replaced by another.
local function swapped(total, old, new)
  local high, low = halves(total)
  local old_high, old_low = halves(old)
  local new_high, new_low = halves(new)
  return joined(high - old_high + new_high, low - old_low + new_low)
end

-- The result is exact whenever the difference is small enough to matter to one call.
local function minus(total, other)
  local high, low = halves(total)
  local other_high, other_low = halves(other)
  return (high - other_high) * BILLION + (low - other_low)
end
