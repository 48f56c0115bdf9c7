//! A cursor's process. The engine runs on other threads, and this one does what it asks of Postgres.
//!
//! An error ends the process. The launcher starts another, which goes on from the last commit.

use std::cell::{Cell, RefCell};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nuthatch_bgworker::{Control, Request, Setup, Stop};
use pgrx::prelude::*;

use super::followers::Followers;
use super::setup::{self, Loader};
use super::slots::{self, PROBE, Slot, Why};
use super::store::Store;
use crate::catalog::chains;
use crate::error::on_error;
use crate::pg;

/// How often the memory that a backfill has left free goes back to the system.
const TRIM_INTERVAL: Duration = Duration::from_secs(30);

thread_local! {
    static IS_CURSOR: Cell<bool> = const { Cell::new(false) };
    static ENGINE: RefCell<Option<(Arc<Control>, JoinHandle<Stop>)>> = const { RefCell::new(None) };
}

pub fn is_cursor() -> bool {
    IS_CURSOR.get()
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn nuthatch_cursor_main(index: pg_sys::Datum) {
    let claim = |slot: &mut Slot| {
        (!slot.is_free() && slot.pid == 0).then(|| {
            slot.pid = std::process::id() as i32;
            *slot
        })
    };
    let Some(slot) = slots::with(|roster| claim(&mut roster.slots[index.value()])) else { return };
    // SAFETY: the callback is static, and nothing else has run in this process.
    unsafe {
        pg_sys::before_shmem_exit(Some(on_exit), index);
        super::handle_signals();
        pg_sys::BackgroundWorkerInitializeConnectionByOid(slot.database, pg_sys::InvalidOid, 0);
    }
    IS_CURSOR.set(true);
    pin_settings();
    let worker = Worker { index: index.value(), chain: slot.chain };
    on_error(
        || worker.run(),
        |report| {
            worker.slot(|slot| slot.set_trouble(&format!("the worker stopped: {}", report.message())));
            None
        },
    );
}

#[pg_guard]
unsafe extern "C-unwind" fn on_exit(_number: i32, index: pg_sys::Datum) {
    stop_engine();
    // SAFETY: the process is exiting, and may have been stopped while it held a lock.
    unsafe { pg_sys::LWLockReleaseAll() };
    slots::with(|roster| {
        let slot = &mut roster.slots[index.value()];
        if slot.pid == std::process::id() as i32 {
            slot.pid = 0;
            slot.set_trouble(
                &slot.trouble().unwrap_or_else(|| "the worker was stopped, and is being started again".to_owned()),
            );
        }
    });
}

fn stop_engine() -> Option<Stop> {
    let (control, thread) = ENGINE.take()?;
    control.stop();
    thread.join().ok()
}

/// A worker inherits the database's settings, some of which would stop it.
fn pin_settings() {
    let pinned = [
        (c"search_path", "pg_catalog, pg_temp"),
        (c"default_transaction_isolation", "read committed"),
        (c"default_transaction_read_only", "off"),
        (c"lock_timeout", "0"),
        (c"jit", "off"),
        (c"max_parallel_workers_per_gather", "0"),
    ];
    pg::transaction(|| {
        pinned.into_iter().for_each(|(name, value)| pg::role::set(name, value, pg_sys::GucAction::GUC_ACTION_SET))
    });
    #[cfg(target_env = "gnu")]
    // SAFETY: no other thread runs yet. Replies are large and short-lived, and giving each back to
    // the kernel would cost a page fault for every page of the next.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 256 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

struct Worker {
    index: usize,
    chain: i64,
}

impl Worker {
    fn run(&self) {
        let (mut loader, mut followers) = (Loader::new(self.chain), Followers::new(self.chain));
        loop {
            let changes = self.slot(|slot| slot.changes);
            if self.chain == PROBE {
                pg::transaction(setup::wanted_chains).into_iter().for_each(|chain| slots::want(chain, Why::Poll));
            } else if let Some((setup, store)) = pg::transaction(|| loader.load(&mut followers)) {
                let stop = self.serve(setup, &store, &mut followers, changes);
                pg::transaction(|| store.stopped(stop, &mut followers));
                continue;
            }
            // A change that was committed after the catalog was read must not be left without a worker.
            if self.slot(|slot| (slot.changes == changes).then(|| slot.free())).is_some() {
                return;
            }
        }
    }

    /// Runs the engine until it stops, or the catalog or the settings change under it.
    fn serve(&self, setup: Setup, store: &Store, followers: &mut Followers, changes: u64) -> Stop {
        let (bell, mut rung) = UnixStream::pair().expect("a worker can open a socket pair");
        bell.set_nonblocking(true).and(rung.set_nonblocking(true)).expect("a socket can be non-blocking");
        let (requests, requested) = mpsc::channel();
        let send = Arc::new(move |request: Option<Request>| {
            // A full socket is readable already, and a closed one has no reader left to wake.
            let _ = requests.send(request).map(|()| (&bell).write(&[0]));
        });
        let timeouts = || (crate::settings::rpc_timeout(), crate::settings::store_timeout());
        let (settings, timeout, control) = (setup.settings, timeouts(), Arc::new(Control::default()));
        let engine_control = control.clone();
        let engine = pg::thread::spawn(move || {
            let forward = send.clone();
            let stop = nuthatch_bgworker::run(
                setup,
                nuthatch_bgworker::Store::new(move |request| forward(Some(request))),
                &engine_control,
            );
            send(None);
            stop
        });
        ENGINE.set(Some((control.clone(), engine)));
        let mut trimmed = Instant::now();

        loop {
            let slot = self.slot(|slot| *slot);
            let is_reset = super::reload_settings()
                && pg::transaction(|| {
                    !store.is_current() || (chains::settings(self.chain), timeouts()) != (settings, timeout)
                });
            if slot.changes != changes || is_reset {
                break;
            }
            control.poll(slot.ticket);
            match requested.try_recv() {
                Ok(Some(request)) => {
                    if self.answer(request, store, followers, &control).is_none() {
                        break;
                    }
                }
                Ok(None) | Err(mpsc::TryRecvError::Disconnected) => break,
                Err(mpsc::TryRecvError::Empty) if followers.has_work() => {
                    if pg::transaction(|| store.commit(&[], followers)).is_none() {
                        break;
                    }
                }
                Err(mpsc::TryRecvError::Empty) => {
                    // SAFETY: the worker is outside a transaction. Autovacuum goes by these counts.
                    unsafe { pg_sys::pgstat_report_stat(false) };
                    pg::wait(followers.patience(), Some(rung.as_raw_fd()));
                    if trimmed.elapsed() > TRIM_INTERVAL {
                        return_free_memory();
                        trimmed = Instant::now();
                    }
                    let _ = rung.read(&mut [0; 256]);
                }
            }
        }
        stop_engine().unwrap_or(Stop::Asked)
    }

    /// `None` means that the catalog has changed, and the engine must start again.
    fn answer(&self, request: Request, store: &Store, followers: &mut Followers, control: &Control) -> Option<()> {
        pgrx::check_for_interrupts();
        match request {
            Request::Commit(changes, reply) => {
                pg::transaction(|| store.commit(&changes, followers))?;
                let _ = reply.send(());
                self.slot(|slot| slot.set_trouble(""));
                control.committed(&changes);
                Store::keep_copies(&changes);
            }
            Request::LoadHot(feed, blocks, reply) => {
                drop(reply.send(pg::transaction(|| store.load_hot(feed, blocks))?))
            }
            Request::LoadSegment(feed, first_block, reply) => {
                drop(reply.send(pg::transaction(|| store.load_segment(feed, first_block))?))
            }
            Request::LoadTables(mirror, reply) => drop(reply.send(pg::transaction(|| store.load_tables(mirror))?)),
            Request::LoadAnswers(calls, reply) => drop(reply.send(store.load_answers(calls))),
            Request::Served { ticket, head } => self.slot(|slot| slot.served = (ticket, head)),
        }
        Some(())
    }

    fn slot<T>(&self, work: impl FnOnce(&mut Slot) -> T) -> T {
        slots::with(|roster| work(&mut roster.slots[self.index]))
    }
}
