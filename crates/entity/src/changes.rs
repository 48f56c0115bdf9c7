//! Turns the rows that have come and gone into what must be done to a table with a key.

use dbsp::ZWeight;
use nuthatch_query::{Order, Value};

use crate::row::{self, Bytes};

/// Each list is in the order of the key, so that an index is read and written once.
#[derive(Default)]
pub struct Changes {
    pub removed: Vec<Row>,
    /// The rows that take the place of others with their keys.
    pub updated: Vec<Row>,
    /// A key that is here twice, or in the table already, is left for the table to refuse.
    pub inserted: Vec<Row>,
}

#[derive(Clone)]
pub struct Row(Bytes);

impl Row {
    pub fn values(&self) -> impl Iterator<Item = Value> {
        row::values(&self.0)
    }

    pub fn describe(&self) -> String {
        row::describe(self.values())
    }
}

impl Changes {
    pub(crate) fn by_key(rows: impl IntoIterator<Item = (Bytes, ZWeight)>, key: &[usize]) -> Self {
        let (mut values, mut bytes) = (Vec::new(), Vec::new());
        let width = key.iter().max().map_or(0, |last| last + 1);
        let keyed = |(row, weight): (Bytes, ZWeight)| {
            values.splice(.., row::values(&row).take(width));
            bytes.clear();
            for &column in key {
                row::put_sortable(
                    &mut bytes,
                    (&values[column]).into(),
                    Order { descending: false, nulls_first: false },
                );
            }
            (Bytes::from(&bytes[..]), weight, Row(row))
        };
        let mut rows: Vec<_> = rows.into_iter().map(keyed).collect();
        rows.sort_unstable_by(|a, b| (&a.0, a.1).cmp(&(&b.0, b.1)));
        let (mut changes, mut rows) = (Self::default(), rows.into_iter().peekable());
        while let Some((key, weight, row)) = rows.next() {
            match rows.next_if(|next| weight < 0 && next.0 == key && next.1 == 1) {
                Some((.., new)) => changes.updated.push(new),
                None if weight < 0 => changes.removed.push(row),
                None => changes.inserted.extend(std::iter::repeat_n(row, weight.min(2) as usize)),
            }
        }
        changes
    }
}
