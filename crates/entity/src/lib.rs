//! Keeps the result of a relational plan up to date as rows come and go, with a DBSP circuit.
//!
//! A [`Builder`] reduces SQL's operators to a [`Plan`], which has only three that hold state: a
//! join, a sum and a first row. A [`Circuit`] runs it. Nothing here knows Postgres.

mod builder;
mod bytes;
mod changes;
mod circuit;
mod flow;
mod plan;
mod resident;
mod row;
mod summing;
mod sums;
mod unnest;
mod wiring;

pub use builder::{Aggregate, Builder, Function, Relation};
pub use changes::{Changes, Row};
pub use circuit::{Circuit, Direction, Failure};
pub use plan::{Plan, Source};
