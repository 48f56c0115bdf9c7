//! Integers of up to 256 bits, in two arrays of which exactly one is set in each row that is not NULL.
//!
//! `x_dec` is a `DECIMAL(38,0)`. Past 38 digits, `x_wide` holds the big-endian magnitude in 32
//! bytes, after a 33rd byte `0xff` if the value is negative.

use alloy_primitives::U256;
use num_bigint::{BigInt, Sign};

/// The lowest magnitude that `x_dec` cannot hold.
pub const NARROW_LIMIT: u128 = 10_u128.pow(38);

pub enum Stored {
    Narrow(i128),
    Wide(Vec<u8>),
}

#[inline]
pub fn store(negative: bool, magnitude: U256) -> Stored {
    match u128::try_from(magnitude) {
        Ok(small) if small < NARROW_LIMIT => Stored::Narrow(if negative { -(small as i128) } else { small as i128 }),
        _ => Stored::Wide([&[0xff][..usize::from(negative)], &magnitude.to_be_bytes::<32>()].concat()),
    }
}

pub fn load(wide: &[u8]) -> BigInt {
    match wide.len() {
        33 => BigInt::from_bytes_be(Sign::Minus, &wide[1..]),
        _ => BigInt::from_bytes_be(Sign::Plus, wide),
    }
}

/// An exact running total that stays in a machine word for as long as it can.
#[derive(Clone, Debug, Default)]
pub struct Total {
    narrow: i128,
    rest: Option<Box<BigInt>>,
}

impl Total {
    #[inline]
    pub fn add(&mut self, value: i128) {
        match self.narrow.checked_add(value) {
            Some(sum) => self.narrow = sum,
            None => self.add_wide(&value.into()),
        }
    }

    #[cold]
    pub fn add_wide(&mut self, value: &BigInt) {
        **self.rest.get_or_insert_default() += value;
    }

    pub fn narrow(&self) -> Option<i128> {
        self.rest.is_none().then_some(self.narrow)
    }

    pub fn value(&self) -> BigInt {
        self.rest.as_deref().cloned().unwrap_or_default() + self.narrow
    }
}
