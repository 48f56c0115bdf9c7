//! A question put to a contract at the end of a block, and its answer.

use alloy_primitives::Address;
use sha2::{Digest, Sha256};

use crate::Checkpoint;

/// Calls sort by their block first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StateCall {
    pub block: Checkpoint,
    pub contract: Address,
    pub calldata: Vec<u8>,
}

/// What the contract did. An endpoint's failure is none of these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Returned {
    Data(Vec<u8>),
    /// It reverted, or the EVM halted.
    Reverted,
    /// The calldata or the result is longer than [`StateCall::MAX_BYTES`].
    Oversized,
}

impl StateCall {
    /// A contract chooses how much it returns. This limit decides rows, so it is part of the format.
    pub const MAX_BYTES: usize = 128 << 10;

    /// Names the question on any node of the chain.
    pub fn content_address(&self, chain_id: i64) -> [u8; 32] {
        let (chain, block) = (chain_id.to_be_bytes(), self.block.number.to_be_bytes());
        let (contract, calldata) =
            (const_hex::encode_prefixed(self.contract), const_hex::encode_prefixed(&self.calldata));
        let parts: [&[u8]; 4] = [&chain, &block, contract.as_bytes(), calldata.as_bytes()];
        Sha256::digest(parts.join(&0x1f_u8)).into()
    }
}
