//! The extension's tables. `sql/install/catalog.sql` defines them.

pub mod chains;
pub mod feeds;
pub mod health;
pub mod homes;
pub mod nests;
pub mod summaries;
