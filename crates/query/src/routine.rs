//! The functions of the expression form. Each is NULL if an argument is, and computes in UTC.

use arrow_array::{Array, FixedSizeBinaryArray};
use chrono::{Datelike, NaiveDate};
use serde::{Deserialize, Serialize};

use crate::decimal::{bounded, power};
use crate::{Decimal, Error, Result, Rounding, Value, Vector, Width};

pub const DAY_MICROS: i128 = 86_400_000_000;

/// The day of the common era that Postgres counts from.
const EPOCH_DAY: i128 = 730_120;

/// The longest text that an expression may make. Each of a step's rows may hold a copy.
pub const MAX_TEXT_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Routine {
    /// The operator `/` of `numeric`.
    Quotient,
    Round(i32, Rounding),
    /// Drops zeros after the point, so that equal numbers are equal values. It keeps all else as it is.
    Trim,
    /// Fails unless an integer fits.
    Fit(Width),
    /// Fails unless a number has at most this many digits before the point.
    Digits(u32),
    /// Fails unless a time is one that Postgres can hold.
    Time,
    /// Rounds a time down to the first day of a period of this many months.
    Months(u32),
    /// From text. It fails for a number with a point unless that is allowed.
    Parse {
        allows_point: bool,
    },
    /// A number or a boolean as text.
    Print,
    /// Bytes as `0x` text.
    Hex,
    FoldHex,
    Concat,
}

impl Routine {
    pub(crate) fn eval(self, arguments: &[Vector], rows: usize) -> Result<Vector> {
        Ok(match (self, arguments) {
            (Self::Hex, [Vector::Coded(codes, values)]) => Vector::Coded(codes.clone(), hex(values)),
            (Self::Hex, [Vector::Fixed(values)]) => Vector::Fixed(hex(values)),
            (Self::Trim, [whole]) if !matches!(whole, Vector::Values(_) | Vector::Const(_)) => whole.clone(),
            _ => {
                let one = |row| self.apply(arguments.iter().map(|argument| argument.cell(row).to_value()).collect());
                Vector::Values((0..rows).map(one).collect::<Result<_>>()?)
            }
        })
    }

    fn apply(self, mut arguments: Vec<Value>) -> Result<Value> {
        let text = |text: String| Value::Bytes(text.into_bytes());
        let if_fits = |fits: bool, value: &Value| if fits { Ok(value.clone()) } else { Err(Error::Overflow) };
        bounded(match (self, &arguments[..]) {
            (_, all) if all.contains(&Value::Null) => Value::Null,
            (Self::Quotient, [a, b]) => Decimal::of(a).quotient(&Decimal::of(b))?.into(),
            (Self::Round(places, rounding), [value]) => Decimal::of(value).round(places, rounding).into(),
            (Self::Trim, [Value::Decimal(decimal)]) => decimal.clone().trimmed().into(),
            (Self::Trim, _) => arguments.remove(0),
            (Self::Fit(width), [value]) => if_fits(matches!(value, Value::Int(int) if width.fits(*int)), value)?,
            (Self::Digits(digits), [value]) => {
                let Decimal { unscaled, scale } = Decimal::of(value);
                if_fits(unscaled.magnitude() < power(digits + scale).magnitude(), value)?
            }
            (Self::Time, [value]) => {
                if_fits(matches!(value, Value::Int(-211_813_488_000_000_000..9_223_371_331_200_000_000)), value)?
            }
            (Self::Months(months), &[Value::Int(time)]) => {
                let day = NaiveDate::from_num_days_from_ce_opt((time.div_euclid(DAY_MICROS) + EPOCH_DAY) as i32);
                let first = day.and_then(|day| day.with_day(1)?.with_month0(day.month0() / months * months));
                Value::Int((i128::from(first.ok_or(Error::Overflow)?.num_days_from_ce()) - EPOCH_DAY) * DAY_MICROS)
            }
            (Self::Parse { allows_point }, [Value::Bytes(digits)]) => {
                let digits = std::str::from_utf8(digits.trim_ascii()).ok();
                let digits = digits.filter(|digits| allows_point || !digits.contains('.'));
                digits.and_then(Decimal::parse).ok_or(Error::NotANumber)?.into()
            }
            (Self::Print, [value]) => text(value.to_string()),
            (Self::Hex, [Value::Bytes(bytes)]) => text(const_hex::encode_prefixed(bytes)),
            (Self::FoldHex, [Value::Bytes(bytes)]) => {
                text(nuthatch_model::text::fold_hex(&String::from_utf8_lossy(bytes)))
            }
            (Self::Concat, [Value::Bytes(a), Value::Bytes(b)]) if a.len() + b.len() <= MAX_TEXT_BYTES => {
                Value::Bytes([&a[..], b].concat())
            }
            _ => return Err(Error::TooLong),
        })
    }
}

fn hex(values: &FixedSizeBinaryArray) -> FixedSizeBinaryArray {
    let width = 2 + 2 * values.value_length() as usize;
    let mut texts = vec![b'0'; width * values.len()];
    for (row, text) in texts.chunks_exact_mut(width).enumerate() {
        text[1] = b'x';
        const_hex::encode_to_slice(values.value(row), &mut text[2..]).expect("there are two digits for each byte");
    }
    FixedSizeBinaryArray::new(width as i32, texts.into(), values.nulls().cloned())
}
