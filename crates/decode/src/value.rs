//! Reads the parameters of a log with alloy's ABI decoder, one word or slice at a time.

use std::borrow::Cow;

use alloy_dyn_abi::DynSolType;
use alloy_primitives::U256;
use alloy_sol_types::abi::Decoder;
use nuthatch_model::{Log, text};
use nuthatch_nest::{Event, Param};

use crate::json;

/// Why a log does not decode as an event. The text is stored, so it is part of the format.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error("the log has {found} topics and the event has {expected}")]
    Topics { found: usize, expected: usize },
    #[error("the data is shorter than the event's parameters need")]
    Short,
    #[error("the data points to the same bytes too many times")]
    Repetitive,
    #[error("transaction index {tx_index} or log index {log_index} does not fit an integer")]
    Position { tx_index: u64, log_index: u64 },
}

impl From<alloy_sol_types::Error> for Misfit {
    fn from(_: alloy_sol_types::Error) -> Self {
        Self::Short
    }
}

/// The tag is a whole word, so that a value is written and read again in the same pieces.
#[repr(u64)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Small(i64),
    Large { negative: bool, magnitude: U256 },
    Bytes(&'a [u8]),
    Text(Cow<'a, str>),
}

pub(crate) fn read_all<'a>(event: &Event, log: &'a Log, values: &mut Vec<Value<'a>>) -> Result<(), Misfit> {
    let expected = 1 + event.params.iter().filter(|param| param.indexed).count();
    if log.topic_count != expected {
        return Err(Misfit::Topics { found: log.topic_count, expected });
    }
    read_params(&event.params, &log.topics()[1..], log.data(), values)
}

/// `topics` has a word for each indexed parameter.
#[inline(always)]
pub(crate) fn read_params<'a>(
    params: &[Param],
    topics: &'a [[u8; 32]],
    data: &'a [u8],
    values: &mut Vec<Value<'a>>,
) -> Result<(), Misfit> {
    let mut topics = topics.iter();
    let mut budget = Budget::new(data);
    let mut data = Decoder::new(data);
    for param in params {
        match (&param.ty, param.indexed.then(|| topics.next()).flatten()) {
            (_, Some(topic)) if param.is_hashed() => values.push(Value::Bytes(topic)),
            (ty, Some(topic)) => values.push(from_word(ty, topic)),
            (DynSolType::Array(_) | DynSolType::FixedArray(..) | DynSolType::Tuple(_), None) => {
                values.push(Value::Text(json::read(param, &mut data, &mut budget)?.into()))
            }
            (ty, None) => values.push(read_leaf(ty, &mut data, &mut budget)?),
        }
    }
    Ok(())
}

/// How many more bytes may be read. Offsets can share bytes, and so make a small log huge.
pub(crate) struct Budget(usize);

impl Budget {
    fn new(data: &[u8]) -> Self {
        Self(4 * data.len() + 1024)
    }

    pub fn spend(&mut self, bytes: usize) -> Result<(), Misfit> {
        self.0 = self.0.checked_sub(bytes).ok_or(Misfit::Repetitive)?;
        Ok(())
    }
}

/// Follows the offset in the next word. It counts from the start of `data`'s own sequence.
pub(crate) fn follow<'a>(sequence: &mut Decoder<'a, '_>) -> Result<&'a [u8], Misfit> {
    let offset = sequence.take_offset()?;
    Ok(sequence.peek(offset..)?)
}

#[inline(always)]
pub(crate) fn read_leaf<'a>(
    ty: &DynSolType,
    data: &mut Decoder<'a, '_>,
    budget: &mut Budget,
) -> Result<Value<'a>, Misfit> {
    if !matches!(ty, DynSolType::Bytes | DynSolType::String) {
        budget.spend(32)?;
        return Ok(from_word(ty, &data.take_word()?.0));
    }
    let mut tail = Decoder::new(follow(data)?);
    let length = tail.take_offset()?;
    let bytes = tail.take_slice(length)?;
    budget.spend(32 + length)?;
    Ok(if *ty == DynSolType::String { Value::Text(text::from_bytes(bytes)) } else { Value::Bytes(bytes) })
}

/// Reads a word as its declared width, whatever the padding holds.
#[inline(always)]
fn from_word<'a>(ty: &DynSolType, word: &'a [u8; 32]) -> Value<'a> {
    let (bits, signed) = match *ty {
        DynSolType::Uint(256) => return Value::Large { negative: false, magnitude: U256::from_be_bytes(*word) },
        DynSolType::Uint(bits) => (bits, false),
        DynSolType::Int(bits) => (bits, true),
        DynSolType::Bool => return Value::Bool(word[31] != 0),
        DynSolType::Address => return Value::Bytes(&word[12..]),
        DynSolType::FixedBytes(width) => return Value::Bytes(&word[..width]),
        _ => return Value::Bytes(&word[..24]),
    };
    let mask = U256::MAX >> (256 - bits);
    let value = U256::from_be_bytes(*word) & mask;
    let negative = signed && value.bit(bits - 1);
    let magnitude = if negative { value.wrapping_neg() & mask } else { value };
    if bits < 64 + usize::from(signed) {
        let low = magnitude.as_limbs()[0] as i64;
        Value::Small(if negative { low.wrapping_neg() } else { low })
    } else {
        Value::Large { negative, magnitude }
    }
}
