//! The pages that this process has lately decoded. Opening a file and unpacking a page take several
//! times as long as all the rest of a query that wants a few rows.

use std::hash::Hash;
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard};

use nuthatch_model::Type;
use nuthatch_segment::PAGE_ROWS;
use quick_cache::unsync::Cache;
use quick_cache::{OptionsBuilder, Weighter};

use crate::{Part, Result, Vector};

const CAPACITY_BYTES: u64 = 8 << 20;

/// The first rows of a part are a page of their own, since many queries want no others.
pub(crate) const HEAD_ROWS: usize = 128;

/// The rows in a page of values that may be long.
pub(crate) const SHORT_PAGE_ROWS: usize = 1024;

/// Some consecutive values of one field of a part.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Page {
    part: u64,
    pub field: usize,
    pub rows: Range<usize>,
}

impl Page {
    /// The page that has all of some rows, if there is one.
    pub fn around(part: &Part, field: usize, ty: Type, rows: &Range<usize>) -> Option<Self> {
        let size = match ty {
            _ if rows.end <= HEAD_ROWS => HEAD_ROWS,
            Type::Bytes | Type::Text | Type::Json => SHORT_PAGE_ROWS,
            _ => PAGE_ROWS,
        };
        let first = rows.start - rows.start % size;
        (rows.end <= first + size).then(|| Self { part: part.id, field, rows: first..part.rows.min(first + size) })
    }

    pub fn is_kept(&self) -> bool {
        pages().contains_key(self)
    }

    pub fn get(self, decode: impl FnOnce(&Self) -> Result<Vector>) -> Result<Vector> {
        if let Some(vector) = pages().get(&self) {
            return Ok(vector.clone());
        }
        let vector = decode(&self)?;
        pages().insert(self, vector.clone());
        Ok(vector)
    }
}

#[derive(Clone)]
struct Size;

impl Weighter<Page, Vector> for Size {
    fn weight(&self, _: &Page, vector: &Vector) -> u64 {
        256 + vector.bytes() as u64
    }
}

fn pages() -> MutexGuard<'static, Cache<Page, Vector, Size>> {
    static PAGES: LazyLock<Mutex<Cache<Page, Vector, Size>>> =
        LazyLock::new(|| Mutex::new(new_cache(CAPACITY_BYTES, Size)));
    PAGES.lock().expect("no holder panics")
}

/// The cache's own constructors count the cores, which reads several files in a backend's first query.
pub fn new_cache<K: Eq + Hash, V, W: Weighter<K, V>>(capacity_bytes: u64, weighter: W) -> Cache<K, V, W> {
    let options = OptionsBuilder::new().shards(1).estimated_items_capacity(256).weight_capacity(capacity_bytes).build();
    Cache::with_options(options.expect("they are complete"), weighter, Default::default(), Default::default())
}
