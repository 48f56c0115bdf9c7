//! Finds out whether a value comes from a hex column, through views, joins, unions and subqueries.

use std::collections::HashMap;
use std::sync::Arc;

use nuthatch_model::Layout;
use pgrx::pg_sys;

use super::output;
use crate::pg::node::{Node, child, function_name, is_builtin, items, items_of, nth};
use crate::pg::{self, Snapshot, compat};
use crate::scan::binding::{self, Binding};

/// The aggregates and window functions that return values of their first argument.
const SELECTORS: [&str; 9] =
    ["min", "max", "any_value", "array_agg", "lag", "lead", "first_value", "last_value", "nth_value"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hex {
    Never,
    Sometimes,
    Always,
}

pub struct Tracer<'t> {
    server: pg_sys::Oid,
    /// The queries, sublinks and `CASE`s around the current node, outermost first.
    scopes: Vec<Node<'t>>,
    layouts: HashMap<pg_sys::Oid, Arc<Layout>>,
    columns: HashMap<(*const pg_sys::Query, i16), Hex>,
}

impl<'t> Tracer<'t> {
    pub fn new(server: pg_sys::Oid) -> Self {
        Self { server, scopes: Vec::new(), layouts: HashMap::new(), columns: HashMap::new() }
    }

    pub fn within<T>(&mut self, node: Node<'t>, work: impl FnOnce(&mut Self) -> T) -> T {
        use pg_sys::NodeTag::{T_CaseExpr, T_Query, T_SubLink};
        let depth = self.scopes.len();
        self.scopes.extend(matches!(node.tag(), T_Query | T_SubLink | T_CaseExpr).then_some(node));
        let result = work(self);
        self.scopes.truncate(depth);
        result
    }

    pub fn trace(&mut self, node: Node<'t>) -> Hex {
        pg::check_stack();
        self.sources(node).unwrap_or(Hex::Never)
    }

    fn sources(&mut self, node: Node<'t>) -> Option<Hex> {
        let selects = |function| is_builtin(function) && SELECTORS.contains(&&*function_name(function));
        let sources: Vec<Node<'t>> = match node.tag() {
            pg_sys::NodeTag::T_Var => return self.variable(node.cast()?),
            pg_sys::NodeTag::T_Param => {
                let param =
                    node.cast::<pg_sys::Param>().filter(|param| param.paramkind == pg_sys::ParamKind::PARAM_SUBLINK)?;
                let link = self.scopes.iter().rev().find_map(|scope| scope.cast::<pg_sys::SubLink>())?;
                return self.column(child(&link.subselect)?, param.paramid as i16);
            }
            pg_sys::NodeTag::T_SubLink => return self.column(child(&node.cast::<pg_sys::SubLink>()?.subselect)?, 1),
            pg_sys::NodeTag::T_CaseTestExpr => {
                let at = self.scopes.iter().rposition(|scope| scope.cast::<pg_sys::CaseExpr>().is_some())?;
                let tested = child(&self.scopes[at].cast::<pg_sys::CaseExpr>()?.arg)?;
                return self.outside(at, |tracer| Some(tracer.trace(tested)));
            }
            pg_sys::NodeTag::T_RelabelType => vec![child(&node.cast::<pg_sys::RelabelType>()?.arg)?],
            pg_sys::NodeTag::T_CollateExpr => vec![child(&node.cast::<pg_sys::CollateExpr>()?.arg)?],
            pg_sys::NodeTag::T_TargetEntry => vec![child(&node.cast::<pg_sys::TargetEntry>()?.expr)?],
            pg_sys::NodeTag::T_NullIfExpr => vec![nth(&node.operator()?.args, 1)?],
            pg_sys::NodeTag::T_CoalesceExpr => items(&node.cast::<pg_sys::CoalesceExpr>()?.args),
            pg_sys::NodeTag::T_MinMaxExpr => items(&node.cast::<pg_sys::MinMaxExpr>()?.args),
            pg_sys::NodeTag::T_ArrayExpr => items(&node.cast::<pg_sys::ArrayExpr>()?.elements),
            pg_sys::NodeTag::T_Aggref => {
                vec![nth(&node.cast::<pg_sys::Aggref>().filter(|call| selects(call.aggfnoid))?.args, 1)?]
            }
            pg_sys::NodeTag::T_WindowFunc => {
                let arguments = items(&node.cast::<pg_sys::WindowFunc>().filter(|call| selects(call.winfnoid))?.args);
                arguments.into_iter().filter(|argument| argument.ty() == pg_sys::TEXTOID).collect()
            }
            pg_sys::NodeTag::T_CaseExpr => {
                let case = node.cast::<pg_sys::CaseExpr>()?;
                items_of::<pg_sys::CaseWhen>(&case.args)
                    .into_iter()
                    .map(|arm| &arm.result)
                    .chain([&case.defresult])
                    .filter_map(child)
                    .collect()
            }
            _ => return None,
        };
        sources.into_iter().filter(|source| !source.is_null_constant()).map(|source| self.trace(source)).reduce(either)
    }

    fn variable(&mut self, variable: &'t pg_sys::Var) -> Option<Hex> {
        let (at, query) = self.query(variable.varlevelsup)?;
        let entry = nth(&query.rtable, variable.varno as usize)?.cast::<pg_sys::RangeTblEntry>()?;
        self.outside(at + 1, |tracer| tracer.entry(entry, variable.varattno))
    }

    fn entry(&mut self, entry: &'t pg_sys::RangeTblEntry, column: i16) -> Option<Hex> {
        let position = usize::try_from(column).ok()?;
        match entry.rtekind {
            pg_sys::RTEKind::RTE_RELATION if binding::is_ours(entry, self.server) => {
                let bind = || Snapshot::planning(|snapshot| Binding::of(snapshot, entry.relid).layout);
                self.layouts
                    .entry(entry.relid)
                    .or_insert_with(bind)
                    .columns
                    .get(position.checked_sub(1)?)?
                    .ty
                    .is_hex()
                    .then_some(Hex::Always)
            }
            pg_sys::RTEKind::RTE_RELATION => crate::entity::guard::hex(entry, column),
            pg_sys::RTEKind::RTE_SUBQUERY => self.column(child(&entry.subquery)?, column),
            pg_sys::RTEKind::RTE_CTE => {
                let (at, query) = self.query(entry.ctelevelsup)?;
                // SAFETY: both names are C strings.
                let is_named =
                    |cte: &&pg_sys::CommonTableExpr| unsafe { pg::string(cte.ctename) == pg::string(entry.ctename) };
                let cte = items_of(&query.cteList).into_iter().find(is_named)?;
                self.outside(at + 1, |tracer| tracer.column(child(&cte.ctequery)?, column))
            }
            _ => nth(compat::column_aliases(entry), position).map(|alias| self.trace(alias)),
        }
    }

    pub fn column(&mut self, node: Node<'t>, column: i16) -> Option<Hex> {
        let query = node.cast::<pg_sys::Query>()?;
        let key = (std::ptr::from_ref(query), column);
        if let Some(known) = self.columns.get(&key) {
            return Some(*known);
        }
        // A recursive query finds this, which makes the whole at most `Sometimes`.
        self.columns.insert(key, Hex::Never);
        let hex = self.within(node, |tracer| {
            if query.setOperations.is_null() {
                return output(query, column).map(|expr| tracer.trace(expr));
            }
            let arms = items_of::<pg_sys::RangeTblEntry>(&query.rtable)
                .into_iter()
                .filter(|arm| arm.rtekind == pg_sys::RTEKind::RTE_SUBQUERY);
            arms.map(|arm| tracer.entry(arm, column).unwrap_or(Hex::Never)).reduce(either)
        });
        self.columns.insert(key, hex.unwrap_or(Hex::Never));
        hex
    }

    fn query(&self, levels_up: u32) -> Option<(usize, &'t pg_sys::Query)> {
        self.scopes.iter().enumerate().rev().filter_map(|(at, scope)| Some((at, scope.cast()?))).nth(levels_up as usize)
    }

    /// Runs `work` with only the outermost `depth` scopes.
    fn outside<T>(&mut self, depth: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        let inner = self.scopes.split_off(depth);
        let result = work(self);
        self.scopes.extend(inner);
        result
    }
}

fn either(a: Hex, b: Hex) -> Hex {
    if a == b { a } else { Hex::Sometimes }
}
