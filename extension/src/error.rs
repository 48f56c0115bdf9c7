//! Errors as Postgres reports them.

use pgrx::pg_sys::panic::{CaughtError, ErrorReport, ErrorReportWithLevel};
use pgrx::{PgLogLevel, PgSqlErrorCode};

pub use PgSqlErrorCode::{
    ERRCODE_CONFIGURATION_LIMIT_EXCEEDED as OVER_LIMIT, ERRCODE_CONNECTION_FAILURE as UNREACHABLE,
    ERRCODE_DATA_CORRUPTED as CORRUPTED, ERRCODE_DUPLICATE_OBJECT as DUPLICATE,
    ERRCODE_FEATURE_NOT_SUPPORTED as UNSUPPORTED, ERRCODE_INSUFFICIENT_PRIVILEGE as FORBIDDEN,
    ERRCODE_INVALID_PARAMETER_VALUE as INVALID, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE as WRONG_STATE,
    ERRCODE_UNDEFINED_OBJECT as UNDEFINED,
};

#[must_use]
pub struct Report(ErrorReport);

#[track_caller]
pub fn error(code: PgSqlErrorCode, message: impl Into<String>) -> Report {
    Report(ErrorReport::new(code, message.into(), "nuthatch"))
}

pub fn notice(message: impl Into<String>) {
    error(PgSqlErrorCode::ERRCODE_SUCCESSFUL_COMPLETION, message).0.report(PgLogLevel::NOTICE);
}

#[track_caller]
pub fn warning(message: impl Into<String>) -> Report {
    error(PgSqlErrorCode::ERRCODE_WARNING, message)
}

impl Report {
    pub fn detail(self, detail: impl Into<String>) -> Self {
        let detail = detail.into();
        if detail.is_empty() { self } else { Self(self.0.set_detail(detail)) }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        let hint = hint.into();
        if hint.is_empty() { self } else { Self(self.0.set_hint(hint)) }
    }

    pub fn raise(self) -> ! {
        self.0.report(PgLogLevel::ERROR);
        unreachable!("an error does not return")
    }

    pub fn warn(self) {
        self.0.report(PgLogLevel::WARNING);
    }
}

impl From<nuthatch_nest::Error> for Report {
    fn from(cause: nuthatch_nest::Error) -> Self {
        error(if cause.unsupported { UNSUPPORTED } else { INVALID }, cause.to_string()).hint(cause.remedy)
    }
}

pub trait OrRaise<T> {
    fn or_raise(self) -> T;
}

impl<T> OrRaise<T> for nuthatch_nest::Result<T> {
    fn or_raise(self) -> T {
        self.unwrap_or_else(|cause| Report::from(cause).raise())
    }
}

/// An argument that may not be NULL.
pub fn required<T>(value: Option<T>, name: &str) -> T {
    value.unwrap_or_else(|| {
        error(PgSqlErrorCode::ERRCODE_NULL_VALUE_NOT_ALLOWED, format!("{name} must not be null")).raise()
    })
}

/// Runs `work`. If it raises, `react` sees the error and may give another to raise in its place.
pub fn on_error<T>(work: impl FnOnce() -> T, react: impl Fn(&ErrorReportWithLevel) -> Option<Report>) -> T {
    let react = std::panic::AssertUnwindSafe(react);
    pgrx::PgTryBuilder::new(std::panic::AssertUnwindSafe(work))
        .catch_others(move |caught| {
            let (CaughtError::PostgresError(report)
            | CaughtError::ErrorReport(report)
            | CaughtError::RustPanic { ereport: report, .. }) = &caught;
            match (*react)(report) {
                Some(other) => other.raise(),
                None => caught.rethrow(),
            }
        })
        .execute()
}
