//! An entity's state through restarts, quarantines and more rows than fit in memory.

use super::*;

#[test]
fn a_quarantined_entity_goes_back_with_its_tables_and_resumes_from_there() {
    let sql = "SELECT block_number AS b, sum(value) AS v FROM token__transfer GROUP BY 1";
    let nest = |rows: u32| NestFiles::token().entity("e", &format!("['b']\nmax_rows = {rows}"), sql);
    // A neighbour keeps the worker running. With the token's table it reorgs that, and without, parks it.
    let unrelated = NestFiles::dev().contract("other", account(99), &["E()"]);
    for neighbour in [NestFiles::token(), unrelated] {
        let mut rig = Rig::indexed(Behaviour::default());
        rig.db.run(&nest(100).migrate("t", ""));
        rig.db.mount("neighbour", &neighbour);
        rig.db.wait("t");
        let oldest = rig.db.run("SELECT xmin FROM t.e WHERE b = 1");
        rig.mine(1, 1);
        rig.db.until("SELECT state FROM nuthatch.status WHERE alias = 't'", "quarantined");
        rig.chain.reorg(4, &(0..5).map(|_| rig.workload.transfers(TOKEN, 3)).collect::<Vec<_>>());
        rig.db.wait("neighbour");
        rig.db.run("SET nuthatch.allow_stale = on; SET search_path = t");
        assert_eq!(rig.db.run("TABLE e ORDER BY 1"), rig.db.run(&format!("{sql} ORDER BY 1")));
        assert!((100 - FINALITY..=97).contains(&(rig.db.number("SELECT max(b) FROM e") as u64)));
        rig.db.run(&nest(1000).migrate("t", ""));
        rig.check("t");
        assert_equal(&mut rig.db, "e", sql);
        assert_eq!(rig.db.run("SELECT xmin FROM t.e WHERE b = 1"), oldest);
    }
}

/// Steps grow over the narrow rows, until one has more of the wide ones than there is room for.
#[test]
fn a_step_that_is_too_large_is_taken_in_parts() {
    let mut rig = Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.cursor_memory = 200MB");
    let event = "E(uint8 indexed who, bytes data)";
    for (blocks, length) in [(100, 1), (48, 40_000)] {
        let logs: Vec<_> =
            (0..50).map(|i| Log::event(TOKEN, event, &[&(i % 5).to_string(), &"ab".repeat(length)])).collect();
        (0..blocks).for_each(|_| _ = rig.chain.mine(&logs));
    }
    rig.db.add_chain(&[&rig.endpoint.url], 60);
    let nest = || NestFiles::dev().contract("c", TOKEN, &[event]);
    rig.db.mount("t", &nest());
    rig.db.wait("t");
    let latest = "SELECT DISTINCT ON (who) who, _seq, data FROM c__e ORDER BY who, _seq DESC, data COLLATE \"C\"";
    rig.db.run(&nest().entity("latest", "['who']", latest).migrate("t", ""));
    assert_equal(&mut rig.db, "latest", latest);
    // A new worker has yet to learn that the wide rows cannot be taken back at once either.
    rig.db.run("SELECT pg_terminate_backend(pid) FROM nuthatch.cursors");
    rig.chain.reorg(48, &vec![Vec::new(); 49]);
    assert_equal(&mut rig.db, "latest", latest);
}

#[test]
fn a_restart_goes_on_from_a_checkpoint_and_survives_its_loss() {
    let mut rig = Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.cursor_memory = 200MB");
    rig.mine(300, 100);
    let every = "SELECT DISTINCT ON (tx_hash) tx_hash, value FROM token__transfer ORDER BY tx_hash, _seq DESC";
    rig.db
        .mount("t", &NestFiles::token().entity("received", "['addr']", RECEIVED).entity("last", "['tx_hash']", every));
    let circuits = rig.cluster.path().join("data/pgsql_tmp_nuthatch/circuits");
    let find = |name: &str| {
        let found =
            std::process::Command::new("find").arg(&circuits).args(["-type", "f", "-name", name]).output().unwrap();
        String::from_utf8(found.stdout).unwrap().lines().map(str::to_owned).collect::<Vec<_>>()
    };
    let compare = |rig: &mut Rig, from: u64| {
        rig.db.wait("t");
        let differences = format!(
            "SET search_path = t; WITH token__transfer AS (SELECT * FROM token__transfer WHERE block_number >= {from})
            SELECT count(*) FROM ({every}) a LEFT JOIN last b USING (tx_hash) WHERE a.value IS DISTINCT FROM b.value"
        );
        assert_eq!(rig.db.run(&differences), "0");
        assert_eq!(rig.db.run("SELECT sum(total) FROM received"), rig.db.run("SELECT sum(value) FROM token__transfer"));
    };
    compare(&mut rig, 0);
    let oldest = rig.db.run("SELECT min(xmin::text::bigint) FROM last");
    nuthatch_tests::wait_until("both circuits are saved", || find("CHECKPOINT").len() >= 2);

    // A replay from the start would trip over the first segment.
    let first = rig.db.run("SELECT path FROM nuthatch.segments WHERE first_block = 1");
    rig.db.run("CREATE TABLE public.saved AS SELECT f.* FROM nuthatch.segment_file f JOIN nuthatch.segment USING (hash) WHERE first_block = 1");
    rig.db.run("UPDATE nuthatch.segment_file SET bytes = '' WHERE hash = (SELECT hash FROM public.saved)");
    std::fs::remove_file(first).unwrap();
    rig.cluster.crash();
    rig.chain.reorg(5, &(0..6).map(|_| rig.workload.transfers(TOKEN, 9)).collect::<Vec<_>>());
    rig.db = rig.cluster.db();
    compare(&mut rig, 100);

    rig.db.run("UPDATE nuthatch.segment_file f SET bytes = saved.bytes FROM public.saved WHERE saved.hash = f.hash");
    rig.cluster.control("stop");
    find("*.feldera")
        .into_iter()
        .filter(|file| !file.ends_with("checkpoints.feldera"))
        .for_each(|file| std::fs::write(file, [7; 9000]).unwrap());
    rig.cluster.control("start");
    rig.mine(3, 100);
    rig.db = rig.cluster.db();
    compare(&mut rig, 0);
    assert_eq!(rig.db.run("SELECT min(xmin::text::bigint) FROM last"), oldest);
}

/// Sums, joins and extremes lie in files. Memory has room for all the sums of `fewer`, and half of `slots`.
#[test]
fn state_that_has_spilled_follows_blocks_reorgs_and_a_migration() {
    let mut rig = Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.cursor_memory = 200MB");
    rig.db.run("ALTER SYSTEM SET nuthatch.segment_rows = 50000");
    rig.db.run("SELECT pg_reload_conf()");
    rig.mine(5_400, 100);
    let slots =
        "SELECT sum(value) AS total, (block_number * 100 + log_index) * 7919 % 510007 AS slot, address, count(*) AS n
        FROM token__transfer GROUP BY address, 2";
    let pairs = "SELECT a.\"to\", max(a.value - b.value) AS most FROM token__transfer a
        JOIN token__transfer b ON b._seq = a._seq + 1 WHERE a.log_index < 20 AND b.log_index < 21 GROUP BY 1";
    let fewer = slots.replace("510007", "70001");
    let entities = [("slots", "['slot', 'address']", slots), ("fewer", "['slot']", &fewer), ("pairs", "['to']", pairs)];
    let nest = || entities.iter().fold(NestFiles::token(), |nest, (name, key, sql)| nest.entity(name, key, sql));
    let compare = |rig: &mut Rig| entities.iter().for_each(|(name, _, sql)| assert_equal(&mut rig.db, name, sql));
    rig.db.mount("t", &nest());
    compare(&mut rig);
    assert_eq!(rig.db.run("SELECT count(*), max(n) FROM t.slots"), "510007|2");
    rig.db.run(&nest().file("views/v.sql", "CREATE VIEW v AS TABLE slots").migrate("t", ""));
    for depth in 1..4 {
        rig.mine(2, 100);
        rig.db.wait("t");
        rig.chain.reorg(depth, &(0..4).map(|_| rig.workload.transfers(TOKEN, 60)).collect::<Vec<_>>());
    }
    compare(&mut rig);
    rig.cluster.crash();
    rig.mine(2, 100);
    rig.reconnect();
    compare(&mut rig);
    // By now the checkpoints have been copied into memory.
    rig.mine(20, 100);
    compare(&mut rig);
}
