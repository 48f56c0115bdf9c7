//! Decides whether a grouping can be done in the scan, through any views and `UNION ALL` below it.

use std::ptr::{from_ref, null_mut};

use nuthatch_model::Type;
use nuthatch_query::{Aggregate, Expr, Function, Input, Order, Value};
use pgrx::prelude::*;

use super::{Column, Methods, Plan, SCAN};
use crate::pg::node::{self, Node, child, function_name, is_builtin, items, items_of, nth};
use crate::scan::lower::{Failures, Lowerer, Params, is_number};
use crate::scan::plan::{Relation, wanted_rows};
use crate::scan::private::freeze;

static PATH: Methods<pg_sys::CustomPathMethods> = Methods(pg_sys::CustomPathMethods {
    CustomName: c"NuthatchAggregate".as_ptr(),
    PlanCustomPath: Some(plan_custom_path),
    ReparameterizeCustomPathByChild: None,
});

/// One table below the grouping, with the grouping's expressions and all filters in its own terms.
struct Leaf<'t> {
    relation: pg_sys::Oid,
    rel: &'t pg_sys::RelOptInfo,
    exprs: Vec<Node<'t>>,
    filters: Vec<Node<'t>>,
}

/// Puts our path in place of those of `output`, if it can do their work.
pub(super) fn take_over<'t>(
    root: &'t pg_sys::PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: &'t pg_sys::RelOptInfo,
    output: &mut pg_sys::RelOptInfo,
) -> Option<()> {
    // SAFETY: the planner has a query, and each path in a list is one with a target.
    let (query, fallback, target) = unsafe {
        let paths = items(&output.pathlist)
            .into_iter()
            .filter(|path| path.tag() != pg_sys::NodeTag::T_MinMaxAggPath)
            .map(Node::raw::<pg_sys::Path>);
        let cheapest = paths.min_by(|a, b| (**a).total_cost.total_cmp(&(**b).total_cost))?;
        (&*root.parse, cheapest, &*(*cheapest).pathtarget)
    };
    let is_distinct = stage == pg_sys::UpperRelationKind::UPPERREL_DISTINCT;
    if !query.groupingSets.is_null()
        || query.hasTargetSRFs
        || (is_distinct && query.hasDistinctOn)
        || !query.rowMarks.is_null()
    {
        return None;
    }
    let entry = |clause: &pg_sys::SortGroupClause| {
        let entry = items_of::<pg_sys::TargetEntry>(&root.processed_tlist)
            .into_iter()
            .find(|entry| entry.ressortgroupref == clause.tleSortGroupRef);
        child(&entry.filter(|_| is_builtin(clause.eqop))?.expr)
    };
    let keys = items_of(if is_distinct { &query.distinctClause } else { &query.groupClause })
        .into_iter()
        .map(entry)
        .collect::<Option<Vec<_>>>()?;
    let having = child(&query.havingQual).filter(|_| !is_distinct);
    let calls = aggregate_calls(items(&target.exprs).into_iter().chain(having), &keys)?;

    let mut builder = Builder::new(root, input, &keys, &calls)?;
    let mut columns = keys.iter().map(|&key| builder.key(key)).collect::<Option<Vec<_>>>()?;
    columns.extend(calls.iter().map(|&call| builder.aggregate(call)).collect::<Option<Vec<_>>>()?);
    let scanned: Vec<_> = keys.iter().chain(&calls).copied().collect();

    let top = || {
        let first = *items_of::<pg_sys::SortGroupClause>(&query.sortClause).first()?;
        let Column::Aggregate(aggregate, _) =
            columns[scanned.iter().position(|column| entry(first).is_some_and(|key| key.equals(*column)))?]
        else {
            return None;
        };
        let descending = is_builtin(first.sortop).then(|| node::operator_name(first.sortop) == ">")?;
        let is_last_step = having.is_none() && !query.hasWindowFuncs && query.distinctClause.is_null();
        Some((
            aggregate,
            Order { descending, nulls_first: first.nulls_first },
            wanted_rows(query).filter(|_| is_last_step)?,
        ))
    };
    let top = top();
    let Builder { inputs, key_types, computed, params, .. } = builder;
    // Postgres would make such a parameter a reference to our tuple, which does not exist yet.
    let is_scanned =
        |node: Node<'_>| node.tag() != pg_sys::NodeTag::T_Const && scanned.iter().any(|column| column.equals(node));
    if params.iter().any(|(param, _)| param.any(is_scanned)) {
        return None;
    }
    let (exprs, readings): (Vec<_>, Vec<_>) = params.into_iter().map(|(expr, reading)| (expr.copy(), reading)).unzip();
    let plan = freeze(&Plan { inputs, key_types, columns, top, readings });

    // SAFETY: the path is filled in as Postgres's own are, and `plan_custom_path` reads its list.
    unsafe {
        let mut path = PgBox::<pg_sys::CustomPath>::alloc_node(pg_sys::NodeTag::T_CustomPath);
        let (rows, cost) = ((*fallback).rows, (*fallback).total_cost / 20.0);
        path.path = pg_sys::Path {
            type_: pg_sys::NodeTag::T_CustomPath,
            pathtype: pg_sys::NodeTag::T_CustomScan,
            parent: output,
            pathtarget: (*fallback).pathtarget,
            ..Default::default()
        };
        (path.path.rows, path.path.startup_cost, path.path.total_cost) = (rows, cost, cost + 0.01 * rows);
        path.custom_paths = node::list(Node::new(fallback));
        let lists = [
            node::list([plan].into_iter().chain(computed)),
            node::list(exprs),
            node::list(scanned),
            having.map_or(null_mut(), Node::raw),
        ];
        path.custom_private = lists.into_iter().fold(null_mut(), |all, list| pg_sys::lappend(all, list.cast()));
        path.methods = &PATH.0;
        output.pathlist = node::list(Node::new(path.into_pg()));
        output.partial_pathlist = null_mut();
    }
    Some(())
}

/// The aggregates in some expressions, if the rest of them can be computed from those and the keys.
fn aggregate_calls<'t>(exprs: impl Iterator<Item = Node<'t>>, keys: &[Node<'t>]) -> Option<Vec<Node<'t>>> {
    let (mut calls, mut todo) = (Vec::<Node<'t>>::new(), exprs.collect::<Vec<_>>());
    while let Some(node) = todo.pop() {
        match node.tag() {
            _ if keys.iter().chain(&calls).any(|known| known.equals(node)) => {}
            pg_sys::NodeTag::T_Aggref => calls.push(node),
            pg_sys::NodeTag::T_Var
            | pg_sys::NodeTag::T_PlaceHolderVar
            | pg_sys::NodeTag::T_GroupingFunc
            | pg_sys::NodeTag::T_SubPlan
            | pg_sys::NodeTag::T_AlternativeSubPlan => return None,
            _ => node.children(|child| todo.push(child)),
        }
    }
    Some(calls)
}

/// Lowers each key and aggregate for every leaf at once.
struct Builder<'t> {
    /// The columns of the grouping's input. Each leaf has an expression for each.
    variables: Vec<Node<'t>>,
    leaves: Vec<Leaf<'t>>,
    inputs: Vec<((u32, u64), Input)>,
    key_types: Vec<Type>,
    computed: Vec<Node<'t>>,
    params: Params<'t>,
}

impl<'t> Builder<'t> {
    fn new(
        root: &'t pg_sys::PlannerInfo,
        input: &'t pg_sys::RelOptInfo,
        keys: &[Node<'t>],
        calls: &[Node<'t>],
    ) -> Option<Self> {
        let mut variables = Vec::new();
        keys.iter()
            .chain(calls)
            .for_each(|expr| expr.walk(&mut |node| variables.extend(node.cast::<pg_sys::Var>().map(|_| node))));
        let leaves = leaves(root, input, variables.clone(), Vec::new()).filter(|leaves| !leaves.is_empty())?;
        let (mut inputs, mut params) = (Vec::new(), Vec::new());
        for leaf in &leaves {
            let mut lowerer = leaf.lowerer(&mut params)?;
            // Postgres computes these only once the filters that are fixed, and some row, have passed.
            let is_gated = leaf.filters.iter().any(|&filter| lowerer.is_fixed(filter));
            if keys
                .iter()
                .chain(calls)
                .chain(leaf.filters.iter().filter(|_| is_gated))
                .any(|&expr| expr.any(|node| node.tag() == pg_sys::NodeTag::T_Param) && lowerer.may_fail(expr))
            {
                return None;
            }
            // The parts of a key may be lowered one by one, and would then lose their guard.
            if keys.iter().any(|&key| leaf.own(key, &variables).any(|part| lowerer.guards_failure(part))) {
                return None;
            }
            let mut filter =
                leaf.filters.iter().map(|&filter| lowerer.condition(filter)).collect::<Option<Vec<_>>>()?;
            filter.sort_by_key(|term| crate::scan::statistics::reading_cost(lowerer.layout, term));
            let shape = crate::scan::binding::shape(&Relation::of(leaf.rel)?.table.layout);
            inputs.push(((leaf.relation.to_u32(), shape), Input { filter, keys: Vec::new(), aggregates: Vec::new() }));
        }
        Some(Self { variables, leaves, inputs, key_types: Vec::new(), computed: Vec::new(), params })
    }

    /// An expression for each leaf, and the type that they all have.
    fn lower(&mut self, expr: Node<'t>) -> Option<(Vec<Expr>, Type)> {
        let before = self.params.len();
        let mut lower = |leaf: &Leaf<'t>| leaf.lowerer(&mut self.params)?.lower(leaf.own(expr, &self.variables));
        let lowered = self
            .leaves
            .iter()
            .map(&mut lower)
            .collect::<Option<Vec<_>>>()
            .filter(|all| all.iter().all(|one| one.1 == all[0].1));
        if lowered.is_none() {
            self.params.truncate(before);
        }
        lowered.map(|all| (all.iter().map(|one| one.0.clone()).collect(), all[0].1))
    }

    fn key(&mut self, key: Node<'t>) -> Option<Column> {
        if !is_binary_equal(key) {
            return None;
        }
        if let Some(stored) = self.stored_key(key) {
            return Some(Column::Key(stored));
        }
        // Any other key is a function of parts that can be lowered. Rows are grouped by those first.
        let mut is_possible = key.ty() != pg_sys::NUMERICOID || has_one_scale(key);
        let computed = key.rewrite(&mut |node| {
            use pg_sys::NodeTag::*;
            let reads_row = !matches!(node.tag(), T_List | T_CaseWhen) && node.any(|node| node.tag() == T_Var);
            // The tuple of keys has no column of type `smallint`.
            let stored = (reads_row && node.ty() != pg_sys::INT2OID).then(|| self.stored_key(node)).flatten();
            is_possible &= stored.is_some()
                || !matches!(node.tag(), T_Var | T_PlaceHolderVar | T_Param | T_SubPlan | T_AlternativeSubPlan);
            // SAFETY: the variable names a column of the tuple of keys, which has the node's type.
            stored.and_then(|stored| unsafe {
                Node::new(pg_sys::makeVar(1, stored as i16 + 1, node.ty(), -1, pg_sys::exprCollation(node.raw()), 0))
            })
        });
        // SAFETY: both only read and complete a copy of an expression.
        is_possible &= unsafe {
            pg_sys::fix_opfuncids(computed.raw());
            !pg_sys::contain_volatile_functions(computed.raw())
        };
        self.computed.push(computed);
        is_possible.then_some(Column::Computed(self.computed.len() - 1))
    }

    fn stored_key(&mut self, key: Node<'t>) -> Option<usize> {
        let (exprs, ty) = self.lower(key).filter(|(_, ty)| *ty != Type::Json)?;
        self.inputs.iter_mut().zip(exprs).for_each(|((_, input), expr)| input.keys.push(expr));
        self.key_types.push(ty);
        Some(self.key_types.len() - 1)
    }

    fn aggregate(&mut self, node: Node<'t>) -> Option<Column> {
        let call = node
            .cast::<pg_sys::Aggref>()
            .filter(|call| is_builtin(call.aggfnoid) && call.aggorder.is_null() && call.aggdirectargs.is_null())?;
        let argument =
            nth(&call.args, 1).and_then(Node::cast::<pg_sys::TargetEntry>).and_then(|entry| child(&entry.expr));
        let (mut arguments, ty) = match argument {
            Some(argument) => self.lower(argument)?,
            None => (vec![Expr::Const(Value::Int(1)); self.leaves.len()], Type::Integer),
        };
        if let Some(filter) = child(&call.aggfilter) {
            let filtered = |(condition, argument)| Expr::If(Box::new([condition, argument, Expr::Const(Value::Null)]));
            arguments = self.lower(filter)?.0.into_iter().zip(arguments).map(filtered).collect();
        }
        let mut add = |function| {
            let inputs = self.inputs.iter_mut().zip(&arguments);
            inputs.for_each(|((_, input), argument)| {
                input.aggregates.push(Aggregate { function, argument: argument.clone() })
            });
            self.inputs[0].1.aggregates.len() - 1
        };
        let is_ordered = is_number(ty) || ty == Type::Time;
        Some(match (&*function_name(call.aggfnoid), call.aggdistinct.is_null()) {
            ("count", true) => Column::Aggregate(add(Function::Count), Type::Bigint),
            ("count", false) if argument.is_some_and(is_binary_equal) => {
                Column::Aggregate(add(Function::CountDistinct), Type::Bigint)
            }
            ("sum", true) if is_number(ty) => {
                Column::Aggregate(add(Function::Sum), if ty == Type::Integer { Type::Bigint } else { Type::Numeric })
            }
            ("avg", true) if is_number(ty) => Column::Average { sum: add(Function::Sum), count: add(Function::Count) },
            ("min", _) if is_ordered => Column::Aggregate(add(Function::Min), ty),
            ("max", _) if is_ordered => Column::Aggregate(add(Function::Max), ty),
            _ => return None,
        })
    }
}

/// Equal numerics of different scales make one group, which shows the scale of whichever came first.
fn has_one_scale(expr: Node<'_>) -> bool {
    expr.cast::<pg_sys::FuncExpr>().filter(|call| is_builtin(call.funcid)).is_some_and(|call| {
        match &*function_name(call.funcid) {
            "round" | "trunc" => nth(&call.args, 2).is_none_or(|scale| scale.tag() == pg_sys::NodeTag::T_Const),
            name => ["extract", "floor", "ceil", "ceiling", "div"].contains(&name),
        }
    })
}

/// Whether two values of an expression are equal just when their bytes are, given one scale for a numeric.
fn is_binary_equal(expr: Node<'_>) -> bool {
    use pg_sys::{BOOLOID, DATEOID, INT2OID, INT4OID, INT8OID, NUMERICOID, TEXTOID, TIMESTAMPOID, TIMESTAMPTZOID};
    match expr.ty() {
        BOOLOID | INT2OID | INT4OID | INT8OID | NUMERICOID | DATEOID | TIMESTAMPOID | TIMESTAMPTZOID => true,
        // SAFETY: the expression is text, and the collation is checked to be known.
        TEXTOID => unsafe {
            Some(pg_sys::exprCollation(expr.raw()))
                .is_some_and(|c| c != pg_sys::InvalidOid && pg_sys::get_collation_isdeterministic(c))
        },
        _ => false,
    }
}

impl<'t> Leaf<'t> {
    /// An expression of the grouping's `variables`, in terms of this table.
    fn own(&self, expr: Node<'t>, variables: &[Node<'t>]) -> Node<'t> {
        expr.rewrite(&mut |node| Some(self.exprs[variables.iter().position(|variable| variable.equals(node))?]))
    }

    fn lowerer<'l>(&'l self, params: &'l mut Params<'t>) -> Option<Lowerer<'l, 't>> {
        Some(Lowerer { failures: Failures::Recover, ..Relation::of(self.rel)?.lowerer(self.rel, params) })
    }
}

/// The tables whose rows make up a relation, if it does no more than filter, project and append them.
fn leaves<'t>(
    root: &'t pg_sys::PlannerInfo,
    rel: &'t pg_sys::RelOptInfo,
    exprs: Vec<Node<'t>>,
    mut filters: Vec<Node<'t>>,
) -> Option<Vec<Leaf<'t>>> {
    if rel.relid == 0 || !rel.lateral_relids.is_null() || !root.placeholder_list.is_null() {
        return None;
    }
    let relation_at = |root: &'t pg_sys::PlannerInfo, index: u32| {
        // SAFETY: the planner's array has a place for each entry of the range table.
        unsafe { (*root.simple_rel_array.add(index as usize)).as_ref() }
    };
    // SAFETY: as above. A relation that has been found empty has no paths to look at.
    let (entry, is_empty) =
        unsafe { (&**root.simple_rte_array.add(rel.relid as usize), pg_sys::is_dummy_rel(from_ref(rel).cast_mut())) };
    if is_empty {
        return Some(Vec::new());
    }
    let descend = |nodes: &[Node<'t>], column: &dyn Fn(i16) -> Option<Node<'t>>| {
        let mut is_whole = true;
        let mut replace = |node: Node<'t>| {
            let replaced = column(node.cast::<pg_sys::Var>()?.varattno);
            is_whole &= replaced.is_some();
            replaced
        };
        let rewritten: Vec<_> = nodes.iter().map(|node| node.rewrite(&mut replace)).collect();
        is_whole.then_some(rewritten)
    };
    if entry.inh {
        let mut all = Vec::new();
        for arm in items_of::<pg_sys::AppendRelInfo>(&root.append_rel_list)
            .into_iter()
            .filter(|arm| arm.parent_relid == rel.relid)
        {
            // The planner has already given each arm its parent's own filters.
            let column = |number: i16| nth(&arm.translated_vars, number.try_into().ok()?);
            all.extend(leaves(
                root,
                relation_at(root, arm.child_relid)?,
                descend(&exprs, &column)?,
                descend(&filters, &column)?,
            )?);
        }
        return Some(all);
    }
    filters.extend(
        items_of::<pg_sys::RestrictInfo>(&rel.baserestrictinfo).into_iter().filter_map(|clause| child(&clause.clause)),
    );
    // SAFETY: a subquery that is not empty has been planned.
    let Some((subroot, query)) = (unsafe { rel.subroot.as_ref().map(|subroot| (subroot, &*subroot.parse)) }) else {
        return Relation::of(rel).map(|_| vec![Leaf { relation: entry.relid, rel, exprs, filters }]);
    };
    let reshapes = [query.groupClause, query.groupingSets, query.distinctClause, query.rowMarks, subroot.init_plans]
        .iter()
        .any(|list| !list.is_null())
        || [query.limitCount, query.limitOffset, query.setOperations, query.havingQual]
            .iter()
            .any(|node| !node.is_null())
        || query.hasAggs
        || query.hasWindowFuncs
        || query.hasTargetSRFs
        || subroot.hasHavingQual;
    let mut only = 0;
    // SAFETY: it only reads the set.
    if reshapes || !unsafe { pg_sys::bms_get_singleton_member(subroot.all_baserels, &mut only) } {
        return None;
    }
    let column = |number: i16| {
        child(&nth(&subroot.processed_tlist, number.try_into().ok()?)?.cast::<pg_sys::TargetEntry>()?.expr)
    };
    leaves(subroot, relation_at(subroot, only as u32)?, descend(&exprs, &column)?, descend(&filters, &column)?)
}

#[pg_guard]
unsafe extern "C-unwind" fn plan_custom_path(
    _root: *mut pg_sys::PlannerInfo,
    _rel: *mut pg_sys::RelOptInfo,
    path: *mut pg_sys::CustomPath,
    targets: *mut pg_sys::List,
    _list: *mut pg_sys::List,
    children: *mut pg_sys::List,
) -> *mut pg_sys::Plan {
    // SAFETY: `take_over` has put these four lists in the path.
    unsafe {
        let [private, params, scanned, having] =
            [1, 2, 3, 4].map(|i| nth(&(*path).custom_private, i).map_or(null_mut(), |list| list.copy().raw()));
        let mut scan = PgBox::<pg_sys::CustomScan>::alloc_node(pg_sys::NodeTag::T_CustomScan);
        (scan.scan.plan.targetlist, scan.scan.plan.qual) = (targets, having);
        (scan.custom_private, scan.custom_exprs, scan.custom_plans) = (private, params, children);
        let entries = (1..)
            .zip(items(&scanned))
            .filter_map(|(number, expr)| Node::new(pg_sys::makeTargetEntry(expr.raw(), number, null_mut(), false)));
        scan.custom_scan_tlist = node::list(entries);
        scan.methods = &SCAN.0;
        scan.into_pg().cast()
    }
}
