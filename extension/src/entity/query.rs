//! Lowers an analysed `SELECT` to a plan, and refuses by name whatever a circuit cannot keep right.

use std::collections::{BTreeSet, HashMap};

use nuthatch_entity::{Aggregate, Builder, Function, Plan, Relation};
use nuthatch_nest::{Entity, Nest};
use nuthatch_query::{Expr, Order, Routine, Value};
use pgrx::pg_sys::{self, NodeTag::*};

use super::value::{Scope, Values};
use crate::hex::{self, Tracer};
use crate::pg;
use crate::pg::node::{Node, child, function_name, items, items_of, nth, operator_name};

const MAX_AGGREGATES: usize = 200;

pub(super) fn lower<'t>(
    query: Node<'t>,
    mut tracer: Tracer<'t>,
    nest: &Nest,
    entity: &Entity,
    plans: &HashMap<String, Plan>,
) -> Plan {
    let values = Values { entity };
    hex::walk(query, &mut tracer, &mut |node, tracer| values.check_text(node, tracer));
    let mut lowerer =
        Lowerer { values, nest, plans, builder: Builder::default(), queries: Vec::new(), ctes: HashMap::new() };
    let result = lowerer.query(query);
    lowerer.builder.finish(result).unwrap_or_else(|| values.refuse("more operators than an entity may have"))
}

struct Lowerer<'l, 't> {
    values: Values<'l>,
    nest: &'l Nest,
    plans: &'l HashMap<String, Plan>,
    builder: Builder,
    /// The queries around the current node, outermost first.
    queries: Vec<&'t pg_sys::Query>,
    ctes: HashMap<*const pg_sys::CommonTableExpr, Relation>,
}

/// Some rows, and what their columns stand for.
struct Rows<'t> {
    relation: Relation,
    scope: Scope<'t>,
}

impl<'t> Lowerer<'_, 't> {
    fn query(&mut self, node: Node<'t>) -> Relation {
        self.within(node, |this, query| match child(&query.setOperations) {
            Some(operation) => this.set_operation(query, operation),
            None => this.select(query),
        })
    }

    fn within<T>(&mut self, node: Node<'t>, work: impl FnOnce(&mut Self, &'t pg_sys::Query) -> T) -> T {
        let query = node.cast::<pg_sys::Query>().expect("it is a query");
        let refused = [
            (query.hasWindowFuncs, "a window function"),
            (query.hasTargetSRFs, "a function that returns a set in its select list"),
            (query.hasRecursive, "WITH RECURSIVE"),
            (!query.groupingSets.is_null(), "grouping sets"),
            (!query.limitCount.is_null() || !query.limitOffset.is_null(), "LIMIT or OFFSET"),
            (self.queries.len() > 100, "more operators than an entity may have"),
        ];
        if let Some((_, construct)) = refused.into_iter().find(|(is_used, _)| *is_used) {
            self.values.refuse(construct);
        }
        self.queries.push(query);
        let result = work(self, query);
        self.queries.pop();
        result
    }

    fn check_size(&self) {
        pg::check_stack();
        pg::check_interrupts();
        if self.builder.is_full() {
            self.values.refuse("more operators or columns than an entity may have");
        }
    }

    fn set_operation(&mut self, query: &'t pg_sys::Query, node: Node<'t>) -> Relation {
        self.check_size();
        let Some(operation) = node.cast::<pg_sys::SetOperationStmt>() else {
            let leaf = child(&entry(query, node.cast::<pg_sys::RangeTblRef>().expect("it is a leaf").rtindex).subquery)
                .expect("it is a query");
            let (own, all) = (outputs(leaf.cast().expect("it is a query")), outputs(query));
            if own.into_iter().zip(all).any(|(own, all)| own.ty() != all.ty() && own.ty() == pg_sys::DATEOID) {
                self.values.refuse("a union of dates and times without a cast");
            }
            return self.query(leaf);
        };
        if operation.op != pg_sys::SetOperation::SETOP_UNION {
            self.values.refuse("INTERSECT or EXCEPT");
        }
        let sides = [&operation.larg, &operation.rarg]
            .map(|side| self.set_operation(query, child(side).expect("it has two sides")));
        let union = self.builder.union(sides);
        if operation.all { union } else { self.distinct(union) }
    }

    fn distinct(&mut self, rows: Relation) -> Relation {
        self.builder.group(rows, (0..rows.width).map(Expr::Field).collect(), Vec::new())
    }

    fn select(&mut self, query: &'t pg_sys::Query) -> Relation {
        let (mut rows, correlated) = self.source(query);
        if !correlated.is_empty() {
            self.values.refuse("a subquery that refers to the query around it, outside EXISTS");
        }
        let targets: Vec<_> = items_of::<pg_sys::TargetEntry>(&query.targetList)
            .into_iter()
            .filter_map(|target| child(&target.expr))
            .collect();
        if query.hasAggs || !query.groupClause.is_null() || !query.havingQual.is_null() {
            rows = self.group(query, rows, targets.iter().copied().chain(child(&query.havingQual)).collect());
            rows = self.restrict(rows, conjuncts(child(&query.havingQual)));
        }
        targets.into_iter().for_each(|target| self.join_scalars(&mut rows, target));
        let Rows { mut relation, scope } = rows;
        let key = |clause: &pg_sys::SortGroupClause| self.values.lower(sorted(query, clause), &scope);
        let is_descending = |clause: &pg_sys::SortGroupClause| match &*operator_name(clause.sortop) {
            "<" => false,
            ">" => true,
            other => self.values.refuse(&format!("ORDER BY with the operator {other}")),
        };
        if query.hasDistinctOn {
            let (keys, order) = (
                items_of::<pg_sys::SortGroupClause>(&query.distinctClause),
                items_of::<pg_sys::SortGroupClause>(&query.sortClause),
            );
            let order =
                order.into_iter().filter(|clause| keys.iter().all(|key| key.tleSortGroupRef != clause.tleSortGroupRef));
            let order = order
                .map(|clause| {
                    (key(clause), Order { descending: is_descending(clause), nulls_first: clause.nulls_first })
                })
                .collect();
            let (keys, columns): (Vec<_>, Vec<_>) = (
                keys.into_iter().map(key).collect(),
                outputs(query).into_iter().map(|output| self.values.lower(output, &scope)).collect(),
            );
            relation = self.builder.first(relation, &keys, order);
            return self.builder.project(relation, columns);
        }
        relation =
            self.builder.project(relation, outputs(query).into_iter().map(|output| self.values.lower(output, &scope)));
        if query.distinctClause.is_null() { relation } else { self.distinct(relation) }
    }

    fn group(&mut self, query: &'t pg_sys::Query, mut rows: Rows<'t>, uses: Vec<Node<'t>>) -> Rows<'t> {
        let keys: Vec<_> = items_of(&query.groupClause).into_iter().map(|clause| sorted(query, clause)).collect();
        let calls: Vec<_> = uses.into_iter().flat_map(|node| outermost(node, T_Aggref)).collect();
        keys.iter().chain(&calls).for_each(|&node| self.join_scalars(&mut rows, node));
        let lower = |node| self.values.lower(node, &rows.scope);
        if calls.len() > MAX_AGGREGATES {
            self.values.refuse(&format!("more than {MAX_AGGREGATES} aggregates in one query"));
        }
        let aggregate = |node: &Node<'t>| {
            let call = node.cast::<pg_sys::Aggref>().expect("it is one");
            let function = match &*function_name(call.aggfnoid) {
                _ if call.agglevelsup > 0 => self.values.refuse("an aggregate of the query around it"),
                "count" => Function::Count,
                "sum" => Function::Sum,
                "avg" => Function::Average,
                "min" | "bool_and" | "every" => Function::Min,
                "max" | "bool_or" => Function::Max,
                other => self.values.refuse(&format!("the aggregate {other}()")),
            };
            let argument =
                items_of::<pg_sys::TargetEntry>(&call.args).first().and_then(|argument| child(&argument.expr));
            let mut argument = argument.map_or(Expr::Const(Value::Int(0)), lower);
            if let Some(filter) = child(&call.aggfilter) {
                argument = Expr::choose(lower(filter), argument, Expr::Const(Value::Null));
            }
            Aggregate { function, argument, is_distinct: !call.aggdistinct.is_null() }
        };
        let (lowered, aggregates) = (keys.iter().copied().map(lower).collect(), calls.iter().map(aggregate).collect());
        let relation = self.builder.group(rows.relation, lowered, aggregates);
        let known = keys.into_iter().chain(calls).zip((0..).map(Expr::Field)).collect();
        Rows { relation, scope: Scope { known, ..Scope::of(query) } }
    }

    /// `FROM` and `WHERE`, but for the conditions that refer to an outer query, which are returned.
    fn source(&mut self, query: &'t pg_sys::Query) -> (Rows<'t>, Vec<Node<'t>>) {
        let from = child(&query.jointree).and_then(Node::cast::<pg_sys::FromExpr>).expect("a select has one");
        let (correlated, mut waiting): (Vec<_>, Vec<_>) =
            conjuncts(child(&from.quals)).into_iter().partition(|&term| !variables(term, 1).is_empty());
        let mut joined: Option<Rows<'t>> = None;
        for item in items(&from.fromlist) {
            joined = Some(match joined {
                None => self.item(query, item),
                Some(left) => self.join(query, left, item, pg_sys::JoinType::JOIN_INNER, &mut waiting),
            });
        }
        let rows = joined.unwrap_or_else(|| Rows { relation: self.builder.unit(), scope: Scope::of(query) });
        (self.restrict(rows, waiting), correlated)
    }

    /// Joins on those `terms` that read no later item and have no subquery, and takes them from the list.
    fn join(
        &mut self,
        query: &'t pg_sys::Query,
        left: Rows<'t>,
        right: Node<'t>,
        kind: pg_sys::JoinType::Type,
        terms: &mut Vec<Node<'t>>,
    ) -> Rows<'t> {
        self.check_size();
        let function = right
            .cast::<pg_sys::RangeTblRef>()
            .filter(|item| entry(query, item.rtindex).rtekind == pg_sys::RTEKind::RTE_FUNCTION);
        if let (Some(function), pg_sys::JoinType::JOIN_INNER) = (function, kind) {
            return self.unnest(query, left, function.rtindex);
        }
        let right = self.item(query, right);
        let (left, right) = if kind == pg_sys::JoinType::JOIN_RIGHT { (right, left) } else { (left, right) };
        let scope = left.scope.beside(right.scope, left.relation.width);
        let is_ready = |term: &mut Node<'t>| {
            outermost(*term, T_SubLink).is_empty()
                && variables(*term, 0).iter().all(|(item, _)| scope.items.contains(item))
        };
        let terms = terms.extract_if(.., is_ready).map(|term| self.values.lower(term, &scope)).collect();
        let relation = match kind {
            pg_sys::JoinType::JOIN_INNER => self.builder.join(left.relation, right.relation, terms),
            pg_sys::JoinType::JOIN_FULL => self.values.refuse("FULL JOIN"),
            _ => self.builder.left_join(left.relation, right.relation, terms),
        };
        Rows { relation, scope }
    }

    fn item(&mut self, query: &'t pg_sys::Query, node: Node<'t>) -> Rows<'t> {
        self.check_size();
        if let Some(join) = node.cast::<pg_sys::JoinExpr>() {
            let (left, mut terms) =
                (self.item(query, child(&join.larg).expect("it has two sides")), conjuncts(child(&join.quals)));
            let mut rows =
                self.join(query, left, child(&join.rarg).expect("it has two sides"), join.jointype, &mut terms);
            rows.scope.items.insert(join.rtindex);
            if !terms.is_empty() && join.jointype != pg_sys::JoinType::JOIN_INNER {
                self.values.refuse("a subquery in the condition of an outer join");
            }
            return self.restrict(rows, terms);
        }
        let index = node.cast::<pg_sys::RangeTblRef>().expect("an item is a join or a reference").rtindex;
        let (entry, mut columns) = (entry(query, index), None);
        let relation = match entry.rtekind {
            pg_sys::RTEKind::RTE_SUBQUERY => self.query(child(&entry.subquery).expect("it has a query")),
            pg_sys::RTEKind::RTE_CTE => self.cte(entry),
            pg_sys::RTEKind::RTE_RELATION => {
                // SAFETY: it only reads the catalog.
                let name = unsafe { pg::string(pg_sys::get_rel_name(entry.relid)) };
                // SAFETY: a query is a node.
                let whole = unsafe { Node::new(std::ptr::from_ref(query).cast_mut()) }.expect("it is not null");
                let mut used = BTreeSet::new();
                whole.children(|part| {
                    used.extend(
                        variables(part, 0).into_iter().filter(|used| used.0 == index && used.1 > 0).map(|used| used.1),
                    )
                });
                self.table(&name, columns.insert(used))
            }
            _ => self.values.refuse("VALUES or a function in FROM"),
        };
        let mut scope = Scope::of(query);
        scope.add(index, columns.map_or((1..=relation.width as i16).collect(), Vec::from_iter), 0);
        Rows { relation, scope }
    }

    /// Some columns, counted from 1, of a table or another entity.
    fn table(&mut self, name: &str, columns: &BTreeSet<i16>) -> Relation {
        let positions = columns.iter().map(|&column| column as usize - 1);
        if let Some(plan) = self.plans.get(name) {
            let all = self.builder.import(plan);
            return self.builder.project(all, positions.map(Expr::Field));
        }
        let Some(table) = self.nest.tables.iter().find(|table| table.name == name) else {
            self.values.refuse(&format!("{name:?}, whose rows do not follow from the chain alone"))
        };
        let read = |at: usize| {
            let column = &table.feed.layout.columns[at];
            if column.ty.is_hex() {
                Expr::column(column.origin).call(Routine::Hex)
            } else {
                Expr::column(column.origin)
            }
        };
        self.builder.table(table.feed.id, positions.map(read).collect())
    }

    fn cte(&mut self, entry: &pg_sys::RangeTblEntry) -> Relation {
        let inner = self.queries.split_off(self.queries.len() - entry.ctelevelsup as usize);
        // SAFETY: both names are C strings.
        let is_named = |cte: &&pg_sys::CommonTableExpr| unsafe { pg::string(cte.ctename) == pg::string(entry.ctename) };
        let owner = *self.queries.last().expect("a query defines it");
        let cte = items_of(&owner.cteList).into_iter().find(is_named).expect("it is defined there");
        let relation = self
            .ctes
            .get(&std::ptr::from_ref(cte))
            .copied()
            .unwrap_or_else(|| self.query(child(&cte.ctequery).expect("it has a query")));
        self.ctes.insert(cte, relation);
        self.queries.extend(inner);
        relation
    }

    /// `jsonb_array_elements_text` of columns, which are of no further use afterwards.
    fn unnest(&mut self, query: &'t pg_sys::Query, mut left: Rows<'t>, index: i32) -> Rows<'t> {
        let array = |function: &'t pg_sys::RangeTblFunction| {
            let call = child(&function.funcexpr).and_then(Node::cast::<pg_sys::FuncExpr>);
            let call = call.filter(|call| function_name(call.funcid) == "jsonb_array_elements_text");
            let call =
                call.unwrap_or_else(|| self.values.refuse("a function in FROM other than jsonb_array_elements_text"));
            self.values.lower(items(&call.args)[0], &left.scope)
        };
        let arrays: Vec<_> = items_of(&entry(query, index).functions).into_iter().map(array).collect();
        let (width, count, used) = (left.relation.width, arrays.len(), Expr::fields(&arrays));
        let kept = (0..width).map(|at| if used.contains(&at) { Expr::Const(Value::Null) } else { Expr::Field(at) });
        let input = self.builder.project(left.relation, kept.chain(arrays));
        left.scope.columns.retain(|_, at| !used.contains(at));
        left.scope.add(index, (1..=count as i16 + 1).collect(), width);
        Rows { relation: self.builder.unnest(input, count), scope: left.scope }
    }

    /// Keeps the rows for which all `terms` hold.
    fn restrict(&mut self, mut rows: Rows<'t>, terms: Vec<Node<'t>>) -> Rows<'t> {
        let (plain, nested): (Vec<_>, Vec<_>) =
            terms.into_iter().partition(|&term| outermost(term, T_SubLink).is_empty());
        rows.relation = self
            .builder
            .filter(rows.relation, plain.into_iter().map(|term| self.values.lower(term, &rows.scope)).collect());
        for term in nested {
            self.check_size();
            let negated = term
                .cast::<pg_sys::BoolExpr>()
                .filter(|not| not.boolop == pg_sys::BoolExprType::NOT_EXPR)
                .map(|not| items(&not.args)[0]);
            let link = negated.unwrap_or(term).cast::<pg_sys::SubLink>();
            rows.relation = match (link, link.map(|link| link.subLinkType), negated) {
                (Some(link), Some(pg_sys::SubLinkType::EXISTS_SUBLINK), _)
                | (Some(link), Some(pg_sys::SubLinkType::ANY_SUBLINK), None) => {
                    let (partners, terms) = self.partners(link, &rows);
                    let join = if negated.is_some() { Builder::anti_join } else { Builder::semi_join };
                    join(&mut self.builder, rows.relation, partners, terms)
                }
                _ => {
                    self.join_scalars(&mut rows, term);
                    self.builder.filter(rows.relation, vec![self.values.lower(term, &rows.scope)])
                }
            };
        }
        rows
    }

    /// The rows of an `EXISTS` or `IN`, and the terms that pair them with the outer ones.
    fn partners(&mut self, link: &'t pg_sys::SubLink, outer: &Rows<'t>) -> (Relation, Vec<Expr>) {
        let (subquery, width) = (child(&link.subselect).expect("it has a query"), outer.relation.width);
        let is_plain =
            |query: &pg_sys::Query| !query.hasAggs && query.havingQual.is_null() && query.setOperations.is_null();
        if link.testexpr.is_null() && subquery.cast().is_some_and(is_plain) {
            let (inner, terms) = self.within(subquery, Self::source);
            let scope = Scope {
                outer: Some(Box::new(outer.scope.clone())),
                ..Scope::of(inner.scope.query).beside(inner.scope, width)
            };
            return (inner.relation, terms.into_iter().map(|term| self.values.lower(term, &scope)).collect());
        }
        let mut scope = outer.scope.clone();
        for param in child(&link.testexpr).into_iter().flat_map(|test| outermost(test, T_Param)) {
            scope.known.push((
                param,
                Expr::Field(width + param.cast::<pg_sys::Param>().expect("it is one").paramid as usize - 1),
            ));
        }
        (
            self.query(subquery),
            conjuncts(child(&link.testexpr)).into_iter().map(|term| self.values.lower(term, &scope)).collect(),
        )
    }

    /// Adds a column for each subquery in an expression that is sure to have one row.
    fn join_scalars(&mut self, rows: &mut Rows<'t>, expr: Node<'t>) {
        let is_single = |query: &pg_sys::Query| query.hasAggs && query.groupClause.is_null();
        let subquery =
            (expr.cast::<pg_sys::SubLink>().filter(|link| link.subLinkType == pg_sys::SubLinkType::EXPR_SUBLINK))
                .and_then(|link| child(&link.subselect))
                .filter(|query| query.cast().is_some_and(is_single));
        self.check_size();
        if expr.tag() == T_Query || rows.scope.known.iter().any(|(known, _)| known.equals(expr)) {
            return;
        }
        let Some(subquery) = subquery else { return expr.children(|part| self.join_scalars(rows, part)) };
        let value = self.query(subquery);
        rows.scope.known.push((expr, Expr::Field(rows.relation.width)));
        rows.relation = self.builder.left_join(rows.relation, value, Vec::new());
    }
}

fn entry(query: &pg_sys::Query, index: i32) -> &pg_sys::RangeTblEntry {
    nth(&query.rtable, index as usize).and_then(Node::cast).expect("the range table has it")
}

fn outputs(query: &pg_sys::Query) -> Vec<Node<'_>> {
    items_of::<pg_sys::TargetEntry>(&query.targetList)
        .into_iter()
        .filter(|target| !target.resjunk)
        .filter_map(|target| child(&target.expr))
        .collect()
}

/// The expression that a query sorts or groups by.
pub(super) fn sorted<'t>(query: &'t pg_sys::Query, clause: &pg_sys::SortGroupClause) -> Node<'t> {
    let target = items_of::<pg_sys::TargetEntry>(&query.targetList)
        .into_iter()
        .find(|target| target.ressortgroupref == clause.tleSortGroupRef);
    target.and_then(|target| child(&target.expr)).expect("the target list has it")
}

fn conjuncts(condition: Option<Node<'_>>) -> Vec<Node<'_>> {
    match condition.and_then(Node::cast::<pg_sys::BoolExpr>).filter(|and| and.boolop == pg_sys::BoolExprType::AND_EXPR)
    {
        Some(and) => items(&and.args).into_iter().flat_map(|term| conjuncts(Some(term))).collect(),
        None => condition.into_iter().collect(),
    }
}

/// The nodes of one kind in an expression, but not those within them or within a subquery.
fn outermost(node: Node<'_>, tag: pg_sys::NodeTag) -> Vec<Node<'_>> {
    let mut found = Vec::from_iter((node.tag() == tag).then_some(node));
    if found.is_empty() && node.tag() != T_Query {
        node.children(|child| found.extend(outermost(child, tag)));
    }
    found
}

/// The items and columns that a node reads of the query `level` above it.
fn variables(node: Node<'_>, level: u32) -> Vec<(i32, i16)> {
    let own = node.cast::<pg_sys::Var>().filter(|variable| variable.varlevelsup == level);
    let mut found = Vec::from_iter(own.map(|variable| (variable.varno, variable.varattno)));
    node.children(|child| found.extend(variables(child, level + u32::from(node.tag() == T_Query))));
    found
}
