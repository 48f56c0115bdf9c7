//! The background workers: one launcher for the cluster, and one cursor for each database and chain.

mod answers;
mod archive;
mod cursor;
mod followers;
mod launcher;
mod setup;
pub mod slots;
mod store;
mod summaries;
mod utility;

use std::cell::RefCell;
use std::ffi::c_void;

use pgrx::bgworkers::{BackgroundWorkerBuilder, BgWorkerStartTime};
use pgrx::prelude::*;

use crate::error::{UNSUPPORTED, error};

thread_local! {
    /// The chains whose workers must look at the catalog again when this transaction commits.
    static CHANGED: RefCell<Vec<i64>> = const { RefCell::new(Vec::new()) };
}

pub fn register() {
    slots::register();
    utility::register();
    // SAFETY: the callback is static, and the flag is set before libraries are loaded.
    let is_upgrade = unsafe {
        pg_sys::RegisterXactCallback(Some(end_of_transaction), std::ptr::null_mut());
        pg_sys::IsBinaryUpgrade
    };
    if !is_upgrade {
        worker("nuthatch launcher", "nuthatch_launcher_main")
            .set_restart_time(Some(std::time::Duration::from_secs(1)))
            .load();
    }
}

fn worker(name: &str, function: &str) -> BackgroundWorkerBuilder {
    let builder = BackgroundWorkerBuilder::new(name).set_library("nuthatch").set_function(function);
    builder.enable_spi_access().set_start_time(BgWorkerStartTime::RecoveryFinished)
}

pub use cursor::is_cursor;

pub fn wake_at_commit(chain: i64) {
    CHANGED.with_borrow_mut(|changed| changed.push(chain));
}

pub fn is_uncommitted(chain: i64) -> bool {
    CHANGED.with_borrow(|changed| changed.contains(&chain))
}

#[pg_guard]
unsafe extern "C-unwind" fn end_of_transaction(event: pg_sys::XactEvent::Type, _argument: *mut c_void) {
    match event {
        pg_sys::XactEvent::XACT_EVENT_COMMIT => {
            CHANGED.take().into_iter().for_each(|chain| slots::want(chain, slots::Why::Changed))
        }
        pg_sys::XactEvent::XACT_EVENT_ABORT => drop(CHANGED.take()),
        // Another process may commit it, and nothing would then wake the worker.
        pg_sys::XactEvent::XACT_EVENT_PRE_PREPARE if CHANGED.with_borrow(|changed| !changed.is_empty()) => {
            error(UNSUPPORTED, "cannot PREPARE a transaction that has changed nuthatch mounts or chains").raise()
        }
        _ => {}
    }
}

/// Makes SIGTERM end any wait, which pgrx's handler does not, and SIGHUP ask for a reload.
fn handle_signals() {
    unsafe extern "C" {
        fn die(signal: i32);
        fn SignalHandlerForConfigReload(signal: i32);
    }
    // SAFETY: both are Postgres's own handlers, and signals are still blocked.
    unsafe {
        libc::signal(libc::SIGTERM, die as *const () as libc::sighandler_t);
        libc::signal(libc::SIGHUP, SignalHandlerForConfigReload as *const () as libc::sighandler_t);
        pg_sys::BackgroundWorkerUnblockSignals();
    }
}

/// Reads the configuration files again if that was asked for, and says whether it was.
fn reload_settings() -> bool {
    // SAFETY: the flag is only set by the signal handler, and the worker is outside a transaction.
    unsafe {
        let is_pending = (&raw mut pg_sys::ConfigReloadPending).replace(0) != 0;
        if is_pending {
            pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP);
        }
        is_pending
    }
}
