//! Reads blocks a second time once they are final, and only then lets their rows be sealed.
//!
//! Near the head a backend may answer before it has indexed a block's logs, or from a branch that
//! the chain then left and came back from. Two reads that agree rule both out.

use std::collections::HashMap;
use std::time::Duration;

use nuthatch_model::{Block, Checkpoint, Rows};
use nuthatch_rpc::{Error, Witness};
use tokio::time::Instant;

use super::Lane;
use super::tip::{Tip, read};
use crate::{Finality, Result, Trouble};

/// Confirming costs requests, so it waits until it can cover many blocks, unless a seal is waiting.
const INTERVAL: Duration = Duration::from_secs(30);
const SEAL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Schedule {
    /// When finality was last looked up, and at which head.
    last: Option<(Instant, Block)>,
    /// How long it is from one look-up to the next while a seal waits on a tag.
    tag_interval: Duration,
}

impl Schedule {
    pub fn has_run(&self) -> bool {
        self.last.is_some()
    }
}

impl Tip<'_> {
    /// Moves finality on, confirms and seals, if it is time to.
    pub(super) async fn settle(&mut self, is_awaited: bool) -> Result<()> {
        if !(is_awaited || self.is_due()) {
            return Ok(());
        }
        let is_first = !self.schedule.has_run();
        let outcome = async {
            self.update_finality(self.position.branch.top().map_or(-1, |top| top.number)).await?;
            while self.position.confirmed < self.position.finalized.min(self.position.indexed) {
                self.confirm().await?;
            }
            Ok(())
        };
        let outcome = outcome.await;
        self.position.last_error = match outcome {
            // The rows are up to date all the same. They stay hot until a later try.
            Err(Trouble::Rpc(Error::Unavailable(cause))) if !is_first => {
                Some(format!("could not confirm final blocks: {cause}"))
            }
            outcome => outcome.map(|()| self.upload.as_ref().and_then(|upload| upload.trouble.clone()))?,
        };
        self.schedule.last = Some((Instant::now(), self.position.head));
        Ok(self.seal().await?)
    }

    fn is_due(&self) -> bool {
        let Some((at, head)) = self.schedule.last else { return true };
        let position = &self.position;
        // While an upload is under way, no other seal can begin.
        let cut = self.lane.ledger.next_cut().filter(|_| self.upload.is_none()).unwrap_or(Block::MAX);
        let interval = match self.junction.settings.finality {
            Finality::Depth(depth) if cut <= position.indexed - depth => SEAL_INTERVAL,
            Finality::Tag { .. } if cut <= position.indexed => {
                self.schedule.tag_interval.clamp(SEAL_INTERVAL, INTERVAL)
            }
            _ => INTERVAL,
        };
        let may_have_moved =
            head != position.head || position.confirmed < position.finalized || cut <= position.indexed;
        cut <= position.confirmed || (may_have_moved && at.elapsed() >= interval)
    }

    pub(super) async fn update_finality(&mut self, head: Block) -> Result<()> {
        let finalized = match self.junction.settings.finality {
            Finality::Depth(depth) => head - depth,
            // Some nodes answer a tag with their head or their genesis block.
            Finality::Tag { tag, fallback } => {
                let tagged = self.client.tagged(tag).await?.map(|header| header.number);
                tagged.filter(|number| (1..head).contains(number)).unwrap_or(head - fallback)
            }
        };
        let has_moved = finalized > self.position.finalized;
        self.schedule.tag_interval =
            if has_moved { SEAL_INTERVAL } else { (self.schedule.tag_interval * 2).min(INTERVAL) };
        self.position.finalized = self.position.finalized.max(finalized);
        Ok(())
    }

    /// Confirms some of the final blocks, or takes them all back if they read differently now.
    pub(super) async fn confirm(&mut self) -> Result<()> {
        let (confirmed, indexed) = (self.position.confirmed, self.position.indexed);
        let Some(through) = self.confirm_rows(&self.lane, confirmed + 1, self.position.finalized.min(indexed)).await?
        else {
            self.position.caught_up = false;
            self.roll_back(confirmed).await?;
            return Err(Error::BranchMoved.into());
        };

        // The anchor is a final block of this branch. A chain that skips heights may need a few tries.
        let top = self.position.branch.top().ok_or(Error::BranchMoved)?;
        for number in (confirmed + 1..=through).rev().take(8) {
            if self.position.branch.up_to(number).last().is_some_and(|held| held.number == number) {
                break;
            }
            let headers = self.client.headers(&[number, top.number]).await?;
            headers.get(&top.number).filter(|header| header.hash == top.hash).ok_or(Error::BranchMoved)?;
            if let Some(anchor) = headers.get(&number) {
                self.position.branch.extend([anchor.checkpoint()], through);
                break;
            }
        }
        self.position.confirmed = through;
        Ok(())
    }

    /// Reads some of the final blocks `from..=to` again for `lane`, and returns the last of them. `None`
    /// means that its rows or its children differ, and must be rolled back.
    pub(super) async fn confirm_rows(&self, lane: &Lane, from: Block, to: Block) -> Result<Option<Block>> {
        let count_children = || self.junction.templates.counts(&lane.ledger.ids());
        let known_children = count_children();
        match self.read_again(lane, from, to).await {
            Err(Trouble::Stop(stop)) => Err(stop.into()),
            // A child that the first read missed must not stay known without its rows, even if this read failed.
            _ if count_children() != known_children => Ok(None),
            outcome => outcome,
        }
    }

    /// The block up to which the rows held stand, or `None` if they do not.
    async fn read_again(&self, lane: &Lane, from: Block, to: Block) -> Result<Option<Block>> {
        let ledger = &lane.ledger;
        let batches = read(lane, from, to, Witness::Height).await?;
        let through = batches.last().map_or(to, |batch| batch.through);
        let mut fresh: HashMap<usize, Vec<Rows>> = HashMap::new();
        for (book, rows) in batches.into_iter().flat_map(|batch| batch.rows) {
            fresh.entry(book).or_default().push(rows);
        }
        let mut doubted = Vec::new();
        for (i, book) in ledger.books.iter().enumerate() {
            let (held, fresh) =
                (book.rows(from..=through, &ledger.store).await?, fresh.get(&i).and_then(|parts| Rows::concat(parts)));
            if held != fresh {
                let Some(missing) = missing_blocks(held.as_ref(), fresh.as_ref()) else { return Ok(None) };
                doubted.extend(missing);
            }
        }
        // A block cannot lose logs. If the blocks that now have fewer are canonical, it is the
        // second read that was short.
        doubted.sort_by_key(|block| block.number);
        match if doubted.is_empty() { Ok(()) } else { self.check_canonical(&doubted).await } {
            Err(Trouble::Rpc(Error::BranchMoved)) => Ok(None),
            outcome => outcome.map(|()| Some(through)),
        }
    }
}

/// The blocks in which `fresh` has fewer rows than `held`, if it has more in none.
fn missing_blocks(held: Option<&Rows>, fresh: Option<&Rows>) -> Option<Vec<Checkpoint>> {
    let mut fresh: HashMap<_, _> =
        fresh.into_iter().flat_map(Rows::by_block).map(|(block, count)| (block.hash, count)).collect();
    let mut missing = Vec::new();
    for (block, count) in held?.by_block() {
        match fresh.remove(&block.hash).unwrap_or(0).cmp(&count) {
            std::cmp::Ordering::Less => missing.push(block),
            std::cmp::Ordering::Equal => {}
            std::cmp::Ordering::Greater => return None,
        }
    }
    (fresh.is_empty() && !missing.is_empty()).then_some(missing)
}
