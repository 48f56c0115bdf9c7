//! Fetches a range as concurrent windows and yields them in order. A refused window goes back among
//! the blocks still to do, so memory stays bounded however wrong its size was.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::MutexGuard;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use nuthatch_model::Block;
use nuthatch_rpc::{Error, Fetched, Witness};

use super::{Coverage, Fetcher, Planner, STAGE_WINDOWS, Task};
use crate::Result;

type Answered = (RangeInclusive<Block>, Fetched, Coverage);

struct Attempt {
    blocks: RangeInclusive<Block>,
    limit: u64,
    coverage: Coverage,
    outcome: nuthatch_rpc::Result<Fetched>,
}

pub(super) struct Windows {
    fetcher: Fetcher,
    stage: usize,
    coverage: Coverage,
    witness: Witness,
    /// The first block that has not been yielded.
    next: Block,
    /// The first and last block of each range that is still to be asked for.
    todo: BTreeMap<Block, Block>,
    flying: FuturesUnordered<Task<Attempt>>,
    /// By first block. A failure waits its turn too, so that the windows before it are not lost.
    done: BTreeMap<Block, nuthatch_rpc::Result<Answered>>,
    needs_address: bool,
    /// Later stages work on several ranges at once. One whose reader has yet to come gets only a
    /// share of the budget.
    is_waiting: bool,
}

impl Windows {
    pub fn new(
        fetcher: Fetcher,
        stage: usize,
        blocks: RangeInclusive<Block>,
        coverage: Coverage,
        witness: Witness,
    ) -> Self {
        let (next, todo) = (*blocks.start(), BTreeMap::from([blocks.into_inner()]));
        Self {
            fetcher,
            stage,
            coverage,
            witness,
            next,
            todo,
            flying: FuturesUnordered::new(),
            done: BTreeMap::new(),
            needs_address: false,
            is_waiting: stage > 0,
        }
    }

    pub async fn next(&mut self) -> Result<Option<Answered>> {
        loop {
            if let Some(window) = self.done.remove(&self.next) {
                let window = window?;
                self.next = window.0.end() + 1;
                if !std::mem::take(&mut self.is_waiting) {
                    self.launch();
                }
                return Ok(Some(window));
            }
            self.launch();
            match self.flying.next().await {
                Some(attempt) => self.land(attempt),
                None => return Ok(None),
            }
        }
    }

    fn launch(&mut self) {
        while let Some((&from, &last)) = self.todo.first_key_value() {
            let client = self.fetcher.client.clone();
            let (is_steady, span, reply_bytes) = {
                let planner = self.planner();
                (planner.is_steady(), planner.span(from), planner.reply_bytes)
            };
            let at_once = if is_steady { client.concurrency(from) } else { 1 };
            let (shares, least) = if self.is_waiting { (STAGE_WINDOWS as u64, 1) } else { (1, 2) };
            // A request that is being waited for takes no memory, and a parsed reply a fraction of its size.
            let budget = self.fetcher.budget * client.overlap(from) / shares;
            let held = (budget / reply_bytes.max(1)).clamp(least, 2 * at_once as u64) as usize;
            let is_full = self.flying.len() >= at_once || self.flying.len() + self.done.len() >= held;
            if (is_full && from != self.next) || self.done.range(..from).any(|(_, window)| window.is_err()) {
                return;
            }
            let limit = client.window_limit(from);
            let blocks = from..=from + (span.min(limit).min((last - from + 1) as u64) as Block - 1);
            self.todo.remove(&from);
            if *blocks.end() < last {
                self.todo.insert(blocks.end() + 1, last);
            }
            let (mut coverage, witness) = (self.coverage.clone(), self.witness);
            let needs_address = self.needs_address || client.needs_address(from);
            let filters = self.fetcher.routes.filters(self.stage, &blocks, &mut coverage, needs_address);
            self.flying.push(Task(tokio::spawn(async move {
                let parts =
                    try_join_all(filters.iter().map(|filter| client.logs(filter, blocks.clone(), witness))).await;
                let outcome = parts.map(|parts| parts.into_iter().reduce(Fetched::merge).unwrap_or_default());
                Attempt { blocks, limit, coverage, outcome }
            })));
        }
    }

    fn land(&mut self, Attempt { blocks, limit, coverage, outcome }: Attempt) {
        let from = *blocks.start();
        match outcome {
            Ok(fetched) => {
                self.planner().answered(&blocks, &fetched, self.fetcher.client.reply_logs(from), limit);
                self.done.insert(from, Ok((blocks, fetched, coverage)));
            }
            Err(Error::Narrow { blocks: suggested, crowded }) => {
                self.planner().refused(&blocks, suggested, crowded);
                self.put_back(blocks);
            }
            Err(Error::NeedsAddress) => {
                self.needs_address = true;
                self.put_back(blocks);
            }
            Err(error) => drop(self.done.insert(from, Err(error))),
        }
    }

    fn put_back(&mut self, blocks: RangeInclusive<Block>) {
        let (from, to) = blocks.into_inner();
        let to = self.todo.remove(&(to + 1)).unwrap_or(to);
        match self.todo.range_mut(..from).next_back() {
            Some((_, last)) if *last + 1 == from => *last = to,
            _ => drop(self.todo.insert(from, to)),
        }
    }

    fn planner(&self) -> MutexGuard<'_, Planner> {
        self.fetcher.planners[self.stage].lock().expect("no holder panics")
    }
}
