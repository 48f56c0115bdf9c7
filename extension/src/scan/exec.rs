//! Runs the scan of one table, under the executor's snapshot.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nuthatch_model::Block;
use nuthatch_query::{Batch, Counters, Expr, Limit, Scan, Table};
use pgrx::prelude::*;

use super::binding::Binding;
use super::datum::Writer;
use super::host::{self, Backend};
use super::plan::Plan;
use super::private::{self, Params, attach, thaw};
use crate::pg::Snapshot;

struct State {
    plan: Plan,
    params: Params,
    binding: Binding,
    through: Block,
    host: Backend,
    is_parallel: bool,
    writers: Vec<Writer>,
    /// Read when the first row is asked for, and kept for rescans.
    table: Option<Table>,
    /// The table has only its first segment so far. A query that stops early never lists the rest.
    is_head: bool,
    scan: Option<Scan>,
    batch: Batch,
    row: usize,
    own_claims: AtomicUsize,
    shared_claims: *const AtomicUsize,
}

/// # Safety
/// `begin_foreign_scan` has run for the node.
unsafe fn state<'s>(node: *mut pg_sys::ForeignScanState) -> Option<&'s mut State> {
    // SAFETY: the caller's promise. The state lives as long as the query's memory.
    unsafe { (*node).fdw_state.cast::<State>().as_mut() }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin_foreign_scan(node: *mut pg_sys::ForeignScanState, flags: i32) {
    if flags & pg_sys::EXEC_FLAG_EXPLAIN_ONLY as i32 != 0 {
        return;
    }
    // SAFETY: the executor has set the node up, and keeps its snapshot until the query ends.
    unsafe {
        let (scan, slot) = (&*(*node).ss.ps.plan.cast::<pg_sys::ForeignScan>(), (*node).ss.ss_ScanTupleSlot);
        let snapshot = Snapshot::new((*(*node).ss.ps.state).es_snapshot);
        let plan = thaw::<Plan>(&scan.fdw_private);
        let binding = Binding::planned(snapshot, (*(*node).ss.ss_currentRelation).rd_id, plan.shape);
        (*slot).tts_isnull.write_bytes(1, binding.layout.columns.len());
        (*node).fdw_state = attach(State {
            params: Params::new(&scan.fdw_exprs, &plan.readings, node.cast()),
            through: binding.check(snapshot),
            host: Backend::new(snapshot, pg_sys::ParallelWorkerNumber >= 0),
            is_parallel: scan.scan.plan.parallel_aware,
            writers: plan.columns.iter().map(|&column| Writer::new(binding.layout.columns[column].ty)).collect(),
            plan,
            binding,
            table: None,
            is_head: false,
            scan: None,
            batch: Batch { rows: 0, columns: Vec::new() },
            row: 0,
            own_claims: AtomicUsize::new(0),
            shared_claims: std::ptr::null(),
        });
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn iterate_foreign_scan(
    node: *mut pg_sys::ForeignScanState,
) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: the scan has begun, and the binding has checked the types of the slot's columns.
    unsafe {
        let (state, slot) = (state(node).expect("the scan has begun"), (*node).ss.ss_ScanTupleSlot);
        if state.row == state.batch.rows && !state.advance() {
            private::clear(slot);
            return slot;
        }
        let cells = state.batch.columns.iter().map(|column| column.cell(state.row));
        private::store(
            slot,
            state
                .plan
                .columns
                .iter()
                .copied()
                .zip(cells.zip(&mut state.writers).map(|(cell, writer)| writer.write(cell))),
        );
        state.row += 1;
        slot
    }
}

impl State {
    #[cold]
    fn advance(&mut self) -> bool {
        let (snapshot, through) = (self.host.snapshot, self.through);
        let table = self.table.get_or_insert_with(|| {
            let is_in_order = !self.is_parallel && !Limit::is_ordered(self.plan.limit.as_ref());
            let head = is_in_order.then(|| self.binding.head(snapshot, through)).flatten();
            self.is_head = head.is_some();
            head.unwrap_or_else(|| self.binding.table(snapshot, through))
        });
        let scan = self.scan.get_or_insert_with(|| {
            let params = self.params.values();
            let outputs =
                self.plan.columns.iter().map(|&column| Expr::column(table.layout.columns[column].origin)).collect();
            let limit = self
                .plan
                .limit
                .clone()
                .map(|limit| Limit { key: limit.key.map(|(key, order)| (key.bind(&params), order)), ..limit });
            Scan::new(table, self.plan.filter.iter().map(|term| term.bind(&params)).collect(), outputs, limit)
                .in_slices()
        });
        // SAFETY: the shared counter is forgotten before its memory goes.
        let claims = unsafe { self.shared_claims.as_ref() }.unwrap_or(&self.own_claims);
        loop {
            match scan.next(table, &self.host, claims).unwrap_or_else(|cause| host::failed(cause)) {
                None if std::mem::take(&mut self.is_head) => {
                    table.parts = self.binding.table(snapshot, through).parts;
                    scan.resume(table, 1, claims);
                }
                batch => return batch.map(|batch| (self.batch, self.row) = (batch, 0)).is_some(),
            }
        }
    }

    fn share(&mut self, claims: *mut c_void) {
        (self.shared_claims, self.host.is_shared) = (claims.cast(), true);
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn rescan_foreign_scan(node: *mut pg_sys::ForeignScanState) {
    // SAFETY: the executor calls this between begin and end.
    if let Some(state) = unsafe { state(node) } {
        (state.scan, state.row, state.own_claims) = (None, state.batch.rows, AtomicUsize::new(0));
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn end_foreign_scan(_node: *mut pg_sys::ForeignScanState) {}

#[pg_guard]
pub unsafe extern "C-unwind" fn estimate_dsm_foreign_scan(
    _node: *mut pg_sys::ForeignScanState,
    _context: *mut pg_sys::ParallelContext,
) -> usize {
    size_of::<AtomicUsize>()
}

/// Every process reads the manifest under the same snapshot, so all they share is a counter.
#[pg_guard]
pub unsafe extern "C-unwind" fn initialize_dsm_foreign_scan(
    node: *mut pg_sys::ForeignScanState,
    _context: *mut pg_sys::ParallelContext,
    shared: *mut c_void,
) {
    // SAFETY: the memory has the size that was asked for, and no worker runs yet.
    unsafe {
        shared.cast::<AtomicUsize>().write(AtomicUsize::new(0));
        state(node).expect("the scan has begun").share(shared);
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn initialize_worker_foreign_scan(
    node: *mut pg_sys::ForeignScanState,
    _toc: *mut pg_sys::shm_toc,
    shared: *mut c_void,
) {
    // SAFETY: the leader has set the memory up.
    unsafe { state(node) }.expect("the scan has begun").share(shared);
}

#[pg_guard]
pub unsafe extern "C-unwind" fn shutdown_foreign_scan(node: *mut pg_sys::ForeignScanState) {
    // SAFETY: the executor calls this before it releases shared memory.
    if let Some(state) = unsafe { state(node) }.filter(|state| !state.shared_claims.is_null()) {
        (state.shared_claims, state.own_claims) = (std::ptr::null(), AtomicUsize::new(usize::MAX / 2));
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn explain_foreign_scan(
    node: *mut pg_sys::ForeignScanState,
    out: *mut pg_sys::ExplainState,
) {
    // SAFETY: the executor passes a scan of ours, whose plan holds expressions over its relation.
    unsafe {
        let scan = &*(*node).ss.ps.plan.cast::<pg_sys::ForeignScan>();
        if !scan.fdw_recheck_quals.is_null() {
            let context =
                pg_sys::set_deparse_context_plan((*out).deparse_cxt, (*node).ss.ps.plan, std::ptr::null_mut());
            let filter = pg_sys::deparse_expression(
                pg_sys::make_ands_explicit(scan.fdw_recheck_quals).cast(),
                context,
                false,
                false,
            );
            pg_sys::ExplainPropertyText(c"Pushed Filter".as_ptr(), filter, out);
        }
        if let Some(limit) = thaw::<Plan>(&scan.fdw_private).limit {
            explain_number(c"Pushed Limit", limit.rows as u64, out);
        }
        if let Some(table) = state(node).and_then(|state| state.table.as_ref()) {
            explain_counters(&[&table.counters], out);
        }
    }
}

/// # Safety
/// `out` is what Postgres passed to an explain callback.
pub unsafe fn explain_number(label: &CStr, number: u64, out: *mut pg_sys::ExplainState) {
    // SAFETY: the caller's promise.
    unsafe { pg_sys::ExplainPropertyInteger(label.as_ptr(), std::ptr::null(), number as i64, out) };
}

/// # Safety
/// As for [`explain_number`].
pub unsafe fn explain_counters(tables: &[&Counters], out: *mut pg_sys::ExplainState) {
    let counts = |c: &&Counters| {
        [&c.segments_read, &c.segments_skipped, &c.segments_summarised, &c.hot_rows_read]
            .map(|count| count.load(Relaxed))
    };
    for (i, label) in [c"Segments Read", c"Segments Skipped", c"Segments Answered by Statistics", c"Hot Rows Read"]
        .into_iter()
        .enumerate()
    {
        // SAFETY: the caller's promise.
        unsafe { explain_number(label, tables.iter().map(|table| counts(table)[i]).sum(), out) };
    }
}
