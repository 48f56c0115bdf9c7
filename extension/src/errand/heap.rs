//! A table in a mount's schema that an errand fills. It begins with the implicit columns of an event.

use nuthatch_model::{Layout, Origin};
use nuthatch_query::Cell;

use crate::pg::quote;
use crate::pg::role::Role;
use crate::pg::sql::{self, ddl};
use crate::scan::datum;
use crate::schema::fence::Fence;

/// The rows in one statement.
const CHUNK: usize = 10_000;

pub(super) struct Heap {
    pub name: String,
    pub layout: Layout,
    /// The columns of its primary key.
    pub key: &'static str,
}

impl Heap {
    pub fn create(&self, fence: &Fence) {
        let path = self.path(fence.schema);
        let columns = self.layout.columns.iter().map(|column| format!("{} {}", quote(&column.name), column.ty.sql()));
        ddl(&format!("CREATE TABLE {path} ({}, PRIMARY KEY ({}))", columns.collect::<Vec<_>>().join(", "), self.key));
        // A reorg deletes by block.
        if !self.key.starts_with("block_number") {
            ddl(&format!("CREATE INDEX ON {path} (block_number)"));
        }
        crate::entity::adopt(fence, &self.name);
    }

    /// Each as `table.column`.
    pub fn hex_columns(&self) -> Vec<String> {
        let hex = self.layout.columns.iter().filter(|column| column.ty.is_hex());
        hex.map(|column| format!("{}.{}", self.name, column.name)).collect()
    }

    /// `cell` takes a row and a field of the layout.
    pub fn insert<'v>(&self, schema: &str, rows: usize, cell: impl Fn(usize, usize) -> Cell<'v>) {
        let Layout { fields, columns } = &self.layout;
        let names: Vec<_> = columns.iter().map(|column| quote(&column.name)).collect();
        let values = columns.iter().map(|column| match column.origin {
            Origin::Field(field) => format!("f{field}"),
            Origin::Time { seconds } => format!("to_timestamp(f{seconds})"),
            Origin::Seq { log_index } => format!("(f{} << 20) + f{log_index}", Layout::BLOCK),
        });
        let (arrays, aliases): (Vec<_>, Vec<_>) =
            (0..fields.len()).map(|field| (format!("${}", field + 1), format!("f{field}"))).unzip();
        let statement = format!(
            "INSERT INTO {} ({}) SELECT {} FROM unnest({}) AS new ({})",
            self.path(schema),
            names.join(", "),
            values.collect::<Vec<_>>().join(", "),
            arrays.join(", "),
            aliases.join(", ")
        );
        Role::owner().run(None, || {
            for first in (0..rows).step_by(CHUNK) {
                let column = |at: usize| {
                    datum::array(
                        fields[at].ty,
                        datum::oid(fields[at].ty),
                        (first..rows.min(first + CHUNK)).map(|row| cell(row, at)),
                    )
                };
                sql::run(&statement, || (0..fields.len()).map(column).collect(), |_| ());
            }
        });
    }

    fn path(&self, schema: &str) -> String {
        format!("{}.{}", quote(schema), quote(&self.name))
    }
}
