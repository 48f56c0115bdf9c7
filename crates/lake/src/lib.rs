//! Segments outside Postgres: folders in an object store or on disk, and mirrors of Delta Lake tables.
//!
//! All requests run on this crate's own threads, so a caller can wait for one in any way it likes.

mod client;
mod delta;
mod folder;
mod job;
mod mirror;
mod seed;

pub use folder::Folder;
pub use job::{Job, has_started, start};
pub use mirror::{Listed, Mirror, Table};
pub use seed::{History, Seeded, seed};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A URL, the environment or a mirror is not as it must be.
    #[error("{0}")]
    Invalid(String),
    /// A later try may succeed, and nothing is known about the data.
    #[error("{0}")]
    Unreachable(String),
    /// The store has answered, and a segment is missing from it or has other bytes.
    #[error("{0}")]
    Damaged(String),
}
