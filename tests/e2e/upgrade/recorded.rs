//! The data directory and the dump that 0.1.0 made of real mainnet blocks.

use nuthatch_devchain::{Log, find_shared, report_skipped};
use serde_json::json;

use super::*;

/// The webhook of the mount `acme__notes` names this port.
const WEBHOOK_PORT: u16 = 33299;
const SETTINGS: &str = "nuthatch.ipfs_gateways = 'http://127.0.0.1:33299/ipfs/'\nnuthatch.segment_rows = 1000";

#[test]
fn the_data_directory_opens_after_the_update() {
    let Some(release) = find_shared("releases/0.1.0") else { return };
    let services = Services::serve_on(WEBHOOK_PORT);
    let cluster = Cluster::unpack(&release.join("pg15-data.tar.xz"));
    if !cluster.run("postgres", &["--version"]).contains(") 15.") {
        return report_skipped("the data directory is of Postgres 15");
    }
    let cluster = cluster.launch(SETTINGS);
    cluster.connect("postgres").fails("TABLE tokens.latest", UPDATE);
    check_database(&cluster, &release, &services, UPDATE);
}

#[test]
fn the_dump_opens_after_a_plain_restore() {
    let Some(release) = find_shared("releases/0.1.0") else { return };
    let services = Services::serve_on(WEBHOOK_PORT);
    let cluster = Cluster::start(SETTINGS);
    let dump = Command::new("xz").args(["--decompress", "--stdout"]).arg(release.join("dump.sql.xz")).output().unwrap();
    std::fs::write(cluster.path().join("dump.sql"), dump.stdout).unwrap();
    restore_dump(&cluster, &cluster.path().join("dump.sql"));
    check_database(&cluster, &release, &services, "SELECT nuthatch.resume('mainnet')");
}

/// `start_statement` makes the chain `mainnet` continue.
fn check_database(cluster: &Cluster, release: &Path, services: &Services, start_statement: &str) {
    let Some(recording) = find_shared("data/mainnet") else { return };
    let (mainnet, mut db) = (Chain::replay(1, &recording), cluster.connect("postgres"));
    let endpoint = mainnet.serve(Behaviour { outage: Some((503, String::new())), ..Behaviour::default() });
    db.run(&format!("UPDATE nuthatch.chain SET rpc_urls = '{{{0}}}', state_rpc_urls = '{{{0}}}'", endpoint.url));
    let confirmed = db.number("SELECT confirmed_block FROM nuthatch.cursor WHERE chain_id = 1") as u64;
    db.run(start_statement);
    assert_digests(&mut db, &release.join("expected.json"));

    endpoint.behave(|behaviour| behaviour.outage = None);
    for nest in ["tokens", "dex"] {
        mainnet::assert_expected_rows(&mut db, &mainnet, nest);
    }
    assert!(*endpoint.traffic().range_starts.first().unwrap() > confirmed);
    db.run("SET search_path = tokens");
    for entity in ["latest", "received"] {
        let select = db.run(&format!("SELECT nuthatch.files('tokens') ->> 'entities/{entity}.sql'"));
        let select = select.trim().trim_end_matches(';');
        assert_same(
            &db.rows(&format!("TABLE {entity} ORDER BY 1")),
            &db.rows(&format!("SELECT * FROM ({select}) q ORDER BY 1")),
        );
    }
    check_notes(&mut db, services);
}

/// A second note names the stored document. Only its own row may cause a request.
fn check_notes(db: &mut Db, services: &Services) {
    let branch = db.run(&format!("SELECT encode(branch, 'hex') FROM nuthatch.cursor WHERE chain_id = {CHAIN_ID}"));
    let to_header = |checkpoint: &[u8]| {
        let (number, hash) = str::from_utf8(checkpoint).unwrap().split_at(16);
        json!({"number": number, "hash": hash, "timestamp": "0x1"})
    };
    let chain = Chain::new(CHAIN_ID).with_headers(&branch.as_bytes().chunks(80).map(to_header).collect::<Vec<_>>());
    let uri = db.run("SELECT uri FROM acme__notes.token__note");
    chain.mine(&[Log::event(TOKEN, fixture::NOTE, &[&uri])]);
    let head = chain.mine_empty(100);
    let endpoint = chain.serve(Behaviour::default());
    fixture::add_chain(db, &endpoint.url);
    db.run("SELECT nuthatch.resume('dev')");
    db.until("SELECT done_block > 301 FROM nuthatch.webhooks", "t");
    db.until("SELECT done_block FROM nuthatch.late_tables", &head.to_string());
    assert_eq!(
        db.run("SELECT count(*), (SELECT count(*) FROM acme__notes.documents) FROM acme__notes.token__note"),
        "2|1"
    );
    assert_eq!(services.mock.take_requests(), ["/notes"]);
    assert_eq!(services.get_posted_blocks(), ["301"]);
}
