//! `[[ipfs]]`, against a real Kubo node that has no peers.

use nuthatch_devchain::Log;
use nuthatch_devchain::workload::account;
use nuthatch_tests::{Kubo, lying_gateway};
use serde_json::json;

use super::*;

const NAMED: &str = "Named(string uri)";

fn nest() -> NestFiles {
    let events = NestFiles::dev().contract("token", TOKEN, &[NAMED]);
    events.toml("[[ipfs]]\nname = 'meta'\non = 'token__named'\ncid_column = 'uri'")
}

fn named(uri: &str) -> Log {
    Log::event(TOKEN, NAMED, &[uri])
}

/// With no setting, public gateways would be asked.
fn rig(gateways: &str) -> Rig {
    Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), &format!("nuthatch.ipfs_gateways = '{gateways}'"))
}

fn use_gateways(db: &mut Db, gateways: &str) {
    db.run(&format!("ALTER SYSTEM SET nuthatch.ipfs_gateways = '{gateways}'"));
    db.run("SELECT pg_reload_conf()");
}

#[test]
fn large_files_and_sharded_directories_arrive_past_a_lying_gateway() {
    let (kubo, liar) = (Kubo::start(), lying_gateway());
    let mut rig = rig(&format!("{}, {}", liar.url, kubo.gateway_url));
    let files: Vec<_> = (0..80).map(|n| (format!("{n}.json"), json!({"n": n}).to_string().into_bytes())).collect();
    let directory = kubo.add_sharded_directory(&files);
    let numbers: String = (1..=500_000).map(|n| n.to_string() + " ").collect();
    let large = kubo.add(numbers.as_bytes(), &["--cid-version=1"]);
    let (binary, odd) = (kubo.add(b"a\0\xff", &[]), kubo.add(br#"{"a": "\u0000"}"#, &[]));
    for n in 0..81 {
        rig.chain.mine(&[named(&format!("ipfs://{directory}/{n}.json")), named("nothing")]);
    }
    rig.chain.mine(&[
        named(&format!("https://ignored.invalid/ipfs/{large}")),
        named(&binary),
        named(&odd),
        named(&odd),
    ]);
    rig.db.mount("d", &nest());
    let states = "SELECT state, count(*) FROM nuthatch.documents GROUP BY 1 ORDER BY 1";
    rig.db.until(states, "failed|1\nstored|83");

    let joined = "SELECT count(*) FROM d.token__named t JOIN d.meta m ON m.cid = nuthatch.ipfs_cid(t.uri)
        WHERE (document ->> 'n')::int = t.block_number - 1 AND m.block_time = t.block_time AND verified";
    assert_eq!(rig.db.run(joined), "80");
    let whole = "SELECT content = (SELECT string_agg(n || ' ', '' ORDER BY n) FROM generate_series(1, 500000) n)";
    assert_eq!(rig.db.run(&format!("{whole} FROM d.meta WHERE cid = '{large}'")), "t");
    let rest =
        "SELECT log_index, length(nuthatch.string_bytes(content)), document FROM d.meta WHERE log_index > 625000";
    assert_eq!(rig.db.run(&format!("{rest} ORDER BY _seq")), "625001|3|NULL\n625002|15|NULL");
    assert!(!liar.take_requests().is_empty());
}

#[test]
fn a_documents_numbers_are_stored_as_postgres_parses_them() {
    let kubo = Kubo::start();
    let mut rig = rig(&kubo.gateway_url);
    let documents =
        ["[1.5]", r#"{"a":1e3}"#, "[-0]", "[18446744073709551616]", "1.5", "[7]", r#"{"\n":[],"b":{"":null}}"#];
    rig.chain.mine(&documents.map(|document| named(&kubo.add(document.as_bytes(), &[]))));
    rig.db.mount("d", &nest());
    rig.db.until("SELECT count(*) FROM d.meta", "7");
    assert_eq!(rig.db.run("SELECT content FROM d.meta WHERE document::text IS DISTINCT FROM content::jsonb::text"), "");
}

#[test]
fn every_document_of_a_large_block_is_asked_for() {
    let (mut rig, event) = (rig("http://127.0.0.1:1/ipfs/"), "Named(bytes32 uri)");
    let logs = (0..1_500).map(|n| Log::event(TOKEN, event, &[&account(n).into_word().to_string()]));
    rig.chain.mine(&logs.collect::<Vec<_>>());
    let documents = "[[ipfs]]\nname = 'meta'\non = 'token__named'\ncid_column = 'uri'";
    rig.db.mount("d", &NestFiles::dev().contract("token", TOKEN, &[event]).toml(documents));
    rig.db.until("SELECT count(*) FROM nuthatch.documents", "1500");
}

#[test]
fn a_lying_gateway_yields_nothing_until_a_true_one_is_set() {
    let (kubo, liar) = (Kubo::start(), lying_gateway());
    let mut rig = rig(&format!("{}/ipfs/?token=hush-hush", liar.url));
    rig.chain.mine(&[named(&kubo.add(br#"{"name": "true"}"#, &[]))]);
    rig.db.mount("d", &nest());
    rig.db.wait("d");
    rig.db.until("SELECT state, attempts > 1 FROM nuthatch.documents", "waiting|t");
    let cause = rig.db.run("SELECT last_error FROM nuthatch.documents");
    assert!(cause.contains("do not match the CID") && !cause.contains("hush"), "{cause}");
    assert_eq!(rig.db.run("SELECT count(*) FROM d.meta"), "0");
    use_gateways(&mut rig.db, &kubo.api_url);
    rig.db.until("SELECT document ->> 'name' FROM d.meta", "true");
}

#[test]
fn a_document_goes_with_its_last_source_row() {
    let kubo = Kubo::start();
    let mut rig = rig(&kubo.gateway_url);
    let [a, b, c] = ["a", "b", "c"].map(|content| named(&kubo.add(content.as_bytes(), &[])));
    rig.chain.mine(std::slice::from_ref(&a));
    rig.chain.mine(&[a.clone(), b]);
    rig.db.mount("d", &nest());
    let both = "SELECT (SELECT count(*) FROM d.token__named), string_agg(content, '' ORDER BY content) FROM d.meta";
    rig.db.until(both, "3|ab");
    rig.chain.reorg(1, &[Vec::new(), Vec::new()]);
    nuthatch_tests::wait_until("the reorg is seen", || {
        let found = rig.db.run(both);
        assert!(found == "3|ab" || !found.contains('b'), "{found}");
        found == "1|a"
    });

    // A lock on the table delays its rows, and nothing else.
    rig.chain.mine(&[c]);
    rig.db.until(both, "2|ac");
    let mut other = rig.cluster.db();
    other.run("BEGIN; LOCK d.meta IN SHARE MODE");
    rig.chain.reorg(1, &[Vec::new(), vec![a.clone(), a]]);
    rig.db.wait("d");
    rig.db.until("SELECT last_error FROM nuthatch.late_tables", "table \"meta\" is locked");
    other.run("COMMIT");
    rig.db.until(both, "3|a");

    rig.db.run("SELECT nuthatch.pause(); SELECT nuthatch.rewind('dev', 0)");
    assert_eq!(rig.db.run(both), "0|NULL");
    rig.db.run("SELECT nuthatch.resume()");
    rig.db.until(both, "3|a");
}

#[test]
fn elements_are_rows_that_survive_a_dump_and_a_migration() {
    let (kubo, liar) = (Kubo::start(), lying_gateway());
    let mut rig = rig(&kubo.gateway_url);
    let fitting = json!([{"who": account(1).to_string(), "n": u64::MAX}, {"who": account(2).to_string(), "n": "7"}]);
    for document in [fitting, json!([{"who": "nobody", "n": 1}])] {
        rig.chain.mine(&[named(&kubo.add(document.to_string().as_bytes(), &[]))]);
    }
    let with_rows = |max_rows: u32| {
        let columns = "[{ name = 'who', type = 'address' }, { name = 'n', type = 'u64' }]";
        nest().toml(&format!("[ipfs.rows]\ntable = 'items'\nmax_rows = {max_rows}\ncolumns = {columns}"))
    };
    rig.db.fails(&with_rows(9).entity("e", "['n']", "SELECT count(*) AS n FROM items").mount("d"), "chain alone");
    rig.db.mount("d", &with_rows(9));
    rig.db
        .until("SELECT state, last_error IS NULL FROM nuthatch.documents ORDER BY block_number", "stored|t\nstored|f");
    let by_checksum = format!("SELECT element, log_index, n FROM d.items WHERE who = '{}'", account(1));
    assert_eq!(rig.db.run(&by_checksum), format!("0|626000|{}", u64::MAX));

    rig.db.run("CREATE DATABASE copy");
    rig.cluster.run("pg_dump", &["--format=custom", "--file=dump"]);
    rig.cluster.run("pg_restore", &["--jobs=2", "--dbname=copy", "--exit-on-error", "dump"]);
    assert_eq!(
        rig.cluster.connect("copy").run("SELECT count(*) FROM d.items JOIN nuthatch.documents USING (cid)"),
        "2"
    );

    use_gateways(&mut rig.db, &liar.url);
    let viewed = with_rows(9).file("views/v.sql", "CREATE VIEW v AS SELECT count(*) FROM items JOIN meta USING (cid)");
    assert!(rig.db.run(&viewed.migrate("d", "")).contains("keep|items|f|unchanged"));
    rig.db.wait("d");
    assert_eq!(rig.db.run("TABLE d.v"), "2");
    assert!(liar.take_requests().is_empty());

    rig.db.run(&with_rows(1).migrate("d", ", allow_breaking => true"));
    use_gateways(&mut rig.db, &kubo.gateway_url);
    rig.db.until("SELECT count(*), (SELECT count(*) FROM d.items) FROM d.meta", "2|0");
    rig.db.run("SELECT nuthatch.unmount('d')");
    assert_eq!(rig.db.run("SELECT count(*), to_regnamespace('d') FROM nuthatch.document"), "0|NULL");
}
