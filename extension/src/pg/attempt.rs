//! Subtransactions: work that may fail, and work that is only tried out.

use std::panic::AssertUnwindSafe;

use pgrx::pg_sys::panic::CaughtError;
use pgrx::{PgSqlErrorCode, PgTryBuilder, pg_sys};

use crate::error::{Report, error};

pub struct Failure {
    pub code: PgSqlErrorCode,
    message: String,
    detail: String,
}

impl Failure {
    pub fn report(self) -> Report {
        error(self.code, self.message).detail(self.detail)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}{}{}", self.message, if self.detail.is_empty() { "" } else { ": " }, self.detail)
    }
}

/// Runs `work`, and undoes it if it raises. A cancellation is passed on.
pub fn attempt<T>(work: impl FnOnce() -> T) -> Result<T, Failure> {
    let nested = Nested::begin();
    let outcome = PgTryBuilder::new(AssertUnwindSafe(|| Ok(work())))
        .catch_others(|caught| {
            let (CaughtError::PostgresError(report)
            | CaughtError::ErrorReport(report)
            | CaughtError::RustPanic { ereport: report, .. }) = caught;
            Err(Failure {
                code: report.sql_error_code(),
                message: report.message().to_owned(),
                detail: report.detail().unwrap_or("").to_owned(),
            })
        })
        .execute();
    nested.end(if outcome.is_ok() {
        pg_sys::ReleaseCurrentSubTransaction
    } else {
        pg_sys::RollbackAndReleaseCurrentSubTransaction
    });
    match outcome {
        Err(failure) if failure.code == PgSqlErrorCode::ERRCODE_QUERY_CANCELED => failure.report().raise(),
        outcome => outcome,
    }
}

/// Runs `work`, and undoes it in any case.
pub fn rehearse<T>(work: impl FnOnce() -> T) -> T {
    let nested = Nested::begin();
    PgTryBuilder::new(AssertUnwindSafe(work))
        .finally(move || nested.end(pg_sys::RollbackAndReleaseCurrentSubTransaction))
        .execute()
}

/// What a subtransaction changes and its caller needs back.
#[derive(Clone, Copy)]
struct Nested(pg_sys::MemoryContext, pg_sys::ResourceOwner);

impl Nested {
    fn begin() -> Self {
        // SAFETY: the caller is in a transaction, and ends the subtransaction on every way out.
        unsafe {
            let outer = Self(pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
            pg_sys::BeginInternalSubTransaction(std::ptr::null());
            pg_sys::CurrentMemoryContext = outer.0;
            outer
        }
    }

    fn end(self, end: unsafe fn()) {
        // SAFETY: the subtransaction that `begin` started is the current one.
        unsafe {
            end();
            (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (self.0, self.1);
        }
    }
}
