//! Runs a grouping, and hands its groups to Postgres as tuples.

use std::ptr::null_mut;

use nuthatch_model::Type;
use nuthatch_query::{Error, Grouping, Groups, Host, Table, Value};
use pgrx::FromDatum;
use pgrx::prelude::*;

use super::{Column, Methods, Plan};
use crate::pg::Snapshot;
use crate::pg::node::{self, items};
use crate::scan::binding::Binding;
use crate::scan::datum::{self, Writer};
use crate::scan::exec::{explain_counters, explain_number};
use crate::scan::host::{self, Backend};
use crate::scan::private::{self, Evaluator, Params, attach, thaw};

static EXEC: Methods<pg_sys::CustomExecMethods> = Methods(pg_sys::CustomExecMethods {
    CustomName: c"NuthatchAggregate".as_ptr(),
    BeginCustomScan: Some(begin_custom_scan),
    ExecCustomScan: Some(exec_custom_scan),
    EndCustomScan: Some(end_custom_scan),
    ReScanCustomScan: Some(rescan_custom_scan),
    ExplainCustomScan: Some(explain_custom_scan),
    // SAFETY: the other slots are optional, and all zeros is none.
    ..unsafe { std::mem::zeroed() }
});

#[repr(C)]
struct ScanState {
    node: pg_sys::CustomScanState,
    state: *mut State,
}

struct State {
    plan: Plan,
    params: Params,
    host: Backend,
    fallback: *mut pg_sys::PlanState,
    keys: Keys,
    /// One for each column, and then one for the count of an average.
    writers: Vec<Writer>,
    tables: Vec<Table>,
    phase: Phase,
}

enum Phase {
    Fresh,
    LeftToPostgres,
    /// Each group has stored keys, from which any others can be computed.
    Emitting {
        groups: Groups,
        rest: std::vec::IntoIter<usize>,
    },
}

/// Turns the stored keys of a group into the datums of its key columns.
struct Keys {
    writers: Vec<Writer>,
    computed: Vec<Evaluator>,
    slot: *mut pg_sys::TupleTableSlot,
    context: *mut pg_sys::ExprContext,
}

impl Keys {
    fn load(&mut self, stored: &[Value]) {
        // SAFETY: the slot was made with the types of these writers.
        unsafe {
            private::store(
                self.slot,
                stored.iter().zip(&mut self.writers).map(|(value, writer)| writer.write(value.into())).enumerate(),
            )
        };
    }

    fn get(&self, column: Column) -> Option<pg_sys::Datum> {
        // SAFETY: the slot has been loaded, and is the context's scan tuple.
        unsafe {
            match column {
                Column::Key(key) => (!*(*self.slot).tts_isnull.add(key)).then(|| *(*self.slot).tts_values.add(key)),
                Column::Computed(key) => self.computed[key].evaluate(self.context),
                _ => None,
            }
        }
    }

    /// Appends bytes that are the same for two groups just when their key columns are equal.
    fn identify(&self, plan: &Plan, bytes: &mut Vec<u8>) {
        for &column in &plan.columns {
            let ty = match column {
                Column::Key(key) => datum::oid(plan.key_types[key]),
                Column::Computed(key) => self.computed[key].ty,
                _ => continue,
            };
            let value = self.get(column);
            bytes.push(value.is_some().into());
            // SAFETY: each datum is read as its own type. No text has a NUL, so one can end it.
            unsafe {
                match (value, ty) {
                    (None, _) => {}
                    (Some(text), pg_sys::TEXTOID) => {
                        bytes.extend(<&[u8]>::from_datum(text, false).unwrap_or_default().iter().chain(&[0]))
                    }
                    (Some(number), pg_sys::NUMERICOID) => bytes.extend(datum::numeric_text(number).bytes().chain([0])),
                    (Some(plain), _) => bytes.extend(plain.value().to_ne_bytes()),
                }
            }
        }
    }
}

/// # Safety
/// `begin_custom_scan` has run for the node.
unsafe fn state<'s>(node: *mut pg_sys::CustomScanState) -> &'s mut State {
    // SAFETY: the caller's promise. The state lives as long as the query's memory.
    unsafe { &mut *(*node.cast::<ScanState>()).state }
}

#[pg_guard]
pub(super) unsafe extern "C-unwind" fn create_custom_scan_state(_scan: *mut pg_sys::CustomScan) -> *mut pg_sys::Node {
    // SAFETY: the struct begins with the node, as Postgres allows, and is zeroed.
    unsafe {
        let state = pg_sys::palloc0(size_of::<ScanState>()).cast::<ScanState>();
        ((*state).node.ss.ps.type_, (*state).node.methods) = (pg_sys::NodeTag::T_CustomScanState, &EXEC.0);
        state.cast()
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn begin_custom_scan(
    node: *mut pg_sys::CustomScanState,
    executor: *mut pg_sys::EState,
    flags: i32,
) {
    // SAFETY: the executor has set the node up from our plan, and keeps its snapshot until the query ends.
    unsafe {
        let scan = &*(*node).ss.ps.plan.cast::<pg_sys::CustomScan>();
        let plan = thaw::<Plan>(&scan.custom_private);
        let fallback = pg_sys::ExecInitNode(items(&scan.custom_plans)[0].raw(), executor, flags);
        (*node).custom_ps = pg_sys::lappend(null_mut(), fallback.cast());

        let descriptor = pg_sys::CreateTemplateTupleDesc(plan.key_types.len() as i32);
        (1..).zip(&plan.key_types).for_each(|(column, &ty)| {
            pg_sys::TupleDescInitEntry(descriptor, column, std::ptr::null(), datum::oid(ty), -1, 0)
        });
        let (slot, context) = (
            pg_sys::ExecInitExtraTupleSlot(executor, descriptor, &raw const pg_sys::TTSOpsVirtual),
            pg_sys::CreateExprContext(executor),
        );
        (*context).ecxt_scantuple = slot;
        let computed = items(&scan.custom_private)[1..].iter().map(|&key| Evaluator::new(key, null_mut())).collect();
        let types =
            plan.columns.iter().map(|column| if let Column::Aggregate(_, ty) = column { *ty } else { Type::Numeric });
        let state = State {
            params: Params::new(&scan.custom_exprs, &plan.readings, node.cast()),
            host: Backend::new(Snapshot::new((*executor).es_snapshot), false),
            fallback,
            keys: Keys { writers: plan.key_types.iter().copied().map(Writer::new).collect(), computed, slot, context },
            writers: types.chain([Type::Numeric]).map(Writer::new).collect(),
            tables: Vec::new(),
            phase: Phase::Fresh,
            plan,
        };
        (*node.cast::<ScanState>()).state = attach(state).cast();
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn exec_custom_scan(node: *mut pg_sys::CustomScanState) -> *mut pg_sys::TupleTableSlot {
    #[pg_guard]
    unsafe extern "C-unwind" fn recheck(_node: *mut pg_sys::ScanState, _slot: *mut pg_sys::TupleTableSlot) -> bool {
        true
    }
    // SAFETY: the scan has begun. The child's tuples have the types of our own result.
    unsafe {
        let state = state(node);
        if matches!(state.phase, Phase::Fresh) {
            // Some releases skip a node like this one when they check a row that was updated meanwhile.
            let is_recheck = !(*(*node).ss.ps.state).es_epq_active.is_null();
            state.phase = if is_recheck { Phase::LeftToPostgres } else { node::scratch(|| state.group()) };
        }
        if !matches!(state.phase, Phase::LeftToPostgres) {
            return pg_sys::ExecScan(node.cast(), Some(next_group), Some(recheck));
        }
        let child = state.fallback;
        if !(*child).chgParam.is_null() {
            pg_sys::ExecReScan(child);
        }
        let tuple = pg_sys::ffi::pg_guard_ffi_boundary(|| (*child).ExecProcNode.map_or(null_mut(), |next| next(child)));
        if tuple.is_null() || (*tuple).tts_flags & pg_sys::TTS_FLAG_EMPTY as u16 != 0 {
            return null_mut();
        }
        let (result, count) = ((*node).ss.ps.ps_ResultTupleSlot, (*(*tuple).tts_tupleDescriptor).natts);
        if i32::from((*tuple).tts_nvalid) < count {
            pg_sys::slot_getsomeattrs_int(tuple, count);
        }
        private::store(
            result,
            (0..count as usize)
                .map(|i| (!*(*tuple).tts_isnull.add(i)).then(|| *(*tuple).tts_values.add(i)))
                .enumerate(),
        );
        result
    }
}

impl State {
    fn group(&mut self) -> Phase {
        let (snapshot, params) = (self.host.snapshot, self.params.values());
        if self.tables.is_empty() {
            let bindings = self
                .plan
                .inputs
                .iter()
                .map(|&((relation, shape), _)| Binding::planned(snapshot, relation.into(), shape));
            self.tables = bindings.map(|binding| binding.table(snapshot, binding.check(snapshot))).collect();
        }
        let budget_bytes = crate::settings::query_memory_bytes();
        let mut grouping = Grouping::new(&self.plan.inputs[0].1, self.host.threads(), budget_bytes);
        for (table, (_, input)) in self.tables.iter().zip(&self.plan.inputs) {
            match grouping.add(table, &self.host, &input.bind(&params)) {
                Ok(()) => {}
                Err(Error::Overflow | Error::TooManyGroups) => return Phase::LeftToPostgres,
                Err(cause) => host::failed(cause),
            }
        }
        let mut groups = grouping.finish(&self.host);
        // With no stored keys there is a group even of no rows, which a constant key must not have.
        if self.plan.key_types.is_empty() && !self.keys.computed.is_empty() {
            return Phase::LeftToPostgres;
        }
        if !self.keys.computed.is_empty() {
            let merged = groups.regroup(&self.host, budget_bytes, |stored, bytes| {
                node::scratch(|| {
                    self.keys.load(stored);
                    self.keys.identify(&self.plan, bytes);
                });
            });
            let Ok(merged) = merged else { return Phase::LeftToPostgres };
            groups = merged;
        }
        let wanted = self.plan.top.map_or_else(
            || (0..groups.count()).collect(),
            |(aggregate, order, count)| groups.leading(&self.host, aggregate, order, count),
        );
        Phase::Emitting { groups, rest: wanted.into_iter() }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn next_group(node: *mut pg_sys::ScanState) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: the scan has begun, its slot has the types of the plan's columns, and what is
    // allocated for a tuple goes into the memory that is reset before the next.
    unsafe {
        let (State { plan, keys, writers, phase, .. }, slot) = (state(node.cast()), (*node).ss_ScanTupleSlot);
        let Phase::Emitting { groups, rest } = phase else { unreachable!("the groups have been found") };
        let Some(group) = rest.next() else {
            private::clear(slot);
            return slot;
        };
        let outer = (&raw mut pg_sys::CurrentMemoryContext).replace((*(*node).ps.ps_ExprContext).ecxt_per_tuple_memory);
        keys.load(&groups.key(group));
        let (counter, writers) = writers.split_last_mut().expect("there is a writer for counts");
        let values = plan.columns.iter().zip(writers).map(|(&column, writer)| match column {
            Column::Aggregate(aggregate, _) => writer.write((&groups.value(group, aggregate)).into()),
            Column::Average { sum, count } => {
                let operands = [
                    writer.write((&groups.value(group, sum)).into())?,
                    counter.write((&groups.value(group, count)).into())?,
                ];
                Some(datum::call(pg_sys::numeric_div, &operands))
            }
            key => keys.get(key),
        });
        private::store(slot, values.enumerate());
        pg_sys::CurrentMemoryContext = outer;
        slot
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn rescan_custom_scan(node: *mut pg_sys::CustomScanState) {
    // SAFETY: the executor calls this between begin and end, and leaves a custom child to us.
    unsafe {
        let state = state(node);
        if !(*node).ss.ps.chgParam.is_null() {
            pg_sys::UpdateChangedParamSet(state.fallback, (*node).ss.ps.chgParam);
        }
        if matches!(state.phase, Phase::LeftToPostgres) && (*state.fallback).chgParam.is_null() {
            pg_sys::ExecReScan(state.fallback);
        }
        state.phase = Phase::Fresh;
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn end_custom_scan(node: *mut pg_sys::CustomScanState) {
    // SAFETY: the child was begun with the node.
    unsafe { pg_sys::ExecEndNode(state(node).fallback) };
}

#[pg_guard]
unsafe extern "C-unwind" fn explain_custom_scan(
    node: *mut pg_sys::CustomScanState,
    _list: *mut pg_sys::List,
    out: *mut pg_sys::ExplainState,
) {
    // SAFETY: the scan has begun, and `out` is the executor's.
    unsafe {
        let state = state(node);
        if let Some((.., count)) = state.plan.top {
            explain_number(c"Pushed Limit", count as u64, out);
        }
        if !state.tables.is_empty() {
            explain_counters(&state.tables.iter().map(|table| &table.counters).collect::<Vec<_>>(), out);
        }
        let is_left = matches!(state.phase, Phase::LeftToPostgres);
        pg_sys::ExplainPropertyText(
            c"Fallback Plan".as_ptr(),
            if is_left { c"used" } else { c"not used" }.as_ptr(),
            out,
        );
    }
}
