//! The shared memory through which backends, the launcher and the cursors find each other.
//!
//! A slot asks for a worker. It holds nothing that must survive a crash: the catalog is the truth.

use std::sync::OnceLock;

use nuthatch_model::Block;
use pgrx::prelude::*;

use crate::pg;

pub const COUNT: usize = 256;

/// The chain of a slot whose worker only finds out which chains its database indexes.
pub const PROBE: i64 = 0;

#[derive(Clone, Copy)]
pub struct Slot {
    /// Invalid if the slot is free.
    pub database: pg_sys::Oid,
    pub chain: i64,
    pub pid: i32,
    /// How often the catalog has changed for this chain.
    pub changes: u64,
    /// The last poll that was asked for, the last that was done, and the head that it saw.
    pub ticket: u64,
    pub served: (u64, Block),
    trouble: [u8; 400],
}

pub struct Roster {
    pub launcher: i32,
    /// Tickets are numbered across all slots, so that one stays valid if its slot is made anew.
    tickets: u64,
    pub slots: [Slot; COUNT],
}

struct Shared(*mut Roster, *mut pg_sys::LWLock);

// SAFETY: it is used only on the main thread, under the lock.
unsafe impl Send for Shared {}

static SHARED: std::sync::Mutex<Option<Shared>> = std::sync::Mutex::new(None);
static NEXT_HOOKS: OnceLock<(pg_sys::shmem_request_hook_type, pg_sys::shmem_startup_hook_type)> = OnceLock::new();

pub(super) fn register() {
    #[pg_guard]
    unsafe extern "C-unwind" fn request() {
        // SAFETY: Postgres calls this while it sizes shared memory.
        unsafe {
            NEXT_HOOKS.get().and_then(|next| next.0).inspect(|next| next());
            pg_sys::RequestAddinShmemSpace(size_of::<Roster>());
            pg_sys::RequestNamedLWLockTranche(c"nuthatch".as_ptr(), 1);
        }
    }
    #[pg_guard]
    unsafe extern "C-unwind" fn start() {
        // SAFETY: the postmaster calls this alone, at each start. All zeros is an empty roster.
        unsafe {
            NEXT_HOOKS.get().and_then(|next| next.1).inspect(|next| next());
            let roster =
                pg_sys::ShmemInitStruct(c"nuthatch".as_ptr(), size_of::<Roster>(), &mut false).cast::<Roster>();
            roster.write_bytes(0, 1);
            let lock = &raw mut (*pg_sys::GetNamedLWLockTranche(c"nuthatch".as_ptr())).lock;
            *SHARED.lock().expect("no holder panics") = Some(Shared(roster, lock));
        }
    }
    // SAFETY: hooks are set in the postmaster, which has one thread.
    unsafe {
        NEXT_HOOKS.get_or_init(|| (pg_sys::shmem_request_hook, pg_sys::shmem_startup_hook));
        pg_sys::shmem_request_hook = Some(request);
        pg_sys::shmem_startup_hook = Some(start);
    }
}

pub fn is_preloaded() -> bool {
    NEXT_HOOKS.get().is_some()
}

pub fn with<T>(work: impl FnOnce(&mut Roster) -> T) -> T {
    let shared = SHARED.lock().expect("no holder panics").as_ref().map(|shared| (shared.0, shared.1));
    let (roster, lock) = shared.unwrap_or_else(|| crate::api::not_preloaded());
    // SAFETY: the lock gives this process the roster. After an error, the abort releases it.
    unsafe {
        pg_sys::LWLockAcquire(lock, pg_sys::LWLockMode::LW_EXCLUSIVE);
        let result = work(&mut *roster);
        pg_sys::LWLockRelease(lock);
        result
    }
}

impl Roster {
    pub fn find(&mut self, database: pg_sys::Oid, chain: i64) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.database == database && slot.chain == chain)
    }

    pub fn find_or_add(&mut self, database: pg_sys::Oid, chain: i64) -> Option<&mut Slot> {
        if self.find(database, chain).is_none() {
            let free = self.slots.iter_mut().find(|slot| slot.is_free())?;
            *free = Slot { database, chain, pid: 0, changes: 0, ticket: 0, served: (0, -1), trouble: [0; _] };
        }
        self.find(database, chain)
    }
}

impl Slot {
    pub fn is_free(&self) -> bool {
        self.database == pg_sys::InvalidOid
    }

    pub fn free(&mut self) {
        (self.database, self.pid) = (pg_sys::InvalidOid, 0);
    }

    pub fn trouble(&self) -> Option<String> {
        let text = self.trouble.split(|&byte| byte == 0).next().filter(|text| !text.is_empty());
        text.map(|text| String::from_utf8_lossy(text).into_owned())
    }

    /// Says why the worker is not working. It is kept here because the disk may be full.
    pub fn set_trouble(&mut self, text: &str) {
        let text = &text.as_bytes()[..text.floor_char_boundary(self.trouble.len())];
        self.trouble = [0; _];
        self.trouble[..text.len()].copy_from_slice(text);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Why {
    Changed,
    Poll,
}

/// Sees to it that a chain of this database has a worker, and wakes it.
pub fn want(chain: i64, why: Why) {
    let pid = with(|roster| {
        roster.tickets += 1;
        let (launcher, ticket) = (roster.launcher, roster.tickets);
        let slot = roster.find_or_add(pg::database(), chain)?;
        match why {
            Why::Changed => slot.changes += 1,
            Why::Poll => slot.ticket = ticket,
        }
        Some(if slot.pid == 0 { launcher } else { slot.pid })
    });
    pid.inspect(|&pid| wake(pid));
}

pub fn wake(pid: i32) {
    // SAFETY: a process's entry is in shared memory, and waking the wrong one is harmless.
    unsafe { pg_sys::BackendPidGetProc(pid).as_mut().map(|process| pg_sys::SetLatch(&raw mut process.procLatch)) };
}

pub fn get(chain: i64) -> Option<Slot> {
    with(|roster| roster.find(pg::database(), chain).copied())
}

pub enum Liveness {
    Running(i32),
    Starting,
    Dead(String),
}

pub fn liveness(chain: i64) -> Liveness {
    // A probe adds its chains' slots before it frees its own, so one look-up finds either.
    let slot = with(|roster| {
        let probe = roster.find(pg::database(), PROBE).map(|probe| (probe.trouble(), 0));
        roster.find(pg::database(), chain).map(|slot| (slot.trouble(), slot.pid)).or(probe)
    });
    match slot {
        Some((Some(trouble), _)) => Liveness::Dead(trouble),
        Some((None, 0)) => Liveness::Starting,
        Some((None, pid)) => Liveness::Running(pid),
        None if super::is_uncommitted(chain) || super::is_uncommitted(PROBE) => Liveness::Starting,
        None => Liveness::Dead("no worker is running for this chain".to_owned()),
    }
}
