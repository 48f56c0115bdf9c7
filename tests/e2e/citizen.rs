//! Living in someone else's server.

use super::*;

#[test]
fn databases_can_be_copied_renamed_and_dropped() {
    let mut rig = Rig::new(Behaviour::default());
    rig.mine(50, 10);
    rig.db.run("CREATE DATABASE a");
    let mut a = rig.cluster.connect("a");
    a.run("CREATE EXTENSION nuthatch; ALTER DATABASE a SET default_transaction_read_only = on");
    a.add_chain(&[&rig.endpoint.url], FINALITY);
    a.mount("t", &NestFiles::token());
    a.wait("t");
    drop(a);
    rig.db.run("CREATE DATABASE b TEMPLATE a");
    assert_eq!(
        rig.cluster.connect("b").run("SELECT state, (SELECT count(*) FROM t.token__transfer) FROM nuthatch.status"),
        "paused|500"
    );
    rig.db.run("ALTER DATABASE a RENAME TO c");
    rig.mine(1, 1);
    rig.cluster.connect("c").until("SELECT count(*) FROM t.token__transfer", "501");
    rig.db.run("DROP DATABASE c");
    rig.db.until("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'nuthatch cursor'", "0");
}

#[test]
fn the_extension_can_be_dropped_and_the_server_stopped_mid_backfill() {
    let slow = Behaviour { latency: std::time::Duration::from_millis(30), max_range: Some(2), ..Behaviour::default() };
    let mut rig = Rig::indexed(slow);
    rig.mine(5_000, 1);
    rig.db.until("SELECT indexed_block > 100 FROM nuthatch.status", "t");
    rig.cluster.control("restart");
    rig.db = rig.cluster.db();
    rig.db.run("DROP EXTENSION nuthatch CASCADE; CREATE EXTENSION nuthatch");
    rig.endpoint.behave(|behaviour| *behaviour = Behaviour::default());
    rig.db.add_chain(&[&rig.endpoint.url], FINALITY);
    rig.db.mount("t", &NestFiles::token());
    rig.check("t");
    assert!(!rig.cluster.log().contains("terminated by signal"));
}

#[test]
fn a_lack_of_worker_slots_is_a_status() {
    let mut rig = Rig::with(
        Chain::new(CHAIN_ID),
        Behaviour::default(),
        "max_worker_processes = 1\nmax_logical_replication_workers = 0",
    );
    rig.db.mount("t", &NestFiles::token());
    rig.db.until(
        "SELECT state, last_error FROM nuthatch.status",
        "stalled|no background worker slot is free; raise max_worker_processes",
    );
}

#[test]
fn writes_that_fail_stall_the_cursor_and_lose_nothing() {
    let mut rig = Rig::indexed(Behaviour::default());
    let cache = std::path::PathBuf::from(rig.db.run("SELECT min(path) FROM nuthatch.segments")).with_file_name("");
    std::fs::remove_dir_all(&cache).unwrap();
    std::fs::write(cache.components().as_path(), "no folder can be made here").unwrap();
    rig.db.run(
        "CREATE FUNCTION is_full() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END$$;
        CREATE TRIGGER is_full BEFORE INSERT ON nuthatch.hot EXECUTE FUNCTION is_full()",
    );
    rig.mine(100, 10);
    rig.db
        .until("SELECT state, last_error FROM nuthatch.status", "stalled|the worker stopped: No space left on device");
    assert_eq!(stored(&mut rig.db, "t.token__transfer", "value").len(), 1000);
    rig.db.run("DROP TRIGGER is_full ON nuthatch.hot");
    rig.check("t");
}

#[test]
fn hot_rows_do_not_bloat() {
    let mut rig = Rig::indexed(Behaviour::default());
    let mut sizes = Vec::new();
    for _ in 0..4 {
        for _ in 0..60 {
            rig.mine(1, 20);
            rig.db.wait("t");
        }
        rig.db.run("VACUUM nuthatch.hot");
        sizes.push(rig.db.number("SELECT pg_total_relation_size('nuthatch.hot')"));
        assert!(rig.db.number("SELECT count(*) FROM nuthatch.hot") <= 26.0);
    }
    assert!(sizes[3] < 1.5 * sizes[1], "{sizes:?}");
    rig.db.until("SELECT n_tup_del > 100 FROM pg_stat_all_tables WHERE relid = 'nuthatch.hot'::regclass", "t");
}

#[test]
fn other_statements_keep_their_errors_whole() {
    let mut rig = Rig::new(Behaviour::default());
    rig.db.run("CREATE TABLE mine (x int); INSERT INTO mine VALUES (0)");
    let error = rig.db.client.batch_execute("ALTER TABLE mine ADD CONSTRAINT positive CHECK (x > 0)").unwrap_err();
    assert_eq!(error.as_db_error().unwrap().constraint(), Some("positive"));
}
