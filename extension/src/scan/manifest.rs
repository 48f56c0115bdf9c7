//! Lists a feed's segments and hot batches for a scan.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nuthatch_model::{Block, Layout};
use nuthatch_query::{Counters, Part, Table};
use nuthatch_segment::{Remote, Summary};

use super::host;
use crate::catalog::{feeds, summaries};
use crate::error::{CORRUPTED, error};
use crate::pg::{Key, Memo, Row, Snapshot};
use crate::settings;

/// With this many parts, a table changes too slowly for a plan to suffer from a listing this old.
const LARGE_PARTS: usize = 32;
const ESTIMATE_LIFE: Duration = Duration::from_secs(1);

thread_local! {
    /// This is room for the segments of about 300 million rows.
    static ENTRIES: Memo<Rc<Entry>> = Memo::new(8 << 20);
    static ESTIMATES: RefCell<Vec<(Instant, Rc<Table>)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Segment,
    Hot,
}

struct Entry {
    part: Part,
    home: Option<String>,
}

/// Both reads share one snapshot. With two, a seal between them would double or lose its rows.
pub fn table(snapshot: Snapshot, feed: i64, layout: Arc<Layout>, blocks: RangeInclusive<Block>) -> Table {
    let (from, through) = blocks.into_inner();
    let mut lister = Lister { snapshot, feed, layout: &layout, remote: None };
    // Whoever follows a table's end would otherwise parse, and remember, all of its history.
    let mut part =
        |row: &Row, kind| (from == 0 || row.get::<Block>(c"last_block") >= from).then(|| lister.part(row, kind));
    let mut parts = snapshot.scan("segment", &[Key::Int(feed)], |row| part(row, Kind::Segment));
    parts.extend(snapshot.scan("hot", &[Key::Int(feed)], |row| part(row, Kind::Hot)));
    table_of(feed, layout, parts.into_iter().flatten().collect(), through)
}

/// A table that has only its first segment, unless there is none.
pub fn head(snapshot: Snapshot, feed: i64, layout: Arc<Layout>, through: Block) -> Option<Table> {
    let mut lister = Lister { snapshot, feed, layout: &layout, remote: None };
    let first = snapshot.first("segment", &[Key::Int(feed)], |row| lister.part(row, Kind::Segment))?;
    Some(table_of(feed, layout, vec![first], through))
}

/// A table to estimate from. It may be out of date, and is not to be read.
pub fn estimate(snapshot: Snapshot, feed: i64, layout: Arc<Layout>) -> Rc<Table> {
    let known = ESTIMATES.with_borrow_mut(|known| {
        known.retain(|(listed, _)| listed.elapsed() < ESTIMATE_LIFE);
        known.iter().map(|(_, table)| table).find(|table| table.id == feed && table.layout == layout).cloned()
    });
    known.unwrap_or_else(|| {
        let table = Rc::new(table(snapshot, feed, layout, 0..=Block::MAX));
        if table.parts.len() >= LARGE_PARTS {
            ESTIMATES.with_borrow_mut(|known| known.push((Instant::now(), table.clone())));
        }
        table
    })
}

fn table_of(feed: i64, layout: Arc<Layout>, parts: Vec<Part>, through: Block) -> Table {
    Table { id: feed, layout, parts, through, cache: settings::cache(), counters: Counters::default() }
}

struct Lister<'l> {
    snapshot: Snapshot,
    feed: i64,
    layout: &'l Layout,
    /// The last home that a segment had, which the next most likely shares.
    remote: Option<(String, Arc<dyn Remote>)>,
}

impl Lister<'_> {
    fn part(&mut self, row: &Row, kind: Kind) -> Part {
        let entry = ENTRIES.with(|known| known.get(row, || self.read_entry(row, kind)));
        let mut part = entry.part.clone();
        if let Some(home) = &entry.home {
            self.remote.take_if(|(known, _)| known != home);
            part.remote = Some(self.remote.get_or_insert_with(|| (home.clone(), host::remote(home))).1.clone());
        }
        part
    }

    /// Also returns about how many bytes the entry takes.
    fn read_entry(&self, row: &Row, kind: Kind) -> (Rc<Entry>, usize) {
        let first_block = row.get(c"first_block");
        let text = |column| (kind == Kind::Segment).then(|| row.optional::<String>(column)).flatten();
        let hash = text(c"hash").map(|hash| {
            hash.parse().unwrap_or_else(|_| error(CORRUPTED, format!("{hash:?} is not a segment's hash")).raise())
        });
        let bytes = summaries::read(row).unwrap_or_else(|| {
            let file = feeds::load_file(self.snapshot, self.feed, first_block, hash);
            file.and_then(|file| summaries::derive(self.layout, &file))
                .unwrap_or_else(|cause| host::damaged(first_block, &cause))
        });
        let summary =
            Summary::from_bytes(&bytes).ok().filter(|summary| summary.fields.len() == self.layout.fields.len());
        let summary =
            summary.unwrap_or_else(|| host::damaged(first_block, "their entry in the manifest cannot be read"));
        let size = bytes.len() + size_of_val(&summary.fields[..]);
        let part = Part::new(first_block, row.get::<i64>(c"rows") as usize, hash, summary);
        (Rc::new(Entry { part, home: text(c"home") }), size)
    }
}
