//! What a chain says, before any ABI is applied.

use alloy_primitives::bytes::Bytes;
use alloy_primitives::{Address, B256};

use crate::Block;

/// The highest block for which `_seq` fits a `bigint`.
pub const MAX_BLOCK: Block = 1 << 42;

/// The latest Unix time that fits a `timestamptz`, rounded down.
pub const MAX_TIMESTAMP: i64 = 9_000_000_000_000;

/// One log. The field order is the order of rows: some nodes repeat or restart log indexes, so the
/// transaction comes first and the content breaks ties.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Log {
    pub block: Block,
    pub tx_index: u64,
    pub log_index: u64,
    pub tx_hash: B256,
    pub address: Address,
    pub topic_count: usize,
    /// The topics, then the data. The logs of one reply share a few buffers.
    pub body: Bytes,
    pub block_hash: B256,
    pub timestamp: Option<i64>,
}

impl Log {
    /// Two backends may send one log, of which only one adds its timestamp.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        let place =
            |log: &Self| (log.block_hash, log.tx_index, log.log_index, log.tx_hash, log.address, log.topic_count);
        place(self) == place(other) && self.body == other.body
    }

    #[inline]
    pub fn topics(&self) -> &[[u8; 32]] {
        self.body[..self.topic_count * 32].as_chunks().0
    }

    #[inline]
    pub fn topic0(&self) -> Option<B256> {
        self.topics().first().map(B256::from)
    }

    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.body[self.topic_count * 32..]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub number: Block,
    pub hash: B256,
    pub parent: B256,
    pub timestamp: i64,
}

impl Header {
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint { number: self.number, hash: self.hash }
    }
}

/// A block that identifies a branch of the chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Checkpoint {
    pub number: Block,
    pub hash: B256,
}
