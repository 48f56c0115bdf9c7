//! The Arrow arrays of one field, while they are being filled.

use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::builder::{
    BinaryBuilder, BooleanBuilder, Decimal128Builder, FixedSizeBinaryBuilder, Int32Builder, Int64Builder, StringBuilder,
};
use arrow_array::types::{Decimal128Type, DecimalType};
use nuthatch_model::Type;
use nuthatch_model::wide::{self, Stored};

use crate::value::Value;

pub enum Builder {
    Bool(BooleanBuilder),
    Integer(Int32Builder),
    Bigint(Int64Builder),
    Numeric(Decimal128Builder, BinaryBuilder),
    Fixed(FixedSizeBinaryBuilder),
    Bytes(BinaryBuilder),
    Text(StringBuilder),
}

impl Builder {
    pub fn new(ty: Type, rows: usize) -> Self {
        match ty {
            Type::Bool => Self::Bool(BooleanBuilder::with_capacity(rows)),
            Type::Integer => Self::Integer(Int32Builder::with_capacity(rows)),
            Type::Bigint | Type::Time => Self::Bigint(Int64Builder::with_capacity(rows)),
            Type::Numeric => Self::Numeric(
                Decimal128Builder::with_capacity(rows).with_data_type(Decimal128Type::TYPE_CONSTRUCTOR(38, 0)),
                BinaryBuilder::with_capacity(rows, 0),
            ),
            Type::Fixed(width) => Self::Fixed(FixedSizeBinaryBuilder::with_capacity(rows, width.into())),
            Type::Bytes => Self::Bytes(BinaryBuilder::with_capacity(rows, 0)),
            Type::Text | Type::Json => Self::Text(StringBuilder::with_capacity(rows, 0)),
        }
    }

    #[inline(always)]
    pub fn push(&mut self, value: &Value<'_>) {
        match (self, value) {
            (Self::Bool(array), Value::Bool(value)) => array.append_value(*value),
            (Self::Integer(array), Value::Small(value)) => array.append_value(*value as i32),
            (Self::Bigint(array), Value::Small(value)) => array.append_value(*value),
            (Self::Numeric(dec, wide), Value::Large { negative, magnitude }) => {
                match wide::store(*negative, *magnitude) {
                    Stored::Narrow(value) => {
                        dec.append_value(value);
                        wide.append_null();
                    }
                    Stored::Wide(bytes) => {
                        dec.append_null();
                        wide.append_value(bytes);
                    }
                }
            }
            (Self::Fixed(array), Value::Bytes(bytes)) => {
                array.append_value(bytes).expect("a value has its field's width")
            }
            (Self::Bytes(array), Value::Bytes(bytes)) => array.append_value(bytes),
            (Self::Text(array), Value::Text(text)) => array.append_value(text),
            (builder, Value::Null) => builder.push_null(),
            _ => unreachable!("a value has its field's type"),
        }
    }

    fn push_null(&mut self) {
        match self {
            Self::Bool(array) => array.append_null(),
            Self::Integer(array) => array.append_null(),
            Self::Bigint(array) => array.append_null(),
            Self::Numeric(dec, wide) => {
                dec.append_null();
                wide.append_null();
            }
            Self::Fixed(array) => array.append_null(),
            Self::Bytes(array) => array.append_null(),
            Self::Text(array) => array.append_null(),
        }
    }

    pub fn finish(self) -> Vec<ArrayRef> {
        match self {
            Self::Bool(mut array) => vec![Arc::new(array.finish())],
            Self::Integer(mut array) => vec![Arc::new(array.finish())],
            Self::Bigint(mut array) => vec![Arc::new(array.finish())],
            Self::Numeric(mut dec, mut wide) => vec![Arc::new(dec.finish()), Arc::new(wide.finish())],
            Self::Fixed(mut array) => vec![Arc::new(array.finish())],
            Self::Bytes(mut array) => vec![Arc::new(array.finish())],
            Self::Text(mut array) => vec![Arc::new(array.finish())],
        }
    }
}
