//! Writes a circuit's changes to its entity's table.

use nuthatch_entity::{Changes, Row};
use nuthatch_model::Type;
use nuthatch_query::Value;
use pgrx::pg_sys;

use super::Definition;
use crate::error::{CORRUPTED, OVER_LIMIT, error};
use crate::pg::sql;
use crate::pg::{quote, role};
use crate::scan::datum;

/// The rows in one statement.
const CHUNK: usize = 4_000;

pub(super) struct Table<'e> {
    /// Quoted, with its schema.
    pub path: &'e str,
    pub definition: &'e Definition,
}

impl Table<'_> {
    /// Returns how many rows the table has afterwards. Postgres finds a duplicate or NULL key, and names it.
    pub fn write(&self, changes: Changes, rows: i64, max_rows: i64) -> i64 {
        let (Definition { columns, key, .. }, Changes { removed, updated, inserted }) = (self.definition, changes);
        let rows = rows + inserted.len() as i64 - removed.len() as i64;
        if let Some(row) = inserted.last().filter(|_| rows > max_rows) {
            error(OVER_LIMIT, format!("{} takes it past its max_rows of {max_rows}", row.describe())).raise();
        }

        let (path, all) = (self.path, (0..columns.len()).collect::<Vec<_>>());
        let insert =
            format!("INSERT INTO {path} ({}) SELECT * FROM unnest({})", self.names(&all), parameters(all.len()));
        let update = format!(
            "{insert} ON CONFLICT ({}) DO UPDATE SET {}",
            self.names(key),
            self.list(&all, |name| format!("{name} = excluded.{name}"), ", ")
        );
        let delete = format!(
            "DELETE FROM {path} WHERE ctid = ANY (ARRAY(SELECT (SELECT ctid FROM {path} t WHERE {}) FROM unnest({}) AS gone ({})))",
            self.list(key, |name| format!("t.{name} = gone.{name}"), " AND "),
            parameters(key.len()),
            self.names(key),
        );
        // The plan is kept while the table grows, so it must go through the index whatever the statistics say.
        role::set(c"enable_seqscan", "off", pg_sys::GucAction::GUC_ACTION_SAVE);
        for (statement, positions, rows) in [(delete, key, removed), (update, &all, updated), (insert, &all, inserted)]
        {
            rows.chunks(CHUNK).for_each(|chunk| self.run(&statement, positions, chunk));
        }
        rows
    }

    /// Runs a statement that changes each of some rows, with an array for each of some columns.
    fn run(&self, statement: &str, columns: &[usize], rows: &[Row]) {
        let values: Vec<Value> = rows.iter().flat_map(Row::values).collect();
        let of = |&column: &usize| {
            let element = self.definition.columns[column].1.into();
            let cells = values[column..].iter().step_by(self.definition.columns.len()).map(Into::into);
            datum::array(written_as(element), element, cells)
        };
        if sql::run(statement, || columns.iter().map(of).collect(), |_| ()).0 != rows.len() as u64 {
            error(CORRUPTED, "something else has changed its table").raise();
        }
    }

    fn names(&self, columns: &[usize]) -> String {
        self.list(columns, |name| name, ", ")
    }

    fn list(&self, columns: &[usize], each: impl Fn(String) -> String, between: &str) -> String {
        columns.iter().map(|&at| each(quote(&self.definition.columns[at].0))).collect::<Vec<_>>().join(between)
    }
}

fn parameters(count: usize) -> String {
    (1..=count).map(|number| format!("${number}")).collect::<Vec<_>>().join(", ")
}

fn written_as(ty: pg_sys::Oid) -> Type {
    match ty {
        pg_sys::NUMERICOID => Type::Numeric,
        pg_sys::JSONBOID => Type::Json,
        pg_sys::TEXTOID | pg_sys::VARCHAROID => Type::Text,
        // Dates and times are integers too.
        _ => Type::Bigint,
    }
}
