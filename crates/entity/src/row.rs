//! Rows as bytes, and bytes that sort as values do.

use num_bigint::Sign;
pub(crate) use nuthatch_query::row::{put, put_packed, values};
use nuthatch_query::{Cell, Decimal, Order, Value};

pub(crate) use crate::bytes::Bytes;

/// A row as a fault names it.
pub(crate) fn describe(values: impl Iterator<Item = Value>) -> String {
    let values: Vec<_> = values.map(|value| format!("{:.200}", value.to_string())).collect();
    format!("the row ({})", values.join(", "))
}

/// Appends bytes that sort as the value does, and of which none begins with another.
pub(crate) fn put_sortable(out: &mut Vec<u8>, cell: Cell<'_>, order: Order) {
    let invert = |bytes: &mut [u8]| bytes.iter_mut().for_each(|byte| *byte = !*byte);
    if cell == Cell::Null {
        return out.push(if order.nulls_first { 0 } else { 2 });
    }
    out.push(1);
    let start = out.len();
    match cell {
        Cell::Bool(value) => out.push(value.into()),
        // Text has no NUL.
        Cell::Bytes(text) => out.extend(text.iter().chain(&[0])),
        number => {
            let Decimal { unscaled, scale } = Decimal::of(&number.to_value());
            out.push(unscaled.sign() as u8);
            if unscaled.sign() != Sign::NoSign {
                let digits = unscaled.magnitude().to_string();
                out.extend(((1 << 15) + digits.len() as u16 - scale as u16).to_be_bytes());
                out.extend(digits.trim_end_matches('0').bytes().chain([0]));
            }
            if unscaled.sign() == Sign::Minus {
                invert(&mut out[start + 1..]);
            }
        }
    }
    if order.descending {
        invert(&mut out[start..]);
    }
}
