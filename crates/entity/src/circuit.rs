//! A plan's running circuit, and its state on disk. That state is a cache: losing it costs a replay.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use dbsp::circuit::checkpointer::Checkpointer;
use dbsp::circuit::{CircuitConfig, CircuitStorageConfig, StorageConfig, StorageOptions};
use dbsp::utils::Tup2;
use dbsp::{DBSPHandle, Runtime};
use feldera_types::config::StorageCompression;
use feldera_types::size::ConfigSize;
use nuthatch_model::Block;
use nuthatch_query::{Batch, Frame};

use crate::flow::{Delta, Flow, MAX_STEP_ROWS};
use crate::plan::{Id, Node};
use crate::resident::Residency;
use crate::wiring::{Inlet, wire};
use crate::{Changes, Plan, Source};

/// Steps are sized to stay far below this, but one block cannot be split.
const MIN_STEP_BYTES: usize = 256 << 20;

/// This holds the indexes of the state's files, and the kernel caches the rest. A larger cache
/// scatters the heap, which slows every allocation in the process by more than its hits save.
const MAX_CACHE_MB: usize = 32;

/// The rows that enter an operator between two chances to stop.
const SLICE_ROWS: usize = 32_768;

/// Names the directory of the state, so that a checkpoint of another format is never opened. It changes
/// with the operators, the encoding of rows and the release of dbsp.
const STATE_FORMAT: &str = "4";

#[derive(Clone, Copy)]
pub enum Direction {
    Add = 1,
    Retract = -1,
}

/// After any, the circuit is of no more use.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Rows(String),
    /// The same rows may yet be taken in several steps.
    #[error("{0}")]
    Size(String),
    #[error("its state could not be read or written: {0}")]
    State(String),
}

impl From<dbsp::Error> for Failure {
    fn from(cause: dbsp::Error) -> Self {
        Self::State(cause.to_string())
    }
}

pub struct Circuit {
    flow: Arc<Flow>,
    /// A plan with no state needs no threads.
    runtime: Option<DBSPHandle>,
    inlets: Vec<Inlet>,
    residency: Arc<Residency>,
    memory_bytes: usize,
}

impl Circuit {
    /// Starts from the checkpoint in `folder` if it is at or below `through`, and otherwise from
    /// nothing. Returns the block up to which it has all rows.
    pub fn start(plan: &Plan, folder: &Path, memory_bytes: usize, through: Block) -> Result<(Self, Block), Failure> {
        let mut circuit = Self {
            flow: Flow::new(plan.clone(), (memory_bytes / 2).max(MIN_STEP_BYTES)),
            runtime: None,
            inlets: Vec::new(),
            residency: Arc::new(Residency::new(memory_bytes / 2)),
            memory_bytes,
        };
        if plan.nodes.iter().any(|node| !node.is_stateless() && !node.inputs().is_empty()) {
            if let Ok(block @ 0..) = circuit.launch(folder, Some(through)) {
                return Ok((circuit, block));
            }
            let _ = std::fs::remove_dir_all(folder);
            circuit.launch(folder, None)?;
        } else if through >= 0 {
            return Ok((circuit, through));
        }
        if let Some(unit) = plan.nodes.iter().position(|node| *node == Node::Unit) {
            circuit.enter(unit, &Delta::of([([], 1)]), &|| ());
        }
        Ok((circuit, -1))
    }

    fn launch(&mut self, folder: &Path, through: Option<Block>) -> Result<Block, Failure> {
        let unusable = |cause: &dyn std::fmt::Display| Failure::State(cause.to_string());
        let folder = &folder.join(STATE_FORMAT);
        std::fs::create_dir_all(folder).map_err(|cause| unusable(&cause))?;
        let stateful_node_count = self.flow.plan.nodes.iter().filter(|node| !node.is_stateless()).count();
        let to_size = |bytes: usize| Some(ConfigSize::from_bytes(bytes as u64));
        let options = StorageOptions {
            min_spill_size: to_size(self.memory_bytes / 16 / stateful_node_count),
            compression: StorageCompression::None,
            cache_size: to_size((self.memory_bytes >> 22).clamp(1, MAX_CACHE_MB) << 20),
            ..StorageOptions::default()
        };
        let place = StorageConfig { path: folder.display().to_string(), cache: Default::default() };
        let storage = CircuitStorageConfig::for_config(place, options).map_err(|cause| unusable(&cause))?;
        let mut from = None;
        if let Some(through) = through {
            let newest = Checkpointer::read_checkpoints(&*storage.backend)?.pop_back();
            from = newest
                .and_then(|newest| Some((newest.uuid, newest.steps? as Block)))
                .filter(|(_, block)| *block <= through);
            if from.is_none() {
                return Ok(-1);
            }
        }
        let config =
            CircuitConfig::with_workers(1).with_storage(Some(storage.with_init_checkpoint(from.map(|from| from.0))));
        let (flow, residency) = (self.flow.clone(), self.residency.clone());
        residency.is_loading.store(from.is_some(), Relaxed);
        let (runtime, inlets) = Runtime::init_circuit(config, move |root| Ok(wire(root, &flow, &residency)))?;
        (self.runtime, self.inlets) = (Some(runtime), inlets);
        Ok(from.map_or(-1, |from| from.1))
    }

    /// `batch` has the source's columns. `pause` is called now and then, and may unwind.
    pub fn push(&mut self, source: &Source<'_>, batch: Batch, direction: Direction, pause: &dyn Fn()) {
        let delta = Delta { frame: Frame::new(batch.rows, batch.columns), weights: vec![direction as i64; batch.rows] };
        self.enter(source.node, &delta, pause);
    }

    fn enter(&mut self, origin: Id, delta: &Delta, pause: &dyn Fn()) {
        self.flow.deliver(origin, delta, pause);
        self.inlets.iter_mut().for_each(|inlet| self.flow.collect(&mut inlet.inbox, origin, delta, pause));
    }

    /// Whether [`Circuit::load`] has more to do.
    pub fn is_loading(&self) -> bool {
        self.residency.is_loading.load(Relaxed)
    }

    /// Copies a little more of the checkpoint that it started from into memory, which makes steps faster.
    pub fn load(&mut self) -> Result<(), Failure> {
        if let Some(runtime) = self.runtime.as_mut().filter(|_| self.residency.is_loading.swap(false, Relaxed)) {
            self.residency.is_idle.store(true, Relaxed);
            runtime.transaction()?;
            self.residency.is_idle.store(false, Relaxed);
        }
        Ok(())
    }

    /// Works in what has been pushed, and returns that work as a share of what a step should do.
    pub fn step(&mut self, pause: &dyn Fn()) -> Result<f64, Failure> {
        let check = || self.flow.excess().map_or(Ok(()), |excess| Err(Failure::Size(excess)));
        check()?;
        let pushed: usize = self.inlets.iter().map(|inlet| inlet.inbox.bytes).sum();
        if let Some(runtime) = self.runtime.as_mut().filter(|_| pushed > 0) {
            runtime.start_transaction()?;
            for Inlet { inbox, handle } in &mut self.inlets {
                let mut rows: Vec<_> =
                    inbox.take().map(|(key, value, weight)| Tup2(key, Tup2(value, weight))).collect();
                // In order, each slice looks its keys up in a stretch of the state of its own.
                rows.sort_unstable_by(|a, b| b.0.cmp(&a.0));
                while rows.len() > SLICE_ROWS {
                    handle.append(&mut rows.split_off(rows.len() - SLICE_ROWS));
                    runtime.step()?;
                    check()?;
                    pause();
                }
                handle.append(&mut rows);
            }
            runtime.start_commit_transaction()?;
            while !runtime.step()? {
                check()?;
                pause();
            }
        }
        check()?;
        let work = std::mem::take(&mut self.flow.outbox().work);
        Ok(4.0 * f64::max(pushed as f64 / self.flow.room as f64, work as f64 / MAX_STEP_ROWS as f64))
    }

    /// Whether a checkpoint has anything to save.
    pub fn has_state(&self) -> bool {
        self.runtime.is_some()
    }

    /// The memory that its changes take, as a share of what they should before they are taken.
    pub fn crowding(&self) -> f64 {
        self.flow.outbox().bytes as f64 / (self.memory_bytes / 8).min(64 << 20) as f64
    }

    /// What has become of the result since this was last called, as a table with some key columns.
    pub fn take(&mut self, key: &[usize]) -> Result<Changes, Failure> {
        let outbox = std::mem::take(&mut *self.flow.outbox());
        match outbox.faults.into_keys().min() {
            Some(fault) => Err(Failure::Rows(fault)),
            None => Ok(Changes::by_key(outbox.rows, key)),
        }
    }

    /// Forgets that, because it leads to a result that is already known.
    pub fn discard(&mut self) {
        *self.flow.outbox() = Default::default();
    }

    /// Saves the state as that of all rows up to `block`, which must be final.
    pub fn checkpoint(&mut self, block: Block) -> Result<(), Failure> {
        if let Some(runtime) = self.runtime.as_mut().filter(|_| block >= 0) {
            runtime.checkpoint().with_steps(block as u64).run()?;
            let is_multihost = false;
            runtime.gc_checkpoint(Default::default(), is_multihost)?;
        }
        Ok(())
    }
}
