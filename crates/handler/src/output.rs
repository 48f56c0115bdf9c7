//! Gathers what a guest returns into arrays that the rest of Nuthatch can trust.

use std::ops::Range;

use alloy_primitives::U256;
use arrow_array::{ArrayRef, UInt32Array};
use arrow_schema::{DataType, SchemaRef};
use nuthatch_decode::{Builder, Value};
use nuthatch_model::{Field, Layout, Type, text};

use crate::ipc::{Column, Input, ROW, Slot, Stream};
use crate::limits::{MB, OUTPUT_BYTES};
use crate::{Output, json};

/// What a value counts for besides its bytes, so that nulls and empty strings are limited too.
const VALUE_BYTES: usize = 16;

pub struct Collector<'a> {
    fields: &'a [Field],
    schema: SchemaRef,
    builders: Vec<Builder>,
    sources: Vec<(usize, usize)>,
    bytes: usize,
}

impl<'a> Collector<'a> {
    pub fn new(layout: &'a Layout) -> Self {
        let builders = layout.fields.iter().map(|field| Builder::new(field.ty, 0)).collect();
        Self { fields: &layout.fields, schema: layout.schema(), builders, sources: Vec::new(), bytes: 0 }
    }

    /// Adds what was returned for the inputs' current block.
    pub fn add(&mut self, inputs: &[Input<'_>], streams: &[Vec<u8>]) -> Result<(), String> {
        if streams.len() > inputs.len() {
            return Err(format!("the handler returned {} streams for {} inputs", streams.len(), inputs.len()));
        }
        for (index, bytes) in streams.iter().enumerate().filter(|(_, bytes)| !bytes.is_empty()) {
            let added = self.add_stream(index, &inputs[index].current, bytes);
            added.map_err(|cause| format!("the handler's output for input {} {cause}", index + 1))?;
        }
        Ok(())
    }

    pub fn finish(self, inputs: &[Input<'_>]) -> Result<Output, String> {
        let sources = self.sources;
        let arrays: Vec<ArrayRef> = self.builders.into_iter().flat_map(Builder::finish).collect();
        let key = |&(input, row): &(usize, usize)| (inputs[input].position(row), input, row);
        if sources.iter().map(key).is_sorted() {
            return Ok(Output { sources, arrays });
        }
        // The sort is stable, so the rows of one source keep the handler's order.
        let mut order: Vec<u32> = (0..sources.len() as u32).collect();
        order.sort_by_key(|&row| key(&sources[row as usize]));
        let sources = order.iter().map(|&row| sources[row as usize]).collect();
        let order = UInt32Array::from(order);
        let arrays: Result<_, _> = arrays.iter().map(|array| arrow_select::take::take(array, &order, None)).collect();
        Ok(Output { sources, arrays: arrays.map_err(|cause| format!("internal error: {cause}"))? })
    }

    fn add_stream(&mut self, input: usize, rows: &Range<usize>, bytes: &[u8]) -> Result<(), String> {
        let mut stream = Stream::open(bytes)?;
        // A stream without rows needs no columns.
        let mut next = stream.next_batch()?;
        if next.is_none() {
            return Ok(());
        }
        let source = stream.find(ROW, &DataType::Int32)?.ok_or_else(|| format!("has no column \"{ROW}\""))?;
        let slots = self.find_columns(&stream)?;
        while let Some(batch) = next {
            let source = batch.column(source)?;
            charge(&mut self.bytes, batch.rows * VALUE_BYTES)?;
            for row in 0..batch.rows {
                let named = source.value(row).map(|bytes| u32::from_le_bytes(sized(bytes)) as usize);
                let named = named.filter(|&named| named < rows.len());
                let named = named.ok_or_else(|| format!("has a \"{ROW}\" that is none of its {} rows", rows.len()))?;
                self.sources.push((input, rows.start + named));
            }
            for ((field, builder), slots) in self.fields.iter().zip(&mut self.builders).zip(&slots) {
                let [first, second] = slots.map(|slot| slot.map(|slot| batch.column(slot)).transpose());
                append(field, builder, &[first?, second?], batch.rows, &mut self.bytes)?;
            }
            next = stream.next_batch()?;
        }
        Ok(())
    }

    /// Each field's arrays in the stream. One of a wide integer's two is enough.
    fn find_columns(&self, stream: &Stream<'_>) -> Result<Vec<[Option<Slot>; 2]>, String> {
        let mut arrays = &self.schema.fields()[..];
        let mut found = Vec::with_capacity(self.fields.len());
        for field in self.fields {
            let (own, rest) = arrays.split_at(field.arrays().len());
            arrays = rest;
            let mut slots = [None; 2];
            for (slot, array) in slots.iter_mut().zip(own) {
                *slot = stream.find(array.name(), array.data_type())?;
            }
            if slots.iter().all(Option::is_none) {
                let names: Vec<_> = own.iter().map(|array| array.name().as_str()).collect();
                return Err(format!("has no column \"{}\"", names.join("\" or \"")));
            }
            found.push(slots);
        }
        Ok(found)
    }
}

fn append(
    field: &Field,
    builder: &mut Builder,
    columns: &[Option<Column<'_>>; 2],
    rows: usize,
    total: &mut usize,
) -> Result<(), String> {
    for row in 0..rows {
        let [value, wide] = columns.each_ref().map(|column| column.as_ref()?.value(row));
        let bytes = value.or(wide).unwrap_or_default();
        // In text, each NUL becomes a character of four bytes.
        let nuls = if field.ty == Type::Text { bytes.iter().filter(|&&byte| byte == 0).count() } else { 0 };
        charge(total, VALUE_BYTES + bytes.len() + 3 * nuls)?;
        let pushed = match value.or(wide) {
            None if !field.nullable => Err("is null".to_owned()),
            _ => read(field.ty, value, wide).map(|value| builder.push(&value)),
        };
        pushed.map_err(|cause| format!("has a value in column \"{}\" that {cause}", field.name))?;
    }
    Ok(())
}

fn charge(total: &mut usize, bytes: usize) -> Result<(), String> {
    *total += bytes;
    if *total > OUTPUT_BYTES {
        return Err(format!("brings the rows of one range of blocks to more than {} MB", OUTPUT_BYTES / MB));
    }
    Ok(())
}

/// Checks a value, which has its field's Arrow type, and puts it in the one form that scans rely on.
#[inline]
fn read<'v>(ty: Type, value: Option<&'v [u8]>, wide: Option<&[u8]>) -> Result<Value<'v>, String> {
    let bytes = match (value, wide) {
        (None, None) => return Ok(Value::Null),
        (Some(bytes), None) => bytes,
        (None, Some(bytes)) if bytes.len() == 32 => return Ok(large(false, U256::from_be_slice(bytes))),
        (None, Some([0xff, bytes @ ..])) if bytes.len() == 32 => return Ok(large(true, U256::from_be_slice(bytes))),
        (None, Some(_)) => return Err("is neither 32 bytes, nor 0xff and 32 bytes".into()),
        (Some(_), Some(_)) => return Err("is set in both of its arrays".into()),
    };
    let utf8 = || str::from_utf8(bytes).map_err(|_| "is not UTF-8");
    Ok(match ty {
        Type::Bool => Value::Bool(bytes[0] == 1),
        Type::Integer => Value::Small(i32::from_le_bytes(sized(bytes)).into()),
        Type::Bigint | Type::Time => Value::Small(i64::from_le_bytes(sized(bytes))),
        Type::Numeric => {
            let value = i128::from_le_bytes(sized(bytes));
            large(value < 0, U256::from(value.unsigned_abs()))
        }
        Type::Fixed(width) if bytes.len() != usize::from(width) => return Err("has the wrong width".into()),
        Type::Fixed(_) | Type::Bytes => Value::Bytes(bytes),
        // Stand-ins that came with the input must stay as they are, so only NUL is replaced.
        Type::Text if bytes.contains(&0) => Value::Text(utf8()?.replace('\0', &text::from_bytes(&[0])).into()),
        Type::Text => Value::Text(utf8()?.into()),
        Type::Json => {
            let text = utf8()?;
            json::check(text)?;
            Value::Text(text.into())
        }
    })
}

fn large(negative: bool, magnitude: U256) -> Value<'static> {
    Value::Large { negative, magnitude }
}

fn sized<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.try_into().expect("the column's type was checked")
}
