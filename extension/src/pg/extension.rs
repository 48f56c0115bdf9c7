//! The extension's row in `pg_extension`, and whether its catalog has this library's version.

use std::cell::Cell;
use std::ffi::CStr;

use pgrx::pg_sys;

use super::Row;
use crate::error::{Report, WRONG_STATE, error};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub const LIBRARY_VERSION: &CStr = match CStr::from_bytes_with_nul(concat!(env!("CARGO_PKG_VERSION"), "\0").as_bytes())
{
    Ok(version) => version,
    Err(_) => panic!("a version has no NUL"),
};

/// Raises an error if this database has the catalog of another version.
pub fn require_current_catalog() {
    thread_local!(static CHECKED_STATEMENT: Cell<Option<i64>> = const { Cell::new(None) });
    // SAFETY: it only reads this process's state.
    let statement = Some(unsafe { pg_sys::GetCurrentStatementStartTimestamp() });
    // Not every release of Postgres sends an invalidation when the version changes, so the result
    // holds for one statement only.
    if CHECKED_STATEMENT.get() != statement {
        if let Some(mismatch) = Extension::find().and_then(|extension| extension.describe_mismatch()) {
            mismatch.raise();
        }
        CHECKED_STATEMENT.set(statement);
    }
}

pub struct Extension {
    pub oid: pg_sys::Oid,
    catalog_version: String,
}

impl Extension {
    /// The extension in this database, if it has been created. The caller is in a transaction.
    pub fn find() -> Option<Self> {
        let (lock, mut key) = (pg_sys::AccessShareLock as i32, pg_sys::ScanKeyData::default());
        // SAFETY: the catalog is open and locked while it is scanned, the comparison reads the name only
        // up to its NUL, and the tuple is read before the scan ends.
        unsafe {
            pg_sys::ScanKeyInit(
                &mut key,
                pg_sys::Anum_pg_extension_extname as i16,
                pg_sys::BTEqualStrategyNumber as u16,
                pg_sys::F_NAMEEQ.into(),
                c"nuthatch".as_ptr().into(),
            );
            let catalog = pg_sys::table_open(pg_sys::ExtensionRelationId, lock);
            let index = pg_sys::ExtensionNameIndexId.into();
            let scan = pg_sys::systable_beginscan(catalog, index, true, std::ptr::null_mut(), 1, &mut key);
            let extension = pg_sys::systable_getnext(scan).as_mut().map(|tuple| {
                let row = Row::new(tuple, (*catalog).rd_att);
                Self { oid: row.get(c"oid"), catalog_version: row.get(c"extversion") }
            });
            pg_sys::systable_endscan(scan);
            pg_sys::table_close(catalog, lock);
            extension
        }
    }

    /// `None` if the catalog has this library's version.
    pub fn describe_mismatch(&self) -> Option<Report> {
        let catalog_version = &self.catalog_version;
        if catalog_version == VERSION {
            return None;
        }
        let parse = |version: &str| version.split('.').map(|number| number.parse::<u64>().ok()).collect::<Vec<_>>();
        let hint = if parse(catalog_version) > parse(VERSION) {
            format!(
                "Install nuthatch {catalog_version} on this server and restart it. \
                ALTER EXTENSION nuthatch UPDATE cannot return to an earlier version."
            )
        } else {
            let server = if super::is_standby() { " on the primary" } else { "" };
            format!("Run ALTER EXTENSION nuthatch UPDATE; as a superuser in that database{server}.")
        };
        // SAFETY: the result is null or a C string.
        let database = unsafe { super::string(pg_sys::get_database_name(super::database())) };
        let message = format!(
            "database {database:?} has the catalog of nuthatch {catalog_version}, but the library is {VERSION}"
        );
        Some(
            error(WRONG_STATE, message)
                .detail("Its mounts are not read or indexed until the versions match.")
                .hint(hint),
        )
    }
}
