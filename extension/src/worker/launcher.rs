//! Starts a worker for each slot that has none. It is connected to no database, so after a start
//! it has each one probed for chains.

use std::time::{Duration, Instant};

use pgrx::bgworkers::{BackgroundWorkerStatus, DynamicBackgroundWorker};
use pgrx::prelude::*;

use super::slots::{self, PROBE, Slot};
use crate::pg;

/// What the launcher remembers of the worker that it last started for a slot.
struct Launch {
    owner: (pg_sys::Oid, i64),
    worker: Option<DynamicBackgroundWorker>,
    at: Instant,
    /// How many workers in a row have not lasted.
    failures: u32,
    changes: u64,
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn nuthatch_launcher_main(_argument: pg_sys::Datum) {
    super::handle_signals();
    // SAFETY: with no database, the process can read only the shared catalogs.
    unsafe { pg_sys::BackgroundWorkerInitializeConnectionByOid(pg_sys::InvalidOid, pg_sys::InvalidOid, 0) };
    slots::with(|roster| roster.launcher = std::process::id() as i32);
    let mut unprobed: Vec<_> =
        databases().into_iter().filter(|database| database.is_open && !database.is_template).collect();
    let mut launches: Vec<Option<Launch>> = (0..slots::COUNT).map(|_| None).collect();
    loop {
        super::reload_settings();
        let roster = slots::with(|roster| {
            // One probe at a time leaves the worker slots to cursors.
            if roster.slots.iter().all(|slot| slot.is_free() || slot.chain != PROBE || slot.trouble().is_some()) {
                unprobed.pop_if(|database| roster.find_or_add(database.oid, PROBE).is_some());
            }
            roster.slots
        });
        for (index, (slot, launch)) in roster.iter().zip(&mut launches).enumerate() {
            launch.take_if(|launch| launch.owner != (slot.database, slot.chain));
            if !slot.is_free() && slot.pid == 0 && launch.as_ref().is_none_or(|launch| launch.is_over(slot)) {
                let failures = launch
                    .as_ref()
                    .filter(|last| last.at.elapsed() < Duration::from_secs(60))
                    .map_or(0, |last| last.failures + 1);
                let (owner, worker) = ((slot.database, slot.chain), start(index, slot));
                *launch = Some(Launch { owner, worker, at: Instant::now(), failures, changes: slot.changes });
            }
        }
        let is_busy = roster.iter().any(|slot| !slot.is_free() && slot.pid == 0);
        pg::wait(Duration::from_millis(if is_busy { 100 } else { 10_000 }), None);
    }
}

impl Launch {
    fn is_over(&self, slot: &Slot) -> bool {
        let is_alive = |worker: &DynamicBackgroundWorker| {
            matches!(worker.pid(), Ok(_) | Err(BackgroundWorkerStatus::NotYetStarted))
        };
        let pause = Duration::from_millis(250 << self.failures.min(5));
        !self.worker.as_ref().is_some_and(is_alive) && (self.at.elapsed() >= pause || slot.changes != self.changes)
    }
}

fn start(index: usize, slot: &Slot) -> Option<DynamicBackgroundWorker> {
    let update = |change: &dyn Fn(&mut Slot)| slots::with(|roster| roster.find(slot.database, slot.chain).map(change));
    match databases().into_iter().find(|database| database.oid == slot.database) {
        None => update(&Slot::free),
        Some(database) if !database.is_open => {
            update(&|slot| slot.set_trouble("the database does not allow connections"))
        }
        Some(_) => {
            let builder = super::worker("nuthatch cursor", "nuthatch_cursor_main").set_argument(Some(index.into()));
            match builder.set_notify_pid(std::process::id() as i32).load_dynamic() {
                Ok(worker) => return Some(worker),
                Err(_) => {
                    update(&|slot| slot.set_trouble("no background worker slot is free; raise max_worker_processes"))
                }
            }
        }
    };
    None
}

struct Database {
    oid: pg_sys::Oid,
    is_open: bool,
    is_template: bool,
}

fn databases() -> Vec<Database> {
    let lock = pg_sys::AccessShareLock as i32;
    // SAFETY: each tuple of pg_database begins with this struct, and is read before the next.
    pg::transaction(|| unsafe {
        let relation = pg_sys::table_open(pg_sys::DatabaseRelationId, lock);
        let scan = pg_sys::table_beginscan_catalog(relation, 0, std::ptr::null_mut());
        let mut databases = Vec::new();
        while let Some(tuple) = pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection).as_mut() {
            let row = &*pg_sys::GETSTRUCT!(std::ptr::from_mut(tuple)).get().cast::<pg_sys::FormData_pg_database>();
            // A connection limit of -2 marks a database whose drop was interrupted.
            databases.push(Database {
                oid: row.oid,
                is_open: row.datallowconn && row.datconnlimit != -2,
                is_template: row.datistemplate,
            });
        }
        pg_sys::heap_endscan(scan);
        pg_sys::table_close(relation, lock);
        databases
    })
}
