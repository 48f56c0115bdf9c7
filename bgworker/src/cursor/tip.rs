//! Follows the head: polls, reads new blocks, and takes back those that a reorg replaced.
//!
//! Every row that the tip holds lies on the branch of its top checkpoint.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::TryStreamExt;
use nuthatch_model::{Block, Checkpoint, Header};
use nuthatch_rpc::{Client, Error, Witness};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::confirm::Schedule;
use super::seal::Upload;
use super::{Arrival, Junction, Lane, View};
use crate::fetch::Batch;
use crate::ledger::Ledger;
use crate::{Change, Control, Position, Result, Stop, Trouble};

/// How often a step may find that the branch has moved before that counts as a stall.
pub(super) const PATIENCE: u32 = 8;

/// An idle cursor shows this often that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// With more final blocks than this to read, a backfill is cheaper: it reads each only once.
const FAR_BEHIND: Block = 1_000;

pub(super) fn backoff(failures: u32) -> Duration {
    if failures <= PATIENCE {
        Duration::from_millis(5) * failures
    } else {
        Duration::from_millis(250).saturating_mul(failures - PATIENCE).min(Duration::from_secs(10))
    }
}

pub(super) struct Tip<'a> {
    pub junction: &'a Junction,
    pub lane: Lane,
    pub client: Client,
    pub position: Position,
    pub schedule: Schedule,
    pub upload: Option<Upload>,
    committed: (Position, Instant),
    head_moved: Instant,
    rollbacks: u64,
}

impl<'a> Tip<'a> {
    pub fn new(ledger: Ledger, client: Client, position: Position, junction: &'a Junction) -> Self {
        let (committed, head_moved) = ((position.clone(), Instant::now()), Instant::now());
        let lane = Self::lane(ledger, &client, junction);
        Self {
            junction,
            lane,
            client,
            position,
            schedule: Schedule::default(),
            upload: None,
            committed,
            head_moved,
            rollbacks: 0,
        }
    }

    /// The tip reads blocks below its position too, to confirm them and after a reorg.
    fn lane(ledger: Ledger, client: &Client, junction: &Junction) -> Lane {
        let feeds = ledger.books.iter().map(|book| (book.feed.clone(), 0)).collect();
        Lane { fetcher: junction.fetcher(client.clone(), feeds), ledger }
    }

    pub async fn run(
        mut self,
        mut arrivals: mpsc::UnboundedReceiver<Arrival>,
        control: &Control,
    ) -> Result<std::convert::Infallible, Stop> {
        let (mut failures, mut served) = (0, 0);
        loop {
            let (began, ticket) = (Instant::now(), control.ticket.load(Ordering::SeqCst));
            let next_poll = match self.step(ticket > served).await {
                Ok(head) => {
                    failures = 0;
                    if ticket > served {
                        self.lane.ledger.store.served(ticket, head);
                        served = ticket;
                    }
                    began + if self.position.caught_up { self.junction.settings.poll_interval } else { Duration::ZERO }
                }
                Err(Trouble::Stop(stop)) => return Err(stop),
                Err(Trouble::Rpc(error)) => {
                    failures +=
                        if matches!(error, Error::Unavailable(_)) && failures < PATIENCE { PATIENCE + 1 } else { 1 };
                    if failures > PATIENCE {
                        (self.position.stalled, self.position.last_error) = (true, Some(error.to_string()));
                        self.commit(Vec::new()).await?;
                    }
                    Instant::now() + backoff(failures)
                }
            };
            loop {
                tokio::select! {
                    biased;
                    Some(arrival) = arrivals.recv() => self.admit(arrival).await?,
                    outcome = Upload::outcome(&mut self.upload) => self.uploaded(outcome).await?,
                    () = control.woken.notified() => break,
                    () = sleep_until(next_poll) => break,
                    () = sleep_until(self.committed.1 + HEARTBEAT) => self.commit(Vec::new()).await?,
                }
            }
        }
    }

    /// One poll and all that follows from it. Returns the head that it saw.
    async fn step(&mut self, is_awaited: bool) -> Result<Block> {
        let head = self.client.head().await?;
        let top = self.position.branch.top();
        if top.is_none_or(|top| head.number > top.number) {
            self.head_moved = Instant::now();
        } else if let Some(patience) =
            self.junction.settings.head_patience.filter(|&patience| self.head_moved.elapsed() > patience)
        {
            let cause = format!(
                "no endpoint has had a block after {} for {} minutes",
                self.position.head,
                patience.as_secs() / 60
            );
            return Err(Error::Unavailable(cause).into());
        }
        self.position.head = head.number.max(top.map_or(-1, |top| top.number));
        if top.is_some_and(|top| head.number <= top.number)
            && self.position.branch.up_to(head.number).last() != Some(&head.checkpoint())
        {
            self.find_fork(&head).await?;
        }
        if head.number < self.position.confirmed {
            let cause = format!(
                "the endpoint's head, block {}, is below block {}, which is final",
                head.number, self.position.confirmed
            );
            return Err(Error::Unavailable(cause).into());
        }
        if head.number - self.position.indexed > FAR_BEHIND && !self.lane.ledger.books.is_empty() {
            self.hand_over(&head).await?;
        }
        let is_new = self.position.branch.top().is_none_or(|top| head.number > top.number);
        let target = if is_new {
            Some(head.checkpoint())
        } else {
            self.position.branch.top().filter(|top| self.position.indexed < top.number)
        };
        if let Some(target) = target {
            self.extend(target, &head).await?;
        }
        self.position.caught_up = self.position.indexed >= head.number;
        if std::mem::take(&mut self.position.stalled) {
            self.position.last_error = None;
        }
        if self.position != self.committed.0 || self.committed.1.elapsed() > HEARTBEAT {
            self.commit(Vec::new()).await?;
        }
        self.settle(is_awaited).await?;
        self.publish();
        Ok(head.number)
    }

    /// Reads the blocks up to `target`, or as many of them as fit in memory.
    async fn extend(&mut self, target: Checkpoint, head: &Header) -> Result<()> {
        let (indexed, top) = (self.position.indexed, self.position.branch.top());
        let is_child = target == head.checkpoint()
            && top.is_some_and(|top| top.hash == head.parent && top.number == indexed && indexed + 1 == head.number);
        let read = async {
            if indexed >= target.number {
                return Ok(Vec::new());
            }
            let batches = read(&self.lane, indexed + 1, target.number, Witness::Branch(target)).await?;
            // Logs by range come from whatever branch the node had at that moment.
            if !is_child && let Some(top) = top.or((!self.lane.ledger.books.is_empty()).then_some(target)) {
                self.check_canonical(&[top, target]).await?;
            }
            Ok(batches)
        };
        let batches = match read.await {
            Ok(batches) => batches,
            Err(trouble) => {
                self.lane.roll_back(self.junction, |_| indexed).await?;
                if let Trouble::Rpc(Error::BranchMoved) = trouble {
                    self.find_fork(head).await?;
                }
                return Err(trouble);
            }
        };
        for Batch { through, rows, blocks } in batches {
            self.lane.ledger.append(rows, through);
            self.position.branch.extend(blocks, self.position.confirmed);
            self.position.indexed = through;
        }
        // Reading ahead may have discovered children in blocks that were not taken.
        let indexed = self.position.indexed;
        self.lane.roll_back(self.junction, |_| indexed).await?;
        self.position.branch.extend([target], self.position.confirmed);
        Ok(())
    }

    pub async fn check_canonical(&self, blocks: &[Checkpoint]) -> Result<()> {
        let mut numbers: Vec<_> = blocks.iter().map(|block| block.number).collect();
        numbers.dedup();
        let headers = self.client.headers(&numbers).await?;
        let is_canonical =
            |block: &Checkpoint| headers.get(&block.number).is_some_and(|header| header.hash == block.hash);
        Ok(blocks.iter().all(is_canonical).then_some(()).ok_or(Error::BranchMoved)?)
    }

    /// Compares the checkpoints with the branch of `head`, and rolls back if one was replaced.
    /// A head that is merely lower proves nothing: the node may be syncing.
    async fn find_fork(&mut self, head: &Header) -> Result<()> {
        let held = self.position.branch.up_to(head.number).to_vec();
        let (mut common, mut replaced) = (None, None);
        for group in held.rchunks(8) {
            let mut numbers: Vec<_> = group.iter().map(|block| block.number).chain([head.number]).collect();
            numbers.dedup();
            let headers = self.client.headers(&numbers).await?;
            if headers.get(&head.number).is_none_or(|header| header.hash != head.hash) {
                return Err(Error::BranchMoved.into());
            }
            for block in group.iter().rev() {
                match headers.get(&block.number) {
                    Some(header) if header.hash == block.hash => common = common.or(Some(block.number)),
                    // The new branch may skip the height, but a missing final block is a bad reply.
                    None if block.number <= self.position.confirmed => {}
                    _ if common.is_none() => replaced = Some(block.number),
                    _ => {}
                }
            }
            if common.is_some() {
                break;
            }
        }
        let Some(replaced) = replaced else { return Ok(()) };
        if replaced <= self.position.confirmed {
            return Err(Stop::Reorged { replaced, common: common.unwrap_or(-1) }.into());
        }
        let keep = common.unwrap_or(-1).max(self.position.confirmed);
        self.position.branch.truncate(keep);
        self.position.reorgs += 1;
        self.position.head = head.number;
        Ok(self.roll_back(keep).await?)
    }

    pub async fn roll_back(&mut self, keep: Block) -> Result<(), Stop> {
        self.rollbacks += 1;
        self.position.indexed = self.position.indexed.min(keep);
        let keep = self.position.indexed;
        let changes = self.lane.roll_back(self.junction, |_| keep).await?;
        self.commit(changes).await?;
        self.publish();
        Ok(())
    }

    /// Stops for a backfill if the chain's final blocks are far ahead.
    async fn hand_over(&mut self, head: &Header) -> Result<()> {
        // This also shows that the head is real, before finality is taken from it.
        self.find_fork(head).await?;
        self.update_finality(head.number).await?;
        if self.position.finalized - self.position.indexed < FAR_BEHIND / 2 {
            return Ok(());
        }
        self.position.caught_up = false;
        while self.position.confirmed < self.position.indexed {
            self.confirm().await?;
        }
        self.commit(Vec::new()).await?;
        Err(Stop::FarBehind.into())
    }

    /// Takes a backfill's feeds in, after reading and confirming for them what the tip has since `view`.
    async fn admit(&mut self, Arrival { mut lane, view, refused }: Arrival) -> Result<(), Stop> {
        let catch_up = async {
            // Without a reorg, a rollback of the tip can have changed only the children that the lane saw.
            let is_valid = view.reorgs == self.position.reorgs
                && (view.rollbacks == self.rollbacks || !lane.reads_foreign_children());
            let top = self.position.branch.top().filter(|_| is_valid).ok_or(Error::BranchMoved)?;
            let mut position = view.indexed.min(self.position.indexed);
            let changes = lane.roll_back(self.junction, |_| position).await?;
            lane.ledger.store.commit(changes).await?;
            while position < self.position.indexed {
                for batch in read(&lane, position + 1, self.position.indexed, Witness::Branch(top)).await? {
                    position = batch.through;
                    lane.ledger.append(batch.rows, position);
                }
            }
            let mut confirmed = view.confirmed;
            while confirmed < self.position.confirmed {
                confirmed = self
                    .confirm_rows(&lane, confirmed + 1, self.position.confirmed)
                    .await?
                    .ok_or(Error::BranchMoved)?;
            }
            if view.confirmed < position { self.check_canonical(&[top]).await } else { Ok(()) }
        };
        match catch_up.await {
            Ok(()) => {
                let joined = Change::Join(lane.ledger.ids());
                lane.ledger.books.append(&mut self.lane.ledger.books);
                self.lane = Self::lane(lane.ledger, &self.client, self.junction);
                self.commit(vec![joined]).await
            }
            Err(Trouble::Rpc(error)) => refused.send((lane, error.to_string())).map_err(|_| Stop::Asked),
            Err(Trouble::Stop(stop)) => Err(stop),
        }
    }

    /// Commits `changes` with the position and every row that is only in memory.
    pub async fn commit(&mut self, mut changes: Vec<Change>) -> Result<(), Stop> {
        changes.extend(self.lane.ledger.flush(|_| true).await?);
        changes.push(Change::Cursor(self.position.clone()));
        self.lane.ledger.store.commit(changes).await?;
        self.committed = (self.position.clone(), Instant::now());
        Ok(())
    }

    fn publish(&self) {
        let Position { confirmed, indexed, reorgs, .. } = self.position;
        let view = self.position.branch.top().filter(|_| self.schedule.has_run()).map(|top| View {
            confirmed,
            indexed,
            top,
            reorgs,
            rollbacks: self.rollbacks,
        });
        self.junction.view.send_replace(view);
    }
}

/// The batches from `from` on, up to `to` or as far as fits in memory.
pub(super) async fn read(lane: &Lane, from: Block, to: Block, witness: Witness) -> Result<Vec<Batch>> {
    let (mut batches, mut weight) = (Vec::new(), 0);
    let mut stream = lane.fetcher.batches(from..=to, witness);
    while weight < lane.ledger.budget
        && let Some(batch) = stream.try_next().await?
    {
        weight += batch.rows.iter().map(|(_, rows)| rows.total_weight()).sum::<u64>();
        batches.push(batch);
    }
    Ok(batches)
}
