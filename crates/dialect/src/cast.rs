//! `CAST` and `TRY_CAST`.
//!
//! A plain cast of an integer checks no range. Where DuckDB would fail it gives the exact value, and
//! the scan can then work on the stored column.

use crate::time;
use crate::value::{MAX_DIGITS, Ty, Value};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnError {
    Raise,
    Null,
}

impl OnError {
    /// The argument `lenient` of our SQL functions.
    pub fn sql(self) -> &'static str {
        if self == Self::Null { "true" } else { "false" }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Bool,
    /// With its least and greatest values, if they are known.
    Whole(Option<(i128, u128)>),
    Decimal(u8, u8),
    Double,
    Text,
    Json,
    Time(Time),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Time {
    Date,
    Timestamp,
    Instant,
}

impl Target {
    pub fn named(name: &str) -> Result<Self> {
        let name = name.to_ascii_uppercase();
        let signed = |bits: u32| Self::Whole(Some((i128::MIN >> (128 - bits), u128::MAX >> (129 - bits))));
        let unsigned = |bits: u32| Self::Whole(Some((0, u128::MAX >> (128 - bits))));
        let (base, sizes): (&str, Vec<Option<u8>>) = match name.strip_suffix(')').and_then(|name| name.split_once('('))
        {
            Some((base, sizes)) => (base, sizes.split(',').map(|size| size.trim().parse::<u8>().ok()).collect()),
            None => (name.as_str(), Vec::new()),
        };
        Ok(match (base, &sizes[..]) {
            ("BOOLEAN" | "BOOL", []) => Self::Bool,
            ("TINYINT", []) => signed(8),
            ("SMALLINT" | "INT2", []) => signed(16),
            ("INTEGER" | "INT" | "INT4", []) => signed(32),
            ("BIGINT" | "INT8" | "INT64" | "LONG", []) => signed(64),
            ("HUGEINT" | "INT128", []) => signed(128),
            ("UTINYINT", []) => unsigned(8),
            ("USMALLINT", []) => unsigned(16),
            ("UINTEGER" | "UINT32", []) => unsigned(32),
            ("UBIGINT" | "UINT64", []) => unsigned(64),
            ("DECIMAL" | "NUMERIC", []) => Self::Decimal(18, 3),
            ("DECIMAL" | "NUMERIC", &[Some(digits @ 1..=MAX_DIGITS)]) => Self::Decimal(digits, 0),
            ("DECIMAL" | "NUMERIC", &[Some(digits @ 1..=MAX_DIGITS), Some(scale)]) if scale <= digits => {
                Self::Decimal(digits, scale)
            }
            ("DOUBLE" | "DOUBLE PRECISION" | "FLOAT8", []) => Self::Double,
            ("VARCHAR" | "TEXT" | "STRING", [] | [_]) => Self::Text,
            ("JSON", []) => Self::Json,
            ("DATE", []) => Self::Time(Time::Date),
            ("TIMESTAMP" | "DATETIME" | "TIMESTAMP WITHOUT TIME ZONE", []) => Self::Time(Time::Timestamp),
            ("TIMESTAMPTZ" | "TIMESTAMP WITH TIME ZONE", []) => Self::Time(Time::Instant),
            _ => return Err(Error::unsupported(format!("type {name}"))),
        })
    }

    pub fn of(ty: &Ty) -> Result<Self> {
        Ok(match *ty {
            Ty::Bool => Self::Bool,
            Ty::Integer => Self::Whole(Some((i64::MIN.into(), i64::MAX as u128))),
            Ty::Huge => Self::Whole(None),
            Ty::Decimal(digits, scale) => Self::Decimal(digits, scale),
            Ty::Double => Self::Double,
            Ty::Text => Self::Text,
            Ty::Date => Self::Time(Time::Date),
            Ty::Timestamp => Self::Time(Time::Timestamp),
            Ty::Instant => Self::Time(Time::Instant),
            _ => return Err(Error::unsupported(format!("a conversion to {}", ty.name()))),
        })
    }

    fn ty(&self) -> Ty {
        match *self {
            Self::Bool => Ty::Bool,
            Self::Whole(Some((_, most))) if most <= i64::MAX as u128 => Ty::Integer,
            Self::Whole(_) => Ty::Huge,
            Self::Decimal(digits, scale) => Ty::Decimal(digits, scale),
            Self::Double => Ty::Double,
            Self::Text => Ty::Text,
            Self::Json => Ty::Json,
            Self::Time(Time::Date) => Ty::Date,
            Self::Time(Time::Timestamp) => Ty::Timestamp,
            Self::Time(Time::Instant) => Ty::Instant,
        }
    }
}

impl Value {
    pub fn cast(self, target: &Target, on_error: OnError) -> Result<Self> {
        use Ty::*;
        let (ty, lenient, sql) = (target.ty(), on_error.sql(), &self.sql);
        let literal = self.literal.as_deref().unwrap_or("");
        if let (Some(number), Target::Whole(_) | Target::Decimal(..)) = (Self::whole(literal), target) {
            return number.cast(target, on_error);
        }
        let sql = match (&self.ty, target) {
            (Null | Placeholder, _) => return self.convert(&ty),
            (Text, Target::Bool) if ["true", "false"].contains(&literal) => literal.to_owned(),
            (Text, Target::Text) | (Bool | BoolText, Target::Bool) | (Json | JsonText, Target::Json) => sql.clone(),
            (Double, Target::Double) => sql.clone(),
            // A type with no digits before the point is written without the zero.
            (Decimal(digits, scale), Target::Text) if digits == scale => format!("replace({sql}::text, '0.', '.')"),
            (Integer | Huge | Decimal(..) | Bool | IntegerText | HugeText | BoolText, Target::Text) => {
                format!("{sql}::text")
            }
            (Date | Timestamp | Instant, Target::Text) => time::text(self)?,
            (_, Target::Time(time)) => return time::cast(self, *time),
            (Text, Target::Json) => format!("nuthatch.duck_json({sql}, {lenient})"),
            (Integer | Huge | Decimal(..) | Double, Target::Bool) => format!("({sql} <> 0)"),
            (Text | IntegerText | HugeText, Target::Bool) => format!("nuthatch.duck_boolean({sql}::text, {lenient})"),
            (Integer | Huge | Decimal(..) | IntegerText | HugeText, Target::Double) => format!("{sql}::float8"),
            (Text | BoolText, Target::Double) => format!("nuthatch.duck_double({sql}::text, {lenient})"),
            (Bool, Target::Whole(_) | Target::Decimal(..) | Target::Double) => {
                return Self::new(format!("CASE WHEN {sql} THEN 1 WHEN NOT {sql} THEN 0 END"), Integer)
                    .cast(target, on_error);
            }
            (Integer | Huge | IntegerText | HugeText, Target::Whole(_)) => {
                return Ok(Self::new(bounded(sql.clone(), target, on_error), self.ty.native()));
            }
            (_, Target::Whole(_) | Target::Decimal(..)) => {
                let exact = bounded(self.exact(target, on_error)?, target, on_error);
                if ty == Integer { format!("{exact}::bigint") } else { exact }
            }
            (from, _) => return Err(impossible(from, &ty)),
        };
        Ok(Self::new(sql, ty))
    }

    /// As a `numeric` with the target's scale.
    fn exact(self, target: &Target, on_error: OnError) -> Result<String> {
        let (scale, lenient, sql) = (target.ty().scale().unwrap_or(0), on_error.sql(), &self.sql);
        Ok(match (&self.ty, target) {
            // A double is rounded to even for an integer, and away from zero for a decimal.
            (Ty::Double, Target::Whole(_)) => format!("nuthatch.duck_whole({sql}, {lenient})"),
            (Ty::Double, _) => {
                format!("(nuthatch.duck_whole(nuthatch.duck_round({sql} * 1e{scale}, 0), {lenient}) * 1e-{scale})")
            }
            (Ty::Text | Ty::BoolText, _) => {
                let takes_radix = matches!(target, Target::Whole(Some((_, most))) if *most <= u128::from(u64::MAX));
                format!("round(nuthatch.duck_number({sql}::text, {takes_radix}, {lenient}), {scale})")
            }
            (from, _) if from.native().is_number() => {
                Self::new(sql.clone(), from.native()).convert(&Ty::Decimal(MAX_DIGITS, scale))?.sql
            }
            (from, _) => return Err(impossible(from, &target.ty())),
        })
    }
}

/// Makes a number NULL outside the target's range, if the cast is one that tries.
fn bounded(sql: String, target: &Target, on_error: OnError) -> String {
    let range = match (target, on_error) {
        (Target::Whole(Some((least, most))), OnError::Null) => format!("{least} AND {most}"),
        (&Target::Decimal(digits, scale), OnError::Null) => {
            let exponent = if scale == 0 { String::new() } else { format!("e-{scale}") };
            format!("-{0}{exponent} AND {0}{exponent}", "9".repeat(digits.into()))
        }
        _ => return sql,
    };
    format!("CASE WHEN {sql} BETWEEN {range} THEN {sql} END")
}

fn impossible(from: &Ty, to: &Ty) -> Error {
    Error::unsupported(format!("a cast from {} to {}", from.name(), to.name()))
}
