//! Builds a plan's operators with state out of dbsp's.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use dbsp::operator::Min;
use dbsp::typed_batch::IndexedZSetReader;
use dbsp::utils::Tup2;
use dbsp::{IndexedZSetHandle, OrdIndexedZSet, OrdZSet, RootCircuit, Stream, ZWeight};

use crate::flow::{Delta, Flow, Inbox, Shape, unsorted};
use crate::plan::{Id, Node};
use crate::resident::Residency;
use crate::row::{self, Bytes};
use crate::summing::summed;

/// How many of an operator's rows are decoded at once.
const DECODED_ROWS: usize = 8192;

pub(crate) type Indexed = Stream<RootCircuit, OrdIndexedZSet<Bytes, Bytes>>;

/// The rows that an operator has put out in one step.
pub(crate) type Rows = Rc<Vec<(Bytes, ZWeight)>>;

/// Where the rows of tables enter an operator with state.
pub(crate) struct Inlet {
    pub inbox: Inbox,
    pub handle: IndexedZSetHandle<Bytes, Bytes>,
}

pub(crate) fn wire(root: &RootCircuit, flow: &Arc<Flow>, residency: &Arc<Residency>) -> Vec<Inlet> {
    let (mut streams, mut inlets) = (Vec::<Option<Stream<RootCircuit, Rows>>>::new(), Vec::new());
    for (id, node) in flow.plan.nodes.iter().enumerate() {
        let mut input = |node: Id, shape: Shape| -> Indexed {
            let (direct, handle) = root.add_input_indexed_zset();
            let others = flow.plan.origins(node).into_iter().filter_map(|origin| {
                let (flow, shape) = (flow.clone(), shape.clone());
                Some(streams[origin].as_ref()?.apply(move |rows| {
                    let mut inbox = Inbox::new(node, shape.clone());
                    deltas(rows).for_each(|delta| flow.collect(&mut inbox, origin, &delta, &|| ()));
                    let rows = inbox.take().map(|(key, value, weight)| Tup2(Tup2(key, value), weight));
                    OrdIndexedZSet::from_tuples((), rows.collect())
                }))
            });
            let all = others.fold(direct, |all, other| all.plus(&other));
            inlets.push(Inlet { inbox: Inbox::new(node, shape), handle });
            all
        };
        let rows = match node.clone() {
            Node::Join { sides, keys } => {
                let [left, right] = sides.map(|side| input(side, Shape::Keyed(keys)));
                Some(joined(&left, &right, flow))
            }
            Node::Sum { input: rows, keys, values } => {
                Some(summed(&input(rows, Shape::Summed(keys)), values, residency))
            }
            Node::First { input: rows, keys, order } => {
                let firsts = input(rows, Shape::Sorted(keys, order)).aggregate(Min);
                Some(listed(&firsts.map(|(key, first)| Bytes::concat(&[key, unsorted(first)]))))
            }
            _ => None,
        };
        let flow = flow.clone();
        streams.push(rows.map(|rows| {
            rows.apply(move |rows| {
                flow.outbox().work += rows.len();
                if flow.plan.origins(flow.plan.result).contains(&id) {
                    deltas(rows).for_each(|delta| flow.deliver(id, &delta, &|| ()));
                }
                rows.clone()
            })
        }));
    }
    inlets
}

/// dbsp limits how many pairs it makes at once, but not how wide they are.
fn joined(left: &Indexed, right: &Indexed, flow: &Arc<Flow>) -> Stream<RootCircuit, Rows> {
    let (made, flow) = (Rc::new(Cell::new(0)), flow.clone());
    let (bytes, room) = (made.clone(), flow.room);
    let pairs = left.join(right, move |key, left, right| {
        bytes.update(|bytes| bytes + 1 + key.len() + left.len() + right.len());
        // What stands in for a pair must differ from the last, or dbsp would merge them and never pause.
        if bytes.get() > room { bytes.get().to_le_bytes()[..].into() } else { Bytes::concat(&[key, left, right]) }
    });
    listed(&pairs).apply(move |rows| {
        flow.outbox().has_overflowed |= made.take() > room;
        if flow.excess().is_some() { Rows::default() } else { rows.clone() }
    })
}

fn deltas(rows: &Rows) -> impl Iterator<Item = Delta> {
    rows.chunks(DECODED_ROWS).map(|rows| Delta::of(rows.iter().map(|(row, weight)| (row::values(row), *weight))))
}

fn listed(rows: &Stream<RootCircuit, OrdZSet<Bytes>>) -> Stream<RootCircuit, Rows> {
    rows.apply(|rows| Rc::new(rows.iter().map(|(row, (), weight)| (row, weight)).collect()))
}
