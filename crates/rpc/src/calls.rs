//! `eth_call` at a given block. What a contract did is an answer; what an endpoint did never is.

use std::collections::BTreeSet;

use alloy_primitives::B256;
use futures_util::future::BoxFuture;
use nuthatch_model::{Block, Returned, StateCall};
use serde_json::{Value, json};

use crate::batches::{Outcomes, Question};
use crate::endpoint::{Endpoint, MAX_REPLY_BYTES};
use crate::refusal::{Kind, Refusal};
use crate::wire::{Call, Outcome, malformed, quantity};
use crate::{Client, Priority, Result};

const BATCH: usize = 50;

/// Running out of gas is the same answer everywhere only if the gas is the same.
const GAS: &str = "0x2faf080";

#[derive(Debug)]
pub struct Answered {
    pub call: StateCall,
    pub returned: Returned,
    /// The block was named by its hash. Otherwise its hash was only checked afterwards.
    pub is_pinned: bool,
}

impl Client {
    /// Answers every call, in any order, or none.
    pub async fn calls(&self, calls: &[StateCall]) -> Result<Vec<Answered>> {
        self.ask_all(calls, BATCH, u32::MAX).await
    }
}

impl Question for StateCall {
    type Answer = Answered;

    fn block(&self) -> Block {
        self.block.number
    }

    fn ask<'a>(endpoint: &'a Endpoint, calls: &'a [Self], priority: Priority) -> BoxFuture<'a, Outcomes<Answered>> {
        Box::pin(async move {
            let lacks_hash = endpoint.health().lacks_call_by_hash;
            if !lacks_hash {
                let pinned = Asker { endpoint, priority, is_pinned: true }.answer(calls).await;
                if !may_refuse_hashes(&pinned) {
                    return pinned;
                }
            }
            let asker = Asker { endpoint, priority, is_pinned: false };
            let outcomes = asker.answer(calls).await?;
            let outcomes = asker.check_hashes(outcomes).await?;
            endpoint.health().lacks_call_by_hash |= outcomes.iter().any(|outcome| outcome.is_ok());
            Ok(outcomes)
        })
    }
}

/// Whether nothing was answered, for a reason that may be the form in which the block was given.
fn may_refuse_hashes(outcomes: &Outcomes<Answered>) -> bool {
    let is_puzzling = |refusal: &Refusal| matches!(refusal.kind, Kind::Unknown | Kind::Unsupported);
    match outcomes {
        Ok(each) => each.iter().all(|outcome| outcome.as_ref().is_err_and(is_puzzling)),
        Err(refusal) => is_puzzling(refusal),
    }
}

struct Asker<'a> {
    endpoint: &'a Endpoint,
    priority: Priority,
    is_pinned: bool,
}

impl Asker<'_> {
    async fn answer(&self, calls: &[StateCall]) -> Outcomes<Answered> {
        let all: Vec<usize> = (0..calls.len()).collect();
        let replies = self.send(calls, &all, Self::call).await?;
        let mut outcomes: Vec<Outcome<Returned>> = replies.into_iter().map(returned).collect();

        // An address with no code returns nothing, but so does a node that has lost the state. So
        // the node must show that it has the account, and if that has code it is asked once more.
        let empty: Vec<usize> =
            all.into_iter().filter(|&i| matches!(&outcomes[i], Ok(Returned::Data(data)) if data.is_empty())).collect();
        let codes = self.send(calls, &empty, Self::code).await?;
        let mut doubted = Vec::new();
        for (i, code) in empty.into_iter().zip(codes) {
            match code.and_then(bytes) {
                Ok(code) if code.is_empty() => {}
                Ok(_) => doubted.push(i),
                Err(refusal) => outcomes[i] = Err(refusal),
            }
        }
        let replies = self.send(calls, &doubted, Self::call).await?;
        for (i, reply) in doubted.into_iter().zip(replies) {
            outcomes[i] = returned(reply);
        }
        let answered = |(call, outcome): (&StateCall, Outcome<Returned>)| {
            outcome.map(|returned| Answered { call: call.clone(), returned, is_pinned: self.is_pinned })
        };
        Ok(calls.iter().zip(outcomes).map(answered).collect())
    }

    /// Refuses each answer for whose number the endpoint has another block.
    async fn check_hashes(&self, outcomes: Vec<Outcome<Answered>>) -> Outcomes<Answered> {
        let numbers: BTreeSet<Block> = outcomes.iter().flatten().map(|answered| answered.call.block.number).collect();
        let calls: Vec<Call> = numbers.into_iter().map(Call::header).collect();
        if calls.is_empty() {
            return Ok(outcomes);
        }
        let mut hashes = BTreeSet::<B256>::new();
        for outcome in self.endpoint.exchange(&calls, self.priority, MAX_REPLY_BYTES).await?.0 {
            hashes.extend(outcome?.header()?.map(|header| header.hash));
        }
        let check = |outcome: Outcome<Answered>| match outcome {
            Ok(answered) if !hashes.contains(&answered.call.block.hash) => {
                let number = answered.call.block.number;
                Err(Refusal::new(Kind::NotYet, format!("its block {number} is on another branch")))
            }
            outcome => outcome,
        };
        Ok(outcomes.into_iter().map(check).collect())
    }

    /// One request about the calls at some positions.
    async fn send(&self, calls: &[StateCall], some: &[usize], write: fn(&StateCall, Value) -> Call) -> Outcomes<Value> {
        if some.is_empty() {
            return Ok(Vec::new());
        }
        let request: Vec<Call> = some.iter().map(|&i| write(&calls[i], self.block(&calls[i]))).collect();
        Ok(self.endpoint.exchange_as::<Value>(&request, self.priority, MAX_REPLY_BYTES).await?.0)
    }

    fn block(&self, call: &StateCall) -> Value {
        if self.is_pinned {
            json!({ "blockHash": call.block.hash, "requireCanonical": true })
        } else {
            quantity(call.block.number).into()
        }
    }

    fn call(call: &StateCall, block: Value) -> Call {
        let data = const_hex::encode_prefixed(&call.calldata);
        Call { method: "eth_call", params: json!([{ "to": call.contract, "data": data, "gas": GAS }, block]) }
    }

    fn code(call: &StateCall, block: Value) -> Call {
        Call { method: "eth_getCode", params: json!([call.contract, block]) }
    }
}

fn returned(reply: Outcome<Value>) -> Outcome<Returned> {
    match reply.and_then(bytes) {
        Ok(data) if data.len() > StateCall::MAX_BYTES => Ok(Returned::Oversized),
        Ok(data) => Ok(Returned::Data(data)),
        Err(refusal) if refusal.kind != Kind::Reverted => Err(refusal),
        Err(refusal) => {
            // A node whose storage fails in the middle of a call may report that as the EVM's error.
            let words = refusal.text.to_lowercase();
            let is_own_fault =
                !words.contains("revert") && ["database", "trie", "fatal"].iter().any(|w| words.contains(w));
            if is_own_fault { Err(Refusal { kind: Kind::Transient, ..refusal }) } else { Ok(Returned::Reverted) }
        }
    }
}

fn bytes(result: Value) -> Outcome<Vec<u8>> {
    let text = result.as_str().filter(|text| text.starts_with("0x"));
    text.and_then(|text| const_hex::decode(text).ok()).ok_or_else(|| malformed("it is not bytes in hex"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_contract_did_is_an_answer() {
        let reverted = Some(Returned::Reverted);
        let cases = [
            (r#""result":"0x01""#, Some(Returned::Data(vec![1]))),
            (r#""error":{"code":3,"message":"execution reverted: rate limit exceeded"}"#, reverted.clone()),
            (r#""error":{"code":3,"message":"too many requests","data":"0x08c379a0"}"#, reverted.clone()),
            (r#""error":{"code":-32603,"message":"EVM error OutOfOffset"}"#, reverted.clone()),
            (r#""error":{"code":-32015,"message":"VM execution error","data":"Bad instruction"}"#, reverted.clone()),
            (r#""error":{"code":-32603,"message":"EVM error: database is closed"}"#, None),
            (r#""error":{"code":-32000,"message":"execution aborted (timeout = 5s)"}"#, None),
            (r#""error":{"code":-32001,"message":"Resource not found"}"#, None),
            (r#""error":{"code":3,"message":"upstream failed"}"#, None),
            (r#""result":null"#, None),
            (r#""result":"0x1""#, None),
            (r#""note":"the call before this one reverted""#, None),
        ];
        for (member, expected) in cases {
            let mut replies =
                crate::wire::parse::<Value>(200, format!(r#"{{"id":1,{member}}}"#).as_bytes(), 1..2).unwrap();
            assert_eq!(returned(replies.remove(0)).ok(), expected, "{member}");
        }
    }
}
