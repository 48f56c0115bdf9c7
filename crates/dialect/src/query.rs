//! What surrounds a `SELECT`: `WITH`, set operations, `VALUES`, ordering and limits.

use std::collections::{HashMap, HashSet};

use nuthatch_nest::names::fit;
use sqlparser::ast::{
    self, Expr, Ident, LimitClause, OrderBy, OrderByExpr, OrderByKind, OrderByOptions, OrderBySort, Query, SetExpr,
    SetOperator, SetQuantifier, Values,
};

use crate::cast::{OnError, Target};
use crate::scope::{Field, Scope, check_width, find, fold, quote};
use crate::table::Table;
use crate::value::{Ty, Value, list, unify};
use crate::{Error, Result};

/// A translated query. Its columns have distinct names, which are also theirs in the SQL.
pub struct Rows {
    pub sql: String,
    pub columns: Vec<(String, Ty)>,
}

impl Rows {
    pub fn names(&self) -> String {
        self.columns.iter().map(|column| quote(&column.0)).collect::<Vec<_>>().join(", ")
    }

    /// Its columns, read through an alias.
    pub fn fields(&self, alias: &str) -> Vec<Field> {
        let read = |name: &str, ty: &Ty| Value::new(format!("{alias}.{}", quote(name)), ty.clone());
        self.columns.iter().map(|(name, ty)| Field::column(name.clone(), read(name, ty))).collect()
    }

    /// The same query with columns of other types.
    pub fn retyped(&self, types: &[Ty], alias: &str, change: fn(Value, &Ty) -> Result<Value>) -> Result<String> {
        if self.columns.iter().map(|column| &column.1).eq(types) {
            return Ok(self.sql.clone());
        }
        let mut items = Vec::new();
        for (field, ty) in self.fields(alias).into_iter().zip(types) {
            items.push(format!("{} AS {}", change(field.value, ty)?.sql, quote(&field.name)));
        }
        Ok(format!("SELECT {} FROM ({}) AS {alias}", items.join(", "), self.sql))
    }
}

pub struct Sort {
    pub value: Value,
    pub direction: &'static str,
}

impl Sort {
    /// DuckDB puts NULLs last in both directions.
    pub fn new(value: Value, options: &OrderByOptions) -> Result<Self> {
        let direction = match (&options.sort, options.nulls_first == Some(true)) {
            (None | Some(OrderBySort::Asc), false) => "",
            (None | Some(OrderBySort::Asc), true) => " NULLS FIRST",
            (Some(OrderBySort::Desc), false) => " DESC NULLS LAST",
            (Some(OrderBySort::Desc), true) => " DESC",
            _ => return Err(Error::unsupported("ORDER BY with USING")),
        };
        Ok(Self { value, direction })
    }

    pub fn sql(&self) -> Result<String> {
        Ok(self.value.listed(self.value.sort_key()?) + self.direction)
    }
}

pub fn order_by(sorts: &[Sort]) -> Result<String> {
    Ok(clause(" ORDER BY ", &sorts.iter().map(Sort::sql).collect::<Result<Vec<_>>>()?))
}

/// A keyword and its items, or nothing if there are none.
pub fn clause(keyword: &str, items: &[String]) -> String {
    if items.is_empty() { String::new() } else { keyword.to_owned() + &items.join(", ") }
}

/// Gives the leading names new ones, and then numbers those that repeat, as DuckDB does.
pub fn rename<'n, 'i>(
    names: impl Iterator<Item = &'n mut String>,
    mut new: impl Iterator<Item = &'i Ident>,
) -> Result<()> {
    let (mut taken, mut repeats) = (HashSet::new(), HashMap::<String, usize>::new());
    for name in names {
        let stem = new.next().map_or_else(|| name.clone(), fold);
        name.clone_from(&stem);
        while !taken.insert(name.clone()) {
            let count = repeats.entry(stem.clone()).or_default();
            *count += 1;
            *name = fit(&format!("{stem}_{count}"));
        }
    }
    match new.next() {
        Some(extra) => Err(Error::new(format!("there is no column to name {:?}", extra.value), "Remove the name.")),
        None => Ok(()),
    }
}

impl Scope<'_> {
    pub fn query(&self, query: &Query) -> Result<Rows> {
        let has_more = query.fetch.is_some() || query.for_clause.is_some() || query.settings.is_some();
        if has_more || query.format_clause.is_some() || !query.locks.is_empty() || !query.pipe_operators.is_empty() {
            return Err(Error::unsupported("FETCH, FOR or another clause after LIMIT"));
        }
        let (mut scope, mut ctes) = (self.child(), Vec::new());
        for cte in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.context.reach(cte.alias.name.span);
            if cte.from.is_some() || query.with.as_ref().is_some_and(|with| with.recursive) {
                return Err(Error::unsupported("WITH RECURSIVE"));
            }
            let (name, mut rows) = (fold(&cte.alias.name), scope.query(&cte.query)?);
            rename(rows.columns.iter_mut().map(|column| &mut column.0), cte.alias.columns.iter().map(|c| &c.name))?;
            ctes.push(format!("{} ({}) AS ({})", quote(&name), rows.names(), rows.sql));
            scope.ctes.push((name, Table::view(&rows.columns)));
        }
        let mut rows = match (&*query.body, &query.order_by) {
            (SetExpr::Select(select), order) => scope.select(select, order.as_ref())?,
            (body, None) => scope.body(body)?,
            (body, Some(order)) => scope.sorted(scope.body(body)?, order)?,
        };
        if !ctes.is_empty() {
            rows.sql = format!("WITH {} {}", ctes.join(", "), rows.sql);
        }
        match &query.limit_clause {
            None => {}
            Some(LimitClause::LimitOffset { limit, offset, limit_by }) if limit_by.is_empty() => {
                let counts = [(" LIMIT ", limit.as_ref()), (" OFFSET ", offset.as_ref().map(|offset| &offset.value))];
                for (keyword, count) in counts {
                    if let Some(count) = count {
                        let count = scope.expr(count)?.cast(&Target::Whole(None), OnError::Raise)?;
                        rows.sql.extend([keyword, count.sql.as_str()]);
                    }
                }
            }
            Some(other) => return Err(Error::unsupported(other.to_string().trim())),
        }
        self.context.spend(rows.sql.len())?;
        Ok(rows)
    }

    fn body(&self, body: &SetExpr) -> Result<Rows> {
        match body {
            SetExpr::Select(select) => self.select(select, None),
            SetExpr::Query(query) => {
                let rows = self.query(query)?;
                Ok(Rows { sql: format!("SELECT * FROM ({}) AS {}", rows.sql, self.context.alias()), ..rows })
            }
            SetExpr::Values(values) => self.values(values),
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                self.combine([self.body(left)?, self.body(right)?], op, set_quantifier)
            }
            other => Err(Error::unsupported(other)),
        }
    }

    fn combine(&self, [left, right]: [Rows; 2], op: &SetOperator, quantifier: &SetQuantifier) -> Result<Rows> {
        let is_all = matches!(quantifier, SetQuantifier::All);
        if matches!(op, SetOperator::Minus)
            || !(is_all || matches!(quantifier, SetQuantifier::Distinct | SetQuantifier::None))
        {
            return Err(Error::unsupported(format!("{op} {quantifier}")));
        }
        if left.columns.len() != right.columns.len() {
            return Err(Error::new(format!("the sides of {op} differ in their number of columns"), "Make them agree."));
        }
        let mut types = Vec::new();
        for ((_, a), (_, b)) in left.columns.iter().zip(&right.columns) {
            // Here alone, anything that meets text becomes text.
            let ty = a.join(b).or_else(|error| if a.is_text() || b.is_text() { Ok(Ty::Text) } else { Err(error) })?;
            if !is_all || !matches!(op, SetOperator::Union) {
                Value::new("", ty.clone()).key()?;
            }
            types.push(ty);
        }
        let change = |value: Value, ty: &Ty| match ty {
            Ty::Text => value.cast(&Target::Text, OnError::Raise),
            _ => value.convert(ty),
        };
        let sql = format!(
            "({}) {op}{} ({})",
            left.retyped(&types, &self.context.alias(), change)?,
            if is_all { " ALL" } else { "" },
            right.retyped(&types, &self.context.alias(), change)?
        );
        self.context.spend(sql.len())?;
        Ok(Rows { sql, columns: left.columns.into_iter().map(|column| column.0).zip(types).collect() })
    }

    fn values(&self, values: &Values) -> Result<Rows> {
        let (scope, width) = (self.child(), values.rows.first().map_or(0, |row| row.content.len()));
        check_width(width)?;
        if width == 0 || values.rows.iter().any(|row| row.content.len() != width) {
            return Err(Error::new("the rows of VALUES differ in length", "Make them agree."));
        }
        let (mut table, mut columns) = (vec![Vec::new(); values.rows.len()], Vec::new());
        for i in 0..width {
            let (cells, ty) = unify(scope.exprs(values.rows.iter().map(|row| &row.content[i]))?)?;
            for (row, cell) in table.iter_mut().zip(cells) {
                row.push(cell);
            }
            columns.push((format!("col{i}"), ty));
        }
        let table: Vec<String> = table.iter().map(|row| format!("({})", list(row))).collect();
        let mut rows = Rows { sql: String::new(), columns };
        rows.sql =
            format!("SELECT * FROM (VALUES {}) AS {} ({})", table.join(", "), self.context.alias(), rows.names());
        Ok(rows)
    }

    /// Postgres sorts a set operation only by its bare columns, so the keys go in a query around it.
    fn sorted(&self, rows: Rows, order: &OrderBy) -> Result<Rows> {
        let (mut scope, alias) = (self.child(), self.context.alias());
        scope.columns = rows.fields(&alias);
        let order = order_by(&scope.ordering(order, &scope.columns)?)?;
        Ok(Rows { sql: format!("SELECT * FROM ({}) AS {alias}{order}", rows.sql), ..rows })
    }

    /// The `ORDER BY` of a query with these results.
    pub fn ordering(&self, order: &OrderBy, results: &[Field]) -> Result<Vec<Sort>> {
        match &order.kind {
            OrderByKind::All(options) => results.iter().map(|field| Sort::new(field.value.clone(), options)).collect(),
            OrderByKind::Expressions(keys) => {
                keys.iter().map(|key| Sort::new(self.result(&key.expr, results)?, &key.options)).collect()
            }
        }
    }

    /// The `ORDER BY` of a window or an aggregate.
    pub fn sorts(&self, keys: &[OrderByExpr]) -> Result<Vec<Sort>> {
        keys.iter().map(|key| Sort::new(self.expr(&key.expr)?, &key.options)).collect()
    }

    /// An expression in which a bare name means a result before it means a column.
    pub fn result(&self, expr: &Expr, results: &[Field]) -> Result<Value> {
        if let Expr::Identifier(name) = bare(expr) {
            self.context.reach(name.span);
            let name = fold(name);
            if let Some(field) = find(&self.aliases, &name)?.or(find(results, &name).ok().flatten()) {
                self.context.hold(&field.value)?;
                return Ok(field.value.clone());
            }
        }
        self.positional(expr, results)
    }

    /// An expression in which a bare integer means a result.
    pub fn positional(&self, expr: &Expr, results: &[Field]) -> Result<Value> {
        let value = self.expr(expr)?;
        let is_number = matches!(bare(expr), Expr::Value(literal) if matches!(literal.value, ast::Value::Number(..)));
        let Some(position) = value.constant().filter(|_| is_number) else { return Ok(value) };
        let field = usize::try_from(position - 1).ok().and_then(|i| results.get(i)).ok_or_else(|| {
            Error::new(format!("the select list has no position {position}"), "Count its items from 1.")
        })?;
        self.context.hold(&field.value)?;
        Ok(field.value.clone())
    }
}

/// Without its parentheses.
pub fn bare(mut expr: &Expr) -> &Expr {
    while let Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}
