//! Values to datums and back.

use num_bigint::{BigInt, Sign};
use nuthatch_model::Type;
use nuthatch_query::{Cell, Value};
use pgrx::{FromDatum, pg_sys};

use super::jsonb;
use crate::pg;
use crate::pg::sql::Arg;

/// The short form of a numeric has room for 256 decimal digits.
const MAX_LIMBS: usize = 13;

pub fn oid(ty: Type) -> pg_sys::Oid {
    match ty {
        Type::Bool => pg_sys::BOOLOID,
        Type::Integer => pg_sys::INT4OID,
        Type::Bigint => pg_sys::INT8OID,
        Type::Numeric => pg_sys::NUMERICOID,
        Type::Fixed(_) | Type::Bytes | Type::Text => pg_sys::TEXTOID,
        Type::Json => pg_sys::JSONBOID,
        Type::Time => pg_sys::TIMESTAMPTZOID,
    }
}

/// Makes the datums of one column. Each is valid until the next, or until the tuple's memory is reset.
pub struct Writer {
    ty: Type,
    buffer: Varlena,
    jsonb: jsonb::Encoder,
}

impl Writer {
    pub fn new(ty: Type) -> Self {
        Self { ty, buffer: Varlena::default(), jsonb: jsonb::Encoder::default() }
    }

    #[inline]
    pub fn write(&mut self, cell: Cell<'_>) -> Option<pg_sys::Datum> {
        Some(match (cell, self.ty) {
            (Cell::Null, _) => return None,
            (Cell::Bool(value), _) => value.into(),
            (Cell::Int(value), Type::Numeric) => {
                let magnitude = value.unsigned_abs();
                self.buffer.numeric::<2, 12>(value < 0, [magnitude as u64, (magnitude >> 64) as u64])
            }
            (Cell::Int(value), _) => (value as i64).into(),
            (Cell::Wide(value), _) => self.wide(value),
            (Cell::Decimal(value), _) => parse(pg_sys::numeric_in, value.to_string().as_bytes()),
            (Cell::Bytes(json), Type::Json) => match self.jsonb.encode(json) {
                Some(bytes) => self.buffer.copy(bytes),
                None => parse(pg_sys::jsonb_in, json),
            },
            (Cell::Bytes(text), Type::Text) => self.buffer.copy(text),
            (Cell::Bytes(bytes), _) => self.buffer.fill(2 + 2 * bytes.len(), |body| {
                body[..2].copy_from_slice(b"0x");
                const_hex::encode_to_slice(bytes, &mut body[2..]).expect("there are two digits for each byte");
            }),
        })
    }

    fn wide(&mut self, value: &BigInt) -> pg_sys::Datum {
        let (mut limbs, digits) = ([0; MAX_LIMBS], value.iter_u64_digits());
        if digits.len() > MAX_LIMBS {
            return parse(pg_sys::numeric_in, value.to_string().as_bytes());
        }
        limbs.iter_mut().zip(digits).for_each(|(limb, digit)| *limb = digit);
        self.buffer.numeric::<MAX_LIMBS, 64>(value.sign() == Sign::Minus, limbs)
    }
}

/// An array as the argument of a statement. `element` is the built-in type that `ty` is written as.
pub fn array<'v>(ty: Type, element: pg_sys::Oid, cells: impl Iterator<Item = Cell<'v>>) -> Arg {
    let mut writer = Writer::new(ty);
    // SAFETY: the writer's datums have the type, and each is copied into the array before the next is written.
    unsafe {
        let (memory, none) = (pg_sys::CurrentMemoryContext, pg_sys::Datum::null());
        let mut state = pg_sys::initArrayResult(element, memory, false);
        for cell in cells {
            let datum = writer.write(cell);
            state = pg_sys::accumArrayResult(state, datum.unwrap_or(none), datum.is_none(), element, memory);
        }
        Arg::new(pg_sys::get_array_type(element), pg_sys::makeArrayResult(state, memory))
    }
}

/// Words, so that a value is aligned.
#[derive(Default)]
struct Varlena(Vec<u32>);

impl Varlena {
    /// Writes the short form of a numeric, which is an on-disk format and so does not change: a word
    /// with the sign and the weight, then digits to base 10,000 without trailing zeros. The lowest limb is first.
    fn numeric<const LIMBS: usize, const DIGITS: usize>(
        &mut self,
        is_negative: bool,
        mut limbs: [u64; LIMBS],
    ) -> pg_sys::Datum {
        const FOUR_DIGITS: u128 = 10_u128.pow(16);
        let (mut digits, mut count) = ([0_u16; DIGITS], 0);
        let mut push = |mut chunk: u64, at_least: usize| {
            let end = count + at_least;
            while chunk > 0 || count < end {
                (digits[count], chunk, count) = ((chunk % 10_000) as u16, chunk / 10_000, count + 1);
            }
        };
        while let Some(top @ 1..) = limbs.iter().rposition(|&limb| limb != 0) {
            let divide = |rest: u64, limb: &mut u64| {
                let whole = u128::from(rest) << 64 | u128::from(*limb);
                *limb = (whole / FOUR_DIGITS) as u64;
                (whole - u128::from(*limb) * FOUR_DIGITS) as u64
            };
            push(limbs[..=top].iter_mut().rfold(0, divide), 4);
        }
        push(limbs[0], 0);
        let header = 0x8000 | if is_negative { 0x2000 } else { 0 } | count.saturating_sub(1) as u16;
        let digits = &digits[digits[..count].iter().take_while(|&&digit| digit == 0).count()..count];
        self.fill(2 + 2 * digits.len(), |body| {
            let words = std::iter::once(&header).chain(digits.iter().rev());
            body.as_chunks_mut().0.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word.to_ne_bytes());
        })
    }

    #[inline]
    fn copy(&mut self, bytes: &[u8]) -> pg_sys::Datum {
        self.fill(bytes.len(), |body| body.copy_from_slice(bytes))
    }

    #[inline]
    fn fill(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) -> pg_sys::Datum {
        if self.0.len() < 2 + length / 4 {
            self.0.resize(2 + length / 4, 0);
        }
        // SAFETY: the buffer has room for a header and `length` bytes.
        unsafe {
            pg_sys::SET_VARSIZE_4B!(self.0.as_mut_ptr().cast::<pg_sys::varlena>(), 4 + length as i32).get();
            fill(std::slice::from_raw_parts_mut(self.0.as_mut_ptr().add(1).cast(), length));
        }
        self.0.as_mut_ptr().into()
    }
}

type Function = unsafe fn(pg_sys::FunctionCallInfo) -> pg_sys::Datum;

/// # Safety
/// The arguments have the types that the function takes.
pub unsafe fn call(function: Function, arguments: &[pg_sys::Datum]) -> pg_sys::Datum {
    let arguments: Vec<_> = arguments.iter().copied().map(Some).collect();
    // SAFETY: the caller's promise.
    unsafe { pgrx::direct_function_call_as_datum(function, &arguments) }.expect("the function returns a value")
}

fn parse(input: Function, text: &[u8]) -> pg_sys::Datum {
    let text = [text, b"\0"].concat();
    // SAFETY: an input function takes a C string, a type and a modifier.
    unsafe { call(input, &[text.as_ptr().into(), 0.into(), (-1_i32).into()]) }
}

/// How a datum is to be read as a value.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Reading {
    Plain,
    /// A text that is compared with hex.
    Hex,
    /// A number keeps its fraction. One that is not finite, or such a time, is [`Value::NotHex`].
    Exact,
}

/// The value of a constant whose type `lower` has accepted.
pub fn constant(constant: &pg_sys::Const, reading: Reading) -> Value {
    // SAFETY: a constant has its own type.
    unsafe { read((!constant.constisnull).then_some(constant.constvalue), constant.consttype, reading) }
}

/// # Safety
/// The datum has this type, which `lower` has accepted.
pub unsafe fn read(datum: Option<pg_sys::Datum>, ty: pg_sys::Oid, reading: Reading) -> Value {
    let Some(datum) = datum else { return Value::Null };
    // SAFETY: the caller's promise.
    unsafe {
        match ty {
            pg_sys::BOOLOID => Value::Bool(datum.value() != 0),
            pg_sys::INT2OID => Value::Int((datum.value() as i16).into()),
            pg_sys::DATEOID if matches!(datum.value() as i32, i32::MIN | i32::MAX) => Value::NotHex,
            pg_sys::TIMESTAMPOID | pg_sys::TIMESTAMPTZOID
                if reading == Reading::Exact && matches!(datum.value() as i64, i64::MIN | i64::MAX) =>
            {
                Value::NotHex
            }
            pg_sys::INT4OID | pg_sys::DATEOID => Value::Int((datum.value() as i32).into()),
            pg_sys::INT8OID | pg_sys::TIMESTAMPOID | pg_sys::TIMESTAMPTZOID => {
                Value::Int((datum.value() as i64).into())
            }
            pg_sys::NUMERICOID if reading == Reading::Exact => {
                nuthatch_query::Decimal::parse(&numeric_text(datum)).map_or(Value::NotHex, Value::from)
            }
            pg_sys::NUMERICOID => number(&numeric_text(datum)),
            pg_sys::TEXTOID | pg_sys::VARCHAROID => {
                match (<&[u8]>::from_datum(datum, false).unwrap_or_default(), reading) {
                    (text, Reading::Plain | Reading::Exact) => Value::Bytes(text.to_vec()),
                    (text, Reading::Hex) => const_hex::decode(text)
                        .ok()
                        .filter(|bytes| const_hex::encode_prefixed(bytes).as_bytes() == text)
                        .map_or(Value::NotHex, Value::Bytes),
                }
            }
            _ => {
                let (item, array) = (pg_sys::get_element_type(ty), pg_sys::pg_detoast_datum(datum.cast_mut_ptr()));
                let (mut length, mut by_value, mut alignment) = (0, false, 0);
                pg_sys::get_typlenbyvalalign(item, &mut length, &mut by_value, &mut alignment);
                let (mut datums, mut nulls, mut count) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
                pg_sys::deconstruct_array(
                    array.cast(),
                    item,
                    length.into(),
                    by_value,
                    alignment,
                    &mut datums,
                    &mut nulls,
                    &mut count,
                );
                Value::list(
                    (0..count as usize)
                        .map(|i| read((!*nulls.add(i)).then(|| *datums.add(i)), item, reading))
                        .collect(),
                )
            }
        }
    }
}

/// # Safety
/// The datum is a numeric.
pub unsafe fn numeric_text(datum: pg_sys::Datum) -> String {
    // SAFETY: the caller's promise.
    unsafe { pg::string(call(pg_sys::numeric_out, &[datum]).cast_mut_ptr()) }
}

fn number(text: &str) -> Value {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    // NaN sorts above every number, and no numeric has as many digits as this stand-in.
    let infinity = || BigInt::from(if text.starts_with('-') { -1 } else { 1 }) << 500_000;
    match whole.parse::<BigInt>() {
        Ok(whole) if fraction.bytes().all(|digit| digit == b'0') => whole.into(),
        Ok(whole) => Value::Above(whole - u8::from(text.starts_with('-'))),
        Err(_) => Value::Above(infinity()),
    }
}
