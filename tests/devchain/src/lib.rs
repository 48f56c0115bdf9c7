//! A chain for tests, the demo and benchmarks: it mines, reorgs and replays recordings, and its
//! endpoints misbehave as real providers do.

mod chain;
mod provider;
mod server;
mod shared;
mod state;
pub mod workload;

pub use chain::{Chain, Log, Mined};
pub use provider::{Behaviour, Traffic};
pub use server::Endpoint;
pub use shared::{find_shared, report_skipped};
pub use state::NO_CODE;
