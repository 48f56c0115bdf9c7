//! The words that every other crate shares: logs, identities and the one column model.

mod body;
mod call;
mod document;
mod id;
mod layout;
mod log;
mod rows;
pub mod text;
pub mod wide;

pub use body::{Body, Transaction};
pub use call::{Returned, StateCall};
pub use document::DocumentType;
pub use id::{DataId, FeedId, Identity, Nid, RegistryHash, SegmentHash};
pub use layout::{Column, Field, Layout, Origin, Timestamps, Type};
pub use log::{Checkpoint, Header, Log, MAX_BLOCK, MAX_TIMESTAMP};
pub use rows::Rows;

/// A block height. It is signed so that -1 can stand for "before the first block".
pub type Block = i64;
