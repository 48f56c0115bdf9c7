//! Lowers the expressions of an entity. Each gives exactly the value that Postgres would in UTC.
//!
//! Hex is text here. A date counts days and a time microseconds, as in Postgres.

use std::collections::{BTreeSet, HashMap};

use nuthatch_nest::Entity;
use nuthatch_query::{Arithmetic, Comparison, DAY_MICROS, Expr, MAX_TEXT_BYTES, Rounding, Routine, Value, Width};
use pgrx::pg_sys::{self, NodeTag::*};
use pgrx::pg_sys::{
    BOOLOID, DATEOID, INT4OID, INT8OID, JSONBOID, NUMERICOID, TEXTOID, TIMESTAMPOID, TIMESTAMPTZOID, VARCHAROID,
};

use crate::error::{UNSUPPORTED, error};
use crate::hex::{Hex, Tracer};
use crate::pg::node::{Node, child, function_name, items, items_of, nth, operator_name};
use crate::pg::{self, compat};
use crate::scan::datum::{self, Reading};
use crate::scan::lower::{MAX_NODES, comparison, logic};

const NUMBERS: [pg_sys::Oid; 3] = [INT4OID, INT8OID, NUMERICOID];
const TEXTS: [pg_sys::Oid; 2] = [TEXTOID, VARCHAROID];
const TIMES: [pg_sys::Oid; 3] = [DATEOID, TIMESTAMPOID, TIMESTAMPTZOID];

/// What the columns of some rows stand for.
#[derive(Clone)]
pub(super) struct Scope<'t> {
    pub query: &'t pg_sys::Query,
    /// The items of the query's range table that the rows have.
    pub items: BTreeSet<i32>,
    pub columns: HashMap<(i32, i16), usize>,
    /// Expressions that have been computed, such as a group's keys and aggregates.
    pub known: Vec<(Node<'t>, Expr)>,
    pub outer: Option<Box<Scope<'t>>>,
    /// What the innermost `CASE` compares with its arms.
    pub tested: Option<Expr>,
}

impl<'t> Scope<'t> {
    pub fn of(query: &'t pg_sys::Query) -> Self {
        Self { query, items: BTreeSet::new(), columns: HashMap::new(), known: Vec::new(), outer: None, tested: None }
    }

    pub fn add(&mut self, item: i32, columns: Vec<i16>, first: usize) {
        self.items.insert(item);
        self.columns.extend(columns.into_iter().map(|column| (item, column)).zip(first..));
    }

    /// With the columns of `right` from position `first` on.
    pub fn beside(mut self, right: Self, first: usize) -> Self {
        self.items.extend(right.items);
        self.columns.extend(right.columns.into_iter().map(|(column, at)| (column, first + at)));
        self
    }
}

#[derive(Clone, Copy)]
pub(super) struct Values<'e> {
    pub entity: &'e Entity,
}

impl Values<'_> {
    pub fn refuse(self, construct: &str) -> ! {
        let Entity { name, sql, .. } = self.entity;
        error(UNSUPPORTED, format!("{}: cannot maintain entity {name:?} incrementally, because it uses {construct}", sql.path))
            .hint("Declare the query as a plain view in views/, over an entity if need be. docs/entities.md lists what an entity can use.")
            .raise()
    }

    /// Refuses what depends on a locale: the order and the case of any text but hex.
    pub fn check_text<'t>(self, node: Node<'t>, tracer: &mut Tracer<'t>) {
        let is_extreme = |call: &pg_sys::Aggref| ["min", "max"].contains(&&*function_name(call.aggfnoid));
        let is_ordering = |operator: &pg_sys::OpExpr| {
            comparison(&operator_name(operator.opno)).is_some_and(|op| !matches!(op, Comparison::Eq | Comparison::Ne))
        };
        let ordered = match node.tag() {
            T_Aggref if node.cast().is_some_and(is_extreme) => {
                items_of::<pg_sys::TargetEntry>(&node.cast::<pg_sys::Aggref>().expect("it is one").args)
                    .into_iter()
                    .filter_map(|target| child(&target.expr))
                    .collect()
            }
            T_OpExpr if node.cast().is_some_and(is_ordering) => items(&node.operator().expect("it is one").args),
            T_MinMaxExpr => items(&node.cast::<pg_sys::MinMaxExpr>().expect("it is one").args),
            T_FuncExpr
                if let Some(call) =
                    node.cast::<pg_sys::FuncExpr>().filter(|call| function_name(call.funcid) == "lower") =>
            {
                return if tracer.trace(items(&call.args)[0]) != Hex::Always {
                    self.refuse("lower() of a text that is not hex")
                };
            }
            T_Query if let Some(query) = node.cast::<pg_sys::Query>().filter(|query| query.hasDistinctOn) => {
                let keys = items_of::<pg_sys::SortGroupClause>(&query.distinctClause).len();
                items_of(&query.sortClause)
                    .into_iter()
                    .skip(keys)
                    .map(|clause| super::query::sorted(query, clause))
                    .collect()
            }
            _ => Vec::new(),
        };
        // SAFETY: they are expressions.
        let is_c = |operand: &Node<'t>| unsafe { pg_sys::exprCollation(operand.raw()) } == pg_sys::C_COLLATION_OID;
        // Operands share a collation, and sort keys each have their own.
        let all_are_c = match node.operator() {
            Some(operator) => operator.inputcollid == pg_sys::C_COLLATION_OID,
            None => node.tag() == T_MinMaxExpr && is_c(&node),
        };
        for operand in ordered {
            let is_bytewise = all_are_c || (matches!(node.tag(), T_Query | T_Aggref) && is_c(&operand));
            let is_text = TEXTS.contains(&operand.ty())
                && !is_bytewise
                && tracer.within(node, |tracer| tracer.trace(operand)) != Hex::Always;
            if is_text || operand.ty() == JSONBOID {
                self.refuse("the order of JSON, or of text without COLLATE \"C\"");
            }
        }
    }

    pub fn lower<'t>(self, node: Node<'t>, scope: &Scope<'t>) -> Expr {
        pg::check_stack();
        pg::check_interrupts();
        let ty = node.ty();
        // SAFETY: it is an expression, and the rest only reads the catalog.
        let is_exact =
            |collation| collation == pg_sys::InvalidOid || unsafe { pg_sys::get_collation_isdeterministic(collation) };
        // SAFETY: as above.
        if !is_exact(unsafe { pg_sys::exprCollation(node.raw()) }) {
            self.refuse("a collation that is not deterministic");
        }
        let known = scope.known.iter().find(|(known, _)| known.equals(node)).map(|(_, expr)| expr.clone());
        let expr = known.or_else(|| self.constant(node).map(Expr::Const)).or_else(|| self.translate(node, scope));
        match expr.filter(|_| [&NUMBERS[..], &TEXTS, &TIMES, &[BOOLOID, JSONBOID]].concat().contains(&ty)) {
            Some(expr) if expr.nodes().nth(2 * MAX_NODES).is_none() => expr,
            Some(_) => self.refuse(&format!("an expression of more than {} parts", 2 * MAX_NODES)),
            None => self.refuse(&describe(node)),
        }
    }

    /// The value of an expression that reads no row and is immutable.
    fn constant(self, node: Node<'_>) -> Option<Value> {
        if node.any(|part| matches!(part.tag(), T_Var | T_Aggref | T_SubLink | T_Param | T_CaseTestExpr)) {
            return None;
        }
        // SAFETY: it is an expression, whose functions the fence has allowed.
        let folded = unsafe { Node::new(pg_sys::eval_const_expressions(std::ptr::null_mut(), node.raw())) }?
            .cast::<pg_sys::Const>()?;
        // SAFETY: it only reads the catalog.
        let item = unsafe { pg_sys::get_element_type(folded.consttype) };
        let is_readable =
            [&NUMBERS[..], &TEXTS, &TIMES, &[BOOLOID]].concat().iter().any(|ty| [folded.consttype, item].contains(ty));
        let value = (is_readable || folded.constisnull).then(|| datum::constant(folded, Reading::Exact))?;
        let values = if let Value::List(items) = &value { &items[..] } else { std::slice::from_ref(&value) };
        if values.iter().any(|value| matches!(value, Value::Bytes(text) if text.len() > MAX_TEXT_BYTES)) {
            self.refuse(&format!("a constant of more than {MAX_TEXT_BYTES} bytes"));
        }
        if values.contains(&Value::NotHex) { self.refuse("NaN or infinity") } else { Some(value) }
    }

    fn translate<'t>(self, node: Node<'t>, scope: &Scope<'t>) -> Option<Expr> {
        let (lower, null) = (|node| self.lower(node, scope), || Expr::Const(Value::Null));
        let mut children = 0;
        node.children(|_| children += 1);
        (children <= MAX_NODES).then_some(())?;
        let is_null = |expr: &Expr| Expr::IsNull(Box::new(expr.clone()));
        Some(match node.tag() {
            T_Var => {
                let variable = node.cast::<pg_sys::Var>()?;
                let scope = [Some(scope), scope.outer.as_deref()].get(variable.varlevelsup as usize).copied()??;
                match scope.columns.get(&(variable.varno, variable.varattno)) {
                    Some(&at) => Expr::Field(at),
                    None => {
                        let entry = nth(&scope.query.rtable, variable.varno as usize)?.cast()?;
                        self.lower(nth(compat::column_aliases(entry), variable.varattno.try_into().ok()?)?, scope)
                    }
                }
            }
            T_RelabelType => lower(child(&node.cast::<pg_sys::RelabelType>()?.arg)?),
            T_CollateExpr => lower(child(&node.cast::<pg_sys::CollateExpr>()?.arg)?),
            T_CaseTestExpr => scope.tested.clone()?,
            T_CaseExpr => {
                let case = node.cast::<pg_sys::CaseExpr>()?;
                let inner = Scope { tested: child(&case.arg).map(lower), ..scope.clone() };
                let arms = items_of::<pg_sys::CaseWhen>(&case.args).into_iter().rev();
                arms.into_iter().try_fold(lower(child(&case.defresult)?), |rest, arm| {
                    Some(Expr::choose(self.lower(child(&arm.expr)?, &inner), lower(child(&arm.result)?), rest))
                })?
            }
            T_CoalesceExpr => {
                let arms = items(&node.cast::<pg_sys::CoalesceExpr>()?.args).into_iter().map(lower);
                arms.rev().reduce(|rest, arm| Expr::choose(is_null(&arm), rest, arm))?
            }
            T_MinMaxExpr => {
                let extreme = node.cast::<pg_sys::MinMaxExpr>().filter(|extreme| items(&extreme.args).len() <= 4)?;
                let op = if extreme.op == pg_sys::MinMaxOp::IS_GREATEST { Comparison::Gt } else { Comparison::Lt };
                let better = |best: Expr, next: Expr| {
                    Expr::choose(
                        Expr::Or(vec![is_null(&best), Expr::compare(op, next.clone(), best.clone())]),
                        next,
                        best,
                    )
                };
                items(&extreme.args).into_iter().map(lower).reduce(better)?
            }
            T_BooleanTest => {
                use pg_sys::BoolTestType::*;
                let test = node.cast::<pg_sys::BooleanTest>()?;
                let (value, truth) = (lower(child(&test.arg)?), |holds| {
                    Expr::choose(holds, Expr::Const(Value::Bool(true)), Expr::Const(Value::Bool(false)))
                });
                let holds = match test.booltesttype {
                    IS_TRUE | IS_NOT_TRUE => truth(value),
                    IS_FALSE | IS_NOT_FALSE => truth(!value),
                    _ => is_null(&value),
                };
                if matches!(test.booltesttype, IS_TRUE | IS_FALSE | IS_UNKNOWN) { holds } else { !holds }
            }
            T_NullIfExpr | T_DistinctExpr => {
                let operands = items(&node.operator()?.args);
                let ([a, b], first) = (self.comparable(operands[0], operands[1], scope)?, lower(operands[0]));
                let (differs, is_equal) = (
                    Expr::compare(Comparison::Ne, is_null(&a), is_null(&b)),
                    Expr::compare(Comparison::Eq, a.clone(), b.clone()),
                );
                match node.tag() {
                    T_NullIfExpr => Expr::choose(is_equal, null(), first),
                    _ => Expr::choose(Expr::Or(vec![is_null(&a), is_null(&b)]), differs, !is_equal),
                }
            }
            T_ScalarArrayOpExpr => {
                let operator = node.cast::<pg_sys::ScalarArrayOpExpr>()?;
                let (value, list) = (nth(&operator.args, 1)?, nth(&operator.args, 2)?);
                // SAFETY: it only reads the catalog.
                let is_alike = (value.ty() == DATEOID) == (unsafe { pg_sys::get_element_type(list.ty()) } == DATEOID);
                (is_alike && operator_name(operator.opno) == if operator.useOr { "=" } else { "<>" }).then_some(())?;
                let is_in = Expr::In(Box::new([lower(value), Expr::Const(self.constant(list)?)]));
                if operator.useOr { is_in } else { !is_in }
            }
            T_OpExpr => self.operator(node.cast()?, scope)?,
            T_FuncExpr => self.function(node.cast()?, scope)?,
            T_CoerceViaIO => {
                let from = child(&node.cast::<pg_sys::CoerceViaIO>()?.arg)?;
                match node.ty() {
                    to if TEXTS.contains(&to) && NUMBERS.contains(&from.ty()) => lower(from).call(Routine::Print),
                    to if TEXTS.contains(&from.ty()) && NUMBERS.contains(&to) => {
                        fit(lower(from).call(Routine::Parse { allows_point: to == NUMERICOID }), to)
                    }
                    _ => return None,
                }
            }
            _ => logic(node, &mut |operand| Some(lower(operand)))?,
        })
    }

    fn comparable<'t>(self, a: Node<'t>, b: Node<'t>, scope: &Scope<'t>) -> Option<[Expr; 2]> {
        let side = |own: Node<'t>| if a.ty() == b.ty() { self.lower(own, scope) } else { self.instant(own, scope) };
        (a.ty() != JSONBOID).then(|| [a, b].map(side))
    }

    /// A date as its midnight, and anything else as it is.
    fn instant<'t>(self, node: Node<'t>, scope: &Scope<'t>) -> Expr {
        if node.ty() == DATEOID {
            self.lower(node, scope).with(Arithmetic::Multiply, DAY_MICROS)
        } else {
            self.lower(node, scope)
        }
    }

    fn operator<'t>(self, operator: &'t pg_sys::OpExpr, scope: &Scope<'t>) -> Option<Expr> {
        let (name, operands) = (operator_name(operator.opno), items(&operator.args));
        if let (Some(comparison), &[a, b]) = (comparison(&name), &operands[..]) {
            return self.comparable(a, b, scope).map(|[a, b]| Expr::compare(comparison, a, b));
        }
        let all = |types: &[pg_sys::Oid]| operands.iter().all(|operand| types.contains(&operand.ty()));
        let lowered = || operands.iter().map(|&operand| self.lower(operand, scope)).collect::<Vec<_>>();
        let op = match &*name {
            "||" if all(&TEXTS) => return Some(Expr::Call(Routine::Concat, lowered())),
            _ if !all(&NUMBERS) => return None,
            "/" if operator.opresulttype == NUMERICOID => return Some(Expr::Call(Routine::Quotient, lowered())),
            "+" => Arithmetic::Add,
            "-" => Arithmetic::Subtract,
            "*" => Arithmetic::Multiply,
            "/" => Arithmetic::Divide,
            "%" => Arithmetic::Remainder,
            _ => return None,
        };
        Some(arithmetic(op, operator.opresulttype, lowered()))
    }

    fn function<'t>(self, call: &'t pg_sys::FuncExpr, scope: &Scope<'t>) -> Option<Expr> {
        let (name, arguments, to) = (function_name(call.funcid), items(&call.args), call.funcresulttype);
        let (from, lower) = (arguments.first()?.ty(), |node| self.lower(node, scope));
        let integer =
            |node| if let Value::Int(value) = self.constant(node)? { i32::try_from(value).ok() } else { None };
        let word = |node| self.constant(node).map(|word| word.to_string().to_ascii_lowercase());
        let is_utc = |zone| word(zone).is_some_and(|zone| ["utc", "etc/utc", "gmt"].contains(&&*zone));
        let round = |value, places: Option<i32>, rounding| {
            Some(lower(value).call(Routine::Round(places.filter(|places| places.abs() <= 1_000)?, rounding)))
        };
        Some(match (&*name, &arguments[..]) {
            ("fold_hex", &[text]) => lower(text).call(Routine::FoldHex),
            ("lower", &[text]) if TEXTS.contains(&from) => lower(text),
            ("text", &[value]) if from == BOOLOID => lower(value).call(Routine::Print),
            ("int4", &[value]) if from == BOOLOID => {
                let [one, zero] = [1, 0].map(|number| Expr::Const(Value::Int(number)));
                Expr::choose(lower(value), one, Expr::choose(!lower(value), zero, Expr::Const(Value::Null)))
            }
            ("bool", &[value]) if from == INT4OID => {
                Expr::compare(Comparison::Ne, lower(value), Expr::Const(Value::Int(0)))
            }
            ("int4" | "int8", &[value]) if from == NUMERICOID => fit(round(value, Some(0), Rounding::Nearest)?, to),
            ("int4", &[value]) if from == INT8OID => fit(lower(value), to),
            ("int8" | "numeric", &[value]) if NUMBERS.contains(&from) => lower(value),
            ("numeric", &[value, modifier]) => {
                let modifier = integer(modifier)? - pg_sys::VARHDRSZ;
                let (precision, scale) = (modifier >> 16, ((modifier & 0x7ff) ^ 1024) - 1024);
                round(value, Some(scale), Rounding::Nearest)?
                    .call(Routine::Digits((precision - scale).try_into().ok()?))
            }
            ("round" | "trunc", [value, places @ ..]) if from == NUMERICOID => {
                let rounding = if name == "round" { Rounding::Nearest } else { Rounding::TowardsZero };
                round(*value, places.first().map_or(Some(0), |&places| integer(places)), rounding)?
            }
            ("floor", &[value]) if from == NUMERICOID => round(value, Some(0), Rounding::Down)?,
            ("ceil" | "ceiling", &[value]) if from == NUMERICOID => round(value, Some(0), Rounding::Up)?,
            ("div", &[a, b]) => arithmetic(Arithmetic::Divide, to, vec![lower(a), lower(b)]),
            ("mod", &[a, b]) if NUMBERS.contains(&to) => {
                arithmetic(Arithmetic::Remainder, to, vec![lower(a), lower(b)])
            }
            ("abs", &[value]) if NUMBERS.contains(&to) => {
                let value = lower(value);
                let is_negative = Expr::compare(Comparison::Lt, value.clone(), Expr::Const(Value::Int(0)));
                Expr::choose(is_negative, arithmetic(Arithmetic::Subtract, to, vec![value.clone()]), value)
            }
            ("to_timestamp", &[seconds]) => {
                let cast = seconds.cast::<pg_sys::FuncExpr>().filter(|cast| function_name(cast.funcid) == "float8")?;
                let seconds = nth(&cast.args, 1).filter(|seconds| [INT4OID, INT8OID].contains(&seconds.ty()))?;
                lower(seconds).to_time().call(Routine::Time)
            }
            ("timestamp" | "timestamptz", &[time]) if TIMES.contains(&from) => self.instant(time, scope),
            ("timezone", &[zone, time]) if is_utc(zone) && TIMES.contains(&to) => lower(time),
            ("date", &[time]) if TIMES.contains(&from) => {
                floor(lower(time), DAY_MICROS, 0).with(Arithmetic::Divide, DAY_MICROS)
            }
            ("date_trunc", [unit, time, zone @ ..]) if TIMES.contains(&to) && zone.iter().all(|&zone| is_utc(zone)) => {
                match word(*unit)?.trim_end_matches('s') {
                    "second" => floor(lower(*time), 1_000_000, 0),
                    "minute" => floor(lower(*time), 60_000_000, 0),
                    "hour" => floor(lower(*time), 3_600_000_000, 0),
                    "day" => floor(lower(*time), DAY_MICROS, 0),
                    // Postgres counts from a Saturday.
                    "week" => floor(lower(*time), 7 * DAY_MICROS, 2 * DAY_MICROS),
                    "month" => lower(*time).call(Routine::Months(1)),
                    "quarter" => lower(*time).call(Routine::Months(3)),
                    "year" => lower(*time).call(Routine::Months(12)),
                    _ => return None,
                }
            }
            _ => return None,
        })
    }
}

fn width(ty: pg_sys::Oid) -> Width {
    match ty {
        INT4OID => Width::Integer,
        INT8OID => Width::Bigint,
        _ => Width::Any,
    }
}

fn fit(whole: Expr, ty: pg_sys::Oid) -> Expr {
    if ty == NUMERICOID { whole } else { whole.call(Routine::Fit(width(ty))) }
}

/// With one operand, the other is a zero before it.
fn arithmetic(op: Arithmetic, ty: pg_sys::Oid, mut operands: Vec<Expr>) -> Expr {
    let mut next = || operands.pop().unwrap_or(Expr::Const(Value::Int(0)));
    let (right, left) = (next(), next());
    Expr::Arithmetic(op, width(ty), Box::new([left, right]))
}

/// The last multiple of `step`, counted from `origin`, that is not after a time.
fn floor(time: Expr, step: i128, origin: i128) -> Expr {
    use Arithmetic::{Add, Remainder, Subtract};
    let past = time.clone().with(Subtract, origin).with(Remainder, step).with(Add, step).with(Remainder, step);
    arithmetic(Subtract, INT8OID, vec![time, past])
}

fn describe(node: Node<'_>) -> String {
    let types = |operands| {
        items(operands).into_iter().map(|operand| pg::type_name(operand.ty())).collect::<Vec<_>>().join(", ")
    };
    match node.tag() {
        T_FuncExpr if let Some(call) = node.cast::<pg_sys::FuncExpr>() => {
            format!("{}({})", function_name(call.funcid), types(&call.args))
        }
        T_OpExpr if let Some(operator) = node.operator() => {
            format!("the operator {} on {}", operator_name(operator.opno), types(&operator.args))
        }
        T_SubLink => {
            "a subquery other than EXISTS, NOT EXISTS or IN among its conditions, or an aggregate with one row"
                .to_owned()
        }
        T_Var if node.cast::<pg_sys::Var>().is_some_and(|variable| variable.varlevelsup > 0) => {
            "a correlated or lateral subquery".to_owned()
        }
        T_Var => {
            "a whole row, a system column, an array after its elements, or a column that is not in GROUP BY".to_owned()
        }
        T_SQLValueFunction => "the current date or time".to_owned(),
        T_ScalarArrayOpExpr => "ANY or ALL, other than as IN with constants".to_owned(),
        T_Const | T_CoerceViaIO => format!("a value of type {}", pg::type_name(node.ty())),
        tag => format!("an expression of the kind {}", format!("{tag:?}").trim_start_matches("T_")),
    }
}
