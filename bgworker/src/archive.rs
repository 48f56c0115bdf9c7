//! What a cursor does with sealed history: uploads it, moves it to its home, and keeps mirrors of it.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use nuthatch_lake::{Error, Folder, Job, Listed, Mirror};
use nuthatch_model::{FeedId, SegmentHash};
use nuthatch_rpc::offload;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{Change, Place, Stop, Store};

/// How many segments are moved in one commit, and so how many are in memory.
const MOVES: usize = 4;

/// The least time between two updates of a mirror, so that a backfill makes few commits.
const MIRROR_INTERVAL: Duration = Duration::from_secs(1);

pub struct Archive {
    /// Where new segments go, if not into the database.
    pub home: Option<Folder>,
    /// The segments that are somewhere else than where they belong.
    pub strays: Vec<Stray>,
    /// The mirrors, which the store knows by their position here.
    pub mirrors: Vec<Mirror>,
}

pub struct Stray {
    pub feed: FeedId,
    pub segment: Listed,
    pub to: Option<Folder>,
}

pub(crate) fn backoff(failures: u32) -> Duration {
    Duration::from_millis(500).saturating_mul(failures).min(Duration::from_secs(10))
}

/// Uploads the segments among some changes that are to live in a store. They may be committed after it.
pub(crate) fn upload(changes: &[Change], delay: Duration) -> Option<Job<()>> {
    let file = |change: &Change| match change {
        Change::Seal { home: Some(home), hash, file, .. } => Some((home.clone(), *hash, file.bytes.clone())),
        _ => None,
    };
    let files: Vec<_> = changes.iter().filter_map(file).collect();
    (!files.is_empty()).then(|| {
        Job::spawn(async move {
            sleep(delay).await;
            let jobs: Vec<_> = files.into_iter().map(|(home, hash, bytes)| home.put_segment(hash, bytes)).collect();
            try_join_all(jobs).await.map(drop)
        })
    })
}

pub(crate) fn upload_failure(cause: &Error) -> String {
    format!("could not upload a segment to the object store: {cause}")
}

/// Runs for as long as the engine does. `sealed` changes when there may be more to publish.
pub(crate) async fn keep(strays: Vec<Stray>, mirrors: Vec<Mirror>, store: Store, sealed: &watch::Sender<()>) -> Stop {
    let mirrors = mirrors.into_iter().enumerate().map(|(i, mirror)| publish(i, mirror, &store, sealed.subscribe()));
    tokio::select! {
        Err(stop) = bring_home(strays, &store) => stop,
        Err(stop) = try_join_all(mirrors) => stop,
        else => std::future::pending().await,
    }
}

/// A segment that cannot be moved is tried again after the others, and holds none of them up.
async fn bring_home(mut strays: Vec<Stray>, store: &Store) -> Result<(), Stop> {
    let mut failures = 0;
    while !strays.is_empty() {
        let (mut left, mut trouble, mut rest) = (Vec::new(), None, strays.into_iter());
        while rest.len() > 0 {
            let batch: Vec<_> = rest.by_ref().take(MOVES).collect();
            let outcomes = join_all(batch.iter().map(|stray| carry(stray, store))).await;
            let mut changes = Vec::new();
            for (stray, outcome) in batch.into_iter().zip(outcomes) {
                match outcome {
                    Ok(change) => changes.push(change),
                    Err(cause) => {
                        trouble = Some(format!("could not move segment {}: {cause}", stray.segment.hash));
                        left.push(stray);
                    }
                }
            }
            changes.push(Change::MoveTrouble(trouble.clone()));
            store.commit(changes).await?;
        }
        (strays, failures) = (left, failures + 1);
        sleep(backoff(failures)).await;
    }
    Ok(())
}

async fn carry(stray: &Stray, store: &Store) -> Result<Change, Error> {
    let Stray { feed, segment, to } = stray;
    let bytes = load(store, *feed, *segment).await?;
    let place = match to {
        Some(home) => home.put_segment(segment.hash, bytes).await.map(|()| Place::Store(home.clone()))?,
        None => Place::Database(bytes),
    };
    Ok(Change::Move { feed: *feed, first_block: segment.first_block, hash: segment.hash, place })
}

async fn publish(
    position: usize,
    mut mirror: Mirror,
    store: &Store,
    mut sealed: watch::Receiver<()>,
) -> Result<Infallible, Stop> {
    let mut failures = 0;
    loop {
        let began = Instant::now();
        sealed.mark_unchanged();
        let tables = store.load_tables(position).await?;
        // Listing a long manifest takes the time of the thread that commits.
        let next = began + MIRROR_INTERVAL.max(began.elapsed() * 20);
        let outcome =
            mirror.update(&tables, async |feed: FeedId, segment: Listed| load(store, feed, segment).await).await;
        failures = if outcome.is_ok() { 0 } else { failures + 1 };
        let sealed_block = tables.iter().filter_map(|table| Some(table.segments.last()?.cut)).max();
        drop(tables);
        let outcome = outcome.map(|()| sealed_block).map_err(|cause| cause.to_string());
        store.commit(vec![Change::Published(position, outcome)]).await?;
        sleep_until(next + backoff(failures)).await;
        if failures == 0 {
            sealed.changed().await.map_err(|_| Stop::Asked)?;
        }
    }
}

/// A segment's bytes from where they are now, checked against its hash.
async fn load(store: &Store, feed: FeedId, segment: Listed) -> Result<Bytes, Error> {
    let damaged =
        || Error::Damaged(format!("segment {} is damaged, and nuthatch.repair fetches it again", segment.hash));
    // The store leaves a request unanswered only when the engine is about to be stopped.
    let place = store.load_segment(feed, segment.first_block).await;
    match place.map_err(|_| Error::Unreachable("the worker is stopping".to_owned()))?.ok_or_else(damaged)? {
        Place::Store(home) => home.segment(segment.hash).await,
        Place::Database(bytes) => {
            let sound = offload(false, move || (SegmentHash::of(&bytes) == segment.hash).then_some(bytes));
            sound.await.ok_or_else(damaged)
        }
    }
}
