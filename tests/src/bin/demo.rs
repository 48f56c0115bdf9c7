//! `make demo`: indexes a token in a throwaway server, and leaves psql open on it.

use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use nuthatch_devchain::workload::Workload;
use nuthatch_devchain::{Behaviour, Chain, Endpoint};
use nuthatch_tests::{CHAIN_ID, Cluster, NestFiles};

const RECENT_BLOCKS: f64 = 300.0;

fn main() {
    // SAFETY: the handler does nothing. Ctrl-C is for psql, and the server must still be stopped after it.
    unsafe { libc::signal(libc::SIGINT, ignore as *const () as libc::sighandler_t) };
    let cluster = Cluster::start("");
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples");
    show(&cluster, "CREATE EXTENSION nuthatch");
    let (_endpoint, table, amount) = match std::env::var("NUTHATCH_DEMO_RPC").is_ok_and(|url| !url.is_empty()) {
        true => (weth(&cluster, &examples), "demo.weth__transfer", "wad"),
        false => (token(&cluster, &examples), "demo.token__transfer", "value"),
    };
    show(&cluster, "CALL nuthatch.wait('demo', timeout => '10 min')");
    show(&cluster, "SELECT alias, chain, state, indexed_block, sealed_block, head_block FROM nuthatch.status");
    show(&cluster, &format!("SELECT count(*), sum({amount}) FROM {table}"));
    show(&cluster, &format!("SELECT block_number, block_time, {amount} FROM {table} ORDER BY _seq DESC LIMIT 3"));
    show(&cluster, "SELECT * FROM demo.top_receivers LIMIT 5");
    if std::io::stdin().is_terminal() {
        println!("The chain is still being followed. Try \\d demo.*, and leave with \\q.");
        cluster.command("psql").status().expect("psql starts");
    }
}

extern "C" fn ignore(_: i32) {}

fn token(cluster: &Cluster, examples: &Path) -> Option<Endpoint> {
    let (chain, mut workload) = (Chain::new(CHAIN_ID), Workload::new(1));
    workload.mine_transfers(&chain, 10_000, 100);
    let endpoint =
        chain.serve(Behaviour { max_results: Some(10_000), requests_per_second: Some(50), ..Behaviour::default() });
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(Duration::from_secs(2));
            workload.mine_transfers(&chain, 1, 100);
        }
    });
    show(cluster, &format!("SELECT nuthatch.add_chain('dev', ARRAY['{}'], chain_id => {CHAIN_ID})", endpoint.url));
    show(cluster, &format!("SELECT nuthatch.mount('demo', '{}')", cluster.import(&examples.join("token"))));
    Some(endpoint)
}

fn weth(cluster: &Cluster, examples: &Path) -> Option<Endpoint> {
    show(cluster, "SELECT nuthatch.add_chain('mainnet', ARRAY['${NUTHATCH_DEMO_RPC}'])");
    let found = cluster.db().run("SELECT coalesce(head_block::text, error) FROM nuthatch.doctor('mainnet')");
    let head: f64 =
        found.parse().unwrap_or_else(|_| panic!("RPC is not an Ethereum mainnet endpoint that works: {found}"));
    let read = |path: &str| std::fs::read_to_string(examples.join("weth").join(path)).expect("the example is whole");
    let toml = read("nuthatch.toml").replace("4719568", &(head - RECENT_BLOCKS).max(0.0).to_string());
    let files = ["abis/weth.json", "views/top_receivers.sql"].into_iter();
    cluster.db().mount(
        "demo",
        &files.fold(NestFiles::dev().file("nuthatch.toml", &toml), |nest, path| nest.file(path, &read(path))),
    );
    None
}

fn show(cluster: &Cluster, sql: &str) {
    println!("postgres=# {sql};");
    let status = cluster.command("psql").args(["--no-psqlrc", "--pset=pager=off", "--command", sql]).status();
    assert!(status.is_ok_and(|status| status.success()), "the statement failed");
}
