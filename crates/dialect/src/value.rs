//! Translated expressions, the types that DuckDB would give them, and its implicit conversions.

use crate::cast::{OnError, Target};
use crate::nested::Shape;
use crate::{Error, Result};

pub const MAX_DIGITS: u8 = 38;

/// A type in DuckDB, and with it how Postgres holds the value.
#[derive(Clone, Debug, PartialEq)]
pub enum Ty {
    Null,
    /// A named query's parameter, which takes its type from its use.
    Placeholder,
    Bool,
    /// Any of DuckDB's integer types, held as `integer` or `bigint`.
    Integer,
    /// Any of DuckDB's integer types, held as `numeric`.
    Huge,
    /// The digits may be overstated, and the scale is exact.
    Decimal(u8, u8),
    Double,
    Text,
    /// This and the next three are text in DuckDB. They keep their stored form until the text matters.
    IntegerText,
    HugeText,
    BoolText,
    JsonText,
    Json,
    Blob,
    Date,
    Timestamp,
    /// A timestamp with time zone. The zone is UTC, whatever the session's.
    Instant,
    Interval,
    /// A list or a struct, held as `jsonb`.
    Nested(Shape),
}

impl Ty {
    pub fn sql(&self) -> &'static str {
        match self {
            Self::Null | Self::Placeholder | Self::Text => "text",
            Self::Bool | Self::BoolText => "boolean",
            Self::Integer | Self::IntegerText => "bigint",
            Self::Huge | Self::HugeText | Self::Decimal(..) => "numeric",
            Self::Double => "float8",
            Self::Json | Self::JsonText | Self::Nested(_) => "jsonb",
            Self::Blob => "bytea",
            Self::Date => "date",
            Self::Timestamp => "timestamp",
            Self::Instant => "timestamptz",
            Self::Interval => "interval",
        }
    }

    /// What an error calls it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Null => "NULL",
            Self::Placeholder => "a placeholder",
            Self::Bool => "BOOLEAN",
            Self::Integer | Self::Huge => "an integer",
            Self::Decimal(..) => "DECIMAL",
            Self::Double => "DOUBLE",
            Self::Text | Self::IntegerText | Self::HugeText | Self::BoolText => "VARCHAR",
            Self::JsonText => "an array or tuple parameter",
            Self::Json => "JSON",
            Self::Blob => "BLOB",
            Self::Date => "DATE",
            Self::Timestamp => "TIMESTAMP",
            Self::Instant => "TIMESTAMPTZ",
            Self::Interval => "INTERVAL",
            Self::Nested(_) => "a list or struct",
        }
    }

    /// The type of the stored form.
    pub fn native(&self) -> Self {
        match self {
            Self::IntegerText => Self::Integer,
            Self::HugeText => Self::Huge,
            Self::BoolText => Self::Bool,
            other => other.clone(),
        }
    }

    /// The digits before and after the point, if it is an exact number.
    pub fn digits(&self) -> Option<(u8, u8)> {
        match *self {
            Self::Integer => Some((20, 0)),
            Self::Huge => Some((MAX_DIGITS, 0)),
            Self::Decimal(digits, scale) => Some((digits.saturating_sub(scale), scale)),
            _ => None,
        }
    }

    pub fn scale(&self) -> Option<u8> {
        self.digits().map(|digits| digits.1)
    }

    pub fn decimal(whole: u8, scale: u8) -> Self {
        Self::Decimal(whole.saturating_add(scale).min(MAX_DIGITS), scale)
    }

    pub fn is_whole(&self) -> bool {
        matches!(self, Self::Integer | Self::Huge)
    }

    pub fn is_number(&self) -> bool {
        self.digits().is_some() || *self == Self::Double
    }

    pub fn is_text(&self) -> bool {
        matches!(self, Self::Text | Self::IntegerText | Self::HugeText | Self::BoolText | Self::JsonText)
    }

    pub fn is_time(&self) -> bool {
        matches!(self, Self::Date | Self::Timestamp | Self::Instant)
    }

    /// The type that values of both take in a `CASE` or a union.
    pub fn join(&self, other: &Self) -> Result<Self> {
        let mismatch = || {
            let problem = format!("cannot mix {} with {}", self.name(), other.name());
            Error::new(problem, "Cast both to one type. Event parameters are VARCHAR in this dialect.")
        };
        Ok(match (self, other) {
            (a, b) if a == b => a.clone(),
            (Self::Null, ty) | (ty, Self::Null) => ty.clone(),
            (Self::Placeholder, ty) | (ty, Self::Placeholder) => ty.clone(),
            (Self::IntegerText, Self::HugeText) | (Self::HugeText, Self::IntegerText) => Self::HugeText,
            (a, b) if a.is_text() && b.is_text() => Self::Text,
            (a, b) if a.is_whole() && b.is_whole() => Self::Huge,
            (Self::Double, ty) | (ty, Self::Double) if ty.is_number() => Self::Double,
            (Self::Instant, ty) | (ty, Self::Instant) if ty.is_time() => Self::Instant,
            (a, b) if a.is_time() && b.is_time() => Self::Timestamp,
            (Self::Nested(a), Self::Nested(b)) => Self::Nested(a.join(b).ok_or_else(mismatch)?),
            (a, b) => {
                let (left, right) = a.digits().zip(b.digits()).ok_or_else(mismatch)?;
                let (whole, scale) = (left.0.max(right.0), left.1.max(right.1));
                // Between two decimals DuckDB gives up scale to stay within 38 digits, and so rounds.
                if !a.is_whole() && !b.is_whole() && whole + scale > MAX_DIGITS {
                    return Err(mismatch());
                }
                Self::decimal(whole, scale)
            }
        })
    }
}

#[derive(Clone, Debug)]
pub struct Value {
    /// Safe as any operand, without more parentheses.
    pub sql: String,
    pub ty: Ty,
    /// The content of a string literal, which takes the type of what it meets.
    pub literal: Option<String>,
}

impl Value {
    pub fn new(sql: impl Into<String>, ty: Ty) -> Self {
        Self { sql: sql.into(), ty, literal: None }
    }

    pub fn string(text: &str) -> Self {
        // Only the escaped form reads the same under either `standard_conforming_strings`.
        let prefix = if text.contains('\\') { "E" } else { "" };
        let sql = format!("{prefix}'{}'::text", text.replace('\\', "\\\\").replace('\'', "''"));
        Self { sql, ty: Ty::Text, literal: Some(text.to_owned()) }
    }

    /// The integer that is written exactly so, if there is one.
    pub fn whole(text: &str) -> Option<Self> {
        let digits = text.strip_prefix('-').unwrap_or(text);
        let is_canonical = (1..=80).contains(&digits.len())
            && digits.bytes().all(|byte| byte.is_ascii_digit())
            && (text == "0" || !digits.starts_with('0'));
        let sql = if digits == text { text.to_owned() } else { format!("({text})") };
        is_canonical.then(|| Self::new(sql, if text.parse::<i64>().is_ok() { Ty::Integer } else { Ty::Huge }))
    }

    /// Its value, if it is written as an integer.
    pub fn constant(&self) -> Option<i64> {
        self.sql.trim_matches(['(', ')']).parse().ok()
    }

    /// The conversion that DuckDB makes unasked.
    pub fn convert(self, ty: &Ty) -> Result<Self> {
        use Ty::*;
        let sql = &self.sql;
        let sql = match (&self.ty, ty) {
            (from, to) if from == to => return Ok(self),
            (Null, _) => format!("NULL::{}", ty.sql()),
            (Placeholder, Huge | HugeText | Decimal(..)) => format!("{sql}::bigint::numeric"),
            (Placeholder, _)
            | (Integer, Huge | Decimal(_, 0))
            | (IntegerText, HugeText)
            | (Integer | Huge | Decimal(..), Double)
            | (IntegerText | HugeText | BoolText, Text)
            | (Date, Timestamp) => format!("{sql}::{}", ty.sql()),
            (from, Decimal(_, scale)) if from.scale() == Some(*scale) => sql.clone(),
            (Integer | Huge | Decimal(..), Decimal(_, scale)) => format!("round({sql}::numeric, {scale})"),
            (Date | Timestamp, Instant) => format!("timezone('UTC', {sql}::timestamp)"),
            (Nested(_), Nested(_)) => sql.clone(),
            (Text, JsonText) if self.literal.as_deref() == Some("[]") => "'[]'::jsonb".to_owned(),
            (Text, _) if self.literal.is_some() && *ty != JsonText => {
                let value = self.cast(&Target::of(&ty.native())?, OnError::Raise)?;
                let is_narrowed = value.ty == Huge && ty.native() == Integer;
                if is_narrowed { format!("{}::bigint", value.sql) } else { value.convert(&ty.native())?.sql }
            }
            (from, to) => {
                let remedy = match from {
                    JsonText => "Its text is not stored. Read it with from_json or json_extract_string.",
                    _ => "Add a cast. Event parameters are VARCHAR in this dialect.",
                };
                return Err(Error::new(format!("cannot use {} as {}", from.name(), to.name()), remedy));
            }
        };
        Ok(Self::new(sql, ty.clone()))
    }

    pub fn text(self) -> Result<String> {
        Ok(self.convert(&Ty::Text)?.sql)
    }

    pub fn condition(self) -> Result<String> {
        Ok(self.cast(&Target::Bool, OnError::Raise)?.sql)
    }

    pub fn number(self) -> Result<Self> {
        match self.ty {
            Ty::Null | Ty::Placeholder => self.convert(&Ty::Integer),
            _ if self.ty.is_number() => Ok(self),
            _ => {
                let remedy = "Cast it, or use its _dec column. Event parameters are VARCHAR in this dialect.";
                Err(Error::new(format!("cannot use {} as a number", self.ty.name()), remedy))
            }
        }
    }

    pub fn double(self) -> Result<String> {
        Ok(self.number()?.convert(&Ty::Double)?.sql)
    }

    /// As a count or a position, which Postgres takes as an `integer`.
    pub fn position(self) -> Result<String> {
        let value = self.number()?;
        if !value.ty.is_whole() {
            return Err(Error::new(format!("cannot use {} as an integer", value.ty.name()), "Add a cast."));
        }
        Ok(format!("{}::integer", value.sql))
    }

    /// SQL that is equal where the values are equal in DuckDB.
    pub fn key(&self) -> Result<String> {
        if matches!(self.ty, Ty::Json | Ty::Nested(_)) {
            return Err(Error::unsupported(format!("comparing, grouping or sorting {}", self.ty.name())));
        }
        Ok(self.sql.clone())
    }

    /// SQL that sorts as the values do in DuckDB: text by its bytes, even if it spells a number.
    pub fn sort_key(&self) -> Result<String> {
        if self.ty.is_text() && self.ty != Ty::BoolText {
            return Ok(format!("({} COLLATE \"C\")", self.clone().text()?));
        }
        self.key()
    }

    /// A key for `GROUP BY` or `ORDER BY`, where Postgres would take a bare constant for a position.
    pub fn listed(&self, key: String) -> String {
        let bare = key.trim_matches(['(', ')', '-']);
        let is_constant = bare.parse::<f64>().is_ok() || ["true", "false", "NULL"].contains(&bare);
        if is_constant { format!("{key}::{}", self.ty.sql()) } else { key }
    }
}

/// Converts values to the type that they have in common.
pub fn unify(values: Vec<Value>) -> Result<(Vec<Value>, Ty)> {
    let mut ty = Ty::Null;
    for value in values.iter().filter(|value| value.literal.is_none()) {
        ty = ty.join(&value.ty)?;
    }
    for literal in values.iter().filter_map(|value| value.literal.as_deref()) {
        ty = match (ty, Value::whole(literal).map(|value| value.ty)) {
            (Ty::IntegerText, Some(Ty::Integer)) => Ty::IntegerText,
            (Ty::IntegerText | Ty::HugeText, Some(_)) => Ty::HugeText,
            (Ty::BoolText, _) if ["true", "false"].contains(&literal) => Ty::BoolText,
            (Ty::JsonText, _) if literal == "[]" => Ty::JsonText,
            (Ty::Integer, Some(Ty::Huge)) => Ty::Huge,
            (ty, _) if ty.is_text() || matches!(ty, Ty::Null | Ty::Placeholder) => Ty::Text,
            (ty, _) => ty,
        };
    }
    Ok((values.into_iter().map(|value| value.convert(&ty)).collect::<Result<_>>()?, ty))
}

/// The values' SQL, with commas between.
pub fn list(values: &[Value]) -> String {
    values.iter().map(|value| value.sql.as_str()).collect::<Vec<_>>().join(", ")
}
