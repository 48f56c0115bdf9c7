//! Dates and times. Everything is computed in UTC, so that no result depends on the session.

use sqlparser::ast::BinaryOperator;

use crate::cast::Time;
use crate::value::{Ty, Value};
use crate::{Error, Result};

const UNITS: [&str; 8] = ["year", "quarter", "month", "week", "day", "hour", "minute", "second"];

/// A call, if it is to one of the functions of times.
pub fn function(name: &str, args: &[Value]) -> Option<Result<Value>> {
    Some(match (name, args) {
        ("date_trunc" | "datetrunc", [unit, time]) => truncate(unit.literal.as_deref()?, time.clone()),
        ("date_part" | "datepart", [unit, time]) => part(unit.literal.as_deref()?, time.clone()),
        ("date_diff" | "datediff", [unit, from, to]) => difference(unit.literal.as_deref()?, from, to),
        ("strftime", [time, format]) => formatted(time.clone(), format.literal.as_deref()?),
        ("date", [time]) => cast(time.clone(), Time::Date),
        ("epoch_ms", [count]) if count.ty.is_whole() => {
            let sql = format!("('1970-01-01'::timestamp + {}::float8 * '1 millisecond'::interval)", count.sql);
            Ok(Value::new(sql, Ty::Timestamp))
        }
        ("epoch" | "dayofweek" | "dayofyear" | "isodow", [time]) => part(name, time.clone()),
        (_, [time]) if UNITS.contains(&name) => part(name, time.clone()),
        _ => return None,
    })
}

/// As a `timestamp` without a zone.
pub fn utc(time: Value) -> Result<String> {
    match time.ty {
        Ty::Instant => Ok(format!("timezone('UTC', {})", time.sql)),
        _ => Ok(time.convert(&Ty::Timestamp)?.sql),
    }
}

/// The result of working on a time of type `like` as a `timestamp`.
fn restored(sql: String, like: &Ty) -> Result<Value> {
    Value::new(sql, Ty::Timestamp).convert(if *like == Ty::Instant { like } else { &Ty::Timestamp })
}

pub fn cast(value: Value, target: Time) -> Result<Value> {
    let sql = match value.literal.as_deref() {
        Some(text) => format!("'{}'::timestamp", iso(text)?),
        None if value.ty.is_time() => utc(value)?,
        None => return Err(Error::unsupported(format!("a cast from {} to a time", value.ty.name()))),
    };
    match target {
        Time::Date => Ok(Value::new(format!("{sql}::date"), Ty::Date)),
        Time::Timestamp => restored(sql, &Ty::Timestamp),
        Time::Instant => restored(sql, &Ty::Instant),
    }
}

/// A literal in the one form that both systems read alike.
fn iso(text: &str) -> Result<&str> {
    let local = text.strip_suffix("+00").or_else(|| text.strip_suffix('Z')).unwrap_or(text);
    let fits = |(byte, form): (u8, u8)| match form {
        b'0' => byte.is_ascii_digit(),
        b' ' => byte == b' ' || byte == b'T',
        _ => byte == form,
    };
    if matches!(local.len(), 10 | 16 | 19 | 21..=26) && local.bytes().zip(*b"0000-00-00 00:00:00.000000").all(fits) {
        return Ok(local);
    }
    Err(Error::new(format!("cannot translate the time '{text:.40}'"), "Write it in UTC, as YYYY-MM-DD HH:MM:SS."))
}

/// As `CAST(time AS VARCHAR)` gives it.
pub fn text(time: Value) -> Result<String> {
    let (ty, sql) = (time.ty.clone(), utc(time)?);
    let full = format!("rtrim(rtrim(to_char({sql}, 'YYYY-MM-DD HH24:MI:SS.US'), '0'), '.')");
    Ok(match ty {
        Ty::Date => format!("to_char({sql}, 'YYYY-MM-DD')"),
        Ty::Instant => format!("({full} || '+00')"),
        _ => full,
    })
}

pub fn at_zone(time: Value, zone: &Value) -> Result<Value> {
    let is_utc = zone.literal.as_deref().is_some_and(|zone| zone.eq_ignore_ascii_case("utc"));
    match time.ty {
        Ty::Instant if is_utc => cast(time, Time::Timestamp),
        Ty::Timestamp if is_utc => cast(time, Time::Instant),
        _ => Err(Error::unsupported("AT TIME ZONE other than of a timestamp at 'UTC'")),
    }
}

fn unit(name: &str) -> Result<&'static str> {
    let singular = name.trim_end_matches(['s', 'S']);
    let found = UNITS.into_iter().find(|unit| unit.eq_ignore_ascii_case(singular));
    found.ok_or_else(|| Error::unsupported(format!("the unit of time {name:?}")))
}

fn truncate(name: &str, time: Value) -> Result<Value> {
    let ty = time.ty.clone();
    restored(format!("date_trunc('{}', {})", unit(name)?, utc(time)?), &ty)
}

pub fn part(name: &str, time: Value) -> Result<Value> {
    let field = match name.to_ascii_lowercase().as_str() {
        "epoch" => {
            let sql = if time.ty == Ty::Interval { time.sql } else { utc(time)? };
            return Ok(Value::new(format!("extract(epoch FROM {sql})::float8"), Ty::Double));
        }
        "dow" | "dayofweek" => "dow",
        "doy" | "dayofyear" => "doy",
        "isodow" => "isodow",
        other => unit(other)?,
    };
    Ok(Value::new(format!("floor(extract({field} FROM {}))::bigint", utc(time)?), Ty::Integer))
}

/// How many boundaries of the unit lie between two times.
fn difference(name: &str, from: &Value, to: &Value) -> Result<Value> {
    let unit = unit(name)?;
    let seconds = match unit {
        "day" => 86_400,
        "hour" => 3_600,
        "minute" => 60,
        "second" => 1,
        _ => return Err(Error::unsupported(format!("date_diff in {unit}s"))),
    };
    let (from, to) = (utc(from.clone())?, utc(to.clone())?);
    let between = format!("date_trunc('{unit}', {to}) - date_trunc('{unit}', {from})");
    Ok(Value::new(format!("(extract(epoch FROM {between})::bigint / {seconds})"), Ty::Integer))
}

fn formatted(time: Value, format: &str) -> Result<Value> {
    let (mut pattern, mut chars) = (String::new(), format.chars());
    while let Some(c) = chars.next() {
        if c != '%' {
            let escape = if "\"\\".contains(c) { "\\" } else { "" };
            pattern.push_str(&format!("\"{escape}{c}\""));
            continue;
        }
        pattern.push_str(match chars.next() {
            Some('Y') => "YYYY",
            Some('m') => "MM",
            Some('d') => "DD",
            Some('H') => "HH24",
            Some('M') => "MI",
            Some('S') => "SS",
            Some('%') => "%",
            other => return Err(Error::unsupported(format!("%{} in strftime", other.unwrap_or(' ')))),
        });
        // Fields that touch could be read as another, as `SS` and `SS` are.
        pattern.push_str("\"\"");
    }
    Ok(Value::new(format!("to_char({}, {})", utc(time)?, Value::string(&pattern).sql), Ty::Text))
}

/// `INTERVAL 2 DAY` or `INTERVAL '2 days'`.
pub fn interval(count: Value, name: Option<&str>) -> Result<Value> {
    let parts = match (count.literal.as_deref(), name) {
        (Some(text), None) => text.split_once(' ').and_then(|(count, name)| Some((Value::whole(count)?, name))),
        (Some(text), Some(name)) => Value::whole(text).map(|count| (count, name)),
        (None, name) => name.filter(|_| count.ty.is_whole()).map(|name| (count.clone(), name)),
    };
    let (count, name) = parts.ok_or_else(|| Error::unsupported("an interval other than a whole number of one unit"))?;
    let one = match unit(name)? {
        "quarter" => "3 months".to_owned(),
        other => format!("1 {other}"),
    };
    Ok(Value::new(format!("({} * '{one}'::interval)", count.double()?), Ty::Interval))
}

/// `+` or `-` with a time on either side.
pub fn arithmetic(left: Value, op: &BinaryOperator, right: Value) -> Result<Value> {
    let (is_sum, types) = (matches!(op, BinaryOperator::Plus), (left.ty.clone(), right.ty.clone()));
    match &types {
        (other, _) if is_sum && !other.is_time() => arithmetic(right, op, left),
        (ty, Ty::Interval) => restored(format!("({} {op} {})", utc(left)?, right.sql), ty),
        (Ty::Date, Ty::Integer | Ty::Huge) => {
            Ok(Value::new(format!("({} {op} {})", left.sql, right.position()?), Ty::Date))
        }
        (Ty::Date, Ty::Date) if !is_sum => Ok(Value::new(format!("({} - {})", left.sql, right.sql), Ty::Integer)),
        (a, b) if !is_sum && a.is_time() && b.is_time() => {
            Ok(Value::new(format!("({} - {})", utc(left)?, utc(right)?), Ty::Interval))
        }
        (a, b) => Err(Error::unsupported(format!("{} {op} {}", a.name(), b.name()))),
    }
}
