//! `FROM`: tables, subqueries, `unnest` and joins.

use sqlparser::ast::{
    BinaryOperator, FunctionArg, FunctionArgExpr, Join, JoinConstraint, JoinOperator, ObjectName, Spanned, TableFactor,
    TableWithJoins,
};

use crate::function::coalesce;
use crate::operator::compare;
use crate::query::rename;
use crate::scope::{Field, Scope, find, fold, quote, single};
use crate::{Error, Result};

impl Scope<'_> {
    /// Translates an item of `FROM`, and makes its columns visible.
    pub fn joined(&mut self, item: &TableWithJoins) -> Result<String> {
        let first = self.columns.len();
        let mut sql = self.factor(&item.relation)?;
        for join in &item.joins {
            sql.push_str(&self.join(join, first)?);
        }
        Ok(sql)
    }

    /// The left side's columns begin at `first`.
    fn join(&mut self, join: &Join, first: usize) -> Result<String> {
        let middle = self.columns.len();
        let right = self.factor(&join.relation)?;
        let unsupported = || Error::unsupported(join.to_string().trim());
        let (kind, constraint) = match &join.join_operator {
            JoinOperator::CrossJoin(JoinConstraint::None) => return Ok(format!(" CROSS JOIN {right}")),
            JoinOperator::Join(constraint) | JoinOperator::Inner(constraint) => ("INNER", constraint),
            JoinOperator::Left(constraint) | JoinOperator::LeftOuter(constraint) => ("LEFT", constraint),
            JoinOperator::Right(constraint) | JoinOperator::RightOuter(constraint) => ("RIGHT", constraint),
            JoinOperator::FullOuter(constraint) => ("FULL", constraint),
            _ => return Err(unsupported()),
        };
        let condition = match constraint {
            JoinConstraint::On(condition) => self.expr(condition)?.condition()?,
            JoinConstraint::Using(names) => self.using(names, kind, first, middle)?,
            _ => return Err(unsupported()),
        };
        Ok(format!(" {kind} JOIN {right} ON {condition}"))
    }

    /// A shared column keeps the left one's place, where Postgres would move it to the front.
    fn using(&mut self, names: &[ObjectName], kind: &str, first: usize, middle: usize) -> Result<String> {
        self.context.spend(names.len() * self.columns.len())?;
        let (mut right, mut terms) = (self.columns.split_off(middle), Vec::new());
        for name in names {
            let name = fold(single(name)?);
            let (Some(a), Some(b)) = (find(&self.columns[first..], &name)?, find(&right, &name)?) else {
                return Err(Error::new(format!("column {name:?} is not on both sides of the join"), "Join with ON."));
            };
            let (a, b) = (a.value.clone(), b.value.clone());
            terms.push(compare(a.clone(), &BinaryOperator::Eq, b.clone())?.sql);
            let shared = match kind {
                "RIGHT" => b,
                "FULL" => coalesce(vec![a, b])?,
                _ => a,
            };
            self.context.hold(&shared)?;
            right.retain(|field| field.name != name);
            if let Some(field) = self.columns[first..].iter_mut().find(|field| field.name == name) {
                field.value = shared;
            }
        }
        self.columns.append(&mut right);
        Ok(terms.join(" AND "))
    }

    fn factor(&mut self, factor: &TableFactor) -> Result<String> {
        let id = self.context.alias();
        let (sql, name, mut fields, alias) = match factor {
            TableFactor::Table {
                name,
                alias,
                args: None,
                version: None,
                with_ordinality: false,
                json_path: None,
                sample: None,
                inheritance: None,
                with_hints,
                partitions,
                index_directives,
            } if with_hints.is_empty() && partitions.is_empty() && index_directives.is_empty() => {
                self.context.reach(name.span());
                let name = fold(single(name)?);
                let fields = self.table(&name)?.fields(&id, self.context.mode)?;
                (format!("{} AS {id}", quote(&name)), name, fields, alias)
            }
            TableFactor::Derived { subquery, alias, sample: None, .. } => {
                // In DuckDB any subquery may read the items before it.
                self.uses.take();
                let rows = self.query(subquery)?;
                let lateral = if self.uses.take().column { "LATERAL " } else { "" };
                (format!("{lateral}({}) AS {id}", rows.sql), String::new(), rows.fields(&id), alias)
            }
            TableFactor::Table { name, alias, args: Some(call), with_ordinality: false, sample: None, .. }
                if name.to_string().eq_ignore_ascii_case("unnest") =>
            {
                let [FunctionArg::Unnamed(FunctionArgExpr::Expr(list))] = &call.args[..] else {
                    self.context.reach(name.span());
                    return Err(Error::unsupported(factor));
                };
                let (rows, element) = self.expr(list)?.elements(&format!("{id}.c0"))?;
                let fields = vec![Field::column("unnest".to_owned(), element)];
                (format!("LATERAL {rows} AS {id} (c0)"), "unnest".to_owned(), fields, alias)
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                return Ok(format!("({})", self.joined(table_with_joins)?));
            }
            other => {
                self.context.reach(other.span());
                return Err(Error::unsupported(other));
            }
        };
        let renamed = alias.iter().flat_map(|alias| &alias.columns).map(|column| &column.name);
        rename(fields.iter_mut().map(|field| &mut field.name), renamed)?;
        self.show(alias.as_ref().map_or(name, |alias| fold(&alias.name)), fields)?;
        Ok(sql)
    }
}
