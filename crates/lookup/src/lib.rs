//! Writes a nest for a contract from its address: finds its chain, its ABI, the implementations
//! behind it and the block to start from.
//!
//! No text that leaves this crate holds more of a URL than its host.

mod abi;
mod contract;
mod draft;
mod explorer;
mod proxy;
mod public;

use std::time::Duration;

use alloy_primitives::Address;
use nuthatch_model::Block;
use nuthatch_rpc::Client;
use serde_json::Value;

pub use public::{BLOCKSCOUT_URL, ETHERSCAN_URL, SOURCIFY_URL, public_endpoint};

use abi::Search;
use contract::Contract;
use draft::Draft;

const DEADLINE: Duration = Duration::from_secs(300);

pub struct Request {
    pub alias: String,
    pub address: String,
    /// The added chains, or the one that was chosen.
    pub chains: Vec<Chain>,
    /// With one, no service is asked.
    pub abi: Option<Value>,
    /// Empty for all.
    pub events: Vec<String>,
    pub start: Start,
    pub services: Services,
}

pub struct Chain {
    pub name: String,
    pub id: i64,
    pub client: Client,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Deployment,
    Block(Block),
    /// This many blocks, ending at the head.
    Recent(Block),
}

/// An empty URL turns its service off.
pub struct Services {
    pub sourcify_url: String,
    pub etherscan_url: String,
    pub etherscan_key: String,
    pub blockscout_url: String,
}

#[derive(Debug)]
pub struct Discovery {
    pub files: Vec<(String, Vec<u8>)>,
    pub chain: String,
    /// What was found and what could not be, for the user to read.
    pub notes: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub detail: String,
    pub hint: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    NotFound,
    Unreachable,
}

pub async fn discover(request: Request) -> Result<Discovery, Error> {
    let late = |_| {
        let message = format!("could not finish the look-up within {DEADLINE:?}");
        Error::new(ErrorKind::Unreachable, message, "Give chain =>, abi => and start_block => to skip it.")
    };
    tokio::time::timeout(DEADLINE, Box::pin(investigate(&request))).await.map_err(late)?
}

async fn investigate(request: &Request) -> Result<Discovery, Error> {
    let address = request.address.trim().parse::<Address>().ok().filter(|address| !address.is_zero());
    let address = address.ok_or_else(|| {
        let message = format!("{:?} is not a contract's address", request.address);
        Error::new(ErrorKind::Invalid, message, "Give 0x and 40 hex digits.")
    })?;
    let mut notes = Vec::new();
    let (chain, code) = contract::locate(request, address, &mut notes).await?;
    let contract = Contract { client: &chain.client, address };
    let head = chain.client.head().await.map_err(|cause| Error::unreachable(chain, &cause))?.number;

    let source = match &request.abi {
        Some(abi) => Source::Given(abi),
        None => Source::Searched(Box::new(Search::begin(&request.services, chain, contract, &code, &mut notes).await?)),
    };
    let start_block = match request.start {
        Start::Block(block) => block,
        Start::Recent(blocks) => (head + 1).saturating_sub(blocks).max(0),
        Start::Deployment => {
            let claimed = if let Source::Searched(search) = &source { search.deployment } else { None };
            contract.deployment(claimed, head).await.unwrap_or_else(|cause| {
                notes.push(format!("could not find the deployment block, which start_block => can give: {cause}"));
                0
            })
        }
    };
    let abi = match source {
        Source::Given(abi) => abi::given(abi),
        Source::Searched(search) => search.finish(start_block.min(head), head, &mut notes).await?,
    };

    let mut draft = Draft { alias: &request.alias, chain, address, start_block, events: &request.events, abi };
    let topics = draft.topics()?;
    if request.start == Start::Deployment && contract.has_logs_before(start_block, topics).await {
        notes.push(format!("{address} has logs from before block {start_block}, where it seemed to be deployed"));
        draft.start_block = 0;
    }
    notes.push(format!("indexing {address} on chain {:?} from block {}", chain.name, draft.start_block));
    Ok(Discovery { files: draft.files(), chain: chain.name.clone(), notes })
}

enum Source<'a> {
    Given(&'a Value),
    Searched(Box<Search<'a>>),
}

impl Error {
    fn new(kind: ErrorKind, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind, message: message.into(), detail: String::new(), hint: hint.into() }
    }

    fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    fn unreachable(chain: &Chain, cause: &nuthatch_rpc::Error) -> Self {
        let message = format!("could not ask chain {:?} about the contract", chain.name);
        let hint = "Check its endpoints with nuthatch.doctor. With abi =>, they need not serve state.";
        Self::new(ErrorKind::Unreachable, message, hint).detail(cause.to_string())
    }
}
