//! One value, outside of any array.

use std::cmp::Ordering;

use num_bigint::BigInt;
use nuthatch_segment::Scalar;
use serde::{Deserialize, Serialize};

use crate::Decimal;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Value {
    Null,
    Bool(bool),
    /// Any integer that fits, and a time in Postgres's microseconds.
    Int(i128),
    /// An integer that does not fit [`Value::Int`].
    Wide(BigInt),
    /// The bytes of a text, or those that a hex text spells.
    Bytes(Vec<u8>),
    /// Only for comparing: a number between this integer and the next.
    Above(BigInt),
    /// Only for comparing: a text that no hex column can equal.
    NotHex,
    /// Only for `IN`: sorted, with any NULL last.
    List(Vec<Value>),
    Decimal(Box<Decimal>),
}

impl Value {
    pub fn list(mut items: Vec<Self>) -> Self {
        items.sort_by(Self::order);
        items.dedup();
        Self::List(items)
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// Ascending, with NULL last.
    pub fn order(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a.cmp(b),
            (Self::Bytes(a), Self::Bytes(b)) => a.cmp(b),
            (Self::Bool(a), Self::Bool(b)) => a.cmp(b),
            (Self::Null, _) | (_, Self::Null) => self.is_null().cmp(&other.is_null()),
            (Self::NotHex, _) | (_, Self::NotHex) => (*self == Self::NotHex).cmp(&(*other == Self::NotHex)),
            (Self::Decimal(_), _) | (_, Self::Decimal(_)) => {
                let (a, b, _) = Decimal::of(self).align(&Decimal::of(other));
                a.cmp(&b)
            }
            _ => {
                let is_above = |value: &Self| matches!(value, Self::Above(_));
                (self.big(), is_above(self)).cmp(&(other.big(), is_above(other)))
            }
        }
    }

    pub(crate) fn big(&self) -> BigInt {
        match self {
            Self::Int(value) => (*value).into(),
            Self::Wide(value) | Self::Above(value) => value.clone(),
            _ => unreachable!("only numbers are used as numbers"),
        }
    }
}

impl std::fmt::Display for Value {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(out),
            Self::Bytes(text) => String::from_utf8_lossy(text).fmt(out),
            Self::Int(_) | Self::Wide(_) | Self::Decimal(_) => Decimal::of(self).fmt(out),
            _ => out.write_str("NULL"),
        }
    }
}

impl From<BigInt> for Value {
    fn from(value: BigInt) -> Self {
        i128::try_from(&value).map_or(Self::Wide(value), Self::Int)
    }
}

impl From<&Scalar> for Value {
    fn from(scalar: &Scalar) -> Self {
        match scalar {
            Scalar::Narrow(value) => Self::Int(*value),
            Scalar::Wide(value) => Self::Wide(value.clone()),
            Scalar::Bytes(value) => Self::Bytes(value.clone()),
        }
    }
}
