//! Rows of one table in block order, as an Arrow batch.

use std::ops::Range;

use alloy_primitives::B256;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, RecordBatch};
use arrow_schema::DataType;

use crate::{Block, Checkpoint, Layout};

/// A batch that has a layout's schema and at least one row.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows(RecordBatch);

impl Rows {
    pub fn new(batch: RecordBatch) -> Option<Self> {
        (batch.num_rows() > 0).then_some(Self(batch))
    }

    /// Joins rows of one layout that follow each other.
    pub fn concat(parts: &[Self]) -> Option<Self> {
        let schema = parts.first()?.0.schema();
        let batch = arrow_select::concat::concat_batches(&schema, parts.iter().map(Self::batch));
        Self::new(batch.expect("rows of one table share a schema"))
    }

    pub fn batch(&self) -> &RecordBatch {
        &self.0
    }

    pub fn count(&self) -> usize {
        self.0.num_rows()
    }

    pub fn blocks(&self) -> &[Block] {
        self.0.column(Layout::BLOCK).as_primitive::<Int64Type>().values()
    }

    pub fn first_block(&self) -> Block {
        self.blocks()[0]
    }

    pub fn last_block(&self) -> Block {
        self.blocks()[self.count() - 1]
    }

    /// Each block that has rows, and how many.
    pub fn by_block(&self) -> impl Iterator<Item = (Checkpoint, usize)> {
        let hashes = self.0.column(Layout::BLOCK_HASH).as_fixed_size_binary();
        let mut row = 0;
        self.blocks().chunk_by(|a, b| a == b).map(move |run| {
            let hash = B256::from_slice(hashes.value(row));
            row += run.len();
            (Checkpoint { number: run[0], hash }, run.len())
        })
    }

    /// The rows up to and including `block`, and those after it.
    pub fn split(&self, block: Block) -> (Option<Self>, Option<Self>) {
        let at = self.blocks().partition_point(|&b| b <= block);
        (Self::new(self.0.slice(0, at)), Self::new(self.0.slice(at, self.count() - at)))
    }

    /// The bytes in some rows. It depends on their values alone, so it can decide where to cut.
    pub fn weight(&self, rows: Range<usize>) -> u64 {
        let varying = |offsets: &[i32]| (offsets[rows.end] - offsets[rows.start]) as usize + 4 * rows.len();
        let weigh = |array: &dyn Array| match array.data_type() {
            DataType::Binary => varying(array.as_binary::<i32>().value_offsets()),
            DataType::Utf8 => varying(array.as_string::<i32>().value_offsets()),
            DataType::FixedSizeBinary(width) => *width as usize * rows.len(),
            other => other.primitive_width().unwrap_or(1) * rows.len(),
        };
        self.0.columns().iter().map(|array| weigh(array) as u64).sum()
    }

    pub fn total_weight(&self) -> u64 {
        self.weight(0..self.count())
    }
}
