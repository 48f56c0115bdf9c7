//! Groups and aggregates inside the scan, as a custom plan node.
//!
//! The node keeps Postgres's own plan as its child. If the groups outgrow `nuthatch.query_memory`
//! or an integer overflows, it runs that instead, which spills or raises just as Postgres would.

mod exec;
mod plan;

use std::ffi::c_void;
use std::sync::OnceLock;

use nuthatch_model::Type;
use nuthatch_query::{Input, Order};
use pgrx::prelude::*;
use serde::{Deserialize, Serialize};

use super::datum::Reading;

/// The first item of the node's private list. The expressions of the computed keys follow it.
#[derive(Serialize, Deserialize)]
struct Plan {
    /// Each table by its OID and its layout's shape. All inputs have the same kinds of keys and aggregates.
    inputs: Vec<((u32, u64), Input)>,
    key_types: Vec<Type>,
    columns: Vec<Column>,
    /// The aggregate by which only the first so many groups are wanted.
    top: Option<(usize, Order, usize)>,
    readings: Vec<Reading>,
}

/// Where a column of the node's tuple comes from.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Column {
    Key(usize),
    /// An expression that Postgres evaluates over the keys, once for each group of them.
    Computed(usize),
    Aggregate(usize, Type),
    Average {
        sum: usize,
        count: usize,
    },
}

struct Methods<T>(T);

// SAFETY: they hold only pointers to static strings and functions.
unsafe impl<T> Sync for Methods<T> {}

static SCAN: Methods<pg_sys::CustomScanMethods> = Methods(pg_sys::CustomScanMethods {
    CustomName: c"NuthatchAggregate".as_ptr(),
    CreateCustomScanState: Some(exec::create_custom_scan_state),
});

static NEXT: OnceLock<pg_sys::create_upper_paths_hook_type> = OnceLock::new();

pub(super) fn register() {
    // SAFETY: hooks are set in the postmaster, which has one thread.
    unsafe {
        pg_sys::RegisterCustomScanMethods(&SCAN.0);
        NEXT.get_or_init(|| pg_sys::create_upper_paths_hook);
        pg_sys::create_upper_paths_hook = Some(create_upper_paths);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn create_upper_paths(
    root: *mut pg_sys::PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: *mut pg_sys::RelOptInfo,
    output: *mut pg_sys::RelOptInfo,
    extra: *mut c_void,
) {
    // SAFETY: the planner has given us `output` to change, and the arguments are passed on as they came.
    unsafe {
        NEXT.get()
            .copied()
            .flatten()
            .inspect(|next| pg_sys::ffi::pg_guard_ffi_boundary(|| next(root, stage, input, output, extra)));
        let is_grouping = [pg_sys::UpperRelationKind::UPPERREL_GROUP_AGG, pg_sys::UpperRelationKind::UPPERREL_DISTINCT]
            .contains(&stage);
        if is_grouping
            && crate::settings::PUSHDOWN.get()
            && super::binding::server().is_some()
            && (*output).reloptkind == pg_sys::RelOptKind::RELOPT_UPPER_REL
        {
            plan::take_over(&*root, stage, &*input, &mut *output);
        }
    }
}
