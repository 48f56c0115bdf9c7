//! Postgres's `numeric`, digit for digit: each result has the scale that Postgres gives it.

use std::fmt;

use num_bigint::{BigInt, Sign};
use serde::{Deserialize, Serialize};

use crate::{Arithmetic, Error, Result, Value};

/// Postgres allows more, but no amount needs it, and each product doubles the work of the next.
const MAX_BITS: u64 = 1 << 14;
const MAX_SCALE: u32 = 4_000;

/// `unscaled / 10^scale`. As a [`Value`] its scale is above 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decimal {
    pub unscaled: BigInt,
    pub scale: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rounding {
    /// Halves go away from zero.
    Nearest,
    TowardsZero,
    Down,
    Up,
}

impl Decimal {
    pub fn of(value: &Value) -> Self {
        match value {
            Value::Decimal(decimal) => (**decimal).clone(),
            whole => Self { unscaled: whole.big(), scale: 0 },
        }
    }

    /// Reads digits with an optional sign and point.
    pub fn parse(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let mut digits = whole.strip_prefix(['+', '-']).unwrap_or(whole).bytes().chain(fraction.bytes());
        let is_plain = text.len() <= MAX_SCALE as usize && digits.all(|digit| digit.is_ascii_digit());
        Some(Self {
            unscaled: is_plain.then(|| [whole, fraction].concat())?.parse().ok()?,
            scale: fraction.len() as u32,
        })
    }

    /// Both values as integers at the larger of their scales, and that scale.
    pub(crate) fn align(&self, other: &Self) -> (BigInt, BigInt, u32) {
        let scale = self.scale.max(other.scale);
        let raised = |value: &Self| match scale - value.scale {
            0 => value.unscaled.clone(),
            places => &value.unscaled * power(places),
        };
        (raised(self), raised(other), scale)
    }

    /// A divisor is not zero.
    pub(crate) fn apply(&self, op: Arithmetic, other: &Self) -> Self {
        let (a, b, scale) = self.align(other);
        let (unscaled, scale) = match op {
            Arithmetic::Add => (a + b, scale),
            Arithmetic::Subtract => (a - b, scale),
            Arithmetic::Multiply => (&self.unscaled * &other.unscaled, self.scale + other.scale),
            Arithmetic::Divide => (a / b, 0),
            Arithmetic::Remainder => (a % b, scale),
        };
        Self { unscaled, scale }
    }

    /// The operator `/`, which keeps at least 16 significant digits by an estimate in base 10,000.
    pub(crate) fn quotient(&self, divisor: &Self) -> Result<Self> {
        if divisor.unscaled.sign() == Sign::NoSign {
            return Err(Error::DivisionByZero);
        }
        let ((weight, first), (divisor_weight, divisor_first)) = (self.leading_digit(), divisor.leading_digit());
        let weight = weight - divisor_weight - i64::from(first <= divisor_first);
        let (a, b, least) = self.align(divisor);
        let scale = (16 - 4 * weight).max(least.into()).min(1_000) as u32;
        Ok(Self { unscaled: divide(a * power(scale), &b, Rounding::Nearest), scale })
    }

    /// The weight and the value of the first digit in base 10,000.
    fn leading_digit(&self) -> (i64, u32) {
        if self.unscaled.sign() == Sign::NoSign {
            return (0, 0);
        }
        let digits = self.unscaled.magnitude().to_string();
        let exponent = digits.len() as i64 - i64::from(self.scale) - 1;
        let first = digits.bytes().chain([b'0'; 3]).take(1 + exponent.rem_euclid(4) as usize);
        (exponent.div_euclid(4), first.fold(0, |value, digit| value * 10 + u32::from(digit - b'0')))
    }

    /// With `places` digits after the point, or if that is negative, as many zeros before it.
    pub(crate) fn round(&self, places: i32, rounding: Rounding) -> Self {
        let (after, before) = (places.max(0) as u32, places.min(0).unsigned_abs());
        let unscaled = divide(&self.unscaled * power(after), &power(self.scale + before), rounding) * power(before);
        Self { unscaled, scale: after }
    }

    /// The same number at its lowest scale.
    pub fn trimmed(mut self) -> Self {
        while self.scale > 0 && (&self.unscaled % 10_u8).sign() == Sign::NoSign {
            (self.unscaled, self.scale) = (self.unscaled / 10_u8, self.scale - 1);
        }
        self
    }
}

pub(crate) fn bounded(value: Value) -> Result<Value> {
    match &value {
        Value::Wide(wide) if wide.bits() > MAX_BITS => Err(Error::Overflow),
        Value::Decimal(decimal) if decimal.unscaled.bits() > MAX_BITS || decimal.scale > MAX_SCALE => {
            Err(Error::Overflow)
        }
        _ => Ok(value),
    }
}

pub(crate) fn power(exponent: u32) -> BigInt {
    BigInt::from(10).pow(exponent)
}

fn divide(dividend: BigInt, divisor: &BigInt, rounding: Rounding) -> BigInt {
    let (quotient, rest) = (&dividend / divisor, &dividend % divisor);
    let sign = rest.sign() * divisor.sign();
    let goes_outwards = match rounding {
        Rounding::Nearest => &(rest.magnitude() * 2_u8) >= divisor.magnitude(),
        Rounding::TowardsZero => false,
        Rounding::Down => sign == Sign::Minus,
        Rounding::Up => sign == Sign::Plus,
    };
    quotient + BigInt::from_biguint(sign, u8::from(goes_outwards).into())
}

impl From<Decimal> for Value {
    fn from(decimal: Decimal) -> Self {
        if decimal.scale == 0 { decimal.unscaled.into() } else { Self::Decimal(Box::new(decimal)) }
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = format!("{:0>1$}", self.unscaled.magnitude().to_string(), self.scale as usize + 1);
        let (whole, fraction) = digits.split_at(digits.len() - self.scale as usize);
        let sign = if self.unscaled.sign() == Sign::Minus { "-" } else { "" };
        write!(out, "{sign}{whole}{}{fraction}", if fraction.is_empty() { "" } else { "." })
    }
}
