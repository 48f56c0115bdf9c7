//! A table's files under one snapshot, and the threads that work through them.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use nuthatch_model::{Block, Layout, SegmentHash};
use nuthatch_segment::{Cache, Remote, Source, Summary};

use crate::prune::Verdict;
use crate::{Error, Expr, Result};

pub type Interruption = fn() -> bool;

/// What only the calling thread can do.
pub trait Host {
    /// How many threads may work at once, the caller included.
    fn threads(&self) -> usize;
    /// Runs `spawn` in the state that new threads must inherit.
    fn spawning(&self, spawn: &mut dyn FnMut());
    /// Tells any thread whether an interrupt is waiting.
    fn interruption(&self) -> Interruption;
    /// May unwind. It is never called while another thread runs.
    fn handle_interrupts(&self);
    /// The durable bytes of a part. It may unwind too.
    fn load(&self, table: &Table, part: &Part) -> Source;
}

pub struct Table {
    /// The host's name for it.
    pub id: i64,
    pub layout: Arc<Layout>,
    /// In block order.
    pub parts: Vec<Part>,
    /// Rows above this block are stored but not yet shown, because other tables are behind.
    pub through: Block,
    pub cache: Cache,
    pub counters: Counters,
}

/// A segment, or with no hash a batch of hot rows.
pub struct Part {
    /// Parts with the same id have the same rows.
    pub(crate) id: u64,
    pub first_block: Block,
    pub rows: usize,
    pub hash: Option<SegmentHash>,
    pub summary: Arc<Summary>,
    /// Where ranges of it can be fetched. If that fails, the host loads it like any other.
    pub remote: Option<Arc<dyn Remote>>,
    loaded: Mutex<Option<Source>>,
}

#[derive(Debug, Default)]
pub struct Counters {
    pub segments_read: AtomicU64,
    pub segments_skipped: AtomicU64,
    pub segments_summarised: AtomicU64,
    pub hot_rows_read: AtomicU64,
}

/// A clone shares the pages that have been decoded, but not bytes that have been loaded.
impl Clone for Part {
    fn clone(&self) -> Self {
        Self { summary: self.summary.clone(), remote: self.remote.clone(), loaded: Mutex::default(), ..*self }
    }
}

impl Part {
    pub fn new(first_block: Block, rows: usize, hash: Option<SegmentHash>, summary: Summary) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let (id, summary) = (IDS.fetch_add(1, Relaxed), Arc::new(summary));
        Self { id, first_block, rows, hash, summary, remote: None, loaded: Mutex::default() }
    }

    pub(crate) fn loaded(&self) -> std::sync::MutexGuard<'_, Option<Source>> {
        self.loaded.lock().expect("no holder panics")
    }

    pub(crate) fn count(&self, counter: &AtomicU64) {
        counter.fetch_add(self.hash.is_some().into(), Relaxed);
    }
}

impl Table {
    /// The rows in the parts that a filter does not rule out.
    pub fn candidate_rows(&self, terms: &[Expr]) -> usize {
        self.candidates(terms, 0).map(|part| self.parts[part].rows).sum()
    }

    /// The parts from `first` on that a filter does not rule out.
    pub(crate) fn candidates(&self, terms: &[Expr], first: usize) -> impl Iterator<Item = usize> {
        (first..self.parts.len()).filter(|&part| self.undecided(&self.parts[part], terms).is_some())
    }

    /// The terms of a filter, with the one that hides rows above [`Table::through`].
    pub(crate) fn restrict(&self, mut terms: Vec<Expr>) -> Vec<Expr> {
        let through = Expr::Const(crate::Value::Int(self.through.into()));
        terms.push(Expr::compare(crate::Comparison::Le, Expr::Field(Layout::BLOCK), through));
        terms
    }

    /// The terms that must still be checked row by row in a part, or `None` if no row can pass.
    pub(crate) fn undecided<'e>(&self, part: &Part, terms: &'e [Expr]) -> Option<Vec<&'e Expr>> {
        let mut undecided = Vec::new();
        for term in terms {
            match term.verdict(&part.summary) {
                Verdict::Always => {}
                Verdict::Sometimes => undecided.push(term),
                Verdict::Never => {
                    part.count(&self.counters.segments_skipped);
                    return None;
                }
            }
        }
        Some(undecided)
    }

    /// Runs `work` on the parts that `next` yields, each thread with a state of its own, until
    /// they run out or `work` breaks. A part that `work` fails to read, or gives up for an interrupt, is
    /// given to it again, perhaps with another state. Until it can no longer fail, it must count no row.
    pub(crate) fn drive<S: Send>(
        &self,
        host: &dyn Host,
        states: &mut [S],
        next: &(dyn Fn() -> Option<usize> + Sync),
        work: impl Fn(&mut S, usize, Interruption) -> Result<ControlFlow<()>> + Sync,
    ) -> Result<()> {
        let (is_done, must_pause) = (AtomicBool::new(false), AtomicBool::new(false));
        let failed = Mutex::new(Vec::new());
        let is_interrupted = host.interruption();
        let attempt = |state: &mut S, part: usize, is_interrupted| {
            is_done.fetch_or(work(state, part, is_interrupted)?.is_break(), Relaxed);
            Ok(())
        };
        let run = |state: &mut S| {
            while !is_done.load(Relaxed) && !must_pause.load(Relaxed) {
                let Some(part) = next() else { return is_done.store(true, Relaxed) };
                if let Err(error) = attempt(state, part, is_interrupted) {
                    let mut failed = failed.lock().expect("no holder panics");
                    // The caller's thread will read all that wait for it, so only small batches may gather.
                    let is_small = self.parts[part].hash.is_none() && self.parts[part].summary.length < 64 << 10;
                    must_pause.fetch_or(failed.len() >= 64 || !is_small || !matches!(error, Error::Absent), Relaxed);
                    failed.push((part, error));
                }
                must_pause.fetch_or(is_interrupted(), Relaxed);
            }
        };
        let (own, others) = states.split_first_mut().expect("there is a state for the caller");
        while !is_done.load(Relaxed) {
            must_pause.store(false, Relaxed);
            std::thread::scope(|scope| {
                let mut others = others.iter_mut();
                if others.len() > 0 {
                    // A thread that cannot be had only makes the work slower.
                    host.spawning(&mut || {
                        others
                            .by_ref()
                            .for_each(|state| drop(std::thread::Builder::new().spawn_scoped(scope, || run(state))))
                    });
                }
                run(own);
            });
            host.handle_interrupts();
            for (index, error) in std::mem::take(&mut *failed.lock().expect("no holder panics")) {
                let part = &self.parts[index];
                match error {
                    Error::Interrupted => {}
                    Error::Absent | Error::Damaged(_) => self.load(host, part),
                    error => return Err(error),
                }
                // An interrupt that is held off stays waiting, so this try must not be given up.
                match attempt(own, index, || false) {
                    // Its copy has been evicted since the first try.
                    Err(Error::Absent) => {
                        self.load(host, part);
                        attempt(own, index, || false)?;
                    }
                    outcome => outcome?,
                }
                // Hot rows are kept for a rescan. A segment is now in the cache, or too large to keep.
                part.loaded().take_if(|_| part.hash.is_some());
                host.handle_interrupts();
            }
        }
        Ok(())
    }

    fn load(&self, host: &dyn Host, part: &Part) {
        let source = host.load(self, part);
        *part.loaded() = Some(source);
    }
}
