//! The operators that hold no state. They run on whole vectors, on the way to one that does.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard};

use dbsp::ZWeight;
use dbsp::algebra::HasZero;
use foldhash::HashMap;
use nuthatch_query::{Cell, Expr, Frame, Order, Value, Vector};

use crate::plan::{Id, Node, Plan};
use crate::row::{self, Bytes};
use crate::sums::Tally;
use crate::unnest::unnest;

/// What a row takes in memory beyond its bytes.
const ROW_BYTES: usize = 80;

/// A step that makes more rows than this has a join that multiplies them, and might never end.
pub(crate) const MAX_STEP_ROWS: usize = 50_000_000;

/// How much of the rows of arrays is held at once.
const UNNESTED_BYTES: usize = 1 << 20;

/// Rows that come, with a positive weight, or go.
#[derive(Clone)]
pub(crate) struct Delta {
    pub frame: Frame,
    pub weights: Vec<ZWeight>,
}

impl Delta {
    pub fn of(rows: impl IntoIterator<Item = (impl IntoIterator<Item = Value>, ZWeight)>) -> Self {
        let (mut columns, mut weights) = (Vec::<Vec<Value>>::new(), Vec::new());
        for (row, weight) in rows {
            for (at, value) in row.into_iter().enumerate() {
                columns.resize_with(columns.len().max(at + 1), Vec::new);
                columns[at].push(value);
            }
            weights.push(weight);
        }
        Self {
            frame: Frame::new(weights.len(), columns.into_iter().map(|values| Vector::Values(values.into()))),
            weights,
        }
    }

    fn row(&self, row: usize) -> impl Iterator<Item = Value> {
        self.frame.cells(row).map(Cell::to_value)
    }
}

/// What has come out of a circuit and is yet to be taken.
#[derive(Default)]
pub(crate) struct Outbox {
    pub rows: HashMap<Bytes, ZWeight>,
    /// The rows for which an expression failed. One that is taken back again cancels out.
    pub faults: HashMap<String, ZWeight>,
    pub bytes: usize,
    /// Some rows have been dropped for lack of room.
    pub has_overflowed: bool,
    /// The rows that have come out of arrays and operators with state in this step.
    pub work: usize,
}

/// Adds to a weight, and returns by how much the map's memory has changed.
fn weigh<K: Eq + std::hash::Hash>(map: &mut HashMap<K, ZWeight>, length: usize, key: K, weight: ZWeight) -> isize {
    let bytes = (ROW_BYTES + length) as isize;
    match map.entry(key) {
        Entry::Occupied(entry) if *entry.get() == -weight => {
            entry.remove();
            -bytes
        }
        Entry::Occupied(entry) => {
            *entry.into_mut() += weight;
            0
        }
        Entry::Vacant(entry) => {
            entry.insert(weight);
            bytes
        }
    }
}

pub(crate) struct Flow {
    pub plan: Plan,
    outbox: Mutex<Outbox>,
    /// How many rows are computed at once, so that wide ones take little memory too.
    chunk_rows: usize,
    /// The most bytes that the outbox, or the rows on their way to one operator, may take.
    pub room: usize,
}

impl Flow {
    pub fn new(plan: Plan, room: usize) -> Arc<Self> {
        let size = |node: &Node| {
            if let Node::Project(_, columns) = node { columns.iter().flat_map(Expr::nodes).count() } else { 1 }
        };
        let chunk_rows = ((1 << 18) / plan.nodes.iter().map(size).sum::<usize>()).clamp(1, 8192);
        Arc::new(Self { plan, outbox: Mutex::default(), chunk_rows, room })
    }

    pub fn outbox(&self) -> MutexGuard<'_, Outbox> {
        self.outbox.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Why the step under way cannot be finished, if it has passed a limit.
    pub fn excess(&self) -> Option<String> {
        let outbox = self.outbox();
        if outbox.has_overflowed {
            let room = self.room >> 20;
            return Some(format!(
                "one block changes more than the {room} MB that nuthatch.cursor_memory leaves for it"
            ));
        }
        (outbox.work > MAX_STEP_ROWS).then(|| format!("one block joins more than {MAX_STEP_ROWS} rows"))
    }

    /// Puts into the outbox what a change at `origin` makes of the result.
    pub fn deliver(&self, origin: Id, delta: &Delta, pause: &dyn Fn()) {
        if self.outbox().bytes > self.room {
            return self.outbox().has_overflowed = true;
        }
        let mut inbox = Inbox::new(self.plan.result, Shape::Keyed(0));
        self.collect(&mut inbox, origin, delta, pause);
        let outbox = &mut *self.outbox();
        for (_, row, weight) in inbox.take() {
            outbox.bytes = outbox.bytes.saturating_add_signed(weigh(&mut outbox.rows, row.len(), row, weight));
        }
    }

    /// Adds to an inbox what a change at `origin` makes of its node.
    pub fn collect(&self, inbox: &mut Inbox, origin: Id, delta: &Delta, pause: &dyn Fn()) {
        let (node, Inbox { shape, rows, tallies, bytes, .. }) = (inbox.node, inbox);
        let (mut key, mut value) = (Vec::new(), Vec::new());
        let (Shape::Keyed(keys) | Shape::Summed(keys) | Shape::Sorted(keys, _)) = *shape;
        let is_reached = self.plan.origins(node).contains(&origin);
        let chunks =
            (0..).step_by(self.chunk_rows).zip(delta.weights.chunks(self.chunk_rows)).take_while(|_| is_reached);
        let chunks = chunks
            .map(|(first, weights)| Delta { frame: delta.frame.slice(first, weights.len()), weights: weights.into() });
        for Delta { frame, weights } in chunks.flat_map(|chunk| self.changes(node, origin, chunk)) {
            pause();
            for (row, weight) in weights.into_iter().enumerate() {
                if *bytes > self.room {
                    return self.outbox().has_overflowed = true;
                }
                key.clear();
                frame.cells(row).take(keys).for_each(|cell| row::put_packed(&mut key, cell));
                let rest = || frame.cells(row).skip(keys);
                value.clear();
                match shape {
                    Shape::Summed(_) => {
                        match tallies.get_mut(&key[..]) {
                            Some(tally) => tally.add(rest(), weight),
                            None => {
                                *bytes += ROW_BYTES + key.len();
                                tallies.entry(key[..].into()).or_default().add(rest(), weight);
                            }
                        }
                        continue;
                    }
                    Shape::Keyed(_) => rest().for_each(|cell| row::put_packed(&mut value, cell)),
                    Shape::Sorted(_, order) => {
                        rest().zip(&*order).for_each(|(cell, order)| row::put_sortable(&mut value, cell, *order));
                        let sorted = value.len() as u32;
                        // These bytes break ties, and so decide rows that are stored.
                        rest().for_each(|cell| row::put(&mut value, cell));
                        value.extend(sorted.to_le_bytes());
                    }
                }
                *bytes += ROW_BYTES + key.len() + value.len();
                rows.push((key[..].into(), value[..].into(), weight));
            }
        }
    }

    fn changes(&self, node: Id, origin: Id, delta: Delta) -> Box<dyn Iterator<Item = Delta> + '_> {
        let operator = &self.plan.nodes[node];
        if node == origin || !operator.is_stateless() {
            return Box::new((node == origin).then_some(delta).into_iter());
        }
        let inputs = operator.inputs().iter().flat_map(move |&input| self.changes(input, origin, delta.clone()));
        match *operator {
            Node::Unnest(_, arrays) => Box::new(inputs.flat_map(move |input| self.unnested(input, arrays))),
            _ => {
                Box::new(inputs.map(|input| if input.frame.rows > 0 { self.guarded(operator, &input) } else { input }))
            }
        }
    }

    fn unnested(&self, input: Delta, arrays: usize) -> impl Iterator<Item = Delta> {
        let mut rows = (0..input.weights.len()).flat_map(move |at| {
            let rows = unnest(input.row(at).collect(), arrays).map_err(|cause| self.set_aside(&input, at, &cause));
            rows.into_iter().flatten().zip(std::iter::repeat(input.weights[at]))
        });
        std::iter::from_fn(move || {
            let (mut chunk, mut bytes) = (Vec::new(), 0);
            while bytes < UNNESTED_BYTES
                && chunk.len() < self.chunk_rows
                && let Some((row, weight)) = rows.next()
            {
                bytes +=
                    row.iter().map(|value| if let Value::Bytes(text) = value { text.len() } else { 0 }).sum::<usize>();
                chunk.push((row, weight));
            }
            self.outbox().work += chunk.len().max(bytes >> 10);
            (!chunk.is_empty() && self.excess().is_none()).then(|| Delta::of(chunk))
        })
    }

    /// A vector is computed for all rows, also those that a `CASE` leaves out. So after a failure
    /// each row is tried alone, and those that still fail are set aside.
    fn guarded(&self, operator: &Node, input: &Delta) -> Delta {
        apply(operator, input).unwrap_or_else(|_| {
            let mut rows = Vec::new();
            for (at, &weight) in input.weights.iter().enumerate() {
                match apply(operator, &Delta::of([(input.row(at), weight)])) {
                    Ok(output) => {
                        let own = output.weights.iter().enumerate();
                        rows.extend(own.map(|(row, &weight)| (output.row(row).collect::<Vec<_>>(), weight)));
                    }
                    Err(cause) => self.set_aside(input, at, &cause),
                }
            }
            Delta::of(rows)
        })
    }

    fn set_aside(&self, input: &Delta, at: usize, cause: &str) {
        let outbox = &mut *self.outbox();
        if outbox.bytes > self.room {
            return outbox.has_overflowed = true;
        }
        let fault = format!("{cause} for {}", row::describe(input.row(at)));
        outbox.bytes =
            outbox.bytes.saturating_add_signed(weigh(&mut outbox.faults, fault.len(), fault, input.weights[at]));
    }
}

/// The rows of a node that are on their way to an operator with state.
pub(crate) struct Inbox {
    node: Id,
    shape: Shape,
    rows: Vec<(Bytes, Bytes, ZWeight)>,
    tallies: HashMap<Bytes, Tally>,
    pub bytes: usize,
}

impl Inbox {
    pub fn new(node: Id, shape: Shape) -> Self {
        Self { node, shape, rows: Vec::new(), tallies: HashMap::default(), bytes: 0 }
    }

    /// Each key, value and weight.
    pub fn take(&mut self) -> impl Iterator<Item = (Bytes, Bytes, ZWeight)> + use<> {
        self.bytes = 0;
        let sums = std::mem::take(&mut self.tallies).into_iter().map(|(key, tally)| (key, tally.finish()));
        std::mem::take(&mut self.rows)
            .into_iter()
            .chain(sums.filter(|(_, sums)| !sums.is_zero()).map(|(key, sums)| (key, sums.0, 1)))
    }
}

/// How an operator with state takes its rows. The number is that of its keys.
#[derive(Clone)]
pub(crate) enum Shape {
    Keyed(usize),
    /// Each key's rows as one [`crate::sums::Sums`].
    Summed(usize),
    /// Each value begins with bytes that sort it, and ends with their length.
    Sorted(usize, Vec<Order>),
}

/// The row in a value of [`Shape::Sorted`].
pub(crate) fn unsorted(value: &[u8]) -> &[u8] {
    let (value, sorted) = value.split_last_chunk().expect("a sorted value ends with a length");
    &value[u32::from_le_bytes(*sorted) as usize..]
}

fn apply(operator: &Node, input: &Delta) -> Result<Delta, String> {
    let Delta { frame, weights } = input;
    let eval = |exprs: &[Expr]| {
        exprs.iter().map(|expr| frame.eval(expr)).collect::<Result<Vec<_>, _>>().map_err(|e| e.to_string())
    };
    Ok(match operator {
        Node::Filter(_, condition) => {
            let (mut frame, kept) = (frame.clone(), frame.matches(condition).map_err(|cause| cause.to_string())?);
            let weights = kept.set_indices().map(|row| weights[row]).collect();
            frame.keep(kept);
            Delta { frame, weights }
        }
        Node::Project(_, columns) => Delta { frame: Frame::new(frame.rows, eval(columns)?), weights: weights.clone() },
        Node::Negate(_) => Delta { frame: frame.clone(), weights: weights.iter().map(|weight| -weight).collect() },
        _ => input.clone(),
    })
}
