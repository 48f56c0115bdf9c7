//! Block headers: the head, a finality tag, and given heights in batches.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::BoxFuture;
use nuthatch_model::{Block, Header};
use tokio::time::Instant;

use crate::batches::{Outcomes, Question, absent};
use crate::endpoint::{Endpoint, MAX_REPLY_BYTES};
use crate::pool::Attempts;
use crate::refusal::{Kind, Refusal};
use crate::wire::{Answer, Call, Outcome};
use crate::{Client, Error, Priority, Result};

const BATCH: usize = 100;

/// After the head has stood still for this long, the other endpoints are asked too.
const SECOND_OPINION_AFTER: Duration = Duration::from_secs(2);

impl Client {
    pub async fn head(&self) -> Result<Header> {
        let pool = &*self.pool;
        let ranked = pool.ranked(Block::MAX);
        let poll = pool.polls.fetch_add(1, Ordering::Relaxed) as usize;
        let is_still = pool.head_rose.lock().expect("no holder panics").elapsed() > SECOND_OPINION_AFTER;
        if is_still && ranked.len() > 1 && poll.is_multiple_of(4) {
            // It only updates the ranking, and a slow endpoint must not hold the cursor up.
            let (client, other) = (self.clone(), ranked[1 + poll / 4 % (ranked.len() - 1)]);
            tokio::spawn(async move {
                let endpoint = &client.pool.endpoints[other];
                if Instant::now() >= endpoint.health().resting_until
                    && let Err(refusal) = client.head_of(endpoint).await
                {
                    endpoint.strike(&refusal);
                }
            });
        }
        let mut attempts = Attempts::new(pool, Block::MAX);
        loop {
            match self.head_of(attempts.next().await?).await {
                Ok(head) => return Ok(head),
                Err(refusal) => attempts.failed(&refusal),
            }
        }
    }

    async fn head_of(&self, endpoint: &Endpoint) -> std::result::Result<Header, Refusal> {
        let head = endpoint.call(Call::tagged("latest"), self.priority).await?.header()?;
        let head = head.ok_or_else(|| Refusal::new(Kind::Transient, "it has no latest block"))?;
        if self.pool.endpoints.iter().all(|other| other.health().head < head.number) {
            *self.pool.head_rose.lock().expect("no holder panics") = Instant::now();
        }
        endpoint.health().head = head.number;
        Ok(head)
    }

    /// The block with a tag such as `finalized`, or `None` if the endpoint has no such tag.
    pub async fn tagged(&self, tag: &str) -> Result<Option<Header>> {
        let mut attempts = Attempts::new(&self.pool, Block::MAX);
        loop {
            match attempts.next().await?.call(Call::tagged(tag), self.priority).await.and_then(Answer::header) {
                Ok(header) => return Ok(header),
                Err(refusal) if matches!(refusal.kind, Kind::Unsupported | Kind::NotYet | Kind::Unknown) => {
                    return Ok(None);
                }
                Err(refusal) => attempts.failed(&refusal),
            }
        }
    }

    /// The headers at those heights that have a block. A chain may skip heights.
    pub async fn headers(&self, blocks: &[Block]) -> Result<HashMap<Block, Header>> {
        self.headers_after(0, blocks).await
    }

    /// The headers of blocks that are known to exist, so that their absence is a lagging backend.
    pub async fn known_headers(&self, blocks: &[Block]) -> Result<HashMap<Block, Header>> {
        let headers = self.headers_after(u32::MAX, blocks).await?;
        match headers.values().find(|header| header.timestamp == 0) {
            Some(header) => Err(Error::Unavailable(format!("the header of block {} has no timestamp", header.number))),
            None => Ok(headers),
        }
    }

    /// Takes a header to be absent only from round `patience` on.
    async fn headers_after(&self, patience: u32, blocks: &[Block]) -> Result<HashMap<Block, Header>> {
        let questions: Vec<_> = blocks.iter().copied().map(HeaderAt).collect();
        let headers = self.ask_all(&questions, BATCH, patience).await?;
        Ok(headers.into_iter().map(|header| (header.number, header)).collect())
    }
}

#[derive(Clone)]
struct HeaderAt(Block);

impl Question for HeaderAt {
    type Answer = Header;

    fn block(&self) -> Block {
        self.0
    }

    fn ask<'a>(endpoint: &'a Endpoint, questions: &'a [Self], priority: Priority) -> BoxFuture<'a, Outcomes<Header>> {
        let calls: Vec<_> = questions.iter().map(|question| Call::header(question.0)).collect();
        Box::pin(async move {
            let (outcomes, _) = endpoint.exchange(&calls, priority, MAX_REPLY_BYTES).await?;
            let read = |(question, outcome): (&Self, Outcome)| -> Outcome<Header> {
                // For a skipped height some nodes return the block before it.
                outcome?.header()?.filter(|header| header.number == question.0).ok_or_else(|| absent(question.0))
            };
            Ok(questions.iter().zip(outcomes).map(read).collect())
        })
    }
}
