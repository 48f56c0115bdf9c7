//! Calls, and the scalar functions that have a translation.

use sqlparser::ast::{
    BinaryOperator, DuplicateTreatment, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, OrderByExpr, Spanned,
};

use crate::cast::Target;
use crate::operator::{compare, widened};
use crate::scope::{Scope, single};
use crate::value::{Ty, Value, list, unify};
use crate::{Error, Result, aggregate, nested, time};

/// What `trim` removes by default: Unicode's space separators.
const SPACES: &str = " \u{a0}\u{1680}\u{2000}\u{2001}\u{2002}\u{2003}\u{2004}\u{2005}\u{2006}\u{2007}\u{2008}\u{2009}\u{200a}\u{202f}\u{205f}\u{3000}";

/// Names; a letter for each parameter (text, integer, double, blob); the result; and the SQL, in which
/// `#n` is an argument and `#?` says whether a failure gives NULL.
const SIGNATURES: &[(&str, &str, Ty, &str)] = &[
    ("lower lcase", "t", Ty::Text, "lower(#0)"),
    ("upper ucase", "t", Ty::Text, "upper(#0)"),
    ("length len char_length", "t", Ty::Integer, "length(#0)"),
    ("substr substring", "ti", Ty::Text, "nuthatch.duck_substr(#0, #1, 1073741823)"),
    ("substr substring", "tii", Ty::Text, "nuthatch.duck_substr(#0, #1, #2)"),
    ("left", "ti", Ty::Text, "left(#0, #1)"),
    ("right", "ti", Ty::Text, "right(#0, #1)"),
    ("lpad", "tit", Ty::Text, "lpad(#0, #1, #2)"),
    ("rpad", "tit", Ty::Text, "rpad(#0, #1, #2)"),
    ("trim", "tt", Ty::Text, "btrim(#0, #1)"),
    ("ltrim", "tt", Ty::Text, "ltrim(#0, #1)"),
    ("rtrim", "tt", Ty::Text, "rtrim(#0, #1)"),
    ("replace", "ttt", Ty::Text, "replace(#0, #1, #2)"),
    ("repeat", "ti", Ty::Text, "repeat(#0, #1)"),
    ("split_part", "tti", Ty::Text, "nuthatch.duck_split_part(#0, #1, #2)"),
    ("strpos instr", "tt", Ty::Integer, "strpos(#0, #1)"),
    ("contains", "tt", Ty::Bool, "(strpos(#0, #1) > 0)"),
    ("starts_with prefix", "tt", Ty::Bool, "starts_with(#0, #1)"),
    ("ends_with suffix", "tt", Ty::Bool, "starts_with(reverse(#0), reverse(#1))"),
    ("chr", "i", Ty::Text, "nuthatch.duck_chr(#0)"),
    ("unhex from_hex", "t", Ty::Blob, "nuthatch.duck_unhex(#0, #?)"),
    ("decode", "b", Ty::Text, "nuthatch.duck_decode(#0, #?)"),
    ("hex to_hex", "b", Ty::Text, "upper(encode(#0, 'hex'))"),
    ("octet_length", "b", Ty::Integer, "octet_length(#0)"),
    ("pow power", "dd", Ty::Double, "power(#0, #1)"),
    ("sqrt", "d", Ty::Double, "sqrt(#0)"),
    ("exp", "d", Ty::Double, "exp(#0)"),
    ("ln", "d", Ty::Double, "ln(#0)"),
    ("log log10", "d", Ty::Double, "log(#0)"),
    ("to_timestamp", "d", Ty::Instant, "to_timestamp(#0)"),
    ("now current_timestamp", "", Ty::Instant, "now()"),
    ("today current_date", "", Ty::Date, "timezone('UTC', now())::date"),
];

/// The parts of a call. `count(*)` has no arguments.
pub struct Call<'a> {
    pub name: String,
    pub args: Vec<&'a Expr>,
    pub is_distinct: bool,
    pub order: &'a [OrderByExpr],
}

impl<'a> Call<'a> {
    pub fn read(function: &'a Function) -> Result<Self> {
        let name = single(&function.name)?.value.to_ascii_lowercase();
        let mut call = Self { name, args: Vec::new(), is_distinct: false, order: &[] };
        let is_plain = matches!(function.parameters, FunctionArguments::None)
            && function.within_group.is_empty()
            && function.null_treatment.is_none()
            && !function.uses_odbc_syntax;
        let arguments = match &function.args {
            FunctionArguments::None if is_plain => return Ok(call),
            FunctionArguments::List(arguments) if is_plain => arguments,
            _ => return Err(Error::unsupported(function)),
        };
        call.is_distinct = matches!(arguments.duplicate_treatment, Some(DuplicateTreatment::Distinct));
        match &arguments.clauses[..] {
            [] => {}
            [FunctionArgumentClause::OrderBy(order)] => call.order = order.as_slice(),
            _ => return Err(Error::unsupported(function)),
        }
        for argument in &arguments.args {
            match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => call.args.push(expr),
                FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if call.name == "count" => {}
                _ => return Err(Error::unsupported(function)),
            }
        }
        Ok(call)
    }
}

impl Scope<'_> {
    pub fn function(&self, function: &Function) -> Result<Value> {
        self.context.reach(function.name.span());
        let call = Call::read(function)?;
        if function.over.is_some() || aggregate::NAMES.contains(&call.name.as_str()) {
            return self.aggregate(&call, function);
        }
        if function.filter.is_some() || call.is_distinct || !call.order.is_empty() {
            return Err(Error::unsupported(format!("aggregate {}", call.name)));
        }
        match (call.name.as_str(), &call.args[..]) {
            ("try", [expr]) => self.tried(expr),
            ("unnest", [expr]) => self.unnest(expr, Value::elements),
            ("generate_subscripts", [expr, dimension]) if dimension.to_string() == "1" => {
                self.unnest(expr, Value::subscripts)
            }
            (name, args) => {
                let args = self.exprs(args.iter().copied())?;
                self.context.reach(function.name.span());
                self.scalar(name, args)
            }
        }
    }

    pub fn scalar(&self, name: &str, mut args: Vec<Value>) -> Result<Value> {
        let on_error = self.on_error.get();
        if let Some(value) = nested::function(name, &args, on_error).or_else(|| time::function(name, &args)) {
            return value;
        }
        match (name, &args[..]) {
            ("coalesce", [_, ..]) | ("ifnull", [_, _]) => coalesce(args),
            ("if", [condition, a, b]) => choice(&[condition.clone().condition()?], vec![a.clone(), b.clone()]),
            ("nullif", [a, b]) => {
                let is_equal = compare(a.clone(), &BinaryOperator::Eq, b.clone())?;
                Ok(Value::new(format!("CASE WHEN {} THEN NULL ELSE {} END", is_equal.sql, a.sql), a.ty.clone()))
            }
            ("greatest" | "least", [_, ..]) => {
                let (values, ty) = unify(args)?;
                let keys = values.iter().map(Value::sort_key).collect::<Result<Vec<_>>>()?;
                Ok(Value::new(format!("{name}({})", keys.join(", ")), aggregate::sorted_type(ty)))
            }
            ("concat", [_, ..]) | ("concat_ws", [_, _, ..]) => {
                let texts = args.into_iter().map(|arg| arg.cast(&Target::Text, on_error));
                Ok(Value::new(format!("{name}({})", list(&texts.collect::<Result<Vec<_>>>()?)), Ty::Text))
            }
            // These are in lower case already, and stay in the form that the scan compares.
            ("lower" | "lcase", [arg]) if matches!(arg.ty, Ty::BoolText | Ty::IntegerText | Ty::HugeText) => {
                Ok(arg.clone())
            }
            ("trim" | "ltrim" | "rtrim", [_]) => {
                args.push(Value::string(SPACES));
                self.scalar(name, args)
            }
            ("abs" | "sign" | "floor" | "ceil" | "ceiling" | "trunc", [arg]) => unary(name, arg.clone().number()?),
            ("round", [arg]) => round(arg.clone().number()?, 0),
            ("round", [arg, places]) => match places.constant() {
                Some(places @ -38..=38) => round(arg.clone().number()?, places),
                _ => Err(Error::unsupported("round to places that are not a constant from -38 to 38")),
            },
            _ => by_signature(name, args, on_error.sql()),
        }
    }
}

fn by_signature(name: &str, args: Vec<Value>, lenient: &str) -> Result<Value> {
    let found = SIGNATURES
        .iter()
        .find(|(names, kinds, ..)| kinds.len() == args.len() && names.split(' ').any(|known| known == name));
    let Some((_, kinds, ty, template)) = found else { return Err(unknown(name, &args)) };
    let mut operands = Vec::new();
    for (arg, kind) in args.into_iter().zip(kinds.chars()) {
        operands.push(match kind {
            't' => arg.text()?,
            'i' => arg.position()?,
            'd' => arg.double()?,
            _ => arg.convert(&Ty::Blob)?.sql,
        });
    }
    let mut pieces = template.split('#');
    let mut sql = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (mark, rest) = piece.split_at(1);
        sql.extend([mark.parse::<usize>().map_or(lenient, |i| operands[i].as_str()), rest]);
    }
    Ok(Value::new(sql, ty.clone()))
}

pub fn unknown(name: &str, args: &[Value]) -> Error {
    let types: Vec<&str> = args.iter().map(|arg| arg.ty.name()).collect();
    Error::unsupported(format!("function {name}({})", types.join(", ")))
}

pub fn coalesce(values: Vec<Value>) -> Result<Value> {
    let (values, ty) = unify(values)?;
    Ok(Value::new(format!("coalesce({})", list(&values)), ty))
}

/// A `CASE`, with a result for each condition and perhaps one more.
pub fn choice(conditions: &[String], results: Vec<Value>) -> Result<Value> {
    let (results, ty) = unify(results)?;
    let arms = results.iter().enumerate().map(|(i, result)| match conditions.get(i) {
        Some(condition) => format!("WHEN {condition} THEN {}", result.sql),
        None => format!("ELSE {}", result.sql),
    });
    Ok(Value::new(format!("CASE {} END", arms.collect::<Vec<_>>().join(" ")), ty))
}

fn unary(name: &str, value: Value) -> Result<Value> {
    let value = widened(value)?;
    let call = format!("{name}({})", value.sql);
    Ok(match (name, &value.ty) {
        ("sign", _) => Value::new(format!("{call}::integer"), Ty::Integer),
        ("abs", ty) | (_, ty @ Ty::Double) | ("trunc", ty @ Ty::Huge) => Value::new(call, ty.clone()),
        (_, Ty::Decimal(digits, _)) => Value::new(call, Ty::Decimal(*digits, 0)),
        // DuckDB has no `floor` or `ceil` for integers, and so makes them doubles.
        _ => value.convert(&Ty::Double)?,
    })
}

fn round(value: Value, places: i64) -> Result<Value> {
    let value = widened(value)?;
    let Some(scale) = value.ty.scale() else {
        return Ok(Value::new(format!("nuthatch.duck_round({}, {places})", value.sql), Ty::Double));
    };
    let places = places.min(scale.into());
    let ty = match value.ty {
        Ty::Decimal(digits, _) => Ty::Decimal(digits, places.max(0) as u8),
        _ => Ty::Huge,
    };
    Ok(Value::new(format!("round({}, {places})", value.sql), ty))
}
