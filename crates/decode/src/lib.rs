//! Decodes logs, and the calls and blocks beside them, straight into Arrow arrays.
//!
//! A log is untrusted. Decoding is lenient where real contracts need it: dirty padding is masked,
//! and unpadded or surplus data is accepted. Anything else is a [`Misfit`], never a panic.

mod builder;
pub mod derived;
mod json;
mod questions;
mod value;

use alloy_primitives::Address;
use nuthatch_model::{Layout, Log, Rows, Timestamps};
use nuthatch_nest::{Event, Feed};

pub use builder::Builder;
pub use value::{Misfit, Value};

/// The parameters of one log. It is reused from log to log to spare allocations.
#[derive(Default)]
pub struct Decoded<'a> {
    values: Vec<Value<'a>>,
}

impl<'a> Decoded<'a> {
    pub fn decode(&mut self, event: &Event, log: &'a Log) -> Result<(), Misfit> {
        self.values.clear();
        if log.log_index.max(log.tx_index) > i32::MAX as u64 {
            return Err(Misfit::Position { tx_index: log.tx_index, log_index: log.log_index });
        }
        value::read_all(event, log, &mut self.values)
    }

    /// The addresses in a parameter of type `address` or `address[]`.
    pub fn addresses(&self, param: usize) -> Vec<Address> {
        match &self.values[param] {
            Value::Bytes(bytes) => vec![Address::from_slice(bytes)],
            Value::Text(json) => serde_json::from_str(json).unwrap_or_default(),
            _ => Vec::new(),
        }
    }
}

/// Collects the rows of one feed. Each method fits one kind of layout.
pub struct RowBuilder<'f> {
    layout: &'f Layout,
    timestamps: Timestamps,
    fields: Vec<Builder>,
}

impl<'f> RowBuilder<'f> {
    pub fn new(feed: &'f Feed, capacity: usize) -> Self {
        let fields = feed.layout.fields.iter().map(|field| Builder::new(field.ty, capacity)).collect();
        Self { layout: &feed.layout, timestamps: feed.timestamps, fields }
    }

    /// `from_header` is the block's timestamp, for a log that has none.
    pub fn push_event(&mut self, log: &Log, from_header: Option<i64>, decoded: &Decoded<'_>) {
        let timestamp = self.timestamp(log, from_header);
        let mut row = Row(self.fields.iter_mut());
        row.put_position(log, timestamp);
        decoded.values.iter().for_each(|value| row.put(value));
    }

    /// Completes the row of an event whose table has senders.
    pub fn push_sender(&mut self, sender: Option<Address>) {
        let field = self.fields.last_mut().expect("the sender is the last field");
        field.push(&optional(sender.as_ref().map(|sender| sender.as_slice())));
    }

    pub fn push_undecoded(&mut self, log: &Log, misfit: &Misfit) {
        let topics: Vec<_> = log.topics().iter().map(const_hex::encode_prefixed).collect();
        let mut row = Row(self.fields.iter_mut());
        row.put_position(log, None);
        row.put(&Value::Text(serde_json::Value::from(topics).to_string().into()));
        row.put(&Value::Bytes(log.data()));
        row.put(&Value::Text(misfit.to_string().into()));
    }

    pub fn push_child(&mut self, log: &Log, from_header: Option<i64>, child: Address) {
        let timestamp = self.timestamp(log, from_header);
        let mut row = Row(self.fields.iter_mut());
        row.put_block(log);
        row.put(&Value::Bytes(child.as_slice()));
        row.put(&index(log.log_index));
        timestamp.iter().for_each(|timestamp| row.put(timestamp));
        row.put(&Value::Bytes(log.address.as_slice()));
    }

    pub fn finish(self) -> Option<Rows> {
        let arrays = self.fields.into_iter().flat_map(Builder::finish).collect();
        let batch = arrow_array::RecordBatch::try_new(self.layout.schema(), arrays);
        Rows::new(batch.expect("each row fills every field of its layout"))
    }

    fn timestamp(&self, log: &Log, from_header: Option<i64>) -> Option<Value<'static>> {
        let seconds = match self.timestamps {
            Timestamps::Never => return None,
            Timestamps::Lazy => log.timestamp,
            Timestamps::Always => log.timestamp.or(from_header),
        };
        Some(seconds.map_or(Value::Null, Value::Small))
    }
}

/// The fields of a row that are still to be filled.
struct Row<'b>(std::slice::IterMut<'b, Builder>);

impl Row<'_> {
    #[inline(always)]
    fn put(&mut self, value: &Value<'_>) {
        self.0.next().expect("a row has no more values than its layout has fields").push(value);
    }

    fn put_block(&mut self, log: &Log) {
        self.put(&Value::Small(log.block));
        self.put(&Value::Bytes(log.block_hash.as_slice()));
    }

    fn put_position(&mut self, log: &Log, timestamp: Option<Value<'_>>) {
        self.put_block(log);
        timestamp.iter().for_each(|timestamp| self.put(timestamp));
        self.put(&index(log.tx_index));
        self.put(&index(log.log_index));
        self.put(&Value::Bytes(log.tx_hash.as_slice()));
        self.put(&Value::Bytes(log.address.as_slice()));
    }
}

fn optional(bytes: Option<&[u8]>) -> Value<'_> {
    bytes.map_or(Value::Null, Value::Bytes)
}

/// An index that is too large reaches only an undecoded row, whose reason has its true value.
fn index(index: u64) -> Value<'static> {
    Value::Small(index.min(i32::MAX as u64) as i64)
}

#[cfg(test)]
mod tests;
