//! Logs, with the checks that stand between a wrong answer and a lost row.
//!
//! A reply is whole only if the backend had the blocks and did not cut it short. A witness call in
//! the same request shows the first. For the second, a reply must be smaller than one already
//! found whole, or else equal its two halves.

use std::ops::RangeInclusive;
use std::sync::Arc;

use alloy_primitives::{Address, B256};
use futures_util::future::{BoxFuture, try_join};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use nuthatch_model::{Block, Checkpoint, Log};
use serde_json::json;

use crate::cap::{Cap, Evidence};
use crate::endpoint::{Endpoint, MAX_REPLY_BYTES};
use crate::pool::Attempts;
use crate::refusal::{Kind, Refusal};
use crate::wire::{Call, quantity};
use crate::{Client, Error, Result};

const MAX_BLOCK_REPLY_BYTES: usize = 256 << 20;
const MAX_ADDRESSES: u64 = 5_000;

/// No node is known to truncate at fewer logs.
const SMALLEST_TRUNCATION: u64 = 100;

/// The logs to aim for in one reply. Most providers refuse more than 10,000.
const REPLY_LOGS: u64 = 9_000;

/// Both lists are sorted.
#[derive(Clone, Debug)]
pub struct Filter {
    /// `None` asks for the logs of every contract.
    pub addresses: Option<Arc<[Address]>>,
    pub topics: Arc<[B256]>,
}

/// What the backend that serves logs must be shown to have.
#[derive(Clone, Copy, Debug)]
pub enum Witness {
    /// The last block asked for, which is final.
    Height,
    /// A block at or above the last one asked for, on the branch that is wanted.
    Branch(Checkpoint),
}

#[derive(Debug, Default)]
pub struct Fetched {
    /// In row order, each once.
    pub logs: Vec<Log>,
    pub bytes: usize,
}

impl Fetched {
    pub fn merge(mut self, mut other: Self) -> Self {
        if self.logs.is_empty() {
            std::mem::swap(&mut self.logs, &mut other.logs);
        }
        self.bytes += other.bytes;
        self.logs.append(&mut other.logs);
        self.tidy()
    }

    fn tidy(mut self) -> Self {
        if !self.logs.is_sorted_by(|a, b| (a.block, a.tx_index, a.log_index) < (b.block, b.tx_index, b.log_index)) {
            self.logs.sort();
            self.logs.dedup_by(|copy, kept| copy.is_copy_of(kept));
        }
        self
    }
}

#[derive(Clone)]
pub(crate) struct Query {
    pub filter: Filter,
    pub from: Block,
    pub to: Block,
    pub witness: Witness,
}

impl Client {
    pub async fn logs(&self, filter: &Filter, blocks: RangeInclusive<Block>, witness: Witness) -> Result<Fetched> {
        self.query(Query { filter: filter.clone(), from: *blocks.start(), to: *blocks.end(), witness }).await
    }

    /// The most blocks to put in a request that begins at `block`.
    pub fn window_limit(&self, block: Block) -> u64 {
        self.pool.preferred(block).limits().range.next()
    }

    /// How many logs a request should aim for.
    pub fn reply_logs(&self, block: Block) -> u64 {
        let limits = self.pool.preferred(block).limits();
        let allowed = limits.results.map_or(REPLY_LOGS, |results| (results - results / 10).min(REPLY_LOGS));
        match limits.truncates_at {
            Some(cut) => allowed.min(cut * 2 / 5),
            // Staying below a reply that was found whole spares checking each new one.
            None if limits.largest_whole > allowed * 3 / 4
                || (limits.range.limit().is_some() && is_round(limits.largest_whole)) =>
            {
                allowed.min(limits.largest_whole * 19 / 20)
            }
            None => allowed,
        }
    }

    pub fn concurrency(&self, block: Block) -> usize {
        self.pool.preferred(block).pace.concurrency()
    }

    /// How many requests for large replies it takes to have one arriving, the others being waited for.
    pub fn overlap(&self, block: Block) -> u64 {
        self.pool.preferred(block).pace.overlap()
    }

    pub fn needs_address(&self, block: Block) -> bool {
        self.pool.preferred(block).limits().needs_address
    }

    fn query(&self, query: Query) -> BoxFuture<'_, Result<Fetched>> {
        async move {
            let mut attempts = Attempts::new(&self.pool, query.from);
            loop {
                let endpoint = attempts.next().await?;
                let (blocks, addresses) = (query.blocks(), query.addresses());
                let limits = endpoint.limits().clone();
                if !limits.range.allows(blocks) {
                    return Err(Error::Narrow { blocks: limits.range.limit(), crowded: false });
                }
                if query.filter.addresses.is_none() && limits.needs_address {
                    return Err(Error::NeedsAddress);
                }
                if addresses > MAX_ADDRESSES || !limits.addresses.allows(addresses) {
                    let size = endpoint.limits().addresses.next().min(MAX_ADDRESSES);
                    if size < addresses {
                        return self.by_addresses(&query, size).await;
                    }
                }
                let refusal = match self.ask(endpoint, &query).await {
                    Ok(Some(fetched)) => match self.check_whole(endpoint, &query, fetched).await {
                        Err(Error::Unavailable(doubt)) => {
                            attempts.failed(&Refusal::new(Kind::Transient, doubt));
                            continue;
                        }
                        checked => return checked,
                    },
                    Ok(None) => return Err(Error::BranchMoved),
                    Err(refusal) => refusal,
                };
                attempts.note(&refusal);
                if let Some(fetched) = self.react(endpoint, &query, &refusal, &mut attempts).await? {
                    return Ok(fetched);
                }
            }
        }
        .boxed()
    }

    /// Learns from a refusal. `None` means that the same query is to be tried again.
    async fn react(
        &self,
        endpoint: &Endpoint,
        query: &Query,
        refusal: &Refusal,
        attempts: &mut Attempts<'_>,
    ) -> Result<Option<Fetched>> {
        let (blocks, addresses) = (query.blocks(), query.addresses());
        let suggested = refusal.suggested.filter(|&suggested| suggested < blocks);
        let is_puzzling = !attempts.has_another()
            && match refusal.kind {
                Kind::Timeout => true,
                Kind::Unknown => attempts.round() >= 1,
                Kind::Transient => attempts.round() >= 2,
                _ => false,
            };
        match refusal.kind {
            Kind::RangeTooWide if blocks > 1 => {
                endpoint
                    .limits()
                    .range
                    .refused(blocks, refusal.limit.filter(|&limit| limit < blocks).or(suggested).into());
                return Err(Error::Narrow { blocks: endpoint.limits().range.limit(), crowded: false });
            }
            Kind::TooManyResults if blocks > 1 => {
                let mut limits = endpoint.limits();
                limits.results = refusal.limit.or(limits.results);
                return Err(Error::Narrow { blocks: suggested, crowded: true });
            }
            Kind::TooManyResults => match self.receipts(endpoint, query).await {
                // Receipts with fewer logs than were refused are not whole.
                Ok(fetched) if !query.lists_topics() || fetched.logs.len() as u64 >= refusal.limit.unwrap_or(1) => {
                    return Ok(Some(fetched));
                }
                _ if addresses > 1 => return self.by_addresses(query, addresses.div_ceil(2)).await.map(Some),
                _ => attempts.failed(refusal),
            },
            Kind::TooManyAddresses if addresses > 1 => {
                endpoint.limits().addresses.refused(addresses, refusal.limit.into())
            }
            Kind::AddressRequired if query.filter.addresses.is_none() => endpoint.limits().needs_address = true,
            Kind::BatchTooLarge if endpoint.limits().batch.allows(2) && attempts.round() > 0 => {
                endpoint.limits().batch.refused(2, Evidence::Stated(1));
            }
            // Words that say nothing are taken for each limit in turn, until a request passes.
            _ if is_puzzling && blocks > 1 => {
                endpoint.limits().range.refused(blocks, Evidence::Guess);
                return Err(Error::Narrow { blocks: None, crowded: false });
            }
            _ if is_puzzling => {
                endpoint.limits().range = Cap::default();
                if refusal.kind == Kind::Unknown && addresses > 1 {
                    let fetched = self.by_addresses(query, addresses.div_ceil(2)).await?;
                    endpoint.limits().addresses.refused(addresses, Evidence::Guess);
                    return Ok(Some(fetched));
                }
                if refusal.kind == Kind::Unknown {
                    if addresses == 0 && self.ask(endpoint, &query.with_addresses(&[Address::ZERO])).await.is_ok() {
                        endpoint.limits().needs_address = true;
                        return Ok(None);
                    }
                    if let Ok(fetched) = self.receipts(endpoint, query).await {
                        return Ok(Some(fetched));
                    }
                }
                attempts.failed(refusal);
            }
            _ => attempts.failed(refusal),
        }
        Ok(None)
    }

    /// One request. `None` means that the backend is on another branch.
    pub(crate) async fn ask(
        &self,
        endpoint: &Endpoint,
        query: &Query,
    ) -> std::result::Result<Option<Fetched>, Refusal> {
        let mut by_hash_failed = false;
        if let Witness::Branch(block) = query.witness
            && block.number == query.from
            && !endpoint.limits().lacks_block_hash
        {
            // A backend that lacks the block must refuse its hash, so this needs no witness.
            match self.witnessed(endpoint, query, None, query.call(json!({ "blockHash": block.hash }))).await {
                Err(refusal) if matches!(refusal.kind, Kind::Unknown | Kind::Unsupported) => by_hash_failed = true,
                Err(refusal) if refusal.kind == Kind::NotYet => {}
                Ok(None) => by_hash_failed = true,
                outcome => return outcome,
            }
        }
        let call = query.call(json!({ "fromBlock": quantity(query.from), "toBlock": quantity(query.to) }));
        let fetched = self.witnessed(endpoint, query, Some(query.witness), call).await?;
        let mut limits = endpoint.limits();
        limits.lacks_block_hash |= by_hash_failed && fetched.is_some();
        limits.range.passed(query.blocks());
        limits.addresses.passed(query.addresses());
        Ok(fetched)
    }

    async fn witnessed(
        &self,
        endpoint: &Endpoint,
        query: &Query,
        witness: Option<Witness>,
        call: Call,
    ) -> std::result::Result<Option<Fetched>, Refusal> {
        // The witness goes first: a backend that had the block then still has it for the logs.
        let question = witness.map(|witness| match witness {
            Witness::Height => Call::bare("eth_blockNumber"),
            Witness::Branch(block) => Call::header(block.number),
        });
        let max_bytes = if query.blocks() == 1 { MAX_BLOCK_REPLY_BYTES } else { MAX_REPLY_BYTES };
        endpoint.introduce().await?;
        let is_batched = endpoint.limits().batch.limit() != Some(1);
        let (mut calls, mut testimony) = (vec![call], None);
        match question {
            Some(question) if is_batched => calls.insert(0, question),
            Some(question) => testimony = Some(endpoint.call(question, self.priority).await),
            None => {}
        }
        let (mut outcomes, bytes) = endpoint.exchange(&calls, self.priority, max_bytes).await?;
        let logs = outcomes.pop().expect("each call has an outcome");
        let lagging = || Refusal::new(Kind::NotYet, format!("it has not reached block {}", query.to));
        match (witness, testimony.or(outcomes.pop())) {
            (Some(Witness::Height), Some(answer)) => {
                (answer?.number()? >= query.to as u64).then_some(()).ok_or_else(lagging)?
            }
            (Some(Witness::Branch(block)), Some(answer)) => {
                let header = answer?.header()?.filter(|header| header.number == block.number).ok_or_else(lagging)?;
                if header.hash != block.hash {
                    return Ok(None);
                }
            }
            _ => {}
        }
        let mut logs = logs?.logs()?;
        if witness.is_none() && logs.iter().any(|log| log.block != query.from) {
            return Ok(None);
        }
        logs.retain(|log| (query.from..=query.to).contains(&log.block));
        let fetched = Fetched { logs, bytes }.tidy();
        let mixes_branches = fetched
            .logs
            .windows(2)
            .any(|pair| pair[0].block == pair[1].block && pair[0].block_hash != pair[1].block_hash);
        let strays = match (query.witness, fetched.logs.last()) {
            (Witness::Branch(block), Some(last)) => last.block == block.number && last.block_hash != block.hash,
            _ => false,
        };
        Ok((!mixes_branches && !strays).then_some(fetched))
    }

    async fn check_whole(&self, endpoint: &Endpoint, query: &Query, fetched: Fetched) -> Result<Fetched> {
        let count = fetched.logs.len() as u64;
        // One check often settles those that wait behind it. Only the tip may not wait.
        let is_record = count >= SMALLEST_TRUNCATION.max(endpoint.limits().largest_whole);
        let may_wait = is_record && query.blocks() > 1 && self.priority == crate::Priority::History;
        let _turn = if may_wait { Some(endpoint.checking.lock().await) } else { None };
        let limits = endpoint.limits().clone();
        // Some nodes cut at no fixed count, so after one cut anything near its size is suspect.
        let is_near_cut = limits.truncates_at.is_some_and(|cut| count >= cut / 2);
        let is_covered = count < limits.largest_whole || (count == limits.largest_whole && !is_round(count));
        if !is_near_cut && (count < SMALLEST_TRUNCATION || is_covered) {
            return Ok(fetched.matching(&query.filter));
        }
        let again = if query.blocks() > 1 {
            if is_near_cut {
                return Err(Error::Narrow { blocks: None, crowded: true });
            }
            let (median, last) =
                (fetched.logs[fetched.logs.len() / 2].block, fetched.logs[fetched.logs.len() - 1].block);
            let (low, high) =
                self.halves(endpoint, query, median.min(last - 1).clamp(query.from, query.to - 1)).await?;
            // A half that is as large may have been cut at the same count, which would prove nothing.
            if low.logs.len().max(high.logs.len()) == fetched.logs.len() && low.logs.len().min(high.logs.len()) == 0 {
                return Err(Error::Narrow { blocks: None, crowded: true });
            }
            low.merge(high)
        } else if is_near_cut || is_round(count) || matches!(query.witness, Witness::Height) {
            match self.receipts(endpoint, query).await {
                Ok(whole) => whole,
                Err(_) if query.addresses() > 1 => self.by_addresses(query, query.addresses().div_ceil(2)).await?,
                Err(refusal)
                    if limits.truncates_at == Some(count)
                        || !matches!(refusal.kind, Kind::Unsupported | Kind::Unknown | Kind::TooManyResults) =>
                {
                    let words = refusal.text;
                    let doubt = format!("the logs of block {} may be cut short at {count}", query.from);
                    return Err(Error::Unavailable(format!("{doubt}, and its receipts could not be read: {words}")));
                }
                Err(_) => return Ok(fetched.matching(&query.filter)),
            }
        } else {
            return Ok(fetched.matching(&query.filter));
        };
        let (first, again) = (fetched.matching(&query.filter), again.matching(&query.filter));
        let mut limits = endpoint.limits();
        let Some(next) = again.logs.get(first.logs.len()) else {
            // A second look that finds fewer logs vouches for no size.
            if again.logs.len() == first.logs.len() {
                limits.largest_whole = limits.largest_whole.max(count);
            }
            return Ok(first);
        };
        // At the tip, a reply that lacks only its last blocks may have come before their logs were indexed.
        let ends_with_block = first.logs.last().is_some_and(|last| last.block < next.block);
        if !ends_with_block || matches!(query.witness, Witness::Height) {
            limits.truncates_at = Some(limits.truncates_at.map_or(count, |cut| cut.min(count)));
        }
        if query.blocks() > 1 { Err(Error::Narrow { blocks: None, crowded: true }) } else { Ok(again) }
    }

    /// The same logs from the same endpoint in two requests, which together are not cut as short.
    async fn halves(&self, endpoint: &Endpoint, query: &Query, middle: Block) -> Result<(Fetched, Fetched)> {
        let half = async |half: Query| {
            let mut tries = 0;
            loop {
                match self.ask(endpoint, &half).await {
                    Ok(fetched) => return fetched.ok_or(Error::BranchMoved),
                    Err(refusal) if tries == 5 => return Err(Error::Unavailable(refusal.text)),
                    Err(_) => tries += 1,
                }
                tokio::time::sleep(std::time::Duration::from_millis(10 << tries)).await;
            }
        };
        try_join(half(Query { to: middle, ..query.clone() }), half(Query { from: middle + 1, ..query.clone() })).await
    }

    /// The way to one block's logs when there are more than `eth_getLogs` will return.
    async fn receipts(&self, endpoint: &Endpoint, query: &Query) -> std::result::Result<Fetched, Refusal> {
        let call = Call { method: "eth_getBlockReceipts", params: json!([quantity(query.from)]) };
        let fetched = self.witnessed(endpoint, query, Some(query.witness), call).await?;
        Ok(fetched.ok_or_else(|| Refusal::new(Kind::NotYet, "it is on another branch"))?.matching(&query.filter))
    }

    async fn by_addresses(&self, query: &Query, size: u64) -> Result<Fetched> {
        let addresses = query.filter.addresses.as_deref().unwrap_or_default();
        let parts: Vec<_> =
            addresses.chunks(size as usize).map(|some| self.query(query.with_addresses(some))).collect();
        // Two parts are a search for what the endpoint accepts, which must end at the first failure.
        let at_once = if parts.len() == 2 { 1 } else { self.concurrency(query.from) };
        let parts: Vec<Fetched> = stream::iter(parts).buffer_unordered(at_once).try_collect().await?;
        let bytes = parts.iter().map(|part| part.bytes).sum();
        Ok(Fetched { logs: parts.into_iter().flat_map(|part| part.logs).collect(), bytes }.tidy())
    }
}

/// Whether someone might have chosen this as a limit.
fn is_round(count: u64) -> bool {
    count >= SMALLEST_TRUNCATION && (count.is_multiple_of(50) || count.is_power_of_two())
}

impl Fetched {
    /// Drops the logs that were not asked for, which some nodes send.
    fn matching(mut self, filter: &Filter) -> Self {
        let addresses = filter.addresses.as_deref();
        self.logs.retain(|log| {
            log.topic0().is_some_and(|topic| filter.topics.binary_search(&topic).is_ok())
                && addresses.is_none_or(|addresses| addresses.binary_search(&log.address).is_ok())
        });
        self
    }
}

impl Query {
    fn blocks(&self) -> u64 {
        (self.to - self.from + 1) as u64
    }

    fn addresses(&self) -> u64 {
        self.filter.addresses.as_ref().map_or(0, |addresses| addresses.len() as u64)
    }

    pub fn with_addresses(&self, addresses: &[Address]) -> Self {
        Self { filter: Filter { addresses: Some(addresses.into()), topics: self.filter.topics.clone() }, ..*self }
    }

    /// Nodes limit the choices for a topic to 1,000. Logs are checked here in any case.
    fn lists_topics(&self) -> bool {
        self.filter.topics.len() <= 1000 || self.filter.addresses.is_none()
    }

    fn call(&self, mut filter: serde_json::Value) -> Call {
        if self.lists_topics() {
            filter["topics"] = json!([&*self.filter.topics]);
        }
        if let Some(addresses) = &self.filter.addresses {
            filter["address"] = json!(&**addresses);
        }
        Call { method: "eth_getLogs", params: json!([filter]) }
    }
}
