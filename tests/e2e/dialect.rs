//! A standalone nest's views must give what DuckDB gives on the same rows.

use std::process::Command;

use alloy_primitives::I256;
use nuthatch_devchain::Log;
use nuthatch_devchain::workload::account;

use super::*;

const EVENT: &str = "E(address indexed from, int24 tick, uint64 mid, int256 big, uint256 amountIn, bool ok, string note, bytes blob, uint256[] ids, uint8 tx_index)";

/// The table as the standalone has it, over `raw`.
const STANDALONE: &str = r#"
    SET autoinstall_known_extensions = false; SET TimeZone = 'UTC';
    CREATE TABLE raw (block_number UBIGINT, block_hash TEXT, block_timestamp UBIGINT, tx_hash TEXT, log_index UBIGINT,
        address TEXT, _seq UBIGINT, "from" TEXT, tick TEXT, mid TEXT, big TEXT, "amountIn" TEXT, ok TEXT, note TEXT,
        blob TEXT, ids TEXT, tx_index TEXT);
    CREATE VIEW t__e AS SELECT *,
        TRY_CAST(big AS DECIMAL(38,0)) AS big_dec, big_dec IS NULL AS big_overflow,
        TRY_CAST(amountIn AS DECIMAL(38,0)) AS "amountIn_dec", amountIn_dec IS NULL AS "amountIn_overflow"
    FROM raw;"#;

/// Each becomes a view, `v0` and on. Rows are compared in order if it ends with `LIMIT 100`.
const VIEWS: &[&str] = &[
    // Names and companions.
    "SELECT * EXCLUDE (ids) FROM t__e",
    r#"SELECT "AMOUNTIN", e.amountin_DEC, "From", Big_Overflow FROM "T__E" AS E"#,
    "SELECT amountIn, ok, big_dec, tick FROM v0 WHERE amountIn <> '0'",
    "SELECT sum(amountIn_dec) AS total, count(amountIn_dec) AS n, count(*) FROM t__e WHERE length(amountIn) <> 38",
    "SELECT * FROM (SELECT tick, tick FROM (SELECT * FROM t__e))",
    "SELECT * REPLACE (tick || '!' AS tick) FROM (SELECT tick, ok FROM t__e) s (tick, flag)",
    "SELECT CAST(tick AS INT) AS a, a * 2 AS b, b + a AS c FROM t__e WHERE b > 0",
    // Numbers.
    "SELECT sum(CAST(mid AS HUGEINT)) AS a, avg(CAST(tick AS INT)) AS b, sum(CAST(amountIn AS DOUBLE)) AS c FROM t__e",
    "SELECT tick::INT / 2 AS a, tick::INT // 2 AS b, tick::INT % 3 AS c, mid::HUGEINT // 7 AS d, big_dec // 2 AS e FROM t__e",
    "SELECT tick::INT / log_index AS a, tick::INT // log_index AS b, tick::INT % log_index AS c FROM t__e",
    "SELECT log_index * 4000000000 AS a, 'n' || log_index + 1 AS b, -tick::INT AS c, amountIn_dec / 1e18 AS d FROM t__e",
    "SELECT TRY_CAST(big AS HUGEINT) AS a, TRY_CAST(mid AS BIGINT) AS b, TRY_CAST(tick AS UTINYINT) AS c FROM t__e",
    "SELECT TRY_CAST(note AS BIGINT) AS a, TRY_CAST(note AS DOUBLE) AS b, TRY_CAST(note AS BOOLEAN) AS c FROM t__e",
    "SELECT CAST(tick::INT / 2 AS BIGINT) AS a, round(tick::INT / 2) AS b, CAST(1e30 AS HUGEINT) AS c FROM t__e",
    "SELECT tick::INT * 1.50 AS a, round(a, 1) AS b, floor(a) AS c, abs(big_dec) AS d, pow(10, log_index) AS e FROM t__e",
    "SELECT CAST(0.5 AS DECIMAL(2,2))::VARCHAR || 'x' AS a, (-0.5)::VARCHAR || 'x' AS b",
    // Text that is stored as something else.
    "SELECT _seq, ok = 'true' AS a, ok = 'TRUE' AS b, lower(ok) = 'false' AS c, upper(ok) AS d, ok = true AS e FROM t__e",
    "SELECT _seq, amountIn = '5' AS a, amountIn = '05' AS b, amountIn > '5' AS c, tick IN ('-5', 'x') AS d, tick = 3 AS e FROM t__e",
    "SELECT length(amountIn) AS a, substr(big, -1) AS b, big LIKE '-%' AS c, coalesce(nullif(tick, '3'), 'none') AS d FROM t__e",
    "SELECT min(amountIn) AS a, max(amountIn) AS b, max(note) AS c, min(ok) AS d, count_if(ok = 'true') AS e FROM t__e",
    "SELECT CASE ok WHEN 'true' THEN amountIn ELSE '0' END AS a, if(tick = '3' AND ok, 1, 0) AS b FROM t__e",
    "SELECT amountIn FROM t__e UNION ALL SELECT 7 UNION ALL SELECT NULL UNION SELECT ok FROM t__e",
    // Order.
    "SELECT amountIn, note FROM t__e ORDER BY amountIn, note LIMIT 100",
    "SELECT big_dec AS n FROM t__e ORDER BY n DESC LIMIT 100",
    "SELECT DISTINCT tick FROM t__e ORDER BY 1 DESC LIMIT 100",
    "SELECT DISTINCT ON (ok) ok, _seq FROM t__e ORDER BY _seq DESC, ok DESC LIMIT 100",
    "SELECT tick FROM t__e UNION SELECT mid FROM t__e ORDER BY tick LIMIT 100",
    // Groups and windows.
    r#"SELECT "from", block_timestamp // 86400 AS day, 1 AS one, count(*) AS n FROM t__e GROUP BY ALL"#,
    "SELECT ok, sum(tick::INT) AS tick FROM t__e GROUP BY ok HAVING tick <> 0",
    "SELECT ok, arg_max(big_dec, _seq) AS a, arg_min(note, _seq) AS b, arg_max(amountIn, amountIn) AS c FROM t__e GROUP BY 1",
    "SELECT first(big_dec ORDER BY _seq) AS a, last(big_dec ORDER BY _seq) AS b, string_agg(DISTINCT tick ORDER BY tick) AS c FROM t__e",
    "SELECT ok, _seq FROM t__e WINDOW w AS (PARTITION BY ok ORDER BY big_dec DESC) QUALIFY rank() OVER w = 1",
    r#"SELECT "from", row_number() OVER (PARTITION BY "from" ORDER BY _seq DESC) AS n, tick FROM t__e QUALIFY n <= 2"#,
    "SELECT lag(amountIn, 1, '0') OVER (ORDER BY _seq) AS a, sum(tick::INT) OVER (ORDER BY _seq ROWS 2 PRECEDING) AS b FROM t__e",
    // Joins.
    "WITH a AS (SELECT ok, tick FROM t__e), b (tick, n) AS (VALUES ('3', 1), ('x', 2)) SELECT * FROM a FULL JOIN b USING (tick)",
    "SELECT a._seq, b.big_dec FROM t__e a LEFT JOIN t__e b ON b._seq = a._seq + 1, (SELECT a.ok AS flag) WHERE flag",
    "SELECT _seq, (SELECT count(*) FROM t__e b WHERE b.tick = a.tick) AS n FROM t__e a WHERE tick IN (SELECT mid FROM t__e)",
    // Bytes, JSON and lists.
    "SELECT replace(decode(unhex(substr(blob, 3))), chr(0), '') AS a FROM t__e WHERE blob <> '0xff'",
    "SELECT length(TRY(decode(unhex(substr(blob, 3))))) AS a, note LIKE 'a\\b' AS b FROM t__e",
    r#"SELECT _seq, unnest(from_json(ids, '["VARCHAR"]')) AS a, unnest(from_json(ids, '["HUGEINT"]')) AS b FROM t__e"#,
    r#"SELECT id, json_array_length(ids) AS n, ids ->> 0 AS head FROM t__e, unnest(from_json(ids, '["VARCHAR"]')) u (id)"#,
    r#"SELECT s.a, s.b // 2 AS b FROM (SELECT unnest(coalesce(TRY(from_json(note, '[{"a": "VARCHAR", "b": "BIGINT"}]')), [{'a': 'none', 'b': NULL}])) AS s FROM t__e)"#,
    // Times.
    "SELECT CAST(to_timestamp(block_timestamp) AS DATE) AS day, count(*) AS n FROM t__e GROUP BY day",
    "SELECT date_trunc('day', to_timestamp(block_timestamp))::VARCHAR AS a, hour(to_timestamp(block_timestamp)) AS b FROM t__e",
    "SELECT strftime(to_timestamp(block_timestamp) + INTERVAL 1 MONTH, '%Y-%m-%dT%H') AS a FROM t__e WHERE to_timestamp(block_timestamp) > '2001-01-01'",
];

fn nest(views: &str) -> NestFiles {
    NestFiles::dev().toml("schema_version = 1").contract("t", TOKEN, &[EVENT]).file("views/10-all.sql", views)
}

fn rig() -> Rig {
    let rig = Rig::new(Behaviour::default());
    let (least, most, limit) = (I256::MIN.to_string(), U256::MAX.to_string(), U256::from(10).pow(U256::from(38)));
    let (over, under, ids) = (limit.to_string(), (limit - U256::from(1)).to_string(), format!("[7,{most}]"));
    let columns: [&[&str]; 8] = [
        &["3", "-5", "0", "10", "-8388608", "9", "5"],
        &["3", "18446744073709551615", "0", "10"],
        &[&least, "-7", "12", "-99999999999999999999", &over],
        &["5", &under, &most, "40", "0", &over, "5"],
        &["true", "false", "true"],
        &["a\\b", "B", "0x1f", "2.5", "yes", "é", "[{\"a\":1,\"b\":\"-7\"},{\"b\":true},null]"],
        &["0x", "0x61620000", "0xff", "0xc3a900"],
        &["[]", "[1,20,3]", &ids],
    ];
    for block in 0..12 {
        let log = |i: usize| {
            let from = account(i as u64 % 5).to_string();
            let cells = columns.iter().map(|column| column[i % column.len()]);
            let values: Vec<&str> = [from.as_str()].into_iter().chain(cells).chain(["200"]).collect();
            Log::event(TOKEN, EVENT, &values)
        };
        rig.chain.mine(&[log(block * 3), log(block * 3 + 1), log(block * 3 + 2)]);
        rig.chain.mine_empty(1_000);
    }
    rig
}

/// The header and rows of a query.
fn duckdb(setup: &str, query: &str) -> Vec<String> {
    let output = Command::new(nuthatch_tests::tools().join("duckdb15/bin/duckdb"))
        .args(["-init", "/dev/null", "-list", "-header", "-nullvalue", "NULL", "-c", &format!("{setup}; {query}")])
        .output()
        .expect("scripts/tools has installed DuckDB");
    assert!(output.status.success(), "{query}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

/// With one spelling for booleans, and doubles to ten digits.
fn normal(row: &str) -> String {
    let cell = |cell: &str| match cell.parse::<f64>() {
        _ if cell == "true" || cell == "false" => cell[..1].to_owned(),
        Ok(number) if number.fract() == 0.0 && number.abs() < 1e15 => (number as i64).to_string(),
        Ok(number) if cell.contains('.') || cell.contains(char::is_alphabetic) => format!("{number:.9e}"),
        _ => cell.to_owned(),
    };
    row.split('|').map(cell).collect::<Vec<_>>().join("|")
}

#[test]
fn views_agree_with_duckdb() {
    let mut rig = rig();
    let views: Vec<String> = VIEWS.iter().enumerate().map(|(i, view)| format!("CREATE VIEW v{i} AS {view};")).collect();
    let views = views.join("\n");
    rig.db.mount("n", &nest(&views));
    rig.db.wait("n");
    let rows = rig.db.rows(
        r#"SELECT (SELECT '(' || string_agg('''' || cell || '''', ', ') || ')' FROM unnest(ARRAY[
            block_number::text, block_hash, block_timestamp::text, tx_hash, log_index::text, address, _seq::text, "from",
            tick::text, mid::text, big::text, amountin::text, ok::text, note, blob, ids::text, tx_index_::text
        ]) AS cell) FROM n.t__e"#,
    );
    assert_eq!(rows.len(), 36);
    let setup = format!("{STANDALONE} INSERT INTO raw VALUES {}; {views}", rows.join(", "));
    rig.db.run("SET timezone = 'Asia/Kathmandu'");
    for (i, view) in VIEWS.iter().enumerate() {
        let mut theirs = duckdb(&setup, &format!("FROM v{i}"));
        assert!(theirs.len() > 1, "no rows from {view}");
        let names = format!("SELECT attname FROM pg_attribute WHERE attrelid = 'n.v{i}'::regclass ORDER BY attnum");
        assert_eq!(rig.db.rows(&names).join("|"), theirs.remove(0).to_lowercase(), "{view}");
        let [ours, theirs] = [rig.db.rows(&format!("TABLE n.v{i}")), theirs].map(|rows| {
            let mut rows: Vec<String> = rows.iter().map(|row| normal(row)).collect();
            if !view.ends_with("LIMIT 100") {
                rows.sort();
            }
            rows
        });
        assert_eq!(ours, theirs, "{view}");
    }
}

#[test]
fn translated_views_keep_pushdown() {
    let cases = [
        (r#"SELECT "from", sum(amountIn_dec) / 1e18 AS total FROM t__e GROUP BY ALL"#, "NuthatchAggregate"),
        (
            "SELECT sum(CAST(mid AS HUGEINT)), count_if(ok = 'true') FROM t__e WHERE NOT big_overflow",
            "NuthatchAggregate",
        ),
        (
            "SELECT a, sum(d) FROM (SELECT \"from\" a, big_dec d FROM t__e UNION ALL SELECT address, -big_dec FROM t__e) GROUP BY a",
            "NuthatchAggregate",
        ),
        (
            "SELECT CAST(to_timestamp(block_timestamp) AS DATE) AS day, count(*) FROM t__e GROUP BY 1",
            "NuthatchAggregate",
        ),
        ("SELECT _seq FROM t__e WHERE amountIn = '5' AND lower(ok) = 'true' AND tick IN ('3', '-5')", "Pushed Filter"),
        ("SELECT _seq FROM t__e ORDER BY block_number DESC LIMIT 3", "Pushed Limit"),
    ];
    let mut rig = rig();
    for (i, (view, expected)) in cases.into_iter().enumerate() {
        rig.db.mount(&format!("n{i}"), &nest(&format!("CREATE VIEW v AS {view}")));
        rig.db.wait(&format!("n{i}"));
        let plan = rig.db.run(&format!("EXPLAIN TABLE n{i}.v"));
        assert!(plan.contains(expected) && !plan.contains("  Filter:"), "{view}\n{plan}");
    }
}

#[test]
fn what_has_no_translation_is_refused_with_its_line() {
    let doubling: Vec<String> = (0..40).map(|i| format!("a{i} + a{i} AS a{}", i + 1)).collect();
    let doubling = format!("SELECT 1 AS a0, {}", doubling.join(", "));
    let linked: Vec<String> = (0..300).map(|i| format!("a{} AS (FROM a{i})", i + 1)).collect();
    let linked = format!("WITH a0 AS (SELECT 1), {} FROM a300", linked.join(", "));
    let [nested, chained, endless, unions, large] = [
        format!("SELECT {}1{}", "(".repeat(500), ")".repeat(500)),
        format!("SELECT 1{}", " + 1".repeat(200)),
        format!("SELECT 1{}", " + 1".repeat(50_000)),
        format!("SELECT 1{}", " UNION SELECT 1".repeat(300)),
        format!("SELECT '{}'", "x".repeat(300_000)),
    ];
    let cases = [
        ("SELECT pg_read_file('x')", "function pg_read_file"),
        ("SELECT regexp_extract(note, 'a') FROM t__e", "function regexp_extract"),
        ("SELECT * FROM read_csv('x')", "read_csv"),
        ("SELECT 1 FROM t__e a ASOF JOIN t__e b ON a._seq >= b._seq", "ASOF JOIN"),
        ("SELECT 1 FROM t__e a NATURAL JOIN t__e b", "NATURAL JOIN"),
        ("WITH RECURSIVE r AS (SELECT 1) SELECT * FROM r", "WITH RECURSIVE"),
        ("SELECT block_time FROM t__e", "column \"block_time\" does not exist"),
        ("SELECT mid_dec FROM t__e", "column \"mid_dec\" does not exist"),
        ("SELECT ok FROM t__e a, t__e b", "ambiguous"),
        ("SELECT sum(amountIn) FROM t__e", "cannot use VARCHAR as a number"),
        ("SELECT 1 FROM t__e WHERE amountIn > 5", "cannot mix VARCHAR with an integer"),
        ("SELECT coalesce(big_dec, 1.5) FROM t__e", "cannot mix DECIMAL with DECIMAL"),
        ("SELECT length(ids) FROM t__e", "array or tuple parameter"),
        ("SELECT CAST(1 / 3 AS VARCHAR)", "cast from DOUBLE to VARCHAR"),
        ("SELECT TRY(coalesce(note::INT, 0)) FROM t__e", "TRY around coalesce"),
        ("SELECT first(note) FROM t__e", "first without ORDER BY"),
        ("SELECT [1] AS list", "list or struct"),
        ("SELECT rank() OVER w FROM t__e WINDOW w AS (ORDER BY rank() OVER w)", "built on another"),
        ("SELECT 1; DROP TABLE t__e", "only CREATE VIEW"),
        ("SELECT 1 +", "could not parse"),
        (doubling.as_str(), "when it is written out"),
        (nested.as_str(), "levels of nesting"),
        (chained.as_str(), "levels of operators"),
        (endless.as_str(), "without a comma"),
        (unions.as_str(), "set operators"),
        (linked.as_str(), "WITH queries"),
    ];
    let mut rig = Rig::new(Behaviour::default());
    for (view, expected) in cases {
        let mount = nest(&format!("-- A comment\nCREATE VIEW fine AS SELECT 1;\nCREATE VIEW v AS {view}")).mount("n");
        let error = rig.db.try_rows(&mount).expect_err(expected);
        assert!(error.contains(expected) && error.contains("views/10-all.sql, line 3"), "{view:.100}\n{error}");
    }
    rig.db.fails(&nest(&format!("CREATE VIEW v AS {large}")).mount("n"), "262144 bytes");
}
