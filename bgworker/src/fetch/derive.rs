//! Makes the rows that take more than logs: calls, blocks, transactions and pure handlers.
//!
//! A derived feed's inputs are decoded from the same window's logs, so
//! its rows do not depend on which lane has those inputs, or on how far they have got.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use nuthatch_decode::derived::{Question, block_rows, call_rows, handled_rows, questions};
use nuthatch_handler::{Capabilities, Handler};
use nuthatch_model::{Block, Body, FeedId, Layout, Rows, StateCall};
use nuthatch_nest::{Calls, Component, Derived, Feed, Recipe, Trigger};
use nuthatch_rpc::{Client, Detail, Witness, offload};

use super::state::Answers;
use super::{Bodies, Routes, State, Window};
use crate::{Result, Stop, panic_text};

/// What one piece of a window may ask for, so that memory is bounded and progress is steady.
const PIECE_HEADERS: Block = 200;
const PIECE_BODIES: Block = 32;
const PIECE_LOGS: usize = 500;

pub(super) struct Deriver {
    jobs: Vec<Job>,
    /// How many feeds the lane has. Those after them are only inputs, whose rows are not kept.
    own: usize,
    /// The event tables that have senders, and those that an `l1_blocks` table follows.
    with_senders: HashSet<usize>,
    with_l1: HashSet<usize>,
    state: Arc<State>,
}

/// A derived feed. It and its inputs are given by position among the fetcher's feeds.
struct Job {
    feed: Arc<Feed>,
    position: usize,
    from: Block,
    inputs: Vec<usize>,
    handler: OnceLock<Result<Handler, String>>,
}

impl Deriver {
    /// Adds to `feeds` the inputs that they lack. `None` if logs are all that they need.
    pub fn new(feeds: &mut Vec<(Arc<Feed>, Block)>, state: &Arc<State>) -> Option<Self> {
        let own = feeds.len();
        let mut positions: HashMap<FeedId, usize> =
            feeds.iter().enumerate().map(|(i, (feed, _))| (feed.id, i)).collect();
        let (mut jobs, mut with_l1) = (Vec::new(), HashSet::new());
        for position in 0..own {
            let (feed, wanted) = feeds[position].clone();
            let Recipe::Derived(derived) = &feed.recipe else { continue };
            let (from, mut inputs) = (wanted.max(feed.start()), Vec::new());
            for input in derived.inputs() {
                if positions.get(&input.id).is_none_or(|&i| feeds[i].1 > from) {
                    positions.insert(input.id, feeds.len());
                    feeds.push((input.clone(), from));
                }
                inputs.push(positions[&input.id]);
            }
            if matches!(derived, Derived::L1Blocks(_)) {
                with_l1.extend(inputs.iter().copied());
            }
            jobs.push(Job { feed, position, from, inputs, handler: OnceLock::new() });
        }
        let with_senders: HashSet<usize> = (0..feeds.len()).filter(|&i| feeds[i].0.has_senders).collect();
        (!jobs.is_empty() || !with_senders.is_empty()).then(|| Self {
            jobs,
            own,
            with_senders,
            with_l1,
            state: state.clone(),
        })
    }

    /// Splits a window, which is sized for its logs alone and may be millions of blocks long.
    pub fn pieces(self: Arc<Self>, mut window: Window) -> impl Iterator<Item = Window> + Send + 'static {
        std::iter::from_fn(move || {
            let last = (!window.blocks.is_empty()).then(|| self.piece_end(&window))?;
            Some(window.take_through(last))
        })
    }

    fn piece_end(&self, window: &Window) -> Block {
        let (first, last) = (*window.blocks.start(), *window.blocks.end());
        let callers = self.jobs.iter().filter(|job| matches!(job.derived(), Derived::Calls(_))).count();
        let after_logs = window.logs.get((PIECE_LOGS - 1) / callers.max(1)).map_or(last, |log| log.block);
        let mut end = last;
        for job in &self.jobs {
            let from = first.max(job.from);
            end = end.min(match (job.regular(), job.derived()) {
                (Some((every, Detail::Figures)), _) => from + every * PIECE_HEADERS - 1,
                (Some((every, Detail::Transactions)), _) => from + every * PIECE_BODIES - 1,
                (None, Derived::Handled { .. }) => last,
                (None, _) => after_logs.max(from),
            });
        }
        if !self.with_senders.is_empty() {
            let mut blocks = window.logs.chunk_by(|a, b| a.block == b.block);
            end = end.min(blocks.nth(PIECE_BODIES as usize - 1).map_or(last, |logs| logs[0].block));
        }
        end
    }

    /// The blocks that a piece needs. Calls at rows need none, since a log has its block's hash.
    pub fn wanted(&self, routes: &Routes, window: &Window) -> BTreeMap<Block, Detail> {
        let mut wanted = BTreeMap::new();
        let mut want = |block: Block, detail: Detail| {
            let held = wanted.entry(block).or_insert(detail);
            *held = detail.max(*held);
        };
        for job in &self.jobs {
            if let Some((_, detail)) = job.regular() {
                job.heights(&window.blocks).into_iter().for_each(|block| want(block, detail));
            }
        }
        for (feeds, detail) in [(&self.with_l1, Detail::Figures), (&self.with_senders, Detail::Transactions)] {
            if !feeds.is_empty() {
                let blocks = routes.blocks_with_rows(window, |feed, _| feeds.contains(&feed));
                blocks.into_keys().for_each(|block| want(block, detail));
            }
        }
        wanted
    }

    /// Adds the derived rows to a piece's decoded ones, and drops those that were only inputs.
    pub async fn derive(
        self: Arc<Self>,
        client: &Client,
        blocks: RangeInclusive<Block>,
        mut rows: Vec<(usize, Rows)>,
        bodies: Arc<Bodies>,
        witness: Witness,
    ) -> Result<Vec<(usize, Rows)>> {
        let tasks = self.tasks(&blocks, &rows, &bodies)?;
        let calls = distinct_calls(&tasks);
        let answers = self.state.answer(client, calls, witness).await?;
        rows.retain(|(feed, _)| *feed < self.own);
        offload(false, move || -> Result<Vec<(usize, Rows)>> {
            for (job, task) in self.jobs.iter().zip(tasks) {
                let made = catch_unwind(AssertUnwindSafe(|| job.rows(&task, &blocks, &bodies, &answers)));
                let made = made.unwrap_or_else(|panic| Err(panic_text(&*panic)));
                let made = made.map_err(|cause| Stop::Quarantine { feed: job.feed.id, cause })?;
                rows.extend(made.map(|made| (job.position, made)));
            }
            Ok(rows)
        })
        .await
    }

    /// One for each job.
    fn tasks(&self, blocks: &RangeInclusive<Block>, rows: &[(usize, Rows)], bodies: &Bodies) -> Result<Vec<Task>> {
        let decoded: HashMap<usize, &Rows> = rows.iter().map(|(feed, rows)| (*feed, rows)).collect();
        let mut tasks = Vec::new();
        for job in &self.jobs {
            let inputs: Vec<_> = job.inputs.iter().map(|input| decoded.get(input)?.split(job.from - 1).1).collect();
            let mut asked = Vec::new();
            if let Derived::Calls(Calls { trigger, .. }) = job.derived() {
                if !self.state.has_endpoints() {
                    let cause = "it makes calls, and its chain has no state_rpc_urls".to_owned();
                    return Err(Stop::Quarantine { feed: job.feed.id, cause }.into());
                }
                asked.extend(inputs.iter().flatten().flat_map(|rows| questions(trigger, rows)));
                if let Trigger::Every { contract, calldata, .. } = trigger {
                    for header in job.heights(blocks).into_iter().filter_map(|block| Some(bodies.get(block)?.header)) {
                        let call =
                            StateCall { block: header.checkpoint(), contract: *contract, calldata: calldata.clone() };
                        asked.push(Question { call, timestamp: Some(header.timestamp) });
                    }
                }
            }
            tasks.push(Task { inputs, asked });
        }
        Ok(tasks)
    }
}

/// What a job has to work from in one piece.
struct Task {
    inputs: Vec<Option<Rows>>,
    asked: Vec<Question>,
}

fn distinct_calls(tasks: &[Task]) -> BTreeSet<StateCall> {
    tasks.iter().flat_map(|task| &task.asked).map(|question| question.call.clone()).collect()
}

impl Job {
    fn derived(&self) -> &Derived {
        let Recipe::Derived(derived) = &self.feed.recipe else { unreachable!("only a derived feed is a job") };
        derived
    }

    /// If it reads blocks whatever their logs: how far apart they are, and how much of each.
    fn regular(&self) -> Option<(Block, Detail)> {
        match self.derived() {
            Derived::Calls(Calls { trigger: Trigger::Every { blocks, .. }, .. }) => Some((*blocks, Detail::Figures)),
            Derived::Blocks { .. } => Some((1, Detail::Figures)),
            Derived::Transactions(_) | Derived::RawTransactions { .. } => Some((1, Detail::Transactions)),
            Derived::Calls(_) | Derived::L1Blocks(_) | Derived::Handled { .. } => None,
        }
    }

    /// The heights in a range that it reads whatever their logs.
    fn heights(&self, blocks: &RangeInclusive<Block>) -> Vec<Block> {
        let Some((every, _)) = self.regular() else { return Vec::new() };
        let first = (self.from.max(*blocks.start()) as u64).next_multiple_of(every as u64) as Block;
        (first..=*blocks.end()).step_by(every as usize).collect()
    }

    fn rows(
        &self,
        task: &Task,
        blocks: &RangeInclusive<Block>,
        bodies: &Bodies,
        answers: &Answers,
    ) -> Result<Option<Rows>, String> {
        let heights: BTreeSet<Block> = match self.derived() {
            Derived::Calls(calls) => return Ok(call_rows(&self.feed, calls, &task.asked, answers)),
            Derived::Handled { component, .. } => {
                return self.handle(component, &task.inputs).map_err(|cause| format!("its handler failed: {cause}"));
            }
            Derived::L1Blocks(_) => task.inputs.iter().flatten().flat_map(Rows::blocks).copied().collect(),
            _ => self.heights(blocks).into_iter().collect(),
        };
        let bodies: Vec<&Body> = heights.into_iter().filter_map(|block| bodies.get(block)).collect();
        Ok(block_rows(&self.feed, self.derived(), &bodies))
    }

    fn handle(&self, component: &Component, inputs: &[Option<Rows>]) -> Result<Option<Rows>, String> {
        if inputs.iter().all(Option::is_none) {
            return Ok(None);
        }
        let compile = || {
            Handler::new(&component.bytes, Capabilities::default(), &component.output).map_err(|failure| failure.cause)
        };
        let handler = self.handler.get_or_init(compile).as_ref().map_err(String::clone)?;
        let rows: Vec<Option<&Rows>> = inputs.iter().map(Option::as_ref).collect();
        let layouts = self.derived().inputs().iter().map(|input| &input.layout);
        let given: Vec<(&Layout, Option<&Rows>)> = layouts.zip(rows.iter().copied()).collect();
        let output = handler.run(&given)?;
        handled_rows(&self.feed.layout, &rows, &output.sources, output.arrays)
    }
}
