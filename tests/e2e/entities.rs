//! Entities: what they accept, their faults and their edits.

mod generated;
mod state;

use nuthatch_devchain::Log;
use nuthatch_devchain::workload::account;

use super::*;

const RECEIVED: &str = "SELECT \"to\" AS addr, sum(value) AS total FROM token__transfer GROUP BY 1";

/// Waits for the mount `t`, and compares one of its entities with a query over its tables.
#[track_caller]
fn assert_equal(db: &mut Db, entity: &str, sql: &str) {
    db.wait("t");
    let digest = |rows| format!("SET search_path = t; SELECT count(*), sum(hashtext(r::text)) FROM ({rows}) r");
    assert_eq!(db.run(&digest(&*format!("TABLE {entity}"))), db.run(&digest(sql)), "{entity}");
}

#[test]
fn what_cannot_be_kept_right_is_refused_by_name() {
    let mut rig = Rig::new(Behaviour::default());
    for (select, construct) in [
        ("now() AS a", "now()"),
        ("sum(value::float8) AS a", "float8(numeric)"),
        ("rank() OVER () AS a", "a window function"),
        ("string_agg(tx_hash, '') AS a", "the aggregate string_agg()"),
        ("max(value::text) AS a", "the order of JSON, or of text without COLLATE"),
        ("date_trunc('day', block_time, 'Asia/Tokyo') AS a", "date_trunc(text, timestamp with time zone, text)"),
        ("repeat('x', 2000) AS a", "a constant of more than 1024 bytes"),
        (
            "DISTINCT ON (1) 1 AS a FROM token__transfer ORDER BY 1, \"to\" USING ~>~) UNION ALL (SELECT 1",
            "ORDER BY with the operator ~>~",
        ),
        (
            "DISTINCT ON (1) 1 AS a FROM token__transfer ORDER BY 1, \"to\" COLLATE \"C\", value::text) UNION ALL (SELECT 1",
            "the order of JSON",
        ),
        ("value + 'NaN' AS a", "NaN or infinity"),
        (
            "(SELECT sum(value) FROM token__transfer WHERE \"to\" = t.address) AS a",
            "a subquery that refers to the query around it",
        ),
        ("(SELECT value FROM token__transfer LIMIT 1) AS a", "a subquery other than"),
        ("1 AS a FROM token__transfer FULL JOIN token__transfer u USING (_seq) UNION ALL SELECT 1", "FULL JOIN"),
    ] {
        let mount =
            NestFiles::token().entity("e", "['a']", &format!("(SELECT {select} FROM token__transfer t)")).mount("t");
        rig.db.fails(
            &mount,
            &format!("entities/e.sql: cannot maintain entity \"e\" incrementally, because it uses {construct}"),
        );
        rig.db.fails(&mount, "plain view");
    }
    for (key, sql, problem) in [
        ("['b']", "SELECT 1 AS a", "the key of \"e\" has \"b\""),
        ("['a']", "SELECT * FROM e", "reads itself"),
        ("['a']", "SELECT 1 AS a\nFROM missing", "entities/e.sql, line 2"),
        ("['a']", "SELECT rolname AS a FROM pg_authid", "cannot use relation \"pg_authid\""),
    ] {
        rig.db.fails(&NestFiles::token().entity("e", key, sql).mount("t"), problem);
    }
}

#[test]
fn a_fault_quarantines_its_nest_alone_and_names_the_row() {
    let mut rig = Rig::indexed(Behaviour::default());
    let cases = [
        (
            "['b']",
            "SELECT block_number AS b FROM token__transfer WHERE block_number > 100",
            "Key (b)=(101) already exists",
        ),
        (
            "['b']",
            "SELECT nullif(block_number, 101) AS b FROM token__transfer WHERE log_index = 0",
            "Failing row contains (null)",
        ),
        (
            "['b']\nmax_rows = 100",
            "SELECT DISTINCT block_number AS b FROM token__transfer",
            "the row (101) takes it past its max_rows of 100",
        ),
        (
            "['b']",
            "SELECT sum(1 / (block_number - 101)) AS b FROM token__transfer",
            "division by zero for the row (101)",
        ),
    ];
    for (i, (key, sql, _)) in cases.iter().enumerate() {
        rig.db.mount(&format!("m{i}"), &NestFiles::token().entity("e", key, sql));
        rig.db.wait(&format!("m{i}"));
    }
    rig.mine(1, 2);
    rig.check("t");
    for (i, (.., fault)) in cases.iter().enumerate() {
        rig.db.until(&format!("SELECT state FROM nuthatch.status WHERE alias = 'm{i}'"), "quarantined");
        rig.db.fails(&format!("TABLE m{i}.e"), fault);
    }
    assert_eq!(rig.db.run("SET nuthatch.allow_stale = on; SELECT count(*), max(b) FROM m2.e; SELECT count(*) FROM m2.token__transfer; RESET ALL"), "100|100\n1000");
    rig.db.run(&NestFiles::token().entity("e", "['b']", cases[2].1).migrate("m2", ""));
    rig.db.wait("m2");
    assert_eq!(rig.db.run("SELECT count(*) FROM m2.e"), "101");
}

#[test]
fn a_write_that_an_outage_undoes_is_made_again() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.db
        .run(&NestFiles::token().entity("a", "['addr']", RECEIVED).entity("b", "['addr']", RECEIVED).migrate("t", ""));
    rig.db.wait("t");
    rig.db.run(
        "CREATE SEQUENCE tries; GRANT ALL ON tries TO PUBLIC;
        CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN IF nextval('public.tries') = 1 THEN RAISE connection_failure; END IF; RETURN NULL; END $$;
        CREATE TRIGGER once AFTER INSERT ON t.b EXECUTE FUNCTION fail_once()",
    );
    rig.mine(1, 10);
    rig.db.until("SELECT is_called FROM tries", "t");
    rig.mine(1, 10);
    assert_equal(&mut rig.db, "a", RECEIVED);
    assert_equal(&mut rig.db, "b", RECEIVED);
}

#[test]
fn an_entity_too_wide_to_plan_is_refused_at_once() {
    let mut rig = Rig::new(Behaviour::default());
    let list = |each: &str| (0..1000).map(|i| format!("{each}{i}")).collect::<Vec<_>>().join(", ");
    let sql = format!("WITH c AS (SELECT {}) SELECT 1 AS k FROM {}", list("1 a"), list("c t"));
    rig.db.fails(&NestFiles::token().entity("e", "['k']", &sql).mount("t"), "more operators or columns");
}

#[test]
fn an_edit_recomputes_the_entity_and_its_dependents_from_stored_rows() {
    let mut rig = Rig::indexed(Behaviour::default());
    let nest = |received: &str| {
        let nest =
            NestFiles::token().entity("blocks", "['b']", "SELECT DISTINCT block_number AS b FROM token__transfer");
        nest.entity("received", "['addr']", received).entity(
            "rich",
            "['n']",
            "SELECT count(*) AS n FROM received WHERE total > 0",
        )
    };
    rig.db.run(&nest(RECEIVED).migrate("t", ""));
    rig.db.wait("t");
    rig.db.run("CREATE INDEX by_total ON t.received (total); CREATE VIEW mine AS SELECT addr, total FROM t.received");
    let untouched = rig.db.run("SELECT xmin FROM t.blocks ORDER BY b");
    rig.endpoint.take_traffic();

    let mut old = rig.cluster.db();
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    let edited = "SELECT count(*) AS n, \"to\" AS addr, sum(value) AS total FROM token__transfer WHERE block_number = 7 GROUP BY 2";
    assert_eq!(
        rig.db.run(&nest(edited).migrate("t", "")),
        "keep|token__transfer|f|unchanged\nkeep|blocks|f|unchanged\nindex|received|f|computed from stored rows\nindex|rich|f|computed from stored rows"
    );
    rig.db.wait("t");
    assert!(rig.endpoint.traffic().asked_from.values().all(|&from| from > 80));
    assert_eq!(rig.db.run("SELECT xmin FROM t.blocks ORDER BY b"), untouched);
    assert_eq!(
        rig.db
            .run("SELECT count(*), (TABLE t.rich), (SELECT sum(n) FROM t.received), 't.by_total'::regclass FROM mine"),
        "10|10|10|t.by_total"
    );

    assert_eq!(old.run("SELECT n > 900 FROM t.rich"), "t");
    old.fails("SELECT sum(n) FROM t.received", "migrated after this transaction began");
    drop(old);

    let holder: Address = rig.db.run("SELECT min(addr) FROM mine").parse().unwrap();
    assert_eq!(rig.db.run(&format!("SELECT count(*) FROM mine WHERE addr = '{holder}'")), "1");
    let plan =
        rig.db.run(&format!("SET enable_seqscan = off; EXPLAIN SELECT * FROM t.received WHERE addr = '{holder}'"));
    assert!(plan.contains("received_pkey"), "{plan}");

    // The cursor does not wait for a lock on an entity, and its mount waits as a whole.
    let mut locker = rig.cluster.db();
    locker.run("BEGIN; LOCK t.blocks IN SHARE MODE");
    rig.db.mount("u", &NestFiles::token());
    rig.mine(3, 1);
    rig.check("u");
    assert_eq!(rig.db.run("SELECT max(block_number), (SELECT max(b) FROM t.blocks) FROM t.token__transfer"), "100|100");
    locker.run("COMMIT");
    rig.db.until("SELECT max(b) FROM t.blocks", "103");
}

#[test]
fn the_elements_of_arrays_are_those_that_postgres_gives() {
    let mut rig = Rig::new(Behaviour::default());
    let event = "E(uint256[] ids, (address,bool,string)[] orders, uint8[][] grid)";
    let sql = "SELECT _seq, n, id::numeric, o, g FROM c__e, ROWS FROM (jsonb_array_elements_text(ids),
        jsonb_array_elements_text(orders), jsonb_array_elements_text(grid)) WITH ORDINALITY AS e (id, o, g, n)";
    rig.db.mount("t", &NestFiles::dev().contract("c", TOKEN, &[event]).entity("items", "['_seq', 'n']", sql));
    let orders = format!("[({TOKEN}, true, \"é, \\\t\u{1}\"), ({TOKEN}, false, \"\")]");
    let logs = [["[1, 2, 3]", &orders, "[[1, 2], []]"], ["[]", "[]", "[]"], ["[]", &orders, "[[7]]"]];
    let logs = logs.map(|values| Log::event(TOKEN, event, &values));
    rig.chain.mine(&logs);
    rig.chain.mine(&logs);
    assert_equal(&mut rig.db, "items", sql);
    rig.chain.reorg(1, &[logs[2..].to_vec(), Vec::new()]);
    assert_equal(&mut rig.db, "items", sql);
    assert_eq!(rig.db.run("SELECT count(*), min(g COLLATE \"C\") FROM items"), "7|[\"1\", \"2\"]");
}

/// Either log would take gigabytes if all its rows were made at once.
#[test]
fn a_log_that_multiplies_into_many_rows_takes_little_memory() {
    let mut rig = Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.cursor_memory = 200MB");
    let event = "E(bytes data, uint256[] ids)";
    let ids = format!("{:?}", (0..10_000).collect::<Vec<_>>());
    rig.chain.mine(&[Log::event(TOKEN, event, &[&"ab".repeat(100_000), &ids])]);
    let nest = |sql| NestFiles::dev().contract("c", TOKEN, &[event]).entity("e", "['n']", sql);
    let wide = "SELECT count(*) FILTER (WHERE data <> id) AS n FROM c__e, jsonb_array_elements_text(ids) id";
    rig.db.mount("t", &nest(wide));
    rig.db.wait("t");
    assert_eq!(rig.db.run("TABLE t.e"), "10000");

    let joined = "SELECT count(*) FILTER (WHERE data <> id) AS n FROM c__e
        JOIN (SELECT _seq, id FROM c__e, jsonb_array_elements_text(ids) id) AS ids USING (_seq)";
    rig.db.mount("u", &nest(joined));
    rig.db.fails("CALL nuthatch.wait('u')", "one block changes more than the 256 MB");
    let peak_kb = rig.worker_peak_kb();
    assert!(peak_kb < 1 << 20, "{peak_kb} kB");
}

/// Operators after a sum run on dbsp's thread, whose stack Postgres cannot check.
#[test]
fn the_longest_chain_of_operators_fits_a_stack() {
    let mut rig = Rig::indexed(Behaviour::default());
    let chain = |length: usize| {
        let links =
            (0..length).map(|i| format!(", c{} AS (SELECT addr, total + 1 AS total FROM c{i} WHERE total > 0)", i + 1));
        format!("WITH c0 AS ({RECEIVED}){} TABLE c{length}", links.collect::<String>())
    };
    let migrate = |length| NestFiles::token().entity("e", "['addr']", &chain(length)).migrate("t", "");
    let longest = (1..=10).rev().map(|n| 99 * n).find(|&length| rig.db.try_rows(&migrate(length)).is_ok()).unwrap();
    assert_equal(&mut rig.db, "e", &RECEIVED.replace("sum(value)", &format!("sum(value) + {longest}")));
}

/// A circuit packs text that is lower-case hex, which must not make it equal to any other.
#[test]
fn keys_that_look_like_hex_stay_apart() {
    let mut rig = Rig::new(Behaviour::default());
    let long = ["ab".repeat(32), "ab".repeat(33)].map(|digits| format!("0x{digits}"));
    let notes = ["0x", "0xa", "0xab", "0xAB", "0Xab", "0x0xab", "0xab ", "ab", "0xé", "", &long[0], &long[1]];
    let event = "E(string note)";
    rig.chain.mine(&notes.map(|note| Log::event(TOKEN, event, &[&format!("\"{note}\"")])));
    let counts = "SELECT note, count(*) AS n FROM c__e GROUP BY 1";
    rig.db.mount("t", &NestFiles::dev().contract("c", TOKEN, &[event]).entity("counts", "['note']", counts));
    rig.db.wait("t");
    let (mut found, mut expected) = (rig.db.rows("SELECT note FROM t.counts WHERE n = 1"), notes);
    found.sort();
    expected.sort();
    assert_eq!(found, expected);
}
