//! The bytes of a file, from memory, disk or an object store. Every byte is checked before it is used.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use nuthatch_model::SegmentHash;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::remote::Partial;
use crate::{Cache, Error, Remote, Result, Summary};

/// The bytes that one checksum covers.
pub(crate) const STRETCH: usize = 32 << 10;

pub(crate) fn checksums(bytes: &[u8]) -> impl Iterator<Item = [u8; 4]> {
    bytes.chunks(STRETCH).map(|stretch| crc32fast::hash(stretch).to_le_bytes())
}

#[derive(Clone)]
pub struct Source(Place);

#[derive(Clone)]
enum Place {
    Memory(Bytes),
    /// Read with `pread`, not mapped: a mapped file that shrinks would kill the process.
    Disk(Arc<File>, Arc<Summary>),
    Remote(Arc<Partial>),
}

impl Source {
    pub fn memory(bytes: Bytes, summary: &Summary) -> Result<Self> {
        if bytes.len() as u64 != summary.length || !checksums(&bytes).eq(summary.checksums.iter().copied()) {
            return Err(mismatch());
        }
        Ok(Self(Place::Memory(bytes)))
    }

    pub fn disk(file: File, summary: Arc<Summary>) -> Self {
        Self(Place::Disk(Arc::new(file), summary))
    }

    pub fn remote(remote: Arc<dyn Remote>, hash: SegmentHash, cache: Cache, summary: Arc<Summary>) -> Self {
        Self(Place::Remote(Arc::new(Partial { remote, hash, cache, summary, held: Default::default() })))
    }

    /// For a file that has no summary yet.
    pub(crate) fn unchecked(bytes: Bytes) -> Self {
        Self(Place::Memory(bytes))
    }

    /// Says what is about to be read, so that an object store is asked once and not for each page.
    pub(crate) fn announce(&self, ranges: impl Iterator<Item = Range<u64>>) -> Result<()> {
        if let Place::Remote(partial) = &self.0 { partial.gather(ranges) } else { Ok(()) }
    }

    /// Announces the end of the file, where its metadata is.
    pub(crate) fn announce_footer(&self) -> Result<()> {
        self.announce(std::iter::once(self.len().saturating_sub(STRETCH as u64)..self.len()))
    }

    pub(crate) fn read(&self, start: u64, length: usize) -> Result<Bytes> {
        let (start, end, size) = (start as usize, (start as usize).saturating_add(length), self.len() as usize);
        if end > size {
            return Err(Error::from("a read goes past the end"));
        }
        match &self.0 {
            Place::Memory(bytes) => Ok(bytes.slice(start..end)),
            Place::Remote(partial) => partial.read(start..end),
            Place::Disk(file, summary) => {
                let first = start / STRETCH;
                let from = first * STRETCH;
                let mut buffer = vec![0; end.next_multiple_of(STRETCH).min(size) - from];
                file.read_exact_at(&mut buffer, from as u64).map_err(Error::from)?;
                if !checksums(&buffer).enumerate().all(|(i, sum)| summary.checksums.get(first + i) == Some(&sum)) {
                    return Err(mismatch());
                }
                Ok(Bytes::from(buffer).slice(start - from..end - from))
            }
        }
    }
}

pub(crate) fn mismatch() -> Error {
    Error::from("the bytes do not match their checksums")
}

impl Length for Source {
    fn len(&self) -> u64 {
        match &self.0 {
            Place::Memory(bytes) => bytes.len() as u64,
            Place::Disk(_, summary) => summary.length,
            Place::Remote(partial) => partial.summary.length,
        }
    }
}

impl ChunkReader for Source {
    type T = Tail;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Tail> {
        Ok(Tail { source: self.clone(), next: start, buffered: Bytes::new() })
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        self.read(start, length).map_err(|e| ParquetError::External(e.into()))
    }
}

/// Reads a source from an offset on.
pub struct Tail {
    source: Source,
    next: u64,
    buffered: Bytes,
}

impl Read for Tail {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        if self.buffered.is_empty() {
            let end = (self.next + 1).next_multiple_of(STRETCH as u64).min(self.source.len());
            self.buffered =
                self.source.read(self.next, end.saturating_sub(self.next) as usize).map_err(std::io::Error::other)?;
            self.next = end;
        }
        let taken = self.buffered.split_to(out.len().min(self.buffered.len()));
        out[..taken.len()].copy_from_slice(&taken);
        Ok(taken.len())
    }
}
