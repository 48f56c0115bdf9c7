//! A chain's endpoints, and which of them gets the next attempt.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nuthatch_model::Block;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::endpoint::Endpoint;
use crate::refusal::{Kind, Refusal};
use crate::{Access, Error, Limits, Priority, Result, transport};

/// How often each endpoint is tried before a request is given up.
const ROUNDS: u32 = 6;

/// How long a request may be throttled before that counts as a failure.
const THROTTLE_PATIENCE: Duration = Duration::from_secs(20);

pub struct Pool {
    pub(crate) endpoints: Vec<Endpoint>,
    /// When the highest head last rose.
    pub(crate) head_rose: Mutex<Instant>,
    pub(crate) polls: AtomicU64,
    last_refusal: Mutex<Option<String>>,
}

/// A pool as one task uses it.
#[derive(Clone)]
pub struct Client {
    pub pool: Arc<Pool>,
    pub priority: Priority,
}

impl Pool {
    /// Endpoints are preferred in the order given. `deadline` bounds each request.
    pub fn new(
        chain_id: u64,
        endpoints: Vec<(Access, Limits)>,
        deadline: Duration,
    ) -> std::result::Result<Arc<Self>, String> {
        let endpoints = endpoints.into_iter().map(|(access, limits)| Endpoint::new(access, chain_id, limits, deadline));
        let endpoints = endpoints.collect::<std::result::Result<Vec<_>, _>>()?;
        if endpoints.is_empty() {
            return Err("the chain has no endpoints".to_owned());
        }
        Ok(Arc::new(Self { endpoints, head_rose: Instant::now().into(), polls: 0.into(), last_refusal: None.into() }))
    }

    pub fn client(self: &Arc<Self>, priority: Priority) -> Client {
        Client { pool: self.clone(), priority }
    }

    pub fn requests(&self) -> u64 {
        self.endpoints.iter().map(|endpoint| endpoint.requests.load(Ordering::Relaxed)).sum()
    }

    pub fn limits(&self) -> Vec<Limits> {
        let limits =
            |endpoint: &Endpoint| Limits { requests_per_second: endpoint.pace.rate(), ..endpoint.limits().clone() };
        self.endpoints.iter().map(limits).collect()
    }

    pub fn last_refusal(&self) -> Option<String> {
        self.last_refusal.lock().expect("no holder panics").clone()
    }

    /// Notifies `woken` whenever a WebSocket endpoint announces a head. It never returns.
    pub async fn watch_heads(&self, woken: &Notify) {
        let sockets = self.endpoints.iter().filter(|endpoint| endpoint.access.is_socket());
        futures_util::future::join_all(sockets.map(|endpoint| transport::watch_heads(&endpoint.access, woken))).await;
        std::future::pending().await
    }

    /// The endpoints that may be asked about `block`, best first.
    pub(crate) fn ranked(&self, block: Block) -> Vec<usize> {
        let highest = self.endpoints.iter().map(|endpoint| endpoint.health().head).max().unwrap_or(-1);
        let mut ranked: Vec<_> = (0..self.endpoints.len()).filter(|&i| self.endpoints[i].bar().is_none()).collect();
        ranked.sort_by_cached_key(|&i| {
            let (paused, health) = (!self.endpoints[i].pace.pause_left().is_zero(), self.endpoints[i].health());
            (block <= health.pruned_through, Instant::now() < health.resting_until, paused, health.head + 1 < highest)
        });
        ranked
    }

    pub(crate) fn preferred(&self, block: Block) -> &Endpoint {
        &self.endpoints[self.ranked(block).first().copied().unwrap_or(0)]
    }
}

/// The tries of one request: each endpoint in turn, for a few rounds.
pub(crate) struct Attempts<'a> {
    pool: &'a Pool,
    block: Block,
    began: Instant,
    round: u32,
    current: usize,
    /// For each endpoint, the first round in which it may be tried again, and its last refusal.
    tried: Vec<(u32, Option<String>)>,
}

impl<'a> Attempts<'a> {
    pub fn new(pool: &'a Pool, block: Block) -> Self {
        let tried = pool.endpoints.iter().map(|e| (0, e.bar().map(|refusal| e.describe(&refusal)))).collect();
        Self { pool, block, began: Instant::now(), round: 0, current: 0, tried }
    }

    pub fn round(&self) -> u32 {
        self.round
    }

    /// Whether an endpoint other than the current one is still to be tried in this round.
    pub fn has_another(&self) -> bool {
        self.pool.ranked(self.block).iter().any(|&i| i != self.current && self.tried[i].0 <= self.round)
    }

    pub async fn next(&mut self) -> Result<&'a Endpoint> {
        loop {
            let ranked = self.pool.ranked(self.block);
            if let Some(&next) = ranked.iter().find(|&&i| self.tried[i].0 <= self.round) {
                self.current = next;
                return Ok(&self.pool.endpoints[next]);
            }
            if ranked.iter().all(|&i| self.tried[i].0 >= ROUNDS) {
                let barred = |endpoint: &Endpoint| endpoint.bar().map(|refusal| endpoint.describe(&refusal));
                let tried = self.tried.iter().zip(&self.pool.endpoints);
                let words: Vec<_> =
                    tried.filter_map(|(tried, endpoint)| tried.1.clone().or_else(|| barred(endpoint))).collect();
                return Err(Error::Unavailable(words.join("; ")));
            }
            sleep(Duration::from_millis(20 << self.round)).await;
            self.round += 1;
        }
    }

    pub fn failed(&mut self, refusal: &Refusal) {
        let endpoint = &self.pool.endpoints[self.current];
        endpoint.strike(refusal);
        if refusal.kind == Kind::Pruned && self.block < Block::MAX {
            let mut health = endpoint.health();
            health.pruned_through = health.pruned_through.max(self.block);
        }
        let again = match refusal.kind {
            Kind::RateLimited if self.began.elapsed() < THROTTLE_PATIENCE => self.round,
            // Behind one URL the next attempt may reach another backend, so most refusals get more.
            Kind::RateLimited | Kind::Timeout | Kind::Unauthorized | Kind::QuotaExhausted => ROUNDS,
            _ => self.round + 1,
        };
        self.tried[self.current] = (again, Some(self.note(refusal)));
    }

    /// Keeps the provider's words for the status of a task that stops making progress.
    pub fn note(&self, refusal: &Refusal) -> String {
        let words = self.pool.endpoints[self.current].describe(refusal);
        *self.pool.last_refusal.lock().expect("no holder panics") = Some(words.clone());
        words
    }
}
