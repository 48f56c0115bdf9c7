//! History outside the database: seeding against a backfill, and scans from S3 on loopback.

use std::time::{Duration, Instant};

use nuthatch_tests::{CHAIN_ID, Cluster, Db, NestFiles, S3};

use crate::indexing::{provider, transfers};
use crate::{Options, median, milliseconds, record_time, row, timed};

const RUNS: usize = 3;
const HASHES: &str = "SELECT hash FROM nuthatch.segments ORDER BY first_block";
const MOVED: &str = "SELECT segments_to_move = 0 FROM nuthatch.storage";
const PUBLISHED: &str = "SELECT published_at IS NOT NULL FROM nuthatch.publications";

const QUERIES: [(&str, &str); 3] = [
    ("one column", "SELECT sum(value) FROM t.token__transfer WHERE value > 1000"),
    ("top receivers", "SELECT \"to\", sum(value) FROM t.token__transfer GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 10"),
    ("one block", "SELECT * FROM t.token__transfer WHERE block_number = 77 ORDER BY _seq"),
];

pub fn scaling(options: &Options) {
    let (chain, (events, total)) = transfers(options, 10_000_000);
    let (s3, endpoint) = (S3::start(), chain.serve(provider()));
    let report = |label: &str, seconds: f64| {
        record_time(label, seconds);
        row(label, format!("{:>9.0} events/s {seconds:>6.2} s", events as f64 / seconds));
    };
    // Times a new server from before its mount until it has caught up.
    let index = |label: &str, store: &str, seed: &str| {
        let cluster = Cluster::start("");
        s3.restart(&cluster);
        let mut db = cluster.db();
        db.run(&format!("SELECT nuthatch.set_store({store})"));
        db.run(&format!("SELECT nuthatch.add_chain('dev', ARRAY['{}'], chain_id => {CHAIN_ID})", endpoint.url));
        cluster.settle();
        let seconds = timed(|| {
            db.run(&format!("SELECT nuthatch.mount('t', {}, seed => {seed})", NestFiles::token().argument()));
            db.run("CALL nuthatch.wait('t')");
        });
        report(label, seconds);
        assert_eq!(db.run("SELECT count(*), sum(value) FROM t.token__transfer"), format!("{events}|{total}"));
        (db, cluster, seconds)
    };

    let (mut origin, cluster, backfill) = index("backfill into the database", "NULL", "NULL");
    let folder = format!("{}/mirror", cluster.host());
    for (kind, url) in [("a folder", folder.as_str()), ("S3", "s3://lake/mirror")] {
        origin.run(&format!("SELECT nuthatch.publish('t', '{url}')"));
        report(&format!("publish to {kind}"), timed(|| until(&mut origin, PUBLISHED)));
        let (mut db, _cluster, seconds) = index(&format!("seed from {kind}"), "NULL", &format!("'{url}'"));
        let rest = timed(|| until(&mut db, MOVED));
        row("", format!("{:.1}x the backfill; copied into the database {rest:.2} s later", backfill / seconds));
        assert_eq!(db.rows(HASHES), origin.rows(HASHES));
    }

    let (mut db, remote, _) = index("backfill into S3", "'s3://lake/home'", "NULL");
    let bytes = db.number("SELECT bytes_outside FROM nuthatch.storage") / events as f64;
    let manifest = db.number("SELECT pg_total_relation_size('nuthatch.segment')") / events as f64;
    row("", format!("{bytes:.1} bytes/event in S3, {manifest:.3} in the manifest"));
    for (label, query) in QUERIES {
        let expected = origin.rows(query);
        let (mut cold, mut cached) = (Vec::new(), Vec::new());
        for _ in 0..RUNS {
            let _ = std::fs::remove_dir_all(remote.path().join("data/pgsql_tmp_nuthatch/segments"));
            db = remote.db();
            let mut run = || milliseconds(|| assert_eq!(db.rows(query), expected));
            cold.push(run());
            cached.push(run());
        }
        let (cold, cached) = (median(cold), median(cached));
        record_time(&format!("{label}, from S3"), cold);
        record_time(&format!("{label}, cached"), cached);
        row(label, format!("{cold:>7.1} ms from S3 {cached:>7.1} ms cached"));
    }
}

fn until(db: &mut Db, query: &str) {
    let began = Instant::now();
    while db.run(query) != "t" {
        assert!(began.elapsed() < Duration::from_secs(600), "{query} never held");
        std::thread::sleep(Duration::from_millis(20));
    }
}
