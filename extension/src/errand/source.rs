//! Reads the stored rows that an errand follows, a few whole blocks at a time.

use std::sync::atomic::AtomicUsize;

use nuthatch_model::{Block, Layout, Rows};
use nuthatch_query::{Cell, Comparison, Expr, Scan, Value, Vector};

use crate::catalog::feeds::Stored;
use crate::pg::Snapshot;
use crate::scan::host::{self, Backend};
use crate::scan::manifest;

/// The first rows of a range of blocks.
pub(super) struct Window {
    /// The block's number, and then the fields that were asked for.
    pub columns: Vec<Vector>,
    /// How many rows of the columns belong to it.
    pub rows: usize,
    /// It has every row up to this block.
    pub through: Block,
}

#[derive(Clone, Copy)]
pub(super) struct Source<'l> {
    pub feed: i64,
    pub layout: &'l Layout,
}

impl Source<'_> {
    /// The rows after a block, to the end of the block that brings them to `most`. They come from one
    /// stored file, which bounds their size. `None` if there are none up to `goal`.
    pub fn window(self, after: Block, goal: Block, most: usize, fields: &[usize]) -> Option<Window> {
        if after >= goal {
            return None;
        }
        let batch = Snapshot::latest(|snapshot| {
            let table = manifest::table(snapshot, self.feed, self.layout.clone().into(), after + 1..=goal);
            let is_new =
                Expr::compare(Comparison::Gt, Expr::Field(Layout::BLOCK), Expr::Const(Value::Int(after.into())));
            let outputs = [Layout::BLOCK].iter().chain(fields).map(|&field| Expr::Field(field)).collect();
            let mut scan = Scan::new(&table, vec![is_new], outputs, None);
            let (backend, claims) = (Backend::new(snapshot, true), AtomicUsize::new(0));
            let next = || scan.next(&table, &backend, &claims).unwrap_or_else(|cause| host::failed(cause));
            std::iter::from_fn(next).find(|batch| batch.rows > 0)
        })?;
        let (blocks, least) = (&batch.columns[0], most.clamp(1, batch.rows));
        let through = number(blocks.cell(least - 1));
        let rows = (least..batch.rows).find(|&row| number(blocks.cell(row)) > through).unwrap_or(batch.rows);
        Some(Window { columns: batch.columns, rows, through })
    }

    /// Whole rows, as a handler takes them.
    pub fn rows(self, after: Block, through: Block) -> Option<Rows> {
        let files = Stored::above(self.feed, after).into_iter().take_while(|file| file.first_block <= through);
        let parts = files.filter_map(|file| {
            let rows =
                file.rows(self.feed, self.layout).unwrap_or_else(|cause| host::damaged(file.first_block, &cause));
            rows.split(after).1?.split(through).0
        });
        Rows::concat(&parts.collect::<Vec<_>>())
    }
}

pub(super) fn number(cell: Cell<'_>) -> i64 {
    match cell {
        Cell::Int(number) => number as i64,
        _ => unreachable!("a block's number is an integer"),
    }
}
