//! What a nest does outside the database: the operator's approval of it, and posting to webhooks.
//!
//! No text that leaves this crate holds a secret, or more of a URL than its host and port.

mod allow;
mod receiver;

pub use allow::Allow;
pub use receiver::{Delivery, Receiver, host};
