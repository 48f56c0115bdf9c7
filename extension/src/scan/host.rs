//! What a scan's threads need done on the main one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use bytes::Bytes;
use nuthatch_lake::Folder;
use nuthatch_model::{Block, SegmentHash};
use nuthatch_query::{Batch, Expr, Host, Interruption, Part, Scan, Table};
use nuthatch_segment::{Remote, Source};
use pgrx::pg_sys;

use crate::catalog::{feeds, homes};
use crate::error::{CORRUPTED, error};
use crate::pg::{self, Snapshot};

pub struct Backend {
    pub snapshot: Snapshot,
    /// Other processes share the scan, so it takes no more threads.
    pub is_shared: bool,
}

impl Backend {
    pub fn new(snapshot: Snapshot, is_shared: bool) -> Self {
        pg::retain_freed_memory();
        Self { snapshot, is_shared }
    }
}

impl Host for Backend {
    fn threads(&self) -> usize {
        thread_local!(static CORES: usize = std::thread::available_parallelism().map_or(1, usize::from));
        // SAFETY: it is a setting, read on the main thread.
        let helpers = if self.is_shared { 0 } else { unsafe { pg_sys::max_parallel_workers_per_gather as usize } };
        // Threads that read from an object store mostly wait, so more of them than cores are of use.
        if nuthatch_lake::has_started() { 1 + helpers } else { CORES.with(|cores| *cores).min(1 + helpers) }
    }

    fn spawning(&self, spawn: &mut dyn FnMut()) {
        pg::thread::without_signals(spawn);
    }

    fn interruption(&self) -> Interruption {
        is_interrupted
    }

    fn handle_interrupts(&self) {
        pgrx::check_for_interrupts();
    }

    fn load(&self, table: &Table, part: &Part) -> Source {
        let bytes = feeds::load_file(self.snapshot, table.id, part.first_block, part.hash);
        if let (Some(hash), Ok(bytes)) = (part.hash, &bytes) {
            table.cache.keep(hash, bytes);
        }
        let source = bytes.and_then(|bytes| Source::memory(bytes, &part.summary).map_err(|cause| cause.to_string()));
        source.unwrap_or_else(|cause| damaged(part.first_block, &cause))
    }
}

/// Any thread may ask.
fn is_interrupted() -> bool {
    // SAFETY: the flag is a static `sig_atomic_t`, which Postgres only ever writes whole.
    unsafe { AtomicI32::from_ptr(&raw mut pg_sys::InterruptPending) }.load(Relaxed) != 0
}

/// Lets a scan's threads fetch ranges of the segments in a folder.
pub fn remote(home: &str) -> Arc<dyn Remote> {
    Arc::new(Ranges(homes::folder(home)))
}

struct Ranges(Folder);

impl Remote for Ranges {
    /// After a failure or an interrupt, [`Backend::load`] tries for the whole file, and reports what is wrong.
    fn fetch(&self, hash: SegmentHash, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>, String> {
        self.0.ranges(hash, ranges).wait(|| !is_interrupted()).map_err(|cause| cause.to_string())
    }
}

/// Reads the rows of a table that pass a filter, on this thread alone.
pub fn read(snapshot: Snapshot, table: &Table, filter: Vec<Expr>, outputs: Vec<Expr>, mut each: impl FnMut(Batch)) {
    let (mut scan, backend, claims) =
        (Scan::new(table, filter, outputs, None), Backend::new(snapshot, true), Default::default());
    while let Some(batch) = scan.next(table, &backend, &claims).unwrap_or_else(|cause| failed(cause)) {
        each(batch);
    }
}

pub fn damaged(first_block: Block, cause: &str) -> ! {
    error(CORRUPTED, format!("the stored rows from block {first_block} on are damaged: {cause}"))
        .hint("nuthatch.repair fetches them again.")
        .raise()
}

/// Whatever failed has been loaded from its durable bytes and has failed again.
pub fn failed(cause: nuthatch_query::Error) -> ! {
    error(CORRUPTED, format!("could not read stored rows: {cause}")).hint("nuthatch.repair fetches them again.").raise()
}
