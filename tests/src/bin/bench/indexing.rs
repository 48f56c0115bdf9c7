//! Backfills and the tip, with default settings and full durability.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use alloy_primitives::keccak256;
use nuthatch_devchain::workload::{TOKEN, TRANSFER, Workload, account};
use nuthatch_devchain::{Behaviour, Chain, Endpoint, Log};
use nuthatch_tests::{CHAIN_ID, Cluster, Db, NestFiles};

use crate::{Options, envio, median, record_time, row};

/// The empty blocks at the end of a chain, which make all its events final.
pub const TAIL: u64 = 300;

/// Our backfills are short enough for one slow sync to halve the rate, so a ratio takes their median.
pub const RUNS: usize = 5;

pub fn provider() -> Behaviour {
    Behaviour { max_results: Some(10_000), ..Behaviour::default() }
}

pub struct Indexed {
    pub db: Db,
    pub cluster: Cluster,
    pub endpoint: Endpoint,
    pub rate: f64,
}

/// Times nests from before their mount until the last has caught up, and checks `rows` against the workload.
pub fn backfill(
    label: &str,
    chain: &Chain,
    behaviour: Behaviour,
    nests: &[NestFiles],
    rows: &str,
    expected: (u64, u128),
) -> Indexed {
    backfill_beside(label, chain, behaviour, nests, (rows, expected), |_| {})
}

fn backfill_beside(
    label: &str,
    chain: &Chain,
    behaviour: Behaviour,
    nests: &[NestFiles],
    (rows, expected): (&str, (u64, u128)),
    load: impl Fn(&mut Db) + Sync,
) -> Indexed {
    let (cluster, endpoint) = (Cluster::start(""), chain.serve(behaviour));
    let mut db = cluster.db();
    db.run(&format!("SELECT nuthatch.add_chain('dev', ARRAY['{}'], chain_id => {CHAIN_ID})", endpoint.url));
    cluster.settle();
    let is_done = AtomicBool::new(false);
    let (seconds, peak) = std::thread::scope(|scope| {
        let (mut watcher, mut other, is_done, load) = (cluster.db(), cluster.db(), &is_done, &load);
        let peak = scope.spawn(move || peak_memory(&mut watcher, is_done));
        scope.spawn(move || {
            while !is_done.load(Relaxed) {
                load(&mut other);
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let began = Instant::now();
        db.run(&nests.iter().enumerate().map(|(i, nest)| nest.mount(&format!("n{i}"))).collect::<Vec<_>>().join(";"));
        db.run(&format!("CALL nuthatch.wait('n{}')", nests.len() - 1));
        let seconds = began.elapsed().as_secs_f64();
        is_done.store(true, Relaxed);
        (seconds, peak.join().expect("the watcher ends"))
    });
    record_time(label, seconds);
    let traffic = endpoint.traffic();
    assert_eq!(
        db.run(&format!("SELECT count(*), sum(amount) FROM ({rows}) AS r (amount)")),
        format!("{}|{}", expected.0, expected.1)
    );
    let durable = db.number("SELECT sum(pg_total_relation_size(('nuthatch.' || t)::regclass)) FROM unnest('{hot,segment,segment_file}'::text[]) t");
    let (rate, bytes, calls) =
        (expected.0 as f64 / seconds, durable / expected.0 as f64, traffic.calls.values().sum::<usize>());
    row(
        label,
        format!(
            "{rate:>9.0} events/s {seconds:>6.2} s {bytes:>5.1} bytes/event {peak:>4.0} MB {:>5} requests ({calls} calls)",
            traffic.requests
        ),
    );
    Indexed { db, cluster, endpoint, rate }
}

/// The worker's most private memory in MB, sampled. Shared buffers are the server's.
fn peak_memory(db: &mut Db, is_done: &AtomicBool) -> f64 {
    let (mut peak, mut pid) = (0.0_f64, String::new());
    while !is_done.load(Relaxed) {
        match std::fs::read_to_string(format!("/proc/{pid}/status")) {
            Ok(status) => {
                peak = status
                    .split("RssAnon:")
                    .nth(1)
                    .and_then(|rest| rest.split_whitespace().next()?.parse().ok())
                    .map_or(peak, |kb: f64| peak.max(kb))
            }
            Err(_) => pid = db.run("SELECT pid FROM nuthatch.cursors"),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    peak / 1024.0
}

/// A chain of blocks that `block` fills, and what the workload expects of it.
pub fn build(
    chain: Chain,
    seed: u64,
    blocks: usize,
    mut block: impl FnMut(&mut Workload, usize) -> Vec<Log>,
) -> (Chain, (u64, u128)) {
    let mut workload = Workload::new(seed);
    (0..blocks).for_each(|number| _ = chain.mine(&block(&mut workload, number)));
    chain.mine_empty(TAIL);
    (chain, (workload.events, workload.total))
}

pub fn transfers(options: &Options, events: usize) -> (Chain, (u64, u128)) {
    build(Chain::new(CHAIN_ID), options.seed, options.scaled(events / 100), |workload, _| {
        workload.transfers(TOKEN, 100)
    })
}

pub fn token(label: &str, chain: &Chain, behaviour: Behaviour, expected: (u64, u128)) -> Indexed {
    backfill(label, chain, behaviour, &[NestFiles::token()], "SELECT value FROM n0.token__transfer", expected)
}

pub fn dense(options: &Options) {
    let (chain, expected) = transfers(options, 1_000_000);
    let bare = download(&chain, expected.0);
    let ours = median((0..RUNS).map(|_| token("Nuthatch", &chain, provider(), expected).rate).collect());
    let rival = envio::run(&chain, "dense", "Transfer", "value", expected).unwrap_or(f64::NAN);
    row("ratios", format!("{:.1}x Envio, {:.2}x the bare download", ours / rival, ours / bare));
}

/// Fetches the same logs, four replies at a time, and parses nothing.
fn download(chain: &Chain, events: u64) -> f64 {
    let (endpoint, began) = (chain.serve(provider()), Instant::now());
    let lane = async |lane: u64| {
        let client = reqwest::Client::builder().tls_certs_only([]).build().expect("a client can be made");
        for from in (100 * lane..=chain.head()).step_by(400) {
            let filter = serde_json::json!({"fromBlock": format!("{from:#x}"), "toBlock": format!("{:#x}", from + 99), "address": TOKEN});
            let request = serde_json::json!({"jsonrpc": "2.0", "id": 1, "method": "eth_getLogs", "params": [filter]});
            let mut response =
                client.post(&endpoint.url).body(request.to_string()).send().await.expect("the chain answers");
            while response.chunk().await.expect("the reply is whole").is_some() {}
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime starts");
    runtime.block_on(async { tokio::join!(lane(0), lane(1), lane(2), lane(3)) });
    let seconds = began.elapsed().as_secs_f64();
    row("bare download", format!("{:>9.0} events/s {seconds:>6.2} s", events as f64 / seconds));
    events as f64 / seconds
}

pub fn factory(options: &Options) {
    let blocks = options.scaled(12_000);
    let (chain, expected) = build(Chain::new(CHAIN_ID), options.seed, blocks, |workload, number| {
        let created = (number + 1) * 2_000 / blocks - number * 2_000 / blocks;
        (0..created + 100).map(|i| if i < created { workload.create_pair() } else { workload.swap() }).collect()
    });
    let (nests, rows) = ([NestFiles::dev().with_pairs()], "SELECT amount0in FROM n0.pair__swap");
    let ours =
        median((0..RUNS).map(|_| backfill("Nuthatch", &chain, provider(), &nests, rows, expected).rate).collect());
    let rival = envio::run(&chain, "factory", "Swap", "amount0_in", expected).unwrap_or(f64::NAN);
    row("ratio", format!("{:.1}x Envio", ours / rival));
}

pub fn sparse(options: &Options) {
    let (chain, mut workload, mut rng) =
        (Chain::new(CHAIN_ID), Workload::new(options.seed), fastrand::Rng::with_seed(options.seed));
    chain.mine_empty(options.scaled(19_800_000) as u64);
    for _ in 0..options.scaled(147_000) {
        chain.mine_empty(rng.u64(..=28));
        chain.mine(&workload.transfers(TOKEN, rng.usize(1..=3)));
    }
    let remote = Behaviour { latency: Duration::from_millis(100), requests_per_second: Some(25), ..provider() };
    token("Nuthatch, 100 ms and 25 requests a second", &chain, remote, (workload.events, workload.total));
}

pub fn tip(options: &Options) {
    let (chain, expected) = transfers(options, 100_000);
    let Indexed { mut db, cluster: _cluster, endpoint, .. } =
        token("backfill before the tip", &chain, provider(), expected);
    let mut workload = Workload::new(options.seed);
    for (label, interval) in [("polled as by default", ""), ("polled every 50 ms", ", poll_interval => '50 ms'")] {
        db.run(&format!("SELECT nuthatch.add_chain('dev', ARRAY['{}']{interval})", endpoint.url));
        db.wait("n0");
        endpoint.take_traffic();
        let (mut latencies, mut seen, last) = (Vec::new(), chain.head(), chain.head() + 100);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..100 {
                    chain.mine(&workload.transfers(TOKEN, 100));
                    std::thread::sleep(Duration::from_millis(100));
                }
            });
            while seen < last {
                let count = |head| format!("SELECT count(*) FROM n0.token__transfer WHERE block_number = {head}");
                match endpoint.traffic().head_told {
                    Some((head, told)) if head > seen && db.run(&count(head)) == "100" => {
                        latencies.push(told.elapsed().as_secs_f64() * 1e3);
                        seen = head;
                    }
                    _ => std::thread::sleep(Duration::from_micros(200)),
                }
            }
        });
        let (worst, requests) =
            (latencies.iter().copied().fold(0.0, f64::max), endpoint.traffic().count("eth_getLogs"));
        let (label, latency) = (format!("head seen to row, {label}"), median(latencies));
        record_time(&label, latency);
        row(&label, format!("median {latency:.1} ms, worst {worst:.1} ms, {requests} eth_getLogs for 100 blocks"));
    }
}

/// Indexes blocks of a hundred events that have a 256-bit number, a string, bytes, an array and an array of tuples.
pub fn orders(label: &str, options: &Options, blocks: usize) -> Indexed {
    let order = "Order(address indexed maker, uint256 indexed salt, uint256 value, string note, (uint8,address,uint256,uint256)[] offer, uint256[] ids, bytes extra)";
    let (chain, expected) = build(Chain::new(CHAIN_ID), options.seed, blocks, |workload, number| {
        let item = format!("(2, {}, {number}, 1000000000000000000)", account(number as u64));
        let template = Log::event(
            TOKEN,
            order,
            &[&TOKEN.to_string(), "0", "0", "vitalik.eth", &format!("[{item}, {item}]"), "[1, 2, 3]", "0xabcdef"],
        );
        // No two orders have the same offer or ids.
        let order = |log: Log| {
            let mut data = [&log.data, &template.data[32..]].concat();
            [10, 19].into_iter().for_each(|word| data[32 * word..][..32].copy_from_slice(&log.data));
            Log { topics: vec![template.topics[0], log.topics[1], keccak256(&log.data)], data, ..log }
        };
        workload.transfers(TOKEN, 100).into_iter().map(order).collect()
    });
    let nests = [NestFiles::dev().contract("c", TOKEN, &[order])];
    backfill(label, &chain, provider(), &nests, "SELECT value FROM n0.c__order", expected)
}

pub fn shapes(options: &Options) {
    let (blocks, new) = (options.scaled(10_000), || Chain::new(CHAIN_ID));
    let union = |count: u64, table: &dyn Fn(u64) -> String| {
        (0..count).map(|i| format!("SELECT value FROM {}", table(i))).collect::<Vec<_>>().join(" UNION ALL ")
    };

    orders("strings, arrays and tuples", options, blocks / 5);

    let spread = |contracts: usize| {
        let block = move |workload: &mut Workload, number: usize| {
            (0..25)
                .flat_map(|i| workload.transfers(account(((number * 25 + i) % contracts) as u64), 4))
                .zip(0..)
                .map(|(log, i)| Log { tx_index: Some(i * 3 / 4), ..log })
                .collect()
        };
        build(new(), options.seed, blocks, block)
    };
    let (chain, expected) = spread(200);
    let nest = (0..200).fold(NestFiles::dev(), |nest, i| nest.contract(&format!("c{i}"), account(i), &[TRANSFER]));
    backfill(
        "a nest of 200 tables",
        &chain,
        provider(),
        &[nest],
        &union(200, &|i| format!("n0.c{i}__transfer")),
        expected,
    );
    let (chain, expected) = spread(50);
    let nests: Vec<_> = (0..50).map(|i| NestFiles::dev().contract("c", account(i), &[TRANSFER])).collect();
    backfill("50 nests", &chain, provider(), &nests, &union(50, &|i| format!("n{i}.c__transfer")), expected);

    let (chain, expected) =
        build(new().without_log_timestamps(), options.seed, blocks, |workload, _| workload.transfers(TOKEN, 100));
    token("logs without timestamps", &chain, provider(), expected);
    let late = new();
    late.mine_empty(500_000);
    let mut rng = fastrand::Rng::with_seed(options.seed);
    let (chain, expected) =
        build(late, options.seed, 25 * blocks, |workload, _| workload.transfers(TOKEN, rng.usize(2..=6)));
    let capped = Behaviour { max_range: Some(2_000), latency: Duration::from_millis(20), ..provider() };
    token("empty and then full, 2,000 blocks a request", &chain, capped, expected);

    let (chain, expected) = transfers(options, 1_000_000);
    token("500 ms a request", &chain, Behaviour { latency: Duration::from_millis(500), ..provider() }, expected);
    let busy = |db: &mut Db| _ = db.run("SELECT sum(n) FROM generate_series(1, 500000) n");
    backfill_beside(
        "beside a busy client",
        &chain,
        provider(),
        &[NestFiles::token()],
        ("SELECT value FROM n0.token__transfer", expected),
        busy,
    );
}

pub fn memory(options: &Options) {
    for events in [1_000_000, 10_000_000] {
        let (chain, expected) = transfers(options, events);
        token(&format!("{} events", expected.0), &chain, provider(), expected);
    }
}
