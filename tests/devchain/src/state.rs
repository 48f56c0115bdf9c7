//! Contract state and transactions, made up so that a test can tell from a row whether it is right.

use alloy_primitives::{Address, B256, Bytes};
use serde_json::{Value, json};

use crate::chain::{State, parse, quantity};

/// Every other address is a contract.
pub const NO_CODE: Address = Address::repeat_byte(0xee);

/// A contract returns its arguments and then the block's hash. It reverts, in words that read like
/// a throttle, if the first argument ends in the byte 0xff.
pub(crate) fn call(call: &Value, block: B256) -> Result<Value, String> {
    let data = parse::<Bytes>(&call["data"]).unwrap_or_default();
    if parse::<Address>(&call["to"]) == Some(NO_CODE) {
        Ok(json!("0x"))
    } else if data.get(35) == Some(&0xff) {
        Err("execution reverted: rate limit exceeded".to_owned())
    } else {
        Ok(json!(const_hex::encode_prefixed([&data[data.len().min(4)..], block.as_slice()].concat())))
    }
}

pub(crate) fn code(address: &Value) -> Value {
    json!(if parse::<Address>(address) == Some(NO_CODE) { "0x" } else { "0x00" })
}

/// Adds a block's transactions to its header. Each comes from the first 20 bytes of its own hash,
/// and calls the contract of its first log with that event's selector, topics and data.
pub(crate) fn fill(state: &State, mut header: Value, is_full: bool) -> Value {
    if header.is_null() {
        return header;
    }
    let number = quantity(&header["number"]);
    let mut logs = state.blocks.get(&number).map(|block| block.parsed()).unwrap_or_default();
    logs.dedup_by_key(|log| log["transactionHash"].clone());
    let listed = logs.iter().map(|log| if is_full { transaction(log) } else { log["transactionHash"].clone() });
    header["transactions"] = Value::Array(listed.collect());
    header["l1BlockNumber"] = json!(format!("{:#x}", 1_000 + number / 4));
    header
}

fn transaction(log: &Value) -> Value {
    let digits = |value: &Value| value.as_str().unwrap_or("0x")[2..].to_owned();
    let mut parts: Vec<String> = log["topics"].as_array().into_iter().flatten().map(digits).collect();
    if let Some(topic0) = parts.first_mut() {
        topic0.truncate(8);
    }
    let from = format!("0x{}", &digits(&log["transactionHash"])[..40]);
    let input = format!("0x{}{}", parts.concat(), digits(&log["data"]));
    json!({
        "hash": log["transactionHash"], "transactionIndex": log["transactionIndex"],
        "from": from, "to": log["address"], "input": input,
    })
}
