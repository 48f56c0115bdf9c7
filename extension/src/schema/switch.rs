//! Ends a migration: makes a mount's schema show what the staged one does.
//!
//! Objects are changed in place, so that users' views, indexes and grants on them stay.

use std::collections::HashSet;

use pgrx::{PgSqlErrorCode, pg_sys};

use super::objects::{self, Column, Kind, Object};
use super::{Dependents, fence, grants};
use crate::catalog::health::{Health, State};
use crate::catalog::nests::{self, Mount};
use crate::errand;
use crate::error::{CORRUPTED, OrRaise, error};
use crate::pg::role::{self, Role};
use crate::pg::sql::{ddl, sql};
use crate::pg::{self, Failure, Snapshot, quote};

/// Switches if the staged mount has caught up, and says whether it did. The caller holds the cursor's row.
pub fn try_switch(live: &Mount, staged: &Mount) -> Result<bool, Failure> {
    let [old, new] =
        [live, staged].map(|mount| Snapshot::latest(|snapshot| Health::of_mount(snapshot, &mount.schema, &mount.nid)));
    let is_level = || {
        sql!(
            "SELECT FROM nuthatch.entity e WHERE schema_name = $2 AND NOT is_kept AND EXISTS (
                SELECT FROM nuthatch.entity kept JOIN nuthatch.entity live USING (name) WHERE kept.schema_name = $2
                AND kept.is_kept AND live.schema_name = $1 AND live.indexed_block IS DISTINCT FROM e.indexed_block)",
            &*live.schema,
            &*staged.schema
        ) == 0
    };
    let is_healthy =
        new.state != State::Quarantined && (old.state != State::Following || new.state == State::Following);
    if !is_healthy || new.indexed < old.indexed || !is_level() {
        return Ok(false);
    }
    patiently(|| switch(live, staged)).map(|done| done.is_some())
}

/// Raises if an object of a user's depends on one that the switch would drop.
pub fn rehearse(live: &str, staged: &str) -> Result<(), Failure> {
    patiently(|| pg::rehearse(|| demolish(live, &Object::all(live), &Object::all(staged)))).map(drop)
}

/// Gives up on a lock long before a reader that waits behind it would be taken for deadlocked.
fn patiently<T>(work: impl FnOnce() -> T) -> Result<Option<T>, Failure> {
    let outcome = pg::attempt(|| {
        Role::system().run(None, || {
            role::set(c"lock_timeout", "50ms", pg_sys::GucAction::GUC_ACTION_SAVE);
            work()
        })
    });
    match outcome {
        Err(failure) if failure.code == PgSqlErrorCode::ERRCODE_LOCK_NOT_AVAILABLE => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn switch(live: &Mount, staged: &Mount) {
    let (schema, source) = (&*live.schema, &*staged.schema);
    let nest = nests::load(&staged.nid).unwrap_or_else(|cause| error(CORRUPTED, cause).raise());
    let mut kept = HashSet::<String>::from_iter(
        sql!("SELECT name FROM nuthatch.entity WHERE schema_name = $1 AND is_kept", source => |row| row.get(c"name")),
    );
    kept.extend(errand::staged_tables(schema, source).into_iter().filter(|table| table.1).map(|table| table.0));
    let rebound = HashSet::<String>::from_iter(sql!(
        "SELECT table_name FROM nuthatch.mount_table a JOIN nuthatch.mount_table b USING (table_name)
        WHERE a.schema_name = $1 AND b.schema_name = $2 AND a.feed <> b.feed",
        schema, source => |row| row.get(c"table_name")
    ));
    let (wanted, before) = (Object::all(source), Object::all(schema));
    let is_remade = |object: &Object| object.counterpart(&before).is_some_and(|old| !old.can_become(object));
    let saved: Vec<_> = wanted
        .iter()
        .filter(|object| is_remade(object))
        .map(|object| (object, grants::Saved::of(schema, object)))
        .collect();
    demolish(schema, &before, &wanted);
    let current = Object::all(schema);
    Role::owner().run(Some(schema), || {
        for object in &wanted {
            let existing = object.counterpart(&current);
            bring_over(object, existing, source, schema);
            match existing {
                Some(_) if rebound.contains(&object.name) => pg::invalidate(schema, &object.name),
                Some(existing) if object.kind == Kind::Entity && !kept.contains(&object.name) => {
                    refill(schema, existing, object, source)
                }
                _ => {}
            }
        }
        let now = Object::all(schema);
        wanted.iter().for_each(|object| object.comment_on(schema, object.counterpart(&now).expect("it has been made")));
        ddl(&format!("COMMENT ON SCHEMA {} IS {}", quote(schema), pg::literal(nest.semantic.of_nest().unwrap_or(""))));
        let functions = staged.exposure.functions(nest.queries.as_deref()).or_raise();
        let added: Vec<_> = wanted.iter().filter(|object| object.counterpart(&before).is_none()).collect();
        grants::begin(schema, &added, &staged.exposure, &functions);
        saved.into_iter().for_each(|(object, grants)| grants.restore(schema, object));
        if live.exposure != staged.exposure {
            grants::expose(schema, &Vec::from_iter(&wanted), &staged.exposure, &functions);
        }
    });
    hand_over(schema, source, kept.into_iter().collect());
    super::remove(source, Dependents::Drop);
    crate::notify::moved(Some(nest.chain_id));
}

/// Gives `schema` an object of the staged one, or gives the one that it has the new shape.
fn bring_over(object: &Object, existing: Option<&Object>, source: &str, schema: &str) {
    let (path, columns) = (object.path(schema), existing.map_or(&[][..], |existing| &existing.columns));
    let added = object.columns.iter().filter(|column| columns.iter().all(|other| other.name != column.name));
    match (object.kind, existing) {
        (Kind::Table | Kind::Entity, None) => {
            ddl(&format!("ALTER TABLE {} SET SCHEMA {}", object.path(source), quote(schema)))
        }
        (Kind::Table | Kind::Entity, Some(_)) => {
            added.for_each(|column| ddl(&format!("ALTER TABLE {path} ADD {} {}", quote(&column.name), column.ty)))
        }
        (_, Some(existing)) if existing.definition == object.definition => {}
        (Kind::View, _) => {
            // A view can gain columns only at its end.
            let (order, own) = (names(columns.iter().chain(added)), &object.definition);
            let select =
                if order == names(&object.columns) { own.clone() } else { format!("SELECT {order} FROM ({own}) AS v") };
            ddl(&format!("CREATE OR REPLACE VIEW {path} AS {select}"));
            fence::check_view(schema, &object.name);
        }
        (Kind::Function, _) => ddl(&objects::function(schema, &object.name, &object.columns[0].ty, &object.definition)),
    }
}

fn names<'c>(columns: impl IntoIterator<Item = &'c Column>) -> String {
    columns.into_iter().map(|column| quote(&column.name)).collect::<Vec<_>>().join(", ")
}

/// Gives the live mount the staged one's rows in the catalog, but for the entities that it keeps.
fn hand_over(schema: &str, source: &str, kept: Vec<String>) {
    sql!("DELETE FROM nuthatch.mount_table WHERE schema_name = $1", schema);
    sql!("UPDATE nuthatch.mount_table SET schema_name = $1 WHERE schema_name = $2", schema, source);
    sql!("DELETE FROM nuthatch.entity WHERE schema_name = $1 AND name <> ALL ($2)", schema, kept);
    sql!(
        "WITH kept AS (
            UPDATE nuthatch.entity e SET max_rows = next.max_rows FROM nuthatch.entity next
            WHERE e.schema_name = $1 AND next.schema_name = $2 AND e.name = next.name
        ), mount AS (
            UPDATE nuthatch.mount m SET nid = next.nid, exposure = next.exposure, allow = next.allow FROM nuthatch.mount next
            WHERE m.schema_name = $1 AND next.schema_name = $2
        )
        UPDATE nuthatch.entity SET schema_name = $1 WHERE schema_name = $2 AND NOT is_kept",
        schema,
        source
    );
    errand::switch(schema, source);
}

/// Drops the objects and columns that cannot be kept.
fn demolish(schema: &str, current: &[Object], wanted: &[Object]) {
    let broken: Vec<_> =
        current.iter().filter(|object| !object.breaks(object.counterpart(wanted)).is_empty()).collect();
    Role::owner().run(Some(schema), || {
        // The nest's own views must not hold on to any of it. They get their definitions back afterwards.
        for view in current.iter().filter(|object| object.kind == Kind::View && !broken.is_empty()) {
            let nulls: Vec<_> =
                view.columns.iter().map(|column| format!("NULL::{} AS {}", column.ty, quote(&column.name))).collect();
            ddl(&format!("CREATE OR REPLACE VIEW {} AS SELECT {}", view.path(schema), nulls.join(", ")));
        }
        for object in broken.into_iter().rev() {
            match object.counterpart(wanted).filter(|next| object.can_become(next)) {
                None => ddl(&format!("DROP {} {}", object.kind.keyword(), object.path(schema))),
                Some(next) => object.lost_columns(next).into_iter().for_each(|column| {
                    ddl(&format!("ALTER TABLE {} DROP {}", object.path(schema), quote(&column.name)))
                }),
            }
        }
    });
}

/// Gives an entity's table the rows and the key of the staged one.
fn refill(schema: &str, existing: &Object, staged: &Object, source: &str) {
    let columns = names(&staged.columns);
    let (path, has_new_key) = (existing.path(schema), existing.definition != staged.definition);

    let old_key = sql!(
        "SELECT conname::text FROM pg_constraint WHERE conrelid = $1::regclass AND contype = 'p' AND $2",
        &*path, has_new_key => |row| row.get::<String>(c"conname")
    );
    old_key.iter().for_each(|key| ddl(&format!("ALTER TABLE {path} DROP CONSTRAINT {}", quote(key))));
    if has_new_key {
        existing.columns.iter().for_each(|column| {
            ddl(&format!("ALTER TABLE {path} ALTER {} DROP NOT NULL, REPLICA IDENTITY FULL", quote(&column.name)))
        });
    }
    ddl(&format!("DELETE FROM {path}; INSERT INTO {path} ({columns}) SELECT {columns} FROM {}", staged.path(source)));
    if has_new_key {
        ddl(&format!("ALTER TABLE {path} ADD {}, REPLICA IDENTITY DEFAULT", staged.definition));
    }
}
