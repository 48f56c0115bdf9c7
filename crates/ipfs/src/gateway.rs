//! Gets verified blocks from the first gateway that has them.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;
use nuthatch_rpc::{Method, Service};
use sha2::{Digest, Sha256, Sha512};

use crate::{Cid, DAG_PB, Failure, IDENTITY, RAW, Reference, SHA2_256, SHA2_512, walk};

const PUBLIC: [&str; 3] =
    ["https://trustless-gateway.link/ipfs/", "https://ipfs.io/ipfs/", "https://gateway.pinata.cloud/ipfs/"];

const MAX_GATEWAYS: usize = 16;
const MAX_BLOCK_BYTES: usize = 2 << 20;
const MAX_CACHE_BYTES: usize = 16 << 20;
const BLOCK_DEADLINE: Duration = Duration::from_secs(20);
const DOCUMENT_DEADLINE: Duration = Duration::from_secs(360);

/// How long a gateway that lied, hung or throttled is asked last.
const DEMOTION: Duration = Duration::from_secs(60);

/// A refusal that comes this soon only means that the gateway lacks the block.
const PROMPT: Duration = Duration::from_secs(1);

pub struct Gateways {
    gateways: Vec<Gateway>,
    block_deadline: Duration,
    directories: Mutex<Cache>,
}

struct Gateway {
    service: Service,
    demoted_until: Mutex<Instant>,
}

#[derive(Default)]
struct Cache {
    blocks: HashMap<Cid, Bytes>,
    bytes: usize,
}

impl Gateways {
    /// A URL that ends in `/api/v0` is a Kubo API, and any other a trustless gateway. With none,
    /// public gateways are used. An error never quotes a URL.
    pub fn new(urls: &[String]) -> Result<Self, String> {
        let urls: Vec<&str> = if urls.is_empty() { PUBLIC.into() } else { urls.iter().map(String::as_str).collect() };
        if urls.len() > MAX_GATEWAYS {
            return Err(format!("there can be at most {MAX_GATEWAYS} gateways"));
        }
        let mut gateways = Vec::new();
        for (i, url) in urls.into_iter().enumerate() {
            let service = Service::new(url, "application/vnd.ipld.raw", MAX_BLOCK_BYTES)
                .map_err(|cause| format!("gateway {} cannot be used: {cause}", i + 1))?;
            gateways.push(Gateway { service, demoted_until: Mutex::new(Instant::now()) });
        }
        Ok(Self { gateways, block_deadline: BLOCK_DEADLINE, directories: Mutex::default() })
    }

    /// Sets how long each gateway gets for one block.
    pub fn with_block_deadline(self, block_deadline: Duration) -> Self {
        Self { block_deadline, ..self }
    }

    pub async fn fetch(&self, reference: &Reference) -> Result<Vec<u8>, Failure> {
        let fetched = tokio::time::timeout(DOCUMENT_DEADLINE, walk::read(self, reference)).await;
        fetched
            .map_err(|_| Failure::Unavailable(format!("the document did not arrive within {DOCUMENT_DEADLINE:?}")))?
    }

    /// The documents of a collection share their directory, so its blocks are kept.
    pub(crate) async fn directory_block(&self, cid: Cid) -> Result<Bytes, Failure> {
        let known = self.cache().blocks.get(&cid).cloned();
        if let Some(block) = known {
            return Ok(block);
        }
        let block = self.block(cid).await?;
        let (mut cache, bytes) = (self.cache(), block.len() + size_of::<(Cid, Bytes)>());
        if cache.bytes + bytes > MAX_CACHE_BYTES {
            *cache = Cache::default();
        }
        cache.bytes += bytes;
        cache.blocks.insert(cid, block.clone());
        Ok(block)
    }

    pub(crate) async fn block(&self, cid: Cid) -> Result<Bytes, Failure> {
        let (codec, digest) = (cid.codec(), cid.hash().digest());
        if ![RAW, DAG_PB].contains(&codec) {
            return Err(Failure::unusable(format!("{cid} has codec {codec:#x}, and only raw and dag-pb are read")));
        }
        match (cid.hash().code(), digest.len()) {
            (IDENTITY, _) => return Ok(Bytes::copy_from_slice(digest)),
            (SHA2_256, 32) | (SHA2_512, 64) => {}
            _ => {
                return Err(Failure::unusable(format!("{cid} cannot be verified: its hash is not SHA-256 or SHA-512")));
            }
        }
        let mut refusals = Vec::new();
        for gateway in self.ranked() {
            match gateway.block(&cid, self.block_deadline).await {
                Ok(block) => return Ok(block),
                Err(words) => refusals.push(words),
            }
        }
        Err(Failure::Unavailable(format!("could not get block {cid}: {}", refusals.join("; "))))
    }

    fn ranked(&self) -> Vec<&Gateway> {
        let (mut ranked, now) = (Vec::from_iter(&self.gateways), Instant::now());
        ranked.sort_by_cached_key(|gateway| now < *gateway.demoted_until.lock().expect("no holder panics"));
        ranked
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.directories.lock().expect("no holder panics")
    }
}

impl Gateway {
    async fn block(&self, cid: &Cid, deadline: Duration) -> Result<Bytes, String> {
        let (service, name, began) = (&self.service, cid.to_string(), Instant::now());
        let name = name.as_str();
        let (method, path, query) = if service.path_ends_with("/api/v0") {
            (Method::POST, vec!["block", "get"], ("arg", name))
        } else if service.path_ends_with("/ipfs") {
            (Method::GET, vec![name], ("format", "raw"))
        } else {
            (Method::GET, vec!["ipfs", name], ("format", "raw"))
        };
        let sent = service.send(method, &path, &[query], deadline).await;
        let words = match sent {
            Ok(reply) if reply.status == 200 && hashes_to(&reply.body, cid) => return Ok(reply.body.into()),
            Ok(reply) if reply.status == 200 => service.describe("it sent bytes that do not match the CID"),
            Ok(reply) if reply.status != 429 && began.elapsed() < PROMPT => {
                return Err(service.describe(&reply.words()));
            }
            Ok(reply) => service.describe(&reply.words()),
            Err(words) => words,
        };
        *self.demoted_until.lock().expect("no holder panics") = Instant::now() + DEMOTION;
        Err(words)
    }
}

fn hashes_to(block: &[u8], cid: &Cid) -> bool {
    match cid.hash().code() {
        SHA2_256 => Sha256::digest(block)[..] == *cid.hash().digest(),
        SHA2_512 => Sha512::digest(block)[..] == *cid.hash().digest(),
        _ => false,
    }
}
