//! Postgres's C interface, behind safe types. Everything here runs on the main thread.

mod attempt;
pub mod compat;
pub mod extension;
mod memo;
pub mod node;
mod relation;
pub mod role;
mod row;
pub mod sql;
pub mod thread;

use std::ffi::{CStr, CString, c_char};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use pgrx::pg_sys;

pub use attempt::{Failure, attempt, rehearse};
pub use memo::Memo;
pub use relation::{Key, Snapshot};
pub use row::Row;

pub fn c_string(text: &str) -> CString {
    CString::new(text).expect("text from Postgres or a nest has no NUL")
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn literal(text: &str) -> String {
    pgrx::spi::quote_literal(text)
}

pub fn type_name(ty: pg_sys::Oid) -> String {
    // SAFETY: the result is a C string.
    unsafe { string(pg_sys::format_type_be(ty)) }
}

/// The OID of a relation, or the invalid one.
pub fn relation(schema: &str, name: &str) -> pg_sys::Oid {
    // SAFETY: both names are C strings.
    unsafe {
        pg_sys::get_relname_relid(c_string(name).as_ptr(), pg_sys::get_namespace_oid(c_string(schema).as_ptr(), true))
    }
}

/// Waits for a relation's readers, and has the plans that read it made again.
pub fn invalidate(schema: &str, name: &str) {
    // SAFETY: Postgres raises an error if there is no such relation.
    unsafe {
        pg_sys::LockRelationOid(relation(schema, name), pg_sys::AccessExclusiveLock as i32);
        pg_sys::CacheInvalidateRelcacheByRelid(relation(schema, name));
    }
}

/// False if that would mean waiting.
pub fn try_lock_for_writing(schema: &str, name: &str) -> bool {
    // SAFETY: any OID can be locked, and the lock is released with the transaction.
    unsafe { pg_sys::ConditionalLockRelationOid(relation(schema, name), pg_sys::RowExclusiveLock as i32) }
}

pub fn check_interrupts() {
    pgrx::check_for_interrupts();
}

/// glibc keeps freed memory only up to twice the largest block it has seen freed. Without this, each
/// segment's buffers would go back to the kernel and be faulted in again.
pub fn retain_freed_memory() {
    static RETAIN: std::sync::Once = std::sync::Once::new();
    RETAIN.call_once(|| drop(std::hint::black_box(Vec::<u8>::with_capacity(12 << 20))));
}

pub fn check_stack() {
    // SAFETY: it only raises an error.
    unsafe { pg_sys::check_stack_depth() };
}

pub fn database() -> pg_sys::Oid {
    // SAFETY: it is set once, when the process connects.
    unsafe { pg_sys::MyDatabaseId }
}

pub fn data_directory() -> PathBuf {
    // SAFETY: it is set before any library is loaded, and never changes.
    std::ffi::OsStr::from_bytes(unsafe { CStr::from_ptr(pg_sys::DataDir) }.to_bytes()).into()
}

pub fn is_standby() -> bool {
    // SAFETY: it only reads shared memory.
    unsafe { pg_sys::RecoveryInProgress() }
}

/// How long before this transaction began a time was. A snapshot's age so does not count against it.
pub fn age(timestamp: i64) -> Duration {
    // SAFETY: it only reads this process's state.
    Duration::from_micros((unsafe { pg_sys::GetCurrentTransactionStartTimestamp() } - timestamp).max(0) as u64)
}

/// Sleeps until the latch is set, `socket` is readable or the time is up, and then handles interrupts.
pub fn wait(timeout: Duration, socket: Option<RawFd>) {
    let readable = socket.map_or(0, |_| pg_sys::WL_SOCKET_READABLE);
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH | readable;
    // SAFETY: the latch is this process's own, and the caller keeps the socket open.
    unsafe {
        pg_sys::WaitLatchOrSocket(
            pg_sys::MyLatch,
            events as i32,
            socket.unwrap_or(-1),
            timeout.as_millis() as _,
            pg_sys::PG_WAIT_EXTENSION,
        );
        pg_sys::ResetLatch(pg_sys::MyLatch);
    }
    pgrx::check_for_interrupts();
}

/// Runs `work` in a transaction of a background worker. An error ends the worker.
pub fn transaction<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: a connected worker is outside any transaction here, and these calls pair up.
    unsafe {
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        let result = work();
        pg_sys::PopActiveSnapshot();
        pg_sys::CommitTransactionCommand();
        result
    }
}
