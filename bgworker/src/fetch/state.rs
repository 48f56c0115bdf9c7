//! Answers calls for all of a chain's lanes, and remembers the answers at the highest blocks.
//!
//! An answer for a block hash never changes, so a reorg leaves nothing here to take back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nuthatch_model::{Block, FeedId, Returned, StateCall};
use nuthatch_rpc::{Answered, Client, Error, Pool, Priority, Witness};

use super::bodies::check_branch;
use crate::{Result, Stop, Store, Trouble};

/// How far the endpoints for state may be behind those for logs before that is a stall.
const LAG_PATIENCE: Duration = Duration::from_secs(5);

/// How long a block's calls may hold up the nests that make none. Parking rebuilds a nest's entities,
/// so it must not follow every hiccup.
const TIP_PATIENCE: Duration = Duration::from_secs(30);

/// What an answer takes in memory beside its calldata and its result.
const ENTRY_BYTES: usize = 256;

pub(super) type Answers = BTreeMap<StateCall, Returned>;

pub(crate) struct State {
    pool: Option<Arc<Pool>>,
    /// Where other tables' answers are, unless the chain itself is to be asked.
    store: Option<Store>,
    budget_bytes: usize,
    /// The feeds that make calls, if some nest could go on without them.
    parkable: Vec<FeedId>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    answers: Answers,
    bytes: usize,
    /// Since when the tip has been failing to get the calls that begin at each block.
    failing: BTreeMap<Block, Instant>,
}

impl State {
    pub fn new(pool: Option<Arc<Pool>>, store: Option<Store>, budget_bytes: u64, parkable: Vec<FeedId>) -> Self {
        Self { pool, store, budget_bytes: budget_bytes as usize, parkable, known: Mutex::default() }
    }

    pub(super) fn has_endpoints(&self) -> bool {
        self.pool.is_some()
    }

    /// Answers every call. `client` is the lane's own, from which the calls' blocks came.
    pub(super) async fn answer(
        &self,
        client: &Client,
        calls: BTreeSet<StateCall>,
        witness: Witness,
    ) -> Result<Answers> {
        let (mut answers, mut unknown) = self.recall(calls);
        if let Some(store) = self.store.as_ref().filter(|_| !unknown.is_empty() && client.priority == Priority::History)
        {
            answers.extend(store.load_answers(unknown.clone()).await?);
            unknown.retain(|call| !answers.contains_key(call));
        }
        let Some(pool) = self.pool.as_ref().filter(|_| !unknown.is_empty()) else { return Ok(answers) };
        let (caller, began) = (pool.client(client.priority), Instant::now());
        let fresh = loop {
            let error = match caller.calls(&unknown).await {
                Ok(fresh) => break fresh,
                Err(error) => error,
            };
            if let Witness::Branch(top) = witness {
                // A block that the chain has left cannot be called at, which is no fault of an endpoint.
                check_branch(client, top).await?;
                if began.elapsed() < LAG_PATIENCE {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            }
            return Err(self.failed(client.priority, unknown[0].block.number, began, &error));
        };
        self.remember(&fresh, witness);
        answers.extend(fresh.into_iter().map(|answered| (answered.call, answered.returned)));
        Ok(answers)
    }

    fn failed(&self, priority: Priority, block: Block, began: Instant, error: &Error) -> Trouble {
        let cause = format!("state_rpc_urls could not answer a call: {error}");
        if priority == Priority::Tip && !self.parkable.is_empty() {
            let since = *self.known.lock().expect("no holder panics").failing.entry(block).or_insert(began);
            if since.elapsed() >= TIP_PATIENCE {
                return Stop::Unanswered { feeds: self.parkable.clone(), cause }.into();
            }
        }
        Error::Unavailable(cause).into()
    }

    /// The answers that need no request, and the other calls.
    fn recall(&self, calls: BTreeSet<StateCall>) -> (Answers, Vec<StateCall>) {
        let known = self.known.lock().expect("no holder panics");
        let (mut answers, mut unknown) = (Answers::new(), Vec::new());
        for call in calls {
            let oversized = (call.calldata.len() > StateCall::MAX_BYTES).then_some(Returned::Oversized);
            if let Some(returned) = oversized.or_else(|| known.answers.get(&call).cloned()) {
                answers.insert(call, returned);
            } else {
                unknown.push(call);
            }
        }
        (answers, unknown)
    }

    fn remember(&self, fresh: &[Answered], witness: Witness) {
        let mut known = self.known.lock().expect("no holder panics");
        known.failing.retain(|&block, _| fresh.iter().all(|answered| answered.call.block.number != block));
        // An answer by number may be from a branch that came and went, so it is asked again once final.
        for Answered { call, returned, .. } in
            fresh.iter().filter(|a| a.is_pinned || matches!(witness, Witness::Height))
        {
            if !known.answers.contains_key(call) {
                known.answers.insert(call.clone(), returned.clone());
                known.bytes += weight(call, returned);
            }
        }
        // The lowest blocks go first, so that a backfill cannot push out what the tip has yet to confirm.
        while known.bytes > self.budget_bytes
            && let Some((call, returned)) = known.answers.pop_first()
        {
            known.bytes -= weight(&call, &returned);
        }
    }
}

fn weight(call: &StateCall, returned: &Returned) -> usize {
    ENTRY_BYTES + call.calldata.len() + if let Returned::Data(data) = returned { data.len() } else { 0 }
}
