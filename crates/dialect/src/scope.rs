//! Resolves names as DuckDB does, and holds the state of one translation.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use nuthatch_nest::names::fit;
use sqlparser::ast::{Ident, NamedWindowDefinition, ObjectName, ObjectNamePart, Query};
use sqlparser::tokenizer::Span;

use crate::cast::OnError;
use crate::query::Rows;
use crate::table::Table;
use crate::value::{Ty, Value};
use crate::{Error, Result};

/// Bounds time and memory, in bytes written. Aliases and casts repeat their operands, so the output
/// could otherwise grow exponentially. An expression counts once for each level that it is part of.
const MAX_WRITTEN_BYTES: usize = 32 << 20;
/// What Postgres allows in a view.
const MAX_COLUMNS: usize = 1_600;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    View,
    Query,
    Entity,
}

pub struct Context<'a> {
    pub tables: &'a HashMap<String, Table>,
    pub mode: Mode,
    /// Of what was read last, which is where an error is reported.
    line: Cell<usize>,
    aliases: Cell<usize>,
    spent: Cell<usize>,
}

impl<'a> Context<'a> {
    pub fn new(tables: &'a HashMap<String, Table>, mode: Mode, line: usize, spent: usize) -> Self {
        Self { tables, mode, line: Cell::new(line), aliases: Cell::new(0), spent: Cell::new(spent) }
    }

    pub fn translate(&self, query: &Query) -> Result<Rows> {
        let first = self.line.get();
        let rows = Scope::new(self, None).query(query).map_err(|error| error.at(self.line.get()))?;
        if let Some((name, _)) = rows.columns.iter().find(|(_, ty)| matches!(ty, Ty::Nested(_))) {
            let problem = format!("cannot translate the list or struct in result column {name:?}");
            return Err(Error::new(problem, "Unnest it, or select its fields.").at(first));
        }
        Ok(rows)
    }

    pub fn reach(&self, span: Span) {
        if span.start.line > 0 {
            self.line.set(span.start.line as usize);
        }
    }

    /// A table alias that nothing else has, so that SQL keeps its meaning wherever it is copied.
    pub fn alias(&self) -> String {
        self.aliases.set(self.aliases.get() + 1);
        format!("t{}", self.aliases.get())
    }

    /// Counts a copy of a value. The shape of a list or struct can be far larger than its SQL.
    pub fn hold(&self, value: &Value) -> Result<()> {
        self.spend(value.sql.len() + if matches!(value.ty, Ty::Nested(_)) { 4_096 } else { 64 })
    }

    pub fn spend(&self, bytes: usize) -> Result<()> {
        self.spent.set(self.spent.get() + bytes);
        if self.spent.get() > MAX_WRITTEN_BYTES {
            return Err(Error::limit("bytes when it is written out", MAX_WRITTEN_BYTES));
        }
        Ok(())
    }

    pub fn spent(&self) -> usize {
        self.spent.get()
    }
}

/// What an expression contains.
#[derive(Clone, Copy, Default)]
pub struct Uses {
    pub column: bool,
    pub aggregate: bool,
    pub window: bool,
}

/// A named value: a column of a relation, or an item of a select list.
#[derive(Clone)]
pub struct Field {
    pub name: String,
    pub value: Value,
    pub uses: Uses,
}

impl Field {
    pub fn column(name: String, value: Value) -> Self {
        Self { name, value, uses: Uses { column: true, ..Uses::default() } }
    }
}

/// The names that one level of a query adds.
pub struct Scope<'a> {
    pub context: &'a Context<'a>,
    parent: Option<&'a Scope<'a>>,
    pub ctes: Vec<(String, Table)>,
    /// The items of `FROM`, for qualified names.
    pub sources: Vec<(String, Vec<Field>)>,
    /// What `*` stands for, and what a bare name finds.
    pub columns: Vec<Field>,
    /// The items of the select list so far that have an alias.
    pub aliases: Vec<Field>,
    pub windows: &'a [NamedWindowDefinition],
    pub group_keys: Vec<String>,
    /// In `HAVING`, outside aggregates, an alias hides a column that is not a group key.
    pub is_having: Cell<bool>,
    /// What has been met since this was last taken.
    pub uses: Cell<Uses>,
    pub on_error: Cell<OnError>,
    /// While the select list is read: an alias, and the set functions that move to `FROM` under it.
    pub unnests: RefCell<Option<(String, Vec<String>)>>,
}

impl<'a> Scope<'a> {
    fn new(context: &'a Context<'a>, parent: Option<&'a Scope<'a>>) -> Self {
        Self {
            context,
            parent,
            ctes: Vec::new(),
            sources: Vec::new(),
            columns: Vec::new(),
            aliases: Vec::new(),
            windows: &[],
            group_keys: Vec::new(),
            is_having: Cell::new(false),
            uses: Cell::default(),
            on_error: Cell::new(OnError::Raise),
            unnests: RefCell::new(None),
        }
    }

    pub fn child(&self) -> Scope<'_> {
        Scope::new(self.context, Some(self))
    }

    pub fn note(&self, uses: Uses) {
        let old = self.uses.get();
        self.uses.set(Uses {
            column: old.column || uses.column,
            aggregate: old.aggregate || uses.aggregate,
            window: old.window || uses.window,
        });
    }

    /// Makes an item of `FROM` visible.
    pub fn show(&mut self, name: String, fields: Vec<Field>) -> Result<()> {
        for field in &fields {
            self.context.hold(&field.value)?;
        }
        self.columns.extend(fields.iter().cloned());
        self.sources.push((name, fields));
        Ok(())
    }

    pub fn table(&self, name: &str) -> Result<&Table> {
        match (self.ctes.iter().rfind(|cte| cte.0 == name), self.parent) {
            (Some((_, table)), _) => Ok(table),
            (None, Some(parent)) => parent.table(name),
            (None, None) => self.context.tables.get(name).ok_or_else(|| {
                let remedy = "Name one of the nest's tables, or a view that is defined earlier.";
                Error::new(format!("relation {name:?} does not exist"), remedy)
            }),
        }
    }

    pub fn source(&self, name: &str) -> Result<Option<&[Field]>> {
        Ok(only(self.sources.iter().filter(|source| source.0 == name), name)?.map(|source| source.1.as_slice()))
    }

    /// A column or alias, perhaps after its table and before the fields of a struct.
    pub fn resolve(&self, path: &[Ident]) -> Result<Value> {
        let names: Vec<String> = path.iter().map(fold).collect();
        if let Some(first) = path.first() {
            self.context.reach(first.span);
        }
        for (level, scope) in std::iter::successors(Some(self), |scope| scope.parent).enumerate() {
            self.context.spend((scope.columns.len() + scope.sources.len() + scope.aliases.len()) / 8)?;
            let Some((field, taken)) = scope.local(&names)? else { continue };
            if level > 0 && (field.uses.aggregate || field.uses.window) {
                return Err(Error::unsupported(format!("the outer query's aggregate {:?} in a subquery", field.name)));
            }
            scope.note(field.uses);
            return path[taken..].iter().try_fold(field.value.clone(), |value, name| value.member(&name.value));
        }
        let remedy = "Name a column that the standalone's table has, or an alias that is defined earlier.";
        Err(Error::new(format!("column {:?} does not exist", names.join(".")), remedy))
    }

    /// The field that a path begins with, and how many of its names that took.
    fn local(&self, names: &[String]) -> Result<Option<(&Field, usize)>> {
        if let [table, column, ..] = names
            && let Some(fields) = self.source(table)?
            && let Some(field) = find(fields, column)?
        {
            return Ok(Some((field, 2)));
        }
        let Some(name) = names.first() else { return Ok(None) };
        let field = match find(&self.columns, name)? {
            Some(column) if !self.is_having.get() || self.group_keys.contains(&column.value.sql) => Some(column),
            column => find(&self.aliases, name)?.or(column),
        };
        Ok(field.map(|field| (field, 1)))
    }
}

pub fn find<'f>(fields: &'f [Field], name: &str) -> Result<Option<&'f Field>> {
    only(fields.iter().filter(|field| field.name == name), name)
}

fn only<T>(mut found: impl Iterator<Item = T>, name: &str) -> Result<Option<T>> {
    match (found.next(), found.next()) {
        (first, None) => Ok(first),
        _ => Err(Error::new(format!("name {name:?} is ambiguous"), "Qualify it, or use distinct aliases.")),
    }
}

pub fn check_width(columns: usize) -> Result<()> {
    if columns > MAX_COLUMNS { Err(Error::limit("columns or keys in a query", MAX_COLUMNS)) } else { Ok(()) }
}

/// A name as it is here. Quotes make no difference in DuckDB.
pub fn fold(name: &Ident) -> String {
    let name = name.value.to_ascii_lowercase();
    // A companion is named after its column's name here, which may have been shortened.
    let companion = |suffix: &str| name.strip_suffix(suffix).map(|column| fit(column) + suffix);
    fit(companion("_dec").or_else(|| companion("_overflow")).as_deref().unwrap_or(&name))
}

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn single(name: &ObjectName) -> Result<&Ident> {
    match &name.0[..] {
        [ObjectNamePart::Identifier(name)] => Ok(name),
        _ => Err(Error::unsupported(format!("the qualified name {name}"))),
    }
}
