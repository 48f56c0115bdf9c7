//! Asks Sourcify, Etherscan and Blockscout, in that order, for a contract's verified ABI.

use std::time::Duration;

use alloy_primitives::Address;
use nuthatch_model::Block;
use nuthatch_rpc::{Method, Service, ServiceReply};
use serde_json::Value;

use crate::{ETHERSCAN_URL, Services, public};

const DEADLINE: Duration = Duration::from_secs(15);

/// Etherscan's reply holds the source code too.
const MAX_REPLY_BYTES: usize = 8 << 20;

/// The free plans count requests by the second.
const THROTTLE_PAUSE: Duration = Duration::from_secs(1);
const THROTTLE_RETRIES: usize = 2;

const UNVERIFIED: &str = "the contract is not verified";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Sourcify,
    Etherscan,
    Blockscout,
}

pub(crate) struct Verified {
    pub source: Kind,
    pub abi: Vec<Value>,
    pub deployment: Option<Block>,
    /// Those that the service takes it to be a proxy for.
    pub implementations: Vec<Address>,
}

pub(crate) struct Explorers {
    chain_id: i64,
    /// Each service, or why it is not asked.
    services: [(Kind, Result<Service, String>); 3],
}

impl Explorers {
    pub fn new(settings: &Services, chain_id: i64) -> Self {
        let kinds = [Kind::Sourcify, Kind::Etherscan, Kind::Blockscout];
        Self { chain_id, services: kinds.map(|kind| (kind, kind.service(settings, chain_id))) }
    }

    /// An error has what each service answered.
    pub async fn find(&mut self, address: Address) -> Result<Verified, Vec<String>> {
        let mut answers = Vec::new();
        for (kind, state) in &mut self.services {
            let outcome = match state {
                Ok(service) => kind.ask(service, self.chain_id, address).await,
                Err(cause) => Err(cause.clone()),
            };
            let answer = match outcome {
                Ok(Ok(verified)) => return Ok(verified),
                Ok(Err(words)) => words,
                // A service that is down would cost its deadline again for every implementation.
                Err(cause) => {
                    *state = Err(cause.clone());
                    cause
                }
            };
            answers.push(format!("{kind:?}: {answer}"));
        }
        Err(answers)
    }
}

impl Kind {
    fn service(self, settings: &Services, chain_id: i64) -> Result<Service, String> {
        let (setting, url) = match self {
            Self::Sourcify => ("nuthatch.sourcify_url", settings.sourcify_url.trim()),
            Self::Etherscan => ("nuthatch.etherscan_url", settings.etherscan_url.trim()),
            Self::Blockscout => ("nuthatch.blockscout_url", settings.blockscout_url.trim()),
        };
        let key = settings.etherscan_key.trim();
        let url = match self {
            _ if url.is_empty() => return Err(format!("not asked, because {setting} is empty")),
            Self::Etherscan if !key.is_empty() => {
                // As a part of the URL, the key may be a variable and is hidden like any other.
                format!("{url}{}apikey={key}", if url.contains('?') { '&' } else { '?' })
            }
            Self::Etherscan if url == ETHERSCAN_URL.to_string_lossy() => {
                return Err("not asked, because nuthatch.etherscan_key is empty".to_owned());
            }
            Self::Blockscout if url.contains("{instance}") => {
                let unknown = || format!("not asked, because {setting} names no instance for chain {chain_id}");
                url.replace("{instance}", public::blockscout_instance(chain_id).ok_or_else(unknown)?)
            }
            _ => url.to_owned(),
        };
        Service::new(&url.replace("{chain_id}", &chain_id.to_string()), "application/json", MAX_REPLY_BYTES)
            .map_err(|cause| format!("{setting} cannot be used: {cause}"))
    }

    /// The outer error is for a service that gave no reply.
    async fn ask(self, service: &Service, chain_id: i64, address: Address) -> Result<Result<Verified, String>, String> {
        let (chain_id, address) = (chain_id.to_string(), address.to_string());
        let (chain, address) = (chain_id.as_str(), address.as_str());
        let (path, query) = match self {
            Self::Sourcify => (vec!["v2/contract", chain, address], vec![("fields", "abi,deployment,proxyResolution")]),
            Self::Etherscan => (
                Vec::new(),
                vec![("chainid", chain), ("module", "contract"), ("action", "getsourcecode"), ("address", address)],
            ),
            Self::Blockscout => (vec!["api/v2/smart-contracts", address], Vec::new()),
        };
        let mut retries = 0;
        loop {
            let reply = service.send(Method::GET, &path, &query, DEADLINE).await?;
            match self.read(&reply) {
                Err(words) if retries < THROTTLE_RETRIES && (reply.status == 429 || words.contains("rate limit")) => {}
                outcome => return Ok(outcome.map_err(|words| service.describe(&words))),
            }
            retries += 1;
            tokio::time::sleep(THROTTLE_PAUSE).await;
        }
    }

    fn read(self, reply: &ServiceReply) -> Result<Verified, String> {
        let body = match (reply.status, serde_json::from_slice::<Value>(&reply.body)) {
            (200, Ok(body)) => body,
            (404, Ok(_)) => return Err(UNVERIFIED.to_owned()),
            _ => return Err(reply.words()),
        };
        let (abi, implementations): (Option<Vec<Value>>, Vec<&Value>) = match self {
            Self::Sourcify => {
                let listed = items(&body["proxyResolution"]["implementations"]);
                (body["abi"].as_array().cloned(), listed.map(|item| &item["address"]).collect())
            }
            Self::Etherscan => {
                // The ABI is JSON in a string. Where there is none, the string says why.
                let (result, contract) = (&body["result"], &body["result"][0]);
                let text = contract["ABI"].as_str().or(result.as_str()).ok_or_else(|| reply.words())?;
                let abi = serde_json::from_str(text).map_err(|_| text.to_owned())?;
                (Some(abi), vec![&contract["Implementation"]])
            }
            Self::Blockscout => {
                let listed = items(&body["implementations"]);
                let abi = body["abi"].as_array().filter(|_| body["is_verified"] == true).cloned();
                (abi, listed.flat_map(|item| [&item["address_hash"], &item["address"]]).collect())
            }
        };
        let block = &body["deployment"]["blockNumber"];
        Ok(Verified {
            source: self,
            abi: abi.ok_or(UNVERIFIED)?,
            deployment: block.as_i64().or_else(|| block.as_str()?.parse().ok()),
            implementations: implementations.into_iter().filter_map(|text| text.as_str()?.parse().ok()).collect(),
        })
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
