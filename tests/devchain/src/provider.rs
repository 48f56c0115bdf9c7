//! Answers JSON-RPC from a chain, with a provider's limits and faults.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use alloy_primitives::{Address, B256};
use bytes::Bytes;
use serde_json::{Value, json};

use crate::chain::{State, parse, quantity};
use crate::{Chain, state};

#[derive(Clone, Debug, Default)]
pub struct Behaviour {
    pub max_range: Option<u64>,
    pub max_results: Option<usize>,
    pub max_addresses: Option<usize>,
    pub max_batch: Option<usize>,
    pub needs_address: bool,
    /// Refusals say nothing of their reason.
    pub is_vague: bool,
    pub requests_per_second: Option<usize>,
    pub latency: Duration,
    pub gzip: bool,
    pub chain_id: Option<u64>,
    /// How far its `finalized` block is behind the head. With none, it has no such tag.
    pub finalized_depth: Option<u64>,
    /// Logs below this block are refused.
    pub pruned_below: u64,
    /// Logs below this block are left out without a word.
    pub forgets_below: u64,
    /// Logs past this many are left out without a word.
    pub truncates_at: Option<usize>,
    /// The share of requests that reach a backend which is behind, and by how many blocks.
    pub lag: (f64, u64),
    /// The share of replies that lack the logs of the newest blocks, and how many those are.
    pub unindexed: (f64, u64),
    /// The share of requests that fail.
    pub failures: f64,
    /// Logs come out of order, twice, removed and unasked for, and batches come reversed.
    pub is_sloppy: bool,
    /// On a socket, a notice comes before each so many replies.
    pub stray_every: Option<usize>,
    /// Requests without addresses reach a backend that gives logs other indexes.
    pub renumbers_addressless: bool,
    /// Receipts have no logs.
    pub has_bare_receipts: bool,
    /// Blocks list a transaction for each that their logs name, and have an L1 block number.
    pub has_transactions: bool,
    /// The block of a call must be given by its number.
    pub refuses_call_by_hash: bool,
    /// Calls below this block return nothing without a word, and only the code there is refused.
    pub forgets_state_below: u64,
    /// The status and body that every request gets.
    pub outage: Option<(u16, String)>,
    /// The status and body that the next requests for logs get, one each.
    pub script: VecDeque<(u16, String)>,
}

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    /// A batch is one request and several calls.
    pub requests: usize,
    pub calls: HashMap<String, usize>,
    /// The blocks whose headers were asked for by number.
    pub headers: HashSet<u64>,
    pub addressless: usize,
    /// The first block that each address's logs were asked for.
    pub asked_from: HashMap<Address, u64>,
    /// The first block of each range whose logs were asked for.
    pub range_starts: BTreeSet<u64>,
    pub first_logs_at: Option<Instant>,
    /// The highest head that it has told of, and when it first did.
    pub head_told: Option<(u64, Instant)>,
}

impl Traffic {
    pub fn count(&self, method: &str) -> usize {
        self.calls.get(method).copied().unwrap_or(0)
    }
}

pub(crate) struct Provider {
    pub chain: Chain,
    pub behaviour: Mutex<Behaviour>,
    pub traffic: Mutex<Traffic>,
    pub rng: Mutex<fastrand::Rng>,
    pub recent: Mutex<VecDeque<Instant>>,
}

type Chunks = Vec<Bytes>;

impl Provider {
    /// The status and the pieces of the body.
    pub fn answer(&self, request: &[u8]) -> (u16, Chunks) {
        let request: Value = serde_json::from_slice(request).unwrap_or_default();
        let calls = request.as_array().map_or(std::slice::from_ref(&request), Vec::as_slice);
        self.record(calls);
        let wants_logs = calls.iter().any(|call| call["method"] == "eth_getLogs");
        let (scripted, behaviour) = {
            let mut behaviour = self.behaviour.lock().expect("no holder panics");
            (behaviour.script.pop_front_if(|_| wants_logs), behaviour.clone())
        };
        let refuse = |status, message: &str| (status, vec![failure(&Value::Null, message)]);
        if let Some((status, body)) = scripted.or(behaviour.outage.clone()) {
            return (status, vec![body.into()]);
        } else if behaviour.requests_per_second.is_some_and(|rate| self.is_over(rate)) {
            return refuse(429, "rate limit exceeded");
        } else if self.happens(behaviour.failures) {
            return (503, vec!["<html>Service Unavailable</html>".into()]);
        } else if request.is_array() && behaviour.max_batch.is_some_and(|most| calls.len() > most) {
            return refuse(200, if behaviour.is_vague { "no" } else { "batch too large" });
        }
        let state = self.chain.read();
        let head = state.at_or_below(state.head.saturating_sub(if self.happens(behaviour.lag.0) {
            behaviour.lag.1
        } else {
            0
        }));
        let backend = Backend { provider: self, behaviour: &behaviour, state: &state, head };
        let mut replies: Vec<Chunks> = calls.iter().map(|call| backend.reply(call)).collect();
        if !request.is_array() {
            return (200, replies.remove(0));
        } else if behaviour.is_sloppy {
            replies.reverse();
        }
        (200, [vec!["[".into()], replies.join(&Bytes::from(",")), vec!["]".into()]].concat())
    }

    fn record(&self, calls: &[Value]) {
        let mut traffic = self.traffic.lock().expect("no holder panics");
        traffic.requests += 1;
        for call in calls {
            let (method, first) = (call["method"].as_str().unwrap_or(""), &call["params"][0]);
            *traffic.calls.entry(method.to_owned()).or_default() += 1;
            if method == "eth_getLogs" {
                traffic.first_logs_at.get_or_insert_with(Instant::now);
                traffic.range_starts.extend(first.get("fromBlock").map(quantity));
                traffic.addressless += usize::from(first["address"].is_null());
                for address in first["address"].as_array().into_iter().flatten().filter_map(parse) {
                    let from = first["fromBlock"].as_str().map_or(u64::MAX, |_| quantity(&first["fromBlock"]));
                    traffic.asked_from.entry(address).and_modify(|known| *known = from.min(*known)).or_insert(from);
                }
            } else if method == "eth_getBlockByNumber" && first.as_str().is_some_and(|tag| tag.starts_with("0x")) {
                traffic.headers.insert(quantity(first));
            }
        }
    }

    fn is_over(&self, rate: usize) -> bool {
        let mut recent = self.recent.lock().expect("no holder panics");
        recent.retain(|at| at.elapsed() < Duration::from_secs(1));
        let is_over = recent.len() >= rate;
        recent.extend((!is_over).then(Instant::now));
        is_over
    }

    fn happens(&self, share: f64) -> bool {
        share > 0.0 && self.rng.lock().expect("no holder panics").f64() < share
    }
}

fn failure(id: &Value, message: &str) -> Bytes {
    json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32000, "message": message}}).to_string().into()
}

/// The node that serves one request.
struct Backend<'a> {
    provider: &'a Provider,
    behaviour: &'a Behaviour,
    state: &'a State,
    head: u64,
}

impl Backend<'_> {
    fn reply(&self, call: &Value) -> Chunks {
        let (plain, first) = (|value: Value| Ok(vec![value.to_string().into()]), &call["params"][0]);
        let result = match call["method"].as_str().unwrap_or("") {
            "eth_chainId" => plain(json!(format!("{:#x}", self.behaviour.chain_id.unwrap_or(self.provider.chain.id)))),
            "eth_blockNumber" => plain(json!(format!("{:#x}", self.head))),
            "eth_getBlockByNumber" if self.behaviour.has_transactions => self
                .header(first)
                .map(|header| state::fill(self.state, header, call["params"][1] == true))
                .and_then(plain),
            "eth_getBlockByNumber" => self.header(first).and_then(plain),
            "eth_call" => match self.pinned(&call["params"][1]) {
                Ok(block) if block < self.behaviour.forgets_state_below => plain(json!("0x")),
                block => block.and_then(|block| state::call(first, self.state.hash(block))).and_then(plain),
            },
            "eth_getCode" => match self.pinned(&call["params"][1]) {
                Ok(block) if block < self.behaviour.forgets_state_below => Err("missing trie node".to_owned()),
                block => block.map(|_| state::code(first)).and_then(plain),
            },
            "eth_getBlockByHash" => plain(
                parse(first)
                    .and_then(|hash| self.state.number_of(hash))
                    .map_or(Value::Null, |number| self.state.header(number)),
            ),
            "eth_getLogs" => self.logs(first),
            "eth_getBlockReceipts" if quantity(first) > self.head => Err("header not found".to_owned()),
            "eth_getBlockReceipts" if self.behaviour.has_bare_receipts => plain(json!([{"logs": []}])),
            "eth_getBlockReceipts" => plain(
                json!([{"logs": self.state.blocks.get(&quantity(first)).map(|block| block.parsed()).unwrap_or_default()}]),
            ),
            "eth_subscribe" => plain(json!("0x1")),
            other => Err(format!("the method {other} does not exist")),
        };
        match result {
            Ok(result) => {
                [vec![format!(r#"{{"jsonrpc":"2.0","id":{},"result":"#, call["id"]).into()], result, vec!["}".into()]]
                    .concat()
            }
            Err(message) => vec![failure(&call["id"], &message)],
        }
    }

    fn header(&self, tag: &Value) -> Result<Value, String> {
        let number = match tag.as_str() {
            Some("latest") => {
                let told = &mut self.provider.traffic.lock().expect("no holder panics").head_told;
                *told = told.filter(|told| told.0 >= self.head).or(Some((self.head, Instant::now())));
                self.head
            }
            Some("finalized" | "safe") => self.state.at_or_below(
                self.head.saturating_sub(self.behaviour.finalized_depth.ok_or("finalized block not found")?),
            ),
            _ => quantity(tag),
        };
        Ok(if number > self.head { Value::Null } else { self.state.header(number) })
    }

    /// The block that a request for state names.
    fn pinned(&self, block: &Value) -> Result<u64, String> {
        let number = match parse(&block["blockHash"]) {
            Some(_) if self.behaviour.refuses_call_by_hash => return Err("invalid argument 1".to_owned()),
            Some(hash) => self.state.number_of(hash),
            None => Some(quantity(block)),
        };
        number.filter(|&number| number <= self.head).ok_or_else(|| "header not found".to_owned())
    }

    fn logs(&self, filter: &Value) -> Result<Chunks, String> {
        fn set<T: std::str::FromStr + Eq + std::hash::Hash>(value: &Value) -> Option<foldhash::HashSet<T>> {
            (!value.is_null()).then(|| {
                value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(parse).collect()
            })
        }
        let behaviour = self.behaviour;
        let (addresses, topics) = (set::<Address>(&filter["address"]), set::<B256>(&filter["topics"][0]));
        let (from, to) = match parse(&filter["blockHash"]) {
            Some(hash) => self
                .state
                .number_of(hash)
                .filter(|&number| number <= self.head)
                .map(|number| (number, number))
                .ok_or("unknown block")?,
            None => (quantity(&filter["fromBlock"]), quantity(&filter["toBlock"])),
        };
        let refuse = |message: String| Err(if behaviour.is_vague { "no".to_owned() } else { message });
        if let Some(most) = behaviour.max_range.filter(|&most| to - from >= most) {
            return refuse(format!("query exceeds max block range {most}"));
        } else if addresses
            .as_ref()
            .zip(behaviour.max_addresses)
            .is_some_and(|(addresses, most)| addresses.len() > most)
        {
            return refuse("too many addresses".to_owned());
        } else if addresses.is_none() && behaviour.needs_address {
            return refuse("please specify an address".to_owned());
        } else if from < behaviour.pruned_below {
            return Err("pruned history unavailable".to_owned());
        }
        let wanted = |address: &Address, topic: &Option<B256>| {
            let is_stray = behaviour.is_sloppy && behaviour.max_results.or(behaviour.truncates_at).is_none();
            (is_stray || addresses.as_ref().is_none_or(|set| set.contains(address)))
                && topics.as_ref().is_none_or(|set| topic.is_some_and(|topic| set.contains(&topic)))
        };
        let visible = self.head.min(self.state.head.saturating_sub(if self.provider.happens(behaviour.unindexed.0) {
            behaviour.unindexed.1
        } else {
            0
        }));
        let is_plain = !behaviour.is_sloppy && behaviour.truncates_at.is_none();
        let (mut chunks, mut count) = (Vec::new(), 0);
        for (_, block) in self
            .state
            .blocks
            .range(from.max(behaviour.forgets_below)..)
            .take_while(|(number, _)| **number <= to.min(visible))
        {
            if is_plain && block.kinds.iter().all(|kind| wanted(&kind.0, &kind.1)) {
                count += block.logs.len();
                chunks.push(block.text.clone());
            } else {
                // Neighbours go as one piece, unless they are to be cut or shuffled.
                let mut runs = Vec::<Range<usize>>::new();
                for (.., text) in block.logs.iter().filter(|log| wanted(&log.0, &log.1)) {
                    count += 1;
                    let start =
                        runs.pop_if(|run| is_plain && run.end == text.start).map_or(text.start, |run| run.start);
                    runs.push(start..text.end);
                }
                chunks.extend(runs.into_iter().map(|run| block.text.slice(run)));
            }
            if let Some(most) = behaviour.max_results.filter(|&most| count > most) {
                return refuse(format!("query returned more than {most} results"));
            }
        }
        chunks.truncate(behaviour.truncates_at.unwrap_or(usize::MAX));
        if let Some(first) = chunks.first().filter(|_| behaviour.is_sloppy).cloned() {
            let removed = String::from_utf8_lossy(&first)
                .replace("\"removed\":false", "\"removed\":true")
                .replace("\"logIndex\":\"0x", "\"logIndex\":\"0x7");
            chunks.extend([first, removed.into()]);
            self.provider.rng.lock().expect("no holder panics").shuffle(&mut chunks);
        }
        for chunk in chunks.iter_mut().filter(|_| behaviour.renumbers_addressless && addresses.is_none()) {
            *chunk = String::from_utf8_lossy(chunk).replace("\"logIndex\":\"0x", "\"logIndex\":\"0x7").into();
        }
        if let Some(first) = chunks.first_mut() {
            *first = first.slice(1..);
        }
        Ok([vec!["[".into()], chunks, vec!["]".into()]].concat())
    }
}
