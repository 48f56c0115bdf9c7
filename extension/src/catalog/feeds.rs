//! A feed's stored rows: hot batches and segments. Whoever changes them holds the cursor's row.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use nuthatch_bgworker::Children;
use nuthatch_model::{Block, Layout, Rows, SegmentHash};
use nuthatch_segment::{Encoded, Reader, Source, Summary, encode};

use super::homes::{self, Left};
use super::summaries;
use crate::error::{CORRUPTED, error};
use crate::pg::sql::sql;
use crate::pg::{Key, Memo, Row, Snapshot};
use crate::settings;

pub fn layout(snapshot: Snapshot, feed: i64) -> Arc<Layout> {
    thread_local!(static LAYOUTS: Memo<Option<Arc<Layout>>> = Memo::new(1 << 20));
    let parse = |row: &Row| {
        let json: String = row.get(c"layout");
        (serde_json::from_str(&json).ok(), json.len())
    };
    let layout = snapshot.find("feed", &[Key::Int(feed)], |row| LAYOUTS.with(|known| known.get(row, || parse(row))));
    layout.flatten().unwrap_or_else(|| error(CORRUPTED, format!("feed {feed} is missing from the catalog")).raise())
}

pub fn hot(feed: i64, blocks: RangeInclusive<Block>) -> Vec<Encoded> {
    let read = |row: &Row| {
        let bytes = Bytes::from(row.get::<Vec<u8>>(c"bytes"));
        // An empty summary makes the reader of these rows report them as damaged.
        let derive = || summaries::derive_for_feed(feed, &bytes).unwrap_or_default();
        Encoded {
            first_block: row.get(c"first_block"),
            last_block: row.get(c"last_block"),
            rows: row.get::<i64>(c"rows") as u64,
            weight: row.get::<i64>(c"weight") as u64,
            summary: summaries::read(row).unwrap_or_else(derive),
            bytes,
        }
    };
    sql!(
        "SELECT * FROM nuthatch.hot WHERE feed = $1 AND first_block BETWEEN $2 AND $3 ORDER BY first_block",
        feed, *blocks.start(), *blocks.end() => read
    )
}

/// The durable bytes of a segment, or with no `hash` of a hot batch.
pub fn load_file(
    snapshot: Snapshot,
    feed: i64,
    first_block: Block,
    hash: Option<SegmentHash>,
) -> Result<Bytes, String> {
    match hash {
        Some(hash) => homes::segment_bytes(snapshot, feed, first_block, hash),
        None => snapshot
            .find("hot", &[Key::Int(feed), Key::Int(first_block)], |row| row.get::<Vec<u8>>(c"bytes").into())
            .ok_or_else(|| "the hot rows are missing".to_owned()),
    }
}

pub fn put_hot(feed: i64, file: &Encoded) {
    sql!(
        "INSERT INTO nuthatch.hot VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
        feed,
        file.first_block,
        file.last_block,
        file.rows as i64,
        file.weight as i64,
        &*file.summary,
        &*file.bytes,
        Summary::FORMAT,
    );
}

pub fn drop_hot(feed: i64, blocks: RangeInclusive<Block>) {
    sql!(
        "DELETE FROM nuthatch.hot WHERE feed = $1 AND first_block BETWEEN $2 AND $3",
        feed,
        *blocks.start(),
        *blocks.end()
    );
}

pub fn put_segment(feed: i64, cut: Block, hash: SegmentHash, file: &Encoded) {
    // Writing a file that is already there mends it, and keeps a concurrent prune from taking it.
    sql!(
        "WITH listed AS (INSERT INTO nuthatch.segment VALUES ($1, $2, $3, $4, $5, octet_length($8), $6, $7, NULL, false, $9))
        INSERT INTO nuthatch.segment_file VALUES ($6, $8) ON CONFLICT (hash) DO UPDATE SET bytes = excluded.bytes",
        feed,
        file.first_block,
        file.last_block,
        cut,
        file.rows as i64,
        hash.to_string(),
        &*file.summary,
        &*file.bytes,
        Summary::FORMAT,
    );
}

/// Lists a segment that has been uploaded.
pub fn list_segment(feed: i64, cut: Block, hash: SegmentHash, file: &Encoded, home: &str) {
    sql!(
        "INSERT INTO nuthatch.segment VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, false, $10)",
        feed,
        file.first_block,
        file.last_block,
        cut,
        file.rows as i64,
        file.bytes.len() as i64,
        hash.to_string(),
        &*file.summary,
        home,
        Summary::FORMAT,
    );
}

/// Removes the segments of a feed that are cut in a range of blocks, and releases their files.
pub fn drop_segments(feed: i64, cuts: RangeInclusive<Block>) {
    let left = sql!(
        "DELETE FROM nuthatch.segment WHERE feed = $1 AND cut_block BETWEEN $2 AND $3 RETURNING hash, home, is_borrowed",
        feed, *cuts.start(), *cuts.end() => Left::read
    );
    if left.is_empty() {
        return;
    }
    homes::release(&left);
    let unused = sql!(
        "SELECT hash FROM unnest($1) AS gone (hash) WHERE NOT EXISTS (SELECT FROM nuthatch.segment s WHERE s.hash = gone.hash)",
        left.into_iter().map(|left| left.hash).collect::<Vec<_>>() => |row| row.get::<String>(c"hash")
    );
    unused.iter().flat_map(|hash| hash.parse()).for_each(|hash| settings::cache().remove(hash));
}

/// A segment, or with no hash a hot batch.
pub struct Stored {
    pub first_block: Block,
    pub hash: Option<SegmentHash>,
    /// For a hot batch, its last block.
    pub cut: Block,
    /// `None` if it has another format.
    summary: Option<Vec<u8>>,
}

impl Stored {
    /// Those of a feed that are cut above a block, in order.
    pub fn above(feed: i64, block: Block) -> Vec<Self> {
        sql!(
            "SELECT first_block, hash, cut_block, summary, summary_format FROM nuthatch.segment WHERE feed = $1 AND cut_block > $2
            UNION ALL
            SELECT first_block, NULL, last_block, summary, summary_format FROM nuthatch.hot WHERE feed = $1 AND last_block > $2
            ORDER BY 1",
            feed, block => |row| Self {
                first_block: row.get(c"first_block"),
                hash: row.optional::<String>(c"hash").and_then(|hash| hash.parse().ok()),
                cut: row.get(c"cut_block"),
                summary: summaries::read(row),
            }
        )
    }

    /// Its bytes and its summary.
    fn load(&self, feed: i64) -> Result<(Bytes, Vec<u8>), String> {
        let bytes = Snapshot::latest(|snapshot| load_file(snapshot, feed, self.first_block, self.hash))?;
        let summary = self.summary.clone().map_or_else(|| summaries::derive_for_feed(feed, &bytes), Ok)?;
        Ok((bytes, summary))
    }

    pub fn is_intact(&self, feed: i64) -> bool {
        self.load(feed).is_ok_and(|(bytes, summary)| {
            Summary::from_bytes(&summary).and_then(|summary| Source::memory(bytes, &summary)).is_ok()
        })
    }

    pub fn rows(&self, feed: i64, layout: &Layout) -> Result<Rows, String> {
        let (bytes, summary) = self.load(feed)?;
        Reader::rows(layout, &summary, bytes).map_err(|cause| cause.to_string())
    }
}

/// The children in the files that begin at or below a block.
pub fn children(feed: i64, layout: &Layout, through: Block) -> Result<Children, String> {
    let mut children = Children::default();
    for stored in Stored::above(feed, -1).iter().filter(|stored| stored.first_block <= through) {
        children.extend(layout, &stored.rows(feed, layout)?);
    }
    Ok(children)
}

/// Drops every row above a block. What is left of a segment that was cut above it is hot again.
pub fn truncate(feed: i64, keep: Block) {
    let Some(first) = Stored::above(feed, keep).into_iter().next() else { return };
    let layout = Snapshot::latest(|snapshot| layout(snapshot, feed));
    let kept = (first.first_block <= keep).then(|| {
        first.rows(feed, &layout).unwrap_or_else(|cause| {
            let message = format!("the stored rows from block {} on are damaged: {cause}", first.first_block);
            error(CORRUPTED, message).hint("Run nuthatch.repair, or rewind to a lower block.").raise()
        })
    });
    drop_segments(feed, keep + 1..=Block::MAX);
    drop_hot(feed, first.first_block..=Block::MAX);
    if let Some(kept) = kept.and_then(|rows| rows.split(keep).0) {
        put_hot(feed, &encode(&layout, &[kept]));
    }
}

/// Takes feeds back to at most a block and gives them a position of their own, from which a
/// backfill goes on. Only confirmed rows are kept, since a backfill takes all it has for final.
/// Those of a feed that is parked already are final, even if a seed has put it ahead of its cursor.
pub fn park(feeds: &[i64], keep: Block) {
    let parked: Vec<(i64, Block)> = sql!(
        "INSERT INTO nuthatch.backfill AS b (chain_id, feed, start_block, indexed_block)
        SELECT chain_id, id, start_block, least($2, confirmed_block) FROM nuthatch.feed JOIN nuthatch.cursor USING (chain_id)
        WHERE id = ANY ($1)
        ON CONFLICT (chain_id, feed) DO UPDATE SET indexed_block = $2 WHERE b.indexed_block > $2
        RETURNING feed, indexed_block",
        feeds.to_vec(), keep => |row| (row.get(c"feed"), row.get(c"indexed_block"))
    );
    parked.iter().for_each(|&(feed, block)| truncate(feed, block));
    if !parked.is_empty() {
        crate::entity::reset(None);
    }
}

/// Drops every row of a chain above a block, and clears a failure.
pub fn rewind(chain: i64, keep: Block) {
    let branch: Vec<u8> =
        sql!("SELECT branch FROM nuthatch.cursor WHERE chain_id = $1 FOR UPDATE", chain => |row| row.get(c"branch"))
            .remove(0);
    let mut branch = nuthatch_bgworker::Branch::from_bytes(&branch);
    branch.truncate(keep);
    // Rows are known to be on the branch only as far as a checkpoint or finality vouches for them.
    let keep = sql!(
        "UPDATE nuthatch.cursor SET branch = $3, head_block = -1, finalized_block = least(finalized_block, $2),
            confirmed_block = least(confirmed_block, $2), indexed_block = least(indexed_block, $2, greatest(confirmed_block, $4)),
            caught_up = false, failed = false, stalled = false, last_error = NULL, last_progress_at = clock_timestamp()
        WHERE chain_id = $1 RETURNING indexed_block",
        chain, keep, branch.to_bytes(), branch.top().map_or(-1, |top| top.number) => |row| row.get::<Block>(c"indexed_block")
    )
    .remove(0);
    sql!("UPDATE nuthatch.backfill SET indexed_block = $2 WHERE chain_id = $1 AND indexed_block > $2", chain, keep);
    super::nests::feed_ids(chain).into_values().for_each(|feed| truncate(feed, keep));
    crate::entity::reset(None);
}
