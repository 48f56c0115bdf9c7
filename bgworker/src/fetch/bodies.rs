//! The blocks that a window needs beside its logs, checked to be on the same branch as those.

use std::collections::{BTreeMap, HashMap};

use alloy_primitives::{Address, B256};
use futures_util::future::try_join;
use nuthatch_model::{Block, Body, Checkpoint, Log};
use nuthatch_rpc::{Client, Detail, Error, Witness};

use super::Window;
use crate::Result;

#[derive(Default)]
pub(super) struct Bodies {
    blocks: BTreeMap<Block, Body>,
    senders: HashMap<(Block, B256), Address>,
}

impl Bodies {
    pub async fn fetch(
        client: &Client,
        wanted: BTreeMap<Block, Detail>,
        window: &Window,
        witness: Witness,
    ) -> Result<Self> {
        let (figures, full) = (with_detail(&wanted, Detail::Figures), with_detail(&wanted, Detail::Transactions));
        let fetched =
            try_join(client.bodies(&figures, Detail::Figures), client.bodies(&full, Detail::Transactions)).await;
        // Blocks by number come from whatever branch the node has, and one that was left may be shorter.
        if let Witness::Branch(top) = witness
            && !wanted.is_empty()
            && (fetched.is_err() || !wanted.contains_key(&top.number))
        {
            check_branch(client, top).await?;
        }
        let (figures, full) = fetched?;
        let mut bodies = Self::default();
        for body in figures.into_iter().chain(full) {
            let number = body.header.number;
            bodies.senders.extend(body.transactions.iter().filter_map(|sent| Some(((number, sent.hash), sent.from?))));
            bodies.blocks.insert(number, body);
        }
        if bodies.is_one_branch(window, witness) { Ok(bodies) } else { Err(Error::BranchMoved.into()) }
    }

    fn is_one_branch(&self, window: &Window, witness: Witness) -> bool {
        let agrees = |number: Block, hash: B256| self.get(number).is_none_or(|body| body.header.hash == hash);
        let has_witness = match witness {
            Witness::Branch(top) => agrees(top.number, top.hash),
            Witness::Height => true,
        };
        has_witness
            && window.logs.iter().all(|log| agrees(log.block, log.block_hash))
            && self.blocks.values().all(|body| agrees(body.header.number - 1, body.header.parent))
    }

    /// `None` for a height that the chain skips, and for a block that was not wanted.
    pub fn get(&self, block: Block) -> Option<&Body> {
        self.blocks.get(&block)
    }

    pub fn timestamps(&self) -> HashMap<Block, i64> {
        let headers = self.blocks.values().map(|body| body.header);
        headers.filter(|header| header.timestamp > 0).map(|header| (header.number, header.timestamp)).collect()
    }

    /// Some chains have system logs whose transaction is in no block.
    pub fn sender(&self, log: &Log) -> Option<Address> {
        self.senders.get(&(log.block, log.tx_hash)).copied()
    }
}

fn with_detail(wanted: &BTreeMap<Block, Detail>, detail: Detail) -> Vec<Block> {
    wanted.iter().filter(|(_, wanted)| **wanted == detail).map(|(block, _)| *block).collect()
}

/// Fails unless the endpoint has this block at its height.
pub(super) async fn check_branch(client: &Client, top: Checkpoint) -> Result<()> {
    let headers = client.headers(&[top.number]).await?;
    let is_canonical = headers.get(&top.number).is_some_and(|header| header.hash == top.hash);
    if is_canonical { Ok(()) } else { Err(Error::BranchMoved.into()) }
}
