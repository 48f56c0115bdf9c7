//! Works out the manifest's entry for a file that was written elsewhere, from its bytes alone.

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::BooleanBuffer;
use bytes::Bytes;
use nuthatch_model::{Field, Layout, Type};

use crate::{Encoded, Error, FieldSummary, Reader, Result, Summary, vet};

/// A segment is cut at 24 MB of values, so only one huge block could come near this.
const MAX_VALUE_BYTES: i64 = 256 << 20;

/// What [`crate::encode`] gave for a file, except for its weight, which only hot batches need.
pub fn inspect(layout: &Layout, bytes: Bytes) -> Result<Encoded> {
    let reader = vet::open(layout, &bytes, MAX_VALUE_BYTES)?;
    let group = reader.metadata.metadata().row_group(0);
    let rows = group.num_rows();
    let ends = BooleanBuffer::collect_bool(rows as usize, |row| row == 0 || row + 1 == rows as usize);
    let (mut fields, mut blocks) = (Vec::new(), (0, 0));
    for field in &layout.fields {
        let arrays = telling_rows(&reader, field, &ends)?;
        if field.array == Layout::BLOCK {
            let numbers = arrays[0].as_primitive::<Int64Type>().values();
            if !numbers.is_sorted() {
                return Err(Error::from("the rows are not in block order"));
            }
            blocks = (numbers[0], numbers[numbers.len() - 1]);
        }
        if field.ty == Type::Numeric && !is_well_formed(&arrays[0], &arrays[1]) {
            return Err(Error::from(format!("column {:?} has a malformed number", field.name)));
        }
        let chunk = group.column(field.array);
        let is_within = |number: i64| (0..=bytes.len() as i64).contains(&number);
        if !chunk.bloom_filter_offset().into_iter().chain(chunk.bloom_filter_length().map(i64::from)).all(is_within) {
            return Err(Error::from("a bloom filter lies outside the file"));
        }
        fields.push(FieldSummary::of(field, &arrays));
    }
    let summary = Summary::of(layout, fields, reader.metadata.metadata(), &bytes).to_bytes();
    Ok(Encoded { first_block: blocks.0, last_block: blocks.1, rows: rows as u64, weight: 0, summary, bytes })
}

/// The rows of a field that decide its summary. Hashes and addresses are most of a file, and their
/// summary only says whether all are the same, which the first and the last row seldom leave open.
fn telling_rows(reader: &Reader, field: &Field, ends: &BooleanBuffer) -> Result<Vec<ArrayRef>> {
    let positions: Vec<_> = field.arrays().collect();
    if matches!(field.ty, Type::Fixed(_)) && !field.nullable {
        let arrays = reader.read(&positions, Some(ends))?;
        if FieldSummary::of(field, &arrays).range.is_none() {
            return Ok(arrays);
        }
    }
    reader.read(&positions, None)
}

fn is_well_formed(narrow: &ArrayRef, wide: &ArrayRef) -> bool {
    wide.null_count() == wide.len()
        || wide
            .as_binary::<i32>()
            .iter()
            .enumerate()
            .all(|(row, value)| value.is_none_or(|value| narrow.is_null(row) && matches!(value.len(), 32 | 33)))
}
