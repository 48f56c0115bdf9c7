//! Choosing the home of segments, deleting from it, and publishing. Workers do the copying.

use nuthatch_lake::Folder;
use nuthatch_model::SegmentHash;
use pgrx::prelude::*;

use super::administer;
use crate::catalog::nests::Mount;
use crate::catalog::{chains, homes};
use crate::error::{DUPLICATE, FORBIDDEN, INVALID, UNDEFINED, error, required};
use crate::pg::role::Role;
use crate::pg::sql::sql;
use crate::settings;

/// How many objects are being deleted at once.
const DELETES: usize = 32;

/// With the names that follow it, a URL must fit the 1,024 bytes of a key.
const MAX_URL_BYTES: usize = 700;

#[pg_extern]
fn set_store(url: Option<&str>) {
    let folder = url.map(writable);
    administer(|| {
        sql!("DELETE FROM nuthatch.store");
        if let Some(folder) = &folder {
            sql!("INSERT INTO nuthatch.store (url) VALUES ($1)", folder.url());
        }
        sql!("SELECT chain_id FROM nuthatch.cursor ORDER BY 1" => |row| row.get(c"chain_id"))
            .into_iter()
            .for_each(chains::revise);
    });
}

/// A folder that the caller may have the server write to.
fn writable(url: &str) -> Folder {
    if url.len() > MAX_URL_BYTES {
        error(INVALID, format!("a URL cannot be longer than {MAX_URL_BYTES} bytes")).raise();
    }
    let folder = Folder::parse(url, settings::store_timeout()).unwrap_or_else(|cause| homes::raise(cause));
    if folder.is_local() && sql!("SELECT WHERE pg_catalog.pg_has_role('pg_write_server_files', 'USAGE')") == 0 {
        error(FORBIDDEN, "permission denied to write to the server's disk")
            .hint("Use an s3:// URL, or be granted pg_write_server_files.")
            .raise();
    }
    folder.check().unwrap_or_else(|cause| homes::raise(cause));
    folder
}

#[pg_extern]
fn purge_store(grace: Option<Interval>, inherited: Option<bool>) -> i64 {
    let (grace, inherited) = (required(grace, "grace"), required(inherited, "inherited"));
    Role::system().run(None, || {
        if sql!("SELECT WHERE $1 < interval '0'", grace) > 0 {
            error(INVALID, "grace must not be negative").raise();
        }
        let uploader = homes::uploader();
        // What this transaction has retired is later than now(), and must stay in case of a rollback.
        // What another database has uploaded may still be listed there.
        let due: Vec<(String, String)> = sql!(
            "SELECT home, hash FROM nuthatch.retired r WHERE retired_at < now() - $1
            AND ($3 OR split_part(home, '/', -3) = $2)
            AND NOT EXISTS (SELECT FROM nuthatch.segment s WHERE s.hash = r.hash AND s.home = r.home)
            AND NOT EXISTS (SELECT FROM nuthatch.cursor, nuthatch.store WHERE r.home = concat_ws('/', url, $2, chain_id, revision))",
            grace, &*uploader, inherited => |row| (row.get(c"home"), row.get(c"hash"))
        );
        for batch in due.chunks(DELETES) {
            let delete = |(home, hash): &(String, String)| Some(homes::folder(home).delete_segment(hash.parse::<SegmentHash>().ok()?));
            let jobs: Vec<_> = batch.iter().filter_map(delete).collect();
            jobs.into_iter().try_for_each(homes::wait).unwrap_or_else(|cause| homes::raise(cause));
            for (home, hash) in batch {
                sql!("DELETE FROM nuthatch.retired WHERE home = $1 AND hash = $2", &**home, &**hash);
            }
        }
        due.len() as i64
    })
}

#[pg_extern]
fn publish(alias: Option<&str>, url: Option<&str>, tenant: Option<&str>) {
    let folder = writable(required(url, "url"));
    administer(|| {
        let mount = Mount::get(required(tenant, "tenant"), required(alias, "alias"));
        let (tenant, alias, url) = (&*mount.tenant, &*mount.alias, folder.url());
        if sql!("SELECT FROM nuthatch.publication WHERE url = $3 AND (tenant, alias) <> ($1, $2)", tenant, alias, url)
            > 0
        {
            error(DUPLICATE, format!("another mount is published at {url}")).hint("Give each its own URL.").raise();
        }
        chains::revise(mount.chain());
        sql!("DELETE FROM nuthatch.publication WHERE tenant = $1 AND alias = $2", tenant, alias);
        sql!("INSERT INTO nuthatch.publication VALUES ($1, $2, $3)", tenant, alias, url);
    });
}

#[pg_extern]
fn unpublish(alias: Option<&str>, tenant: Option<&str>) {
    administer(|| {
        let mount = Mount::get(required(tenant, "tenant"), required(alias, "alias"));
        chains::revise(mount.chain());
        if sql!("DELETE FROM nuthatch.publication WHERE tenant = $1 AND alias = $2", &*mount.tenant, &*mount.alias) == 0
        {
            let message = format!("mount {:?} is not published", mount.alias);
            error(UNDEFINED, message).hint("nuthatch.publications lists those that are.").raise();
        }
    });
}
