//! Blocks with their figures, and on request their transactions.

use std::collections::HashMap;

use alloy_primitives::{Bytes, U256};
use futures_util::future::BoxFuture;
use nuthatch_model::{Block, Body, Header, MAX_BLOCK, MAX_TIMESTAMP, Transaction};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;

use crate::batches::{Outcomes, Question, absent};
use crate::endpoint::{Endpoint, MAX_REPLY_BYTES};
use crate::wire::{Call, Hex, Outcome, Quantity, malformed, quantity};
use crate::{Client, Error, Priority, Result};

/// From this round on, a block that is still absent is checked for being a skipped height.
const PATIENCE: u32 = 4;

/// How far to look on each side of an absent block for its neighbours: first near, then far.
const REACHES: [Block; 2] = [2, 256];

const MAX_TX_INDEX: i64 = 1 << 24;

/// How much of a block is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Figures,
    Transactions,
}

impl Client {
    /// The blocks at some heights, in any order. One is left out only if the chain skips its height.
    pub async fn bodies(&self, blocks: &[Block], detail: Detail) -> Result<Vec<Body>> {
        let questions: Vec<_> = blocks.iter().map(|&block| BodyAt(block, detail)).collect();
        let bodies = self.ask_all(&questions, if detail == Detail::Figures { 100 } else { 8 }, PATIENCE).await?;
        let mut lacking = blocks.to_vec();
        lacking.retain(|&block| bodies.iter().all(|body| body.header.number != block));
        for block in lacking {
            self.check_skipped(block).await?;
        }
        Ok(bodies)
    }

    /// A lagging backend lacks blocks too. A height is skipped if the blocks around it are parent and child.
    async fn check_skipped(&self, block: Block) -> Result<()> {
        for reach in REACHES {
            let around: Vec<Block> = ((block - reach).max(0)..=block + reach).collect();
            let headers = self.headers(&around).await?;
            match neighbours(&headers, block) {
                Some((below, above)) if above.parent == below.hash => return Ok(()),
                None if !headers.contains_key(&block) => {}
                _ => break,
            }
        }
        Err(Error::Unavailable(format!("no endpoint has returned block {block}")))
    }
}

fn neighbours(headers: &HashMap<Block, Header>, block: Block) -> Option<(Header, Header)> {
    let below = headers.values().filter(|header| header.number < block).max_by_key(|header| header.number)?;
    let above = headers.values().filter(|header| header.number > block).min_by_key(|header| header.number)?;
    Some((*below, *above))
}

#[derive(Clone)]
struct BodyAt(Block, Detail);

impl Question for BodyAt {
    type Answer = Body;

    fn block(&self) -> Block {
        self.0
    }

    fn ask<'a>(endpoint: &'a Endpoint, questions: &'a [Self], priority: Priority) -> BoxFuture<'a, Outcomes<Body>> {
        match questions[0].1 {
            Detail::Figures => Box::pin(fetch::<IgnoredAny>(endpoint, questions, priority, MAX_REPLY_BYTES)),
            Detail::Transactions => {
                Box::pin(fetch::<WireTransaction>(endpoint, questions, priority, 4 * MAX_REPLY_BYTES))
            }
        }
    }
}

async fn fetch<T: Listed>(
    endpoint: &Endpoint,
    questions: &[BodyAt],
    priority: Priority,
    max_bytes: usize,
) -> Outcomes<Body> {
    let calls: Vec<Call> = questions.iter().map(BodyAt::call).collect();
    let (outcomes, _) = endpoint.exchange_as::<Option<WireBlock<T>>>(&calls, priority, max_bytes).await?;
    let read = |(question, outcome): (&BodyAt, Outcome<Option<WireBlock<T>>>)| -> Outcome<Body> {
        let body = outcome?.map(WireBlock::check).transpose().map_err(malformed)?;
        body.filter(|body| body.header.number == question.0).ok_or_else(|| absent(question.0))
    };
    Ok(questions.iter().zip(outcomes).map(read).collect())
}

impl BodyAt {
    fn call(&self) -> Call {
        Call { method: "eth_getBlockByNumber", params: json!([quantity(self.0), self.1 == Detail::Transactions]) }
    }
}

type Checked<T> = std::result::Result<T, serde_json::Error>;

/// An item of a block's list of transactions.
trait Listed: DeserializeOwned + Send + 'static {
    fn check(self, position: i64) -> Checked<Option<Transaction>>;
}

impl Listed for IgnoredAny {
    fn check(self, _: i64) -> Checked<Option<Transaction>> {
        Ok(None)
    }
}

/// Addresses are text here, because chains have several ways to say that there is none.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireTransaction {
    hash: Hex<32>,
    transaction_index: Option<Quantity>,
    from: Option<String>,
    to: Option<String>,
    input: Option<Bytes>,
}

impl Listed for WireTransaction {
    fn check(self, position: i64) -> Checked<Option<Transaction>> {
        Ok(Some(Transaction {
            hash: self.hash.0.into(),
            index: bounded(self.transaction_index, MAX_TX_INDEX, "transaction index")?.unwrap_or(position),
            from: self.from.and_then(|from| from.parse().ok()),
            to: self.to.and_then(|to| to.parse().ok()),
            input: self.input.map(Vec::<u8>::from).unwrap_or_default(),
        }))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireBlock<T> {
    number: Quantity,
    hash: Hex<32>,
    parent_hash: Hex<32>,
    timestamp: Quantity,
    miner: Option<String>,
    gas_used: Option<Quantity>,
    gas_limit: Option<U256>,
    base_fee_per_gas: Option<U256>,
    size: Option<Quantity>,
    l1_block_number: Option<Quantity>,
    transactions: Vec<T>,
}

impl<T: Listed> WireBlock<T> {
    fn check(self) -> Checked<Body> {
        let header = Header {
            number: self.number.at_most::<serde_json::Error>(MAX_BLOCK, "block number")?,
            hash: self.hash.0.into(),
            parent: self.parent_hash.0.into(),
            timestamp: self.timestamp.at_most::<serde_json::Error>(MAX_TIMESTAMP, "timestamp")?,
        };
        let transaction_count = self.transactions.len();
        let transactions = self.transactions.into_iter().zip(0..).filter_map(|(listed, i)| listed.check(i).transpose());
        Ok(Body {
            header,
            miner: self.miner.and_then(|miner| miner.parse().ok()).unwrap_or_default(),
            gas_used: bounded(self.gas_used, i64::MAX, "gas used")?.unwrap_or(0),
            gas_limit: self.gas_limit.unwrap_or_default(),
            base_fee_per_gas: self.base_fee_per_gas.unwrap_or_default(),
            size: bounded(self.size, i64::MAX, "size")?.unwrap_or(0),
            l1_block_number: bounded(self.l1_block_number, i64::MAX, "L1 block number")?.unwrap_or(0),
            transaction_count,
            transactions: transactions.collect::<Checked<_>>()?,
        })
    }
}

fn bounded(number: Option<Quantity>, limit: i64, what: &str) -> Checked<Option<i64>> {
    number.map(|number| number.at_most(limit, what)).transpose()
}
