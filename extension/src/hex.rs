//! Makes a checksummed address match. Hex columns hold lower case, so before a query is planned,
//! whatever is compared with one is wrapped in `fold_hex`. The result cannot depend on the plan.
//!
//! A collation would do it too, but would spread to ordinary text through `coalesce` and `UNION`.

mod trace;

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::prelude::*;

use crate::pg::node::{self, Node, child, is_builtin, items, items_of, operator_name};
use crate::scan::binding;
pub use trace::{Hex, Tracer};

static NEXT: OnceLock<pg_sys::planner_hook_type> = OnceLock::new();

pub fn register() {
    // SAFETY: hooks are set in the postmaster, which has one thread.
    unsafe {
        NEXT.get_or_init(|| pg_sys::planner_hook);
        pg_sys::planner_hook = Some(planner);
    }
}

#[pg_extern]
fn fold_hex(text: &str) -> String {
    nuthatch_model::text::fold_hex(text)
}

#[pg_extern]
fn fold_hex_array(texts: Vec<Option<String>>) -> Vec<Option<String>> {
    texts.iter().map(|text| text.as_deref().map(fold_hex)).collect()
}

/// The function of ours that folds a value of a type.
pub fn folder(ty: pg_sys::Oid) -> pg_sys::Oid {
    let name: &CStr = if ty == pg_sys::TEXTOID { c"fold_hex" } else { c"fold_hex_array" };
    // SAFETY: the keys have the cache's types.
    unsafe {
        let (types, namespace) =
            (pg_sys::buildoidvector(&ty, 1), pg_sys::get_namespace_oid(c"nuthatch".as_ptr(), false));
        let cache = pg_sys::SysCacheIdentifier::PROCNAMEARGSNSP as i32;
        pg_sys::GetSysCacheOid(
            cache,
            pg_sys::Anum_pg_proc_oid as i16,
            name.as_ptr().into(),
            types.into(),
            namespace.into(),
            0.into(),
        )
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn planner(
    query: *mut pg_sys::Query,
    text: *const c_char,
    options: i32,
    params: pg_sys::ParamListInfo,
) -> *mut pg_sys::PlannedStmt {
    // SAFETY: the planner may change the query that it is given, and the rest is passed on as it came.
    unsafe {
        let mut inlined = pg_sys::PlannerGlobal { type_: pg_sys::NodeTag::T_PlannerGlobal, ..Default::default() };
        if let Some(server) = binding::server()
            && let Some(root) = Node::new(query)
            && reads_mount(root, server, &mut inlined)
        {
            fold(root);
        }
        let plan = match NEXT.get().copied().flatten() {
            Some(next) => pg_guard_ffi_boundary(|| next(query, text, options, params)),
            None => pg_sys::standard_planner(query, text, options, params),
        };
        (*plan).invalItems = pg_sys::list_concat((*plan).invalItems, inlined.invalItems);
        (*plan).dependsOnRole |= inlined.dependsOnRole;
        plan
    }
}

/// Whether a query reads one of our tables. An SQL function that does is inlined here, because
/// the planner would do that later, out of the fold's reach.
fn reads_mount(query: Node<'_>, server: pg_sys::Oid, inlined: &mut pg_sys::PlannerGlobal) -> bool {
    let mut found = false;
    query.walk(&mut |node| {
        let Some(entry) = node.cast::<pg_sys::RangeTblEntry>() else { return };
        found |= binding::is_ours(entry, server) || crate::entity::guard::mount_schema(entry).is_some();
        if entry.rtekind != pg_sys::RTEKind::RTE_FUNCTION {
            return;
        }
        // SAFETY: this is what `preprocess_function_rtes` does, on a copy until it is known to be wanted.
        unsafe {
            let mut root =
                pg_sys::PlannerInfo { type_: pg_sys::NodeTag::T_PlannerInfo, glob: inlined, ..Default::default() };
            let copy = node.copy().raw::<pg_sys::RangeTblEntry>();
            let call = items(&(*copy).functions)
                .first()
                .map(|function| (*function.raw::<pg_sys::RangeTblFunction>()).funcexpr);
            let Some(call) = call
                .and_then(|call| Node::new(call))
                .filter(|call| call.cast::<pg_sys::FuncExpr>().is_some_and(|f| f.funcretset && !is_builtin(f.funcid)))
            else {
                return;
            };
            (*items(&(*copy).functions)[0].raw::<pg_sys::RangeTblFunction>()).funcexpr =
                pg_sys::eval_const_expressions(&mut root, call.raw());
            if let Some(body) = Node::new(pg_sys::inline_set_returning_function(&mut root, copy))
                && reads_mount(body, server, inlined)
            {
                let entry = &mut *node.raw::<pg_sys::RangeTblEntry>();
                (entry.rtekind, entry.subquery, entry.functions) =
                    (pg_sys::RTEKind::RTE_SUBQUERY, body.raw(), std::ptr::null_mut());
                (entry.security_barrier, entry.funcordinality) = (false, false);
            }
        }
    });
    found
}

/// Folds a query in place, and returns what was learned of its values.
pub fn fold(query: Node<'_>) -> Tracer<'_> {
    let mut tracer = Tracer::new(binding::server().expect("the query reads a mount"));
    walk(query, &mut tracer, &mut fold_one);
    tracer
}

/// Visits each node with a tracer that knows what is around it.
pub fn walk<'t>(node: Node<'t>, tracer: &mut Tracer<'t>, visit: &mut dyn FnMut(Node<'t>, &mut Tracer<'t>)) {
    visit(node, tracer);
    tracer.within(node, |tracer| node.children(|child| walk(child, tracer, visit)));
}

fn fold_one<'t>(node: Node<'t>, tracer: &mut Tracer<'t>) {
    // `NULLIF` returns its first operand, so that may be compared with a folded value but not folded.
    let is_returned = node.tag() == pg_sys::NodeTag::T_NullIfExpr;
    if let Some(operator) =
        node.operator().filter(|operator| !is_returned || tracer.trace(items(&operator.args)[0]) == Hex::Always)
    {
        fold_operands(operator.opno, &operator.args, &operator.args, (1, 2), tracer);
    } else if let Some(operator) = node.cast::<pg_sys::ScalarArrayOpExpr>() {
        fold_operands(operator.opno, &operator.args, &operator.args, (1, 2), tracer);
    } else if let Some(rows) = node.cast::<pg_sys::RowCompareExpr>() {
        for position in 1..=items(&rows.largs).len() {
            // SAFETY: there is an operator for each pair of operands.
            let operator = unsafe { (*(*rows.opnos).elements.add(position - 1)).oid_value };
            fold_operands(operator, &rows.largs, &rows.rargs, (position, position), tracer);
        }
    }
}

fn fold_operands<'t>(
    operator: pg_sys::Oid,
    left: &'t *mut pg_sys::List,
    right: &'t *mut pg_sys::List,
    at: (usize, usize),
    tracer: &mut Tracer<'t>,
) {
    let (Some(a), Some(b)) = (node::nth(left, at.0), node::nth(right, at.1)) else { return };
    let is_text = a.ty() == pg_sys::TEXTOID && [pg_sys::TEXTOID, pg_sys::TEXTARRAYOID].contains(&b.ty());
    if !is_text || !is_builtin(operator) || !["=", "<>", "<", "<=", ">", ">="].contains(&&*operator_name(operator)) {
        return;
    }
    let traced = [a, b].map(|operand| tracer.trace(operand));
    if traced == [Hex::Never; 2] {
        return;
    }
    for ((list, position, operand), _) in
        [(left, at.0, a), (right, at.1, b)].into_iter().zip(traced).filter(|(_, hex)| *hex != Hex::Always)
    {
        // SAFETY: the call has the operand's type, and takes its place in the list.
        unsafe {
            let collation = pg_sys::exprCollation(operand.raw());
            let call = pg_sys::makeFuncExpr(
                folder(operand.ty()),
                operand.ty(),
                node::list([operand]),
                collation,
                collation,
                pg_sys::CoercionForm::COERCE_EXPLICIT_CALL,
            );
            (*(**list).elements.add(position - 1)).ptr_value = call.cast();
        }
    }
}

/// The expression of a query's column.
fn output(query: &pg_sys::Query, column: i16) -> Option<Node<'_>> {
    let list = if query.commandType == pg_sys::CmdType::CMD_SELECT { &query.targetList } else { &query.returningList };
    items_of::<pg_sys::TargetEntry>(list)
        .into_iter()
        .find(|entry| entry.resno == column)
        .and_then(|entry| child(&entry.expr))
}
