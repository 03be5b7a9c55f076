//! The store's Lua scripts for Redis. The first arguments of each are the overhead of an entry, and an entry's
//! milliseconds to live.

/// The suffixes of the store's Redis keys:
/// 1. A hash of the entries, with their total size as `bytes`.
/// 2. A sorted set of the entries, by when each expires.
/// 3. A sorted set of the owners, by their bytes.
/// 4. A set in alphabetical order, whose members are an owner, an expiry time and an entry's key.
pub const SUFFIXES: [&str; 4] = ["", ":expiry", ":owners", ":queues"];

/// An entry's key starts with the 16 digits of its owner.
pub const COMMON: &str = "
local function place(key, expiry) return string.sub(key, 1, 16) .. string.format('%015.0f', expiry) .. key end
local function expiry_of(key) return tonumber(redis.call('ZSCORE', KEYS[2], key) or 0) end
local function count(key, size)
  local owner = string.sub(key, 1, 16)
  redis.call('HINCRBY', KEYS[1], 'bytes', size)
  if tonumber(redis.call('ZINCRBY', KEYS[3], size, owner)) <= 0 then redis.call('ZREM', KEYS[3], owner) end
end
local function forget(key)
  local size = redis.call('HSTRLEN', KEYS[1], key)
  if redis.call('HDEL', KEYS[1], key) == 1 then count(key, -size - ARGV[1]) end
  redis.call('ZREM', KEYS[4], place(key, expiry_of(key)))
  redis.call('ZREM', KEYS[2], key)
end
local function renew(key)
  -- A full Redis refuses a script only at its first write, and never for a removal.
  redis.call('ZREM', KEYS[4], place(key, expiry_of(key)))
  redis.call('ZADD', KEYS[2], now + ARGV[2], key)
  redis.call('ZADD', KEYS[4], 0, place(key, now + ARGV[2]))
  for _, name in ipairs(KEYS) do
    redis.call('PEXPIRE', name, math.max(redis.call('PTTL', name), ARGV[2]))
  end
end";

/// Further arguments: key.
pub const GET: &str = "
if expiry_of(ARGV[3]) > now then return redis.call('HGET', KEYS[1], ARGV[3]) end";

/// Further arguments: key.
pub const GET_AND_RENEW: &str = "
local value = expiry_of(ARGV[3]) > now and redis.call('HGET', KEYS[1], ARGV[3])
if value and redis.call('EXISTS', unpack(KEYS)) == #KEYS then renew(ARGV[3]) end
return value";

/// Further arguments: keys. Returns 1 if any had an entry.
pub const REMOVE: &str = "
local found = 0
for at = 3, #ARGV do
  if expiry_of(ARGV[at]) > now then found = 1 end
  forget(ARGV[at])
end
return found";

/// Further arguments: key, value, the most bytes. Returns 1 if the entry was stored.
pub const PUT: &str = "
local function bytes() return tonumber(redis.call('HGET', KEYS[1], 'bytes') or 0) end
local key, size, most = ARGV[3], #ARGV[4] + ARGV[1], tonumber(ARGV[5])
-- The new entry counts towards its own owner's share.
local function largest_owner()
  local own, top = string.sub(key, 1, 16), redis.call('ZRANGE', KEYS[3], -1, -1, 'WITHSCORES')
  local is_other = top[1] and tonumber(top[2]) > (redis.call('ZSCORE', KEYS[3], own) or 0) + size
  return is_other and top[1] or own
end
local function victim()
  local oldest = redis.call('ZRANGE', KEYS[2], 0, 0, 'WITHSCORES')
  if oldest[1] and tonumber(oldest[2]) <= now then return oldest[1] end
  if bytes() + size <= most then return end
  local owner = largest_owner()
  local first = redis.call('ZRANGEBYLEX', KEYS[4], '[' .. owner, '(' .. owner .. 'z', 'LIMIT', 0, 1)[1]
  return first and string.sub(first, 32)
end
-- If Redis is full, shrink. Only a script's first write finds that out.
if type(redis.pcall('HINCRBY', KEYS[1], 'bytes', 0)) == 'table' then most = math.min(most, bytes() - size) end
if size > most then return 0 end
-- Redis may have evicted some of the store's keys and kept the others.
if redis.call('EXISTS', unpack(KEYS)) < #KEYS or redis.call('HLEN', KEYS[1]) == 1 then redis.call('UNLINK', unpack(KEYS)) end
forget(key)
-- Evict a bounded number of entries, since Redis serves nobody else meanwhile.
for _ = 1, 1024 do
  local gone = victim()
  if not gone then break end
  forget(gone)
end
if bytes() + size > most then return 0 end
redis.call('HSET', KEYS[1], key, ARGV[4])
count(key, size)
renew(key)
return 1";
