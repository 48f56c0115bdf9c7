//! Makes reading an entity like reading any table of its mount: the state of the mount is announced,
//! and its hex columns are known.

use std::sync::OnceLock;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::{pg_guard, pg_sys};

use super::Definition;
use crate::hex::Hex;
use crate::pg::node::items_of;
use crate::pg::{self, Key, Snapshot};
use crate::scan::binding;

static NEXT: OnceLock<pg_sys::ExecutorStart_hook_type> = OnceLock::new();

pub fn register() {
    // SAFETY: hooks are set in the postmaster, which has one thread.
    unsafe {
        NEXT.get_or_init(|| pg_sys::ExecutorStart_hook);
        pg_sys::ExecutorStart_hook = Some(executor_start);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn executor_start(query: *mut pg_sys::QueryDesc, flags: i32) {
    // SAFETY: the query has a plan, and its snapshot is registered.
    unsafe {
        match NEXT.get().copied().flatten() {
            Some(next) => pg_guard_ffi_boundary(|| next(query, flags)),
            None => pg_sys::standard_ExecutorStart(query, flags),
        }
        if flags & pg_sys::EXEC_FLAG_EXPLAIN_ONLY as i32 != 0
            || (*query).snapshot.is_null()
            || crate::worker::is_cursor()
        {
            return;
        }
        let snapshot = Snapshot::new((*query).snapshot);
        let is_read = |entry: &&pg_sys::RangeTblEntry| entry.rellockmode < pg_sys::RowExclusiveLock as i32;
        for entry in items_of(&(*(*query).plannedstmt).rtable).into_iter().filter(is_read) {
            let Some(schema) = mount_schema(entry) else { continue };
            check_columns(snapshot, &schema, entry.relid);
            if let Some(nid) = snapshot.first("mount_table", &[Key::Text(&schema)], |row| row.get::<String>(c"nid")) {
                binding::check(snapshot, &schema, &nid);
            }
        }
    }
}

/// A snapshot from before a migration would find no rows in an added entity, and NULL in an added column.
fn check_columns(snapshot: Snapshot, schema: &str, relation: pg_sys::Oid) {
    // SAFETY: the query has locked the relation.
    let table = unsafe { pgrx::PgRelation::open(relation) };
    let name = table.name();
    let key = [Key::Text(schema), Key::Text(&name)];
    let state = |snapshot: Snapshot| snapshot.find("entity", &key, |row| row.get::<String>(c"state"));
    if Snapshot::planning(state).is_none_or(|newest| Some(newest) == state(snapshot)) {
        return;
    }
    let known = snapshot.find("entity", &key, Definition::read).flatten();
    let has = |column: pg_sys::FormData_pg_attribute| {
        column.attisdropped
            || known
                .as_ref()
                .is_some_and(|known| known.columns.contains(&(column.name().to_owned(), column.atttypid.to_u32())))
    };
    if !table.tuple_desc().iter().all(has) {
        binding::migrated(schema);
    }
}

/// The schema of a heap table that a mount has made.
pub fn mount_schema(entry: &pg_sys::RangeTblEntry) -> Option<String> {
    if entry.rtekind != pg_sys::RTEKind::RTE_RELATION
        || entry.relkind as u8 != pg_sys::RELKIND_RELATION
        || pg::node::is_builtin(entry.relid)
    {
        return None;
    }
    // SAFETY: the query has locked the relation, and the rest only reads the catalog's caches.
    unsafe {
        let relation = pgrx::PgRelation::from_pg_owned(pg_sys::RelationIdGetRelation(entry.relid).as_mut()?);
        let class = &*(*relation.as_ptr()).rd_rel;
        let is_ours =
            class.relowner == pg_sys::get_role_oid(c"nuthatch_owner".as_ptr(), true) && binding::server().is_some();
        is_ours.then(|| pg::string(pg_sys::get_namespace_name(class.relnamespace)))
    }
}

pub fn hex(entry: &pg_sys::RangeTblEntry, column: i16) -> Option<Hex> {
    let schema = mount_schema(entry)?;
    // SAFETY: they only read the catalog.
    let [table, column] = unsafe {
        [pg::string(pg_sys::get_rel_name(entry.relid)), pg::string(pg_sys::get_attname(entry.relid, column, true))]
    };
    let key = [Key::Text(&schema), Key::Text(&table)];
    Snapshot::planning(|snapshot| {
        let Some(marked) = snapshot.find("entity", &key, |row| row.get::<Vec<String>>(c"hex_columns")) else {
            return crate::errand::is_hex(snapshot, &schema, &table, &column).then_some(Hex::Always);
        };
        [Hex::Sometimes, Hex::Always].into_iter().find(|&hex| marked.contains(&format!("{}{column}", hex as i64)))
    })
}
