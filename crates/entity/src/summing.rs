//! The operator that keeps each key's sums. dbsp's own aggregate also stores every result, so as to
//! retract it. Here the old result follows from the old sums, which halves the state and the look-ups.

use std::borrow::Cow;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use dbsp::algebra::{AddByRef, HasZero};
use dbsp::circuit::operator_traits::{BinaryOperator, Operator};
use dbsp::dynamic::{DowncastTrait, DynData, DynUnit, DynWeight, Erase};
use dbsp::trace::{BatchReader, Cursor, OrdWSet, SpineSnapshot};
use dbsp::utils::Tup2;
use dbsp::{Circuit, OrdZSet, RootCircuit, Scope, Stream, ZWeight};
use futures_util::{StreamExt, stream};

use crate::resident::{Residency, Resident};
use crate::row::Bytes;
use crate::sums::Sums;
use crate::wiring::{Indexed, Rows};

/// How many reads of the state's files may be under way at once. Once the state has outgrown the
/// caches, a step spends most of its time waiting for them.
const LANES: usize = 4;

/// Each key of a lane may hold a block of each file in memory.
const LANE_KEYS: std::ops::RangeInclusive<usize> = 16..=256;

/// How many keys of a checkpoint an idle step copies into memory. A new block may have to wait for that.
const LOADED_KEYS: usize = 20_000;

type Keyed = OrdWSet<DynData, DynWeight>;

/// Each key, and then the count and the total of so many columns.
pub(crate) fn summed(input: &Indexed, columns: usize, residency: &Arc<Residency>) -> Stream<RootCircuit, Rows> {
    let changes = input.weigh(|_, sums| Sums(sums.clone()));
    let before = changes.integrate_trace().inner().delay_trace();
    let unloaded = residency.is_loading.load(Relaxed).then(Bytes::default);
    let operator = Summing { columns, resident: Resident::new(residency.clone()), unloaded };
    input.circuit().add_binary_operator(operator, &changes.inner(), &before)
}

struct Summing {
    columns: usize,
    resident: Resident,
    /// The key from which a checkpoint is yet to be copied.
    unloaded: Option<Bytes>,
}

impl Operator for Summing {
    fn name(&self) -> Cow<'static, str> {
        "Summing".into()
    }

    fn fixedpoint(&self, _: Scope) -> bool {
        true
    }
}

impl BinaryOperator<Keyed, SpineSnapshot<Keyed>, Rows> for Summing {
    async fn eval(&mut self, changes: &Keyed, before: &SpineSnapshot<Keyed>) -> Rows {
        if self.resident.shared.is_idle.load(Relaxed) {
            self.load(before);
        }
        let (mut cursor, mut rows, mut unknown) = (changes.cursor(), Vec::new(), Vec::new());
        while cursor.key_valid() {
            let (key, change) = current(&mut cursor);
            let is_new = self.resident.is_whole && self.unloaded.is_none();
            match self.resident.get(&key).map(|old| Sums(old.into())).or_else(|| is_new.then(Sums::zero)) {
                Some(old) => self.change(&key, &old, &change, &mut rows),
                None => unknown.push((key, change)),
            }
            cursor.step_key();
        }
        let lanes = unknown.chunks(unknown.len().div_ceil(LANES).clamp(*LANE_KEYS.start(), *LANE_KEYS.end()));
        let found = stream::iter(lanes).map(|lane| fetch(lane, before)).buffered(LANES).concat().await;
        unknown.iter().zip(found).for_each(|((key, change), old)| self.change(key, &old, change, &mut rows));
        Rc::new(rows)
    }
}

impl Summing {
    /// Adds the rows that go and come as a key's sums change.
    fn change(&mut self, key: &Bytes, old: &Sums, change: &Sums, rows: &mut Vec<(Bytes, ZWeight)>) {
        let new = old.add_by_ref(change);
        self.resident.put(key, &new.0);
        let row = |sums: &Sums| (!sums.is_zero()).then(|| Bytes::concat(&[key, &sums.results(self.columns)]));
        let (old, new) = (row(old), row(&new));
        if old != new {
            rows.extend(old.map(|row| (row, -1)).into_iter().chain(new.map(|row| (row, 1))));
        }
    }

    fn load(&mut self, before: &SpineSnapshot<Keyed>) {
        let Some(first) = self.unloaded.as_ref().filter(|_| !self.resident.shared.is_full()) else { return };
        let mut cursor = before.cursor();
        cursor.seek_key(first.erase());
        for _ in 0..LOADED_KEYS {
            if cursor.key_valid() {
                let (key, sums) = current(&mut cursor);
                self.resident.put(&key, &sums.0);
                cursor.step_key();
            }
        }
        self.unloaded = cursor.key_valid().then(|| current(&mut cursor).0);
        self.resident.shared.is_loading.fetch_or(self.unloaded.is_some(), Relaxed);
    }
}

fn current(cursor: &mut (impl Cursor<DynData, DynUnit, (), DynWeight> + ?Sized)) -> (Bytes, Sums) {
    (cursor.key().downcast_checked::<Bytes>().clone(), cursor.weight().downcast_checked::<Sums>().clone())
}

/// The sums of some ascending keys.
async fn fetch(changes: &[(Bytes, Sums)], before: &SpineSnapshot<Keyed>) -> Vec<Sums> {
    let keys = OrdZSet::from_keys((), changes.iter().map(|(key, _)| Tup2(key.clone(), 1)).collect());
    let fetched = before.fetch(&keys.into_inner()).await;
    let mut known = fetched.as_ref().map_or_else(|| Box::new(before.cursor()) as _, |fetched| fetched.get_cursor());
    let find = |(key, _): &(Bytes, _)| {
        if known.seek_key_exact(key.erase(), None) { current(&mut *known).1 } else { Sums::zero() }
    };
    changes.iter().map(find).collect()
}
