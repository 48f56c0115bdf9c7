//! Stops the cursors for statements that need a database to have no connections, and starts them after
//! an update of the extension.

use std::ffi::c_char;
use std::sync::OnceLock;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::prelude::*;

use super::slots;
use crate::pg::node::{Node, items_of};
use crate::pg::{self, compat};

static NEXT: OnceLock<pg_sys::ProcessUtility_hook_type> = OnceLock::new();

pub(super) fn register() {
    // SAFETY: hooks are set in the postmaster, which has one thread.
    unsafe {
        NEXT.get_or_init(|| pg_sys::ProcessUtility_hook);
        pg_sys::ProcessUtility_hook = Some(process_utility);
    }
}

#[pg_guard]
#[allow(clippy::too_many_arguments, reason = "Postgres sets the signature")]
unsafe extern "C-unwind" fn process_utility(
    statement: *mut pg_sys::PlannedStmt,
    text: *const c_char,
    read_only_tree: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    params: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    destination: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    // SAFETY: the arguments are passed on as they came.
    unsafe {
        if let Some(utility) = Node::new((*statement).utilityStmt) {
            if let Some(name) = vacated_database(utility) {
                stop_cursors(pg_sys::get_database_oid(name, true));
            }
            // No cursor runs on the catalog of another version, so a probe has to start them.
            if utility
                .cast::<pg_sys::AlterExtensionStmt>()
                .is_some_and(|update| pg::string(update.extname) == "nuthatch")
            {
                super::wake_at_commit(slots::PROBE);
            }
        }
        match NEXT.get().copied().flatten() {
            Some(next) => pg_guard_ffi_boundary(|| {
                next(statement, text, read_only_tree, context, params, environment, destination, completion)
            }),
            None => pg_sys::standard_ProcessUtility(
                statement,
                text,
                read_only_tree,
                context,
                params,
                environment,
                destination,
                completion,
            ),
        }
    }
}

fn vacated_database(statement: Node<'_>) -> Option<*const c_char> {
    // SAFETY: an option's name is a C string, and one that has an argument can be read as text.
    let option = |options, name: &str| unsafe {
        let mut options = items_of::<pg_sys::DefElem>(options).into_iter();
        options
            .find(|option| pg::string(option.defname) == name && !option.arg.is_null())
            .map(|option| pg_sys::defGetString(std::ptr::from_ref(option).cast_mut()))
    };
    let dropped = statement.cast::<pg_sys::DropdbStmt>().map(|drop| drop.dbname);
    let copied = statement.cast::<pg_sys::CreatedbStmt>().and_then(|create| option(&create.options, "template"));
    let moved = statement
        .cast::<pg_sys::AlterDatabaseStmt>()
        .and_then(|alter| option(&alter.options, "tablespace").map(|_| alter.dbname));
    let renamed = statement
        .cast::<pg_sys::RenameStmt>()
        .filter(|rename| rename.renameType == pg_sys::ObjectType::OBJECT_DATABASE);
    dropped.or(copied).or(moved).or(renamed.map(|rename| rename.subname)).map(<*mut c_char>::cast_const)
}

/// The statement waits for the workers to exit. Their successors wait for the lock that is taken
/// here, before they count as connected, and then find the database as the statement left it.
fn stop_cursors(database: pg_sys::Oid) {
    let workers = || {
        slots::with(|roster| {
            roster.slots.iter().filter(|slot| slot.database == database).map(|slot| slot.pid).collect::<Vec<_>>()
        })
    };
    if database == pg_sys::InvalidOid
        || database == pg::database()
        || workers().is_empty()
        || !compat::owns_database(database)
    {
        return;
    }
    // SAFETY: the lock is released with the transaction, and each process is one of ours.
    unsafe {
        pg_sys::LockSharedObject(pg_sys::DatabaseRelationId, database, 0, pg_sys::ShareLock as i32);
        for pid in workers().into_iter().filter(|&pid| pid != 0) {
            libc::kill(pid, libc::SIGTERM);
        }
    }
}
