//! Mounting and unmounting, and what a mount's tables and views may and may not do.

use nuthatch_devchain::Log;
use nuthatch_devchain::workload::{TRANSFER, account};

use super::*;

#[test]
fn the_library_must_be_preloaded() {
    let cluster = Cluster::start("shared_preload_libraries = ''");
    cluster
        .connect("postgres")
        .fails("CREATE EXTENSION nuthatch", "ALTER SYSTEM SET shared_preload_libraries = 'nuthatch';");
}

#[test]
fn a_mount_lives_and_dies_with_its_transaction_and_keeps_its_data() {
    let mut rig = Rig::indexed(Behaviour::default());
    let (db, nest) = (&mut rig.db, NestFiles::token());
    let nid = db.mount("t", &nest);
    db.fails(&nest.clone().toml("# edited").mount("t"), "already mounted");
    db.fails(&nest.mount("public"), "schema \"public\" already exists");
    db.fails(&format!("BEGIN; {}; CALL nuthatch.wait('u')", nest.mount("u")), "not committed");
    assert_eq!(
        db.run("ROLLBACK; SELECT alias, state, indexed_block, sealed_block, progress FROM nuthatch.status"),
        "t|following|100|90|100"
    );
    for write in [
        "INSERT INTO t.token__transfer (value) VALUES (1)",
        "UPDATE t.token__transfer SET value = 1",
        "DELETE FROM t.token__transfer",
    ] {
        db.fails(write, "cannot change a table of a mount");
    }
    db.fails("TRUNCATE t.token__transfer", "cannot truncate");

    db.run("CREATE VIEW mine AS SELECT * FROM t.token__transfer");
    db.fails("SELECT nuthatch.unmount('t')", "view public.mine depends on");
    db.run("SELECT nuthatch.unmount('t', cascade => true)");
    db.until("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'nuthatch cursor'", "0");
    rig.endpoint.behave(|behaviour| behaviour.pruned_below = 90);
    db.run(&format!("SELECT nuthatch.mount('again', '{nid}', tenant => 'acme')"));
    db.run("CALL nuthatch.wait('again', tenant => 'acme', timeout => '30 s')");
    assert_eq!(db.run("SELECT count(*) FROM acme__again.token__transfer"), "1000");
    db.run("SELECT nuthatch.unmount('again', tenant => 'acme'), nuthatch.prune(), nuthatch.remove_chain('dev')");
    assert_eq!(
        db.run("SELECT (SELECT count(*) FROM nuthatch.segment_file) + (SELECT count(*) FROM nuthatch.hot)"),
        "0"
    );
}

#[test]
fn pausing_and_restarting_lose_nothing() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.db.run("SELECT nuthatch.pause()");
    rig.mine(3_000, 1);
    rig.db.notices();
    assert_eq!(rig.db.run("SELECT count(*), nuthatch.ready() FROM t.token__transfer"), "1000|f");
    assert_eq!(rig.db.notices().lines().next(), Some("WARNING: mount \"t\" is paused, and is indexed to block 100"));
    rig.db.fails("CALL nuthatch.wait('t')", "is paused");
    rig.endpoint.behave(|b| (b.latency, b.max_range) = (std::time::Duration::from_millis(100), Some(100)));
    rig.db.run("SELECT nuthatch.resume('dev')");
    rig.check("t");
    assert!(rig.db.notices().contains("rows/s, ETA"));
    rig.cluster.control("restart");
    rig.mine(5, 1);
    rig.cluster.db().until("SELECT state, indexed_block FROM nuthatch.status", "following|3105");
}

#[test]
fn every_type_is_stored_and_no_log_stops_the_cursor() {
    let event = "All(string indexed tag, int24 tick, uint32 at, int256 low, uint256 high, bool ok, bytes4 id, bytes blob, string note, (address,uint8[]) pair)";
    let (low, high) = (alloy_primitives::I256::MIN.to_string(), U256::MAX.to_string());
    let good = Log::event(
        TOKEN,
        event,
        &[
            "x",
            "-5",
            "4294967295",
            &low,
            &high,
            "true",
            "0x01020304",
            "0x",
            "aXb",
            &format!("({}, [1, 2])", account(1)),
        ],
    );
    let hostile =
        Log { data: good.data.iter().map(|&byte| if byte == b'X' { 0 } else { byte }).collect(), ..good.clone() };
    let mut rig = Rig::new(Behaviour::default());
    rig.chain.mine(&[
        hostile,
        Log { data: vec![1; 40], ..good.clone() },
        Log { topics: good.topics[..1].to_vec(), ..good.clone() },
        Log { log_index: Some(1 << 32), ..good },
    ]);
    rig.db.mount(
        "n",
        &NestFiles::dev().contract("c", TOKEN, &[&event.replace("(address,uint8[])", "(address who, uint8[] ns)")]),
    );
    rig.db.wait("n");
    assert_eq!(
        rig.db
            .run("SELECT tag_hash, tick, at, low, high, ok, id, blob, nuthatch.string_bytes(note), pair FROM n.c__all"),
        format!(
            r#"{}|-5|4294967295|{low}|{high}|t|0x01020304|0x|\x610062|{{"ns": ["1", "2"], "who": "{:#x}"}}"#,
            alloy_primitives::keccak256("x"),
            account(1)
        )
    );
    let columns = "SELECT string_agg(attname || ' ' || atttypid::regtype, ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = 'n.c__all'::regclass AND attnum > 0";
    assert_eq!(
        rig.db.run(columns),
        "block_number bigint, block_timestamp bigint, _seq bigint, block_time timestamp with time zone, tx_index integer, log_index integer, \
        block_hash text, tx_hash text, address text, tag_hash text, tick integer, at bigint, low numeric, high numeric, ok boolean, id text, \
        blob text, note text, pair jsonb"
    );
    assert_eq!(
        rig.db.run(
            "SELECT table_name, jsonb_array_length(topics), left(reason, 19) FROM nuthatch.undecoded ORDER BY tx_index"
        ),
        "c__all|2|the data is shorter\nc__all|1|the log has 1 topic\nc__all|2|transaction index 3"
    );
}

#[test]
fn a_log_makes_one_row_under_the_first_alias_that_decodes_it() {
    let nft = "Transfer(address indexed from, address indexed to, uint256 indexed id)";
    let mut rig = Rig::new(Behaviour::default());
    let values = [&account(1).to_string()[..], &account(2).to_string(), "9"];
    for _ in 0..4 {
        rig.chain.mine(&[TRANSFER, nft].map(|event| Log::event(TOKEN, event, &values)));
    }
    let nest = NestFiles::dev()
        .contract("late", TOKEN, &[TRANSFER])
        .toml("start_block = 4")
        .contract("nft", TOKEN, &[nft])
        .contract("old", TOKEN, &[TRANSFER]);
    rig.db.mount("n", &nest);
    rig.db.wait("n");
    let counts = ["n.late__transfer", "n.nft__transfer", "n.old__transfer", "nuthatch.undecoded"]
        .map(|table| rig.db.run(&format!("SELECT count(*) FROM {table}")));
    assert_eq!(counts, ["1", "4", "3", "0"]);
}

#[test]
fn views_are_fenced_and_a_bad_one_is_placed() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.db.run("CREATE TABLE secret (x text); GRANT ALL ON secret TO PUBLIC; CREATE FUNCTION f() RETURNS int IMMUTABLE RETURN 1");
    let with_view = |sql: &str| {
        NestFiles::token().file(
            "views/10-a.sql",
            &format!("\u{feff}-- é\r\nCREATE VIEW a AS SELECT * FROM token__transfer;\r\n\r\n-- next\r\n{sql}"),
        )
    };
    let refused = [
        ("CREATE VIEW b AS\nSELECT nope FROM a", "line 6: column \"nope\" does not exist"),
        ("CREATE VIEW b AS\n\nSELEC 1", "line 7: syntax error"),
        ("DROP TABLE public.secret", "line 5: only CREATE VIEW"),
        ("CREATE VIEW public.b AS SELECT 1", "line 5: a view cannot be"),
        ("CREATE VIEW b AS SELECT pg_read_file('PG_VERSION')", "function \"pg_read_file\""),
        ("CREATE VIEW b AS SELECT * FROM current_setting('port')", "function \"current_setting\""),
        ("CREATE VIEW b AS SELECT (SELECT query_to_xml('SELECT 1', true, true, ''))", "function \"query_to_xml\""),
        ("CREATE VIEW b AS SELECT 1 FROM a WHERE value = public.f()", "function \"f\""),
        ("CREATE VIEW b AS WITH s AS (SELECT * FROM public.secret) SELECT * FROM s", "relation \"secret\""),
        ("CREATE VIEW b AS SELECT rolname FROM pg_authid", "relation \"pg_authid\""),
        ("CREATE VIEW b AS SELECT 1 FROM nuthatch.chain", "relation \"chain\""),
        ("CREATE VIEW b AS SELECT 10::regrole::text", "cannot use"),
        ("CREATE VIEW b AS SELECT to_json(r) FROM json_to_record('{}') AS r (a regclass)", "type regclass"),
        ("CREATE VIEW b AS SELECT current_user::text", "the session's user"),
    ];
    for (sql, expected) in refused {
        rig.db.fails(&with_view(sql).mount("v"), "views/10-a.sql, line");
        rig.db.fails(&with_view(sql).mount("v"), expected);
    }
    let daily = "CREATE VIEW b AS SELECT date_trunc('day', block_time) AS day, to_char(sum(value) / 1e18, '9.9') || 'x' AS v, rank() OVER (ORDER BY count(*)), \
        jsonb_agg(DISTINCT address) AS j, avg(log_index) AS m FROM a WHERE block_time < now() - interval '1 day' GROUP BY 1;";
    rig.db.mount("v", &with_view(daily));
    assert_eq!(rig.db.run("SELECT rank, m::float8 FROM v.b"), "1|4.5");
    rig.db.fails(&NestFiles::token().toml("[[alerts]]\nurl = 'x'").mount("w"), "section [alerts] is not supported");
}

#[test]
fn an_admin_can_mount_but_not_read_the_server_or_its_keys() {
    let mut rig = Rig::indexed(Behaviour::default());
    let db = &mut rig.db;
    db.run("CREATE ROLE ops IN ROLE nuthatch_admin; CREATE ROLE analyst; SET ROLE ops");
    db.mount("mine", &NestFiles::token());
    db.run("GRANT USAGE ON SCHEMA mine TO analyst; GRANT SELECT ON mine.token__transfer TO analyst");
    db.fails("SELECT nuthatch.mount('x', '/etc')", "permission denied to read a nest");
    db.fails("SELECT rpc_urls FROM nuthatch.chain", "permission denied");
    db.fails(
        &NestFiles::on("base", 8453)
            .toml("rpc_urls = ['http://127.0.0.1:1']")
            .contract("c", TOKEN, &[TRANSFER])
            .mount("x"),
        "nuthatch.add_chain('base'",
    );
    assert_eq!(
        db.run("RESET ROLE; SET ROLE analyst; SELECT count(*) FROM mine.token__transfer WHERE address <> '0xAB'"),
        "1000"
    );
    for sql in ["SELECT count(*) FROM t.token__transfer", "SELECT nuthatch.pause()", "SELECT * FROM nuthatch.status"] {
        db.fails(sql, "permission denied");
    }
}
