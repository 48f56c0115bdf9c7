//! Finds references to IPFS documents in logs, fetches the documents, and projects them to rows.
//!
//! A gateway is asked only for single blocks, and each is hashed against the CID that led to it. So
//! a gateway can withhold a document but cannot change one. No text that leaves this crate holds
//! more of a gateway's URL than its host.

mod fields;
mod gateway;
mod node;
mod reference;
mod rows;
mod selector;
mod walk;

pub use gateway::Gateways;
pub use reference::Reference;
pub use rows::{Cell, Column, project};
pub use selector::Selector;

/// Wide enough for the largest block that Kubo inlines in a CID.
type Cid = cid::CidGeneric<128>;

const RAW: u64 = 0x55;
const DAG_PB: u64 = 0x70;

const IDENTITY: u64 = 0x00;
const SHA2_256: u64 = 0x12;
const SHA2_512: u64 = 0x13;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// No gateway gave a true block in time. The text has their own words.
    #[error("{0}")]
    Unavailable(String),
    /// The reference or verified blocks show that there is no such document within the limits.
    #[error("{0}")]
    Unusable(String),
}

impl Failure {
    pub fn retry_can_help(&self) -> bool {
        matches!(self, Self::Unavailable(_))
    }

    fn unusable(cause: impl Into<String>) -> Self {
        Self::Unusable(cause.into())
    }
}

/// A binary CID with nothing after it.
fn read_cid(mut bytes: &[u8]) -> Option<Cid> {
    Cid::read_bytes(&mut bytes).ok().filter(|_| bytes.is_empty())
}
