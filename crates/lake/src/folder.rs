//! A prefix in a bucket, or a directory. Every request has a deadline, and every answer a size limit.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use nuthatch_model::SegmentHash;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};

use crate::{Error, Job, Result, client};

const MAX_OBJECT_BYTES: u64 = 512 << 20;

#[derive(Clone, Debug)]
pub struct Folder {
    /// `s3://bucket/prefix` or `/directory`, with no slash at the end.
    url: String,
    timeout: Duration,
}

impl Folder {
    pub fn parse(url: &str, timeout: Duration) -> Result<Self> {
        let url = url.strip_prefix("file://").unwrap_or(url).trim_end_matches('/');
        let folder = Self { url: url.to_owned(), timeout };
        let (bucket, path) = folder.parts();
        // A bucket named ".." would lead out of the endpoint's own path.
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c))
        };
        let has_root = bucket.map_or(url.starts_with('/'), is_name);
        // The URL is not repeated, in case someone has put a key in it.
        if !has_root || url.contains(['?', '#']) || Path::parse(path).is_err() {
            let forms = "a URL must be s3://bucket/prefix or an absolute path, with no key, query or \"..\" in it";
            return Err(Error::Invalid(forms.to_owned()));
        }
        Ok(folder)
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn is_local(&self) -> bool {
        self.parts().0.is_none()
    }

    /// Fails if the environment lacks what requests need. It makes none.
    pub fn check(&self) -> Result<()> {
        if self.is_local() { Ok(()) } else { client::configuration().map(drop) }
    }

    pub fn join(&self, name: impl std::fmt::Display) -> Self {
        Self { url: format!("{}/{name}", self.url), timeout: self.timeout }
    }

    /// A segment's bytes, checked against its hash.
    pub fn segment(&self, hash: SegmentHash) -> Job<Bytes> {
        let folder = self.clone();
        Job::spawn(async move {
            let damaged = |problem: &str| Error::Damaged(format!("{}/{} {problem}", folder.url, file(hash)));
            let bytes = folder.get(file(hash)).await?.ok_or_else(|| damaged("is missing"))?;
            let sound = Job::compute(move || Ok((SegmentHash::of(&bytes) == hash).then_some(bytes))).await?;
            sound.ok_or_else(|| damaged("does not match its hash"))
        })
    }

    /// Parts of a segment, which the caller must check.
    pub fn ranges(&self, hash: SegmentHash, ranges: Vec<Range<u64>>) -> Job<Vec<Bytes>> {
        self.request(file(hash), |client, path| async move { client.get_ranges(&path, &ranges).await })
    }

    pub fn put_segment(&self, hash: SegmentHash, bytes: Bytes) -> Job<()> {
        self.put(file(hash), bytes, PutMode::Overwrite)
    }

    /// It is no error if the segment is gone already.
    pub fn delete_segment(&self, hash: SegmentHash) -> Job<()> {
        self.request(file(hash), |client, path| async move { if_found(client.delete(&path).await).map(drop) })
    }

    pub(crate) fn get(&self, name: String) -> Job<Option<Bytes>> {
        self.request(name, |client, path| async move {
            let Some(found) = if_found(client.get(&path).await)? else { return Ok(None) };
            if found.meta.size > MAX_OBJECT_BYTES {
                let source = format!("{path} is larger than {} MB", MAX_OBJECT_BYTES >> 20).into();
                return Err(object_store::Error::NotSupported { source });
            }
            found.bytes().await.map(Some)
        })
    }

    /// An object appears whole or not at all.
    pub(crate) fn put(&self, name: String, bytes: Bytes, mode: PutMode) -> Job<()> {
        self.request(
            name,
            |client, path| async move { client.put_opts(&path, bytes.into(), mode.into()).await.map(drop) },
        )
    }

    fn request<T, F>(&self, name: String, send: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F + Send + 'static) -> Job<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let (object, url) = (self.join(name), self.url.clone());
        Job::spawn(async move {
            let (bucket, path) = object.parts();
            let path = Path::parse(path).map_err(|cause| Error::Invalid(cause.to_string()))?;
            let sent = send(client::client(bucket)?, path);
            match tokio::time::timeout(object.timeout, sent).await {
                Ok(outcome) => {
                    outcome.map_err(|cause| Error::Unreachable(format!("{url}: {}", client::describe(&cause))))
                }
                Err(_) => Err(Error::Unreachable(format!("{url}: no answer within {:?}", object.timeout))),
            }
        })
    }

    fn parts(&self) -> (Option<&str>, &str) {
        match self.url.strip_prefix("s3://") {
            Some(rest) => rest.split_once('/').map_or((Some(rest), ""), |(bucket, path)| (Some(bucket), path)),
            None => (None, &self.url),
        }
    }
}

pub(crate) fn file(hash: SegmentHash) -> String {
    format!("{hash}.parquet")
}

fn if_found<T>(outcome: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_a_bucket_or_a_directory_and_nothing_else() {
        let parse = |url: &str| Folder::parse(url, Duration::ZERO).ok().map(|folder| folder.url);
        for (given, kept) in [("s3://b", "s3://b"), ("s3://b/x/y/", "s3://b/x/y"), ("file:///x", "/x"), ("/x/", "/x")] {
            assert_eq!(parse(given).as_deref(), Some(kept));
        }
        for url in ["", "/", "x", "s3://", "s3://k:s@b/x", "s3://b/x?k=1", "s3://b/../x", "/x/../y", "https://b/x"] {
            assert_eq!(parse(url), None, "{url}");
        }
        assert_eq!(parse("s3://../b/x"), None);
    }
}
