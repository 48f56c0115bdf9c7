//! A pure handler: each transfer becomes a debit of the sender and a credit of the receiver.

use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray, Decimal128Array, FixedSizeBinaryArray, Int32Array, RecordBatch};
use batches::{Columns, column};

wit_bindgen::generate!({ path: "../../../wit", world: "pure" });

struct Ledger;
export!(Ledger);

impl Guest for Ledger {
    fn handle(inputs: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, String> {
        batches::map(&inputs, entries)
    }
}

fn entries(transfers: &RecordBatch) -> batches::Result<Columns> {
    let from: &FixedSizeBinaryArray = column(transfers, "from")?;
    let to: &FixedSizeBinaryArray = column(transfers, "to")?;
    // A value is in `value_dec` if it has up to 38 digits, and otherwise in `value_wide`.
    let narrow: &Decimal128Array = column(transfers, "value_dec")?;
    let wide: &BinaryArray = column(transfers, "value_wide")?;

    let rows = 0..transfers.num_rows();
    let sources = Int32Array::from_iter_values(rows.clone().flat_map(|row| [row as i32; 2]));
    let accounts = FixedSizeBinaryArray::try_from_iter(rows.flat_map(|row| [from.value(row), to.value(row)]))?;
    let narrow: Decimal128Array = narrow.iter().flat_map(|value| [value.map(|value| -value), value]).collect();
    let wide: BinaryArray = wide.iter().flat_map(|value| [value.map(negate), value.map(<[u8]>::to_vec)]).collect();
    Ok(vec![
        ("_row", Arc::new(sources) as ArrayRef),
        ("account", Arc::new(accounts) as ArrayRef),
        ("amount_dec", Arc::new(narrow.with_precision_and_scale(38, 0)?) as ArrayRef),
        ("amount_wide", Arc::new(wide) as ArrayRef),
    ])
}

/// A negative wide integer is its magnitude after a byte `0xff`.
fn negate(magnitude: &[u8]) -> Vec<u8> {
    [[0xff].as_slice(), magnitude].concat()
}
