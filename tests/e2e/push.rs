//! Webhooks and `NOTIFY`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use alloy_primitives::hex;
use nuthatch_tests::{Mock, wait_until};
use postgres::fallible_iterator::FallibleIterator;

use super::*;

fn hooked(url: &str, keys: &str) -> NestFiles {
    NestFiles::token().toml(&format!("[[webhooks]]\nname = 'w'\ntable = 'token__transfer'\nurl = '{url}'\n{keys}"))
}

fn mount(nest: &NestFiles, url: &str) -> String {
    let host = url.trim_start_matches("http://");
    format!(r#"SELECT nuthatch.mount('t', {}, allow => '{{"webhooks": ["{host}"]}}')"#, nest.argument())
}

/// A body's rows, as [`stored`] gives them.
fn rows_of(body: &str) -> Vec<String> {
    let body: Value = serde_json::from_str(body).unwrap();
    let line = |row: &Value| {
        let [block_hash, tx_hash, value] = ["block_hash", "tx_hash", "value"].map(|key| text(&row[key]));
        format!("{}|{block_hash}|{tx_hash}|{}|{value}", row["block_number"], row["log_index"])
    };
    body["rows"].as_array().unwrap().iter().map(line).collect()
}

/// A receiver that refuses one batch in `one_in`, if that is not 0, and keeps each row when it first accepts it.
fn receiver(one_in: u8, batch_max: usize) -> (Mock, Arc<Mutex<Vec<String>>>) {
    let accepted = Arc::<Mutex<Vec<String>>>::default();
    let (kept, rng) = (accepted.clone(), Mutex::new(fastrand::Rng::with_seed(3)));
    let mock = Mock::serve(move |_, body| {
        let rows = rows_of(body);
        if rows.len() > batch_max || (one_in > 0 && rng.lock().unwrap().u8(..one_in) == 0) {
            return (500, String::new());
        }
        let mut kept = kept.lock().unwrap();
        for row in rows {
            if !kept.contains(&row) {
                kept.push(row);
            }
        }
        (200, String::new())
    });
    (mock, accepted)
}

fn wait_for_delivery(db: &mut Db, block: u64) {
    db.until("SELECT done_block, final_block FROM nuthatch.webhooks", &format!("{block}|{block}"));
}

#[test]
fn a_receiver_that_fails_at_random_gets_every_final_row_in_order() {
    let (mut rig, (mock, accepted)) = (Rig::new(Behaviour::default()), receiver(4, 23));
    rig.mine(105, 10);
    rig.db.run(&mount(&hooked(&mock.url, "since = 'genesis'\nbatch_max = 23"), &mock.url));
    wait_until("some rows have arrived", || accepted.lock().unwrap().len() > 100);
    rig.cluster.crash();
    rig.db = rig.cluster.db();
    let replacements: Vec<_> = (0..35).map(|_| rig.workload.transfers(TOKEN, 10)).collect();
    rig.chain.reorg(5, &replacements);
    rig.db.wait("t");
    wait_for_delivery(&mut rig.db, 125);
    assert_same(&accepted.lock().unwrap(), &canonical(&rig.chain, TOKEN)[..1250]);
}

#[test]
fn a_quiet_table_posts_a_row_once_it_is_final_and_no_sooner() {
    let (mut rig, (mock, accepted)) = (Rig::new(Behaviour::default()), receiver(0, 50));
    rig.mine(15, 1);
    rig.db.run(&mount(&hooked(&mock.url, "since = 'genesis'"), &mock.url));
    rig.db.wait("t");
    wait_for_delivery(&mut rig.db, 5);
    let replacements: Vec<_> = (0..12).map(|_| rig.workload.transfers(TOKEN, 1)).collect();
    rig.chain.reorg(8, &replacements);
    rig.db.wait("t");
    wait_for_delivery(&mut rig.db, 9);
    assert_same(&accepted.lock().unwrap(), &canonical(&rig.chain, TOKEN)[..9]);
    assert_eq!(rig.db.run("SELECT count(*) FROM nuthatch.segments"), "0");
}

#[test]
fn a_webhook_begins_at_its_registration_and_keeps_its_place_when_it_is_changed() {
    let (mut rig, (mock, accepted)) = (Rig::new(Behaviour::default()), receiver(0, 50));
    rig.mine(45, 10);
    let keys = "where = 'value % 2 = 0'";
    rig.db.run(&mount(&hooked(&mock.url, keys), &mock.url));
    rig.db.until("SELECT done_block FROM nuthatch.webhooks", "45");
    rig.mine(30, 10);
    rig.db.wait("t");
    wait_for_delivery(&mut rig.db, 65);
    rig.db.run(&hooked(&mock.url, &format!("{keys}\nsecret = 'new'")).migrate("t", ""));
    rig.mine(30, 10);
    rig.db.wait("t");
    wait_for_delivery(&mut rig.db, 95);
    let wanted = "t.token__transfer WHERE value % 2 = 0 AND block_number BETWEEN 46 AND 95";
    assert_same(&accepted.lock().unwrap(), &stored(&mut rig.db, wanted, "value"));
}

#[test]
fn a_body_is_signed_and_a_redirect_is_not_followed() {
    let (listener, elsewhere) = (TcpListener::bind("127.0.0.1:0").unwrap(), receiver(0, 50).0);
    let url = format!("http://{}", listener.local_addr().unwrap());
    let mut rig = Rig::new(Behaviour::default());
    rig.mine(45, 10);
    let nest = hooked(&format!("{url}/hush/${{HOME}}"), "since = '7'\nsecret = 'key'");
    rig.db.run(&mount(&nest, &url));

    listener.set_nonblocking(true).unwrap();
    let mut connection = None;
    wait_until("a request arrives", || {
        connection = listener.accept().ok();
        connection.is_some()
    });
    let mut stream = BufReader::new(connection.unwrap().0);
    let head: Vec<String> = stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)).unwrap().to_owned();
    let mut body = vec![0; header("content-length: ").parse().unwrap()];
    stream.read_exact(&mut body).unwrap();
    let reply = format!("HTTP/1.1 307 Moved\r\nlocation: {}\r\ncontent-length: 0\r\n\r\n", elsewhere.url);
    stream.get_mut().write_all(reply.as_bytes()).unwrap();

    assert!(head[0].contains("HOME"), "{head:?}");
    assert!(rows_of(str::from_utf8(&body).unwrap())[0].starts_with("7|"));
    let pad = |with: u8| hex::encode((0..64).map(|i| b"key".get(i).unwrap_or(&0) ^ with).collect::<Vec<u8>>());
    let (outer, inner, body) = (pad(0x5c), pad(0x36), hex::encode(body));
    let hmac = format!(r"SELECT encode(sha256('\x{outer}'::bytea || sha256('\x{inner}{body}')), 'hex')");
    assert_eq!(header("x-nuthatch-signature: sha256="), rig.db.run(&hmac));

    // The next request is never answered, which must not hold the cursor up.
    rig.db.until("SELECT done_block, last_error LIKE '%redirects%' FROM nuthatch.webhooks", "6|t");
    rig.mine(50, 10);
    rig.check("t");
    assert!(elsewhere.take_requests().is_empty());
    assert!(!rig.db.run("TABLE nuthatch.webhooks").contains("hush") && !rig.cluster.log().contains("hush"));
}

#[test]
fn a_webhook_needs_approval_and_a_harmless_condition() {
    let (mut rig, (mock, _)) = (Rig::new(Behaviour::default()), receiver(0, 50));
    let host = mock.url.trim_start_matches("http://");
    rig.db.fails(&hooked(&mock.url, "").mount("t"), &format!(r#"allow => '{{"webhooks":["{host}"]}}'"#));
    for (condition, expected) in [
        ("amount > 1", "where of webhook \"w\""),
        ("pg_backend_pid() > 0", "cannot use function"),
        ("value > (SELECT avg(value) FROM token__transfer)", "more than its own row"),
        ("true) UNION SELECT 1 WHERE (true", "more than its own row"),
        ("true); SELECT (1", "exactly one SELECT"),
    ] {
        rig.db.fails(&mount(&hooked(&mock.url, &format!("where = '{condition}'")), &mock.url), expected);
    }
    rig.db.mount("t", &NestFiles::token());
    rig.db.fails(&hooked(&mock.url, "").migrate("t", ""), "needs approval for webhooks");
}

#[test]
fn a_standby_and_a_restored_copy_send_nothing() {
    let (mut rig, (mock, accepted)) = (Rig::new(Behaviour::default()), receiver(0, 50));
    rig.mine(40, 10);
    rig.db.mount("plain", &NestFiles::token());
    rig.db.wait("plain");
    rig.db.run("SELECT nuthatch.pause()");
    rig.db.run(&mount(&hooked(&mock.url, "since = 'genesis'"), &mock.url));
    rig.db.run("CREATE DATABASE copy");
    rig.cluster.run("pg_dump", &["--format=custom", "--file=dump"]);
    rig.cluster.run("pg_restore", &["--dbname=copy", "--exit-on-error", "dump"]);
    let (standby, mut copy) = (rig.cluster.standby(), rig.cluster.connect("copy"));
    assert!(mock.take_requests().is_empty());
    rig.db.run("SELECT nuthatch.resume()");
    wait_for_delivery(&mut standby.connect("postgres"), 30);
    assert_eq!((mock.take_requests().len(), accepted.lock().unwrap().len()), (6, 300));
    assert_eq!(copy.run("SELECT done_block FROM nuthatch.webhooks"), "-1");
    copy.run("SELECT nuthatch.resume()");
    wait_for_delivery(&mut copy, 30);
}

/// The notifications up to the first that ends in `last`, each as `tenant alias kind from to`.
fn heard(db: &mut Db, last: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    while !lines.last().is_some_and(|line| line.ends_with(last)) {
        let next = db.client.notifications().timeout_iter(Duration::from_secs(30)).next().unwrap();
        let next = next.unwrap_or_else(|| panic!("{lines:?} were not followed by {last:?}"));
        let said: Value = serde_json::from_str(next.payload()).unwrap();
        let [tenant, alias, kind] = ["tenant", "alias", "kind"].map(|key| text(&said[key]));
        lines.push(format!("{tenant} {alias} {kind} {} {}", said["from_block"], said["to_block"]));
    }
    lines
}

#[test]
fn listeners_hear_each_commit_and_reorg_once() {
    let mut rig = Rig::indexed(Behaviour::default());
    let mut listener = rig.cluster.db();
    listener.run("LISTEN nuthatch");
    rig.mine(1, 2);
    assert_eq!(heard(&mut listener, "101"), ["default t commit 101 101"]);
    assert_eq!(listener.run("SELECT max(block_number) FROM t.token__transfer"), "101");

    rig.cluster.db().run("SELECT pg_terminate_backend(pid) FROM nuthatch.cursors");
    rig.db.wait("t");
    rig.mine(1, 2);
    assert_eq!(heard(&mut listener, "102"), ["default t commit 102 102"]);
    rig.chain.reorg(1, &[Vec::new(), Vec::new()]);
    let lines = heard(&mut listener, "103");
    assert_eq!(lines[0], "default t reorg 102 102");
    assert!(lines[1].starts_with("default t commit 102"), "{lines:?}");

    rig.db.run("SELECT nuthatch.pause()");
    rig.db.run("BEGIN; SELECT nuthatch.rewind('dev', 10); ROLLBACK");
    rig.db.run("SELECT nuthatch.rewind('dev', 50)");
    assert_eq!(heard(&mut listener, "103"), ["default t reorg 51 103"]);
    rig.db.mount("u", &NestFiles::token());
    assert_eq!(heard(&mut listener, "50"), ["default u commit 0 50"]);
}
