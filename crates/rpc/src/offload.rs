//! Keeps long work off the event loop.

use std::sync::LazyLock;

use tokio::sync::Semaphore;

static PARSERS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 4));

/// How many blocking threads a runtime should have.
pub fn blocking_threads() -> usize {
    *PARSERS + 2
}

/// Runs work on a blocking thread, unless it is too small to be worth the hand-over.
pub async fn offload<T: Send + 'static>(is_small: bool, work: impl FnOnce() -> T + Send + 'static) -> T {
    if is_small {
        return work();
    }
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and will drop this task.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// As [`offload`], but it leaves some threads free. If later stages had to queue behind replies,
/// every buffer between would fill, and those stages would then run while the other cores idled.
pub(crate) async fn offload_parsing<T: Send + 'static>(is_small: bool, work: impl FnOnce() -> T + Send + 'static) -> T {
    static TURNS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*PARSERS));
    let _turn = if is_small { None } else { TURNS.acquire().await.ok() };
    offload(is_small, work).await
}
