//! The chains that are known by name, and what is safe to assume of any other.

use std::time::Duration;

use nuthatch_model::Block;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finality {
    Depth(Block),
    /// The node's block of this tag, or `fallback` behind the head if the node has no usable one.
    Tag {
        tag: &'static str,
        fallback: Block,
    },
}

#[derive(Debug)]
pub struct Chain {
    pub names: &'static [&'static str],
    pub id: i64,
    finality: Finality,
    block_ms: u64,
}

const fn tag(fallback: Block) -> Finality {
    Finality::Tag { tag: "finalized", fallback }
}

const KNOWN: [Chain; 9] = [
    Chain { names: &["mainnet", "ethereum", "eth"], id: 1, finality: Finality::Depth(64), block_ms: 12_000 },
    Chain { names: &["arbitrum-one", "arbitrum", "arb", "arb1"], id: 42161, finality: tag(1_800), block_ms: 250 },
    Chain { names: &["base", "base-mainnet", "base-one"], id: 8453, finality: tag(900), block_ms: 2_000 },
    Chain {
        names: &["bsc", "bnb", "binance", "bnb-smart-chain", "bsc-mainnet"],
        id: 56,
        finality: tag(1_000),
        block_ms: 450,
    },
    Chain {
        names: &["polygon", "matic", "polygon-pos", "polygon-mainnet"],
        id: 137,
        finality: tag(1_000),
        block_ms: 1_500,
    },
    Chain { names: &["gnosis", "xdai", "gnosis-chain"], id: 100, finality: tag(200), block_ms: 5_000 },
    Chain { names: &["optimism", "op", "op-mainnet", "optimism-mainnet"], id: 10, finality: tag(900), block_ms: 2_000 },
    Chain { names: &["monad", "monad-mainnet", "mon"], id: 143, finality: Finality::Depth(8), block_ms: 300 },
    Chain {
        names: &["robinhood", "robinhood-chain", "robinhood-mainnet", "rh"],
        id: 4663,
        finality: tag(15_000),
        block_ms: 100,
    },
];

const OTHER: Chain = Chain { names: &[], id: 0, finality: tag(64), block_ms: 1_000 };

impl Chain {
    pub fn named(name: &str) -> Option<&'static Self> {
        KNOWN.iter().find(|chain| chain.names.iter().any(|known| known.eq_ignore_ascii_case(name)))
    }

    pub fn with_id(id: i64) -> &'static Self {
        KNOWN.iter().find(|chain| chain.id == id).unwrap_or(&OTHER)
    }

    /// Reads an operator's setting, or gives the chain's default for none.
    pub fn finality(&self, setting: Option<&str>) -> Option<Finality> {
        let Some(setting) = setting.map(str::trim) else { return Some(self.finality) };
        let (Finality::Depth(fallback) | Finality::Tag { fallback, .. }) = self.finality;
        match ["finalized", "safe"].into_iter().find(|tag| tag.eq_ignore_ascii_case(setting)) {
            Some(tag) => Some(Finality::Tag { tag, fallback }),
            None => setting.parse::<u32>().ok().map(|depth| Finality::Depth(depth.into())),
        }
    }

    pub fn poll_interval(&self) -> Duration {
        Duration::from_millis((self.block_ms / 2).clamp(250, 2_000))
    }

    /// About a month of blocks. It decides where segments are cut, so it is part of the format.
    pub fn segment_span(&self) -> Block {
        (2_400_000_000 / self.block_ms) as Block
    }

    /// A chain that is not known may be a test chain that mines only on demand.
    pub fn head_patience(&self) -> Option<Duration> {
        (!self.names.is_empty()).then_some(Duration::from_secs(600))
    }
}
