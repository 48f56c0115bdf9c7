//! Plans the scan of one table. Nothing that is decided here depends on which segments exist.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::rc::Rc;

use nuthatch_model::{Layout, Type};
use nuthatch_query::{Expr, Limit, Order, Table, Value};
use pgrx::prelude::*;
use serde::{Deserialize, Serialize};

use super::binding::Binding;
use super::datum::{self, Reading};
use super::lower::{Failures, Lowerer, Params, is_number};
use super::private::{attach, freeze};
use super::statistics;
use crate::pg::Snapshot;
use crate::pg::compat::{self, PathCost};
use crate::pg::node::{self, Node, child, items, items_of};

/// In the planner's units, where handing one row on costs 0.01.
const OPEN_PART: f64 = 0.5;
const DECODE_ROW: f64 = 0.001;

/// A larger limit saves too little to be worth keeping its keys.
const MAX_LIMIT: usize = 100_000;

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub shape: u64,
    pub filter: Vec<Expr>,
    /// The positions of the columns that the query uses.
    pub columns: Vec<usize>,
    pub limit: Option<Limit>,
    pub readings: Vec<Reading>,
}

/// What is known of a table while its query is planned.
pub struct Relation {
    pub table: Rc<Table>,
    /// The rows of the parts that the filter does not rule out.
    candidates: f64,
    has_local_filter: bool,
    subqueries: Vec<i32>,
}

impl Relation {
    pub fn of(rel: &pg_sys::RelOptInfo) -> Option<&Self> {
        // SAFETY: `get_foreign_rel_size` has set it for each relation of our server.
        (Some(rel.serverid) == super::binding::server())
            .then(|| unsafe { rel.fdw_private.cast::<Self>().as_ref() })
            .flatten()
    }

    pub fn lowerer<'l, 't>(&'l self, rel: &pg_sys::RelOptInfo, params: &'l mut Params<'t>) -> Lowerer<'l, 't> {
        Lowerer {
            relation: rel.relid,
            layout: &self.table.layout,
            subqueries: &self.subqueries,
            failures: Failures::Avoid,
            params,
        }
    }

    fn lower(&self, rel: &pg_sys::RelOptInfo, clause: &pg_sys::RestrictInfo) -> Option<Expr> {
        self.lowerer(rel, &mut Vec::new()).condition(child(&clause.clause)?)
    }

    fn cost(&self, rel: &pg_sys::RelOptInfo, decoded: f64, rows: f64) -> PathCost {
        let startup = 5.0 + OPEN_PART * self.table.parts.len() as f64;
        let handed = if self.has_local_filter { decoded.max(rows) } else { rows };
        let per_row = 0.01 + if self.has_local_filter { rel.baserestrictcost.per_tuple } else { 0.0 };
        PathCost { rows, startup, total: startup + DECODE_ROW * decoded + per_row * handed }
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn get_foreign_rel_size(
    root: *mut pg_sys::PlannerInfo,
    rel: *mut pg_sys::RelOptInfo,
    relation: pg_sys::Oid,
) {
    let table = Snapshot::planning(|snapshot| Binding::of(snapshot, relation).estimate(snapshot));
    // SAFETY: the planner has given us `rel` to fill in, and each constant has its own type.
    unsafe {
        (*rel).tuples = table.parts.iter().map(|part| part.rows as f64).sum();
        (*rel).fdw_private =
            attach(Relation { table, candidates: 0.0, has_local_filter: false, subqueries: subqueries(&*root) });
        let this = &mut *(*rel).fdw_private.cast::<Relation>();
        let (mut known, mut unsummarised) = (Vec::new(), Vec::new());
        for node in items(&(*rel).baserestrictinfo) {
            let mut params = Vec::new();
            let lowered = node
                .cast::<pg_sys::RestrictInfo>()
                .and_then(|clause| this.lowerer(&*rel, &mut params).condition(child(&clause.clause)?));
            this.has_local_filter |= lowered.is_none();
            let guess = |(param, reading): &(Node<'_>, Reading)| {
                let constant =
                    Node::new(pg_sys::estimate_expression_value(root, param.raw()))?.cast::<pg_sys::Const>()?;
                Some(datum::constant(constant, *reading))
            };
            let bound = lowered
                .zip(params.iter().map(guess).collect::<Option<Vec<Value>>>())
                .map(|(expr, values)| expr.bind(&values));
            // Summaries say all there is to say of a range of blocks, and Postgres's guess would only halve it again.
            let is_range = |expr: &Expr| {
                matches!(expr, Expr::Compare(op, _) if *op != nuthatch_query::Comparison::Eq)
                    && follows_blocks(&this.table.layout, expr)
            };
            unsummarised.extend((!bound.as_ref().is_some_and(is_range)).then_some(node));
            known.extend(bound);
        }
        this.candidates = this.table.candidate_rows(&known) as f64;
        let selectivity =
            pg_sys::clauselist_selectivity(root, node::list(unsummarised), 0, pg_sys::JoinType::JOIN_INNER, null_mut());
        (*rel).rows = pg_sys::clamp_row_est(this.candidates * selectivity);
    }
}

/// The parameters that stand for subqueries, which run when they are first read.
fn subqueries(root: &pg_sys::PlannerInfo) -> Vec<i32> {
    // SAFETY: a query's parent outlives it, and the parameters are a list of integers.
    unsafe {
        let levels = std::iter::successors(Some(root), |root| root.parent_root.as_ref());
        let plans = levels.flat_map(|root| node::items_of::<pg_sys::SubPlan>(&root.init_plans));
        let lists = plans.filter_map(|plan| plan.setParam.as_ref());
        lists.flat_map(|list| (0..list.length as usize).map(|at| (*list.elements.add(at)).int_value)).collect()
    }
}

/// Whether an expression reads only fields that rise with the block.
fn follows_blocks(layout: &Layout, expr: &Expr) -> bool {
    Expr::fields([expr]).iter().all(|&field| field == Layout::BLOCK || layout.fields[field].name == "block_timestamp")
}

#[pg_guard]
pub unsafe extern "C-unwind" fn get_foreign_paths(
    root: *mut pg_sys::PlannerInfo,
    rel: *mut pg_sys::RelOptInfo,
    _relation: pg_sys::Oid,
) {
    // SAFETY: the planner has given us `rel` to add paths to.
    unsafe {
        let this = Relation::of(&*rel).expect("its size has been estimated");
        let whole = match limit(&*root, &*rel, this, &mut Vec::new()) {
            Some(limit) => {
                let rows = (*rel).rows.min(4.0 * limit.rows as f64);
                this.cost(&*rel, this.candidates * rows / (*rel).rows, rows)
            }
            None => this.cost(&*rel, this.candidates, (*rel).rows),
        };
        pg_sys::add_path(rel, compat::foreign_path(root, rel, whole, (*rel).lateral_relids));

        let workers = (this.candidates / 250_000.0).min(pg_sys::max_parallel_workers_per_gather.into()).floor();
        if (*rel).consider_parallel && (*rel).lateral_relids.is_null() && workers > 0.0 {
            let share = workers + (1.0 - 0.3 * workers).max(0.0);
            let mut cost = this.cost(&*rel, this.candidates / share, pg_sys::clamp_row_est((*rel).rows / share));
            // A scan on its own decodes on as many threads, so processes share only the work on its rows.
            cost.total += DECODE_ROW * this.candidates * (1.0 - 1.0 / share);
            let path = compat::foreign_path(root, rel, cost, null_mut());
            ((*path).parallel_aware, (*path).parallel_workers) = (true, workers as i32);
            pg_sys::add_partial_path(rel, path);
        }

        let joins = join_clauses(root, rel);
        for clause in items_of::<pg_sys::RestrictInfo>(&joins) {
            let Some(lowered) = this.lower(&*rel, clause) else { continue };
            let outer = pg_sys::bms_del_member(
                pg_sys::bms_union(clause.clause_relids, (*rel).lateral_relids),
                (*rel).relid as i32,
            );
            if pg_sys::bms_num_members(outer) > 0
                && pg_sys::join_clause_is_movable_to(std::ptr::from_ref(clause).cast_mut(), rel)
            {
                let rows = (*pg_sys::get_baserel_parampathinfo(root, rel, outer)).ppi_rows;
                // A look-up decodes one column of each part that may have the value.
                let parts = this.table.parts.len().max(1) as f64;
                let hit = if follows_blocks(&this.table.layout, &lowered) { 1.0 } else { rows.min(parts) };
                pg_sys::add_path(
                    rel,
                    compat::foreign_path(root, rel, this.cost(&*rel, this.candidates * hit / parts, rows), outer),
                );
            }
        }
    }
}

/// The clauses that join a relation to others, with those that follow from equalities.
unsafe fn join_clauses(root: *mut pg_sys::PlannerInfo, rel: *mut pg_sys::RelOptInfo) -> *mut pg_sys::List {
    #[pg_guard]
    unsafe extern "C-unwind" fn is_column(
        _root: *mut pg_sys::PlannerInfo,
        _rel: *mut pg_sys::RelOptInfo,
        _class: *mut pg_sys::EquivalenceClass,
        member: *mut pg_sys::EquivalenceMember,
        column: *mut c_void,
    ) -> bool {
        // SAFETY: the planner passes a member of a class.
        unsafe { Node::new((*member).em_expr) }
            .and_then(Node::cast::<pg_sys::Var>)
            .is_some_and(|variable| variable.varattno as usize == column.addr())
    }
    // SAFETY: the caller passes what the planner gave it.
    unsafe {
        let columns = 1..=if (*rel).has_eclass_joins { (*rel).max_attr as usize } else { 0 };
        let implied = |column| {
            pg_sys::generate_implied_equalities_for_column(
                root,
                rel,
                Some(is_column),
                std::ptr::without_provenance_mut(column),
                (*rel).lateral_referencers,
            )
        };
        columns.map(implied).fold(pg_sys::list_copy((*rel).joininfo), |all, more| pg_sys::list_concat(all, more))
    }
}

/// The rows that a query takes from the start of its result, if that is a constant.
pub fn wanted_rows(query: &pg_sys::Query) -> Option<usize> {
    let count = |field| {
        child(field)?.cast::<pg_sys::Const>().filter(|count| !count.constisnull).map(|count| count.constvalue.value())
    };
    let offset = if query.limitOffset.is_null() { 0 } else { count(&query.limitOffset)? };
    count(&query.limitCount)?
        .checked_add(offset)
        .filter(|rows| (1..=MAX_LIMIT).contains(rows) && query.rowMarks.is_null() && !query.hasTargetSRFs)
}

/// A limit that applies to this table's rows: nothing between it and the limit drops or merges any.
fn limit<'t>(
    root: &'t pg_sys::PlannerInfo,
    rel: &pg_sys::RelOptInfo,
    this: &Relation,
    params: &mut Params<'t>,
) -> Option<Limit> {
    // SAFETY: the planner has a query, and its sets of relations can be counted.
    let (query, is_alone) = unsafe { (&*root.parse, pg_sys::bms_num_members(root.all_baserels) == 1) };
    let rows = wanted_rows(query)
        .filter(|_| is_alone && root.limit_tuples > 0.0 && !this.has_local_filter && crate::settings::PUSHDOWN.get())?;
    let Some(key) = items_of::<pg_sys::PathKey>(&root.sort_pathkeys).first().copied() else {
        // With no key to tell rows apart, every row is a tie.
        return (query.limitOption != pg_sys::LimitOption::LIMIT_OPTION_WITH_TIES).then_some(Limit { rows, key: None });
    };
    // SAFETY: a path key has a class.
    let members = items_of::<pg_sys::EquivalenceMember>(unsafe { &(*key.pk_eclass).ec_members });
    // SAFETY: both are sets of relations.
    let is_own = |relids| unsafe { pg_sys::bms_equal(relids, rel.relids) };
    let own = members.into_iter().filter(|member| node::is_builtin(key.pk_opfamily) && is_own(member.em_relids));
    let (expr, ty) =
        own.filter_map(|member| child(&member.em_expr)).find_map(|expr| this.lowerer(rel, params).lower(expr))?;
    let order = Order { descending: compat::is_descending(key), nulls_first: key.pk_nulls_first };
    (is_number(ty) || ty == Type::Time).then_some(Limit { rows, key: Some((expr, order)) })
}

#[pg_guard]
pub unsafe extern "C-unwind" fn get_foreign_plan(
    root: *mut pg_sys::PlannerInfo,
    rel: *mut pg_sys::RelOptInfo,
    _relation: pg_sys::Oid,
    path: *mut pg_sys::ForeignPath,
    targets: *mut pg_sys::List,
    clauses: *mut pg_sys::List,
    outer: *mut pg_sys::Plan,
) -> *mut pg_sys::ForeignScan {
    // SAFETY: the planner passes the path that it chose, with its relation.
    let (root, rel, path) = unsafe { (&*root, &*rel, &(*path).path) };
    let this = Relation::of(rel).expect("its size has been estimated");
    let (mut params, mut filter, mut pushed, mut local) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for clause in items_of::<pg_sys::RestrictInfo>(&clauses)
        .into_iter()
        .filter(|clause| !clause.pseudoconstant)
        .filter_map(|clause| child(&clause.clause))
    {
        match this.lowerer(rel, &mut params).condition(clause) {
            Some(lowered) => {
                filter.push(lowered);
                pushed.push(clause);
            }
            None => local.push(clause),
        }
    }
    filter.sort_by_key(|term| statistics::reading_cost(&this.table.layout, term));
    let limit = (!path.parallel_aware && local.is_empty()).then(|| limit(root, rel, this, &mut params)).flatten();

    let mut columns = BTreeSet::new();
    // SAFETY: a relation has a target.
    for expr in items(unsafe { &(*rel.reltarget).exprs }).into_iter().chain(local.iter().copied()) {
        expr.walk(&mut |node| match node
            .cast::<pg_sys::Var>()
            .filter(|variable| variable.varno as u32 == rel.relid)
            .map(|variable| variable.varattno)
        {
            Some(0) => columns.extend(
                this.table
                    .layout
                    .columns
                    .iter()
                    .enumerate()
                    .filter(|(_, column)| !column.name.is_empty())
                    .map(|(at, _)| at),
            ),
            Some(column @ 1..) => columns.extend([column as usize - 1]),
            _ => {}
        });
    }
    let (exprs, readings): (Vec<_>, Vec<_>) = params.into_iter().map(|(expr, reading)| (expr.copy(), reading)).unzip();
    let private = node::list([freeze(&Plan {
        shape: super::binding::shape(&this.table.layout),
        filter,
        columns: columns.into_iter().collect(),
        limit,
        readings,
    })]);
    // SAFETY: each list holds expressions over this relation.
    unsafe {
        pg_sys::make_foreignscan(
            targets,
            node::list(local),
            rel.relid,
            node::list(exprs),
            private,
            null_mut(),
            node::list(pushed),
            outer,
        )
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn is_foreign_scan_parallel_safe(
    _root: *mut pg_sys::PlannerInfo,
    _rel: *mut pg_sys::RelOptInfo,
    _entry: *mut pg_sys::RangeTblEntry,
) -> bool {
    true
}
