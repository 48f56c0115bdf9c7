//! Streams the rows of a table that pass a filter.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow_buffer::BooleanBuffer;
use nuthatch_segment::PAGE_ROWS;
use serde::{Deserialize, Serialize};

use crate::pages::{HEAD_ROWS, SHORT_PAGE_ROWS};
use crate::selection::Selection;
use crate::{Cell, Expr, Host, Part, Result, Table, Value, Vector};

/// Threads stop reading ahead once this many rows are waiting, or this many bytes.
const READ_AHEAD_ROWS: usize = 100_000;
const READ_AHEAD_BYTES: usize = 16 << 20;

/// Where the first slices of the first part end. Each later one doubles what has been read.
const FIRST_SLICES: [usize; 3] = [HEAD_ROWS, SHORT_PAGE_ROWS, PAGE_ROWS];

/// A promise that the reader wants only the first `rows` rows in some order. The scan may leave
/// out any row that cannot be among them; sorting and cutting the rest is up to the reader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub rows: usize,
    /// The leading sort key. With none, any rows will do.
    pub key: Option<(Expr, Order)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub descending: bool,
    pub nulls_first: bool,
}

impl Order {
    #[inline]
    pub(crate) fn compare(self, a: Cell<'_>, b: Cell<'_>) -> Ordering {
        let is_reversed =
            if matches!(a, Cell::Null) || matches!(b, Cell::Null) { self.nulls_first } else { self.descending };
        if is_reversed { b.order(a) } else { a.order(b) }
    }

    /// Keeps the first `count` of some keys, and returns the last of them if there are that many.
    pub(crate) fn cut<'v>(self, keys: &mut Vec<Cell<'v>>, count: usize) -> Option<Cell<'v>> {
        (keys.len() >= count).then(|| {
            keys.select_nth_unstable_by(count - 1, |a, b| self.compare(*a, *b));
            keys.truncate(count);
            keys[count - 1]
        })
    }
}

pub struct Batch {
    pub rows: usize,
    pub columns: Vec<Vector>,
}

pub struct Scan {
    filter: Vec<Expr>,
    outputs: Vec<Expr>,
    limit: Option<Limit>,
    /// The parts that may have rows, in the order to read them.
    parts: Vec<usize>,
    /// The best keys so far, of which the last is the worst once there are enough.
    best: Vec<Value>,
    ready: VecDeque<Batch>,
    is_exhausted: bool,
    waves: usize,
    is_sliced: bool,
    /// The part that is being read in slices, and the rows of it that come next.
    slice: Option<(usize, Range<usize>)>,
}

impl Scan {
    pub fn new(table: &Table, filter: Vec<Expr>, outputs: Vec<Expr>, limit: Option<Limit>) -> Self {
        let filter = table.restrict(filter);
        let mut parts: Vec<_> = table.candidates(&filter, 0).collect();
        let limit = limit.filter(|limit| limit.rows > 0);
        if let Some((key, order)) = limit.as_ref().and_then(|limit| limit.key.as_ref()) {
            let mut keyed: Vec<_> = parts.iter().map(|&i| (first_key(&table.parts[i], key, *order), i)).collect();
            keyed.sort_by(|a, b| match (&a.0, &b.0) {
                (Some(a), Some(b)) => order.compare(a.into(), b.into()),
                (a, b) => a.is_some().cmp(&b.is_some()),
            });
            parts = keyed.into_iter().map(|(_, part)| part).collect();
        }
        Self {
            filter,
            outputs,
            limit,
            parts,
            best: Vec::new(),
            ready: VecDeque::new(),
            is_exhausted: false,
            waves: 0,
            is_sliced: false,
            slice: None,
        }
    }

    /// For a reader that may stop at any row, and should by then have paid for not many more. Without
    /// this, a batch has all the wanted rows of its part, and so never splits a block.
    pub fn in_slices(self) -> Self {
        Self { is_sliced: !Limit::is_ordered(self.limit.as_ref()), ..self }
    }

    /// Lets a scan that has ended, and is neither ordered nor shared, go on over the parts from `first` on.
    pub fn resume(&mut self, table: &Table, first: usize, claimed: &AtomicUsize) {
        claimed.store(self.parts.len(), Relaxed);
        self.parts.extend(table.candidates(&self.filter, first));
        self.is_exhausted = false;
    }

    /// `claimed` counts the parts that have been taken. Processes that share it share the scan.
    pub fn next(&mut self, table: &Table, host: &dyn Host, claimed: &AtomicUsize) -> Result<Option<Batch>> {
        if self.is_sliced && self.waves == 0 && !self.is_exhausted {
            let first = self.parts.get(claimed.fetch_add(1, Relaxed));
            self.slice = first.map(|&part| (part, 0..FIRST_SLICES[0]));
            (self.is_exhausted, self.waves) = (first.is_none(), first.is_some().into());
        }
        while self.ready.is_empty() && !self.is_exhausted {
            match self.slice.take() {
                Some((part, rows)) => self.read_slice(table, host, part, rows)?,
                None => self.read_wave(table, host, claimed)?,
            }
        }
        Ok(self.ready.pop_front())
    }

    fn read_slice(&mut self, table: &Table, host: &dyn Host, part: usize, rows: Range<usize>) -> Result<()> {
        let (count, mut read) = (table.parts[part].rows, [None]);
        let once = AtomicUsize::new(0);
        table.drive(host, &mut read, &|| (once.fetch_add(1, Relaxed) == 0).then_some(part), |read, part, _| {
            let part = &table.parts[part];
            // A segment that had to be loaded might have to be for each slice.
            let end = if part.hash.is_some() && part.loaded().is_some() { count } else { rows.end.min(count) };
            *read = self.read(table, part, rows.start..end, &Mutex::default())?.zip(Some(rows.start..end));
            Ok(ControlFlow::Continue(()))
        })?;
        let [Some((batch, rows))] = read else { return Ok(()) };
        // Behind a filter that so few rows pass, the rest costs little more than one column.
        let doubled = if batch.rows == 0 { count } else { 2 * rows.end };
        let end = FIRST_SLICES.into_iter().find(|&end| end > rows.end).unwrap_or(doubled);
        self.slice = (rows.end < count).then_some((part, rows.end..end));
        self.ready.extend((batch.rows > 0).then_some(batch));
        Ok(())
    }

    fn read_wave(&mut self, table: &Table, host: &dyn Host, claimed: &AtomicUsize) -> Result<()> {
        // The first parts are read alone, since a reader often needs no more.
        let most = if self.waves < 2 { 1 } else { usize::MAX };
        let before = claimed.load(Relaxed);
        let left = self.parts.len().saturating_sub(before);
        if left == 0 {
            self.is_exhausted = true;
            return Ok(());
        }
        let mut batches: Vec<Vec<(usize, Batch)>> =
            (0..host.threads().min(left).clamp(1, most)).map(|_| Vec::new()).collect();
        let (best, [taken, rows, bytes]) = (Mutex::new(std::mem::take(&mut self.best)), [0; 3].map(AtomicUsize::new));
        let unordered = self.limit.as_ref().filter(|limit| limit.key.is_none());
        let wanted = unordered.map_or(READ_AHEAD_ROWS, |limit| limit.rows.min(READ_AHEAD_ROWS));
        let next = || {
            (taken.fetch_add(1, Relaxed) < most)
                .then(|| self.parts.get(claimed.fetch_add(1, Relaxed)).copied())
                .flatten()
        };
        table.drive(host, &mut batches, &next, |batches, part, _| {
            let whole = &table.parts[part];
            if let Some(batch) = self.read(table, whole, 0..whole.rows, &best)?.filter(|batch| batch.rows > 0) {
                rows.fetch_add(batch.rows, Relaxed);
                bytes.fetch_add(batch.columns.iter().map(Vector::bytes).sum(), Relaxed);
                batches.push((part, batch));
            }
            // One row may be all that the reader needs, so it waits only until the parts read have doubled.
            let enough = if taken.load(Relaxed) >= before { 1 } else { wanted };
            let is_done = rows.load(Relaxed) >= enough || bytes.load(Relaxed) >= READ_AHEAD_BYTES;
            Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let mut batches: Vec<_> = batches.into_iter().flatten().collect();
        batches.sort_by_key(|(part, _)| *part);
        self.ready.extend(batches.into_iter().map(|(_, batch)| batch));
        self.best = best.into_inner().expect("no holder panics");
        self.waves += 1;
        self.is_exhausted = claimed.load(Relaxed) >= self.parts.len();

        // Parts come best first, so when the next cannot matter, none can.
        if let Some(&next) = self.parts.get(claimed.load(Relaxed))
            && self.is_outdone(&table.parts[next], &self.best)
        {
            let rest = self.parts.iter().skip(claimed.swap(self.parts.len(), Relaxed));
            rest.for_each(|&part| table.parts[part].count(&table.counters.segments_skipped));
            self.is_exhausted = true;
        }
        Ok(())
    }

    /// The rows in a span of a part that the reader may want, or `None` if the whole part has none.
    fn read(&self, table: &Table, part: &Part, span: Range<usize>, best: &Mutex<Vec<Value>>) -> Result<Option<Batch>> {
        let known = best.lock().expect("no holder panics").clone();
        if self.is_outdone(part, &known) {
            part.count(&table.counters.segments_skipped);
            return Ok(None);
        }
        let terms = table.undecided(part, &self.filter).unwrap_or_default();
        let Some(mut selection) = Selection::new(table, part, span).filtered(&terms)? else { return Ok(None) };
        let keys = match &self.limit {
            Some(limit) if selection.count() > 0 => limit.narrow(&mut selection, &known)?,
            _ => None,
        };
        let rows = selection.count();
        if rows == 0 {
            return Ok(Some(Batch { rows, columns: Vec::new() }));
        }
        let frame = selection.frame(&self.outputs)?;
        let columns = self.outputs.iter().map(|output| frame.eval(output)).collect::<Result<_>>()?;
        if let (Some(keys), Some(Limit { rows: count, key: Some((_, order)) })) = (keys, &self.limit) {
            let mut best = best.lock().expect("no holder panics");
            let mut all: Vec<_> = best.iter().map(Cell::from).chain((0..rows).map(|row| keys.cell(row))).collect();
            order.cut(&mut all, *count);
            *best = all.into_iter().map(Cell::to_value).collect();
        }
        Ok(Some(Batch { rows, columns }))
    }

    fn is_outdone(&self, part: &Part, best: &[Value]) -> bool {
        let Some(Limit { rows, key: Some((key, order)) }) = &self.limit else { return false };
        let first = best.get(rows - 1).and_then(|worst| Some((first_key(part, key, *order)?, worst)));
        first.is_some_and(|(first, worst)| order.compare((&first).into(), worst.into()).is_gt())
    }
}

impl Limit {
    pub fn is_ordered(limit: Option<&Self>) -> bool {
        limit.is_some_and(|limit| limit.key.is_some())
    }

    /// Drops the rows that come after `rows` others, and returns the keys of those that are left.
    fn narrow(&self, selection: &mut Selection<'_>, known: &[Value]) -> Result<Option<Vector>> {
        let count = selection.count();
        let Some((key, order)) = &self.key else {
            selection.keep(BooleanBuffer::collect_bool(count, |row| row < self.rows));
            return Ok(None);
        };
        let keys = selection.frame([key])?.eval(key)?;
        let mut best: Vec<_> = known.iter().map(Cell::from).collect();
        let mut worst = order.cut(&mut best, self.rows);
        for step in 0..count {
            // Rows are in block order, so starting from the wanted end finds the best at once.
            let key = keys.cell(if order.descending { count - 1 - step } else { step });
            if worst.is_none_or(|worst| order.compare(key, worst).is_lt()) {
                best.push(key);
                if best.len() >= self.rows.saturating_mul(2) {
                    worst = order.cut(&mut best, self.rows);
                }
            }
        }
        if let Some(worst) = order.cut(&mut best, self.rows) {
            selection.keep(BooleanBuffer::collect_bool(count, |row| order.compare(keys.cell(row), worst).is_le()));
        }
        (selection.count() > 0).then(|| selection.frame([key])?.eval(key)).transpose()
    }
}

/// No key in the part comes before this one.
fn first_key(part: &Part, key: &Expr, order: Order) -> Option<Value> {
    key.range(&part.summary).map(|(low, high)| if order.descending { high } else { low })
}
