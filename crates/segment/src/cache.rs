//! The local copies of segments. Any process may write, replace or remove one at any time, and
//! none of that can fail a query: the durable bytes are elsewhere.
//!
//! The ranges that were fetched of a segment in an object store lie at their offsets in a sparse file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use nuthatch_model::SegmentHash;

const PARTIAL: &str = "part";

#[derive(Clone, Debug)]
pub struct Cache {
    pub folder: PathBuf,
    pub capacity_bytes: u64,
}

impl Cache {
    pub fn path(&self, hash: SegmentHash) -> PathBuf {
        self.folder.join(format!("{hash}.parquet"))
    }

    pub fn open(&self, hash: SegmentHash) -> Option<File> {
        File::open(self.path(hash)).ok()
    }

    /// Keeps a copy if there is room for it. Reads are checked, so it needs no sync.
    pub fn keep(&self, hash: SegmentHash, bytes: &[u8]) {
        let _ = self.admit(bytes.len() as u64, || {
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(bytes)?;
            file.persist(self.path(hash))?;
            Ok(())
        });
    }

    pub fn remove(&self, hash: SegmentHash) {
        let _ = fs::remove_file(self.path(hash));
        let _ = fs::remove_file(self.path(hash).with_extension(PARTIAL));
    }

    pub(crate) fn open_partial(&self, hash: SegmentHash) -> Option<File> {
        File::open(self.path(hash).with_extension(PARTIAL)).ok()
    }

    pub(crate) fn keep_range(&self, hash: SegmentHash, offset: u64, bytes: &[u8]) {
        let _ = self.admit(bytes.len() as u64, || {
            let path = self.path(hash).with_extension(PARTIAL);
            File::options().write(true).create(true).truncate(false).open(path)?.write_all_at(bytes, offset)
        });
    }

    /// Makes room for some bytes and has them written, unless they could never fit.
    fn admit(&self, size: u64, write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if size > self.capacity_bytes {
            return Ok(());
        }
        fs::create_dir_all(&self.folder)?;
        // The tally spares a listing of the folder for each file. It errs only upwards.
        let mut tally = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.folder.with_extension("size"))?;
        tally.lock()?;
        let used = match io::read_to_string(&mut tally)?.trim().parse::<u64>() {
            Ok(used) if used + size <= self.capacity_bytes => used,
            _ => self.evict(self.capacity_bytes - size)?,
        };
        tally.write_all_at(format!("{:20}", used + size).as_bytes(), 0)?;
        write()
    }

    /// Removes the least recently used files if more than `room` bytes are held, and returns the
    /// bytes that are left. It frees a tenth more than it must, so that it runs seldom.
    fn evict(&self, room: u64) -> io::Result<u64> {
        let mut files: Vec<_> = fs::read_dir(&self.folder)?
            .flatten()
            .filter_map(|entry| Some((entry.metadata().ok()?, entry.path())))
            .collect();
        let mut used: u64 = files.iter().map(|(file, path)| footprint(file, path)).sum();
        let goal = if used > room { room - room / 10 } else { room };
        files.sort_by_key(|(file, _)| (file.atime(), file.atime_nsec()));
        for (file, path) in files {
            if used > goal && fs::remove_file(&path).is_ok() {
                used -= footprint(&file, &path);
            }
        }
        Ok(used)
    }
}

fn footprint(file: &fs::Metadata, path: &Path) -> u64 {
    if path.extension().is_some_and(|extension| extension == PARTIAL) { file.blocks() * 512 } else { file.len() }
}
