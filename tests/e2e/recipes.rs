//! The recipes, on tokens that name their parameters in their own ways.

use alloy_primitives::{B256, keccak256};
use nuthatch_devchain::Log;
use nuthatch_devchain::workload::account;

use super::*;

fn log(contract: u64, signature: &str, indexed: &[u64], data: &[u64]) -> Log {
    let word = |&value: &u64| B256::from(U256::from(value));
    let topics = [keccak256(signature)].into_iter().chain(indexed.iter().map(word)).collect();
    Log { address: account(contract), topics, data: data.iter().flat_map(word).collect(), ..Log::default() }
}

#[test]
fn each_recipe_gives_what_its_events_mean() {
    let mut rig = Rig::new(Behaviour::default());
    let (transfer, single) =
        ("Transfer(address,address,uint256)", "TransferSingle(address,address,address,uint256,uint256)");
    let nest = NestFiles::dev()
        .contract("weth", account(1), &["Transfer(address indexed src, address indexed dst, uint256 wad)", "Deposit(address indexed dst, uint256 wad)", "Withdrawal(address indexed src, uint256 wad)"])
        .contract("pair", account(2), &["Sync(uint112 reserve0, uint112 reserve1)", "Transfer(address indexed, address indexed, uint256)"])
        .contract("pair", account(5), &["Sync(uint112 reserve0, uint112 reserve1)", "Transfer(address indexed, address indexed, uint256)"])
        .contract("nft", account(3), &["Transfer(address indexed _from, address indexed _to, uint256 indexed _tokenId)"])
        .contract("multi", account(4), &[
            "TransferSingle(address indexed operator, address indexed from, address indexed to, uint256 id, uint256 value)",
            "TransferBatch(address indexed operator, address indexed from, address indexed to, uint256[] ids, uint256[] values)",
        ]);
    rig.db.mount("t", &nest);
    for recipe in
        ["balances", "total_supply", "holder_count", "reserves", "mint_burn_daily", "erc721_owners", "erc1155_owners"]
    {
        rig.db.run(&format!("SELECT nuthatch.add_recipe('t', '{recipe}')"));
    }
    rig.db.wait("t");
    assert_eq!(rig.db.run("SELECT * FROM t.weth_total_supply, t.weth_holder_count"), "0|0");
    rig.chain.mine(&[
        log(1, "Deposit(address,uint256)", &[1], &[100]),
        log(1, transfer, &[1, 2], &[30]),
        log(1, transfer, &[1, 3], &[70]),
        log(1, "Withdrawal(address,uint256)", &[2], &[5]),
        log(2, "Sync(uint112,uint112)", &[], &[1, 2]),
        log(2, transfer, &[0, 1], &[8]),
        log(5, transfer, &[0, 1], &[9]),
        log(3, transfer, &[0, 1, 7], &[]),
        log(3, transfer, &[0, 1, 8], &[]),
        log(4, single, &[9, 0, 1], &[7, 10]),
    ]);
    rig.chain.mine(&[
        log(2, "Sync(uint112,uint112)", &[], &[3, 4]),
        log(3, transfer, &[1, 2, 7], &[]),
        log(3, transfer, &[1, 0, 8], &[]),
        log(4, "TransferBatch(address,address,address,uint256[],uint256[])", &[9, 1, 2], &[64, 160, 2, 7, 7, 2, 1, 3]),
    ]);
    rig.db.wait("t");
    for (query, expected) in [
        ("right(addr, 1), balance FROM t.weth_balances", "2|25\n3|70"),
        ("* FROM t.weth_total_supply, t.weth_holder_count", "95|2"),
        ("minted, burned, mint_events, burn_events, pg_typeof(day) FROM t.weth_mint_burn_daily", "100|5|1|1|date"),
        (
            "balance, total_supply, holders FROM t.pair_balances JOIN t.pair_total_supply USING (address) JOIN t.pair_holder_count USING (address)",
            "8|8|1\n9|9|1",
        ),
        ("reserve0, reserve1 FROM t.pair_reserves", "3|4"),
        ("token_id, right(owner, 1) FROM t.nft_erc721_owners", "7|2"),
        ("right(owner, 1), token_id, balance FROM t.multi_erc1155_owners", "1|7|6\n2|7|4"),
    ] {
        assert_eq!(rig.db.run(&format!("SELECT {query} ORDER BY 1")), expected, "{query}");
    }
    rig.db.fails(
        "SELECT nuthatch.add_recipe('t', 'balances', 'nft')",
        "\"nft\" does not have the events that balances needs",
    );
    rig.db.fails("SELECT nuthatch.add_recipe('t', 'soup')", "Use one of: balances");
}

#[test]
fn deposits_count_only_where_they_are_not_transfers_too() {
    let mut rig = Rig::new(Behaviour::default());
    let events = [
        "Transfer(address indexed a, address indexed b, uint256 c)",
        "Deposit(address indexed dst, uint256 wad)",
        "Withdrawal(address indexed src, uint256 wad)",
    ];
    rig.db.mount("t", &NestFiles::dev().contract("w", account(1), &events).contract("w", account(2), &events));
    rig.db.run("SELECT nuthatch.add_recipe('t', 'balances')");
    let deposit = |contract| log(contract, "Deposit(address,uint256)", &[1], &[100]);
    rig.chain.mine(&[deposit(1), deposit(2), log(2, "Transfer(address,address,uint256)", &[0, 1], &[100])]);
    rig.db.wait("t");
    assert_eq!(rig.db.run("SELECT balance FROM t.w_balances"), "100\n100");
}
