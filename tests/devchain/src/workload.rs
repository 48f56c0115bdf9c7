//! Logs that look like mainnet's, from a seed.

use std::sync::LazyLock;

use alloy_primitives::{Address, B256, U256, keccak256};

use crate::{Chain, Log};

pub const TOKEN: Address = alloy_primitives::address!("a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a001");
pub const FACTORY: Address = alloy_primitives::address!("fafafafafafafafafafafafafafafafafafafa02");

pub const TRANSFER: &str = "Transfer(address indexed from, address indexed to, uint256 value)";
pub const PAIR_CREATED: &str =
    "PairCreated(address indexed token0, address indexed token1, address pair, uint256 count)";
pub const SWAP: &str = "Swap(address indexed sender, uint256 amount0In, uint256 amount1In, uint256 amount0Out, uint256 amount1Out, address indexed to)";

const HOLDERS: u64 = 10_000;

static TOPICS: LazyLock<[B256; 3]> = LazyLock::new(|| {
    [TRANSFER, PAIR_CREATED, SWAP]
        .map(|event| alloy_json_abi::Event::parse(event).expect("the declaration is valid").selector())
});

/// The `n`th of some addresses that look random.
pub fn account(n: u64) -> Address {
    Address::from_word(keccak256(n.to_be_bytes()))
}

pub struct Workload {
    rng: fastrand::Rng,
    holders: Vec<B256>,
    pairs: Vec<Address>,
    /// The sum of all the amounts so far: `value` of transfers, and `amount0In` of true swaps.
    pub total: u128,
    pub events: u64,
}

impl Workload {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            holders: (0..HOLDERS).map(|n| account(n).into_word()).collect(),
            pairs: Vec::new(),
            total: 0,
            events: 0,
        }
    }

    /// WETH, USDC and USDT have three transactions to four transfers, and amounts of 40 bits on average.
    pub fn transfers(&mut self, token: Address, count: usize) -> Vec<Log> {
        let transfer = |position: u64| {
            let topics = vec![TOPICS[0], self.holder(), self.holder()];
            let value = self.amount();
            (self.total, self.events) = (self.total + u128::from(value), self.events + 1);
            Log {
                address: token,
                topics,
                data: word(value).to_vec(),
                tx_index: Some(position * 3 / 4),
                log_index: None,
            }
        };
        (0..count as u64).map(transfer).collect()
    }

    pub fn mine_transfers(&mut self, chain: &Chain, blocks: usize, per_block: usize) {
        for _ in 0..blocks {
            chain.mine(&self.transfers(TOKEN, per_block));
        }
    }

    pub fn create_pair(&mut self) -> Log {
        let pair = account(HOLDERS + self.pairs.len() as u64);
        self.pairs.push(pair);
        let data = [pair.into_word(), word(self.pairs.len() as u64)].concat();
        Log { address: FACTORY, topics: vec![TOPICS[1], self.holder(), self.holder()], data, ..Log::default() }
    }

    /// A swap of a pair, or one time in five of a contract that only looks like one.
    pub fn swap(&mut self) -> Log {
        let (amount, is_true) = (self.amount(), self.rng.u8(..5) > 0 && !self.pairs.is_empty());
        let address =
            if is_true { self.pairs[self.rng.usize(..self.pairs.len())] } else { Address::from_word(self.holder()) };
        (self.total, self.events) =
            (self.total + u128::from(amount) * u128::from(is_true), self.events + u64::from(is_true));
        let data = [amount, 0, 0, self.amount()].map(word).concat();
        Log { address, topics: vec![TOPICS[2], self.holder(), self.holder()], data, ..Log::default() }
    }

    fn holder(&mut self) -> B256 {
        self.holders[self.rng.usize(..self.holders.len())]
    }

    fn amount(&mut self) -> u64 {
        self.rng.u64(..) >> self.rng.u8(..48)
    }
}

fn word(value: u64) -> B256 {
    U256::from(value).into()
}
