//! The calls that the rows of an event table ask for.

use std::collections::BTreeSet;

use alloy_dyn_abi::{DynSolType, DynSolValue};
use alloy_primitives::{Address, B256, U256};
use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use nuthatch_model::{Layout, Rows, StateCall, Type, text};
use nuthatch_nest::{Argument, Trigger};
use serde_json::Value;

/// A call that is to become a row.
pub struct Question {
    pub call: StateCall,
    pub timestamp: Option<i64>,
}

/// In the order of the rows, and each once in its block. A row with a NULL argument asks nothing.
pub fn questions(trigger: &Trigger, rows: &Rows) -> Vec<Question> {
    let Trigger::Rows { source, contract, selector, args } = trigger else { return Vec::new() };
    let (layout, arrays) = (&source.layout, rows.batch().columns());
    let timestamps = layout.field("block_timestamp").map(|field| arrays[field.array].as_primitive::<Int64Type>());
    let blocks = rows.by_block().flat_map(|(block, count)| std::iter::repeat_n(block, count));
    let mut seen = BTreeSet::new();
    let questions = blocks.enumerate().filter_map(|(row, block)| {
        let contract = value(contract, layout, arrays, row)?.as_address()?;
        let values = args.iter().map(|argument| value(argument, layout, arrays, row)).collect::<Option<Vec<_>>>()?;
        let calldata = [selector.to_vec(), DynSolValue::Tuple(values).abi_encode_params()].concat();
        let call = StateCall { block, contract, calldata };
        let timestamp = timestamps.filter(|array| array.is_valid(row)).map(|array| array.value(row));
        seen.insert(call.clone()).then_some(Question { call, timestamp })
    });
    questions.collect()
}

/// A value that is encoded as the argument would be. A string is given as its bytes, which need not be UTF-8.
fn value(argument: &Argument, layout: &Layout, arrays: &[ArrayRef], row: usize) -> Option<DynSolValue> {
    let (field, ty, keys) = match argument {
        Argument::Literal(value) => return Some(value.clone()),
        Argument::Field { field, ty, keys } => (&layout.fields[*field], ty, keys),
    };
    let arrays = &arrays[field.arrays()];
    let array = arrays.iter().find(|array| array.is_valid(row))?;
    let small = |value: i128| integer(value < 0, U256::from(value.unsigned_abs()));
    Some(match field.ty {
        Type::Bool => DynSolValue::Bool(array.as_boolean().value(row)),
        Type::Integer => small(array.as_primitive::<Int32Type>().value(row).into()),
        Type::Bigint | Type::Time => small(array.as_primitive::<Int64Type>().value(row).into()),
        Type::Numeric if arrays[0].is_valid(row) => small(array.as_primitive::<Decimal128Type>().value(row)),
        Type::Numeric => {
            let (sign, magnitude) = array.as_binary::<i32>().value(row).split_last_chunk::<32>()?;
            integer(!sign.is_empty(), U256::from_be_bytes(*magnitude))
        }
        Type::Fixed(_) if *ty == DynSolType::Address => {
            DynSolValue::Address(Address::from_slice(array.as_fixed_size_binary().value(row)))
        }
        Type::Fixed(width) => {
            DynSolValue::FixedBytes(B256::right_padding_from(array.as_fixed_size_binary().value(row)), width.into())
        }
        Type::Bytes => DynSolValue::Bytes(array.as_binary::<i32>().value(row).to_vec()),
        Type::Text => DynSolValue::Bytes(text::to_bytes(array.as_string::<i32>().value(row))),
        Type::Json => {
            let json: Value = serde_json::from_str(array.as_string::<i32>().value(row)).ok()?;
            from_json(ty, keys.as_deref(), &json)?
        }
    })
}

fn integer(negative: bool, magnitude: U256) -> DynSolValue {
    DynSolValue::Uint(if negative { magnitude.wrapping_neg() } else { magnitude }, 256)
}

/// Undoes what the decoder did to an array or a tuple.
fn from_json(ty: &DynSolType, keys: Option<&[String]>, json: &Value) -> Option<DynSolValue> {
    let items = |item: &DynSolType| -> Option<Vec<DynSolValue>> {
        json.as_array()?.iter().map(|json| from_json(item, None, json)).collect()
    };
    match ty {
        DynSolType::Array(item) => items(item).map(DynSolValue::Array),
        DynSolType::FixedArray(item, _) => items(item).map(DynSolValue::FixedArray),
        DynSolType::Tuple(members) => {
            let members = members.iter().enumerate().map(|(i, member)| match keys {
                Some(keys) => from_json(member, None, json.get(keys.get(i)?)?),
                None => from_json(member, None, json.get(i)?),
            });
            members.collect::<Option<Vec<_>>>().map(DynSolValue::Tuple)
        }
        DynSolType::Bool => json.as_bool().map(DynSolValue::Bool),
        DynSolType::String => Some(DynSolValue::Bytes(text::to_bytes(json.as_str()?))),
        DynSolType::Bytes => const_hex::decode(json.as_str()?).ok().map(DynSolValue::Bytes),
        DynSolType::Uint(_) | DynSolType::Int(_) => {
            let digits = json.as_str()?;
            Some(integer(digits.starts_with('-'), U256::from_str_radix(digits.trim_start_matches('-'), 10).ok()?))
        }
        _ => ty.coerce_str(json.as_str()?).ok(),
    }
}
