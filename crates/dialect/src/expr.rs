//! Translates an expression by its syntax.

use std::ops::ControlFlow;

use sqlparser::ast::{
    self, BinaryOperator, CaseWhen, CastKind, CeilFloorKind, DateTimeField, Expr, InTarget, Query, Spanned,
    TrimWhereField, UnaryOperator, ValueWithSpan, visit_expressions,
};

use crate::cast::{OnError, Target};
use crate::function::{Call, choice};
use crate::operator::{binary, compare, equatable, negate, ordered};
use crate::scope::{Mode, Scope};
use crate::value::{MAX_DIGITS, Ty, Value};
use crate::{Error, Result, time};

/// The functions that `TRY` may hold: each gives NULL for NULL, and either cannot fail or has a lenient form.
const TRIED: [&str; 10] = [
    "decode",
    "from_hex",
    "from_json",
    "json_extract",
    "json_extract_string",
    "lower",
    "ltrim",
    "replace",
    "rtrim",
    "unhex",
];

impl Scope<'_> {
    pub fn expr(&self, expr: &Expr) -> Result<Value> {
        let value = self.translate(expr)?;
        if self.context.mode == Mode::Entity && value.ty == Ty::Double {
            let remedy = "Keep integers in the entity, and divide in a view over it.";
            return Err(Error::new("an entity cannot divide with / or use DOUBLE", remedy));
        }
        self.context.hold(&value)?;
        Ok(value)
    }

    pub fn exprs<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Value>> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    fn translate(&self, expr: &Expr) -> Result<Value> {
        match expr {
            Expr::Identifier(name) => self.resolve(std::slice::from_ref(name)),
            Expr::CompoundIdentifier(path) => self.resolve(path),
            Expr::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain),
            Expr::Nested(inner) => self.expr(inner),
            Expr::Value(value) => self.literal(value),
            Expr::BinaryOp { left, op, right } => binary(self.expr(left)?, op, self.expr(right)?, self.on_error.get()),
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => negate(self.expr(expr)?),
            Expr::UnaryOp { op: UnaryOperator::Plus, expr } => self.expr(expr)?.number(),
            Expr::Cast { kind, expr, data_type, format: None } if !matches!(kind, CastKind::SafeCast) => {
                let on_error = if matches!(kind, CastKind::TryCast) { OnError::Null } else { self.on_error.get() };
                self.expr(expr)?.cast(&Target::named(&data_type.to_string())?, on_error)
            }
            Expr::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Expr::Function(function) => self.function(function),
            Expr::Subquery(query) => {
                let (column, from) = self.column_of(query)?;
                Ok(Value::new(format!("(SELECT {}{from})", column.sql), column.ty))
            }
            Expr::Array(array) => Value::list_of(self.exprs(&array.elem)?),
            Expr::Dictionary(members) => {
                let values = self.exprs(members.iter().map(|member| &*member.value))?;
                Value::struct_of(members.iter().map(|member| member.key.value.as_str()).zip(values))
            }
            other => self.keyword_call(other),
        }
    }

    /// The functions and literals that have a syntax of their own.
    fn keyword_call(&self, expr: &Expr) -> Result<Value> {
        const PLAIN: CeilFloorKind = CeilFloorKind::DateTimeField(DateTimeField::NoDateTime);
        let (name, args): (&str, [Option<&Expr>; 3]) = match expr {
            Expr::Ceil { expr, field } if *field == PLAIN => ("ceil", [Some(&**expr), None, None]),
            Expr::Floor { expr, field } if *field == PLAIN => ("floor", [Some(&**expr), None, None]),
            Expr::Position { expr, r#in } => ("strpos", [Some(&**r#in), Some(&**expr), None]),
            Expr::Substring { expr, substring_from: Some(from), substring_for, .. } => {
                ("substr", [Some(&**expr), Some(&**from), substring_for.as_deref()])
            }
            Expr::Trim { trim_where, trim_what, expr, trim_characters }
                if trim_characters.as_ref().is_none_or(|characters| characters.len() == 1) =>
            {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    _ => "trim",
                };
                (name, [Some(&**expr), trim_what.as_deref(), trim_characters.iter().flatten().next()])
            }
            Expr::Extract { field, expr, .. } => {
                return time::part(field.to_string().trim_matches('\''), self.expr(expr)?);
            }
            Expr::AtTimeZone { timestamp, time_zone } => {
                return time::at_zone(self.expr(timestamp)?, &self.expr(time_zone)?);
            }
            Expr::Interval(interval) if interval.last_field.is_none() && interval.leading_precision.is_none() => {
                let unit = interval.leading_field.as_ref().map(ToString::to_string);
                return time::interval(self.expr(&interval.value)?, unit.as_deref());
            }
            Expr::TypedString(typed) => {
                return self.literal(&typed.value)?.cast(&Target::named(&typed.data_type.to_string())?, OnError::Raise);
            }
            other => return Ok(Value::new(format!("({})", self.predicate(other)?), Ty::Bool)),
        };
        self.scalar(name, self.exprs(args.into_iter().flatten())?)
    }

    fn predicate(&self, whole: &Expr) -> Result<String> {
        let not = |negated: &bool| if *negated { "NOT " } else { "" };
        let test =
            |expr: &Expr, test: &str| -> Result<String> { Ok(format!("{} {test}", self.expr(expr)?.condition()?)) };
        let distinct =
            |a: &Expr, test: &str, b: &Expr| -> Result<String> { Ok(equatable(self.exprs([a, b])?)?.join(test)) };
        Ok(match whole {
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => format!("NOT {}", self.expr(expr)?.condition()?),
            Expr::IsNull(expr) => format!("{} IS NULL", self.expr(expr)?.sql),
            Expr::IsNotNull(expr) => format!("{} IS NOT NULL", self.expr(expr)?.sql),
            Expr::IsTrue(expr) => test(expr, "IS TRUE")?,
            Expr::IsNotTrue(expr) => test(expr, "IS NOT TRUE")?,
            Expr::IsFalse(expr) => test(expr, "IS FALSE")?,
            Expr::IsNotFalse(expr) => test(expr, "IS NOT FALSE")?,
            Expr::IsDistinctFrom(a, b) => distinct(a, " IS DISTINCT FROM ", b)?,
            Expr::IsNotDistinctFrom(a, b) => distinct(a, " IS NOT DISTINCT FROM ", b)?,
            Expr::Exists { subquery, negated } => format!("{}EXISTS ({})", not(negated), self.query(subquery)?.sql),
            Expr::Between { expr, negated, low, high } if !is_comparison(expr) => {
                let keys = ordered(self.exprs([&**expr, &**low, &**high])?)?;
                format!("{} {}BETWEEN {} AND {}", keys[0], not(negated), keys[1], keys[2])
            }
            Expr::In { expr, target: InTarget::List(items), negated, global: false } if !is_comparison(expr) => {
                let keys = equatable(self.exprs([&**expr].into_iter().chain(items))?)?;
                format!("{} {}IN ({})", keys[0], not(negated), keys[1..].join(", "))
            }
            Expr::In { expr, target: InTarget::Subquery(query), negated, global: false } if !is_comparison(expr) => {
                let (value, (column, from)) = (self.expr(expr)?, self.column_of(query)?);
                let keys = equatable(vec![value, column])?;
                format!("{} {}IN (SELECT {}{from})", keys[0], not(negated), keys[1])
            }
            Expr::Like { negated, any: false, expr, pattern, escape_char }
            | Expr::ILike { negated, any: false, expr, pattern, escape_char } => {
                let op = if matches!(whole, Expr::Like { .. }) { "LIKE" } else { "ILIKE" };
                let (text, pattern) = (self.expr(expr)?.text()?, self.expr(pattern)?.text()?);
                // A backslash escapes nothing in DuckDB, unless the query says so.
                let escape = escape_char.as_ref().map(|escape| self.expr(escape)?.text()).transpose()?;
                format!("{text} {}{op} {pattern} ESCAPE {}", not(negated), escape.as_deref().unwrap_or("''"))
            }
            other => {
                self.context.reach(other.span());
                return Err(Error::unsupported(other));
            }
        })
    }

    fn literal(&self, literal: &ValueWithSpan) -> Result<Value> {
        self.context.reach(literal.span);
        let is_numbered = |name: &str| name.strip_prefix('$').is_some_and(|number| number.parse::<u16>().is_ok());
        let value = match &literal.value {
            ast::Value::Null => Some(Value::new("NULL", Ty::Null)),
            ast::Value::Boolean(value) => Some(Value::new(value.to_string(), Ty::Bool)),
            ast::Value::SingleQuotedString(text) => Some(Value::string(text)),
            ast::Value::Number(text, false) => number(&text.replace('_', "")),
            ast::Value::Placeholder(name) if self.context.mode == Mode::Query && is_numbered(name) => {
                Some(Value::new(name.as_str(), Ty::Placeholder))
            }
            _ => None,
        };
        value.ok_or_else(|| Error::unsupported(format!("the literal {}", literal.value)))
    }

    /// `CASE x WHEN` is spelled out, since each comparison has its own types and the scan takes only this form.
    fn case(&self, operand: Option<&Expr>, arms: &[CaseWhen], otherwise: Option<&Expr>) -> Result<Value> {
        let operand = operand.map(|operand| self.expr(operand)).transpose()?;
        let mut conditions = Vec::new();
        for arm in arms {
            let mut condition = self.expr(&arm.condition)?;
            if let Some(operand) = &operand {
                self.context.hold(operand)?;
                condition = compare(operand.clone(), &BinaryOperator::Eq, condition)?;
            }
            conditions.push(condition.condition()?);
        }
        choice(&conditions, self.exprs(arms.iter().map(|arm| &arm.result).chain(otherwise))?)
    }

    /// A subquery's one column, and the `FROM` clause to read it with.
    fn column_of(&self, query: &Query) -> Result<(Value, String)> {
        let (rows, alias) = (self.query(query)?, self.context.alias());
        match &rows.fields(&alias)[..] {
            [field] => Ok((field.value.clone(), format!(" FROM ({}) AS {alias}", rows.sql))),
            _ => Err(Error::new("the subquery has more than one column", "Select one column.")),
        }
    }

    /// `TRY`. Postgres cannot catch an error in a query, so each step gives NULL instead of raising one.
    /// That means the same only if every later step passes the NULL on.
    pub fn tried(&self, expr: &Expr) -> Result<Value> {
        let refused = visit_expressions(expr, |part| {
            let passes_null = match part {
                Expr::Identifier(_) | Expr::CompoundIdentifier(_) | Expr::CompoundFieldAccess { .. } => true,
                Expr::Value(_) | Expr::Nested(_) | Expr::Cast { .. } | Expr::Substring { .. } | Expr::Trim { .. } => {
                    true
                }
                Expr::BinaryOp { op, .. } => {
                    matches!(op, BinaryOperator::StringConcat | BinaryOperator::Arrow | BinaryOperator::LongArrow)
                }
                Expr::Function(function) => Call::read(function).is_ok_and(|call| TRIED.contains(&call.name.as_str())),
                _ => false,
            };
            if passes_null { ControlFlow::Continue(()) } else { ControlFlow::Break(format!("TRY around {part}")) }
        });
        if let ControlFlow::Break(construct) = refused {
            return Err(Error::unsupported(construct));
        }
        let outer = self.on_error.replace(OnError::Null);
        let value = self.expr(expr);
        self.on_error.set(outer);
        value
    }
}

/// The parser reads `a = b IN (c)` from the left, and DuckDB from the right.
fn is_comparison(expr: &Expr) -> bool {
    use BinaryOperator::*;
    matches!(expr, Expr::BinaryOp { op: Eq | NotEq | Lt | LtEq | Gt | GtEq, .. })
}

/// An exponent, or more digits than an exact type holds, makes a literal a `DOUBLE`.
fn number(text: &str) -> Option<Value> {
    if let Ok(whole) = text.parse::<u128>() {
        // Past HUGEINT it is a UHUGEINT, with which arithmetic is inexact.
        return Value::whole(&i128::try_from(whole).ok()?.to_string());
    }
    let double = text.parse::<f64>().ok().filter(|double| double.is_finite())?;
    Some(match text.split_once('.') {
        Some((_, fraction)) if !text.contains(['e', 'E']) && text.len() <= usize::from(MAX_DIGITS) + 1 => {
            Value::new(format!("{text}::numeric"), Ty::Decimal(text.len() as u8 - 1, fraction.len() as u8))
        }
        _ => Value::new(format!("{double:e}::float8"), Ty::Double),
    })
}
