//! A block, with more of it than following the chain needs.

use alloy_primitives::{Address, B256, U256};

use crate::Header;

/// A number that the chain does not have is 0.
#[derive(Clone, Debug)]
pub struct Body {
    pub header: Header,
    pub miner: Address,
    pub gas_used: i64,
    pub gas_limit: U256,
    pub base_fee_per_gas: U256,
    pub size: i64,
    pub l1_block_number: i64,
    pub transaction_count: usize,
    /// Empty unless they were asked for.
    pub transactions: Vec<Transaction>,
}

#[derive(Clone, Debug)]
pub struct Transaction {
    pub hash: B256,
    pub index: i64,
    /// Some chains have system transactions that name none.
    pub from: Option<Address>,
    pub to: Option<Address>,
    pub input: Vec<u8>,
}
