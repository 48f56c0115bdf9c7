//! From a range of blocks to rows, in order: fetch, discover children, fetch theirs, decode, derive.
//!
//! Every stage that waits runs as a task of its own. One that was only polled by the stage after
//! it could hold an endpoint's turn while that stage waited for the same endpoint.

mod bodies;
mod children;
mod derive;
mod planner;
mod routes;
mod state;
mod windows;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt, future};
use nuthatch_model::{Block, Checkpoint, FeedId, Log, Rows};
use nuthatch_nest::Feed;
use nuthatch_rpc::{Client, Error, Pool, Witness, offload};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use bodies::Bodies;
pub use children::{CHILD_BYTES, Children};
use derive::Deriver;
use planner::Planner;
pub(crate) use routes::Templates;
use routes::{Coverage, Found, Routes};
pub(crate) use state::State;
use windows::Windows;

use crate::{Result, Settings, Stop, Trouble};

/// How many windows may be in each stage after the first.
const STAGE_WINDOWS: usize = 8;

/// Every row of some consecutive blocks.
pub(crate) struct Batch {
    pub through: Block,
    /// By position among the fetcher's feeds.
    pub rows: Vec<(usize, Rows)>,
    /// The last few blocks that had logs.
    pub blocks: Vec<Checkpoint>,
}

struct Window {
    blocks: RangeInclusive<Block>,
    logs: Vec<Log>,
    coverage: Coverage,
    found: Vec<Found>,
}

impl Window {
    /// Takes the blocks up to `last` off its front.
    fn take_through(&mut self, last: Block) -> Self {
        let blocks = *self.blocks.start()..=last;
        self.blocks = last + 1..=*self.blocks.end();
        let logs = self.logs.drain(..self.logs.partition_point(|log| log.block <= last)).collect();
        let found = self.found.extract_if(.., |found| found.log.block <= last).collect();
        Self { blocks, logs, coverage: self.coverage.clone(), found }
    }
}

/// Fetches the rows of a group of feeds.
#[derive(Clone)]
pub(crate) struct Fetcher {
    client: Client,
    routes: Arc<Routes>,
    /// Only a group with a feed that takes more than logs has one.
    deriver: Option<Arc<Deriver>>,
    /// One for the first fetch and one for each level of children, kept from range to range.
    planners: Arc<[Mutex<Planner>]>,
    budget: u64,
}

impl Fetcher {
    /// Each feed comes with the first block that is wanted of it.
    pub fn new(
        client: Client,
        mut feeds: Vec<(Arc<Feed>, Block)>,
        templates: &Arc<Templates>,
        state: &Arc<State>,
        settings: &Settings,
    ) -> Self {
        let deriver = Deriver::new(&mut feeds, state).map(Arc::new);
        let routes = Arc::new(Routes::new(feeds, templates.clone()));
        let planners = (0..=routes.levels()).map(|_| Mutex::default()).collect();
        Self { client, routes, deriver, planners, budget: settings.buffer_bytes() }
    }

    /// Batches that cover `blocks` without a gap. Fetching runs ahead of the reader, within bounds.
    pub fn batches(&self, blocks: RangeInclusive<Block>, witness: Witness) -> BoxStream<'static, Result<Batch>> {
        let whole = Window { blocks, logs: Vec::new(), coverage: self.routes.nothing_covered(), found: Vec::new() };
        let mut windows = self.extend(whole, 0, witness);
        for level in 0..self.routes.levels() {
            let this = self.clone();
            let discover = move |window: Result<Window>| {
                let found = window.and_then(|mut window| this.routes.discover(level, &mut window).map(|()| window));
                future::ready(match found {
                    Ok(window) => this.extend(window, level + 1, witness),
                    Err(trouble) => stream::iter([Err(trouble)]).boxed(),
                })
            };
            windows = windows.map(discover).buffered(STAGE_WINDOWS).flatten().boxed();
        }
        if let Some(deriver) = self.deriver.clone() {
            let split = move |window: Result<Window>| match window {
                Ok(window) => stream::iter(deriver.clone().pieces(window).map(Ok)).boxed(),
                Err(trouble) => stream::iter([Err(trouble)]).boxed(),
            };
            windows = windows.flat_map(split).boxed();
        }
        let this = self.clone();
        let decode = move |window: Result<Window>| Task(tokio::spawn(this.clone().decode(window, witness)));
        // The reader pauses for each seal, and nothing new is fetched once these are waiting for it.
        ahead(windows.map(decode).buffered(STAGE_WINDOWS).boxed(), STAGE_WINDOWS)
    }

    /// Adds the logs that a window still lacks at a stage, splitting it as finely as they need.
    fn extend(&self, mut parent: Window, stage: usize, witness: Witness) -> BoxStream<'static, Result<Window>> {
        if self.routes.filters(stage, &parent.blocks, &mut parent.coverage.clone(), false).is_empty() {
            return stream::iter([Ok(parent)]).boxed();
        }
        let windows = Windows::new(self.clone(), stage, parent.blocks.clone(), parent.coverage.clone(), witness);
        let share = move |(blocks, mut own, coverage): (RangeInclusive<Block>, nuthatch_rpc::Fetched, Coverage)| {
            let Window { logs, found, .. } = parent.take_through(*blocks.end());
            // An earlier stage has all the logs of each kind that it has any of, and another backend
            // might number its copies differently.
            let known: foldhash::HashSet<_> = logs.iter().map(|log| (log.address, log.topic0())).collect();
            if !known.is_empty() {
                own.logs.retain(|log| !known.contains(&(log.address, log.topic0())));
            }
            Window { blocks, logs: own.merge(nuthatch_rpc::Fetched { logs, bytes: 0 }).logs, coverage, found }
        };
        let next = |mut windows: Windows| async move { Ok(windows.next().await?.map(|window| (window, windows))) };
        ahead(stream::try_unfold(windows, next).map_ok(share).boxed(), 1)
    }

    async fn decode(self, window: Result<Window>, witness: Witness) -> Result<Batch> {
        let window = window?;
        let bodies = Arc::new(match &self.deriver {
            Some(deriver) => {
                Bodies::fetch(&self.client, deriver.wanted(&self.routes, &window), &window, witness).await?
            }
            None => Bodies::default(),
        });
        let mut timestamps = bodies.timestamps();
        let mut undated = self.routes.undated(&window);
        undated.retain(|block| !timestamps.contains_key(&block.number));
        if !undated.is_empty() {
            let headers =
                self.client.known_headers(&undated.iter().map(|block| block.number).collect::<Vec<_>>()).await?;
            for block in undated {
                let header = headers.get(&block.number).filter(|header| header.hash == block.hash);
                timestamps.insert(block.number, header.ok_or(Error::BranchMoved)?.timestamp);
            }
        }
        let (range, routes, known) = (window.blocks.clone(), self.routes.clone(), bodies.clone());
        let decoded = offload(window.logs.len() < 500, move || -> Result<Batch> {
            let blocks = window.logs.chunk_by(|a, b| a.block == b.block).rev().take(32);
            let blocks = blocks.map(|logs| Checkpoint { number: logs[0].block, hash: logs[0].block_hash }).collect();
            Ok(Batch { through: *window.blocks.end(), rows: routes.decode(&window, &timestamps, &known)?, blocks })
        });
        let mut batch = decoded.await?;
        if let Some(deriver) = self.deriver {
            batch.rows = deriver.derive(&self.client, range, batch.rows, bodies, witness).await?;
        }
        Ok(batch)
    }
}

/// Reads one feed's rows in a range of final blocks from the chain, to check or mend stored ones.
pub async fn reread(
    client: Client,
    state_pool: Option<Arc<Pool>>,
    feed: Arc<Feed>,
    children: HashMap<FeedId, Children>,
    blocks: RangeInclusive<Block>,
    settings: Settings,
) -> Result<Option<Rows>, String> {
    let templates = Arc::new(Templates::new(children, [], u64::MAX));
    let state = Arc::new(State::new(state_pool, None, 0, Vec::new()));
    let fetcher = Fetcher::new(client, vec![(feed, *blocks.start())], &templates, &state, &settings);
    match fetcher.batches(blocks, Witness::Height).try_collect::<Vec<_>>().await {
        Ok(batches) => {
            Ok(Rows::concat(&batches.into_iter().flat_map(|b| b.rows).map(|(_, rows)| rows).collect::<Vec<_>>()))
        }
        Err(Trouble::Rpc(error)) => Err(error.to_string()),
        Err(Trouble::Stop(Stop::Quarantine { cause, .. })) => Err(cause),
        Err(Trouble::Stop(stop)) => Err(format!("{stop:?}")),
    }
}

/// Drives a stream in a task, up to `count` items ahead of its reader and as far as its first error.
fn ahead<T: Send + 'static>(mut items: BoxStream<'static, Result<T>>, count: usize) -> BoxStream<'static, Result<T>> {
    let (sender, receiver) = mpsc::channel(count);
    let task = Task(tokio::spawn(async move {
        while let Ok(room) = sender.reserve().await
            && let Some(item) = items.next().await
        {
            let is_last = item.is_err();
            room.send(item);
            if is_last {
                break;
            }
        }
    }));
    let next = |(mut receiver, task): (mpsc::Receiver<Result<T>>, Task<()>)| async move {
        match receiver.recv().await {
            Some(item) => Some((item, (receiver, task))),
            // Awaiting the task passes its panic on, which must not look like the end of the range.
            None => {
                task.await;
                None
            }
        }
    };
    stream::unfold((receiver, task), next).boxed()
}

/// A task that ends with its handle, and whose panic reaches whoever awaits it.
struct Task<T>(JoinHandle<T>);

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        match std::task::ready!(Pin::new(&mut self.0).poll(context)).map_err(|error| error.try_into_panic()) {
            Ok(value) => Poll::Ready(value),
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            Err(Err(_)) => Poll::Pending,
        }
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
