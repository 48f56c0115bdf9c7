//! The foreign data wrapper: plans a scan, hands `nuthatch_query` what it can do, and turns the
//! result into tuples. The callbacks are named after the slots they fill.

pub mod binding;
pub mod datum;
mod exec;
mod grouping;
pub mod host;
mod jsonb;
pub mod lower;
pub mod manifest;
mod plan;
mod private;
mod statistics;
mod undecoded;

use pgrx::prelude::*;

use crate::error::{UNSUPPORTED, error};

pub fn register() {
    grouping::register();
    statistics::register();
}

#[pg_extern]
fn fdw_handler() -> PgBox<pg_sys::FdwRoutine> {
    // SAFETY: the node is zeroed, which leaves every other slot empty.
    let mut routine = unsafe { PgBox::<pg_sys::FdwRoutine>::alloc_node(pg_sys::NodeTag::T_FdwRoutine) };
    routine.GetForeignRelSize = Some(plan::get_foreign_rel_size);
    routine.GetForeignPaths = Some(plan::get_foreign_paths);
    routine.GetForeignPlan = Some(plan::get_foreign_plan);
    routine.BeginForeignScan = Some(exec::begin_foreign_scan);
    routine.IterateForeignScan = Some(exec::iterate_foreign_scan);
    routine.ReScanForeignScan = Some(exec::rescan_foreign_scan);
    routine.EndForeignScan = Some(exec::end_foreign_scan);
    routine.ExplainForeignScan = Some(exec::explain_foreign_scan);
    routine.IsForeignScanParallelSafe = Some(plan::is_foreign_scan_parallel_safe);
    routine.EstimateDSMForeignScan = Some(exec::estimate_dsm_foreign_scan);
    routine.InitializeDSMForeignScan = Some(exec::initialize_dsm_foreign_scan);
    routine.ReInitializeDSMForeignScan = Some(exec::initialize_dsm_foreign_scan);
    routine.InitializeWorkerForeignScan = Some(exec::initialize_worker_foreign_scan);
    routine.ShutdownForeignScan = Some(exec::shutdown_foreign_scan);
    routine.IsForeignRelUpdatable = Some(is_foreign_rel_updatable);
    routine.PlanForeignModify = Some(plan_foreign_modify);
    routine.into_pg_boxed()
}

#[pg_guard]
unsafe extern "C-unwind" fn is_foreign_rel_updatable(_relation: pg_sys::Relation) -> i32 {
    0
}

#[pg_guard]
unsafe extern "C-unwind" fn plan_foreign_modify(
    _root: *mut pg_sys::PlannerInfo,
    _plan: *mut pg_sys::ModifyTable,
    _index: pg_sys::Index,
    _number: i32,
) -> *mut pg_sys::List {
    error(UNSUPPORTED, "cannot change a table of a mount")
        .detail("Its rows come from the chain, and it is read-only.")
        .hint("Keep your own data in a table of your own, and join the two.")
        .raise()
}
