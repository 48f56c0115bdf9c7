//! Moves a mount to another nest.
//!
//! The new nest is staged as a hidden mount with a schema of its own, which is indexed as any
//! other. Once it has caught up, `schema::switch` makes the mount's schema show it.

use std::collections::HashMap;

use nuthatch_nest::{Exposure, Nest, Package, recipes};
use nuthatch_push::Allow;
use pgrx::prelude::*;
use pgrx::{JsonB, PgSqlErrorCode};

use super::{administer, mounts, packages};
use crate::catalog::nests::Mount;
use crate::errand;
use crate::error::{INVALID, OrRaise, WRONG_STATE, error, notice, required};
use crate::pg::sql::sql;
use crate::pg::{self, role::Role};
use crate::schema::objects::{Kind, Object};
use crate::schema::{self, switch};

/// A row of a plan: the action, the object, whether it breaks, and a detail.
pub(super) type Step = (String, String, bool, String);

pub(super) fn step(action: &str, object: &str, is_breaking: bool, detail: impl Into<String>) -> Step {
    (action.to_owned(), object.to_owned(), is_breaking, detail.into())
}

#[pg_extern]
#[allow(clippy::type_complexity, clippy::too_many_arguments, reason = "pgrx reads the call from the signature")]
fn migrate(
    alias: Option<&str>,
    source: Option<&str>,
    dry_run: Option<bool>,
    allow_breaking: Option<bool>,
    tenant: Option<&str>,
    files: Option<JsonB>,
    bundle: Option<&[u8]>,
    allow: Option<JsonB>,
) -> TableIterator<'static, (name!(action, String), name!(object, String), name!(breaking, bool), name!(detail, String))>
{
    let (package, allow) = (packages::read(source, files, bundle), mounts::allowed(allow));
    TableIterator::new(carry_out(required(dry_run, "dry_run"), required(allow_breaking, "allow_breaking"), || {
        let live = mounts::hold(required(tenant, "tenant"), required(alias, "alias"));
        stage(&live, &package, &live.next().as_ref().unwrap_or(&live).exposure, &allow)
    }))
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from the signature")]
fn add_recipe(
    alias: Option<&str>,
    recipe: Option<&str>,
    contract: Option<&str>,
    tenant: Option<&str>,
) -> TableIterator<'static, (name!(action, String), name!(object, String), name!(breaking, bool), name!(detail, String))>
{
    TableIterator::new(carry_out(false, false, || {
        let live = mounts::hold(required(tenant, "tenant"), required(alias, "alias"));
        let package =
            recipes::add(&packages::newest(&live), &required(recipe, "recipe").to_ascii_lowercase(), contract)
                .or_raise();
        if let Some(start) =
            Nest::load(&package).or_raise().feeds().map(|feed| feed.start()).max().filter(|&start| start > 0)
        {
            notice(format!(
                "some tables start at block {start}; a recipe is right only if its contract has no events before its start"
            ));
        }
        stage(&live, &package, &live.next().as_ref().unwrap_or(&live).exposure, &Allow::default())
    }))
}

/// Stages some changes, refuses them if they break, and switches those mounts that are ready.
pub(super) fn carry_out(is_dry_run: bool, may_break: bool, stage: impl FnOnce() -> Vec<Step>) -> Vec<Step> {
    let work = || {
        let before = Mount::migrating();
        let plan = stage();
        let broken: Vec<_> =
            plan.iter().filter(|step| step.2).map(|(_, object, _, detail)| format!("{object} ({detail})")).collect();
        if !broken.is_empty() && !may_break && !is_dry_run {
            error(WRONG_STATE, format!("the change would break {}", broken.join(", ")))
                .hint("Pass allow_breaking => true to go on, or dry_run => true to see the whole plan.")
                .raise();
        }
        for (live, staged) in Mount::migrating()
            .into_iter()
            .filter(|(_, staged)| before.iter().all(|(_, known)| known.schema != staged.schema))
        {
            let rehearsed = switch::rehearse(&live.schema, &staged.schema);
            match rehearsed.and_then(|()| if is_dry_run { Ok(true) } else { switch::try_switch(&live, &staged) }) {
                Ok(true) => {}
                Err(failure) if is_dry_run => failure.report().hint("The migration would fail so.").warn(),
                Ok(false) => notice(format!(
                    "{:?} shows the old nest until the new one has caught up; CALL nuthatch.wait waits for that",
                    live.alias
                )),
                Err(failure) if failure.code == PgSqlErrorCode::ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST => {
                    failure.report().hint("Drop or change those objects, and migrate again.").raise()
                }
                Err(failure) => failure.report().raise(),
            }
        }
        plan
    };
    if is_dry_run { pg::rehearse(|| administer(work)) } else { administer(work) }
}

/// Stages a nest in place of any that was staged before, and says how it differs from the live one.
pub(super) fn stage(live: &Mount, package: &Package, exposure: &Exposure, allow: &Allow) -> Vec<Step> {
    let nest = Nest::load(package).or_raise();
    let nid = nest.nid.to_string();
    if nest.chain_id != live.chain() {
        error(
            INVALID,
            format!(
                "nuthatch.toml: the nest is for chain {}, and {:?} is on chain {}",
                nest.chain_id,
                live.alias,
                live.chain()
            ),
        )
        .hint("Mount it under another alias.")
        .raise();
    }
    let allow = live.next().as_ref().unwrap_or(live).allow.with(allow);
    live.next().iter().for_each(|staged| schema::remove(&staged.schema, schema::Dependents::Refuse));
    if nid == live.nid && *exposure == live.exposure {
        live.grant(&allow);
        return vec![step("keep", &live.alias, false, "it shows this nest already")];
    }
    let sources = Sources::of(&nest, Some(live));
    let name: String =
        sql!("SELECT 'nuthatch_next_' || replace(gen_random_uuid()::text, '-', '') AS name" => |row| row.get(c"name"))
            .remove(0);
    let staged = Mount { schema: name, nid, exposure: exposure.clone(), is_next: true, allow, ..live.clone() };
    mounts::install(&staged, &live.schema, &nest, package);
    let (current, wanted) = (Object::all(&live.schema), Object::all(&staged.schema));
    let retyped = current
        .iter()
        .filter(|object| object.kind == Kind::Entity && !object.breaks(object.counterpart(&wanted)).is_empty());
    let kept: Vec<String> = sql!(
        "UPDATE nuthatch.entity e SET is_kept = true FROM nuthatch.entity live
        WHERE e.schema_name = $2 AND live.schema_name = $1 AND live.rows <= e.max_rows
        AND (live.name, live.definition, live.definition_format) = (e.name, e.definition, e.definition_format)
        AND e.name <> ALL ($3) RETURNING e.name",
        &*live.schema, &*staged.schema, retyped.map(|object| object.name.clone()).collect::<Vec<_>>() => |row| row.get(c"name")
    );

    let late: HashMap<_, _> = errand::staged_tables(&live.schema, &staged.schema).into_iter().collect();
    let describe = |object: &Object| {
        let existing = object.counterpart(&current);
        let (action, detail) = match object.kind {
            Kind::Table => sources.table(&object.name),
            Kind::Entity if kept.contains(&object.name) || late.get(&object.name) == Some(&true) => {
                ("keep", "unchanged")
            }
            Kind::Entity if late.contains_key(&object.name) => ("index", "filled from stored rows after the switch"),
            Kind::Entity => ("index", "computed from stored rows"),
            _ => (
                "keep",
                existing.map_or("added", |existing| {
                    if existing.definition == object.definition { "unchanged" } else { "redefined" }
                }),
            ),
        };
        let breaks = existing.map(|existing| existing.breaks(Some(object))).unwrap_or_default();
        step(
            action,
            &object.name,
            !breaks.is_empty(),
            if breaks.is_empty() { detail.to_owned() } else { breaks.join("; ") },
        )
    };
    let removed = current.iter().filter(|object| object.counterpart(&wanted).is_none());
    let removed =
        removed.map(|object| step("keep", &object.name, true, format!("the {} is removed", object.kind.name())));
    wanted.iter().map(describe).chain(removed).collect()
}

/// Where each table of a nest would get its rows from. It must be asked before the nest is stored.
pub(super) struct Sources(HashMap<String, (&'static str, &'static str)>);

impl Sources {
    pub fn of(nest: &Nest, live: Option<&Mount>) -> Self {
        super::mounts::vet_history(nest);
        let (names, identities): (Vec<_>, Vec<_>) =
            nest.tables.iter().map(|table| (table.name.clone(), table.feed.id.to_string())).unzip();
        let found = sql!(
            "SELECT name, EXISTS (SELECT FROM nuthatch.mount_table WHERE (schema_name, table_name, feed) = ($3, name, id)) AS is_own,
                EXISTS (SELECT FROM nuthatch.mount WHERE nid = $4) AS is_mounted,
                id IS NOT NULL AND NOT EXISTS (SELECT FROM nuthatch.backfill WHERE feed = id AND indexed_block < 0) AS has_history
            FROM unnest($1, $2) AS t (name, identity) LEFT JOIN nuthatch.feed USING (identity)",
            names, identities, live.map(|live| &*live.schema), nest.nid.to_string() => |row| {
                (row.get(c"name"), match [c"is_own", c"is_mounted", c"has_history"].map(|flag| row.get(flag)) {
                    [true, ..] => ("keep", "unchanged"),
                    [_, true, _] => ("merge", "shares the dataset of another mount of this nest"),
                    [.., true] => ("adopt", "its history is stored already"),
                    _ => ("index", "fetched from the chain"),
                })
            }
        );
        Self(found.into_iter().collect())
    }

    /// The action and its detail.
    pub fn table(&self, name: &str) -> (&'static str, &'static str) {
        self.0.get(name).copied().unwrap_or(("index", "filled as its source rows arrive"))
    }
}

#[pg_extern]
fn add_index(alias: Option<&str>, entity: Option<&str>, columns: Option<Vec<Option<String>>>, tenant: Option<&str>) {
    let mount = Mount::get(required(tenant, "tenant"), required(alias, "alias"));
    let columns: Vec<_> =
        required(columns, "columns").into_iter().map(|column| pg::quote(&required(column, "a column"))).collect();
    let table = format!("{}.{}", pg::quote(&mount.schema), pg::quote(required(entity, "entity")));
    Role::owner().run(None, || pg::sql::ddl(&format!("CREATE INDEX ON {table} ({})", columns.join(", "))));
}
