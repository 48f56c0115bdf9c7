//! Waits until a block can be queried.

use std::time::{Duration, Instant};

use pgrx::PgSqlErrorCode;
use pgrx::prelude::*;

use crate::catalog::health::{Health, State};
use crate::catalog::nests::Mount;
use crate::error::{WRONG_STATE, error, notice, required};
use crate::pg::node::Node;
use crate::pg::{self, Key, Snapshot};
use crate::worker::{self, slots};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_NAP: Duration = Duration::from_millis(10);

#[pg_extern]
fn wait(
    alias: Option<&str>,
    block: Option<i64>,
    timeout: Option<Interval>,
    tenant: Option<&str>,
    call: pg_sys::FunctionCallInfo,
) {
    let (alias, tenant) = (required(alias, "alias").to_owned(), required(tenant, "tenant").to_owned());
    let timeout = timeout.map(|timeout| Duration::from_micros(timeout.as_micros().clamp(0, u64::MAX.into()) as u64));
    // A migration is waited for until it is done.
    let health = || {
        let mount = Mount::get(&tenant, &alias);
        Snapshot::latest(|snapshot| {
            let mount = Mount::both(snapshot, &tenant, &alias).pop().unwrap_or(mount);
            let mut health = Health::of_mount(snapshot, &mount.schema, &mount.nid);
            let key = [Key::Text(&mount.tenant), Key::Text(&mount.alias)];
            if let Some(cause) = snapshot.find("mount", &key, |row| row.optional(c"last_error")).flatten() {
                (health.state, health.cause) = (State::Quarantined, Some(cause));
            }
            (health, mount.is_next)
        })
    };
    let chain = health().0.chain;
    if worker::is_uncommitted(chain) || worker::is_uncommitted(slots::PROBE) {
        let hint = "Commit first: the worker sees a mount or a change to its chain only then.";
        error(
            WRONG_STATE,
            format!("cannot wait for {alias:?} in the transaction that changed it, which is not committed"),
        )
        .hint(hint)
        .raise();
    }
    let mut poll = Poll::ask(chain);
    let (began, mut reported) = (Instant::now(), None::<Instant>);
    release_snapshot(call);
    loop {
        // The poll is read first, so that the state is at least as new as the branch that it checked.
        let (head, (health, is_staged)) = (poll.head(), health());
        let target = block.or(if pg::is_standby() { Some(health.head) } else { head });
        let is_there = target.is_some_and(|target| health.indexed >= target)
            && !is_staged
            && (block.is_some() || health.state == State::Following);
        let cause = health.cause.clone().unwrap_or_default();
        if matches!(health.state, State::Failed | State::Quarantined) || (health.state == State::Paused && !is_there) {
            let hint = if health.state == State::Paused { "Call nuthatch.resume first." } else { "" };
            error(
                WRONG_STATE,
                format!(
                    "{}mount {alias:?} is {}",
                    if is_staged { "the migration of " } else { "" },
                    health.state.name()
                ),
            )
            .detail(cause)
            .hint(hint)
            .raise();
        }
        if is_there && (head.is_some() || pg::is_standby() || health.state == State::Paused) {
            return reported.iter().for_each(|_| notice(format!("{alias}: 100%, block {}", health.indexed)));
        }
        if timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            let message = format!(
                "timed out waiting for {alias:?}, which is {} at block {}",
                health.state.name(),
                health.indexed
            );
            error(PgSqlErrorCode::ERRCODE_QUERY_CANCELED, message).detail(cause).raise();
        }
        if reported.unwrap_or(began - REPORT_INTERVAL / 2).elapsed() >= REPORT_INTERVAL {
            let goal = block.filter(|&block| block > health.head).map(|block| format!(", waiting for block {block}"));
            notice(format!("{alias}: {}{}", describe(&health), goal.unwrap_or_default()));
            reported = Some(Instant::now());
            release_snapshot(call);
        }
        // Reading the catalog takes time from the worker, and seldom matters before its poll is done.
        let read = Instant::now();
        loop {
            let nap = (began.elapsed() / 20).clamp(Duration::from_millis(1), LONGEST_NAP);
            pg::node::scratch(|| pg::wait(nap, None));
            if pg::is_standby() || poll.head().is_some() || read.elapsed() >= LONGEST_NAP {
                break;
            }
        }
    }
}

/// A poll of the chain that begins after the call did.
struct Poll {
    chain: i64,
    ticket: Option<u64>,
    head: Option<i64>,
}

impl Poll {
    fn ask(chain: i64) -> Self {
        Self { chain, ticket: None, head: None }
    }

    /// The head that it saw, or a lower one if a reorg has since shortened the chain.
    fn head(&mut self) -> Option<i64> {
        match (slots::get(self.chain), self.ticket) {
            _ if pg::is_standby() => {}
            (Some(slot), Some(ticket)) if slot.served.0 >= ticket => {
                self.head = Some(slot.served.1.min(self.head.unwrap_or(i64::MAX)))
            }
            (Some(slot), Some(ticket)) if slot.ticket >= ticket => {}
            _ => {
                slots::want(self.chain, slots::Why::Poll);
                self.ticket = slots::get(self.chain).map(|slot| slot.ticket).filter(|&ticket| ticket > 0);
            }
        }
        self.head
    }
}

fn describe(health: &Health) -> String {
    let done = format!("{:.1}%, block {} of {}", health.progress(), health.indexed.max(0), health.head.max(0));
    match (health.state, health.eta_seconds()) {
        (State::Stalled, _) => format!("{done}, stalled: {}", health.cause.as_deref().unwrap_or("")),
        (_, eta) => {
            let eta = eta.map_or("unknown".to_owned(), |eta| {
                format!("{}:{:02}:{:02}", eta as u64 / 3600, eta as u64 / 60 % 60, eta as u64 % 60)
            });
            format!("{done}, {:.0} rows/s, ETA {eta}", health.rows_per_second.unwrap_or(0.0))
        }
    }
}

/// Ends the call's transaction where that is allowed. Its snapshot would keep vacuum from the hot rows.
fn release_snapshot(call: pg_sys::FunctionCallInfo) {
    // SAFETY: a call that is not atomic may commit, and nothing here outlives the transaction.
    unsafe {
        if Node::new((*call).context).and_then(Node::cast::<pg_sys::CallContext>).is_some_and(|context| !context.atomic)
        {
            pg_sys::SPI_connect_ext(pg_sys::SPI_OPT_NONATOMIC as i32);
            pg_sys::SPI_commit();
            pg_sys::SPI_finish();
        }
    }
}
