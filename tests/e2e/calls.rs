//! `[[calls]]`. A contract of the dev chain returns its arguments and then the block's hash.

use nuthatch_devchain::workload::{TRANSFER, account};
use nuthatch_devchain::{Log, NO_CODE};
use serde_json::json;

use super::anvil::Anvil;
use super::*;

const PARAMS: &str = "uint256 n, address who, bool ok, int24 small, int64 mid, int256 big, bytes blob, string note, (uint8 a, string b) pair";
const COLUMNS: &str = "n, who, ok, small, mid, big, blob, note, pair";

/// A call with an `n` that ends in the byte 0xff reverts.
fn noted(n: u64) -> Log {
    let big = if n.is_multiple_of(200) { format!("-1{}", "0".repeat(50)) } else { format!("-{}", n + 1) };
    let values = [
        (if n.is_multiple_of(7) { n * 256 + 255 } else { n * 256 }).to_string(),
        account(n % 3).to_string(),
        n.is_multiple_of(2).to_string(),
        format!("-{}", n % 5 + 1),
        n.to_string(),
        big,
        format!("0x{}", "ab".repeat(n as usize % 40 + 1)),
        format!("note{}", n % 4),
        format!("({}, b{n})", n % 9),
    ];
    let declaration = format!("Noted({})", PARAMS.replace("uint8 a, string b", "uint8,string"));
    Log::event(TOKEN, &declaration, &values.each_ref().map(String::as_str))
}

/// Blocks that have ten different logs each, and one of them twice.
fn blocks(numbers: std::ops::Range<u64>) -> Vec<Vec<Log>> {
    numbers.map(|block| (0..11).map(|i| noted(10 * block + i % 10)).collect()).collect()
}

fn mine(chain: &Chain, numbers: std::ops::Range<u64>) {
    for logs in blocks(numbers) {
        chain.mine(&logs);
    }
}

fn events() -> NestFiles {
    NestFiles::dev().contract("token", TOKEN, &[&format!("Noted({PARAMS})")])
}

fn echo(nest: NestFiles, outputs: &str) -> NestFiles {
    let args = json!(COLUMNS.split(", ").map(|column| format!("{{{column}}}")).collect::<Vec<_>>());
    nest.toml("[[calls]]\nname = 'echo'\non = 'token__noted'\ncontract_column = 'address'")
        .toml(&format!("signature = 'echo({PARAMS}) {outputs}'\nargs = {args}"))
}

fn typed() -> NestFiles {
    echo(events(), &format!("view returns ({PARAMS})"))
}

/// Gives the chain an endpoint of its own for state.
fn with_state(rig: &mut Rig, behaviour: Behaviour) -> Endpoint {
    let (logs, state) = (&rig.endpoint.url, rig.chain.serve(behaviour));
    rig.db.run(&format!("SELECT nuthatch.add_chain('dev', ARRAY['{logs}'], state_rpc_urls => ARRAY['{}'])", state.url));
    state
}

/// Each distinct event has one row, from its own block, whose outputs are its values or else NULL.
#[track_caller]
fn check_echo(rig: &mut Rig) {
    rig.db.wait("c");
    assert_same(&stored(&mut rig.db, "c.token__noted", "n"), &canonical(&rig.chain, TOKEN));
    let blank = COLUMNS.split(", ").map(|column| format!("CASE WHEN n % 256 < 255 THEN {column} END"));
    let expected = rig.db.rows(&format!(
        "SELECT block_number, log_index + 500000, block_timestamp, address, n % 256 = 255,
            CASE WHEN n % 256 < 255 THEN substr(block_hash, 3) ELSE '0x' END, {}
        FROM c.token__noted WHERE log_index < 10 ORDER BY 1, 2",
        blank.collect::<Vec<_>>().join(", ")
    ));
    let found = rig.db.rows(&format!(
        "SELECT block_number, log_index, block_timestamp, address, reverted, right(result, 64), {COLUMNS}
        FROM c.echo ORDER BY 1, 2"
    ));
    assert_same(&found, &expected);
}

#[test]
fn calls_are_the_same_whether_added_later_followed_or_backfilled() {
    let mut rig = Rig::new(Behaviour::default());
    let _state = with_state(&mut rig, Behaviour::default());
    mine(&rig.chain, 0..50);
    rig.db.mount("t", &events());
    rig.db.wait("t");
    rig.db.mount("c", &typed());
    check_echo(&mut rig);
    for round in 1..=4 {
        mine(&rig.chain, 100 * round..100 * round + 8);
        check_echo(&mut rig);
        rig.chain.reorg(round, &blocks(100 * round + 50..100 * round + 56));
        check_echo(&mut rig);
    }
    rig.chain.mine_empty(2 * FINALITY);
    check_echo(&mut rig);
    assert_eq!(rig.db.run("SELECT * FROM nuthatch.verify('c')"), "");

    let segments = "SELECT hash FROM nuthatch.segments WHERE table_name = 'echo' ORDER BY first_block";
    let followed = rig.db.rows(segments);
    assert_eq!(followed.len(), 3);
    rig.endpoint.behave(|behaviour| behaviour.max_range = Some(7));
    rig.db.run("SELECT nuthatch.rewind('dev', -1)");
    check_echo(&mut rig);
    assert_eq!(rig.db.rows(segments), followed);
    assert_eq!(rig.endpoint.traffic().count("eth_call"), 0);
}

#[test]
fn a_question_is_asked_once_for_all_nests_and_not_again_when_final() {
    let mut rig = Rig::new(Behaviour::default());
    let state = with_state(&mut rig, Behaviour::default());
    rig.chain.mine_empty(20);
    rig.db.mount("c", &typed());
    rig.db.mount("raw", &echo(events(), ""));
    rig.db.wait("c");
    rig.db.wait("raw");
    mine(&rig.chain, 0..6);
    check_echo(&mut rig);
    rig.chain.mine_empty(2 * FINALITY);
    check_echo(&mut rig);
    assert_eq!(rig.db.run("SELECT count(*) FROM c.echo JOIN raw.echo USING (content_address, result)"), "60");
    let traffic = state.traffic();
    assert_eq!(traffic.count("eth_call"), 60);
    assert!(traffic.requests < 20 && traffic.headers.is_empty(), "{traffic:?}");

    // A table that comes later, after the worker has forgotten all, takes the stored answers.
    rig.cluster.control("restart");
    rig.db = rig.cluster.db();
    rig.db.mount("later", &echo(events(), " returns (bytes32 word)"));
    rig.db.wait("later");
    assert_eq!(
        rig.db.run("SELECT count(*) FROM later.echo JOIN raw.echo USING (content_address, result, reverted)"),
        "60"
    );
    assert_eq!(state.traffic().count("eth_call"), 60);

    let by_the_rule = "SELECT bool_and(content_address = '0x' || encode(sha256(int8send(31337) || '\\x1f'::bytea
        || int8send(block_number) || convert_to(chr(31) || address || chr(31) || calldata, 'UTF8')), 'hex')) FROM c.echo";
    assert_eq!(rig.db.run(by_the_rule), "t");
}

#[test]
fn an_endpoint_that_fails_makes_no_row() {
    let mut rig = Rig::new(Behaviour::default());
    let state = with_state(&mut rig, Behaviour { forgets_state_below: 20, ..Behaviour::default() });
    mine(&rig.chain, 0..40);
    rig.db.mount("c", &typed());
    rig.db.until("SELECT state, last_error LIKE '%missing trie node%' FROM nuthatch.status", "stalled|t");
    state.behave(|b| (b.forgets_state_below, b.refuses_call_by_hash, b.max_batch) = (0, true, Some(7)));
    check_echo(&mut rig);
    state.behave(|b| (b.failures, b.lag, b.is_sloppy) = (0.1, (0.2, 2), true));
    mine(&rig.chain, 40..45);
    check_echo(&mut rig);
    rig.chain.reorg(3, &blocks(50..54));
    check_echo(&mut rig);
}

#[test]
fn a_nest_without_calls_follows_on_while_state_is_missing() {
    let mut rig = Rig::new(Behaviour::default());
    let state = with_state(&mut rig, Behaviour::default());
    mine(&rig.chain, 0..20);
    rig.db.mount("t", &events());
    rig.db.mount("c", &typed());
    check_echo(&mut rig);
    state.behave(|behaviour| behaviour.forgets_state_below = u64::MAX);
    mine(&rig.chain, 20..23);
    rig.db.wait("t");
    assert_same(&stored(&mut rig.db, "t.token__noted", "n"), &canonical(&rig.chain, TOKEN));
    let status = "SELECT state, last_error LIKE '%missing trie node%' FROM nuthatch.status WHERE alias = 'c'";
    rig.db.until(status, "stalled|t");
    rig.chain.reorg(5, &blocks(30..37));
    state.behave(|behaviour| behaviour.forgets_state_below = 0);
    check_echo(&mut rig);
}

#[test]
fn a_backfill_without_calls_does_not_wait_for_one_with_them() {
    let mut rig = Rig::new(Behaviour::default());
    let _state = with_state(&mut rig, Behaviour { forgets_state_below: u64::MAX, ..Behaviour::default() });
    rig.mine(40, 2);
    let sampled = format!("[[calls]]\nname = 'seen'\ncontract = '{TOKEN}'\ncalldata = '0x12345678'\nevery = 7");
    rig.db.mount("s", &NestFiles::dev().toml(&sampled));
    rig.db.mount("t", &NestFiles::token());
    rig.check("t");
}

#[test]
fn samples_need_no_logs_and_an_answer_that_does_not_fit_is_null() {
    let mut rig = Rig::new(Behaviour::default());
    let _state = with_state(&mut rig, Behaviour::default());
    rig.chain.mine_empty(4_998);
    let nest = NestFiles::dev()
        .toml(&format!(
            "[[calls]]\nname = 'seen'\ncontract = '{TOKEN}'\ncalldata = '0x12345678'\nevery = 7\nstart = 10"
        ))
        .toml(&format!(
            "[[calls]]\nname = 'nobody'\ncontract = '{NO_CODE}'\nsignature = 'f(uint8)(bool)'\nargs = ['1']"
        ));
    rig.db.mount("s", &nest);
    let seen = "SELECT count(*), min(block_number), max(block_number), count(tx_hash),
        bool_and(result = block_hash AND block_number % 7 = 0 AND block_timestamp = 1700000000 + 12 * block_number) FROM s.seen";
    rig.db.wait("s");
    assert_eq!(rig.db.run(seen), "713|14|4998|0|t");
    assert_eq!(rig.db.run("SELECT count(*), result, reverted, out0 FROM s.nobody GROUP BY 2, 3, 4"), "5|0x|f|NULL");

    let top = "SELECT result FROM s.seen WHERE block_number = 4998";
    let before = rig.db.run(top);
    rig.chain.reorg(2, &vec![Vec::new(); 3]);
    rig.db.wait("s");
    assert_eq!(rig.db.run(seen), "713|14|4998|0|t");
    assert_ne!(rig.db.run(top), before);
}

#[test]
fn nulls_of_every_type_are_queried_as_postgres_would() {
    let mut rig = Rig::new(Behaviour::default());
    let _state = with_state(&mut rig, Behaviour::default());
    mine(&rig.chain, 0..75);
    rig.db.mount("c", &typed());
    check_echo(&mut rig);
    rig.db.run("CREATE TABLE plain AS SELECT * FROM c.echo");
    let mut queries = vec![
        "SELECT sum(n), min(n), sum(small), max(mid), sum(big), min(big) FROM $".to_owned(),
        "SELECT block_number, log_index FROM $ ORDER BY n DESC, 1, 2 LIMIT 5".to_owned(),
        format!("SELECT count(*) FROM $ WHERE who <> '{:#x}'", account(1)),
        format!("SELECT count(*) FROM $ WHERE who IN ('{:#x}', '{:#x}')", account(1), Address::ZERO),
        "SELECT count(*) FROM $ WHERE who <> ALL ('{}')".to_owned(),
        "SELECT count(*) FROM $ WHERE n >= 0 AND NOT ok".to_owned(),
    ];
    for column in COLUMNS.split(", ").chain(["tx_hash", "tx_index", "address"]) {
        queries.push(format!("SELECT count({column}) FROM $"));
        queries.push(format!("SELECT count(DISTINCT {column}) FROM $"));
        queries.push(format!("SELECT count(*) FROM $ WHERE {column} IS NULL"));
        queries.push(format!("SELECT {column}, count(*) FROM $ GROUP BY 1 ORDER BY 1"));
    }
    for query in queries {
        assert_eq!(rig.db.rows(&query.replace('$', "c.echo")), rig.db.rows(&query.replace('$', "plain")), "{query}");
    }
}

#[test]
fn calls_match_a_real_node_at_old_blocks_and_through_a_reorg() {
    let (anvil, cluster) = (Anvil::start(), Cluster::start("nuthatch.segment_rows = 2"));
    let token = anvil.deploy("ERC20", U256::MAX);
    let pay = |amounts: std::ops::Range<u64>| {
        for amount in amounts {
            anvil.send(
                token,
                "transfer(address,uint256)",
                &[account(amount % 2).into_word().into(), U256::from(amount)],
            );
        }
    };
    pay(1..6);
    anvil.call("anvil_mine", json!([30]));

    let (mut db, url) = (cluster.db(), &anvil.url);
    db.add_chain(&[url], 20);
    db.run(&format!("SELECT nuthatch.add_chain('dev', ARRAY['{url}'], state_rpc_urls => ARRAY['{url}'])"));
    let on_transfer = format!("on = 'token__transfer'\ncontract = '{token}'");
    let nest = NestFiles::dev()
        .contract("token", token, &[TRANSFER])
        .toml(&format!("[[calls]]\nname = 'held'\n{on_transfer}"))
        .toml("signature = 'balanceOf(address) returns (uint256 balance)'\nargs = ['{to}']")
        .toml(&format!("[[calls]]\nname = 'refused'\n{on_transfer}"))
        .toml("signature = 'transfer(address,uint256) returns (bool ok)'\nargs = ['{to}', '1']")
        .toml(&format!(
            "[[calls]]\nname = 'named'\ncontract = '{token}'\nsignature = 'name()(string name)'\nevery = 15"
        ));
    db.mount("c", &nest);
    let mut check = |transfers: usize| {
        db.wait("c");
        let logs = anvil.call("eth_getLogs", json!([{"fromBlock": "0x0", "address": token}]));
        let held = |log: &Value| {
            let data = format!("0x70a08231{}", &text(&log["topics"][2])[2..]);
            let result = anvil.call("eth_call", json!([{"to": token, "data": data}, log["blockNumber"]]));
            let balance: U256 = text(&result).parse().unwrap();
            format!("{}|{}|{balance}", number(&log["blockNumber"]), text(&log["blockHash"]))
        };
        let expected: Vec<_> = logs.as_array().unwrap().iter().map(held).collect();
        assert_same(&db.rows("SELECT block_number, block_hash, balance FROM c.held ORDER BY 1"), &expected);
        assert_eq!(
            db.run("SELECT count(*), reverted, result, ok FROM c.refused GROUP BY 2, 3, 4"),
            format!("{transfers}|t|0x|NULL")
        );
    };
    check(6);
    pay(6..10);
    check(10);
    anvil.call("anvil_reorg", json!([2, []]));
    pay(20..21);
    check(9);
    assert_eq!(db.run("SELECT block_number, name FROM c.named ORDER BY 1"), "0|NULL\n15|Uniswap V2\n30|Uniswap V2");
    assert_eq!(db.run("SELECT count(*) > 0 FROM nuthatch.segments WHERE table_name = 'held'"), "t");
}
