//! Stored nests, and the feeds that they refer to.

use std::collections::HashMap;

use nuthatch_model::FeedId;
use nuthatch_nest::{Derived, Exposure, Nest, Package, Recipe, names};
use nuthatch_push::Allow;

use crate::error::{UNDEFINED, error, warning};
use crate::pg::sql::sql;
use crate::pg::{Key, Row, Snapshot};

/// Stops a nest until someone resumes its chain.
pub fn quarantine(nid: &str, cause: &str) {
    warning(format!("nuthatch has quarantined a nest: {cause:?}")).warn();
    sql!("UPDATE nuthatch.nest SET fault = $2 WHERE nid = $1", nid, cause);
}

pub fn quarantine_readers(feed: i64, cause: &str) {
    let readers = sql!("SELECT nid FROM nuthatch.nest WHERE $1 = ANY (feeds)", feed => |row| row.get::<String>(c"nid"));
    readers.iter().for_each(|nid| quarantine(nid, cause));
}

/// Stores a nest unless it is known. A feed that another nest has is shared with it, which is all
/// that adopting its history takes.
pub fn store(nest: &Nest, package: &Package) {
    let nid = nest.nid.to_string();
    let feeds: Vec<_> = nest.feeds().collect();
    let identities: Vec<_> = feeds.iter().map(|feed| feed.id.to_string()).collect();
    sql!(
        "WITH added AS (
            INSERT INTO nuthatch.feed (id, identity, chain_id, is_children, start_block, layout, is_calls)
            SELECT nextval('nuthatch.feed_id'), identity, $1, is_children, start_block, layout, is_calls
            FROM unnest($2, $3, $4, $5, $6) AS f (identity, is_children, start_block, layout, is_calls)
            ON CONFLICT (identity) DO NOTHING RETURNING id, start_block
        )
        INSERT INTO nuthatch.backfill (chain_id, feed, start_block, indexed_block) SELECT $1, id, start_block, -1 FROM added",
        nest.chain_id,
        identities.clone(),
        feeds.iter().map(|feed| matches!(feed.recipe, Recipe::Children(_))).collect::<Vec<_>>(),
        feeds.iter().map(|feed| feed.start()).collect::<Vec<_>>(),
        feeds.iter().map(|feed| serde_json::to_string(&feed.layout).expect("a layout is JSON")).collect::<Vec<_>>(),
        feeds.iter().map(|feed| matches!(feed.recipe, Recipe::Derived(Derived::Calls(_)))).collect::<Vec<_>>(),
    );
    let added = sql!(
        "INSERT INTO nuthatch.nest (nid, chain_id, registry_hash, data_id, feeds)
        VALUES ($1, $2, $3, $4, ARRAY(SELECT id FROM nuthatch.feed WHERE identity = ANY ($5) ORDER BY id)) ON CONFLICT DO NOTHING",
        &*nid, nest.chain_id, nest.registry.to_string(), nest.data_id.to_string(), identities,
    );
    for (path, content) in package.files().filter(|_| added > 0) {
        sql!("INSERT INTO nuthatch.nest_file VALUES ($1, $2, $3)", &*nid, path, content);
    }
}

pub fn package(nid: &str) -> Result<Option<Package>, String> {
    let files = sql!("SELECT path, content FROM nuthatch.nest_file WHERE nid = $1", nid => |row| (row.get(c"path"), row.get(c"content")));
    (!files.is_empty()).then(|| Package::from_files(files).map_err(|cause| cause.to_string())).transpose()
}

/// Builds a stored nest's decoders again, and checks that they are the ones its rows came from.
pub fn load(nid: &str) -> Result<Nest, String> {
    let nest = Nest::load(&package(nid)?.ok_or("the nest's files are missing")?).map_err(|cause| cause.to_string())?;
    if nest.nid.to_string() == nid {
        Ok(nest)
    } else {
        Err(format!("the stored files and their decoders give NID {}", nest.nid))
    }
}

pub fn feed_ids(chain: i64) -> HashMap<FeedId, i64> {
    let identity = |text: String| text.parse().expect("an identity is a hash");
    let rows = sql!("SELECT identity, id FROM nuthatch.feed WHERE chain_id = $1", chain => |row| (identity(row.get(c"identity")), row.get(c"id")));
    rows.into_iter().collect()
}

#[derive(Clone)]
pub struct Mount {
    pub tenant: String,
    pub alias: String,
    /// It is staged to take the place of the mount that has its name.
    pub is_next: bool,
    pub schema: String,
    pub nid: String,
    pub exposure: Exposure,
    pub allow: Allow,
}

impl Mount {
    /// One that is yet to be inserted, with the usual schema.
    pub fn new(tenant: &str, alias: &str, nest: &Nest) -> Self {
        let (tenant, alias) = (super::chains::name(tenant, "tenant"), super::chains::name(alias, "alias"));
        let schema = if tenant == "default" { alias.clone() } else { names::fit(&format!("{tenant}__{alias}")) };
        Self {
            tenant,
            alias,
            is_next: false,
            schema,
            nid: nest.nid.to_string(),
            exposure: Exposure::Open,
            allow: Allow::default(),
        }
    }

    pub fn insert(&self) {
        let exposure = serde_json::to_string(&self.exposure).expect("it is JSON");
        sql!(
            "WITH announced AS (INSERT INTO nuthatch.announced SELECT $4, -1 WHERE NOT $3)
            INSERT INTO nuthatch.mount VALUES ($1, $2, $3, $4, $5, $6, $7)",
            &*self.tenant,
            &*self.alias,
            self.is_next,
            &*self.schema,
            &*self.nid,
            exposure,
            self.allow.to_json()
        );
    }

    /// Adds to what the mount and its later nests may do. The caller holds the cursor's row.
    pub fn grant(&self, more: &Allow) {
        sql!(
            "UPDATE nuthatch.mount SET allow = $2 WHERE schema_name = $1",
            &*self.schema,
            self.allow.with(more).to_json()
        );
    }

    pub fn read(row: &Row) -> Self {
        let [tenant, alias, schema, nid, exposure] =
            [c"tenant", c"alias", c"schema_name", c"nid", c"exposure"].map(|name| row.get::<String>(name));
        Self {
            tenant,
            alias,
            is_next: row.get(c"is_next"),
            schema,
            nid,
            exposure: serde_json::from_str(&exposure).unwrap_or(Exposure::Deny),
            allow: Allow::parse(&row.get::<String>(c"allow")).unwrap_or_default(),
        }
    }

    /// The mount, and after it the one that is staged for it.
    pub fn both(snapshot: Snapshot, tenant: &str, alias: &str) -> Vec<Self> {
        let key = [tenant, alias].map(str::to_ascii_lowercase);
        snapshot.scan("mount", &[Key::Text(&key[0]), Key::Text(&key[1])], Self::read)
    }

    pub fn find(snapshot: Snapshot, tenant: &str, alias: &str) -> Option<Self> {
        Self::both(snapshot, tenant, alias).into_iter().next()
    }

    pub fn next(&self) -> Option<Self> {
        Snapshot::latest(|snapshot| Self::both(snapshot, &self.tenant, &self.alias)).pop().filter(|mount| mount.is_next)
    }

    /// Each mount that has one staged for it, and that one.
    pub fn migrating() -> Vec<(Self, Self)> {
        let all = Snapshot::latest(|snapshot| snapshot.scan("mount", &[], Self::read));
        all.windows(2).filter(|pair| pair[1].is_next).map(|pair| (pair[0].clone(), pair[1].clone())).collect()
    }

    pub fn chain(&self) -> i64 {
        Snapshot::latest(|snapshot| super::health::Health::of_nest(snapshot, &self.nid)).chain
    }

    pub fn get(tenant: &str, alias: &str) -> Self {
        Snapshot::latest(|snapshot| Self::find(snapshot, tenant, alias)).unwrap_or_else(|| {
            let message = format!("tenant {tenant:?} has no mount {alias:?}");
            error(UNDEFINED, message).hint("nuthatch.status lists the mounts.").raise()
        })
    }
}
