//! What the engine asks of the thread that owns the database.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use nuthatch_lake::{Folder, Table};
use nuthatch_model::{Block, FeedId, Returned, SegmentHash, StateCall};
use nuthatch_segment::Encoded;
use tokio::sync::oneshot;

use crate::{Branch, Stop};

pub type Reply<T> = oneshot::Sender<T>;

pub enum Request {
    /// Apply the changes in order, in one transaction.
    Commit(Vec<Change>, Reply<()>),
    /// Read the hot batches that begin in a range of blocks, in order.
    LoadHot(FeedId, RangeInclusive<Block>, Reply<Vec<Encoded>>),
    /// Find the bytes of the segment that begins at a block.
    LoadSegment(FeedId, Block, Reply<Option<Place>>),
    /// List the tables that a mirror is to have.
    LoadTables(usize, Reply<Vec<Table>>),
    /// Find the final rows that answer some calls, which are in block order.
    LoadAnswers(Vec<StateCall>, Reply<Vec<(StateCall, Returned)>>),
    /// A poll that began after `ticket` was issued saw `head`, and its branch is committed.
    Served { ticket: u64, head: Block },
}

/// Where a segment's durable bytes are.
pub enum Place {
    Database(Bytes),
    Store(Folder),
}

pub enum Change {
    /// Delete the hot batches that begin in a range of blocks.
    DropHot(FeedId, RangeInclusive<Block>),
    PutHot(FeedId, Encoded),
    /// Add a segment. No row at or below `cut` can be added to the feed after it.
    Seal {
        feed: FeedId,
        cut: Block,
        hash: SegmentHash,
        file: Encoded,
        /// Where it has been uploaded. With none, its bytes go into the database.
        home: Option<Folder>,
    },
    /// Give a segment another place. If that is a store, the bytes are there already.
    Move {
        feed: FeedId,
        first_block: Block,
        hash: SegmentHash,
        place: Place,
    },
    /// Say why some segments could not be moved, or that none has failed.
    MoveTrouble(Option<String>),
    /// Record the highest cut that a mirror has, or why it could not be updated.
    Published(usize, Result<Option<Block>, String>),
    /// Move parked feeds to a block. They are not stalled.
    Advance {
        feeds: Vec<FeedId>,
        block: Block,
        rate: Rate,
    },
    /// Say why parked feeds are not moving.
    Stall {
        feeds: Vec<FeedId>,
        cause: String,
    },
    /// From now on these feeds are at the cursor's position.
    Join(Vec<FeedId>),
    Cursor(Position),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Rate {
    pub rows_per_second: f64,
    pub blocks_per_second: f64,
}

/// Where the cursor is, and with it every feed that is not parked.
#[derive(Clone, Debug, PartialEq)]
pub struct Position {
    pub head: Block,
    pub finalized: Block,
    /// Rows up to here are final and were read when final. Only they can be sealed.
    pub confirmed: Block,
    pub indexed: Block,
    pub branch: Branch,
    pub reorgs: i64,
    pub caught_up: bool,
    pub stalled: bool,
    pub last_error: Option<String>,
}

#[derive(Clone)]
pub struct Store(Arc<dyn Fn(Request) + Send + Sync>);

impl Store {
    /// `send` must not block. Dropping a request unanswered stops the engine.
    pub fn new(send: impl Fn(Request) + Send + Sync + 'static) -> Self {
        Self(Arc::new(send))
    }

    pub(crate) async fn commit(&self, changes: Vec<Change>) -> Result<(), Stop> {
        if changes.is_empty() { Ok(()) } else { self.ask(|reply| Request::Commit(changes, reply)).await }
    }

    /// Sends a commit and does not wait for it. Requests are done in order, and none after one fails.
    pub(crate) fn send(&self, changes: Vec<Change>) -> oneshot::Receiver<()> {
        let (reply, receipt) = oneshot::channel();
        (self.0)(Request::Commit(changes, reply));
        receipt
    }

    pub(crate) async fn load_hot(&self, feed: FeedId, blocks: RangeInclusive<Block>) -> Result<Vec<Encoded>, Stop> {
        self.ask(|reply| Request::LoadHot(feed, blocks, reply)).await
    }

    pub(crate) async fn load_segment(&self, feed: FeedId, first_block: Block) -> Result<Option<Place>, Stop> {
        self.ask(|reply| Request::LoadSegment(feed, first_block, reply)).await
    }

    pub(crate) async fn load_tables(&self, mirror: usize) -> Result<Vec<Table>, Stop> {
        self.ask(|reply| Request::LoadTables(mirror, reply)).await
    }

    pub(crate) async fn load_answers(&self, calls: Vec<StateCall>) -> Result<Vec<(StateCall, Returned)>, Stop> {
        self.ask(|reply| Request::LoadAnswers(calls, reply)).await
    }

    pub(crate) fn served(&self, ticket: u64, head: Block) {
        (self.0)(Request::Served { ticket, head });
    }

    async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Stop> {
        let (reply, answer) = oneshot::channel();
        (self.0)(request(reply));
        answer.await.map_err(|_| Stop::Asked)
    }
}
