//! Reads a mirror's history. Of its index, only the hashes, cuts and end are taken on trust: all
//! else that the manifest holds is worked out from the files.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use nuthatch_model::{Block, FeedId, Layout, MAX_BLOCK, SegmentHash};
use nuthatch_segment::{Encoded, inspect};

use crate::mirror::{Entry, Index};
use crate::{Error, Folder, Job, Result};

/// How many segments are being fetched, hashed or summarised at once.
const CONCURRENCY: usize = 4;

pub struct History {
    pub feed: FeedId,
    /// Where the segments are.
    pub folder: Folder,
    pub segments: Vec<Seeded>,
    /// They have every row up to this block.
    pub through: Block,
}

pub struct Seeded {
    pub cut: Block,
    pub hash: SegmentHash,
    pub length: u64,
    /// Its bytes have been let go.
    pub file: Encoded,
}

/// The checked history of those of the feeds that the mirror has.
pub fn seed(mirror: Folder, feeds: Vec<(FeedId, Layout)>) -> Job<Vec<History>> {
    Job::spawn(async move {
        let index = Index::read(&mirror).await?;
        let index = index.ok_or_else(|| Error::Invalid(format!("nothing has been published at {}", mirror.url())))?;
        let mut histories = Vec::new();
        for (feed, layout) in feeds {
            if let Some((name, entry)) = find(&index, feed) {
                histories.push(history(mirror.join(name).join(feed), feed, Arc::new(layout), entry).await?);
            }
        }
        Ok(histories)
    })
}

fn find(index: &Index, feed: FeedId) -> Option<(String, Entry)> {
    let identity = feed.to_string();
    let tables = index.tables.iter().filter(|(_, entry)| entry.feed == identity);
    tables.max_by_key(|(_, entry)| entry.through).map(|(name, entry)| (name.clone(), entry.clone()))
}

async fn history(folder: Folder, feed: FeedId, layout: Arc<Layout>, entry: Entry) -> Result<History> {
    let disordered = Error::Damaged(format!("the segments of {} do not fit their cuts", folder.url()));
    let source = folder.clone();
    let start = move |(cut, hash): (Block, String)| Job::spawn(check(source.clone(), layout.clone(), cut, hash));
    let mut checks = stream::iter(entry.segments).map(start).buffered(CONCURRENCY).boxed();
    let (mut segments, mut last_cut) = (Vec::new(), -1);
    while let Some(segment) = checks.next().await {
        let segment = segment?;
        if segment.file.first_block <= last_cut || segment.cut < segment.file.last_block {
            return Err(disordered);
        }
        last_cut = segment.cut;
        segments.push(segment);
    }
    if entry.through < last_cut || entry.through > MAX_BLOCK {
        return Err(disordered);
    }
    Ok(History { feed, folder, segments, through: entry.through })
}

async fn check(folder: Folder, layout: Arc<Layout>, cut: Block, hash: String) -> Result<Seeded> {
    let malformed = |_| Error::Damaged(format!("the index has a malformed hash for {}", folder.url()));
    let hash = hash.parse::<SegmentHash>().map_err(malformed)?;
    let bytes = folder.segment(hash).await?;
    let summarise = move || {
        let file = inspect(&layout, bytes)
            .map_err(|cause| Error::Damaged(format!("segment {hash} in {}: {cause}", folder.url())))?;
        Ok(Seeded { cut, hash, length: file.bytes.len() as u64, file: Encoded { bytes: Bytes::new(), ..file } })
    };
    Job::compute(summarise).await
}
