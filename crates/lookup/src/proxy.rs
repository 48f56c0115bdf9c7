//! The implementations behind a proxy. Its logs follow whichever ran at the time, so past ones count.

use std::time::Duration;

use alloy_primitives::{Address, B256, b256, hex, keccak256};
use nuthatch_model::Block;
use nuthatch_rpc::{Error, Result, Witness};
use serde_json::json;

use crate::contract::Contract;

const BEACON_SLOT: B256 = b256!("a3f0ad74e5423aebfd80d3ef4346578335a9a72aeaee59ff6cb3582b35133d50");

/// EIP-1967, its beacon form, ZeppelinOS and EIP-1822.
const SLOTS: [B256; 4] = [
    b256!("360894a13ba1a3210667c828492db98dca3e2076cc3735a920a3ca505d382bbc"),
    BEACON_SLOT,
    b256!("7050c9e0f4ca769c69bd3a8ef740bc37934f8e2c036e5a723fd8ee048ed3f8c3"),
    b256!("c5f16f0fcc639fa48a6947836d9850f504798523bf8c9a3a87d5876cf622bcf7"),
];

/// What comes before the address in the code of an EIP-1167 clone.
const CLONE_PREFIX: [u8; 10] = hex!("363d3d373d3d3d363d73");

/// The selector of a beacon's `implementation()`.
const IMPLEMENTATION: &str = "0x5c60da1b";

/// For the search of logs, and again for that of old state.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_LOG_REQUESTS: u64 = 300;

pub(crate) struct Proxy<'a> {
    contract: Contract<'a>,
    /// The slot that names its implementation or beacon, if it can be upgraded.
    slot: Option<B256>,
    /// Empty for a contract that is no proxy.
    pub current: Vec<Address>,
    past: Vec<Address>,
}

impl<'a> Proxy<'a> {
    pub async fn detect(contract: Contract<'a>, code: &[u8]) -> Result<Self> {
        let cloned = code.strip_prefix(&CLONE_PREFIX[..]).and_then(|rest| address_in(rest.get(..20)?));
        let mut proxy = Self { contract, slot: None, current: Vec::from_iter(cloned), past: Vec::new() };
        for slot in SLOTS {
            if let Some(implementation) = proxy.implementation(slot, None).await? {
                proxy.current.insert(0, implementation);
                proxy.slot = Some(slot);
                break;
            }
        }
        Ok(proxy)
    }

    /// The implementations since block `start`, with repeats, and why some may be missing.
    pub async fn history(mut self, start: Block, head: Block) -> (Vec<Address>, Option<String>) {
        let Some(slot) = self.slot else { return (Vec::new(), None) };
        let announced = patiently(self.read_logs(slot, start, head)).await;
        // No log need announce the first implementation. Without logs, state must show all of them.
        let traced = patiently(self.trace(slot, start, if announced.is_ok() { start } else { head })).await;
        let doubt = match (announced, traced) {
            (_, Ok(())) | (Ok(0), _) => None,
            (Ok(_), Err(cause)) => Some(cause),
            (Err(logs), Err(state)) => Some(format!("{logs}; {state}")),
        };
        (self.past, doubt)
    }

    /// Returns the block from which the logs were read.
    async fn read_logs(&mut self, slot: B256, start: Block, head: Block) -> Result<Block> {
        let upgraded = keccak256("Upgraded(address)");
        if slot != BEACON_SLOT {
            return scan(self.contract, upgraded, start, head, &mut self.past).await;
        }
        let mut beacons = Vec::from_iter(self.stored(slot, None).await?);
        let mut first = scan(self.contract, keccak256("BeaconUpgraded(address)"), start, head, &mut beacons).await?;
        beacons.sort();
        beacons.dedup();
        for beacon in beacons {
            let beacon = self.contract.at(beacon);
            first = first.max(scan(beacon, upgraded, start, head, &mut self.past).await?);
            self.past.extend(implementation_of(beacon, None).await?);
        }
        Ok(first)
    }

    /// Halves every range whose ends have different implementations.
    async fn trace(&mut self, slot: B256, from: Block, to: Block) -> Result<()> {
        let first = self.implementation(slot, Some(from)).await?;
        self.past.extend(first);
        let mut ranges = vec![((from, first), (to, self.current.first().copied()))];
        while let Some((low, high)) = ranges.pop() {
            if low.1 != high.1 && high.0 - low.0 > 1 {
                let block = low.0.midpoint(high.0);
                let middle = (block, self.implementation(slot, Some(block)).await?);
                self.past.extend(middle.1);
                ranges.extend([(low, middle), (middle, high)]);
            }
        }
        Ok(())
    }

    async fn implementation(&self, slot: B256, block: Option<Block>) -> Result<Option<Address>> {
        match self.stored(slot, block).await? {
            Some(beacon) if slot == BEACON_SLOT => implementation_of(self.contract.at(beacon), block).await,
            stored => Ok(stored),
        }
    }

    async fn stored(&self, slot: B256, block: Option<Block>) -> Result<Option<Address>> {
        let params = vec![json!(self.contract.address), json!(slot)];
        Ok(self.contract.client.state("eth_getStorageAt", params, block).await?.as_deref().and_then(address_in))
    }
}

async fn implementation_of(beacon: Contract<'_>, block: Option<Block>) -> Result<Option<Address>> {
    let call = json!({ "to": beacon.address, "data": IMPLEMENTATION });
    Ok(beacon.client.state("eth_call", vec![call], block).await?.as_deref().and_then(address_in))
}

/// Collects the addresses that an event announces: in the whole chain if the endpoint allows that
/// at once, or else from `start`. Returns the block at which it began.
async fn scan(
    contract: Contract<'_>,
    topic: B256,
    start: Block,
    head: Block,
    found: &mut Vec<Address>,
) -> Result<Block> {
    let filter = contract.filter(vec![topic]);
    let (mut first, mut from, mut width) = (0, 0, head as u64 + 1);
    while from <= head {
        let to = head.min(from + width as Block - 1);
        match contract.client.logs(&filter, from..=to, Witness::Height).await {
            Ok(fetched) => {
                for log in &fetched.logs {
                    // ZeppelinOS does not index the address.
                    found.extend(address_in(log.topics().get(1).map_or(log.data(), |word| &word[..])));
                }
                from = to + 1;
            }
            Err(_) if from < start => (first, from) = (start, start),
            Err(Error::Narrow { blocks, .. }) if from < to => {
                let refused = (to - from + 1) as u64;
                width = blocks.filter(|blocks| (1..refused).contains(blocks)).unwrap_or(refused / 2);
                if (head - from) as u64 / width > MAX_LOG_REQUESTS {
                    return Err(Error::Unavailable(format!("logs can be read only {width} blocks at a time")));
                }
            }
            Err(cause) => return Err(cause),
        }
    }
    Ok(first)
}

async fn patiently<T>(work: impl Future<Output = Result<T>>) -> std::result::Result<T, String> {
    match tokio::time::timeout(PATIENCE, work).await {
        Ok(outcome) => outcome.map_err(|cause| cause.to_string()),
        Err(_) => Err(format!("the search took more than {PATIENCE:?}")),
    }
}

/// The low 20 bytes of the first word, unless they are zero.
fn address_in(bytes: &[u8]) -> Option<Address> {
    let address = Address::from_word(B256::left_padding_from(&bytes[..bytes.len().min(32)]));
    (!address.is_zero()).then_some(address)
}
