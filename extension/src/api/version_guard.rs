//! Refuses the calls in schema `nuthatch` while the catalog has another version than the library.
//!
//! A hook does this before a function is looked up, since that catalog may declare it with other arguments
//! or results, or under a symbol that this library lacks.

use std::ffi::c_void;
use std::sync::OnceLock;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::prelude::*;

use crate::pg::extension::require_current_catalog;
use crate::pg::node::is_builtin;

static NEXT: OnceLock<pg_sys::object_access_hook_type> = OnceLock::new();

pub fn register() {
    // SAFETY: hooks are set in the postmaster, which has one thread.
    unsafe {
        NEXT.get_or_init(|| pg_sys::object_access_hook);
        pg_sys::object_access_hook = Some(object_access);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn object_access(
    access: pg_sys::ObjectAccessType::Type,
    class: pg_sys::Oid,
    object: pg_sys::Oid,
    sub_id: i32,
    argument: *mut c_void,
) {
    if let Some(next) = NEXT.get().copied().flatten() {
        // SAFETY: the arguments are passed on as they came.
        unsafe { pg_guard_ffi_boundary(|| next(access, class, object, sub_id, argument)) };
    }
    if access == pg_sys::ObjectAccessType::OAT_FUNCTION_EXECUTE && needs_catalog(object) {
        require_current_catalog();
    }
}

/// Immutable functions read no table, and users' indexes and constraints may call them. An extension script
/// runs at each version that it passes through.
fn needs_catalog(function: pg_sys::Oid) -> bool {
    // SAFETY: the function exists, and these only read the catalog's caches and a flag of this process.
    !is_builtin(function)
        && unsafe {
            pg_sys::get_func_namespace(function) == pg_sys::get_namespace_oid(c"nuthatch".as_ptr(), true)
                && pg_sys::func_volatile(function) as u8 != pg_sys::PROVOLATILE_IMMUTABLE
                && !pg_sys::creating_extension
        }
}
