//! Aggregates and window functions.

use std::ops::ControlFlow;

use sqlparser::ast::{
    Expr, Function, Ident, NamedWindowExpr, Spanned, WindowFrameBound, WindowSpec, WindowType, visit_expressions,
};

use crate::cast::{OnError, Target};
use crate::function::{Call, unknown};
use crate::query::{Sort, clause, order_by};
use crate::scope::{Mode, Scope, Uses};
use crate::value::{MAX_DIGITS, Ty, Value, unify};
use crate::{Error, Result, time};

#[rustfmt::skip]
pub const NAMES: &[&str] = &[
    "any_value", "arg_max", "arg_min", "argmax", "argmin", "avg", "bool_and", "bool_or", "count", "count_if",
    "first", "last", "max", "max_by", "min", "min_by", "stddev", "stddev_pop", "stddev_samp", "string_agg", "sum",
    "var_pop", "var_samp", "variance",
];

/// A call in Postgres.
struct Plan {
    function: String,
    args: Vec<String>,
    ty: Ty,
    /// What follows the whole call, in parentheses, to give it its type.
    suffix: &'static str,
}

impl Plan {
    fn new(function: &str, args: Vec<String>, ty: Ty) -> Self {
        Self { function: function.to_owned(), args, ty, suffix: "" }
    }
}

impl Scope<'_> {
    pub fn aggregate(&self, call: &Call<'_>, function: &Function) -> Result<Value> {
        let was_having = self.is_having.replace(false);
        let (name, mut args) = (call.name.as_str(), self.exprs(call.args.iter().copied())?);
        // A result that is typed as NULL could be replaced by a constant, and the query would not be grouped.
        if let Some(first) = args.first_mut().filter(|first| first.ty == Ty::Null) {
            *first = first.clone().convert(&Ty::Integer)?;
        }
        let (mut order, mut filters) = (self.sorts(call.order)?, Vec::new());
        if let Some(filter) = &function.filter {
            filters.push(self.expr(filter)?.condition()?);
        }
        let over = function.over.as_ref().map(|over| self.window(over)).transpose()?;
        self.is_having.set(was_having);
        self.note(Uses { column: false, aggregate: over.is_none(), window: over.is_some() });
        self.context.reach(function.name.span());

        let plan = match (name, &args[..]) {
            // The first value in the key's order. A row counts only if neither is NULL.
            ("arg_max" | "argmax" | "max_by" | "arg_min" | "argmin" | "min_by", [value, key]) if !call.is_distinct => {
                filters.push(format!("{} IS NOT NULL", key.sql));
                order
                    .insert(0, Sort { value: key.clone(), direction: if name.contains("max") { " DESC" } else { "" } });
                Plan::new("nuthatch.duck_first", vec![value.sql.clone()], value.ty.clone())
            }
            ("first" | "last", [_]) if order.is_empty() => {
                let remedy = "Rows have no order here. Write it with ORDER BY _seq inside the call.";
                return Err(Error::new(format!("cannot translate {name} without ORDER BY"), remedy));
            }
            _ if NAMES.contains(&name) => {
                if name == "string_agg" && args.len() == 1 {
                    args.push(Value::string(","));
                }
                grouped(name, &args, self.context.mode)?
            }
            _ => windowed(name, &args)?,
        };
        if over.is_some() && (call.is_distinct || !order.is_empty()) {
            return Err(Error::unsupported(format!("{name} over a window with DISTINCT or an order of its own")));
        }
        if call.is_distinct {
            args.iter().try_for_each(|arg| arg.key().map(drop))?;
        }
        let distinct = if call.is_distinct { "DISTINCT " } else { "" };
        let mut sql = format!("{}({distinct}{}{})", plan.function, plan.args.join(", "), order_by(&order)?);
        if !filters.is_empty() {
            sql = format!("{sql} FILTER (WHERE {})", filters.join(" AND "));
        }
        if let Some(over) = over {
            sql = format!("{sql} OVER ({over})");
        }
        Ok(Value::new(format!("({sql}){}", plan.suffix), plan.ty))
    }

    /// A window, with what it takes from a named one written out.
    fn window(&self, over: &WindowType) -> Result<String> {
        let specs = match over {
            WindowType::NamedWindow(name) => vec![self.named_window(name)?],
            WindowType::WindowSpec(spec) => match &spec.window_name {
                Some(name) => vec![self.named_window(name)?, spec],
                None => vec![spec],
            },
        };
        let keys = self.exprs(specs.iter().flat_map(|spec| &spec.partition_by))?;
        let keys = keys.iter().map(Value::key).collect::<Result<Vec<_>>>()?;
        let mut order = Vec::new();
        for spec in &specs {
            order.append(&mut self.sorts(&spec.order_by)?);
        }
        let mut frame = String::new();
        if let Some(given) = specs.iter().rev().find_map(|spec| spec.window_frame.as_ref()) {
            let end = given.end_bound.as_ref().unwrap_or(&WindowFrameBound::CurrentRow);
            frame = format!(" {} BETWEEN {} AND {}", given.units, self.bound(&given.start_bound)?, self.bound(end)?);
            // A range of days would otherwise follow the session's time zone.
            for sort in order.iter_mut().filter(|sort| sort.value.ty == Ty::Instant) {
                sort.value = Value::new(time::utc(sort.value.clone())?, Ty::Timestamp);
            }
        }
        Ok(clause("PARTITION BY ", &keys) + &order_by(&order)? + &frame)
    }

    fn named_window(&self, name: &Ident) -> Result<&WindowSpec> {
        self.context.spend(self.windows.len())?;
        match self
            .windows
            .iter()
            .find(|window| window.0.value.eq_ignore_ascii_case(&name.value))
            .map(|window| &window.1)
        {
            // A window inside a named one could name that one again, without end.
            Some(NamedWindowExpr::WindowSpec(spec)) if spec.window_name.is_none() && !has_window(spec) => Ok(spec),
            Some(_) => Err(Error::unsupported(format!("window {:?}, which is built on another", name.value))),
            None => Err(Error::new(format!("window {:?} does not exist", name.value), "Define it in a WINDOW clause.")),
        }
    }

    fn bound(&self, bound: &WindowFrameBound) -> Result<String> {
        let (offset, side) = match bound {
            WindowFrameBound::Preceding(Some(offset)) => (offset, "PRECEDING"),
            WindowFrameBound::Following(Some(offset)) => (offset, "FOLLOWING"),
            unmeasured => return Ok(unmeasured.to_string()),
        };
        match self.expr(offset)? {
            offset if offset.constant().is_some() || offset.ty == Ty::Interval => Ok(format!("{} {side}", offset.sql)),
            _ => Err(Error::unsupported(format!("the frame bound {bound}"))),
        }
    }
}

fn has_window(spec: &WindowSpec) -> bool {
    let found = visit_expressions(spec, |expr| match expr {
        Expr::Function(Function { over: Some(_), .. }) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}

fn grouped(name: &str, args: &[Value], mode: Mode) -> Result<Plan> {
    Ok(match (name, args) {
        ("count", []) => Plan::new(name, vec!["*".to_owned()], Ty::Integer),
        ("count", [arg]) => Plan::new(name, vec![arg.sql.clone()], Ty::Integer),
        ("sum" | "count_if", [arg]) if name == "count_if" || arg.ty == Ty::Bool => {
            let one = format!("CASE WHEN {0} THEN 1 WHEN NOT {0} THEN 0 END", arg.clone().condition()?);
            Plan::new("sum", vec![one], Ty::Integer)
        }
        ("sum", [arg]) => {
            let arg = arg.clone().number()?;
            let (ty, suffix) = match arg.ty {
                Ty::Integer => (Ty::Huge, "::numeric"),
                Ty::Decimal(_, scale) => (Ty::Decimal(MAX_DIGITS, scale), ""),
                other => (other, ""),
            };
            Plan { suffix, ..Plan::new(name, vec![arg.sql], ty) }
        }
        ("avg", [arg]) if mode == Mode::Entity => {
            Plan::new(name, vec![arg.clone().number()?.sql], Ty::Decimal(MAX_DIGITS, 16))
        }
        ("avg", [arg]) => Plan { suffix: "::float8", ..Plan::new(name, vec![arg.clone().number()?.sql], Ty::Double) },
        ("min" | "max", [arg]) if arg.ty.native() == Ty::Bool => {
            Plan::new(if name == "min" { "bool_and" } else { "bool_or" }, vec![arg.sql.clone()], arg.ty.clone())
        }
        ("min" | "max", [arg]) if arg.ty != Ty::Blob => {
            Plan::new(name, vec![arg.sort_key()?], sorted_type(arg.ty.clone()))
        }
        ("bool_and" | "bool_or", [arg]) => Plan::new(name, vec![arg.clone().condition()?], Ty::Bool),
        ("stddev" | "stddev_pop" | "stddev_samp" | "var_pop" | "var_samp" | "variance", [arg]) => {
            Plan::new(name, vec![arg.clone().double()?], Ty::Double)
        }
        // With DISTINCT, Postgres sorts only by the argument exactly as it is written.
        ("string_agg", [arg, separator]) if separator.literal.is_some() => {
            let text = arg.clone().cast(&Target::Text, OnError::Raise)?;
            Plan::new(name, vec![text.sort_key()?, separator.sql.clone()], Ty::Text)
        }
        ("any_value", [arg]) => Plan::new("nuthatch.duck_first", vec![arg.sql.clone()], arg.ty.clone()),
        ("first", [arg]) => Plan {
            suffix: "[1]",
            ..Plan::new("nuthatch.duck_first", vec![format!("ARRAY[{}]", arg.sql)], arg.ty.clone())
        },
        ("last", [arg]) => Plan::new("nuthatch.duck_last", vec![arg.sql.clone()], arg.ty.clone()),
        _ => return Err(unknown(name, args)),
    })
}

fn windowed(name: &str, args: &[Value]) -> Result<Plan> {
    Ok(match (name, args) {
        ("row_number" | "rank" | "dense_rank", []) => Plan::new(name, Vec::new(), Ty::Integer),
        ("percent_rank" | "cume_dist", []) => Plan::new(name, Vec::new(), Ty::Double),
        ("ntile", [count]) => Plan::new(name, vec![count.clone().position()?], Ty::Integer),
        ("lag" | "lead" | "first_value" | "last_value", [arg]) => {
            Plan::new(name, vec![arg.sql.clone()], arg.ty.clone())
        }
        ("lag" | "lead" | "nth_value", [arg, offset]) => {
            Plan::new(name, vec![arg.sql.clone(), offset.clone().position()?], arg.ty.clone())
        }
        ("lag" | "lead", [arg, offset, default]) => {
            // DuckDB casts the default to the argument's type, so a wider one would be rounded.
            let (values, ty) = unify(vec![arg.clone(), default.clone()])?;
            if ty.scale() != arg.ty.scale() || (ty.is_time() && ty != arg.ty) {
                return Err(unknown(name, args));
            }
            Plan::new(name, vec![values[0].sql.clone(), offset.clone().position()?, values[1].sql.clone()], ty)
        }
        _ => return Err(unknown(name, args)),
    })
}

/// The type of a value's [`Value::sort_key`].
pub fn sorted_type(ty: Ty) -> Ty {
    if matches!(ty, Ty::IntegerText | Ty::HugeText) { Ty::Text } else { ty }
}
