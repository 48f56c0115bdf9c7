//! A mount's sealed history as Delta Lake tables, with an index of them for seeding.
//!
//! Files are written first, then each table's commit, then the index. So the index is never ahead of
//! a log, and a publisher that was stopped half-way goes on by reading the commits that it lacks.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use nuthatch_model::{Block, FeedId, Layout, SegmentHash};
use object_store::PutMode;
use serde::{Deserialize, Serialize};

use crate::delta::{self, Log};
use crate::{Error, Folder, Result};

const INDEX: &str = "nuthatch.json";
const FORMAT: u32 = 1;
const UPLOADS: usize = 4;

/// A segment as the manifest has it.
#[derive(Clone, Copy, Debug)]
pub struct Listed {
    pub hash: SegmentHash,
    pub first_block: Block,
    pub last_block: Block,
    pub cut: Block,
    pub rows: u64,
    pub length: u64,
}

pub struct Table {
    pub name: String,
    pub feed: FeedId,
    pub layout: Layout,
    pub segments: Vec<Listed>,
    /// The segments have every row up to this block, which is final.
    pub through: Block,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Index {
    format: u32,
    mount: String,
    pub tables: BTreeMap<String, Entry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub feed: String,
    /// How many commits of the table's log this reflects.
    commits: u64,
    pub through: Block,
    /// The cut and the hash of each, in order.
    pub segments: Vec<(Block, String)>,
}

impl Index {
    pub async fn read(folder: &Folder) -> Result<Option<Self>> {
        let Some(bytes) = folder.get(INDEX.to_owned()).await? else { return Ok(None) };
        let is_name = |name: &String| {
            !name.is_empty() && !name.starts_with('.') && !name.contains(|c: char| "/?#".contains(c) || c.is_control())
        };
        match serde_json::from_slice::<Self>(&bytes) {
            Ok(index) if index.format == FORMAT && index.tables.keys().all(is_name) => Ok(Some(index)),
            _ => Err(Error::Invalid(format!("{}/{INDEX} is damaged, or was written by a later version", folder.url()))),
        }
    }
}

pub struct Mirror {
    folder: Folder,
    mount: String,
    /// The last update was ours and complete, so no log is ahead of the index.
    is_settled: bool,
    /// Files that a log lists are read back too, until an update is complete.
    is_doubted: bool,
    /// The files that an incomplete update has dealt with, so that its next try gets further.
    sound: BTreeSet<String>,
}

impl Mirror {
    /// `mount` names the one mount that may publish there.
    pub fn new(folder: Folder, mount: String) -> Self {
        Self { folder, mount, is_settled: false, is_doubted: false, sound: BTreeSet::new() }
    }

    /// Has the next update check every file, and replace those that are missing or damaged.
    pub fn doubted(self) -> Self {
        Self { is_doubted: true, ..self }
    }

    /// Brings the mirror in line with some tables. `load` gives the bytes of a segment.
    pub async fn update(
        &mut self,
        tables: &[Table],
        load: impl AsyncFn(FeedId, Listed) -> Result<Bytes>,
    ) -> Result<()> {
        let was_settled = std::mem::take(&mut self.is_settled);
        let found = Index::read(&self.folder).await?;
        let empty = || Index { format: FORMAT, mount: self.mount.clone(), tables: BTreeMap::new() };
        let mut index = found.clone().unwrap_or_else(empty);
        if index.mount != self.mount {
            return Err(Error::Invalid(format!("{} is the mirror of mount {:?}", self.folder.url(), index.mount)));
        }
        for table in tables {
            let mut log = self.log(&table.name, index.tables.get(&table.name));
            if !was_settled || !log.shows(table) {
                log.catch_up().await?;
            }
            let folder = log.folder.join(table.feed);
            let name = |hash: SegmentHash| format!("{}/{}", table.name, delta::path(table.feed, hash));
            let mut due = table.segments.clone();
            due.retain(|segment| {
                (self.is_doubted || !log.has(table.feed, segment)) && !self.sound.contains(&name(segment.hash))
            });
            let copies = due.into_iter().map(|segment| copy(&folder, table.feed, segment, &load));
            let mut copies = stream::iter(copies).buffer_unordered(UPLOADS);
            while let Some(hash) = copies.try_next().await? {
                self.sound.insert(name(hash));
            }
            if !log.shows(table) {
                log.commit(Some(table)).await?;
            }
            let segments = table.segments.iter().map(|segment| (segment.cut, segment.hash.to_string())).collect();
            let entry = Entry { feed: table.feed.to_string(), commits: log.commits, through: table.through, segments };
            index.tables.insert(table.name.clone(), entry);
        }
        // A table that a migration has dropped must not go on looking current.
        for (name, entry) in index.tables.iter_mut().filter(|(name, _)| tables.iter().all(|table| table.name != **name))
        {
            let mut log = self.log(name, Some(&*entry));
            log.catch_up().await?;
            if !log.files.is_empty() {
                log.commit(None).await?;
            }
            *entry =
                Entry { feed: log.feed.unwrap_or_default(), commits: log.commits, through: -1, segments: Vec::new() };
        }
        if found.as_ref() != Some(&index) {
            let bytes = serde_json::to_vec(&index).expect("an index is JSON");
            self.folder.put(INDEX.to_owned(), bytes.into(), PutMode::Overwrite).await?;
        }
        (self.is_settled, self.is_doubted, self.sound) = (true, false, BTreeSet::new());
        Ok(())
    }

    /// A table's log as the index has it.
    fn log(&self, name: &str, entry: Option<&Entry>) -> Log {
        let mut log = Log { folder: self.folder.join(name), commits: 0, feed: None, files: Default::default() };
        if let Some(entry) = entry {
            let hashes = entry.segments.iter().filter_map(|(_, hash)| hash.parse().ok());
            log.files = hashes.map(|hash| delta::path(&entry.feed, hash)).collect();
            (log.commits, log.feed) = (entry.commits, Some(entry.feed.clone()));
        }
        log
    }
}

/// Uploads a segment unless the folder has it whole.
async fn copy(
    folder: &Folder,
    feed: FeedId,
    segment: Listed,
    load: &impl AsyncFn(FeedId, Listed) -> Result<Bytes>,
) -> Result<SegmentHash> {
    match folder.segment(segment.hash).await.map(drop) {
        Err(Error::Damaged(_)) => folder.put_segment(segment.hash, load(feed, segment).await?).await?,
        outcome => outcome?,
    }
    Ok(segment.hash)
}
