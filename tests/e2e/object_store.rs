//! Segments whose home is a bucket: outages, standbys, moving, damage and deletion.

use std::time::{Duration, Instant};

use nuthatch_tests::S3;

use super::*;

const TOTALS: &str = "SELECT count(*), sum(value) FROM t.token__transfer WHERE value % 2 >= 0";
const UPLOAD_FAILS: &str = "SELECT last_error LIKE '%could not upload%' FROM nuthatch.status";
pub const SETTLED: &str = "SELECT segments_to_move, bytes_in_database > 0, bytes_outside > 0 FROM nuthatch.storage";

/// `NUTHATCH_EVENTS=10000000` runs the tests that use this at full size.
pub fn events() -> usize {
    std::env::var("NUTHATCH_EVENTS").map_or(200_000, |events| events.parse().unwrap())
}

/// A setting that cuts those events into about 80 segments.
pub fn segment_rows() -> String {
    format!("nuthatch.segment_rows = {}", events() / 80)
}

/// A server that has the keys to a bucket.
pub fn connected(s3: &S3, chain: Chain, behaviour: Behaviour, settings: &str) -> Rig {
    let mut rig = Rig::with(chain, behaviour, settings);
    s3.restart(&rig.cluster);
    rig.reconnect();
    rig
}

/// With 1,000 transfers, of which 900 are in the bucket and none in the cache.
fn stored_rig(s3: &S3, nest: &NestFiles) -> Rig {
    let mut rig = connected(s3, Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.cache_size = 0");
    rig.db.run("SELECT nuthatch.set_store('s3://lake/home')");
    rig.mine(100, 10);
    rig.db.mount("t", nest);
    rig.check("t");
    assert_eq!(rig.db.run(SETTLED), "0|f|t");
    rig.reconnect();
    rig
}

fn objects(db: &mut Db) -> Vec<String> {
    db.rows("SELECT format('%s/%s.parquet', home, hash) FROM nuthatch.segment ORDER BY first_block")
}

#[test]
fn history_ten_times_the_cache_survives_outages_on_a_primary_and_a_standby() {
    let (mut s3, cache_mb) = (S3::start(), ((events() * 4) >> 20).max(1));
    let settings = format!("nuthatch.cache_size = {cache_mb}MB\n{}", segment_rows());
    let behaviour = Behaviour { max_results: Some(10_000), ..Behaviour::default() };
    let mut rig = connected(&s3, Chain::new(CHAIN_ID), behaviour, &settings);
    let standby = rig.cluster.standby();
    s3.restart(&standby);
    rig.db.run("SELECT nuthatch.set_store('s3://lake/home')");
    rig.mine(events() / 200, 100);
    rig.db.mount("t", &NestFiles::token());
    rig.db.until("SELECT count(*) > 0 FROM nuthatch.segments", "t");

    s3.kill();
    rig.db.run("SELECT nuthatch.pause()");
    rig.mine(events() / 200, 100);
    rig.db.run("SELECT nuthatch.resume()");
    rig.db.until(UPLOAD_FAILS, "t");
    s3.restart(&rig.cluster);
    s3.revive();
    s3.await_ready();
    let mut db = rig.cluster.db();
    db.run("CALL nuthatch.wait('t', timeout => '10 min')");
    db.until("SELECT sum(rows) < 0.05 * (SELECT sum(rows) FROM nuthatch.segment) FROM nuthatch.hot", "t");
    assert_eq!(db.run(SETTLED), "0|f|t");
    assert_eq!(db.run("SELECT count(*) FROM nuthatch.segment_file"), "0");
    assert!(db.number("SELECT bytes_outside FROM nuthatch.storage") > (10 * (cache_mb << 20)) as f64);

    // It needs the hashes, which are most of each file, so the cache cannot answer it.
    let query = "SELECT count(*), sum(value) FROM t.token__transfer WHERE tx_hash > '0x'";
    let expected = format!("{}|{}", rig.workload.events, rig.workload.total);
    let mut replica = standby.connect("postgres");
    replica.until("SELECT indexed_block FROM nuthatch.status", &rig.chain.head().to_string());
    let mut readers = [db, replica];
    for db in &mut readers {
        assert_eq!(db.run(query), expected);
        db.run("BEGIN; DECLARE c CURSOR FOR SELECT tx_hash FROM t.token__transfer; FETCH 10 FROM c");
    }
    s3.kill();
    for db in &mut readers {
        db.fails("MOVE ALL IN c", "could not reach the object store");
        db.run("ROLLBACK");
        db.fails(query, "could not reach the object store");
    }
    s3.revive();
    readers.iter_mut().for_each(|db| eventually_gives(db, query, &expected));
}

/// The query may fail while the server comes back, but must never give another answer.
fn eventually_gives(db: &mut Db, query: &str, expected: &str) {
    nuthatch_tests::wait_until(query, || db.try_rows(query).inspect(|rows| assert_eq!(rows, &[expected])).is_ok());
}

#[test]
fn the_tip_follows_through_an_outage_and_a_backfill_waits() {
    let mut s3 = S3::relayed();
    let mut rig = stored_rig(&s3, &NestFiles::token());
    s3.cut();
    for _ in 0..2 {
        rig.mine(50, 10);
        rig.db.wait("t");
        rig.db.until(UPLOAD_FAILS, "t");
    }
    assert_eq!(rig.db.run("SELECT state, indexed_block, sealed_block FROM nuthatch.status"), "following|200|90");
    assert_eq!(rig.db.rows("SELECT tx_hash FROM t.token__transfer WHERE block_number > 90").len(), 1100);

    rig.db.mount("u", &NestFiles::token().toml("start_block = 5"));
    rig.db.until(
        "SELECT state, last_error LIKE '%could not upload%' FROM nuthatch.status WHERE alias = 'u'",
        "stalled|t",
    );
    s3.reconnect();
    rig.db.wait("u");
    rig.db.until("SELECT sealed_block, last_error FROM nuthatch.status WHERE alias = 't'", "180|NULL");
    rig.check("t");
}

#[test]
fn a_silent_store_meets_a_deadline_or_a_cancel() {
    let s3 = S3::start();
    let mut rig = stored_rig(&s3, &NestFiles::token());
    s3.frozen(|| {
        let began = Instant::now();
        rig.db.fails(&format!("SET statement_timeout = 200; {TOTALS}"), "statement timeout");
        rig.db.fails(&format!("SET nuthatch.store_timeout = 200; {TOTALS}"), "no answer within 200ms");
        // An outage must not be taken for damage.
        rig.db.fails("SET nuthatch.store_timeout = 200; SELECT nuthatch.repair('t')", "could not reach");
        assert!(began.elapsed() < Duration::from_secs(20));
    });
    rig.check("t");
}

#[test]
fn a_scan_fetches_only_the_columns_it_needs_and_keeps_them() {
    let mut s3 = S3::start();
    let mut rig = connected(&s3, Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.segment_rows = 50000");
    rig.db.run("SELECT nuthatch.set_store('s3://lake/home')");
    rig.mine(550, 100);
    rig.db.mount("t", &NestFiles::token());
    rig.db.wait("t");
    let cache = rig.cluster.path().join("data/pgsql_tmp_nuthatch/segments");
    std::fs::remove_dir_all(&cache).unwrap();
    let expected = format!("{}|{}", rig.workload.events, rig.workload.total);
    assert_eq!(rig.db.run(TOTALS), expected);
    let blocks = |file: std::io::Result<std::fs::DirEntry>| {
        std::os::unix::fs::MetadataExt::blocks(&file.unwrap().metadata().unwrap())
    };
    let cached = 512 * std::fs::read_dir(&cache).unwrap().map(blocks).sum::<u64>();
    assert!((cached as f64) < rig.db.number("SELECT bytes_outside / 3 FROM nuthatch.storage"), "{cached}");
    s3.kill();
    assert_eq!(rig.db.run(TOTALS), expected);
    rig.db.fails("SELECT tx_hash FROM t.token__transfer", "could not reach");
}

#[test]
fn history_moves_both_ways_under_old_snapshots_and_is_deleted_only_on_request() {
    let s3 = S3::start();
    let mut rig = connected(&s3, Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.cache_size = 0");
    rig.mine(300, 10);
    rig.db.mount("t", &NestFiles::token());
    rig.check("t");
    let (mut old, expected) = (rig.cluster.db(), rig.db.run(TOTALS));
    for (url, settled) in [("'s3://lake/home'", "0|f|t"), ("NULL", "0|t|f")] {
        old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM nuthatch.status");
        rig.db.run(&format!("SELECT nuthatch.set_store({url})"));
        rig.db.until(SETTLED, settled);
        assert_eq!(rig.db.run("SELECT count(*) > 0 FROM nuthatch.segment_file"), &settled[2..3]);
        assert_eq!(old.run(&format!("{TOTALS}; COMMIT")), expected);
        rig.check("t");
    }
    let retired = rig.db.rows("SELECT format('%s/%s.parquet', home, hash) FROM nuthatch.retired");
    assert_eq!(rig.db.run("SELECT nuthatch.purge_store()"), "0");
    assert!(retired.iter().all(|url| s3.has(url)));
    assert_eq!(rig.db.run("SELECT nuthatch.purge_store('0')"), "9");
    assert!(!retired.iter().any(|url| s3.has(url)));
    rig.check("t");
}

#[test]
fn a_copy_purges_its_own_objects_and_not_the_originals() {
    let mut rig = Rig::indexed(Behaviour::default());
    let folder = rig.cluster.host();
    let move_to = |db: &mut Db, name: &str| {
        db.rows(&format!("SELECT nuthatch.resume(); SELECT nuthatch.set_store('{folder}/{name}')"));
        db.until(SETTLED, "0|f|t");
        objects(db)
    };
    let exist = |paths: &[String]| paths.iter().filter(|path| std::path::Path::new(path.as_str()).exists()).count();
    let originals = move_to(&mut rig.db, "first");
    rig.cluster.run("pg_dump", &["--file=dump.sql"]);
    rig.db.run("CREATE DATABASE copy");
    rig.cluster.run("psql", &["--dbname=copy", "--set=ON_ERROR_STOP=1", "--file=dump.sql"]);

    let mut copy = rig.cluster.connect("copy");
    let own = move_to(&mut copy, "second");
    move_to(&mut copy, "third");
    assert_eq!(copy.run("SELECT nuthatch.purge_store('0')"), "3");
    assert_eq!((exist(&originals), exist(&own)), (3, 0));
    assert_eq!(copy.run("SELECT nuthatch.purge_store('0', inherited => true)"), "3");
    assert_eq!(exist(&originals), 0);
}

#[test]
fn repair_rewind_adoption_and_entities_work_from_a_bucket() {
    let s3 = S3::start();
    let mut rig = stored_rig(&s3, &NestFiles::token());
    let first = objects(&mut rig.db);
    s3.overwrite(&first[1], &"x".repeat(100_000));
    rig.db.fails(TOTALS, "does not match its hash");
    assert_eq!(rig.db.run("SELECT first_block, action FROM nuthatch.repair('t')"), "31|replaced");
    rig.db.until(SETTLED, "0|f|t");

    // Nothing is deleted for a transaction that may yet roll back.
    let purged = rig.db.rows("BEGIN; SELECT nuthatch.rewind('dev', 0); SELECT nuthatch.purge_store('0'); ROLLBACK");
    assert_eq!(purged[1], "1");
    rig.check("t");
    rig.db.run("SELECT nuthatch.rewind('dev', 45)");
    rig.db.wait("t");
    rig.db.until("SELECT sealed_block FROM nuthatch.status", "90");
    rig.db.run("SELECT nuthatch.purge_store('0')");
    assert!(s3.has(&first[0]) && !s3.has(&first[2]));

    let before = objects(&mut rig.db);
    rig.db.run("SELECT nuthatch.unmount('t')");
    rig.db.mount("t", &NestFiles::token().entity("total", "['n']", "SELECT sum(value) AS n FROM token__transfer"));
    rig.check("t");
    assert_eq!(objects(&mut rig.db), before);
    assert_eq!(rig.db.run("TABLE t.total"), rig.workload.total.to_string());
    assert_eq!(rig.db.run("SELECT count(*) FROM nuthatch.verify('t')"), "0");
}
