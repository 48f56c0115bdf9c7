//! Measures what one endpoint allows, with requests that match no log.

use std::time::{Duration, Instant};

use alloy_primitives::{Address, B256, U256};
use nuthatch_model::Block;

use crate::endpoint::{Endpoint, MAX_REPLY_BYTES};
use crate::logs::Query;
use crate::refusal::{Kind, Refusal};
use crate::wire::{Answer, Call};
use crate::{Client, Filter, Witness};

#[derive(Debug, Default)]
pub struct Diagnosis {
    pub host: String,
    pub head: Option<Block>,
    pub finalized: Option<Block>,
    pub latency: Option<Duration>,
    /// The largest that passed, of sizes up to the whole chain, 5,000 addresses and 100 calls.
    pub max_range: Option<u64>,
    pub max_addresses: Option<u64>,
    pub max_batch: Option<u64>,
    pub needs_address: Option<bool>,
    pub has_history: Option<bool>,
    pub error: Option<String>,
}

pub async fn diagnose(client: &Client) -> Vec<Diagnosis> {
    let one = async |endpoint: &Endpoint| {
        let mut found = Diagnosis { host: endpoint.access.host().to_owned(), ..Diagnosis::default() };
        found.error =
            measure(client, endpoint, &mut found).await.err().map(|refusal| endpoint.access.scrub(&refusal.text));
        found
    };
    futures_util::future::join_all(client.pool.endpoints.iter().map(one)).await
}

async fn measure(client: &Client, endpoint: &Endpoint, found: &mut Diagnosis) -> Result<(), Refusal> {
    patiently(async || endpoint.introduce().await).await?;
    let header = async |tag| {
        patiently(async || endpoint.call(Call::tagged(tag), client.priority).await.and_then(Answer::header)).await
    };
    let began = Instant::now();
    let head = header("latest").await?.ok_or_else(|| Refusal::new(Kind::Transient, "it has no latest block"))?.number;
    (found.head, found.latency) = (Some(head), Some(began.elapsed()));
    found.finalized = header("finalized").await.ok().flatten().map(|header| header.number);

    let logs = async |to: Block, blocks: u64, addresses: u64| {
        let address = |i| Address::from_word(U256::from(i).into());
        let addresses = (addresses > 0).then(|| (1..=addresses).map(address).collect());
        let filter = Filter { addresses, topics: [B256::repeat_byte(0x11)].into() };
        let query = Query { filter, from: to + 1 - blocks as Block, to, witness: Witness::Height };
        patiently(async || client.ask(endpoint, &query).await.map(drop)).await
    };
    let recent = head - head.min(8);
    logs(recent, 1, 1).await?;
    found.needs_address = Some(logs(recent, 1, 0).await.is_err());
    found.has_history = Some(logs(head.min(1), 1, 1).await.is_ok());
    found.max_range = Some(largest(recent as u64 + 1, async |blocks| logs(recent, blocks, 1).await).await);
    found.max_addresses = Some(largest(5_000, async |addresses| logs(recent, 1, addresses).await).await);
    let batch = async |size: u64| {
        let calls = vec![Call::bare("eth_chainId"); size as usize];
        let all_pass = async || {
            endpoint
                .exchange(&calls, client.priority, MAX_REPLY_BYTES)
                .await?
                .0
                .into_iter()
                .try_for_each(|o| o.map(drop))
        };
        patiently(all_pass).await
    };
    found.max_batch = Some(largest(100, batch).await);
    Ok(())
}

/// The largest size up to `most` that passes, given that 1 does.
async fn largest(most: u64, attempt: impl AsyncFn(u64) -> Result<(), Refusal>) -> u64 {
    let (mut good, mut bad, mut next) = (1, most + 1, most);
    while good + 1 < bad {
        let outcome = attempt(next).await;
        *(if outcome.is_ok() { &mut good } else { &mut bad }) = next;
        let stated = outcome.err().and_then(|refusal| refusal.limit);
        let middle = if bad / good > 4 { (good * bad).isqrt() } else { good.midpoint(bad) };
        next = stated.filter(|stated| (good + 1..bad).contains(stated)).unwrap_or(middle);
    }
    good
}

/// A throttle says nothing about the request, and the pace has already been cut for it.
async fn patiently<T>(attempt: impl AsyncFn() -> Result<T, Refusal>) -> Result<T, Refusal> {
    for _ in 0..6 {
        match attempt().await {
            Err(refusal) if refusal.kind == Kind::RateLimited => {}
            outcome => return outcome,
        }
    }
    attempt().await
}
