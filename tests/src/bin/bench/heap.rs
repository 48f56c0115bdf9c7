//! Queries of many shapes, pushed down or not, beside a heap table of the same rows with no index.

use std::time::{Duration, Instant};

use crate::indexing::{Indexed, orders, provider, token, transfers};
use crate::{Options, median, milliseconds, record_time, row};

const TRANSFERS: &[(&str, &str)] = &[
    ("first ten rows", "SELECT * FROM t LIMIT 10"),
    ("first thousand rows", "SELECT * FROM t LIMIT 1000"),
    ("first ten, counted", "SELECT count(*) FROM (SELECT * FROM t LIMIT 10 OFFSET 0) s WHERE tx_hash <> \"to\""),
    ("any row at all", "SELECT EXISTS (SELECT FROM t)"),
    ("any row above an amount", "SELECT EXISTS (SELECT FROM t WHERE value > 1000000)"),
    ("any of a few late rows", "SELECT EXISTS (SELECT FROM t WHERE block_number % 100000 = 4000)"),
    ("first ten above an amount", "SELECT * FROM t WHERE value > 1000000000000 LIMIT 10"),
    ("first ten by LIKE", "SELECT * FROM t WHERE tx_hash LIKE '0xa%' LIMIT 10"),
    ("first ten of a join", "SELECT * FROM t JOIN wallets ON addr = \"to\" LIMIT 10"),
    ("count", "SELECT count(*) FROM t"),
    ("largest ten", "SELECT * FROM t ORDER BY value DESC, _seq LIMIT 10"),
    ("lowest ten hashes", "SELECT tx_hash FROM t ORDER BY 1 LIMIT 10"),
    ("scaled sum", "SELECT round(sum(value / 1e18)) FROM t"),
    ("median", "SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY value) FROM t"),
    ("LIKE", "SELECT count(*) FROM t WHERE \"to\" LIKE '0xab%'"),
    ("join to 100 wallets", "SELECT count(*), sum(value) FROM t JOIN wallets ON addr = \"to\""),
    ("join to itself", "SELECT count(*) FROM t AS a JOIN t AS b USING (tx_hash)"),
    ("running total", "SELECT max(s) FROM (SELECT sum(value) OVER (ORDER BY _seq) FROM t) w (s)"),
    ("a group for each row", "SELECT count(*) FROM (SELECT FROM t GROUP BY tx_hash, log_index) g"),
    ("every column of every row", "SELECT count(*) FROM t AS r WHERE r IS NOT NULL"),
];

const ORDERS: &[(&str, &str)] = &[
    ("first ten rows", "SELECT * FROM t LIMIT 10"),
    ("length of a jsonb array", "SELECT sum(jsonb_array_length(ids)) FROM t"),
    ("a value deep in jsonb", "SELECT count(*) FROM t WHERE offer #>> '{0,2}' LIKE '7%'"),
    ("jsonb containment", "SELECT count(*) FROM t WHERE ids @> '[\"2\"]'"),
    ("a function of a 256-bit number", "SELECT sum(sign(salt)) FROM t"),
    ("LIKE on a string", "SELECT count(*) FROM t WHERE note LIKE '%.eth'"),
];

pub fn compare(options: &Options) {
    let mut worst = 0.0_f64;
    for events in [1_000, 5_000_000] {
        let (chain, expected) = transfers(options, events);
        let indexed = token(&format!("{} transfers", expected.0), &chain, provider(), expected);
        worst = worst.max(against_heap(indexed, "token__transfer", "\"to\"", TRANSFERS));
    }
    let blocks = options.scaled(5_000);
    let indexed = orders(&format!("{} orders", blocks * 100), options, blocks);
    worst = worst.max(against_heap(indexed, "c__order", "maker", ORDERS));
    row("at worst", format!("{worst:.2}x the heap's time"));
}

/// Returns the highest ratio of our time to the heap's.
fn against_heap(mut indexed: Indexed, table: &str, address: &str, queries: &[(&str, &str)]) -> f64 {
    let Indexed { db, cluster, .. } = &mut indexed;
    db.run(&format!("SET search_path = public, n0; CREATE TABLE heap AS TABLE {table}"));
    db.run(&format!("CREATE TABLE wallets AS SELECT DISTINCT {address} AS addr FROM (TABLE heap LIMIT 100) h"));
    db.run("VACUUM ANALYZE heap, wallets");
    db.run("CHECKPOINT");
    db.run("ALTER DATABASE postgres SET search_path = public, n0");
    // Otherwise a query that is repeated would find the heap's scan at the row where it last stopped.
    db.run("SET synchronize_seqscans = off");
    let row_count = db.run("SELECT count(*) FROM heap");
    row("  ms", "    ours      heap");
    let report = |name: &str, [ours, theirs]: [f64; 2]| {
        record_time(&format!("{name}, {row_count} rows"), ours);
        row(&format!("  {name}"), format!("{ours:>8.3} {theirs:>9.3} {:>6.2}x", ours / theirs));
        ours / theirs
    };
    let first = [table, "heap"].map(|table| format!("SELECT * FROM {table} LIMIT 10"));
    let fresh = alternate(&first, |query| _ = cluster.connect("postgres").run(query));
    let fresh = report("first ten rows, with a new connection", fresh);
    let compare = |(name, query): &(&str, &str)| {
        let over = |table: &str| query.split_inclusive([' ', ')']).map(|word| rename(word, table)).collect::<String>();
        let queries = [over(table), over("heap")];
        // Without an order, the two may choose different rows.
        let [ours, theirs] = queries.each_ref().map(|query| db.rows(query));
        assert!(ours == theirs || (name.starts_with("first") && ours.len() == theirs.len()), "{name}");
        report(name, alternate(&queries, |query| _ = db.client.simple_query(query).expect("it has run before")))
    };
    queries.iter().map(compare).fold(fresh, f64::max)
}

fn rename(word: &str, table: &str) -> String {
    word.strip_prefix('t')
        .filter(|rest| ["", " ", ")"].contains(rest))
        .map_or(word.to_owned(), |rest| format!("{table}{rest}"))
}

/// The median milliseconds of two queries that take turns, at least three times and for a second.
fn alternate(queries: &[String; 2], mut run: impl FnMut(&str)) -> [f64; 2] {
    let (began, mut samples) = (Instant::now(), [Vec::new(), Vec::new()]);
    while samples[0].len() < 3 || began.elapsed() < Duration::from_secs(1) {
        for (query, samples) in queries.iter().zip(&mut samples) {
            samples.push(milliseconds(|| run(query)));
        }
    }
    samples.map(median)
}
