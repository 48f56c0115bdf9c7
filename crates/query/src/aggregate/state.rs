//! One aggregate's running result for every group.

use std::cmp::Ordering;

use arrow_array::Array;
use nuthatch_model::wide::Total;

use super::interruptible;
use super::keys::Keys;
use crate::{Cell, Function, Host, Interruption, Result, Value, Vector};

pub(super) enum State {
    Count(Vec<u64>),
    /// A sum is NULL until it has had a value.
    Sum(Vec<(Total, bool)>),
    /// The order in which a value beats the best so far.
    Extreme(Ordering, Vec<Value>),
    Distinct(Box<Distinct>),
}

#[derive(Default)]
pub(super) struct Distinct {
    values: Keys,
    /// The first group that had each value. Most values have no other, and skip the set.
    first_groups: Vec<u32>,
    other_groups: hashbrown::HashSet<(u32, u32), foldhash::fast::RandomState>,
    counts: Vec<u64>,
}

impl Distinct {
    #[inline]
    fn add(&mut self, group: u32, value: u32) {
        if self.first_groups.len() <= value as usize {
            self.first_groups.resize(value as usize + 1, u32::MAX);
        }
        let first = &mut self.first_groups[value as usize];
        if *first == u32::MAX {
            *first = group;
        } else if *first == group || !self.other_groups.insert((group, value)) {
            return;
        }
        self.counts[group as usize] += 1;
    }
}

impl State {
    pub fn new(function: Function) -> Self {
        match function {
            Function::Count => Self::Count(Vec::new()),
            Function::Sum => Self::Sum(Vec::new()),
            Function::Min => Self::Extreme(Ordering::Less, Vec::new()),
            Function::Max => Self::Extreme(Ordering::Greater, Vec::new()),
            Function::CountDistinct => Self::Distinct(Box::default()),
        }
    }

    pub fn function(&self) -> Function {
        match self {
            Self::Count(_) => Function::Count,
            Self::Sum(_) => Function::Sum,
            Self::Extreme(Ordering::Less, _) => Function::Min,
            Self::Extreme(..) => Function::Max,
            Self::Distinct(_) => Function::CountDistinct,
        }
    }

    pub fn grow(&mut self, groups: usize) {
        match self {
            Self::Count(counts) => counts.resize(groups, 0),
            Self::Sum(sums) => sums.resize(groups, Default::default()),
            Self::Extreme(_, best) => best.resize(groups, Value::Null),
            Self::Distinct(distinct) => distinct.counts.resize(groups, 0),
        }
    }

    pub fn bytes(&self) -> usize {
        fn of<T>(items: &Vec<T>) -> usize {
            items.capacity() * size_of::<T>()
        }
        match self {
            Self::Count(counts) => of(counts),
            Self::Sum(sums) => of(sums),
            Self::Extreme(_, best) => of(best),
            Self::Distinct(d) => {
                d.values.bytes() + of(&d.first_groups) + d.other_groups.allocation_size() + of(&d.counts)
            }
        }
    }

    /// Numbers the values of `argument`, if distinct ones are counted. No result changes yet.
    pub fn place_values(&mut self, rows: usize, argument: &Vector, is_interrupted: Interruption) -> Result<Vec<u32>> {
        match self {
            Self::Distinct(distinct) => {
                distinct.values.place_rows(rows, std::slice::from_ref(argument), is_interrupted)
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Adds each row of `argument`, whose values have been placed, to the group at the same position in `groups`.
    pub fn add(&mut self, groups: &[u32], argument: &Vector, values: &[u32]) {
        let present = || {
            groups
                .iter()
                .enumerate()
                .map(|(row, &group)| (group as usize, argument.cell(row)))
                .filter(|(_, cell)| !matches!(cell, Cell::Null))
        };
        let is_in_runs = groups.len() > 64 && groups[..64].chunk_by(|a, b| a == b).count() < 16;
        match (&mut *self, argument) {
            (Self::Count(counts), Vector::Const(Value::Int(_))) if counts.len() == 1 => {
                counts[0] += groups.len() as u64
            }
            (Self::Count(counts), Vector::Const(Value::Int(_))) if is_in_runs => {
                groups.chunk_by(|a, b| a == b).for_each(|run| counts[run[0] as usize] += run.len() as u64);
            }
            (Self::Count(counts), Vector::Const(Value::Int(_))) => {
                groups.iter().for_each(|&group| counts[group as usize] += 1)
            }
            (Self::Count(counts), _) => present().for_each(|(group, _)| counts[group] += 1),
            (Self::Sum(sums), Vector::Narrow(array)) if array.null_count() == 0 => {
                let mut values = &array.values()[..];
                // A run is added up in registers. Values of 96 bits cannot overflow that.
                if is_in_runs && values.iter().fold(0, |bits, value| bits | value.unsigned_abs()) >> 96 == 0 {
                    for run in groups.chunk_by(|a, b| a == b) {
                        let total = values.split_off(..run.len()).unwrap_or_default().iter().sum();
                        self.add_cell(run[0] as usize, Cell::Int(total));
                    }
                    return;
                }
                for (&group, &value) in groups.iter().zip(values) {
                    let (sum, is_set) = &mut sums[group as usize];
                    sum.add(value);
                    *is_set = true;
                }
            }
            (Self::Distinct(distinct), _) => {
                let may_be_null = match argument {
                    Vector::Fixed(array) => array.null_count() > 0,
                    other => !matches!(other, Vector::Coded(..)),
                };
                for (row, (&group, &value)) in groups.iter().zip(values).enumerate() {
                    if !(may_be_null && matches!(argument.cell(row), Cell::Null)) {
                        distinct.add(group, value);
                    }
                }
            }
            _ => present().for_each(|(group, cell)| self.add_cell(group, cell)),
        }
    }

    /// Adds the result of the same function over other rows.
    pub fn add_partial(&mut self, group: usize, value: &Value) {
        match (self, value) {
            (_, Value::Null) => {}
            (Self::Count(counts), Value::Int(count)) => counts[group] += *count as u64,
            (this, value) => this.add_cell(group, value.into()),
        }
    }

    #[inline]
    fn add_cell(&mut self, group: usize, cell: Cell<'_>) {
        match self {
            Self::Sum(sums) => {
                let (sum, is_set) = &mut sums[group];
                *is_set = true;
                match cell {
                    Cell::Int(value) => sum.add(value),
                    Cell::Wide(value) => sum.add_wide(value),
                    _ => unreachable!("only numbers are summed"),
                }
            }
            Self::Extreme(beats, best) if best[group].is_null() || cell.order((&best[group]).into()) == *beats => {
                best[group] = cell.to_value()
            }
            _ => {}
        }
    }

    /// Adds another state, each of whose groups has a place in this one.
    pub fn absorb(&mut self, other: Self, places: &[u32], host: &dyn Host) {
        match (self, other) {
            (Self::Distinct(distinct), Self::Distinct(other)) => {
                let values = distinct.values.absorb(&other.values, host);
                let firsts = other
                    .first_groups
                    .iter()
                    .zip(0..)
                    .map(|(&group, value)| (group, value))
                    .filter(|pair| pair.0 != u32::MAX);
                for (group, value) in interruptible(host, firsts.chain(other.other_groups)) {
                    distinct.add(places[group as usize], values[value as usize]);
                }
            }
            (this, other) => interruptible(host, places.iter().enumerate())
                .for_each(|(group, &place)| this.add_partial(place as usize, &other.value(group))),
        }
    }

    pub fn value(&self, group: usize) -> Value {
        match self {
            Self::Count(counts) => Value::Int(counts[group].into()),
            Self::Distinct(distinct) => Value::Int(distinct.counts[group].into()),
            Self::Sum(sums) => match &sums[group] {
                (_, false) => Value::Null,
                (sum, true) => sum.narrow().map_or_else(|| sum.value().into(), Value::Int),
            },
            Self::Extreme(_, best) => best[group].clone(),
        }
    }
}
