//! The only crate that knows Postgres: the SQL calls, the catalog, the scan and the workers.

mod api;
mod catalog;
mod entity;
mod errand;
mod error;
mod hex;
mod notify;
mod pg;
mod scan;
mod schema;
mod settings;
mod worker;

use pgrx::prelude::*;

pgrx::pg_module_magic!();

/// Runs in the postmaster before it forks, so it must start no thread.
#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    // SAFETY: Postgres sets this flag on the only thread there is.
    if unsafe { pg_sys::process_shared_preload_libraries_in_progress } {
        settings::register();
        api::version_guard::register();
        worker::register();
        hex::register();
        scan::register();
        entity::guard::register();
    }
}
