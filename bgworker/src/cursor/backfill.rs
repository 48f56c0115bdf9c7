//! Brings parked feeds up to the tip: final blocks first, sealed directly, then the last stretch.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use nuthatch_model::Block;
use nuthatch_rpc::{Client, Error, Witness};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::{Arrival, Junction, Lane, View, tip};
use crate::ledger::{Book, Ledger};
use crate::{Change, Rate, Result, Stop, Trouble, archive};

/// How long rows may wait in memory, and so how much work a restart can lose.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// After this long without a window, the backfill is stalled even though it has not given up.
const STALL_AFTER: Duration = Duration::from_secs(45);

struct Backfill<'a> {
    junction: &'a Junction,
    client: Client,
    began: Instant,
    rows: u64,
    blocks: Block,
    failures: u32,
    /// The commit that the store is working on while the next is prepared.
    committing: Option<oneshot::Receiver<()>>,
}

pub(super) async fn run(ledger: Ledger, client: Client, junction: &Junction) -> Result<(), Stop> {
    let mut lane = Lane::new(ledger, client.clone(), junction);
    let mut backfill =
        Backfill { junction, client, began: Instant::now(), rows: 0, blocks: 0, failures: 0, committing: None };
    loop {
        // Rows above the saved position were left by a last stretch that did not join.
        let changes = lane.roll_back(junction, |book| book.saved.0).await?;
        lane.ledger.store.commit(changes).await?;
        let cause = match backfill.catch_up(&mut lane).await {
            Ok(view) => {
                let (refused, refusal) = oneshot::channel();
                junction.arrivals.send(Arrival { lane, view, refused }).map_err(|_| Stop::Asked)?;
                let Ok((returned, cause)) = refusal.await else { return Ok(()) };
                lane = returned;
                cause
            }
            Err(Trouble::Stop(stop)) => return Err(stop),
            Err(Trouble::Rpc(error)) => {
                backfill.failures += if matches!(error, Error::Unavailable(_)) { tip::PATIENCE } else { 0 };
                error.to_string()
            }
        };
        backfill.failures += 1;
        if backfill.failures > tip::PATIENCE {
            lane.ledger.store.commit(vec![Change::Stall { feeds: lane.ledger.ids(), cause }]).await?;
        }
        sleep(tip::backoff(backfill.failures)).await;
    }
}

/// Waits for as long as the object store is down. Reading on would fill the database with hot rows.
async fn upload(ledger: &Ledger, seals: &[Change]) -> Result<(), Stop> {
    let mut failures = 0;
    while let Some(job) = archive::upload(seals, archive::backoff(failures))
        && let Err(cause) = job.await
    {
        let cause = archive::upload_failure(&cause);
        ledger.store.commit(vec![Change::Stall { feeds: ledger.ids(), cause }]).await?;
        failures += 1;
    }
    Ok(())
}

impl Backfill<'_> {
    async fn catch_up(&mut self, lane: &mut Lane) -> Result<View> {
        let mut views = self.junction.view.subscribe();
        let view = loop {
            let view = views.wait_for(Option::is_some).await.map_err(|_| Stop::Asked)?.expect("it was waited for");
            let wanted =
                lane.ledger.books.iter().map(|book| book.feed.start().max(book.position + 1)).min().unwrap_or(0);
            lane.ledger.append(Vec::new(), view.confirmed.min(wanted - 1));
            if wanted > view.confirmed {
                // A seed may reach further than the tip, which would then read its last rows a second time.
                if let Some(seeded) = lane.ledger.books.iter().map(|book| book.saved.0).find(|&at| at > view.confirmed)
                {
                    let cause = format!(
                        "the seed reaches block {seeded}, and the chain is final only up to {}",
                        view.confirmed
                    );
                    return Err(Error::Unavailable(cause).into());
                }
                break view;
            }
            let outcome = self.read(lane, wanted, view.confirmed, Witness::Height).await;
            self.save(&mut lane.ledger, |_| true).await?;
            outcome?;
        };
        self.save(&mut lane.ledger, |_| true).await?;
        if view.confirmed < view.indexed {
            self.read(lane, view.confirmed + 1, view.indexed, Witness::Branch(view.top)).await?;
        }
        Ok(view)
    }

    async fn read(&mut self, lane: &mut Lane, from: Block, to: Block, witness: Witness) -> Result<()> {
        let ledger = &mut lane.ledger;
        let mut batches = lane.fetcher.batches(from..=to, witness);
        let (mut position, mut last_batch) = (from - 1, Instant::now());
        loop {
            match timeout(SAVE_INTERVAL, batches.next()).await {
                Ok(None) => return Ok(()),
                Ok(Some(batch)) => {
                    let batch = batch?;
                    self.rows += batch.rows.iter().map(|(_, rows)| rows.count() as u64).sum::<u64>();
                    self.blocks += batch.through - position;
                    (position, last_batch) = (batch.through, Instant::now());
                    ledger.append(batch.rows, batch.through);
                    self.failures = if matches!(witness, Witness::Height) { 0 } else { self.failures };
                }
                Err(_) if last_batch.elapsed() > STALL_AFTER => {
                    let cause =
                        self.client.pool.last_refusal().unwrap_or_else(|| "the endpoint is not answering".to_owned());
                    ledger.store.commit(vec![Change::Stall { feeds: ledger.ids(), cause }]).await?;
                    last_batch = Instant::now();
                }
                Err(_) => {}
            }
            let is_heavy = ledger.is_heavy();
            let is_due = |book: &Book| book.saved.0 < book.position && book.saved.1.elapsed() >= SAVE_INTERVAL;
            if let Witness::Branch(_) = witness {
                // These rows lie above the saved position, where no scan sees them.
                let changes = if is_heavy { ledger.flush(|_| true).await? } else { Vec::new() };
                ledger.store.commit(changes).await?;
            } else if is_heavy
                || ledger.next_cut().is_some_and(|cut| cut <= position)
                || ledger.books.iter().any(is_due)
            {
                self.save(ledger, is_due).await?;
            }
        }
    }

    /// Seals all that is cut, writes the rest of the `due` books as hot rows, and records how far
    /// each feed has got. Other rows stay in memory, since they are likely to be sealed soon.
    async fn save(&mut self, ledger: &mut Ledger, due: impl Fn(&Book) -> bool) -> Result<(), Stop> {
        loop {
            let mut changes = ledger.seal(Block::MAX).await?;
            upload(ledger, &changes).await?;
            let is_last = ledger.books.iter().all(|book| book.next_cut().is_none_or(|cut| cut > book.position));
            let is_heavy = ledger.is_heavy();
            let sealed: Vec<_> = changes
                .iter()
                .filter_map(|change| if let Change::Seal { feed, .. } = change { Some(*feed) } else { None })
                .collect();
            let is_due = |book: &Book| is_last && (is_heavy || (due(book) && !sealed.contains(&book.feed.id)));
            changes.extend(ledger.flush(is_due).await?);

            let mut moved: BTreeMap<Block, Vec<_>> = BTreeMap::new();
            for book in ledger.books.iter_mut().filter(|book| book.stored_through() > book.saved.0) {
                book.saved = (book.stored_through(), Instant::now());
                moved.entry(book.saved.0).or_default().push(book.feed.id);
            }
            let seconds = self.began.elapsed().as_secs_f64();
            let rate =
                Rate { rows_per_second: self.rows as f64 / seconds, blocks_per_second: self.blocks as f64 / seconds };
            changes.extend(moved.into_iter().map(|(block, feeds)| Change::Advance { feeds, block, rate }));
            if !changes.is_empty() {
                if let Some(receipt) = self.committing.take() {
                    receipt.await.map_err(|_| Stop::Asked)?;
                }
                self.committing = Some(ledger.store.send(changes));
            }
            if seconds > 20.0 {
                // Halving all three keeps the rate, and lets it follow what has happened lately.
                (self.began, self.rows, self.blocks) =
                    (self.began + self.began.elapsed() / 2, self.rows / 2, self.blocks / 2);
            }
            if is_last && ledger.books.iter().all(|book| !due(book) || book.unsaved_weight() == 0) {
                return Ok(());
            }
        }
    }
}
