//! What nodes say of an address: on which chain it has code, and since when.
//!
//! A start that is too late loses rows and one that is too early only costs time, so any doubt
//! about the deployment is settled for block 0.

use std::time::Duration;

use alloy_primitives::{Address, B256, address};
use futures_util::future::join_all;
use nuthatch_model::Block;
use nuthatch_rpc::{Client, Filter, Witness};
use serde_json::json;

use crate::{Chain, Error, ErrorKind, Request, Start};

/// Every public chain has had ether sent here, and none can leave.
const BURN: Address = address!("000000000000000000000000000000000000dead");

const EARLIER_LOGS_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) struct Contract<'a> {
    pub client: &'a Client,
    pub address: Address,
}

/// The one chain on which the address has code, and the code.
pub(crate) async fn locate<'a>(
    request: &'a Request,
    address: Address,
    notes: &mut Vec<String>,
) -> Result<(&'a Chain, Vec<u8>), Error> {
    let codes = join_all(request.chains.iter().map(|chain| Contract { client: &chain.client, address }.code(None)));
    let (mut found, mut empty, mut failed) = (Vec::new(), Vec::new(), Vec::new());
    for (chain, code) in request.chains.iter().zip(codes.await) {
        match code {
            Ok(code) if code.is_empty() => empty.push(chain.name.as_str()),
            Ok(code) => found.push((chain, code)),
            Err(cause) => failed.push((chain, cause)),
        }
    }
    if found.len() > 1 {
        let names: Vec<_> = found.iter().map(|(chain, _)| chain.name.as_str()).collect();
        let message = format!("{address} has code on several chains: {}", names.join(", "));
        return Err(Error::new(ErrorKind::Invalid, message, format!("Choose one, as in chain => '{}'.", names[0])));
    }
    let doubts: Vec<_> = failed
        .iter()
        .map(|(chain, cause)| format!("could not look for code on chain {:?}: {cause}", chain.name))
        .collect();
    // The logs of a contract that has been destroyed are still there, and some nodes serve only logs.
    let needs_no_code = request.abi.is_some() && (request.start != Start::Deployment || !failed.is_empty());
    let located = match (found.pop(), &request.chains[..], &failed[..]) {
        (Some(located), ..) => located,
        (None, [only], _) if needs_no_code => {
            notes.extend(empty.iter().map(|name| format!("{address} has no code on chain {name:?}")));
            (only, Vec::new())
        }
        (None, [], _) => {
            return Err(Error::new(ErrorKind::NotFound, "no chain has been added", "Call nuthatch.add_chain first."));
        }
        (None, [_], [(chain, cause)]) => return Err(Error::unreachable(chain, cause)),
        (None, ..) => {
            let kind = if failed.is_empty() { ErrorKind::NotFound } else { ErrorKind::Unreachable };
            let names: Vec<_> = request.chains.iter().map(|chain| chain.name.as_str()).collect();
            let message = format!("found no contract at {address} on {}", names.join(", "));
            let hint = "Check the address, or add its chain. For a contract that has been destroyed, give \
                chain =>, abi => and start_block =>.";
            return Err(Error::new(kind, message, hint).detail(doubts.join("\n")));
        }
    };
    notes.extend(doubts);
    Ok(located)
}

impl Contract<'_> {
    pub fn at(self, address: Address) -> Self {
        Self { address, ..self }
    }

    /// `claimed` is a service's word, which is taken unless the node shows it to be too late.
    pub async fn deployment(self, claimed: Option<Block>, head: Block) -> Result<Block, String> {
        if let Some(block) = claimed.filter(|block| (0..=head).contains(block))
            && (block == 0 || self.code(Some(block - 1)).await.unwrap_or_default().is_empty())
        {
            return Ok(block);
        }
        let block = self.first_with_code(head).await.map_err(|cause| cause.to_string())?;
        if block > 0 && self.feigns_state(block - 1).await.map_err(|cause| cause.to_string())? {
            return Err(format!("the node shows an empty state for block {}", block - 1));
        }
        Ok(block)
    }

    /// The first steps back are short, so a node with only recent state can date a recent contract.
    async fn first_with_code(self, head: Block) -> nuthatch_rpc::Result<Block> {
        let (mut absent, mut present, mut stride): (Block, Block, Block) = (-1, head, 8);
        while present - absent > 1 {
            let probe = absent.midpoint(present).max(present - stride);
            stride = stride.saturating_mul(8);
            if self.code(Some(probe)).await?.is_empty() {
                absent = probe;
            } else {
                present = probe;
            }
        }
        Ok(present)
    }

    /// Some nodes answer for state that they have pruned as if every account were empty.
    async fn feigns_state(self, block: Block) -> nuthatch_rpc::Result<bool> {
        let burn = self.at(BURN);
        Ok(!burn.has_balance(Some(block)).await? && burn.has_balance(None).await?)
    }

    /// Catches a contract that was destroyed and deployed again, if the endpoint allows so wide a request.
    pub async fn has_logs_before(self, block: Block, topics: Vec<B256>) -> bool {
        if block == 0 {
            return false;
        }
        let filter = self.filter(topics);
        let asked = self.client.logs(&filter, 0..=block - 1, Witness::Height);
        match tokio::time::timeout(EARLIER_LOGS_DEADLINE, asked).await {
            Ok(Ok(fetched)) => !fetched.logs.is_empty(),
            Ok(Err(nuthatch_rpc::Error::Narrow { crowded, .. })) => crowded,
            _ => false,
        }
    }

    pub fn filter(self, mut topics: Vec<B256>) -> Filter {
        topics.sort();
        topics.dedup();
        Filter { addresses: Some([self.address].into()), topics: topics.into() }
    }

    async fn code(self, block: Option<Block>) -> nuthatch_rpc::Result<Vec<u8>> {
        Ok(self.client.state("eth_getCode", vec![json!(self.address)], block).await?.unwrap_or_default())
    }

    async fn has_balance(self, block: Option<Block>) -> nuthatch_rpc::Result<bool> {
        let balance = self.client.state("eth_getBalance", vec![json!(self.address)], block).await?;
        Ok(balance.unwrap_or_default().iter().any(|&byte| byte != 0))
    }
}
