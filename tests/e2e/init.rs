//! From an address to a mount, on a real node, with the three ABI services played on loopback.

use std::sync::Arc;

use alloy_primitives::{B256, hex, keccak256};
use nuthatch_tests::Mock;
use serde_json::json;

use super::anvil::{Anvil, word};
use super::*;

const KEY: &str = "EtherscanKey123";
const GIVEN: &str = r#"abi => '["event Old(uint256 a, uint256 b)", "event Other()"]'"#;

/// Deploys runtime code, and returns its address and block.
fn deploy(anvil: &Anvil, code: &str) -> (Address, u64) {
    anvil.call("anvil_mine", json!([20]));
    let receipt = anvil.transact(None, &format!("60{:02x}8060095f395ff3{code}", code.len() / 2), &[]);
    (text(&receipt["contractAddress"]).parse().unwrap(), number(&receipt["blockNumber"]))
}

/// Code that logs its input as an event of two numbers.
fn emitter(event: &str) -> String {
    format!("365f5f377f{}365fa100", hex::encode(keccak256(format!("{event}(uint256,uint256)"))))
}

fn slot(name: &str) -> B256 {
    let hash: U256 = keccak256(format!("eip1967.proxy.{name}")).into();
    (hash - U256::from(1)).into()
}

/// Code that takes an input of one word for an upgrade, and delegates any other.
fn proxy() -> String {
    let (slot, upgraded) = (hex::encode(slot("implementation")), hex::encode(keccak256("Upgraded(address)")));
    format!("36602014603457365f5f375f5f365f7f{slot}545af4005b5f35807f{slot}557f{upgraded}5f5fa200")
}

fn emit(anvil: &Anvil, contract: Address, a: u64) {
    anvil.transact(Some(contract), "", &[U256::from(a), U256::ZERO]);
}

fn abi(event: &str) -> Value {
    let inputs = ["a", "b"].map(|name| json!({"name": name, "type": "uint256", "indexed": false}));
    json!([{"type": "constructor"}, {"type": "event", "name": event, "inputs": inputs}])
}

/// Plays all three services. Each knows the listed addresses, with the body to send for each.
fn services(sourcify: &[(Address, Value)], etherscan: &[(Address, Value)], blockscout: &[(Address, Value)]) -> Mock {
    let known = [sourcify.to_vec(), etherscan.to_vec(), blockscout.to_vec()];
    Mock::serve(move |target, _| {
        let prefixes = [
            format!("/s/v2/contract/{CHAIN_ID}/0x"),
            format!("/e?apikey={KEY}&chainid={CHAIN_ID}&module=contract&action=getsourcecode&address=0x"),
            format!("/b/{CHAIN_ID}/api/v2/smart-contracts/0x"),
        ];
        let Some(service) = prefixes.iter().position(|prefix| target.starts_with(prefix)) else {
            return (200, json!({"status": "0", "result": format!("Invalid API Key in {target}")}).to_string());
        };
        let found = known[service].iter().find(|(address, _)| target.contains(&address.to_string()));
        let source = |abi: String| json!({"status": "1", "result": [{"ABI": abi, "Implementation": ""}]}).to_string();
        match (service, found) {
            (1, Some((_, abi))) => (200, source(abi.to_string())),
            (1, None) => (200, source("Contract source code not verified".to_owned())),
            (_, Some((_, body))) => (200, body.to_string()),
            (_, None) => (404, "{}".to_owned()),
        }
    })
}

fn server(services: &Mock, node: &str) -> (Cluster, Db) {
    let url = &services.url;
    let cluster = Cluster::start(&format!(
        "nuthatch.sourcify_url = '{url}/s'\nnuthatch.etherscan_url = '{url}/e'\nnuthatch.etherscan_key = '{KEY}'
        nuthatch.blockscout_url = '{url}/b/{{chain_id}}'"
    ));
    let mut db = cluster.db();
    db.add_chain(&[node], FINALITY);
    (cluster, db)
}

/// A node in front of anvil. `interfere` may give a `result` or an `error` in place of anvil's.
fn front(anvil: &Arc<Anvil>, interfere: fn(&str, &Value) -> Option<Value>) -> Mock {
    let anvil = anvil.clone();
    Mock::serve(move |_, body| {
        let answer = |call: &Value| {
            let (method, params) = (text(&call["method"]), &call["params"]);
            let mut reply =
                interfere(method, params).unwrap_or_else(|| json!({"result": anvil.call(method, params.clone())}));
            reply["id"] = call["id"].clone();
            reply
        };
        let reply: Value = match serde_json::from_str(body).unwrap() {
            Value::Array(calls) => calls.iter().map(answer).collect(),
            call => answer(&call),
        };
        (200, reply.to_string())
    })
}

/// Mounts a contract, waits for it, and returns the notices of `init`.
#[track_caller]
fn init(db: &mut Db, alias: &str, address: Address, more: &[&str]) -> String {
    db.notices();
    let more: Vec<_> = more.iter().map(|argument| format!(", {argument}")).collect();
    db.run(&format!("SELECT nuthatch.init('{alias}', '{address}'{})", more.concat()));
    let notices = db.notices();
    db.wait(alias);
    notices
}

#[track_caller]
fn assert_starts(notices: &str, block: u64) {
    assert!(notices.lines().any(|line| line.ends_with(&format!(" from block {block}"))), "not {block}: {notices}");
}

#[test]
fn an_upgraded_proxy_has_the_events_of_every_implementation() {
    let anvil = Arc::new(Anvil::start());
    let [(old, _), (new, _), (proxy, deployed)] =
        [emitter("Old"), emitter("New"), proxy()].map(|code| deploy(&anvil, &code));
    for (implementation, a) in [(old, 1), (new, 2)] {
        anvil.transact(Some(proxy), "", &[word(implementation)]);
        emit(&anvil, proxy, a);
    }
    let inputs = json!([{"name": "implementation", "type": "address", "indexed": true}]);
    // The deployment block that this service gives is too late.
    let own = json!({
        "abi": [{"type": "event", "name": "Upgraded", "inputs": inputs}],
        "deployment": {"blockNumber": (deployed + 3).to_string()},
    });
    let services =
        services(&[(proxy, own)], &[(new, abi("New"))], &[(old, json!({"is_verified": true, "abi": abi("Old")}))]);
    let (_cluster, mut db) = server(&services, &anvil.url);
    let check = |db: &mut Db, alias: &str| {
        assert_starts(&init(db, alias, proxy, &[]), deployed);
        let table = format!("{alias}.{alias}_");
        let sql = format!("SELECT o.a, n.a, (SELECT count(*) FROM {table}_upgraded) FROM {table}_old o, {table}_new n");
        assert_eq!(db.run(&sql), "1|2|2");
    };
    check(&mut db, "p");
    let again = format!("SELECT nuthatch.init('p', '{proxy:#x}') = nid FROM nuthatch.status WHERE alias = 'p'");
    assert_eq!(db.run(&again), "t");

    // Without the logs of upgrades, old state shows the same implementations.
    let node = front(&anvil, |method, params| {
        let is_search = method == "eth_getLogs" && params[0]["topics"] == json!([[keccak256("Upgraded(address)")]]);
        is_search.then(|| json!({"error": {"code": 4444, "message": "pruned history unavailable"}}))
    });
    db.add_chain(&[&node.url], FINALITY);
    check(&mut db, "q");
}

#[test]
fn clones_and_beacons_lead_to_their_implementation() {
    let anvil = Anvil::start();
    let (logic, _) = deploy(&anvil, &emitter("Old"));
    let (clone, _) =
        deploy(&anvil, &format!("363d3d373d3d3d363d73{}5af43d82803e903d91602b57fd5bf3", hex::encode(logic)));
    let (beacon, _) = deploy(&anvil, &format!("73{}5f5260205ff3", hex::encode(logic)));
    let (beaconed, _) = deploy(&anvil, &emitter("Old"));
    anvil.call("anvil_setStorageAt", json!([beaconed, slot("beacon"), beacon.into_word()]));
    let services = services(&[(logic, json!({"abi": abi("Old")}))], &[], &[]);
    let (_cluster, mut db) = server(&services, &anvil.url);
    for (alias, contract) in [("c", clone), ("b", beaconed)] {
        emit(&anvil, contract, 7);
        assert!(init(&mut db, alias, contract, &[]).contains("own events are left out"));
        assert_eq!(db.run(&format!("SELECT a FROM {alias}.{alias}__old")), "7");
    }
}

#[test]
fn a_failed_look_up_names_the_way_out_which_needs_no_service() {
    let (anvil, services) = (Anvil::start(), services(&[], &[], &[]));
    let (contract, deployed) = deploy(&anvil, &emitter("Old"));
    (1..=3).for_each(|a| emit(&anvil, contract, a));
    let (_cluster, mut db) = server(&services, &anvil.url);
    let error = db.try_rows(&format!("SELECT nuthatch.init('t', '{contract}')")).unwrap_err();
    for words in ["Sourcify: 127.0.0.1", "source code not verified", "Blockscout: 127.0.0.1", "abi =>"] {
        assert!(error.contains(words), "{error}");
    }

    services.take_requests();
    let from_second = format!("start_block => {}", deployed + 2);
    let cases = [
        ("a", "events => '{Old}'", deployed, "6"),
        ("b", from_second.as_str(), deployed + 2, "5"),
        ("c", "recent_blocks => 1", deployed + 3, "3"),
    ];
    for (alias, argument, start, sum) in cases {
        assert_starts(&init(&mut db, alias, contract, &[GIVEN, argument]), start);
        assert_eq!(db.run(&format!("SELECT sum(a) FROM {alias}.{alias}__old")), sum);
    }
    assert_eq!(db.run("SELECT to_regclass('a.a__other') IS NULL, to_regclass('b.b__other') IS NULL"), "t|f");
    assert!(services.take_requests().is_empty());

    let refusals = [
        ("'0x12'".to_owned(), "is not a contract's address"),
        (format!("'{}'", Address::repeat_byte(7)), "found no contract"),
        (format!("'{contract}', chain => 'base'"), "has not been added"),
        (format!("'{contract}', {GIVEN}, events => '{{Gone}}'"), "Its events are: Old, Other"),
        (format!("'{contract}', abi => '7'"), "holds no ABI"),
        (format!("'{contract}', start_block => 1, recent_blocks => 1"), "cannot use both"),
    ];
    for (arguments, words) in refusals {
        db.fails(&format!("SELECT nuthatch.init('t', {arguments})"), words);
    }
}

#[test]
fn an_address_on_two_chains_needs_a_choice() {
    let (anvil, services) = (Arc::new(Anvil::start()), services(&[], &[], &[]));
    let (contract, _) = deploy(&anvil, &emitter("Old"));
    let twin = front(&anvil, |method, _| (method == "eth_chainId").then(|| json!({"result": "0x7"})));
    let (_cluster, mut db) = server(&services, &anvil.url);
    db.run(&format!("SELECT nuthatch.add_chain('twin', ARRAY['{}'], chain_id => 7)", twin.url));
    db.fails(&format!("SELECT nuthatch.init('t', '{contract}', {GIVEN})"), "chain => 'dev'");

    // For this chain the services echo the request, and so the key.
    let error = db.try_rows(&format!("SELECT nuthatch.init('t', '{contract}', chain => 'twin')")).unwrap_err();
    assert!(error.contains("Invalid API Key") && !error.contains(KEY), "{error}");

    init(&mut db, "t", contract, &[GIVEN, "chain => 'twin'"]);
    assert_eq!(db.run("SELECT chain FROM nuthatch.status"), "twin");
}

#[test]
fn the_start_is_never_later_than_the_first_log() {
    /// Whether a call asks for state before block 30.
    fn is_old(method: &str, params: &Value) -> bool {
        ["eth_getCode", "eth_getBalance"].contains(&method) && params[1] != "latest" && number(&params[1]) < 30
    }
    let (anvil, services) = (Arc::new(Anvil::start()), services(&[], &[], &[]));
    let (quiet, _) = deploy(&anvil, &emitter("Old"));
    let (loud, _) = deploy(&anvil, &emitter("Old"));
    emit(&anvil, loud, 1);
    anvil.call("anvil_mine", json!([40]));
    let pruned = front(&anvil, |method, params| {
        is_old(method, params).then(|| json!({"error": {"code": -32000, "message": "missing trie node"}}))
    });
    let feigning = front(&anvil, |method, params| match (is_old(method, params), method) {
        (true, _) => Some(json!({"result": "0x"})),
        (false, "eth_getBalance") => Some(json!({"result": "0x1"})),
        _ => None,
    });
    // It shows the contract as if it had been deployed again, after its log.
    let redeployed = front(&anvil, |method, params| {
        (method == "eth_getCode" && params[1] != "latest" && number(&params[1]) < 60).then(|| json!({"result": "0x"}))
    });
    let (_cluster, mut db) = server(&services, &anvil.url);
    let cases = [
        ("p", &pruned, quiet, "missing trie node"),
        ("f", &feigning, quiet, "empty state"),
        ("r", &redeployed, loud, "has logs from before block 60"),
    ];
    for (alias, node, contract, words) in cases {
        db.add_chain(&[&node.url], FINALITY);
        let notices = init(&mut db, alias, contract, &[GIVEN]);
        assert_starts(&notices, 0);
        assert!(notices.contains(words), "{notices}");
    }
}
