//! A real node, with Uniswap V2's own contracts.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use alloy_primitives::{hex, keccak256};
use nuthatch_devchain::workload::{PAIR_CREATED, SWAP, TRANSFER, account};
use serde_json::json;

use super::*;

const SENDER: &str = "0xf39Fd6e51aad88F6F4ce6aB8827279cffFb92266";

pub(super) struct Anvil {
    process: Child,
    pub url: String,
    runtime: tokio::runtime::Runtime,
}

impl Anvil {
    pub fn start() -> Self {
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let program =
            nuthatch_tests::tools().join(format!("test/node_modules/@foundry-rs/anvil-linux-{architecture}/bin/anvil"));
        let mut process =
            Command::new(program).args(["--host", "127.0.0.1", "--port", "0"]).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map_while(Result::ok);
        let url = lines.find_map(|line| Some(format!("http://{}", line.strip_prefix("Listening on ")?))).unwrap();
        std::thread::spawn(move || lines.count());
        Self { process, url, runtime: tokio::runtime::Runtime::new().unwrap() }
    }

    pub fn call(&self, method: &str, params: Value) -> Value {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string();
        let client = reqwest::Client::builder().tls_certs_only([]).build().unwrap();
        let reply = self.runtime.block_on(async {
            client.post(&self.url).header("content-type", "application/json").body(body).send().await?.bytes().await
        });
        let mut reply: Value = serde_json::from_slice(&reply.unwrap()).unwrap();
        assert!(reply["error"].is_null(), "{reply}");
        reply["result"].take()
    }

    pub fn transact(&self, to: Option<Address>, code: &str, words: &[U256]) -> Value {
        let data =
            format!("0x{code}{}", words.iter().map(|word| hex::encode(word.to_be_bytes::<32>())).collect::<String>());
        let hash =
            self.call("eth_sendTransaction", json!([{"from": SENDER, "to": to, "data": data, "gas": "0x800000"}]));
        let mut receipt = Value::Null;
        nuthatch_tests::wait_until("the transaction is mined", || {
            receipt = self.call("eth_getTransactionReceipt", json!([hash]));
            !receipt.is_null()
        });
        assert_eq!(receipt["status"], "0x1");
        receipt
    }

    pub(super) fn deploy(&self, contract: &str, argument: U256) -> Address {
        let artifact = std::fs::read(
            nuthatch_tests::tools().join(format!("test/node_modules/@uniswap/v2-core/build/{contract}.json")),
        )
        .unwrap();
        let artifact: Value = serde_json::from_slice(&artifact).unwrap();
        text(&self.transact(None, text(&artifact["bytecode"]), &[argument])["contractAddress"]).parse().unwrap()
    }

    pub(super) fn send(&self, to: Address, function: &str, words: &[U256]) -> Value {
        self.transact(Some(to), &hex::encode(&keccak256(function)[..4]), words)
    }

    /// Creates a pair, funds it and swaps through it.
    fn trade(&self, factory: Address, tokens: [Address; 2]) {
        let created = self.send(factory, "createPair(address,address)", &tokens.map(word));
        let pair: Address = format!("0x{}", &text(&created["logs"][0]["data"])[26..66]).parse().unwrap();
        let fund =
            || tokens.map(|token| self.send(token, "transfer(address,uint256)", &[word(pair), U256::from(1_000_000)]));
        fund();
        self.send(pair, "mint(address)", &[word(account(1))]);
        fund();
        self.send(
            pair,
            "swap(uint256,uint256,address,bytes)",
            &[U256::from(5), U256::ZERO, word(account(2)), U256::from(128), U256::ZERO],
        );
    }

    fn rows(&self, address: Option<Address>, signature: &str) -> Vec<String> {
        let logs = self
            .call("eth_getLogs", json!([{"fromBlock": "0x0", "address": address, "topics": [keccak256(signature)]}]));
        logs.as_array().unwrap().iter().map(row).collect()
    }
}

impl Drop for Anvil {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

pub(super) fn word(address: Address) -> U256 {
    address.into_word().into()
}

#[test]
fn a_token_and_a_factory_are_followed_through_a_reorg() {
    let (anvil, cluster) = (Anvil::start(), Cluster::start("nuthatch.segment_rows = 2"));
    let tokens = [0; 3].map(|_| anvil.deploy("ERC20", U256::MAX));
    let factory = anvil.deploy("UniswapV2Factory", U256::ZERO);
    anvil.trade(factory, [tokens[0], tokens[1]]);
    anvil.call("anvil_mine", json!([30]));

    let mut db = cluster.db();
    db.add_chain(&[&anvil.url], 20);
    let nest = NestFiles::dev().contract("token", tokens[0], &[TRANSFER]).contract("factory", factory, &[PAIR_CREATED]);
    db.mount("dex", &nest.template("pair", &[SWAP]).factory("factory", "PairCreated", "pair", "pair"));
    let mut check = |pairs: &str| {
        db.wait("dex");
        assert_same(
            &stored(&mut db, "dex.token__transfer", "value"),
            &anvil.rows(Some(tokens[0]), "Transfer(address,address,uint256)"),
        );
        assert_same(
            &stored(&mut db, "dex.pair__swap", "amount0In"),
            &anvil.rows(None, "Swap(address,uint256,uint256,uint256,uint256,address)"),
        );
        assert_eq!(
            db.run("SELECT count(*), (SELECT count(*) FROM dex.pair__swap) FROM dex.pair__children"),
            format!("{pairs}|{pairs}")
        );
    };
    check("1");
    anvil.trade(factory, [tokens[0], tokens[2]]);
    check("2");
    anvil.call("anvil_reorg", json!([7, []]));
    check("1");
    assert_eq!(db.run("SELECT reorgs, (SELECT count(*) > 0 FROM nuthatch.segments) FROM nuthatch.cursors"), "1|t");
}

#[test]
fn balances_equal_balance_of_for_every_holder() {
    let (anvil, cluster) = (Anvil::start(), Cluster::start("nuthatch.segment_rows = 5"));
    let (token, mut db, mut rng) = (anvil.deploy("ERC20", U256::MAX), cluster.db(), fastrand::Rng::with_seed(3));
    db.add_chain(&[&anvil.url], 10);
    db.mount("t", &NestFiles::dev().contract("token", token, &[TRANSFER]));
    db.run("SELECT nuthatch.add_recipe('t', 'balances'), nuthatch.add_recipe('t', 'total_supply')");
    for round in 0..4 {
        for _ in 0..10 {
            anvil.send(
                token,
                "transfer(address,uint256)",
                &[word(account(rng.u64(..8))), U256::from(rng.u128(..)) << rng.usize(..110)],
            );
        }
        db.wait("t");
        anvil.call("anvil_reorg", json!([1 + round, []]));
        db.wait("t");
        let held = (0..8).map(account).chain([SENDER.parse().unwrap()]).map(|holder| {
            let data = hex::encode_prefixed([&keccak256("balanceOf(address)")[..4], &holder.into_word()[..]].concat());
            (
                holder,
                text(&anvil.call("eth_call", json!([{"to": token, "data": data}, "latest"]))).parse::<U256>().unwrap(),
            )
        });
        let mut held: Vec<_> = held
            .filter(|(_, balance)| !balance.is_zero())
            .map(|(holder, balance)| format!("{holder:#x}|{balance}"))
            .collect();
        held.sort();
        assert_eq!(db.rows("TABLE t.token_balances ORDER BY addr"), held);
        assert_eq!(db.run("TABLE t.token_total_supply"), U256::MAX.to_string());
    }
}
