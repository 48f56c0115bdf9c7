//! Rows as bytes. Equal values have equal bytes, and two rows side by side are one row.

use num_bigint::BigInt;

use crate::{Cell, Decimal, Value};

/// Bytes follow this tag and their length, as four bytes with the lowest first.
pub(crate) const BYTES: u8 = 3;

/// The number of bytes follows this tag, and then the bytes that some text gives in hex.
const HEX: u8 = 22;

/// As [`put`], but an address or a hash that is text takes half the room. Only rows that were all
/// written by one of the two can be compared.
#[inline]
pub fn put_packed(out: &mut Vec<u8>, cell: Cell<'_>) {
    let mut packed = [0; 32];
    if let Cell::Bytes([b'0', b'x', digits @ ..]) = cell
        && let Some(packed) = packed.get_mut(..digits.len() / 2)
        && digits.iter().fold(true, |is_hex, digit| is_hex & matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        && const_hex::decode_to_slice(digits, packed).is_ok()
    {
        out.extend([HEX, packed.len() as u8]);
        return out.extend_from_slice(packed);
    }
    put(out, cell);
}

#[inline]
pub fn put(out: &mut Vec<u8>, cell: Cell<'_>) {
    let mut sized = |tag: u8, parts: &[&[u8]]| {
        out.push(tag);
        out.extend((parts.iter().map(|part| part.len() as u32).sum::<u32>()).to_le_bytes());
        parts.iter().for_each(|part| out.extend_from_slice(part));
    };
    match cell {
        Cell::Null => out.push(0),
        Cell::Bool(value) => out.push(1 + u8::from(value)),
        Cell::Bytes(bytes) => sized(BYTES, &[bytes]),
        Cell::Wide(value) => sized(4, &[&[0; 4], &value.to_signed_bytes_le()]),
        Cell::Decimal(value) => sized(4, &[&value.scale.to_le_bytes(), &value.unscaled.to_signed_bytes_le()]),
        Cell::Int(value) => {
            let folded = ((value << 1) ^ (value >> 127)) as u128;
            let length = 16 - folded.leading_zeros() as usize / 8;
            out.push(5 + length as u8);
            // Copying a fixed size and cutting it is faster than copying a varying one.
            out.extend_from_slice(&folded.to_le_bytes());
            out.truncate(out.len() - 16 + length);
        }
    }
}

pub fn values(mut bytes: &[u8]) -> impl Iterator<Item = Value> {
    let word = |bytes: &[u8]| u32::from_le_bytes(*bytes.first_chunk().expect("a row is whole"));
    std::iter::from_fn(move || {
        let tag = *bytes.split_off_first()?;
        Some(match tag {
            0 => Value::Null,
            1 | 2 => Value::Bool(tag == 2),
            HEX => {
                let length = usize::from(*bytes.split_off_first()?);
                Value::Bytes(const_hex::encode_prefixed(bytes.split_off(..length)?).into_bytes())
            }
            BYTES | 4 => match &bytes.split_off(..4 + word(bytes) as usize)?[4..] {
                body if tag == BYTES => Value::Bytes(body.to_vec()),
                body => Decimal { scale: word(body), unscaled: BigInt::from_signed_bytes_le(&body[4..]) }.into(),
            },
            _ => {
                let folded =
                    bytes.split_off(..usize::from(tag - 5))?.iter().rfold(0, |sum, &byte| sum << 8 | u128::from(byte));
                Value::Int((folded >> 1) as i128 ^ -((folded & 1) as i128))
            }
        })
    })
}
