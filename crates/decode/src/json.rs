//! Writes an array or a tuple as JSON text while reading it.

use std::fmt::Write;

use alloy_dyn_abi::DynSolType;
use alloy_sol_types::abi::Decoder;
use nuthatch_nest::Param;

use crate::value::{Budget, Misfit, Value, follow, read_leaf};

pub(crate) fn read(param: &Param, data: &mut Decoder<'_, '_>, budget: &mut Budget) -> Result<String, Misfit> {
    let mut writer = Writer { out: String::with_capacity(256), budget };
    writer.value(&param.ty, param.keys.as_deref(), data)?;
    Ok(writer.out)
}

struct Writer<'b> {
    out: String,
    budget: &'b mut Budget,
}

impl Writer<'_> {
    fn value(&mut self, ty: &DynSolType, keys: Option<&[String]>, data: &mut Decoder<'_, '_>) -> Result<(), Misfit> {
        match ty {
            DynSolType::Array(item) => {
                self.budget.spend(32)?;
                let mut tail = Decoder::new(follow(data)?);
                let length = tail.take_offset()?;
                self.sequence(std::iter::repeat_n(&**item, length), None, &mut Decoder::new(tail.peek(32..)?))
            }
            DynSolType::FixedArray(item, length) => self.members(ty, std::iter::repeat_n(&**item, *length), None, data),
            DynSolType::Tuple(members) => self.members(ty, members.iter(), keys, data),
            _ => {
                let leaf = read_leaf(ty, data, self.budget)?;
                self.leaf(&leaf);
                Ok(())
            }
        }
    }

    fn members<'t>(
        &mut self,
        ty: &DynSolType,
        members: impl Iterator<Item = &'t DynSolType>,
        keys: Option<&[String]>,
        data: &mut Decoder<'_, '_>,
    ) -> Result<(), Misfit> {
        if ty.is_dynamic() {
            self.sequence(members, keys, &mut Decoder::new(follow(data)?))
        } else {
            self.sequence(members, keys, data)
        }
    }

    fn sequence<'t>(
        &mut self,
        items: impl Iterator<Item = &'t DynSolType>,
        keys: Option<&[String]>,
        data: &mut Decoder<'_, '_>,
    ) -> Result<(), Misfit> {
        self.out.push(if keys.is_some() { '{' } else { '[' });
        for (i, item) in items.enumerate() {
            if i > 0 {
                self.out.push(',');
            }
            if let Some(keys) = keys {
                // A key is a Solidity name, which needs no escaping.
                self.out.extend(["\"", &keys[i], "\":"]);
            }
            self.value(item, None, data)?;
        }
        self.out.push(if keys.is_some() { '}' } else { ']' });
        Ok(())
    }

    fn leaf(&mut self, value: &Value<'_>) {
        let out = &mut self.out;
        let written = match value {
            Value::Null => out.write_str("null"),
            Value::Bool(value) => write!(out, "{value}"),
            Value::Small(value) => write!(out, "\"{value}\""),
            Value::Large { negative, magnitude } => {
                let sign = if *negative { "-" } else { "" };
                match u128::try_from(magnitude) {
                    Ok(magnitude) => write!(out, "\"{sign}{magnitude}\""),
                    Err(_) => write!(out, "\"{sign}{magnitude}\""),
                }
            }
            Value::Bytes(bytes) => write!(out, "\"0x{}\"", const_hex::encode(bytes)),
            Value::Text(text) => write!(out, "{}", serde_json::Value::from(text.as_ref())),
        };
        written.expect("writing to a string cannot fail");
    }
}
