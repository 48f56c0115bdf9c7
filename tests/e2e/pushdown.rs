//! What the scan does itself must give what Postgres gives on a heap copy.

use alloy_primitives::I256;
use fastrand::Rng;
use nuthatch_devchain::Log;
use nuthatch_devchain::workload::account;

use super::*;

const EVENT: &str =
    "E(address indexed who, int24 small, int64 mid, int256 big, uint256 amount, bool ok, string note, bytes blob)";

/// Mount `n` and schema `heap` have the same rows: in `a__e`, and in `b__e`, whose timestamps are NULL.
fn rig() -> Rig {
    let (mut rig, mut rng) = (Rig::new(Behaviour::default()), Rng::with_seed(1));
    for block in 0..300 {
        let mut log = || {
            let is_extreme = block % 100 < 20 && rng.u8(..4) == 0;
            let mut pick = |extremes: [String; 2], range: std::ops::Range<i64>| {
                if is_extreme { extremes[rng.usize(..2)].clone() } else { rng.i64(range).to_string() }
            };
            let numbers = [
                pick([-8_388_608, 8_388_607].map(|n| n.to_string()), -5..5),
                pick([i64::MIN, i64::MAX].map(|n| n.to_string()), -1000..1000),
                pick([I256::MIN, I256::MAX].map(|n| n.to_string()), -20_000..20_000),
                pick([U256::MAX, U256::from(10).pow(U256::from(38))].map(|n| n.to_string()), 0..1 << 62),
            ];
            let (who, note, blob) = (
                account(rng.u64(..6) + block / 100).to_string(),
                ["a", "B", "é"][rng.usize(..3)],
                ["0x", "0xab"][rng.usize(..2)],
            );
            Log::event(
                TOKEN,
                EVENT,
                &[&who, &numbers[0], &numbers[1], &numbers[2], &numbers[3], &rng.bool().to_string(), note, blob],
            )
        };
        rig.chain.mine(&(0..block % 13).map(|_| log()).collect::<Vec<_>>());
        rig.chain.mine_empty(if block < 290 { 3_000 } else { 0 });
        if block == 200 {
            rig.chain = rig.chain.without_log_timestamps();
        }
    }
    rig.db.mount("n", &NestFiles::dev().contract("a", TOKEN, &[EVENT]));
    rig.db.mount("lazy", &NestFiles::dev().toml("block_timestamps = 'lazy'").contract("b", TOKEN, &[EVENT]));
    rig.db.until("SELECT nuthatch.ready()", "t");
    rig.db.run(&format!(
        "CREATE VIEW n.b__e AS TABLE lazy.b__e; CREATE SCHEMA heap; CREATE TABLE heap.a__e AS TABLE n.a__e; CREATE TABLE heap.b__e AS TABLE n.b__e;
        CREATE TABLE mine AS SELECT * FROM (VALUES ('{:#x}', 3002), ('{:#x}', 6003), (NULL, NULL)) v (addr, block); ANALYZE",
        account(0), account(7)
    ));
    rig
}

/// Expands each `<name>` by one of its rules.
fn expand(rng: &mut Rng, template: &str, depth: u32) -> String {
    let Some((before, (name, after))) =
        template.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    else {
        return template.to_owned();
    };
    let who = format!("'{:#x}'", account(rng.u64(..9)));
    let (plain, nested): (&[&str], &[&str]) = match name {
        "who" => (&[&who, &who, "'nobody'", "'0x00'", "NULL"], &[]),
        "n" => (
            &[
                "0",
                "3",
                "-2",
                "450000",
                "1.5",
                "-0.5",
                "1e38",
                "-1e60",
                "1e5000",
                "9223372036854775807",
                "NULL::int",
                "'NaN'::numeric",
                "$1",
            ],
            &[],
        ),
        "op" => (&["=", "<>", "<", "<=", ">", ">="], &[]),
        "num" => (
            &["small", "mid", "big", "amount", "block_number", "block_timestamp", "log_index", "_seq"],
            &[
                "({num} + {num})",
                "(-{num})",
                "({num} * {n})",
                "({num} / 7)",
                "({num} % 1000)",
                "{num}::numeric",
                "coalesce({num}, 0)",
                "CASE WHEN {cond} THEN {num} END",
                "CASE WHEN {cond} THEN {num} ELSE {n} END",
            ],
        ),
        "time" => (
            &[
                "'2024-01-01'",
                "date '2023-12-25'",
                "timestamp '2024-02-02 02:00'",
                "now() - interval '1 day'",
                "'infinity'",
            ],
            &[],
        ),
        "cond" => (
            &[
                "ok",
                "who = {who}",
                "who <> {who}",
                "who IN ({who}, {who})",
                "who NOT IN ({who}, {who})",
                "note = 'a'",
                "note < 'b'",
                "blob = '0xab'",
                "block_time {op} {time}",
                "block_time IS NULL",
                "($1 = 4 OR mid = 1 / ($1 - 4))",
                "CASE WHEN current_setting('timezone') <> '' THEN ok ELSE mid > current_setting('timezone')::int END",
                "CASE WHEN (SELECT count(*) FROM mine) = 1 THEN block_number = (SELECT block FROM mine) ELSE ok END",
                "block_number BETWEEN 90000 AND 500000",
                "block_number {op} {n}",
            ],
            &[
                "{num} {op} {n}",
                "{n} {op} {num}",
                "{num} {op} {num}",
                "{num} IN ({n}, {n})",
                "{num} <> ALL (ARRAY[{n}])",
                "({cond} OR {cond})",
                "({cond} AND {cond})",
                "NOT ({cond})",
                "({cond}) IS NULL",
            ],
        ),
        "key" => (
            &[
                "who",
                "ok",
                "note",
                "blob",
                "small",
                "big",
                "address",
                "block_number / 100000",
                "date_trunc('day', block_time)",
                "block_time::date",
                "extract(hour FROM block_time)",
                "upper(note)",
                "round(big / 1e3, 1)",
                "current_date",
                "($1 + 0)",
                "$1",
                "CASE small WHEN log_index THEN 1 ELSE 0 END",
                "(CASE WHEN ok THEN 1::int2 ELSE 0::int2 END)::text",
                "CASE WHEN block_number >= 0 THEN 'x' WHEN mid > current_setting('timezone')::int THEN 'y' END",
            ],
            &["trunc({num}::numeric % 3)", "_seq % 3", "({cond})", "CASE WHEN {cond} THEN 'x' ELSE note END"],
        ),
        "agg" => (
            &[
                "count(*)",
                "count({num})",
                "sum({num})",
                "avg({num})",
                "min({num})",
                "max({num})",
                "max(block_time)",
                "min(who)",
                "count(DISTINCT {key})",
            ],
            &["sum({num}) FILTER (WHERE {cond})", "count(DISTINCT who) FILTER (WHERE {cond})"],
        ),
        "dir" => (&["", "DESC", "NULLS FIRST", "DESC NULLS LAST"], &[]),
        "from" => (
            &[
                "a__e",
                "a__e",
                "b__e",
                "(TABLE a__e UNION ALL TABLE b__e) u",
                "(SELECT * FROM a__e WHERE {cond} UNION ALL SELECT * FROM b__e WHERE {cond}) u",
            ],
            &[],
        ),
        _ => unreachable!("{name}"),
    };
    let rules = if depth < 3 && !nested.is_empty() && rng.bool() { nested } else { plain };
    let rule = rules[rng.usize(..rules.len())];
    format!("{before}{}{}", expand(rng, rule, depth + 1), expand(rng, after, depth))
}

const QUERIES: [&str; 13] = [
    "SELECT count(DISTINCT {key}) FROM {from}",
    "SELECT _seq FROM {from} WHERE block_number = 9003 OR {cond} ORDER BY block_number FETCH FIRST 1 ROW WITH TIES",
    "SELECT * FROM {from} WHERE {cond} AND {cond}",
    "SELECT {agg}, {agg} FROM {from}",
    "SELECT {agg}, {agg} FROM {from} WHERE {cond}",
    "SELECT {key}, {agg}, {agg} FROM {from} WHERE {cond} GROUP BY 1",
    "SELECT {key}, {key}, {agg} FROM {from} GROUP BY 1, 2 HAVING count(*) > 2",
    "SELECT DISTINCT {key} FROM {from} WHERE {cond}",
    "SELECT {key}, {agg} FROM {from} GROUP BY 1 ORDER BY 2 {dir}, 1 LIMIT 3",
    "SELECT {num}, _seq, who FROM {from} WHERE {cond} ORDER BY 1 {dir}, 2 LIMIT 7 OFFSET 2",
    "SELECT count(*) FROM (SELECT FROM {from} WHERE {cond} LIMIT 500) s",
    "SELECT addr, (SELECT {agg} FROM {from} WHERE who = addr AND {cond}) FROM mine",
    "SELECT addr, _seq FROM mine LEFT JOIN {from} ON (who = addr OR block_number = block) AND {cond}",
];

/// A query's types, and its rows for two values of its parameter, or read twice through a cursor.
fn answer(db: &mut Db, query: &str, is_cursor: bool) -> Result<Vec<String>, String> {
    db.try_rows(&format!("PREPARE q(bigint) AS {query}"))?;
    let statement =
        db.client.prepare_typed(query, &[postgres::types::Type::INT8]).map_err(|cause| cause.to_string())?;
    let mut found: Vec<_> = statement.columns().iter().map(|column| column.type_().to_string()).collect();
    let cursor = format!("DECLARE c SCROLL CURSOR WITH HOLD FOR {}", query.replace("$1", "4::bigint"));
    let rereading = format!("{cursor}; FETCH 2 c; FETCH ALL c; MOVE ABSOLUTE 0 c; FETCH ALL c; CLOSE c");
    for sql in if is_cursor { vec![&*rereading] } else { vec!["EXECUTE q(4)", "EXECUTE q(-3)"] } {
        let mut rows = db.try_rows(sql)?;
        rows.sort();
        found.extend(rows);
    }
    Ok(found)
}

#[test]
fn generated_queries_agree_with_a_heap_copy() {
    let mut rig = rig();
    let (mut pushed, mut compared) = (0, 0);
    for seed in seeds(1_500) {
        let mut rng = Rng::with_seed(seed);
        let query = expand(&mut rng, QUERIES[seed as usize % QUERIES.len()], 0);
        let settings = [
            "SET timezone = 'America/St_Johns'",
            "SET timezone = 'Asia/Kathmandu'; SET plan_cache_mode = force_generic_plan",
            "SET nuthatch.query_memory = '64kB'; SET enable_material = off",
            "SET max_parallel_workers_per_gather = 0",
        ];
        let (settings, is_cursor) = (settings[rng.usize(..settings.len())], rng.u8(..4) == 0);
        let [ours, theirs] = ["n", "heap"].map(|schema| {
            rig.db.run(&format!("RESET ALL; DEALLOCATE ALL; {settings}; SET search_path = {schema}, public"));
            let rows = answer(&mut rig.db, &query, is_cursor)?;
            pushed += usize::from(rig.db.run("EXPLAIN EXECUTE q(4)").contains("NuthatchAggregate"));
            Ok::<_, String>(rows)
        });
        match (ours, theirs) {
            (Ok(ours), Ok(theirs)) => {
                assert!(
                    ours == theirs,
                    "seed {seed}, {settings}: {query}\n{:?}",
                    ours.iter().zip(&theirs).find(|(a, b)| a != b).ok_or((ours.len(), theirs.len()))
                );
                compared += 1;
            }
            // Which rows an expression is evaluated for, and so whether it overflows, is up to the plan.
            (ours, theirs) => assert!(
                [&ours, &theirs].into_iter().all(|outcome| outcome.as_ref().err().is_none_or(|e| (e
                    .contains("out of range")
                    && !e.contains("stored rows"))
                    || (e.contains("division by zero") && theirs.is_err())
                    || e.contains("non-integer constant"))),
                "seed {seed}: {query}\n{:?}\n{:?}",
                ours.err(),
                theirs.err()
            ),
        }
    }
    assert!(pushed * 5 > compared && compared * 4 > seeds(1_500).count() * 3, "{pushed} pushed of {compared}");
}

#[test]
fn plans_show_what_was_pushed_down() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.db.run(
        "CREATE VIEW x AS TABLE t.token__transfer; CREATE TABLE txs AS SELECT tx_hash FROM x LIMIT 1; ANALYZE txs",
    );
    let cases = [
        ("SELECT * FROM x WHERE block_number BETWEEN 35 AND 40", "Segments Read: 1\n  Segments Skipped: 2"),
        ("SELECT * FROM x WHERE block_time > now() - interval '1 day'", "Segments Read: 0\n  Segments Skipped: 3"),
        ("SELECT * FROM x WHERE tx_hash = (SELECT tx_hash FROM txs)", "Segments Read: 1\n  Segments Skipped: 2"),
        ("SELECT count(*), sum(value), max(block_time) FROM x", "Segments Answered by Statistics: 3"),
        (
            "SELECT \"to\", sum(value) FROM (TABLE x UNION ALL TABLE x) u GROUP BY 1 ORDER BY 2 DESC LIMIT 5",
            "Pushed Limit: 5\n        Segments Read: 6",
        ),
        ("SELECT * FROM x ORDER BY block_number DESC, log_index DESC LIMIT 20", "Segments Read: 0"),
        ("SELECT * FROM txs JOIN x USING (tx_hash)", "fold_hex($0)"),
        ("SELECT tx_hash, block_hash, _seq, count(*) FROM x GROUP BY 1, 2, 3", "Fallback Plan: used"),
        ("SELECT repeat(log_index::text, 10000), count(*) FROM x GROUP BY 1", "Fallback Plan: used"),
        (
            "SELECT sum(CASE WHEN \"to\" = current_setting('timezone') THEN 1 WHEN block_time > now() - interval '1 day' THEN 2
                WHEN block_timestamp > extract(epoch FROM now())::bigint - 604800 THEN 3 END) FROM x",
            "not used",
        ),
        (
            "SELECT (SELECT sum(CASE WHEN log_index = 0 THEN 0 WHEN x.tx_hash = txs.tx_hash THEN value END) FROM x) FROM txs",
            "not used",
        ),
    ];
    rig.db.run("SET statement_timeout = '10 s'");
    let nested = (0..25).map(|i| format!("log_index <> {i} AND (tx_index = {i} OR (")).collect::<String>();
    assert_eq!(rig.db.run(&format!("SELECT count(*) < 1000 FROM x WHERE {nested} false{}", "))".repeat(25))), "t");
    for (query, expected) in cases {
        if expected == "Fallback Plan: used" {
            rig.db.run("SET nuthatch.query_memory = '64kB'");
        }
        let plan = rig.db.run(&format!("EXPLAIN (ANALYZE, COSTS OFF) {query}"));
        let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words(&plan).contains(&words(expected)), "{plan}");
        rig.db.run("RESET ALL");
    }
    assert_eq!(
        rig.db.rows("SELECT FROM x WHERE block_number = 5 ORDER BY block_number FETCH FIRST 1 ROW WITH TIES").len(),
        10
    );
    assert_eq!(
        rig.db.run(&format!(
            "SELECT count(*) FROM x WHERE {}log_index{} > 8",
            "coalesce(".repeat(60),
            ", 0)".repeat(60)
        )),
        "100"
    );
    let cursor = "BEGIN; DECLARE c SCROLL CURSOR FOR SELECT block_number FROM x; MOVE 995 IN c; FETCH PRIOR FROM c; FETCH FIRST FROM c; COMMIT";
    assert_eq!(rig.db.run(cursor), "100\n1");
    rig.db.run("SET statement_timeout = 50");
    rig.db.fails("SELECT count(*) FROM x a, x b, x c WHERE a.value + b.value < c.value", "statement timeout");
}

/// With blocks of a hundred transfers indexed as `t`, in segments that threads or workers can share.
fn large_rig(blocks: usize) -> Rig {
    let mut rig = Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.segment_rows = 20000");
    rig.mine(blocks, 100);
    rig.db.mount("t", &NestFiles::token());
    rig.db.wait("t");
    rig
}

#[test]
fn a_reader_that_stops_early_leaves_later_segments_unread() {
    let mut rig = Rig::new(Behaviour::default());
    rig.mine(1_000, 30);
    rig.db.mount("t", &NestFiles::token());
    rig.db.wait("t");
    // The filter cannot rule a segment out, and first holds in the fifth of 99.
    let early = "EXPLAIN ANALYZE SELECT EXISTS (SELECT FROM t.token__transfer WHERE block_number % 1000 = 45)";
    for is_cached in [true, false] {
        if !is_cached {
            rig.db.rows("SELECT path FROM nuthatch.segments").iter().for_each(|path| _ = std::fs::remove_file(path));
            rig.reconnect();
        }
        let plan = rig.db.run(early);
        let read = plan.split("Segments Read: ").nth(1).and_then(|rest| rest.lines().next()?.parse::<u32>().ok());
        assert!(read.is_some_and(|read| (5..=12).contains(&read)), "{plan}");
    }
}

#[test]
fn a_grouping_is_computed_again_for_a_row_that_was_updated_meanwhile() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.db.run("CREATE TABLE mine AS SELECT 7 AS block, 0::numeric AS total");
    let sum = "SELECT sum(value) FROM t.token__transfer WHERE block_number = block";
    let update = format!("UPDATE mine SET total = ({sum})");
    assert!(rig.db.run(&format!("EXPLAIN {update}")).contains("NuthatchAggregate"));
    let [mut first, mut second] = [0; 2].map(|_| rig.cluster.db());
    first.run("BEGIN; UPDATE mine SET block = 8");
    std::thread::scope(|scope| {
        scope.spawn(|| second.run(&update));
        rig.db.until("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
        first.run("COMMIT");
    });
    assert_eq!(rig.db.run(&format!("SELECT block, total = ({sum}) FROM mine")), "8|t");
}

#[test]
fn parallel_workers_share_a_scan() {
    let mut rig = large_rig(3_000);
    // The same table many times over keeps the scan's threads busy for far longer than the timeout.
    let many = vec!["TABLE t.token__transfer"; 200].join(" UNION ALL ");
    rig.db.fails(
        &format!("SET statement_timeout = 300; SELECT tx_hash, sum(value) FROM ({many}) u GROUP BY 1"),
        "statement timeout",
    );
    let query = "SELECT count(*), sum(value / 1) FROM t.token__transfer";
    assert!(rig.db.run(&format!("EXPLAIN ANALYZE {query}")).contains("Parallel Foreign Scan"));
    assert_eq!(
        rig.db.run(&format!("SELECT count, trunc(sum) FROM ({query}) q")),
        format!("300000|{}", rig.workload.total)
    );
}

/// Logging a backend's memory interrupts it without ending its query.
#[test]
fn a_grouping_that_is_interrupted_and_goes_on_counts_each_row_once() {
    let mut rig = large_rig(1_000);
    let groups = "SELECT \"to\", log_index, count(*), sum(value), min(value), count(DISTINCT tx_hash) FROM t.token__transfer GROUP BY 1, 2";
    let digest = format!("SELECT count(*), sum(hashtext(g::text)) FROM ({groups}) g");
    assert!(rig.db.run(&format!("EXPLAIN ANALYZE {digest}")).contains("Fallback Plan: not used"));
    let expected = rig.db.run(&format!("SET LOCAL nuthatch.pushdown = off; {digest}"));
    let (pid, mut other) = (rig.db.run("SELECT pg_backend_pid()"), rig.cluster.db());
    std::thread::scope(|scope| {
        let queries = scope.spawn(|| (0..5).for_each(|_| assert_eq!(rig.db.run(&digest), expected)));
        while !queries.is_finished() {
            other.run(&format!("SELECT pg_log_backend_memory_contexts({pid}), pg_sleep(0.003)"));
        }
    });
}
