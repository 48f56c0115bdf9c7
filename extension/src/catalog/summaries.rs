//! The summaries of segments and hot batches. One of another format is never parsed: a reader derives it
//! from the file's bytes, and the chain's worker stores the result.

use bytes::Bytes;
use nuthatch_model::{Block, Layout, SegmentHash};
use nuthatch_segment::{Summary, inspect};

use super::feeds;
use crate::pg::sql::sql;
use crate::pg::{Row, Snapshot};

/// The summary in a row of `segment` or `hot`, or `None` if it has another format.
pub fn read(row: &Row) -> Option<Vec<u8>> {
    (row.get::<i64>(c"summary_format") == Summary::FORMAT).then(|| row.get(c"summary"))
}

pub fn derive(layout: &Layout, file: &Bytes) -> Result<Vec<u8>, String> {
    inspect(layout, file.clone()).map(|inspected| inspected.summary).map_err(|cause| cause.to_string())
}

pub fn derive_for_feed(feed: i64, file: &Bytes) -> Result<Vec<u8>, String> {
    derive(&Snapshot::latest(|snapshot| feeds::layout(snapshot, feed)), file)
}

/// A segment, or with no hash a hot batch, whose summary has another format.
pub struct OutdatedFile {
    pub feed: i64,
    pub first_block: Block,
    hash: Option<SegmentHash>,
}

impl OutdatedFile {
    pub fn list(chain: i64) -> Vec<Self> {
        sql!(
            "SELECT feed, first_block, hash FROM (
                SELECT feed, first_block, hash, summary_format FROM nuthatch.segment
                UNION ALL SELECT feed, first_block, NULL, summary_format FROM nuthatch.hot
            ) AS files JOIN nuthatch.feed ON id = feed WHERE chain_id = $1 AND summary_format <> $2",
            chain, Summary::FORMAT => |row| Self {
                feed: row.get(c"feed"),
                first_block: row.get(c"first_block"),
                hash: row.optional::<String>(c"hash").and_then(|hash| hash.parse().ok()),
            }
        )
    }

    /// Stores its summary in the current format. The caller holds the cursor's row. A file that is damaged,
    /// or has been deleted since it was listed, is skipped: a scan that needs it reports the damage.
    pub fn rewrite_summary(&self) {
        let file = Snapshot::latest(|snapshot| feeds::load_file(snapshot, self.feed, self.first_block, self.hash));
        let Ok(summary) = file.and_then(|file| derive_for_feed(self.feed, &file)) else { return };
        let table = if self.hash.is_some() { "segment" } else { "hot" };
        sql!(
            &format!(
                "UPDATE nuthatch.{table} SET summary = $3, summary_format = $4
                WHERE feed = $1 AND first_block = $2 AND summary_format <> $4"
            ),
            self.feed,
            self.first_block,
            summary,
            Summary::FORMAT,
        );
    }
}
