//! The counts and totals of one group, which add and subtract exactly.
//!
//! Each column is totalled apart for each scale, because the scale of a sum is the largest among
//! the values that are in it now.

use std::cmp::Ordering;

use dbsp::ZWeight;
use dbsp::algebra::{AddAssignByRef, AddByRef, HasZero, MulByRef};
use dbsp::dynamic::OrdRepr;
use nuthatch_model::wide::Total;
use nuthatch_query::{Arithmetic, Cell, Decimal, Value};

use crate::row::{self, Bytes};

/// Slots and their amounts, in order and without zeros, as a row. Slot 0 counts the group's rows.
#[derive(
    Clone,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    size_of::SizeOf,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
#[archive_attr(derive(PartialEq, Eq, PartialOrd, Ord))]
pub(crate) struct Sums(pub Bytes);

dbsp::never_none!(Sums);
dbsp::never_roaring_filter!(Sums);

impl OrdRepr<Sums> for ArchivedSums {
    fn ord_cmp(&self, other: &Sums) -> Ordering {
        self.0.ord_cmp(&other.0)
    }
}

/// The slot that counts a column's values of one scale. The next one totals them.
fn slot(column: usize, scale: u32) -> i128 {
    i128::from(scale) << 16 | (column as i128 + 1) << 1
}

fn row_of(values: impl IntoIterator<Item = Value>) -> Bytes {
    thread_local!(static BUFFER: std::cell::RefCell<Vec<u8>> = Default::default());
    BUFFER.with_borrow_mut(|bytes| {
        bytes.clear();
        values.into_iter().for_each(|value| row::put(bytes, (&value).into()));
        bytes[..].into()
    })
}

impl Sums {
    fn of(slots: impl IntoIterator<Item = (i128, Value)>) -> Self {
        let slots = slots.into_iter().filter(|(_, amount)| !matches!(amount, Value::Int(0)));
        Self(row_of(slots.flat_map(|(slot, amount)| [Value::Int(slot), amount])))
    }

    fn slots(&self) -> impl Iterator<Item = (i128, Value)> {
        let mut values = row::values(&self.0);
        std::iter::from_fn(
            move || if let Value::Int(slot) = values.next()? { Some((slot, values.next()?)) } else { None },
        )
    }

    /// Each column's count and total.
    pub fn results(&self, columns: usize) -> Bytes {
        let mut results = vec![Value::Int(0); 2 * columns];
        for (slot, amount) in self.slots().filter(|(slot, _)| *slot > 0) {
            let (at, scale) = (2 * (usize::from(slot as u16 >> 1) - 1), (slot >> 16) as u16);
            let scaled = |amount: &Value| Decimal { scale: scale.into(), ..Decimal::of(amount) }.into();
            let (count, total) = match (slot & 1, scale) {
                (0, 0) => (amount, Value::Int(0)),
                (0, _) => (amount, scaled(&Value::Int(0))),
                (_, 0) => (Value::Int(0), amount),
                _ => (Value::Int(0), scaled(&amount)),
            };
            results[at] = Arithmetic::Add.apply(&results[at], &count);
            results[at + 1] = Arithmetic::Add.apply(&results[at + 1], &total);
        }
        row_of(results)
    }
}

/// Collects a batch's rows for one group, so that only their sum enters the circuit.
#[derive(Default)]
pub(crate) struct Tally {
    rows: ZWeight,
    slots: Vec<(i128, ZWeight, Total)>,
}

impl Tally {
    pub fn add<'v>(&mut self, cells: impl Iterator<Item = Cell<'v>>, weight: ZWeight) {
        self.rows += weight;
        for (column, cell) in cells.enumerate().filter(|(_, cell)| !matches!(cell, Cell::Null)) {
            let slot = slot(column, if let Cell::Decimal(decimal) = cell { decimal.scale } else { 0 });
            let at = self.slots.binary_search_by_key(&slot, |known| known.0).unwrap_or_else(|at| {
                self.slots.insert(at, (slot, 0, Total::default()));
                at
            });
            let (_, count, total) = &mut self.slots[at];
            *count += weight;
            match cell {
                Cell::Int(value) if weight == 1 => total.add(value),
                Cell::Int(value) if let Some(product) = value.checked_mul(weight.into()) => total.add(product),
                other => total.add_wide(&(Decimal::of(&other.to_value()).unscaled * weight)),
            }
        }
    }

    pub fn finish(self) -> Sums {
        let slots = self.slots.into_iter().flat_map(|(slot, count, total)| {
            [
                (slot, Value::Int(count.into())),
                (slot + 1, total.narrow().map_or_else(|| total.value().into(), Value::Int)),
            ]
        });
        Sums::of([(0, Value::Int(self.rows.into()))].into_iter().chain(slots))
    }
}

impl HasZero for Sums {
    fn is_zero(&self) -> bool {
        self.0.is_empty()
    }

    fn zero() -> Self {
        Self::default()
    }
}

impl AddByRef for Sums {
    fn add_by_ref(&self, other: &Self) -> Self {
        let (mut left, mut right) = (self.slots().peekable(), other.slots().peekable());
        Self::of(std::iter::from_fn(|| {
            let next = |side: Option<&(i128, Value)>| side.map_or(i128::MAX, |(slot, _)| *slot);
            match next(left.peek()).cmp(&next(right.peek())) {
                Ordering::Less => left.next(),
                Ordering::Greater => right.next(),
                Ordering::Equal => left.next().zip(right.next()).map(|(a, b)| (a.0, Arithmetic::Add.apply(&a.1, &b.1))),
            }
        }))
    }
}

impl AddAssignByRef for Sums {
    fn add_assign_by_ref(&mut self, other: &Self) {
        *self = if self.is_zero() { other.clone() } else { self.add_by_ref(other) };
    }
}

impl MulByRef<ZWeight> for Sums {
    type Output = Self;

    fn mul_by_ref(&self, weight: &ZWeight) -> Self {
        let times = |(slot, amount)| (slot, Arithmetic::Multiply.apply(&amount, &Value::Int((*weight).into())));
        if *weight == 1 { self.clone() } else { Self::of(self.slots().map(times)) }
    }
}
