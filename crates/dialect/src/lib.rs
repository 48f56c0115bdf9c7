//! Translates DuckDB's SQL, written for standalone Nuthatch's tables, into Postgres's over ours.
//!
//! No input is passed through: every name is resolved, every expression is typed, and the output is
//! written anew. What has no translation with the same meaning is refused. The output names relations
//! without a schema, and calls the functions of `sql/install/dialect.sql`.

mod aggregate;
mod cast;
mod expr;
mod from;
mod function;
mod nested;
mod operator;
mod parse;
mod query;
mod scope;
mod select;
mod table;
mod time;
mod value;

use std::collections::HashMap;
use std::fmt;

use sqlparser::ast::{self, CreateTableOptions, CreateView};

use crate::query::{Rows, rename};
use crate::scope::{Context, Mode, fold, quote, single};
use crate::table::Table;
use crate::value::{Ty, Value};

/// A table or an entity, under its names in Postgres.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub name: String,
    pub columns: Vec<Column>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub ty: nuthatch_model::Type,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// `block_number` and the like.
    Implicit,
    /// Text in the standalone, where integers of over 64 bits have `_dec` and `_overflow` beside them.
    Parameter { has_companions: bool },
    /// An entity's column, typed as it is.
    Computed,
}

/// A `CREATE VIEW` for Postgres, and the line on which its original begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Statement {
    pub line: usize,
    pub sql: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// From 1.
    pub line: usize,
    pub problem: String,
    pub remedy: String,
}

type Result<T, E = Error> = std::result::Result<T, E>;

pub struct Translator {
    tables: HashMap<String, Table>,
}

impl Translator {
    pub fn new(tables: Vec<Relation>) -> Self {
        let mut translator = Self { tables: HashMap::new() };
        for relation in tables {
            translator.add(relation);
        }
        translator
    }

    pub fn add(&mut self, relation: Relation) {
        self.tables.insert(relation.name, Table::stored(relation.columns));
    }

    /// Translates a file of `CREATE VIEW` statements, whose views later SQL can then read.
    pub fn views(&mut self, file: &str) -> Result<Vec<Statement>, Error> {
        let (mut statements, mut spent) = (Vec::new(), 0);
        for (line, statement) in parse::statements(file)? {
            let ast::Statement::CreateView(view) = &statement else {
                return Err(Error::new("only CREATE VIEW is allowed here", "Remove the statement.").at(line));
            };
            let context = Context::new(&self.tables, Mode::View, line, spent);
            let rows = context.translate(&view.query)?;
            spent = context.spent();
            statements.extend(self.define(view, rows).map_err(|e| e.at(line))?.map(|sql| Statement { line, sql }));
        }
        Ok(statements)
    }

    /// Translates a check or a named query. What is text in the standalone is returned as text.
    pub fn query(&self, sql: &str) -> Result<String, Error> {
        let rows = self.select(sql, Mode::Query)?;
        let is_spelled = |ty: &Ty| matches!(ty, Ty::IntegerText | Ty::HugeText | Ty::BoolText);
        let types: Vec<Ty> =
            rows.columns.iter().map(|(_, ty)| if is_spelled(ty) { Ty::Text } else { ty.clone() }).collect();
        rows.retyped(&types, "q", Value::convert).map_err(|error| error.at(1))
    }

    /// Translates an entity, in which parameters are numbers and booleans, and nothing is a `DOUBLE`.
    pub fn entity(&self, sql: &str) -> Result<String, Error> {
        Ok(self.select(sql, Mode::Entity)?.sql)
    }

    fn select(&self, sql: &str, mode: Mode) -> Result<Rows> {
        match &parse::statements(sql)?[..] {
            [(line, ast::Statement::Query(query))] => Context::new(&self.tables, mode, *line, 0).translate(query),
            others => Err(Error::new("exactly one SELECT is needed here", "Remove any other statement.")
                .at(others.last().map_or(1, |last| last.0))),
        }
    }

    /// Remembers a view and gives its statement, unless `IF NOT EXISTS` passes it over.
    fn define(&mut self, view: &CreateView, mut rows: Rows) -> Result<Option<String>> {
        let has_options = !matches!(view.options, CreateTableOptions::None)
            || !view.cluster_by.is_empty()
            || view.columns.iter().any(|column| column.data_type.is_some() || column.options.is_some());
        if view.materialized || view.temporary || view.secure || view.or_alter || has_options {
            let remedy = "Write CREATE VIEW name AS SELECT ...";
            return Err(Error::new("a view cannot be temporary, be materialized or have options", remedy));
        }
        let name = fold(single(&view.name)?);
        rename(rows.columns.iter_mut().map(|column| &mut column.0), view.columns.iter().map(|column| &column.name))?;
        let table = Table::view(&rows.columns);
        let verb = match self.tables.get(&name) {
            None => "CREATE",
            Some(_) if view.if_not_exists => return Ok(None),
            // Views that read it were translated for the columns that it had.
            Some(old) if view.or_replace && *old == table => "CREATE OR REPLACE",
            Some(_) => {
                let remedy = "Rename the view. OR REPLACE works only on a view with the same columns.";
                return Err(Error::new(format!("relation {name:?} already exists"), remedy));
            }
        };
        let sql = format!("{verb} VIEW {} ({}) AS {}", quote(&name), rows.names(), rows.sql);
        self.tables.insert(name, table);
        Ok(Some(sql))
    }
}

impl Error {
    /// Whoever knows the line adds it with [`Error::at`].
    fn new(problem: impl Into<String>, remedy: &str) -> Self {
        Self { line: 0, problem: problem.into(), remedy: remedy.to_owned() }
    }

    fn unsupported(construct: impl fmt::Display) -> Self {
        let construct = construct.to_string();
        let dots = if construct.chars().count() > 100 { "..." } else { "" };
        Self::new(
            format!("cannot translate {construct:.100}{dots}"),
            "Write it another way, or write the nest's SQL for Postgres and add dialect = \"postgres\" under [nest].",
        )
    }

    fn limit(what: &str, most: usize) -> Self {
        Self::new(format!("the SQL has more than {most} {what}"), "Split it into several views or files.")
    }

    fn at(self, line: usize) -> Self {
        Self { line, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.problem)
    }
}

impl std::error::Error for Error {}
