//! Random blocks, reorgs, faults and crashes, with a reader that checks every snapshot.

use std::sync::atomic::{AtomicBool, Ordering};

use nuthatch_devchain::Log;

use super::*;

/// Each block has one log of the token, whose amount counts the blocks and whose receiver says
/// which branch the one before was on. So any gap, repeat or mix of branches shows in one query.
const BEAT: &str = "Beat(uint64 height, uint64 branch, uint64 parent_branch)";
const CLOCK: Address = Address::repeat_byte(0xc1);
const BREAKS: &str = "SELECT count(*) FROM (SELECT *, row_number() OVER w AS n, lag(branch, 1, 0::bigint) OVER w AS before FROM s.clock__beat WINDOW w AS (ORDER BY block_number)) b
    WHERE height <> n OR parent_branch <> before";

struct World {
    rng: fastrand::Rng,
    workload: Workload,
    branches: Vec<u64>,
}

impl World {
    fn block(&mut self) -> Vec<Log> {
        let (parent, branch) = (self.branches.last().copied().unwrap_or(0), self.rng.u64(..1 << 60));
        self.branches.push(branch);
        let beat = [self.branches.len() as u64, branch, parent].map(|n| n.to_string());
        let mut logs = vec![Log::event(CLOCK, BEAT, &beat.each_ref().map(String::as_str))];
        logs.extend(
            self.workload.transfers(TOKEN, self.rng.usize(..12)).into_iter().map(|log| Log { tx_index: None, ..log }),
        );
        logs.extend(
            (0..self.rng.u8(..4))
                .map(|_| if self.rng.u8(..6) == 0 { self.workload.create_pair() } else { self.workload.swap() }),
        );
        logs
    }

    fn behaviour(&mut self) -> Behaviour {
        let mut sometimes = || self.rng.u8(..3) == 0;
        Behaviour {
            max_range: sometimes().then_some(11),
            max_results: sometimes().then_some(120),
            max_addresses: sometimes().then_some(4),
            max_batch: sometimes().then_some(3),
            needs_address: sometimes(),
            requests_per_second: sometimes().then_some(300),
            gzip: sometimes(),
            truncates_at: sometimes().then_some(100),
            lag: (if sometimes() { 0.2 } else { 0.0 }, 25),
            unindexed: (if sometimes() { 0.3 } else { 0.0 }, 2),
            failures: if sometimes() { 0.1 } else { 0.0 },
            is_sloppy: sometimes(),
            ..Behaviour::default()
        }
    }
}

#[test]
fn any_history_ends_with_the_canonical_rows_and_segments() {
    let cluster = Cluster::start("nuthatch.segment_rows = 40");
    for seed in seeds(24) {
        eprintln!("seed {seed}");
        simulate(&cluster, seed);
    }
}

fn simulate(cluster: &Cluster, seed: u64) {
    let mut world = World { rng: fastrand::Rng::with_seed(seed), workload: Workload::new(seed), branches: Vec::new() };
    let chain =
        if seed.is_multiple_of(2) { Chain::new(CHAIN_ID) } else { Chain::new(CHAIN_ID).without_log_timestamps() };
    (0..world.rng.usize(..150)).for_each(|_| _ = chain.mine(&world.block()));
    let behaviours = [world.behaviour(), world.behaviour()];
    // A node that withholds logs makes a gap for as long as the blocks are not final, and no reader can tell.
    let is_prefix = behaviours.iter().all(|behaviour| behaviour.unindexed.0 == 0.0);
    let endpoints = behaviours.map(|behaviour| chain.serve(behaviour));
    let mut db = cluster.db();
    db.add_chain(&[&endpoints[0].url, &endpoints[1].url], FINALITY);
    db.mount(
        "s",
        &NestFiles::token().with_pairs().contract("clock", CLOCK, &[BEAT]).toml("").template("unused", &[BEAT]),
    );

    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut reader = cluster.connect("postgres");
            while is_prefix && !is_done.load(Ordering::Relaxed) {
                match reader.try_rows(BREAKS) {
                    Ok(breaks) => assert_eq!(breaks, ["0"], "seed {seed}"),
                    Err(error) if reader.client.is_valid(std::time::Duration::from_secs(5)).is_ok() => {
                        panic!("{error}")
                    }
                    Err(_) => reader = cluster.connect("postgres"),
                }
            }
        });
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| disturb(cluster, &chain, &mut world, &mut db)));
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });

    endpoints.iter().for_each(|endpoint| endpoint.behave(|behaviour| behaviour.lag.0 = 0.0));
    chain.mine_empty(2 * FINALITY);
    let outcome = |db: &mut Db| {
        db.wait("s");
        db.wait("s");
        assert_same(&stored(db, "s.token__transfer", "value"), &canonical(&chain, TOKEN));
        assert_same(&stored(db, "s.pair__swap", "amount0in"), &canonical_swaps(&chain));
        db.run("SELECT table_name, hash FROM nuthatch.segments WHERE alias = 's' ORDER BY 1, first_block")
    };
    let disturbed = outcome(&mut db);
    let honest = chain.serve(Behaviour::default());
    db.add_chain(&[&honest.url], FINALITY);
    db.run("SELECT nuthatch.rewind('dev', -1)");
    assert_eq!(disturbed, outcome(&mut db), "seed {seed}");
    db.run("DROP EXTENSION nuthatch CASCADE");
}

fn disturb(cluster: &Cluster, chain: &Chain, world: &mut World, db: &mut Db) {
    let mut highest = chain.head();
    for step in 0..25 {
        match world.rng.u8(..40) {
            0..10 => {
                let depth = world.rng.u64(..=(chain.head() + FINALITY - highest).min(chain.head()));
                world.branches.truncate((chain.head() - depth) as usize);
                let blocks: Vec<_> = (0..world.rng.u64(depth.max(2) - 1..depth + 3)).map(|_| world.block()).collect();
                chain.reorg(depth, &blocks);
            }
            10 => {
                let Ok(pid) = db.run("SELECT pid FROM nuthatch.cursors").parse() else { continue };
                // SAFETY: it has no preconditions.
                unsafe { libc::kill(pid, libc::SIGKILL) };
                nuthatch_tests::wait_until("the server restarts", || db.try_rows("SELECT 1").is_err());
                *db = cluster.connect("postgres");
            }
            11..14 => _ = db.mount(&format!("n{step}"), &NestFiles::token().toml(&format!("start_block = {step}"))),
            14..22 => _ = db.try_rows("CALL nuthatch.wait('s', timeout => '100 ms')"),
            _ => (0..world.rng.u8(1..6)).for_each(|_| _ = chain.mine(&world.block())),
        }
        highest = highest.max(chain.head());
        std::thread::sleep(std::time::Duration::from_millis(world.rng.u64(..15)));
    }
}

fn canonical_swaps(chain: &Chain) -> Vec<String> {
    let logs = chain.logs(0..=chain.head());
    let created = logs.iter().filter(|log| text(&log["address"]).starts_with("0xfafa"));
    let pairs: std::collections::HashMap<_, _> =
        created.map(|log| (format!("0x{}", &text(&log["data"])[26..66]), number(&log["blockNumber"]))).collect();
    logs.iter()
        .filter(|log| pairs.get(text(&log["address"])).is_some_and(|&born| born <= number(&log["blockNumber"])))
        .map(row)
        .collect()
}
