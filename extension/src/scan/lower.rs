//! What may be pushed down: lowers Postgres's expressions to ours, where the value is sure to be the same.

use nuthatch_model::{Layout, Type};
use nuthatch_query::{Arithmetic, Comparison, Expr, Value, Width};
use pgrx::pg_sys;

use super::datum::{self, Reading};
use crate::pg::node::{self, Node, child, function_name, is_builtin, items, items_of, nth, operator_name};

/// Our evaluator recurses on threads whose stacks Postgres cannot check, and `coalesce` copies its
/// operands, so larger expressions are left to Postgres.
pub const MAX_NODES: usize = 400;

/// A product of this many columns, or constants of this many digits, fits our largest number.
const MAX_FACTORS: usize = 40;
const MAX_DIGITS: usize = 100;

/// The expressions that Postgres evaluates when a scan begins, in the order of [`Expr::Param`].
pub type Params<'t> = Vec<(Node<'t>, Reading)>;

#[derive(Clone, Copy, PartialEq)]
pub enum Failures {
    /// Only what cannot fail is lowered, since an error's cause may be a row that Postgres would skip.
    Avoid,
    /// The caller leaves the query to Postgres if an integer overflows.
    Recover,
}

pub struct Lowerer<'l, 't> {
    /// The table's position in the range table.
    pub relation: u32,
    pub layout: &'l Layout,
    /// The parameters that stand for subqueries.
    pub subqueries: &'l [i32],
    pub failures: Failures,
    pub params: &'l mut Params<'t>,
}

impl<'t> Lowerer<'_, 't> {
    /// An expression and its type, in which any hex is [`Type::Bytes`].
    pub fn lower(&mut self, node: Node<'t>) -> Option<(Expr, Type)> {
        let before = self.params.len();
        let lowered = self.value(node);
        if lowered.is_none() {
            self.params.truncate(before);
        }
        lowered
    }

    pub fn condition(&mut self, node: Node<'t>) -> Option<Expr> {
        crate::settings::PUSHDOWN.get().then(|| self.lower(node)).flatten().map(|(expr, _)| expr)
    }

    /// Whether an expression computes something from a parameter. That is done when the scan begins,
    /// so where Postgres might have skipped it, it could raise an error that Postgres would not.
    pub fn may_fail(&self, node: Node<'t>) -> bool {
        use pg_sys::NodeTag::{T_Param, T_Var};
        node.any(|node| computes(node) && self.is_fixed(node) && node.any(|leaf| matches!(leaf.tag(), T_Param | T_Var)))
    }

    /// Whether this is a `CASE` or `coalesce`, which promise to skip their other arms, with a subquery
    /// or a stable function that could raise an error when the scan begins.
    pub fn guards_failure(&self, node: Node<'t>) -> bool {
        let is_subquery = |param: &pg_sys::Param| {
            param.paramkind == pg_sys::ParamKind::PARAM_EXEC && self.subqueries.contains(&param.paramid)
        };
        let is_risky = |part: Node<'t>| {
            part.cast().is_some_and(is_subquery) || (computes(part) && self.is_fixed(part) && !is_clock(part))
        };
        let guarded = match (node.cast::<pg_sys::CaseExpr>(), node.cast::<pg_sys::CoalesceExpr>()) {
            (Some(case), _) => {
                let arms =
                    items_of::<pg_sys::CaseWhen>(&case.args).into_iter().flat_map(|arm| [&arm.expr, &arm.result]);
                arms.chain([&case.defresult]).filter_map(child).collect()
            }
            (_, Some(coalesce)) => items(&coalesce.args),
            _ => return false,
        };
        !self.is_fixed(node) && guarded.into_iter().skip(1).any(|part| part.any(is_risky))
    }

    fn value(&mut self, node: Node<'t>) -> Option<(Expr, Type)> {
        let is_conditional = matches!(
            node.tag(),
            pg_sys::NodeTag::T_BoolExpr | pg_sys::NodeTag::T_CaseExpr | pg_sys::NodeTag::T_CoalesceExpr
        );
        if is_conditional && !self.is_fixed(node) && (self.may_fail(node) || self.guards_failure(node)) {
            return None;
        }
        self.translate(node).filter(|(expr, _)| expr.nodes().nth(MAX_NODES).is_none())
    }

    fn translate(&mut self, node: Node<'t>) -> Option<(Expr, Type)> {
        use pg_sys::NodeTag::*;
        crate::pg::check_stack();
        let ty = type_of(node.ty())?;
        if self.is_fixed(node) {
            return (ty != Type::Json && is_whole(node)).then(|| (self.param(node, Reading::Plain), ty));
        }
        let expr = match node.tag() {
            T_Var => {
                let column = self
                    .layout
                    .columns
                    .get(usize::try_from(node.cast::<pg_sys::Var>()?.varattno).ok()?.checked_sub(1)?)?;
                return Some((Expr::column(column.origin), if column.ty.is_hex() { Type::Bytes } else { ty }));
            }
            T_FuncExpr => {
                return self
                    .function(node.cast()?)
                    .map(|(expr, from)| (expr, if ty == Type::Text { from } else { ty }));
            }
            T_OpExpr => self.operator(node.cast()?, ty)?,
            T_ScalarArrayOpExpr => self.list(node.cast()?)?,
            T_CaseExpr => {
                let case = node.cast::<pg_sys::CaseExpr>().filter(|case| case.arg.is_null())?;
                let arms = items_of::<pg_sys::CaseWhen>(&case.args)
                    .into_iter()
                    .map(|arm| Some((child(&arm.expr), child(&arm.result)?)));
                return self.choice(arms.collect::<Option<_>>()?, child(&case.defresult)?);
            }
            T_CoalesceExpr => {
                let mut arms = items(&node.cast::<pg_sys::CoalesceExpr>()?.args);
                let last = arms.pop().filter(|_| arms.len() < 4)?;
                return self.choice(arms.into_iter().map(|arm| (None, arm)).collect(), last);
            }
            _ => logic(node, &mut |operand| self.expr(operand))?,
        };
        Some((expr, ty))
    }

    fn expr(&mut self, node: Node<'t>) -> Option<Expr> {
        self.value(node).map(|(expr, _)| expr)
    }

    /// A widening cast or a fold of what is already hex, neither of which changes a value.
    fn function(&mut self, call: &'t pg_sys::FuncExpr) -> Option<(Expr, Type)> {
        let [argument] = items(&call.args)[..] else { return None };
        let (expr, from) = self.value(argument)?;
        let name = if is_builtin(call.funcid) { function_name(call.funcid) } else { String::new() };
        let keeps_value = match from {
            Type::Integer => ["int8", "numeric"].contains(&&*name),
            Type::Bigint => name == "numeric",
            Type::Bytes => name == "lower" || call.funcid == crate::hex::folder(pg_sys::TEXTOID),
            _ => false,
        };
        keeps_value.then_some((expr, from))
    }

    fn operator(&mut self, operator: &'t pg_sys::OpExpr, ty: Type) -> Option<Expr> {
        let name = is_builtin(operator.opno).then(|| operator_name(operator.opno))?;
        let operands = items(&operator.args);
        if let (Some(comparison), &[left, right]) = (comparison(&name), &operands[..]) {
            let (comparison, left, right) =
                if self.is_fixed(left) { (comparison.mirrored(), right, left) } else { (comparison, left, right) };
            let (left, right) = self.operands(comparison, operator.inputcollid, left, right, right.ty())?;
            return Some(Expr::compare(comparison, left, right));
        }
        let width = match ty {
            Type::Integer if operator.opresulttype == pg_sys::INT4OID => Width::Integer,
            Type::Bigint => Width::Bigint,
            Type::Numeric => Width::Any,
            _ => return None,
        };
        let is_divisor = |node: Node<'_>| {
            let value = node.cast().map(|constant| datum::constant(constant, Reading::Plain));
            matches!(value, Some(Value::Int(divisor)) if divisor > 0)
        };
        let mut lowered = operands
            .iter()
            .map(|&operand| self.value(operand).filter(|(_, ty)| is_number(*ty)).map(|(expr, _)| expr))
            .collect::<Option<Vec<_>>>()?;
        let cannot_fail = width == Width::Any || self.failures == Failures::Recover;
        let op = match (&*name, &operands[..]) {
            ("+", [_, _]) if cannot_fail => Arithmetic::Add,
            ("-", _) if cannot_fail => Arithmetic::Subtract,
            ("*", _) if cannot_fail && lowered.iter().map(factors).sum::<usize>() <= MAX_FACTORS => {
                Arithmetic::Multiply
            }
            ("/", &[_, divisor]) if width != Width::Any && is_divisor(divisor) => Arithmetic::Divide,
            ("%", &[_, divisor]) if is_divisor(divisor) => Arithmetic::Remainder,
            _ => return None,
        };
        let right = lowered.pop()?;
        Some(Expr::Arithmetic(op, width, Box::new([lowered.pop().unwrap_or(Expr::Const(Value::Int(0))), right])))
    }

    fn list(&mut self, operator: &'t pg_sys::ScalarArrayOpExpr) -> Option<Expr> {
        let comparison = comparison(&is_builtin(operator.opno).then(|| operator_name(operator.opno))?)?;
        let (left, list) = (nth(&operator.args, 1)?, nth(&operator.args, 2)?);
        // SAFETY: it only reads the catalog.
        let item = unsafe { pg_sys::get_element_type(list.ty()) };
        let is_membership = comparison == if operator.useOr { Comparison::Eq } else { Comparison::Ne };
        if !is_membership || !self.is_fixed(list) || type_of(item).is_none() {
            return None;
        }
        let is_in = Expr::In(Box::new(self.operands(comparison, operator.inputcollid, left, list, item)?.into()));
        Some(if operator.useOr { is_in } else { !is_in })
    }

    /// `left` reads the table. `right` holds values of type `right_type`.
    fn operands(
        &mut self,
        comparison: Comparison,
        collation: pg_sys::Oid,
        left: Node<'t>,
        right: Node<'t>,
        right_type: pg_sys::Oid,
    ) -> Option<(Expr, Expr)> {
        let (left, ty) = self.value(left)?;
        // SAFETY: it is asked only of an operator that compares text, which has a collation.
        let is_deterministic = || unsafe { pg_sys::get_collation_isdeterministic(collation) };
        let is_comparable = match ty {
            // Text is equal only if its bytes are, unless the collation says otherwise, but its order is the collation's.
            Type::Text | Type::Bytes => {
                matches!(comparison, Comparison::Eq | Comparison::Ne)
                    && right_type == pg_sys::TEXTOID
                    && is_deterministic()
            }
            Type::Time => type_of(right_type) == Some(ty) || (self.is_fixed(right) && to_time(right).is_some()),
            Type::Json => false,
            _ => type_of(right_type).is_some(),
        };
        let right = match is_comparable.then(|| self.is_fixed(right))? {
            true => self
                .param(to_time(right).unwrap_or(right), if ty == Type::Bytes { Reading::Hex } else { Reading::Plain }),
            false => self.value(right).filter(|(_, other)| *other == ty || is_number(ty))?.0,
        };
        Some((left, right))
    }

    /// Arms that each have a condition, or with none are taken unless NULL, and a last resort.
    fn choice(&mut self, arms: Vec<(Option<Node<'t>>, Node<'t>)>, otherwise: Node<'t>) -> Option<(Expr, Type)> {
        if arms.len() > MAX_NODES {
            return None;
        }
        let (mut expr, last_type) = self.value(otherwise)?;
        let mut ty = (!otherwise.is_null_constant()).then_some(last_type);
        for (condition, arm) in arms.into_iter().rev() {
            let (value, arm_type) = self.value(arm)?;
            if !arm.is_null_constant() && *ty.get_or_insert(arm_type) != arm_type {
                return None;
            }
            let condition = match condition {
                Some(condition) => self.expr(condition)?,
                None => value.clone().is_not_null(),
            };
            expr = Expr::choose(condition, value, expr);
        }
        Some((expr, ty.unwrap_or(last_type)))
    }

    /// Whether an expression has one value for a whole scan.
    pub fn is_fixed(&self, node: Node<'t>) -> bool {
        use pg_sys::NodeTag::*;
        let varies = |node: Node<'_>| match node.tag() {
            T_Var => node.cast::<pg_sys::Var>().is_some_and(|variable| variable.varno as u32 == self.relation),
            T_PlaceHolderVar | T_SubPlan | T_AlternativeSubPlan | T_SubLink | T_Aggref | T_WindowFunc
            | T_GroupingFunc | T_CurrentOfExpr => true,
            _ => false,
        };
        // SAFETY: it only reads the node and the catalog.
        !node.any(varies) && !has_stray_case_operand(node) && !unsafe { pg_sys::contain_volatile_functions(node.raw()) }
    }

    fn param(&mut self, node: Node<'t>, reading: Reading) -> Expr {
        self.params.push((node, reading));
        Expr::Param(self.params.len() - 1)
    }
}

/// Whether a node can raise an error of its own.
fn computes(node: Node<'_>) -> bool {
    use pg_sys::NodeTag::*;
    let is_harmless = |call: &pg_sys::FuncExpr| {
        let widens =
            [pg_sys::F_INT8_INT4, pg_sys::F_NUMERIC_INT4, pg_sys::F_NUMERIC_INT8].contains(&call.funcid.to_u32());
        widens || call.funcid == crate::hex::folder(call.funcresulttype)
    };
    match node.tag() {
        T_FuncExpr => !node.cast().is_some_and(is_harmless),
        T_OpExpr => node.ty() != pg_sys::BOOLOID,
        tag => matches!(tag, T_CoerceViaIO | T_ArrayCoerceExpr | T_CoerceToDomain),
    }
}

/// The most values that an expression multiplies together.
fn factors(expr: &Expr) -> usize {
    match expr {
        Expr::Arithmetic(Arithmetic::Multiply, _, operands) => operands.iter().map(factors).sum(),
        Expr::Arithmetic(.., operands) => factors(&operands[0]).max(factors(&operands[1])),
        Expr::If(operands) => factors(&operands[1]).max(factors(&operands[2])),
        _ => 1,
    }
}

/// Whether an expression is built-in arithmetic on times and numbers, such as `now() - interval '1 day'`.
fn is_clock(node: Node<'_>) -> bool {
    let times = [pg_sys::DATEOID, pg_sys::TIMESTAMPOID, pg_sys::TIMESTAMPTZOID, pg_sys::INTERVALOID];
    let is_plain = |ty| times.contains(&ty) || type_of(ty).is_some_and(is_number);
    !node.any(|part| {
        !matches!(part.tag(), pg_sys::NodeTag::T_Const | pg_sys::NodeTag::T_List | pg_sys::NodeTag::T_CaseWhen)
            && (!is_plain(part.ty()) || part.cast().is_some_and(|call: &pg_sys::FuncExpr| !is_builtin(call.funcid)))
    })
}

/// Whether an expression uses the operand of a `CASE` that is not itself part of the expression.
fn has_stray_case_operand(node: Node<'_>) -> bool {
    let mut is_stray = node.tag() == pg_sys::NodeTag::T_CaseTestExpr;
    if !matches!(node.tag(), pg_sys::NodeTag::T_CaseExpr | pg_sys::NodeTag::T_ArrayCoerceExpr) {
        node.children(|child| is_stray |= has_stray_case_operand(child));
    }
    is_stray
}

/// `AND`, `OR`, `NOT` or a test for NULL, whose operands `lower` takes.
pub fn logic<'t>(node: Node<'t>, lower: &mut dyn FnMut(Node<'t>) -> Option<Expr>) -> Option<Expr> {
    if let Some(test) = node.cast::<pg_sys::NullTest>() {
        let is_null = Expr::IsNull(Box::new(lower(child(&test.arg)?)?));
        return Some(if test.nulltesttype == pg_sys::NullTestType::IS_NULL { is_null } else { !is_null });
    }
    let bool = node.cast::<pg_sys::BoolExpr>()?;
    let mut terms = items(&bool.args).into_iter().map(lower).collect::<Option<Vec<_>>>()?;
    Some(match bool.boolop {
        pg_sys::BoolExprType::AND_EXPR => Expr::And(terms),
        pg_sys::BoolExprType::OR_EXPR => Expr::Or(terms),
        _ => !terms.pop()?,
    })
}

pub fn comparison(name: &str) -> Option<Comparison> {
    use Comparison::*;
    [("=", Eq), ("<>", Ne), ("<", Lt), ("<=", Le), (">", Gt), (">=", Ge)]
        .into_iter()
        .find(|known| known.0 == name)
        .map(|known| known.1)
}

pub fn is_number(ty: Type) -> bool {
    matches!(ty, Type::Integer | Type::Bigint | Type::Numeric)
}

pub fn type_of(oid: pg_sys::Oid) -> Option<Type> {
    let types = [Type::Bool, Type::Integer, Type::Bigint, Type::Numeric, Type::Text, Type::Json, Type::Time];
    types.into_iter().find(|&ty| datum::oid(ty) == oid).or((oid == pg_sys::INT2OID).then_some(Type::Integer))
}

/// Whether a fixed value can take part in arithmetic. A numeric's scale would spread to the result.
fn is_whole(node: Node<'_>) -> bool {
    if node.ty() != pg_sys::NUMERICOID {
        return true;
    }
    // SAFETY: the constant is a numeric.
    let text = |constant: &pg_sys::Const| unsafe { datum::numeric_text(constant.constvalue) };
    let fits = |text: String| text.len() <= MAX_DIGITS && text.parse::<num_bigint::BigInt>().is_ok();
    let is_integer = |constant: &pg_sys::Const| constant.constisnull || fits(text(constant));
    let is_cast =
        |call: &pg_sys::FuncExpr| [pg_sys::F_NUMERIC_INT4, pg_sys::F_NUMERIC_INT8].contains(&call.funcid.to_u32());
    node.cast().is_some_and(is_integer) || node.cast().is_some_and(is_cast)
}

/// A date or a local time as the instant that Postgres compares it as.
fn to_time(node: Node<'_>) -> Option<Node<'_>> {
    let cast = match node.ty() {
        pg_sys::DATEOID => pg_sys::F_TIMESTAMPTZ_DATE,
        pg_sys::TIMESTAMPOID => pg_sys::F_TIMESTAMPTZ_TIMESTAMP,
        _ => return None,
    };
    let none = pg_sys::InvalidOid;
    // SAFETY: the function takes the node's type.
    unsafe {
        Node::new(pg_sys::makeFuncExpr(
            cast.into(),
            pg_sys::TIMESTAMPTZOID,
            node::list([node]),
            none,
            none,
            pg_sys::CoercionForm::COERCE_EXPLICIT_CAST,
        ))
    }
}
