//! Filters, orders and aggregates a table's files, given one typed expression form.
//!
//! This is no SQL engine. Postgres analyses a query, and what it lowers to an [`Expr`] must give
//! exactly the value that Postgres would.

mod aggregate;
mod decimal;
mod eval;
mod expr;
mod pages;
mod prune;
mod routine;
pub mod row;
mod scan;
mod selection;
mod table;
mod value;
mod vector;

pub use aggregate::{Aggregate, Function, Grouping, Groups, Input};
pub use decimal::{Decimal, Rounding};
pub use eval::Frame;
pub use expr::{Arithmetic, Comparison, Expr, Width};
pub use pages::new_cache;
pub use routine::{DAY_MICROS, MAX_TEXT_BYTES, Routine};
pub use scan::{Batch, Limit, Order, Scan};
pub use table::{Counters, Host, Interruption, Part, Table};
pub use value::Value;
pub use vector::{Cell, Vector};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The part is not in the cache, and has not been loaded.
    #[error("the file is absent")]
    Absent,
    #[error(transparent)]
    Damaged(#[from] nuthatch_segment::Error),
    /// An integer overflowed. Whether that is an error depends on the order in which Postgres works.
    #[error("a value is out of range")]
    Overflow,
    #[error("|| makes a text of more than {MAX_TEXT_BYTES} bytes")]
    TooLong,
    #[error("division by zero")]
    DivisionByZero,
    #[error("a text is not a plain number")]
    NotANumber,
    /// The work on a part was given up, and may be done again.
    #[error("the query was interrupted")]
    Interrupted,
    #[error("the groups do not fit in memory")]
    TooManyGroups,
}
