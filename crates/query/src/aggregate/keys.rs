//! Numbers the distinct keys of a grouping. A key is its cells, encoded so that equal cells of any
//! kind of vector give equal bytes, and no key begins with another.

use std::hash::BuildHasher;

use arrow_array::Array;
use hashbrown::HashTable;

use super::{CHECKED_ROWS, interruptible};
use crate::row::BYTES;
use crate::{Error, Host, Interruption, Result, Vector, row};

/// Growing one table of millions of keys would hold off an interrupt for too long.
const SHARDS: usize = 16;

#[derive(Default)]
pub(super) struct Keys {
    /// Each key's number, and where its bytes are.
    tables: Box<[HashTable<Slot>; SHARDS]>,
    ends: Vec<usize>,
    arena: Vec<u8>,
    hasher: foldhash::fast::RandomState,
}

/// With the hash at hand, the table grows without reading the keys again.
#[derive(Clone, Copy)]
struct Slot {
    start: usize,
    hash: u32,
    place: u32,
}

impl Keys {
    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn bytes(&self) -> usize {
        let tables: usize = self.tables.iter().map(HashTable::allocation_size).sum();
        tables + self.ends.capacity() * size_of::<usize>() + self.arena.capacity()
    }

    pub fn get(&self, place: usize) -> &[u8] {
        &self.arena[place.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[place]]
    }

    #[inline(always)]
    pub fn place(&mut self, key: &[u8]) -> u32 {
        let hash = hash(&self.hasher, key);
        match self.tables[shard(hash)].find(spread(hash), |slot| self.arena[slot.start..].starts_with(key)) {
            Some(slot) => slot.place,
            None => self.insert(hash, key),
        }
    }

    fn insert(&mut self, hash: u32, key: &[u8]) -> u32 {
        let slot = Slot { start: self.arena.len(), hash, place: self.count() as u32 };
        self.arena.extend_from_slice(key);
        self.ends.push(self.arena.len());
        self.tables[shard(hash)].insert_unique(spread(hash), slot, |slot| spread(slot.hash));
        slot.place
    }

    /// Places a key of one cell of at most 32 bytes. An address gets code of its own size.
    #[inline(always)]
    fn place_bytes(&mut self, bytes: &[u8]) -> u32 {
        let mut key = [0; 37];
        (key[0], key[1]) = (BYTES, bytes.len() as u8);
        if bytes.len() == 20 {
            key[5..25].copy_from_slice(bytes);
            return self.place(&key[..25]);
        }
        key[5..][..bytes.len()].copy_from_slice(bytes);
        self.place(&key[..5 + bytes.len()])
    }

    /// The place of each key of another set.
    pub fn absorb(&mut self, other: &Self, host: &dyn Host) -> Vec<u32> {
        interruptible(host, 0..other.count()).map(|key| self.place(other.get(key))).collect()
    }

    #[inline]
    pub fn place_row(&mut self, keys: &[Vector], row: usize, buffer: &mut Vec<u8>) -> u32 {
        buffer.clear();
        keys.iter().for_each(|vector| row::put(buffer, vector.cell(row)));
        self.place(buffer)
    }

    pub fn place_rows(&mut self, rows: usize, keys: &[Vector], is_interrupted: Interruption) -> Result<Vec<u32>> {
        let mut buffer = Vec::new();
        let mut place = |this: &mut Self, row| this.place_row(keys, row, &mut buffer);
        Ok(match keys {
            _ if keys.iter().all(|key| matches!(key, Vector::Const(_))) => vec![place(self, 0); rows],
            // Anything that follows from the block comes in runs.
            [Vector::Int(array)] if array.null_count() == 0 => {
                let mut places = Vec::with_capacity(rows);
                for (count, run) in array.values().chunk_by(|a, b| a == b).enumerate() {
                    check(count, is_interrupted)?;
                    places.resize(places.len() + run.len(), place(self, places.len()));
                }
                places
            }
            [Vector::Fixed(array)] if array.null_count() == 0 => {
                each_row(rows, is_interrupted, |row| self.place_bytes(array.value(row)))?
            }
            [Vector::Coded(codes, values)] => {
                let mut places = vec![u32::MAX; values.len()];
                // The look-ups are kept out of the loops over rows, which then have no branch to miss.
                let mut occurs = vec![false; values.len()];
                codes.values().iter().for_each(|&code| occurs[code as usize] = true);
                for code in (0..values.len()).filter(|&code| occurs[code]) {
                    check(code, is_interrupted)?;
                    places[code] = self.place_bytes(values.value(code));
                }
                codes.values().iter().map(|&code| places[code as usize]).collect()
            }
            _ => each_row(rows, is_interrupted, |row| place(self, row))?,
        })
    }
}

#[inline(always)]
fn each_row(rows: usize, is_interrupted: Interruption, mut place: impl FnMut(usize) -> u32) -> Result<Vec<u32>> {
    let mut places = Vec::with_capacity(rows);
    for row in 0..rows {
        check(row, is_interrupted)?;
        places.push(place(row));
    }
    Ok(places)
}

#[inline(always)]
fn check(count: usize, is_interrupted: Interruption) -> Result<()> {
    if count.is_multiple_of(CHECKED_ROWS) && is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
}

/// These bits are below the tag's, and above the bucket's in a table of up to two million.
#[inline(always)]
fn shard(hash: u32) -> usize {
    (hash >> 21) as usize % SHARDS
}

#[inline(always)]
fn hash(hasher: &foldhash::fast::RandomState, key: &[u8]) -> u32 {
    let mut state = hasher.build_hasher();
    std::hash::Hasher::write(&mut state, key);
    std::hash::Hasher::finish(&state) as u32
}

/// The table takes a bucket from the low bits and a tag from the high ones.
#[inline(always)]
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
