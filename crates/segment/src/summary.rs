//! What the manifest knows of a file without opening it. It is derived from the file alone.

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, PrimitiveArray};
use num_bigint::BigInt;
use nuthatch_model::wide::{self, Total};
use nuthatch_model::{Field, Layout, Type};
use parquet::bloom_filter::Sbbf;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use serde::{Deserialize, Serialize};

use crate::source::checksums;
use crate::{Error, Result, Source};

const BLOOM_BLOCK: u64 = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub fields: Vec<FieldSummary>,
    pub length: u64,
    /// A CRC-32 of each stretch of the file, so that a read can be checked without hashing it all.
    pub(crate) checksums: Vec<[u8; 4]>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FieldSummary {
    pub nulls: u64,
    /// The lowest and highest value, of numbers and of bytes that are the same in every row.
    pub range: Option<(Scalar, Scalar)>,
    pub sum: Option<Scalar>,
    pub bloom: Option<Bloom>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scalar {
    Narrow(i128),
    Wide(BigInt),
    Bytes(Vec<u8>),
}

impl From<BigInt> for Scalar {
    fn from(value: BigInt) -> Self {
        i128::try_from(&value).map_or(Self::Wide(value), Self::Narrow)
    }
}

/// Where a column's bloom filter lies in the file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bloom {
    offset: u64,
    blocks: u64,
}

impl Summary {
    /// Stored beside each summary. It changes with the encoding or the meaning of any field, and a summary
    /// that has another number is derived again with [`crate::inspect`].
    pub const FORMAT: i64 = 1;

    pub(crate) fn of(layout: &Layout, fields: Vec<FieldSummary>, metadata: &ParquetMetaData, bytes: &[u8]) -> Self {
        let with_bloom = |(field, summary): (&Field, _)| FieldSummary {
            bloom: Bloom::of(metadata.row_group(0).column(field.array)),
            ..summary
        };
        Self {
            fields: layout.fields.iter().zip(fields).map(with_bloom).collect(),
            length: bytes.len() as u64,
            checksums: checksums(bytes).collect(),
        }
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes).map_err(Error::from)
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        postcard::to_vec(self).expect("a summary can be written to memory")
    }
}

impl FieldSummary {
    pub(crate) fn of(field: &Field, arrays: &[ArrayRef]) -> Self {
        let array = &arrays[0];
        let numbers = match field.ty {
            Type::Integer => Self::of_numbers(array.as_primitive::<Int32Type>(), []),
            Type::Bigint => Self::of_numbers(array.as_primitive::<Int64Type>(), []),
            Type::Numeric => {
                let wide = arrays[1].as_binary::<i32>();
                let wide = wide.iter().flatten().map(wide::load).take(wide.len() - wide.null_count());
                let numbers = Self::of_numbers(array.as_primitive::<Decimal128Type>(), wide);
                // A row is NULL if neither of the two arrays has it.
                let nulls = (array.null_count() + arrays[1].null_count()).saturating_sub(array.len());
                return Self { nulls: nulls as u64, ..numbers };
            }
            Type::Fixed(width) if array.null_count() == 0 => {
                let (bytes, width) = (array.as_fixed_size_binary().value_data(), usize::from(width));
                let only =
                    (bytes[width..] == bytes[..bytes.len() - width]).then(|| Scalar::Bytes(bytes[..width].to_vec()));
                Self { range: only.clone().zip(only), ..Self::default() }
            }
            _ => Self::default(),
        };
        Self { nulls: array.null_count() as u64, ..numbers }
    }

    fn of_numbers<T: ArrowPrimitiveType<Native: Into<i128>>>(
        narrow: &PrimitiveArray<T>,
        wide: impl IntoIterator<Item = BigInt>,
    ) -> Self {
        let (mut low, mut high, mut sum) = (i128::MAX, i128::MIN, Total::default());
        let stretches = match narrow.nulls() {
            Some(nulls) => nulls.valid_slices().collect(),
            None => vec![(0, narrow.len())],
        };
        for (start, end) in stretches {
            for &value in &narrow.values()[start..end] {
                let value = value.into();
                (low, high) = (low.min(value), high.max(value));
                sum.add(value);
            }
        }
        let mut range = (low <= high).then(|| (BigInt::from(low), BigInt::from(high)));
        for value in wide {
            sum.add_wide(&value);
            range = Some(match range {
                Some((low, high)) if value < low => (value, high),
                Some((low, high)) => (low, high.max(value)),
                None => (value.clone(), value),
            });
        }
        let sum = range.is_some().then(|| sum.value().into());
        Self { range: range.map(|(low, high)| (low.into(), high.into())), sum, ..Self::default() }
    }
}

impl Bloom {
    pub(crate) fn of(chunk: &ColumnChunkMetaData) -> Option<Self> {
        // The bits are a power of two in size, and follow a header that is shorter than a block.
        let length = chunk.bloom_filter_length()? as u64;
        let blocks = length / BLOOM_BLOCK;
        Some(Self { offset: chunk.bloom_filter_offset()? as u64 + length - blocks * BLOOM_BLOCK, blocks })
    }

    /// Reads only the one block of the filter that `value` falls in.
    pub fn may_contain(&self, source: &Source, value: &[u8]) -> Result<bool> {
        let block = ((twox_hash::XxHash64::oneshot(0, value) >> 32) * self.blocks) >> 32;
        Ok(Sbbf::new(&source.read(self.offset + block * BLOOM_BLOCK, BLOOM_BLOCK as usize)?).check(value))
    }

    /// Roughly how many different values the column has, since a filter is sized for that.
    pub fn distinct(&self) -> f64 {
        self.blocks as f64 * 18.0
    }
}
