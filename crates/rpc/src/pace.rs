//! How many requests an endpoint gets at once, and how fast. Both grow until it throttles.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

const FIRST_CONCURRENCY: f64 = 8.0;
const MAX_CONCURRENCY: f64 = 64.0;
const MAX_OVERLAP: u64 = 4;

/// A delay shorter than this may be no more than a busy processor.
const NOTABLE_DELAY: Duration = Duration::from_millis(100);
const MIN_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(60);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Goes at once unless the endpoint has asked for a pause; history makes up for it.
    Tip,
    History,
}

pub(crate) struct Pace {
    state: Mutex<State>,
    freed: Notify,
    /// History waits its turn here, in order, so that the window needed next goes first.
    queue: tokio::sync::Mutex<()>,
}

struct State {
    in_flight: usize,
    concurrency: f64,
    overlap: u64,
    /// The requests a second that the last throttle showed to be safe.
    rate: Option<f64>,
    /// The seconds of requests that have been held to the rate since then.
    held: f64,
    next_at: Instant,
    paused_until: Instant,
    throttled_at: Option<Instant>,
    throttles_in_a_row: u32,
    /// When the requests of the last second began.
    recent: VecDeque<Instant>,
}

pub(crate) struct Permit<'a> {
    pace: &'a Pace,
    began: Instant,
}

impl Pace {
    pub fn new(rate: Option<f64>) -> Self {
        let now = Instant::now();
        let state = State {
            in_flight: 0,
            concurrency: FIRST_CONCURRENCY,
            overlap: 1,
            rate,
            held: 0.0,
            next_at: now,
            paused_until: now,
            throttled_at: None,
            throttles_in_a_row: 0,
            recent: VecDeque::new(),
        };
        Self { state: Mutex::new(state), freed: Notify::new(), queue: tokio::sync::Mutex::new(()) }
    }

    pub fn concurrency(&self) -> usize {
        self.state().concurrency as usize
    }

    pub fn overlap(&self) -> u64 {
        self.state().overlap
    }

    pub fn rate(&self) -> Option<f64> {
        self.state().rate
    }

    pub fn pause_left(&self) -> Duration {
        self.state().paused_until.saturating_duration_since(Instant::now())
    }

    pub async fn acquire(&self, priority: Priority) -> Permit<'_> {
        let _turn = if priority == Priority::History { Some(self.queue.lock().await) } else { None };
        let mut waited = false;
        loop {
            let freed = self.freed.notified();
            let now = Instant::now();
            let due = {
                let mut state = self.state();
                let due = match priority {
                    Priority::Tip => Some(state.paused_until),
                    Priority::History => {
                        (state.in_flight < state.concurrency as usize).then(|| state.paused_until.max(state.next_at))
                    }
                };
                if due.is_some_and(|due| due <= now) {
                    state.begin(now, waited);
                    return Permit { pace: self, began: now };
                }
                due
            };
            waited |= due.is_some();
            match due {
                Some(due) => sleep_until(due).await,
                None => freed.await,
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

impl State {
    fn begin(&mut self, now: Instant, waited: bool) {
        self.in_flight += 1;
        while self.recent.pop_front_if(|began| now - *began > SECOND).is_some() {}
        self.recent.push_back(now);
        if let Some(rate) = self.rate {
            // It stays near the learned rate for a while, then leaves it quickly in case it was low.
            let interval = 1.0 / (rate * (1.0 + (self.held / 12.0).powi(3)));
            self.held += if waited { interval } else { 0.0 };
            let slack = Duration::from_millis(2);
            self.next_at = self.next_at.clamp(now - slack, now + SECOND) + Duration::from_secs_f64(interval);
        }
    }
}

impl Permit<'_> {
    /// A large reply has been read, which took `delay` to begin.
    pub fn arrived(&self, delay: Duration) {
        let reading = self.began.elapsed().saturating_sub(delay).max(NOTABLE_DELAY);
        self.pace.state().overlap = (1 + delay.div_duration_f64(reading) as u64).min(MAX_OVERLAP);
    }

    pub fn passed(&self) {
        let mut state = self.pace.state();
        let step = if state.throttled_at.is_some() { 1.0 / state.concurrency } else { 1.0 };
        state.concurrency = (state.concurrency + step).min(MAX_CONCURRENCY);
        state.throttles_in_a_row = 0;
    }

    pub fn timed_out(&self) {
        let mut state = self.pace.state();
        state.concurrency = (state.concurrency / 2.0).max(1.0);
    }

    pub fn throttled(&self, retry_after: Option<Duration>) {
        let (mut state, now) = (self.pace.state(), Instant::now());
        state.recent.retain(|began| *began != self.began);
        // Requests that were already on their way when the pace was cut say nothing new.
        if state.throttled_at.is_none_or(|at| at < self.began) {
            let span = state.recent.front().map_or(SECOND, |first| (now - *first).clamp(SECOND / 2, SECOND));
            let seen = 0.9 * state.recent.len() as f64 / span.as_secs_f64();
            state.rate = Some(seen.max(state.rate.map_or(2.0, |rate| rate * 0.7)).max(0.5));
            state.concurrency = (state.in_flight as f64 - 1.0).max(state.concurrency / 2.0).max(1.0);
            (state.held, state.throttled_at) = (0.0, Some(now));
            state.throttles_in_a_row += 1;
        }
        let backoff = MIN_PAUSE * (1 << state.throttles_in_a_row.min(8));
        state.paused_until = state.paused_until.max(now + retry_after.unwrap_or_default().clamp(backoff, MAX_PAUSE));
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.pace.state().in_flight -= 1;
        self.pace.freed.notify_waiters();
    }
}
