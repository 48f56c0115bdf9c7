//! Bundles, roost files, named queries, descriptions, checks, and who may use them.

use nuthatch_devchain::workload::TRANSFER;

use super::*;

const QUERIES: &str = "[[queries]]
name = 'sent-by'
sql = 'SELECT count(*) AS n FROM token__transfer WHERE \"from\" = {who} AND block_number >= {since}'
params = { who = 'address', since = 'int' }
";

#[test]
fn a_bundle_and_the_files_mount_elsewhere_with_the_same_nid() {
    let mut rig = Rig::new(Behaviour::default());
    let folder = rig.cluster.path().join("nest");
    NestFiles::token()
        .file("README.md", "\u{feff}é\r\n")
        .file(&format!("{}/deep.txt", "long".repeat(40)), "")
        .save(&folder);
    std::fs::write(folder.join("logo.png"), [0x89, 0, 0xff]).unwrap();
    let nid = rig.db.run(&format!("SELECT nuthatch.mount('t', '{}')", folder.display()));
    let (bundle, files) = (rig.db.run("SELECT nuthatch.export('t')"), rig.db.run("SELECT nuthatch.files('t')"));
    let path = rig.cluster.path().join("t.bundle");
    std::fs::write(&path, alloy_primitives::hex::decode(&bundle[2..]).unwrap()).unwrap();

    rig.db.run("CREATE DATABASE other");
    let mut other = rig.cluster.connect("other");
    other.run("CREATE EXTENSION nuthatch");
    other.add_chain(&[&rig.endpoint.url], FINALITY);
    for (alias, source) in [
        ("a", format!("bundle => '{bundle}'")),
        ("b", format!("files => $f${files}$f$")),
        ("c", format!("'{}'", path.display())),
    ] {
        assert_eq!(other.run(&format!("SELECT nuthatch.mount('{alias}', {source})")), nid);
    }
    other.fails(&format!("SELECT nuthatch.mount('d', bundle => '{}')", &bundle[..2 + 2 * 1560]), "bundle");
    other.fails(&format!("SELECT nuthatch.mount('d', '{}/nuthatch.toml')", folder.display()), "is not a bundle");
}

#[test]
fn queries_become_functions_and_descriptions_comments() {
    let mut rig = Rig::indexed(Behaviour::default());
    let semantic = "[nest]\ndescription = \"It's a token\"\n[table.token__transfer]\ndescription = 'Moves'\ngrain = 'one log'\n\
        [table.token__transfer.columns]\nValue = 'In wei'\ngone = 'stale'\n[view.v]\ndescription = 'A view'";
    let nest = NestFiles::token()
        .file("queries.toml", QUERIES)
        .file("semantic.toml", semantic)
        .file("views/v.sql", "CREATE VIEW v AS SELECT 1 AS one");
    rig.db.run(&nest.migrate("t", ""));
    let sender: Address = rig.db.run("SELECT \"from\" FROM t.token__transfer WHERE _seq = 5 << 20").parse().unwrap();
    let expected = rig.db.run(&format!("SELECT count(*) FROM t.token__transfer WHERE \"from\" = '{sender:#x}'"));
    assert_eq!(
        rig.db.run(&format!("SELECT n, pg_typeof(n) FROM t.sent_by(since => 0, who => '{sender}')")),
        format!("{expected}|bigint")
    );
    assert_eq!(rig.db.run("SELECT n FROM t.sent_by($$' OR true --$$, 0)"), "0");
    assert_eq!(
        rig.db.run("SELECT obj_description('t'::regnamespace), obj_description('t.v'::regclass), col_description('t.token__transfer'::regclass, 12), obj_description('t.token__transfer'::regclass)"),
        format!("It's a token|A view|In wei|Moves\nGrain: one log\nevent {TRANSFER}")
    );
    for (sql, problem) in [
        (
            "SELECT pg_read_file(''x'')",
            "queries.toml, query \"q\", line 1: a view cannot use function \"pg_read_file\"",
        ),
        ("SELECT 1; SELECT 2", "exactly one SELECT"),
        ("SELECT 1 AS a INTO x", "cannot use locks or writes"),
        ("SELECT {undeclared}", "syntax error"),
    ] {
        let queries = format!("[[queries]]\nname = 'q'\nsql = \"{}\"", sql.replace("''", "'"));
        rig.db.fails(&NestFiles::token().file("queries.toml", &queries).mount("u"), problem);
    }
}

#[test]
fn checks_compare_rows_in_order() {
    let mut rig = Rig::indexed(Behaviour::default());
    let sql = "SELECT block_number AS \"Block\", count(*) AS n FROM token__transfer WHERE block_number < 3 GROUP BY 1 ORDER BY 1; -- two rows";
    let cases = [
        ("a", sql, r#"[{"block": 1, "n": "10"}, {"block": 2, "n": 10}]"#),
        ("b", sql, r#"[{"block": 2, "n": 10}, {"block": 1, "n": 10}]"#),
        ("c", sql, r#"[{"block": 1, "n": 10}]"#),
        ("d", "SELECT * FROM pg_authid", "[]"),
    ];
    let nest = cases.into_iter().fold(
        NestFiles::token().toml("colour = 1").file("checks/e.sql", sql),
        |nest, (name, sql, rows)| {
            nest.file(&format!("checks/{name}.sql"), sql).file(&format!("checks/expected/{name}.json"), rows)
        },
    );
    rig.db.run(&nest.migrate("t", ""));
    assert_eq!(
        rig.db.rows("SELECT name, passed, left(detail, 44) FROM nuthatch.check('t')"),
        [
            "nuthatch.toml|f|nuthatch.toml, line 9: unknown key \"colour\" ",
            "a|t|NULL",
            "b|f|row 1 is {\"Block\":1,\"n\":10}, and checks/expe",
            "c|f|row 2 is {\"Block\":2,\"n\":10}, and checks/expe",
            "d|f|checks/d.sql, line 1: a view cannot use rela",
            "e|f|checks/expected/e.json is missing"
        ]
    );
}

#[test]
fn apply_follows_a_roost_file_of_either_form() {
    let cluster = Cluster::start("");
    let mut db = cluster.db();
    let chains = [CHAIN_ID, 777].map(|id| {
        let chain = Chain::new(id);
        Workload::new(id).mine_transfers(&chain, 20, 2);
        chain.serve(Behaviour::default())
    });
    let (root, a, b) = (cluster.path().join("roost"), "a".repeat(64), "b".repeat(64));
    NestFiles::token().save(&root.join("nests/one"));
    let single = format!(
        "\u{feff}[roost]\r\nname = 'r'\r\nnests = ['one']\r\nchain = 'dev'\r\nchain_id = {CHAIN_ID}\r\nrpc_urls = ['{}']\r\n",
        chains[0].url
    );
    std::fs::write(root.join("roost.toml"), single).unwrap();
    let apply =
        |options: &str| format!("SELECT action, object, breaking FROM nuthatch.apply('{}'{options})", root.display());
    assert_eq!(db.run(&apply(", dry_run => true")), "index|one.token__transfer|f");
    assert_eq!(db.run("SELECT count(*) FROM nuthatch.cursors"), "0");
    db.run(&apply(""));
    db.wait("one");
    assert_eq!(db.run(&apply("")), "keep|one.one|f");

    NestFiles::token().file("queries.toml", QUERIES).save(&root.join("data").join(&a));
    NestFiles::on("side", 777).contract("token", TOKEN, &[TRANSFER]).save(&root.join("data").join(&b));
    let write = |exposure: &str| {
        let mounts = format!(
            "[runtime]\nname = 'r'\nmax_rss_mb = 1\n[[chains]]\nchain = 'side'\nchain_id = 777\nrpc_urls = ['{}']\nfinality_depth = 5\n\
            [[mounts]]\nalias = 'side'\nnid = '{b}'\nsql = 'deny'\n[[mounts]]\nalias = 'x'\ntenant = 'acme'\nnid = '{a}'\n{exposure}",
            chains[1].url
        );
        std::fs::write(root.join("mounts.toml"), mounts).unwrap();
    };
    write(&format!("sql = 'allowlist'\n{}", QUERIES.replace("[[queries", "[[mounts.queries")));
    db.fails(&apply(""), "would break one (the mount is removed)");
    assert!(db.notices().contains("key \"max_rss_mb\" of [runtime] has no effect"));
    assert_eq!(
        db.run(&apply(", allow_breaking => true")),
        "keep|one|t\nindex|side.token__transfer|f\nadopt|acme__x.token__transfer|f"
    );
    db.wait("side");
    assert_eq!(db.run("SELECT count(*) FROM side.token__transfer; SET ROLE nuthatch_reader; SELECT * FROM acme__x.sent_by('0x', 0)"), "40\n0");
    db.fails("SELECT FROM side.token__transfer", "permission denied");
    db.fails("SELECT FROM acme__x.token__transfer", "permission denied");
    db.run("RESET ROLE");

    write(&format!("sql = 'allowlist'\n{}", QUERIES.replace("[[queries", "[[mounts.queries").replace(">=", "<")));
    db.fails(&apply(""), "does not have the query \"sent-by\" as the mount lists it");
    write("");
    db.run(&apply(""));
    assert_eq!(db.run("SET ROLE nuthatch_reader; SELECT count(*) FROM acme__x.token__transfer"), "40");
}

#[test]
fn an_admin_does_the_daily_work_and_reaches_no_file_or_key() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.db.run("CREATE ROLE ops IN ROLE nuthatch_admin; CREATE ROLE acme; SET ROLE ops");
    rig.db.run(&NestFiles::token().file("queries.toml", QUERIES).mount("t").replace("'t'", "'t', tenant => 'acme'"));
    rig.db.run("SELECT nuthatch.add_recipe('t', 'balances'); SELECT nuthatch.export('t'), nuthatch.check('t')");
    rig.db.wait("t");
    rig.db.run("SELECT nuthatch.add_index('t', 'token_balances', '{balance}')");
    rig.db.run("GRANT USAGE ON SCHEMA acme__t TO acme; GRANT EXECUTE ON FUNCTION acme__t.sent_by TO acme");
    for (sql, problem) in [
        ("SELECT nuthatch.apply('/etc')", "permission denied to read"),
        ("SELECT nuthatch.migrate('t', '/etc')", "permission denied to read"),
        (
            "SELECT nuthatch.add_chain('dev', ARRAY['http://127.0.0.1:1/${NUTHATCH_KEY}'])",
            "permission denied to use a variable",
        ),
        (
            "SELECT nuthatch.verify('t', rpc_url => 'http://127.0.0.1:1/${NUTHATCH_KEY}')",
            "permission denied to use a variable",
        ),
        ("SELECT nuthatch.add_index('t', 'token_balances', '{\"(1)); DROP TABLE x; --\"}')", "does not exist"),
        ("DELETE FROM t.token_balances", "permission denied"),
        ("CREATE FUNCTION t.f() RETURNS int RETURN 1", "permission denied"),
    ] {
        rig.db.fails(sql, problem);
    }
    assert_eq!(rig.db.run("RESET ROLE; SET ROLE acme; SELECT * FROM acme__t.sent_by('0x', 0)"), "0");
    for sql in [
        "TABLE acme__t.token__transfer",
        "TABLE t.token_balances",
        "TABLE nuthatch.status",
        "SELECT nuthatch.files('t')",
    ] {
        rig.db.fails(sql, "permission denied");
    }
}
