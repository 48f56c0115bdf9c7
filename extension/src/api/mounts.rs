//! Mounting, unmounting and pruning.

use nuthatch_bgworker::chains::Chain;
use nuthatch_model::Block;
use nuthatch_nest::{Dialect, Nest, Package};
use nuthatch_push::Allow;
use pgrx::JsonB;
use pgrx::prelude::*;

use super::{administer, packages};
use crate::catalog::feeds::Stored;
use crate::catalog::nests::{self, Mount};
use crate::catalog::{chains, feeds};
use crate::error::{DUPLICATE, FORBIDDEN, INVALID, OVER_LIMIT, OrRaise, UNDEFINED, error, notice, required, warning};
use crate::pg::role::Role;
use crate::pg::sql::sql;
use crate::pg::{self, Snapshot};
use crate::schema::{self, Dependents};
use crate::{entity, errand, notify, settings};

#[pg_extern]
#[allow(clippy::too_many_arguments, reason = "they are the call's arguments in SQL")]
fn mount(
    alias: Option<&str>,
    source: Option<&str>,
    tenant: Option<&str>,
    schema: Option<&str>,
    files: Option<JsonB>,
    bundle: Option<&[u8]>,
    allow: Option<JsonB>,
    seed: Option<&str>,
) -> String {
    if let Some(schema) = schema.filter(|schema| !(1..=63).contains(&schema.len())) {
        error(INVALID, format!("{schema:?} cannot name a schema")).hint("Use 1 to 63 bytes.").raise();
    }
    let (alias, tenant) = (required(alias, "alias"), required(tenant, "tenant"));
    mount_package(alias, tenant, schema, &packages::read(source, files, bundle), &allowed(allow), seed)
}

/// Reads the argument `allow`. It must be called with the caller's own rights.
pub(super) fn allowed(argument: Option<JsonB>) -> Allow {
    let Some(JsonB(json)) = argument else { return Allow::default() };
    let allow = Allow::parse(&json.to_string()).unwrap_or_else(|cause| {
        let example =
            r#"{"http": ["host"], "key_value": true, "folders": {"name": "/path"}, "webhooks": ["host:port"]}"#;
        error(INVALID, format!("allow is not valid: {cause}"))
            .hint(format!("Give any of the keys in {example}."))
            .raise()
    });
    if !allow.folders.is_empty() && !Role::current().may_read_server_files() {
        error(FORBIDDEN, "permission denied to give a handler a folder on the server")
            .hint("That takes a superuser or a member of pg_read_server_files.")
            .raise();
    }
    allow
}

pub(super) fn mount_package(
    alias: &str,
    tenant: &str,
    schema: Option<&str>,
    package: &Package,
    allow: &Allow,
    seed: Option<&str>,
) -> String {
    let (nest, caller) = (Nest::load(package).or_raise(), Role::current());
    let mut mount = Mount::new(tenant, alias, &nest);
    mount.schema = schema.map_or(mount.schema, str::to_owned);
    mount.allow = allow.clone();
    administer(|| match Snapshot::latest(|snapshot| Mount::find(snapshot, tenant, alias)) {
        Some(mounted) if mounted.nid == mount.nid && schema.is_none_or(|schema| schema == mounted.schema) => {
            if mounted.allow.with(allow) != mounted.allow {
                hold(tenant, alias).grant(allow);
            }
        }
        Some(mounted) => error(DUPLICATE, format!("{alias:?} is already mounted"))
            .detail(format!("It shows nest {} as schema {:?}.", mounted.nid, mounted.schema))
            .hint("nuthatch.migrate moves it to another nest.")
            .raise(),
        None => {
            ensure_chain(&nest, caller);
            vet_history(&nest);
            install(&mount, &mount.schema, &nest, package);
            seed.iter().for_each(|url| super::seed::seed(&nest, url, caller));
        }
    });
    mount.nid
}

/// `known_as` is the schema that users see.
pub(super) fn install(mount: &Mount, known_as: &str, nest: &Nest, package: &Package) {
    nest.warnings.iter().for_each(|text| warning(text).warn());
    if nest.needs_state() && chains::state_pool(nest.chain_id).is_none() {
        error(
            INVALID,
            format!("nuthatch.toml: [[calls]] need old state, and chain {:?} has no state_rpc_urls", nest.chain),
        )
        .hint("Give the chain an archive node with nuthatch.add_chain(..., state_rpc_urls => ARRAY['https://...']).")
        .raise();
    }
    errand::approve(nest, &mount.allow);
    nests::store(nest, package);
    schema::create(&mount.schema, known_as, nest, &mount.exposure);
    mount.insert();
    check_memory(nest);
    notify::moved(Some(nest.chain_id));
    crate::worker::wake_at_commit(nest.chain_id);
    if !nest.views.is_empty() {
        let dialect = if nest.dialect == Dialect::Duckdb { "DuckDB's dialect and translated" } else { "Postgres SQL" };
        notice(format!("the views of {:?} were read as {dialect}", mount.alias));
    }
}

/// History that no mount shows is adopted only as far as it can be read. The rest is fetched again.
pub(super) fn vet_history(nest: &Nest) {
    let unused: Vec<i64> = sql!(
        "SELECT id FROM nuthatch.feed WHERE identity = ANY ($1)
        AND id NOT IN (SELECT unnest(feeds) FROM nuthatch.nest JOIN nuthatch.mount USING (nid))",
        nest.feeds().map(|feed| feed.id.to_string()).collect::<Vec<_>>() => |row| row.get(c"id")
    );
    if !unused.is_empty() {
        chains::revise(nest.chain_id);
    }
    for feed in unused {
        if let Some(damaged) = Stored::above(feed, -1).into_iter().find(|stored| !stored.is_intact(feed)) {
            feeds::park(&[feed], damaged.first_block - 1);
        }
    }
}

/// A mount, which its cursor leaves alone until this transaction ends.
pub(super) fn hold(tenant: &str, alias: &str) -> Mount {
    chains::revise(Mount::get(tenant, alias).chain());
    Mount::get(tenant, alias)
}

pub(super) fn ensure_chain(nest: &Nest, caller: Role) {
    let (name, id) = (nest.chain.to_ascii_lowercase(), nest.chain_id);
    let added = sql!("SELECT chain_id FROM nuthatch.chain WHERE chain_id = $1 OR name = $2", id, &*name => |row| row.get::<i64>(c"chain_id"));
    let built_in = Chain::named(&name).map(|chain| chain.id);
    if let Some(other) = added.iter().copied().chain(built_in).find(|&other| other != id) {
        error(INVALID, format!("nuthatch.toml: chain {name:?} has id {other}, not {id}"))
            .hint("Correct chain or chain_id.")
            .raise();
    }
    if !added.is_empty() {
        return;
    }
    // A variable in a nest's URL would send one of the server's keys to the nest's author.
    if caller.is_superuser() && !nest.rpc_urls.is_empty() && !nest.rpc_urls.iter().any(|url| url.contains("${")) {
        super::chains::add(caller, &name, nest.rpc_urls.clone(), Some(id), None, None, None);
        return notice(format!("added chain {name:?} with the nest's own endpoints"));
    }
    let hint = format!("SELECT nuthatch.add_chain({}, ARRAY['https://...'], chain_id => {id});", pg::literal(&name));
    error(UNDEFINED, format!("chain {name:?} has not been added")).hint(hint).raise();
}

fn check_memory(nest: &Nest) {
    let (feeds, children): (i64, i64) = sql!(
        "WITH used AS (
            SELECT id, is_children FROM nuthatch.feed WHERE id IN (
                SELECT unnest(feeds) FROM nuthatch.nest JOIN nuthatch.mount USING (nid)
                WHERE chain_id = $1 AND (fault IS NULL OR nid = $2))
        )
        SELECT (SELECT count(*) FROM used) AS feeds, coalesce(sum(rows), 0)::bigint AS children
        FROM (SELECT feed, rows FROM nuthatch.segment UNION ALL SELECT feed, rows FROM nuthatch.hot) AS stored
        WHERE feed IN (SELECT id FROM used WHERE is_children)",
        nest.chain_id, nest.nid.to_string() => |row| (row.get(c"feeds"), row.get(c"children"))
    )[0];
    let entities = sql!(
        "SELECT FROM nuthatch.entity JOIN nuthatch.mount USING (schema_name) JOIN nuthatch.nest USING (nid) WHERE chain_id = $1",
        nest.chain_id
    );
    let allowed = settings::cursor_memory_bytes();
    let for_entities =
        if entities == 0 { 0 } else { settings::entity_memory_bytes().max(2 * entities * entity::run::MIN_BYTES) };
    let projected = nuthatch_bgworker::projected_bytes(allowed, feeds as u64, children as u64) + for_entities;
    if projected > allowed {
        let (projected, allowed) = (projected.div_ceil(1 << 20), allowed >> 20);
        error(
            OVER_LIMIT,
            format!("the cursor would need {projected} MB with this nest, and nuthatch.cursor_memory is {allowed} MB"),
        )
        .detail(format!(
            "Its chain would have about {} tables, {entities} entities and {children} children.",
            feeds / 2
        ))
        .hint("Raise nuthatch.cursor_memory, or select fewer events.")
        .raise();
    }
}

#[pg_extern]
fn unmount(alias: Option<&str>, cascade: Option<bool>, tenant: Option<&str>) {
    let dependents = if required(cascade, "cascade") { Dependents::Drop } else { Dependents::Refuse };
    administer(|| remove(&hold(required(tenant, "tenant"), required(alias, "alias")), dependents));
}

pub(super) fn remove(mount: &Mount, dependents: Dependents) {
    sql!("DELETE FROM nuthatch.publication WHERE tenant = $1 AND alias = $2", &*mount.tenant, &*mount.alias);
    mount.next().iter().chain([mount]).for_each(|mount| schema::remove(&mount.schema, dependents));
}

#[pg_extern]
fn prune() {
    administer(|| {
        sql!("SELECT chain_id FROM nuthatch.cursor ORDER BY 1" => |row| row.get(c"chain_id"))
            .into_iter()
            .for_each(chains::revise);
        sql!(
            "WITH gone AS (DELETE FROM nuthatch.nest WHERE nid NOT IN (SELECT nid FROM nuthatch.mount) RETURNING nid)
            DELETE FROM nuthatch.nest_file WHERE nid IN (SELECT nid FROM gone)"
        );
        let unused = sql!("DELETE FROM nuthatch.feed WHERE id NOT IN (SELECT unnest(feeds) FROM nuthatch.nest) RETURNING id" => |row| row.get(c"id"));
        for feed in unused {
            feeds::drop_segments(feed, -1..=Block::MAX);
            feeds::drop_hot(feed, -1..=Block::MAX);
        }
        sql!("DELETE FROM nuthatch.backfill WHERE feed NOT IN (SELECT id FROM nuthatch.feed)");
        sql!("DELETE FROM nuthatch.cursor WHERE chain_id NOT IN (SELECT chain_id FROM nuthatch.chain)");
    });
}
