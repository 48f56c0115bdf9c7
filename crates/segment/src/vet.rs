//! Opens a file that may be hostile. The Parquet library recurses as deep as a schema is nested and
//! allocates what a header claims, and neither failure can be caught. So the parts that decide those
//! must have exactly the form that [`crate::encode`] gives them before the library sees them.

use std::sync::Arc;

use bytes::Bytes;
use nuthatch_model::Layout;
use parquet::arrow::ArrowSchemaConverter;
use parquet::basic::Type;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataReader, ParquetMetaDataWriter,
};
use parquet::file::page_index::offset_index::PageLocation;
use parquet::file::serialized_reader::SerializedPageReader;

use crate::{Error, Reader, Result, Source};

const MAX_ROWS: i64 = 1 << 22;
const MAX_METADATA_BYTES: usize = 4 << 20;

/// A reader of one row group of the layout's columns, which unpack to at most `max_bytes`.
pub(crate) fn open(layout: &Layout, bytes: &Bytes, max_bytes: i64) -> Result<Reader> {
    let foreign = || Error::from("the file is not a segment of this table");
    let opening = opening(layout).map_err(Error::from)?;
    let footer = footer(bytes).filter(|footer| footer.starts_with(&opening)).ok_or_else(foreign)?;
    let metadata = ParquetMetaDataReader::decode_metadata(footer).map_err(Error::from)?;
    let (file, [group]) = (metadata.file_metadata(), metadata.row_groups()) else { return Err(foreign()) };
    let index_bytes = |chunk: &ColumnChunkMetaData| chunk.offset_index_length().unwrap_or(0) as u32 as usize;
    let rows = file.num_rows();
    // A key could bring an Arrow schema, which would override the one that has been checked.
    if file.key_value_metadata().is_some_and(|keys| !keys.is_empty())
        || group.num_rows() != rows
        || !(1..=MAX_ROWS).contains(&rows)
        || group.columns().iter().map(index_bytes).sum::<usize>() > MAX_METADATA_BYTES
    {
        return Err(foreign());
    }

    let reader = Reader::open(Source::unchecked(bytes.clone()))?;
    let (index, mut room) = (reader.metadata.metadata().page_index_for_row_group(0), max_bytes);
    for (position, chunk) in group.columns().iter().enumerate() {
        let mut size = index
            .page_locations(position)
            .and_then(|pages| page_bytes(bytes, chunk, pages, rows))
            .ok_or_else(foreign)?;
        if size <= room {
            size = size.max(value_bytes(bytes, chunk, rows).map_err(Error::from)?);
        }
        room -= size;
        if room < 0 {
            return Err(Error::from("the file is larger than a segment can be"));
        }
    }
    Ok(reader)
}

fn footer(bytes: &[u8]) -> Option<&[u8]> {
    let (rest, length) = bytes.strip_suffix(b"PAR1")?.split_last_chunk::<4>()?;
    let length = u32::from_le_bytes(*length) as usize;
    rest.get(rest.len().checked_sub(length)?..).filter(|_| length <= MAX_METADATA_BYTES)
}

/// How a segment's footer begins: all that comes before the number of rows, which is the schema.
fn opening(layout: &Layout) -> std::result::Result<Vec<u8>, ParquetError> {
    let schema = Arc::new(ArrowSchemaConverter::new().convert(&layout.schema())?);
    let metadata = ParquetMetaData::new(FileMetaData::new(1, 0, None, None, schema, None), Vec::new());
    let mut footer = Vec::new();
    ParquetMetaDataWriter::new(&mut footer, &metadata).finish()?;
    // In Thrift's compact protocol, these say that there are no rows and no row groups.
    let count = footer.windows(4).rposition(|bytes| bytes == [0x16, 0, 0x19, 0x0c]);
    footer.truncate(count.map_or(footer.len(), |at| at + 1));
    Ok(footer)
}

/// What a column's pages unpack to, if they follow each other as its index says.
fn page_bytes(bytes: &[u8], chunk: &ColumnChunkMetaData, locations: &[PageLocation], rows: i64) -> Option<i64> {
    let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
    let (mut at, mut row, mut unpacked) = (start, 0, 0);
    if chunk.dictionary_page_offset().is_some() {
        let page = Page::at(bytes, at, &DICTIONARY).filter(|page| page.values <= rows)?;
        (at, unpacked) = (at + page.length, page.unpacked);
    }
    for location in locations {
        let listed = (location.offset, i64::from(location.compressed_page_size), location.first_row_index);
        let page = Page::at(bytes, at, &DATA).filter(|page| listed == (at, page.length, row))?;
        (at, row, unpacked) = (at + page.length, row + page.values, unpacked + page.unpacked);
    }
    (row == rows && at - start == chunk.compressed_size()).then_some(unpacked)
}

/// What a column's values take once a dictionary or an encoding no longer spares their repetition.
fn value_bytes(bytes: &Bytes, chunk: &ColumnChunkMetaData, rows: i64) -> std::result::Result<i64, ParquetError> {
    if chunk.column_type() != Type::BYTE_ARRAY || chunk.dictionary_page_offset().is_none() {
        let width = if chunk.column_type() == Type::BOOLEAN { 1 } else { chunk.column_descr().type_length().max(4) };
        return Ok(rows * i64::from(width));
    }
    // This reader's values share the dictionary's memory.
    let pages = SerializedPageReader::new(Arc::new(bytes.clone()), chunk, rows as usize, None)?;
    let mut column = ColumnReaderImpl::<ByteArrayType>::new(chunk.column_descr_ptr(), Box::new(pages));
    let (mut total, mut levels, mut values) = (0, Vec::<i16>::new(), Vec::<ByteArray>::new());
    while column.read_records(8192, Some(&mut levels), None, &mut values)?.0 > 0 {
        total += values.drain(..).map(|value| value.len() as i64).sum::<i64>();
        levels.clear();
    }
    Ok(total)
}

/// The fixed bytes of a page's header, in Thrift's compact protocol, where 0x15 announces a number.
struct Form {
    kind: i64,
    /// Opens the part that has the number of values and their encoding.
    detail: &'static [u8],
    encodings: &'static [i64],
    end: &'static [u8],
}

/// Plain, delta-packed integers, or keys into a dictionary. Other encodings carry sizes of their own.
const DATA: Form = Form { kind: 0, detail: &[0x2c], encodings: &[0, 5, 8], end: &[0x15, 6, 0x15, 6, 0, 0] };
const DICTIONARY: Form = Form { kind: 2, detail: &[0x4c], encodings: &[0], end: &[0x12, 0, 0] };

struct Page {
    /// With its header.
    length: i64,
    unpacked: i64,
    values: i64,
}

impl Page {
    fn at(bytes: &[u8], offset: i64, form: &Form) -> Option<Self> {
        let whole = bytes.get(usize::try_from(offset).ok()?..)?;
        let mut rest = whole;
        let (kind, unpacked, packed) = (number(&mut rest)?, number(&mut rest)?, number(&mut rest)?);
        rest = rest.strip_prefix(form.detail)?;
        let (values, encoding) = (number(&mut rest)?, number(&mut rest)?);
        rest = rest.strip_prefix(form.end)?;
        let page = Self { length: (whole.len() - rest.len()) as i64 + packed, unpacked: unpacked.max(packed), values };
        (kind == form.kind && form.encodings.contains(&encoding) && packed <= rest.len() as i64).then_some(page)
    }
}

/// Takes the next field, which must be an `i32` that is not negative.
fn number(rest: &mut &[u8]) -> Option<i64> {
    let field = (*rest).strip_prefix(&[0x15_u8])?;
    let (digits, after) = field.split_at(field.iter().take(5).position(|byte| *byte < 0x80)? + 1);
    let zigzag = digits.iter().rfold(0_i64, |sum, byte| (sum << 7) | i64::from(byte & 0x7f));
    *rest = after;
    (zigzag & 1 == 0 && zigzag < 1 << 32).then_some(zigzag >> 1)
}
