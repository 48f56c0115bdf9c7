//! Finds the answers to calls among the rows that other call tables have stored.

use std::collections::HashMap;

use nuthatch_model::{Layout, Returned, StateCall};
use nuthatch_query::{Cell, Comparison, Expr, Value};

use crate::catalog::feeds;
use crate::catalog::health::Health;
use crate::pg::sql::sql;
use crate::pg::{self, Snapshot};
use crate::scan::{host, manifest};

/// The feeds of a chain that hold calls.
pub(super) fn feeds(chain: i64) -> Vec<i64> {
    let all = sql!("SELECT id FROM nuthatch.feed WHERE chain_id = $1 AND is_calls", chain => |row| row.get(c"id"));
    // A lone table cannot have what it is asking for.
    if all.len() > 1 { all } else { Vec::new() }
}

/// `calls` are in block order. Only final rows are trusted, and a table that cannot be read is passed over.
pub(super) fn find(chain: i64, stored: &[i64], calls: Vec<StateCall>) -> Vec<(StateCall, Returned)> {
    let (first, last) = (calls[0].block.number, calls[calls.len() - 1].block.number);
    let mut wanted: HashMap<_, _> =
        calls.into_iter().map(|call| (call.content_address(chain).to_vec(), call)).collect();
    let mut found = Vec::new();
    for &feed in stored {
        let _ = pg::attempt(|| {
            Snapshot::latest(|snapshot| {
                let layout = feeds::layout(snapshot, feed);
                let field = |name| {
                    Expr::Field(layout.fields.iter().position(|field| field.name == name).expect("a call has it"))
                };
                let outputs = ["content_address", "block_hash", "reverted", "result"].map(field).into();
                let from =
                    Expr::compare(Comparison::Ge, Expr::Field(Layout::BLOCK), Expr::Const(Value::Int(first.into())));
                let table = manifest::table(
                    snapshot,
                    feed,
                    layout,
                    first..=last.min(Health::of_cursor(snapshot, chain).confirmed),
                );
                host::read(snapshot, &table, vec![from], outputs, |batch| {
                    for row in 0..batch.rows {
                        let [Cell::Bytes(address), Cell::Bytes(hash), reverted, result] =
                            [0, 1, 2, 3].map(|at| batch.columns[at].cell(row))
                        else {
                            continue;
                        };
                        let returned = || match (reverted, result) {
                            (Cell::Bool(true), _) => Returned::Reverted,
                            (_, Cell::Bytes(data)) => Returned::Data(data.to_vec()),
                            _ => Returned::Oversized,
                        };
                        found.extend(
                            wanted
                                .remove(address)
                                .filter(|call| call.block.hash == *hash)
                                .map(|call| (call, returned())),
                        );
                    }
                });
            })
        });
    }
    found
}
