//! Deep reorgs, damage, copies and standbys.

use super::*;

#[test]
fn a_reorg_below_the_sealed_height_fails_until_rewound() {
    let mut rig = Rig::indexed(Behaviour::default());
    let branch: Vec<_> = (0..55).map(|_| rig.workload.transfers(TOKEN, 7)).collect();
    rig.chain.reorg(50, &branch);
    rig.db.fails("CALL nuthatch.wait('t', timeout => '30 s')", "nuthatch.rewind('dev'");
    rig.db.fails("SELECT count(*) FROM t.token__transfer", "is failed");
    rig.db.run("SELECT nuthatch.rewind('dev', 50)");
    rig.check("t");
    assert_eq!(rig.db.run("SELECT first_block, last_block FROM nuthatch.segments ORDER BY 1"), "1|30\n31|65");
}

#[test]
fn damage_is_mended_or_reported_and_never_read() {
    let mut rig = Rig::indexed(Behaviour::default());
    let paths = rig.db.rows("SELECT path FROM nuthatch.segments ORDER BY first_block");
    let original = std::fs::read(&paths[1]).unwrap();
    assert!(original.starts_with(b"PAR1"));
    std::fs::remove_file(&paths[0]).unwrap();
    std::fs::write(&paths[1], [&original[..900], &[!original[900]], &original[901..]].concat()).unwrap();
    std::fs::write(&paths[2], "short").unwrap();
    rig.reconnect();
    rig.check("t");
    assert_eq!(std::fs::read(&paths[1]).unwrap(), original);
    assert_eq!(rig.db.run("SELECT * FROM nuthatch.verify('t')"), "");

    rig.db.run("UPDATE nuthatch.segment_file SET bytes = 'x' WHERE hash = (SELECT hash FROM nuthatch.segments WHERE first_block = 31)");
    std::fs::remove_file(&paths[1]).unwrap();
    rig.reconnect();
    rig.db.fails("SELECT * FROM t.token__transfer", "from block 31 on are damaged");
    assert_eq!(rig.db.run("SELECT first_block, last_block FROM nuthatch.verify('t')"), "31|60");
    let pruned = rig.chain.serve(Behaviour { forgets_below: 50, ..Behaviour::default() });
    let actions = format!("SELECT DISTINCT left(action, 4) FROM nuthatch.repair('t', rpc_url => '{}')", pruned.url);
    assert_eq!(rig.db.run(&actions), "kept");
    assert_eq!(rig.db.run("SELECT action FROM nuthatch.repair('t')"), "replaced");
    rig.check("t");

    rig.db.run("UPDATE nuthatch.hot SET bytes = 'x'");
    rig.db.fails("SELECT * FROM t.token__transfer", "from block 91 on are damaged");
    assert_eq!(rig.db.run("SELECT action FROM nuthatch.repair('t')"), "indexing again from here");
    rig.check("t");
}

#[test]
fn logs_that_a_pruned_node_left_out_are_found_by_another() {
    let mut rig = Rig::new(Behaviour { forgets_below: 20, ..Behaviour::default() });
    rig.mine(100, 10);
    rig.db.mount("t", &NestFiles::token());
    rig.db.wait("t");
    let honest = rig.chain.serve(Behaviour::default());
    let with_honest = |call: &str| format!("SELECT problem FROM nuthatch.{call}('t', rpc_url => '{}')", honest.url);
    assert_eq!(rig.db.run(&with_honest("verify")), "the 300 stored rows differ from the chain's 490");
    rig.db.run(&with_honest("repair"));
    rig.check("t");
    assert!(rig.db.run("SELECT action FROM nuthatch.repair('t')").starts_with("kept"));
    rig.check("t");
}

#[test]
fn a_seal_and_a_prune_are_invisible_to_an_open_snapshot() {
    let mut rig = Rig::indexed(Behaviour::default());
    let mut reader = rig.cluster.db();
    let before = reader
        .run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*), sum(value), max(\"to\") FROM t.token__transfer");
    rig.mine(100, 10);
    rig.check("t");
    rig.db.run("SELECT nuthatch.rewind('dev', 5), nuthatch.prune()");
    assert_eq!(reader.run("SELECT count(*), sum(value), max(\"to\") FROM t.token__transfer"), before);
}

#[test]
fn a_restored_copy_and_a_standby_have_all_history() {
    let mut rig = Rig::indexed(Behaviour::default());
    let standby = rig.cluster.standby();
    rig.mine(100, 10);
    rig.check("t");
    let expected = canonical(&rig.chain, TOKEN);

    rig.db.run("CREATE DATABASE copy");
    rig.cluster.run("pg_dump", &["--format=custom", "--file=dump"]);
    rig.cluster.run("pg_restore", &["--jobs=2", "--dbname=copy", "--exit-on-error", "dump"]);
    let mut copy = rig.cluster.connect("copy");
    assert_same(&stored(&mut copy, "t.token__transfer", "value"), &expected);
    assert_eq!(copy.run("SELECT state FROM nuthatch.status"), "paused");

    let mut replica = standby.connect("postgres");
    replica.until("SELECT state, indexed_block FROM nuthatch.status", "following|200");
    assert_same(&stored(&mut replica, "t.token__transfer", "value"), &expected);
    standby.control("promote");
    copy.run("SELECT nuthatch.resume()");
    rig.mine(5, 1);
    for db in [&mut replica, &mut copy] {
        db.until("SELECT count(*) FROM t.token__transfer", "2005");
    }
}
