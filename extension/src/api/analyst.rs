//! The conversions of `sql/install/analyst.sql` that SQL alone cannot do.

use std::ops::RangeInclusive;

use alloy_primitives::{Address, U256, keccak256};
use pgrx::PgSqlErrorCode;
use pgrx::prelude::*;

use crate::error::error;

/// How much of a refused value an error repeats.
const SHOWN_CHARACTERS: usize = 80;

#[pg_extern]
fn checksum(address: &str) -> String {
    let value = read_hex(address, 40..=40, "an address", "An address is 0x and 40 hex digits.");
    Address::from_word(value.into()).to_checksum(None)
}

#[pg_extern]
fn hex_to_numeric(hex: &str) -> AnyNumeric {
    let value =
        read_hex(hex, 1..=64, "a hex number", "Give 1 to 64 hex digits. Use substr for one word of longer data.");
    value.to_string().parse().expect("a numeric holds 78 digits")
}

#[pg_extern]
fn keccak(bytes: &[u8]) -> String {
    const_hex::encode_prefixed(keccak256(bytes))
}

fn read_hex(text: &str, lengths: RangeInclusive<usize>, what: &str, remedy: &str) -> U256 {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    // The parser alone would pass over underscores, and take no digits for zero.
    if lengths.contains(&digits.len())
        && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
        && let Ok(value) = U256::from_str_radix(digits, 16)
    {
        return value;
    }
    let mut shown: String = text.chars().take(SHOWN_CHARACTERS).collect();
    if shown.len() < text.len() {
        shown.push_str("...");
    }
    error(PgSqlErrorCode::ERRCODE_INVALID_TEXT_REPRESENTATION, format!("{shown:?} is not {what}")).hint(remedy).raise()
}
