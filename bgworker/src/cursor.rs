//! One chain's lanes: the tip, which follows the head, and backfills, which run until they join it.

mod backfill;
mod branch;
mod confirm;
mod seal;
mod tip;

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use nuthatch_model::{Block, Checkpoint, FeedId};
use nuthatch_nest::{Feed, Source};
use nuthatch_rpc::{Client, Priority};
use tokio::sync::{mpsc, oneshot, watch};

pub use branch::Branch;

use crate::fetch::{Fetcher, State, Templates};
use crate::ledger::{Book, Ledger};
use crate::{Change, Control, FeedState, Settings, Setup, Stop, Store, projected_bytes};

const MAX_BACKFILLS: usize = 3;

/// What the lanes share. They all run in one task, so none is interrupted except where it awaits.
struct Junction {
    settings: Settings,
    templates: Arc<Templates>,
    state: Arc<State>,
    /// Where the tip stands, once it has checked its branch.
    view: watch::Sender<Option<View>>,
    arrivals: mpsc::UnboundedSender<Arrival>,
}

impl Junction {
    fn fetcher(&self, client: Client, feeds: Vec<(Arc<Feed>, Block)>) -> Fetcher {
        Fetcher::new(client, feeds, &self.templates, &self.state, &self.settings)
    }
}

#[derive(Clone, Copy)]
struct View {
    confirmed: Block,
    indexed: Block,
    top: Checkpoint,
    reorgs: i64,
    /// How often the tip has taken rows back, for a reorg or because a second read differed.
    rollbacks: u64,
}

/// A lane that has read up to `view`. It is handed back if it cannot join.
struct Arrival {
    lane: Lane,
    view: View,
    refused: oneshot::Sender<(Lane, String)>,
}

/// Feeds that move together.
struct Lane {
    ledger: Ledger,
    fetcher: Fetcher,
}

impl Lane {
    fn new(ledger: Ledger, client: Client, junction: &Junction) -> Self {
        Self { fetcher: junction.fetcher(client, ledger.feeds()), ledger }
    }

    /// Whether its rows depend on children that another lane discovers.
    fn reads_foreign_children(&self) -> bool {
        let own_feeds = self.ledger.ids();
        let mut matchers = self.ledger.books.iter().flat_map(|book| book.feed.matchers());
        matchers.any(|matcher| matches!(&matcher.source, Source::Children(feed) if !own_feeds.contains(&feed.id)))
    }

    /// Forgets the rows above the block that `keep` gives for each book, and the children in them.
    async fn roll_back(&mut self, junction: &Junction, keep: impl Fn(&Book) -> Block) -> Result<Vec<Change>, Stop> {
        self.ledger.books.iter().for_each(|book| junction.templates.roll_back(book.feed.id, keep(book)));
        self.ledger.roll_back(keep).await
    }
}

pub(crate) async fn run(setup: Setup, store: Store, control: &Control) -> Stop {
    let Setup { pool, state_pool, settings, position, mut feeds, datasets, archive } = setup;
    let (arrivals, arrived) = mpsc::unbounded_channel();
    let templates = Arc::new(templates(&mut feeds, &settings));
    let callers: Vec<FeedId> =
        feeds.iter().filter(|state| state.feed.makes_calls()).map(|state| state.feed.id).collect();
    let has_bystanders = datasets.iter().any(|dataset| !dataset.iter().any(|feed| callers.contains(feed)));
    let parkable = if has_bystanders { callers.clone() } else { Vec::new() };
    let state = Arc::new(State::new(state_pool, Some(store.clone()), settings.buffer_bytes(), parkable));
    let junction = Junction { settings, templates, state, view: watch::Sender::new(None), arrivals };

    let groups = group(&feeds, &datasets, &callers, position.head);
    let mut books: Vec<Vec<Book>> = (0..=MAX_BACKFILLS).map(|_| Vec::new()).collect();
    for FeedState { feed, parked, hot, .. } in feeds {
        let lane = groups.get(&feed.id).map_or(0, |group| group + 1);
        books[lane].push(Book::new(feed, parked.unwrap_or(position.indexed), hot, &settings, archive.home.as_ref()));
    }
    let mut ledgers =
        books.into_iter().map(|books| Ledger { books, store: store.clone(), budget: settings.buffer_bytes() });
    let tip = tip::Tip::new(
        ledgers.next().expect("the first lane is the tip"),
        pool.client(Priority::Tip),
        position,
        &junction,
    );
    let backfills = ledgers.filter(|ledger| !ledger.books.is_empty());
    let backfills =
        try_join_all(backfills.map(|ledger| backfill::run(ledger, pool.client(Priority::History), &junction)));
    tokio::select! {
        Err(stop) = tip.run(arrived, control) => stop,
        Err(stop) = backfills => stop,
    }
}

fn templates(feeds: &mut [FeedState], settings: &Settings) -> Templates {
    let matchers = feeds.iter().filter(|state| state.by_topic).flat_map(|state| state.feed.matchers());
    let by_topic: Vec<_> = matchers
        .filter_map(|matcher| if let Source::Children(feed) = &matcher.source { Some(feed.id) } else { None })
        .collect();
    let budget = settings.memory_bytes.saturating_sub(projected_bytes(settings.memory_bytes, feeds.len() as u64, 0));
    Templates::new(feeds.iter_mut().filter_map(|state| Some((state.feed.id, state.children.take()?))), by_topic, budget)
}

/// Puts each parked feed in one of a few backfills.
///
/// A nest's feeds go together, so that a template never runs ahead of its children. Nests that are
/// about equally far from the head go together too, and share their requests. Those that make calls
/// are kept apart from the others, which the endpoints for state must not hold up.
fn group(feeds: &[FeedState], datasets: &[Vec<FeedId>], callers: &[FeedId], head: Block) -> HashMap<FeedId, usize> {
    let parked: HashMap<_, _> =
        feeds.iter().filter_map(|state| Some((state.feed.id, state.parked?.max(state.feed.start() - 1)))).collect();
    let mut groups: Vec<(Block, Vec<FeedId>)> = Vec::new();
    for dataset in datasets {
        let mut members: Vec<_> = dataset.iter().copied().filter(|feed| parked.contains_key(feed)).collect();
        members.sort_unstable();
        let shared: Vec<_> =
            groups.extract_if(.., |(_, other)| other.iter().any(|feed| members.binary_search(feed).is_ok())).collect();
        members.extend(shared.into_iter().flat_map(|(_, other)| other));
        groups.extend(members.iter().map(|feed| parked[feed]).min().map(|lowest| (lowest, members)));
    }
    let makes_calls = |members: &[FeedId]| members.iter().any(|feed| callers.contains(feed));
    groups.sort_by_cached_key(|(lowest, members)| (makes_calls(members), std::cmp::Reverse(*lowest)));
    let kept_for_calls = usize::from(groups.last().is_some_and(|(_, members)| makes_calls(members)));
    let (mut lanes, mut lane, mut leader) = (HashMap::new(), 0, None);
    for (lowest, members) in groups {
        let has_calls = makes_calls(&members);
        let (ahead, leader_has_calls) = *leader.get_or_insert((lowest, has_calls));
        let most = if has_calls { MAX_BACKFILLS } else { MAX_BACKFILLS - kept_for_calls };
        if has_calls != leader_has_calls || (ahead - lowest > (head - ahead).max(10_000) && lane + 1 < most) {
            (lane, leader) = (lane + 1, Some((lowest, has_calls)));
        }
        lanes.extend(members.into_iter().map(|feed| (feed, lane)));
    }
    lanes
}
