//! Asks a chain's JSON-RPC endpoints for logs, blocks and state, and trusts none of them.
//!
//! A [`Client`] fails over between endpoints, learns what each allows, and returns only answers
//! that passed its checks. No text that leaves this crate holds more of a URL than its host.

mod access;
mod batches;
mod bodies;
mod calls;
mod cap;
mod doctor;
mod endpoint;
mod headers;
mod logs;
mod offload;
mod pace;
mod pool;
mod refusal;
mod service;
mod state;
mod transport;
mod wire;

pub use access::Access;
pub use bodies::Detail;
pub use calls::Answered;
pub use doctor::{Diagnosis, diagnose};
pub use endpoint::Limits;
pub use logs::{Fetched, Filter, Witness};
pub use offload::{blocking_threads, offload};
pub use pace::Priority;
pub use pool::{Client, Pool};
pub use service::{Method, Service, ServiceReply};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Ask again for fewer blocks: `blocks` of them, if the endpoint made a suggestion.
    #[error("the range of blocks is too wide")]
    Narrow { blocks: Option<u64>, crowded: bool },
    #[error("the endpoint does not serve logs without a list of addresses")]
    NeedsAddress,
    #[error("the endpoint answered from another branch of the chain")]
    BranchMoved,
    /// Every endpoint failed. The text has their own words.
    #[error("{0}")]
    Unavailable(String),
}
