//! Tells the planner how many distinct values a column has. Nothing analyses a foreign table, but
//! the manifest knows enough.

use std::sync::OnceLock;

use nuthatch_model::{Layout, Origin, Type};
use nuthatch_query::{Expr, Table};
use nuthatch_segment::Scalar;
use pgrx::prelude::*;

use super::plan::Relation;

static NEXT: OnceLock<pg_sys::get_relation_stats_hook_type> = OnceLock::new();

pub(super) fn register() {
    // SAFETY: hooks are set in the postmaster, which has one thread.
    unsafe {
        NEXT.get_or_init(|| pg_sys::get_relation_stats_hook);
        pg_sys::get_relation_stats_hook = Some(get_relation_stats);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn get_relation_stats(
    root: *mut pg_sys::PlannerInfo,
    entry: *mut pg_sys::RangeTblEntry,
    column: i16,
    found: *mut pg_sys::VariableStatData,
) -> bool {
    #[pg_guard]
    unsafe extern "C-unwind" fn free(tuple: pg_sys::HeapTuple) {
        // SAFETY: it is the tuple that was made below.
        unsafe { pg_sys::heap_freetuple(tuple) }
    }
    // SAFETY: the tuple has pg_statistic's descriptor. Its fixed columns are zero unless set, and its arrays are null.
    unsafe {
        let rel = (*found).rel.as_ref().filter(|rel| {
            (*entry).relkind as u8 == pg_sys::RELKIND_FOREIGN_TABLE && rel.rtekind == pg_sys::RTEKind::RTE_RELATION
        });
        let Some(distinct) = rel.and_then(Relation::of).and_then(|this| distinct(&this.table, column)) else {
            return NEXT
                .get()
                .copied()
                .flatten()
                .is_some_and(|next| pg_sys::ffi::pg_guard_ffi_boundary(|| next(root, entry, column, found)));
        };
        let catalog = pgrx::PgRelation::with_lock(pg_sys::StatisticRelationId, pg_sys::AccessShareLock as i32);
        let mut values = [pg_sys::Datum::null(); pg_sys::Natts_pg_statistic as usize];
        let mut nulls: [bool; pg_sys::Natts_pg_statistic as usize] =
            std::array::from_fn(|i| i + 1 >= pg_sys::Anum_pg_statistic_stanumbers1 as usize);
        values[pg_sys::Anum_pg_statistic_stadistinct as usize - 1] = (distinct as f32).to_bits().into();
        (*found).statsTuple =
            pg_sys::heap_form_tuple((*catalog.as_ptr()).rd_att, values.as_mut_ptr(), nulls.as_mut_ptr());
        (*found).freefunc = Some(free);
        true
    }
}

fn distinct(table: &Table, column: i16) -> Option<f64> {
    let rows: f64 = table.parts.iter().map(|part| part.rows as f64).sum();
    let field = match table.layout.columns.get(usize::try_from(column).ok()?.checked_sub(1)?)?.origin {
        Origin::Field(field) | Origin::Time { seconds: field } => field,
        Origin::Seq { .. } => return Some(rows),
    };
    let name = &*table.layout.fields[field].name;
    let in_part = |part: &nuthatch_query::Part| {
        let summary = &part.summary.fields[if name == "block_timestamp" { Layout::BLOCK } else { field }];
        let count = match (&summary.range, summary.bloom) {
            (Some((low, high)), _) if low == high => 1.0,
            (_, Some(bloom)) => bloom.distinct(),
            (Some((Scalar::Narrow(low), Scalar::Narrow(high))), _) => high.abs_diff(*low) as f64 + 1.0,
            _ => f64::MAX,
        };
        count.min(part.rows as f64)
    };
    let (sum, most) =
        table.parts.iter().map(in_part).fold((0.0, 0.0_f64), |(sum, most), count| (sum + count, most.max(count)));
    // Values that hardly repeat within a part, and those of blocks, do not repeat between parts.
    let is_new_in_each = sum > rows / 3.0 || field <= Layout::BLOCK_HASH || name == "block_timestamp";
    (table.layout.fields[field].ty != Type::Bool).then_some(if is_new_in_each { sum } else { most })
}

/// Roughly the bytes that a condition reads for each row, so that cheap ones can go first.
pub fn reading_cost(layout: &Layout, condition: &Expr) -> usize {
    let width = |&field: &usize| match layout.fields[field].ty {
        Type::Bool | Type::Integer | Type::Bigint | Type::Time => 1,
        Type::Numeric => 24,
        Type::Fixed(width) => width.into(),
        Type::Bytes | Type::Text | Type::Json => 64,
    };
    Expr::fields([condition]).iter().map(width).sum()
}
