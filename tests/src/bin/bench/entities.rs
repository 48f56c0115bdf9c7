//! Entities in a backfill, at the tip and after a restart, and a migration of a large mount.

use nuthatch_devchain::workload::{TOKEN, Workload, account};
use nuthatch_devchain::{Chain, Log};
use nuthatch_tests::{CHAIN_ID, Db, NestFiles};

use crate::indexing::{Indexed, RUNS, backfill, build, provider, transfers};
use crate::{Options, envio, median, milliseconds, record_time, row};

const BALANCES: &str = "SELECT addr, sum(amount) AS balance FROM (
    SELECT \"to\" AS addr, value AS amount FROM token__transfer UNION ALL SELECT \"from\", -value FROM token__transfer
) AS entries GROUP BY addr";

fn nest() -> NestFiles {
    NestFiles::token().entity("balances", "['addr']", BALANCES)
}

fn index(label: &str, chain: &Chain, expected: (u64, u128)) -> Indexed {
    let mut indexed = backfill(label, chain, provider(), &[nest()], "SELECT value FROM n0.token__transfer", expected);
    check(&mut indexed.db);
    indexed
}

/// Compares the balances of a sample of the holders with their transfers.
fn check(db: &mut Db) {
    let sample = |rows: &str| {
        format!("SELECT count(*), sum(balance * ascii(substr(addr, 9))) FROM ({rows}) b WHERE addr LIKE '0x0%'")
    };
    db.run("SET search_path = n0");
    assert_eq!(db.run(&sample("TABLE balances")), db.run(&sample(BALANCES)));
}

pub fn balances(options: &Options) {
    let (chain, expected) = transfers(options, 1_000_000);
    let ours = median((0..RUNS).map(|_| index("Nuthatch", &chain, expected).rate).collect());
    let rival = envio::run(&chain, "balances", "Transfer", "value", expected).unwrap_or(f64::NAN);
    row("ratio", format!("{:.1}x Envio", ours / rival));
}

/// Ten million events, among few holders and among as many as there are events.
pub fn holders(options: &Options) {
    let events = options.scaled(10_000_000) as u64;
    let mut tokens = [10_000, events].map(|holders| Token::indexed(options.seed, events, holders));
    row("holders", format!("{:>9} {events:>9}", 10_000));
    at_the_tip("a block at the tip, ms", &mut tokens);
    compare_times("from a crash to following, ms", tokens.each_mut().map(Token::restart));
    tokens.iter_mut().for_each(|token| check(&mut token.indexed.db));
    at_the_tip("a block at the tip after that, ms", &mut tokens);
    compare_times("a view edit migrates in, ms", tokens.each_mut().map(Token::edit_view));
    compare("200 of its rows updated by plain SQL, ms", tokens.each_mut().map(Token::plain_updates));
}

/// The two take turns, so that a slow spell of the machine falls on both.
fn at_the_tip(label: &str, tokens: &mut [Token; 2]) {
    tokens.iter_mut().for_each(|token| _ = token.indexed.db.run("CHECKPOINT"));
    let turn = |_| tokens.each_mut().map(|token| (0..25).map(|_| token.follow()).collect::<Vec<_>>());
    let turns: Vec<_> = (0..20).map(turn).collect();
    compare_times(label, [0, 1].map(|token| median(turns.iter().flat_map(|turn| turn[token].clone()).collect())));
    let memory = |token: &mut Token| token.indexed.db.number("SELECT memory_bytes >> 20 FROM nuthatch.cursors");
    compare("  memory, MB", tokens.each_mut().map(memory));
}

fn compare_times(label: &str, [few, many]: [f64; 2]) {
    record_time(&format!("{label}, few holders"), few);
    record_time(&format!("{label}, many holders"), many);
    compare(label, [few, many]);
}

fn compare(label: &str, [few, many]: [f64; 2]) {
    row(label, format!("{few:>9.1} {many:>9.1} {:>6.2}x", many / few));
}

/// A hundred transfers, each between the two holders that `pair` picks.
fn block(workload: &mut Workload, mut pair: impl FnMut() -> [u64; 2]) -> Vec<Log> {
    let mut logs = workload.transfers(TOKEN, 100);
    logs.iter_mut().for_each(|log| log.topics[1..].copy_from_slice(&pair().map(|n| account(n).into_word())));
    logs
}

struct Token {
    indexed: Indexed,
    chain: Chain,
    workload: Workload,
    rng: fastrand::Rng,
    holders: u64,
}

impl Token {
    /// A few senders have paid each holder in turn.
    fn indexed(seed: u64, events: u64, holders: u64) -> Self {
        let (mut rng, mut paid) = (fastrand::Rng::with_seed(seed), (0..holders).cycle());
        let mut pair = || [rng.u64(..10_000), paid.next().expect("it has no end")];
        let (chain, expected) =
            build(Chain::new(CHAIN_ID), seed, events as usize / 100, |workload, _| block(workload, &mut pair));
        let mut indexed = index(&format!("{holders} holders"), &chain, expected);
        chain.forget_logs();
        // Otherwise autovacuum would go over the new table during the blocks that are timed.
        indexed.db.run("VACUUM ANALYZE n0.balances");
        Self { indexed, chain, workload: Workload::new(seed), rng, holders }
    }

    /// Any holder pays any other.
    fn follow(&mut self) -> f64 {
        self.chain.mine(&block(&mut self.workload, || [0; 2].map(|_| self.rng.u64(..self.holders))));
        milliseconds(|| self.indexed.db.wait("n0"))
    }

    fn restart(&mut self) -> f64 {
        milliseconds(|| {
            self.indexed.cluster.crash();
            self.indexed.db = self.indexed.cluster.db();
            self.follow();
        })
    }

    fn edit_view(&mut self) -> f64 {
        let (db, edited) =
            (&mut self.indexed.db, nest().file("views/v.sql", "CREATE VIEW v AS SELECT count(*) FROM balances"));
        milliseconds(|| {
            db.run(&edited.migrate("n0", ""));
            assert_eq!(db.run("SELECT next_nid, 'n0.v'::regclass FROM nuthatch.status"), "NULL|v");
        })
    }

    /// The median milliseconds that Postgres alone takes to change as many balances as a block does.
    fn plain_updates(&mut self) -> f64 {
        let Self { indexed: Indexed { db, .. }, rng, holders, .. } = self;
        db.run("SELECT nuthatch.pause(); SET enable_seqscan = off; SET client_min_messages = error");
        db.run("CHECKPOINT");
        let update = db.client.prepare("UPDATE n0.balances SET balance = balance + 1 WHERE addr = ANY ($1)");
        let update = update.expect("the entity is a table");
        let once = |_| {
            let addresses: Vec<_> = (0..200).map(|_| format!("{:#x}", account(rng.u64(..*holders)))).collect();
            milliseconds(|| assert!(db.client.execute(&update, &[&addresses]).is_ok_and(|rows| rows > 0)))
        };
        median((0..500).map(once).collect())
    }
}
