//! The blocks. Only those with logs are stored, so a chain can be millions of blocks long, and each
//! log is rendered as JSON when it is mined, so serving it costs next to nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use alloy_dyn_abi::{DynSolValue, Specifier};
use alloy_primitives::{Address, B256, keccak256};
use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::watch;

const GENESIS_TIME: u64 = 1_700_000_000;
const BLOCK_SECONDS: u64 = 12;

const HEADERS_FILE: &str = "headers.jsonl.gz";
const LOGS_FILE: &str = "logs.jsonl.gz";

#[derive(Clone, Debug, Default)]
pub struct Log {
    pub address: Address,
    pub topics: Vec<B256>,
    pub data: Vec<u8>,
    /// Its transaction's index, and its own index. By default both count up through the block.
    pub tx_index: Option<u64>,
    pub log_index: Option<u64>,
}

impl Log {
    /// An event such as `Paid(address indexed to, uint256 value)`, with values as Foundry reads them.
    pub fn event(address: Address, declaration: &str, values: &[&str]) -> Self {
        let event = alloy_json_abi::Event::parse(declaration).expect("the declaration is valid");
        let (mut topics, mut body) = (vec![event.selector()], Vec::new());
        for (input, value) in event.inputs.iter().zip(values) {
            let value =
                input.resolve().and_then(|ty| ty.coerce_str(value)).expect("the value has the parameter's type");
            if input.indexed {
                topics.push(value.as_word().unwrap_or_else(|| keccak256(value.abi_encode_packed())));
            } else {
                body.push(value);
            }
        }
        Self { address, topics, data: DynSolValue::Tuple(body).abi_encode_params(), ..Self::default() }
    }
}

/// The logs of one block, as JSON objects that each begin with a comma.
pub struct Mined {
    pub(crate) text: Bytes,
    pub(crate) logs: Vec<(Address, Option<B256>, Range<usize>)>,
    /// The distinct contracts and events, which are few in the blocks where speed matters.
    pub(crate) kinds: Vec<(Address, Option<B256>)>,
}

impl Mined {
    fn new(logs: impl Iterator<Item = (Address, Option<B256>, String)>) -> Self {
        let (mut text, mut index) = (String::new(), Vec::new());
        for (address, topic, json) in logs {
            index.push((address, topic, text.len()..text.len() + 1 + json.len()));
            text.extend([",", &json]);
        }
        let kinds: BTreeSet<_> = index.iter().map(|log| (log.0, log.1)).collect();
        Self { text: text.into_boxed_str().into_boxed_bytes().into(), logs: index, kinds: kinds.into_iter().collect() }
    }

    /// The logs as a node would return them.
    pub fn parsed(&self) -> Vec<Value> {
        self.logs
            .iter()
            .map(|log| serde_json::from_slice(&self.text[log.2.start + 1..log.2.end]).expect("it was rendered as JSON"))
            .collect()
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub head: u64,
    pub blocks: BTreeMap<u64, Arc<Mined>>,
    /// From which height on each branch's hashes apply.
    forks: BTreeMap<u64, u64>,
    branches: u64,
    skipped: BTreeSet<u64>,
    recorded: HashMap<u64, (B256, u64)>,
    has_log_timestamps: bool,
}

impl State {
    pub fn hash(&self, number: u64) -> B256 {
        let branch = self.forks.range(..=number).next_back().map_or(0, |fork| *fork.1);
        let mut hash = keccak256([number.to_be_bytes(), branch.to_be_bytes()].concat());
        hash[24..].copy_from_slice(&number.to_be_bytes());
        self.recorded.get(&number).map_or(hash, |header| header.0)
    }

    pub fn number_of(&self, hash: B256) -> Option<u64> {
        let made = u64::from_be_bytes(*hash.last_chunk().expect("a hash has 32 bytes"));
        self.recorded.keys().copied().chain([made]).find(|&number| number <= self.head && self.hash(number) == hash)
    }

    fn timestamp(&self, number: u64) -> u64 {
        self.recorded.get(&number).map_or(GENESIS_TIME + BLOCK_SECONDS * number, |header| header.1)
    }

    /// The highest block that exists at or below a height.
    pub fn at_or_below(&self, number: u64) -> u64 {
        (0..=number).rev().find(|number| !self.skipped.contains(number)).unwrap_or(0)
    }

    pub fn header(&self, number: u64) -> Value {
        if self.skipped.contains(&number) {
            return Value::Null;
        }
        let (hex, zero) = (|n: u64| format!("{n:#x}"), B256::ZERO);
        let parent = number.checked_sub(1).map_or(zero, |below| self.hash(self.at_or_below(below)));
        let bloom = if self.blocks.contains_key(&number) { "ff" } else { "00" }.repeat(256);
        json!({
            "number": hex(number), "hash": self.hash(number), "parentHash": parent, "timestamp": hex(self.timestamp(number)),
            "logsBloom": format!("0x{bloom}"), "miner": Address::ZERO, "nonce": "0x0000000000000000", "difficulty": "0x0",
            "extraData": "0x", "gasLimit": "0x1c9c380", "gasUsed": "0x0", "baseFeePerGas": "0x1", "size": "0x200", "mixHash": zero,
            "sha3Uncles": zero, "stateRoot": zero, "receiptsRoot": zero, "transactionsRoot": zero, "transactions": [], "uncles": [],
        })
    }

    fn mine(&mut self, logs: &[Log]) {
        self.head += 1;
        let (number, hash) = (self.head, self.hash(self.head));
        let timestamp = if self.has_log_timestamps {
            format!(r#","blockTimestamp":"{:#x}""#, self.timestamp(number))
        } else {
            String::new()
        };
        let render = |(position, log): (u64, &Log)| {
            let (tx_index, log_index) = (log.tx_index.unwrap_or(position), log.log_index.unwrap_or(position));
            let topics: Vec<_> = log.topics.iter().map(|topic| format!("\"{topic}\"")).collect();
            let json = format!(
                r#"{{"address":"{:#x}","topics":[{}],"data":"0x{}","blockNumber":"{number:#x}","transactionHash":"{}","transactionIndex":"{tx_index:#x}","blockHash":"{hash}"{timestamp},"logIndex":"{log_index:#x}","removed":false}}"#,
                log.address,
                topics.join(","),
                const_hex::encode(&log.data),
                keccak256([&hash[..], &tx_index.to_be_bytes()].concat()),
            );
            (log.address, log.topics.first().copied(), json)
        };
        if !logs.is_empty() {
            self.blocks.insert(number, Arc::new(Mined::new((0..).zip(logs).map(render))));
        }
    }
}

#[derive(Clone)]
pub struct Chain {
    pub id: u64,
    state: Arc<RwLock<State>>,
    pub(crate) heads: watch::Sender<u64>,
}

impl Chain {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            state: Arc::new(RwLock::new(State { has_log_timestamps: true, ..State::default() })),
            heads: watch::Sender::new(0),
        }
    }

    /// Makes the logs that are mined from now on lack `blockTimestamp`, as those of older nodes do.
    pub fn without_log_timestamps(self) -> Self {
        self.change(|state| state.has_log_timestamps = false);
        self
    }

    /// Makes the chain as long as the highest of `headers`, and gives those blocks their hashes and timestamps.
    pub fn with_headers(self, headers: &[Value]) -> Self {
        self.change(|state| {
            for header in headers {
                let (number, hash) = (quantity(&header["number"]), parse(&header["hash"]).expect("a hash"));
                state.head = state.head.max(number);
                state.recorded.insert(number, (hash, quantity(&header["timestamp"])));
            }
        });
        self
    }

    /// A chain with the blocks in `logs.jsonl.gz` and `headers.jsonl.gz`. All others are empty.
    pub fn replay(id: u64, directory: &Path) -> Self {
        let lines = |name: &str| {
            let file = std::fs::File::open(directory.join(name)).expect("the recording can be read");
            let lines = BufReader::new(flate2::read::GzDecoder::new(file)).lines().map_while(Result::ok);
            lines.map(|line| serde_json::from_str::<Value>(&line).expect("each line is JSON")).collect::<Vec<_>>()
        };
        let chain = Self::new(id).with_headers(&lines(HEADERS_FILE));
        chain.change(|state| {
            for logs in lines(LOGS_FILE).chunk_by(|a, b| a["blockNumber"] == b["blockNumber"]) {
                let indexed = logs.iter().map(|log| {
                    (parse(&log["address"]).expect("an address"), parse(&log["topics"][0]), log.to_string())
                });
                state.blocks.insert(quantity(&logs[0]["blockNumber"]), Arc::new(Mined::new(indexed)));
            }
        });
        chain
    }

    /// Writes the files that [`Chain::replay`] reads.
    pub fn record(&self, directory: &Path) -> std::io::Result<()> {
        let headers = (0..=self.head()).map(|number| self.read().header(number)).collect();
        for (name, lines) in [(HEADERS_FILE, headers), (LOGS_FILE, self.logs(0..=self.head()))] {
            let file = std::fs::File::create(directory.join(name))?;
            let mut encoder = flate2::write::GzEncoder::new(file, flate2::Compression::best());
            lines.iter().try_for_each(|line| writeln!(encoder, "{line}"))?;
            encoder.finish()?;
        }
        Ok(())
    }

    pub fn head(&self) -> u64 {
        self.read().head
    }

    /// Mines one block, and returns its number.
    pub fn mine(&self, logs: &[Log]) -> u64 {
        self.change(|state| state.mine(logs))
    }

    pub fn mine_empty(&self, blocks: u64) -> u64 {
        self.change(|state| state.head += blocks)
    }

    /// Leaves a height without a block, as Filecoin does, and mines one after it.
    pub fn skip_height(&self, logs: &[Log]) -> u64 {
        self.change(|state| {
            state.head += 1;
            state.skipped.insert(state.head);
            state.mine(logs);
        })
    }

    /// Replaces the last `depth` blocks with others, all at once.
    pub fn reorg(&self, depth: u64, blocks: &[Vec<Log>]) -> u64 {
        self.change(|state| {
            state.head -= depth;
            let first = state.head + 1;
            state.blocks.split_off(&first);
            state.skipped.split_off(&first);
            state.recorded.retain(|&number, _| number < first);
            state.forks.split_off(&first);
            state.branches += 1;
            state.forks.insert(first, state.branches);
            blocks.iter().for_each(|logs| state.mine(logs));
        })
    }

    /// Frees the logs that have been mined so far, whose blocks are then served as empty.
    pub fn forget_logs(&self) {
        self.change(|state| state.blocks.clear());
    }

    /// The canonical logs of some blocks.
    pub fn logs(&self, blocks: RangeInclusive<u64>) -> Vec<Value> {
        self.read().blocks.range(blocks).flat_map(|(_, block)| block.parsed()).collect()
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().expect("no holder panics")
    }

    fn change(&self, change: impl FnOnce(&mut State)) -> u64 {
        let mut state = self.state.write().expect("no holder panics");
        change(&mut state);
        self.heads.send_replace(state.head);
        state.head
    }
}

pub(crate) fn parse<T: std::str::FromStr>(value: &Value) -> Option<T> {
    value.as_str()?.parse().ok()
}

pub(crate) fn quantity(value: &Value) -> u64 {
    value.as_str().and_then(|hex| u64::from_str_radix(hex.trim_start_matches("0x"), 16).ok()).unwrap_or(0)
}
