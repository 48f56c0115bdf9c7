//! Spares parsing a row of the catalog again. The key is the tuple's own bytes, so nothing has to be
//! invalidated: a row that has changed, or that an older snapshot sees, is another key. A value that is
//! stored out of line is in the key as its pointer, which no other version of the value has.

use std::cell::RefCell;

use quick_cache::Weighter;
use quick_cache::unsync::Cache;

use super::Row;

pub struct Memo<T>(RefCell<Parsed<T>>);

/// Each value with its size.
type Parsed<T> = Cache<Box<[u8]>, (T, usize), Size>;

impl<T: Clone> Memo<T> {
    pub fn new(capacity_bytes: u64) -> Self {
        Self(RefCell::new(nuthatch_query::new_cache(capacity_bytes, Size)))
    }

    /// `parse` must give the same for the same row. It also returns about how many bytes its value takes.
    pub fn get(&self, row: &Row, parse: impl FnOnce() -> (T, usize)) -> T {
        if let Some((known, _)) = self.0.borrow().get(row.bytes()) {
            return known.clone();
        }
        let (value, size) = super::node::scratch(parse);
        self.0.borrow_mut().insert(row.bytes().into(), (value.clone(), size));
        value
    }
}

#[derive(Clone)]
struct Size;

impl<T> Weighter<Box<[u8]>, (T, usize)> for Size {
    fn weight(&self, key: &Box<[u8]>, (_, size): &(T, usize)) -> u64 {
        (key.len() + size) as u64
    }
}
