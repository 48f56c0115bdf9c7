//! Comparisons and arithmetic.

use sqlparser::ast::BinaryOperator;

use crate::cast::{OnError, Target};
use crate::value::{MAX_DIGITS, Ty, Value, unify};
use crate::{Error, Result, time};

pub fn binary(left: Value, op: &BinaryOperator, right: Value, on_error: OnError) -> Result<Value> {
    use BinaryOperator::*;
    match op {
        And | Or => Ok(Value::new(format!("({} {op} {})", left.condition()?, right.condition()?), Ty::Bool)),
        Eq | NotEq | Lt | LtEq | Gt | GtEq => compare(left, op, right),
        StringConcat => {
            let (left, right) = (left.cast(&Target::Text, on_error)?, right.cast(&Target::Text, on_error)?);
            Ok(Value::new(format!("({} || {})", left.sql, right.sql), Ty::Text))
        }
        Plus | Minus if left.ty.is_time() || right.ty.is_time() => time::arithmetic(left, op, right),
        Plus | Minus | Multiply => arithmetic(left.number()?, op, right.number()?),
        Divide | DuckIntegerDivide | Modulo => division(left.number()?, op, right.number()?),
        Arrow => left.extract(&right, on_error),
        LongArrow => Ok(left.extract(&right, on_error)?.unquoted()),
        _ => Err(Error::unsupported(format!("operator {op}"))),
    }
}

pub fn compare(left: Value, op: &BinaryOperator, right: Value) -> Result<Value> {
    let is_equality = matches!(op, BinaryOperator::Eq | BinaryOperator::NotEq);
    let keys = if is_equality { equatable(vec![left, right])? } else { ordered(vec![left, right])? };
    Ok(Value::new(format!("({} {op} {})", keys[0], keys[1]), Ty::Bool))
}

/// The values as operands of `=`, which alone casts text to the number or boolean that it meets.
pub fn equatable(values: Vec<Value>) -> Result<Vec<String>> {
    let typed = values.iter().find(|value| value.ty.is_number() || value.ty == Ty::Bool);
    let target = typed.map(|value| Target::of(&value.ty)).transpose()?;
    let mut cast = Vec::new();
    for value in values {
        cast.push(match &target {
            Some(target) if value.ty.is_text() && value.literal.is_none() => value.cast(target, OnError::Raise)?,
            _ => value,
        });
    }
    alike(cast)?.iter().map(Value::key).collect()
}

/// The values as operands of `<`.
pub fn ordered(values: Vec<Value>) -> Result<Vec<String>> {
    alike(values)?.iter().map(Value::sort_key).collect()
}

fn alike(values: Vec<Value>) -> Result<Vec<Value>> {
    // Postgres compares exact numbers of any types as they are.
    if values.iter().all(|value| value.ty.digits().is_some()) { Ok(values) } else { Ok(unify(values)?.0) }
}

pub fn negate(value: Value) -> Result<Value> {
    let value = value.number()?;
    if let Some(constant) = Value::whole(&format!("-{}", value.sql)) {
        return Ok(constant);
    }
    let value = widened(value)?;
    Ok(Value::new(format!("(-{})", value.sql), value.ty))
}

/// Integers are computed as `numeric`, since a column may be narrower here than DuckDB's type for it.
pub fn widened(value: Value) -> Result<Value> {
    if value.ty == Ty::Integer { value.convert(&Ty::Huge) } else { Ok(value) }
}

fn arithmetic(left: Value, op: &BinaryOperator, right: Value) -> Result<Value> {
    let Some((a, b)) = left.ty.digits().zip(right.ty.digits()) else {
        return Ok(Value::new(format!("({} {op} {})", left.double()?, right.double()?), Ty::Double));
    };
    let ty = match op {
        _ if left.ty.is_whole() && right.ty.is_whole() => Ty::Huge,
        BinaryOperator::Multiply if a.1 + b.1 > MAX_DIGITS => {
            return Err(Error::unsupported(format!("a product with more than {MAX_DIGITS} decimal places")));
        }
        BinaryOperator::Multiply => Ty::decimal(a.0 + b.0, a.1 + b.1),
        _ => Ty::decimal(a.0.max(b.0) + 1, a.1.max(b.1)),
    };
    Ok(Value::new(format!("({} {op} {})", widened(left)?.sql, widened(right)?.sql), ty))
}

/// By zero, `/` gives infinity or NaN, and `//` and `%` give NULL.
fn division(left: Value, op: &BinaryOperator, right: Value) -> Result<Value> {
    let literal = right.sql.trim_end_matches("::float8").trim_end_matches("::numeric").parse::<f64>();
    let may_be_zero = !literal.is_ok_and(|divisor| divisor > 0.0);
    let guarded = |sql: &str| if may_be_zero { format!("nullif({sql}, 0)") } else { sql.to_owned() };
    let are_whole = left.ty.is_whole() && right.ty.is_whole();
    let are_narrow = left.ty == Ty::Integer && right.ty == Ty::Integer;
    Ok(match op {
        BinaryOperator::Modulo => {
            let (a, b) = left.ty.digits().zip(right.ty.digits()).ok_or_else(|| Error::unsupported("% of a DOUBLE"))?;
            let ty = if are_whole { left.ty.join(&right.ty)? } else { Ty::decimal(a.0.max(b.0), a.1.max(b.1)) };
            Value::new(format!("({} % {})", left.sql, guarded(&right.sql)), ty)
        }
        BinaryOperator::DuckIntegerDivide if are_narrow => {
            Value::new(format!("({} / {})", left.sql, guarded(&right.sql)), Ty::Integer)
        }
        BinaryOperator::DuckIntegerDivide if are_whole => {
            Value::new(format!("div({}, {})", widened(left)?.sql, guarded(&widened(right)?.sql)), Ty::Huge)
        }
        BinaryOperator::Divide if may_be_zero => {
            Value::new(format!("nuthatch.duck_divide({}, {})", left.double()?, right.double()?), Ty::Double)
        }
        // With a decimal on either side, even one without a fraction, `//` does not truncate.
        _ => Value::new(format!("({} / {})", left.double()?, guarded(&right.double()?)), Ty::Double),
    })
}
