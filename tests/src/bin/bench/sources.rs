//! What each source beyond events adds to one backfill.

use std::time::Instant;

use nuthatch_devchain::workload::{TOKEN, TRANSFER};
use nuthatch_devchain::{Behaviour, Chain, Log};
use nuthatch_tests::{CHAIN_ID, Cluster, Kubo, NestFiles, components};

use crate::indexing::{build, provider};
use crate::{Options, median, record_time, row};

const NAMED: &str = "Named(string uri)";
const PER_BLOCK: usize = 100;
const RUNS: usize = 3;

const CALLS: &str = "[[calls]]\nname = 'echo'\non = 'token__named'\ncontract_column = 'address'\nsignature = 'echo(string uri)'\nargs = ['{uri}']";
const IPFS: &str = "[[ipfs]]\nname = 'meta'\non = 'token__named'\ncid_column = 'uri'";
const HANDLER: &str = "[[handlers]]\nname = 'copied'\ncomponent = 'handler.wasm'\ninputs = ['token__transfer']\ncolumns = [{ name = 'value', type = 'uint256' }]";

/// Each block has a hundred transfers, and one event that names a document of its own.
pub fn compare(options: &Options) {
    let (blocks, kubo) = (options.scaled(10_000).max(1), Kubo::start());
    let files: Vec<_> = (0..blocks).map(|n| (n.to_string(), format!(r#"{{"n": {n}}}"#).into_bytes())).collect();
    let directory = kubo.add_sharded_directory(&files);
    let (chain, (events, _)) = build(Chain::new(CHAIN_ID), options.seed, blocks, |workload, n| {
        let mut logs = workload.transfers(TOKEN, PER_BLOCK);
        logs.push(Log::event(TOKEN, NAMED, &[&format!("ipfs://{directory}/{n}")]));
        logs
    });
    let cases = [
        ("events alone", "", "token__transfer", blocks * PER_BLOCK),
        ("a pass-through handler on every event", HANDLER, "copied", blocks * PER_BLOCK),
        ("a call in every block", CALLS, "echo", blocks),
        ("a document in every block", IPFS, "meta", blocks),
        ("[extract] blocks", "[extract]\nblocks = true", "blocks WHERE transaction_count > 0", blocks),
        ("[extract] tx_from", "[extract]\ntx_from = true", "token__named WHERE tx_from IS NOT NULL", blocks),
    ];
    // The cases take turns, so that a slow spell of the machine falls on all of them.
    let round = |_| cases.map(|(_, section, table, rows)| backfill(&chain, &kubo, section, table, rows));
    let (rounds, mut plain) = ((0..RUNS).map(round).collect::<Vec<_>>(), None);
    for (case, (label, .., rows)) in cases.into_iter().enumerate() {
        let (indexed, complete): (Vec<_>, Vec<_>) = rounds.iter().map(|round| round[case]).unzip();
        let (indexed, complete) = (median(indexed), median(complete));
        record_time(label, complete);
        let (rate, ratio) = (events as f64 / indexed, indexed / *plain.get_or_insert(indexed));
        row(label, format!("{rate:>9.0} events/s {ratio:>5.2}x the time, {rows} rows after {complete:.2} s"));
    }
}

/// The seconds until the mount has caught up, and until a table has all its rows.
fn backfill(chain: &Chain, kubo: &Kubo, section: &str, table: &str, rows: usize) -> (f64, f64) {
    let cluster = Cluster::start(&format!("nuthatch.ipfs_gateways = '{}'", kubo.gateway_url));
    let (mut db, endpoint) = (cluster.db(), chain.serve(Behaviour { has_transactions: true, ..provider() }));
    let urls = format!("ARRAY['{}']", endpoint.url);
    db.run(&format!("SELECT nuthatch.add_chain('dev', {urls}, chain_id => {CHAIN_ID}, state_rpc_urls => {urls})"));
    let folder = cluster.path().join("nest");
    NestFiles::dev().contract("token", TOKEN, &[TRANSFER, NAMED]).toml(section).save(&folder);
    std::fs::write(folder.join("handler.wasm"), components::pass_through()).expect("it can be written");

    let began = Instant::now();
    db.run(&format!("SELECT nuthatch.mount('n', '{}')", folder.display()));
    db.run("CALL nuthatch.wait('n')");
    let indexed = began.elapsed().as_secs_f64();
    db.until(&format!("SELECT count(*) FROM n.{table}"), &rows.to_string());
    (indexed, began.elapsed().as_secs_f64())
}
