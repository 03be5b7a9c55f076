//! The entries of a store that this process holds.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use lru::LruCache;

/// Estimated bytes of an entry beyond its value.
pub const OVERHEAD: usize = 512;

#[derive(Clone, Copy)]
pub struct Key {
    /// The same for all the entries of one share of the store, which is usually all of a tenant's.
    pub(super) owner: [u8; 8],
    pub(super) entry: [u8; 24],
}

impl Key {
    /// The key in a share that is counted, and evicted from, apart from the tenant's other entries.
    pub fn in_second_share(mut self) -> Self {
        self.owner[0] ^= 1;
        self
    }

    pub(super) fn to_hex(self) -> String {
        hex::encode(self.owner) + &hex::encode(self.entry)
    }
}

pub struct Local {
    life: Duration,
    most_bytes: usize,
    shares: HashMap<[u8; 8], Share>,
}

/// One owner's entries. Only renewal promotes an entry, so the first to go is the first to expire.
struct Share {
    entries: LruCache<[u8; 24], (Instant, Box<[u8]>)>,
    bytes: usize,
}

impl Share {
    /// Takes the size of an entry that is `gone` off the total, and gives the entry's age.
    fn discount(&mut self, gone: Option<(Instant, Box<[u8]>)>) -> Option<Duration> {
        let (since, value) = gone?;
        self.bytes -= value.len() + OVERHEAD;
        Some(since.elapsed())
    }

    fn drop_oldest(&mut self) {
        let oldest = self.entries.pop_lru().map(|(_, entry)| entry);
        self.discount(oldest);
    }
}

impl Local {
    pub fn new(life: Duration, most_bytes: usize) -> Self {
        Self { life, most_bytes, shares: HashMap::new() }
    }

    pub fn get(&self, key: Key) -> Option<&[u8]> {
        let (since, value) = self.shares.get(&key.owner)?.entries.peek(&key.entry)?;
        (since.elapsed() < self.life).then_some(value)
    }

    pub fn renew(&mut self, key: Key) {
        if self.get(key).is_some()
            && let Some(share) = self.shares.get_mut(&key.owner)
            && let Some((since, _)) = share.entries.get_mut(&key.entry)
        {
            *since = Instant::now();
        }
    }

    pub fn put(&mut self, key: Key, value: Vec<u8>) {
        let empty = || Share { entries: LruCache::unbounded(), bytes: 0 };
        let share = self.shares.entry(key.owner).or_insert_with(empty);
        share.bytes += value.len() + OVERHEAD;
        let replaced = share.entries.put(key.entry, (Instant::now(), value.into()));
        share.discount(replaced);
        self.shares.retain(|_, share| {
            while share
                .entries
                .peek_lru()
                .is_some_and(|(_, (since, _))| since.elapsed() >= self.life)
            {
                share.drop_oldest();
            }
            share.bytes > 0
        });
        while self.bytes() > self.most_bytes
            && let Some(largest) = self.shares.values_mut().max_by_key(|share| share.bytes)
        {
            largest.drop_oldest();
        }
    }

    /// Whether there was an entry that had not expired.
    pub fn remove(&mut self, key: Key) -> bool {
        let Some(share) = self.shares.get_mut(&key.owner) else { return false };
        let gone = share.entries.pop(&key.entry);
        share.discount(gone).is_some_and(|age| age < self.life)
    }

    fn bytes(&self) -> usize {
        self.shares.values().map(|share| share.bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(owner: u8, entry: u8) -> Key {
        Key { owner: [owner; 8], entry: [entry; 24] }
    }

    #[test]
    fn the_largest_owner_loses_its_oldest_when_the_store_is_full() {
        let mut store = Local::new(Duration::MAX, 4 * (1000 + OVERHEAD));
        store.put(key(9, 1), vec![9; 1000]);
        for entry in [1, 2, 3, 3, 4] {
            store.put(key(0, entry), vec![entry; 1000]);
        }
        assert_eq!(store.get(key(0, 1)), None);
        assert_eq!(store.get(key(0, 2)).unwrap(), [2; 1000]);
        assert_eq!(store.get(key(9, 1)).unwrap(), [9; 1000]);
        assert_eq!(store.bytes(), store.most_bytes);
        assert!(store.remove(key(9, 1)) && !store.remove(key(9, 1)));
        assert_eq!(store.bytes(), 3 * (1000 + OVERHEAD));
    }

    #[test]
    fn a_renewed_entry_is_the_last_to_go() {
        let mut store = Local::new(Duration::MAX, 2 * (1 + OVERHEAD));
        for entry in 1..=3 {
            store.put(key(0, entry), vec![entry]);
            store.renew(key(0, 1));
        }
        assert_eq!([1, 2, 3].map(|entry| store.get(key(0, entry)).is_some()), [true, false, true]);
    }

    #[test]
    fn expired_entries_are_gone() {
        let mut store = Local::new(Duration::ZERO, usize::MAX);
        store.put(key(0, 1), vec![1]);
        assert_eq!((store.get(key(0, 1)), store.bytes()), (None, 0));
    }
}
