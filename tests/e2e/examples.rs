//! The example nests, and a new user's first steps. `handlers.rs` has the examples that must be built.

use nuthatch_devchain::Log;
use nuthatch_devchain::workload::{PAIR_CREATED, SWAP, TRANSFER, account};
use nuthatch_tests::Kubo;

use super::anvil::{Anvil, word};
use super::*;

/// Mounts an example under its own name.
fn mount(cluster: &Cluster, db: &mut Db, name: &str) {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples").join(name);
    db.run(&format!("SELECT nuthatch.mount('{name}', '{}')", cluster.import(&folder)));
    db.wait(name);
}

#[test]
fn the_dev_chain_examples_show_receivers_and_metadata() {
    let kubo = Kubo::start();
    let settings = format!("nuthatch.ipfs_gateways = '{}'", kubo.gateway_url);
    let mut rig = Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), &settings);
    rig.mine(3, 4);
    let nft: Address = "0xb0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b003".parse().unwrap();
    for document in [r#"{"name": "Egg"}"#, r#"{"name": "Wren"}"#] {
        let uri = format!("ipfs://{}", kubo.add(document.as_bytes(), &[]));
        rig.chain.mine(&[Log::event(nft, "URI(string value, uint256 indexed id)", &[&uri, "7"])]);
    }
    mount(&rig.cluster, &mut rig.db, "token");
    assert_eq!(rig.db.run("SELECT sum(transfers) FROM token.top_receivers"), "12");
    mount(&rig.cluster, &mut rig.db, "nft");
    rig.db.until("SELECT id, name FROM nft.tokens", "7|Wren");
}

#[test]
fn the_mainnet_examples_show_receivers_and_pairs() {
    let (chain, cluster) = (Chain::new(1), Cluster::start(""));
    let weth: Address = "0xC02aaA39b223FE8D0A0e5C4F27eAD9083C756Cc2".parse().unwrap();
    let factory: Address = "0x5C69bEe701ef814a2B6a3EDD4B1652CB9cc5aA6f".parse().unwrap();
    let [a, b, pair] = [1, 2, 3].map(|n| account(n).to_string());
    let sync = "Sync(uint112 reserve0, uint112 reserve1)";
    chain.mine_empty(10_001_000);
    chain.mine(&[
        Log::event(weth, TRANSFER, &[&a, &b, "1500000000000000000"]),
        Log::event(factory, PAIR_CREATED, &[&a, &b, &pair, "1"]),
        Log::event(account(3), sync, &["100", "50"]),
        Log::event(account(3), sync, &["110", "46"]),
        Log::event(account(3), SWAP, &[&a, "10", "0", "0", "4", &b]),
    ]);
    let (endpoint, mut db) = (chain.serve(Behaviour::default()), cluster.db());
    db.run(&format!("SELECT nuthatch.add_chain('mainnet', ARRAY['{}'])", endpoint.url));
    mount(&cluster, &mut db, "weth");
    assert_eq!(db.run("SELECT transfers, ether FROM weth.top_receivers"), "1|1.5000");
    mount(&cluster, &mut db, "dex");
    assert_eq!(db.run("SELECT reserve0, reserve1, swaps, volume0, volume1 FROM dex.pairs"), "110|46|1|10|4");
}

#[test]
fn init_gives_the_balances_of_a_real_token() {
    let (anvil, cluster) = (Anvil::start(), Cluster::start(""));
    let (token, mut db) = (anvil.deploy("ERC20", U256::from(1_000)), cluster.db());
    for (holder, amount) in [(1, 30), (2, 5), (1, 12)] {
        anvil.send(token, "transfer(address,uint256)", &[word(account(holder)), U256::from(amount)]);
    }
    db.add_chain(&[&anvil.url], FINALITY);
    let abi = format!("abi => '[\"event {TRANSFER}\"]'");
    db.run(&format!("SELECT nuthatch.init('t', '{token}', {abi})"));
    db.wait("t");
    assert_eq!(db.rows("SELECT balance FROM t.t_balances ORDER BY 1"), ["5", "42", "953"]);
    assert_eq!(db.run(&format!("SELECT balance FROM t.t_balances WHERE addr = '{:#x}'", account(1))), "42");
    assert_eq!(db.run("SELECT * FROM t.t_total_supply, t.t_holder_count"), "1000|3");

    db.run(&format!("SELECT nuthatch.init('part', '{token}', {abi}, events => ARRAY['Transfer'])"));
    assert_eq!(db.run("SELECT to_regclass('part.part_balances')"), "NULL");
}

#[test]
fn entities_checks_and_named_queries_are_read_in_duckdbs_dialect() {
    let mut rig = Rig::new(Behaviour::default());
    let who = account(1).to_string();
    rig.chain.mine(&["9", "10", "40"].map(|value| Log::event(TOKEN, TRANSFER, &[&who, &who, value])));
    let query = r#"[[queries]]
        name = "sent"
        sql = 'SELECT count(*) // 2 AS half, max(value) AS top FROM token__transfer WHERE "From" = {who} AND value_dec > {above}'
        params = { who = "address", above = "int" }"#;
    let nest = NestFiles::dev()
        .toml("schema_version = 1")
        .contract("token", TOKEN, &[TRANSFER])
        .entity("totals", "['from']", r#"SELECT "From", sum(value), count(*) FROM Token__Transfer GROUP BY "From""#)
        .file("queries.toml", query)
        .file("checks/top.sql", "SELECT max(value) AS top, count(*) / 2 AS half FROM token__transfer")
        .file("checks/expected/top.json", r#"[{"top": "9", "half": 1.5}]"#);
    rig.db.mount("n", &nest);
    rig.db.wait("n");
    assert_eq!(rig.db.run("SELECT sum_value, count FROM n.totals"), "59|3");
    assert_eq!(rig.db.run("SELECT passed, detail FROM nuthatch.check('n') WHERE name = 'top'"), "t|NULL");
    assert_eq!(rig.db.run(&format!("SELECT * FROM n.sent(who => '{who}', above => 5)")), "1|9");
}
