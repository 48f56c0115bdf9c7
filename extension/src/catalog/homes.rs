//! Where a segment's durable bytes are: in `segment_file`, or in the folder that its row names.
//!
//! A cursor uploads to a folder named by its database, chain and revision. Whatever stops listing
//! an object comes with a new revision, so an object that is retired is never listed again and can be
//! deleted with no regard to uploads in progress.

use bytes::Bytes;
use nuthatch_bgworker::Place;
use nuthatch_lake::{Error, Folder, Job, Listed};
use nuthatch_model::{Block, SegmentHash};

use crate::error::{CORRUPTED, INVALID, UNREACHABLE, error};
use crate::pg::sql::sql;
use crate::pg::{self, Key, Row, Snapshot};
use crate::settings;

/// A folder that requests can be made to.
pub fn folder(url: &str) -> Folder {
    let started = if nuthatch_lake::has_started() { Ok(()) } else { pg::thread::without_signals(nuthatch_lake::start) };
    started.and_then(|()| Folder::parse(url, settings::store_timeout())).unwrap_or_else(|cause| raise(cause))
}

/// Waits for a job while staying open to cancellation.
pub fn wait<T: Send + 'static>(job: Job<T>) -> nuthatch_lake::Result<T> {
    job.wait(|| {
        pg::check_interrupts();
        true
    })
}

pub fn raise(cause: Error) -> ! {
    match cause {
        Error::Invalid(cause) => error(INVALID, cause).raise(),
        Error::Damaged(cause) => error(CORRUPTED, cause).raise(),
        Error::Unreachable(cause) => unreachable(cause),
    }
}

fn unreachable(cause: String) -> ! {
    error(UNREACHABLE, "could not reach the object store")
        .detail(cause)
        .hint("Retry once it answers. nuthatch.store_timeout sets the deadline of a request.")
        .raise()
}

/// Where a cursor at a revision uploads to, if the database has a store.
pub fn current(chain: i64, revision: i64) -> Option<Folder> {
    let url = sql!("SELECT url FROM nuthatch.store" => |row| row.get::<String>(c"url")).pop()?;
    Some(folder(&url).join(uploader()).join(chain).join(revision))
}

/// Names this database and none of its copies: a clone has another OID, a restored dump another OID
/// or cluster, and a promoted standby or recovered backup another timeline. It raises on a standby.
pub fn uploader() -> String {
    sql!(
        "SELECT format('%s-%s-%s', to_hex(system_identifier), left(pg_walfile_name(pg_current_wal_insert_lsn()), 8), $1) AS name
        FROM pg_control_system()",
        i64::from(pg::database().to_u32()) => |row| row.get::<String>(c"name")
    )
    .remove(0)
}

/// Bytes that come from the database have not been checked.
pub fn place(snapshot: Snapshot, feed: i64, first_block: Block) -> Option<Place> {
    let read = |row: &Row| (row.get::<String>(c"hash"), row.optional::<String>(c"home"));
    match snapshot.find("segment", &[Key::Int(feed), Key::Int(first_block)], read)? {
        (_, Some(home)) => Some(Place::Store(folder(&home))),
        (hash, None) => snapshot
            .find("segment_file", &[Key::Text(&hash)], |row| Place::Database(row.get::<Vec<u8>>(c"bytes").into())),
    }
}

/// A segment's durable bytes, if they are there and match its hash. If its store cannot say, this
/// raises, since an outage must never pass for damage.
pub fn segment_bytes(snapshot: Snapshot, feed: i64, first_block: Block, hash: SegmentHash) -> Result<Bytes, String> {
    match place(snapshot, feed, first_block).ok_or("its bytes are missing")? {
        Place::Database(bytes) if SegmentHash::of(&bytes) == hash => Ok(bytes),
        Place::Database(_) => Err("its bytes do not match its hash".to_owned()),
        Place::Store(home) => wait(home.segment(hash)).map_err(|cause| match cause {
            Error::Damaged(cause) => cause,
            Error::Invalid(cause) | Error::Unreachable(cause) => unreachable(cause),
        }),
    }
}

/// Reads a row of the manifest.
pub fn listed(row: &Row) -> Listed {
    let hash = row.get::<String>(c"hash");
    Listed {
        hash: hash.parse().unwrap_or_else(|_| error(CORRUPTED, format!("{hash:?} is not a segment's hash")).raise()),
        first_block: row.get(c"first_block"),
        last_block: row.get(c"last_block"),
        cut: row.get(c"cut_block"),
        rows: row.get::<i64>(c"rows") as u64,
        length: row.get::<i64>(c"length") as u64,
    }
}

/// Records that a segment's bytes are in a new place. Older snapshots still find them in the old one.
pub fn relocate(feed: i64, first_block: Block, hash: SegmentHash, place: &Place) {
    let home = match place {
        Place::Store(home) => Some(home.url()),
        Place::Database(bytes) => {
            sql!(
                "INSERT INTO nuthatch.segment_file VALUES ($1, $2) ON CONFLICT (hash) DO UPDATE SET bytes = excluded.bytes",
                hash.to_string(),
                &**bytes,
            );
            None
        }
    };
    let left = sql!(
        "UPDATE nuthatch.segment s SET home = $3, is_borrowed = false FROM nuthatch.segment was
        WHERE (s.feed, s.first_block) = ($1, $2) AND (was.feed, was.first_block) = ($1, $2)
        RETURNING was.hash, was.home, was.is_borrowed",
        feed, first_block, home => Left::read
    );
    release(&left);
}

/// A place that a segment is no longer listed in.
pub struct Left {
    pub hash: String,
    home: Option<String>,
    is_borrowed: bool,
}

impl Left {
    pub fn read(row: &Row) -> Self {
        Self { hash: row.get(c"hash"), home: row.optional(c"home"), is_borrowed: row.get(c"is_borrowed") }
    }
}

/// Deletes the bytes in the database that no segment needs any more, and retires those in a store.
pub fn release(left: &[Left]) {
    let (hashes, homes): (Vec<_>, Vec<_>) = left
        .iter()
        .filter(|left| !left.is_borrowed)
        .map(|left| (left.hash.clone(), left.home.clone().unwrap_or_default()))
        .unzip();
    sql!(
        "WITH gone AS (SELECT DISTINCT * FROM unnest($1, $2) AS g (hash, home)),
        retired AS (
            INSERT INTO nuthatch.retired SELECT home, hash, clock_timestamp() FROM gone WHERE home <> ''
            ON CONFLICT (home, hash) DO UPDATE SET retired_at = excluded.retired_at
        )
        DELETE FROM nuthatch.segment_file f WHERE hash IN (SELECT hash FROM gone WHERE home = '')
        AND NOT EXISTS (SELECT FROM nuthatch.segment s WHERE s.hash = f.hash AND s.home IS NULL)",
        hashes,
        homes,
    );
}
