//! Encodes an input block by block, into bytes that depend on nothing but the block's values.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use arrow_ipc::writer::StreamWriter;
use arrow_ipc::{
    Buffer, FieldNode, Message, MessageArgs, MessageHeader, MetadataVersion, RecordBatch, RecordBatchArgs,
};
use arrow_schema::{DataType, Field, Schema};
use flatbuffers::FlatBufferBuilder;
use nuthatch_model::{Block, Layout, Rows};

use super::{MARKER, ROW};

pub struct Input<'a> {
    /// The message that starts every stream.
    schema: Vec<u8>,
    arrays: &'a [ArrayRef],
    blocks: &'a [Block],
    log_indexes: &'a [i32],
    /// The rows of the block that was encoded last.
    pub current: Range<usize>,
}

impl<'a> Input<'a> {
    pub fn new(layout: &Layout, rows: Option<&'a Rows>) -> Result<Self, String> {
        let stored = layout.schema();
        let mut fields = vec![Arc::new(Field::new(ROW, DataType::Int32, false))];
        fields.extend(stored.fields().iter().cloned());
        let writer = StreamWriter::try_new(Vec::<u8>::new(), &Schema::new(fields));
        let schema = writer.map_err(|cause| format!("internal error: {cause}"))?.get_ref().clone();
        let Some(rows) = rows else {
            return Ok(Self { schema, arrays: &[], blocks: &[], log_indexes: &[], current: 0..0 });
        };
        let arrays = rows.batch().columns();
        if !arrays.iter().map(|array| array.data_type()).eq(stored.fields().iter().map(|field| field.data_type())) {
            return Err("internal error: a handler's input does not have its table's layout".to_owned());
        }
        let log_indexes =
            layout.field("log_index").and_then(|field| arrays[field.array].as_primitive_opt::<Int32Type>());
        let log_indexes = log_indexes.map(|array| &array.values()[..]).unwrap_or_default();
        Ok(Self { schema, arrays, blocks: rows.blocks(), log_indexes, current: 0..0 })
    }

    pub fn next_block(&self) -> Option<Block> {
        self.blocks.get(self.current.end).copied()
    }

    /// Where a row stands on the chain.
    pub fn position(&self, row: usize) -> (Block, Option<i32>) {
        (self.blocks[row], self.log_indexes.get(row).copied())
    }

    /// Moves on to `block`, and returns a stream with one batch, or with none if it has no rows here.
    pub fn encode(&mut self, block: Block) -> Vec<u8> {
        let start = self.current.end;
        let count = self.blocks[start..].iter().take_while(|&&other| other == block).count();
        self.current = start..start + count;
        let mut stream = self.schema.clone();
        if count > 0 {
            let mut body = Body::default();
            body.nodes.push(FieldNode::new(count as i64, 0));
            body.buffer(|_| {});
            body.buffer(|out| out.extend((0..count as i32).flat_map(i32::to_le_bytes)));
            for array in self.arrays {
                body.array(array.as_ref(), &self.current);
            }
            body.write(count, &mut stream);
        }
        stream.extend(MARKER);
        stream.extend([0_u8; 4]);
        stream
    }
}

#[derive(Default)]
struct Body {
    nodes: Vec<FieldNode>,
    buffers: Vec<Buffer>,
    bytes: Vec<u8>,
}

impl Body {
    /// Whatever lies under a null or beside the rows is left out, since it varies with their history.
    fn array(&mut self, array: &dyn Array, rows: &Range<usize>) {
        let nulls = array.nulls().map(|all| all.slice(rows.start, rows.len())).filter(|some| some.null_count() > 0);
        let valid = |row: usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row - rows.start));
        self.nodes.push(FieldNode::new(rows.len() as i64, nulls.as_ref().map_or(0, |nulls| nulls.null_count()) as i64));
        self.bits(if nulls.is_some() { rows.clone() } else { 0..0 }, valid);
        let (values, width) = match array.data_type() {
            DataType::Boolean => {
                let array = array.as_boolean();
                return self.bits(rows.clone(), |row| valid(row) && array.value(row));
            }
            DataType::Binary => {
                let array = array.as_binary::<i32>();
                return self.varying(rows, |row| if valid(row) { array.value(row) } else { &[] });
            }
            DataType::Utf8 => {
                let array = array.as_string::<i32>();
                return self.varying(rows, |row| if valid(row) { array.value(row).as_bytes() } else { &[] });
            }
            DataType::Int32 => (array.as_primitive::<Int32Type>().values().inner().as_slice(), 4),
            DataType::Int64 => (array.as_primitive::<Int64Type>().values().inner().as_slice(), 8),
            DataType::Decimal128(..) => (array.as_primitive::<Decimal128Type>().values().inner().as_slice(), 16),
            DataType::FixedSizeBinary(width) => (array.as_fixed_size_binary().value_data(), *width as usize),
            other => unreachable!("no layout has an array of {other}"),
        };
        self.buffer(|out| {
            let start = out.len();
            out.extend_from_slice(&values[rows.start * width..rows.end * width]);
            if let Some(nulls) = &nulls {
                for row in (0..rows.len()).filter(|&row| nulls.is_null(row)) {
                    out[start + row * width..][..width].fill(0);
                }
            }
        });
    }

    fn bits(&mut self, rows: Range<usize>, is_set: impl Fn(usize) -> bool) {
        self.buffer(|out| {
            let start = out.len();
            out.resize(start + rows.len().div_ceil(8), 0);
            for (bit, row) in rows.enumerate() {
                out[start + bit / 8] |= u8::from(is_set(row)) << (bit % 8);
            }
        });
    }

    fn varying<'v>(&mut self, rows: &Range<usize>, value: impl Fn(usize) -> &'v [u8]) {
        self.buffer(|out| {
            let mut end = 0_i32;
            out.extend(end.to_le_bytes());
            for row in rows.clone() {
                end += value(row).len() as i32;
                out.extend(end.to_le_bytes());
            }
        });
        self.buffer(|out| rows.clone().for_each(|row| out.extend_from_slice(value(row))));
    }

    fn buffer(&mut self, fill: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        fill(&mut self.bytes);
        self.buffers.push(Buffer::new(start as i64, (self.bytes.len() - start) as i64));
        pad(&mut self.bytes);
    }

    fn write(&self, rows: usize, stream: &mut Vec<u8>) {
        let mut builder = FlatBufferBuilder::with_capacity(1024);
        let nodes = Some(builder.create_vector(&self.nodes));
        let buffers = Some(builder.create_vector(&self.buffers));
        let batch = RecordBatchArgs { length: rows as i64, nodes, buffers, ..Default::default() };
        let message = MessageArgs {
            version: MetadataVersion::V5,
            header_type: MessageHeader::RecordBatch,
            header: Some(RecordBatch::create(&mut builder, &batch).as_union_value()),
            bodyLength: self.bytes.len() as i64,
            custom_metadata: None,
        };
        let message = Message::create(&mut builder, &message);
        builder.finish(message, None);
        let metadata = builder.finished_data();
        stream.reserve(metadata.len() + self.bytes.len() + 24);
        stream.extend(MARKER);
        stream.extend((metadata.len().next_multiple_of(8) as u32).to_le_bytes());
        stream.extend_from_slice(metadata);
        pad(stream);
        stream.extend_from_slice(&self.bytes);
    }
}

fn pad(bytes: &mut Vec<u8>) {
    bytes.resize(bytes.len().next_multiple_of(8), 0);
}
