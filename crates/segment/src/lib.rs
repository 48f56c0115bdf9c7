//! Rows as Parquet: written the same way every time, summarised for pruning, and checked on reading.
//!
//! A segment and a batch of hot rows have one format, so one reader serves both.

mod cache;
mod inspect;
mod read;
mod remote;
mod source;
mod summary;
mod vet;
mod write;

pub use cache::Cache;
pub use inspect::inspect;
pub use read::Reader;
pub use remote::Remote;
pub use source::Source;
pub use summary::{Bloom, FieldSummary, Scalar, Summary};
pub use write::{Encoded, PAGE_ROWS, encode};

pub type Result<T> = std::result::Result<T, Error>;

/// The bytes are not the ones that were written, or could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn from(cause: impl std::fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

#[cfg(test)]
mod tests;
