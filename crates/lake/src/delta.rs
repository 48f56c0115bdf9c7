//! The log of a Delta Lake table: numbered files of JSON actions, each created only if it is absent.

use std::collections::BTreeSet;
use std::time::SystemTime;

use arrow_schema::DataType;
use nuthatch_model::{FeedId, Layout, SegmentHash};
use object_store::PutMode;
use serde_json::{Value, json};

use crate::{Error, Folder, Listed, Result, Table};

/// The table property that marks a table as ours, and says whose rows it has.
const FEED: &str = "nuthatch.feed";

pub(crate) struct Log {
    pub folder: Folder,
    /// How many commits have been read or written.
    pub commits: u64,
    pub feed: Option<String>,
    /// The paths of the table's files.
    pub files: BTreeSet<String>,
}

/// Where a segment lies in its table's folder.
pub(crate) fn path(feed: impl std::fmt::Display, hash: SegmentHash) -> String {
    format!("{feed}/{}", crate::folder::file(hash))
}

impl Log {
    /// Reads the commits that follow the known ones.
    pub async fn catch_up(&mut self) -> Result<()> {
        let url = self.folder.url().to_owned();
        let foreign = || Error::Invalid(format!("{url} holds a table that Nuthatch did not publish"));
        while let Some(commit) = self.folder.get(self.next_name()).await? {
            for action in serde_json::Deserializer::from_slice(&commit).into_iter::<Value>() {
                let action = action.map_err(|_| foreign())?;
                if let Some(metadata) = action.get("metaData") {
                    self.feed = metadata["configuration"][FEED].as_str().map(str::to_owned);
                } else if let Some(path) = action["add"]["path"].as_str() {
                    self.files.insert(path.to_owned());
                } else if let Some(path) = action["remove"]["path"].as_str() {
                    self.files.remove(path);
                }
            }
            self.feed.as_ref().ok_or_else(foreign)?;
            self.commits += 1;
        }
        Ok(())
    }

    pub fn has(&self, feed: FeedId, segment: &Listed) -> bool {
        self.files.contains(&path(feed, segment.hash))
    }

    /// Whether it has exactly the table's segments.
    pub fn shows(&self, table: &Table) -> bool {
        self.feed == Some(table.feed.to_string())
            && self.files.len() == table.segments.len()
            && table.segments.iter().all(|segment| self.has(table.feed, segment))
    }

    /// Makes it show a table whose files are in place, or no rows at all, in one commit.
    pub async fn commit(&mut self, table: Option<&Table>) -> Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64);
        let mut actions =
            vec![json!({"commitInfo": {"timestamp": now, "operation": "WRITE", "engineInfo": "nuthatch"}})];
        let (mut feed, mut files) = (self.feed.clone(), BTreeSet::new());
        if self.commits == 0 {
            actions.push(json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}));
        }
        if let Some(table) = table {
            feed = Some(table.feed.to_string());
            if feed != self.feed {
                actions.push(self.metadata(table, now));
            }
            for segment in &table.segments {
                files.insert(path(table.feed, segment.hash));
                actions.extend((!self.has(table.feed, segment)).then(|| add(table, segment, now)));
            }
        }
        let remove = |path: &String| json!({"remove": {"path": path, "deletionTimestamp": now, "dataChange": true}});
        actions.extend(self.files.difference(&files).map(remove));
        let lines: Vec<_> = actions.into_iter().map(|action| action.to_string()).collect();
        self.folder.put(self.next_name(), (lines.join("\n") + "\n").into(), PutMode::Create).await?;
        (self.commits, self.feed, self.files) = (self.commits + 1, feed, files);
        Ok(())
    }

    fn next_name(&self) -> String {
        format!("_delta_log/{:020}.json", self.commits)
    }

    fn metadata(&self, table: &Table, now: u64) -> Value {
        // A table keeps its id when a migration gives it other rows.
        let hex = SegmentHash::of(self.folder.url().as_bytes()).to_string();
        let id = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..32]].join("-");
        json!({"metaData": {
            "id": id,
            "format": {"provider": "parquet", "options": {}},
            "schemaString": schema(&table.layout).to_string(),
            "partitionColumns": [],
            "configuration": {(FEED): table.feed.to_string()},
            "createdTime": now,
        }})
    }
}

fn add(table: &Table, segment: &Listed, now: u64) -> Value {
    let block = table.layout.fields[Layout::BLOCK].name.as_str();
    let stats = json!({
        "numRecords": segment.rows,
        "minValues": {(block): segment.first_block},
        "maxValues": {(block): segment.last_block},
        "nullCount": {(block): 0},
    });
    json!({"add": {
        "path": path(table.feed, segment.hash),
        "partitionValues": {},
        "size": segment.length,
        "modificationTime": now,
        "dataChange": true,
        "stats": stats.to_string(),
    }})
}

fn schema(layout: &Layout) -> Value {
    let describe = |field: &arrow_schema::FieldRef| {
        let ty = match field.data_type() {
            DataType::Boolean => "boolean",
            DataType::Int32 => "integer",
            DataType::Int64 => "long",
            DataType::Decimal128(..) => "decimal(38,0)",
            DataType::Utf8 => "string",
            _ => "binary",
        };
        json!({"name": field.name(), "type": ty, "nullable": field.is_nullable(), "metadata": {}})
    };
    let fields: Vec<_> = layout.schema().fields().iter().map(describe).collect();
    json!({"type": "struct", "fields": fields})
}
