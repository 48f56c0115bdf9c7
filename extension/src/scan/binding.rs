//! Which stored rows a foreign table shows. That is in the catalog and not in the table's options,
//! so that no one can make a table over rows that are not theirs to read.

use std::cell::RefCell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use std::rc::Rc;
use std::sync::Arc;

use nuthatch_model::{Block, Column, Layout, Origin, Type};
use nuthatch_query::Table;
use pgrx::pg_sys;

use super::manifest;
use crate::catalog::feeds;
use crate::catalog::health::Health;
use crate::error::{WRONG_STATE, error};
use crate::pg::{self, Key, Snapshot};

thread_local! {
    /// When the current statement began, and the mounts whose state it has been told.
    static ANNOUNCED: RefCell<(i64, Vec<String>)> = const { RefCell::new((0, Vec::new())) };
}

/// The extension's foreign server, if this database has it.
pub fn server() -> Option<pg_sys::Oid> {
    // SAFETY: the name is a C string.
    Some(unsafe { pg_sys::get_foreign_server_oid(c"nuthatch".as_ptr(), true) })
        .filter(|server| *server != pg_sys::InvalidOid)
}

pub fn is_ours(entry: &pg_sys::RangeTblEntry, server: pg_sys::Oid) -> bool {
    let is_foreign =
        entry.rtekind == pg_sys::RTEKind::RTE_RELATION && entry.relkind as u8 == pg_sys::RELKIND_FOREIGN_TABLE;
    // SAFETY: the relation is a foreign table.
    is_foreign && unsafe { pg_sys::GetForeignServerIdByRelId(entry.relid) } == server
}

#[derive(Clone)]
pub struct Binding {
    schema: String,
    nid: String,
    feed: i64,
    pub layout: Arc<Layout>,
}

impl Binding {
    pub fn of(snapshot: Snapshot, relation: pg_sys::Oid) -> Self {
        // SAFETY: these only read the catalog.
        let (schema, table) = unsafe {
            (
                pg::string(pg_sys::get_namespace_name(pg_sys::get_rel_namespace(relation))),
                pg::string(pg_sys::get_rel_name(relation)),
            )
        };
        let refuse = |problem: &str, hint: &str| -> ! {
            error(WRONG_STATE, format!("table {table:?} in schema {schema:?} {problem}")).hint(hint).raise()
        };
        let found = snapshot
            .find("mount_table", &[Key::Text(&schema), Key::Text(&table)], |row| (row.get(c"nid"), row.get(c"feed")));
        let Some((nid, feed)) = found else {
            refuse(
                "belongs to no mount",
                "If it was mounted after this transaction began, retry. If it was renamed, rename it back.",
            )
        };
        let mut layout = feeds::layout(snapshot, feed);
        // SAFETY: the caller has locked the relation.
        let opened = unsafe { pgrx::PgRelation::open(relation) };
        // A migration adds columns at the table's end, and leaves gaps where it drops some.
        let gap = Column { name: String::new(), ty: Type::Bigint, origin: Origin::Field(Layout::BLOCK) };
        let shown = |attribute: pg_sys::FormData_pg_attribute| match attribute.attisdropped {
            true => Some(&gap),
            false => layout
                .columns
                .iter()
                .find(|column| column.name == attribute.name() && super::datum::oid(column.ty) == attribute.atttypid),
        };
        let columns: Vec<_> = opened.tuple_desc().iter().map(shown).collect::<Option<_>>().unwrap_or_else(|| {
            refuse("has been altered", "If it was migrated after this transaction began, retry. Otherwise unmount it and mount it again; its data is kept.")
        });
        if !columns.iter().copied().eq(&layout.columns) {
            layout =
                Arc::new(Layout { fields: layout.fields.clone(), columns: columns.into_iter().cloned().collect() });
        }
        Self { schema, nid, feed, layout }
    }

    /// The binding under a query's snapshot, which must be the one that the query was planned for.
    pub fn planned(snapshot: Snapshot, relation: pg_sys::Oid, planned: u64) -> Self {
        let binding = Self::of(snapshot, relation);
        if shape(&binding.layout) != planned {
            migrated(&binding.schema);
        }
        binding
    }

    pub fn check(&self, snapshot: Snapshot) -> Block {
        check(snapshot, &self.schema, &self.nid)
    }

    pub fn table(&self, snapshot: Snapshot, through: Block) -> Table {
        manifest::table(snapshot, self.feed, self.layout.clone(), 0..=through)
    }

    pub fn head(&self, snapshot: Snapshot, through: Block) -> Option<Table> {
        manifest::head(snapshot, self.feed, self.layout.clone(), through)
    }

    pub fn estimate(self, snapshot: Snapshot) -> Rc<Table> {
        manifest::estimate(snapshot, self.feed, self.layout)
    }
}

pub fn migrated(schema: &str) -> ! {
    let message = format!("mount {schema:?} was migrated after this transaction began");
    error(pgrx::PgSqlErrorCode::ERRCODE_T_R_SERIALIZATION_FAILURE, message).hint("Retry the transaction.").raise()
}

/// Differs for two layouts unless an expression means the same over both.
pub fn shape(layout: &Layout) -> u64 {
    let fields: Vec<_> = layout.fields.iter().map(|field| (&field.name, field.ty)).collect();
    BuildHasherDefault::<DefaultHasher>::new().hash_one(postcard::to_vec(&fields).expect("they can be written"))
}

/// The block up to which a mount is whole. A statement is told once if it is not healthy.
pub fn check(snapshot: Snapshot, schema: &str, nid: &str) -> Block {
    let health = Health::of_mount(snapshot, schema, nid);
    // SAFETY: these only read this process's state.
    let (statement, is_leader) =
        unsafe { (pg_sys::GetCurrentStatementStartTimestamp(), pg_sys::ParallelWorkerNumber < 0) };
    let is_known =
        ANNOUNCED.with_borrow(|(at, schemas)| *at == statement && schemas.iter().any(|known| known == schema));
    if is_leader && (!is_known || health.cause.is_some()) {
        health.announce(schema);
        ANNOUNCED.with_borrow_mut(|(at, schemas)| {
            schemas.retain(|_| *at == statement);
            schemas.push(schema.to_owned());
            *at = statement;
        });
    }
    health.indexed
}
