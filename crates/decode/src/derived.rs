//! The rows of feeds that take more than logs. Each function fits the layouts of some recipes.
//!
//! Such a row has no log, so its `log_index` lies in a range above those of real logs.

use std::collections::BTreeMap;

use alloy_primitives::{Address, B256, U256};
use arrow_array::{Array, ArrayRef, RecordBatch};
use nuthatch_model::{Body, Checkpoint, Layout, Returned, Rows, StateCall, Timestamps, Transaction};
use nuthatch_nest::{Callee, Calls, Derived, Emitter, Feed, Param};

pub use crate::questions::{Question, questions};
use crate::value::{Value, read_params};
use crate::{Row, RowBuilder, optional};

const FIRST_CALL_INDEX: i64 = 500_000;
const FIRST_TRANSACTION_INDEX: i64 = 750_000;
const BLOCK_INDEX: i64 = 999_999;

/// The implicit columns of a row.
struct Place {
    block: Checkpoint,
    timestamp: Option<i64>,
    tx_index: Option<i64>,
    log_index: i64,
    tx_hash: Option<B256>,
    address: Option<Address>,
}

impl Place {
    fn of_block(body: &Body) -> Self {
        let (block, timestamp) = (body.header.checkpoint(), Some(body.header.timestamp));
        Self { block, timestamp, tx_index: None, log_index: BLOCK_INDEX, tx_hash: Some(block.hash), address: None }
    }

    fn of_transaction(body: &Body, transaction: &Transaction) -> Self {
        Self {
            tx_index: Some(transaction.index),
            log_index: FIRST_TRANSACTION_INDEX + transaction.index,
            tx_hash: Some(transaction.hash),
            address: transaction.to,
            ..Self::of_block(body)
        }
    }
}

impl RowBuilder<'_> {
    fn push_at(&mut self, place: &Place, values: &[Value<'_>]) {
        let mut row = Row(self.fields.iter_mut());
        row.put(&Value::Small(place.block.number));
        row.put(&Value::Bytes(place.block.hash.as_slice()));
        if self.timestamps != Timestamps::Never {
            row.put(&place.timestamp.map_or(Value::Null, Value::Small));
        }
        row.put(&place.tx_index.map_or(Value::Null, Value::Small));
        row.put(&Value::Small(place.log_index));
        row.put(&optional(place.tx_hash.as_ref().map(|hash| hash.as_slice())));
        row.put(&address(&place.address));
        values.iter().for_each(|value| row.put(value));
    }
}

/// `questions` are in block order, and `answers` has them all.
pub fn call_rows(
    feed: &Feed,
    calls: &Calls,
    questions: &[Question],
    answers: &BTreeMap<StateCall, Returned>,
) -> Option<Rows> {
    let mut builder = RowBuilder::new(feed, questions.len());
    for in_block in questions.chunk_by(|a, b| a.call.block == b.call.block) {
        for (log_index, Question { call, timestamp }) in (FIRST_CALL_INDEX..).zip(in_block) {
            let (returned, content_address) = (&answers[call], call.content_address(calls.chain_id));
            let (result, outputs) = match returned {
                Returned::Data(data) => (Value::Bytes(data), decode(&calls.outputs, data)),
                Returned::Reverted => (Value::Bytes(&[]), None),
                Returned::Oversized => (Value::Null, None),
            };
            let reverted = Value::Bool(*returned == Returned::Reverted);
            let mut values = vec![Value::Bytes(&call.calldata), result, reverted, Value::Bytes(&content_address)];
            values.extend(outputs.unwrap_or_else(|| calls.outputs.iter().map(|_| Value::Null).collect()));
            let (block, timestamp, address) = (call.block, *timestamp, Some(call.contract));
            builder.push_at(&Place { block, timestamp, tx_index: None, log_index, tx_hash: None, address }, &values);
        }
    }
    builder.finish()
}

/// The rows that a table of blocks or of transactions has in some blocks, which are in order.
pub fn block_rows(feed: &Feed, derived: &Derived, bodies: &[&Body]) -> Option<Rows> {
    let mut builder = RowBuilder::new(feed, 0);
    for &body in bodies {
        let block = body.header.number;
        match derived {
            Derived::Blocks { .. } => builder.push_at(&Place::of_block(body), &block_values(body)),
            Derived::L1Blocks(_) => builder.push_at(&Place::of_block(body), &[Value::Small(body.l1_block_number)]),
            Derived::Transactions(callee) => {
                for transaction in &body.transactions {
                    if let Some(mut values) = inputs(callee, block, transaction) {
                        values.push(address(&transaction.from));
                        builder.push_at(&Place::of_transaction(body, transaction), &values);
                    }
                }
            }
            Derived::RawTransactions { contracts, selectors, decoded } => {
                for transaction in body.transactions.iter().filter(|sent| is_sent_to(contracts, block, sent)) {
                    let input = transaction.input.as_slice();
                    let is_wanted =
                        selectors.is_empty() || selectors.iter().any(|selector| input.starts_with(selector));
                    if is_wanted && decoded.iter().all(|callee| inputs(callee, block, transaction).is_none()) {
                        let selector = Value::Bytes(&input[..input.len().min(4)]);
                        let values = [selector, Value::Bytes(input), address(&transaction.from)];
                        builder.push_at(&Place::of_transaction(body, transaction), &values);
                    }
                }
            }
            Derived::Calls(_) | Derived::Handled { .. } => {}
        }
    }
    builder.finish()
}

/// Puts before a handler's `arrays` the implicit columns of the rows that `sources` name, each as a
/// position among `inputs` and a row. `layout` is that of the handler's table.
pub fn handled_rows(
    layout: &Layout,
    inputs: &[Option<&Rows>],
    sources: &[(usize, usize)],
    arrays: Vec<ArrayRef>,
) -> Result<Option<Rows>, String> {
    if sources.is_empty() {
        return Ok(None);
    }
    if sources.iter().any(|&(input, row)| inputs.get(input).copied().flatten().is_none_or(|rows| row >= rows.count())) {
        return Err("an output row names an input row that does not exist".to_owned());
    }
    let schema = layout.schema();
    let implicit = layout.field("address").map_or(0, |last| last.array + 1);
    // It stands in for the inputs that have no rows, whose implicit columns are alike.
    let empty = RecordBatch::new_empty(schema.clone());
    let mut columns = Vec::new();
    for i in 0..implicit {
        let parts: Vec<&dyn Array> =
            inputs.iter().map(|rows| rows.map_or(&empty, Rows::batch).column(i).as_ref()).collect();
        columns.push(arrow_select::interleave::interleave(&parts, sources).map_err(|cause| cause.to_string())?);
    }
    columns.extend(arrays);
    match Rows::new(RecordBatch::try_new(schema, columns).map_err(|cause| cause.to_string())?) {
        Some(rows) if !rows.blocks().is_sorted() => Err("the output is not in block order".to_owned()),
        rows => Ok(rows),
    }
}

fn block_values(body: &Body) -> [Value<'_>; 8] {
    let large = |magnitude: U256| Value::Large { negative: false, magnitude };
    [
        Value::Bytes(body.header.parent.as_slice()),
        Value::Bytes(body.miner.as_slice()),
        Value::Small(body.gas_used),
        large(body.gas_limit),
        large(body.base_fee_per_gas),
        Value::Small(body.size),
        Value::Small(body.transaction_count as i64),
        Value::Small(body.l1_block_number),
    ]
}

/// The arguments of a transaction, if it is a call of this function.
fn inputs<'t>(callee: &Callee, block: i64, transaction: &'t Transaction) -> Option<Vec<Value<'t>>> {
    let data = transaction.input.strip_prefix(callee.function.selector.as_slice())?;
    if is_sent_to(&callee.contracts, block, transaction) { decode(&callee.function.inputs, data) } else { None }
}

fn is_sent_to(contracts: &[Emitter], block: i64, transaction: &Transaction) -> bool {
    transaction.to.is_some_and(|to| contracts.iter().any(|contract| contract.emits(to, block)))
}

fn decode<'d>(params: &[Param], data: &'d [u8]) -> Option<Vec<Value<'d>>> {
    let mut values = Vec::with_capacity(params.len() + 1);
    read_params(params, &[], data, &mut values).ok()?;
    Some(values)
}

fn address(address: &Option<Address>) -> Value<'_> {
    optional(address.as_ref().map(|address| address.as_slice()))
}
