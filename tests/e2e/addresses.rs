//! A checksummed address finds the same rows as a lower-case one.

use nuthatch_devchain::workload::account;

use super::*;

#[test]
fn a_checksummed_address_matches_in_every_form_and_plan() {
    let mut rig = Rig::indexed(Behaviour::default());
    let db = &mut rig.db;
    let lower = db.run("SELECT \"to\" FROM t.token__transfer GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 1");
    let (mixed, other) = (lower.parse::<Address>().unwrap().to_string(), account(u64::MAX));
    assert_ne!(lower, mixed);
    let expected = db.run(&format!("SELECT count(*) FROM t.token__transfer WHERE \"to\" = '{lower}'"));
    db.run(&format!(
        "CREATE TABLE wallets (addr varchar(42) PRIMARY KEY, \"to\" text); INSERT INTO wallets VALUES ('{mixed}', '{mixed}'), ('{other}', NULL);
        CREATE VIEW x AS SELECT *, \"to\" AS receiver FROM t.token__transfer;
        CREATE FUNCTION received(a text) RETURNS SETOF x STABLE LANGUAGE sql AS 'SELECT * FROM x WHERE receiver = a';
        PREPARE bound(text) AS SELECT count(*) FROM x WHERE receiver = $1"
    ));
    let sources = [
        "x WHERE receiver = 'A'",
        "x WHERE 'A' = \"to\" OR value < 0",
        "x WHERE receiver IN ('A', 'B')",
        "x WHERE receiver = ANY ('{A}'::varchar[])",
        "x WHERE NOT receiver IS DISTINCT FROM 'A'",
        "x WHERE CASE receiver WHEN 'A' THEN true END",
        "x WHERE receiver IN (SELECT addr FROM wallets)",
        "x WHERE EXISTS (SELECT FROM wallets WHERE addr = receiver)",
        "x JOIN wallets ON addr = receiver",
        "x JOIN wallets USING (\"to\")",
        "wallets, LATERAL (SELECT FROM x WHERE receiver = addr OFFSET 0) s",
        "(WITH c AS MATERIALIZED (SELECT receiver FROM x) SELECT FROM c WHERE receiver = 'A') s",
        "(SELECT receiver FROM x UNION ALL SELECT 'USDC') s WHERE receiver = 'A'",
        "received('A')",
    ];
    for settings in [
        "RESET ALL",
        "SET enable_hashjoin = off; SET enable_mergejoin = off",
        "RESET ALL; SET enable_nestloop = off; SET nuthatch.pushdown = off",
    ] {
        db.run(settings);
        for source in sources.map(|source| {
            source
                .replace("'A'", &format!("'{mixed}'"))
                .replace("{A}", &format!("{{{mixed}}}"))
                .replace("'B'", &format!("'{other}'"))
        }) {
            assert_eq!(db.run(&format!("SELECT count(*) FROM {source}")), expected, "{source} after {settings}");
        }
        (0..7).for_each(|_| assert_eq!(db.run(&format!("EXECUTE bound('{mixed}')")), expected));
    }
    assert_eq!(
        db.run("SELECT count(*) FROM (SELECT receiver FROM x UNION ALL SELECT 'USDC') s WHERE receiver = 'USDC'"),
        "1"
    );
    assert_eq!(db.run(&format!("SELECT nullif('{mixed}', address) FROM x LIMIT 1")), mixed);
    assert_eq!(db.run(&format!("SELECT count(*) FROM wallets WHERE addr = '{lower}'")), "0");
}
