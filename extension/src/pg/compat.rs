//! What differs between the versions of Postgres.

use std::ptr::null_mut;

use pgrx::pg_sys;

pub struct PathCost {
    pub rows: f64,
    pub startup: f64,
    pub total: f64,
}

/// # Safety
/// As for `create_foreignscan_path`.
pub unsafe fn foreign_path(
    root: *mut pg_sys::PlannerInfo,
    rel: *mut pg_sys::RelOptInfo,
    cost: PathCost,
    outer: pg_sys::Relids,
) -> *mut pg_sys::Path {
    let PathCost { rows, startup, total } = cost;
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        let path = pg_sys::create_foreignscan_path(
            root,
            rel,
            null_mut(),
            rows,
            startup,
            total,
            null_mut(),
            outer,
            null_mut(),
            null_mut(),
        );
        #[cfg(feature = "pg17")]
        let path = pg_sys::create_foreignscan_path(
            root,
            rel,
            null_mut(),
            rows,
            startup,
            total,
            null_mut(),
            outer,
            null_mut(),
            null_mut(),
            null_mut(),
        );
        #[cfg(feature = "pg18")]
        let path = pg_sys::create_foreignscan_path(
            root,
            rel,
            null_mut(),
            rows,
            0,
            startup,
            total,
            null_mut(),
            outer,
            null_mut(),
            null_mut(),
            null_mut(),
        );
        path.cast()
    }
}

pub fn is_descending(key: &pg_sys::PathKey) -> bool {
    #[cfg(not(feature = "pg18"))]
    return key.pk_strategy == pg_sys::BTGreaterStrategyNumber as i32;
    #[cfg(feature = "pg18")]
    return key.pk_cmptype == pg_sys::CompareType::COMPARE_GT;
}

/// The expressions that the columns of a join's or a grouping's range table entry stand for.
pub fn column_aliases(entry: &pg_sys::RangeTblEntry) -> &*mut pg_sys::List {
    #[cfg(feature = "pg18")]
    if entry.rtekind == pg_sys::RTEKind::RTE_GROUP {
        return &entry.groupexprs;
    }
    &entry.joinaliasvars
}

pub fn owns_database(database: pg_sys::Oid) -> bool {
    // SAFETY: they only read the catalog.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::pg_database_ownercheck(database, pg_sys::GetUserId());
        #[cfg(not(feature = "pg15"))]
        return pg_sys::object_ownercheck(pg_sys::DatabaseRelationId, database, pg_sys::GetUserId());
    }
}
