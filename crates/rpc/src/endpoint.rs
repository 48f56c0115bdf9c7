//! One endpoint: what it allows, how it has been doing, and one exchange with it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use nuthatch_model::Block;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::cap::{Cap, Evidence};
use crate::offload::offload_parsing;
use crate::pace::Pace;
use crate::refusal::{Kind, Refusal};
use crate::transport::{LARGE_BYTES, Transport};
use crate::wire::{self, Answer, Call, Outcome};
use crate::{Access, Priority};

/// The largest reply to anything but the logs of a single block.
pub(crate) const MAX_REPLY_BYTES: usize = 32 << 20;

/// What an endpoint has been found to allow. It is kept across restarts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    pub(crate) range: Cap,
    pub(crate) addresses: Cap,
    pub(crate) batch: Cap,
    pub(crate) results: Option<u64>,
    /// The most logs it has returned in a reply that was found to be whole.
    pub(crate) largest_whole: u64,
    /// The fewest logs it has returned in a reply that was found to be cut short.
    pub(crate) truncates_at: Option<u64>,
    pub(crate) needs_address: bool,
    pub(crate) lacks_block_hash: bool,
    pub(crate) requests_per_second: Option<f64>,
}

pub(crate) struct Health {
    pub strikes: u32,
    pub resting_until: Instant,
    /// Why it is not asked at all while it rests.
    pub barred: Option<Refusal>,
    pub head: Block,
    pub pruned_through: Block,
    /// It takes only a number for the block of a call.
    pub lacks_call_by_hash: bool,
}

pub(crate) struct Endpoint {
    pub access: Access,
    pub pace: Pace,
    pub requests: AtomicU64,
    /// Held while a reply is compared with its halves.
    pub checking: tokio::sync::Mutex<()>,
    transport: Transport,
    chain_id: u64,
    deadline: Duration,
    limits: Mutex<Limits>,
    health: Mutex<Health>,
    /// Whether it has shown, since it was last unreachable, that it serves the right chain.
    introduced: tokio::sync::Mutex<Introduction>,
}

enum Introduction {
    Due,
    Made,
    Failed(Instant, Refusal),
}

/// The outcome of each call, and the size of the reply.
pub(crate) type Exchange<T = Answer> = (Vec<Outcome<T>>, usize);

impl Endpoint {
    pub fn new(access: Access, chain_id: u64, limits: Limits, deadline: Duration) -> Result<Self, String> {
        let health = Health {
            strikes: 0,
            resting_until: Instant::now(),
            barred: None,
            head: -1,
            pruned_through: -1,
            lacks_call_by_hash: false,
        };
        Ok(Self {
            transport: Transport::new(&access)?,
            access,
            pace: Pace::new(limits.requests_per_second),
            requests: AtomicU64::new(0),
            checking: tokio::sync::Mutex::default(),
            chain_id,
            deadline,
            limits: Mutex::new(limits),
            health: Mutex::new(health),
            introduced: tokio::sync::Mutex::new(Introduction::Due),
        })
    }

    pub fn limits(&self) -> MutexGuard<'_, Limits> {
        self.limits.lock().expect("no holder panics")
    }

    pub fn health(&self) -> MutexGuard<'_, Health> {
        self.health.lock().expect("no holder panics")
    }

    pub fn describe(&self, refusal: &Refusal) -> String {
        format!("{}: {}", self.access.host(), self.access.scrub(&refusal.text))
    }

    pub async fn call(&self, call: Call, priority: Priority) -> Result<Answer, Refusal> {
        self.exchange(&[call], priority, MAX_REPLY_BYTES).await?.0.remove(0)
    }

    pub async fn exchange(&self, calls: &[Call], priority: Priority, max_bytes: usize) -> Result<Exchange, Refusal> {
        self.exchange_as(calls, priority, max_bytes).await
    }

    /// For results that cannot be told apart by their shape.
    pub async fn exchange_as<T: DeserializeOwned + Send + 'static>(
        &self,
        calls: &[Call],
        priority: Priority,
        max_bytes: usize,
    ) -> Result<Exchange<T>, Refusal> {
        self.introduce().await?;
        let exchange = self.send::<T>(calls, priority, max_bytes).await;
        if exchange.as_ref().is_err_and(|refusal| refusal.kind == Kind::Unreachable) {
            *self.introduced.lock().await = Introduction::Due;
        }
        exchange
    }

    /// Checks the chain id, and finds out whether batches work at all.
    pub async fn introduce(&self) -> Result<(), Refusal> {
        let asked = Instant::now();
        let mut introduced = self.introduced.lock().await;
        match &*introduced {
            Introduction::Made => return Ok(()),
            // Those who waited share its outcome, or each would sit out a timeout in turn.
            Introduction::Failed(at, refusal) if *at > asked => return Err(refusal.clone()),
            _ => {}
        }
        let outcome = self.greet().await;
        *introduced = outcome
            .clone()
            .map_or_else(|refusal| Introduction::Failed(Instant::now(), refusal), |()| Introduction::Made);
        outcome
    }

    async fn greet(&self) -> Result<(), Refusal> {
        if let Some(refusal) = self.bar() {
            return Err(refusal);
        }
        let calls = [Call::bare("eth_chainId"), Call::bare("eth_blockNumber")];
        let ask = async |count: usize| {
            self.send::<Answer>(&calls[..count], Priority::Tip, 1 << 20).await?.0.remove(0)?.number()
        };
        let may_be_the_batch =
            |refusal: &Refusal| !matches!(refusal.kind, Kind::RateLimited | Kind::Unreachable | Kind::Timeout);
        let mut batch_failures = 0;
        let found = loop {
            match ask(2).await {
                Ok(found) => {
                    let mut limits = self.limits();
                    if !limits.batch.allows(2) {
                        limits.batch = Cap::default();
                    }
                    break found;
                }
                // Without batches a lagging backend is harder to catch, so bad luck must not pass
                // for a refusal of them.
                Err(refusal) if may_be_the_batch(&refusal) => {
                    let found = ask(1).await?;
                    batch_failures += 1;
                    if refusal.kind == Kind::BatchTooLarge || batch_failures == 10 {
                        self.limits().batch.refused(2, Evidence::Stated(1));
                        break found;
                    }
                }
                Err(refusal) => return Err(refusal),
            }
        };
        if found != self.chain_id {
            let text = format!("it serves chain {found}, not chain {}", self.chain_id);
            return Err(Refusal::new(Kind::Unauthorized, text));
        }
        Ok(())
    }

    /// The refusal for which it is being left alone, if any.
    pub fn bar(&self) -> Option<Refusal> {
        let health = self.health();
        health.barred.clone().filter(|_| Instant::now() < health.resting_until)
    }

    /// Lets the endpoint rest, for longer each time that it fails again after a rest.
    pub fn strike(&self, refusal: &Refusal) {
        let (first, longest, bars) = match refusal.kind {
            Kind::QuotaExhausted => (10, 3600, true),
            Kind::Unauthorized => (2, 300, true),
            Kind::Timeout => (5, 120, false),
            Kind::Transient | Kind::Unreachable | Kind::Unknown | Kind::Unsupported => (1, 60, false),
            _ => return,
        };
        let (mut health, now) = (self.health(), Instant::now());
        if now >= health.resting_until || (bars && health.barred.is_none()) {
            health.resting_until = now + Duration::from_secs(u64::min(first << health.strikes.min(12), longest));
            health.strikes += 1;
            health.barred = bars.then(|| refusal.clone());
        }
    }

    async fn send<T: DeserializeOwned + Send + 'static>(
        &self,
        calls: &[Call],
        priority: Priority,
        max_bytes: usize,
    ) -> Result<Exchange<T>, Refusal> {
        let permit = self.pace.acquire(priority).await;
        self.requests.fetch_add(1, Ordering::Relaxed);
        let ids = self.transport.ids(calls.len());
        let request = wire::request(calls, ids.start);
        let sent = timeout(self.deadline, self.transport.send(&self.access, request, priority, max_bytes)).await;
        let Ok(response) = sent else {
            permit.timed_out();
            return Err(Refusal::new(Kind::Timeout, format!("no reply within {:?}", self.deadline)));
        };
        let mut response = response?;
        let (bytes, retry_after, socket) = (response.body.len(), response.retry_after, response.socket.take());
        if bytes > LARGE_BYTES {
            permit.arrived(response.delay);
        }
        let parsed = offload_parsing(bytes < 256 << 10, move || {
            // The whole response is held, and its room with it, until it has been parsed.
            let response = response;
            wire::parse::<T>(response.status, &response.body, ids)
        });
        let parsed = parsed.await;
        self.transport.reuse(socket.filter(|_| parsed.is_ok()));
        let mut refusals =
            parsed.iter().flatten().filter_map(|outcome| outcome.as_ref().err()).chain(parsed.as_ref().err());
        match refusals.find(|refusal| refusal.kind == Kind::RateLimited) {
            Some(refusal) => permit.throttled(retry_after.or(refusal.retry_after)),
            None => permit.passed(),
        }
        if parsed.iter().flatten().any(Result::is_ok) {
            let mut health = self.health();
            if Instant::now() > health.resting_until + Duration::from_secs(60) {
                health.strikes = 0;
            }
        }
        Ok((parsed?, bytes))
    }
}
