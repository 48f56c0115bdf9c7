//! Rewrites the summaries that have another format, a few in each commit, so that indexing continues.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::catalog::summaries::OutdatedFile;
use crate::error::warning;
use crate::pg;

/// After this long, a commit begins no further file.
const TIME_SLICE: Duration = Duration::from_millis(50);

/// The least delay after a failure, such as an outage of the object store.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct SummaryRewriter {
    queue: VecDeque<OutdatedFile>,
    retry_at: Option<Instant>,
}

impl SummaryRewriter {
    pub fn reload(&mut self, chain: i64) {
        self.queue = OutdatedFile::list(chain).into();
    }

    pub fn has_work(&self) -> bool {
        !self.queue.is_empty() && self.retry_at.is_none_or(|retry_at| retry_at <= Instant::now())
    }

    pub fn advance(&mut self) {
        let deadline = Instant::now() + TIME_SLICE;
        while self.has_work()
            && Instant::now() < deadline
            && let Some(file) = self.queue.pop_front()
        {
            let started_at = Instant::now();
            if let Err(failure) = pg::attempt(|| file.rewrite_summary()) {
                let message =
                    format!("could not rewrite the summary of feed {} at block {}", file.feed, file.first_block);
                warning(message).detail(failure.to_string()).warn();
                self.queue.push_back(file);
                // The cursor waits for each attempt, so those that time out must be rare.
                self.retry_at = Some(Instant::now() + MIN_RETRY_DELAY.max(started_at.elapsed() * 20));
            }
        }
    }
}
