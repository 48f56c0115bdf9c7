//! A segment in an object store, of which only the stretches that are read are fetched.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use nuthatch_model::SegmentHash;

use crate::source::{STRETCH, checksums, mismatch};
use crate::{Cache, Error, Result, Summary};

/// A place that has segments. It is called from any thread.
pub trait Remote: Send + Sync {
    /// Fetches the ranges all at once, and returns them in order.
    fn fetch(&self, hash: SegmentHash, ranges: Vec<Range<u64>>) -> std::result::Result<Vec<Bytes>, String>;
}

pub(crate) struct Partial {
    pub remote: Arc<dyn Remote>,
    pub hash: SegmentHash,
    pub cache: Cache,
    pub summary: Arc<Summary>,
    /// The stretches that have passed their checks, by position.
    pub held: Mutex<HashMap<usize, Bytes>>,
}

impl Partial {
    /// The range must lie within the file.
    pub fn read(&self, range: Range<usize>) -> Result<Bytes> {
        self.gather(std::iter::once(range.start as u64..range.end as u64))?;
        let held = self.held.lock().expect("no holder panics");
        let mut bytes = Vec::with_capacity(range.len());
        for stretch in self.stretches(range.start as u64..range.end as u64) {
            let Range { start, end } = self.extent(stretch);
            bytes.extend_from_slice(&held[&stretch][range.start.max(start) - start..range.end.min(end) - start]);
        }
        Ok(bytes.into())
    }

    /// Gets hold of some ranges: from the cache where it has them, and the rest in one round of requests.
    pub fn gather(&self, ranges: impl Iterator<Item = Range<u64>>) -> Result<()> {
        let mut held = self.held.lock().expect("no holder panics");
        let wanted: BTreeSet<_> =
            ranges.flat_map(|range| self.stretches(range)).filter(|stretch| !held.contains_key(stretch)).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let (file, mut missing) = (self.cache.open_partial(self.hash), Vec::new());
        for stretch in wanted {
            let extent = self.extent(stretch);
            let mut bytes = vec![0; extent.len()];
            let is_read = file.as_ref().is_some_and(|file| file.read_exact_at(&mut bytes, extent.start as u64).is_ok());
            // A hole reads as zeros. There are so many holes that one would sooner or later match a checksum.
            if is_read && bytes.iter().any(|&byte| byte != 0) && self.is_sound(stretch, &bytes) {
                held.insert(stretch, bytes.into());
            } else {
                missing.push(stretch);
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        let runs: Vec<_> = missing.chunk_by(|a, b| a + 1 == *b).collect();
        let range = |run: &[usize]| self.extent(run[0]).start as u64..self.extent(run[run.len() - 1]).end as u64;
        let fetched = self.remote.fetch(self.hash, runs.iter().map(|run| range(run)).collect()).map_err(Error::from)?;
        if fetched.len() != runs.len() {
            return Err(mismatch());
        }
        for (run, bytes) in runs.into_iter().zip(fetched) {
            let Range { start, end } = range(run);
            if bytes.len() as u64 != end - start || !self.is_sound(run[0], &bytes) {
                return Err(mismatch());
            }
            self.cache.keep_range(self.hash, start, &bytes);
            held.extend(run.iter().copied().zip(bytes.chunks(STRETCH).map(|chunk| bytes.slice_ref(chunk))));
        }
        Ok(())
    }

    fn stretches(&self, range: Range<u64>) -> Range<usize> {
        range.start as usize / STRETCH..(range.end.min(self.summary.length) as usize).div_ceil(STRETCH)
    }

    fn extent(&self, stretch: usize) -> Range<usize> {
        stretch * STRETCH..((stretch + 1) * STRETCH).min(self.summary.length as usize)
    }

    fn is_sound(&self, first: usize, bytes: &[u8]) -> bool {
        checksums(bytes).enumerate().all(|(i, sum)| self.summary.checksums.get(first + i) == Some(&sum))
    }
}
