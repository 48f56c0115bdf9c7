//! Moving a mount to another nest, and adopting history.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nuthatch_devchain::workload::{TRANSFER, account};

use super::*;

const TOTALS: &str = "CREATE VIEW totals AS SELECT \"to\" AS addr, sum(value) AS total FROM token__transfer GROUP BY 1";

fn with_views(sql: &str) -> NestFiles {
    NestFiles::token().file("views/all.sql", sql)
}

/// The addresses that `eth_getLogs` has been asked about for blocks below the tip's, since this was last called.
fn history_fetched(rig: &Rig) -> Vec<String> {
    let asked = rig.endpoint.take_traffic().asked_from.into_iter();
    asked.filter(|(_, from)| *from < 50).map(|(address, _)| format!("{address:#x}")).collect()
}

#[test]
fn a_view_edit_is_done_at_commit_and_keeps_what_users_built() {
    let mut rig = Rig::new(Behaviour::default());
    rig.mine(100, 10);
    let old = rig.db.mount("t", &with_views(TOTALS));
    rig.check("t");
    rig.db.run("CREATE VIEW mine AS SELECT addr, total FROM t.totals; CREATE ROLE bi; GRANT USAGE ON SCHEMA t TO bi; GRANT SELECT ON t.totals TO bi");
    let data = rig.db.run("SELECT data_id FROM nuthatch.status");
    history_fetched(&rig);

    let next = with_views(
        "CREATE VIEW first AS SELECT * FROM t.token__transfer WHERE block_number = 1;
        CREATE VIEW totals AS SELECT count(*) AS n, \"to\" AS addr, sum(value) AS total FROM first GROUP BY 2",
    )
    .toml("# a comment");
    let plan = "keep|token__transfer|f|unchanged\nkeep|first|f|added\nkeep|totals|f|redefined";
    assert_eq!(rig.db.run(&next.migrate("t", ", dry_run => true")), plan);
    assert_eq!(
        rig.db.run("SELECT nid, next_nid, (SELECT count(*) FROM nuthatch.nest) FROM nuthatch.status"),
        format!("{old}|NULL|1")
    );
    assert_eq!(rig.db.run(&next.migrate("t", "")), plan);
    assert_eq!(rig.db.run(&format!("SELECT nid <> '{old}', data_id FROM nuthatch.status")), format!("t|{data}"));
    assert_eq!(rig.db.run("SELECT count(*) FROM mine; SET ROLE bi; SELECT sum(n) FROM t.totals; RESET ROLE"), "10\n10");
    assert_eq!(rig.db.run("SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'nuthatch_next%'"), "0");
    assert_eq!(rig.db.run(&next.migrate("t", "")), "keep|t|f|it shows this nest already");
    rig.check("t");
    assert_eq!(history_fetched(&rig), [""; 0]);

    // The old nest is still known, and going back loses what the new one added.
    rig.db.fails(
        &format!("SELECT nuthatch.migrate('t', '{old}')"),
        "would break totals (column \"n\" is removed), first (the view is removed)",
    );
    rig.db.run(&format!("SELECT nuthatch.migrate('t', '{old}', dry_run => true)"));
    assert!(rig.db.notices().contains("view public.mine depends on view totals"));
    let back = format!("SELECT nuthatch.migrate('t', '{old}', allow_breaking => true)");
    rig.db.fails(&back, "view public.mine depends on view totals");
    rig.db.run(&format!("DROP VIEW mine; {back}"));
    assert_eq!(rig.db.run("SET ROLE bi; SELECT count(*) > 900 FROM t.totals; RESET ROLE"), "t");
}

#[test]
fn grants_stay_as_their_grantors_left_them() {
    let mut rig = Rig::new(Behaviour::default());
    rig.db.mount("t", &with_views("CREATE VIEW v AS SELECT 1 AS a, 2 AS b"));
    rig.db.run("CREATE VIEW t.mine AS SELECT 1; GRANT SELECT ON t.token__transfer TO PUBLIC; REVOKE SELECT ON t.v FROM nuthatch_reader");
    rig.db.run("CREATE ROLE acme; CREATE ROLE bi; SET ROLE nuthatch_admin; GRANT SELECT ON t.v TO acme; GRANT SELECT (a), SELECT (b) ON t.v TO bi");
    rig.db.run(&with_views("CREATE VIEW v AS SELECT 1 AS a").migrate("t", ", allow_breaking => true"));
    let rights = "SELECT has_table_privilege('acme', 't.token__transfer', 'SELECT'), has_table_privilege('nuthatch_reader', 't.v', 'SELECT'),
        has_column_privilege('bi', 't.v', 'a', 'SELECT'), has_table_privilege('acme', 't.v', 'SELECT')";
    assert_eq!(rig.db.run(rights), "t|f|t|t");
    assert_eq!(rig.db.run(&format!("REVOKE SELECT ON t.v FROM acme; {rights}")), "t|f|t|f");
}

#[test]
fn an_added_contract_is_fetched_alone_while_readers_see_no_gap() {
    let mut rig = Rig::new(Behaviour {
        latency: std::time::Duration::from_millis(15),
        max_range: Some(10),
        ..Behaviour::default()
    });
    let other = account(1);
    for _ in 0..100 {
        rig.chain.mine(&[rig.workload.transfers(TOKEN, 10), rig.workload.transfers(other, 2)].concat());
    }
    rig.db.mount("t", &with_views(TOTALS));
    rig.check("t");
    history_fetched(&rig);
    let (is_done, mut reader) = (AtomicBool::new(false), rig.cluster.db());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            reader.run("PREPARE q AS SELECT count(*), (SELECT count(*) > 0 FROM t.totals) FROM t.token__transfer");
            while !is_done.load(Relaxed) {
                assert_eq!(reader.run("EXECUTE q"), "1000|t");
            }
        });
        let next = with_views(TOTALS).contract("other", other, &[TRANSFER]);
        let outcome = rig.db.try_rows(&format!(
            "BEGIN; {}; SELECT next_nid IS NOT NULL FROM nuthatch.status; COMMIT",
            next.migrate("t", "")
        ));
        let waited = rig.db.try_rows("CALL nuthatch.wait('t', timeout => '60 s')");
        is_done.store(true, Relaxed);
        assert_eq!(
            outcome.unwrap(),
            [
                "keep|token__transfer|f|unchanged",
                "index|other__transfer|f|fetched from the chain",
                "keep|totals|f|unchanged",
                "t"
            ]
        );
        waited.unwrap();
    });
    assert_same(&stored(&mut rig.db, "t.other__transfer", "value"), &canonical(&rig.chain, other));
    assert_eq!(history_fetched(&rig), [format!("{other:#x}")]);
}

#[test]
fn columns_are_added_in_place_and_removed_only_on_request() {
    let mut rig = Rig::new(Behaviour::default());
    rig.mine(60, 10);
    let bare = NestFiles::dev()
        .toml("block_timestamps = false")
        .contract("token", TOKEN, &[TRANSFER])
        .file("views/all.sql", TOTALS);
    rig.db.mount("t", &bare);
    rig.check("t");
    rig.db.run("CREATE VIEW mine AS SELECT value FROM t.token__transfer; PREPARE q AS SELECT sum(log_index) FROM t.token__transfer");
    let (before, mut old) = (rig.db.run("EXECUTE q"), rig.cluster.db());
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");

    assert!(rig.db.run(&with_views(TOTALS).migrate("t", "")).starts_with("index|token__transfer|f"));
    rig.check("t");
    assert_eq!(rig.db.run("EXECUTE q"), before);
    assert_eq!(rig.db.run("SELECT count(block_time), (SELECT count(*) FROM mine) FROM t.token__transfer"), "600|600");
    old.fails("SELECT sum(log_index) FROM t.token__transfer", "migrated after this transaction began");

    rig.db.fails(&bare.migrate("t", ""), "column \"block_timestamp\" is removed; column \"block_time\" is removed");
    assert!(rig.db.run(&bare.migrate("t", ", allow_breaking => true")).starts_with("adopt|token__transfer|t"));
    rig.check("t");
    assert_eq!(
        rig.db.run("SELECT count(DISTINCT t::text), (SELECT count(*) FROM mine) FROM t.token__transfer t"),
        "600|600"
    );

    let renamed = NestFiles::dev().toml("block_timestamps = false").contract("coin", TOKEN, &[TRANSFER]);
    rig.db.mount("u", &renamed);
    let plan = rig.db.run(&renamed.migrate("t", ", dry_run => true"));
    assert!(
        plan.starts_with("merge|coin__transfer|f") && plan.contains("token__transfer|t|the table is removed"),
        "{plan}"
    );
}

#[test]
fn history_is_adopted_as_far_as_it_is_readable() {
    let mut rig = Rig::indexed(Behaviour::default());
    let hashes = rig.db.run("SELECT hash FROM nuthatch.segments ORDER BY first_block");
    rig.db.run("SELECT nuthatch.unmount('t')");
    rig.db.run("UPDATE nuthatch.segment_file SET bytes = 'x' WHERE hash = (SELECT hash FROM nuthatch.segment WHERE first_block = 61)");
    history_fetched(&rig);
    rig.db.mount("t", &with_views(TOTALS));
    rig.check("t");
    assert_eq!(history_fetched(&rig), [""; 0]);
    assert_eq!(rig.db.run("SELECT * FROM nuthatch.verify('t')"), "");
    assert_eq!(rig.db.run("SELECT hash FROM nuthatch.segments ORDER BY first_block"), hashes);
}

#[test]
fn a_nest_whose_stored_files_have_changed_is_not_indexed() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.db.run("UPDATE nuthatch.nest_file SET content = replace(encode(content, 'escape'), 'value', 'wad')::bytea WHERE path LIKE 'abis%'");
    rig.cluster.control("restart");
    rig.cluster.db().until(
        "SELECT state, last_error LIKE 'the stored files and their decoders give NID%' FROM nuthatch.status",
        "quarantined|t",
    );
}
