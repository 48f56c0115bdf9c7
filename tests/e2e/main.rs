//! End-to-end tests through SQL, each on a server of its own.

mod addresses;
mod anvil;
mod backups;
mod calls;
mod citizen;
mod clients;
mod dialect;
mod documents;
mod entities;
mod examples;
mod extract;
mod factories;
mod formats;
mod handlers;
mod init;
mod mainnet;
mod migration;
mod mounting;
mod object_store;
mod packages;
mod providers;
mod publish;
mod push;
mod pushdown;
mod reading;
mod recipes;
mod recovery;
mod roost;
mod simulation;
mod upgrade;

use alloy_primitives::{Address, U256};
use nuthatch_devchain::workload::{TOKEN, Workload};
use nuthatch_devchain::{Behaviour, Chain, Endpoint};
use nuthatch_tests::{CHAIN_ID, Cluster, Db, NestFiles};
use serde_json::Value;

const FINALITY: u64 = 10;

/// A server whose chain `dev` is served by one endpoint.
struct Rig {
    db: Db,
    cluster: Cluster,
    chain: Chain,
    endpoint: Endpoint,
    workload: Workload,
}

impl Rig {
    fn new(behaviour: Behaviour) -> Self {
        Self::with(Chain::new(CHAIN_ID), behaviour, "")
    }

    fn with(chain: Chain, behaviour: Behaviour, settings: &str) -> Self {
        let (cluster, endpoint) =
            (Cluster::start(&format!("nuthatch.segment_rows = 300\n{settings}")), chain.serve(behaviour));
        let mut db = cluster.db();
        db.add_chain(&[&endpoint.url], FINALITY);
        Self { db, cluster, chain, endpoint, workload: Workload::new(7) }
    }

    /// With 1,000 transfers indexed as `t`, of which some are sealed.
    fn indexed(behaviour: Behaviour) -> Self {
        let mut rig = Self::new(behaviour);
        rig.mine(100, 10);
        rig.db.mount("t", &NestFiles::token());
        rig.check("t");
        rig
    }

    /// A new connection has none of the pages that the old one has decoded.
    fn reconnect(&mut self) {
        self.db = self.cluster.db();
    }

    fn worker_peak_kb(&mut self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.db.run("SELECT pid FROM nuthatch.cursors")));
        status.unwrap().split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    fn mine(&mut self, blocks: usize, per_block: usize) {
        self.workload.mine_transfers(&self.chain, blocks, per_block);
    }

    /// Waits for the head, and compares the mount's transfers with the chain's.
    #[track_caller]
    fn check(&mut self, alias: &str) {
        self.db.wait(alias);
        assert_same(
            &stored(&mut self.db, &format!("{alias}.token__transfer"), "value"),
            &canonical(&self.chain, TOKEN),
        );
    }
}

/// Each row's place in the chain, and one amount.
fn stored(db: &mut Db, table: &str, amount: &str) -> Vec<String> {
    db.rows(&format!(
        "SELECT block_number, block_hash, tx_hash, log_index, {amount} FROM {table} ORDER BY 1, tx_index, 4, 5"
    ))
}

/// What [`stored`] should give for a contract whose logs begin their data with the amount.
fn canonical(chain: &Chain, contract: Address) -> Vec<String> {
    chain
        .logs(0..=chain.head())
        .iter()
        .filter(|log| text(&log["address"]) == format!("{contract:#x}"))
        .map(row)
        .collect()
}

fn row(log: &Value) -> String {
    let amount: U256 = text(&log["data"])[..66].parse().unwrap();
    format!(
        "{}|{}|{}|{}|{amount}",
        number(&log["blockNumber"]),
        text(&log["blockHash"]),
        text(&log["transactionHash"]),
        number(&log["logIndex"])
    )
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn number(value: &Value) -> u64 {
    u64::from_str_radix(&text(value)[2..], 16).unwrap()
}

#[track_caller]
fn assert_same(found: &[String], expected: &[String]) {
    let first = found.iter().zip(expected).find(|(a, b)| a != b);
    assert!(
        first.is_none() && found.len() == expected.len(),
        "{} rows for {}; first difference: {first:?}",
        found.len(),
        expected.len()
    );
}

/// The seeds that a seeded test runs. `NUTHATCH_SEEDS` is a count, or a range such as `19..20`.
fn seeds(default: u64) -> std::ops::Range<u64> {
    let Ok(setting) = std::env::var("NUTHATCH_SEEDS") else { return 0..default };
    let (first, end) = setting.split_once("..").unwrap_or(("0", &setting));
    first.parse().unwrap()..end.parse().unwrap()
}
