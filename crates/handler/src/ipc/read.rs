//! Reads a guest's stream in place. Every length and offset is checked before it is used.

use arrow_ipc::{Endianness, Field, Message, RecordBatch, Type};
use arrow_schema::DataType;
use flatbuffers::VerifierOptions;

use super::MARKER;
use crate::excerpt;

pub struct Stream<'a> {
    rest: &'a [u8],
    fields: Vec<(&'a str, DataType, Slot)>,
}

/// Where a column lies in each batch.
#[derive(Clone, Copy)]
pub struct Slot {
    node: usize,
    buffer: usize,
    shape: Shape,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Bit,
    Fixed(usize),
    Varying,
}

pub struct Batch<'a> {
    pub rows: usize,
    header: RecordBatch<'a>,
    body: &'a [u8],
}

/// A column that is known to have a value or a null in each row of its batch.
pub struct Column<'a> {
    shape: Shape,
    validity: Option<&'a [u8]>,
    offsets: &'a [[u8; 4]],
    values: &'a [u8],
}

fn malformed(what: &str) -> String {
    format!("is not a valid Arrow IPC stream: {what}")
}

impl<'a> Stream<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self, String> {
        let mut stream = Self { rest: bytes, fields: Vec::new() };
        let schema = stream.next_message()?.and_then(|(message, _)| message.header_as_schema());
        let schema = schema.filter(|schema| schema.endianness() == Endianness::Little);
        let schema = schema.ok_or_else(|| malformed("it does not start with a little-endian schema"))?;
        let mut buffer = 0;
        for (node, field) in schema.fields().into_iter().flatten().enumerate() {
            let name = field.name().unwrap_or_default();
            let Some((ty, shape)) = type_of(field) else {
                return Err(format!("has a column \"{}\" of an Arrow type that no table stores", excerpt(name)));
            };
            stream.fields.push((name, ty, Slot { node, buffer, shape }));
            buffer += if shape == Shape::Varying { 3 } else { 2 };
        }
        Ok(stream)
    }

    /// The first column of that name, which must have that type.
    pub fn find(&self, name: &str, ty: &DataType) -> Result<Option<Slot>, String> {
        match self.fields.iter().find(|field| field.0 == name) {
            Some((_, found, _)) if found != ty => Err(format!("has column \"{name}\" as {found} instead of {ty}")),
            field => Ok(field.map(|field| field.2)),
        }
    }

    /// The next batch that has rows.
    pub fn next_batch(&mut self) -> Result<Option<Batch<'a>>, String> {
        while let Some((message, body)) = self.next_message()? {
            let header = message.header_as_record_batch().ok_or_else(|| malformed("a message is not a batch"))?;
            if header.compression().is_some() {
                return Err("is compressed, which is not supported".to_owned());
            }
            let rows = u32::try_from(header.length()).map_err(|_| malformed("a row count is out of range"))?;
            if rows > 0 {
                return Ok(Some(Batch { rows: rows as usize, header, body }));
            }
        }
        Ok(None)
    }

    fn next_message(&mut self) -> Result<Option<(Message<'a>, &'a [u8])>, String> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let framed = self.rest.strip_prefix(MARKER.as_slice()).and_then(|rest| rest.split_first_chunk::<4>());
        let (length, rest) = framed.ok_or_else(|| malformed("a message has no marker"))?;
        let length = u32::from_le_bytes(*length) as usize;
        if length == 0 {
            // Rows after the end would be lost without a word.
            return if rest.is_empty() { Ok(None) } else { Err(malformed("bytes follow its end")) };
        }
        let (metadata, rest) = rest.split_at_checked(length).ok_or_else(|| malformed("it is cut short"))?;
        // Offsets may all point at the same bytes, which would make a small message slow to verify.
        let options = VerifierOptions { max_tables: 10_000, max_apparent_size: 16 * length, ..Default::default() };
        let message = arrow_ipc::root_as_message_with_opts(&options, metadata);
        let message = message.map_err(|_| malformed("a message's metadata is damaged"))?;
        let body = usize::try_from(message.bodyLength()).ok().and_then(|length| rest.split_at_checked(length));
        let (body, rest) = body.ok_or_else(|| malformed("it is cut short"))?;
        self.rest = rest;
        Ok(Some((message, body)))
    }
}

fn type_of(field: Field<'_>) -> Option<(DataType, Shape)> {
    if field.dictionary().is_some() {
        return None;
    }
    match field.type_type() {
        Type::Bool => Some((DataType::Boolean, Shape::Bit)),
        Type::Binary => Some((DataType::Binary, Shape::Varying)),
        Type::Utf8 => Some((DataType::Utf8, Shape::Varying)),
        Type::Int => match field.type_as_int().filter(|int| int.is_signed())?.bitWidth() {
            32 => Some((DataType::Int32, Shape::Fixed(4))),
            64 => Some((DataType::Int64, Shape::Fixed(8))),
            _ => None,
        },
        Type::Decimal => {
            let decimal = field.type_as_decimal().filter(|decimal| decimal.bitWidth() == 128)?;
            let ty = DataType::Decimal128(decimal.precision().try_into().ok()?, decimal.scale().try_into().ok()?);
            Some((ty, Shape::Fixed(16)))
        }
        Type::FixedSizeBinary => {
            let width = field.type_as_fixed_size_binary()?.byteWidth();
            Some((DataType::FixedSizeBinary(width), Shape::Fixed(width.try_into().ok()?)))
        }
        _ => None,
    }
}

impl<'a> Batch<'a> {
    pub fn column(&self, slot: Slot) -> Result<Column<'a>, String> {
        self.checked_column(slot).ok_or_else(|| malformed("a column's buffers do not hold its rows"))
    }

    fn checked_column(&self, Slot { node, buffer, shape }: Slot) -> Option<Column<'a>> {
        let node = self.header.nodes().filter(|nodes| node < nodes.len())?.get(node);
        if node.length() != self.header.length() {
            return None;
        }
        let bitmap = self.rows.div_ceil(8);
        let validity = if node.null_count() == 0 { None } else { Some(self.buffer(buffer)?.get(..bitmap)?) };
        let second = self.buffer(buffer + 1)?;
        let mut offsets: &[[u8; 4]] = &[];
        let values = match shape {
            Shape::Bit => second.get(..bitmap)?,
            Shape::Fixed(width) => second.get(..self.rows.checked_mul(width)?)?,
            Shape::Varying => {
                offsets = second.as_chunks::<4>().0.get(..=self.rows)?;
                let values = self.buffer(buffer + 2)?.get(..offset(offsets[self.rows]))?;
                offsets.iter().copied().map(offset).is_sorted().then_some(values)?
            }
        };
        Some(Column { shape, validity, offsets, values })
    }

    fn buffer(&self, index: usize) -> Option<&'a [u8]> {
        let buffer = self.header.buffers().filter(|buffers| index < buffers.len())?.get(index);
        let (start, length) = (usize::try_from(buffer.offset()).ok()?, usize::try_from(buffer.length()).ok()?);
        self.body.get(start..)?.get(..length)
    }
}

impl<'a> Column<'a> {
    /// A value's bytes. Those of a Boolean are one byte, 0 or 1.
    #[inline]
    pub fn value(&self, row: usize) -> Option<&'a [u8]> {
        let is_set = |bits: &[u8]| bits[row / 8] & (1 << (row % 8)) != 0;
        if self.validity.is_some_and(|bits| !is_set(bits)) {
            return None;
        }
        let values = self.values;
        let value: &'a [u8] = match self.shape {
            Shape::Bit if is_set(values) => &[1],
            Shape::Bit => &[0],
            Shape::Fixed(width) => &values[row * width..][..width],
            Shape::Varying => &values[offset(self.offsets[row])..offset(self.offsets[row + 1])],
        };
        Some(value)
    }
}

/// A negative offset comes out larger than any buffer.
fn offset(bytes: [u8; 4]) -> usize {
    u32::from_le_bytes(bytes) as usize
}
