//! Queries, beside DuckDB on Parquet of the same rows and a heap table with and without indexes.

use std::process::Command;
use std::time::Instant;

use nuthatch_devchain::workload::account;
use nuthatch_tests::{Db, tools};

use crate::indexing::{Indexed, provider, token, transfers};
use crate::{Options, median, milliseconds, record_time, row};

const SCANS: usize = 6;
const LOOK_UPS: usize = 3;
const RUNS: usize = 5;

/// The scans, and then the look-ups. Hex is written `<0x…>`.
fn queries(db: &mut Db) -> Vec<(&'static str, String)> {
    let middle = db.number("SELECT min(block_number) FROM n0.token__transfer WHERE block_number > (SELECT max(block_number) / 2 FROM n0.token__transfer)");
    let (wallet, hash) =
        (account(77), db.run(&format!("SELECT min(tx_hash) FROM n0.token__transfer WHERE block_number = {middle}")));
    let newest = "ORDER BY block_number DESC, log_index DESC LIMIT";
    vec![
        ("count and sum", "SELECT count(*), sum(value) FROM t".into()),
        (
            "volume per day",
            "SELECT count(*), sum(value) FROM t GROUP BY date_trunc('day', block_time) ORDER BY 2".into(),
        ),
        ("top ten receivers", "SELECT sum(value), count(*), \"to\" FROM t GROUP BY 3 ORDER BY 1 DESC LIMIT 10".into()),
        ("distinct senders", "SELECT count(DISTINCT \"from\") FROM t".into()),
        ("transfers above an amount", "SELECT count(*) FROM t WHERE value > 1000000000000000000".into()),
        (
            "sum over 1,000 blocks",
            format!("SELECT sum(value) FROM t WHERE block_number BETWEEN {middle} AND {middle} + 999"),
        ),
        ("one wallet's newest 20", format!("SELECT * FROM t WHERE \"to\" = <{wallet:#x}> {newest} 20")),
        ("one transaction", format!("SELECT * FROM t WHERE tx_hash = <{hash}> ORDER BY log_index")),
        ("newest 100 rows", format!("SELECT * FROM t {newest} 100")),
    ]
}

fn for_postgres(query: &str, table: &str) -> String {
    query.replace("FROM t", &format!("FROM {table}")).replace("<0x", "'0x").replace("> ORDER", "' ORDER")
}

/// The median milliseconds of warm runs.
fn time(mut run: impl FnMut()) -> f64 {
    let mut once = |_| milliseconds(&mut run);
    // A slow query varies little, and would take long to repeat.
    if once(0) > 500.0 { once(0) } else { median((0..RUNS).map(once).collect()) }
}

pub fn compare(options: &Options) {
    let (chain, expected) = transfers(options, 5_000_000);
    let Indexed { mut db, cluster, .. } = token("backfill", &chain, provider(), expected);
    let queries = queries(&mut db);
    db.run("CREATE UNLOGGED TABLE heap AS TABLE n0.token__transfer");
    db.run(&format!("COPY heap TO '{}/rows.csv' (FORMAT csv, HEADER)", cluster.host()));
    db.run("VACUUM ANALYZE heap");
    let on_heap = |db: &mut Db| {
        queries.iter().map(|(_, query)| time(|| _ = db.run(&for_postgres(query, "heap")))).collect::<Vec<_>>()
    };
    let plain = on_heap(&mut db);
    db.run("CREATE INDEX ON heap (block_number, log_index); CREATE INDEX ON heap (\"to\", block_number, log_index); CREATE INDEX ON heap (tx_hash)");
    let (indexed, duckdb) = (on_heap(&mut db), duckdb(&cluster.host(), &queries));

    row("ms", "    ours  new conn  8 clients   DuckDB  indexed  unindexed");
    let mut ours = Vec::new();
    for (i, (name, query)) in queries.iter().enumerate() {
        let own = for_postgres(query, "n0.token__transfer");
        assert_eq!(db.run(&own), db.run(&for_postgres(query, "heap")), "{name}");
        ours.push(time(|| _ = db.run(&own)));
        let fresh = time(|| _ = cluster.connect("postgres").run(&own));
        let mut clients: Vec<_> = (0..8).map(|_| cluster.connect("postgres")).collect();
        let crowded = time(|| {
            std::thread::scope(|scope| clients.iter_mut().for_each(|client| _ = scope.spawn(|| client.run(&own))))
        });
        for (clients, time) in [("one client", ours[i]), ("a new connection", fresh), ("8 clients", crowded)] {
            record_time(&format!("{name}, {clients}"), time);
        }
        let (duckdb, indexed) = (duckdb[i], indexed[i]);
        row(
            name,
            format!("{:>8.1} {fresh:>9.1} {crowded:>10.1} {duckdb:>8.1} {indexed:>8.1} {:>10.1}", ours[i], plain[i]),
        );
    }
    let slow = format!(
        "SELECT \"from\", \"to\" FROM ({}) u GROUP BY 1, 2",
        ["TABLE n0.token__transfer"; 4].join(" UNION ALL ")
    );
    let late = |timeout: f64| {
        let (mut db, began) = (cluster.connect("postgres"), Instant::now());
        db.fails(&format!("SET statement_timeout = {timeout}; {slow}"), "statement timeout");
        began.elapsed().as_secs_f64() * 1e3 - timeout
    };
    row(
        "a timeout takes effect within",
        format!("{:.0} ms", [20.0, 70.0, 150.0, 250.0, 400.0].map(late).into_iter().fold(0.0, f64::max)),
    );
    let ratio = |rival: &[f64], of: std::ops::Range<usize>| {
        (of.clone().map(|i| (rival[i] / ours[i]).ln()).sum::<f64>() / of.len() as f64).exp()
    };
    row(
        "scans, geometric mean",
        format!("{:.1}x DuckDB, {:.0}x the indexed heap", ratio(&duckdb, 0..SCANS), ratio(&indexed, 0..SCANS)),
    );
    row("look-ups, geometric mean", format!("{:.1}x DuckDB", ratio(&duckdb, SCANS..SCANS + LOOK_UPS)));
}

/// DuckDB's own times, on a file with binary hashes and addresses and a decimal amount.
fn duckdb(folder: &str, queries: &[(&str, String)]) -> Vec<f64> {
    let binary = ["block_hash", "tx_hash", "address", "\"from\"", "\"to\""]
        .map(|column| format!("unhex({column}[3:]) AS {column}"))
        .join(", ");
    let types = "{'value': 'DECIMAL(38,0)', 'block_time': 'TIMESTAMP', 'block_hash': 'TEXT', 'tx_hash': 'TEXT', 'address': 'TEXT', 'from': 'TEXT', 'to': 'TEXT'}";
    let mut script = format!(
        "SET autoinstall_known_extensions = false; COPY (SELECT * REPLACE ({binary}) FROM read_csv('{folder}/rows.csv', types = {types})) TO '{folder}/rows.parquet';
        SET parquet_metadata_cache = true; CREATE VIEW t AS FROM '{folder}/rows.parquet';\n.mode csv\n.timer on\n"
    );
    for (_, query) in queries {
        script += &format!("{};\n", query.replace("<0x", "unhex('").replace("> ORDER", "') ORDER")).repeat(1 + RUNS);
    }
    let path = format!("{folder}/script.sql");
    std::fs::write(&path, script).expect("the script can be written");
    let output =
        Command::new(tools().join("duckdb/bin/duckdb")).args(["-bail", "-f", &path]).output().expect("DuckDB starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let output = String::from_utf8_lossy(&output.stdout);
    let seconds = output
        .split("Run Time (s): real ")
        .skip(1)
        .filter_map(|rest| rest.split_whitespace().next()?.parse::<f64>().ok());
    seconds
        .map(|seconds| seconds * 1e3)
        .collect::<Vec<_>>()
        .chunks(1 + RUNS)
        .map(|runs| median(runs[1..].to_vec()))
        .collect()
}

/// The look-ups as the table grows. Blocks are dropped once they are indexed, to spare memory.
pub fn growth(options: &Options) {
    let (chain, expected) = transfers(options, 1_000_000);
    let Indexed { mut db, cluster: _cluster, endpoint: _endpoint, .. } =
        token("backfill", &chain, provider(), expected);
    let mut workload = nuthatch_devchain::workload::Workload::new(options.seed + 1);
    for millions in 1..=50 {
        if [1, 10, 50].contains(&millions) {
            let times: Vec<_> = queries(&mut db)[SCANS..]
                .iter()
                .map(|(name, query)| {
                    let time = time(|| _ = db.run(&for_postgres(query, "n0.token__transfer")));
                    record_time(&format!("{name}, {millions} million"), time);
                    format!("{name} {time:.1} ms")
                })
                .collect();
            row(&format!("{} rows", db.run("SELECT count(*) FROM n0.token__transfer")), times.join(", "));
        }
        db.run("SELECT nuthatch.pause()");
        chain.forget_logs();
        workload.mine_transfers(&chain, options.scaled(10_000), 100);
        chain.mine_empty(crate::indexing::TAIL);
        db.run("SELECT nuthatch.resume()");
        db.wait("n0");
    }
}
