//! The threads that talk to stores. They last as long as the process, and so do their connections.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::{Error, Result};

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Starts the threads unless they run. They inherit the caller's signal mask.
pub fn start() -> Result<()> {
    if !has_started() {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(2).max_blocking_threads(16).thread_name("nuthatch-lake").enable_all();
        let runtime =
            builder.build().map_err(|cause| Error::Unreachable(format!("could not start threads: {cause}")))?;
        if let Err(spare) = RUNTIME.set(runtime) {
            spare.shutdown_background();
        }
    }
    Ok(())
}

pub fn has_started() -> bool {
    RUNTIME.get().is_some()
}

/// Work on those threads. It is given up when this is dropped.
pub struct Job<T>(JoinHandle<Result<T>>);

impl<T: Send + 'static> Job<T> {
    /// [`start`] must have been called.
    pub fn spawn(work: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self(RUNTIME.get().expect("the threads have been started").spawn(work))
    }

    /// For work that keeps a core busy. Only another job may call it, since it may start a thread.
    pub(crate) fn compute(work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self(tokio::task::spawn_blocking(work))
    }

    /// Blocks until the work is done. `go_on` is called every few milliseconds, and may unwind.
    pub fn wait(mut self, go_on: impl Fn() -> bool) -> Result<T> {
        let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
        loop {
            if let Poll::Ready(outcome) = Pin::new(&mut self).poll(&mut Context::from_waker(&waker)) {
                return outcome;
            }
            if !go_on() {
                return Err(Error::Unreachable("the request was interrupted".to_owned()));
            }
            std::thread::park_timeout(Duration::from_millis(20));
        }
    }
}

impl<T> Future for Job<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let outcome = ready!(Pin::new(&mut self.0).poll(context));
        Poll::Ready(outcome.unwrap_or_else(|cause| Err(Error::Unreachable(format!("internal error: {cause}")))))
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Unpark(std::thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
