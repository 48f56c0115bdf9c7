//! The ABI of a contract, merged with those of its implementations.

use std::collections::HashSet;

use alloy_primitives::Address;
use nuthatch_model::Block;
use serde_json::{Value, json};

use crate::contract::Contract;
use crate::explorer::Explorers;
use crate::proxy::Proxy;
use crate::{Chain, Error, ErrorKind, Services};

const MAX_IMPLEMENTATIONS: usize = 64;
const MAX_ENTRIES: usize = 20_000;

const WAY_OUT: &str = "Give the ABI yourself, as in abi => '[\"event Transfer(address indexed from, address \
    indexed to, uint256 value)\"]'. That needs no outside service.";

/// The text of an ABI that the caller gave: a list, an artifact that has one, or either in a string.
pub(crate) fn given(abi: &Value) -> String {
    abi.as_str().map_or_else(|| format!("{:#}\n", abi.get("abi").unwrap_or(abi)), str::to_owned)
}

/// It has two steps, because the first may find the block from which the second looks for upgrades.
pub(crate) struct Search<'a> {
    pub deployment: Option<Block>,
    address: Address,
    explorers: Explorers,
    proxy: Proxy<'a>,
    /// Implementations that only a service knows of, such as a diamond's.
    reported: Vec<Address>,
    merged: Merged,
}

impl<'a> Search<'a> {
    /// Gets the ABI of the code that runs now, without which the nest would be of no use.
    pub async fn begin(
        services: &Services,
        chain: &Chain,
        contract: Contract<'a>,
        code: &[u8],
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let address = contract.address;
        let proxy = Proxy::detect(contract, code).await.map_err(|cause| Error::unreachable(chain, &cause))?;
        let (mut explorers, mut merged) = (Explorers::new(services, chain.id), Merged::default());
        let missing = |what: String, answers: Vec<String>| {
            Error::new(ErrorKind::NotFound, format!("could not find the ABI of {what}"), WAY_OUT)
                .detail(answers.join("\n"))
        };
        for &implementation in &proxy.current {
            let what = format!("{implementation}, the implementation behind {address}");
            let found = explorers.find(implementation).await.map_err(|answers| missing(what.clone(), answers))?;
            notes.push(format!("{:?} has the ABI of {what}", found.source));
            merged.add(found.abi);
        }
        let (deployment, reported) = match explorers.find(address).await {
            Ok(found) => {
                notes.push(format!("{:?} has the ABI of {address}", found.source));
                merged.add(found.abi);
                (found.deployment, found.implementations)
            }
            Err(answers) if proxy.current.is_empty() => return Err(missing(address.to_string(), answers)),
            Err(answers) => {
                notes.push(format!("the proxy's own events are left out, for lack of an ABI: {}", answers.join("; ")));
                (None, Vec::new())
            }
        };
        Ok(Self { deployment, address, explorers, proxy, reported, merged })
    }

    /// Adds the other implementations since block `start`, and returns the text of the whole.
    pub async fn finish(self, start: Block, head: Block, notes: &mut Vec<String>) -> Result<String, Error> {
        let Self { address, mut explorers, proxy, reported, mut merged, .. } = self;
        let mut seen: HashSet<Address> = proxy.current.iter().copied().chain([address, Address::ZERO]).collect();
        let (past, doubt) = proxy.history(start, head).await;
        notes.extend(doubt.map(|cause| format!("past implementations and their events may be missing: {cause}")));
        let others: Vec<_> =
            reported.into_iter().chain(past.into_iter().rev()).filter(|&other| seen.insert(other)).collect();
        if others.len() > MAX_IMPLEMENTATIONS {
            notes.push(format!("only {MAX_IMPLEMENTATIONS} of {} other implementations were looked up", others.len()));
        }
        for other in others.into_iter().take(MAX_IMPLEMENTATIONS) {
            match explorers.find(other).await {
                Ok(found) => {
                    notes.push(format!("{:?} has the ABI of {other}, another implementation", found.source));
                    merged.add(found.abi);
                }
                Err(answers) => notes.push(format!(
                    "events that only implementation {other} has are left out, for lack of an ABI: {}",
                    answers.join("; ")
                )),
            }
        }
        merged.text(address)
    }
}

/// Events and functions, each once. The first of each decides the names of its parameters.
#[derive(Default)]
struct Merged {
    shapes: HashSet<String>,
    entries: Vec<String>,
    has_events: bool,
}

impl Merged {
    fn add(&mut self, abi: Vec<Value>) {
        for entry in abi.iter().filter(|entry| entry["type"] == "event" || entry["type"] == "function") {
            let is_anonymous = entry["anonymous"] == true;
            let shape = json!([entry["type"], entry["name"], is_anonymous, shape(&entry["inputs"])]);
            if self.entries.len() <= MAX_ENTRIES && self.shapes.insert(shape.to_string()) {
                self.has_events |= entry["type"] == "event" && !is_anonymous;
                self.entries.push(entry.to_string());
            }
        }
    }

    fn text(&self, address: Address) -> Result<String, Error> {
        let problem = if self.entries.len() > MAX_ENTRIES {
            format!("more than {MAX_ENTRIES} entries")
        } else if self.has_events {
            return Ok(format!("[\n  {}\n]\n", self.entries.join(",\n  ")));
        } else {
            "no events".to_owned()
        };
        Err(Error::new(ErrorKind::Invalid, format!("the ABI that was found for {address} has {problem}"), WAY_OUT))
    }
}

/// Parameters without their names. The JSON parser has bounded their depth.
fn shape(params: &Value) -> Value {
    let one = |param: &Value| json!([param["type"], param["indexed"] == true, shape(&param["components"])]);
    params.as_array().into_iter().flatten().map(one).collect()
}
