//! What the status views cannot read from the catalog alone.

use pgrx::prelude::*;

use crate::catalog::health::Health;
use crate::pg::Snapshot;

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from the signature")]
fn mount_health(
    schema: &str,
    nid: &str,
) -> TableIterator<
    'static,
    (
        name!(state, String),
        name!(indexed_block, Option<i64>),
        name!(head_block, Option<i64>),
        name!(progress, f64),
        name!(rows_per_second, Option<f64>),
        name!(eta_seconds, Option<f64>),
        name!(last_progress_at, Option<TimestampWithTimeZone>),
        name!(last_error, Option<String>),
    ),
> {
    let health = Snapshot::current(|snapshot| Health::of_mount(snapshot, schema, nid));
    let [indexed, head] = [health.indexed, health.head].map(|block| (block >= 0).then_some(block));
    let at = health.last_progress_at.try_into().ok();
    TableIterator::once((
        health.state.name(),
        indexed,
        head,
        health.progress(),
        health.rows_per_second,
        health.eta_seconds(),
        at,
        health.cause,
    ))
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from the signature")]
fn cursor_health(
    chain_id: i64,
) -> TableIterator<
    'static,
    (
        name!(state, String),
        name!(pid, Option<i32>),
        name!(memory_bytes, Option<i64>),
        name!(last_error, Option<String>),
    ),
> {
    let (health, is_used) = Snapshot::current(|snapshot| {
        let nids = snapshot.scan("mount", &[], |row| row.get::<String>(c"nid"));
        let chain_of =
            |nid: &String| snapshot.find("nest", &[crate::pg::Key::Text(nid)], |row| row.get::<i64>(c"chain_id"));
        (Health::of_cursor(snapshot, chain_id), nids.iter().any(|nid| chain_of(nid) == Some(chain_id)))
    });
    // A chain with no mounts needs no worker, so it is not stalled for the lack of one.
    if !is_used && health.state != crate::catalog::health::State::Failed {
        return TableIterator::once(("paused".to_owned(), None, None, None));
    }
    TableIterator::once((health.state.name(), health.pid, health.pid.and_then(private_memory), health.cause))
}

/// What a process holds apart from shared buffers and mapped files. Only Linux tells.
fn private_memory(pid: i32) -> Option<i64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?.split_whitespace().next()?;
    Some(kilobytes.parse::<i64>().ok()? << 10)
}

#[pg_extern]
fn segment_path(hash: &str) -> Option<String> {
    Some(crate::settings::cache().path(hash.parse().ok()?).to_string_lossy().into_owned())
}
