//! A packed copy in memory of an operator's sums, so that a step need not search the state's files.
//!
//! It is only a cache. Once the memory for it is used up, it keeps the keys that it has.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// The most that the index takes for an entry.
const INDEX_BYTES: usize = 12;

/// An entry begins with a byte each for the lengths of its key and its value.
const HEADER_BYTES: usize = 2;

/// What a circuit shares with the copies in it.
pub(crate) struct Residency {
    free_bytes: AtomicUsize,
    /// Some copy has yet to read part of a checkpoint.
    pub is_loading: AtomicBool,
    /// The step under way has no rows, and is there for that reading.
    pub is_idle: AtomicBool,
}

impl Residency {
    pub fn new(bytes: usize) -> Self {
        let free_bytes = bytes.min(u32::MAX as usize).into();
        Self { free_bytes, is_loading: false.into(), is_idle: false.into() }
    }

    pub fn is_full(&self) -> bool {
        self.free_bytes.load(Relaxed) < HEADER_BYTES + 2 * usize::from(u8::MAX) + INDEX_BYTES
    }
}

pub(crate) struct Resident {
    pub shared: Arc<Residency>,
    entries: Vec<u8>,
    index: HashTable<u32>,
    hasher: RandomState,
    /// The places of entries that are gone, by their size.
    vacant: HashMap<usize, Vec<u32>>,
    /// Nothing that was put has been turned away.
    pub is_whole: bool,
}

impl Resident {
    pub fn new(shared: Arc<Residency>) -> Self {
        let (entries, index, hasher, vacant) = Default::default();
        Self { shared, entries, index, hasher, vacant, is_whole: true }
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        let at = self.index.find(self.hasher.hash_one(key), |&at| entry(&self.entries, at).0 == key)?;
        Some(entry(&self.entries, *at).1)
    }

    /// An empty value removes the key.
    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        let hash = self.hasher.hash_one(key);
        if let Ok(found) = self.index.find_entry(hash, |&at| entry(&self.entries, at).0 == key) {
            let (at, before_value) = (*found.get(), HEADER_BYTES + key.len());
            let length = entry(&self.entries, at).1.len();
            if length == value.len() {
                return self.entries[at as usize + before_value..][..length].copy_from_slice(value);
            }
            found.remove();
            self.vacant.entry(before_value + length).or_default().push(at);
        }
        if !value.is_empty() {
            match self.store(key, value) {
                Some(at) => {
                    _ = self.index.insert_unique(hash, at, |&at| self.hasher.hash_one(entry(&self.entries, at).0))
                }
                None => self.is_whole = false,
            }
        }
    }

    fn store(&mut self, key: &[u8], value: &[u8]) -> Option<u32> {
        let header: [u8; HEADER_BYTES] = [key.len().try_into().ok()?, value.len().try_into().ok()?];
        let (size, end) = (HEADER_BYTES + key.len() + value.len(), self.entries.len());
        let at = self.vacant.get_mut(&size).and_then(Vec::pop).or_else(|| {
            self.shared.free_bytes.try_update(Relaxed, Relaxed, |free| free.checked_sub(size + INDEX_BYTES)).ok()?;
            self.entries.resize(end + size, 0);
            Some(end as u32)
        })?;
        [&header, key, value].into_iter().fold(at as usize, |at, part| {
            self.entries[at..][..part.len()].copy_from_slice(part);
            at + part.len()
        });
        Some(at)
    }
}

fn entry(entries: &[u8], at: u32) -> (&[u8], &[u8]) {
    let (header, rest) = entries[at as usize..].split_at(HEADER_BYTES);
    let (key, rest) = rest.split_at(header[0].into());
    (key, &rest[..header[1].into()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_never_stale_and_stays_within_its_memory() {
        for (bytes, longest, is_whole) in [(1 << 20, 40, true), (2_000, 40, false), (1 << 20, 300, false)] {
            let mut rng = fastrand::Rng::with_seed(bytes as u64);
            let (mut copy, mut model) = (Resident::new(Arc::new(Residency::new(bytes))), HashMap::default());
            for _ in 0..100_000 {
                let [key, probe] = [0; 2].map(|_| vec![rng.u8(..20); rng.usize(..8)]);
                let value: Vec<_> = (0..rng.usize(..longest)).map(|_| rng.u8(..)).collect();
                copy.put(&key, &value);
                model.insert(key, value);
                let (found, expected) = (copy.get(&probe), model.get(&probe).filter(|value| !value.is_empty()));
                assert!(found == expected.map(|value| &value[..]) || (found.is_none() && !copy.is_whole));
            }
            assert_eq!(copy.is_whole, is_whole);
            assert!(!copy.index.is_empty() && copy.entries.len() <= bytes);
        }
    }
}
