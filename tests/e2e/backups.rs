//! What a DBA relies on: recovery to a point in time, `pg_upgrade`, dumps, and a bounded cache.

use super::*;

/// A mount with sealed rows, hot rows and an entity.
fn rig(settings: &str) -> Rig {
    let mut rig = Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), settings);
    rig.mine(100, 10);
    rig.db.mount("t", &NestFiles::token().entity("total", "['n']", "SELECT count(*) AS n FROM token__transfer"));
    rig.check("t");
    rig
}

#[track_caller]
fn assert_follows(rig: &mut Rig, db: &mut Db) {
    rig.mine(5, 1);
    db.wait("t");
    let expected = canonical(&rig.chain, TOKEN);
    assert_same(&stored(db, "t.token__transfer", "value"), &expected);
    assert_eq!(db.run("TABLE t.total"), expected.len().to_string());
}

#[test]
fn recovery_to_a_point_in_time_has_what_was_sealed_by_then() {
    let mut rig = rig("archive_mode = on\narchive_command = 'mkdir -p ../archive && cp %p ../archive/%f'");
    let backup = rig.cluster.backup();
    rig.mine(100, 10);
    rig.check("t");
    rig.db.run("SELECT pg_create_restore_point('before')");
    rig.db.run("SELECT nuthatch.unmount('t'), nuthatch.prune()");
    let last = rig.db.run("SELECT pg_walfile_name(pg_switch_wal() - 1)");
    rig.db.until(&format!("SELECT last_archived_wal >= '{last}' FROM pg_stat_archiver"), "t");

    std::fs::write(backup.path().join("data/postgresql.auto.conf"), "").unwrap();
    let restore = format!(
        "archive_mode = off\nrestore_command = 'cp {}/archive/%f %p'\nrecovery_target_name = before",
        rig.cluster.host()
    );
    let restored = backup.launch(&restore);
    let mut db = restored.connect("postgres");
    db.until("SELECT pg_get_wal_replay_pause_state()", "paused");
    assert_same(&stored(&mut db, "t.token__transfer", "value"), &canonical(&rig.chain, TOKEN));
    assert_eq!(db.run("TABLE t.total"), "2000");
    restored.control("promote");
    assert_follows(&mut rig, &mut db);
}

#[test]
fn pg_upgrade_carries_everything_and_indexes_on() {
    let mut rig = rig("");
    let upgraded = rig.cluster.upgrade();
    assert_follows(&mut rig, &mut upgraded.db());
}

#[test]
fn a_dump_taken_during_a_migration_finishes_it_when_resumed() {
    let mut rig = rig("");
    rig.db.run("SELECT nuthatch.pause(); SELECT nuthatch.add_recipe('t', 'holder_count')");
    rig.db.run("CREATE DATABASE copy");
    rig.cluster.run("pg_dump", &["--format=custom", "--file=dump"]);
    rig.cluster.run("pg_restore", &["--jobs=2", "--dbname=copy", "--exit-on-error", "dump"]);
    let mut copy = rig.cluster.connect("copy");
    assert_eq!(copy.run("SELECT state, next_nid IS NOT NULL, n FROM nuthatch.status, t.total"), "paused|t|1000");
    copy.run("SELECT nuthatch.resume()");
    assert_follows(&mut rig, &mut copy);
    assert_eq!(copy.run("SELECT holders > 1000 FROM t.token_holder_count"), "t");

    copy.run("DROP EXTENSION nuthatch CASCADE");
    copy.run("CREATE EXTENSION nuthatch");
    copy.add_chain(&[&rig.endpoint.url], FINALITY);
    copy.mount("t", &NestFiles::token());
}

#[test]
fn a_restore_without_roles_or_owners_is_mended_by_resume() {
    let mut rig = rig("");
    rig.db.run("CREATE VIEW t.mine AS SELECT rolname FROM pg_authid");
    rig.cluster.run("pg_dump", &["--format=custom", "--file=dump"]);
    for option in ["--no-owner", "--verbose"] {
        let (fresh, dump) = (Cluster::start(""), format!("{}/dump", rig.cluster.host()));
        // Without the roles, pg_restore reports the schema's owner as an error and goes on.
        fresh.command("pg_restore").args([option, "--dbname=postgres", &dump]).output().unwrap();
        let mut db = fresh.db();
        db.run("SELECT nuthatch.resume(); SELECT nuthatch.add_recipe('t', 'balances')");
        assert_follows(&mut rig, &mut db);
        assert_eq!(
            db.run("SELECT relowner::regrole FROM pg_class WHERE relname IN ('mine', 'total') ORDER BY relname"),
            "postgres\nnuthatch_owner"
        );
    }
}

#[test]
fn local_copies_stay_within_the_cache_and_a_prune_breaks_no_cursor() {
    let mut rig = Rig::with(
        Chain::new(CHAIN_ID),
        Behaviour::default(),
        "nuthatch.cache_size = 1MB\nnuthatch.segment_rows = 2000",
    );
    rig.mine(300, 200);
    rig.db.mount("t", &NestFiles::token());
    rig.check("t");
    let files = std::fs::read_dir(rig.cluster.path().join("data/pgsql_tmp_nuthatch/segments")).unwrap();
    let cached: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!(
        (1..=1 << 20).contains(&cached) && rig.db.number("SELECT sum(bytes) FROM nuthatch.segments") > 2e6,
        "{cached}"
    );

    let mut reader = rig.cluster.db();
    reader.run("BEGIN; DECLARE c CURSOR FOR SELECT value FROM t.token__transfer; FETCH 1 FROM c");
    rig.db.run("SELECT nuthatch.rewind('dev', -1), nuthatch.pause(), nuthatch.prune()");
    assert_eq!(reader.rows("FETCH ALL FROM c").len(), 59_999);
}
