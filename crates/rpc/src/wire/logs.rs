//! A list of logs, or of receipts that hold logs. A backfill spends more time here than anywhere else.
//!
//! Fields are read by hand because a derived reader checks each key for UTF-8 and copies each value.
//! Bodies share buffers because a log is freed on another thread, where the allocator must lock.

use std::fmt;

use alloy_primitives::bytes::BytesMut;
use nuthatch_model::{Log, MAX_BLOCK, MAX_TIMESTAMP};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::Quantity;

const BUFFER_BYTES: usize = 64 << 10;

pub(super) fn read<'de, A: SeqAccess<'de>>(items: A) -> Result<Vec<Log>, A::Error> {
    let mut reader = Reader { logs: Vec::new(), body: BytesMut::with_capacity(BUFFER_BYTES) };
    List(&mut reader).visit_seq(items)?;
    Ok(reader.logs)
}

struct Reader {
    logs: Vec<Log>,
    /// The body of the log that is being read.
    body: BytesMut,
}

impl Reader {
    #[inline]
    fn extend_body<E: de::Error>(&mut self, hex: &[u8], bytes: usize) -> Result<(), E> {
        let start = self.body.len();
        self.body.resize(start + bytes, 0);
        const_hex::decode_to_slice(hex, &mut self.body[start..]).map_err(E::custom)
    }
}

struct List<'r>(&'r mut Reader);
struct Item<'r>(&'r mut Reader);
struct Topics<'r>(&'r mut Reader);

macro_rules! seed {
    ($($visitor:ident => $method:ident),*) => {$(
        impl<'de> DeserializeSeed<'de> for $visitor<'_> {
            type Value = ();

            #[inline]
            fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
                input.$method(self)
            }
        }
    )*};
}

seed!(List => deserialize_seq, Item => deserialize_map, Topics => deserialize_any);

impl<'de> Visitor<'de> for List<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of logs")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Item(self.0))?.is_some() {}
        Ok(())
    }
}

impl<'de> Visitor<'de> for Item<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a log or a receipt")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let (mut log, mut is_left_out) = (WireLog::default(), false);
        self.0.body.clear();
        while let Some(key) = map.next_key::<&[u8]>()? {
            match key {
                b"address" => log.address = map.next_value()?,
                b"topics" => map.next_value_seed(Topics(self.0))?,
                b"data" => log.data = map.next_value()?,
                b"blockNumber" => log.block_number = map.next_value()?,
                b"blockHash" => log.block_hash = map.next_value()?,
                b"blockTimestamp" => log.block_timestamp = map.next_value()?,
                b"transactionHash" => log.transaction_hash = map.next_value()?,
                b"transactionIndex" => log.transaction_index = map.next_value()?,
                b"logIndex" => log.log_index = map.next_value()?,
                b"removed" => is_left_out |= map.next_value::<Option<bool>>()? == Some(true),
                b"logs" => {
                    is_left_out = true;
                    map.next_value_seed(List(self.0))?;
                }
                _ => drop(map.next_value::<de::IgnoredAny>()?),
            }
        }
        if is_left_out { Ok(()) } else { log.append_to(self.0) }
    }
}

impl<'de> Visitor<'de> for Topics<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("topics")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, mut topics: A) -> Result<(), A::Error> {
        self.0.body.clear();
        while let Some(topic) = topics.next_element()? {
            self.0.extend_body(topic, 32)?;
        }
        Ok(())
    }
}

/// A log's fields apart from its topics. Hex is as it was sent.
#[derive(Default)]
struct WireLog<'a> {
    address: Option<&'a [u8]>,
    data: Option<&'a [u8]>,
    block_number: Option<Quantity>,
    block_hash: Option<&'a [u8]>,
    block_timestamp: Option<Quantity>,
    transaction_hash: Option<&'a [u8]>,
    transaction_index: Option<Quantity>,
    log_index: Option<Quantity>,
}

impl WireLog<'_> {
    #[inline]
    fn append_to<E: de::Error>(self, reader: &mut Reader) -> Result<(), E> {
        let (Some(address), Some(block), Some(block_hash), Some(log_index)) =
            (self.address, self.block_number, self.block_hash, self.log_index)
        else {
            return Err(E::custom("a log lacks its address, block or index"));
        };
        let (topic_count, data) = (reader.body.len() / 32, self.data.unwrap_or_default());
        reader.extend_body(data, data.strip_prefix(b"0x").unwrap_or(data).len() / 2)?;
        let log = reader.logs.push_mut(Log {
            block: block.at_most(MAX_BLOCK, "block number")?,
            tx_index: self.transaction_index.map_or(0, |index| index.0),
            log_index: log_index.0,
            topic_count,
            body: reader.body.split().freeze(),
            timestamp: self.block_timestamp.map(|t| t.0 as i64).filter(|t| (1..=MAX_TIMESTAMP).contains(t)),
            ..Log::default()
        });
        const_hex::decode_to_slice(address, &mut log.address[..])
            .and_then(|()| const_hex::decode_to_slice(block_hash, &mut log.block_hash[..]))
            .and_then(|()| {
                self.transaction_hash.map_or(Ok(()), |hash| const_hex::decode_to_slice(hash, &mut log.tx_hash[..]))
            })
            .map_err(E::custom)
    }
}
