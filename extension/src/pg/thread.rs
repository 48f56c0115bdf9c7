//! Threads inside a Postgres process. They must call nothing in Postgres and take no signal.

use std::pin::Pin;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use crate::error::{WRONG_STATE, error};

/// Runs `spawn` with signals blocked, so that the threads it starts, and theirs, never get one.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: both sets are plain data, filled in before they are read.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        result
    }
}

pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    without_signals(|| std::thread::Builder::new().name("nuthatch".to_owned()).spawn(work))
        .unwrap_or_else(|cause| error(WRONG_STATE, format!("could not start a thread: {cause}")).raise())
}

fn await_answer<T>(answer: &mpsc::Receiver<T>) -> T {
    loop {
        match answer.recv_timeout(Duration::from_millis(20)) {
            Ok(value) => return value,
            Err(mpsc::RecvTimeoutError::Timeout) => super::check_interrupts(),
            Err(mpsc::RecvTimeoutError::Disconnected) => panic!("a thread ended without a result"),
        }
    }
}

type Job = Box<dyn FnOnce() -> Pin<Box<dyn Future<Output = ()>>> + Send>;

/// Runs futures on another thread while the backend stays open to cancellation.
pub struct Remote {
    jobs: Option<tokio::sync::mpsc::UnboundedSender<Job>>,
    thread: Option<JoinHandle<Result<(), String>>>,
}

impl Remote {
    pub fn start() -> Self {
        let (jobs, mut queue) = tokio::sync::mpsc::unbounded_channel::<Job>();
        let serve = async move || {
            while let Some(job) = queue.recv().await {
                // Jobs come one at a time, so anything from the queue during one is its end.
                tokio::select! {
                    biased;
                    () = job() => {}
                    _ = queue.recv() => break,
                }
            }
        };
        Self { jobs: Some(jobs), thread: Some(spawn(|| nuthatch_bgworker::block_on({ serve }()))) }
    }

    pub fn run<T: Send + 'static>(&self, work: impl AsyncFnOnce() -> T + Send + 'static) -> T {
        let (reply, answer) = mpsc::channel();
        let _ = self
            .jobs
            .as_ref()
            .map(|jobs| jobs.send(Box::new(|| Box::pin(async move { drop(reply.send(work().await)) }))));
        await_answer(&answer)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.jobs = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
