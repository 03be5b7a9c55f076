//! The store's Lua scripts for Redis. The first argument of each is the overhead of an entry.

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
end";

/// Further arguments: key.
pub const GET: &str = "
if expiry_of(ARGV[2]) > now then return redis.call('HGET', KEYS[1], ARGV[2]) end";

/// Further arguments: keys. Returns 1 if any had an entry.
pub const REMOVE: &str = "
local found = 0
for at = 2, #ARGV do
  if expiry_of(ARGV[at]) > now then found = 1 end
  forget(ARGV[at])
end
return found";

/// Further arguments: key, value, milliseconds to live, the most bytes. Returns 1 if the entry was stored.
pub const PUT: &str = "
local function bytes() return tonumber(redis.call('HGET', KEYS[1], 'bytes') or 0) end
local key, size, most = ARGV[2], #ARGV[3] + ARGV[1], tonumber(ARGV[5])
local function victim()
  local oldest = redis.call('ZRANGE', KEYS[2], 0, 0, 'WITHSCORES')
  if oldest[1] and tonumber(oldest[2]) <= now then return oldest[1] end
  local owner = redis.call('ZRANGE', KEYS[3], -1, -1)[1]
  if not owner or bytes() + size <= most then return end
  local first = redis.call('ZRANGEBYLEX', KEYS[4], '[' .. owner, '+', 'LIMIT', 0, 1)[1]
  return first and string.sub(first, 32)
end
-- If Redis is full, shrink. Only a script's first write finds that out.
if type(redis.pcall('HINCRBY', KEYS[1], 'bytes', 0)) == 'table' then most = math.min(most, bytes() - size) end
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
redis.call('HSET', KEYS[1], key, ARGV[3])
count(key, size)
redis.call('ZADD', KEYS[2], now + ARGV[4], key)
redis.call('ZADD', KEYS[4], 0, place(key, now + ARGV[4]))
for _, name in ipairs(KEYS) do
  redis.call('PEXPIRE', name, math.max(redis.call('PTTL', name), ARGV[4]))
end
return 1";
