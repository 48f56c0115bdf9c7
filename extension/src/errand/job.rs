//! The slow part of an errand, on a thread of its own that the main thread never waits for.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, mpsc};

use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use crate::error::{WRONG_STATE, error};
use crate::pg;

/// Drives the connections that jobs share. Only jobs touch it, so its threads inherit their signal mask.
static RUNTIME: LazyLock<Option<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).max_blocking_threads(4).enable_all().build().ok());

/// Each kind of errand has its own places, so that one slow kind cannot starve another.
pub(super) struct Crew {
    pub documents: Places,
    pub handlers: Places,
    pub webhooks: Places,
    bell: Arc<AtomicBool>,
}

impl Crew {
    pub fn new() -> Self {
        let bell = Arc::new(AtomicBool::new(false));
        let places = |most| Places { most, taken: Arc::new(()), bell: bell.clone() };
        Self { documents: places(8), handlers: places(4), webhooks: places(16), bell }
    }

    pub fn is_busy(&self) -> bool {
        [&self.documents, &self.handlers, &self.webhooks].iter().any(|places| places.free() < places.most)
    }

    /// Whether a job has ended since [`Crew::answer`].
    pub fn has_rung(&self) -> bool {
        self.bell.load(SeqCst)
    }

    pub fn answer(&self) {
        self.bell.store(false, SeqCst);
    }
}

/// A job holds a place until its thread has ended and its result is gone, which bounds memory too.
pub(super) struct Places {
    most: usize,
    taken: Arc<()>,
    bell: Arc<AtomicBool>,
}

impl Places {
    pub fn free(&self) -> usize {
        self.most.saturating_sub(Arc::strong_count(&self.taken) - 1)
    }

    /// `work` may block, and is then dropped only at its next `await`.
    pub fn start<T: Send + 'static>(&self, work: impl AsyncFnOnce() -> T + Send + 'static) -> Job<T> {
        let ((reply, result), (wanted, unwanted)) = (mpsc::channel(), oneshot::channel::<()>());
        let (place, bell) = (self.taken.clone(), self.bell.clone());
        pg::thread::spawn(move || {
            let unless_dropped = async move {
                tokio::select! {
                    biased;
                    _ = unwanted => None,
                    value = work() => Some(value),
                }
            };
            let value = RUNTIME.as_ref().and_then(|runtime| runtime.block_on(unless_dropped));
            drop(reply.send((value, place)));
            bell.store(true, SeqCst);
        });
        Job { result, _wanted: wanted }
    }
}

/// Dropping it cancels it.
pub(super) struct Job<T> {
    result: mpsc::Receiver<(Option<T>, Arc<()>)>,
    _wanted: oneshot::Sender<()>,
}

impl<T> Job<T> {
    /// Its result, once it has one. It must be dropped then.
    pub fn poll(&self) -> Option<T> {
        match self.result.try_recv() {
            Ok((Some(value), _)) => Some(value),
            Err(mpsc::TryRecvError::Empty) => None,
            _ => error(WRONG_STATE, "its thread ended without a result").raise(),
        }
    }
}
