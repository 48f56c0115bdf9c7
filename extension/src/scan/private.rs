//! Rust values that Postgres's planner and executor hold for us.

use std::ffi::c_void;

use nuthatch_query::Value;
use pgrx::{FromDatum, IntoDatum, PgMemoryContexts, pg_sys};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::datum::{self, Reading};
use crate::pg::node::{self, Node};

/// Plans are copied, cached and sent to workers, so what is kept in one is a constant of bytes.
pub fn freeze<'t>(value: &impl Serialize) -> Node<'t> {
    let bytes =
        postcard::to_vec(value).expect("a plan can be written to memory").into_datum().expect("bytes are not null");
    // SAFETY: the datum is a bytea.
    unsafe { Node::new(pg_sys::makeConst(pg_sys::BYTEAOID, -1, pg_sys::InvalidOid, -1, bytes, false, false)) }
        .expect("a node is made")
}

/// The value at the head of a list.
pub fn thaw<T: DeserializeOwned>(list: &*mut pg_sys::List) -> T {
    let constant = node::nth(list, 1).and_then(Node::cast::<pg_sys::Const>).expect("a frozen value heads the list");
    // SAFETY: `freeze` made it a bytea.
    postcard::from_bytes(unsafe { <&[u8]>::from_datum(constant.constvalue, false) }.unwrap_or_default())
        .expect("a frozen value can be read")
}

/// Gives a value to the current memory context. An aborted query calls no end callback, but it
/// does free its contexts.
pub fn attach<T>(value: T) -> *mut c_void {
    PgMemoryContexts::CurrentMemoryContext.leak_and_drop_on_delete(value).cast()
}

/// An expression that Postgres evaluates.
pub struct Evaluator {
    state: *mut pg_sys::ExprState,
    pub ty: pg_sys::Oid,
}

impl Evaluator {
    /// # Safety
    /// `parent` is null or the plan node that the expression belongs to.
    pub unsafe fn new(expr: Node<'_>, parent: *mut pg_sys::PlanState) -> Self {
        // SAFETY: the caller's promise.
        Self { state: unsafe { pg_sys::ExecInitExpr(expr.raw(), parent) }, ty: expr.ty() }
    }

    /// # Safety
    /// The context has the tuples that the expression reads.
    pub unsafe fn evaluate(&self, context: *mut pg_sys::ExprContext) -> Option<pg_sys::Datum> {
        let mut is_null = false;
        // SAFETY: the caller's promise. The boundary turns an error into an unwind.
        let datum = unsafe {
            let function = (*self.state).evalfunc.expect("an expression is ready");
            pg_sys::ffi::pg_guard_ffi_boundary(|| function(self.state, context, &mut is_null))
        };
        (!is_null).then_some(datum)
    }
}

/// The parameters of a scan.
pub struct Params(Vec<(Evaluator, Reading)>, *mut pg_sys::PlanState);

impl Params {
    /// # Safety
    /// The expressions belong to `parent`, which has an expression context.
    pub unsafe fn new(exprs: &*mut pg_sys::List, readings: &[Reading], parent: *mut pg_sys::PlanState) -> Self {
        // SAFETY: the caller's promise.
        Self(
            node::items(exprs)
                .into_iter()
                .map(|expr| unsafe { Evaluator::new(expr, parent) })
                .zip(readings.iter().copied())
                .collect(),
            parent,
        )
    }

    pub fn values(&self) -> Vec<Value> {
        // SAFETY: a parameter reads no tuple, and has a type that was accepted for it.
        let read = |(param, reading): &(Evaluator, Reading)| unsafe {
            datum::read(param.evaluate((*self.1).ps_ExprContext), param.ty, *reading)
        };
        node::scratch(|| self.0.iter().map(read).collect())
    }
}

/// Stores a row in a slot. A column that `values` leaves out keeps what it had.
///
/// # Safety
/// Each value has the type of the slot's column at its position.
#[inline]
pub unsafe fn store(slot: *mut pg_sys::TupleTableSlot, values: impl Iterator<Item = (usize, Option<pg_sys::Datum>)>) {
    // SAFETY: the caller's promise. This is `ExecStoreVirtualTuple`, without a call for each row.
    unsafe {
        clear(slot);
        for (column, value) in values {
            *(*slot).tts_values.add(column) = value.unwrap_or(pg_sys::Datum::null());
            *(*slot).tts_isnull.add(column) = value.is_none();
        }
        (*slot).tts_flags &= !(pg_sys::TTS_FLAG_EMPTY as u16);
        (*slot).tts_nvalid = (*(*slot).tts_tupleDescriptor).natts as i16;
    }
}

/// # Safety
/// It is a slot.
#[inline]
pub unsafe fn clear(slot: *mut pg_sys::TupleTableSlot) {
    // SAFETY: the caller's promise. Clearing raises no error.
    unsafe { (*(*slot).tts_ops).clear.inspect(|clear| clear(slot)) };
}
