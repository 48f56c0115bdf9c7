//! The calls in schema `nuthatch`. `sql/install/functions.sql` declares them, and `sql/install/roles.sql`
//! says who may make them.

mod analyst;
mod apply;
mod chains;
mod check;
mod init;
mod migrate;
mod mounts;
mod packages;
mod seed;
mod status;
mod storage;
mod verify;
pub mod version_guard;
mod wait;

use pgrx::prelude::*;

use crate::error::{UNSUPPORTED, WRONG_STATE, error};
use crate::pg::role::Role;
use crate::pg::sql::sql;
use crate::pg::{self};

#[pg_extern]
fn check_server() {
    if !crate::worker::slots::is_preloaded() {
        not_preloaded();
    }
    // SAFETY: it is set when the process connects.
    if unsafe { pg_sys::GetDatabaseEncoding() } != pg_sys::pg_enc::PG_UTF8 as i32 {
        error(UNSUPPORTED, "nuthatch needs a database whose encoding is UTF8")
            .hint("Use CREATE DATABASE with ENCODING 'UTF8'.")
            .raise();
    }
}

pub fn not_preloaded() -> ! {
    // SAFETY: the setting exists, and its value is a C string.
    let loaded = unsafe { pg::string(pg_sys::GetConfigOption(c"shared_preload_libraries".as_ptr(), false, false)) };
    let libraries =
        loaded.split(',').map(|name| name.trim().trim_matches('"')).filter(|name| !name.is_empty()).chain(["nuthatch"]);
    let libraries = libraries.map(pg::literal).collect::<Vec<_>>().join(", ");
    let hint = format!("Run ALTER SYSTEM SET shared_preload_libraries = {libraries}; and restart the server.");
    error(WRONG_STATE, "nuthatch must be loaded through shared_preload_libraries").hint(hint).raise()
}

#[pg_extern]
fn string_bytes(text: &str) -> Vec<u8> {
    nuthatch_model::text::to_bytes(text)
}

/// Runs an admin call with rights to the catalog, after all others have ended.
fn administer<T>(work: impl FnOnce() -> T) -> T {
    Role::system().run(None, || {
        sql!("UPDATE nuthatch.roost SET singleton = true");
        work()
    })
}
