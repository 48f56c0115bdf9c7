//! The values of one expression for many rows.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Int32Type, Int64Type};
use arrow_array::{
    Array, ArrayRef, BinaryArray, BooleanArray, Decimal128Array, FixedSizeBinaryArray, Int32Array, Int64Array,
};
use num_bigint::BigInt;
use nuthatch_model::{Type, wide};

use crate::{Decimal, Value};

/// Every operation works on any of these through [`Vector::cell`], and on the common ones directly.
#[derive(Clone, Debug)]
pub enum Vector {
    Const(Value),
    Bool(BooleanArray),
    Int(Int64Array),
    Narrow(Decimal128Array),
    Fixed(FixedSizeBinaryArray),
    /// Each row is a position in a dictionary. None is NULL.
    Coded(Int32Array, FixedSizeBinaryArray),
    Bytes(BinaryArray),
    Values(Arc<[Value]>),
}

/// A value in a vector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell<'v> {
    Null,
    Bool(bool),
    Int(i128),
    Wide(&'v BigInt),
    Decimal(&'v Decimal),
    Bytes(&'v [u8]),
}

impl Vector {
    /// From the arrays of one field.
    pub fn of(ty: Type, arrays: &[ArrayRef]) -> Self {
        let array = &arrays[0];
        match ty {
            Type::Bool => Self::Bool(array.as_boolean().clone()),
            Type::Integer => Self::Int(array.as_primitive::<Int32Type>().unary(i64::from)),
            Type::Bigint | Type::Time => Self::Int(array.as_primitive::<Int64Type>().clone()),
            // The second array is not read for a part that has no wide value.
            Type::Numeric if array.null_count() == 0 || arrays.len() == 1 => {
                Self::Narrow(array.as_primitive::<Decimal128Type>().clone())
            }
            Type::Numeric => {
                let both = array.as_primitive::<Decimal128Type>().iter().zip(arrays[1].as_binary::<i32>());
                Self::Values(
                    both.map(|(dec, big)| {
                        dec.map_or_else(|| big.map_or(Value::Null, |big| wide::load(big).into()), Value::Int)
                    })
                    .collect(),
                )
            }
            Type::Fixed(_) => match array.as_dictionary_opt::<Int32Type>() {
                Some(coded) => Self::Coded(coded.keys().clone(), coded.values().as_fixed_size_binary().clone()),
                None => Self::Fixed(array.as_fixed_size_binary().clone()),
            },
            Type::Bytes => Self::Bytes(array.as_binary().clone()),
            Type::Text | Type::Json => Self::Bytes(array.as_string::<i32>().clone().into()),
        }
    }

    #[inline(always)]
    pub fn cell(&self, row: usize) -> Cell<'_> {
        match self {
            Self::Const(value) => value.into(),
            Self::Values(values) => (&values[row]).into(),
            Self::Bool(array) if array.is_valid(row) => Cell::Bool(array.value(row)),
            Self::Int(array) if array.is_valid(row) => Cell::Int(array.value(row).into()),
            Self::Narrow(array) if array.is_valid(row) => Cell::Int(array.value(row)),
            Self::Fixed(array) if array.is_valid(row) => Cell::Bytes(array.value(row)),
            Self::Bytes(array) if array.is_valid(row) => Cell::Bytes(array.value(row)),
            Self::Coded(codes, values) => Cell::Bytes(values.value(codes.value(row) as usize)),
            _ => Cell::Null,
        }
    }

    pub(crate) fn filter(&self, keep: &BooleanArray) -> Self {
        let kept =
            |array: &dyn Array| arrow_select::filter::filter(array, keep).expect("a mask has its vector's length");
        match self {
            Self::Const(_) => self.clone(),
            Self::Bool(array) => Self::Bool(kept(array).as_boolean().clone()),
            Self::Int(array) => Self::Int(kept(array).as_primitive().clone()),
            Self::Narrow(array) => Self::Narrow(kept(array).as_primitive().clone()),
            Self::Fixed(array) => Self::Fixed(kept(array).as_fixed_size_binary().clone()),
            Self::Coded(codes, values) => Self::Coded(kept(codes).as_primitive().clone(), values.clone()),
            Self::Bytes(array) => Self::Bytes(kept(array).as_binary().clone()),
            Self::Values(values) => Self::Values(keep.values().set_indices().map(|row| values[row].clone()).collect()),
        }
    }

    pub(crate) fn slice(&self, first: usize, rows: usize) -> Self {
        match self {
            Self::Const(_) => self.clone(),
            Self::Bool(array) => Self::Bool(array.slice(first, rows)),
            Self::Int(array) => Self::Int(array.slice(first, rows)),
            Self::Narrow(array) => Self::Narrow(array.slice(first, rows)),
            Self::Fixed(array) => Self::Fixed(array.slice(first, rows)),
            Self::Coded(codes, values) => Self::Coded(codes.slice(first, rows), values.clone()),
            Self::Bytes(array) => Self::Bytes(array.slice(first, rows)),
            Self::Values(values) => Self::Values(values[first..][..rows].into()),
        }
    }

    /// About how much memory it holds.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Const(_) => 0,
            Self::Bool(array) => array.get_buffer_memory_size(),
            Self::Int(array) => array.get_buffer_memory_size(),
            Self::Narrow(array) => array.get_buffer_memory_size(),
            Self::Fixed(array) => array.get_buffer_memory_size(),
            Self::Coded(codes, values) => codes.get_buffer_memory_size() + values.get_buffer_memory_size(),
            Self::Bytes(array) => array.get_buffer_memory_size(),
            Self::Values(values) => values.len() * (size_of::<Value>() + 48),
        }
    }

    /// The same values as 128-bit integers, if they are integers that all fit.
    pub(crate) fn narrow(&self, rows: usize) -> Option<Decimal128Array> {
        match self {
            Self::Narrow(array) => Some(array.clone()),
            Self::Int(array) => Some(array.unary(i128::from)),
            Self::Const(Value::Int(value)) => Some(Decimal128Array::from_value(*value, rows)),
            Self::Const(Value::Null) => Some(Decimal128Array::new_null(rows)),
            _ => None,
        }
    }
}

impl Cell<'_> {
    pub fn to_value(self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(value),
            Self::Int(value) => Value::Int(value),
            Self::Wide(value) => Value::Wide(value.clone()),
            Self::Decimal(value) => Value::Decimal(Box::new(value.clone())),
            Self::Bytes(value) => Value::Bytes(value.to_vec()),
        }
    }

    /// As [`Value::order`], without a copy in the common cases.
    #[inline]
    pub(crate) fn order(self, other: Self) -> Ordering {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a.cmp(&b),
            (Self::Bytes(a), Self::Bytes(b)) => a.cmp(b),
            (Self::Wide(a), Self::Wide(b)) => a.cmp(b),
            (Self::Wide(a), Self::Int(_)) => a.cmp(&BigInt::ZERO),
            (Self::Int(_), Self::Wide(b)) => BigInt::ZERO.cmp(b),
            _ => self.to_value().order(&other.to_value()),
        }
    }
}

impl<'v> From<&'v Value> for Cell<'v> {
    #[inline]
    fn from(value: &'v Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Bool(*value),
            Value::Int(value) => Self::Int(*value),
            Value::Wide(value) => Self::Wide(value),
            Value::Decimal(value) => Self::Decimal(value),
            Value::Bytes(value) => Self::Bytes(value),
            Value::Above(_) | Value::NotHex | Value::List(_) => unreachable!("these are only ever compared with"),
        }
    }
}
