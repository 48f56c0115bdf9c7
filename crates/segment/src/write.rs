//! Writes rows as Parquet. Every option is fixed here, because a segment is named by its bytes.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, Decimal128Array};
use arrow_buffer::Buffer;
use arrow_schema::Schema;
use arrow_select::concat::concat;
use bytes::Bytes;
use nuthatch_model::{Block, Layout, Rows, Type};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowWriterOptions, compute_leaves};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::data_type::{ByteArray, FixedLenByteArray, FixedLenByteArrayType};
use parquet::errors::Result;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedRowGroupWriter;
use parquet::schema::types::ColumnPath;

use crate::{FieldSummary, Summary};

/// A look-up decodes one page of each column that it shows.
pub const PAGE_ROWS: usize = 8192;

const BATCH_ROWS: usize = 1024;

/// With fewer rows, compression and bloom filters cost more than they save.
const SMALL_ROWS: usize = 256;

const BLOOM_FALSE_POSITIVES: f64 = 0.01;

/// A transaction is looked for in every segment, and each that passes falsely has all its hashes read.
const TRANSACTION_FALSE_POSITIVES: f64 = 0.001;

/// A Parquet file and its entry in the manifest.
#[derive(Clone, Debug)]
pub struct Encoded {
    pub first_block: Block,
    pub last_block: Block,
    pub rows: u64,
    pub weight: u64,
    pub summary: Vec<u8>,
    pub bytes: Bytes,
}

/// One file of some rows that follow each other. The bytes do not depend on how the rows are split.
pub fn encode(layout: &Layout, parts: &[Rows]) -> Encoded {
    let (rows, weight) = parts.iter().fold((0, 0), |sum, part| (sum.0 + part.count(), sum.1 + part.total_weight()));
    let mut bytes = Vec::with_capacity(weight as usize / 3 + 4096);
    let summary = write(&mut bytes, layout, parts, rows).expect("a layout's arrays can be written to memory");
    Encoded {
        first_block: parts[0].first_block(),
        last_block: parts[parts.len() - 1].last_block(),
        rows: rows as u64,
        weight,
        summary: summary.to_bytes(),
        bytes: bytes.into(),
    }
}

fn write(out: &mut Vec<u8>, layout: &Layout, parts: &[Rows], rows: usize) -> Result<Summary> {
    let schema = parts[0].batch().schema();
    let properties = properties(layout, &schema, rows);
    let options = ArrowWriterOptions::new().with_properties(properties.clone()).with_skip_arrow_metadata(true);
    let mut lent = Vec::new();
    let (mut file, factory) =
        ArrowWriter::try_new_with_options(&mut *out, schema.clone(), options)?.into_serialized_writer()?;
    let mut group = file.next_row_group()?;
    let mut writers = schema.fields().iter().zip(factory.create_column_writers(0)?);
    let mut fields = Vec::new();
    // Fields are joined one at a time, so that each is still in the processor's cache when it is written.
    for field in &layout.fields {
        let join = |at| concat(&parts.iter().map(|part| &**part.batch().column(at)).collect::<Vec<_>>());
        let arrays: Vec<ArrayRef> = field.arrays().map(join).collect::<std::result::Result<_, _>>()?;
        for (array, (column, mut general)) in arrays.iter().zip(&mut writers) {
            if let Some((data, width)) = fixed_values(array) {
                // SAFETY: the column's writer is closed by the call, and only its statistics can
                // keep these bytes beyond that. `lent` outlives those, and a summary borrows nothing.
                let bytes = unsafe { std::mem::transmute::<&[u8], &'static [u8]>(&data) };
                write_fixed(&mut group, array, bytes, width)?;
                if properties.statistics_enabled(&column.name().as_str().into()) != EnabledStatistics::None {
                    lent.push(data);
                }
            } else {
                compute_leaves(column, array)?.iter().try_for_each(|leaf| general.write(leaf))?;
                general.close()?.append_to_row_group(&mut group)?;
            }
        }
        fields.push(FieldSummary::of(field, &arrays));
    }
    group.close()?;
    let metadata = file.close()?;
    Ok(Summary::of(layout, fields, &metadata, out))
}

/// The values of an array that Parquet stores as bytes of one length, and that length.
fn fixed_values(array: &ArrayRef) -> Option<(Buffer, usize)> {
    if let Some(fixed) = array.as_fixed_size_binary_opt() {
        return Some((fixed.values().clone(), fixed.value_length() as usize));
    }
    let decimals: &Decimal128Array = array.as_primitive_opt()?;
    Some((decimals.values().iter().map(|value| value.to_be()).collect::<Vec<_>>().into(), 16))
}

/// The general writer counts references to each value, which costs more than encoding it. Static bytes have no count.
fn write_fixed(
    group: &mut SerializedRowGroupWriter<'_, &mut Vec<u8>>,
    array: &dyn Array,
    data: &'static [u8],
    width: usize,
) -> Result<()> {
    let mut column = group.next_column()?.expect("the schema has a column for each array");
    let (mut values, mut levels) = (Vec::<FixedLenByteArray>::new(), Vec::new());
    for first in (0..array.len()).step_by(BATCH_ROWS) {
        let (rows, nulls) = (first..array.len().min(first + BATCH_ROWS), array.nulls());
        let is_valid = |row: &usize| nulls.is_none_or(|nulls| nulls.is_valid(*row));
        levels.extend(rows.clone().map(|row| i16::from(is_valid(&row))));
        values.extend(
            rows.filter(is_valid).map(|row| ByteArray::from(Bytes::from_static(&data[row * width..][..width])).into()),
        );
        column.typed::<FixedLenByteArrayType>().write_batch(&values, Some(&levels), None)?;
        values.clear();
        levels.clear();
    }
    column.close()
}

fn properties(layout: &Layout, schema: &Schema, rows: usize) -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_created_by("nuthatch".to_owned())
        .set_max_row_group_row_count(None)
        .set_data_page_row_count_limit(PAGE_ROWS)
        .set_data_page_size_limit(1 << 20)
        .set_write_batch_size(BATCH_ROWS)
        .set_dictionary_page_size_limit(1 << 20)
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::Chunk);
    if rows < SMALL_ROWS {
        return properties.build();
    }
    properties = properties.set_compression(Compression::ZSTD(ZstdLevel::default()));
    for field in &layout.fields {
        let column = ColumnPath::from(schema.field(field.array).name().as_str());
        properties = match field.ty {
            Type::Integer | Type::Bigint => properties.set_column_encoding(column, Encoding::DELTA_BINARY_PACKED),
            // The lowest and highest of some hashes rule nothing out, and cost as much as encoding them.
            Type::Fixed(_) | Type::Text => properties
                .set_column_statistics_enabled(column.clone(), EnabledStatistics::None)
                .set_column_dictionary_enabled(column.clone(), field.name != "tx_hash")
                .set_column_bloom_filter_fpp(
                    column.clone(),
                    if field.name == "tx_hash" { TRANSACTION_FALSE_POSITIVES } else { BLOOM_FALSE_POSITIVES },
                )
                .set_column_bloom_filter_max_ndv(column, rows as u64),
            // These are what scans spend their time on, and zstd would make them only a little smaller.
            Type::Numeric => properties.set_column_compression(column, Compression::LZ4_RAW),
            _ => properties,
        };
    }
    properties.build()
}
