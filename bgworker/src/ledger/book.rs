//! The unsealed rows of one feed, and where they are cut.
//!
//! A run of rows is cut after the block that brings it to `segment_rows` rows or [`SEGMENT_BYTES`]
//! bytes, or else at the end of its span of blocks. No piece straddles a cut, so cuts can be found
//! again from the sizes of the pieces, and do not depend on how the rows arrived.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Instant;

use nuthatch_lake::Folder;
use nuthatch_model::{Block, Rows, SegmentHash};
use nuthatch_nest::{Feed, Recipe};
use nuthatch_rpc::offload;
use nuthatch_segment::{Encoded, Reader, encode};

use crate::{Change, Settings, Stop, Store};

const SEGMENT_BYTES: u64 = 24 << 20;

/// A run with more hot batches than this has its newest merged, so that scans open few.
const MAX_HOT_BATCHES: usize = 12;

/// Fewer bytes than this are encoded without leaving the event loop.
const SMALL_BYTES: u64 = 64 << 10;

/// Which rows a batch holds.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub first_block: Block,
    pub last_block: Block,
    pub rows: u64,
    pub weight: u64,
}

impl Extent {
    fn of(pieces: &[Piece]) -> Self {
        let join = |a: Self, b: Self| Self {
            last_block: b.last_block,
            rows: a.rows + b.rows,
            weight: a.weight + b.weight,
            ..a
        };
        pieces.iter().map(|piece| piece.extent).reduce(join).expect("a run has a piece")
    }
}

/// A hot batch, or rows that are so far only in memory. Stored pieces come first.
#[derive(Clone)]
struct Piece {
    extent: Extent,
    unsaved: Option<Rows>,
}

impl From<Rows> for Piece {
    fn from(rows: Rows) -> Self {
        let (first_block, last_block) = (rows.first_block(), rows.last_block());
        Self {
            extent: Extent { first_block, last_block, rows: rows.count() as u64, weight: rows.total_weight() },
            unsaved: Some(rows),
        }
    }
}

/// The pieces that will make one segment. `cut` is the end of their span until they are full.
struct Run {
    pieces: Range<usize>,
    cut: Block,
}

pub(crate) struct Book {
    pub feed: Arc<Feed>,
    /// Every row up to here is in the book or sealed.
    pub position: Block,
    /// For a parked feed, the position that the store has, and since when.
    pub saved: (Block, Instant),
    pieces: Vec<Piece>,
    segment_rows: u64,
    segment_span: Block,
    home: Option<Folder>,
}

impl Book {
    pub fn new(feed: Arc<Feed>, position: Block, hot: Vec<Extent>, settings: &Settings, home: Option<&Folder>) -> Self {
        let pieces = hot.into_iter().map(|extent| Piece { extent, unsaved: None }).collect();
        let Settings { segment_rows, segment_span, .. } = *settings;
        // Children stay in the database, so that a cursor can start while the store is down.
        let home = home.filter(|_| !matches!(feed.recipe, Recipe::Children(_))).cloned();
        Self { feed, position, saved: (position, Instant::now()), pieces, segment_rows, segment_span, home }
    }

    pub fn append(&mut self, rows: Rows) {
        let mut rest = rows.split(self.position).1;
        let open = self.runs().last().zip(rest.as_ref()).filter(|(run, rows)| rows.first_block() <= run.cut);
        let mut open =
            open.map(|(run, _)| Extent::of(&self.pieces[run.pieces])).map_or((0, 0), |run| (run.rows, run.weight));
        while let Some(rows) = rest {
            let is_full = |count: usize| self.is_full(open.0 + count as u64, open.1 + rows.weight(0..count));
            let (mut short, mut enough) = (0, rows.count());
            while is_full(enough) && short + 1 < enough {
                let middle = short.midpoint(enough);
                *(if is_full(middle) { &mut enough } else { &mut short }) = middle;
            }
            let piece;
            (piece, rest) = rows.split(rows.blocks()[enough - 1].min(self.span_end(rows.first_block())));
            self.pieces.extend(piece.map(Piece::from));
            open = (0, 0);
        }
    }

    pub fn next_cut(&self) -> Option<Block> {
        self.runs().next().map(|run| run.cut)
    }

    pub fn unsaved_weight(&self) -> u64 {
        self.unsaved().map(|piece| piece.extent.weight).sum()
    }

    /// The block up to which the store has every row.
    pub fn stored_through(&self) -> Block {
        self.unsaved().last().map_or(self.position, |piece| piece.extent.first_block - 1)
    }

    /// The runs that are cut at or below `through`, until `room` bytes are used up.
    pub fn sealable(&self, through: Block, room: &mut u64) -> Vec<Write> {
        let mut seals = Vec::new();
        for run in self.runs().take_while(|run| run.cut <= through.min(self.position)) {
            if *room == 0 {
                break;
            }
            let pieces = self.pieces[run.pieces].to_vec();
            *room = room.saturating_sub(Extent::of(&pieces).weight);
            seals.push(Write { feed: self.feed.clone(), pieces, cut: Some((run.cut, self.home.clone())) });
        }
        seals
    }

    /// Removes the pieces that have been sealed at a cut.
    pub fn forget(&mut self, cut: Block) {
        let sealed = self.pieces.partition_point(|piece| piece.extent.last_block <= cut);
        self.pieces.drain(..sealed);
    }

    /// Turns the unsaved pieces of each run into one hot batch. Up to `room` bytes of older
    /// batches may be merged into them.
    pub fn take_unsaved(&mut self, room: &mut u64) -> Vec<Write> {
        let mut writes = Vec::new();
        if self.unsaved().next().is_none() {
            return writes;
        }
        for Run { pieces: run, .. } in self.runs().collect::<Vec<_>>().into_iter().rev() {
            let Some(mut first) = run.clone().find(|&i| self.pieces[i].unsaved.is_some()) else { break };
            if first - run.start >= MAX_HOT_BATCHES && *room > 0 {
                // Merging only into something of its own size rewrites each row just a few times.
                let is_small =
                    |&i: &usize| self.pieces[i].extent.rows <= Extent::of(&self.pieces[i + 1..run.end]).rows / 2;
                first = (run.start..first).find(is_small).unwrap_or(first - 1);
                *room = room.saturating_sub(Extent::of(&self.pieces[first..run.end]).weight);
            }
            let merged = Piece { extent: Extent::of(&self.pieces[first..run.end]), unsaved: None };
            let pieces = self.pieces.splice(first..run.end, [merged]).collect();
            writes.push(Write { feed: self.feed.clone(), pieces, cut: None });
        }
        writes
    }

    pub async fn roll_back(&mut self, keep: Block, store: &Store) -> Result<Vec<Change>, Stop> {
        self.position = self.position.min(keep);
        let gone = self.pieces.split_off(self.pieces.partition_point(|piece| piece.extent.last_block <= keep));
        let mut changes: Vec<_> =
            stored_range(&gone).map(|blocks| Change::DropHot(self.feed.id, blocks)).into_iter().collect();
        if let Some(straddling) = gone.first().filter(|piece| piece.extent.first_block <= keep) {
            let kept = gather(&self.feed, std::slice::from_ref(straddling), store).await?.split(keep).0;
            let mut kept = Piece::from(kept.expect("the piece begins at or below the block"));
            if straddling.unsaved.is_none() {
                changes.extend(
                    Write { feed: self.feed.clone(), pieces: vec![kept.clone()], cut: None }.write(store).await?,
                );
                kept.unsaved = None;
            }
            self.pieces.push(kept);
        }
        Ok(changes)
    }

    /// The unsealed rows in a range of blocks.
    pub async fn rows(&self, blocks: RangeInclusive<Block>, store: &Store) -> Result<Option<Rows>, Stop> {
        let first = self.pieces.partition_point(|piece| piece.extent.last_block < *blocks.start());
        let end = self.pieces.partition_point(|piece| piece.extent.first_block <= *blocks.end());
        if first >= end {
            return Ok(None);
        }
        let rows = gather(&self.feed, &self.pieces[first..end], store).await?;
        Ok(rows.split(blocks.start() - 1).1.and_then(|rows| rows.split(*blocks.end()).0))
    }

    fn unsaved(&self) -> impl Iterator<Item = &Piece> {
        self.pieces.iter().rev().take_while(|piece| piece.unsaved.is_some())
    }

    fn runs(&self) -> impl Iterator<Item = Run> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let (start, mut rows, mut weight) = (next, 0, 0);
            let span_end = self.span_end(self.pieces.get(start)?.extent.last_block);
            while let Some(Piece { extent, .. }) = self.pieces.get(next).filter(|p| p.extent.last_block <= span_end) {
                (next, rows, weight) = (next + 1, rows + extent.rows, weight + extent.weight);
                if self.is_full(rows, weight) {
                    return Some(Run { pieces: start..next, cut: extent.last_block });
                }
            }
            Some(Run { pieces: start..next, cut: span_end })
        })
    }

    fn is_full(&self, rows: u64, weight: u64) -> bool {
        rows >= self.segment_rows || weight >= SEGMENT_BYTES
    }

    fn span_end(&self, block: Block) -> Block {
        block - block % self.segment_span + self.segment_span - 1
    }
}

/// Pieces that are to become one file: a segment if they have a cut, else a hot batch.
pub(crate) struct Write {
    feed: Arc<Feed>,
    pieces: Vec<Piece>,
    /// With the home that the segment is to have.
    cut: Option<(Block, Option<Folder>)>,
}

impl Write {
    pub async fn write(self, store: &Store) -> Result<Vec<Change>, Stop> {
        let Self { feed, pieces, cut } = self;
        let replaced = stored_range(&pieces).map(|blocks| Change::DropHot(feed.id, blocks));
        let weight = Extent::of(&pieces).weight;
        let stored = load(&feed, &pieces, store).await?;
        let written = offload(weight < SMALL_BYTES, move || {
            let file = encode(&feed.layout, &unpack(&feed, stored, pieces)?);
            Ok::<_, Stop>(match cut {
                Some((cut, home)) => {
                    Change::Seal { feed: feed.id, cut, hash: SegmentHash::of(&file.bytes), file, home }
                }
                None => Change::PutHot(feed.id, file),
            })
        });
        Ok(replaced.into_iter().chain([written.await?]).collect())
    }
}

fn stored_range(pieces: &[Piece]) -> Option<RangeInclusive<Block>> {
    let last = pieces.iter().rfind(|piece| piece.unsaved.is_none())?;
    Some(pieces[0].extent.first_block..=last.extent.first_block)
}

async fn gather(feed: &Arc<Feed>, pieces: &[Piece], store: &Store) -> Result<Rows, Stop> {
    let (stored, feed, pieces) = (load(feed, pieces, store).await?, feed.clone(), pieces.to_vec());
    let is_small = Extent::of(&pieces).weight < SMALL_BYTES;
    offload(is_small, move || Ok(Rows::concat(&unpack(&feed, stored, pieces)?).expect("a piece has rows"))).await
}

async fn load(feed: &Feed, pieces: &[Piece], store: &Store) -> Result<Vec<Encoded>, Stop> {
    match stored_range(pieces) {
        Some(blocks) => store.load_hot(feed.id, blocks).await,
        None => Ok(Vec::new()),
    }
}

fn unpack(feed: &Feed, stored: Vec<Encoded>, pieces: Vec<Piece>) -> Result<Vec<Rows>, Stop> {
    let damaged = |cause: String| Stop::Quarantine { feed: feed.id, cause: format!("hot rows are damaged: {cause}") };
    let expected = Extent::of(&pieces).rows;
    let read =
        |file: Encoded| Reader::rows(&feed.layout, &file.summary, file.bytes).map_err(|e| damaged(e.to_string()));
    let mut parts = stored.into_iter().map(read).collect::<Result<Vec<_>, _>>()?;
    parts.extend(pieces.into_iter().filter_map(|piece| piece.unsaved));
    let found: usize = parts.iter().map(Rows::count).sum();
    if found as u64 == expected { Ok(parts) } else { Err(damaged("some are missing".into())) }
}
