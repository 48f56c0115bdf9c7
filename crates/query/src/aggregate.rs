//! Groups rows and aggregates them, on several threads and within a memory limit.

mod keys;
mod state;

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow_array::Array;

use serde::{Deserialize, Serialize};

use crate::selection::Selection;
use crate::{Cell, Error, Expr, Host, Interruption, Order, Part, Result, Table, Value, Vector};
use keys::Keys;
use state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Function {
    Count,
    CountDistinct,
    Sum,
    Min,
    Max,
}

/// A function of the values of `argument` that are not NULL. `FILTER` makes the others NULL.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Aggregate {
    pub function: Function,
    pub argument: Expr,
}

/// How one table's rows enter a grouping. The tables of a `UNION ALL` differ only in expressions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Input {
    pub filter: Vec<Expr>,
    pub keys: Vec<Expr>,
    pub aggregates: Vec<Aggregate>,
}

impl Input {
    pub fn bind(&self, params: &[Value]) -> Self {
        let bind = |exprs: &[Expr]| exprs.iter().map(|expr| expr.bind(params)).collect();
        let aggregates =
            self.aggregates.iter().map(|a| Aggregate { function: a.function, argument: a.argument.bind(params) });
        Self { filter: bind(&self.filter), keys: bind(&self.keys), aggregates: aggregates.collect() }
    }
}

/// A grouping under way: the groups that each thread has found.
pub struct Grouping {
    threads: Vec<Groups>,
    budget_bytes: usize,
}

impl Grouping {
    pub fn new(shape: &Input, threads: usize, budget_bytes: usize) -> Self {
        let functions: Vec<_> = shape.aggregates.iter().map(|aggregate| aggregate.function).collect();
        Self { threads: (0..threads).map(|_| Groups::new(&functions, shape.keys.is_empty())).collect(), budget_bytes }
    }

    pub fn add(&mut self, table: &Table, host: &dyn Host, input: &Input) -> Result<()> {
        let filter = table.restrict(input.filter.clone());
        let mut parts = Vec::new();
        for (index, part) in table.parts.iter().enumerate() {
            match table.undecided(part, &filter) {
                Some(terms) if terms.is_empty() && self.threads[0].add_summary(part, input) => {
                    part.count(&table.counters.segments_summarised)
                }
                Some(_) => parts.push(index),
                None => {}
            }
        }
        let (claimed, budget_bytes) = (AtomicUsize::new(0), self.budget_bytes);
        let used = AtomicUsize::new(self.threads.iter().map(Groups::bytes).sum());
        let next = || parts.get(claimed.fetch_add(1, Relaxed)).copied();
        let threads = self.threads.len().min(parts.len()).max(1);
        table.drive(host, &mut self.threads[..threads], &next, |groups, part, is_interrupted| {
            let part = &table.parts[part];
            let terms = table.undecided(part, &filter).unwrap_or_default();
            let before = groups.bytes();
            match if terms.is_empty() { distinct_values(table, part, input)? } else { None } {
                Some((count, values)) => groups.add_rows(count, &[], &[values], is_interrupted)?,
                None => {
                    let selection = Selection::new(table, part, 0..part.rows).filtered(&terms)?;
                    let Some(mut selection) = selection.filter(|selection| selection.count() > 0) else {
                        return Ok(ControlFlow::Continue(()));
                    };
                    let arguments = || input.aggregates.iter().map(|aggregate| &aggregate.argument);
                    let frame = selection.frame(input.keys.iter().chain(arguments()))?;
                    let keys = input.keys.iter().map(|key| frame.eval(key)).collect::<Result<Vec<_>>>()?;
                    let arguments = arguments().map(|argument| frame.eval(argument)).collect::<Result<Vec<_>>>()?;
                    groups.add_rows(frame.rows, &keys, &arguments, is_interrupted)?;
                }
            }
            let grown = groups.bytes() - before;
            if used.fetch_add(grown, Relaxed) + grown > budget_bytes {
                Err(Error::TooManyGroups)
            } else {
                Ok(ControlFlow::Continue(()))
            }
        })
    }

    pub fn finish(mut self, host: &dyn Host) -> Groups {
        self.threads.sort_by_key(Groups::bytes);
        let mut all = self.threads.pop().expect("there is a thread");
        for other in self.threads {
            let places = all.keys.absorb(&other.keys, host);
            all.absorb(other, &places, host);
        }
        all
    }
}

/// How many rows or groups a long loop takes between two looks for an interrupt.
const CHECKED_ROWS: usize = 1024;

/// Lets the host handle interrupts now and then during a long loop.
fn interruptible<T>(host: &dyn Host, items: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    items
        .zip(0_usize..)
        .inspect(|(_, count)| {
            if count % CHECKED_ROWS == 0 {
                host.handle_interrupts()
            }
        })
        .map(|(item, _)| item)
}

pub struct Groups {
    keys: Keys,
    states: Vec<State>,
}

impl Groups {
    /// With no keys there is one group, even if there are no rows.
    fn new(functions: &[Function], is_keyless: bool) -> Self {
        let mut groups =
            Self { keys: Keys::default(), states: functions.iter().map(|&function| State::new(function)).collect() };
        if is_keyless {
            groups.keys.place(&[]);
            groups.grow();
        }
        groups
    }

    pub fn count(&self) -> usize {
        self.keys.count()
    }

    pub fn key(&self, group: usize) -> Vec<Value> {
        crate::row::values(self.keys.get(group)).collect()
    }

    pub fn value(&self, group: usize, aggregate: usize) -> Value {
        self.states[aggregate].value(group)
    }

    /// Merges the groups to which `rekey` gives the same bytes, under the key of the first of them.
    /// Those bytes and keys may take `budget_bytes`.
    pub fn regroup(
        self,
        host: &dyn Host,
        budget_bytes: usize,
        mut rekey: impl FnMut(&[Value], &mut Vec<u8>),
    ) -> Result<Self> {
        let mut merged = Self::new(&self.states.iter().map(State::function).collect::<Vec<_>>(), false);
        let (mut computed, mut bytes) = (Keys::default(), Vec::new());
        let place = |group| {
            bytes.clear();
            rekey(&self.key(group), &mut bytes);
            let place = computed.place(&bytes);
            if place as usize == merged.count() {
                merged.keys.place(self.keys.get(group));
                (computed.bytes() + merged.bytes() <= budget_bytes).then_some(()).ok_or(Error::TooManyGroups)?;
            }
            Ok(place)
        };
        let places = interruptible(host, 0..self.count()).map(place).collect::<Result<Vec<_>>>()?;
        merged.absorb(self, &places, host);
        Ok(merged)
    }

    /// The groups that can be among the first `count` in order of an aggregate.
    pub fn leading(&self, host: &dyn Host, aggregate: usize, order: Order, count: usize) -> Vec<usize> {
        let values: Vec<_> = interruptible(host, 0..self.count()).map(|group| self.value(group, aggregate)).collect();
        let worst = order.cut(&mut values.iter().map(Cell::from).collect(), count.max(1));
        (0..values.len())
            .filter(|&group| worst.is_none_or(|worst| order.compare((&values[group]).into(), worst).is_le()))
            .collect()
    }

    /// If it is interrupted, it may leave groups that have no rows until these are added again.
    fn add_rows(
        &mut self,
        rows: usize,
        keys: &[Vector],
        arguments: &[Vector],
        is_interrupted: Interruption,
    ) -> Result<()> {
        let places = self.keys.place_rows(rows, keys, is_interrupted);
        self.grow();
        let (places, states) = (places?, self.states.iter_mut().zip(arguments));
        let values = states.map(|(state, argument)| state.place_values(rows, argument, is_interrupted));
        let values = values.collect::<Result<Vec<_>>>()?;
        for ((state, argument), values) in self.states.iter_mut().zip(arguments).zip(values) {
            state.add(&places, argument, &values);
        }
        Ok(())
    }

    /// Adds a whole part from its summary, if that is enough to go on.
    fn add_summary(&mut self, part: &Part, input: &Input) -> bool {
        let single =
            |key: &Expr| key.range(&part.summary).filter(|(low, high)| low == high).map(|(low, _)| Vector::Const(low));
        let Some(keys) = input.keys.iter().map(single).collect::<Option<Vec<_>>>() else { return false };
        let Some(values) =
            input.aggregates.iter().map(|aggregate| summarise(aggregate, part)).collect::<Option<Vec<_>>>()
        else {
            return false;
        };
        let group = self.keys.place_row(&keys, 0, &mut Vec::new());
        self.grow();
        self.states.iter_mut().zip(values).for_each(|(state, value)| state.add_partial(group as usize, &value));
        true
    }

    fn absorb(&mut self, other: Self, places: &[u32], host: &dyn Host) {
        self.grow();
        self.states.iter_mut().zip(other.states).for_each(|(state, other)| state.absorb(other, places, host));
    }

    fn grow(&mut self) {
        self.states.iter_mut().for_each(|state| state.grow(self.keys.count()));
    }

    fn bytes(&self) -> usize {
        self.keys.bytes() + self.states.iter().map(State::bytes).sum::<usize>()
    }
}

/// A part's dictionary and its size, if the distinct values of that field are all that is asked for.
fn distinct_values(table: &Table, part: &Part, input: &Input) -> Result<Option<(usize, Vector)>> {
    let ([], [Aggregate { function: Function::CountDistinct, argument: argument @ Expr::Field(_) }]) =
        (&input.keys[..], &input.aggregates[..])
    else {
        return Ok(None);
    };
    // One row brings the whole dictionary with it.
    Ok(match Selection::new(table, part, 0..1).frame([argument])?.eval(argument)? {
        Vector::Coded(_, values) => Some((values.len(), Vector::Fixed(values))),
        _ => None,
    })
}

fn summarise(Aggregate { function, argument }: &Aggregate, part: &Part) -> Option<Value> {
    let (low, high) = argument.range(&part.summary)?;
    match (function, argument) {
        (Function::Count, _) => Some(Value::Int(part.rows as i128)),
        (Function::Sum, Expr::Field(field)) => part.summary.fields[*field].sum.as_ref().map(Value::from),
        // The range of anything but a field may be wider than its values.
        (Function::Min, _) if Expr::fields([argument]).len() == 1 && is_monotone(argument) => Some(low),
        (Function::Max, _) if Expr::fields([argument]).len() == 1 && is_monotone(argument) => Some(high),
        _ => None,
    }
}

/// Whether an expression is a field that is only shifted and scaled.
fn is_monotone(expr: &Expr) -> bool {
    match expr {
        Expr::Field(_) => true,
        Expr::Arithmetic(.., operands) => matches!(operands[1], Expr::Const(_)) && is_monotone(&operands[0]),
        _ => false,
    }
}
