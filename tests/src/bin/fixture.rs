//! `make fixture`: stores a database with the staged server, as `VERSION.tar.xz` in the directory that
//! the argument names. It has every kind of stored state, so that later versions are tested against it.

use std::path::Path;
use std::process::Command;

use nuthatch_devchain::workload::{TOKEN, TRANSFER, Workload};
use nuthatch_devchain::{Behaviour, Chain};
use nuthatch_tests::fixture::{self, NOTE, SERVICE_PORT, Services};
use nuthatch_tests::{CHAIN_ID, Cluster, Db, NestFiles, tools};

const SOURCES: &str = r#"
[[calls]]
name = "supply"
contract = "0xa0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a001"
signature = "totalSupply() returns (uint256 supply)"
every = 5

[[ipfs]]
name = "documents"
on = "token__note"
cid_column = "uri"
rows = { table = "scores", max_rows = 10, columns = [{ name = "who", type = "address" }, { name = "score", type = "u64" }] }

[[webhooks]]
name = "notes"
table = "token__note"
since = "genesis"
where = "uri <> ''"
"#;

const QUERIES: &str = r#"
[[queries]]
name = "received_since"
sql = 'SELECT sum(value) AS total FROM token__transfer WHERE block_number >= {since}'
params = { since = "int" }
"#;

fn main() -> std::io::Result<()> {
    let output_directory = std::env::args().nth(1).expect("the argument is a directory");
    let (chain, _services) = (Chain::new(CHAIN_ID), Services::serve_on(SERVICE_PORT));
    fixture::mine_blocks(&chain, &mut Workload::new(1), 85);
    let (endpoint, cluster) = (chain.serve(Behaviour::default()), Cluster::start(&fixture::get_settings()));
    let mut db = cluster.db();
    fixture::add_chain(&mut db, &endpoint.url);
    mount_nests(&cluster, &mut db)?;
    fixture::wait_until_idle(&mut db);

    let directory = cluster.path();
    db.run(&format!("SELECT nuthatch.publish('dex', '{}/mirror')", cluster.host()));
    db.until("SELECT published_at IS NOT NULL FROM nuthatch.publications", "t");
    db.run("SELECT nuthatch.unpublish('dex'), nuthatch.pause()");
    let version = db.run("SELECT extversion FROM pg_extension WHERE extname = 'nuthatch'");
    std::fs::copy(fixture::get_script_path(&cluster, &version), directory.join("install.sql"))?;
    std::fs::write(directory.join("expected.json"), serde_json::to_string(&fixture::compute_digests(&mut db))?)?;
    cluster.run("pg_dump", &["--file=dump.sql"]);
    chain.record(directory)?;

    let mut tar = Command::new("tar");
    tar.args(["--create", "--xz", "--sort=name", "--owner=0", "--group=0", "--mode=a+rX", "--file"]);
    tar.arg(Path::new(&output_directory).join(format!("{version}.tar.xz"))).arg("--directory").arg(directory);
    tar.args(["install.sql", "dump.sql", "expected.json", "mirror", "headers.jsonl.gz", "logs.jsonl.gz"]);
    assert!(tar.status()?.success());
    Ok(())
}

fn mount_nests(cluster: &Cluster, db: &mut Db) -> std::io::Result<()> {
    let host = format!("127.0.0.1:{SERVICE_PORT}");
    let dex = NestFiles::dev()
        .contract("token", TOKEN, &[TRANSFER, NOTE])
        .with_pairs()
        .toml(&format!("{SOURCES}url = 'http://{host}/notes'"))
        .entity(
            "latest",
            "['address']",
            "SELECT DISTINCT ON (address) address, amount0in FROM pair__swap ORDER BY address, _seq DESC",
        )
        .entity(
            "volumes",
            "['token0']",
            "SELECT token0, count(*) AS swaps, sum(amount0in) AS volume
            FROM pair__swap s JOIN factory__pair_created c ON c.pair = s.address GROUP BY token0",
        )
        .file("views/busy.sql", "CREATE VIEW busy AS SELECT * FROM volumes WHERE swaps > 3")
        .file("queries.toml", QUERIES);
    db.run(&format!(r#"SELECT nuthatch.mount('dex', {}, allow => '{{"webhooks": ["{host}"]}}')"#, dex.argument()));
    db.run("SELECT nuthatch.add_index('dex', 'volumes', ARRAY['volume'])");
    db.run(
        "CREATE VIEW report AS SELECT sum(volume) AS volume, (SELECT total FROM dex.received_since(40)) FROM dex.busy",
    );

    let [ledger, labels] = ["ledger", "labels"].map(|name| cluster.import(&tools().join("handlers").join(name)));
    let manifest = format!("{labels}/nuthatch.toml");
    std::fs::write(&manifest, std::fs::read_to_string(&manifest)?.replace("labels.example", &host))?;
    db.run(&format!("SELECT nuthatch.mount('ledger', '{ledger}')"));
    db.run(&format!(
        r#"SELECT nuthatch.mount('labels', '{labels}', allow => '{{"http": ["{host}"], "key_value": true}}')"#
    ));
    Ok(())
}
