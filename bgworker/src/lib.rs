//! What a cursor does: fetch, follow, reorg and seal. It knows nothing of Postgres.
//!
//! The engine is a function of what has been committed. It keeps no state that a restart would
//! miss, so any change to the roost, and anything it cannot handle in place, is a restart.
//! `README.md` beside this crate describes the protocol.

mod archive;
pub mod chains;
mod cursor;
mod fetch;
mod ledger;
mod store;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nuthatch_model::{Block, FeedId};
use nuthatch_nest::Feed;
use nuthatch_rpc::Pool;
use tokio::sync::{Notify, watch};

pub use archive::{Archive, Stray};
pub use chains::Finality;
pub use cursor::Branch;
pub use fetch::{CHILD_BYTES, Children, reread};
pub use ledger::Extent;
pub use store::{Change, Place, Position, Rate, Reply, Request, Store};

/// Everything that a cursor starts from.
pub struct Setup {
    pub pool: Arc<Pool>,
    /// The endpoints that calls go to, if the chain has any.
    pub state_pool: Option<Arc<Pool>>,
    pub settings: Settings,
    pub position: Position,
    pub feeds: Vec<FeedState>,
    /// The feeds of each mounted nest.
    pub datasets: Vec<Vec<FeedId>>,
    pub archive: Archive,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    pub finality: Finality,
    pub poll_interval: Duration,
    /// How long the head may stand still before the endpoints are taken to be stuck.
    pub head_patience: Option<Duration>,
    pub segment_rows: u64,
    pub segment_span: Block,
    pub memory_bytes: u64,
}

impl Settings {
    /// What each of a lane's buffers may hold. More would not make it faster.
    fn buffer_bytes(&self) -> u64 {
        (self.memory_bytes / 16).min(32 << 20)
    }
}

/// The memory that a cursor is expected to need at most.
pub fn projected_bytes(memory_bytes: u64, feeds: u64, children: u64) -> u64 {
    (32 << 20) + (memory_bytes / 3).min(200 << 20) + feeds * (16 << 10) + children * CHILD_BYTES
}

pub struct FeedState {
    pub feed: Arc<Feed>,
    pub by_topic: bool,
    /// Its own position, if it is behind the cursor and needs a backfill.
    pub parked: Option<Block>,
    pub hot: Vec<Extent>,
    /// The stored rows of a children feed.
    pub children: Option<Children>,
}

/// Why the engine stopped. After each, the store acts and starts it again.
#[derive(Debug)]
pub enum Stop {
    Asked,
    /// Every row is final and the chain is far ahead: the feeds are to be parked and backfilled.
    FarBehind,
    /// The endpoints for state hold the tip up: the feeds that need them are to be parked.
    Unanswered {
        feeds: Vec<FeedId>,
        cause: String,
    },
    /// A final block was replaced. `common` is the highest block known to have survived.
    Reorged {
        replaced: Block,
        common: Block,
    },
    Quarantine {
        feed: FeedId,
        cause: String,
    },
    Crashed(String),
}

/// How other threads reach a running engine.
#[derive(Default)]
pub struct Control {
    stop: Notify,
    woken: Notify,
    ticket: AtomicU64,
    sealed: watch::Sender<()>,
}

impl Control {
    pub fn stop(&self) {
        self.stop.notify_one();
    }

    /// Says that some changes have been committed, so that mirrors follow them.
    pub fn committed(&self, changes: &[Change]) {
        if changes.iter().any(|change| matches!(change, Change::Seal { .. } | Change::Join(_))) {
            self.sealed.send_replace(());
        }
    }

    /// Asks for a poll now. [`Request::Served`] says when one that began after this call is done.
    pub fn poll(&self, ticket: u64) {
        if self.ticket.fetch_max(ticket, Ordering::SeqCst) < ticket {
            self.woken.notify_one();
        }
    }
}

/// Runs a cursor on this thread until it stops.
pub fn run(mut setup: Setup, store: Store, control: &Control) -> Stop {
    let pool = setup.pool.clone();
    let (strays, mirrors) = (std::mem::take(&mut setup.archive.strays), std::mem::take(&mut setup.archive.mirrors));
    let archive = archive::keep(strays, mirrors, store.clone(), &control.sealed);
    let work = async {
        tokio::select! {
            stop = cursor::run(setup, store, control) => stop,
            stop = archive => stop,
            () = control.stop.notified() => Stop::Asked,
            () = pool.watch_heads(&control.woken) => Stop::Asked,
        }
    };
    block_on(work).unwrap_or_else(Stop::Crashed)
}

/// Runs a future on a runtime of its own, whose threads are all spawned from the calling thread.
pub fn block_on<T>(work: impl Future<Output = T>) -> Result<T, String> {
    let threads = nuthatch_rpc::blocking_threads();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(threads).build();
    let runtime = runtime.map_err(|cause| format!("could not start a runtime: {cause}"))?;
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| runtime.block_on(work)));
    // A name look-up can hang for long, and nothing else that may still run has any effect.
    runtime.shutdown_timeout(Duration::from_millis(500));
    outcome.map_err(|panic| panic_text(&*panic))
}

pub fn panic_text(panic: &(dyn std::any::Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    format!("internal error: {}", text.unwrap_or("a thread panicked"))
}

/// What interrupts a step of the engine.
#[derive(Debug)]
enum Trouble {
    /// The step is to be tried again later.
    Rpc(nuthatch_rpc::Error),
    Stop(Stop),
}

type Result<T, E = Trouble> = std::result::Result<T, E>;

impl From<nuthatch_rpc::Error> for Trouble {
    fn from(error: nuthatch_rpc::Error) -> Self {
        Self::Rpc(error)
    }
}

impl From<Stop> for Trouble {
    fn from(stop: Stop) -> Self {
        Self::Stop(stop)
    }
}
