//! The rows behind the `undecoded` view. They are stored as any feed's are, but have no table.

use nuthatch_query::Expr;
use pgrx::prelude::*;

use super::datum::{Writer, oid};
use super::host;
use crate::catalog::feeds;
use crate::catalog::health::Health;
use crate::error::{INVALID, error};
use crate::pg::{self, Key, Snapshot, node};

#[pg_extern]
fn undecoded_logs(schema: &str, table: &str, call: pg_sys::FunctionCallInfo) {
    // SAFETY: the function is declared to return a set, and the columns that its caller has
    // declared are checked before any value is stored.
    Snapshot::current(|snapshot| unsafe {
        pg_sys::InitMaterializedSRF(call, pg_sys::MAT_SRF_USE_EXPECTED_DESC);
        let result = &*(*call).resultinfo.cast::<pg_sys::ReturnSetInfo>();
        let bound = |row: &pg::Row| Some((row.get::<String>(c"nid"), row.optional(c"undecoded_feed")?));
        let Some((nid, feed)) = snapshot.find("mount_table", &[Key::Text(schema), Key::Text(table)], bound).flatten()
        else {
            return;
        };
        if pg_sys::pg_class_aclcheck(pg::relation(schema, table), pg_sys::GetUserId(), pg_sys::ACL_SELECT as _)
            != pg_sys::AclResult::ACLCHECK_OK
        {
            return;
        }
        let (layout, declared) = (feeds::layout(snapshot, feed), pgrx::PgTupleDesc::from_pg_unchecked(result.setDesc));
        if !declared.iter().map(|column| column.atttypid).eq(layout.columns.iter().map(|column| oid(column.ty))) {
            error(INVALID, "these are not undecoded logs").hint("Read the view nuthatch.undecoded.").raise();
        }
        let mut writers: Vec<_> = layout.columns.iter().map(|column| Writer::new(column.ty)).collect();
        let outputs = layout.columns.iter().map(|column| Expr::column(column.origin)).collect();
        let table =
            super::manifest::table(snapshot, feed, layout, 0..=Health::of_mount(snapshot, schema, &nid).indexed);
        host::read(snapshot, &table, Vec::new(), outputs, |batch| {
            for row in 0..batch.rows {
                node::scratch(|| {
                    let cells =
                        batch.columns.iter().zip(&mut writers).map(|(column, writer)| writer.write(column.cell(row)));
                    let (mut values, mut nulls): (Vec<_>, Vec<_>) =
                        cells.map(|value| (value.unwrap_or(pg_sys::Datum::null()), value.is_none())).unzip();
                    pg_sys::tuplestore_putvalues(
                        result.setResult,
                        result.setDesc,
                        values.as_mut_ptr(),
                        nulls.as_mut_ptr(),
                    );
                });
            }
        });
    });
}
