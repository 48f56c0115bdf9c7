//! Reads the extension's tables under a chosen snapshot, with no SQL.
//!
//! SQL would take a new snapshot for each statement, and a seal between two would double or lose
//! rows. These reads also need no privilege, and work on a standby and in a parallel worker.

use pgrx::{IntoDatum, pg_sys};

use super::Row;

#[derive(Clone, Copy)]
pub enum Key<'a> {
    Int(i64),
    Text(&'a str),
}

#[derive(Clone, Copy)]
pub struct Snapshot(pg_sys::Snapshot);

impl Snapshot {
    /// # Safety
    /// The snapshot stays registered or active for as long as it is used.
    pub unsafe fn new(snapshot: pg_sys::Snapshot) -> Self {
        Self(snapshot)
    }

    /// Runs `read` under the snapshot of the current statement.
    pub fn current<T>(read: impl FnOnce(Self) -> T) -> T {
        // SAFETY: the caller is in a transaction.
        unsafe {
            Self::with(
                if pg_sys::ActiveSnapshotSet() {
                    pg_sys::GetActiveSnapshot()
                } else {
                    pg_sys::GetTransactionSnapshot()
                },
                read,
            )
        }
    }

    /// Runs `read` under a snapshot that shows all that has been committed, and our own changes.
    pub fn latest<T>(read: impl FnOnce(Self) -> T) -> T {
        // SAFETY: the caller is in a transaction.
        unsafe {
            pg_sys::CommandCounterIncrement();
            Self::with(pg_sys::GetLatestSnapshot(), read)
        }
    }

    /// Runs `read` under a snapshot that agrees with Postgres's own catalog, which a statement's may not.
    pub fn planning<T>(read: impl FnOnce(Self) -> T) -> T {
        // SAFETY: the caller is in a transaction. A parallel operation can take no new snapshot.
        unsafe {
            if pg_sys::IsInParallelMode() { Self::current(read) } else { Self::with(pg_sys::GetLatestSnapshot(), read) }
        }
    }

    unsafe fn with<T>(snapshot: pg_sys::Snapshot, read: impl FnOnce(Self) -> T) -> T {
        // SAFETY: it is registered while `read` runs. After an error, the abort releases it.
        unsafe {
            let snapshot = pg_sys::RegisterSnapshot(snapshot);
            let result = read(Self(snapshot));
            pg_sys::UnregisterSnapshot(snapshot);
            result
        }
    }

    pub fn find<T>(self, table: &str, key: &[Key<'_>], read: impl FnMut(&Row) -> T) -> Option<T> {
        self.scan(table, key, read).pop()
    }

    /// The rows whose primary key begins with `key`, in its order. The key's columns come first.
    pub fn scan<T>(self, table: &str, key: &[Key<'_>], read: impl FnMut(&Row) -> T) -> Vec<T> {
        self.take(usize::MAX, table, key, read)
    }

    pub fn first<T>(self, table: &str, key: &[Key<'_>], read: impl FnMut(&Row) -> T) -> Option<T> {
        self.take(1, table, key, read).pop()
    }

    fn take<T>(self, most: usize, table: &str, key: &[Key<'_>], mut read: impl FnMut(&Row) -> T) -> Vec<T> {
        super::extension::require_current_catalog();
        let lock = pg_sys::AccessShareLock as i32;
        // SAFETY: the relations are open and locked while they are scanned, each key has its
        // column's type, and a tuple is used only until the next is fetched.
        unsafe {
            let mut keys = vec![pg_sys::ScanKeyData::default(); key.len()];
            for (column, (entry, key)) in (1..).zip(keys.iter_mut().zip(key)) {
                let (equals, value) = match *key {
                    Key::Int(value) => (pg_sys::F_INT8EQ, value.into_datum()),
                    Key::Text(value) => (pg_sys::F_TEXTEQ, value.into_datum()),
                };
                pg_sys::ScanKeyInit(
                    entry,
                    column,
                    pg_sys::BTEqualStrategyNumber as u16,
                    equals.into(),
                    value.expect("a key is not null"),
                );
            }
            let heap = pg_sys::table_open(relation(table), lock);
            let index = pg_sys::index_open(relation(&format!("{table}_pkey")), lock);
            let scan = pg_sys::systable_beginscan_ordered(heap, index, self.0, keys.len() as i32, keys.as_mut_ptr());
            let mut rows = Vec::new();
            while rows.len() < most
                && let Some(tuple) =
                    pg_sys::systable_getnext_ordered(scan, pg_sys::ScanDirection::ForwardScanDirection).as_mut()
            {
                rows.push(super::node::scratch(|| read(&Row::new(tuple, (*heap).rd_att))));
            }
            pg_sys::systable_endscan_ordered(scan);
            pg_sys::index_close(index, lock);
            pg_sys::table_close(heap, lock);
            rows
        }
    }
}

fn relation(name: &str) -> pg_sys::Oid {
    let oid = super::relation("nuthatch", name);
    assert!(oid != pg_sys::InvalidOid, "relation {name:?} of extension nuthatch is missing");
    oid
}
