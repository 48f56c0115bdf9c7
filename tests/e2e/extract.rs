//! `[extract]`: blocks, transactions and senders.

use nuthatch_devchain::Log;
use nuthatch_devchain::workload::{TRANSFER, account};
use serde_json::json;

use super::anvil::Anvil;
use super::*;

fn with_transactions() -> Behaviour {
    Behaviour { has_transactions: true, ..Behaviour::default() }
}

/// A token whose ABI has a function too.
fn token(address: Address, function: &str) -> NestFiles {
    let abi = json!([format!("event {TRANSFER}"), format!("function {function}")]);
    NestFiles::dev().contract("token", address, &[]).file("abis/token.json", &abi.to_string())
}

#[test]
fn every_block_has_a_row_through_lag_skipped_heights_and_reorgs() {
    let mut rig = Rig::new(Behaviour { lag: (0.2, 30), ..with_transactions() });
    rig.chain.mine_empty(500);
    rig.chain.skip_height(&[]);
    rig.mine(500, 2);
    rig.db.mount("b", &NestFiles::dev().toml("[extract]\nblocks = true\nstart_block = 3"));
    rig.db.until("SELECT indexed_block FROM nuthatch.status", "1002");
    rig.endpoint.behave(|behaviour| behaviour.lag = (0.0, 0));
    let check = |db: &mut Db, expected: &str| {
        db.wait("b");
        let linked = "SELECT count(*), min(block_number), max(block_number), sum(transaction_count),
            bool_and(parent_hash = before AND tx_hash = block_hash AND l1_block_number = 1000 + block_number / 4)
            FROM (SELECT *, lag(block_hash) OVER (ORDER BY block_number) AS before FROM b.blocks) AS b";
        assert_eq!(db.run(linked), expected);
    };
    // Two transfers share a transaction.
    check(&mut rig.db, "999|3|1002|500|t");
    rig.chain.reorg(4, &vec![Vec::new(); 5]);
    check(&mut rig.db, "1000|3|1003|496|t");
    assert_eq!(rig.db.run("SELECT sum(rows) FROM nuthatch.segments"), "900");
    assert_eq!(rig.db.run("SELECT * FROM nuthatch.verify('b')"), "");
    assert_eq!(rig.endpoint.traffic().count("eth_getLogs"), 0);
}

#[test]
fn senders_and_l1_blocks_cost_only_the_blocks_that_have_rows() {
    let mut rig = Rig::with(Chain::new(CHAIN_ID).without_log_timestamps(), with_transactions(), "");
    for _ in 0..80 {
        rig.chain.mine_empty(99);
        rig.mine(1, 5);
    }
    rig.db.mount("t", &NestFiles::token().toml("[extract]\ntx_from = true\nl1_blocks = true"));
    let check = |rig: &mut Rig| {
        rig.check("t");
        assert_eq!(
            rig.db.run("SELECT count(*) FROM t.token__transfer WHERE tx_from IS DISTINCT FROM left(tx_hash, 42)"),
            "0"
        );
        assert_same(
            &rig.db.rows("SELECT block_number, block_hash, block_timestamp, l1_block_number FROM t.l1_blocks ORDER BY 1"),
            &rig.db.rows("SELECT DISTINCT block_number, block_hash, block_timestamp, 1000 + block_number / 4 FROM t.token__transfer ORDER BY 1"),
        );
    };
    check(&mut rig);
    let asked = rig.endpoint.traffic().headers.len();
    assert!((80..100).contains(&asked), "{asked}");
    rig.chain.reorg(3, &[Vec::new(), rig.workload.transfers(TOKEN, 3), Vec::new(), Vec::new()]);
    check(&mut rig);
    assert_eq!(rig.db.run("SELECT * FROM nuthatch.verify('t')"), "");
}

#[test]
fn a_transaction_is_decoded_or_else_kept_raw() {
    let mut rig = Rig::new(with_transactions());
    let paid =
        |contract: Address| Log::event(contract, TRANSFER, &[&account(1).to_string(), &account(2).to_string(), "5"]);
    let short = Log { data: Vec::new(), ..paid(TOKEN) };
    let (unknown, empty) = (Log::event(TOKEN, "Other()", &[]), Log { address: TOKEN, ..Log::default() });
    rig.chain.mine(&[paid(TOKEN)]);
    rig.chain.mine(&[paid(account(9)), paid(TOKEN), short, unknown, empty]);
    rig.chain.mine_empty(100);
    let nest = token(TOKEN, "Transfer(address, address to, uint256 amount)")
        .toml("start_block = 2\n[extract]\ntop_level_calls = true");
    rig.db.mount("all", &nest);
    rig.db.mount("some", &nest.toml("selectors = ['0xddf252ad']"));
    rig.db.wait("all");
    rig.db.wait("some");
    assert_eq!(
        rig.db.run(r#"SELECT block_number, log_index, "to", amount, tx_from = left(tx_hash, 42) FROM "all".token__call_transfer"#),
        format!("2|750001|{:#x}|5|t", account(2))
    );
    let raw = |alias: &str| {
        format!(r#"SELECT tx_index, length(selector), length(input) FROM "{alias}".calls_raw ORDER BY 1"#)
    };
    assert_eq!(rig.db.rows(&raw("all")), ["2|10|138", "3|10|10", "4|2|2"]);
    assert_eq!(rig.db.rows(&raw("some")), ["2|10|138"]);
}

#[test]
fn blocks_and_transactions_match_a_real_node_through_a_reorg() {
    let (anvil, cluster) = (Anvil::start(), Cluster::start("nuthatch.segment_rows = 2"));
    let contract = anvil.deploy("ERC20", U256::MAX);
    let send = |function: &str, amount: u64| {
        anvil.send(
            contract,
            &format!("{function}(address,uint256)"),
            &[account(1).into_word().into(), U256::from(amount)],
        );
    };
    (1..4).for_each(|amount| send("transfer", amount));
    send("approve", 9);
    anvil.call("anvil_mine", json!([30]));

    let mut db = cluster.db();
    db.add_chain(&[&anvil.url], 20);
    let nest = token(contract, "transfer(address to, uint256 value) returns (bool)");
    db.mount("x", &nest.toml("[extract]\nblocks = true\ntop_level_calls = true\ntx_from = true"));
    let sender = text(&anvil.call("eth_accounts", json!([]))[0]).to_lowercase();
    let mut check = |amounts: &str| {
        db.wait("x");
        let block = |height: u64| {
            let block = anvil.call("eth_getBlockByNumber", json!([format!("{height:#x}"), false]));
            let figures = ["timestamp", "gasUsed", "gasLimit", "baseFeePerGas", "size"]
                .map(|key| number(&block[key]).to_string());
            format!(
                "{}|{}|{}",
                text(&block["hash"]),
                figures.join("|"),
                block["transactions"].as_array().unwrap().len()
            )
        };
        let expected: Vec<_> = (0..=number(&anvil.call("eth_blockNumber", json!([])))).map(block).collect();
        let found = db.rows(
            "SELECT block_hash, block_timestamp, gas_used, gas_limit, base_fee_per_gas, size, transaction_count
            FROM x.blocks ORDER BY block_number",
        );
        assert_same(&found, &expected);
        let calls = "SELECT string_agg(value::text, ',' ORDER BY value), tx_from, count(*) = (SELECT count(*) FROM x.token__call_transfer)
            FROM x.token__call_transfer JOIN x.token__transfer USING (block_hash, tx_hash, tx_index, tx_from, value) GROUP BY 2";
        assert_eq!(db.run(calls), format!("{amounts}|{sender}|t"));
        assert_eq!(db.run("SELECT block_number, selector FROM x.calls_raw"), "5|0x095ea7b3");
    };
    check("1,2,3");
    (4..7).for_each(|amount| send("transfer", amount));
    check("1,2,3,4,5,6");
    anvil.call("anvil_reorg", json!([2, []]));
    check("1,2,3,4");
}
