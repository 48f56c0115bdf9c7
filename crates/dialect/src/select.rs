//! One `SELECT`: its list, grouping, `QUALIFY` and `DISTINCT`.

use nuthatch_nest::names::fit;
use sqlparser::ast::{
    AccessExpr, Distinct, ExcludeSelectItem, Expr, GroupByExpr, OrderBy, Select, SelectFlavor, SelectItem,
    SelectItemQualifiedWildcardKind, WildcardAdditionalOptions,
};

use crate::function::Call;
use crate::query::{Rows, Sort, bare, clause, order_by, rename};
use crate::scope::{Field, Mode, Scope, check_width, find, fold, quote, single};
use crate::value::{Ty, Value, list};
use crate::{Error, Result};

/// What comes after the window functions.
struct Finish {
    qualify: Option<Value>,
    distinct: Option<Vec<Value>>,
    order: Vec<Sort>,
}

impl Scope<'_> {
    pub fn select(&self, select: &Select, order: Option<&OrderBy>) -> Result<Rows> {
        self.context.reach(select.select_token.0.span);
        check_clauses(select)?;
        let mut scope = self.child();
        scope.windows = &select.named_window;
        let mut from = Vec::new();
        for item in &select.from {
            from.push(scope.joined(item)?);
        }
        scope.unnests.replace(Some((self.context.alias(), Vec::new())));
        let results = scope.results(select)?;
        let (unnest_alias, unnests) = scope.unnests.take().unwrap_or_default();

        let filter = select.selection.as_ref().map(|filter| scope.expr(filter)?.condition()).transpose()?;
        let keys = scope.grouping(&select.group_by, &results)?;
        check_width(keys.len())?;
        let listed = keys.iter().map(|key| Ok(key.listed(key.key()?))).collect::<Result<Vec<_>>>()?;
        scope.group_keys = keys.into_iter().map(|key| key.sql).collect();
        scope.is_having.set(true);
        let having = select.having.as_ref().map(|having| scope.expr(having)?.condition()).transpose()?;
        scope.is_having.set(false);
        let finish = scope.finish(select, order, &results)?;

        if !unnests.is_empty() {
            // DuckDB unnests after grouping and windows, and a FROM clause comes before them.
            let mut uses = results.iter().map(|field| field.uses).chain([scope.uses.get()]);
            if !listed.is_empty() || uses.any(|uses| uses.aggregate || uses.window) {
                self.context.reach(select.select_token.0.span);
                let problem = "cannot translate unnest beside a grouping or a window function";
                return Err(Error::new(problem, "Unnest in a subquery."));
            }
            let names: Vec<String> = (0..unnests.len()).map(|i| format!("c{i}")).collect();
            from.push(format!("LATERAL ROWS FROM ({}) AS {unnest_alias} ({})", unnests.join(", "), names.join(", ")));
        }
        let rest = [
            clause(" FROM ", &from),
            clause(" WHERE ", filter.as_slice()),
            clause(" GROUP BY ", &listed),
            clause(" HAVING ", having.as_slice()),
        ];
        scope.assemble(results, &rest.concat(), finish)
    }

    fn results(&mut self, select: &Select) -> Result<Vec<Field>> {
        let mut results = Vec::new();
        if matches!(select.flavor, SelectFlavor::FromFirstNoSelect) {
            results = self.star(&self.columns, &WildcardAdditionalOptions::default())?;
        }
        for item in &select.projection {
            match item {
                SelectItem::UnnamedExpr(expr) => {
                    results.push(self.item(default_name(expr, results.len() + 1, self.context.mode), expr)?);
                }
                SelectItem::ExprWithAlias { expr, alias } => {
                    let field = self.item(fold(alias), expr)?;
                    self.aliases.push(field.clone());
                    results.push(field);
                }
                SelectItem::Wildcard(options) => results.extend(self.star(&self.columns, options)?),
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                    let fields = self.source(&fold(single(name)?))?.ok_or_else(|| Error::unsupported(item))?;
                    results.extend(self.star(fields, options)?);
                }
                other => return Err(Error::unsupported(other)),
            }
            check_width(results.len())?;
        }
        if results.is_empty() {
            return Err(Error::new("the select list is empty", "Select a column."));
        }
        Ok(results)
    }

    fn item(&self, name: String, expr: &Expr) -> Result<Field> {
        self.uses.take();
        let value = self.expr(expr)?;
        Ok(Field { name, value: Value { literal: None, ..value }, uses: self.uses.take() })
    }

    fn star(&self, fields: &[Field], options: &WildcardAdditionalOptions) -> Result<Vec<Field>> {
        self.context.reach(options.wildcard_token.0.span);
        let WildcardAdditionalOptions { opt_ilike: None, opt_except: None, opt_rename: None, opt_alias: None, .. } =
            options
        else {
            return Err(Error::unsupported(format!("*{options}")));
        };
        let missing = |name: &str| Error::new(format!("* has no column {name:?}"), "Remove the name.");
        let mut fields = fields.to_vec();
        let excluded = match &options.opt_exclude {
            None => &[][..],
            Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
            Some(ExcludeSelectItem::Multiple(names)) => names.as_slice(),
        };
        self.context.spend(excluded.len() * fields.len())?;
        for name in excluded {
            let (name, before) = (fold(single(name)?), fields.len());
            fields.retain(|field| field.name != name);
            if fields.len() == before {
                return Err(missing(&name));
            }
        }
        for item in options.opt_replace.iter().flat_map(|replace| &replace.items) {
            let name = fold(&item.column_name);
            find(&fields, &name)?;
            let field = fields.iter_mut().find(|field| field.name == name).ok_or_else(|| missing(&name))?;
            *field = self.item(name, &item.expr)?;
        }
        for field in &fields {
            self.context.hold(&field.value)?;
        }
        Ok(fields)
    }

    fn grouping(&self, group_by: &GroupByExpr, results: &[Field]) -> Result<Vec<Value>> {
        match group_by {
            GroupByExpr::Expressions(keys, modifiers) if modifiers.is_empty() => {
                keys.iter().map(|key| self.positional(key, results)).collect()
            }
            GroupByExpr::All(modifiers)
                if modifiers.is_empty() && results.iter().any(|field| field.uses.column || field.uses.aggregate) =>
            {
                let is_key = |field: &&Field| field.uses.column && !field.uses.aggregate && !field.uses.window;
                Ok(results.iter().filter(is_key).map(|field| field.value.clone()).collect())
            }
            other => Err(Error::unsupported(other)),
        }
    }

    fn finish(&self, select: &Select, order: Option<&OrderBy>, results: &[Field]) -> Result<Finish> {
        let distinct = match &select.distinct {
            None | Some(Distinct::All) => None,
            Some(Distinct::Distinct) => Some(results.iter().map(|field| field.value.clone()).collect()),
            Some(Distinct::On(keys)) => {
                Some(keys.iter().map(|key| self.result(key, results)).collect::<Result<Vec<_>>>()?)
            }
        };
        let qualify = select.qualify.as_ref().map(|qualify| self.expr(qualify)?.condition()).transpose()?;
        let order = order.map(|order| self.ordering(order, results)).transpose()?.unwrap_or_default();
        Ok(Finish { qualify: qualify.map(|sql| Value::new(sql, Ty::Bool)), distinct, order })
    }

    /// `rest` has the clauses from `FROM` to `HAVING`.
    fn assemble(&self, mut results: Vec<Field>, rest: &str, mut finish: Finish) -> Result<Rows> {
        if self.context.mode == Mode::Entity {
            for field in &results {
                find(&results, &field.name)?;
            }
        }
        rename(results.iter_mut().map(|field| &mut field.name), std::iter::empty())?;
        let source = if finish.qualify.is_none() && finish.distinct.is_none() {
            rest.to_owned()
        } else {
            self.staged(&mut results, rest, &mut finish)?
        };
        let items: Vec<String> =
            results.iter().map(|field| format!("{} AS {}", field.value.sql, quote(&field.name))).collect();
        let sql = format!("SELECT {}{source}{}", items.join(", "), order_by(&finish.order)?);
        Ok(Rows { sql, columns: results.into_iter().map(|field| (field.name, field.value.ty)).collect() })
    }

    /// Computes every value in a subquery, filters that and removes its duplicates, and gives the `FROM`
    /// clause over it. The values are changed to read the subquery's columns.
    fn staged(&self, results: &mut [Field], rest: &str, finish: &mut Finish) -> Result<String> {
        let (alias, mut computed) = (self.context.alias(), Vec::<String>::new());
        let values = results
            .iter_mut()
            .map(|field| &mut field.value)
            .chain(finish.qualify.iter_mut())
            .chain(finish.distinct.iter_mut().flatten())
            .chain(finish.order.iter_mut().map(|sort| &mut sort.value));
        for value in values {
            let place = computed.iter().position(|sql| *sql == value.sql).unwrap_or(computed.len());
            let sql = std::mem::replace(&mut value.sql, format!("{alias}.c{place}"));
            if place == computed.len() {
                computed.push(sql);
                check_width(computed.len())?;
            }
        }
        let items: Vec<String> = computed.iter().enumerate().map(|(i, sql)| format!("{sql} AS c{i}")).collect();
        let filter = finish.qualify.as_ref().map_or(String::new(), |qualify| format!(" WHERE {}", qualify.sql));
        let source = format!(" FROM (SELECT {}{rest}) AS {alias}{filter}", items.join(", "));
        let Some(distinct) = &finish.distinct else { return Ok(source) };

        let mut keys = distinct.iter().map(Value::key).collect::<Result<Vec<_>>>()?;
        keys.sort();
        keys.dedup();
        let mut shown = results.iter().map(|field| &field.value).chain(finish.order.iter().map(|sort| &sort.value));
        if shown.all(|value| keys.contains(&value.sql)) {
            return Ok(format!(" FROM (SELECT DISTINCT {}{source}) AS {alias}", keys.join(", ")));
        }
        // The query's order picks the row of each group, and Postgres wants the keys before it.
        for sort in &finish.order {
            keys.push(sort.sql()?);
        }
        let (on, order) = (list(distinct), keys.join(", "));
        Ok(format!(" FROM (SELECT DISTINCT ON ({on}) *{source} ORDER BY {order}) AS {alias}"))
    }
}

fn check_clauses(select: &Select) -> Result<()> {
    let clauses = [
        ("a modifier after SELECT", select.select_modifiers.is_some() || select.value_table_mode.is_some()),
        ("TOP", select.top.is_some()),
        ("EXCLUDE without *", select.exclude.is_some()),
        ("INTO", select.into.is_some()),
        ("LATERAL VIEW", !select.lateral_views.is_empty()),
        ("PREWHERE", select.prewhere.is_some()),
        ("CONNECT BY", !select.connect_by.is_empty()),
        ("CLUSTER BY", !select.cluster_by.is_empty()),
        ("DISTRIBUTE BY", !select.distribute_by.is_empty()),
        ("SORT BY", !select.sort_by.is_empty()),
    ];
    clauses.iter().find(|entry| entry.1).map_or(Ok(()), |entry| Err(Error::unsupported(entry.0)))
}

/// The name of an item that has no alias, at a position from 1.
fn default_name(expr: &Expr, position: usize, mode: Mode) -> String {
    if let Some(name) = column_name(expr) {
        return name;
    }
    let call = if let Expr::Function(function) = bare(expr) { Call::read(function).ok() } else { None };
    fit(&match (call, mode) {
        (Some(call), Mode::Entity) if ["count", "sum", "min", "max", "avg"].contains(&call.name.as_str()) => {
            match call.args.first().copied().and_then(column_name) {
                Some(column) => format!("{}_{column}", call.name),
                None => call.name,
            }
        }
        (_, Mode::Entity) => format!("column_{position}"),
        _ => bare(expr).to_string().to_ascii_lowercase().replace("count(*)", "count_star()"),
    })
}

fn column_name(expr: &Expr) -> Option<String> {
    match bare(expr) {
        Expr::Identifier(name) => Some(fold(name)),
        Expr::CompoundIdentifier(path) => path.last().map(fold),
        Expr::CompoundFieldAccess { access_chain, .. } => match access_chain.last()? {
            AccessExpr::Dot(name) => column_name(name),
            AccessExpr::Subscript(_) => None,
        },
        _ => None,
    }
}
